"""An open device: its context, programs and launchers, and the targets that it can run."""

import re
import threading
import warnings
from functools import cached_property

from dynfuse.errors import DeviceError, DynfuseError
from dynfuse.plan.model import Plan
from dynfuse.runtime.compilation.cache import DiskCache
from dynfuse.runtime.compilation.programs import Programs
from dynfuse.runtime.cuda.launcher import CudaLauncher
from dynfuse.runtime.devices import capacity
from dynfuse.runtime.devices.discovery import (
    INTEL_OPTIONS,
    NO_GLOBAL_ANALYSES,
    NO_SCALAR_TO_VECTOR,
    DeviceInfo,
)
from dynfuse.runtime.devices.probes import self_checks
from dynfuse.runtime.devices.probes.prober import Prober
from dynfuse.runtime.dlpack import HOST
from dynfuse.runtime.failures import reporting
from dynfuse.runtime.launcher import Launcher, LauncherName, read_launcher
from dynfuse.runtime.opencl.compiler import OpenClCompiler
from dynfuse.runtime.opencl.launcher import OpenClLauncher
from dynfuse.target import HOPPER_LOCAL_BYTES, ByteDot, Target, TargetName, Workaround

_PINNED_CHUNK_BYTES = 4 << 20
_MOST_WORK_ITEMS = 1024
#: CPU runtimes report megabytes of local memory, where GPU schedules should see what a GPU would offer.
_MOST_PORTABLE_LOCAL_BYTES = 64 << 10
_LLVMPIPE_LIMIT = "llvmpipe silently ends a work-item's loops after 65,535 turns in all"
_DOT_EXTENSION = "cl_khr_integer_dot_product"
_INTEL_FAULT = "this OpenCL runtime miscompiles {}; set {}={} before it is loaded"


class Device:
    """Made by `open_device`, and only once a kernel has given a known answer on it."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.name = info.name
        self.type = info.type
        self.platform = info.platform
        self.driver = info.driver
        self.memory = info.memory
        #: Why a better device, target or launcher is not in use, for the report.
        self.notes: list[str] = [_LLVMPIPE_LIMIT] if info.is_llvmpipe else []
        self._problems: dict[TargetName, str | None] = {}
        self._local_bytes: dict[LauncherName, int] = {}
        self._verified = DiskCache("self-checks", info.identity)
        with reporting("open"):
            # PoCL has its own cache, and compiles every kernel once more when it is asked for a binary.
            self.compiler = OpenClCompiler(info.address, info.build_options, gives_binaries=not info.is_pocl)
            self.context = self.compiler.context
            chunk_bytes = _PINNED_CHUNK_BYTES if info.type == "gpu" else None
            self.opencl = OpenClLauncher(self.context, Programs(info, self.compiler), chunk_bytes)
        self.prober = Prober(self.opencl)
        self._cuda: CudaLauncher | DeviceError | None = None
        self._lock = threading.Lock()
        self.check_health()
        if self._has_cpu_target and self_checks.works_in_host_memory(self.opencl):
            self.opencl.place = HOST
        if info.is_intel_cpu and not self_checks.inverts_a_maximum(self.prober):
            self._warn(_INTEL_FAULT.format("some integer arithmetic", INTEL_OPTIONS, NO_SCALAR_TO_VECTOR))

    def _warn(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            warnings.warn(note, stacklevel=1)

    def check_health(self) -> None:
        """Raise a DeviceError unless a small kernel gives its known answer."""
        self_checks.check_arithmetic(self.prober)
        if isinstance(self._cuda, CudaLauncher):
            self_checks.check_arithmetic(Prober(self._cuda))

    def launcher(self, name: LauncherName | None = None) -> Launcher:
        """The one that is named here or in the environment, or else CUDA's where it works."""
        name = name or read_launcher(None)
        if name is LauncherName.OPENCL or not (name or self.info.compute_capability):
            return self.opencl
        with self._lock:
            if self._cuda is None:
                self._cuda = self._checked_cuda()
        if isinstance(self._cuda, CudaLauncher):
            return self._cuda
        if name:
            raise DeviceError(f"the launcher cuda can't be used: {self._cuda.cause}")
        self._warn(f"the launcher cuda is not used, so each kernel costs a launch: {self._cuda.cause}")
        return self.opencl

    def _checked_cuda(self) -> CudaLauncher | DeviceError:
        try:
            launcher = CudaLauncher(self.info, self.compiler)
            self_checks.check_order(Prober(launcher))
        except DynfuseError as error:
            return DeviceError(error.cause)
        return launcher

    def check_fits(self, plan: Plan, launcher: Launcher) -> None:
        """Refuse a plan that this device can't hold, before anything is allocated for it."""
        capacity.check_memory(plan, self.info, self.memory, launcher.largest_allocation)
        capacity.check_types(plan, self.info)

    def target(self, name: TargetName | None = None, launcher: LauncherName | None = None) -> Target:
        """This device's abilities under the named schedule, or under the best one that works on it.

        The launcher that will run the plan, chosen as by `launcher`, decides how much local memory there is.
        """
        if name is None:
            if self._has_cpu_target:
                return self.target(TargetName.CPU)
            working = (offered for offered in self._offered if self._problem(offered) is None)
            return self.target(next(working, TargetName.PORTABLE), launcher)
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
            local_memory=self._local_memory(self.launcher(launcher))
            if native
            else min(handle.local_mem_size, _MOST_PORTABLE_LOCAL_BYTES),
            max_arguments=min(handle.max_parameter_size // 8, Target.max_arguments),
            native_floats=max(handle.native_vector_width_float, 4)
            if self.type == "cpu"
            else Target.native_floats,
            cache_bytes=self.info.last_cache_bytes or Target.cache_bytes,
            emulated=name is TargetName.MMA and not native,
            has_fast_fma=self.info.has_fast_fma,
            half_conversion=self.info.half_conversion,
            byte_dot=ByteDot.ARITHMETIC if name is TargetName.CPU else self._byte_dot,
            workarounds=self._workarounds(name),
            capability=self.info.compute_capability or Target.capability,
            driver=int(major[0]) if native and (major := re.match(r"\d+", self.driver)) else Target.driver,
        )

    @cached_property
    def _byte_dot(self) -> ByteDot:
        if (self.info.compute_capability or (0, 0)) >= (6, 1):
            return ByteDot.PTX
        if _DOT_EXTENSION not in self.info.handle.extensions:
            return ByteDot.ARITHMETIC
        if self._verified.read(_DOT_EXTENSION) is None:
            try:
                self_checks.check_byte_dot(self.prober)
            except DeviceError as error:
                self.notes.append(f"{_DOT_EXTENSION} failed its self-check and is not used: {error.cause}")
                return ByteDot.ARITHMETIC
            self._verified.write(_DOT_EXTENSION, b"passed")
        return ByteDot.EXTENSION

    def _workarounds(self, name: TargetName) -> Workaround:
        if self.info.is_intel_cpu:
            always = Workaround.NO_VECTORIZER | Workaround.CAST_TO_HALF
            return always if name is TargetName.CPU else always | self._intel_barrier_workarounds
        if self.platform in ("rusticl", "Clover"):
            return Workaround.HIDE_ZERO | Workaround.HIDE_WIDENING | Workaround.HIDE_BYTES
        return Workaround.NONE

    @cached_property
    def _intel_barrier_workarounds(self) -> Workaround:
        """Warns, once, of the fault that has none."""
        if not self_checks.stores_through_a_local_pointer(self.prober):
            self._warn(_INTEL_FAULT.format("some kernels with barriers", INTEL_OPTIONS, NO_GLOBAL_ANALYSES))
        return Workaround.HIDE_NEGATION

    @property
    def _has_cpu_target(self) -> bool:
        return self.type == "cpu" and not self.info.is_llvmpipe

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

    def _local_memory(self, launcher: Launcher) -> int:
        """NVIDIA's OpenCL reports 48 KB, but its cards have more. A size is used once a kernel has used it.

        CUDA offers the rest as dynamic shared memory. OpenCL does not, yet an H100 lets a kernel declare it.
        """
        key = f"local memory under {launcher.name}"
        if known := self._local_bytes.get(launcher.name) or int(self._verified.read(key) or 0):
            return known
        if isinstance(launcher, CudaLauncher):
            sizes = [min(launcher.most_local_bytes, HOPPER_LOCAL_BYTES)]
        else:
            sizes = self_checks.likely_local_memory(self.info.compute_capability or (0, 0))
        for size in sizes:
            try:
                self_checks.check_local_memory(Prober(launcher), size)
            except DeviceError as error:
                self.notes.append(f"kernels can't use {size >> 10} KB of {key}: {error.cause}")
                continue
            self._verified.write(key, str(size).encode())
            return self._local_bytes.setdefault(launcher.name, size)
        return self._local_bytes.setdefault(launcher.name, self.info.handle.local_mem_size)
