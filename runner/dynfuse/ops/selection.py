"""Selection"""

from collections.abc import Callable

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, apply, cast, index_value, lookup, non_negative, select, within
from dynfuse.ir.index import Index, Indices
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.attributes import Count, Integer
from dynfuse.ops.base import NUMBERS, Operator, Result
from dynfuse.ops.logic import is_nan
from dynfuse.ops.rules import replaced, require, resolve_axis

#: Up to this k, a tournament compares each element with a few times k others. Above it, the axis is sorted.
_LARGEST_TOURNAMENT = 256
_SMALLEST_HEAT = 128


class TopK(Operator):
    """The `k` largest elements along `axis`, or the smallest, in order; and their positions, as i64.

    Of equal elements the earlier comes first, and NaN is the largest. The work is proportional to the length
    times `k`, or for `k` above 256, to that of a sorting network.
    """

    name = "top_k"
    accepts = NUMBERS

    k: Count
    axis: Integer = -1
    largest: bool = True

    def infer(self, x: Tensor) -> tuple[Result, Result]:
        axis = resolve_axis(self.axis, x.shape)
        require(self.k <= x.shape[axis], f"k is {self.k}, but the axis has only {x.shape[axis]} elements")
        require(x.shape[axis] <= 2**30, "the axis is too long: the limit is 2**30 elements")
        shape = replaced(x.shape, axis, self.k)
        return Result(shape, x.dtype), Result(shape, DType.I64)

    def reference(self, x: Array) -> tuple[Array, Array]:
        rows = np.moveaxis(x, self.axis, -1)
        if self.largest:
            order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(rows, kind="stable")
        positions = np.moveaxis(order[..., : self.k], -1, self.axis)
        return np.take_along_axis(x, positions, self.axis), positions

    def lower(self, build: NodeBuilder, x: Tensor) -> tuple[Tensor, Tensor]:
        axis = resolve_axis(self.axis, x.shape)
        shape = replaced(x.shape, axis, self.k)
        if not self.k:
            return build.fill(shape, x.dtype, 0), build.fill(shape, DType.I64, 0)
        position = (self._tournament if self.k <= _LARGEST_TOURNAMENT else self._sorted)(build, x, axis)
        return (
            build.map(shape, x.dtype, lambda at: _picked(x, at, axis, position(at))),
            build.map(shape, DType.I64, lambda at: cast(position(at), DType.I64)),
        )

    def _precedes(self, a: Expr, b: Expr, is_earlier: Expr) -> Expr:
        high, low = (a, b) if self.largest else (b, a)
        return (~is_nan(low) & ~(high <= low)) | (is_earlier & (is_nan(high) | (high >= low)))

    def _tournament(self, build: NodeBuilder, x: Tensor, axis: int) -> Callable[[Indices], Expr]:
        """Each round cuts the axis into heats, and keeps the best k of each, until one heat is left."""
        heat = max(_SMALLEST_HEAT, 4 * self.k)
        rounds = [self._winners(build, x, axis, heat)]
        while rounds[-1].shape[axis] > self.k:
            x = _permuted(build, x, axis, rounds[-1])
            rounds.append(self._winners(build, x, axis, heat))
        positions = rounds.pop()
        for earlier in reversed(rounds):
            positions = _permuted(build, earlier, axis, positions)
        return positions.at

    def _winners(self, build: NodeBuilder, x: Tensor, axis: int, heat: int) -> Tensor:
        """The positions of each heat's best k, in order. An element's rank is how many precede it."""
        length = x.shape[axis]
        heat = min(heat, length)

        def is_ahead(at: Indices, rival: Indices) -> Expr:
            other = replaced(at, axis, at[axis] // heat * heat + rival[0])
            exists = within(other, x.shape)
            is_earlier = non_negative(at[axis] % heat - rival[0] - 1)
            return cast(exists & self._precedes(x.at(other, exists), x.at(at), is_earlier), DType.I32)

        def position_if_ranked(at: Indices, entrant: Indices) -> Expr:
            position = at[axis] // self.k * heat + entrant[0]
            rank = ranks.padded_at(replaced(at, axis, position), -1)
            is_ranked = apply(Primitive.EQ, rank, index_value(at[axis] % self.k, DType.I32))
            return select(is_ranked, index_value(position, DType.I32), 0)

        ranks = build.reduce(Combiner.SUM, x.shape, (heat,), DType.I32, is_ahead)
        shape = replaced(x.shape, axis, length // heat * self.k + min(length % heat, self.k))
        return build.reduce(Combiner.MAX, shape, (heat,), DType.I32, position_if_ranked)

    def _sorted(self, build: NodeBuilder, x: Tensor, axis: int) -> Callable[[Indices], Expr]:
        """A bitonic network on the positions, which are padded to a power of two."""
        levels = (x.shape[axis] - 1).bit_length()
        shape = replaced(x.shape, axis, 2**levels)
        order = build.map(shape, DType.I32, lambda at: index_value(at[axis], DType.I32))
        for level in range(levels):
            for step in reversed(range(level + 1)):
                order = self._exchanged(build, x, axis, order, 2**step, is_mirrored=step == level)
        return order.at

    def _exchanged(
        self, build: NodeBuilder, x: Tensor, axis: int, order: Tensor, half: int, is_mirrored: bool
    ) -> Tensor:
        """In each run of two halves, pair the slots across the halves and put the better one first."""

        def body(at: Indices) -> Expr:
            run, upper, place = at[axis] // (2 * half), at[axis] // half % 2, at[axis] % half
            partner: Index = (2 * run + 1 - upper) * half + (half - 1 - place if is_mirrored else place)
            own, other = order.at(at), order.at(replaced(at, axis, partner))
            is_padding = apply(Primitive.MAX, own, other) >= x.shape[axis]
            values = _picked(x, at, axis, own), _picked(x, at, axis, other)
            wins = (is_padding & (own < other)) | (~is_padding & self._precedes(*values, own < other))
            return select(apply(Primitive.XOR, wins, non_negative(upper - 1)), own, other)

        exchanged = build.map(order.shape, DType.I32, body)
        build.materialized.add(exchanged)
        return exchanged


def _picked(x: Tensor, at: Indices, axis: int, position: Expr) -> Expr:
    return x.at(replaced(at, axis, lookup(position, x.shape[axis])))


def _permuted(build: NodeBuilder, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    picked = build.map(positions.shape, x.dtype, lambda at: _picked(x, at, axis, positions.at(at)))
    build.materialized.add(picked)
    return picked
