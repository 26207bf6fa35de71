"""Rows whose stores, or whose own elements, don't lie the way that their loads do.

Work-items follow the loads. Stores that run the other way are staged, as for a softmax over the channels of
a channels-last tensor with a channels-first result. Rows that take turns in memory, as the groups of a
channels-last group norm do, are read together by one work-group. A CPU also comes here if its vectors do
better across short rows, or within the runs of a broadcast operand.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from dynfuse.fusion.groups import COLUMN, Group
from dynfuse.ir.bounded import is_multiple, typical
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.lanes import (
    ceil_div,
    power_of_two_above,
    power_of_two_below,
    real_first_step,
    round_up,
)
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.row.family import MOST_KEPT, RowFamily, RowTiling
from dynfuse.kernels.row.staging import SKEW_BYTES
from dynfuse.kernels.row.traversal import along_loads
from dynfuse.target import Target

#: More would leave room for too few work-groups on a compute unit, and some cards can't declare over 48 KB.
_MOST_LOCAL_BYTES = 40 << 10
#: A kernel must move this many launches' worth of bytes to repay the launches of a split.
_LAUNCHES_TO_SPLIT = 16
_MOST_STAGED_ON_CPU = 256

#: Work-items to a row, and strips of rows to a work-group.
WorkGroupShape = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class CoalescedTiling(RowTiling):
    #: The steps whose staged stores fill a tile in local memory.
    staged_steps: int


class CoalescedRowFamily(RowFamily):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        traversal = along_loads(group, target)
        self._applies = traversal is not None
        is_brief = typical(group.bytes_moved) < _LAUNCHES_TO_SPLIT * target.launch_bytes
        self._may_split = not (traversal and is_brief and next(super().candidates()).splits == 1)
        self.traversal = traversal or self.traversal

    def candidates(self) -> Iterator[RowTiling]:
        shapes = self._shapes_across_rows() if self.traversal.across_rows else self._shapes_along_rows()
        if self.target.is_cpu:
            is_interleaved = self.traversal.interleave > 1
            shapes = iter([(1, self.traversal.inseparable_strips if is_interleaved else self._rows_on_a_cpu)])
        for per_row, rows in shapes if self._applies else ():
            tiling = self._tiling(per_row, rows)
            is_allowed = per_row * rows <= self.target.max_work_group and (
                tiling.splits == 1 or self._may_split
            )
            if is_allowed and (staged_steps := self._staged_steps(tiling)):
                yield CoalescedTiling(**asdict(tiling), staged_steps=staged_steps)

    def write(self, writer: Writer, tiling: RowTiling) -> KernelCode:
        assert isinstance(tiling, CoalescedTiling)
        return self._write(writer, tiling, tiling.staged_steps)

    def _shapes_along_rows(self) -> Iterator[WorkGroupShape]:
        """At least 32 rows to a work-group, which is the length of the stores' runs."""
        rows, columns = self._counts
        # With one work-item to a row, neighbouring rows' stores coalesce as they are.
        shapes = [(40, 256), (64, 256), (16, 256), (40, 128), (64, 512)] if columns >= 4 else []
        if not all(is_multiple(real_first_step(each.offset, COLUMN), 8) for each in self.traversal.staged):
            # Each unaligned run ends in two partial sectors, so longer ones pay.
            shapes.sort(key=lambda shape: shape != (64, 256))
        for elements, threads in shapes:
            per_row = power_of_two_above(ceil_div(typical(self.group.columns), elements))
            per_row = min(max(per_row, 2), threads // 32)
            yield per_row, min(threads // per_row, power_of_two_above(rows))

    def _shapes_across_rows(self) -> Iterator[WorkGroupShape]:
        def shape(strips: int, threads: int) -> WorkGroupShape:
            strips = round_up(strips * max(1, 4 // self.traversal.width), filling if filling <= 32 else unit)
            strips = min(strips, round_up(rows, unit))
            per_row = power_of_two_below(max(1, threads * 3 // 2 // strips))
            per_row = min(per_row, power_of_two_above(ceil_div(columns, 4)))
            return per_row, round_up(max(strips, 128 // per_row), unit)

        (rows, columns), unit = self._counts, self.traversal.inseparable_strips
        filling = math.lcm(unit, 4)  # Four strips fill the memory's sectors.
        # A narrow work-group leaves more of its rows in the cache for the last pass, and may spare a split.
        if self._tiling(*shape(4, 256)).splits == 1:
            yield shape(4, 256)
        yield from (shape(*each) for each in [(8, 256), (4, 512), (16, 256), (4, 256), (4, 128)])

    def _staged_steps(self, tiling: RowTiling) -> int:
        """As many as fit in local memory, or a few less if they divide the row better. 0 if none fits."""
        threads, steps = tiling.threads_per_row * tiling.rows_per_group, typical(self._steps(tiling))
        if self.target.is_cpu and self.traversal.staged:
            return max(ceil_div(steps, ceil_div(steps, _MOST_STAGED_ON_CPU)), 4)
        room = min(self.target.local_memory - 16, _MOST_LOCAL_BYTES) - threads * self._total_bytes
        skews = tiling.rows_per_group if self.traversal.across_rows else tiling.threads_per_row
        step_bytes = sum(
            threads * self.traversal.width * each.tensor.dtype.itemsize + skews * SKEW_BYTES
            for each in self.traversal.staged
        )
        if not step_bytes:
            return int(room >= 0)
        most = min(room // step_bytes, steps, MOST_KEPT // self.traversal.width)
        return min(range(most, max(most // 2, 0), -1), key=lambda each: round_up(steps, each), default=0)
