"""Memory in CUDA's primary context, where other libraries' arrays can be used in place."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np

from dynfuse.errors import DeviceError, SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.runtime.arrays import OpenClArray
from dynfuse.runtime.compilation.programs import Programs, Progress
from dynfuse.runtime.cuda.compiler import CudaCompiler, Module
from dynfuse.runtime.cuda.driver import STREAM, find_ordinal, open_driver
from dynfuse.runtime.cuda.graphs import CudaLaunchList
from dynfuse.runtime.devices.discovery import DeviceInfo
from dynfuse.runtime.dlpack import DeviceType, DLPackArray, Place
from dynfuse.runtime.launcher import Launcher, LauncherName, Loan
from dynfuse.runtime.opencl.compiler import OpenClCompiler
from dynfuse.target import Target

#: In bytes: the widest access of any NVIDIA GPU.
_ALIGNMENT = 32
#: CUDA 12.3, whose graphs have programmatic edges.
_OVERLAPPING_DRIVER = 12030


@dataclass(eq=False)
class CudaBuffer:
    address: int
    #: Keeps alive memory that another library allocated.
    owner: object = None


class CudaLauncher(Launcher):
    name = LauncherName.CUDA
    alignment = _ALIGNMENT
    place: Place

    def __init__(self, info: DeviceInfo, compiler: OpenClCompiler) -> None:
        if not info.compute_capability:
            raise DeviceError(f"{info.name} is not a GPU under NVIDIA's own driver")
        self._driver = open_driver(find_ordinal(info.uuid))
        self.largest_allocation = info.memory
        self.most_local_bytes = self._driver.most_shared_bytes
        self.place = DeviceType.CUDA, self._driver.ordinal
        may_overlap = info.compute_capability >= (9, 0) and self._driver.version >= _OVERLAPPING_DRIVER
        self._programs = Programs(info, CudaCompiler(compiler, self._driver, may_overlap))
        self._stream = STREAM
        self._allocate_for_capture: Callable[[int], CudaBuffer] | None = None

    def capturing(self, stream: int, allocate: Callable[[int], CudaBuffer], kept: object) -> "CudaLauncher":
        """One whose fills, copies and launches join the graph that the caller is capturing on `stream`.

        `allocate` must reserve memory for that graph, which also keeps `kept` alive.
        """
        self._driver.keep_for_capture(stream, kept)
        launcher = copy(self)
        launcher._stream, launcher._allocate_for_capture = stream, allocate
        return launcher

    def allocate(self, nbytes: int) -> CudaBuffer:
        if self._allocate_for_capture:
            return self._allocate_for_capture(nbytes)
        buffer = CudaBuffer(self._driver.create("cuMemAlloc_v2", nbytes, action=f"allocate {nbytes:,} bytes"))
        self._driver.release_with(buffer, "cuMemFree_v2", buffer.address)
        return buffer

    def at(self, address: int, nbytes: int) -> CudaBuffer:
        return CudaBuffer(address)

    def part(self, buffer: CudaBuffer, offset: int, nbytes: int) -> CudaBuffer:
        return CudaBuffer(buffer.address + offset)

    def fill(self, buffer: CudaBuffer, byte: int, nbytes: int) -> None:
        self._driver.call(
            "cuMemsetD8Async", buffer.address, byte, nbytes, self._stream, action="fill a buffer"
        )

    def copy(
        self,
        destination: CudaBuffer,
        source: CudaBuffer,
        nbytes: int,
        offset: int = 0,
        source_offset: int = 0,
    ) -> None:
        addresses = destination.address + offset, source.address + source_offset
        self._driver.call("cuMemcpyDtoDAsync_v2", *addresses, nbytes, self._stream, action="copy a buffer")

    def write(self, buffer: CudaBuffer, array: Array) -> None:
        self._driver.write(buffer.address, np.ascontiguousarray(array))

    def write_beside(self, buffer: CudaBuffer, array: Array, offset: int = 0) -> None:
        self._driver.write_beside(buffer.address + offset, np.ascontiguousarray(array))

    def read(self, buffer: CudaBuffer, array: Array, offset: int = 0) -> Array:
        return self._driver.read(buffer.address + offset, array)

    def wait(self) -> None:
        self._driver.wait()

    def expecting_builds(self) -> AbstractContextManager[None]:
        return self._programs.expecting_builds()

    def build_all(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, DeviceError]:
        return self._programs.build_all(sources, progress)

    def load(self, source: str) -> Module:
        return self._programs.get(source)

    def launch_list(self) -> CudaLaunchList:
        return CudaLaunchList(self._driver, self._stream)

    def as_array(self, buffer: CudaBuffer | None, tensor: Tensor) -> DLPackArray:
        return DLPackArray(
            buffer.address if buffer else 0, tensor.shape, tensor.dtype.numpy, self.place, buffer
        )

    def can_borrow(self, array: object) -> bool:
        if isinstance(array, OpenClArray):
            raise SpecError("a pyopencl array needs the opencl launcher, and this binding must use cuda")
        return isinstance(array, DLPackArray) and array.device == self.place and array.is_contiguous

    def borrow(self, array: DLPackArray, tensor: Tensor, is_written: bool, target: Target) -> Loan:
        """Kernels access whole vectors, so an array that starts inside one is copied in each run."""
        theirs = CudaBuffer(array.address)
        if array.address % _ALIGNMENT == 0:
            return Loan(array, theirs, array.await_producer)
        aligned = self.allocate(tensor.nbytes)
        if is_written:
            return Loan(
                array, aligned, array.await_producer, partial(self.copy, theirs, aligned, tensor.nbytes)
            )

        def copy_in() -> None:
            array.await_producer()
            self.copy(aligned, theirs, tensor.nbytes)

        return Loan(array, aligned, copy_in)
