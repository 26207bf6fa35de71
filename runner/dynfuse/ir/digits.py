"""Indices that permute a variable's digits, as reshapes, transposes and flips do, and their inverses."""

import math
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from dynfuse.ir.bounded import at_most, is_multiple, typical
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.index import (
    Atom,
    Index,
    Indices,
    Quotient,
    Remainder,
    Variable,
    as_index,
    unflatten,
    weighted_sum,
)
from dynfuse.ir.terms import walk


@dataclass(frozen=True)
class Digit:
    """The summand `weight * (variable // unit % base)`."""

    unit: int
    base: int
    weight: int

    def __lt__(self, other: "Digit") -> bool:
        return _order((self.unit, self.base, self.weight)) < _order((other.unit, other.base, other.weight))


def _order(numbers: tuple[int, ...]) -> tuple[int, ...]:
    """Places that fit together divide each other, so any values of the sizes put them in order."""
    return tuple(map(typical, numbers))


def digit_of(atom: Atom, weight: int) -> Digit | None:
    inner = atom.operand.atom if isinstance(atom, Remainder) else atom
    unit = inner.divisor if isinstance(inner, Quotient) else 1
    source = inner.operand.atom if isinstance(inner, Quotient) else inner
    return Digit(unit, atom.bounds[1] + 1, weight) if isinstance(source, Variable) else None


def is_onto(index: Index) -> bool:
    """Whether it is made of independent digits that take every value from 0 to its greatest."""
    by_variable: dict[frozenset[str], list[Digit]] = {}
    for atom, weight in index.summands:
        if (digit := digit_of(atom, weight)) is None:
            return False
        by_variable.setdefault(atom.variables, []).append(digit)
    extents = {term.variables: term.extent for term in walk([index]) if isinstance(term, Variable)}
    for name, digits in by_variable.items():
        if _gaps([(digit.unit, digit.base) for digit in digits], extents[name]) is None:
            return False
    places = [(abs(digit.weight), digit.base) for digits in by_variable.values() for digit in digits]
    return index.low == 0 and _gaps(places, index.high + 1) == []


def invert(index: Index, extent: int, value: Index, spare: Index | None = None) -> Index | None:
    """Solve `index == value` for its one variable, which is below `extent`.

    `index` must take every value from 0 to its greatest, and equally often. If it ignores some of the
    variable's digits, as a broadcast does, they are taken from `spare`, whose range must match theirs.
    """
    if not is_onto(index):
        return None
    digits = sorted(filter(None, (digit_of(atom, weight) for atom, weight in index.summands)))
    gaps = _gaps([(digit.unit, digit.base) for digit in digits], extent)
    spare = spare or as_index(0)
    if gaps is None or math.prod(base for _, base in gaps) != spare.high + 1:
        return None
    gaps.reverse()
    parts = list(
        zip(unflatten(spare, tuple(base for _, base in gaps)), (unit for unit, _ in gaps), strict=True)
    )
    for digit in digits:
        read = value // abs(digit.weight) % digit.base
        parts.append((read if digit.weight > 0 else digit.base - 1 - read, digit.unit))
    return weighted_sum(parts)


def uncropped(index: Index, extent: int, value: Index) -> tuple[Shape, Indices] | None:
    """Solve `index == value` where `index` crops a tensor, and perhaps permutes and flips its axes.

    Gives the shape that the variable's digits form, and their values. They are all within that shape exactly
    if `index` ever takes the value.
    """
    digits = [digit for atom, weight in index.summands if (digit := digit_of(atom, weight))]
    places = [(digit.unit, digit.base) for digit in digits]
    if len(digits) < len(index.summands) or _gaps(places, extent) != [] or not digits:
        return None
    digits.sort(key=lambda digit: abs(typical(digit.weight)))
    strides = [abs(digit.weight) for digit in digits]
    if strides[0] != 1 or not all(is_multiple(upper, lower) for lower, upper in pairwise(strides)):
        return None
    found = {}
    for digit, stride, upper in zip_longest(digits, strides, strides[1:]):
        read, start = value // stride, index.low // stride
        if upper:
            read, start = read % (upper // stride), start % (upper // stride)
            if not at_most(start + digit.base, upper // stride):
                return None
        found[digit] = read - start if digit.weight > 0 else start + digit.base - 1 - read
    order = sorted(found, reverse=True)
    return tuple(digit.base for digit in order), tuple(found[digit] for digit in order)


def ignored_digits(index: Index, name: str, extent: int) -> list[tuple[int, int]]:
    """The (unit, base) digits of a variable that `index` is shown to broadcast along, the lowest first."""
    digits = [digit_of(atom, weight) for atom, weight in index.summands if name in atom.variables]
    if not all(digits):
        return []
    return _gaps([(digit.unit, digit.base) for digit in digits if digit], extent) or []


def _gaps(places: list[tuple[int, int]], extent: int) -> list[tuple[int, int]] | None:
    """The (unit, base) digits that `places` lack to count up to `extent`; None if they don't fit."""
    gaps, reached = [], 1
    for unit, base in [*sorted(places, key=_order), (extent, 1)]:
        if not is_multiple(unit, reached):
            return None
        if unit != reached:
            gaps.append((reached, unit // reached))
        reached = unit * base
    return gaps
