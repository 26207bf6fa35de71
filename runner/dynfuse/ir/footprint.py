"""Which of a tensor's elements its loads reach, as their variables run over their whole ranges."""

import math
from collections.abc import Sequence
from functools import lru_cache

from dynfuse.ir.bounded import known_divisor, typical
from dynfuse.ir.digits import is_onto
from dynfuse.ir.expr import TRUE, Load
from dynfuse.ir.index import Index, Variable
from dynfuse.ir.terms import Term, walk


def reads_everything(load: Load) -> bool:
    """True only where that is certain."""
    return load.mask is TRUE and load.offset.high + 1 == load.tensor.size and is_onto(load.offset)


def elements_reached(loads: Sequence[Load]) -> int:
    """An upper bound, for loads of one tensor. It is exact for slices, broadcasts and most windows.

    Among run-time sizes, it takes the bound that is typically the tightest.
    """
    shape = loads[0].tensor.shape
    spans = [
        _least(_most(*(index.high for index in indices)), extent - 1)
        - _most(_least(*(index.low for index in indices)), 0)
        + 1
        for extent, *indices in zip(shape, *(load.indices for load in loads), strict=True)
    ]
    each = (
        _least(_distinct(load.offset), math.prod(map(_least, map(_distinct, load.indices), spans)))
        for load in loads
    )
    return _least(sum(each), math.prod(spans))


def _least(*numbers: int) -> int:
    return min(numbers, key=typical)


def _most(*numbers: int) -> int:
    return max(numbers, key=typical)


@lru_cache(maxsize=4096)
def _distinct(index: Index) -> int:
    """At least as many as the values that it takes."""
    by_atoms = math.prod(
        _least(atom.bounds[1] - atom.bounds[0] + 1, _points(atom)) for atom, _ in index.summands
    )
    step = known_divisor(*(weight for _, weight in index.summands)) or 1
    return _least(by_atoms, _points(index), (index.high - index.low) // step + 1)


def _points(term: Term) -> int:
    """How many values its variables take together."""
    return math.prod(each.extent for each in walk([term]) if isinstance(each, Variable))
