"""One stage's kernels, with memory of their own."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Kernel, Lifetime, Plan
from dynfuse.runtime.execution.faults import FaultFlags
from dynfuse.runtime.launcher import Buffer, Launcher, LoadedProgram

#: As a float this is NaN, so a value that no kernel wrote can't pass for a result.
POISON = 0xFF


class BoundStage:
    """Allocates whichever of the kernels' arguments it is not given: pooled slots, counters and flags."""

    def __init__(
        self,
        launcher: Launcher,
        plan: Plan,
        stage: Stage,
        kernels: Sequence[Kernel],
        programs: Mapping[str, LoadedProgram],
        given: Mapping[str, Buffer],
    ) -> None:
        self.kernels = kernels
        self.flags = FaultFlags(launcher, [each for each in kernels if each.fault_buffer not in given])
        self.buffers = {**self.flags.buffers, **given}
        self.launches = launcher.launch_list()
        #: For tests: memory that a run must write first is made to hold no plausible value.
        self.poisons = os.environ.get("DYNFUSE_POISON") == "1"
        self._launcher = launcher
        self._plan = plan
        self._slot_sizes = plan.slots[stage]
        self._slots: dict[int, Buffer] = {}
        #: By buffer, the kernels that take it, and as which argument.
        self._takers: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        for kernel in kernels:
            for position, name in enumerate(kernel.arguments):
                self._takers[name].append((kernel.name, position))
                if name not in self.buffers:
                    self.buffers[name] = self._allocate(name)
            written = [
                at for at, name in enumerate(kernel.arguments) if name in kernel.results + kernel.scratch
            ]
            program, arguments = programs[kernel.source], [self.buffers[name] for name in kernel.arguments]
            sizes = [each.dtype.numpy.type(each.value).tobytes() for each in kernel.sizes]
            self.launches.add(
                kernel.name, program, kernel.launches, arguments, written, kernel.makes_weights, sizes
            )

    def _allocate(self, name: str) -> Buffer:
        planned = self._plan.buffers[name]
        if planned.slot is not None:
            if planned.slot not in self._slots:
                self._slots[planned.slot] = self._launcher.allocate(self._slot_sizes[planned.slot])
            return self._slots[planned.slot]
        assert planned.lifetime is Lifetime.STATE, f"'{name}' has no memory"
        buffer = self._launcher.allocate(planned.tensor.nbytes)
        self._launcher.fill(buffer, 0, planned.tensor.nbytes)
        return buffer

    def replace(self, name: str, buffer: Buffer) -> None:
        if buffer is not self.buffers[name]:
            self.buffers[name] = buffer
            for kernel, position in self._takers[name]:
                self.launches.set_argument(kernel, position, buffer)

    def poison(self, names: Iterable[str], slots: bool = True) -> None:
        for name in names:
            self._launcher.fill(self.buffers[name], POISON, self._plan.buffers[name].tensor.nbytes)
        for slot, buffer in self._slots.items() if slots else ():
            self._launcher.fill(buffer, POISON, self._slot_sizes[slot])

    def read(self, name: str) -> Array:
        return self._launcher.download(self.buffers.get(name), self._plan.buffers[name].tensor)

    def profile(self, passes: int) -> dict[str, list[float]]:
        """Each kernel's microseconds in whole passes over the stage, after one pass to warm up."""
        return {name: samples[1:] for name, samples in self.launches.profile(passes + 1).items()}
