"""Expressions for weights that stay packed in memory, and are widened where they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Tensor, apply, cast, constant, index_value
from dynfuse.ir.index import Index
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import Term, walk


@dataclass(frozen=True, eq=False)
class Nibble(Expr):
    """The signed 4-bit integer in one `slot` of a u32. Slot 0 is the lowest bits."""

    word: Expr
    slot: Expr
    dtype = DType.I8

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return Nibble(*children)


NIBBLES = 8


def nibble_at(words: Tensor, offset: Index) -> Expr:
    return Nibble(words.at([offset // NIBBLES]), index_value(offset % NIBBLES, DType.U32))


@dataclass(frozen=True, eq=False)
class Dequantized(Expr):
    """(code - zero) * scale + offset, rounded as a tensor of `stored` would be. To fusion it is a load."""

    code: Expr
    zero: Expr
    scale: Expr
    stored: DType
    offset: Expr | None

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.stored.computed

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        code, zero, scale, *offset = children
        return Dequantized(code, zero, scale, self.stored, offset[0] if offset else None)

    def stored_as(self, dtype: DType) -> "Dequantized":
        return Dequantized(self.code, self.zero, self.scale, dtype, self.offset)

    def with_rounding(self, dtype: DType) -> Expr | None:
        return self.stored_as(dtype) if self.stored is DType.F32 else None

    @property
    def has_zero(self) -> bool:
        return self.zero is not constant(0, self.dtype)

    @property
    def addend(self) -> Expr | None:
        """The zero point and the offset as one: but for rounding, the value is code * scale + addend."""
        if not self.has_zero:
            return self.offset
        shift = -(self.zero * self.scale)
        return shift if self.offset is None else shift + self.offset

    @property
    def arithmetic(self) -> Expr:
        code = cast(self.code, self.dtype)
        code = code - self.zero if self.has_zero else code
        if self.offset is None:
            return cast(code * self.scale, self.stored)
        return cast(apply(Primitive.FMA, code, self.scale, self.offset), self.stored)


def is_quantized(*roots: Term) -> bool:
    return any(isinstance(term, Dequantized) for term in walk(roots))
