"""Views

These only rearrange elements, so they usually cost no kernel.
"""

import math
from itertools import accumulate
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from dynfuse.ir.bounded import at_most
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, Shape
from dynfuse.ir.expr import Expr, Tensor, within
from dynfuse.ir.index import Index, Indices, as_index, flatten, least, unflatten
from dynfuse.ir.sizes import agree, equal, maximum, may, minimum, where
from dynfuse.ops.along_axis import cut, flipped, folded, padded, spread
from dynfuse.ops.attributes import AnyCase, Count, Counts, Integer, Integers, Positive, Scalar, listed
from dynfuse.ops.base import Operator, Result, SingleMap, as_tuple
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.rules import (
    held,
    inverse_order,
    replaced,
    require,
    require_broadcast,
    resolve_axes,
    resolve_axis,
)

Bounds = Annotated[
    tuple[Integer | None, ...], BeforeValidator(listed, json_schema_input_type=int | list[int | None])
]

#: A kernel's arguments are limited, so more parts than this are joined in rounds.
_MOST_JOINED = 16


class Reshape(SingleMap):
    """The same elements, in row-major order, in another `shape`. One size may be -1, and is then inferred."""

    name = "reshape"
    only_moves = True

    shape: Integers

    def infer(self, x: Tensor) -> Result:
        known = [extent for extent in self.shape if extent != -1]
        cause = f"cannot reshape {list(x.shape)}, which has {x.size} elements, to {list(self.shape)}"
        require(all(may(extent >= 0) for extent in known), f"{cause}: no size but -1 may be negative")
        require(len(self.shape) - len(known) <= 1, f"{cause}: only one size may be -1")
        require(may(math.prod(known)) or -1 not in self.shape, f"{cause}: -1 is ambiguous beside 0")
        shape = tuple(x.size // math.prod(known) if extent == -1 else extent for extent in self.shape)
        require(agree(math.prod(shape), x.size), cause)
        return Result(shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        return x.at(unflatten(flatten(at, self.infer(x).shape), x.shape))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g.reshaped(x.shape)


class Squeeze(SingleMap):
    """Drops the axes of size 1, or only those of them that `axis` names. An axis of any other size stays."""

    name = "squeeze"
    only_moves = True

    axis: Integers | None = None

    def _squeezed(self, shape: Shape) -> Shape:
        axes = resolve_axes(self.axis, shape)
        return tuple(size for axis, size in enumerate(shape) if not (axis in axes and equal(size, 1)))

    def infer(self, x: Tensor) -> Result:
        return Result(self._squeezed(x.shape), x.dtype)

    def reference(self, x: Array) -> Array:
        return x.reshape(self._squeezed(x.shape))

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        return Reshape.of(shape=self._squeezed(x.shape)).element_at(at, x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g.reshaped(x.shape)


class Transpose(SingleMap):
    """Axis `i` of the result is axis `perm[i]` of `x`.

    Without `perm`, all the axes are reversed, as in NumPy. To swap only the last two axes of a product's
    operand, use `matmul` with `transpose_a` or `transpose_b`.
    """

    name = "transpose"
    only_moves = True

    perm: Integers | None = None

    def _order(self, shape: Shape) -> tuple[int, ...]:
        if self.perm is None:
            return tuple(reversed(range(len(shape))))
        require(len(self.perm) == len(shape), f"perm {list(self.perm)} must name each axis of {list(shape)}")
        return resolve_axes(self.perm, shape)

    def infer(self, x: Tensor) -> Result:
        return Result(tuple(x.shape[axis] for axis in self._order(x.shape)), x.dtype)

    def reference(self, x: Array) -> Array:
        return np.transpose(x, self.perm)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        order = self._order(x.shape)
        return x.at([at[order.index(axis)] for axis in range(len(order))])

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.transpose(g, perm=tuple(inverse_order(self._order(x.shape))))


class Broadcast(SingleMap):
    """Repeats `x` to fill `shape`, by NumPy's rules."""

    name = "broadcast"
    only_moves = True

    shape: Counts

    def infer(self, x: Tensor) -> Result:
        require_broadcast(x, "x", self.shape)
        return Result(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        return x.broadcast_at(at)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g


class Concat(Operator):
    """Joins tensors along `axis`. Their other sizes must be equal."""

    name = "concat"
    operands = ("x", "...")
    only_moves = True

    axis: Integer

    def infer(self, *parts: Tensor) -> Result:
        first = parts[0].shape
        axis = resolve_axis(self.axis, first)
        for part in parts:
            fits = len(part.shape) == len(first) and agree(replaced(part.shape, axis), replaced(first, axis))
            require(fits, f"cannot join shapes {list(first)} and {list(part.shape)} along axis {self.axis}")
        return Result(replaced(first, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def lower(self, build: NodeBuilder, *parts: Tensor) -> Tensor:
        result = self.infer(*parts)
        axis = resolve_axis(self.axis, result.shape)
        while len(parts) > _MOST_JOINED:
            runs = range(0, len(parts), _MOST_JOINED)
            parts = tuple(self.lower(build, *parts[start : start + _MOST_JOINED]) for start in runs)
        starts = accumulate((part.shape[axis] for part in parts), initial=0)
        placed = [(part, start) for part, start in zip(parts, starts, strict=False) if part.size]

        def body(at: Indices) -> Expr:
            *others, (last, own) = [(part, replaced(at, axis, at[axis] - start)) for part, start in placed]
            value = last.at(own, within(own, last.shape))
            for part, own in reversed(others):
                value = part.padded_at(own, value)
            return value

        return build.map(result.shape, result.dtype, body)

    def gradient(self, op: Formulas, g: Value, y: Value, *parts: Value) -> Gradients:
        return op.split(g, sizes=tuple(part.shape[self.axis] for part in parts), axis=self.axis)


class Stack(Concat):
    """Joins tensors of one shape along a new axis, which is `axis` in the result."""

    name = "stack"

    axis: Integer = 0

    def _with_new_axis(self, shape: Shape, size: int) -> Shape:
        rank = len(shape) + 1
        require(-rank <= self.axis < rank, f"axis {self.axis} is out of range for a result of rank {rank}")
        axis = resolve_axis(self.axis, (size, *shape))
        return (*shape[:axis], size, *shape[axis:])

    def infer(self, *parts: Tensor) -> Result:
        first = parts[0].shape
        for part in parts:
            require(agree(part.shape, first), f"cannot stack shapes {list(first)} and {list(part.shape)}")
        return Result(self._with_new_axis(first, len(parts)), parts[0].dtype)

    def reference(self, *parts: Array) -> Array:
        return np.stack(parts, self.axis)

    def lower(self, build: NodeBuilder, *parts: Tensor) -> Tensor:
        reshape = Reshape.of(shape=self._with_new_axis(parts[0].shape, 1))
        return Concat(axis=self.axis).lower(build, *(reshape.lower(build, part) for part in parts))

    def gradient(self, op: Formulas, g: Value, y: Value, *parts: Value) -> Gradients:
        pieces = as_tuple(op.split(g, parts=len(parts), axis=self.axis))
        return tuple(piece.reshaped(parts[0].shape) for piece in pieces)


class Split(Operator):
    """Cuts `x` along `axis` into `parts` equal pieces, or into pieces of the given `sizes`."""

    name = "split"
    only_moves = True

    parts: Annotated[Positive, Field(le=65536)] | None = None
    sizes: Counts | None = None
    axis: Integer = -1

    def _sizes(self, shape: Shape) -> Shape:
        extent = shape[resolve_axis(self.axis, shape)]
        require((self.parts is None) != (self.sizes is None), "give either parts or sizes")
        sizes = (extent // self.parts,) * self.parts if self.parts else self.sizes or ()
        pieces = f"{self.parts} equal parts" if self.parts else f"sizes {list(sizes)}"
        require(sizes and agree(sum(sizes), extent), f"cannot split an axis of size {extent} into {pieces}")
        return sizes

    def infer(self, x: Tensor) -> tuple[Result, ...]:
        axis = resolve_axis(self.axis, x.shape)
        return tuple(Result(replaced(x.shape, axis, size), x.dtype) for size in self._sizes(x.shape))

    def reference(self, x: Array) -> tuple[Array, ...]:
        return tuple(np.split(x, self.parts or np.cumsum(self.sizes or ())[:-1], self.axis))

    def lower(self, build: NodeBuilder, x: Tensor) -> tuple[Tensor, ...]:
        sizes = self._sizes(x.shape)
        return tuple(
            Slice.of(starts=(end - size,), ends=(end,), axes=(self.axis,)).lower(build, x)
            for size, end in zip(sizes, accumulate(sizes), strict=True)
        )

    def gradient(self, op: Formulas, g: Any, y: Any, x: Value) -> Value:
        return op.concat(*as_tuple(g), axis=self.axis)


class Slice(SingleMap):
    """Python's `start:end:step` on each of `axes`, which default to the first ones.

    Negative bounds count from the end, and bounds beyond the axis are clamped. A bound of `null` is like one
    that is left out in Python. `steps` default to 1.
    """

    name = "slice"
    only_moves = True

    starts: Bounds
    ends: Bounds
    axes: Integers | None = None
    steps: Integers | None = None

    def _slices(self, shape: Shape) -> tuple[slice, ...]:
        count = len(self.starts)
        axes = resolve_axes(range(count) if self.axes is None else self.axes, shape)
        steps = (1,) * count if self.steps is None else self.steps
        lengths = {count, len(self.ends), len(axes), len(steps)}
        require(len(lengths) == 1, "starts, ends, axes and steps must be equally long")
        require(all(steps), "a step cannot be 0")
        by_axis = dict(zip(axes, map(slice, self.starts, self.ends, steps), strict=True))
        return tuple(by_axis.get(axis, slice(None)) for axis in range(len(shape)))

    def infer(self, x: Tensor) -> Result:
        return Result(tuple(count for _, count in map(sliced_range, x.shape, self._slices(x.shape))), x.dtype)

    def reference(self, x: Array) -> Array:
        return x[self._slices(x.shape)]

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        parts = zip(at, x.shape, self._slices(x.shape), strict=True)
        return x.at(
            [index * (part.step or 1) + sliced_range(extent, part)[0] for index, extent, part in parts]
        )

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        for axis, (extent, part) in enumerate(zip(x.shape, self._slices(x.shape), strict=True)):
            step, (start, _) = part.step or 1, sliced_range(extent, part)
            skipped = start if step > 0 else extent - 1 - start
            if abs(step) != 1:
                g = cut(spread(g, axis, abs(step)), axis, None, extent - skipped)
            g = padded(g, axis, skipped, extent - skipped - g.shape[axis])
            g = g if step > 0 else flipped(g, axis)
        return g


def sliced_range(extent: int, part: slice) -> tuple[Any, Any]:
    """The start and the length of `range(extent)[part]`, for symbolic numbers too."""
    step = part.step or 1
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    start, stop = (
        end if bound is None else where(bound < 0, maximum(bound + extent, low), minimum(bound, high))
        for bound, end in zip((part.start, part.stop), (low, high) if step > 0 else (high, low), strict=True)
    )
    return start, maximum(-((start - stop) // step), 0)


class Pad(SingleMap):
    """Adds `pads`, a `[before, after]` pair for each axis.

    In `constant` mode, the new elements are `value`. `edge` repeats the nearest element, `reflect` mirrors
    the elements without repeating the edge, and `wrap` takes the elements from the other end.
    """

    name = "pad"

    pads: tuple[tuple[Count, Count], ...]
    mode: Annotated[Literal["constant", "edge", "reflect", "wrap"], AnyCase] = "constant"
    value: Scalar = 0

    def infer(self, x: Tensor) -> Result:
        cause = f"pads needs a [before, after] pair for each axis of {list(x.shape)}"
        require(len(self.pads) == len(x.shape), cause)
        held(self.value, x.dtype, "the value")
        growth = list(zip(x.shape, map(sum, self.pads), strict=True))
        has_source = all(may(extent) or agree(added, 0) for extent, added in growth)
        require(has_source or self.mode == "constant", f"mode {self.mode} cannot extend an empty axis")
        return Result(tuple(extent + added for extent, added in growth), x.dtype)

    def reference(self, x: Array) -> Array:
        if not x.ndim:
            return x
        if self.mode == "constant":
            return np.pad(x, self.pads, constant_values=np.array(self.value, x.dtype))
        return np.pad(x, self.pads, self.mode)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        shifted = [index - before for index, (before, _) in zip(at, self.pads, strict=True)]
        if self.mode == "constant":
            return x.padded_at(shifted, self.value)
        return x.at(list(map(self._source, shifted, x.shape)))

    def _source(self, index: Index, extent: int) -> Index:
        last = extent - 1
        if last == 0:
            return as_index(0)
        if self.mode == "edge":
            return index.clamped(0, last)
        if self.mode == "wrap":
            return index % extent
        is_mirrored_once = at_most(-last, index.low) and at_most(index.high, 2 * last)
        phase = abs(index) if is_mirrored_once else index % maximum(2 * last, 1)
        return least(phase, 2 * last - phase)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        for axis, (extent, (before, after)) in enumerate(zip(x.shape, self.pads, strict=True)):
            g = g if before == after == 0 else self._unpadded(g, axis, before, extent)
        return g

    def _unpadded(self, g: Value, axis: int, before: int, extent: int) -> Value:
        """Along one axis, the gradient of each new element is added to that of its source."""
        inner, last = cut(g, axis, before, before + extent), extent - 1
        if self.mode == "constant":
            return inner
        if self.mode == "edge":
            margins = cut(g, axis, 0, before), cut(g, axis, before + extent, None)
            first, final = (g.op.sum(margin, axis=(axis,), keepdims=True) for margin in margins)
            return inner + padded(first, axis, 0, last) + padded(final, axis, last, 0)
        if self.mode == "wrap" or not last:
            return folded(g, axis, before, extent)
        period = folded(g, axis, before, 2 * last)
        return cut(period, axis, 0, extent) + padded(
            flipped(cut(period, axis, extent, None), axis), axis, 1, 1
        )
