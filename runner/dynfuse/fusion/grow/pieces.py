"""Cut a group that reads a concatenation into pieces, each of which reads one part."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from dynfuse.fusion.groups import COLUMN, ROW, Group
from dynfuse.ir.bounded import at_most, is_multiple, typical
from dynfuse.ir.digits import Digit, digit_of
from dynfuse.ir.expr import TRUE, NonNegative, Put, conjuncts
from dynfuse.ir.index import substitute, unflatten, variable

#: Each piece must move this many launches' worth of bytes, on average.
_LAUNCHES_PER_PIECE = 8


def spans_of(group: Group) -> dict[Digit, list[tuple[int, int]]]:
    """For digits of ROW, the spans between the values at which a load's mask changes."""
    cuts = defaultdict(set)
    for test in (test for load in group.loads for test in conjuncts(load.mask)):
        if isinstance(test, NonNegative) and len(test.index.summands) == 1 and test.variables == {ROW}:
            digit, constant = digit_of(*test.index.summands[0]), test.index.constant
            if digit and digit.weight in (1, -1) and is_multiple(group.rows, digit.unit * digit.base):
                cuts[replace(digit, weight=1)].add(-constant if digit.weight > 0 else constant + 1)
    spans = {digit: [*pairwise(sorted({0, digit.base, *each}, key=typical))] for digit, each in cuts.items()}
    return {digit: each for digit, each in spans.items() if all(at_most(a + 1, b) for a, b in each)}


def piece_of(group: Group, digit: Digit, start: int, stop: int) -> Group:
    """The part of `group` in which a digit of ROW is from `start` up to `stop`."""
    shape = group.rows // (digit.unit * digit.base), stop - start, digit.unit
    rows = shape[0] * shape[1] * shape[2]
    outer, own, inner = unflatten(variable(ROW, rows), shape)
    return group.substituted(
        {ROW: (outer * digit.base + own + start) * digit.unit + inner}, rows, group.columns
    )


def with_parts_reduced_apart(groups: list[Group], launch_bytes: int) -> list[Group]:
    """No one kernel reads well both the rows that lie along memory and those that lie across it."""

    def pieces(group: Group) -> Iterator[Group]:
        for digit, spans in spans_of(group).items() if _mixes_orders(group) else ():
            cut = [piece_of(group, digit, *span) for span in spans]
            is_large = typical(group.bytes_moved) >= len(cut) * _LAUNCHES_PER_PIECE * launch_bytes
            if is_large and not any(map(_mixes_orders, cut)):
                yield from cut
                return
        yield group

    return [piece for group in groups for piece in pieces(group)]


def _mixes_orders(group: Group) -> bool:
    if group.anchor or not group.reductions or any(isinstance(each.value, Put) for each in group.stores):
        return False
    parts = (load for load in group.loads if load.mask is not TRUE and COLUMN in load.offset.variables)
    steps = (substitute(load.offset, {COLUMN: variable("step", 2)}).stride("step") for load in parts)
    return len({step == 1 for step in steps}) > 1
