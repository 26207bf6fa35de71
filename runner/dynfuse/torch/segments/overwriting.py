"""Calls of a segment that changes its inputs, as an optimiser's step does."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from dynfuse.pipeline import Engine
from dynfuse.plan.model import Plan
from dynfuse.spec import Spec
from dynfuse.torch.arrays import addresses, picker
from dynfuse.torch.segments import streams
from dynfuse.torch.segments.calls import Caller, runtime_array
from dynfuse.torch.segments.specs import Specialised, input_name


class OverwritingCaller(Caller):
    """Each changed input is a state of the plan. Kernels overwrite it, or else PyTorch copies it back."""

    def __init__(
        self,
        specialised: Specialised,
        spec: Spec,
        engine: Engine,
        gpus: Sequence[torch.device],
        spare: Caller | None,
        inputs: Sequence[Any],
    ) -> None:
        overwrites, outputs = specialised.overwrites, specialised.outputs
        planned = _plan(specialised, spec, engine, gpus, inputs).in_place
        new = {
            name: layout
            for name, layout in outputs.items()
            if name not in planned or layout.place != engine.launcher.place
        }
        super().__init__(replace(specialised, outputs=new), spec, engine, gpus, spare)
        #: By their positions.
        self._in_place = {overwrites[name]: layout for name, layout in outputs.items() if name not in new}
        self._pick_in_place = picker(list(self._in_place))
        #: Where those last were, if kernels could use them all there.
        self._usable: tuple[int, ...] = ()
        # These pick from the inputs, followed by the new tensors.
        positions = {name: position for position, name in enumerate(new, len(inputs))}
        # PyTorch copies a list in one launch only if its tensors have one dtype and one device.
        alike = defaultdict[object, list[str]](list)
        for name in filter(overwrites.__contains__, new):
            alike[new[name].torch_dtype, new[name].device].append(name)
        self._copied = [
            (picker([overwrites[name] for name in names]), picker([positions[name] for name in names]))
            for names in alike.values()
        ]
        self._pick_results = picker([{**positions, **overwrites}[name] for name in outputs])

    def run(self, weights: Sequence[torch.Tensor], others: Sequence[Any]) -> Sequence[torch.Tensor]:
        inputs = [*weights, *others]
        copies = self._copies_of_unusable(inputs)
        given = [copies.get(position, x) for position, x in enumerate(inputs)] if copies else inputs
        tensors = [*inputs, *super().run((), given)]
        for pick_targets, pick_sources in self._copied:
            torch._foreach_copy_(list(pick_targets(tensors)), list(pick_sources(tensors)))
        for position, copy in copies.items():
            inputs[position].copy_(copy)
        return self._pick_results(tensors)

    def _copies_of_unusable(self, inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
        """Of the inputs that kernels would overwrite, but that have gaps or are misaligned."""
        if (current := addresses(self._pick_in_place(inputs))) == self._usable:
            return {}
        readable = {at: layout.readable(inputs[at]) for at, layout in self._in_place.items()}
        copies = {at: x for at, x in readable.items() if x is not inputs[at]}
        self._usable = () if copies else current
        return copies


def _plan(
    specialised: Specialised, spec: Spec, engine: Engine, gpus: Sequence[torch.device], inputs: Sequence[Any]
) -> Plan:
    if workload := engine.loaded(spec):
        return workload.plan
    if streams.is_capturing(gpus):
        raise streams.first_call_error()
    read = set(spec.ranged.graph.inputs)
    layouts = {at: layout for at, layout in specialised.inputs.items() if input_name(at) in read}
    readable = {at: layout.readable(inputs[at]) for at, layout in layouts.items()}
    arrays = {input_name(at): runtime_array(x, layouts[at], engine.launcher) for at, x in readable.items()}
    with streams.in_order_with_current_stream(gpus):
        return engine.workload(spec, arrays).plan
