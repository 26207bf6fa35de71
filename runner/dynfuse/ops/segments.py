"""How a scatter is lowered with no atomics: each place of the result finds the updates that go to it.

1. The updates are sorted by (target, position). Those with one target are then a segment, in their own order.
2. Each place finds the end of its segment by binary search. Without a combiner, that update wins.
3. Otherwise a segmented scan runs within each block of 16 updates. The blocks' last results are scanned in
   the same way, and so on, until one block is left.
4. A place combines one result from each level: the end of its segment, and then, while the segment reaches
   further back, the end of the block before.

To write in place, only the places that are targets do this, once for each of their updates.

Where updates are whole rows, the first level is only computed at the ends of segments and of blocks.

With blocks of 4, the segment of target 5 has the total `g + h + i + j`, which is `ij + gh`:

    targets   0  0  2   2  |  2  2   5  5  |  5  5
    level 0   a  ab c   cd |  e  ef  g  gh |  i  ij
    level 1             cd              gh
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from dynfuse.ir.bounded import at_most, highest, typical
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import (
    Expr,
    Tensor,
    apply,
    cast,
    constant,
    index_value,
    lookup,
    masked,
    non_negative,
    select,
)
from dynfuse.ir.float_classes import float_class, settled_product
from dynfuse.ir.index import Index, Indices, as_index, greatest, least
from dynfuse.ir.nodes import Combiner, axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import maximum
from dynfuse.ops.rules import replaced

Element = Callable[[Indices], Expr]

#: Each place looks at this many updates itself, in one map that fuses like any other.
_MOST_UNSORTED = 8
#: Each step of a search nests an index in the one before, which planning can follow only so deep.
_SEARCH_STEPS_PER_KERNEL = 7
#: Up to this many comparisons, one kernel finds the updates that a later one overwrites.
_MOST_COMPARISONS = 1 << 24
_BLOCK_BITS = 4
_BLOCK = 1 << _BLOCK_BITS
#: Updates of so many values, such as an embedding's rows, are read where they are, and only once.
_WIDE = 16


@dataclass(frozen=True, kw_only=True)
class Updates:
    """`outer` by `inner` independent lines, each of `count` updates, each of which has `width` values."""

    outer: int
    count: int
    inner: int
    width: int
    #: An update's place in its line, as an i64 that is in range. It is indexed (outer, update, inner).
    target: Element
    #: Indexed (outer, update, inner, column).
    value: Element

    def shape(self, length: int) -> Shape:
        """Of so many rows of values for each line."""
        return self.outer, length, self.inner, self.width


@dataclass(frozen=True)
class Places:
    """The `count` places of each line. With `targets`, a result has only the one that each update goes to."""

    count: int
    targets: Tensor | None = None

    @classmethod
    def of_targets(cls, build: NodeBuilder, count: int, updates: Updates) -> "Places":
        dtype, shape = cls(count).dtype, updates.shape(updates.count)[:3]
        return cls(count, build.map(shape, dtype, lambda at: cast(updates.target(at), dtype, wrap=True)))

    @property
    def dtype(self) -> DType:
        return DType.I32 if at_most(self.count, DType.I32.highest) else DType.I64

    @property
    def rows(self) -> int:
        """Of a result."""
        return self.targets.shape[1] if self.targets else self.count

    def index(self, at: Indices) -> Index:
        """The place of an element of a result."""
        return lookup(self.targets.at(at[:3]), self.count) if self.targets else at[1]


def scattered(
    build: NodeBuilder,
    places: Places,
    dtype: DType,
    old: Element,
    updates: Updates,
    combiner: Combiner | None,
) -> Tensor:
    """`old` with the updates, shaped (outer, places, inner, width). No size may be 0."""
    order = _Sorted(build, places, updates) if highest(updates.count) > _MOST_UNSORTED else None

    def result(term: Callable[[Expr], Expr]) -> Element:
        if order is None:
            applied = _one_by_one(
                places, replace(updates, value=lambda at: term(updates.value(at))), combiner
            )
        elif combiner:
            applied = _totals(build, order, lambda at: term(order.value(at)), dtype, combiner)
        else:
            applied = _last_updates(order)
        return lambda at: applied(at, term(old(replaced(at, 1, places.index(at)))))

    shape, values = updates.shape(places.rows), result(lambda value: value)
    if combiner is Combiner.PROD and dtype.is_float:
        classes = result(float_class)
        return build.map(shape, dtype, lambda at: settled_product(values(at), classes(at)))
    return build.map(shape, dtype, values)


def final_targets(build: NodeBuilder, count: int, updates: Updates) -> Tensor:
    """Each update's target among `count` places, or -1 if a later update has the same."""
    places = Places.of_targets(build, count, updates)
    targets = places.targets
    assert targets

    def unless_repeated(at: Indices, other: Indices) -> Expr:
        is_same = apply(Primitive.EQ, targets.at(replaced(at, 1, other[0])), targets.at(at))
        return select(is_same & non_negative(other[0] - at[1] - 1), -1, targets.at(at))

    def position(at: Indices) -> Expr:
        return index_value(at[1], DType.I32)

    if highest(targets.size * updates.count) <= _MOST_COMPARISONS:
        final = build.reduce(Combiner.MIN, targets.shape, (updates.count,), places.dtype, unless_repeated)
    else:
        positions = replace(updates, width=1, value=position)
        last = scattered(build, places, DType.I32, position, positions, None)
        final = build.map(
            targets.shape,
            places.dtype,
            lambda at: select(last.at((*at, 0)) > position(at), -1, targets.at(at)),
        )
    build.materialized.add(final)
    return final


#: Gives an element of the result, from its indices and its old value.
_Applied = Callable[[Indices, Expr], Expr]


def _one_by_one(places: Places, updates: Updates, combiner: Combiner | None) -> _Applied:
    dtype = places.dtype

    def applied(at: Indices, result: Expr) -> Expr:
        for update in range(highest(updates.count)):
            there = replaced(at, 1, least(update, updates.count - 1))
            target, value = cast(updates.target(there[:3]), dtype, wrap=True), updates.value(there)
            exists = non_negative(as_index(updates.count - 1 - update))
            is_here = apply(Primitive.EQ, target, index_value(places.index(at), dtype)) & exists
            result = select(is_here, combiner.combine(result, value) if combiner else value, result)
        return result

    return applied


class _Sorted:
    """The updates in order of their targets. The second of a method's indices is a rank in that order."""

    def __init__(self, build: NodeBuilder, places: Places, updates: Updates) -> None:
        self.updates, self._places = updates, places
        self._position_bits: int = highest(updates.count - 1).bit_length()
        shape = updates.shape(updates.count)[:3]
        self._entries = build.sort(
            shape,
            axis=1,
            kept=updates.count,
            key=updates.target(axes(shape)),
            key_bits=max(highest(places.count) - 1, 1).bit_length(),
            tag=index_value(axes(shape)[1], DType.U32),
            tag_bits=self._position_bits,
        )
        #: For each place, the rank of its last update; -1 if it has none.
        self.ends = self._search(build, replaced(shape, 1, places.rows))

    def key(self, at: Indices) -> Expr:
        """Ordered as the targets are, and equal where they are. Beyond the last update it is arbitrary."""
        return self._entries.padded_at(at[:3], 0) | self._position_mask

    def key_of_place(self, at: Indices) -> Expr:
        place = index_value(self._places.index(at), self._entries.dtype)
        return place * (self._position_mask + 1) | self._position_mask

    def value(self, at: Indices) -> Expr:
        position = self._entries.at(at[:3]) & self._position_mask
        return self.updates.value(replaced(at, 1, lookup(position, self.updates.count)))

    @property
    def _position_mask(self) -> int:
        return (1 << self._position_bits) - 1

    def _search(self, build: NodeBuilder, shape: Shape) -> Tensor:
        at = axes(shape)

        def key_at(rank: Expr) -> Expr:
            return self.key(replaced(at, 1, lookup(rank, self.updates.count)))

        def stored(rank: Expr) -> Tensor:
            return build.map(shape, DType.I32, lambda _: rank)

        wanted, rank = self.key_of_place(at), constant(0, DType.I32)
        for step in range(self._position_bits):
            if step and step % _SEARCH_STEPS_PER_KERNEL == 0:
                build.materialized.add(so_far := stored(rank))
                rank = so_far.at(at)
            remaining = -(-self.updates.count // 2**step)
            half = remaining // 2
            rank = select(key_at(rank + half) <= wanted, rank + half, rank)
        return stored(select(apply(Primitive.EQ, key_at(rank), wanted), rank, -1))


def _last_updates(order: _Sorted) -> _Applied:
    def applied(at: Indices, old: Expr) -> Expr:
        end = order.ends.at(at[:3])
        return select(end < 0, old, order.value(replaced(at, 1, lookup(end, order.updates.count))))

    return applied


@dataclass(frozen=True)
class _Level:
    """A segmented scan within blocks, of items that each stand for `span` sorted updates."""

    order: _Sorted
    span: int
    count: int

    def key(self, at: Indices) -> Expr:
        return self.order.key(replaced(at, 1, (at[1] + 1) * self.span - 1))

    def scan(self, build: NodeBuilder, items: Tensor, combiner: Combiner) -> Element:
        block = min(_BLOCK, highest(self.count))

        def running_total(at: Indices) -> Expr:
            total = items.padded_at(at, 0)
            for column in reversed(range(block - 1)):
                other = replaced(at, 1, at[1] // block * block + column)
                is_earlier = non_negative(at[1] % block - 1 - column)
                joins = is_earlier & apply(Primitive.EQ, self.key(other), self.key(at))
                total = select(joins, combiner.combine(items.padded_at(other, 0), total), total)
            return total

        whole_blocks = -(-self.count // block) * block
        totals = build.map(replaced(items.shape, 1, whole_blocks), items.dtype.computed, running_total)
        build.materialized.add(totals)
        return totals.at


def _totals_in_blocks(
    build: NodeBuilder, level: _Level, value: Element, dtype: DType, combiner: Combiner
) -> Element:
    """As `scan` of the updates, but only right where a segment or a block ends, and not stored."""
    block = min(_BLOCK, highest(level.count))

    def length(at: Indices) -> Expr:
        """Of the run of one target that ends here; 0 if none does."""
        rank, key = at[1], level.key(at)
        is_last = non_negative(rank % block + 1 - block) | non_negative(rank + 1 - level.count)
        total = constant(1, DType.I32)
        for distance in range(1, block):
            is_same = apply(Primitive.EQ, level.key(replaced(at, 1, rank - distance)), key)
            total += cast(non_negative(rank % block - distance) & is_same, DType.I32)
        return select(is_last | apply(Primitive.NE, level.key(replaced(at, 1, rank + 1)), key), total, 0)

    lengths = build.map(level.order.updates.shape(level.count)[:3], DType.I32, length)
    build.materialized.add(lengths)

    def total(at: Indices) -> Expr:
        def term(distance: int) -> Expr:
            joins, there = lengths.at(at[:3]) > distance, replaced(at, 1, greatest(at[1] - distance, 0))
            return select(joins, masked(value(there), joins), combiner.identity(dtype))

        return reduce(combiner.combine, map(term, reversed(range(block))))

    return total


def _totals(build: NodeBuilder, order: _Sorted, value: Element, dtype: DType, combiner: Combiner) -> _Applied:
    updates, dtype = order.updates, dtype.computed
    level = _Level(order, span=1, count=updates.count)

    def stored(count: int, element: Element) -> Tensor:
        build.materialized.add(tensor := build.map(updates.shape(count), dtype, element))
        return tensor

    if typical(updates.width) < _WIDE:
        scans = {level: level.scan(build, stored(level.count, value), combiner)}
    else:
        totals = _totals_in_blocks(build, level, value, dtype, combiner)
        # A few places do better to find their own totals than to have one stored for every update.
        is_crowded = 2 * typical(order.ends.shape[1]) <= typical(level.count)
        scans = {level: totals if is_crowded else stored(level.count, totals).at}
    while highest(level.count) > _BLOCK:
        # No segment reaches back to the end of the last block.
        count = maximum((level.count - 1) // _BLOCK, 1)
        ends = _block_ends(build, updates.shape(count), dtype, scans[level], level.count)
        level = _Level(order, level.span * _BLOCK, count)
        scans[level] = level.scan(build, ends, combiner)

    def applied(at: Indices, result: Expr) -> Expr:
        end = order.ends.at(at[:3])
        for level, scan in scans.items():
            there = replaced(at, 1, lookup(end, level.count))
            joins = (end >= 0) & apply(Primitive.EQ, level.key(there), order.key_of_place(at))
            result = select(joins, combiner.combine(result, masked(scan(there), joins)), result)
            end = apply(Primitive.SHIFT_RIGHT, end, _BLOCK_BITS) - 1
        return result

    return applied


def _block_ends(build: NodeBuilder, shape: Shape, dtype: DType, scan: Element, count: int) -> Tensor:
    return build.map(shape, dtype, lambda at: scan(replaced(at, 1, least((at[1] + 1) * _BLOCK, count) - 1)))
