"""Attention on any GPU: two small tiled products, with the scores in local memory between them."""

import math
from collections.abc import Iterator

from dynfuse.ir.index import variable
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import Configuration, KernelCode, Launch
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import ceil_div, round_up
from dynfuse.kernels.operands import lanes_of, write_epilogue, write_fetch

#: Work-items that share a query.
_PARTS = 8


class TiledAttention(AttentionFamily):
    def candidates(self) -> Iterator[Configuration]:
        depth, value_depth = round_up(self.node.depth, 4), round_up(self.value_depth, 4 * _PARTS)
        for queries, keys, rows in (
            (64, 32, 4),
            (32, 32, 4),
            (32, 32, 2),
            (32, 16, 2),
            (16, 16, 1),
            (8, 8, 1 if self.target.max_work_group > 32 else 2),
        ):
            floats = (
                queries * (depth + 4) + keys * (max(depth, value_depth) + 4) + queries * (keys + 4 + _PARTS)
            )
            fits = (
                4 * floats <= self.target.local_memory
                and queries // rows * _PARTS <= self.target.max_work_group
            )
            if fits and rows * value_depth // _PARTS <= 64:
                yield {"queries": queries, "keys": keys, "rows": rows}

    def write(self, writer: Writer, configuration: Configuration) -> KernelCode:
        queries, keys, rows = (configuration[name] for name in ("queries", "keys", "rows"))
        quads, value_quads = ceil_div(self.node.depth, 4), round_up(ceil_div(self.value_depth, 4), _PARTS)
        query = variable("query", round_up(self.queries, queries))
        key = variable("key", round_up(self.node.keys, keys))
        along, along_value = lanes_of("quartet", quads, 4), lanes_of("quartet", value_quads, 4)
        write_fetch(
            writer, "fetch_query", ["batch", "query", "quartet"], self.query.at(self.head, query, along), 4
        )
        write_fetch(writer, "fetch_key", ["batch", "key", "quartet"], self.key.at(self.head, key, along), 4)
        write_fetch(
            writer, "fetch_value", ["batch", "key", "quartet"], self.value.at(self.head, along_value, key), 4
        )
        self.write_score(writer, query, keys)
        width = math.gcd(self.value_depth, 4)
        write_epilogue(writer, self.group, width, queries, 4 * value_quads)
        threads, query_tiles = queries // rows * _PARTS, ceil_div(self.queries, queries)
        defines = self.defines() | {
            "THREADS": threads,
            "PARTS": _PARTS,
            "TILE_QUERIES": queries,
            "TILE_KEYS": keys,
            "QUERY_TILES": query_tiles,
            "ROWS": rows,
            "QUADS": quads,
            "VALUE_QUADS": value_quads,
        }
        launch = Launch("run", self.heads * query_tiles, threads)
        return writer.finish(
            "attention_tiled.cl", f"attention tiled {queries}x{keys}", [launch], defines, width=width
        )
