"""A few short rows are sorted by enumeration: an entry's rank is the number of entries that precede it.

That is more work than merging, but it has one barrier and no chains of loads, so it ends sooner.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.kernels.code import KernelCode, Launch
from dynfuse.kernels.emit.lanes import round_up
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.sort.common import SortFamily

_LONGEST_ROW, _ROWS_PER_UNIT = 256, 2


@dataclass(frozen=True, kw_only=True)
class EnumerationTiling:
    #: One for each entry of a row.
    threads: int


class EnumerationSort(SortFamily[EnumerationTiling]):
    def candidates(self) -> Iterator[EnumerationTiling]:
        threads, target = round_up(self.longest, 32), self.target
        is_few = self.typical_rows <= _ROWS_PER_UNIT * target.compute_units
        if is_few and threads <= min(_LONGEST_ROW, target.max_work_group):
            yield EnumerationTiling(threads=threads)

    def write(self, writer: Writer, tiling: EnumerationTiling) -> KernelCode:
        launches, defines = [Launch("run", self.row_count, tiling.threads)], {"THREADS": tiling.threads}
        return self.finish(writer, "sort/enumeration.cl", f"enumeration {tiling.threads}", launches, defines)
