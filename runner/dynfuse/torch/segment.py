"""A part of an ATen graph that dynfuse runs, for whichever weights and shapes it is called with."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from dynfuse.torch.instance import Instance
from dynfuse.torch.lowering import UnsupportedError
from dynfuse.torch.options import Options
from dynfuse.torch.partition import Refuse, picker
from dynfuse.torch.weights import Watcher

#: A weight that changes again within this many calls is no constant, and is an input from then on.
_FEW_CALLS = 8


@dataclass(frozen=True)
class _Prepared:
    instance: Instance
    watcher: Watcher
    #: Their callbacks drop this entry along with any of its weights, or their memory.
    references: Sequence[object]


class Segment:
    """Modules of one class share a graph, so it keeps an `Instance` for each set of weights."""

    def __init__(self, module: fx.GraphModule, weights: int, options: Options, refuse: Refuse) -> None:
        """The first so many of its inputs are `weights`."""
        self._module, self._options, self._refuse = module, options, refuse
        #: The positions of the inputs that are taken for constants.
        self._constants = list(range(weights))
        self._take_constants = picker(self._constants)
        #: By the identities of the weights.
        self._prepared: dict[tuple[int, ...], _Prepared] = {}
        self._calls = 0
        #: By position, the call in which each weight was last found changed.
        self._changed_in: dict[int, int] = {}
        #: The positions of those that have changed or died since.
        self._dropped: list[int] = []
        self._lock = threading.RLock()

    def run(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        try:
            with self._lock:
                self._calls += 1
                weights = self._take_constants(inputs)
                if (results := self._run_only_instance(inputs, weights)) is not None:
                    return results
                return (self._unchanged_instance(weights) or self._new_instance(inputs)).run(inputs)
        except UnsupportedError as error:  # For these sizes, though not for those that were traced.
            self._refuse(error)
        return self._module(*inputs)  # type: ignore[no-any-return]

    def _run_only_instance(
        self, inputs: Sequence[Any], weights: Sequence[torch.Tensor]
    ) -> list[torch.Tensor] | None:
        """None unless there is one instance, and it was made from these weights as they are now."""
        # At batch 1 the host sets the pace, and with one module there is no need to look up which it is.
        match list(self._prepared.values()):
            case [only] if only.watcher.are_in_place(weights):
                # The GPU works while the host looks for writes. If there were any, that work is dropped.
                finish = only.instance.start(inputs)
                if only.watcher.are_unwritten(weights) or self._unchanged_instance(weights) is only.instance:
                    return finish()
        return None

    def _unchanged_instance(self, weights: Sequence[torch.Tensor]) -> Instance | None:
        key = tuple(map(id, weights))
        if prepared := self._prepared.get(key):
            changed = prepared.watcher.changed(weights)
            if not changed:
                return prepared.instance
            del self._prepared[key]
            self._dropped += (self._constants[index] for index in changed)
        return None

    def _new_instance(self, inputs: Sequence[Any]) -> Instance:
        self._note_changes()
        weights = self._take_constants(inputs)
        key = tuple(map(id, weights))
        watcher = Watcher(weights, [position in self._changed_in for position in self._constants])
        instance = Instance(self._module.graph, inputs, self._constants, self._options)
        references = [
            weakref.ref(each, partial(_drop, weakref.ref(self), key, position))
            for position, weight in zip(self._constants, weights, strict=True)
            for each in (weight, weight.untyped_storage())
        ]
        self._prepared[key] = _Prepared(instance, watcher, references)
        return instance

    def _note_changes(self) -> None:
        changed, self._dropped = set(self._dropped), []
        recent = {each for each, call in self._changed_in.items() if self._calls - call <= _FEW_CALLS}
        self._changed_in |= dict.fromkeys(changed, self._calls)
        if restless := changed & recent:
            self._constants = [position for position in self._constants if position not in restless]
            self._take_constants = picker(self._constants)
            self._prepared.clear()


def _drop(owner: "weakref.ref[Segment]", key: tuple[int, ...], position: int, _: object) -> None:
    if segment := owner():
        segment._prepared.pop(key, None)
        segment._dropped.append(position)
