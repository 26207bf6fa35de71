"""Mathematical functions"""

import math
from collections.abc import Callable

import numpy as np

from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr
from dynfuse.ops.approximations import erf_for_halves, expm1, fast_exp, log_for_halves, tanh
from dynfuse.ops.elementwise import Approximated, Elementwise
from dynfuse.ops.formulas import Formulas, Gradients, Value


def each(function: Callable[[float], float], x: Array) -> Array:
    """Apply a function that NumPy lacks, without an array of Python objects in between."""
    return np.fromiter(map(function, x.ravel().data), np.float64, x.size).reshape(x.shape)


class Exp(Approximated):
    """e to the power of `x`."""

    name = "exp"

    def element(self, x: Expr, dtype: DType) -> Expr:
        return fast_exp(x) if dtype.is_half else super().element(x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * y


class Log(Approximated):
    """The natural logarithm."""

    name = "log"

    def element(self, x: Expr, dtype: DType) -> Expr:
        return log_for_halves(x, x - 1) if dtype.is_half else super().element(x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g / x


class Log2(Elementwise):
    """The logarithm to base 2."""

    name = "log2"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g / (x * math.log(2))


class Log10(Elementwise):
    """The logarithm to base 10."""

    name = "log10"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g / (x * math.log(10))


class Sqrt(Elementwise):
    """The square root, correctly rounded where the device offers that."""

    name = "sqrt"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g / (y * 2)


class Rsqrt(Elementwise):
    """`1 / sqrt(x)`."""

    name = "rsqrt"

    def reference(self, x: Array) -> Array:
        return 1 / np.sqrt(x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * -0.5 * y**3


class Reciprocal(Elementwise):
    """`1 / x`."""

    name = "reciprocal"

    def element(self, x: Expr) -> Expr:
        return 1 / x

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return -g * (y * y)


class Sin(Elementwise):
    """The sine of an angle in radians."""

    name = "sin"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.cos(x)


class Cos(Elementwise):
    """The cosine of an angle in radians."""

    name = "cos"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return -g * op.sin(x)


class Tanh(Approximated):
    """The hyperbolic tangent."""

    name = "tanh"

    def element(self, x: Expr, dtype: DType | None = None) -> Expr:
        """Attention's capped scores are never stored, so they have no dtype but their own."""
        return tanh(x, dtype or x.dtype)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * (1 - y * y)


class Erf(Approximated):
    """The error function."""

    name = "erf"

    def reference(self, x: Array) -> Array:
        return each(math.erf, x)

    def element(self, x: Expr, dtype: DType) -> Expr:
        return erf_for_halves(x) if dtype.is_half else super().element(x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * (op.exp(-(x * x)) * (2 / math.sqrt(math.pi)))


class Tan(Elementwise):
    """The tangent of an angle in radians."""

    name = "tan"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * (1 + y * y)


class Asin(Elementwise):
    """The inverse sine."""

    name = "asin"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.rsqrt((1 - x) * (1 + x))


class Acos(Elementwise):
    """The inverse cosine."""

    name = "acos"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return -g * op.rsqrt((1 - x) * (1 + x))


class Atan(Elementwise):
    """The inverse tangent."""

    name = "atan"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g / (1 + x * x)


class Atan2(Elementwise):
    """The angle of the point (`x`, `y`), from `-pi` to `pi`. The operands broadcast."""

    name = "atan2"
    operands = ("y", "x")

    def gradient(self, op: Formulas, g: Value, angle: Value, y: Value, x: Value) -> Gradients:
        square = x * x + y * y
        share = g / op.where(op.eq(square, 0), math.inf, square)
        return share * x, -share * y


class Sinh(Elementwise):
    """The hyperbolic sine."""

    name = "sinh"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.cosh(x)


class Cosh(Elementwise):
    """The hyperbolic cosine."""

    name = "cosh"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.sinh(x)


class Asinh(Elementwise):
    """The inverse hyperbolic sine."""

    name = "asinh"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.rsqrt(x * x + 1)


class Acosh(Elementwise):
    """The inverse hyperbolic cosine."""

    name = "acosh"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.rsqrt((x - 1) * (x + 1))


class Atanh(Elementwise):
    """The inverse hyperbolic tangent."""

    name = "atanh"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g / ((1 - x) * (1 + x))


class Expm1(Approximated):
    """`exp(x) - 1`, accurate near 0."""

    name = "expm1"

    def element(self, x: Expr, dtype: DType) -> Expr:
        return expm1(x, dtype) if dtype.is_half else super().element(x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.exp(x)


class Log1p(Approximated):
    """`log(1 + x)`, accurate near 0."""

    name = "log1p"

    def element(self, x: Expr, dtype: DType) -> Expr:
        return log_for_halves(x + 1, x) if dtype.is_half else super().element(x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g / (x + 1)
