"""Packs 4-bit codes into words."""

import math
from collections.abc import Callable
from functools import reduce

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Expr, Tensor, cast
from dynfuse.ir.index import Indices, least, unflatten
from dynfuse.ir.quantized import NIBBLES


def packed_nibbles(build: NodeBuilder, shape: Shape, code_at: Callable[[Indices], Expr]) -> Tensor:
    """The low four bits of each code, in words."""
    size = math.prod(shape)

    def word_at(at: Indices) -> Expr:
        offsets = (least(at[0] * NIBBLES + slot, size - 1) for slot in range(NIBBLES))
        codes = (cast(code_at(unflatten(each, shape)), DType.U32, wrap=True) for each in offsets)
        nibbles: list[Expr] = [(code & 15) * 16**slot for slot, code in enumerate(codes)]
        return reduce(Expr.__or__, nibbles)

    return build.map((-(-size // NIBBLES),), DType.U32, word_at)
