"""A part of an ATen graph that dynfuse runs, for whichever weights and shapes it is called with."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from dynfuse.torch.arrays import addresses
from dynfuse.torch.lowering import UnsupportedError
from dynfuse.torch.options import Options
from dynfuse.torch.partition import Refuse
from dynfuse.torch.segments.instance import Instance


class Segment:
    """Modules of one class share a graph. One `Instance` serves them all, unless their weights are frozen."""

    def __init__(self, module: fx.GraphModule, options: Options, refuse: Refuse) -> None:
        self._module, self._options, self._refuse = module, options, refuse
        #: By the addresses of their frozen weights.
        self._instances: dict[tuple[int, ...], Instance] = {}
        self._lock = threading.RLock()

    def run(self, weights: Sequence[torch.Tensor], others: Sequence[Any]) -> Sequence[torch.Tensor]:
        try:
            with self._lock:
                key = addresses(weights) if self._options.freeze else ()
                if (instance := self._instances.get(key)) is None:
                    instance = Instance(self._module.graph, weights, others, self._options)
                    self._instances[key] = instance
                    for weight in weights if key else ():  # Its address may be another tensor's next.
                        weakref.finalize(weight.untyped_storage(), _drop, weakref.ref(self), key)
                return instance.run(weights, others)
        except UnsupportedError as error:  # For these sizes, though not for those that were traced.
            self._refuse(error)
        return self._module(*weights, *others)  # type: ignore[no-any-return]


def _drop(owner: "weakref.ref[Segment]", key: tuple[int, ...]) -> None:
    if segment := owner():
        segment._instances.pop(key, None)
