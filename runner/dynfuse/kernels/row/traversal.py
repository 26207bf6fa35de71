"""The direction in which a row group's vectors lie, and their width."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from dynfuse.fusion.groups import COLUMN, ROW, Group, Store
from dynfuse.ir.bounded import is_multiple, known_divisor, lowest, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Load, Put, looks_up, non_negative
from dynfuse.ir.index import Index, substitute, variable
from dynfuse.kernels.emit.cpu_strips import cheapest_strips
from dynfuse.kernels.emit.lanes import (
    Strips,
    ceil_div,
    first_step,
    natural_width,
    power_of_two_below,
    width_along,
)
from dynfuse.kernels.emit.types import LANE
from dynfuse.target import Target

#: Shorter runs of a store gain nothing from being staged.
_SHORTEST_STAGED_RUN = 8
#: A row that lies in runs of this many bytes wastes little of the memory's bursts.
_LONG_RUN_BYTES = 256
#: A row of fewer runs, such as one from each head of an attention, is too short to repay being dealt out.
_FEWEST_RUNS = 16
#: On a CPU, a shorter row would spend most of its time combining the lanes of a vector.
_SHORT_ROW = 8
#: The cache keeps a vector of rows that are no longer than this, so they can be gathered.
_LONGEST_GATHERED_ROW = 1024

Access = Load | Store


@dataclass(frozen=True)
class Traversal:
    group: Group
    across_rows: bool
    #: The rows, or else the columns, as they are cut into vectors.
    vectors: Strips
    #: Each original row is dealt out to this many neighbouring rows of `group`, which share their totals.
    interleave: int = 1
    #: The stores that pass through local memory, since they run across the vectors.
    staged: tuple[Store, ...] = ()

    @property
    def width(self) -> int:
        return self.vectors.size

    @property
    def rows(self) -> Strips:
        return self.vectors if self.across_rows else Strips(self.group.rows, 1)

    @property
    def columns(self) -> Strips:
        return Strips(self.group.columns, 1) if self.across_rows else self.vectors

    @property
    def inseparable_strips(self) -> int:
        """A work-group takes a multiple of this many strips of rows, so that it has whole original rows."""
        return math.lcm(self.interleave, self.rows.size) // self.rows.size


def along_most_bytes(group: Group, target: Target, accesses: Iterable[Access]) -> Traversal:
    """The traversal in which most of these accesses' bytes are contiguous."""
    accesses = list(accesses)
    accesses = [each for each in accesses if COLUMN in each.offset.variables] or accesses

    def contiguous_bytes(name: str) -> int:
        return sum(_bytes(each, group) for each in accesses if abs(first_step(each.offset, name)) == 1)

    # Where every row reads the same strided points, a vector of rows shares each of those loads.
    is_shared = typical(group.rows) > 1 and not any(ROW in each.offset.variables for each in accesses)
    is_strided = any(abs(first_step(each.offset, COLUMN)) > 1 for each in accesses)
    across_rows = contiguous_bytes(ROW) > contiguous_bytes(COLUMN) or (is_shared and is_strided)
    name, extent = (ROW, group.rows) if across_rows else (COLUMN, group.columns)
    lead = max(accesses, key=lambda each: _bytes(each, group))
    tensors = [lead.tensor] if looks_up(lead.offset) else [each.tensor for each in accesses]
    widest = width_along(extent, natural_width(tensors, target), target)

    def stays_in_run(width: int) -> bool:
        """Memory may be contiguous only in short runs, such as 12 channels."""
        lanes = Strips(extent, width).lanes(variable("strip", ceil_div(extent, width)))
        stride = substitute(lead.offset, {name: lanes}).stride(LANE)
        return stride is not None if across_rows else stride == 1

    widths = (widest >> halvings for halvings in range(widest.bit_length()))
    width = next((each for each in widths if stays_in_run(each)), widest)
    vectors = Strips(extent, width)
    if across_rows and target.is_cpu and width <= 2:
        vectors = cheapest_strips(group, name, [vectors])
    return Traversal(group, across_rows, vectors)


def along_loads(group: Group, target: Target) -> Traversal | None:
    """The traversal that follows the loads alone. None if it gains nothing over `along_most_bytes`."""
    loads = [load for load in group.loads if {ROW, COLUMN} <= load.offset.variables]
    if not loads:
        return None
    interleave = _short_run(max(loads, key=lambda load: _bytes(load, group)), group)
    group = _dealt_out(group, interleave) if interleave > 1 else group
    traversal = along_most_bytes(group, target, group.loads)
    if interleave > 1 and traversal.rows.count * traversal.rows.size != group.rows:
        # Rows that a CPU's overlapping vectors repeat would be counted twice.
        traversal = replace(traversal, vectors=Strips(group.rows, known_divisor(group.rows, traversal.width)))
    if target.is_cpu and interleave == 1:
        traversal = _for_a_cpu(traversal)
    along, across = (ROW, COLUMN) if traversal.across_rows else (COLUMN, ROW)
    staged = tuple(
        store
        for store in group.stores
        if not isinstance(store.value, Put)
        and not (target.is_cpu and store.tensor.dtype is DType.BOOL)
        and COLUMN in store.offset.variables
        and abs(first_step(store.offset, along)) >= _SHORTEST_STAGED_RUN
        and first_step(store.offset, across) == 1
    )
    # A CPU's work-item stages what it has itself computed, which must be several rows.
    if target.is_cpu and not (traversal.across_rows and min(traversal.width, lowest(group.columns)) >= 4):
        staged = ()
    is_own = target.is_cpu and traversal != along_most_bytes(group, target, [*group.loads, *group.stores])
    if not (traversal.across_rows if interleave > 1 else staged or is_own):
        return None
    return replace(traversal, interleave=interleave, staged=staged)


def _bytes(access: Access, group: Group) -> int:
    """A table may be small, but it is read at every point of the domain."""
    tensor = access.tensor
    elements = group.rows * group.columns if looks_up(access.offset) else tensor.size
    return int(typical(elements)) * tensor.dtype.itemsize


def _short_run(load: Load, group: Group) -> int:
    """The length of the runs, if rows take turns in memory as the groups of channels-last pixels do; or 1."""
    run = first_step(load.offset, ROW)
    is_short = (
        1 < run <= typical(group.columns) // _FEWEST_RUNS
        and run * load.tensor.dtype.itemsize < _LONG_RUN_BYTES
    )
    takes_turns = is_short and is_multiple(group.columns, run) and first_step(load.offset, COLUMN) == 1
    return run if takes_turns and first_step(substitute(load.offset, _dealt(group, run)), COLUMN) > run else 1


def _dealt(group: Group, ways: int) -> dict[str, Index]:
    row, column = variable(ROW, group.rows * ways), variable(COLUMN, group.columns // ways)
    return {ROW: row // ways, COLUMN: column * ways + row % ways}


def _dealt_out(group: Group, ways: int) -> Group:
    """Each row's elements are dealt out to `ways` rows, the first of which stores the row's results."""
    dealt = group.substituted(_dealt(group, ways), group.rows * ways, group.columns // ways)
    is_first = non_negative(-(variable(ROW, dealt.rows) % ways))

    def once(store: Store) -> Store:
        put = store.put
        return replace(store, value=Put(put.value, put.offset, put.mask & is_first))

    stores = (each if COLUMN in each.offset.variables else once(each) for each in dealt.stores)
    return replace(dealt, stores=tuple(stores))


def _for_a_cpu(traversal: Traversal) -> Traversal:
    """Its vectors need no alignment, and it gathers from its cache at little cost."""
    group, across_rows, plain = traversal.group, traversal.across_rows, [traversal.vectors]
    is_short = typical(group.columns) < _SHORT_ROW
    if (is_short or _scatters_along_columns(group)) and not across_rows and typical(group.rows) >= _SHORT_ROW:
        across_rows, plain = True, []
    elif across_rows and not is_short and _has_few_channels(group):
        across_rows, plain = False, []
    name, extent = (ROW, group.rows) if across_rows else (COLUMN, group.columns)
    plain.append(Strips(extent, min(16, power_of_two_below(lowest(extent)))))
    return Traversal(group, across_rows, cheapest_strips(group, name, plain))


def _has_few_channels(group: Group) -> bool:
    """Whether too few rows take turns in memory to fill a vector, as a photo's channels do."""
    lead = max(group.loads, key=lambda load: _bytes(load, group))
    return 1 < first_step(lead.offset, COLUMN) < 4


def _scatters_along_columns(group: Group) -> bool:
    """Whether vectors along the columns would scatter their stores, which costs a CPU more than gathering."""
    offsets = [store.offset for store in group.stores if COLUMN in store.offset.variables]
    is_across = bool(offsets) and all(first_step(offset, ROW) == 1 for offset in offsets)
    return is_across and typical(group.columns) <= _LONGEST_GATHERED_ROW
