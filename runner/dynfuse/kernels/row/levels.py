"""What each pass over a row does.

A reduction's level is one more than that of the deepest reduction that it reads. Pass p knows the totals
up to level p: it stores what needs no more than those, and accumulates the reductions of level p + 1.
"""

from collections.abc import Iterable, Mapping

from dynfuse.fusion.groups import COLUMN, Group, Reduction
from dynfuse.ir.expr import Expr, Symbol
from dynfuse.ir.terms import Term, walk
from dynfuse.kernels.row.summaries import PartialSum, partial_sums_of


def level_of(value: Expr, levels: Mapping[Term, int]) -> int:
    return max((levels.get(term, 0) for term in walk([value])), default=0)


def levels_of(reductions: Iterable[Reduction]) -> dict[Term, int]:
    levels: dict[Term, int] = {}
    for each in reductions:
        levels[each.result] = level_of(each.body, levels) + 1
    return levels


def summarized_sums(group: Group) -> dict[Symbol, PartialSum]:
    """Those of the passes that summaries make needless."""
    partial_sums = partial_sums_of(group)
    if not partial_sums:
        return {}
    levels = levels_of(group.reductions)
    needed = {level_of(each.value, levels) for each in group.stores if COLUMN in each.offset.variables}
    needed |= {levels[each.result] - 1 for each in group.reductions if each.result not in partial_sums}
    return {result: partial for result, partial in partial_sums.items() if levels[result] - 1 not in needed}
