"""Normalization

These are stable for every finite input.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, constant, select
from dynfuse.ir.index import Indices
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import agree, maximum
from dynfuse.ops.attributes import Epsilon, Integer, Positive
from dynfuse.ops.base import FLOATS, DTypeClass, Operator, Result
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.reductions import Rows
from dynfuse.ops.rules import replaced, require, require_broadcast, require_shape, resolve_axis
from dynfuse.ops.views import Reshape

Element = Callable[[Indices], Expr]


class Rescaled(NamedTuple):
    """Rows times a power of two each, and `eps` in the units of their squares."""

    element: Element
    eps: Element


def _rescaled(build: NodeBuilder, x: Tensor, rows: Rows, eps: float) -> Rescaled:
    """Bring each row to where the sum of its squares neither overflows nor vanishes."""
    if x.dtype is DType.F16:
        return Rescaled(x.at, lambda _: constant(eps, x.dtype))
    dtype = x.dtype.computed
    limits = np.finfo(dtype.numpy)
    # Leaves room for 2**32 squares of differences, each up to twice the greatest magnitude.
    safe_exponent = (limits.maxexp - 34) // 2
    step = 2.0 ** (limits.maxexp - safe_exponent)
    peak = rows.reduce(build, Combiner.MAX, dtype, lambda at: abs(x.at(at)))

    def choose_factor(at: Indices) -> Expr:
        factor = select(peak.at(at) > 2.0**safe_exponent, 1 / step, constant(1, dtype))
        if eps > 1 / step:  # It outweighs any square that vanishes.
            return factor
        return select(peak.at(at) < 2.0**safe_exponent / step, step, factor)

    def scaled_eps(at: Indices) -> Expr:
        scaled = eps * factors.at(at) * factors.at(at)
        return apply(Primitive.MAX, scaled, float(limits.tiny)) if eps else scaled

    factors = build.map(peak.shape, dtype, choose_factor)
    scaled = build.map(x.shape, dtype, lambda at: x.at(at) * factors.broadcast_at(at))
    return Rescaled(scaled.at, scaled_eps)


def lower_standardized(build: NodeBuilder, x: Tensor, rows: Rows, eps: float, centres: bool) -> Element:
    """`x`, less each row's mean if it `centres`, over the root of the mean square plus `eps`."""
    dtype = x.dtype.computed
    element, row_eps = _rescaled(build, x, rows, eps)
    if centres:
        element = rows.centred(build, dtype, element)
    if centres and not x.dtype.is_half:
        # A large mean's rounding error can rival the spread, unless the mean is wider than the data.
        element = rows.centred(build, dtype, element)
    squares = rows.reduce(build, Combiner.SUM, dtype, lambda at: element(at) * element(at))
    inverse = build.map(
        squares.shape,
        dtype,
        lambda at: apply(Primitive.RSQRT, squares.at(at) * (1 / maximum(rows.length, 1)) + row_eps(at)),
    )
    return lambda at: element(at) * inverse.broadcast_at(at)


def standardized_reference(x: Array, axes: tuple[int, ...], eps: float, centres: bool) -> Array:
    if not x.size:
        return x
    _, exponent = np.frexp(np.maximum(abs(x).max(axes, keepdims=True), math.sqrt(eps)))
    x = np.ldexp(x, -exponent)
    for _ in range(2 * centres):  # The second pass takes out the first one's rounding error.
        x -= x.mean(axes, keepdims=True)
    scaled_eps = np.maximum(np.ldexp(float(eps), -2 * exponent), math.ulp(0) if eps else 0)
    return np.asarray(x / np.sqrt(np.square(x).mean(axes, keepdims=True) + scaled_eps))


def _norm_gradients(
    op: Formulas, g: Value, x: Value, scale: Value | None, axes: tuple[int, ...], eps: float, centres: bool
) -> tuple[Value, Value, Value]:
    """For `x`, the scale and the bias. The last two are yet to be summed."""

    def mean(value: Value) -> Any:
        return op.mean(value, axis=axes, keepdims=True)

    g, x = g.to(x.dtype.computed), x.to(x.dtype.computed)
    x = x - mean(x) if centres else x
    inverse = op.rsqrt(mean(x * x) + eps)
    standardized, scaled = x * inverse, g * scale.to(g.dtype) if scale else g
    rest = scaled - standardized * mean(scaled * standardized)
    return (rest - mean(scaled) if centres else rest) * inverse, g * standardized, g


def _along(vector: Value, axis: int, rank: int) -> Value:
    """So that it broadcasts along the other axes."""
    return vector.reshaped(replaced((1,) * rank, axis % rank, *vector.shape))


def _per_channel(op: Formulas, terms: Value, axis: int) -> Any:
    rank = len(terms.shape)
    return op.sum(terms, axis=replaced(range(rank), axis % rank))


class TrailingNorm(Operator):
    accepts = FLOATS

    centres: ClassVar[bool]

    axis: Integer = -1
    eps: Epsilon = 1e-5

    def infer(self, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Result:
        resolve_axis(self.axis, x.shape)
        require_broadcast(scale, "scale", x.shape)
        require_broadcast(bias, "bias", x.shape)
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, scale: Array | None = None, bias: Array | None = None) -> Array:
        y = standardized_reference(x, tuple(range(x.ndim))[self.axis :], self.eps, self.centres)
        y = y if scale is None else y * scale
        return y if bias is None else y + bias

    def lower(
        self, build: NodeBuilder, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        rows = Rows(x.shape, tuple(range(len(x.shape)))[self.axis :])
        standardized = lower_standardized(build, x, rows, self.eps, self.centres)

        def body(at: Indices) -> Expr:
            if scale is None:
                return standardized(at) if bias is None else standardized(at) + bias.broadcast_at(at)
            if bias is None:
                return standardized(at) * scale.broadcast_at(at)
            return apply(Primitive.FMA, standardized(at), scale.broadcast_at(at), bias.broadcast_at(at))

        return build.map(x.shape, x.dtype, body)

    def gradient(
        self, op: Formulas, g: Value, y: Value, x: Value, scale: Value | None = None, *bias: Value
    ) -> Gradients:
        return _norm_gradients(
            op, g, x, scale, tuple(range(len(x.shape)))[self.axis :], self.eps, self.centres
        )


class LayerNorm(TrailingNorm):
    """`(x - mean) / sqrt(variance + eps) * scale + bias`, over `axis` and all the axes after it."""

    name = "layer_norm"
    operands = ("x", "scale?", "bias?")
    centres = True


class RmsNorm(TrailingNorm):
    """`x / sqrt(mean(x * x) + eps) * scale`, over `axis` and all the axes after it."""

    name = "rms_norm"
    operands = ("x", "scale?")
    centres = False


class ChannelNorm(Operator):
    operands = ("x", "scale?", "bias?")
    accepts = FLOATS

    axis: Integer = -1
    eps: Epsilon = 1e-5

    def _groups(self, channels: int) -> int:
        raise NotImplementedError

    def _rows(self, shape: Shape) -> Rows:
        """With the channels split into groups, a row runs along every axis but the batch and the group."""
        axis = resolve_axis(self.axis, shape)
        require(axis, f"axis 0 of {list(shape)} is the batch, so it cannot hold the channels")
        groups = self._groups(shape[axis])
        require(agree(shape[axis] % groups, 0), f"groups={groups} does not divide {shape[axis]} channels")
        split = replaced(shape, axis, groups, shape[axis] // groups)
        return Rows(split, tuple(each for each in range(1, len(split)) if each != axis))

    def infer(self, x: Tensor, *affine: Tensor | None) -> Result:
        self._rows(x.shape)
        for role, tensor in zip(("scale", "bias"), affine, strict=False):
            require_shape(tensor, f"for axis {self.axis} of {list(x.shape)}, {role}", (x.shape[self.axis],))
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, scale: Array | None = None, bias: Array | None = None) -> Array:
        rows = self._rows(x.shape)
        y = standardized_reference(x.reshape(rows.shape), rows.axes, self.eps, centres=True).reshape(x.shape)
        y = np.moveaxis(y, self.axis, -1)
        y = y if scale is None else y * scale
        return np.moveaxis(y if bias is None else y + bias, -1, self.axis)

    def lower(
        self, build: NodeBuilder, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        rows, axis = self._rows(x.shape), resolve_axis(self.axis, x.shape)
        grouped = Reshape.of(shape=rows.shape).lower(build, x)
        standardized = lower_standardized(build, grouped, rows, self.eps, centres=True)

        def body(at: Indices) -> Expr:
            channel, width = at[axis], rows.shape[axis + 1]
            value = standardized(replaced(at, axis, channel // width, channel % width))
            value = value if scale is None else value * scale.at([channel])
            return value if bias is None else value + bias.at([channel])

        return build.map(x.shape, x.dtype, body)

    def gradient(
        self, op: Formulas, g: Value, y: Value, x: Value, scale: Value | None = None, *bias: Value
    ) -> Gradients:
        rows, axis = self._rows(x.shape), resolve_axis(self.axis, x.shape)
        scale = scale and scale.reshaped(replaced((1,) * len(x.shape), axis, *rows.shape[axis : axis + 2]))
        grouped = g.reshaped(rows.shape), x.reshaped(rows.shape)
        dx, *affine = (
            each.reshaped(x.shape) for each in _norm_gradients(op, *grouped, scale, rows.axes, self.eps, True)
        )
        return dx, *(_per_channel(op, each, axis) for each in affine)


class GroupNorm(ChannelNorm):
    """Splits the channels into `groups` groups, and normalizes each group within each item of the batch.

    The batch is axis 0, and the channels are along `axis`. `scale` and `bias` hold one number per channel.
    """

    name = "group_norm"

    groups: Positive

    def _groups(self, channels: int) -> int:
        return self.groups


class InstanceNorm(ChannelNorm):
    """`group_norm` with a group for each channel."""

    name = "instance_norm"

    def _groups(self, channels: int) -> Any:
        return maximum(channels, 1)


class BatchNorm(Operator):
    """`(x - mean) / sqrt(var + eps) * scale + bias`.

    The channels are along `axis`, and `scale`, `bias`, `mean` and `var` hold one number per channel. If they
    are constants, the operator becomes one multiply-add in f32. After a `conv2d` or a `linear`, that is done
    in the layer's own kernel.
    """

    name = "batch_norm"
    operands = ("x", "scale", "bias", "mean", "var")
    accepts = FLOATS

    axis: Integer = -1
    eps: Epsilon = 1e-5

    def infer(self, x: Tensor, *statistics: Tensor) -> Result:
        channels = x.shape[resolve_axis(self.axis, x.shape)]
        for role, tensor in zip(self.operands[1:], statistics, strict=True):
            require_shape(tensor, f"for axis {self.axis} of {list(x.shape)}, {role}", (channels,))
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, scale: Array, bias: Array, mean: Array, var: Array) -> Array:
        y = np.moveaxis(x, self.axis, -1) - mean
        y *= scale / np.sqrt(var + self.eps)
        y += bias
        return np.moveaxis(y, -1, self.axis)

    def lower(
        self, build: NodeBuilder, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor
    ) -> Tensor:
        factor = build.map(
            scale.shape,
            x.dtype.computed,
            lambda at: scale.at(at) * apply(Primitive.RSQRT, var.at(at) + self.eps),
        )

        def body(at: Indices) -> Expr:
            channel = [at[self.axis]]
            return apply(Primitive.FMA, x.at(at) - mean.at(channel), factor.at(channel), bias.at(channel))

        return build.map(x.shape, x.dtype, body)

    def gradient(
        self, op: Formulas, g: Value, y: Value, x: Value, scale: Value, bias: Value, mean: Value, var: Value
    ) -> Gradients:
        inverse, rank = op.rsqrt(var + self.eps), len(x.shape)
        factor, dbias = scale * inverse, _per_channel(op, g, self.axis)
        dscale = _per_channel(op, g * (x - _along(mean, self.axis, rank)), self.axis) * inverse
        return (
            g * _along(factor, self.axis, rank),
            dscale,
            dbias,
            -dbias * factor,
            -0.5 * dscale * factor * inverse,
        )


class BatchNormTraining(Operator):
    """`batch_norm` by the batch's own statistics, as in `y, mean, var = batch_norm_training(x, scale, bias)`.

    `mean` and `var` have one number per channel, and `var` is the biased variance. They are f32, or f64 for
    an f64 `x`. `scale` and `bias` may have any float dtype. To keep running statistics, make them states.
    """

    name = "batch_norm_training"
    operands = ("x", "scale?", "bias?")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {"scale": FLOATS, "bias": FLOATS}

    axis: Integer = -1
    eps: Epsilon = 1e-5

    def _rows(self, shape: Shape) -> Rows:
        return Rows(shape, replaced(range(len(shape)), resolve_axis(self.axis, shape)))

    def infer(self, x: Tensor, *affine: Tensor | None) -> tuple[Result, Result, Result]:
        channels = self._rows(x.shape).reduced_shape(keepdims=False)
        for role, tensor in zip(("scale", "bias"), affine, strict=False):
            require_shape(tensor, f"for axis {self.axis} of {list(x.shape)}, {role}", channels)
        statistic = Result(channels, x.dtype.computed)
        return Result(x.shape, x.dtype), statistic, statistic

    def reference(
        self, x: Array, scale: Array | None = None, bias: Array | None = None
    ) -> tuple[Array, Array, Array]:
        rows, x = self._rows(x.shape), np.moveaxis(x, self.axis, -1)
        mean = x.sum(others := tuple(range(x.ndim - 1))) / rows.length
        var = np.square(x - mean).sum(others) / rows.length
        y = (x - mean) / np.sqrt(var + self.eps) * (1 if scale is None else scale)
        return np.moveaxis(y if bias is None else y + bias, -1, self.axis), mean, var

    def lower(
        self, build: NodeBuilder, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, dtype = self._rows(x.shape), x.dtype.computed

        def averaged(element: Element) -> Tensor:
            total = rows.reduce(build, Combiner.SUM, dtype, element, keepdims=False)
            return build.map(total.shape, dtype, lambda at: total.at(at) / rows.length)

        def centred(at: Indices) -> Expr:
            return x.at(at) - mean.at([at[self.axis]])

        def scaled_inverse(at: Indices) -> Expr:
            inverse = apply(Primitive.RSQRT, var.at(at) + self.eps)
            return inverse if scale is None else inverse * cast(scale.at(at), dtype)

        def body(at: Indices) -> Expr:
            channel = [at[self.axis]]
            # With no FMA it has the same bits on every evaluation, so a pool or a gradient may recompute it.
            scaled = centred(at) * factor.at(channel)
            return scaled if bias is None else scaled + cast(bias.at(channel), dtype)

        mean = averaged(x.at)
        if x.dtype.is_half:
            # Both sums can then be taken where x is computed. What cancels is less than rounding x costs.
            squares = averaged(lambda at: x.at(at) * x.at(at))
            var = build.map(
                mean.shape,
                dtype,
                lambda at: apply(
                    Primitive.MAX, apply(Primitive.FMA, -mean.at(at), mean.at(at), squares.at(at)), 0
                ),
            )
        else:
            var = averaged(lambda at: centred(at) * centred(at))
        factor = build.map(var.shape, dtype, scaled_inverse)
        return build.map(x.shape, x.dtype, body), mean, var

    def gradient(
        self,
        op: Formulas,
        g: tuple[Value, Value, Value],
        y: tuple[Value, Value, Value],
        x: Value,
        scale: Value | None = None,
        *bias: Value,
    ) -> Gradients:
        (_, mean, var), count, rank = y, self._rows(x.shape).length, len(x.shape)
        dy, centred = g[0].to(var.dtype), x.to(var.dtype) - _along(mean, self.axis, rank)
        inverse = op.rsqrt(var + self.eps)
        factor = inverse * scale.to(var.dtype) if scale else inverse
        dbias, dscale = _per_channel(op, dy, self.axis), _per_channel(op, dy * centred, self.axis) * inverse
        # All that is the same for a whole channel is done once, which leaves two multiply-adds to an element.
        slope, offset = (2 * g[2] - factor * inverse * dscale) / count, (g[1] - factor * dbias) / count
        factor, slope, offset = (_along(each, self.axis, rank) for each in (factor, slope, offset))
        return dy * factor + (centred * slope + offset), dscale, dbias
