"""Attention on a CPU for too few queries to fill a vector. Lanes are elements of a head, or else keys."""

import math
from dataclasses import dataclass

from dynfuse.ir.bounded import is_multiple
from dynfuse.ir.expr import looks_up, plain_load
from dynfuse.ir.index import as_index, least, substitute, variable
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.operands import lanes_of, write_epilogue
from dynfuse.kernels.emit.writer import Writer

_WIDTH = 16
_LINE_BYTES = 64
_MOST_QUERIES = 8
#: Smaller heads would leave as many lanes empty as the queries do.
_LEAST_HEAD_DIM = 8


@dataclass(frozen=True, kw_only=True)
class CpuDecodeTiling:
    queries: int


class CpuDecodeAttention(AttentionFamily[CpuDecodeTiling]):
    def candidates(self) -> list[CpuDecodeTiling]:
        if self.typical_queries > _MOST_QUERIES or self.node.head_dim < _LEAST_HEAD_DIM:
            return []
        sizes = {ceil_div(self.typical_queries, tiles) for tiles in (1, 2, 4, 8)}
        return [CpuDecodeTiling(queries=size) for size in sorted(sizes, key=self._cost)]

    def _cost(self, tile_queries: int) -> tuple[int, int]:
        """The busiest core's work. Loading a key and a value costs about what one more query does."""
        groups = self.typical_heads * ceil_div(self.typical_queries, tile_queries)
        return ceil_div(groups, self.target.compute_units) * (tile_queries + 1), groups

    def _write_read_ahead(self, writer: Writer) -> bool:
        """The hook `read_ahead(batch, kv_tile, key)`, for pages, whose order a core can't foresee."""
        block, key = Block(writer), least(self.key_in_tile(_WIDTH), self.node.keys - 1)
        for body, along, size in (
            (self.node.key, "r1", self.node.head_dim),
            (self.node.value, "i2", self.value_dim),
        ):
            if (load := plain_load(body)) and looks_up(load.offset):
                for element in range(0, size, _LINE_BYTES // load.tensor.dtype.itemsize):
                    at = substitute(load.offset, {"i0": self.head, "r0": key, along: as_index(element)})
                    prefetch = writer.helper("prefetch_line", "prefetch_line")
                    block.add(f"{prefetch}({writer.argument(load.tensor)} + ({block.value(at)}));")
        if body_text := block.take():
            writer.hook("read_ahead", ["batch", "kv_tile", "key"], body_text)
        return bool(body_text)

    def write(self, writer: Writer, tiling: CpuDecodeTiling) -> KernelCode:
        query_tiles = ceil_div(self.queries, tiling.queries)
        head_vectors, value_vectors = ceil_div(self.node.head_dim, _WIDTH), ceil_div(self.value_dim, _WIDTH)
        query = variable("query", query_tiles * tiling.queries)
        at = self.head, query, lanes_of("vector", head_vectors, _WIDTH)
        self.query.write_load(writer, "query", ["batch", "query", "vector"], at, _WIDTH)
        self.write_key_and_value_loads(writer, _WIDTH, _WIDTH, value_vectors)
        has_whole_tiles = is_multiple(self.node.keys, _WIDTH)
        score_width = _WIDTH if has_whole_tiles else 1
        self.write_score(writer, query, _WIDTH, score_width, score_width)
        self.write_softmax(writer, tiling.queries, _WIDTH)
        width = math.gcd(self.value_dim, _WIDTH)
        write_epilogue(writer, self.group, width, tiling.queries, width)
        defines = self.defines(writer) | {
            "THREADS": 1,
            "TILE_QUERIES": tiling.queries,
            "QUERY_TILES": writer.size(query_tiles),
            "HEAD_VECTORS": head_vectors,
            "VALUE_DIM": self.value_dim,
            "VALUE_VECTORS": value_vectors,
        }
        return writer.finish(
            "attention/decode_cpu.cl",
            Schedule(FamilyName.ATTENTION, f"decode cpu {tiling.queries}x{_WIDTH}"),
            [Launch("run", self.heads * query_tiles, 1)],
            defines,
            width=width,
            stores_log_sum_exp=self.stores_log_sum_exp,
            isolates_values=self.isolates_values,
            reads_ahead=self._write_read_ahead(writer),
            has_whole_tiles=has_whole_tiles,
        )
