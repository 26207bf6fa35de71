"""What the families of attention's backward pass have in common.

A work-group holds some rows of the scores and streams their columns, so it sums each of its results alone.
The rows are queries and the columns keys, or in the pass by key, the other way round.
"""

import math
from dataclasses import replace
from typing import Any

from dynfuse.fusion.groups import MAIN_RESULT, Group, Store, anchor_result
from dynfuse.ir.anchors import RAW_SCORE, VALUE_GRADIENT, AttentionBackward
from dynfuse.ir.bounded import is_multiple
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Tensor, apply, select, swapped
from dynfuse.ir.index import Index, least, substitute, variable
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.attention.common import heads_in_band
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import ceil_div, placed, round_up, symbol
from dynfuse.kernels.emit.operands import Operand, write_epilogue
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family, TilingT
from dynfuse.target import Target

_TO_EXPONENT = math.log2(math.e)


class AttentionBackwardFamily(Family[TilingT]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, AttentionBackward)
        self.node = node = group.anchor
        self.batches, self.rows, _ = node.output.shape
        self.columns = node.queries if node.by_key else node.keys
        self.head = variable("batch", node.heads)

        def operand(body: Expr, **extents: int) -> Operand:
            return Operand.of(body, {"i0": node.heads, **extents}, node.operand_dtype)

        of_scores = [
            operand(node.query, i1=node.queries, r1=node.head_dim),
            operand(node.key, r0=node.keys, r1=node.head_dim),
        ]
        of_values = [
            operand(node.gradient, i1=node.queries, i2=node.value_dim),
            operand(node.value, r0=node.keys, i2=node.value_dim),
        ]
        #: The product of the first two is the scores, and that of the others the weights' gradient.
        self.score_rows, self.score_columns = of_scores[::-1] if node.by_key else of_scores
        self.value_rows, self.value_columns = of_values[::-1] if node.by_key else of_values
        results = {store.follows for store in group.stores}
        self.has_result, self.has_value_gradient = MAIN_RESULT in results, VALUE_GRADIENT in results

    def accumulated(self, multiple: int) -> int:
        """How many sums a row has, with each result padded to a multiple."""
        head_dim, value_dim = (round_up(size, multiple) for size in (self.node.head_dim, self.node.value_dim))
        return self.has_result * head_dim + self.has_value_gradient * value_dim

    def statistics(self, query: Index) -> dict[str, Expr]:
        at = {"i0": self.head, "i1": least(query, self.node.queries - 1)}
        return {"lse": substitute(self.node.log_sum_exp, at), "delta": substitute(self.node.delta, at)}

    def write_statistics(self, writer: Writer, query: Index, width: int = 1) -> None:
        """The hooks `load_lse(batch, query)` and `load_delta(batch, query)`."""
        for name, value in self.statistics(query).items():
            block = Block(writer, width)
            block.add(f"return {block.vector(value)};")
            writer.hook(
                f"load_{name}", ["batch", "query"], block.take(), returns=value_type(DType.F32, width)
            )

    def write_weight(self, writer: Writer, row: Index, tile_columns: int, width: int = 1) -> None:
        """The hook `weight(batch, row, column, dot_product, lse)`: the scale, any mask, and the softmax."""
        node, column = self.node, variable("column", round_up(self.columns, tile_columns))
        product, lse = (symbol(name, RAW_SCORE, LANE in row.variables) for name in ("dot_product", "lse"))
        if node.score is RAW_SCORE:
            exponent = apply(Primitive.FMA, product, node.scale * _TO_EXPONENT, lse * -_TO_EXPONENT)
        else:
            query, key = (column, row) if node.by_key else (row, column)
            at = {"i0": self.head, "i1": least(query, node.queries - 1), "r0": least(key, node.keys - 1)}
            score = placed(node.score, at, {RAW_SCORE: product * node.scale})
            # A mask may be too large to multiply before it cancels, and may hide all of a query's keys.
            exponent = (score - select(apply(Primitive.EQ, lse, -math.inf), math.inf, lse)) * _TO_EXPONENT
        block, kind = Block(writer, width), value_type(DType.F32, width)
        block.add(f"return {block.vector(apply(Primitive.FAST_EXP2, exponent))};")
        extra = f"{kind} dot_product, {kind} lse"
        writer.hook("weight", ["batch", "row", "column"], block.take(), returns=kind, extra=extra)

    def finish(
        self,
        writer: Writer,
        template: str,
        details: str,
        *,
        tile: tuple[int, int],
        padded_dims: tuple[int, int],
        widest: int,
        threads: int,
        defines: dict[str, Any],
        **values: Any,
    ) -> KernelCode:
        """`tile` has its rows and columns, and `widest` limits the vectors of the epilogues."""
        node, (rows, columns) = self.node, tile
        width, value_width = (math.gcd(size, widest) for size in (node.head_dim, node.value_dim))
        if self.has_result:
            write_epilogue(writer, self.group, width, rows, padded_dims[0])
        if self.has_value_gradient:
            write_epilogue(writer, self._value_group, value_width, rows, padded_dims[1], "value_epilogue")
        row_tiles, sharers = ceil_div(self.rows, rows), node.heads // self.batches
        streamed = sharers * self.columns * (node.head_dim + node.value_dim) * node.operand_dtype.itemsize
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "ROW_TILES": row_tiles, "SHARERS": sharers}
        sizes["BAND"] = heads_in_band(self.batches, streamed) if node.may_skip_loads else 1
        if node.causal_offset is not None:
            sizes["CAUSAL_OFFSET"] = node.causal_offset
        sizes |= {"THREADS": threads, "TILE_ROWS": rows, "TILE_COLUMNS": columns}
        return writer.finish(
            f"attention_backward/{template}",
            Schedule(FamilyName.ATTENTION, f"{'dkv' if node.by_key else 'dq'} {details} {rows}x{columns}"),
            [Launch("run", self.batches * row_tiles, threads)],
            {name: writer.size(size) for name, size in sizes.items()} | defines,
            by_key=node.by_key,
            is_causal=node.causal_offset is not None,
            is_ragged=not is_multiple(self.columns, columns),
            reads_cache=node.reads_cache,
            has_result=self.has_result,
            has_value_gradient=self.has_value_gradient,
            width=width,
            value_width=value_width,
            **values,
        )

    @property
    def _value_group(self) -> Group:
        """The group, as if the values' gradient were its anchor's output."""
        output = replace(self.node.output, shape=(self.batches, self.rows, self.node.value_dim))
        side, main = anchor_result(DType.F32, VALUE_GRADIENT), anchor_result(DType.F32)
        stores = (
            Store(each.tensor, each.offset, swapped(each.value, side, main))
            for each in self.group.stores
            if each.follows == VALUE_GRADIENT
        )
        return replace(self.group, anchor=replace(self.node, output=output), stores=tuple(stores))
