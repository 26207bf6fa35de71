"""Finds repeated layers: stretches of the run stage in which the same kernels come again and again."""

from collections.abc import Sequence

import numpy as np

_LONGEST_LAYER = 256
#: Folding fewer kernels than this would save no room.
_FEWEST_FOLDED = 4


def repeated_layers(keys: Sequence[str]) -> list[list[range]]:
    """For each stretch, the positions of each layer. Names are no guide, since imported models have any."""
    codes = np.unique(keys, return_inverse=True)[1]
    stretches, pending = [], [range(len(keys))]
    while pending:
        span = pending.pop()
        folded, period, offset = _best_stretch(codes[span.start : span.stop])
        if folded >= _FEWEST_FOLDED:
            start, stop = span.start + offset, span.start + offset + period + folded
            stretches.append([range(first, first + period) for first in range(start, stop, period)])
            pending += [range(span.start, start), range(stop, span.stop)]
    return sorted(stretches, key=lambda layers: layers[0].start)


def _best_stretch(codes: np.ndarray) -> tuple[int, int, int]:
    """The one with the most kernels after its first layer: their number, a layer's length, and its start."""
    best = 0, 0, 0
    for period in range(1, min(len(codes) // 2, _LONGEST_LAYER) + 1):
        breaks = np.flatnonzero(np.concatenate([[True], codes[period:] != codes[:-period], [True]]))
        folded = (np.diff(breaks) - 1) // period * period
        if folded.max() > best[0]:
            best = int(folded.max()), period, int(breaks[folded.argmax()])
    return best
