"""Arithmetic

Operands broadcast as in NumPy, on either side. Integers wrap at their own width.
"""

import math
from functools import partial
from typing import ClassVar

import numpy as np

from dynfuse.ir.bounded import typical
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor, apply, constant, select
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.base import ANY_DTYPE, INTEGERS, NUMBERS
from dynfuse.ops.elementwise import Binary, Elementwise
from dynfuse.ops.formulas import Formulas, Gradients, Value


class Combining(Binary):
    accepts = ANY_DTYPE
    combiner: ClassVar[Combiner]

    def element(self, a: Expr, b: Expr) -> Expr:
        return self.combiner.combine(a, b)


class Add(Combining):
    """`a + b`. On bool it is logical or."""

    name = "add"
    combiner = Combiner.SUM

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return g, g


class Sub(Binary):
    """`a - b`."""

    name = "sub"
    accepts = NUMBERS
    ufunc = np.subtract

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return g, -g


class Mul(Combining):
    """`a * b`. On bool it is logical and."""

    name = "mul"
    ufunc = np.multiply
    combiner = Combiner.PROD

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return g * b, g * a


class Div(Binary):
    """`a / b`, correctly rounded where the device offers that."""

    name = "div"
    dtype_hint = "use floor_div (//), or cast to a float dtype"
    ufunc = np.divide

    def lower(self, build: NodeBuilder, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype.is_half and typical(b.size) < typical(a.size):
            return self._map(build, [a, b], partial(apply, Primitive.DIV_BY_SHARED))
        return super().lower(build, a, b)

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        share = g / b
        return share, -share * y


class FloorDiv(Binary):
    """`a // b`: the quotient, rounded down. An integer divisor of 0 gives 0."""

    name = "floor_div"
    accepts = NUMBERS
    ufunc = np.floor_divide

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> None:
        return None


class Mod(Binary):
    """`a % b`: the remainder, with the sign of `b`. An integer divisor of 0 gives 0."""

    name = "mod"
    accepts = NUMBERS

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return g, -g * op.floor_div(a, b)


class TruncDiv(Binary):
    """The quotient of integers, rounded toward zero as in C. A divisor of 0 gives 0."""

    name = "trunc_div"
    accepts = INTEGERS
    dtype_hint = "use div (/)"

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray((a - np.fmod(a, b)) // b)

    def element(self, a: Expr, b: Expr) -> Expr:
        return apply(Primitive.FLOOR_DIV, a - Fmod().element(a, b), b)


class Fmod(Binary):
    """The remainder with the sign of `a`, as in C. An integer divisor of 0 gives 0."""

    name = "fmod"
    accepts = NUMBERS

    def element(self, a: Expr, b: Expr) -> Expr:
        if a.dtype.is_float:
            return apply(Primitive.FMOD, a, b)
        floored = apply(Primitive.MOD, a, b)
        if a.dtype.is_unsigned:
            return floored
        return select(((a < 0) & (floored > 0)) | ((a > 0) & (floored < 0)), floored - b, floored)

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        quotient = a / b
        return g, -g * op.where(quotient < 0, op.ceil(quotient), op.floor(quotient))


class Pow(Binary):
    """`a ** b`. On integers, a negative exponent gives 0 unless the base is 1 or -1."""

    name = "pow"
    accepts = NUMBERS

    def reference(self, a: Array, b: Array) -> Array:
        if a.dtype.kind == "f":
            # Unlike np.power, this treats -inf and -0.0 the same for every shape of exponent.
            return np.asarray(np.float_power(a, b))
        reciprocal = np.where(abs(a) == 1, np.power(a, b & 1), 0)
        return np.where(b < 0, reciprocal, np.power(a, np.maximum(b, 0)))

    def lower(self, build: NodeBuilder, a: Tensor, b: Tensor) -> Tensor:
        exponent = build.numbers.get(b)
        if exponent in (0, 1, 2, 3, 4):
            return self._map(build, [a], lambda base: _whole_power(base, int(exponent)))
        if a.dtype.is_float and exponent == -1:
            return self._map(build, [a], lambda base: 1 / base)
        if exponent == 0.5:
            return self._map(build, [a], _half_power)
        return super().lower(build, a, b)

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        if b.number is not None:
            return g * (b.number * a ** (b.number - 1)) if b.number else None
        # At 0, the formulas would multiply 0 by an infinity.
        for_base = op.where(op.eq(b, 0), 0, g * (b * a ** (b - 1)))
        return for_base, g * op.where(op.eq(a, 0) & (b >= 0), 0, y * op.log(a))


def _whole_power(base: Expr, exponent: int) -> Expr:
    square = base * base
    return (constant(1, base.dtype), base, square, square * base, square * square)[exponent]


def _half_power(base: Expr) -> Expr:
    """A square root, but for -inf and -0.0, whose powers are positive."""
    return select(apply(Primitive.EQ, base, -math.inf), math.inf, abs(apply(Primitive.SQRT, base)))


def _shared_at_ties(g: Value, a_loses: Value, b_loses: Value, is_tie: Value) -> Gradients:
    share = g.op.where(is_tie, g * 0.5, g)
    return g.op.where(a_loses, 0, share), g.op.where(b_loses, 0, share)


class Minimum(Combining):
    """The lesser of `a` and `b`; NaN if either is."""

    name = "minimum"
    combiner = Combiner.MIN

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return _shared_at_ties(g, a > b, a < b, op.eq(a, b))


class Maximum(Combining):
    """The greater of `a` and `b`; NaN if either is."""

    name = "maximum"
    combiner = Combiner.MAX

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return _shared_at_ties(g, a < b, a > b, op.eq(a, b))


class Neg(Elementwise):
    """`-x`."""

    name = "neg"
    accepts = NUMBERS
    ufunc = np.negative

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return -g


class Abs(Elementwise):
    """The magnitude."""

    name = "abs"
    accepts = NUMBERS

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.sign(x)


class Sign(Elementwise):
    """-1, 0 or 1; NaN for NaN."""

    name = "sign"
    accepts = NUMBERS

    def element(self, x: Expr) -> Expr:
        return select(x > 0, 1, x if x.dtype.is_unsigned else select(x < 0, -1, abs(x)))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> None:
        return None


class Rounding(Elementwise):
    """Integers are whole already."""

    accepts = NUMBERS

    def reference(self, x: Array) -> Array:
        return super().reference(x) if x.dtype.kind == "f" else x

    def element(self, x: Expr) -> Expr:
        return super().element(x) if x.dtype.is_float else x

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> None:
        return None


class Floor(Rounding):
    """Rounds down."""

    name = "floor"


class Ceil(Rounding):
    """Rounds up."""

    name = "ceil"


class Round(Rounding):
    """Rounds to the nearest whole number, and halves to the even one."""

    name = "round"
    ufunc = np.rint
    primitive = Primitive.RINT
