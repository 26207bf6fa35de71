"""Launches whose arguments are set once, enqueued at the least cost to the host."""

import ctypes
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pyopencl as cl

from dynfuse.kernels.code import Launch
from dynfuse.runtime.compiler import Program, opencl_library
from dynfuse.runtime.failures import reporting, status_error
from dynfuse.runtime.launcher import LaunchList


@dataclass(frozen=True)
class _Entry:
    name: str
    kernel: cl.Kernel
    launch: Launch
    #: Ready for ctypes.
    call: tuple[object, ...]


class OpenClLaunchList(LaunchList):
    def __init__(self, queue: cl.CommandQueue, profiling_queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._profiling_queue = profiling_queue
        # pyopencl's own wrapper always pays for an event.
        self._enqueue = opencl_library().clEnqueueNDRangeKernel
        self._entries: list[_Entry] = []
        self._by_name: defaultdict[str, list[_Entry]] = defaultdict(list)

    def add(
        self,
        name: str,
        program: Program,
        launches: Sequence[Launch],
        arguments: Sequence[cl.Buffer],
        written: Collection[int],
    ) -> None:
        for launch in launches:
            if not launch.groups:
                continue
            with reporting(f"create kernel '{name}'"):
                kernel = cl.Kernel(program, launch.entry)
            total, group = (
                ctypes.c_size_t(size) for size in (launch.groups * launch.group_size, launch.group_size)
            )
            handles = (ctypes.c_void_p(self._queue.int_ptr), ctypes.c_void_p(kernel.int_ptr))
            call = (*handles, 1, None, ctypes.byref(total), ctypes.byref(group), 0, None, None)
            self._entries.append(_Entry(name, kernel, launch, call))
            self._by_name[name].append(self._entries[-1])
        self.set_arguments(name, arguments)

    def set_arguments(self, name: str, arguments: Sequence[cl.Buffer]) -> None:
        with reporting(f"set the arguments of kernel '{name}'"):
            for entry in self._by_name[name]:
                for position, buffer in enumerate(arguments):
                    entry.kernel.set_arg(position, buffer)

    def enqueue(self, name: str | None = None) -> None:
        enqueue = self._enqueue
        for entry in self._entries if name is None else self._by_name[name]:
            if status := enqueue(*entry.call):
                raise status_error(status, f"launch kernel '{entry.name}'")

    def profile(self, passes: int) -> dict[str, list[float]]:
        queue, events = self._profiling_queue, []
        try:
            with reporting("finish its work"):
                self._queue.finish()
            for turn in range(passes):
                for entry in self._entries:
                    size = entry.launch.group_size
                    with reporting(f"launch kernel '{entry.name}'"):
                        event = cl.enqueue_nd_range_kernel(
                            queue, entry.kernel, (entry.launch.groups * size,), (size,)
                        )
                    events.append((entry.name, turn, event))
        finally:
            with reporting("finish its work"):
                queue.finish()
        times = {name: [0.0] * passes for name in self._by_name}
        with reporting("time its kernels"):
            for name, turn, event in events:
                times[name][turn] += (event.profile.end - event.profile.start) / 1000
        return times
