"""Attention on tensor cores. Scores stay in the registers that the first product leaves them in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.index import variable
from dynfuse.ir.nodes import RAW_SCORE
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.storage import half_helper
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import ceil_div, round_up
from dynfuse.kernels.operands import write_epilogue
from dynfuse.kernels.tiles import Tile, ptx_type
from dynfuse.target import TargetName

#: (queries, keys, warps). Small work-groups let one's softmax overlap another's products.
_WGMMA_SHAPES = [(128, 64, 4), (64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (64, 32, 4)]
_MMA_SHAPES = [(128, 64, 8), (64, 64, 4), (128, 32, 4), (64, 32, 4), (32, 16, 2)]
_EMULATED_SHAPES = [(32, 32, 2), (64, 16, 2), (32, 16, 2)]


@dataclass(frozen=True, kw_only=True)
class FlashTiling:
    queries: int
    keys: int
    warps: int


class TensorCoreAttention(AttentionFamily[FlashTiling]):
    def _tiles(self, tiling: FlashTiling) -> tuple[Tile, Tile, Tile]:
        head_dim = round_up(self.node.head_dim, 64 if self.node.head_dim > 32 else 32)
        return (
            Tile("query", self.query, tiling.queries, head_dim, is_a=True),
            Tile("key", self.key, tiling.keys, head_dim),
            Tile("value", self.value, round_up(self.value_dim, 64), tiling.keys, transposed=True),
        )

    def candidates(self) -> Iterator[FlashTiling]:
        is_hopper = self.target.name is TargetName.WGMMA
        shapes = _EMULATED_SHAPES if self.target.emulated else _WGMMA_SHAPES if is_hopper else _MMA_SHAPES
        # Tiles that are mostly padding go last.
        for queries, keys, warps in sorted(
            shapes, key=lambda shape: shape[0] >= 2 * round_up(self.queries, 32)
        ):
            tiling = FlashTiling(queries=queries, keys=keys, warps=warps)
            if self._resident_groups(tiling):
                yield tiling

    def _resident_groups(self, tiling: FlashTiling) -> int:
        """How many work-groups fit a compute unit."""
        query, key, value = self._tiles(tiling)
        threads = 32 * tiling.warps
        local_bytes = query.nbytes + 2 * (key.nbytes + value.nbytes) + 2048
        held = key.mn + value.mn
        registers = query.mn * held // threads + (40 if self.target.name is TargetName.WGMMA else 64)
        if registers > 255 and not self.target.emulated:
            return 0
        return min(self.target.local_memory // local_bytes, 65536 // (threads * round_up(registers, 8)), 4)

    def write(self, writer: Writer, tiling: FlashTiling) -> KernelCode:
        query, key, value = self._tiles(tiling)
        copying = 32 * tiling.warps
        for tile, k_tiles in ((query, 1), (key, 1), (value, ceil_div(self.node.keys, key.mn))):
            tile.write_copy(writer, self.head, k_tiles, copying)
        # Without a mask, a positive scale can wait until the exponential, which has a factor anyway.
        is_plain = self.node.score is RAW_SCORE and 0 < self.node.scale < 1 and self.node.factors.beta == 1
        mask_width = math.gcd(self.node.keys, 2)
        if not is_plain:
            row = variable("query", round_up(self.queries, query.mn))
            self.write_score(writer, row, key.mn, mask_width, mask_width)
        self.write_power_of_two(writer)
        narrow = half_helper(writer, "narrow", self.node.operand_dtype, 8)
        width = math.gcd(self.value_dim, 8)
        write_epilogue(writer, self.group, width, query.mn, value.mn)
        warps, query_tiles = tiling.warps, ceil_div(self.queries, query.mn)
        defines = self.defines(self.node.scale if is_plain else 1) | {
            "THREADS": 32 * warps,
            "COPY_THREADS": copying,
            "TILE_QUERIES": query.mn,
            "TILE_KEYS": key.mn,
            "QUERY_TILES": query_tiles,
            "WARPS": warps,
            "MMAS_M": query.mn // warps // 16,
            "MMAS_N": value.mn // 8,
        }
        return writer.finish(
            "attention_tensor_core.cl",
            Schedule(FamilyName.ATTENTION, f"{self.target.name} {query.mn}x{key.mn}"),
            [Launch("run", self.heads * query_tiles, 32 * warps)],
            defines,
            query=query,
            key=key,
            value=value,
            type=ptx_type(self.node.operand_dtype),
            narrow=narrow,
            resident_groups=self._resident_groups(tiling),
            width=width,
            is_plain=is_plain,
            mask_width=mask_width,
            has_edges=self.node.causal_offset is not None or self.node.keys % key.mn != 0,
        )
