"""Attention on tensor cores. Scores stay in the registers that the first product leaves them in."""

import math
from collections.abc import Iterator

from dynfuse.ir.index import variable
from dynfuse.ir.nodes import RAW_SCORE
from dynfuse.kernels.attention.common import AttentionFamily, float_literal
from dynfuse.kernels.code import Configuration, KernelCode, Launch
from dynfuse.kernels.emit.storage import half_helper
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import ceil_div, round_up
from dynfuse.kernels.operands import write_epilogue
from dynfuse.kernels.tiles import Tile, copying_threads, ptx_type
from dynfuse.target import TargetName


class TensorCoreAttention(AttentionFamily):
    def _tiles(self, configuration: Configuration) -> tuple[Tile, Tile, Tile]:
        depth = round_up(self.node.depth, 64 if self.node.depth > 32 else 32)
        return (
            Tile("query", self.query, configuration["queries"], depth, is_left=True),
            Tile("key", self.key, configuration["keys"], depth),
            Tile("value", self.value, round_up(self.value_depth, 64), configuration["keys"], transposed=True),
        )

    def candidates(self) -> Iterator[Configuration]:
        # (queries, keys, warps, stages)
        if self.target.emulated:
            shapes = [(32, 32, 2, 2), (64, 16, 2, 2), (32, 16, 2, 2)]
        elif self.target.name is TargetName.MMA:
            shapes = [(128, 64, 4, 2), (64, 64, 4, 2), (128, 64, 8, 2), (64, 32, 4, 2), (32, 16, 2, 2)]
        else:
            shapes = [(128, 64, 4, 2), (64, 64, 4, 2), (64, 128, 4, 2), (128, 128, 4, 2), (128, 32, 4, 2)]
            shapes += [(128, 64, 8, 3), (128, 128, 8, 2), (256, 64, 8, 2), (64, 32, 4, 2)]
        shapes.sort(key=lambda shape: shape[0] >= 2 * round_up(self.queries, 32))
        for queries, keys, warps, stages in shapes:
            configuration = {"queries": queries, "keys": keys, "warps": warps, "stages": stages}
            if self._resident(configuration):
                yield configuration

    def _resident(self, configuration: Configuration) -> int:
        """How many work-groups fit a compute unit."""
        query, key, value = self._tiles(configuration)
        threads = 32 * configuration["warps"]
        local_bytes = query.nbytes + configuration["stages"] * (key.nbytes + value.nbytes) + 2048
        registers = query.sides * (key.sides + value.sides) // threads + 40
        if registers > 255 and not self.target.emulated:
            return 0
        return min(self.target.local_memory // local_bytes, 65536 // (threads * round_up(registers, 8)), 4)

    def write(self, writer: Writer, configuration: Configuration) -> KernelCode:
        query, key, value = self._tiles(configuration)
        copying = copying_threads(32 * configuration["warps"])
        for tile, steps in ((query, 1), (key, 1), (value, ceil_div(self.node.keys, key.sides))):
            tile.write_hook(writer, self.head, steps, copying)
        # Without a mask, a positive scale can wait until the exponential, which has a factor anyway.
        is_plain = self.node.score is RAW_SCORE and 0 < self.node.scale < 1
        if not is_plain:
            self.write_score(writer, variable("query", round_up(self.queries, query.sides)), key.sides)
        self.write_power_of_two(writer)
        narrow = half_helper(writer, "narrow", self.node.operand_dtype, 8)
        width = math.gcd(self.value_depth, 8)
        write_epilogue(writer, self.group, width, query.sides, value.sides)
        warps, query_tiles = configuration["warps"], ceil_div(self.queries, query.sides)
        defines = self.defines() | {
            "THREADS": 32 * warps,
            "COPY_THREADS": copying,
            "TILE_QUERIES": query.sides,
            "TILE_KEYS": key.sides,
            "QUERY_TILES": query_tiles,
            "STAGES": configuration["stages"],
            "ROW_WARPS": warps,
            "ROW_BLOCKS": query.sides // warps // 16,
            "VALUE_BLOCKS": value.sides // 8,
            "TO_EXPONENT": float_literal(math.log2(math.e) * (self.node.scale if is_plain else 1)),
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
            is_hopper=is_hopper,
            has_edges=self.node.causal_offset is not None or self.node.keys % key.sides != 0,
        )
