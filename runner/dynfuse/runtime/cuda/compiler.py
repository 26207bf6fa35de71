"""Programs as CUDA modules. dynfuse caches their PTX, and the driver the machine code that it makes of that.

The driver's linker would hand that code out, but makes it relocatable, and ResNet-50 three times as slow.
"""

from dataclasses import dataclass

from dynfuse.runtime.compilation import ptx_edits
from dynfuse.runtime.cuda.driver import Driver
from dynfuse.runtime.opencl.compiler import OpenClCompiler

_MAX_DYNAMIC_SHARED_BYTES = 8
_PREFERRED_CARVEOUT, _CARVEOUT_PERCENT = 9, 50


class Module:
    def __init__(self, driver: Driver, ptx: bytes) -> None:
        self._driver = driver
        self._handle = driver.create("cuModuleLoadData", ptx, action="assemble a program")
        driver.release_with(self, "cuModuleUnload", self._handle)
        #: Its kernels wait for their predecessors themselves, and so may be started early.
        self.awaits_predecessors = ptx_edits.executes(ptx, ptx_edits.AWAIT_PREDECESSORS)
        #: They let their successors start early, and have work of their own to do before they wait.
        self.starts_successors = ptx_edits.executes(ptx, ptx_edits.RELEASE_SUCCESSORS)
        self._dynamic_bytes = ptx_edits.dynamic_shared_bytes(ptx)

    def dynamic_shared_bytes(self, entry: str) -> int:
        """What each launch of this entry point must ask for."""
        return self._dynamic_bytes.get(entry, 0)

    def function(self, entry: str) -> int:
        arguments = self._handle, entry.encode()
        function = self._driver.create("cuModuleGetFunction", *arguments, action=f"find '{entry}'")
        if nbytes := self.dynamic_shared_bytes(entry):
            action = f"give a kernel {nbytes:,} bytes of local memory"
            self._driver.call(
                "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, nbytes, action=action
            )
        if self.starts_successors:
            # Kernels share a compute unit best if they agree on how much of its L1 cache is local memory.
            self._driver.call("cuFuncSetAttribute", function, _PREFERRED_CARVEOUT, _CARVEOUT_PERCENT)
        return function


@dataclass(frozen=True)
class CudaCompiler:
    opencl: OpenClCompiler
    driver: Driver
    may_overlap: bool
    gives_binaries = True

    @property
    def settings(self) -> tuple[str, ...]:
        return *self.opencl.settings, f"cuda, overlap={self.may_overlap}"

    def build(self, source: str) -> tuple[Module, bytes]:
        ptx = ptx_edits.for_cuda(self.opencl.ptx(source), source, self.may_overlap)
        return self.load(ptx), ptx

    def load(self, binary: bytes) -> Module:
        return Module(self.driver, binary)
