"""Quantisation

Quantised weights stay packed on the device, even if they are read through a view. Each kernel that reads them
converts them to floats in its registers. But a product or a convolution whose two operands are both
`dequantize` of 8-bit codes multiplies the codes themselves, and its integer sums are exact.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Annotated, ClassVar, Literal

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.codes import NAN_BITS, CodeFormat
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, constant, from_bits, select, to_bits
from dynfuse.ir.index import Indices, flatten, unflatten
from dynfuse.ir.nibbles import packed_nibbles
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.quantized import Dequantized, nibble_at
from dynfuse.ir.sizes import agree
from dynfuse.ops.attributes import AnyCase, Integer, Positive
from dynfuse.ops.base import FLOATS, INTEGERS, NUMBERS, DTypeClass, Operator, Result, SingleMap
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.offset_rounding import HIGHEST_F16, LEAST_SCALE, RECIPROCAL_BITS, OffsetRounding
from dynfuse.ops.rules import replaced, require, require_shape, resolve_axis

#: By bits: a group's scale is tried with its peak this many codes below zero, where there is one more code.
_PEAK_CODES = {8: (127.0,), 4: (7.0, 7.3, 7.6, 7.8, 8.0, 8.2, 8.45, 8.8)}
#: No code times its scale exceeds the first of these, or the second if the group would fit f16.
_HIGHEST_SCALED = 255 * 2.0**120, 255 * 2.0**8
#: Errors are summed as integers, so that the order doesn't matter.
_ERROR_UNITS = 2.0**20


class Quantized(Operator):
    """The constant `w`, rounded to 4 or 8 `bits`. With 16, it is unchanged. It keeps its dtype.

    The last axis is cut into groups of `group` values, of which the last may be shorter. Each group shares
    one bf16 scale. At 4 bits, a few scales are tried, and the one with the least squared error is taken.
    Large weights count most in that error. Every device rounds exactly as the reference does. If a group has
    a value that isn't finite in f32, the whole group becomes NaN. As with `round`, the gradient for `w` is 0.

    With `offsets`, each group also has a bf16 offset, so that its codes cover the range from its least value
    to its greatest. Sixteen slightly stretched and shifted ranges are tried. `importance` has an element for
    each index of the last axis, and says how much a squared error there counts; by default, all count alike.
    For the weights of a product, the best choice is the mean square of the input that each column multiplies.
    """

    name = "quantized"
    operands = ("w", "importance?")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {"importance": FLOATS}
    needs_constants = True

    bits: Literal[4, 8, 16] = 8
    group: Positive = 32
    offsets: bool = False

    def infer(self, w: Tensor, importance: Tensor | None = None) -> Result:
        require(w.shape, "w must have an axis for the groups to lie along, but is a scalar")
        if importance:
            require(self.offsets, "importance needs offsets=true")
            require_shape(importance, "like the last axis of w, importance", w.shape[-1:])
        return Result(w.shape, w.dtype)

    def reference(self, w: Array, importance: Array | None = None) -> Array:
        if self.bits == 16 or not w.size:
            return w
        length = w.shape[-1]
        group, rows = min(self.group, length), w.reshape(-1, length).astype(np.float32)
        groups = np.pad(rows, [(0, 0), (0, -length % group)]).reshape(len(rows), -1, group)
        if self.offsets:
            scale, offset = OffsetRounding(self.bits, group).reference(rows, importance)
            values = self._codes(groups - offset, scale).astype(np.float64) * scale + offset
        else:
            values = self._rounded_about_zero(groups.reshape(-1, group))
        return np.asarray(values.reshape(len(rows), -1)[:, :length].reshape(w.shape))

    def _codes(self, values: Array, scale: Array) -> Array:
        below, top = np.floor(values / scale), 1 << self.bits - 1
        return np.asarray(np.clip(below + (values >= (below + 0.5) * scale), -top, top - 1))

    def _rounded_about_zero(self, groups: Array) -> Array:
        high, low = groups.max(1, keepdims=True), groups.min(1, keepdims=True)
        sign = np.where(high < -low, np.float32(1), np.float32(-1))
        peak, groups = np.maximum(high, -low), groups * sign
        most = np.where(peak > HIGHEST_F16, *np.array(_HIGHEST_SCALED, np.float32) / (1 << self.bits - 1))
        tried = (np.clip(peak * np.float32(1 / code), LEAST_SCALE, most) for code in _PEAK_CODES[self.bits])
        scales = [each.astype(DType.BF16.numpy).astype(np.float32) for each in tried]
        unit = (RECIPROCAL_BITS - scales[0].view(np.uint32)).view(np.float32)

        def error(scale: Array) -> Array:
            weighted = (self._codes(groups, scale) * scale - groups) * unit * (groups * unit)
            return np.asarray((weighted * weighted * _ERROR_UNITS).astype(np.int64).sum(1, keepdims=True))

        best = np.choose(np.argmin(list(map(error, scales)), 0), scales) if len(scales) > 1 else scales[0]
        return np.where(np.isfinite(peak), self._codes(groups, best) * best * sign, np.nan)

    def lower(self, build: NodeBuilder, w: Tensor, importance: Tensor | None = None) -> Tensor:
        if self.bits == 16 or not w.size:
            return build.map(w.shape, w.dtype, w.at)
        group = min(self.group, w.shape[-1])
        if self.offsets:
            scales, offsets = OffsetRounding(self.bits, group).lower(build, w, importance)
        else:
            scales, offsets = self._scales(build, w, group), None

        def own(factors: Tensor, at: Indices) -> Expr:
            return factors.at((*at[:-1], at[-1] // group))

        def code_at(at: Indices) -> Expr:
            value, scale = cast(w.at(at), DType.F32), own(scales, at)
            value = value - own(offsets, at) if offsets else select(scale < 0, -value, value)
            return cast(self._code(value, abs(scale)), DType.I8)

        codes = (
            build.map(w.shape, DType.I8, code_at)
            if self.bits == 8
            else packed_nibbles(build, w.shape, code_at)
        )

        def body(at: Indices) -> Expr:
            code = codes.at(at) if self.bits == 8 else nibble_at(codes, flatten(at, w.shape))
            dtype = w.dtype.computed
            offset = cast(own(offsets, at), dtype) if offsets else None
            return Dequantized(code, constant(0, dtype), cast(own(scales, at), dtype), w.dtype, offset)

        return build.map(w.shape, w.dtype, body)

    def gradient(
        self, op: Formulas, g: Value, y: Value, w: Value, importance: Value | None = None
    ) -> Gradients:
        return g if self.bits == 16 else None, None

    def _scales(self, build: NodeBuilder, w: Tensor, group: int) -> Tensor:
        shape = (*w.shape[:-1], math.ceil(w.shape[-1] / group))

        def over_groups(combiner: Combiner, dtype: DType, term: Callable[[Expr, Indices], Expr]) -> Tensor:
            def body(at: Indices, within: Indices) -> Expr:
                return term(cast(w.padded_at((*at[:-1], at[-1] * group + within[0]), 0), DType.F32), at)

            return build.reduce(combiner, shape, (group,), dtype, body)

        high, low = (over_groups(each, DType.F32, lambda x, _: x) for each in (Combiner.MAX, Combiner.MIN))

        def signed(value: Expr, at: Indices) -> Expr:
            return select(high.at(at) < -low.at(at), value, -value)

        def peak(at: Indices) -> Expr:
            return apply(Primitive.MAX, high.at(at), -low.at(at))

        def scale(code: float, at: Indices) -> Expr:
            large, small = (constant(each / 2 ** (self.bits - 1), DType.F32) for each in _HIGHEST_SCALED)
            raised = apply(Primitive.MAX, peak(at) * (1 / code), LEAST_SCALE)
            return cast(
                apply(Primitive.MIN, raised, select(peak(at) > HIGHEST_F16, large, small)), DType.BF16
            )

        def error(code: float, value: Expr, at: Indices) -> Expr:
            unit = from_bits(RECIPROCAL_BITS - to_bits(scale(first, at), DType.F32), DType.F32)
            value = signed(value, at)
            weighted = (self._code(value, scale(code, at)) * scale(code, at) - value) * unit * (value * unit)
            return cast(weighted * weighted * _ERROR_UNITS, DType.I64)

        first, *others = codes = _PEAK_CODES[self.bits]
        errors = [over_groups(Combiner.SUM, DType.I64, partial(error, code)) for code in codes if others]

        def best(at: Indices) -> Expr:
            chosen, totals = scale(first, at), [each.at(at) for each in errors]
            lowest = accumulate(totals, Combiner.MIN.combine)
            for code, total, earlier in zip(others, totals[1:], lowest, strict=False):
                chosen = select(total < earlier, scale(code, at), chosen)
            return select(peak(at) < math.inf, signed(chosen, at), math.nan)

        return build.map(shape, DType.BF16, best)

    def _code(self, value: Expr, scale: Expr) -> Expr:
        """The nearest, with ties going up. The comparison is exact, even where the division is not."""
        below, top = apply(Primitive.FLOOR, value / scale), 1 << self.bits - 1
        nearest = select(value >= (below + 0.5) * scale, below + 1, below)
        return apply(Primitive.MIN, apply(Primitive.MAX, nearest, -top), top - 1)


class Scaling(Operator):
    """How scales and zero points are spread over a tensor."""

    axis: Integer = -1
    group: Positive | None = None

    def _require_factors(self, q: Tensor, scale: Tensor, **shifts: Tensor | None) -> None:
        if not _is_single(scale.shape):
            axis = resolve_axis(self.axis, q.shape)
            if self.group:
                allowed = [replaced(q.shape, axis, (q.shape[axis] + self.group - 1) // self.group)]
            else:
                allowed = [(q.shape[axis],), replaced((1,) * len(q.shape), axis, q.shape[axis])]
            grouping = f"group={self.group}" if self.group else "no group"
            require(
                any(agree(scale.shape, each) for each in allowed),
                f"for axis {self.axis} of {list(q.shape)} and {grouping}, scale must be a scalar or "
                f"shaped {list(allowed[0])}, but is {list(scale.shape)}",
            )
        for name, shift in shifts.items():
            if shift and not _is_single(shift.shape):
                require_shape(shift, f"like scale, {name}", scale.shape)

    def _spread(self, factor: Array, shape: Shape) -> Array:
        if factor.size == 1:
            return factor.reshape(())
        if self.group:
            return np.take(factor, np.arange(shape[self.axis]) // self.group, self.axis)
        return factor.reshape(replaced((1,) * len(shape), self.axis % len(shape), factor.size))

    def _factor_at(self, factor: Tensor, at: Indices) -> Expr:
        if factor.size == 1:
            return factor.at([0] * len(factor.shape))
        if self.group:
            return factor.at(replaced(at, self.axis % len(at), at[self.axis] // self.group))
        return factor.at(unflatten(at[self.axis], factor.shape))


class Quantize(Scaling, SingleMap):
    """The 8-bit codes that `dequantize` reads: `x / scale`, rounded to even, plus `zero`, and saturated.

    `scale` and `zero` are shaped as for `dequantize`, and may be computed. The quotient is taken in f32.
    For `i8` and `u8`, `zero` is a code, and NaN becomes `zero`. For `e4m3` and `e5m2`, there is no `zero`,
    the result is a u8 that holds the float's bits, and NaN stays NaN. Infinities saturate too.
    """

    name = "quantize"
    operands = ("x", "scale", "zero?")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {"scale": FLOATS, "zero": INTEGERS}

    to: Annotated[CodeFormat, AnyCase] = CodeFormat.I8

    def infer(self, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Result:
        require(not (zero and self.to.is_float), f"codes in {self.to} have no zero point, so leave out zero")
        self._require_factors(x, scale, zero=zero)
        return Result(x.shape, self.to.dtype)

    def reference(self, x: Array, scale: Array, zero: Array | None = None) -> Array:
        steps = x.astype(np.float32) / self._spread(scale, x.shape).astype(np.float32)
        if self.to.is_float:
            most = float(self.to.limits.max)
            bits = np.asarray(np.clip(steps, -most, most)).astype(self.to.numpy).view(np.uint8)
            return np.where(np.isnan(steps), np.uint8(NAN_BITS), bits)
        limits = self.to.dtype.lowest, self.to.dtype.highest
        point = 0 if zero is None else np.clip(self._spread(zero, x.shape).astype(np.float64), *limits)
        return np.asarray(np.clip(np.nan_to_num(np.rint(steps)) + point, *limits)).astype(self.to.numpy)

    def element_at(self, at: Indices, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Expr:
        value, step = cast(x.at(at), DType.F32), cast(self._factor_at(scale, at), DType.F32)
        return self.to.quantized(value, step, self._factor_at(zero, at) if zero else None)


class Dequantize(Scaling):
    """`(q - zero) * scale + offset`, for weights that come quantised, and for the codes of `quantize`.

    Without `group`, there is either a single scale, or one for each index of `axis`. With `group`, there is
    one scale for every `group` elements along `axis`, and the other axes of `scale` are those of `q`. `zero`
    and `offset` are scalars, or have the shape of `scale`. The result has the dtype `to`, or else `scale`'s.

    With `format=int4`, the low four bits of each element of `q` are a signed integer, and the device holds
    only those bits. With `e4m3` or `e5m2`, the low byte of each element holds the bits of an 8-bit float, as
    in ONNX's FLOAT8E4M3FN and FLOAT8E5M2.
    """

    name = "dequantize"
    operands = ("q", "scale", "zero?", "offset?")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {"q": INTEGERS, "zero": NUMBERS}

    format: Annotated[Literal["int", "int4", "e4m3", "e5m2"], AnyCase] = "int"
    to: DType | None = None

    def infer(
        self, q: Tensor, scale: Tensor, zero: Tensor | None = None, offset: Tensor | None = None
    ) -> Result:
        require(not self.to or self.to.is_float, f"to must be a float's dtype, but is {self.to}")
        self._require_factors(q, scale, zero=zero, offset=offset)
        return Result(q.shape, self.to or scale.dtype)

    def reference(
        self, q: Array, scale: Array, zero: Array | None = None, offset: Array | None = None
    ) -> Array:
        spread = partial(self._spread, shape=q.shape)
        if self.format == "int4":
            q = q.astype(np.int8) << 4 >> 4
        elif self.format != "int":
            q = q.astype(np.uint8).view(CodeFormat(self.format).numpy)
        scaled = (q.astype(np.float64) - (0 if zero is None else spread(zero))) * spread(scale)
        return np.asarray(scaled if offset is None else scaled + spread(offset))

    def lower(
        self,
        build: NodeBuilder,
        q: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        offset: Tensor | None = None,
    ) -> Tensor:
        words = packed_nibbles(build, q.shape, q.at) if self.format == "int4" else None

        def element(at: Indices) -> Expr:
            code = nibble_at(words, flatten(at, q.shape)) if words else q.at(at)
            code = code if self.format in ("int", "int4") else CodeFormat(self.format).decoded(code)
            return self._scaled(code, at, scale, zero, offset)

        return build.map(q.shape, self.to or scale.dtype, element)

    def gradient(
        self,
        op: Formulas,
        g: Value,
        y: Value,
        q: Value,
        scale: Value,
        zero: Value | None = None,
        offset: Value | None = None,
    ) -> Gradients:
        def per_scale(terms: Value) -> Value:
            if _is_single(scale.shape):
                return terms
            axis, rank = self.axis % len(q.shape), len(q.shape)
            if not self.group:
                return op.sum(terms, axis=replaced(range(rank), axis)).reshaped(scale.shape)
            groups = scale.shape[axis]
            padding = replaced([(0, 0)] * rank, axis, (0, groups * self.group - q.shape[axis]))
            whole = op.pad(terms, pads=padding).reshaped(replaced(q.shape, axis, groups, self.group))
            return op.sum(whole, axis=(axis + 1,))

        ones = op.broadcast(op.cast(1, to=scale.dtype), shape=scale.shape)
        codes, g = op.apply(self.model_copy(update={"to": None}), q, ones, zero), op.cast(g, to=scale.dtype)
        return None, per_scale(g * codes), -per_scale(g) * scale, per_scale(g)

    def _scaled(
        self, code: Expr, at: Indices, scale: Tensor, zero: Tensor | None, offset: Tensor | None
    ) -> Expr:
        own, stored = partial(self._factor_at, at=at), self.to or scale.dtype
        dtype = stored.computed
        if zero and zero.dtype.is_integer and code.dtype.is_integer and code.dtype.itemsize >= 4:
            # A float can't hold these two, though it may hold their difference.
            code, zero = cast(code, DType.I64) - cast(own(zero), DType.I64), None
        point = cast(own(zero), dtype) if zero else constant(0, dtype)
        added = cast(own(offset), dtype) if offset else None
        return Dequantized(code, point, cast(own(scale), dtype), stored, added)


def _is_single(shape: Shape) -> bool:
    return all(extent == 1 for extent in shape)
