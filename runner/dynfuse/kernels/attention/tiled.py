"""Attention on any GPU: two small tiled products, with the scores in local memory between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dynfuse.ir.index import variable
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.writer import Writer

_THREADS_PER_QUERY = 8
#: (queries, keys, queries per thread). Only NVIDIA is known to have the registers for the large ones.
_LARGE_SHAPES = [(128, 32, 8), (128, 64, 8), (64, 64, 4)]
_SHAPES = [(64, 32, 4), (32, 32, 4), (32, 32, 2), (32, 16, 2), (16, 16, 1), (8, 32, 1)]
#: The widest heads fit 16 KB of local memory only with this.
_WIDE_HEADS = (4, 8, 1)


@dataclass(frozen=True, kw_only=True)
class AttentionTiling:
    queries: int
    keys: int
    queries_per_thread: int
    split_kv: int = 1

    @property
    def threads(self) -> int:
        return self.queries // self.queries_per_thread * _THREADS_PER_QUERY


class TiledAttention(AttentionFamily[AttentionTiling]):
    def candidates(self) -> Iterator[AttentionTiling]:
        # Tiles that are mostly padding go last, and so do the largest where they would leave the device idle.
        for tiling in sorted(
            self._fitting(),
            key=lambda tiling: (
                tiling.queries >= 2 * round_up(self.typical_queries, 8),
                tiling.queries > 64
                and self.typical_heads * self.typical_queries < 128 * self.target.compute_units,
            ),
        ):
            resident = min(self.target.local_memory // self._local_bytes(tiling), 512 // tiling.threads)
            yield replace(tiling, split_kv=self.splits_to_fill(tiling.queries, tiling.keys, max(resident, 2)))

    def accepts(self, tiling: AttentionTiling) -> bool:
        return tiling in self._fitting() or super().accepts(tiling)

    def _fitting(self) -> Iterator[AttentionTiling]:
        smallest = (8, 8, 1 if self.target.max_work_group > 32 else 2)
        for queries, keys, rows in (*(_LARGE_SHAPES * self.target.has_ptx), *_SHAPES, smallest, _WIDE_HEADS):
            tiling = AttentionTiling(queries=queries, keys=keys, queries_per_thread=rows)
            if (
                self._local_bytes(tiling) <= self.target.local_memory
                and tiling.threads <= self.target.max_work_group
                and rows * self._padded_value_dim // _THREADS_PER_QUERY <= 64
            ):
                yield tiling

    @property
    def _padded_value_dim(self) -> int:
        return round_up(self.value_dim, 4 * _THREADS_PER_QUERY)

    def _local_bytes(self, tiling: AttentionTiling) -> int:
        head_dim = round_up(self.node.head_dim, 4)
        per_query = head_dim + 4 + tiling.keys + 4 + _THREADS_PER_QUERY
        return 4 * (tiling.queries * per_query + tiling.keys * (max(head_dim, self._padded_value_dim) + 4))

    def write(self, writer: Writer, tiling: AttentionTiling) -> KernelCode:
        queries, keys, rows = tiling.queries, tiling.keys, tiling.queries_per_thread
        head_vectors, value_vectors = ceil_div(self.node.head_dim, 4), self._padded_value_dim // 4
        query = variable("query", round_up(self.queries, queries))
        at = self.head, query, lanes_of("vector", head_vectors, 4)
        self.query.write_load(writer, "query", ["batch", "query", "vector"], at, 4)
        self.write_key_and_value_loads(writer, keys, 4, value_vectors)
        self.write_score(writer, query, keys)
        defines = self.defines(writer) | {
            "THREADS_PER_QUERY": _THREADS_PER_QUERY,
            "ROWS": rows,
            "HEAD_VECTORS": head_vectors,
            "VALUE_VECTORS": value_vectors,
        }
        return self.finish(
            writer,
            "attention/tiled.cl",
            "tiled",
            tile=(queries, keys, 4 * value_vectors),
            width=math.gcd(self.value_dim, 4),
            threads=tiling.threads,
            splits=tiling.split_kv,
            defines=defines,
        )
