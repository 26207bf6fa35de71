"""The variables in which a work-item keeps its summaries."""

from collections.abc import Mapping, Sequence

from dynfuse.fusion.groups import Store
from dynfuse.ir.expr import Expr, Load, Symbol, constant
from dynfuse.ir.index import Index, substitute, variable
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import placed, symbol
from dynfuse.kernels.emit.types import LANE, component, value_type
from dynfuse.kernels.row.summaries import PartialSum, Summary


class Summarizer:
    """Each variable is `width` wide. Where that is 1, a vector's lanes are elements like any others."""

    def __init__(
        self,
        partial_sums: Mapping[Symbol, PartialSum],
        width: int,
        values: Mapping[str, Index],
        results: Mapping[Expr, Expr],
    ) -> None:
        """`values` and `results` place the group's expressions in the kernel."""
        self.width = width
        summaries = dict.fromkeys(partial.summary for partial in partial_sums.values())
        self._elements = {each: placed(each.element, values, {}) for each in summaries}
        self._states: dict[Summary, list[Symbol]] = {
            each: [symbol(f"{part.name}{position}", part, width > 1) for part in each.state]
            for position, each in enumerate(summaries)
        }
        #: By total: the work-item's partial sum, and whether that may be used.
        self.partial_sums: dict[Expr, tuple[Expr, Expr]] = {}
        for result, partial in partial_sums.items():
            names = dict(results)
            names.update(zip(partial.summary.state, self._states[partial.summary], strict=True))
            value, is_trusted = (placed(each, values, names) for each in (partial.value, partial.is_trusted))
            self.partial_sums[results[result]] = value, is_trusted
        self._saved: dict[Symbol, Load] = {}

    def declare(self, block: Block) -> None:
        for summary, state in self._states.items():
            for name, value in zip(state, summary.initial(), strict=True):
                self._define(block, name, constant(value, name.dtype))

    def update(self, block: Block, steps: Sequence[Index], is_fresh: Expr) -> None:
        """Take in the elements of these steps."""
        for summary, state in self._states.items():
            chunk = [
                (element, substitute(is_fresh, {"step": step}))
                for step in steps
                for element in self._apart(block, substitute(self._elements[summary], {"step": step}))
            ]
            # Each new value is computed before any old one is overwritten.
            new = [block.vector(value, self.width) for value in summary.updated(state, chunk)]
            for name, value in zip(state, new, strict=True):
                block.add(f"{name.name} = {value};")

    def save(self, block: Block, groups: int, threads: int) -> None:
        """For the later launches of a split row."""
        names = [name for state in self._states.values() for name in state]
        place = variable("group", groups), variable("thread", threads), variable(LANE, self.width)
        for dtype in dict.fromkeys(name.dtype for name in names):
            own = [name for name in names if name.dtype is dtype]
            memory = block.writer.scratch("summaries", (len(own), groups, threads, self.width), dtype)
            for position, name in enumerate(own):
                load = memory.at([position, *place])
                assert isinstance(load, Load)
                block.store(Store(memory, load.offset, name))
                self._saved[name] = load

    def restore(self, block: Block) -> None:
        for name, load in self._saved.items():
            self._define(block, name, load)

    def _define(self, block: Block, name: Symbol, value: Expr) -> None:
        block.add(f"{value_type(name.dtype, self.width)} {name.name} = {block.vector(value, self.width)};")

    def _apart(self, block: Block, element: Expr) -> list[Expr]:
        if self.width == block.width or block.width_of(element) == 1:
            return [element] * (block.width // self.width)
        lanes = (component(block.value(element), lane, block.width) for lane in range(block.width))
        return [symbol(lane, element, False) for lane in lanes]
