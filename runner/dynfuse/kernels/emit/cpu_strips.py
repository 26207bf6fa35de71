"""How a CPU cuts a flat axis into vectors, so that they don't straddle the runs that its tensors have."""

from collections.abc import Sequence
from dataclasses import dataclass

from dynfuse.fusion.groups import Group
from dynfuse.ir.bounded import is_multiple, known_divisor, lowest, typical
from dynfuse.ir.digits import digit_of
from dynfuse.ir.expr import Expr, instruction_count
from dynfuse.ir.index import Atom, Index, least, substitute, variable
from dynfuse.ir.terms import walk
from dynfuse.kernels.emit.block import has_fixed_lanes, sharing_lanes
from dynfuse.kernels.emit.lanes import Strips
from dynfuse.kernels.emit.types import LANE

#: In instructions: a step of a loop, and one lane of a gather, without and with an offset to compute.
_STEP, _FIXED_LANE, _COMPUTED_LANE = 6, 1, 4


@dataclass(frozen=True)
class RunStrips(Strips):
    """An axis of equal runs, each of which is cut into strips by itself."""

    run: int

    @property
    def _in_run(self) -> Strips:
        return Strips(self.run, self.size)

    @property
    def count(self) -> int:
        return self.extent // self.run * self._in_run.count

    def start(self, strip: Index) -> Index:
        strip, per_run = least(strip, self.count - 1), self._in_run.count
        # The common factor stays outside, where it shows how the strip is aligned.
        unit = known_divisor(self.run, self.size)
        in_run = Strips(self.run // unit, self.size // unit).start(strip % per_run) * unit
        return strip // per_run * self.run + in_run

    def is_fresh(self, strip: Index, element: Index) -> Expr:
        own = least(strip, self.count - 1) % self._in_run.count
        return self.exists(strip) & self._in_run.is_fresh(own, element % self.run)


def cheapest_strips(group: Group, name: str, plain: Sequence[Strips]) -> Strips:
    """One of the `plain` ways along a variable, unless they would gather much that others read whole."""
    offsets = [load.offset for load in group.loads] + [store.put.offset for store in group.stores]
    atoms = (term for term in walk(offsets) if isinstance(term, Atom) and term.variables == {name})
    digits = filter(None, (digit_of(atom, 1) for atom in atoms))
    runs = {run for digit in digits for run in (digit.unit, digit.unit * digit.base)}
    extent = plain[0].extent
    choices = [*plain] + [
        RunStrips(extent, size, run)
        for run in sorted(runs, key=lambda run: (typical(run), repr(run)), reverse=True)
        for size in (16, 8, 4, 2)
        if size <= lowest(run) and run != extent and is_multiple(extent, run)
    ]
    instructions = _STEP + instruction_count(*group.expressions)

    def cost(strips: Strips) -> int:
        lanes = {name: strips.lanes(variable("strip", strips.count))}
        gathers = sum(_lane_cost(substitute(offset, lanes), strips.size) for offset in offsets)
        return int(typical(strips.count)) * (
            instructions * max(strips.size, 12) // 16 + gathers * strips.size
        )

    return min(choices, key=cost)


def _lane_cost(offset: Index, width: int) -> int:
    if offset.stride(LANE) in (0, 1) or sharing_lanes(offset, width):
        return 0
    return _FIXED_LANE if has_fixed_lanes(offset) else _COMPUTED_LANE
