"""Numbers that depend on symbolic dimensions, as expressions that the spec evaluates for each shape.

Products are kept apart from other expressions, so that the sizes in a reshape cancel.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias

from dynfuse.ir.dtypes import DType
from dynfuse.ops.rules import require
from dynfuse.spec.constants import BINARY, apply

_LONGEST_TEXT = 10_000


@dataclass(frozen=True)
class Symbolic:
    """`coefficient` times the `factors`, each a piece of a formula that needs no brackets around it."""

    factors: tuple[str, ...]
    coefficient: int = 1
    #: Whether the factors are known to be whole and not negative, as sizes are.
    has_natural_factors: bool = False

    def __post_init__(self) -> None:
        require(sum(map(len, self.factors)) < _LONGEST_TEXT, "its shape arithmetic is too long")

    def __str__(self) -> str:
        return " * ".join([*self.factors, *([str(self.coefficient)] if self.coefficient != 1 else [])])

    def __add__(self, other: "Scalar") -> Any:
        return add(self, other)

    def __sub__(self, other: "Scalar") -> Any:
        return add(self, other * -1)

    def __rsub__(self, other: float) -> Any:
        return add(other, self * -1)

    def __mul__(self, other: "Scalar") -> Any:
        return multiply(self, other)

    def __floordiv__(self, other: "Scalar") -> Any:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: float) -> Any:
        return floor_divide(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Scalar: TypeAlias = float | Symbolic
Size: TypeAlias = int | Symbolic
Sizes: TypeAlias = tuple[Size, ...]


def is_natural(number: Scalar) -> bool:
    if isinstance(number, Symbolic):
        return number.has_natural_factors and number.coefficient >= 0
    return isinstance(number, int) and number >= 0


def is_symbolic(item: object) -> bool:
    """Whether a number, or anything in a list of them, is."""
    return any(map(is_symbolic, item)) if isinstance(item, list | tuple) else isinstance(item, Symbolic)


def bracketed(number: Scalar) -> str:
    is_bare = len(number.factors) == number.coefficient == 1 if isinstance(number, Symbolic) else number >= 0
    return str(number) if is_bare else f"({number})"


def call(function: str, *numbers: Scalar, is_size: bool = False) -> Any:
    """One of the functions that a spec computes on numbers."""
    if not is_symbolic(numbers):
        return apply(function, numbers)
    if symbol := next((symbol for symbol, name in BINARY.items() if name == function), None):
        return Symbolic((f"({f' {symbol} '.join(map(bracketed, numbers))})",), 1, is_size)
    return Symbolic((f"{function}({', '.join(map(str, numbers))})",), 1, is_size)


def _product_form(number: Scalar) -> Symbolic | None:
    return Symbolic((), number, True) if isinstance(number, int) else number if is_symbolic(number) else None  # type: ignore[return-value]


def _simplest(factors: Iterable[str], coefficient: int, has_natural_factors: bool) -> Any:
    ordered = tuple(sorted(factors))
    return Symbolic(ordered, coefficient, has_natural_factors) if ordered and coefficient else coefficient


def add(a: Scalar, b: Scalar) -> Any:
    left, right = _product_form(a), _product_form(b)
    if left and right and left.factors == right.factors:
        return _simplest(left.factors, left.coefficient + right.coefficient, left.has_natural_factors)
    if 0 in (a, b):
        return b if a == 0 else a
    if right and right.coefficient < 0:
        return call("sub", a, b * -1)
    return call("add", a, b, is_size=is_natural(a) and is_natural(b))


def multiply(a: Scalar, b: Scalar) -> Any:
    left, right = _product_form(a), _product_form(b)
    if not (left and right):
        return call("mul", a, b)
    are_natural = left.has_natural_factors and right.has_natural_factors
    return _simplest(left.factors + right.factors, left.coefficient * right.coefficient, are_natural)


def product(sizes: Iterable[Size]) -> Any:
    return reduce(multiply, sizes, 1)


def exact_quotient(a: Scalar, b: Scalar) -> Size | None:
    """None unless `b` cancels."""
    left, right = _product_form(a), _product_form(b)
    if not (left and right and right.coefficient) or left.coefficient % right.coefficient:
        return None
    if not Counter(right.factors) <= Counter(left.factors):
        return None
    rest = (Counter(left.factors) - Counter(right.factors)).elements()
    quotient: Size = _simplest(rest, left.coefficient // right.coefficient, left.has_natural_factors)
    return quotient


def floor_divide(a: Scalar, b: Scalar) -> Any:
    quotient = exact_quotient(a, b)
    return call("floor_div", a, b, is_size=is_natural(a) and is_natural(b)) if quotient is None else quotient


def where(condition: Scalar, a: Scalar, b: Scalar) -> Any:
    if a == b or not is_symbolic(condition):
        return a if condition else b
    return call("where", condition, a, b, is_size=is_natural(a) and is_natural(b))


def equal(a: Scalar, b: Scalar) -> Any:
    if a == b or any(is_natural(x) and not isinstance(y, Symbolic) and y < 0 for x, y in ((a, b), (b, a))):
        return a == b
    return call("eq", a, b)


def less(a: Scalar, b: Scalar) -> Any:
    return False if a == b or (is_natural(a) and is_natural(b * -1)) else call("lt", a, b)


def extreme(function: str, a: Scalar, b: Scalar) -> Any:
    return a if a == b else call(function, a, b, is_size=is_natural(a) and is_natural(b))


def converted(number: Scalar, dtype: DType) -> Any:
    """As `dtype` holds it. One size is taken to fit 32 bits, and a small multiple of a product of them 64."""
    if dtype is DType.BOOL:
        return number
    if isinstance(number, Symbolic) and dtype.is_integer and is_natural(number):
        is_one_size = number.coefficient == 1 and re.fullmatch(r"\{\d+\}\.shape\[\d+\]", str(number))
        if (is_one_size and dtype.itemsize >= 4) or (dtype is DType.I64 and number.coefficient < 2**31):
            return number
    return call(dtype.value, number)


def _not(flag: Scalar) -> Any:
    return where(flag, False, True)


def _truncated_quotient(a: Scalar, b: Scalar) -> Any:
    return where(equal(less(a, 0), less(b, 0)), floor_divide(a, b), floor_divide(a * -1, b) * -1)


def _truncated_remainder(a: Scalar, b: Scalar) -> Any:
    return multiply(call("mod", call("abs", a), call("abs", b)), where(less(a, 0), -1, 1))


#: The elementwise operators that fold on symbolic numbers.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: partial(call, name) for name in ("div", "mod", "pow", "abs", "sqrt", "reciprocal")},
    **{name: partial(call, name) for name in ("floor", "ceil", "round")},
    **{name: partial(extreme, name) for name in ("minimum", "maximum")},
    "add": add,
    "sub": lambda a, b: add(a, b * -1),
    "mul": multiply,
    "neg": lambda a: a * -1,
    "trunc_div": _truncated_quotient,
    "fmod": _truncated_remainder,
    "where": where,
    "eq": equal,
    "lt": less,
    "gt": lambda a, b: less(b, a),
    "le": lambda a, b: _not(less(b, a)),
    "ge": lambda a, b: _not(less(a, b)),
    "logical_not": _not,
    "logical_and": lambda a, b: where(a, b, False),
    "logical_or": lambda a, b: where(a, True, b),
}
