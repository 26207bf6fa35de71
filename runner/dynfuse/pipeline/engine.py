"""Plans a spec and builds it on a device, once for each graph."""

import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial

from cachetools import LRUCache

from dynfuse.errors import SpecError
from dynfuse.graph import Graph
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.arrays import Arrays
from dynfuse.pipeline.constant_loader import ConstantLoader
from dynfuse.pipeline.fingerprint import fingerprint
from dynfuse.pipeline.plan_cache import CachedPlanner
from dynfuse.pipeline.stepper import Stepper
from dynfuse.pipeline.tuning_inputs import tuning_inputs
from dynfuse.plan.model import Choice, Plan
from dynfuse.runtime import ConstantStore, Device, LauncherName, Progress, WorkGroupError, Workload
from dynfuse.runtime.launcher import Launcher, Loan
from dynfuse.spec import Spec
from dynfuse.spec.language.sections import Lock
from dynfuse.spec.language.validation import unknown
from dynfuse.spec.resolve.inputs import Input
from dynfuse.target import Target, TargetName
from dynfuse.tuning import Bench, choose_plan

#: The programs of so many shapes stay loaded. Those of an earlier one come from the cache on disk again.
LOADED_SHAPES = 32
#: To plan so many operations takes about as long as to start a build worker.
_LARGE_GRAPH = 200


def read_target(name: str | None) -> TargetName | None:
    if name is None:
        return None
    if str(name).lower() not in list(TargetName):
        raise SpecError(unknown("target", str(name), list(TargetName)))
    return TargetName(name.lower())


def locked_target(lock: Lock, device: Device) -> TargetName | None:
    """A lock's target holds only on its own device, since another may not offer it."""
    return read_target(lock.target) if lock.device == device.name else None


def plan_without_device(
    spec: Spec, target: Target, fuse: bool | None = None, tuning: Mapping[str, Choice] | None = None
) -> Plan:
    planner = CachedPlanner.of(spec, target, fuse)
    return planner.plan(planner.pinned(tuning or {}, spec.definition.lock))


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
        lent: Mapping[Tensor, Loan] | None = None,
        warns: bool = True,
    ) -> None:
        """Constants that are `lent` are read where they are, and need no data.

        A caller that shows the plans' warnings itself turns `warns` off.
        """
        self.device = device
        self.target = device.target(target, launcher)
        self._launcher = launcher
        self._lent = lent
        self._fuse = fuse
        self._tune = tune
        self._tuning = tuning or {}
        self._progress = progress
        self._warns = warns
        self._stores = LRUCache[ConstantLoader, ConstantStore](LOADED_SHAPES)
        #: With its constants. A new size seldom has others, and these are quick to compare.
        self._latest_store: tuple[list[Input], ConstantStore] | None = None
        self._by_spec = LRUCache[Spec, Workload](LOADED_SHAPES)
        self._by_graph = LRUCache[tuple[str, str, ConstantStore], Workload](LOADED_SHAPES)
        self._fingerprints = LRUCache[int, tuple[Graph, str]](LOADED_SHAPES)
        # Two, so that a thread whose spec is built never waits for one that builds.
        self._lock, self._building = threading.Lock(), threading.RLock()

    @property
    def launcher(self) -> Launcher:
        return self.device.launcher(self._launcher)

    def stepper(self) -> Stepper:
        return Stepper(self.launcher, self.workload)

    def workload(self, spec: Spec, arrays: Arrays | None = None) -> Workload:
        """Built, with its prepare stage run. Only tuning loads inputs; it measures on `arrays`."""
        if known := self.loaded(spec):
            return known
        with self._building, ExitStack() as cleanup:

            def on_miss(graph: Graph) -> None:
                if len(graph.operations) >= _LARGE_GRAPH:
                    cleanup.enter_context(self.launcher.expecting_builds())

            # Later steps are small, and tend to read in place the weights that the first one packs.
            # With those on the device already, none is loaded twice.
            for step in reversed(spec.distinct_steps):
                workload = self._built(step, partial(self._tuning_inputs, spec, step, arrays or {}), on_miss)
        with self._lock:
            return self._by_spec.setdefault(spec, workload)

    def loaded(self, spec: Spec) -> Workload | None:
        """Its workload, if that needs no more work on the device."""
        with self._lock:
            return self._by_spec.get(spec)

    def plan(self, spec: Spec, bench: Bench | None = None) -> Plan:
        """With pinned and remembered configurations. Given a `bench`, the other kernels are tuned on it."""
        return self._chosen_plan(CachedPlanner.of(spec, self.target, self._fuse), spec, bench)

    def _chosen_plan(self, planner: CachedPlanner, spec: Spec, bench: Bench | None) -> Plan:
        pinned = planner.pinned(self._tuning, spec.definition.lock)
        return choose_plan(planner, self.device, pinned, bench, self._progress)

    def _built(self, spec: Spec, inputs: Callable[[], Arrays], on_miss: Callable[[Graph], None]) -> Workload:
        """Equal graphs over the same constants share a workload."""
        store = self._store(spec)
        planner = CachedPlanner.of(spec, self.target, self._fuse, on_miss)
        key = self._fingerprint(planner.graph), fingerprint(spec.options), store
        if (built := self._by_graph.get(key)) and spec.ranged.has_sizes:
            return built.resized(built.plan.at(planner.ranges))
        if key not in self._by_graph:
            try:
                plan = self._chosen_plan(planner, spec, Bench(store, inputs) if self._tune else None)
                self._by_graph[key] = Workload(self.device, plan, store, self._progress)
            except WorkGroupError as error:
                if error.limit >= self.target.max_work_group:
                    raise
                self.target = replace(self.target, max_work_group=error.limit)
                self.device.notes.append(f"{error.cause}, so smaller ones are used")
                return self._built(spec, inputs, on_miss)
            for warning in plan.warnings if self._warns else ():
                warnings.warn(warning, stacklevel=1)
        return self._by_graph[key]

    def _fingerprint(self, graph: Graph) -> str:
        """The sizes of a range have one graph, which is hashed once."""
        if id(graph) not in self._fingerprints:
            self._fingerprints[id(graph)] = graph, fingerprint(graph)
        return self._fingerprints[id(graph)][1]

    def _tuning_inputs(self, first: Spec, step: Spec, arrays: Arrays) -> Arrays:
        untuned = copy(self)
        untuned._tune = untuned._warns = False
        untuned._by_spec, untuned._by_graph = LRUCache(LOADED_SHAPES), LRUCache(LOADED_SHAPES)
        return tuning_inputs(untuned.stepper(), first, step, arrays)

    def _store(self, spec: Spec) -> ConstantStore:
        entries = list(map(spec.inputs.__getitem__, spec.ranged.graph.constants))
        if self._latest_store and self._latest_store[0] == entries:
            return self._latest_store[1]
        sources = {each.tensor: spec.source(each.tensor.name) for each in entries}
        loader = next((loader for loader in self._stores if loader.adopt(sources)), None)
        if loader is None:
            (loader := ConstantLoader()).adopt(sources)
            self._stores[loader] = ConstantStore(self.device, loader.load, self._launcher, self._lent)
        self._latest_store = entries, self._stores[loader]
        return self._stores[loader]
