"""Attention on any GPU: two small tiled products, with the scores in local memory between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.index import variable
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import ceil_div, round_up
from dynfuse.kernels.operands import lanes_of, write_epilogue

_THREADS_PER_QUERY = 8


@dataclass(frozen=True, kw_only=True)
class AttentionTiling:
    queries: int
    keys: int
    queries_per_thread: int


class TiledAttention(AttentionFamily[AttentionTiling]):
    def candidates(self) -> Iterator[AttentionTiling]:
        head_dim, value_dim = (
            round_up(self.node.head_dim, 4),
            round_up(self.value_dim, 4 * _THREADS_PER_QUERY),
        )
        smallest = (8, 8, 1 if self.target.max_work_group > 32 else 2)
        for queries, keys, rows in (
            (64, 32, 4),
            (32, 32, 4),
            (32, 32, 2),
            (32, 16, 2),
            (16, 16, 1),
            smallest,
        ):
            floats = (
                queries * (head_dim + 4)
                + keys * (max(head_dim, value_dim) + 4)
                + queries * (keys + 4 + _THREADS_PER_QUERY)
            )
            fits = (
                4 * floats <= self.target.local_memory
                and queries // rows * _THREADS_PER_QUERY <= self.target.max_work_group
            )
            if fits and rows * value_dim // _THREADS_PER_QUERY <= 64:
                yield AttentionTiling(queries=queries, keys=keys, queries_per_thread=rows)

    def write(self, writer: Writer, tiling: AttentionTiling) -> KernelCode:
        queries, keys, rows = tiling.queries, tiling.keys, tiling.queries_per_thread
        head_vectors, value_vectors = (
            ceil_div(self.node.head_dim, 4),
            round_up(ceil_div(self.value_dim, 4), _THREADS_PER_QUERY),
        )
        query = variable("query", round_up(self.queries, queries))
        key = variable("key", round_up(self.node.keys, keys))
        along, along_value = lanes_of("vector", head_vectors, 4), lanes_of("vector", value_vectors, 4)
        self.query.write_load(writer, "query", ["batch", "query", "vector"], (self.head, query, along), 4)
        self.key.write_load(writer, "key", ["batch", "key", "vector"], (self.head, key, along), 4)
        self.value.write_load(writer, "value", ["batch", "key", "vector"], (self.head, along_value, key), 4)
        self.write_score(writer, query, keys)
        width = math.gcd(self.value_dim, 4)
        write_epilogue(writer, self.group, width, queries, 4 * value_vectors)
        threads, query_tiles = queries // rows * _THREADS_PER_QUERY, ceil_div(self.queries, queries)
        defines = self.defines() | {
            "THREADS": threads,
            "THREADS_PER_QUERY": _THREADS_PER_QUERY,
            "TILE_QUERIES": queries,
            "TILE_KEYS": keys,
            "QUERY_TILES": query_tiles,
            "ROWS": rows,
            "HEAD_VECTORS": head_vectors,
            "VALUE_VECTORS": value_vectors,
        }
        launch = Launch("run", self.heads * query_tiles, threads)
        return writer.finish(
            "attention_tiled.cl",
            Schedule(FamilyName.ATTENTION, f"tiled {queries}x{keys}"),
            [launch],
            defines,
            width=width,
        )
