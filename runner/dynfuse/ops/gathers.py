"""Gathers

Negative indices count from the end. An index that is out of range reads nothing out of bounds, and raises an
error when the results are collected.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from dynfuse.ir.bounded import highest
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, cast, checked, lookup, select
from dynfuse.ir.index import Index, Indices
from dynfuse.ir.sizes import agree, may
from dynfuse.ops.attributes import Count, Integer
from dynfuse.ops.base import INTEGERS, DTypeClass, Result, SingleMap
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.rules import an_axis_of, inverse_order, replaced, require, resolve_axis


def position_of(index: Expr, extent: int) -> tuple[Expr, Expr]:
    """An index from data, counted from the front, and whether it is out of range."""
    is_narrow = max(index.dtype.highest, highest(extent)) <= DType.I32.highest
    position = cast(index, DType.I32 if is_narrow else DType.I64)
    position = select(position < 0, position + extent, position)
    return position, (position < 0) | (position >= extent)


def out_of_range(extent: int) -> str:
    return f"an index is out of range for {an_axis_of(extent)}"


def _element(x: Tensor, at: Sequence[Index | Expr]) -> Expr:
    """`x` at indices, of which those that are expressions come from data."""
    indices, faults = [], []
    for index, extent in zip(at, x.shape, strict=True):
        if isinstance(index, Expr):
            position, fault = position_of(index, extent)
            faults.append((fault, extent))
            index = lookup(position, extent)
        indices.append(index)
    value = x.at(indices)
    for fault, extent in faults:
        value = checked(value, fault, out_of_range(extent))
    return value


def in_range(indices: Array, extent: int) -> Array:
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        require(-extent <= index < extent, f"index {index} is out of range for an axis of size {extent}")
    return indices.astype(np.intp)


def indexed_axis(given: int, x: Tensor, indices: Tensor) -> int:
    """Counted from the front. Along the other axes, each index keeps its own position in `x`."""
    axis = resolve_axis(given, x.shape)
    others = zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=False)
    require(
        len(indices.shape) == len(x.shape) and all(may(own <= limit) for own, limit in others),
        f"indices, shaped {list(indices.shape)}, must fit in {list(x.shape)} but for axis {given}",
    )
    return axis


def _added_to_zeros(
    op: Formulas, scatter: str, shape: Shape, at: Value, g: Value, **attributes: int
) -> Value:
    zeros = op.broadcast(op.cast(0, to=g.dtype), shape=shape)
    return op.call(scatter, zeros, at, g, reduce="add", **attributes)  # type: ignore[no-any-return]


def _as_tensor(op: Formulas, indices: Value) -> Value:
    return indices if indices.number is None else op.cast(indices, to=indices.dtype)


class Picking(SingleMap):
    operands = ("x", "indices")
    independent: ClassVar[Mapping[str, DTypeClass]] = {"indices": INTEGERS}


class Gather(Picking):
    """Picks the slices of `x` along `axis` that `indices` name, as `numpy.take` does."""

    name = "gather"

    axis: Integer = 0

    def infer(self, x: Tensor, indices: Tensor) -> Result:
        return Result(replaced(x.shape, resolve_axis(self.axis, x.shape), *indices.shape), x.dtype)

    def reference(self, x: Array, indices: Array) -> Array:
        axis = self.axis % x.ndim
        shape = replaced(x.shape, axis, *indices.shape)
        if not math.prod(shape):
            return np.empty(shape, x.dtype)
        return np.take(x, in_range(indices, x.shape[axis]), axis)

    def element_at(self, at: Indices, x: Tensor, indices: Tensor) -> Expr:
        axis = resolve_axis(self.axis, x.shape)
        end = axis + len(indices.shape)
        return _element(x, (*at[:axis], indices.at(at[axis:end]), *at[end:]))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, indices: Value) -> Value:
        """With the axis in front, each index names a whole slice, so the indices are sorted only once."""
        axis, count = resolve_axis(self.axis, x.shape), math.prod(indices.shape)
        order = (axis, *replaced(range(len(x.shape)), axis))
        slices = op.transpose(g.reshaped(replaced(x.shape, axis, count)), perm=order)
        rows, shape = _as_tensor(op, indices).reshaped((count, 1)), tuple(x.shape[each] for each in order)
        totals = _added_to_zeros(op, "scatter_nd", shape, rows, slices)
        return op.transpose(totals, perm=tuple(inverse_order(order))) if axis else totals


class GatherElements(Picking):
    """Picks one element of `x` for each element of `indices`, as `torch.gather` does.

    The index gives the position along `axis`. Along the other axes, the position is that of the index itself.
    """

    name = "gather_elements"

    axis: Integer = 0

    def infer(self, x: Tensor, indices: Tensor) -> Result:
        indexed_axis(self.axis, x, indices)
        return Result(indices.shape, x.dtype)

    def reference(self, x: Array, indices: Array) -> Array:
        grid = np.indices(indices.shape, sparse=True)
        return np.asarray(x[replaced(grid, self.axis % x.ndim, in_range(indices, x.shape[self.axis]))])

    def element_at(self, at: Indices, x: Tensor, indices: Tensor) -> Expr:
        axis = resolve_axis(self.axis, x.shape)
        return _element(x, (*at[:axis], indices.at(at), *at[axis + 1 :]))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, indices: Value) -> Value:
        return _added_to_zeros(op, "scatter_elements", x.shape, indices, g, axis=self.axis)


class GatherNd(Picking):
    """Each row along the last axis of `indices` indexes the leading axes of `x`.

    `x` and `indices` share their first `batch_dims` axes, and the rows index the axes after those.
    """

    name = "gather_nd"

    batch_dims: Count = 0

    def infer(self, x: Tensor, indices: Tensor) -> Result:
        shared, shapes = self.batch_dims, f"x is {list(x.shape)} and indices {list(indices.shape)}"
        require(
            shared < len(indices.shape) and agree(x.shape[:shared], indices.shape[:shared]),
            f"the first batch_dims={shared} axes must agree, and indices needs one more: {shapes}",
        )
        end = shared + indices.shape[-1]
        require(shared < end <= len(x.shape), f"a row of indices must name one or more axes of x: {shapes}")
        return Result(indices.shape[:-1] + x.shape[end:], x.dtype)

    def reference(self, x: Array, indices: Array) -> Array:
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_dims]
        columns = map(in_range, np.moveaxis(indices, -1, 0), x.shape[self.batch_dims :])
        return np.asarray(x[(*batch, *columns)])

    def element_at(self, at: Indices, x: Tensor, indices: Tensor) -> Expr:
        rank = len(indices.shape) - 1
        row = [indices.at((*at[:rank], column)) for column in range(indices.shape[-1])]
        return _element(x, (*at[: self.batch_dims], *row, *at[rank:]))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, indices: Value) -> Value:
        *rows, _ = indices.shape
        batch = [
            op.broadcast(op.arange(stop=size).reshaped((size, *[1] * (len(rows) - axis))), shape=(*rows, 1))
            for axis, size in enumerate(rows[: self.batch_dims])
        ]
        whole = op.concat(*batch, indices.to(DType.I64), axis=-1) if batch else indices
        return _added_to_zeros(op, "scatter_nd", x.shape, whole, g)
