"""Attention on a CPU. Each lane of a vector is a query, so the softmax never crosses lanes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.bounded import Bounded, highest
from dynfuse.ir.index import variable
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.operands import lanes_of, write_epilogue
from dynfuse.kernels.emit.writer import Writer

_WIDTH = 16


@dataclass(frozen=True, kw_only=True)
class CpuAttentionTiling:
    query_vectors: int
    keys: int


class CpuAttention(AttentionFamily[CpuAttentionTiling]):
    def candidates(self) -> Iterator[CpuAttentionTiling]:
        for vectors, keys in ((4, 64), (2, 32), (8, 64)):
            yield CpuAttentionTiling(
                query_vectors=min(vectors, ceil_div(highest(self.queries), _WIDTH)),
                keys=min(keys, round_up(highest(self.node.keys), 4)),
            )

    def write(self, writer: Writer, tiling: CpuAttentionTiling) -> KernelCode:
        vectors, keys = tiling.query_vectors, tiling.keys
        head_dim, value_dim = round_up(self.node.head_dim, _WIDTH), round_up(self.value_dim, _WIDTH)
        query_tiles = ceil_div(self.queries, vectors * _WIDTH)
        query = lanes_of("query", query_tiles * vectors, _WIDTH)
        elements = variable("element", self.node.head_dim)
        self.query.write_load(
            writer, "query", ["batch", "query", "element"], (self.head, query, elements), _WIDTH
        )
        self.write_key_and_value_loads(writer, keys, _WIDTH, value_dim // _WIDTH)
        self.write_score(writer, query, keys, _WIDTH)
        self.write_softmax(writer, vectors * _WIDTH, _WIDTH)
        width = math.gcd(self.value_dim, _WIDTH)
        write_epilogue(writer, self.group, width, 1, width)
        defines = self.defines(writer) | {
            "THREADS": 1,
            "TILE_VECTORS": vectors,
            "TILE_KEYS": keys,
            "QUERY_TILES": writer.size(query_tiles),
            "HEAD_DIM": self.node.head_dim,
            "PADDED_HEAD_DIM": head_dim,
            "VALUE_DIM": self.value_dim,
            "PADDED_VALUE_DIM": value_dim,
        }
        launch = Launch("run", self.heads * query_tiles, 1)
        return writer.finish(
            "attention/cpu.cl",
            Schedule(FamilyName.ATTENTION, f"cpu {vectors * _WIDTH}x{keys}"),
            [launch],
            defines,
            width=width,
            queries_vary=isinstance(self.queries, Bounded),
            keys_vary=isinstance(self.node.keys, Bounded) or self.node.offset is not None,
            has_window=bool(self.node.window),
            isolates_values=self.isolates_values,
            stores_log_sum_exp=self.stores_log_sum_exp,
        )
