"""Mathematical functions"""

import math
from collections.abc import Callable

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.elementwise import Elementwise


def each(function: Callable[[float], float], x: Array) -> Array:
    """Apply a function that NumPy lacks, without an array of Python objects in between."""
    return np.fromiter(map(function, x.ravel().data), np.float64, x.size).reshape(x.shape)


class Exp(Elementwise):
    """e to the power of `x`."""

    name = "exp"
    ufunc = np.exp
    primitive = Primitive.EXP


class Log(Elementwise):
    """The natural logarithm."""

    name = "log"
    ufunc = np.log
    primitive = Primitive.LOG


class Sqrt(Elementwise):
    """The square root, correctly rounded where the device offers that."""

    name = "sqrt"
    ufunc = np.sqrt
    primitive = Primitive.SQRT


class Rsqrt(Elementwise):
    """`1 / sqrt(x)`."""

    name = "rsqrt"
    primitive = Primitive.RSQRT

    def reference(self, x: Array) -> Array:
        return 1 / np.sqrt(x)


class Reciprocal(Elementwise):
    """`1 / x`."""

    name = "reciprocal"
    ufunc = np.reciprocal

    def element(self, x: Expr) -> Expr:
        return 1 / x


class Sin(Elementwise):
    """The sine of an angle in radians."""

    name = "sin"
    ufunc = np.sin
    primitive = Primitive.SIN


class Cos(Elementwise):
    """The cosine of an angle in radians."""

    name = "cos"
    ufunc = np.cos
    primitive = Primitive.COS


class Tanh(Elementwise):
    """The hyperbolic tangent."""

    name = "tanh"
    ufunc = np.tanh
    primitive = Primitive.TANH


class Erf(Elementwise):
    """The error function."""

    name = "erf"
    primitive = Primitive.ERF

    def reference(self, x: Array) -> Array:
        return each(math.erf, x)


class Tan(Elementwise):
    """The tangent of an angle in radians."""

    name = "tan"
    ufunc = np.tan
    primitive = Primitive.TAN


class Asin(Elementwise):
    """The inverse sine."""

    name = "asin"
    ufunc = np.arcsin
    primitive = Primitive.ASIN


class Acos(Elementwise):
    """The inverse cosine."""

    name = "acos"
    ufunc = np.arccos
    primitive = Primitive.ACOS


class Atan(Elementwise):
    """The inverse tangent."""

    name = "atan"
    ufunc = np.arctan
    primitive = Primitive.ATAN


class Sinh(Elementwise):
    """The hyperbolic sine."""

    name = "sinh"
    ufunc = np.sinh
    primitive = Primitive.SINH


class Cosh(Elementwise):
    """The hyperbolic cosine."""

    name = "cosh"
    ufunc = np.cosh
    primitive = Primitive.COSH


class Asinh(Elementwise):
    """The inverse hyperbolic sine."""

    name = "asinh"
    ufunc = np.arcsinh
    primitive = Primitive.ASINH


class Acosh(Elementwise):
    """The inverse hyperbolic cosine."""

    name = "acosh"
    ufunc = np.arccosh
    primitive = Primitive.ACOSH


class Atanh(Elementwise):
    """The inverse hyperbolic tangent."""

    name = "atanh"
    ufunc = np.arctanh
    primitive = Primitive.ATANH


class Expm1(Elementwise):
    """`exp(x) - 1`, accurate near 0."""

    name = "expm1"
    ufunc = np.expm1
    primitive = Primitive.EXPM1


class Log1p(Elementwise):
    """`log(1 + x)`, accurate near 0."""

    name = "log1p"
    ufunc = np.log1p
    primitive = Primitive.LOG1P
