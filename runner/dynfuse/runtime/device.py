"""An open device: its context, queues and programs, and the targets that it can run."""

from collections.abc import Iterable
from functools import cached_property

import pyopencl as cl

from dynfuse.errors import DeviceError
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Plan
from dynfuse.runtime import limits, self_checks
from dynfuse.runtime.arrays import DeviceArray
from dynfuse.runtime.cache import DiskCache
from dynfuse.runtime.discovery import DeviceInfo
from dynfuse.runtime.failures import reporting
from dynfuse.runtime.memory import Memory
from dynfuse.runtime.probe import Prober
from dynfuse.runtime.programs import Programs, Progress
from dynfuse.target import Target, TargetName, Workaround

_PINNED_CHUNK_BYTES = 4 << 20
_MOST_WORK_ITEMS = 1024
#: CPU runtimes report megabytes of local memory, where GPU schedules should see what a GPU would offer.
_MOST_PORTABLE_LOCAL_BYTES = 64 << 10
_LLVMPIPE_LIMIT = "llvmpipe silently ends a work-item's loops after 65,535 turns in all"


class Device:
    """Made by `open_device`, and only once a kernel has given a known answer on it."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.name = info.name
        self.type = info.type
        self.platform = info.platform
        self.driver = info.driver
        self.memory = info.memory
        #: Why a better device or target is not in use, for the report.
        self.notes: list[str] = [_LLVMPIPE_LIMIT] if info.is_llvmpipe else []
        self._problems: dict[TargetName, str | None] = {}
        self._verified = DiskCache("self-checks", info.identity)
        with reporting("open"):
            self.context = cl.Context([info.handle])
            #: Never profiles, which would double the cost of a launch.
            self.queue = cl.CommandQueue(self.context)
            self.profiling_queue = cl.CommandQueue(
                self.context, properties=cl.command_queue_properties.PROFILING_ENABLE
            )
            self.programs = Programs(info, self.context)
        self.buffers = Memory(self.context, self.queue, _PINNED_CHUNK_BYTES if info.type == "gpu" else None)
        self.prober = Prober(self.programs, self.buffers, self.queue)
        self.check_health()

    def check_health(self) -> None:
        """Raise a DeviceError unless a small kernel gives its known answer."""
        self_checks.check_arithmetic(self.prober)

    def build_all(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, DeviceError]:
        """Build programs ahead of their use, in parallel. Returns the failures by source."""
        return self.programs.build_all(sources, progress)

    def to_device(self, array: Array) -> DeviceArray:
        """A copy that any number of bindings can use in place."""
        data = self.buffers.upload(array) if array.size else None
        return DeviceArray(self.queue, array.shape, array.dtype, data=data)

    def wait(self) -> None:
        with reporting("finish its work"):
            self.queue.finish()

    def check_fits(self, plan: Plan) -> None:
        """Refuse a plan that this device can't hold, before anything is allocated for it."""
        limits.check_memory(plan, self.info, self.memory)
        limits.check_types(plan, self.info)

    def target(self, name: TargetName | None = None) -> Target:
        """This device's abilities under the named schedule, or under the best one that works on it."""
        if name is None:
            if self.type == "cpu" and not self.info.is_llvmpipe:
                return self.target(TargetName.CPU)
            working = (offered for offered in self._offered if self._problem(offered) is None)
            return self.target(next(working, TargetName.PORTABLE))
        if name is TargetName.WGMMA and name not in self._offered:
            raise DeviceError(
                f"the target wgmma needs an NVIDIA GPU of compute capability 9.0, such as the H100, "
                f"and {self.name} is not one; use mma or portable"
            )
        if name is TargetName.CPU and self.info.is_llvmpipe:
            raise DeviceError(f"the target cpu has long loops, and {_LLVMPIPE_LIMIT}; use portable")
        native = name in self._offered
        if native and (problem := self._problem(name)):
            raise DeviceError(problem)
        handle = self.info.handle
        work_items = min(handle.max_work_group_size, handle.max_work_item_sizes[0], _MOST_WORK_ITEMS)
        return Target(
            name,
            compute_units=self.info.compute_units,
            max_work_group=work_items,
            local_memory=self._declarable_bytes
            if native
            else min(handle.local_mem_size, _MOST_PORTABLE_LOCAL_BYTES),
            max_arguments=min(handle.max_parameter_size // 8, Target.max_arguments),
            native_floats=max(handle.native_vector_width_float, 4)
            if self.type == "cpu"
            else Target.native_floats,
            emulated=name is TargetName.MMA and not native,
            has_fast_fma=self.info.has_fast_fma,
            half_conversion=self.info.half_conversion,
            workarounds=self._workarounds(name),
        )

    def _workarounds(self, name: TargetName) -> Workaround:
        if self.type == "cpu" and self.platform.startswith("Intel"):
            has_barriers = name is not TargetName.CPU
            return Workaround.NO_VECTORIZER | (Workaround.HIDE_NEGATION if has_barriers else Workaround.NONE)
        return Workaround.HIDE_ZERO if self.platform in ("rusticl", "Clover") else Workaround.NONE

    @property
    def _offered(self) -> tuple[TargetName, ...]:
        """The tensor-core targets that the hardware should have, the best first."""
        capability = self.info.compute_capability or (0, 0)
        if capability == (9, 0):
            return TargetName.WGMMA, TargetName.MMA
        return (TargetName.MMA,) if capability >= (8, 0) else ()

    def _problem(self, name: TargetName) -> str | None:
        """Why a tensor-core target can't be used. A failure may not last, so only a pass is kept on disk."""
        if name not in self._problems and self._verified.read(name) is None:
            try:
                self_checks.check_product(self.prober, name)
                self._verified.write(name, b"passed")
            except DeviceError as error:
                self.notes.append(f"the target {name} failed its self-check and is not used: {error.cause}")
                self._problems[name] = self.notes[-1]
        return self._problems.setdefault(name, None)

    @cached_property
    def _declarable_bytes(self) -> int:
        """NVIDIA's driver reports 48 KB of local memory, yet on an H100 a kernel may declare all there is.

        Nothing promises that, and `ptxas` refuses it but for targets such as sm_90a, so each card is tried.
        """
        if known := self._verified.read("local memory"):
            return int(known)
        for size in self_checks.likely_local_memory(self.info.compute_capability or (0, 0)):
            try:
                self_checks.check_local_memory(self.prober, size)
            except DeviceError as error:
                self.notes.append(f"kernels can't use {size >> 10} KB of local memory: {error.cause}")
                continue
            self._verified.write("local memory", str(size).encode())
            return size
        return self.info.handle.local_mem_size
