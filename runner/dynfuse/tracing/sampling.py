"""Reads images at positions that are data."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size, agree, maximum
from dynfuse.ops.rules import require
from dynfuse.tracing.trace import Trace
from dynfuse.tracing.values import Value

#: For each mode, the pixels that it reads along an axis, counted from the one at or before the position.
_TAPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
_PADDINGS = ("zeros", "border", "reflection")
_CUBIC_A = -0.75


class _Axis(NamedTuple):
    trace: Trace
    size: Size
    padding: str
    align_corners: bool

    def position(self, coordinate: Value) -> Value:
        """In pixels, from a coordinate between -1 and 1."""
        call = self.trace.call
        stretched = call("mul", call("add", coordinate, 1), self.size - self.align_corners)
        return call("mul", stretched if self.align_corners else call("sub", stretched, 1), 0.5)

    def padded(self, position: Value) -> Value:
        """The position inside the image that stands for this one. With zeros, there may be none."""
        call = self.trace.call
        if self.padding == "reflection":
            span, margin = maximum(self.size - self.align_corners, 1), 0 if self.align_corners else 0.5
            phase = call("fmod", call("abs", call("add", position, margin)), 2 * span)
            position = call("sub", call("minimum", phase, call("sub", 2 * span, phase)), margin)
        return position if self.padding == "zeros" else self.clamped(position)

    def clamped(self, position: Value) -> Value:
        return self.trace.call("clamp", position, min=0, max=self.size - 1)


def grid_sample(
    trace: Trace,
    x: Value,
    grid: Value,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Value:
    """PyTorch's `grid_sample` and ONNX's GridSample, for any number of spatial axes.

    `x` is [batch, channels, *sizes], and `grid` [batch, *points, axes], in the order x, y, z.
    `mode` is nearest, linear or cubic, and `padding` zeros, border or reflection.
    """
    require(mode in _TAPS, f"the mode {mode} is unknown")
    require(padding in _PADDINGS, f"the padding {padding} is unknown")
    require(
        x.rank == grid.rank > 2 and agree((x.shape[0], x.rank - 2), (grid.shape[0], grid.shape[-1])),
        f"a grid shaped {list(grid.shape)} cannot sample images shaped {list(x.shape)}",
    )
    require(grid.dtype.is_float, f"the grid must hold floats, but is {grid.dtype}")
    call, (batch, channels, *sizes), points = trace.call, x.shape, grid.shape[1:-1]
    count, taps = math.prod(points), len(_TAPS[mode])
    rows = trace.reshape(trace.cast(grid, grid.dtype.computed), (batch, 1, count, len(sizes)))

    # Each spatial axis has its taps along an axis of its own, so that they broadcast to a whole window.
    offset: Value | None = None
    weights, inside = [], []
    for number, size in enumerate(sizes):
        axis, column = _Axis(trace, size, padding, align_corners), len(sizes) - 1 - number
        pixels, weight = _taps(axis, axis.position(trace.cut(rows, -1, column, column + 1)), mode)
        shape = (batch, 1, count, *(taps if each == number else 1 for each in range(len(sizes))))
        pixels = trace.reshape(pixels, shape)
        index = trace.cast(axis.clamped(pixels), DType.I32)
        offset = call("add", call("mul", offset, size), index) if offset else index
        weights += [trace.reshape(weight, shape)] if weight else []
        inside += [call("eq", axis.clamped(pixels), pixels)] if padding == "zeros" else []
    assert offset

    window, reads = offset.shape[3:], count * taps ** len(sizes)
    offsets = trace.broadcast(trace.reshape(offset, (batch, 1, reads)), (batch, channels, reads))
    planes = trace.reshape(x, (batch, channels, math.prod(sizes)))
    y = trace.reshape(call("gather_elements", planes, offsets, axis=2), (batch, channels, count, *window))
    if weights:
        y = _weighted(trace, y, weights)
    if inside:
        y = call("where", reduce(partial(call, "logical_and"), inside), y, 0)
    if weights:
        y = trace.cast(call("sum", y, axis=list(range(3, y.rank))), x.dtype)
    return trace.reshape(y, (batch, channels, *points))


def _weighted(trace: Trace, pixels: Value, weights: Sequence[Value]) -> Value:
    weight = reduce(partial(trace.call, "mul"), weights)
    dtype = pixels.dtype.computed if pixels.dtype.is_float else weight.dtype
    return trace.call("mul", trace.cast(pixels, dtype), trace.cast(weight, dtype))


def _taps(axis: _Axis, position: Value, mode: str) -> tuple[Value, Value | None]:
    """The pixels around each position, along a last axis, and their weights."""
    trace, call = axis.trace, axis.trace.call
    if mode == "nearest":
        return call("round", axis.padded(position)), None
    if mode == "linear":
        position = axis.padded(position)
    first, steps = call("floor", position), _TAPS[mode]
    along = call("arange", start=steps[0], stop=steps[-1] + 1, dtype=position.dtype)
    pixels = call("add", first, along)
    distance = call("abs", call("sub", call("sub", position, first), along))
    if mode == "linear":
        return pixels, call("sub", 1, distance)
    near = _polynomial(trace, distance, [_CUBIC_A + 2, -(_CUBIC_A + 3), 0, 1])
    far = _polynomial(trace, distance, [_CUBIC_A, -5 * _CUBIC_A, 8 * _CUBIC_A, -4 * _CUBIC_A])
    return axis.padded(pixels), call("where", call("le", distance, 1), near, far)


def _polynomial(trace: Trace, x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule, from the highest power."""
    total = trace.numbers(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = trace.call("add", trace.call("mul", total, x), coefficient)
    return total
