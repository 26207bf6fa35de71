"""A pipeline's engine for each launcher, and the device memory that its runs have left idle."""

import threading
from collections.abc import Callable, Iterable

from cachetools import LRUCache

from dynfuse.pipeline.arrays import Arrays, exported
from dynfuse.pipeline.engine import Engine
from dynfuse.pipeline.stepper import WARM_SHAPES, Stepper
from dynfuse.runtime import Device, LauncherName, OpenClArray
from dynfuse.runtime.dlpack import DLPackArray
from dynfuse.spec import Spec


class Engines:
    """Device arrays choose their own launcher. Host arrays take the best, until the caller uses OpenCL."""

    def __init__(
        self, device: Device, forced: LauncherName | None, engine: Callable[[LauncherName], Engine]
    ) -> None:
        self.device = device
        self.is_forced = forced is not None
        self.for_host_arrays = self._best = device.launcher(forced).name
        self._engine = engine
        self._engines = {self._best: engine(self._best)}
        self._idle = LRUCache[object, list[Stepper]](WARM_SHAPES)
        self._lock = threading.Lock()

    def run(self, spec: Spec, arrays: Arrays, on_device: bool) -> Arrays:
        """All of a spec's steps. Any number of threads may call it."""
        engine = self.for_arrays(arrays.values())
        workload = engine.workload(spec, arrays)
        with self._lock:
            if (idle := self._idle.get(workload.identity)) is None:
                idle = self._idle[workload.identity] = []
            stepper = idle.pop() if idle else engine.stepper()
        stepper.start(spec, arrays, in_place=True)
        if spec.has_steps:
            stepper.run(spec.steps.count)
        else:  # It has nothing to batch or record.
            stepper.executor.launch()
            stepper.settle()
        results = exported(stepper.returned, stepper.launcher, on_device)
        # OpenCL's kernel arguments would keep the caller's arrays alive.
        if not any(isinstance(array, OpenClArray) for array in arrays.values()):
            stepper.release()
            idle.append(stepper)
        return results

    def for_arrays(self, arrays: Iterable[object] = ()) -> Engine:
        kinds = {kind for array in arrays for kind in (OpenClArray, DLPackArray) if isinstance(array, kind)}
        if OpenClArray in kinds:
            self.turn_to_opencl()
        name = self._best if kinds == {DLPackArray} else self.for_host_arrays
        with self._lock:
            if name not in self._engines:
                self._engines[name] = self._engine(name)
            return self._engines[name]

    def turn_to_opencl(self) -> None:
        """The caller works with OpenCL's queue or arrays, and expects launches in order with them."""
        with self._lock:
            if not self.is_forced and self.for_host_arrays is not LauncherName.OPENCL:
                self.device.launcher(self._best).wait()
                self.for_host_arrays = LauncherName.OPENCL
                # So that the device need not hold the constants twice.
                self._engines.clear()
                self._idle.clear()
