"""A few tilings serve whole ranges of run-time sizes, so they are judged at some sizes spread over them."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dynfuse.ir.bounded import Bounded, Substitution
from dynfuse.ir.sizes import Size

_Tiling = TypeVar("_Tiling")
_Sample = TypeVar("_Sample")

#: How far along a range each is, on a logarithmic scale.
_SHARES = (1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125)
#: A product has at most so many tilings. Each costs a build, so it must save this share of the mean time.
_MOST_TILINGS, _LEAST_GAIN = 4, 0.01


def samples_of(*numbers: Size) -> list[Substitution]:
    """Each makes the numbers plain. If they are plain already, there is only one."""
    parameters = {each for number in numbers if isinstance(number, Bounded) for each in number.parameters}

    def values(share: float) -> dict[str, int]:
        starts = {each: max(each.low - 1, 1) for each in parameters}
        return {
            each.name: max(each.low, round(start * (each.high / start) ** share))
            for each, start in starts.items()
        }

    return [Substitution(values(share)) for share in _SHARES[: None if parameters else 1]]


def round_values(extent: Bounded) -> list[int]:
    """Four for each doubling, up to its end. A tile's multiples are among them, where its time jumps."""
    low, high = max(extent.low, 1), extent.high
    values = {quarters << shift >> 2 for shift in range(high.bit_length()) for quarters in (4, 5, 6, 7)}
    return [*sorted(each for each in values if low <= each < high), high]


def ranked_over(
    samples: Sequence[_Sample], tilings: Iterable[_Tiling], cost: Callable[[_Sample, _Tiling], float]
) -> list[_Tiling]:
    """By the product of their costs, so that losing a tenth counts the same at any size."""
    return sorted(tilings, key=lambda tiling: math.prod(float(cost(each, tiling)) for each in samples))


def best_of_a_few(
    samples: Sequence[_Sample],
    tilings: Iterable[_Tiling],
    cost: Callable[[_Sample, _Tiling], float],
    favours_last: bool = False,
) -> list[_Tiling]:
    """One for each sample. The few are the best over all, and then each that most makes up for the others.

    With `favours_last`, the first is the best for the last sample instead.
    """
    costs = {tiling: [math.log(cost(each, tiling)) for each in samples] for tiling in tilings}
    chosen: list[_Tiling] = []
    least = [math.inf] * len(samples)
    while costs and len(chosen) < _MOST_TILINGS:
        judged = slice(-1 if favours_last and not chosen else 0, None)
        best = min(costs, key=lambda tiling: sum(map(min, least[judged], costs[tiling][judged])))
        before, least = least, list(map(min, least, costs[best]))
        if statistics.fmean(before) - statistics.fmean(least) < _LEAST_GAIN:
            break
        chosen.append(best)
    return [min(chosen, key=lambda tiling: costs[tiling][at]) for at in range(len(samples)) if chosen]
