"""Update a state in place, so that a step writes only what changes.

An update is an `update` or a scatter. It is lowered as a map over its values, whose store goes to their place
in the state, and a stand-in for the whole result, which orders the readers after that store. Once groups are
made the stand-in is dropped. That is legal only if every reader of the old value can run before the store.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dynfuse.fusion.dependencies import Dependencies
from dynfuse.fusion.groups import Group
from dynfuse.fusion.grow.acyclic import in_order, reachable
from dynfuse.fusion.reasons import Reason
from dynfuse.graph.model import Graph, Operation, Stage
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.expr import Tensor
from dynfuse.ops.base import Overwriting


@dataclass(frozen=True)
class InPlace:
    """The updates that lead from a state to its next value, in order."""

    updates: tuple[Operation, ...]
    #: Their values are stored first, since the kernel that computes them reads the old value.
    is_apart: bool = False

    def weakened(self) -> "InPlace | None":
        """What to try next. With nothing left, the updates copy the state."""
        return None if self.is_apart else replace(self, is_apart=True)


def chains_of_updates(graph: Graph) -> dict[str, InPlace]:
    """By state."""
    writers = {name: operation for operation in graph.operations for name in operation.outputs}
    chains = {}
    for state, last in graph.states.items():
        name, updates = last, list[Operation]()
        while (
            (operation := writers.get(name))
            and isinstance(operation.operator, Overwriting)
            and operation.stage is Stage.RUN
            and (name == last or name not in graph.outputs)
            and all(graph.tensors[each].size for each in operation.reads)
        ):
            updates.insert(0, operation)
            name = str(operation.inputs[0])
        if updates and name == state:
            chains[state] = InPlace(tuple(updates))
    return chains


def lower_in_place(build: NodeBuilder, update: Overwriting, operands: list[Tensor], is_apart: bool) -> Tensor:
    x, named = operands[0], dict(zip(update.keywords(), operands, strict=False))
    if is_apart:
        values = named["values"]
        named["values"] = build.map(values.shape, values.dtype, values.at)
        build.materialized.add(named["values"])
    written = update.lower_writes(build, **named)
    build.materialized.add(written)
    return build.map(x.shape, x.dtype, lambda _: written.at([0] * len(written.shape)))


class Hazards:
    """The order of groups: each after those whose results it reads, and before one that overwrites those."""

    def __init__(self, groups: list[Group], chains: Mapping[str, InPlace]) -> None:
        self._groups = groups
        self._chains = chains
        dependencies = Dependencies(groups)
        self._writers, self._earlier = dependencies.writers, dependencies.producers

        #: The states that some kernel would read after they are overwritten.
        self.unsafe: set[str] = set()
        for state, chain in chains.items():
            for update in chain.updates:
                old, (writer,) = str(update.inputs[0]), self._writers[self._written(update).name]
                users = dependencies.readers[old] | self._writers[old]
                if writer in users or writer in reachable(users, self._earlier.__getitem__):
                    self.unsafe.add(state)
                    break
                self._earlier[writer] |= users

    def _written(self, update: Operation) -> Tensor:
        (stand_in,) = self._writers[update.outputs[0]]
        return self._groups[stand_in].loads[0].tensor

    def in_place(self, tensors: Mapping[str, Tensor]) -> list[Group]:
        """In a safe order, with each update's values and result as the state's next value."""
        homes, stand_ins = dict[Tensor, Tensor](), set[int]()
        for chain in self._chains.values():
            whole = tensors[chain.updates[-1].outputs[0]]
            for update in chain.updates:
                name = update.outputs[0]
                homes |= dict.fromkeys([self._written(update), tensors[name]], replace(whole, made_for=name))
                stand_ins.update(self._writers[name])

        def moved(group: Group) -> Group:
            if not (wholes := [homes[each].name for each in group.tensors if each in homes]):
                return group
            boundaries = {**group.boundaries, **dict.fromkeys(wholes, Reason.UPDATED)}
            return replace(group.renamed(lambda each: homes.get(each, each)), boundaries=boundaries)

        return [moved(self._groups[each]) for each in in_order(self._earlier) if each not in stand_ins]
