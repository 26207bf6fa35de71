"""Chooses a scale and an offset for each group of weights, in NumPy and in the IR, with the same bits.

A group's range is first spread over all the codes. Each trial then stretches and shifts it a little, and the
one with the least weighted error wins. Nothing is divided, since devices differ in how they round that.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import (
    Expr,
    Tensor,
    apply,
    cast,
    constant,
    from_bits,
    index_value,
    select,
    to_bits,
    within,
)
from dynfuse.ir.index import Indices, least
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive

#: Keeps what matters clear of subnormals, which some devices flush.
LEAST_SCALE = 2.0**-100
HIGHEST_F16 = 65504.0
#: Less a float's bits, this is roughly its reciprocal's. Unlike a division, that is the same on every device.
RECIPROCAL_BITS = 0x7F000000
#: A range is cut to the first, or to the second if it would fit f16, so that no trial's codes overflow.
_LIMITS = 7 * 2.0**125, 7 * 2.0**13
#: The trials are all pairs of so many stretches and shifts.
_SIDE = 4
_TRIALS = _SIDE**2
#: Adding it leaves the nearest integer in a float's low bits, several times faster than a CPU converts one.
_WHOLE = 2.0**23

_Value = TypeVar("_Value", Array, Expr)


def _reciprocal(x: _Value) -> _Value:
    """To about 12 bits, by Newton's method."""
    if isinstance(x, Expr):
        near = from_bits(RECIPROCAL_BITS - to_bits(x, DType.F32), DType.F32)
    else:
        near = (RECIPROCAL_BITS - x.view(np.uint32)).view(np.float32)
    for _ in range(2):
        near = near * (2 - x * near)
    return near


def _clamped(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return apply(Primitive.MIN, apply(Primitive.MAX, x, low), high)


@dataclass(frozen=True)
class OffsetRounding:
    bits: int
    group: int

    @property
    def _top(self) -> int:
        return 1 << self.bits - 1

    @property
    def _units(self) -> float:
        """Errors are summed as integers, so that the order doesn't matter."""
        return 2.0 ** (22 - self.group.bit_length())

    def _trial(self, row: _Value, column: _Value) -> tuple[_Value, _Value]:
        """A value that lies `x` plain steps from its group's middle gets the code `x * stretch + shift`."""
        return (row * 3 - 2) * (1 / 16 / self._top) + 1, column * (3 / 16) - 25 / 32

    def _spread(self, low: _Value, high: _Value) -> tuple[_Value, _Value]:
        """The middle, and the plain step."""
        return high * 0.5 + low * 0.5, (high * 0.5 - low * 0.5) * (2 / (2 * self._top - 1)) + LEAST_SCALE

    def reference(self, rows: Array, importance: Array | None) -> tuple[Array, Array]:
        """The scales and the offsets, shaped [rows, groups, 1]."""
        padding, shape = (0, -rows.shape[1] % self.group), (-1, self.group)
        groups = np.pad(rows, [(0, 0), padding], "edge").reshape(len(rows), *shape)
        given = np.ones(rows.shape[1], np.float32) if importance is None else importance.astype(np.float32)
        shares = np.pad(np.where(given > 0, np.minimum(given, 1 / LEAST_SCALE), 0), padding).reshape(shape)
        shares = shares * _reciprocal(shares.max(1, keepdims=True) + np.float32(LEAST_SCALE)) * self._units

        peak = abs(groups).max(2, keepdims=True)
        limit = np.where(peak > HIGHEST_F16, _LIMITS[0], _LIMITS[1]).astype(np.float32)
        groups = np.clip(groups, -limit, limit)
        middle, step = self._spread(groups.min(2, keepdims=True), groups.max(2, keepdims=True))
        steps = ((groups - middle) * _reciprocal(step)).astype(np.float16).astype(np.float32)

        def error(stretch: Array, shift: Array) -> Array:
            exact, width = steps * stretch + shift, _reciprocal(stretch)
            miss = exact - np.clip(np.floor(exact + 0.5), -self._top, self._top - 1)
            return np.asarray(np.floor(np.rint(miss * miss * shares).sum(2, keepdims=True) * width * width))

        stretches, shifts = self._trial(*np.array(np.divmod(range(_TRIALS), _SIDE), np.float32)[..., None])
        best = np.argmin(list(map(error, stretches, shifts)), 0)
        scale = step * _reciprocal(stretches[best, 0])
        factors = np.where(np.isfinite(peak), [scale, middle - shifts[best, 0] * scale], np.nan)
        return tuple(factors.astype(DType.BF16.numpy).astype(np.float32))

    def lower(self, build: NodeBuilder, w: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
        """The scales and the offsets, shaped as `w` is but with an element for each group."""
        length, shares = w.shape[-1], self._shares(build, w.shape[-1], importance)
        shape = (*w.shape[:-1], math.ceil(length / self.group))

        def weight(at: Indices, place: Indices) -> Expr:
            return cast(w.at((*at[:-1], least(at[-1] * self.group + place[0], length - 1))), DType.F32)

        lowest, highest = (
            build.reduce(each, shape, (self.group,), DType.F32, weight)
            for each in (Combiner.MIN, Combiner.MAX)
        )

        def peak(at: Indices) -> Expr:
            return apply(Primitive.MAX, highest.at(at), -lowest.at(at))

        def limited(value: Expr, at: Indices) -> Expr:
            limit = select(peak(at) > HIGHEST_F16, *(constant(each, DType.F32) for each in _LIMITS))
            return _clamped(value, -limit, limit)

        def spread(at: Indices) -> tuple[Expr, Expr]:
            return self._spread(limited(lowest.at(at), at), limited(highest.at(at), at))

        def trial(number: Expr) -> tuple[Expr, Expr]:
            column = number & _SIDE - 1
            return self._trial(cast(number - column, DType.F32) * (1 / _SIDE), cast(column, DType.F32))

        def in_steps(at: Indices) -> Expr:
            middle, step = spread(own := at[:-1])
            return cast((limited(weight(own, at[-1:]), own) - middle) * _reciprocal(step), DType.F16)

        # Every trial reads these, and would otherwise compute them again.
        steps = build.map((*shape, self.group), DType.F16, in_steps)
        build.materialized.add(steps)

        def error(at: Indices, place: Indices) -> Expr:
            stretch, shift = trial(index_value(at[-1], DType.I32))
            exact = steps.at((*at[:-1], *place)) * stretch + shift
            miss = exact - _clamped(apply(Primitive.FLOOR, exact + 0.5), -self._top, self._top - 1)
            return to_bits(miss * miss * shares.at((at[-2], *place)) + _WHOLE, DType.F32) & int(_WHOLE) - 1

        errors = build.reduce(Combiner.SUM, (*shape, _TRIALS), (self.group,), DType.U32, error)

        def ranked(at: Indices, position: Indices) -> Expr:
            width = _reciprocal(trial(number := index_value(position[0], DType.I32))[0])
            return (
                cast(cast(errors.at((*at, *position)), DType.F32) * width * width, DType.I32) * _TRIALS
                + number
            )

        best = build.reduce(Combiner.MIN, shape, (_TRIALS,), DType.I32, ranked)

        def factors(at: Indices) -> list[Expr]:
            (middle, step), (stretch, shift) = spread(at), trial(best.at(at) & _TRIALS - 1)
            scale = step * _reciprocal(stretch)
            finite = (select(peak(at) < math.inf, x, math.nan) for x in (scale, middle - shift * scale))
            return [cast(each, DType.BF16) for each in finite]

        scales = build.map(shape, DType.BF16, lambda at: factors(at)[0])
        return scales, build.map(shape, DType.BF16, lambda at: factors(at)[1])

    def _shares(self, build: NodeBuilder, length: int, importance: Tensor | None) -> Tensor:
        """What a squared error counts for, at each place of each group."""
        shape = math.ceil(length / self.group), self.group

        def given(at: Indices, place: Indices) -> Expr:
            column = at[0] * self.group + place[0]
            if importance is None:
                return cast(within([column], (length,)), DType.F32)
            value = cast(importance.padded_at([column], 0), DType.F32)
            return select(value > 0, apply(Primitive.MIN, value, 1 / LEAST_SCALE), 0)

        most = build.reduce(Combiner.MAX, shape[:1], shape[1:], DType.F32, given)

        def share(at: Indices) -> Expr:
            return given(at[:1], at[1:]) * _reciprocal(most.at(at[:1]) + LEAST_SCALE) * self._units

        return build.map(shape, DType.F32, share)
