"""Indices evaluated at every point of their variables."""

import numpy as np

from dynfuse.ir.index import Index, Minimum, Quotient, Remainder, Variable
from dynfuse.ir.terms import walk


def grid(extents):
    """For each variable's name, its value at every point."""
    return dict(zip(extents, np.indices(extents.values()).reshape(len(extents), -1), strict=True))


def evaluated(index, points):
    """It also checks each term's bounds, and that C's division would give the same."""
    values = {}
    for term in walk([index]):
        match term:
            case Variable():
                value = points[term.name]
            case Index():
                start = np.full_like(next(iter(points.values())), term.constant)
                value = sum((weight * values[atom] for atom, weight in term.summands), start)
            case Minimum():
                value = np.minimum(values[term.left], values[term.right])
            case Quotient() | Remainder():
                operand = values[term.operand]
                assert operand.min() >= 0, term
                value = operand // term.divisor if isinstance(term, Quotient) else operand % term.modulus
        low, high = (term.low, term.high) if isinstance(term, Index) else term.bounds
        assert low <= value.min() <= value.max() <= high, term
        values[term] = value
    return values[index]
