"""Attention's backward pass on a CPU. Each lane of a vector is a row of the scores."""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.bounded import highest
from dynfuse.ir.index import variable
from dynfuse.kernels.attention_backward.common import AttentionBackwardFamily
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.writer import Writer

_WIDTH = 16


@dataclass(frozen=True, kw_only=True)
class CpuAttentionBackwardTiling:
    row_vectors: int
    columns: int


class CpuAttentionBackward(AttentionBackwardFamily[CpuAttentionBackwardTiling]):
    def candidates(self) -> Iterator[CpuAttentionBackwardTiling]:
        for vectors, columns in ((4, 32), (2, 32), (4, 64), (8, 32)):
            yield CpuAttentionBackwardTiling(
                row_vectors=min(vectors, ceil_div(highest(self.rows), _WIDTH)),
                columns=min(columns, round_up(highest(self.columns), 8)),
            )

    def write(self, writer: Writer, tiling: CpuAttentionBackwardTiling) -> KernelCode:
        node, tile_rows = self.node, tiling.row_vectors * _WIDTH
        vectors, columns = round_up(self.rows, tile_rows) // _WIDTH, round_up(self.columns, tiling.columns)
        row = lanes_of("row", vectors, _WIDTH)
        for kind, held, streamed in (
            ("score", self.score_rows, self.score_columns),
            ("value", self.value_rows, self.value_columns),
        ):
            at = self.head, row, variable("element", held.k)
            held.write_load(writer, f"{kind}_rows", ["batch", "row", "element"], at, _WIDTH)
            at = self.head, variable("column", columns), lanes_of("vector", ceil_div(held.k, _WIDTH), _WIDTH)
            streamed.write_load(writer, f"{kind}_columns", ["batch", "column", "vector"], at, _WIDTH)
        if node.by_key:
            self.write_statistics(writer, variable("query", columns))
        else:
            self.write_statistics(writer, lanes_of("query", vectors, _WIDTH), _WIDTH)
        self.write_weight(writer, row, tiling.columns, _WIDTH)
        return self.finish(
            writer,
            "cpu.cl",
            "cpu",
            tile=(tile_rows, tiling.columns),
            padded_dims=(node.head_dim, node.value_dim),
            widest=_WIDTH,
            threads=1,
            defines={
                "SCORE_DIM": node.head_dim,
                "VALUE_DIM": node.value_dim,
                # Sums in flight, which take 8 of the CPU's registers.
                "SUMS": max(self.target.native_floats // 2, 2),
            },
        )
