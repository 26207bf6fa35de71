"""How a row group's rows and columns are divided among work-items.

Vectors lie along the columns, or along the rows when those are what is contiguous in memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dynfuse.fusion.groups import COLUMN, Group
from dynfuse.ir.bounded import Bounded, highest, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.lanes import ceil_div, first_step, power_of_two_above, round_up
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.row.layout import RowLayout
from dynfuse.kernels.row.levels import summarized_sums
from dynfuse.kernels.row.passes import MOST_STREAMS, write_passes
from dynfuse.kernels.row.traversal import along_most_bytes
from dynfuse.target import Target

#: Elements of a row that a work-item keeps between passes: in registers, or in a CPU's cache.
MOST_KEPT = 64
_MOST_KEPT_ON_CPU = 8192
#: A longer run of f32 additions in one lane would lose accuracy.
_LONGEST_RUN = 4096
#: For each compute unit: twice what it holds at once, or more.
_BALANCED_WORK_ITEMS = 4096
_PAGE_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class RowTiling:
    threads_per_row: int
    rows_per_group: int
    #: With too few rows to fill the device, each is cut into this many parts, for different work-groups.
    splits: int


class RowFamily(Family[RowTiling]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        self.traversal = along_most_bytes(group, target, [*group.loads, *group.stores])

    def candidates(self) -> Iterator[RowTiling]:
        if self.target.is_cpu:
            yield self._tiling(1, self._rows_on_a_cpu)
        else:
            yield from self._across_rows() if self.traversal.across_rows else self._along_rows()

    @property
    def _counts(self) -> tuple[int, int]:
        """The typical numbers of strips of rows, and of columns."""
        return typical(self.traversal.rows.count), typical(self.traversal.columns.count)

    @property
    def _rows_on_a_cpu(self) -> int:
        return max(1, min(16, self._counts[0] // (16 * self.target.compute_units)))

    def _across_rows(self) -> Iterator[RowTiling]:
        row_count, column_count = self._counts
        width, most, units = self.traversal.width, self._most_work_items(), self.target.compute_units
        shapes = [(16, 256), (32, 256), (8, 256), (32, 128), (64, 256), (32, 512)]
        if width <= 2 and row_count >= 64 * units:
            shapes.insert(0, (64, 256))  # Narrow vectors need more neighbours to fill the memory's lines.
        if len(self.group.reductions) > 1 or self._stores_elements:
            # Several passes read memory once only if the work-items are enough to keep the row.
            needed = highest(self.traversal.columns.count) * width / MOST_KEPT
            if width >= 4 and row_count >= 8 * units and needed > 32 and self._is_bound_by_memory:
                shapes.insert(0, (4, 256))  # If even these are too few, their rows stay longer in the cache.
            shapes.sort(key=lambda shape: shape[1] // shape[0] < needed)
        for rows, threads in shapes:
            rows = min(rows, power_of_two_above(row_count), most)
            per_row = min(min(threads, most) // rows, power_of_two_above(ceil_div(column_count, 4)))
            yield self._tiling(per_row, max(rows, min(128, most) // per_row))

    def _along_rows(self) -> Iterator[RowTiling]:
        (row_count, column_count), columns = self._counts, typical(self.group.columns)
        width, most = self.traversal.width, self._most_work_items()
        # Few rows need more work-items each, to occupy the device.
        wanted = power_of_two_above(ceil_div(self.target.compute_units * 256, row_count))
        wanted = min(wanted, power_of_two_above(column_count), 256)
        is_long = column_count > 8 * most or columns > 16 * most
        if is_long and most >= 1024 and summarized_sums(self.group) and not self._stores_elements:
            # It is read once in any case, and smaller work-groups overlap each other's barriers.
            yield self._tiling(most // 2, 1)
        if most >= 1024 and row_count >= 8 * self.target.compute_units and self._crowds_registers:
            yield self._tiling(most // 4, 1)
        if self._stores_elements and width > 1 and 2 <= column_count <= 5 and wanted == 1:
            # One work-item's vector would fill only half of a sector of memory.
            yield self._tiling(2, max(1, min(128, most) // 2))
        if width <= 2 and most == 1024 and 4 * most < column_count <= 40 * 512 // width:
            # Two work-groups then fit a compute unit, and one loads while the other waits at a barrier.
            yield self._tiling(512, 1)
        for per_item in (5, 2, 8, 1) if width > 1 else (8, 16, 4):
            per_row = min(max(power_of_two_above(ceil_div(column_count, per_item)), wanted), most)
            for threads in (128, 256, 64):
                yield self._tiling(per_row, max(1, min(threads, most) // per_row))
        if column_count > 8 * most or (columns > 16 * most and summarized_sums(self.group)):
            yield from (self._tiling(per_row, 1) for per_row in (most // 2, most // 4))

    @property
    def _crowds_registers(self) -> bool:
        """Whether reading a row twice beats keeping it, as for a loss's gradient over a large vocabulary."""
        is_tight = 3 * MOST_KEPT // 4 < typical(self.group.columns) / 1024 <= MOST_KEPT
        return is_tight and len(self.group.reductions) > 2 and bool(summarized_sums(self.group))

    @property
    def _is_bound_by_memory(self) -> bool:
        """Unlike a kernel over pairs of points, it moves a byte or more for each element."""
        return bool(typical(self.group.bytes_moved - self.group.rows * self.group.columns) >= 0)

    @property
    def _stores_elements(self) -> bool:
        return any(COLUMN in store.offset.variables for store in self.group.stores)

    @property
    def _total_bytes(self) -> int:
        """A work-item passes its totals through local memory, and emulation needs 24 bytes more."""
        lanes = self.traversal.rows.size
        dtypes = [each.result.dtype for each in self.group.reductions]
        floats = dtypes.count(DType.F32) if lanes == 1 else 0
        widest = lanes * max(4, *(dtype.itemsize for dtype in dtypes)) if floats < len(dtypes) else 0
        # A split row that finishes in one launch combines its last totals twice.
        return 4 * floats * (1 + self.target.has_tensor_cores) + widest + 24 * self.target.emulated

    def _most_work_items(self) -> int:
        fitting = (self.target.local_memory - 16) // self._total_bytes
        return min(self.target.max_work_group, 1 << fitting.bit_length() - 1)

    def _tiling(self, per_row: int, rows: int) -> RowTiling:
        row_count, column_count = self._counts
        steps, groups = ceil_div(column_count, per_row), ceil_div(row_count, rows)
        wanted = self.target.compute_units * (4 if self.target.is_cpu else 2)
        shortest = 1024 if self.target.is_cpu else 8
        splits = min(wanted // groups, steps // shortest) if 2 * groups <= wanted else 1
        if self.traversal.across_rows:
            splits = max(splits, self._balancing_splits(groups * per_row * rows, steps))
        splits = max(splits, ceil_div(highest(self.traversal.columns.count), per_row * _LONGEST_RUN))
        return RowTiling(threads_per_row=per_row, rows_per_group=rows, splits=splits)

    @property
    def _has_a_stream_for_each_step(self) -> bool:
        """Whether a CPU's one pass would read a little of very many pages, and then go on in each."""
        group = self.group
        strides = (first_step(load.offset, COLUMN) * load.tensor.dtype.itemsize for load in group.loads)
        is_one_pass = len(group.reductions) == 1 and not self._stores_elements
        is_large = (
            typical(group.columns) > MOST_STREAMS and typical(group.bytes_moved) >= self.target.cache_bytes
        )
        return is_one_pass and is_large and max(strides, default=0) >= _PAGE_BYTES

    def _balancing_splits(self, work_items: int, steps: int) -> int:
        """Long columns that stream from memory are cut further, so that the device stays full to the end."""
        if not self._is_bound_by_memory:
            return 1
        if self.target.is_cpu:
            return steps * 2 // MOST_STREAMS if self._has_a_stream_for_each_step else 1
        shortest = 256 if summarized_sums(self.group) else 64
        return min(self.target.compute_units * _BALANCED_WORK_ITEMS // work_items, steps // shortest)

    def accepts(self, tiling: RowTiling) -> bool:
        """With any number of splits that keeps its sums accurate."""
        steps = ceil_div(highest(self.traversal.columns.count), max(tiling.threads_per_row, 1))
        is_offered = any(replace(each, splits=tiling.splits) == tiling for each in self.offered)
        return is_offered and ceil_div(steps, _LONGEST_RUN) <= tiling.splits <= steps

    def _steps(self, tiling: RowTiling) -> int:
        return ceil_div(self.traversal.columns.count, tiling.threads_per_row * tiling.splits)

    def write(self, writer: Writer, tiling: RowTiling) -> KernelCode:
        return self._write(writer, tiling)

    def _write(self, writer: Writer, tiling: RowTiling, staged_steps: int = 1) -> KernelCode:
        traversal, needed = self.traversal, self._steps(tiling)
        steps = round_up(needed, staged_steps)
        longest = highest(steps) * traversal.width
        # A CPU uses only as much of its arrays as the real row needs.
        fits_cache = (
            typical(steps) * traversal.width <= _MOST_KEPT_ON_CPU and longest <= 2 * _MOST_KEPT_ON_CPU
        )
        keeps_row = tiling.splits == 1 and (fits_cache if self.target.is_cpu else longest <= MOST_KEPT)
        layout = RowLayout(
            rows=traversal.rows,
            columns=traversal.columns,
            across_rows=traversal.across_rows,
            interleave=traversal.interleave,
            threads_per_row=tiling.threads_per_row,
            rows_per_group=tiling.rows_per_group,
            splits=tiling.splits,
            steps=highest(steps) if keeps_row and not self.target.is_cpu else steps,
            needed_steps=needed if isinstance(needed, Bounded) and tiling.splits == 1 else steps,
            staged_steps=staged_steps,
            keeps_row=keeps_row,
        )
        return write_passes(writer, traversal.group, layout, traversal.staged)
