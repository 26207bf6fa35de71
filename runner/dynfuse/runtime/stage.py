"""One stage's kernels, with memory of their own."""

import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyopencl as cl

from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Kernel, Lifetime, Plan
from dynfuse.runtime.compiler import Program
from dynfuse.runtime.device import Device
from dynfuse.runtime.launches import LaunchList
from dynfuse.runtime.memory import POISON


class BoundStage:
    """Allocates whichever of the kernels' arguments it is not given: pooled slots, and zeroed state."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        stage: Stage,
        kernels: Sequence[Kernel],
        programs: Mapping[str, Program],
        given: Mapping[str, cl.Buffer],
    ) -> None:
        self.kernels = kernels
        self.buffers = dict(given)
        self.launches = LaunchList(device.queue)
        #: For tests: memory that a run must write first is made to hold no plausible value.
        self.poisons = os.environ.get("DYNFUSE_POISON") == "1"
        self._memory = device.buffers
        self._plan = plan
        self._slots: dict[int, cl.Buffer] = {}
        for kernel in kernels:
            for name in kernel.arguments:
                if name not in self.buffers:
                    self.buffers[name] = self._allocate(name, plan.slots[stage])
            self.launches.add(kernel.name, programs[kernel.source], kernel.launches, self._arguments(kernel))

    def _allocate(self, name: str, slot_sizes: Sequence[int]) -> cl.Buffer:
        planned = self._plan.buffers[name]
        if planned.slot is not None:
            if planned.slot not in self._slots:
                self._slots[planned.slot] = self._memory.allocate(slot_sizes[planned.slot])
            return self._slots[planned.slot]
        assert planned.lifetime is Lifetime.STATE, f"'{name}' has no memory"
        buffer = self._memory.allocate(planned.tensor.nbytes)
        self._memory.fill(buffer, 0, planned.tensor.nbytes)
        return buffer

    def _arguments(self, kernel: Kernel) -> list[cl.Buffer]:
        return [self.buffers[name] for name in kernel.arguments]

    def replace(self, name: str, buffer: cl.Buffer) -> None:
        self.buffers[name] = buffer
        for kernel in self.kernels:
            if name in kernel.arguments:
                self.launches.set_arguments(kernel.name, self._arguments(kernel))

    def poison(self, names: Iterable[str], slots: bool = True) -> None:
        for name in names:
            self._memory.fill(self.buffers[name], POISON, self._plan.buffers[name].tensor.nbytes)
        for slot in self._slots.values() if slots else ():
            self._memory.fill(slot, POISON, slot.size)

    def read(self, name: str) -> Array:
        tensor = self._plan.buffers[name].tensor
        array = np.empty(tensor.shape, tensor.dtype.numpy)
        return self._memory.read(self.buffers[name], array) if array.size else array

    def collect_faults(self) -> list[str]:
        """The faults that kernels have flagged since the last call."""
        faults: list[str] = []
        for kernel in self.kernels:
            if kernel.fault_buffer is None:
                continue
            flags = self.read(kernel.fault_buffer)
            if flags.any():
                faults += (kernel.faults[position] for position in np.flatnonzero(flags))
                self._memory.fill(self.buffers[kernel.fault_buffer], 0, flags.nbytes)
        return faults
