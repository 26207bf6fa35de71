"""One tiling serves whole ranges of run-time sizes, so it is judged at a few sizes spread over them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dynfuse.ir.bounded import Bounded, Substitution
from dynfuse.ir.sizes import Size

_Tiling = TypeVar("_Tiling")
_Sample = TypeVar("_Sample")

#: How far along a range each is, on a logarithmic scale.
_SHARES = (1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125)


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


def ranked_over(
    samples: Sequence[_Sample], tilings: Iterable[_Tiling], cost: Callable[[_Sample, _Tiling], float]
) -> list[_Tiling]:
    """By the product of their costs, so that losing a tenth counts the same at any size."""
    return sorted(tilings, key=lambda tiling: math.prod(float(cost(each, tiling)) for each in samples))
