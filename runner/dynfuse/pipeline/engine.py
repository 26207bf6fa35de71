"""Plans a spec and builds it on a device, once for each shape."""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import replace

from dynfuse.errors import SpecError
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.arrays import Arrays, load_inputs
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice, Origin, Plan
from dynfuse.runtime import ConstantStore, Device, LauncherName, Progress, WorkGroupError, Workload
from dynfuse.spec import Definition, Spec
from dynfuse.spec.data.sources import Source
from dynfuse.spec.validation import unknown
from dynfuse.target import Target, TargetName
from dynfuse.tuning import choose_plan


def read_target(name: str | None) -> TargetName | None:
    if name is None:
        return None
    if str(name).lower() not in list(TargetName):
        raise SpecError(unknown("target", str(name), list(TargetName)))
    return TargetName(name.lower())


def locked_target(definition: Definition, device: Device) -> TargetName | None:
    """A lock's target holds only on its own device, since another may not offer it."""
    return read_target(definition.lock.target) if definition.lock.device == device.name else None


def plan_without_device(
    spec: Spec, target: Target, fuse: bool | None = None, tuning: Mapping[str, Choice] | None = None
) -> Plan:
    """`fuse` overrides the spec's option."""
    planner = _planner(spec, target, fuse)
    return planner.plan(_pinned(planner, spec, tuning or {}))


def _planner(spec: Spec, target: Target, fuse: bool | None) -> Planner:
    return Planner(
        spec.graph, target, fuse=spec.options.fuse if fuse is None else fuse, tf32=spec.options.tf32
    )


def _pinned(planner: Planner, spec: Spec, tuning: Mapping[str, Choice]) -> dict[str, Choice]:
    locked = {key: Choice(each, Origin.LOCK) for key, each in spec.definition.lock.kernels.items()}
    return planner.migrated(tuning) | planner.migrated(locked)


class _SharedConstants:
    """A device store, and the data that it has been given for each tensor."""

    def __init__(self, device: Device, launcher: LauncherName | None) -> None:
        self._sources: dict[Tensor, Source] = {}
        #: The store asks by name, for the plan that is being built.
        self._current = current = dict[str, tuple[Tensor, Source]]()
        # The loader holds no reference to `self`: a cycle would keep device memory until a collection.
        self.store = ConstantStore(device, lambda name: current[name][1].load(current[name][0]), launcher)

    def adopt(self, sources: Mapping[Tensor, Source]) -> bool:
        """False if a constant's data differs from what is stored, as `fill: $batch` does between shapes."""
        if any(self._sources.get(tensor, source) != source for tensor, source in sources.items()):
            return False
        self._sources.update(sources)
        self._current.update({tensor.name: (tensor, source) for tensor, source in sources.items()})
        return True


class Engine:
    """For the specs of one resolver. Thread-safe."""

    def __init__(
        self,
        device: Device,
        target: TargetName | None = None,
        fuse: bool | None = None,
        tune: bool = False,
        tuning: Mapping[str, Choice] | None = None,
        progress: Progress | None = None,
        launcher: LauncherName | None = None,
    ) -> None:
        self.device = device
        self.target = device.target(target)
        self._launcher = launcher
        self._fuse = fuse
        self._tune = tune
        self._tuning = tuning or {}
        self._progress = progress
        self._constants: list[_SharedConstants] = []
        self._workloads: dict[Hashable, Workload] = {}
        self._lock = threading.RLock()

    def plan(self, spec: Spec, arrays: Arrays | None = None) -> Plan:
        """With pinned and remembered configurations. Only tuning loads data; it measures on `arrays`."""
        with self._lock:
            # A plan that is only to be shown needs no data, so a constant may lack it.
            store = (
                self._store(spec) if self._tune else _SharedConstants(self.device, LauncherName.OPENCL).store
            )
            planner = _planner(spec, self.target, self._fuse)
            pinned = _pinned(planner, spec, self._tuning)
            return choose_plan(
                planner,
                self.device,
                store,
                lambda: load_inputs(spec, arrays),
                self._tune,
                pinned,
                self._progress,
            )

    def workload(self, spec: Spec, arrays: Arrays | None = None) -> Workload:
        """Built, with its prepare stage run."""
        key = (repr(spec.params), tuple(entry.tensor for entry in spec.inputs.values()))
        with self._lock:
            while key not in self._workloads:
                store = self._store(spec)
                try:
                    self._workloads[key] = Workload(
                        self.device, self.plan(spec, arrays), store, self._progress
                    )
                except WorkGroupError as error:
                    if error.limit >= self.target.max_work_group:
                        raise
                    self.target = replace(self.target, max_work_group=error.limit)
                    self.device.notes.append(f"{error.cause}, so smaller ones are used")
            return self._workloads[key]

    def _store(self, spec: Spec) -> ConstantStore:
        sources = {spec.graph.tensors[name]: spec.source(name) for name in spec.graph.constants}
        shared = next((shared for shared in self._constants if shared.adopt(sources)), None)
        if shared is None:
            self._constants.append(shared := _SharedConstants(self.device, self._launcher))
            shared.adopt(sources)
        return shared.store
