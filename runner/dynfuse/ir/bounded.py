"""Numbers that are known only when a plan runs: polynomials in the run-time sizes, with bounds.

One stands wherever an `int` does. Arithmetic gives another, or a plain number if the bounds settle it.
A comparison, a branch or a conversion that the bounds don't settle raises `OpenSizeError`, and the caller
tries again with narrower ranges. `==` says only whether two are surely equal.

So code that knows nothing of them is still right. To serve a whole range, it asks `typical` for its costs,
and `at_most`, `is_multiple` and `gcd` for what is certain.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache, reduce
from numbers import Integral, Real
from typing import Any, NoReturn

from dynfuse.ir.bounds import bounds
from dynfuse.ir.dtypes import DType
from dynfuse.ir.polynomials import (
    MONOTONIC,
    Call,
    Factor,
    InvariantParameter,
    OrderedTerms,
    Parameter,
    Polynomial,
    Terms,
    added,
    divided,
    factors_of,
    in_order,
    multiplied,
    terms_of,
)
from dynfuse.ir.sizes import Scalar, Symbolic, map_sizes
from dynfuse.ir.terms import Interning

_INTEGER_TYPES = {dtype.value: dtype for dtype in DType if dtype.is_integer}
_BINARY = ("add", "sub", "mul", "div", "floor_div", "pow", "minimum", "maximum")


class Question(Enum):
    IS_NEGATIVE = auto()
    IS_ZERO = auto()
    VALUE = auto()

    def is_open_for(self, number: Scalar) -> bool:
        if not isinstance(number, Bounded):
            return False
        if self is Question.IS_NEGATIVE:
            return bool(number.low < 0 <= number.high)
        return self is Question.VALUE or (number.low <= 0 <= number.high and number.may_reach_zero)


class OpenSizeError(Exception):
    """The ranges of the run-time sizes leave a question about a number open. It never reaches a user."""

    def __init__(self, question: Question, number: "Bounded") -> None:
        super().__init__(question, number)
        self.question, self.number = question, number
        #: The operations that asked.
        self.askers: tuple[str, ...] = ()


@contextmanager
def asked_by(*operations: str) -> Iterator[None]:
    try:
        yield
    except OpenSizeError as error:
        error.askers = error.askers or operations
        raise


@dataclass(frozen=True, eq=False)
class Bounded(Symbolic, Polynomial, metaclass=Interning):
    """A float is always a single factor, so that it rounds as it would if its operands were plain."""

    terms: OrderedTerms

    @cached_property
    def factors(self) -> list[Factor]:
        return factors_of(self.terms)

    @cached_property
    def parameters(self) -> list[Parameter]:
        found: set[Parameter] = set()
        for factor in self.factors:
            operands = factor.operands if isinstance(factor, Call) else ()
            found.update(*(each.parameters for each in operands if isinstance(each, Bounded)))
            found.update([factor] if isinstance(factor, Parameter) else ())
        return sorted(found, key=lambda parameter: parameter.name)

    @cached_property
    def is_whole(self) -> bool:
        return isinstance(self.factors[0].low, int)

    @cached_property
    def _bounds(self) -> tuple[Any, Any]:
        return bounds(self.terms) if self.is_whole else (self.factors[0].low, self.factors[0].high)

    @property
    def low(self) -> Any:
        return self._bounds[0]

    @property
    def high(self) -> Any:
        return self._bounds[1]

    @property
    def may_reach_zero(self) -> bool:
        """An odd number never does."""
        terms = dict(self.terms)
        return terms.pop((), 0) % math.gcd(*terms.values()) == 0

    @cached_property
    def typical(self) -> Any:
        return Substitution({each.name: max(each.low, each.high // 2) for each in self.parameters})(self)

    def apply(self, function: str, *numbers: Any) -> Any:
        if _USUAL_TYPES.issuperset(
            map(type, numbers)
        ):  # Asking abstract classes would take most of the time.
            return _applied(function, *numbers)
        if not all(isinstance(each, Bounded | Real) for each in numbers):
            return NotImplemented
        return _applied(function, *(int(each) if isinstance(each, Integral) else each for each in numbers))

    def may_hold(self) -> bool:
        return bool(self)

    def __bool__(self) -> bool:
        return _ask(Question.IS_ZERO, self)

    def __index__(self, *_: object, **__: object) -> NoReturn:
        raise OpenSizeError(Question.VALUE, self)

    def __floor__(self) -> Any:
        return _applied("floor", self)

    def __pow__(self, exponent: Scalar) -> Any:
        return self.apply("pow", self, exponent)

    def bit_length(self) -> int:
        """It is 9 for 256 and 8 for 255, so it seldom holds for a whole range."""
        length = int(self.typical).bit_length()
        return length if 1 << length >> 1 <= self < 1 << length else self.__index__()

    def __divmod__(self, unit: int) -> tuple[Any, Any]:
        return self // unit, self % unit

    __int__ = __float__ = __array__ = __round__ = __rpow__ = __index__
    __and__ = __rand__ = __or__ = __ror__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __index__

    @cached_property
    def text(self) -> str:
        return self.written(lambda factor: factor.text)

    def written(self, name_of: Callable[[Factor], str]) -> str:
        products = (
            " * ".join([*map(name_of, monomial), *([str(weight)] if weight != 1 or not monomial else [])])
            for monomial, weight in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.text


_USUAL_TYPES = frozenset([int, float, Bounded])


def run_time_size(name: str, low: int, high: int) -> Any:
    return number_of(Parameter(name, low, high))


def is_invariant(number: Scalar) -> bool:
    """Whether it follows a run-time size by which no kernel may choose its order of summation."""
    return isinstance(number, Bounded) and any(type(each) is InvariantParameter for each in number.parameters)


def require_values(item: object) -> None:
    """For what must be known when compiling: asks for the value of any run-time size, in lists too."""
    map_sizes(operator.index, item)


def lowest(number: Scalar) -> Any:
    return number.low if isinstance(number, Bounded) else number


def highest(number: Scalar) -> Any:
    return number.high if isinstance(number, Bounded) else number


def typical(number: Scalar) -> Any:
    """Its value in the middle of the ranges. It is for costs, and never for what makes a result right."""
    return number.typical if isinstance(number, Bounded) else number


def at_most(small: Scalar, large: Scalar) -> bool:
    """Whether that is certain."""
    return bool(lowest(large - small) >= 0)


def is_multiple(number: int, unit: int) -> bool:
    """Whether that is certain."""
    if isinstance(number, Bounded) or isinstance(unit, Bounded):
        return divide(number, unit)[1] == 0
    return number % unit == 0


def known_divisor(*numbers: int) -> int:
    """The greatest plain number that surely divides them all."""
    weights = (terms_of(each).values() if isinstance(each, Bounded) else (each,) for each in numbers)
    return math.gcd(*itertools.chain.from_iterable(weights))


def gcd(*numbers: int) -> int:
    """A positive number that surely divides them all, and may be a run-time size. It is 0 only for zeros."""
    plain, others = known_divisor(*numbers), [each for each in numbers if each != 0]
    if not (others and all(isinstance(each, Bounded) for each in others)):
        return plain
    shared = reduce(operator.and_, (Counter(monomial) for each in others for monomial in terms_of(each)))
    parts = (each // known_divisor(each) for each in others)
    candidates = (*(sign * each for each in parts for sign in (1, -1)), _of({tuple(shared.elements()): 1}))
    fitting = (each for each in candidates if lowest(each) > 0 and all(is_multiple(x, each) for x in others))
    return plain * max(fitting, key=typical, default=1)


@lru_cache(maxsize=4096)
def divide(number: int, unit: int) -> tuple[Any, Any]:
    """A quotient and a remainder as polynomials have them. The remainder may have any sign and size."""
    quotient, remainder = divided(terms_of(number), terms_of(unit))
    return _of(quotient), _of(remainder)


class Substitution:
    """Gives the parameters values, or narrower ranges. Anything but a `Bounded` stays as it is."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self._values = values
        self._done: dict[Factor | Bounded, Any] = {}

    def __call__(self, number: Any) -> Any:
        if not isinstance(number, Bounded):
            return number
        if number not in self._done:
            products = (math.prod(map(self._factor, each), start=weight) for each, weight in number.terms)
            self._done[number] = sum(products) if number.is_whole else self._factor(number.factors[0])
        return self._done[number]

    def _factor(self, factor: Factor) -> Any:
        if isinstance(factor, Parameter):
            return self._values[factor.name] if factor.name in self._values else number_of(factor)
        if factor not in self._done:
            assert isinstance(factor, Call)
            self._done[factor] = call(factor.function, *map(self, factor.operands))
        return self._done[factor]


def call(function: str, *numbers: Scalar) -> Any:
    """One of the functions that a `Call` may have."""
    if any(isinstance(each, Bounded) for each in numbers):
        return _applied(function, *numbers)
    return MONOTONIC[function](*numbers)


def _ask(question: Question, number: Any) -> bool:
    """Whether it is negative, or whether it isn't zero."""
    if question.is_open_for(number):
        raise OpenSizeError(question, number)
    return bool(highest(number) < 0 if question is Question.IS_NEGATIVE else number != 0)


@lru_cache(maxsize=16384, typed=True)
def _applied(function: str, a: Any, *others: Any) -> Any:
    numbers = a, *others
    are_whole = all(each.is_whole if isinstance(each, Bounded) else isinstance(each, int) for each in numbers)
    if are_whole and (result := _of_integers(function, a, *others)) is not None:
        return result
    match function, others:
        case "lt" | "gt" | "le" | "ge", [b]:
            return _ask(Question.IS_NEGATIVE, a - b if function in ("lt", "ge") else b - a) == (
                function[1] == "t"
            )
        case "eq" | "ne", [b]:
            return _ask(Question.IS_ZERO, a - b) == (function == "ne")
        case "where", [chosen, otherwise]:
            return chosen if a else otherwise
        case "abs", []:
            return -a if a < 0 else a
        case "rsqrt" | "reciprocal", []:
            return 1 / (_applied("sqrt", a) if function == "rsqrt" else a)
        case _, [] if (dtype := _INTEGER_TYPES.get(function)) and dtype.lowest <= a <= dtype.highest:
            return _applied("trunc", a)
    is_known = len(numbers) == 1 + (function in _BINARY) and all(
        math.isfinite(each) for each in numbers if isinstance(each, float)
    )
    if function in MONOTONIC and is_known and _is_defined(function, *numbers):
        return _of_call(function, *numbers)
    raise OpenSizeError(Question.VALUE, next(each for each in numbers if isinstance(each, Bounded)))


def _is_defined(function: str, *numbers: Any) -> bool:
    if function in ("div", "floor_div"):
        return bool(numbers[1] > 0 or numbers[1] < 0)
    if function == "pow":
        return bool(numbers[0] > 0 and abs(numbers[1]) <= 8)  # So it can't overflow.
    return function not in ("sqrt", "log", "log2", "log10") or bool(numbers[0] > 0)


def _of_integers(function: str, a: Any, *others: Any) -> Any:
    match function, others:
        case "add" | "sub", [b]:
            return _of(added(terms_of(a), terms_of(b), 1 if function == "add" else -1))
        case "mul", [b]:
            return _of(multiplied(terms_of(a), terms_of(b)))
        case "neg", []:
            return a * -1
        case "floor" | "ceil" | "round" | "trunc", []:
            return a
        case "pow", [int(b)] if 0 <= b <= 8:
            return math.prod([a] * b)
        case "pow", [b] if b >= 0:
            raise OpenSizeError(Question.VALUE, b if isinstance(b, Bounded) else a)
        case "floor_div", [b] if b:
            return _floor(a, b) if b > 0 else _floor(-a, -b)
        case "mod", [b] if b:
            return a - a // b * b
        case "minimum", [b]:
            return (
                a if at_most(a, b) else b if at_most(b, a) else _of_call("minimum", *sorted((a, b), key=repr))
            )
        case "maximum", [b]:
            return -call("minimum", -a, -b)
    return None


def _floor(number: Any, unit: Any) -> Any:
    whole, rest = divide(number, unit)
    for carry in (0, -1):
        if at_most(carry * unit, rest) and at_most(rest + 1, (carry + 1) * unit):
            return whole + carry
    if isinstance(unit, Bounded):
        return whole + _of_call("floor_div", rest, unit)
    # One form for each value, so that sizes that are computed in different ways are still seen to be equal.
    if rest.terms[0][1] < 0:
        return whole - (unit - 1 - rest) // unit
    varying = {monomial: weight for monomial, weight in rest.terms if monomial}
    constant = dict(rest.terms).get((), 0)
    if (common := math.gcd(unit, *varying.values())) > 1:
        return whole + (_of(varying) // common + constant // common) // (unit // common)
    match list(varying.items()):
        case [((Call("floor_div", (inner, int(divisor))),), 1)]:
            return whole + (inner + constant * divisor) // (divisor * unit)
    return whole + _of_call("floor_div", rest, unit)


def _of_call(function: str, *operands: Scalar) -> Any:
    return number_of(Call(function, operands, tuple(map(type, operands))))


def number_of(factor: Factor) -> Any:
    return factor.low if factor.low == factor.high else Bounded((((factor,), 1),))


def _of(terms: Terms) -> Any:
    kept = in_order(terms)
    return Bounded(kept) if kept and kept[0][0] else terms.get((), 0)
