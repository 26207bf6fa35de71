"""Turn a group of maps that copies another kernel's result into that kernel's stores.

Growing groups needs a map to read a result whole, from one kernel. This pass takes the maps that are left
because they crop a result, read one that several kernels write, or join it to others. The last kind is cut
into pieces along the axis that it joins, and only the pieces that no kernel takes are still copied.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from dynfuse.fusion.groups import ROW, Group, Store
from dynfuse.fusion.grow.partition import MOST_STATEMENTS
from dynfuse.fusion.grow.pieces import piece_of, spans_of
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.graph.model import Stage
from dynfuse.ir.bounded import is_multiple, typical
from dynfuse.ir.digits import Digit, uncropped
from dynfuse.ir.expr import (
    FALSE,
    TRUE,
    Load,
    Put,
    Symbol,
    Tensor,
    cast,
    may_fault,
    statement_count,
    swapped,
    within,
)
from dynfuse.ir.index import Index, flatten, substitute, variable
from dynfuse.ir.nodes import axes, axis_names

#: A sector is the least that memory writes at once.
_SECTOR_BYTES, _LONG_RUN_BYTES = 32, 128

#: By their positions, the groups that change.
Edits = dict[int, Group]


def with_forwarded_stores(
    groups: list[Group], lowered: NodeGraph, max_tensors: int, with_operations: Callable[[Group], Group]
) -> list[Group]:
    forwarder = _Forwarder(lowered, max_tensors, with_operations)
    for group in groups:
        forwarder.add(group)
    read = {load.tensor for group in forwarder.groups for load in group.loads}
    unread = {each for each in forwarder.sources - read if each.name not in lowered.stored}
    return [
        replace(group, stores=tuple(each for each in group.stores if each.tensor not in unread))
        if unread.intersection(group.tensors)
        else group
        for group in forwarder.groups
    ]


class _Forwarder:
    def __init__(
        self, lowered: NodeGraph, max_tensors: int, with_operations: Callable[[Group], Group]
    ) -> None:
        self._barriers, self._max_tensors, self._with_operations = (
            lowered.barriers,
            max_tensors,
            with_operations,
        )
        self._writers: dict[Tensor, set[int]] = defaultdict(set)
        self.groups: list[Group] = []
        #: The tensors that have lost a reader.
        self.sources: set[Tensor] = set()

    def add(self, group: Group) -> None:
        is_plain = not (group.anchor or group.reductions or _puts(group.stores))
        may_move = is_plain and group.stage is Stage.RUN and not may_fault(*group.expressions)
        if not (may_move and (self._forward_all([group]) or self._forward_pieces(group))):
            self._write({len(self.groups): group})

    def _write(self, edits: Edits) -> None:
        for position, group in edits.items():
            self.groups[position : position + 1] = [group]
            for store in group.stores:
                self._writers[store.tensor].add(position)

    def _forward_pieces(self, maps: Group) -> bool:
        """At most one piece may be left, since a spec may assert the number of its kernels."""
        for digit, spans in spans_of(maps).items():
            free = {span for span in spans if self._forwarded(piece_of(maps, digit, *span), {})}
            taken, left = list[Group](), list[Group]()
            for is_taken, (*run,) in groupby(spans, free.__contains__):
                if is_taken:
                    taken += [piece_of(maps, digit, *span) for span in run]
                else:
                    left.append(piece_of(maps, digit, run[0][0], run[-1][1]))
            is_worthwhile = taken and len(left) <= (0 if _shares_sectors(maps, digit, spans) else 1)
            if is_worthwhile and self._forward_all([*map(self._with_operations, taken)]):
                self._write(dict(enumerate(map(self._with_operations, left), len(self.groups))))
                return True
        return False

    def _forward_all(self, pieces: list[Group]) -> bool:
        edits: Edits = {}
        for piece in pieces:
            if not (edits := self._forwarded(piece, edits)):
                return False
        self._write(edits)
        self.sources.update(load.tensor for piece in pieces for load in piece.loads)
        return True

    def _forwarded(self, maps: Group, edits: Edits) -> Edits:
        """`edits`, with `maps` as an epilogue of the kernels that write its latest input, or else nothing."""
        latest = max(maps.loads, key=self._last_writer, default=None)
        if latest is None or not (writers := self._writers[latest.tensor]):
            return {}
        if any(self._last_writer(each) >= min(writers) for each in maps.loads if each is not latest):
            return {}
        if latest.tensor.name in self._barriers:
            return {}
        edits, is_part = dict(edits), len(writers) > 1 or maps.rows != maps.stores[0].tensor.size
        for position in writers:
            group = _with_epilogue(edits.get(position, self.groups[position]), maps, latest, is_part)
            if group is None or len(group.tensors) > self._max_tensors:
                return {}
            edits[position] = group
        return edits

    def _last_writer(self, load: Load) -> int:
        return max(self._writers[load.tensor], default=-1)


def _shares_sectors(maps: Group, digit: Digit, spans: list[tuple[int, int]]) -> bool:
    """Whether kernels would write short runs that end inside sectors, which costs more than copying them."""
    step = digit.unit * min(store.tensor.dtype.itemsize for store in maps.stores)
    is_short = any(typical((stop - start) * step) < _LONG_RUN_BYTES for start, stop in spans)
    return is_short and not all(is_multiple(stop * step, _SECTOR_BYTES) for _, stop in spans)


def _puts(stores: tuple[Store, ...]) -> bool:
    return any(isinstance(store.value, Put) for store in stores)


def _with_epilogue(writer: Group, maps: Group, load: Load, is_part: bool) -> Group | None:
    """`writer`, storing what `maps` would make of each element that it writes of `load`'s tensor."""
    source = load.tensor
    written = tuple(store for store in writer.stores if store.tensor == source)
    is_open = writer.anchor.takes_later_stores if writer.anchor else writer.reductions
    if writer.stage is not maps.stage or not is_open or _puts(written):
        return None
    # The epilogue is computed for the elements that are cropped too.
    if load.mask is not TRUE or 2 * typical(maps.rows) <= typical(source.size) or load.variables != {ROW}:
        return None
    if statement_count(*writer.expressions, *maps.expressions) > MOST_STATEMENTS:
        return None
    # Other kernels follow the memory order of their inputs, and would scatter their stores.
    is_transposed = substitute(load.offset, {ROW: variable("step", 2)}).stride("step") not in (1, -1)
    if is_transposed and not (writer.anchor and writer.anchor.sets_memory_order):
        return None
    stores = list(writer.stores)
    for store in written:
        found = uncropped(load.offset, maps.rows, store.offset)
        if not found or within(found[1], found[0]) is FALSE:
            return None
        # A kernel is named after what it stores, and several may store parts of one tensor.
        name = store.tensor.made_for or source.name
        stores += (
            replace(each, tensor=replace(each.tensor, made_for=name)) if is_part else each
            for each in _stores_at(maps, load, store, *found)
        )
    boundaries = {name: reason for name, reason in maps.boundaries.items() if name != source.name}
    return replace(
        writer,
        stores=tuple(stores),
        operations=tuple({each.outputs: each for each in (*writer.operations, *maps.operations)}.values()),
        boundaries={**boundaries, **writer.boundaries},
    )


def _stores_at(
    maps: Group, load: Load, written: Store, shape: tuple[int, ...], at: tuple[Index, ...]
) -> list[Store]:
    """Those of `maps`, at one element of its domain as `shape`, which may be beyond the edges."""
    is_inside = within(at, shape)
    # Through the axes' own variables, whose bounds remove the divisions of ROW.
    row, names = {ROW: flatten(axes(shape), shape)}, axis_names(len(shape))
    clamped = {name: index.clamped(0, size - 1) for name, index, size in zip(names, at, shape, strict=True)}
    stand_in = Symbol("forwarded", load.dtype, frozenset())
    stores = []
    for store in maps.stores:
        is_copy = store.value is load and store.tensor.dtype is load.tensor.dtype
        element = written.value if is_copy else cast(written.value, load.tensor.dtype)
        value = substitute(substitute(swapped(store.value, load, stand_in), row), clamped)
        value = swapped(value, stand_in, element)
        offset = substitute(substitute(store.offset, row), dict(zip(names, at, strict=True)))
        if is_inside is not TRUE:
            offset, value = written.offset, Put(value, offset, is_inside)
        stores.append(Store(store.tensor, offset, value, written.follows))
    return stores
