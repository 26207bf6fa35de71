"""Polynomials with integer weights, in factors that each have bounds. A `Bounded` is made of one."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dynfuse.ir.sizes import Scalar
from dynfuse.ir.terms import Interning, sorting_text

#: Each only rises or only falls with each operand, so its bounds are at the corners of theirs.
MONOTONIC: Mapping[str, Callable[..., Any]] = {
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
class InvariantParameter(Parameter):
    """No order of summation may depend on its value."""

    def __repr__(self) -> str:
        return f"${self.name}<invariant {self.low}..{self.high}>"


@dataclass(frozen=True, eq=False)
class Call(Factor):
    function: str
    operands: tuple[Scalar, ...]
    #: So that interning tells 2 from 2.0.
    types: tuple[type, ...]

    def __post_init__(self) -> None:
        corners = itertools.product(
            *((x.low, x.high) if isinstance(x, Polynomial) else (x, x) for x in self.operands)
        )
        values = list(itertools.starmap(MONOTONIC[self.function], corners))
        object.__setattr__(self, "low", min(values))
        object.__setattr__(self, "high", max(values))

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.operands))})"


#: Factors in the order of their text. The constant term has none.
Monomial = tuple[Factor, ...]
Terms = Mapping[Monomial, int]
#: The one form of a polynomial: the highest rank first, and no weight of 0.
OrderedTerms = tuple[tuple[Monomial, int], ...]


class Polynomial:
    """What is asked here of an operand that is not a plain number."""

    terms: OrderedTerms

    @property
    def low(self) -> Any:
        raise NotImplementedError

    @property
    def high(self) -> Any:
        raise NotImplementedError


def terms_of(number: Any) -> Terms:
    return dict(number.terms) if isinstance(number, Polynomial) else {(): int(number)} if number else {}


def in_order(terms: Terms) -> OrderedTerms:
    kept = ((each, weight) for each, weight in terms.items() if weight)
    return tuple(sorted(kept, key=lambda term: _rank(term[0]), reverse=True))


def factors_of(terms: OrderedTerms) -> list[Factor]:
    return list(dict.fromkeys(factor for monomial, _ in terms for factor in monomial))


def added(left: Terms, right: Terms, times: int) -> dict[Monomial, int]:
    """`left + times * right`"""
    total = {**left, **{each: left.get(each, 0) + times * weight for each, weight in right.items()}}
    return {each: weight for each, weight in total.items() if weight}


def multiplied(left: Terms, right: Terms) -> Terms:
    total: dict[Monomial, int] = {}
    for (one, weight), (other, factor) in itertools.product(left.items(), right.items()):
        monomial = tuple(sorted(one + other, key=lambda each: each.text))
        total[monomial] = total.get(monomial, 0) + weight * factor
    return total


def divided(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """The quotient and the remainder."""
    left, lead = dict(dividend), max(divisor, key=_rank)
    quotient, remainder = dict[Monomial, int](), dict[Monomial, int]()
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
        left = added(left, multiplied(step, divisor), -1)
    return quotient, remainder


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [factor.text for factor in monomial]
