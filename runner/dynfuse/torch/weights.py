"""Notices when a module's weights change, since the prepare stage has packed them.

A tensor's version counter misses writes through `.data`. Copy-on-write memory does not: PyTorch ends that
state when anything asks for a pointer to write through. So each weight is marked copy-on-write, with no other
owner and hence never a copy, and the mark serves as a dirty bit. Memory that PyTorch shares with others, such
as NumPy or a mapped file, can't be marked, and is compared with a snapshot.

CUDA's kernels for lists of tensors write through a pointer for reading, and so leave the mark. The version
counter sees `_foreach` operators, and a hook sees fused optimisers, which don't advance it.
"""

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from dynfuse.torch.arrays import Layout, address
from dynfuse.torch.tensors import is_dense

_internal: Any = torch._C
_numbers = itertools.count(1)
#: By storage, the number of its latest marking, since one watcher may renew a mark that another set.
_markings: Any = WeakIdKeyDictionary()
_latest_marking = 0
_version = attrgetter("_version")


def _unmark_parameters(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():  # A compiled step advances the version counters.
        return
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if _internal._has_storage(parameter) and _internal._is_cow_tensor(parameter):
            parameter.data_ptr()


register_optimizer_step_post_hook(_unmark_parameters)


def _marking(tensor: torch.Tensor) -> int | None:
    """The same number for as long as nothing may have written the tensor. None if there is no telling."""
    global _latest_marking
    storage = tensor.untyped_storage()
    if not (_internal._is_cow_tensor(tensor) and storage in _markings):
        if not storage.resizable():  # As it stays once NumPy has seen it.
            return None
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # It is pinned or shared.
            return None
        _markings[storage] = _latest_marking = next(_numbers)
    return int(_markings[storage])


def _state(tensor: torch.Tensor) -> object:
    """It stays the same for as long as the values do. None if there is no telling."""
    marking = _marking(tensor)
    return marking and (marking, None if tensor.is_inference() else tensor._version)


def _bytes(tensor: torch.Tensor) -> memoryview:
    layout = Layout.of(tensor)
    return np.asarray(layout.array(layout.readable(tensor))).reshape(-1).view(np.uint8).data


class Watcher:
    """For the weights of one module. It holds none of them."""

    def __init__(self, weights: Sequence[torch.Tensor], suspected: Sequence[bool]) -> None:
        """A weight that is `suspected` of false alarms gets a snapshot too."""
        self._states = list(map(_state, weights))
        self._addresses = list(map(address, weights))
        self._snapshots = [
            bytearray(_bytes(weight)) if is_suspected or state is None else None
            for weight, state, is_suspected in zip(weights, self._states, suspected, strict=True)
        ]
        #: Those that could be given another part of the same memory.
        self._movable = [
            at for at, x in enumerate(weights) if x.untyped_storage().nbytes() > x.nbytes or not is_dense(x)
        ]
        self._has_version = [not weight.is_inference() for weight in weights]
        self._last_places, self._last_writes = self._places(weights), self._writes(weights)

    def are_in_place(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether these lie in the watched memory."""
        return self._places(weights) == self._last_places

    def are_unwritten(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether surely nothing has written them since the last look."""
        return self._writes(weights) == self._last_writes and all(map(_internal._is_cow_tensor, weights))

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The positions of those that may differ from what they were at first."""
        if self.are_in_place(weights) and self.are_unwritten(weights):
            return []
        changed = []
        for position, (weight, snapshot) in enumerate(zip(weights, self._snapshots, strict=True)):
            before, self._states[position] = self._states[position], _state(weight)
            is_clean = before is not None and before == self._states[position]
            has_moved = address(weight) != self._addresses[position]
            if has_moved or not (is_clean or (snapshot is not None and snapshot == _bytes(weight))):
                changed.append(position)
        self._last_places, self._last_writes = self._places(weights), self._writes(weights)
        return changed

    # These two are quick enough for each call: for most weights, no Python code runs.

    def _places(self, weights: Sequence[torch.Tensor]) -> object:
        offsets = [weights[position].storage_offset() for position in self._movable]
        return offsets, list(map(_internal._data_address, weights))

    def _writes(self, weights: Sequence[torch.Tensor]) -> object:
        return _latest_marking, list(map(_version, itertools.compress(weights, self._has_version)))
