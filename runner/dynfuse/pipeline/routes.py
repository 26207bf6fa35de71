"""Which launcher each of a pipeline's runs takes, and what is kept warm for it."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable

from dynfuse.pipeline.arrays import Arrays
from dynfuse.pipeline.engine import Engine
from dynfuse.runtime import Binding, Device, LauncherName, OpenClArray, Workload
from dynfuse.runtime.dlpack import DLPackArray
from dynfuse.spec import Spec

#: `run` keeps its device buffers for this many of the latest shapes.
_WARM_SHAPES = 4


class Route:
    """One launcher's workloads and idle bindings, by the identity of a spec that the resolver keeps."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._workloads: dict[int, Workload] = {}
        self._idle: OrderedDict[int, list[Binding]] = OrderedDict()
        self._lock = threading.Lock()

    def workload(self, spec: Spec, arrays: Arrays) -> Workload:
        if id(spec) not in self._workloads:
            self._workloads[id(spec)] = workload = self._engine.workload(spec, arrays)
            for warning in (*spec.warnings, *workload.plan.warnings):
                warnings.warn(warning, stacklevel=1)
        return self._workloads[id(spec)]

    def take_idle(self, spec: Spec) -> Binding | None:
        with self._lock:
            idle = self._idle.get(id(spec))
            return idle.pop() if idle else None

    def leave_idle(self, spec: Spec, binding: Binding) -> None:
        with self._lock:
            self._idle.setdefault(id(spec), []).append(binding)
            self._idle.move_to_end(id(spec))
            if len(self._idle) > _WARM_SHAPES:
                self._idle.popitem(last=False)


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
