"""Scatters

The result is `x`, with `values` written at the positions that `indices` gives. Negative indices count from
the end. An index that is out of range raises an error when the results are collected.

Without `reduce`, if several values go to one position, the last one wins. With `reduce`, they are all
combined with the element of `x` at that position. They are combined in a fixed order, so every run gives the
same bits. f16 and bf16 are combined in f32.

If there are more than a few indices, they are sorted first. Scattering M indices into N positions then costs
about (M + N) log M, however many of them collide.

A scatter from a state to its `next` [writes in place](loops.md#caches), so its cost does not depend on N.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np

from dynfuse.ir.bounded import at_most
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Put, Tensor, cast, checked, constant, lookup, select, within
from dynfuse.ir.float_classes import reference_product
from dynfuse.ir.index import Indices, flatten, unflatten
from dynfuse.ir.nodes import Combiner
from dynfuse.ops.attributes import AnyCase, Integer
from dynfuse.ops.base import INTEGERS, DTypeClass, Overwriting, Result
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.gathers import in_range, indexed_axis, out_of_range, position_of
from dynfuse.ops.rules import replaced, require, require_broadcast, resolve_axis
from dynfuse.ops.segments import Element, Places, Updates, final_targets, scattered

_COMBINERS = {"add": Combiner.SUM, "mul": Combiner.PROD, "max": Combiner.MAX, "min": Combiner.MIN}
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class _Lines(NamedTuple):
    """A scatter as independent lines of places, which are indexed (outer, place, inner, column)."""

    #: The sizes of the axes that the indices name.
    extents: Shape
    updates: Updates
    indices_in_x: Callable[[Indices], Indices]

    @property
    def places(self) -> int:
        return math.prod(self.extents)


class Scatter(Overwriting):
    operands = ("x", "indices", "values")
    independent: ClassVar[Mapping[str, DTypeClass]] = {"indices": INTEGERS}

    reduce: Annotated[Literal["none", "add", "mul", "max", "min"], AnyCase] = "none"

    def _with_rows(self, x: Array, targets: Array, rows: Array) -> Array:
        """A copy of `x` with each of `rows` at its target, along the first axis."""

        def updated(old: Array, new: Array) -> Array:
            result = old.copy()
            if self.reduce == "none":
                distinct, from_the_end = np.unique(targets[::-1], return_index=True)
                result[distinct] = new[::-1][from_the_end]
            else:
                _UFUNCS[self.reduce].at(result, targets, new)
            return result

        return reference_product(updated, x, rows) if self.reduce == "mul" else updated(x, rows)

    def _lines(self, x: Tensor, indices: Tensor, values: Tensor) -> _Lines:
        raise NotImplementedError

    def _scattered(self, build: NodeBuilder, x: Tensor, lines: _Lines, places: Places) -> Tensor:
        def old(at: Indices) -> Expr:
            return x.at(lines.indices_in_x(at))

        return scattered(build, places, x.dtype, old, lines.updates, _COMBINERS.get(self.reduce))

    def lower_writes(self, build: NodeBuilder, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        """Only the last update of a place writes, so no two writes meet."""
        lines = self._lines(x, indices, values)
        updates = lines.updates
        target: Element = updates.target
        value: Element = updates.value
        if not at_most(updates.count, 1):
            key = self, indices, lines.extents
            target = build.once(key, lambda: final_targets(build, lines.places, updates)).at
        if self.reduce != "none":
            # They read the old elements, so they are stored before any is replaced.
            totals = self._scattered(build, x, lines, Places.of_targets(build, lines.places, updates))
            build.materialized.add(totals)
            value = totals.at

        def put(at: Indices) -> Expr:
            place = target(at[:3])
            there = lines.indices_in_x(replaced(at, 1, lookup(place, lines.places)))
            return Put(value(at), flatten(there, x.shape), place >= 0)

        return build.map(updates.shape(updates.count), x.dtype, put)

    def _picked(self, op: Formulas, x: Value, indices: Value) -> Value:
        """The element of `x` that each value goes to."""
        raise NotImplementedError

    def gradient(
        self, op: Formulas, g: Value, y: Value, x: Value, indices: Value, values: Value
    ) -> Gradients:
        def scatter(reduce: str, old: Value, new: Value | float) -> Value:
            return op.apply(self.model_copy(update={"reduce": reduce}), old, indices, new)  # type: ignore[no-any-return]

        def picked(each: Value) -> Value:
            return self._picked(op, each, indices)

        def count(in_x: Value, in_values: Value) -> Value:
            return scatter("add", in_x.to(DType.I32), in_values.to(DType.I32))

        if self.reduce == "add":
            return g, None, picked(g)
        shape = picked(g).shape
        values = op.broadcast(op.cast(values, to=g.dtype), shape=shape)
        if self.reduce == "none":
            turns = op.arange(stop=math.prod(shape)).reshaped(shape)
            last = scatter("none", op.broadcast(op.cast(-1, to=DType.I64), shape=x.shape), turns)
            return op.where(last < 0, g, 0), None, op.where(op.eq(picked(last), turns), picked(g), 0)
        if self.reduce != "mul":
            wins = op.eq(x, y), op.eq(values, picked(y))
            share = g.to(g.dtype.computed) / op.maximum(count(*wins), 1).to(g.dtype.computed)
            return op.where(wins[0], share, 0), None, op.where(wins[1], picked(share), 0)
        # The product of a factor's fellows, without dividing by 0. A zero among them stays a factor.
        is_zero = op.eq(x, 0), op.eq(values, 0)
        zeros = op.where(is_zero[0], x, 0), op.where(is_zero[1], values, 0)
        nonzeros = op.where(is_zero[0], 1, x), op.where(is_zero[1], 1, values)
        totals = g * scatter("mul", *nonzeros), scatter("add", *zeros), count(*is_zero)

        def of_fellows(own: int, product: Value, zero: Value, how_many: Value) -> Value:
            others = how_many - is_zero[own].to(DType.I32)
            factor = op.where(others < 1, 1, op.where(others < 2, zero - zeros[own], 0))
            return product / nonzeros[own] * factor

        return of_fellows(0, *totals), None, of_fellows(1, *map(picked, totals))


def _require_sortable(updates: int, places: int) -> None:
    """An update's place and its position are sorted as one integer of 64 bits."""
    require(updates <= 2**30, "there are too many indices: the limit is 2**30")
    require(places <= 2**34, "there are too many places to index: the limit is 2**34")


def _target(row: Sequence[Expr], extents: Shape) -> Expr:
    """The row-major position that a row of indices names."""
    target = constant(0, DType.I64)
    for index, extent in zip(row, extents, strict=True):
        position, fault = position_of(index, extent)
        safe = checked(select(fault, 0, position), fault, out_of_range(extent))
        target = target * extent + cast(safe, DType.I64)
    return target


class ScatterElements(Scatter):
    """Writes one element of `values` for each element of `indices`.

    The index gives the position along `axis`. Along the other axes, the position is that of the index itself.

    This is ONNX's ScatterElements, and `torch.scatter`. `values` broadcasts to the shape of `indices`, so
    `scatter_elements(zeros, bins, 1, reduce=add)` is a histogram.
    """

    name = "scatter_elements"

    axis: Integer = 0

    def infer(self, x: Tensor, indices: Tensor, values: Tensor) -> Result:
        axis = indexed_axis(self.axis, x, indices)
        require_broadcast(values, "values", indices.shape)
        _require_sortable(indices.shape[axis], x.shape[axis])
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, indices: Array, values: Array) -> Array:
        if not (x.size and indices.size):
            return x
        grid = np.indices(indices.shape, sparse=True)
        at = replaced(grid, self.axis % x.ndim, in_range(indices, x.shape[self.axis]))
        targets = np.ravel_multi_index(at, x.shape, mode="wrap").ravel()
        return self._with_rows(x.ravel(), targets, np.broadcast_to(values, indices.shape).ravel()).reshape(
            x.shape
        )

    def _picked(self, op: Formulas, x: Value, indices: Value) -> Value:
        return op.gather_elements(x, indices, axis=self.axis)

    def lower(self, build: NodeBuilder, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        if not (x.size and indices.size):
            return build.map(x.shape, x.dtype, x.at)
        axis, lines = resolve_axis(self.axis, x.shape), self._lines(x, indices, values)
        before, after = indices.shape[:axis], indices.shape[axis + 1 :]
        result = self._scattered(build, x, lines, Places(lines.places))

        def element(at: Indices) -> Expr:
            has_indices = within(at, replaced(indices.shape, axis, lines.places))
            folded = (flatten(at[:axis], before), at[axis], flatten(at[axis + 1 :], after), 0)
            return select(has_indices, result.at(folded, has_indices), x.at(at))

        return build.map(x.shape, x.dtype, element)

    def _lines(self, x: Tensor, indices: Tensor, values: Tensor) -> _Lines:
        axis = resolve_axis(self.axis, x.shape)
        before, after, extents = indices.shape[:axis], indices.shape[axis + 1 :], (x.shape[axis],)

        def unfolded(at: Indices) -> Indices:
            return (*unflatten(at[0], before), at[1], *unflatten(at[2], after))

        updates = Updates(
            outer=math.prod(before),
            count=indices.shape[axis],
            inner=math.prod(after),
            width=1,
            target=lambda at: _target([indices.at(unfolded(at))], extents),
            value=lambda at: values.broadcast_at(unfolded(at)),
        )
        return _Lines(extents, updates, unfolded)


class ScatterNd(Scatter):
    """Each row along the last axis of `indices` indexes the leading axes of `x`, as in ONNX's ScatterND.

    `values` broadcasts to the shape that `gather_nd(x, indices)` has.
    """

    name = "scatter_nd"

    def infer(self, x: Tensor, indices: Tensor, values: Tensor) -> Result:
        shapes = f"x is {list(x.shape)} and indices {list(indices.shape)}"
        require(
            indices.shape and indices.shape[-1] <= len(x.shape),
            f"a row of indices, along its last axis, can name only the axes that x has: {shapes}",
        )
        *rows, depth = indices.shape
        require_broadcast(values, "values", (*rows, *x.shape[depth:]))
        _require_sortable(math.prod(rows), math.prod(x.shape[:depth]))
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, indices: Array, values: Array) -> Array:
        *rows, depth = indices.shape
        if not x.size * math.prod(rows):
            return x
        targets = np.zeros(rows, np.intp)
        for column, extent in zip(np.moveaxis(indices, -1, 0), x.shape, strict=False):
            targets = targets * extent + in_range(column, extent) % extent
        width = math.prod(x.shape[depth:])
        slices = np.broadcast_to(values, (*rows, *x.shape[depth:])).reshape(-1, width)
        return self._with_rows(x.reshape(-1, width), targets.ravel(), slices).reshape(x.shape)

    def _picked(self, op: Formulas, x: Value, indices: Value) -> Value:
        *rows, depth = indices.shape
        return op.gather_nd(x, indices) if depth else op.broadcast(x, shape=(*rows, *x.shape))

    def lower(self, build: NodeBuilder, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        rows, depth = indices.shape[:-1], indices.shape[-1]
        if not x.size * math.prod(rows):
            return build.map(x.shape, x.dtype, x.at)
        leading, trailing, lines = x.shape[:depth], x.shape[depth:], self._lines(x, indices, values)
        slices = self._scattered(build, x, lines, Places(lines.places))
        return build.map(
            x.shape,
            x.dtype,
            lambda at: slices.at((0, flatten(at[:depth], leading), 0, flatten(at[depth:], trailing))),
        )

    def _lines(self, x: Tensor, indices: Tensor, values: Tensor) -> _Lines:
        rows, depth = indices.shape[:-1], indices.shape[-1]
        leading, trailing = x.shape[:depth], x.shape[depth:]

        def target(at: Indices) -> Expr:
            row = unflatten(at[1], rows)
            return _target([indices.at((*row, column)) for column in range(depth)], leading)

        updates = Updates(
            outer=1,
            count=math.prod(rows),
            inner=1,
            width=math.prod(trailing),
            target=target,
            value=lambda at: values.broadcast_at((*unflatten(at[1], rows), *unflatten(at[3], trailing))),
        )
        return _Lines(leading, updates, lambda at: (*unflatten(at[1], leading), *unflatten(at[3], trailing)))
