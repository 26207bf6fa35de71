"""Steps along one axis of a tensor, of which the gradients of views and scans are made."""

import math
from functools import reduce
from typing import Any

from dynfuse.ir.bounded import at_most
from dynfuse.ops.formulas import Value
from dynfuse.ops.rules import replaced

#: So few runs are added as slices, which fuse with anything, and not by a reduction.
_MOST_ADDED = 3


def cut(x: Value, axis: int, start: int | None, end: int | None, step: int = 1) -> Value:
    if start in (None, 0) and end in (None, x.shape[axis]) and step == 1:
        return x
    return x.op.slice(x, starts=(start,), ends=(end,), axes=(axis,), steps=(step,))


def flipped(x: Value, axis: int) -> Value:
    return cut(x, axis, None, None, -1)


def padded(x: Value, axis: int, before: int, after: int) -> Value:
    """With zeros."""
    pads = replaced(((0, 0),) * len(x.shape), axis, (before, after))
    return x if before == after == 0 else x.op.pad(x, pads=pads)


def shifted(x: Value, axis: int, distance: int) -> Value:
    """Element `i` is `x[i + distance]`, or zero where there is none."""
    if distance > 0:
        return cut(padded(x, axis, 0, distance), axis, distance, None)
    return cut(padded(x, axis, -distance, 0), axis, None, x.shape[axis])


def _in_runs(x: Value, axis: int, count: int, length: int) -> Value:
    """With four axes, whatever its rank. The middle two are `axis`, as `count` runs of this `length`."""
    return x.reshaped((math.prod(x.shape[:axis]), count, length, math.prod(x.shape[axis + 1 :])))


def spread(x: Value, axis: int, step: int) -> Value:
    """With `step - 1` zeros after each element."""
    count = x.shape[axis]
    if step == 1 or at_most(count, 1):
        return x
    runs = padded(_in_runs(x, axis, count, 1), 2, 0, step - 1)
    return runs.reshaped(replaced(x.shape, axis, count * step))


def sum_of_runs(x: Value, axis: int, count: int, length: int) -> Value:
    """The sum of the `count` equally long runs that the axis consists of."""
    if count in range(1, _MOST_ADDED + 1):
        return reduce(x.op.add, (cut(x, axis, run * length, (run + 1) * length) for run in range(count)))
    total = x.op.sum(_in_runs(x, axis, count, length), axis=(1,))
    return total.reshaped(replaced(x.shape, axis, length))


def folded(x: Value, axis: int, origin: int, period: int) -> Value:
    """Element `i` is the sum of those whose distance from `origin` is `i`, modulo `period`."""

    def periods_in(length: int) -> Any:
        # A plain bound keeps the count from being a run-time size.
        plain = (count for count in range(_MOST_ADDED) if at_most(length, count * period))
        return next(plain, -(-length // period))

    rest = x.shape[axis] - origin
    before, after = periods_in(origin), periods_in(rest)
    whole = padded(x, axis, before * period - origin, after * period - rest)
    return sum_of_runs(whole, axis, before + after, period)
