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
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache, reduce
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Scalar, Symbolic, map_sizes
from dynfuse.ir.terms import Interning, sorting_text

#: The corners of more factors than this are too many to try.
_MOST_CORNERED = 4
_INTEGER_TYPES = {dtype.value: dtype for dtype in DType if dtype.is_integer}
#: Each only rises or only falls with each operand, so its bounds are at the corners of theirs.
_MONOTONIC: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{
        name: getattr(math, name)
        for name in ("floor", "ceil", "trunc", "sqrt", "log", "log2", "log10", "pow")
    },
    "div": operator.truediv,
    "floor_div": operator.floordiv,
    "minimum": min,
    "maximum": max,
    "round": round,
    "f32": lambda value: float(np.float32(value)),
    "f64": float,
}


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


class Factor(metaclass=Interning):
    """What a polynomial is made of. The host computes each, and a kernel takes it as an argument."""

    low: Any
    high: Any

    @cached_property
    def text(self) -> str:
        """Orders factors, the same way in every process."""
        return sorting_text(self, mark="$")


@dataclass(frozen=True, eq=False)
class Parameter(Factor):
    name: str
    low: int
    high: int

    def __repr__(self) -> str:
        return f"${self.name}<{self.low}..{self.high}>"


@dataclass(frozen=True, eq=False)
class Call(Factor):
    function: str
    operands: tuple[Scalar, ...]
    #: So that interning tells 2 from 2.0.
    types: tuple[type, ...]

    def __post_init__(self) -> None:
        corners = itertools.product(*((lowest(each), highest(each)) for each in self.operands))
        values = list(itertools.starmap(_MONOTONIC[self.function], corners))
        object.__setattr__(self, "low", min(values))
        object.__setattr__(self, "high", max(values))

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.operands))})"


#: Factors in the order of their text. The constant term has none.
Monomial = tuple[Factor, ...]
_Terms = Mapping[Monomial, int]


@dataclass(frozen=True, eq=False)
class Bounded(Symbolic, metaclass=Interning):
    """A float is always a single factor, so that it rounds as it would if its operands were plain."""

    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for monomial, _ in self.terms for factor in monomial))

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
        return _bounds(self) if self.is_whole else (self.factors[0].low, self.factors[0].high)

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
        if not all(isinstance(each, int | Bounded | Real) for each in numbers):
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


def run_time_size(name: str, low: int, high: int) -> Any:
    return number_of(Parameter(name, low, high))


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
    weights = (_terms(each).values() if isinstance(each, Bounded) else (each,) for each in numbers)
    return math.gcd(*itertools.chain.from_iterable(weights))


def gcd(*numbers: int) -> int:
    """A positive number that surely divides them all, and may be a run-time size. It is 0 only for zeros."""
    plain, others = known_divisor(*numbers), [each for each in numbers if each != 0]
    if not (others and all(isinstance(each, Bounded) for each in others)):
        return plain
    shared = reduce(operator.and_, (Counter(monomial) for each in others for monomial in _terms(each)))
    parts = (each // known_divisor(each) for each in others)
    candidates = (*(sign * each for each in parts for sign in (1, -1)), _of({tuple(shared.elements()): 1}))
    fitting = (each for each in candidates if lowest(each) > 0 and all(is_multiple(x, each) for x in others))
    return plain * max(fitting, key=typical, default=1)


@lru_cache(maxsize=4096)
def divide(number: int, unit: int) -> tuple[Any, Any]:
    """A quotient and a remainder as polynomials have them. The remainder may have any sign and size."""
    left, divisor = dict(_terms(number)), _terms(unit)
    lead, quotient, remainder = max(divisor, key=_rank), dict[Monomial, int](), dict[Monomial, int]()
    while left:
        monomial = max(left, key=_rank)
        own, wanted = Counter(monomial), Counter(lead)
        if (
            not wanted <= own
            or (monomial and left[monomial] % divisor[lead])
            or not left[monomial] // divisor[lead]
        ):
            remainder[monomial] = left.pop(monomial)
            continue
        step = {tuple((own - wanted).elements()): left[monomial] // divisor[lead]}
        quotient |= step
        left = _sum(left, _product(step, divisor), -1)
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
    return _MONOTONIC[function](*numbers)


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
    if function in _MONOTONIC and is_known and _is_defined(function, *numbers):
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
            return _of(_sum(_terms(a), _terms(b), 1 if function == "add" else -1))
        case "mul", [b]:
            return _of(_product(_terms(a), _terms(b)))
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


def _bounds(number: Bounded) -> tuple[int, int]:
    # Counted from their lowest values, factors are never negative, and what they have in common cancels.
    shifted: _Terms = {}
    for monomial, weight in number.terms:
        parts = ({(factor,): 1, (): factor.low} for factor in monomial)
        shifted = _sum(shifted, reduce(_product, parts, {(): 1}), weight)
    spans = [weight * math.prod(x.high - x.low for x in each) for each, weight in shifted.items() if each]
    low, high = (shifted.get((), 0) + sum(end(span, 0) for span in spans) for end in (min, max))
    if len(number.factors) > 1:
        for loosened, scale in _without_a_call(number):
            low, high = max(low, -(-lowest(loosened) // scale)), min(high, highest(loosened) // scale)
    if low <= 0 <= high and (ends := _at_ends_of_a_factor(number, shifted)):
        low, high = max(low, min(map(lowest, ends))), min(high, max(map(highest, ends)))
    return low, high


def _at_ends_of_a_factor(number: Bounded, shifted: _Terms) -> list[Any]:
    """It is extreme at the ends of a factor that it is linear in, so that `b * (16 - n) > 0` shows."""
    products = (each for each, weight in shifted.items() if weight < 0 and len(each) > 1)
    for factor in itertools.chain.from_iterable(products) if len(number.factors) <= _MOST_CORNERED else ():
        if line := _linear_in(number, factor):
            times, rest = line
            return [rest + times * end for end in (factor.low, factor.high)]
    return []


def _without_a_call(number: Bounded) -> Iterable[tuple[Any, int]]:
    """Multiples of it in which one call is its operand less some slack, so that `2 * (n // 2) <= n` shows."""
    for factor in number.factors:
        match factor:
            case Call("floor_div", (operand, int(scale))):
                forms = [(operand, scale - 1)]
            case Call("minimum", (a, b)):
                forms, scale = [(a, highest(a - b)), (b, highest(b - a))], 1
            case _:
                continue
        if line := _linear_in(number, factor):
            times, rest = line
            slacks = (run_time_size(f"{factor.text} below {each!r}", 0, most) for each, most in forms)
            return [
                (scale * rest + times * (each - slack), scale)
                for (each, _), slack in zip(forms, slacks, strict=True)
            ]
    return []


def _linear_in(number: Bounded, factor: Factor) -> tuple[Any, Any] | None:
    """What multiplies the factor, and what is added to that. None if it has a higher power of the factor."""
    if any(monomial.count(factor) > 1 for monomial, _ in number.terms):
        return None
    return divide(number, _of({(factor,): 1}))


def _of_call(function: str, *operands: Scalar) -> Any:
    return number_of(Call(function, operands, tuple(map(type, operands))))


def number_of(factor: Factor) -> Any:
    return factor.low if factor.low == factor.high else Bounded((((factor,), 1),))


def _of(terms: _Terms) -> Any:
    kept = sorted(((each, weight) for each, weight in terms.items() if weight), key=lambda x: _rank(x[0]))
    return Bounded(tuple(reversed(kept))) if kept and kept[-1][0] else terms.get((), 0)


def _terms(number: Any) -> _Terms:
    return dict(number.terms) if isinstance(number, Bounded) else {(): int(number)} if number else {}


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [factor.text for factor in monomial]


def _sum(left: _Terms, right: _Terms, factor: int) -> dict[Monomial, int]:
    total = {**left, **{each: left.get(each, 0) + factor * weight for each, weight in right.items()}}
    return {each: weight for each, weight in total.items() if weight}


def _product(left: _Terms, right: _Terms) -> _Terms:
    total: dict[Monomial, int] = {}
    for (one, weight), (other, factor) in itertools.product(left.items(), right.items()):
        monomial = tuple(sorted(one + other, key=lambda each: each.text))
        total[monomial] = total.get(monomial, 0) + weight * factor
    return total
