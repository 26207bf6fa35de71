"""Programs as CUDA modules: OpenCL's PTX, adapted, assembled by the driver, and cached."""

import ctypes
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from dynfuse.errors import DeviceError
from dynfuse.runtime.cache import DiskCache
from dynfuse.runtime.cuda.driver import Driver
from dynfuse.runtime.programs import PROGRAMS_IN_MEMORY, Programs, Progress
from dynfuse.runtime.workers import usable_cores

_PTX_INPUT = 1
_ERROR_LOG_OPTIONS = (5, 6)


def for_cuda(ptx: bytes, awaits_predecessors: bool) -> bytes:
    # OpenCL passes a launch's offsets in these registers, and ours are always zero.
    ptx = re.sub(rb"%envreg[0-5]\b", b"0", ptx.rstrip(b"\0"))
    if b"%envreg" in ptx:
        raise DeviceError("a kernel asks for the size of its launch, which only OpenCL supplies")
    # Only this target lets a kernel declare more than 48 KB of local memory.
    ptx = re.sub(rb"\.target\s+sm_90\b", b".target sm_90a", ptx)
    if awaits_predecessors:
        ptx = re.sub(rb"\.entry[^{]*\{", rb"\g<0>\ngriddepcontrol.wait;", ptx)
    return ptx


class Module:
    def __init__(self, driver: Driver, cubin: bytes) -> None:
        self._driver = driver
        self._handle = driver.create("cuModuleLoadData", cubin, action="load a program")
        driver.release_with(self, "cuModuleUnload", self._handle)

    def function(self, entry: str) -> int:
        return self._driver.create(
            "cuModuleGetFunction", self._handle, entry.encode(), action=f"find '{entry}'"
        )


class Modules:
    def __init__(self, driver: Driver, programs: Programs, awaits_predecessors: bool) -> None:
        self._driver = driver
        self._programs = programs
        self._awaits_predecessors = awaits_predecessors
        self._recent: OrderedDict[str, Module] = OrderedDict()
        self._disk = DiskCache("cubins", *programs.scope, str(awaits_predecessors))
        self._lock = threading.RLock()

    def get(self, source: str) -> Module:
        with self._lock:
            if failures := self.build_all([source]):
                raise failures[source]
            return self._recent[source]

    def build_all(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, DeviceError]:
        with self._lock:
            if not (missing := [source for source in dict.fromkeys(sources) if not self._recall(source)]):
                return {}
            cubins: dict[str, Future[bytes]] = {}
            with ThreadPoolExecutor(usable_cores()) as pool:
                failures = self._programs.compile_all(
                    missing,
                    lambda source, ptx: cubins.update({source: pool.submit(self._assembled, ptx)}),
                    progress,
                )
            for source, cubin in cubins.items():
                try:
                    self._keep(source, cubin.result())
                    self._disk.write(source, cubin.result())
                except DeviceError as error:
                    failures[source] = error
            return failures

    def _recall(self, source: str) -> bool:
        if source in self._recent:
            self._recent.move_to_end(source)
        elif cubin := self._disk.read(source):
            self._keep(source, cubin)
        return source in self._recent

    def _keep(self, source: str, cubin: bytes) -> None:
        self._recent[source] = Module(self._driver, cubin)
        if len(self._recent) > PROGRAMS_IN_MEMORY:
            self._recent.popitem(last=False)

    def _assembled(self, ptx: bytes) -> bytes:
        """Through the linker, which is the only part of the driver that hands its machine code out."""
        driver, text = self._driver, for_cuda(ptx, self._awaits_predecessors) + b"\0"
        log, cubin, size = ctypes.create_string_buffer(4096), ctypes.c_void_p(), ctypes.c_size_t()
        options = (ctypes.c_int * 2)(*_ERROR_LOG_OPTIONS)
        values = (ctypes.c_size_t * 2)(ctypes.addressof(log), len(log))
        linker = ctypes.c_size_t()
        driver.call("cuLinkCreate_v2", 2, options, values, ctypes.byref(linker))
        try:
            driver.call("cuLinkAddData_v2", linker, _PTX_INPUT, text, len(text), b"kernel", 0, None, None)
            driver.call("cuLinkComplete", linker, ctypes.byref(cubin), ctypes.byref(size))
            return ctypes.string_at(cubin, size.value)
        except DeviceError as error:
            raise DeviceError(f"{error.cause}\n{log.value.decode(errors='replace')}".strip()) from None
        finally:
            driver.call("cuLinkDestroy", linker)
