"""A graph with run-time sizes, and the graphs that it stands for."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from dynfuse.graph.model import Graph, Number, Operation
from dynfuse.ir.bounded import Substitution
from dynfuse.ir.outcomes import Outcomes
from dynfuse.ir.ranges import Ranges
from dynfuse.ir.sizes import is_symbolic

_KEPT_OUTCOMES = 64
_Made = TypeVar("_Made")


@dataclass(frozen=True, eq=False)
class RangedGraph:
    """All the sizes of its ranges share it, and with it whatever has been learnt of it."""

    graph: Graph
    _outcomes: Outcomes[Any] = field(default_factory=lambda: Outcomes(_KEPT_OUTCOMES))

    def at(self, ranges: Ranges) -> Graph:
        """At the real sizes."""
        return self._with_sizes(ranges.real)

    def widest(
        self, ranges: Ranges, kind: Hashable, make: Callable[[Graph, Ranges], _Made]
    ) -> tuple[_Made, Ranges]:
        """What `make` gives for the widest of its `ranges` that it can serve. Each `kind` is made once."""

        def made(narrower: Ranges, earlier: _Made | None) -> _Made:
            if earlier is not None:
                return earlier
            graph = self.graph
            for changes in narrower.changes[len(ranges.changes) :]:
                graph = RangedGraph(graph)._with_sizes(Substitution(changes))
            return make(graph, narrower)

        return self._outcomes.widest(ranges, kind, made)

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
