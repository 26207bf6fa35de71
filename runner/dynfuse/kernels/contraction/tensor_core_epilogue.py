"""How a tensor-core tile's accumulators reach its epilogue: in which order, and through what memory."""

from dataclasses import dataclass

from dynfuse.fusion.groups import Group
from dynfuse.ir.bounded import highest, is_multiple, known_divisor
from dynfuse.kernels.contraction.tilings import Tiling
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.operands import width_along_m, write_column_prefetch, write_epilogue
from dynfuse.kernels.emit.partials import Merge, write_results
from dynfuse.kernels.emit.row_epilogue import after_reductions, write_row_epilogue
from dynfuse.kernels.emit.tiles import Tile
from dynfuse.kernels.emit.writer import Writer

#: Results pass through local memory in rows of 32 floats.
_STAGED_ROW_BYTES = 32 * 4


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
    merge: Merge | None


class TileEpilogue:
    def __init__(self, group: Group) -> None:
        assert group.anchor
        self._group, self._storing = group, after_reductions(group)
        n = group.anchor.output.shape[-1]
        #: Vectors of fewer than 4 results would be scattered, so those go one to a lane, in a row.
        self.width_along_n = known_divisor(n, 8) if is_multiple(n, 4) else 1
        self.reduced_columns = highest(group.columns) if group.reductions else 0
        self.width_along_m = width_along_m(self._storing)

    def staged_bytes(self, along_m: bool, warps_m: int = 2) -> int:
        """For each warp. The fewer warps share a transposition's padding, the more each needs."""
        if along_m:
            return 16 * _STAGED_ROW_BYTES + ceil_div(8 * _STAGED_ROW_BYTES, warps_m)
        return 8 * _STAGED_ROW_BYTES if self.width_along_n == 1 and self._storing.stores else 0

    def run(self, tiling: Tiling) -> int:
        """The adjacent columns that a lane wants. Eight words would take two stores, of half sectors each."""
        is_direct = self.width_along_n > 1 and not (tiling.stores_along_m or self._group.reductions)
        return 4 if is_direct and all(each.tensor.dtype.itemsize >= 4 for each in self._group.stores) else 8

    def write(self, writer: Writer, tiling: Tiling, b: Tile) -> Hooks:
        tile, merge = (tiling.tile_m, tiling.tile_n), None
        # If B is not interleaved, shuffles make runs of 8, but words are stored in the pairs that mma gives.
        run = 8 if self.run(tiling) == 8 else b.run
        runs = write_row_epilogue(writer, self._group, *tile) if self.reduced_columns else 0
        if tiling.stores_along_m:
            width = self.width_along_m
            write_epilogue(writer, self._storing, width, *tile, along_m=True)
        else:
            width = min(self.width_along_n, run)
            merge = write_results(writer, self._storing, width, *tile, tiling.merged_splits, tiling.threads)
        warps = tiling.warps_m * tiling.warps_n * max(tiling.consumers, 1)
        staged_bytes = warps * self.staged_bytes(tiling.stores_along_m, tiling.warps_m)
        return Hooks(width, run, self.reduced_columns, runs, staged_bytes, merge)

    def write_prefetch(self, writer: Writer, tiling: Tiling) -> bool:
        return write_column_prefetch(writer, self._storing, self.width_along_n, tiling.tile_n)
