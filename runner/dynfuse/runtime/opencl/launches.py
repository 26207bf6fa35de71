"""Launches whose arguments are set once, enqueued at the least cost to the host."""

import ctypes
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pyopencl as cl

from dynfuse.kernels.code import Launch
from dynfuse.runtime.failures import reporting, status_error
from dynfuse.runtime.launcher import LaunchList
from dynfuse.runtime.opencl.kernels import KernelObject
from dynfuse.runtime.opencl.library import opencl_library


@dataclass(frozen=True)
class _Entry:
    name: str
    kernel: KernelObject
    #: Ready for ctypes: the queue first, and the event last.
    call: tuple[object, ...]
    #: The work-items, which `call` points to.
    total: ctypes.c_size_t


class OpenClLaunchList(LaunchList):
    def __init__(self, queue: cl.CommandQueue, profiling_queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._profiling_queue = profiling_queue
        # pyopencl's own wrapper always pays for an event.
        self._enqueue = opencl_library().clEnqueueNDRangeKernel
        self._flush = opencl_library().clFlush
        self._queue_handle = ctypes.c_void_p(queue.int_ptr)
        self._entries: list[_Entry] = []
        self._by_name: defaultdict[str, list[_Entry]] = defaultdict(list)

    def add(
        self,
        name: str,
        program: cl.Program,
        launches: Sequence[Launch],
        arguments: Sequence[cl.Buffer],
        written: Collection[int],
        ends_first: bool = False,
        sizes: Sequence[bytes] = (),
    ) -> None:
        for launch in launches:
            if not launch.groups:
                continue
            kernel = KernelObject(program, launch.entry, name)
            total, group = (
                ctypes.c_size_t(size) for size in (launch.groups * launch.group_size, launch.group_size)
            )
            shape = ctypes.byref(total), ctypes.byref(group)
            call = (self._queue_handle, kernel.handle, 1, None, *shape, 0, None, None)
            self._entries.append(_Entry(name, kernel, call, total))
            self._by_name[name].append(self._entries[-1])
        for position, buffer in enumerate(arguments):
            self.set_argument(name, position, buffer)
        self.resize(name, launches, len(arguments), sizes)

    def resize(self, name: str, launches: Sequence[Launch], first: int, sizes: Sequence[bytes]) -> None:
        for entry, launch in zip(self._by_name[name], (x for x in launches if x.groups), strict=True):
            entry.total.value = launch.groups * launch.group_size
            for position, size in enumerate(sizes, first):
                entry.kernel.set_scalar(position, size)

    def set_argument(self, name: str, position: int, buffer: cl.Buffer) -> None:
        for entry in self._by_name[name]:
            entry.kernel.set_argument(position, buffer)

    def enqueue(self, name: str | None = None) -> None:
        enqueue = self._enqueue
        for entry in self._entries if name is None else self._by_name[name]:
            if status := enqueue(*entry.call):
                raise status_error(status, f"launch kernel '{entry.name}'")
        # A driver may hold launches back until it is told to start them.
        if status := self._flush(self._queue_handle):
            raise status_error(status, "start its kernels")

    def profile(self, passes: int) -> dict[str, list[float]]:
        queue, events = self._profiling_queue, []
        try:
            with reporting("finish its work"):
                self._queue.finish()
            for turn in range(passes):
                for entry in self._entries:
                    events.append((entry.name, turn, self._profiled(entry)))
        finally:
            with reporting("finish its work"):
                queue.finish()
        times = {name: [0.0] * passes for name in self._by_name}
        with reporting("time its kernels"):
            for name, turn, event in events:
                times[name][turn] += (event.profile.end - event.profile.start) / 1000
        return times

    def _profiled(self, entry: _Entry) -> cl.Event:
        queue, event = ctypes.c_void_p(self._profiling_queue.int_ptr), ctypes.c_void_p()
        if status := self._enqueue(queue, *entry.call[1:-1], ctypes.byref(event)):
            raise status_error(status, f"launch kernel '{entry.name}'")
        return cl.Event.from_int_ptr(event.value or 0, retain=False)
