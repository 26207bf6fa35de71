"""Device memory, and transfers to and from it."""

import threading
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from dynfuse.ir.dtypes import Array
from dynfuse.runtime.failures import reporting

#: As a float this is NaN, so a value that no kernel wrote can't pass for a result.
POISON = 0xFF


class Memory:
    """Allocates and moves bytes in the order of one queue.

    A GPU reads pinned host memory seven times as fast as pageable memory. Large transfers therefore pass
    through two pinned chunks in turn, the host copying one while the device copies the other.
    """

    def __init__(self, context: cl.Context, queue: cl.CommandQueue, chunk_bytes: int | None) -> None:
        """Without `chunk_bytes`, all transfers are direct."""
        self._context = context
        self._queue = queue
        self._chunk_bytes = chunk_bytes
        self._pinned_lock = threading.Lock()

    def allocate(self, nbytes: int) -> cl.Buffer:
        with reporting(f"allocate {nbytes:,} bytes"):
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def fill(self, buffer: cl.Buffer, byte: int, nbytes: int) -> None:
        with reporting("fill a buffer"):
            cl.enqueue_fill_buffer(self._queue, buffer, np.array([byte], np.uint8), 0, nbytes)

    def copy(self, destination: cl.Buffer, source: cl.Buffer, nbytes: int) -> None:
        with reporting("copy a buffer"):
            cl.enqueue_copy(self._queue, destination, source, byte_count=nbytes)

    def upload(self, array: Array) -> cl.Buffer:
        buffer = self.allocate(array.nbytes)
        self.write(buffer, array)
        return buffer

    def write(self, buffer: cl.Buffer, array: Array) -> None:
        """The array may change as soon as this returns."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with reporting("take an array"):
            if not self._chunk_bytes or data.size <= self._chunk_bytes:
                cl.enqueue_copy(self._queue, buffer, data)
                return
            with self._pinned_lock:
                previous = None
                for offset, part, pinned in self._chunks(data, self._chunk_bytes):
                    pinned[:] = part
                    sent = cl.enqueue_copy(self._queue, buffer, pinned, dst_offset=offset, is_blocking=False)
                    self._queue.flush()
                    if previous is not None:
                        previous.wait()
                    previous = sent
                self._queue.finish()

    def read(self, buffer: cl.Buffer, array: Array) -> Array:
        """Fill a C-contiguous array from the start of a buffer, and return it."""
        data = array.reshape(-1).view(np.uint8)
        with reporting("return an array"):
            if not self._chunk_bytes or data.size <= self._chunk_bytes:
                cl.enqueue_copy(self._queue, data, buffer)
                return array
            with self._pinned_lock:
                arrived_part = arrived = data[:0]
                for offset, part, pinned in self._chunks(data, self._chunk_bytes):
                    sent = cl.enqueue_copy(self._queue, pinned, buffer, src_offset=offset, is_blocking=False)
                    self._queue.flush()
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
            self._queue, buffer, access, 0, (2, self._chunk_bytes), np.dtype(np.uint8)
        )
        return np.asarray(mapped)
