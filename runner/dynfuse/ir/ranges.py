"""The ranges of sizes that one plan serves, and how they narrow when they leave a question open.

Narrowing depends only on the question and on the real sizes, so a size always gets the same plan.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from dynfuse.errors import SpecError
from dynfuse.ir.bounded import (
    Bounded,
    OpenSizeError,
    Question,
    Substitution,
    divide,
    number_of,
    run_time_size,
)
from dynfuse.ir.polynomials import InvariantParameter, Parameter

#: Unless a spec says where its ranges end, they end at the powers of this.
_GROWTH = 4
_STRIDES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 32, 64, 128, 256)


def range_around(value: int, ends: Sequence[int] = ()) -> tuple[int, int]:
    """0 and 1 stand alone, since an empty axis and one that broadcasts each have rules of their own."""
    if value <= 1:
        return value, value
    low = max((end for end in ends if end < value), default=1)
    high = min((end for end in ends if end >= value), default=0)
    if not high:
        high = _GROWTH
        while high < value:
            low, high = max(low, high), high * _GROWTH
    return max(low, 1) + 1, high


@dataclass(frozen=True)
class Ranges:
    #: Each run-time size, in terms of parameters. One whose range has narrowed to one value is plain.
    sizes: Mapping[str, int] = field(default_factory=dict)
    #: The least and the greatest value of each, before any narrowing.
    first_bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: The parameters' values in this run.
    values: Mapping[str, int] = field(default_factory=dict)
    #: For each size whose range has narrowed, the operations that made it so.
    narrowed_by: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: For each narrowing so far, what some parameters became.
    changes: tuple[Mapping[str, int], ...] = ()
    #: The sizes whose whole range one plan must serve.
    invariant: frozenset[str] = frozenset()

    @classmethod
    def around(cls, values: Mapping[str, int], ends: Mapping[str, Sequence[int]]) -> "Ranges":
        bounds = {name: range_around(value, ends.get(name, ())) for name, value in values.items()}
        return cls({name: run_time_size(name, *each) for name, each in bounds.items()}, bounds, values)

    def with_invariant(self, name: str, most: int) -> "Ranges":
        sizes = {**self.sizes, name: number_of(InvariantParameter(name, 1, most))}
        bounds = {**self.first_bounds, name: (1, most)}
        return replace(self, sizes=sizes, first_bounds=bounds, invariant=self.invariant | {name})

    def require_invariance(self) -> None:
        for name in sorted(self.invariant & {name for each in self.changes for name in each}):
            (low, high), askers = self.first_bounds[name], ", ".join(self.narrowed_by.get(name, ()))
            cause = f"invariant: no single plan serves '{name}' from {low} to {high}"
            raise SpecError(f"{cause}, because of {askers}" if askers else cause)

    @property
    def are_open(self) -> bool:
        return any(isinstance(size, Bounded) for size in self.sizes.values())

    @cached_property
    def real(self) -> Substitution:
        """Gives a number its value in this run."""
        return Substitution(self.values)

    def exact(self, *askers: str) -> "Ranges":
        return self._with(self.values, {}, askers)

    def narrowed(self, error: OpenSizeError) -> "Ranges":
        """Ranges that hold the real sizes and settle the question."""
        return self._with(*_narrowing(error.question, error.number, self.values), error.askers)

    def _with(
        self, changes: Mapping[str, int], values: Mapping[str, int], askers: tuple[str, ...]
    ) -> "Ranges":
        sizes = dict(zip(self.sizes, map(Substitution(changes), self.sizes.values()), strict=True))
        blamed = {
            name: tuple(dict.fromkeys(self.narrowed_by.get(name, ()) + askers))
            for name, size in sizes.items()
            if size != self.sizes[name] and askers
        }
        values, blamed = {**self.values, **values}, {**self.narrowed_by, **blamed}
        return replace(self, sizes=sizes, values=values, narrowed_by=blamed, changes=(*self.changes, changes))


def _narrowing(
    question: Question, number: Bounded, values: Mapping[str, int]
) -> tuple[Mapping[str, int], Mapping[str, int]]:
    """What replaces some parameters, and the values of any that now count something else."""

    def settles(changes: Mapping[str, int]) -> bool:
        return not question.is_open_for(Substitution(changes)(number))

    first, *others = parameters = number.parameters
    is_zero = question is Question.IS_ZERO and Substitution(values)(number) == 0
    if is_zero and others and (solved := _solved(number)):
        return solved, {}
    for low, high in () if others else _settled_ends(question, number):
        if low <= values[first.name] <= high:
            return {first.name: run_time_size(first.name, low, high)}, {}
    for stride in _STRIDES if question is not Question.IS_NEGATIVE and not others else ():
        count, rest = divmod(values[first.name], stride)
        low, high = -((rest - first.low) // stride), (first.high - rest) // stride
        if settles(changes := {first.name: run_time_size(first.name, low, high) * stride + rest}):
            return changes, {first.name: count}
    if question is Question.VALUE or is_zero:
        return {each.name: values[each.name] for each in parameters}, {}
    return _halved(parameters, values, settles), {}


def _solved(zero: Bounded) -> dict[str, int]:
    """One parameter in terms of the others, as when two arrays must be equally long."""
    for each in reversed(zero.parameters):
        times, rest = divide(zero, run_time_size(each.name, each.low, each.high))
        if times in (1, -1) and each not in getattr(rest, "parameters", ()):
            return {each.name: -times * rest}
    return {}


@lru_cache(maxsize=256)
def _settled_ends(question: Question, number: Bounded) -> list[tuple[int, int]]:
    """The longest first and last parts of one parameter's range that settle the question."""
    (only,) = number.parameters

    def is_open(low: int, high: int) -> bool:
        return question.is_open_for(Substitution({only.name: run_time_size(only.name, low, high)})(number))

    values = range(only.low, only.high + 1)
    first = bisect.bisect(values, False, key=lambda high: is_open(only.low, high))
    last = bisect.bisect(values, False, key=lambda low: not is_open(low, only.high))
    ends = (only.low, only.low + first - 1), (only.low + last, only.high)
    return [(low, high) for low, high in ends if low <= high and not is_open(low, high)]


def _halved(
    parameters: Sequence[Parameter], values: Mapping[str, int], settles: Callable[[Mapping[str, int]], bool]
) -> Mapping[str, int]:
    """The widest range is cut in two, again and again."""
    bounds = {each.name: (each.low, each.high) for each in parameters}
    while True:
        name = max(bounds, key=lambda name: (bounds[name][1] + 1) / (bounds[name][0] + 1))
        low, high = bounds[name]
        middle = high // 2 if high > 2 * low else (low + high) // 2
        bounds[name] = (low, middle) if values[name] <= middle else (middle + 1, high)
        if settles(changes := {name: run_time_size(name, *each) for name, each in bounds.items()}):
            return changes
