"""Which launcher each of a pipeline's runs takes, and what is kept warm for it."""

import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from cachetools import LRUCache

from dynfuse.pipeline.arrays import Arrays, exported, fit_inputs, load_inputs
from dynfuse.pipeline.engine import LOADED_SHAPES, Engine
from dynfuse.pipeline.stepping import Stepper
from dynfuse.runtime import Binding, Device, LauncherName, OpenClArray, Workload
from dynfuse.runtime.dlpack import DLPackArray
from dynfuse.spec import Spec

#: `run` keeps its device buffers for this many of the latest shapes.
_WARM_SHAPES = 4
_Runner = TypeVar("_Runner", Binding, Stepper)


class _Idle(Generic[_Runner]):
    """What earlier runs have left, for the latest keys. Thread-safe."""

    def __init__(self) -> None:
        #: By identity. Each key is held, so that no other object takes its place.
        self._by_key: LRUCache[int, tuple[object, list[_Runner]]] = LRUCache(_WARM_SHAPES)
        self._lock = threading.Lock()

    def take(self, key: object) -> _Runner | None:
        with self._lock:
            _, idle = self._by_key.get(id(key), (key, []))
            return idle.pop() if idle else None

    def leave(self, key: object, runner: _Runner, arrays: Arrays) -> None:
        # OpenCL's kernel arguments would keep the caller's arrays alive.
        if any(isinstance(array, OpenClArray) for array in arrays.values()):
            return
        runner.release()
        with self._lock:
            self._by_key.setdefault(id(key), (key, []))[1].append(runner)


class _Workloads:
    """By the identity of a spec, which spares the engine's hashing. Thread-safe."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_spec = LRUCache[int, tuple[Spec, Workload]](LOADED_SHAPES)
        self._lock = threading.Lock()

    def __call__(self, spec: Spec, arrays: Arrays) -> Workload:
        with self._lock:
            if id(spec) in self._by_spec:
                return self._by_spec[id(spec)][1]
        workload = self._engine.workload(spec, arrays)
        for warning in workload.plan.warnings:
            warnings.warn(warning, stacklevel=1)
        with self._lock:
            self._by_spec[id(spec)] = spec, workload
        return workload


class Route:
    """One launcher's workloads, and the device memory that its runs have left idle."""

    def __init__(self, engine: Engine) -> None:
        self.launcher = engine.launcher
        # Not a method, since an idle stepper holds it: a cycle would keep device memory until a collection.
        self.workload = _Workloads(engine)
        self._bindings = _Idle[Binding]()
        self._steppers = _Idle[Stepper]()

    def stepper(self) -> Stepper:
        return Stepper(self.launcher, self.workload)

    def run_once(self, spec: Spec, arrays: Arrays, on_device: bool) -> Arrays:
        if binding := self._bindings.take(spec):
            binding.update(fit_inputs(spec, arrays))
        else:
            binding = self.workload(spec, arrays).bind(load_inputs(spec, arrays))
        binding.launch()
        outputs = exported(binding.outputs, self.launcher, on_device)
        self._bindings.leave(spec, binding, arrays)
        return outputs

    def run_steps(self, spec: Spec, arrays: Arrays, on_device: bool) -> Arrays:
        workload = self.workload(spec, arrays)  # All lengths of a bucket have the same.
        stepper = self._steppers.take(workload) or self.stepper()
        stepper.start(spec, arrays)
        stepper.run(spec.steps.count)
        results = exported(stepper.results, self.launcher, on_device)
        self._steppers.leave(workload, stepper, arrays)
        return results


class Routes:
    """Device arrays choose their own launcher. Host arrays take the best, until the caller uses OpenCL."""

    def __init__(
        self, device: Device, forced: LauncherName | None, engine: Callable[[LauncherName], Engine]
    ) -> None:
        self.device = device
        self.is_forced = forced is not None
        self.for_host_arrays = self._best = device.launcher(forced).name
        self._engine = engine
        self._routes = {self._best: Route(engine(self._best))}
        self._lock = threading.Lock()

    def for_arrays(self, arrays: Iterable[object] = ()) -> Route:
        kinds = {kind for array in arrays for kind in (OpenClArray, DLPackArray) if isinstance(array, kind)}
        if OpenClArray in kinds:
            self.turn_to_opencl()
        name = self._best if kinds == {DLPackArray} else self.for_host_arrays
        with self._lock:
            if name not in self._routes:
                self._routes[name] = Route(self._engine(name))
            return self._routes[name]

    def turn_to_opencl(self) -> None:
        """The caller works with OpenCL's queue or arrays, and expects launches in order with them."""
        with self._lock:
            if not self.is_forced and self.for_host_arrays is not LauncherName.OPENCL:
                self.device.launcher(self._best).wait()
                self.for_host_arrays = LauncherName.OPENCL
                # So that the device need not hold the constants twice.
                self._routes.clear()
