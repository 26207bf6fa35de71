"""Comparisons and logic

Operands broadcast as in NumPy. In a formula, `&`, `|`, `^` and `~` are logical on bool and bitwise on
integers.
"""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import FALSE, Expr, apply, cast, select
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.base import ANY_DTYPE, BITS, BOOL, INTEGERS, NUMBERS, DTypeClass
from dynfuse.ops.elementwise import Binary, Elementwise
from dynfuse.ops.formulas import Formulas, Gradients, Value


class Comparison(Binary):
    accepts = ANY_DTYPE
    result_dtype = DType.BOOL

    #: Whether `primitive` takes the operands the other way round.
    is_swapped: ClassVar[bool] = False

    def element(self, a: Expr, b: Expr) -> Expr:
        if a.dtype is DType.BOOL:
            a, b = cast(a, DType.I32), cast(b, DType.I32)
        return super().element(b, a) if self.is_swapped else super().element(a, b)


class Eq(Comparison):
    """`a == b`. NaN equals nothing."""

    name = "eq"
    ufunc = np.equal


class Ne(Comparison):
    """`a != b`."""

    name = "ne"
    ufunc = np.not_equal


class Lt(Comparison):
    """`a < b`."""

    name = "lt"
    ufunc = np.less


class Le(Comparison):
    """`a <= b`."""

    name = "le"
    ufunc = np.less_equal


class Gt(Comparison):
    """`a > b`."""

    name = "gt"
    ufunc = np.greater
    primitive = Primitive.LT
    is_swapped = True


class Ge(Comparison):
    """`a >= b`."""

    name = "ge"
    ufunc = np.greater_equal
    primitive = Primitive.LE
    is_swapped = True


class IsNan(Elementwise):
    """Whether `x` is NaN."""

    name = "isnan"
    accepts = NUMBERS
    result_dtype = DType.BOOL

    def element(self, x: Expr) -> Expr:
        return is_nan(x)


def is_nan(x: Expr) -> Expr:
    return apply(Primitive.NE, x, x) if x.dtype.is_float else FALSE


class IsInf(Elementwise):
    """Whether `x` is either infinity."""

    name = "isinf"
    result_dtype = DType.BOOL

    def element(self, x: Expr) -> Expr:
        return apply(Primitive.EQ, abs(x), np.inf)


class BitwiseAnd(Binary):
    """`a & b`."""

    name = "bitwise_and"
    accepts = BITS
    primitive = Primitive.AND


class BitwiseOr(Binary):
    """`a | b`."""

    name = "bitwise_or"
    accepts = BITS
    primitive = Primitive.OR


class BitwiseXor(Binary):
    """`a ^ b`."""

    name = "bitwise_xor"
    accepts = BITS
    primitive = Primitive.XOR


class BitwiseNot(Elementwise):
    """`~x`."""

    name = "bitwise_not"
    accepts = BITS
    primitive = Primitive.NOT


class ShiftLeft(Binary):
    """The bits of `a`, shifted left by `b`. It gives 0 if `b` is negative or at least the dtype's width."""

    name = "shift_left"
    accepts = INTEGERS
    ufunc = np.left_shift


class ShiftRight(Binary):
    """The bits of `a`, shifted right by `b`, keeping the sign. A `b` out of range shifts them all out."""

    name = "shift_right"
    accepts = INTEGERS
    ufunc = np.right_shift


class LogicalAnd(BitwiseAnd):
    """True where both are."""

    name = "logical_and"
    accepts = BOOL


class LogicalOr(BitwiseOr):
    """True where either is."""

    name = "logical_or"
    accepts = BOOL


class LogicalXor(BitwiseXor):
    """True where exactly one is."""

    name = "logical_xor"
    accepts = BOOL


class LogicalNot(BitwiseNot):
    """True where `x` is false."""

    name = "logical_not"
    accepts = BOOL


class Where(Elementwise):
    """`a` where the condition is true, and `b` elsewhere."""

    name = "where"
    operands = ("condition", "a", "b")
    accepts = ANY_DTYPE
    independent: ClassVar[Mapping[str, DTypeClass]] = {"condition": BOOL}
    only_moves = True

    def element(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        return select(condition, a, b)

    def gradient(self, op: Formulas, g: Value, y: Value, condition: Value, a: Value, b: Value) -> Gradients:
        return None, op.where(condition, g, 0), op.where(condition, 0, g)
