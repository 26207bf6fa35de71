"""How a tensor-core tile's accumulators reach its epilogue: in which order, and through what memory."""

from dataclasses import dataclass

from dynfuse.fusion.groups import Group
from dynfuse.ir.bounded import highest, is_multiple, known_divisor
from dynfuse.kernels.contraction.tilings import BYTE_COLUMNS, Tiling, spare_bytes
from dynfuse.kernels.emit.column_sums import STAGED_BYTES, write_sum_stores, write_summing_epilogue
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.operands import width_along_m, write_column_prefetch, write_epilogue
from dynfuse.kernels.emit.partials import Merge, write_results
from dynfuse.kernels.emit.row_epilogue import after_reductions, write_row_epilogue
from dynfuse.kernels.emit.tiles import CHUNK_BYTES, Tile
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target

#: Results that are stored along M pass through local memory in rows of 32 floats.
_STAGED_ROW_BYTES = 32 * 4
#: The columns of a row that a warp stages at once, and the floats from one row to the next. The best first.
_STAGED_ROWS = ((64, 68), (32, 36), (32, 32))


@dataclass(frozen=True)
class Hooks:
    """What `store_tile` must know to call them."""

    #: Of the hook's vectors, and of the adjacent columns that a lane passes to it.
    width: int
    run: int
    #: The length of the runs that are reduced, and how many of them a tile has.
    reduced_columns: int
    reduced_runs: int
    staged_bytes: int
    #: One of `_STAGED_ROWS`, if results pass through local memory to be stored along N.
    staged_rows: tuple[int, int] | None
    merge: Merge | None
    column_sums: int = 0


class TileEpilogue:
    def __init__(self, group: Group, target: Target) -> None:
        assert group.anchor
        self._group, self._storing, self._target = group, after_reductions(group), target
        self._columns = n = group.anchor.output.shape[-1]
        self.width_along_n = known_divisor(n, 8)
        row_bytes = (n * store.tensor.dtype.itemsize for store in self._storing.stores)
        self._stages_rows = not group.column_sums and not all(
            is_multiple(each, CHUNK_BYTES) and is_multiple(n, 4) for each in row_bytes
        )
        itemsizes = {each.tensor.dtype.itemsize for each in group.stores}
        self.stores_bytes = is_multiple(n, CHUNK_BYTES) and itemsizes == {1}
        self.reduced_columns = highest(group.columns) if group.reductions else 0
        self.width_along_m = 0 if group.column_sums else width_along_m(self._storing)

    def staged_bytes(self, along_m: bool, warps_m: int = 2) -> int:
        """For each warp. The fewer warps share a transposition's padding, the more each needs."""
        if self._group.column_sums:
            return STAGED_BYTES
        if along_m:
            return 16 * _STAGED_ROW_BYTES + ceil_div(8 * _STAGED_ROW_BYTES, warps_m)
        return _bytes_of(_STAGED_ROWS[0]) if self._stages_rows else 0

    @property
    def reservations(self) -> set[tuple[bool, int]]:
        """Whether a tiling stores along M, and what it may have set aside for each warp."""
        if self._group.column_sums:
            return {(False, STAGED_BYTES)}
        along_n = {(False, each) for each in (0, _bytes_of(_STAGED_ROWS[-1]), self.staged_bytes(False))}
        return along_n | {(True, self.staged_bytes(True))} if self.width_along_m else along_n

    def _staged_rows(self, tiling: Tiling) -> tuple[int, int] | None:
        """The best that the tiling has room for. A stored one may have left less than `staged_bytes`."""
        if tiling.stores_along_m or not self._stages_rows:
            return None
        room = spare_bytes(tiling, self._target) // tiling.multiplying_warps
        dividing = (each for each in _STAGED_ROWS if tiling.tile_n // tiling.warps_n % each[0] == 0)
        return next((each for each in dividing if _bytes_of(each) <= room), None)

    def run(self, tiling: Tiling) -> int:
        """The adjacent columns that a lane wants. Eight words would take two stores, of half sectors each."""
        if self._group.overwritten and tiling.merged_splits == 1:
            return 8  # Each vector waits for its own loads, so they should be few.
        reduces = self._group.reductions or self._group.column_sums
        is_direct = not (self._staged_rows(tiling) or tiling.stores_along_m or reduces)
        has_words = tiling.merged_splits > 1 or all(
            each.tensor.dtype.itemsize >= 4 for each in self._group.stores
        )
        columns = tiling.tile_n // tiling.warps_n
        if is_direct and not has_words and self.stores_bytes and columns % BYTE_COLUMNS == 0:
            return 16
        return 4 if is_direct and has_words else 8

    def write(self, writer: Writer, tiling: Tiling, b: Tile) -> Hooks:
        tile, merge = (tiling.tile_m, tiling.tile_n), None
        if self._group.column_sums:
            write_summing_epilogue(writer, self._group, *tile, tiling.warps_m)
            write_sum_stores(writer, self._group, *tile)
            staged = max(tiling.consumers, 1) * tiling.tile_m // 16 * tiling.tile_n * 4
            return Hooks(8, 8, 0, 0, staged, None, None, len(self._group.column_sums))
        rows = self._staged_rows(tiling)
        # If B is not interleaved, shuffles make runs of 8, but words are stored in the pairs that mma gives.
        run = max(b.run, 8) if self.run(tiling) >= 8 else b.run
        runs = write_row_epilogue(writer, self._group, *tile) if self.reduced_columns else 0
        if tiling.stores_along_m:
            width, staged = self.width_along_m, self.staged_bytes(True, tiling.warps_m)
            write_epilogue(writer, self._storing, width, *tile, along_m=True)
        else:
            width, staged = known_divisor(self._columns, run), _bytes_of(rows) if rows else 0
            merging = tiling.merged_splits, tiling.threads, min(self.width_along_n, 4)
            merge = write_results(writer, self._storing, width, *tile, *merging)
        return Hooks(width, run, self.reduced_columns, runs, tiling.multiplying_warps * staged, rows, merge)

    def write_prefetch(self, writer: Writer, tiling: Tiling) -> bool:
        return write_column_prefetch(writer, self._storing, self.width_along_n, tiling.tile_n)


def _bytes_of(rows: tuple[int, int]) -> int:
    """For one warp, which stages 8 rows."""
    return 8 * rows[1] * 4
