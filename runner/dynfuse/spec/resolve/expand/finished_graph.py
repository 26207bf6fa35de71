"""A finished graph, with the declarations behind its inputs and its results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dynfuse.graph.ranged import RangedGraph
from dynfuse.spec.data.sources import Source, Stored, stored
from dynfuse.spec.language.sections import Goal
from dynfuse.spec.resolve.inputs import Declared, Input, Inputs
from dynfuse.spec.resolve.states import State
from dynfuse.spec.resolve.weights import WeightsFile


@dataclass(frozen=True)
class FinishedGraph:
    ranged: RangedGraph
    inputs: Mapping[str, Input]
    declared_inputs: Mapping[str, Declared]
    #: Those of them whose declarations have run-time sizes, and the arrays that they were all settled with.
    sized: frozenset[str]
    bound: Mapping[str, Source]
    states: Mapping[str, State]
    outputs: tuple[str, ...]
    recorded: Mapping[str, int]
    collected: tuple[str, ...]
    metrics: Mapping[str, Goal]
    shown: Mapping[str, Declared]

    def with_inputs(self, settler: Inputs) -> "FinishedGraph | None":
        """The same graph on other data and at other run-time sizes, or None if that needs another."""
        inputs, tensors = dict(self.inputs), self.ranged.graph.tensors
        rebound = {name for name, source in settler.bound.items() if source is not self.bound.get(name)}
        for name in {
            *self.sized,
            *rebound,
            *settler.carried,
            *self.bound.keys() - settler.bound.keys(),
        }:
            if declared := self.declared_inputs.get(name):
                if name in self.sized:
                    declared = settler.declare(name, declared.node, declared.local_params)
                inputs[name] = new = settler.settle(declared)
                if (
                    settler.ranged_tensor(declared, new) != tensors[name]
                    or new.is_constant != self.inputs[name].is_constant
                    or ((new.packing or self.inputs[name].packing) and new.source != self.inputs[name].source)
                ):
                    return None
        return replace(self, inputs=inputs, bound=settler.bound)

    def check_strict(self, weights: WeightsFile) -> None:
        """An entry counts as used if the caller, or an earlier file, replaces it."""
        read = {name for operation in self.ranged.graph.operations for name in operation.inputs}
        inputs = {name: entry for name, entry in self.declared_inputs.items() if name in read}
        sources = [source for name in inputs if isinstance(source := self.inputs[name].source, Stored)]
        # An include's file that gives no tensor may never have been opened.
        if weights.is_included and not any(source.location == weights.node.location for source in sources):
            return
        file = weights.open()
        held = [each for each in sources if file.holds(each.key)]
        used = {each.key for each in held if stored(file, each.key, each.key).file == each.file}
        used |= {name for name, entry in inputs.items() if entry.fields.data is None}
        weights.refuse_unused(used.union(*map(file.numbered, used)))
