"""Where a row kernel's work-items are in its group's domain."""

from dataclasses import dataclass

from dynfuse.kernels.emit.lanes import Strips, ceil_div


@dataclass(frozen=True)
class RowLayout:
    rows: Strips
    columns: Strips
    across_rows: bool
    #: This many neighbouring rows share their totals.
    interleave: int
    threads_per_row: int
    rows_per_group: int
    splits: int
    #: Strips of columns that one work-item visits in a pass.
    steps: int
    #: Those that a row of run-time length needs. The rest only fill a tile, or a GPU's registers.
    needed_steps: int
    #: The steps whose staged stores fill a tile in local memory. They divide `steps`.
    staged_steps: int
    #: Whether later passes find earlier ones' values in private memory, or compute them again.
    keeps_row: bool

    @property
    def width(self) -> int:
        return self.rows.size * self.columns.size

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.rows_per_group

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows.count, self.rows_per_group)
