"""Attention on a CPU. Each lane of a vector is a query, so the softmax never crosses lanes."""

import math
from collections.abc import Iterator

from dynfuse.ir.index import variable
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import Configuration, KernelCode, Launch
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import ceil_div, round_up
from dynfuse.kernels.operands import lanes_of, write_epilogue, write_fetch

_WIDTH = 16


class CpuAttention(AttentionFamily):
    def candidates(self) -> Iterator[Configuration]:
        for vectors, keys in ((4, 64), (2, 32), (8, 64)):
            yield {
                "vectors": min(vectors, ceil_div(self.queries, _WIDTH)),
                "keys": min(keys, round_up(self.node.keys, 4)),
            }

    def write(self, writer: Writer, configuration: Configuration) -> KernelCode:
        vectors, keys = configuration["vectors"], configuration["keys"]
        depth, value_depth = round_up(self.node.depth, _WIDTH), round_up(self.value_depth, _WIDTH)
        query_tiles = ceil_div(self.queries, vectors * _WIDTH)
        query = lanes_of("query", query_tiles * vectors, _WIDTH)
        key = variable("key", round_up(self.node.keys, keys))
        fetches = {
            "query": self.query.at(self.head, query, variable("element", self.node.depth)),
            "key": self.key.at(self.head, key, lanes_of("element", depth // _WIDTH, _WIDTH)),
            "value": self.value.at(self.head, lanes_of("element", value_depth // _WIDTH, _WIDTH), key),
        }
        for name, value in fetches.items():
            write_fetch(
                writer,
                f"fetch_{name}",
                ["batch", "query" if name == "query" else "key", "element"],
                value,
                _WIDTH,
            )
        self.write_score(writer, query, keys, _WIDTH)
        self.write_power_of_two(writer, _WIDTH)
        width = math.gcd(self.value_depth, _WIDTH)
        write_epilogue(writer, self.group, width, 1, width)
        defines = self.defines() | {
            "THREADS": 1,
            "TILE_VECTORS": vectors,
            "TILE_KEYS": keys,
            "QUERY_TILES": query_tiles,
            "DEPTH": self.node.depth,
            "PADDED_DEPTH": depth,
            "VALUE_DEPTH": self.value_depth,
            "PADDED_VALUE_DEPTH": value_depth,
        }
        launch = Launch("run", self.heads * query_tiles, 1)
        return writer.finish(
            "attention_cpu.cl", f"attention cpu {vectors * _WIDTH}x{keys}", [launch], defines, width=width
        )
