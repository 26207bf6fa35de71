"""Symbolic numbers, as SymPy's polynomials, which print as a spec's formulas.

Only sums and products of integers are rearranged. A call of any other function is a new symbol, unless signs
or divisibility settle it. So floats round in the spec exactly as they would have in the model.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import sympy

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Scalar, Symbolic, UndecidedError
from dynfuse.spec.language.constant_expressions import FUNCTIONS

_LONGEST_TEXT = 10_000
_LONGEST_SIZE = 60
_COMPARISONS = ("eq", "lt", "le")
_ROUNDINGS = ("floor", "ceil", "round")
_INTEGER_TYPES = [dtype.value for dtype in DType if dtype.is_integer]
#: These keep integers whole, sizes from turning negative, and small numbers small.
_CLOSED = ("floor_div", "mod", "minimum", "maximum", "where", "abs")


class _Call(sympy.Symbol):  # type: ignore[misc]
    """Its name is its formula."""


class _LargeCall(_Call):
    """One whose value may be near the limits of 64 bits."""


@dataclass(frozen=True)
class Expression(Symbolic):
    term: sympy.Expr
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text

    def apply(self, function: str, *numbers: Scalar) -> Any:
        return _applied(function, *numbers)

    def is_simple_size(self) -> bool:
        return len(self.text) <= _LONGEST_SIZE and not self.term.has(_Call) and _is_natural(self.term)


def size_symbol(text: str) -> Expression:
    return Expression(sympy.Symbol(text, integer=True, nonnegative=True), text)


# A network repeats its shape arithmetic in every layer.
@lru_cache(maxsize=4096, typed=True)
def _applied(function: str, *numbers: Scalar) -> Any:
    terms = [_integer_term(number) for number in numbers]
    are_whole = all(term is not None for term in terms)
    result = _simplified(function, *terms) if are_whole else None
    if isinstance(result, bool | sympy.Integer):
        return result if isinstance(result, bool) else int(result)
    if result is None:
        text, is_closed = f"{function}({', '.join(map(str, numbers))})", are_whole and function in _CLOSED
        is_natural = function in _COMPARISONS or (is_closed and all(map(_is_natural, terms)))
        is_whole = is_closed or function in (*_COMPARISONS, *_ROUNDINGS, *_INTEGER_TYPES)
        kind = _Call if function in _COMPARISONS or (is_closed and all(map(_is_small, terms))) else _LargeCall
        result = kind(text, integer=is_whole or None, nonnegative=is_natural or None)
    # Sorting the terms would take longer than all the rest.
    text = sympy.sstr(result, order="none")
    if len(text) > _LONGEST_TEXT:
        raise UndecidedError("shape arithmetic this long")
    return Expression(result, text)


def _integer_term(number: Scalar) -> sympy.Expr | None:
    if isinstance(number, Expression):
        return None if number.term.is_Symbol and not number.term.is_integer else number.term
    return sympy.Integer(number) if isinstance(number, int) else None


def _simplified(function: str, a: sympy.Expr, *others: sympy.Expr) -> Any:
    """A function of integers, or None if it must stay a call."""
    match function, others:
        case "add" | "sub" | "mul" | "neg", _:
            return FUNCTIONS[function](a, *others)
        case "floor_div" | "mod", [b] if b != 0 and (a / b).as_numer_denom()[1] == 1:
            return a / b if function == "floor_div" else sympy.S.Zero
        case "minimum" | "maximum", [b] if (is_less := _is_natural(b - a)) or _is_natural(a - b):
            return a if is_less == (function == "minimum") else b
        case "eq", [b] if a == b or _is_natural(a - b - 1) or _is_natural(b - a - 1):
            return a == b
        case "lt" | "le", [b]:
            room = b - a - int(function == "lt")
            return True if _is_natural(room) else False if _is_natural(-room - 1) else None
    # One size is taken to fit 32 bits.
    is_size = function in ("i32", "u32", "u64") and type(a) is sympy.Symbol
    fits = is_size or (function == "i64" and _is_small(a))
    return a if fits or function in _ROUNDINGS else None


def _is_natural(term: sympy.Expr) -> bool:
    """Surely not negative. SymPy's own reasoning on sums is many times slower."""
    return all(map(_is_natural, term.args)) if term.args else bool(term.is_nonnegative)


def _is_small(term: sympy.Expr) -> bool:
    """What is made of sizes and 32-bit numbers is taken to fit 64 bits."""
    return not term.has(_LargeCall) and all(abs(number.p) < 2**31 for number in term.atoms(sympy.Integer))
