"""Memory and programs in an OpenCL context, used in the order of one queue."""

import ctypes
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from dynfuse.errors import DeviceError
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.runtime.arrays import DeviceArray, OpenClArray
from dynfuse.runtime.compilation.programs import Programs, Progress
from dynfuse.runtime.dlpack import DLPackArray
from dynfuse.runtime.failures import reporting
from dynfuse.runtime.launcher import Launcher, LauncherName, Loan
from dynfuse.runtime.opencl.arrays import buffer_in_place
from dynfuse.runtime.opencl.launches import OpenClLaunchList
from dynfuse.target import Target

_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_size_t, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


class OpenClLauncher(Launcher):
    """A GPU reads pinned host memory seven times as fast as pageable memory. Large transfers therefore pass
    through two pinned chunks in turn, the host copying one while the device copies the other.
    """

    name = LauncherName.OPENCL

    def __init__(self, context: cl.Context, programs: Programs[cl.Program], chunk_bytes: int | None) -> None:
        """Without `chunk_bytes`, all transfers are direct."""
        self._context = context
        self._programs = programs
        #: Never profiles, which would double the cost of a launch.
        self.queue = cl.CommandQueue(context)
        self._profiling_queue = cl.CommandQueue(
            context, properties=cl.command_queue_properties.PROFILING_ENABLE
        )
        self.alignment = self.queue.device.mem_base_addr_align // 8
        self.largest_allocation = self.queue.device.max_mem_alloc_size
        #: The device makes it the host, if it finds that kernels work in that memory at any alignment.
        self.place = None
        self._chunk_bytes = chunk_bytes
        self._pinned_lock = threading.Lock()

    def expecting_builds(self) -> AbstractContextManager[None]:
        return self._programs.expecting_builds()

    def build_all(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, DeviceError]:
        return self._programs.build_all(sources, progress)

    def load(self, source: str) -> cl.Program:
        return self._programs.get(source)

    def launch_list(self) -> OpenClLaunchList:
        return OpenClLaunchList(self.queue, self._profiling_queue)

    def wait(self) -> None:
        with reporting("finish its work"):
            self.queue.finish()

    def as_array(self, buffer: cl.Buffer | None, tensor: Tensor) -> OpenClArray:
        return OpenClArray(self.queue, tensor.shape, tensor.dtype.numpy, data=buffer)

    def can_borrow(self, array: object) -> bool:
        if isinstance(array, DLPackArray):
            return array.device == self.place and array.is_contiguous
        return isinstance(array, OpenClArray)

    def borrow(self, array: DeviceArray, tensor: Tensor, is_written: bool, target: Target) -> Loan:
        if isinstance(array, DLPackArray):
            # Only the loan keeps the memory alive. The buffer lasts until a kernel gets another argument.
            return Loan(array, self.at(array.address, tensor.nbytes))
        return Loan(array, buffer_in_place(tensor, array, self.queue, is_written, target))

    def at(self, address: int, nbytes: int) -> cl.Buffer:
        """The runtime is asked to keep the buffer in that memory itself."""
        memory = _memory_view(address, nbytes, _WRITABLE)
        with reporting("use the host's memory"):
            return cl.Buffer(self._context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def allocate(self, nbytes: int) -> cl.Buffer:
        with reporting(f"allocate {nbytes:,} bytes"):
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def part(self, buffer: cl.Buffer, offset: int, nbytes: int) -> cl.Buffer:
        with reporting("divide a buffer"):
            return buffer.get_sub_region(offset, nbytes)

    def fill(self, buffer: cl.Buffer, byte: int, nbytes: int) -> None:
        with reporting("fill a buffer"):
            cl.enqueue_fill_buffer(self.queue, buffer, np.array([byte], np.uint8), 0, nbytes)

    def copy(
        self, destination: cl.Buffer, source: cl.Buffer, nbytes: int, offset: int = 0, source_offset: int = 0
    ) -> None:
        with reporting("copy a buffer"):
            cl.enqueue_copy(
                self.queue,
                destination,
                source,
                byte_count=nbytes,
                dst_offset=offset,
                src_offset=source_offset,
            )

    def write(self, buffer: cl.Buffer, array: Array) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with reporting("take an array"):
            if not self._chunk_bytes or data.size <= self._chunk_bytes:
                cl.enqueue_copy(self.queue, buffer, data)
                return
            with self._pinned_lock:
                previous = None
                for offset, part, pinned in self._chunks(data, self._chunk_bytes):
                    pinned[:] = part
                    sent = cl.enqueue_copy(self.queue, buffer, pinned, dst_offset=offset, is_blocking=False)
                    self.queue.flush()
                    if previous is not None:
                        previous.wait()
                    previous = sent
                self.queue.finish()

    def write_beside(self, buffer: cl.Buffer, array: Array, offset: int = 0) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with reporting("take an array"):
            # A blocking write may return before another queue can see it.
            cl.enqueue_copy(self._upload_queue, buffer, data, dst_offset=offset, is_blocking=False).wait()

    @cached_property
    def _upload_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._context)

    def read(self, buffer: cl.Buffer, array: Array, offset: int = 0) -> Array:
        data = array.reshape(-1).view(np.uint8)
        with reporting("return an array"):
            if not self._chunk_bytes or data.size <= self._chunk_bytes:
                cl.enqueue_copy(self.queue, data, buffer, src_offset=offset)
                return array
            with self._pinned_lock:
                arrived_part = arrived = data[:0]
                for done, part, pinned in self._chunks(data, self._chunk_bytes):
                    start = offset + done
                    sent = cl.enqueue_copy(self.queue, pinned, buffer, src_offset=start, is_blocking=False)
                    self.queue.flush()
                    arrived_part[:] = arrived
                    sent.wait()
                    arrived_part, arrived = part, pinned
                arrived_part[:] = arrived
        return array

    def _chunks(self, data: Array, size: int) -> list[tuple[int, Array, Array]]:
        """Each chunk's offset, its part of `data`, and the pinned memory that it passes through."""
        parts = [data[offset : offset + size] for offset in range(0, data.size, size)]
        return [(turn * size, part, self._pinned[turn % 2][: part.size]) for turn, part in enumerate(parts)]

    @cached_property
    def _pinned(self) -> Array:
        assert self._chunk_bytes
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._context, flags, 2 * self._chunk_bytes)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(
            self.queue, buffer, access, 0, (2, self._chunk_bytes), np.dtype(np.uint8)
        )
        return np.asarray(mapped)
