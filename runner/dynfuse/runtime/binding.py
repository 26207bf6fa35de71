"""A workload's run stage, bound to inputs and outputs."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, overload

import numpy as np
import pyopencl as cl

from dynfuse.errors import SpecError, suggestion
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Kernel, Lifetime, Plan
from dynfuse.runtime.arrays import DeviceArray, buffer_in_place, check_array, overlap
from dynfuse.runtime.compiler import Program
from dynfuse.runtime.constants import Prepared
from dynfuse.runtime.device import Device
from dynfuse.runtime.stage import BoundStage


@dataclass(frozen=True)
class Preparation:
    """What all bindings of a workload share."""

    programs: Mapping[str, Program]
    #: Constants and persistent buffers.
    buffers: Mapping[str, cl.Buffer]
    #: Keeps them in the constant store.
    persistent: Mapping[str, Prepared]
    times: Mapping[str, float]
    faults: Sequence[str]


class Binding:
    """For one thread. It owns its kernel objects, its temporaries, and the outputs that it was not given."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        preparation: Preparation,
        inputs: Mapping[str, Array | DeviceArray],
        outputs: Mapping[str, DeviceArray],
    ) -> None:
        self._device = device
        self._plan = plan
        self._preparation = preparation
        self._input_names = [
            name for name, buffer in plan.buffers.items() if buffer.lifetime is Lifetime.INPUT
        ]
        self._uploaded: dict[str, cl.Buffer] = {}
        #: A memory pool takes an array's buffer back as soon as the array is dropped.
        self._borrowed: dict[str, DeviceArray] = {}
        self._has_run = False
        #: Collected since the last launch. They hold for as long as its outputs do.
        self._faults: list[str] = []

        if missing := [name for name in self._input_names if name not in inputs]:
            raise SpecError(f"input '{missing[0]}' is not bound")
        self._outputs = self._own_outputs(outputs)
        self._output_buffers = self._in_place(self._outputs)
        for name, array in outputs.items():
            self._refuse_overlap(name, array)
        self._written = [
            name for name in self._output_buffers if plan.buffers[name].lifetime is Lifetime.OUTPUT
        ]
        self._copied = [name for name in self._output_buffers if name not in self._written]
        given = {**self._output_buffers, **preparation.buffers, **self._input_buffers(inputs)}
        self._stage = BoundStage(
            device, plan, Stage.RUN, plan.stage_kernels(Stage.RUN), preparation.programs, given
        )

    def launch(self) -> None:
        """Enqueue the run stage and return."""
        self._begin_run()
        self._stage.launches.enqueue()

    def wait(self) -> None:
        self._device.wait()

    def update(self, inputs: Mapping[str, Array | DeviceArray]) -> None:
        """Give some or all inputs new data of the same shapes."""
        for name, buffer in self._input_buffers(inputs).items():
            if buffer is not self._stage.buffers[name]:
                self._stage.replace(name, buffer)

    @overload
    def outputs(self, on_device: Literal[False] = False) -> dict[str, Array]: ...
    @overload
    def outputs(self, on_device: bool) -> dict[str, Array] | dict[str, DeviceArray]: ...

    def outputs(self, on_device: bool = False) -> dict[str, Array] | dict[str, DeviceArray]:
        """Wait, and return new NumPy arrays, or else the device arrays that each launch writes."""
        if not self._has_run:
            raise SpecError("there are no outputs before the first launch()")
        self.wait()
        self._faults += self._stage.collect_faults()
        if faults := [*self._preparation.faults, *self._faults]:
            raise SpecError("; ".join(dict.fromkeys(faults)))
        if on_device:
            return dict(self._outputs)
        arrays = {name: np.empty(array.shape, array.dtype) for name, array in self._outputs.items()}
        for name, buffer in self._output_buffers.items():
            self._device.buffers.read(buffer, arrays[name])
        return arrays

    def time_runs(self, count: int, batch: int = 20) -> list[float]:
        """After a warm-up, `count` samples of microseconds per run.

        Each is the host clock over `batch` runs back to back and one wait. Runs that are too slow for
        a wait to matter come in smaller batches, of about a tenth of a second.
        """

        def sample(runs: int) -> float:
            start = time.perf_counter()
            for _ in range(runs):
                self.launch()
            self.wait()
            return (time.perf_counter() - start) / runs * 1e6

        sample(1)  # Some drivers compile, or allocate, at the first launch.
        batch = max(1, min(batch, int(100_000 / sample(1))))
        if batch > 1:
            sample(batch)
        return [sample(batch) for _ in range(count)]

    def profile(self, repeats: int = 5) -> dict[str, float]:
        """Microseconds by kernel name: the prepare stage's one run, and the run stage's median."""
        medians = {name: statistics.median(times) for name, times in self.profile_passes(repeats).items()}
        return {**self._preparation.times, **medians}

    def profile_passes(self, passes: int) -> dict[str, list[float]]:
        """Each run kernel's microseconds in whole passes over the stage, after one pass to warm up."""
        self._begin_run()
        times = self._stage.launches.profile(self._device.profiling_queue, passes + 1)
        return {name: samples[1:] for name, samples in times.items()}

    def trace(self) -> Iterator[tuple[Kernel, dict[str, Array]]]:
        """Run kernel by kernel, and yield each with its results.

        The prepare stage's kernels come first, with those of their results that are kept.
        """
        for kernel in self._plan.stage_kernels(Stage.PREPARE):
            yield (
                kernel,
                {name: self.read(name) for name in kernel.results if name in self._preparation.buffers},
            )
        self._begin_run()
        for kernel in self._stage.kernels:
            self.launch_kernel(kernel)
            yield kernel, {name: self.read(name) for name in kernel.results}

    def launch_kernel(self, kernel: Kernel) -> None:
        self._stage.launches.enqueue(kernel.name)

    def read(self, name: str) -> Array:
        """A buffer as it is now. A temporary's slot is reused after its last reader."""
        return self._stage.read(name)

    def poison(self, name: str) -> None:
        self._stage.poison([name], slots=False)

    def copy_from(self, other: "Binding", name: str) -> None:
        """Take a buffer's bytes from a binding of another plan of the same graph."""
        nbytes = self._plan.buffers[name].tensor.nbytes
        self._device.buffers.copy(self._stage.buffers[name], other._stage.buffers[name], nbytes)

    def _begin_run(self) -> None:
        self._has_run = True
        self._faults.clear()
        if self._stage.poisons:
            self._stage.poison(self._written)
        for name in self._copied:
            nbytes = self._plan.buffers[name].tensor.nbytes
            self._device.buffers.copy(self._output_buffers[name], self._preparation.buffers[name], nbytes)

    def _own_outputs(self, given: Mapping[str, DeviceArray]) -> dict[str, DeviceArray]:
        for name, array in given.items():
            if not isinstance(array, DeviceArray):
                raise SpecError(
                    f"output '{name}' can only be bound to a pyopencl array on the pipeline's queue"
                )
        self._check(given, self._plan.outputs, "output")
        arrays = {}
        for name in self._plan.outputs:
            tensor = self._plan.buffers[name].tensor
            if name in given:
                arrays[name] = given[name]
                continue
            data = self._device.buffers.allocate(tensor.nbytes) if tensor.size else None
            arrays[name] = DeviceArray(self._device.queue, tensor.shape, tensor.dtype.numpy, data=data)
        return arrays

    def _input_buffers(self, inputs: Mapping[str, Array | DeviceArray]) -> dict[str, cl.Buffer]:
        """All are checked before any is written, so that a refusal changes nothing."""
        self._check(inputs, self._input_names, "input")
        on_device = {name: array for name, array in inputs.items() if isinstance(array, DeviceArray)}
        buffers = self._in_place(on_device)
        for name, device_array in on_device.items():
            self._refuse_overlap(name, device_array)
        for name, array in inputs.items():
            if not isinstance(array, DeviceArray) and array.size:
                if name not in self._uploaded:
                    self._uploaded[name] = self._device.buffers.allocate(array.nbytes)
                self._device.buffers.write(self._uploaded[name], array)
                buffers[name] = self._uploaded[name]
            self._borrowed.pop(name, None)
        self._borrowed |= on_device
        return buffers

    def _check(self, arrays: Mapping[str, Array | DeviceArray], known: Sequence[str], role: str) -> None:
        for name, array in arrays.items():
            if name not in known:
                raise SpecError(f"'{name}' is not an {role}{suggestion(name, known)}")
            check_array(self._plan.buffers[name].tensor, array)

    def _in_place(self, arrays: Mapping[str, DeviceArray]) -> dict[str, cl.Buffer]:
        queue, target = self._device.queue, self._plan.target
        return {
            name: buffer_in_place(
                self._plan.buffers[name].tensor, array, queue, name in self._outputs, target
            )
            for name, array in arrays.items()
            if array.size
        }

    def _refuse_overlap(self, name: str, array: DeviceArray) -> None:
        for output, other in self._outputs.items():
            if output != name and overlap(array, other):
                raise SpecError(f"'{name}' shares device memory with output '{output}'; give each its own")
