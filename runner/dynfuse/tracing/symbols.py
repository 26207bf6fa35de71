"""Symbolic numbers, as polynomials that print as a spec's formulas.

Only sums and products of integers are rearranged. A call of any other function is a new symbol, unless signs
or divisibility settle it. So floats round in the spec exactly as they would have in the model.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from dynfuse.ir.dtypes import DType
from dynfuse.ir.polynomials import Factor, OrderedTerms, Terms, added, divided, in_order, multiplied
from dynfuse.ir.sizes import Scalar, Symbolic, UndecidedError

_LONGEST_TEXT = 10_000
_LONGEST_SIZE = 60
_COMPARISONS = ("eq", "lt", "le")
_ROUNDINGS = ("floor", "ceil", "round")
_INTEGER_TYPES = [dtype.value for dtype in DType if dtype.is_integer]
#: These keep integers whole, sizes from turning negative, and small numbers small.
_CLOSED = ("floor_div", "mod", "minimum", "maximum", "where", "abs")


@dataclass(frozen=True, eq=False)
class _Symbol(Factor):
    """A size, or a call that could not be simplified."""

    formula: str
    is_size: bool
    is_whole: bool
    is_natural: bool
    #: Its value is not near the limits of 64 bits.
    is_small: bool

    def __repr__(self) -> str:
        return self.formula


@dataclass(frozen=True)
class Expression(Symbolic):
    terms: OrderedTerms
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text

    def apply(self, function: str, *numbers: Scalar) -> Any:
        return _applied(function, *numbers)

    def is_simple_size(self) -> bool:
        terms = dict(self.terms)
        has_calls = not all(each.is_size for each in _symbols(terms))
        return len(self.text) <= _LONGEST_SIZE and not has_calls and _is_natural(terms)


def size_symbol(text: str) -> Expression:
    return _expression({(_Symbol(text, True, True, True, True),): 1})


def _expression(terms: Terms) -> Expression:
    ordered = in_order(terms)
    summands = (
        (" - " if weight < 0 else " + ")
        + "*".join([str(abs(weight))] * (abs(weight) != 1 or not monomial) + list(map(repr, monomial)))
        for monomial, weight in ordered
    )
    text = "".join(summands)
    if len(text) > _LONGEST_TEXT:
        raise UndecidedError("shape arithmetic this long")
    return Expression(ordered, ("-" if ordered[0][1] < 0 else "") + text[len(" + ") :])


# A network repeats its shape arithmetic in every layer.
@lru_cache(maxsize=4096, typed=True)
def _applied(function: str, *numbers: Scalar) -> Any:
    whole = [terms for number in numbers if (terms := _integer_terms(number)) is not None]
    are_whole = len(whole) == len(numbers)
    result = _simplified(function, *whole) if are_whole else None
    if isinstance(result, bool):
        return result
    if result is not None:
        return (
            _expression(result)
            if any(monomial and weight for monomial, weight in result.items())
            else result.get((), 0)
        )
    text, is_closed = f"{function}({', '.join(map(str, numbers))})", are_whole and function in _CLOSED
    is_whole = is_closed or function in (*_COMPARISONS, *_ROUNDINGS, *_INTEGER_TYPES)
    is_natural, is_small = (
        function in _COMPARISONS or (is_closed and all(map(holds, whole)))
        for holds in (_is_natural, _is_small)
    )
    return _expression({(_Symbol(text, False, is_whole, is_natural, is_small),): 1})


def _integer_terms(number: Scalar) -> Terms | None:
    if isinstance(number, Expression):
        terms = dict(number.terms)
        return terms if all(each.is_whole for each in _symbols(terms)) else None
    return ({(): int(number)} if number else {}) if isinstance(number, int) else None


def _simplified(function: str, a: Terms, *others: Terms) -> Terms | bool | None:
    """A function of integers, or None if it must stay a call."""
    match function, others:
        case "add" | "sub", [b]:
            return added(a, b, 1 if function == "add" else -1)
        case "mul", [b]:
            return multiplied(a, b)
        case "neg", []:
            return added({}, a, -1)
        case "floor_div" | "mod", [b] if b and not (parts := divided(a, b))[1]:
            return parts[0] if function == "floor_div" else {}
        case "minimum" | "maximum", [b] if (is_less := _exceeds(b, a, 0)) or _exceeds(a, b, 0):
            return a if is_less == (function == "minimum") else b
        case "eq", [b] if a == b or _exceeds(a, b, 1) or _exceeds(b, a, 1):
            return a == b
        case "lt" | "le", [b]:
            margin = int(function == "lt")
            return True if _exceeds(b, a, margin) else False if _exceeds(a, b, 1 - margin) else None
    # One size is taken to fit 32 bits.
    is_size = any(each.is_size and a == {(each,): 1} for each in _symbols(a))
    fits = (function in ("i32", "u32", "u64") and is_size) or (function == "i64" and _is_small(a))
    return a if fits or function in _ROUNDINGS else None


def _symbols(terms: Terms) -> list[_Symbol]:
    return [each for monomial in terms for each in monomial if isinstance(each, _Symbol)]


def _exceeds(a: Terms, b: Terms, margin: int) -> bool:
    """Surely, by at least `margin`."""
    return _is_natural(added(added(a, b, -1), {(): margin}, -1))


def _is_natural(terms: Terms) -> bool:
    """Surely not negative."""
    return all(weight >= 0 for weight in terms.values()) and all(each.is_natural for each in _symbols(terms))


def _is_small(terms: Terms) -> bool:
    """What is made of sizes and 32-bit numbers is taken to fit 64 bits."""
    return all(abs(weight) < 2**31 for weight in terms.values()) and all(
        each.is_small for each in _symbols(terms)
    )
