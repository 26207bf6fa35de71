"""Attention's backward pass on tensor cores. Scores and their gradients never leave the registers."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

from dynfuse.ir.anchors import RAW_SCORE
from dynfuse.ir.dtypes import DType
from dynfuse.ir.index import variable
from dynfuse.kernels.attention_backward.common import AttentionBackwardFamily
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import round_up
from dynfuse.kernels.emit.matrix_instructions import ptx_type
from dynfuse.kernels.emit.storage import half_helper
from dynfuse.kernels.emit.tiles import Tile, chunk_copy
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import TargetName

#: (rows, columns). A warp has 16 rows. Small work-groups let one's exponentials overlap another's products.
_WGMMA_SHAPES = [(64, 64), (128, 64), (64, 32), (128, 32), (64, 16)]
_MMA_SHAPES = [(64, 64), (64, 32), (128, 32), (64, 16), (32, 16)]
_EMULATED_SHAPES = [(32, 32), (32, 16), (16, 16)]


@dataclass(frozen=True, kw_only=True)
class FlashBackwardTiling:
    rows: int
    columns: int
    warps: int


class TensorCoreAttentionBackward(AttentionBackwardFamily[FlashBackwardTiling]):
    def _tiles(self, tiling: FlashBackwardTiling) -> list[Tile]:
        head_dim, value_dim = (round_up(size, 64) for size in (self.node.head_dim, self.node.value_dim))
        return [
            Tile("score_rows", self.score_rows, tiling.rows, head_dim, is_a=True),
            Tile("value_rows", self.value_rows, tiling.rows, value_dim, is_a=True),
            Tile("score_columns", self.score_columns, tiling.columns, head_dim),
            Tile("value_columns", self.value_columns, tiling.columns, value_dim),
        ]

    @property
    def _holds_rows(self) -> bool:
        """Whether the rows' operands stay in registers. With wgmma, ptxas 13.0 may overwrite them."""
        return self.target.name is TargetName.MMA and max(self.node.head_dim, self.node.value_dim) <= 64

    def candidates(self) -> list[FlashBackwardTiling]:
        is_hopper = self.target.name is TargetName.WGMMA
        shapes = _EMULATED_SHAPES if self.target.emulated else _WGMMA_SHAPES if is_hopper else _MMA_SHAPES
        tilings = (
            FlashBackwardTiling(rows=rows, columns=columns, warps=rows // 16) for rows, columns in shapes
        )
        # With fewer warps on a compute unit, nothing hides the exponentials.
        return sorted(
            filter(self._resident_groups, tilings),
            key=lambda each: each.warps * self._resident_groups(each) < 8,
        )

    def _resident_groups(self, tiling: FlashBackwardTiling) -> int:
        """How many work-groups fit a compute unit."""
        sizes = [tile.nbytes for tile in self._tiles(tiling)]
        local_bytes = sum(sizes[:2]) + 2 * (sum(sizes[2:]) + 8 * tiling.columns) + 2048
        scores = tiling.columns + tiling.columns // 4 * self.has_value_gradient
        spare = (24 if self.node.score is RAW_SCORE else 40) + 32 * self._holds_rows
        registers = round_up(self.accumulated(64) // 2 + scores + spare, 8)
        if registers > 256 and not self.target.emulated:
            return 0
        return min(self.target.local_memory // local_bytes, 65536 // (32 * tiling.warps * registers), 4)

    def write(self, writer: Writer, tiling: FlashBackwardTiling) -> KernelCode:
        score_rows, value_rows, score_columns, value_columns = tiles = self._tiles(tiling)
        threads = 32 * tiling.warps
        for tile in tiles:
            tile.write_copy(writer, self.head, 1, threads)
        row = variable("row", round_up(self.rows, tiling.rows))
        if self.node.by_key:
            self._write_copy_of_statistics(writer, tiling.columns)
        else:
            self.write_statistics(writer, variable("query", round_up(self.rows, tiling.rows)))
        self.write_weight(writer, row, tiling.columns)
        return self.finish(
            writer,
            "tensor_core.cl",
            self.target.name,
            tile=(tiling.rows, tiling.columns),
            padded_dims=(score_rows.k, value_rows.k),
            widest=8,
            threads=threads,
            defines={"COPY_THREADS": threads},
            resident_groups=self._resident_groups(tiling),
            holds_rows=self._holds_rows,
            operands=tiles,
            # The last products sum over the columns, and so read the same tiles across.
            across=[
                replace(tile, name=f"{tile.name}_across", mn=tile.k, k=tile.mn, transposed=True)
                for tile in (score_columns, value_columns)
            ],
            statistic=SimpleNamespace(piece_bytes=4),
            type=ptx_type(self.node.operand_dtype),
            narrow=half_helper(writer, "narrow", self.node.operand_dtype, 8),
        )

    def _write_copy_of_statistics(self, writer: Writer, columns: int) -> None:
        """The hook `copy_statistics(batch, query)` brings two floats to local memory, a tile apart."""
        block = Block(writer)
        statistics = self.statistics(variable("query", round_up(self.columns, columns)))
        for position, value in enumerate(statistics.values()):
            block.add(chunk_copy(block, value, DType.F32, f"to + {4 * columns * position}"))
        writer.hook("copy_statistics", ["batch", "query"], block.take(), extra="local uint4 *shared, uint to")
