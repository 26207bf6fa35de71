"""Attention's backward pass on any GPU: small tiled products, with the scores in local memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.bounded import typical
from dynfuse.ir.index import variable
from dynfuse.kernels.attention_backward.common import AttentionBackwardFamily
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.writer import Writer

#: (rows, columns, rows per thread). The widest heads fit 16 KB of local memory only with the last.
_SHAPES = [(64, 32, 4), (32, 32, 2), (64, 32, 2), (32, 16, 2), (16, 16, 1), (16, 8, 1), (8, 8, 2), (2, 4, 1)]
_MOST_ACCUMULATORS = 64


@dataclass(frozen=True, kw_only=True)
class AttentionBackwardTiling:
    rows: int
    columns: int
    rows_per_thread: int

    @property
    def threads_per_row(self) -> int:
        return min(self.columns, 8)

    @property
    def threads(self) -> int:
        return self.rows // self.rows_per_thread * self.threads_per_row


class TiledAttentionBackward(AttentionBackwardFamily[AttentionBackwardTiling]):
    def candidates(self) -> list[AttentionBackwardTiling]:
        # Tiles that are mostly padding go last.
        return sorted(self._fitting(), key=lambda tiling: tiling.rows >= 2 * round_up(typical(self.rows), 8))

    def _fitting(self) -> Iterator[AttentionBackwardTiling]:
        for rows, columns, own_rows in _SHAPES:
            tiling = AttentionBackwardTiling(rows=rows, columns=columns, rows_per_thread=own_rows)
            operands = (rows + columns) * (sum(self._padded_dims(tiling)) + 8)
            factors = (1 + self.has_value_gradient) * rows * (columns + 4)
            sums = own_rows * self.accumulated(4 * tiling.threads_per_row) // tiling.threads_per_row
            if (
                4 * (operands + factors) <= self.target.local_memory
                and tiling.threads <= self.target.max_work_group
                and sums <= _MOST_ACCUMULATORS
            ):
                yield tiling

    def _padded_dims(self, tiling: AttentionBackwardTiling) -> tuple[int, int]:
        multiple = 4 * tiling.threads_per_row
        return round_up(self.node.head_dim, multiple), round_up(self.node.value_dim, multiple)

    def write(self, writer: Writer, tiling: AttentionBackwardTiling) -> KernelCode:
        rows, columns = round_up(self.rows, tiling.rows), round_up(self.columns, tiling.columns)
        head_dim, value_dim = self._padded_dims(tiling)
        for name, operand, count, size in (
            ("score_rows", self.score_rows, rows, head_dim),
            ("value_rows", self.value_rows, rows, value_dim),
            ("score_columns", self.score_columns, columns, head_dim),
            ("value_columns", self.value_columns, columns, value_dim),
        ):
            at = self.head, variable("mn", count), lanes_of("vector", size // 4, 4)
            operand.write_load(writer, name, ["batch", "mn", "vector"], at, 4)
        self.write_statistics(writer, variable("query", columns if self.node.by_key else rows))
        self.write_weight(writer, variable("row", rows), tiling.columns)
        return self.finish(
            writer,
            "tiled.cl",
            "tiled",
            tile=(tiling.rows, tiling.columns),
            padded_dims=(head_dim, value_dim),
            widest=4,
            threads=tiling.threads,
            defines={
                "THREADS_PER_ROW": tiling.threads_per_row,
                "OWN_ROWS": tiling.rows_per_thread,
                "SCORE_VECTORS": head_dim // 4,
                "VALUE_VECTORS": value_dim // 4,
            },
            used_vectors={
                "score": ceil_div(self.node.head_dim, 4),
                "value": ceil_div(self.node.value_dim, 4),
            },
        )
