"""A graph with run-time sizes, and the graphs that it stands for."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

from cachetools import LRUCache

from dynfuse.graph.model import Graph, Number, Operation
from dynfuse.ir.bounded import OpenSizeError, Substitution
from dynfuse.ir.ranges import Ranges
from dynfuse.ir.sizes import is_symbolic

_KEPT_NARROWINGS = 32


@dataclass(frozen=True, eq=False)
class RangedGraph:
    """All the sizes of its ranges share it, and with it whatever has been learnt of it."""

    graph: Graph
    #: For each way of planning it that has been tried, the question that its ranges left open, if any.
    open_questions: dict[Hashable, OpenSizeError | None] = field(default_factory=dict)
    _narrower: LRUCache[Hashable, "RangedGraph"] = field(default_factory=lambda: LRUCache(_KEPT_NARROWINGS))

    def at(self, ranges: Ranges) -> Graph:
        """At the real sizes."""
        return self._with_sizes(ranges.real)

    def narrowed(self, ranges: Ranges, error: OpenSizeError) -> tuple["RangedGraph", Ranges]:
        ranges, changes = ranges.narrowed(error)
        if (key := tuple(changes.items())) not in self._narrower:
            self._narrower[key] = RangedGraph(self._with_sizes(Substitution(changes)))
        return self._narrower[key], ranges

    @property
    def has_sizes(self) -> bool:
        return any(self._sized)

    @cached_property
    def _sized(self) -> tuple[list[str], list[int]]:
        """The tensors and the positions of the operations that have run-time sizes."""
        tensors = [name for name, tensor in self.graph.tensors.items() if is_symbolic(tensor.shape)]
        return tensors, [position for position, each in enumerate(self.graph.operations) if each.sizes]

    def _with_sizes(self, change: Callable[[int], int]) -> Graph:
        graph, (names, positions) = self.graph, self._sized
        if not (names or positions):
            return graph
        tensors = {**graph.tensors, **{name: graph.tensors[name].with_sizes(change) for name in names}}
        operations = list(graph.operations)
        for position in positions:
            operations[position] = _operation_with_sizes(operations[position], change)
        return replace(graph, tensors=tensors, operations=tuple(operations))


def _operation_with_sizes(operation: Operation, change: Callable[..., float]) -> Operation:
    inputs = (replace(x, value=change(x.value)) if isinstance(x, Number) else x for x in operation.inputs)
    return replace(operation, operator=operation.operator.with_sizes(change), inputs=tuple(inputs))  # type: ignore[arg-type]
