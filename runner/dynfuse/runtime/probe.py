"""Runs the small standalone kernels in probes/, which check and measure a device."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import pyopencl as cl

from dynfuse.ir.dtypes import Array
from dynfuse.kernels.code import Launch
from dynfuse.runtime.failures import reporting
from dynfuse.runtime.launches import LaunchList
from dynfuse.runtime.memory import Memory
from dynfuse.runtime.programs import Programs


def probe_source(name: str, **defines: object) -> str:
    head = "".join(f"#define {key} {value}\n" for key, value in defines.items())
    return head + files("dynfuse.runtime").joinpath("probes", f"{name}.cl").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Prober:
    programs: Programs
    memory: Memory
    queue: cl.CommandQueue

    def result(self, source: str, launch: Launch, inputs: Sequence[Array], output: Array) -> Array:
        """Run once. The kernel's last argument starts as `output`, and is read back into it."""
        buffers = [self.memory.upload(array) for array in (*inputs, output)]
        launches = self._launches(source, launch, buffers)
        launches.enqueue()
        return self.memory.read(buffers[-1], output)

    def best_seconds(self, source: str, launch: Launch, buffers: Sequence[cl.Buffer], budget: float) -> float:
        """Of one launch. It is timed twice, as the first may compile, and then within `budget` seconds."""
        launches = self._launches(source, launch, buffers)
        times, deadline = [], time.perf_counter() + budget
        with reporting("run a measurement"):
            for batch in (1, 1, 4, 4, 4):
                start = time.perf_counter()
                for _ in range(batch):
                    launches.enqueue()
                self.queue.finish()
                times.append((time.perf_counter() - start) / batch)
                if len(times) > 1 and time.perf_counter() + 4 * min(times) > deadline:
                    break
        return min(times)

    def _launches(self, source: str, launch: Launch, buffers: Sequence[cl.Buffer]) -> LaunchList:
        launches = LaunchList(self.queue)
        launches.add(launch.entry, self.programs.get(source), [launch], buffers)
        return launches
