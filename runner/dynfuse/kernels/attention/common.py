"""What the attention families have in common."""

import math
from typing import Any

from dynfuse.fusion.groups import Group
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Constant, Expr, Tensor, apply, constant
from dynfuse.ir.index import Index, least, variable
from dynfuse.ir.nodes import RAW_SCORE, Attention
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.emit.block import Block, write_function
from dynfuse.kernels.emit.types import literal, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family, TilingT
from dynfuse.kernels.lanes import Strips, placed, round_up, symbol
from dynfuse.kernels.operands import Operand
from dynfuse.target import Target


class AttentionFamily(Family[TilingT]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Attention)
        self.node = node = group.anchor
        self.heads, self.queries, self.value_dim = node.output.shape
        dtype = node.operand_dtype
        query, key = _scaled(node.query, node.factors.query), _scaled(node.key, node.factors.key)
        self.query = Operand.of(query, {"i0": self.heads, "i1": self.queries, "r1": node.head_dim}, dtype)
        self.key = Operand.of(key, {"i0": self.heads, "r0": node.keys, "r1": node.head_dim}, dtype)
        self.value = Operand.of(node.value, {"i0": self.heads, "i2": self.value_dim, "r0": node.keys}, dtype)
        self.head = variable("batch", self.heads)

    def write_score(
        self, writer: Writer, query: Index, key_tile: int, width: int = 1, key_width: int = 1
    ) -> None:
        """The hook `masked_score(batch, query, key, dot_product)`: the scale, then any mask.

        Its `width` lanes are queries, or else `key_width` keys, which `key` then counts in.
        """
        product = symbol("dot_product", RAW_SCORE, width > 1)
        key = Strips(self.node.keys, key_width).lanes(
            variable("key", round_up(self.node.keys, key_tile) // key_width)
        )
        values = {"i0": self.head, "i1": least(query, self.queries - 1), "r0": key}
        block = Block(writer, width)
        block.add(
            f"return {block.vector(placed(self.node.score, values, {RAW_SCORE: product * self.node.scale}))};"
        )
        kind = value_type(DType.F32, width)
        writer.hook(
            "masked_score", ["batch", "query", "key"], block.take(), returns=kind, extra=f"{kind} dot_product"
        )

    def write_power_of_two(self, writer: Writer, width: int = 1) -> None:
        x = symbol("x", RAW_SCORE, width > 1)
        write_function(writer, "power_of_two", [x], apply(Primitive.FAST_EXP2, x), width)

    def defines(self, deferred_scale: float = 1) -> dict[str, Any]:
        offset = self.node.causal_offset
        return {
            "HEADS": self.heads,
            "QUERIES": self.queries,
            "KEYS": self.node.keys,
            "LAST_KEY(query)": "(KEYS - 1)"
            if offset is None
            else f"min((index_t)KEYS - 1, (index_t)(query) + {offset})",
            "TO_EXPONENT": float_literal(math.log2(math.e) * self.node.factors.beta * deferred_scale),
            "MASKED_ROW": float_literal(self.node.masked_row_value),
        }


def _scaled(operand: Expr, factor: float) -> Expr:
    return operand if factor == 1 else operand * factor


def float_literal(value: float) -> str:
    number: Expr = constant(value, DType.F32)
    assert isinstance(number, Constant)
    return literal(number)
