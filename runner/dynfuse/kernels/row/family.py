"""How a row group's rows and columns are divided among work-items.

Vectors lie along the columns, or along the rows when those are what is contiguous in memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.fusion.groups import COLUMN, ROW, Group
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.index import substitute, variable
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.lanes import (
    Strips,
    ceil_div,
    first_step,
    natural_width,
    power_of_two_above,
    width_along,
)
from dynfuse.kernels.emit.types import LANE
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.row.levels import summarized_sums
from dynfuse.kernels.row.passes import RowLayout, write_passes
from dynfuse.target import Target

#: Elements of a row that a work-item keeps between passes: in registers, or in a CPU's cache.
_MOST_KEPT = 64
_MOST_KEPT_ON_CPU = 8192
#: A longer run of f32 additions in one lane would lose accuracy.
_LONGEST_RUN = 4096


@dataclass(frozen=True, kw_only=True)
class RowTiling:
    threads_per_row: int
    rows_per_group: int
    #: With too few rows to fill the device, each is cut into this many parts, for different work-groups.
    splits: int


class RowFamily(Family[RowTiling]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        accesses = [(each.tensor, each.offset) for each in group.loads]
        accesses += [(each.tensor, each.offset) for each in group.stores]
        accesses = [access for access in accesses if COLUMN in access[1].variables] or accesses

        def contiguous_bytes(name: str) -> int:
            return sum(tensor.nbytes for tensor, offset in accesses if abs(first_step(offset, name)) == 1)

        # Where every row reads the same strided points, a vector of rows shares each of those loads.
        is_shared = group.rows > 1 and not any(ROW in offset.variables for _, offset in accesses)
        is_strided = any(abs(first_step(offset, COLUMN)) > 1 for _, offset in accesses)
        self.across_rows = contiguous_bytes(ROW) > contiguous_bytes(COLUMN) or (is_shared and is_strided)
        name, extent = (ROW, group.rows) if self.across_rows else (COLUMN, group.columns)
        self.width = width_along(extent, natural_width((tensor for tensor, _ in accesses), target), target)
        # Memory may be contiguous only in short runs, such as 12 channels; a vector should stay inside one.
        _, offset = max(accesses, key=lambda access: access[0].nbytes)
        for width in (self.width >> halvings for halvings in range(self.width.bit_length())):
            lanes = Strips(extent, width).lanes(variable("strip", ceil_div(extent, width)))
            stride = substitute(offset, {name: lanes}).stride(LANE)
            if stride is not None if self.across_rows else stride == 1:
                self.width = width
                break
        self.row_count = ceil_div(group.rows, self.width if self.across_rows else 1)
        self.column_count = ceil_div(group.columns, 1 if self.across_rows else self.width)

    def candidates(self) -> Iterator[RowTiling]:
        if self.target.is_cpu:
            rows = max(1, min(16, self.row_count // (16 * self.target.compute_units)))
            yield self._tiling(1, rows)
            return
        most = self._most_work_items()
        if self.across_rows:
            shapes = [(16, 256), (32, 256), (8, 256), (32, 128), (64, 256), (32, 512)]
            if len(self.group.reductions) > 1:
                # Several passes read memory once only if the work-items are enough to keep the row.
                needed = self.column_count * self.width / _MOST_KEPT
                shapes.sort(key=lambda shape: shape[1] // shape[0] < needed)
            for rows, threads in shapes:
                rows = min(rows, power_of_two_above(self.row_count), most)
                per_row = min(min(threads, most) // rows, power_of_two_above(ceil_div(self.column_count, 4)))
                yield self._tiling(per_row, max(rows, min(128, most) // per_row))
            return
        # Few rows need more work-items each, to occupy the device.
        wanted = power_of_two_above(ceil_div(self.target.compute_units * 256, self.row_count))
        wanted = min(wanted, power_of_two_above(self.column_count), 256)
        is_long = self.column_count > 8 * most or self.group.columns > 16 * most
        if is_long and most >= 1024 and summarized_sums(self.group) and not self._stores_elements:
            # It is read once in any case, and smaller work-groups overlap each other's barriers.
            yield self._tiling(most // 2, 1)
        for per_item in (5, 2, 8, 1) if self.width > 1 else (8, 16, 4):
            per_row = min(max(power_of_two_above(ceil_div(self.column_count, per_item)), wanted), most)
            for threads in (128, 256, 64):
                yield self._tiling(per_row, max(1, min(threads, most) // per_row))
        if self.column_count > 8 * most or (self.group.columns > 16 * most and summarized_sums(self.group)):
            yield from (self._tiling(per_row, 1) for per_row in (most // 2, most // 4))

    @property
    def _stores_elements(self) -> bool:
        return any(COLUMN in store.offset.variables for store in self.group.stores)

    def _most_work_items(self) -> int:
        """Each passes its part of every total through local memory, and emulation needs 24 bytes more."""
        lanes = self.width if self.across_rows else 1
        dtypes = [each.result.dtype for each in self.group.reductions]
        floats = dtypes.count(DType.F32) if lanes == 1 else 0
        widest = lanes * max(4, *(dtype.itemsize for dtype in dtypes)) if floats < len(dtypes) else 0
        # A split row that finishes in one launch combines its last totals twice.
        thread_bytes = 4 * floats * (1 + self.target.has_tensor_cores) + widest + 24 * self.target.emulated
        fitting = (self.target.local_memory - 16) // thread_bytes
        return min(self.target.max_work_group, 1 << fitting.bit_length() - 1)

    def _tiling(self, per_row: int, rows: int) -> RowTiling:
        steps = ceil_div(self.column_count, per_row)
        groups = ceil_div(self.row_count, rows)
        wanted = self.target.compute_units * (4 if self.target.is_cpu else 2)
        shortest = 1024 if self.target.is_cpu else 8
        splits = min(wanted // groups, steps // shortest) if 2 * groups <= wanted else 1
        splits = max(splits, ceil_div(steps, _LONGEST_RUN))
        return RowTiling(threads_per_row=per_row, rows_per_group=rows, splits=splits)

    def write(self, writer: Writer, tiling: RowTiling) -> KernelCode:
        steps = ceil_div(self.column_count, tiling.threads_per_row * tiling.splits)
        most_kept = _MOST_KEPT_ON_CPU if self.target.is_cpu else _MOST_KEPT
        layout = RowLayout(
            rows=Strips(self.group.rows, self.width if self.across_rows else 1),
            columns=Strips(self.group.columns, 1 if self.across_rows else self.width),
            across_rows=self.across_rows,
            threads_per_row=tiling.threads_per_row,
            rows_per_group=tiling.rows_per_group,
            splits=tiling.splits,
            steps=steps,
            keeps_row=tiling.splits == 1 and steps * self.width <= most_kept,
        )
        return write_passes(writer, self.group, layout)
