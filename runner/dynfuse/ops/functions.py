"""Mathematical functions"""

import math
from collections.abc import Callable

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr
from dynfuse.ops.elementwise import Elementwise


def each(function: Callable[[float], float], x: Array) -> Array:
    """Apply a function that NumPy lacks, without an array of Python objects in between."""
    return np.fromiter(map(function, x.ravel().data), np.float64, x.size).reshape(x.shape)


class Exp(Elementwise):
    """e to the power of `x`."""

    name = "exp"


class Log(Elementwise):
    """The natural logarithm."""

    name = "log"


class Sqrt(Elementwise):
    """The square root, correctly rounded where the device offers that."""

    name = "sqrt"


class Rsqrt(Elementwise):
    """`1 / sqrt(x)`."""

    name = "rsqrt"

    def reference(self, x: Array) -> Array:
        return 1 / np.sqrt(x)


class Reciprocal(Elementwise):
    """`1 / x`."""

    name = "reciprocal"

    def element(self, x: Expr) -> Expr:
        return 1 / x


class Sin(Elementwise):
    """The sine of an angle in radians."""

    name = "sin"


class Cos(Elementwise):
    """The cosine of an angle in radians."""

    name = "cos"


class Tanh(Elementwise):
    """The hyperbolic tangent."""

    name = "tanh"


class Erf(Elementwise):
    """The error function."""

    name = "erf"

    def reference(self, x: Array) -> Array:
        return each(math.erf, x)


class Tan(Elementwise):
    """The tangent of an angle in radians."""

    name = "tan"


class Asin(Elementwise):
    """The inverse sine."""

    name = "asin"


class Acos(Elementwise):
    """The inverse cosine."""

    name = "acos"


class Atan(Elementwise):
    """The inverse tangent."""

    name = "atan"


class Sinh(Elementwise):
    """The hyperbolic sine."""

    name = "sinh"


class Cosh(Elementwise):
    """The hyperbolic cosine."""

    name = "cosh"


class Asinh(Elementwise):
    """The inverse hyperbolic sine."""

    name = "asinh"


class Acosh(Elementwise):
    """The inverse hyperbolic cosine."""

    name = "acosh"


class Atanh(Elementwise):
    """The inverse hyperbolic tangent."""

    name = "atanh"


class Expm1(Elementwise):
    """`exp(x) - 1`, accurate near 0."""

    name = "expm1"


class Log1p(Elementwise):
    """`log(1 + x)`, accurate near 0."""

    name = "log1p"
