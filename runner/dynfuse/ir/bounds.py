"""Proves bounds of a polynomial from those of its factors. They always hold, but may be loose."""

import itertools
import math
from functools import lru_cache, reduce

from dynfuse.ir.polynomials import (
    Call,
    Factor,
    OrderedTerms,
    Parameter,
    Terms,
    added,
    divided,
    factors_of,
    in_order,
    multiplied,
    terms_of,
)

#: The corners of more factors than this are too many to try.
_MOST_CORNERED = 4


@lru_cache(maxsize=16384)
def bounds(terms: OrderedTerms) -> tuple[int, int]:
    # Counted from their lowest values, factors are never negative, and what they have in common cancels.
    shifted: Terms = {}
    for monomial, weight in terms:
        parts = ({(factor,): 1, (): factor.low} for factor in monomial)
        shifted = added(shifted, reduce(multiplied, parts, {(): 1}), weight)
    spans = [weight * math.prod(x.high - x.low for x in each) for each, weight in shifted.items() if each]
    low, high = (shifted.get((), 0) + sum(end(span, 0) for span in spans) for end in (min, max))
    for loosened, scale in _without_a_call(terms):
        least, most = _bounds_of(loosened)
        low, high = max(low, -(-least // scale)), min(high, most // scale)
    if low <= 0 <= high and (ends := _at_ends_of_a_factor(terms, shifted)):
        lows, highs = zip(*map(_bounds_of, ends), strict=True)
        low, high = max(low, min(lows)), min(high, max(highs))
    return low, high


def _bounds_of(terms: Terms) -> tuple[int, int]:
    return bounds(in_order(terms))


def _at_ends_of_a_factor(terms: OrderedTerms, shifted: Terms) -> list[Terms]:
    """It is extreme at the ends of a factor that it is linear in, so that `b * (16 - n) > 0` shows."""
    products = (each for each, weight in shifted.items() if weight < 0 and len(each) > 1)
    for factor in itertools.chain.from_iterable(products) if len(factors_of(terms)) <= _MOST_CORNERED else ():
        if line := _linear_in(terms, factor):
            times, rest = line
            return [added(rest, times, end) for end in (factor.low, factor.high)]
    return []


def _without_a_call(terms: OrderedTerms) -> list[tuple[Terms, int]]:
    """Multiples of it in which one call is its operand less some slack, so that `2 * (n // 2) <= n` shows."""
    for factor in factors if len(factors := factors_of(terms)) > 1 else ():
        match factor:
            case Call("floor_div", (operand, int(scale))):
                forms = [(operand, scale - 1)]
            case Call("minimum", (a, b)):
                least, most = _bounds_of(added(terms_of(a), terms_of(b), -1))
                forms, scale = [(a, most), (b, -least)], 1
            case _:
                continue
        if line := _linear_in(terms, factor):
            times, rest = line
            calls = (_less_a_slack(factor, *form) for form in forms)
            return [(added(multiplied(times, each), rest, scale), scale) for each in calls]
    return []


def _less_a_slack(call: Factor, operand: object, most: int) -> Terms:
    slack = Parameter(f"{call.text} below {operand!r}", 0, most)
    return added(terms_of(operand), {(slack,): 1} if most else {}, -1)


def _linear_in(terms: OrderedTerms, factor: Factor) -> tuple[Terms, Terms] | None:
    """What multiplies the factor, and what is added to that. None if it has a higher power of the factor."""
    if any(monomial.count(factor) > 1 for monomial, _ in terms):
        return None
    return divided(dict(terms), {(factor,): 1})
