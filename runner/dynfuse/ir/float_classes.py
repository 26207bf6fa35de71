"""Keeps a product with a zero at zero, where a part of it overflows and so would make it NaN.

A float's class is itself if it is zero, infinite or NaN, and otherwise 1 with its sign. Classes multiply
exactly and in any order, so their product says whether the true product is one of those three.
"""

import math
from collections.abc import Callable

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, apply, select
from dynfuse.ir.primitives import Primitive


def float_class(x: Expr) -> Expr:
    return select((abs(x) > 0) & (abs(x) < math.inf), apply(Primitive.COPYSIGN, 1, x), x)


def settled_product(of_values: Expr, of_classes: Expr) -> Expr:
    return select(apply(Primitive.EQ, abs(of_classes), 1), of_values, of_classes)


def reference_product(multiply: Callable[..., Array], *factors: Array) -> Array:
    """The same in NumPy, for any function that multiplies the elements of its arguments."""
    of_values = multiply(*factors)
    if of_values.dtype.kind != "f":
        return of_values
    of_classes = multiply(*(np.where(np.isfinite(x) & (x != 0), np.sign(x), x) for x in factors))
    return np.where(abs(of_classes) == 1, of_values, of_classes)
