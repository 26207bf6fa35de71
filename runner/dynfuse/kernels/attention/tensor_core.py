"""Attention on tensor cores. Scores stay in the registers that the first product leaves them in."""

import math
from collections.abc import Iterator

from dynfuse.ir.index import variable
from dynfuse.ir.nodes import RAW_SCORE
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import Configuration, KernelCode, Launch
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


class TensorCoreAttention(AttentionFamily):
    def _tiles(self, configuration: Configuration) -> tuple[Tile, Tile, Tile]:
        depth = round_up(self.node.depth, 64 if self.node.depth > 32 else 32)
        return (
            Tile("query", self.query, configuration["queries"], depth, is_left=True),
            Tile("key", self.key, configuration["keys"], depth),
            Tile("value", self.value, round_up(self.value_depth, 64), configuration["keys"], transposed=True),
        )

    def candidates(self) -> Iterator[Configuration]:
        is_hopper = self.target.name is TargetName.WGMMA
        shapes = _EMULATED_SHAPES if self.target.emulated else _WGMMA_SHAPES if is_hopper else _MMA_SHAPES
        # Tiles that are mostly padding go last.
        for shape in sorted(shapes, key=lambda shape: shape[0] >= 2 * round_up(self.queries, 32)):
            configuration = dict(zip(("queries", "keys", "warps"), shape, strict=True))
            if self._resident(configuration):
                yield configuration

    def _resident(self, configuration: Configuration) -> int:
        """How many work-groups fit a compute unit."""
        query, key, value = self._tiles(configuration)
        threads = 32 * configuration["warps"]
        local_bytes = query.nbytes + 2 * (key.nbytes + value.nbytes) + 2048
        held = key.sides + value.sides
        registers = query.sides * held // threads + (40 if self.target.name is TargetName.WGMMA else 64)
        if registers > 255 and not self.target.emulated:
            return 0
        return min(self.target.local_memory // local_bytes, 65536 // (threads * round_up(registers, 8)), 4)

    def write(self, writer: Writer, configuration: Configuration) -> KernelCode:
        query, key, value = self._tiles(configuration)
        copying = 32 * configuration["warps"]
        for tile, steps in ((query, 1), (key, 1), (value, ceil_div(self.node.keys, key.sides))):
            tile.write_hook(writer, self.head, steps, copying)
        # Without a mask, a positive scale can wait until the exponential, which has a factor anyway.
        is_plain = self.node.score is RAW_SCORE and 0 < self.node.scale < 1 and self.node.factors.beta == 1
        mask_width = math.gcd(self.node.keys, 2)
        if not is_plain:
            row = variable("query", round_up(self.queries, query.sides))
            self.write_score(writer, row, key.sides, mask_width, mask_width)
        self.write_power_of_two(writer)
        narrow = half_helper(writer, "narrow", self.node.operand_dtype, 8)
        width = math.gcd(self.value_depth, 8)
        write_epilogue(writer, self.group, width, query.sides, value.sides)
        warps, query_tiles = configuration["warps"], ceil_div(self.queries, query.sides)
        defines = self.defines(self.node.scale if is_plain else 1) | {
            "THREADS": 32 * warps,
            "COPY_THREADS": copying,
            "TILE_QUERIES": query.sides,
            "TILE_KEYS": key.sides,
            "QUERY_TILES": query_tiles,
            "ROW_WARPS": warps,
            "ROW_BLOCKS": query.sides // warps // 16,
            "VALUE_BLOCKS": value.sides // 8,
        }
        is_hopper = self.target.name is TargetName.WGMMA
        return writer.finish(
            "attention_tensor_core.cl",
            f"attention {'wgmma' if is_hopper else 'mma'} {query.sides}x{key.sides}",
            [Launch("run", self.heads * query_tiles, 32 * warps)],
            defines,
            query=query,
            key=key,
            value=value,
            type=ptx_type(self.node.operand_dtype),
            narrow=narrow,
            resident=self._resident(configuration),
            width=width,
            is_plain=is_plain,
            mask_width=mask_width,
            is_hopper=is_hopper,
            has_edges=self.node.causal_offset is not None or self.node.keys % key.sides != 0,
        )
