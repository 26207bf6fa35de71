"""One stage's kernels, with memory of their own."""

import os
from collections.abc import Iterable, Mapping, Sequence

from cachetools import FIFOCache

from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Kernel, Lifetime, Plan
from dynfuse.runtime.execution.faults import FaultFlags
from dynfuse.runtime.execution.variables import with_headroom
from dynfuse.runtime.launcher import Buffer, Launcher, LoadedProgram

#: As a float this is NaN, so a value that no kernel wrote can't pass for a result.
POISON = 0xFF
#: The real sizes choose among the kernels' variants. The lists for so many such choices are kept.
_KEPT_LISTS = 16


class _Launches:
    """A list of launches, and the kernels as it was last told of them."""

    def __init__(
        self,
        launcher: Launcher,
        kernels: Sequence[Kernel],
        programs: Mapping[str, LoadedProgram],
        buffers: Mapping[str, Buffer],
    ) -> None:
        self.list, self._kernels = launcher.launch_list(), kernels
        #: By buffer, the kernels that take it, and as which argument.
        self._takers: dict[str, list[tuple[str, int]]] = {}
        for kernel in kernels:
            for position, name in enumerate(kernel.arguments):
                self._takers.setdefault(name, []).append((kernel.name, position))
            written = [
                at for at, name in enumerate(kernel.arguments) if name in kernel.results + kernel.scratch
            ]
            self.list.add(
                kernel.name,
                programs[kernel.source],
                kernel.launches,
                [buffers[name] for name in kernel.arguments],
                written,
                kernel.makes_weights,
                _scalars(kernel),
            )

    def resize(self, kernels: Sequence[Kernel]) -> None:
        for old, new in zip(self._kernels, kernels, strict=True):
            if (old.launches, old.sizes) != (new.launches, new.sizes):
                self.list.resize(new.name, new.launches, len(new.arguments), _scalars(new))
        self._kernels = kernels

    def replace(self, name: str, buffer: Buffer) -> None:
        for kernel, position in self._takers.get(name, ()):
            self.list.set_argument(kernel, position, buffer)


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
        self.flags = FaultFlags(launcher, [each for each in kernels if each.fault_buffer not in given])
        self.buffers = {**self.flags.buffers, **given}
        #: For tests: memory that a run must write first is made to hold no plausible value.
        self.poisons = os.environ.get("DYNFUSE_POISON") == "1"
        self._launcher, self._programs = launcher, programs
        self._plan = plan
        self._stage, self._slot_sizes = stage, list(plan.slots[stage])
        #: Of the counters that it has allocated.
        self._counter_sizes: dict[str, int] = {}
        self._slots: dict[int, Buffer] = {}
        #: The buffers that it has allocated.
        self._own: list[str] = []
        self._lists = FIFOCache[tuple[str, ...], _Launches](_KEPT_LISTS)
        self._use(kernels)

    def _use(self, kernels: Sequence[Kernel]) -> None:
        if known := self._lists.get(sources := tuple(kernel.source for kernel in kernels)):
            known.resize(kernels)
        else:
            for name in (name for kernel in kernels for name in kernel.arguments if name not in self.buffers):
                self.buffers[name] = self._allocate(name)
                self._own.append(name)
            self._lists[sources] = _Launches(self._launcher, kernels, self._programs, self.buffers)
        self.kernels, self.launches = kernels, self._lists[sources].list

    def _allocate(self, name: str) -> Buffer:
        planned = self._plan.buffers[name]
        if planned.slot is not None:
            if planned.slot not in self._slots:
                self._slots[planned.slot] = self._launcher.allocate(self._slot_sizes[planned.slot])
            return self._slots[planned.slot]
        assert planned.lifetime is Lifetime.STATE, f"'{name}' has no memory"
        nbytes = self._counter_sizes.setdefault(name, planned.tensor.nbytes)
        buffer = self._launcher.allocate(nbytes)
        self._launcher.fill(buffer, 0, nbytes)
        return buffer

    def resize(self, plan: Plan) -> bool:
        """For the same kernels at other sizes. False, with nothing changed, if a launch comes or goes."""
        kernels = plan.stage_kernels(self._stage)
        if _empty_launches(kernels) != _empty_launches(self.kernels):
            return False
        self._plan = plan
        outgrown = [
            name for name, size in self._counter_sizes.items() if plan.buffers[name].tensor.nbytes > size
        ]
        self._counter_sizes |= {name: with_headroom(plan.buffers[name].tensor.nbytes) for name in outgrown}
        for slot, nbytes in enumerate(plan.slots[self._stage]):
            if nbytes > self._slot_sizes[slot]:
                self._slot_sizes[slot] = with_headroom(nbytes)
                self._slots.pop(slot, None)
                outgrown += (name for name in self._own if plan.buffers[name].slot == slot)
        self.buffers |= dict.fromkeys(outgrown)  # So that the old memory and the new are not both held.
        for name in outgrown:
            self.replace(name, self._allocate(name))
        self._use(kernels)
        return True

    def replace(self, name: str, buffer: Buffer) -> None:
        if buffer is not self.buffers[name]:
            self.buffers[name] = buffer
            for launches in self._lists.values():
                launches.replace(name, buffer)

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


def _scalars(kernel: Kernel) -> list[bytes]:
    return [each.dtype.numpy.type(each.value).tobytes() for each in kernel.sizes]


def _empty_launches(kernels: Sequence[Kernel]) -> list[tuple[str, str]]:
    return [(kernel.name, each.entry) for kernel in kernels for each in kernel.launches if not each.groups]
