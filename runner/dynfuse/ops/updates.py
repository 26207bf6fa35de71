"""Updates"""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Put, Tensor, cast, checked, constant, index_value, lookup, select
from dynfuse.ir.index import Index, Indices, flatten
from dynfuse.ir.sizes import agree, may
from dynfuse.ops.attributes import Integer
from dynfuse.ops.base import INTEGERS, DTypeClass, Overwriting, Result, SingleMap
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.rules import an_axis_of, replaced, require, resolve_axis


class _Span(NamedTuple):
    """What an update writes along its axis. It is empty where it would not fit."""

    start: Expr
    taken: Expr
    fits: Expr


def for_batch_entry(numbers: Tensor, entry: Index) -> Expr:
    """Of a tensor that has one number in all, or one for each entry of a batch, as i64."""
    return cast(numbers.at([0 if extent == 1 else entry for extent in numbers.shape]), DType.I64)


def require_one_or_each(numbers: Tensor | None, role: str, entries: int, each: str) -> None:
    if numbers is not None:
        require(
            numbers.shape == (entries,)
            or all(agree(extent, 1) for extent in numbers.shape)
            or agree(numbers.shape, (entries,)),
            f"{role} must be a scalar{each}, but is shaped {list(numbers.shape)}",
        )


class Update(SingleMap, Overwriting):
    """`x`, with `values` written from `start` along `axis`. The other axes of the two must match.

    With `count`, only that many of `values` are written, from the first on. `start` and `count` are each a
    scalar, or have one element for each index of the first axis. Writing outside `x` raises an error when the
    results are collected. An update from a state to its `next` costs only the elements that it writes.
    """

    name = "update"
    operands = ("x", "values", "start", "count?")
    independent: ClassVar[Mapping[str, DTypeClass]] = {"start": INTEGERS, "count": INTEGERS}

    axis: Integer = 0

    def infer(self, x: Tensor, values: Tensor, start: Tensor, count: Tensor | None = None) -> Result:
        axis = resolve_axis(self.axis, x.shape)
        shapes = f"x is {list(x.shape)} and values {list(values.shape)}"
        require(
            len(values.shape) == len(x.shape)
            and agree(replaced(values.shape, axis), replaced(x.shape, axis)),
            f"values must match x but for axis {self.axis}: {shapes}",
        )
        require(count or may(values.shape[axis] <= x.shape[axis]), f"values do not fit in x: {shapes}")
        each = f", or have one element for each of the {x.shape[0]} indices of the first axis" if axis else ""
        for role, numbers in (("start", start), ("count", count)):
            require_one_or_each(numbers, role, x.shape[0] if axis else 1, each)
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, values: Array, start: Array, count: Array | None = None) -> Array:
        axis, result = self.axis % x.ndim, x.copy()
        length, extent = values.shape[axis], x.shape[axis]
        entries = [slice(entry, entry + 1) for entry in range(len(x))] if axis else [slice(None)]
        numbers = (start, length if count is None else count)
        starts, counts = (np.broadcast_to(np.ravel(each), len(entries)).tolist() for each in numbers)
        for entry, first, taken in zip(entries, starts, counts, strict=True) if x.size else ():
            require(0 <= taken <= length, f"update has a count of {taken}, but {length} values")
            require(
                0 <= first <= extent - taken,
                f"update writes {taken} from index {first}, outside an axis of size {extent}",
            )
            target, source = (np.moveaxis(each[entry], axis, 0) for each in (result, values))
            target[first : first + taken] = source[:taken]
        return result

    def element_at(
        self, at: Indices, x: Tensor, values: Tensor, start: Tensor, count: Tensor | None = None
    ) -> Expr:
        axis = resolve_axis(self.axis, x.shape)
        span = self._span(at, x, values, start, count)
        position = index_value(at[axis]) - span.start
        value = values.at(replaced(at, axis, lookup(position, values.shape[axis])))
        return self._checked(select((position >= 0) & (position < span.taken), value, x.at(at)), span, x)

    def lower_writes(
        self, build: NodeBuilder, x: Tensor, values: Tensor, start: Tensor, count: Tensor | None = None
    ) -> Tensor:
        axis = resolve_axis(self.axis, x.shape)

        def put(at: Indices) -> Expr:
            span = self._span(at, x, values, start, count)
            offset = flatten(replaced(at, axis, lookup(span.start, x.shape[axis]) + at[axis]), x.shape)
            is_written = index_value(at[axis]) < span.taken if count else span.fits
            return Put(self._checked(values.at(at), span, x), offset, is_written)

        return build.map(values.shape, x.dtype, put)

    def _span(self, at: Indices, x: Tensor, values: Tensor, start: Tensor, count: Tensor | None) -> _Span:
        length, extent = values.shape[self.axis], x.shape[self.axis]
        first = for_batch_entry(start, at[0])
        taken = for_batch_entry(count, at[0]) if count else constant(length, DType.I64)
        fits = (taken >= 0) & (taken <= length) & (first >= 0) & (first <= extent - taken)
        return _Span(first, select(fits, taken, 0), fits)

    def _checked(self, value: Expr, span: _Span, x: Tensor) -> Expr:
        message = f"update reaches outside its values, or outside {an_axis_of(x.shape[self.axis])}"
        return checked(value, ~span.fits, message)

    def gradient(
        self,
        op: Formulas,
        g: Value,
        y: Value,
        x: Value,
        values: Value,
        start: Value,
        count: Value | None = None,
    ) -> Gradients:
        axis, rank = resolve_axis(self.axis, x.shape), len(x.shape)
        kept = op.apply(self, g, op.full(0, shape=values.shape, dtype=g.dtype), start, count)
        if not x.shape[axis]:
            return kept, None

        def by_entry(numbers: Value) -> Value:
            wide = op.cast(numbers, to=DType.I64)
            return wide.reshaped((math.prod(wide.shape), *[1] * (rank - 1)))

        length = values.shape[axis]
        offsets = op.arange(stop=length).reshaped(replaced((1,) * rank, axis, length))
        positions = by_entry(start) + offsets
        if count:
            positions = op.where(offsets < by_entry(count), positions, 0)
        written = op.gather_elements(g, op.broadcast(positions, shape=values.shape), axis=axis)
        return kept, op.where(offsets < by_entry(count), written, 0) if count else written
