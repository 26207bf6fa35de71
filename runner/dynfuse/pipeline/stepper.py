"""A spec's steps on a device: which plan each takes, on what data, and what a run returns."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeGuard
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from cachetools import LRUCache

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.arrays import Arrays, data_sets, fit_inputs, without_data_sets
from dynfuse.pipeline.faults import settle
from dynfuse.pipeline.gatherer import Gatherer
from dynfuse.pipeline.metrics import MetricHistory
from dynfuse.pipeline.step_counter import StepCounter
from dynfuse.pipeline.tally import Tally
from dynfuse.plan.model import Plan
from dynfuse.runtime import DeviceArray, Executor, Workload
from dynfuse.runtime.dlpack import HOST, on_host
from dynfuse.runtime.execution.records import Records
from dynfuse.runtime.execution.variables import Variable
from dynfuse.runtime.launcher import Launcher
from dynfuse.spec import Spec
from dynfuse.spec.resolve.inputs import Input
from dynfuse.spec.resolve.states import Zeros

#: Launches and device buffers are kept for this many of the latest plans.
WARM_SHAPES = 4
#: A smaller array takes a CPU less time to copy than to make a kernel's argument.
_LEAST_BYTES_IN_PLACE = 128 << 10

#: Called after each burst, with the values that its steps have recorded.
Watcher = Callable[[StepCounter, dict[str, Array]], None]


class Stepper:
    """One set of states, for one thread. `workload_of` is asked for a step's plan when it is first needed."""

    #: Of the step that was last taken, or that `start` or `replace` has made ready.
    spec: Spec
    executor: Executor
    #: The steps since `start`.
    taken: int
    _first: Spec
    _counter: StepCounter
    _gatherer: Gatherer

    def __init__(self, launcher: Launcher, workload_of: Callable[[Spec, Arrays], Workload]) -> None:
        self.launcher = launcher
        self._workload_of = workload_of
        self._executors = LRUCache[object, Executor](WARM_SHAPES)
        self._variables = WeakValueDictionary[Tensor, Variable]()
        #: Their memory is kept from one start to the next.
        self._stacks = Records(launcher), Records(launcher)
        #: The caller's inputs, which stay as they are from one spec to the next.
        self._given: dict[str, Array | DeviceArray] = {}
        self._data_sets: dict[str, Array] = {}
        #: For the other inputs, the data that the device has; for states, the data that they start from.
        self._uploaded: dict[str, Input] = {}
        self._starts: dict[str, tuple[Input, Array]] = {}
        #: The new arrays that a CPU's kernels write the outputs to.
        self._results: dict[str, Array] = {}
        self._has_stepped = False
        self._step_seconds = WeakKeyDictionary[Workload, float]()

    def start(self, spec: Spec, arrays: Arrays, kept: Collection[str] = (), in_place: bool = False) -> None:
        """Before the first step. Inputs and states take `arrays` or their data, but for the inputs `kept`.

        NumPy arrays are copied, unless they are data sets or a CPU may use them `in_place`, until `release`.
        """
        if self._executors:
            self.executor.abandon()
        self._data_sets = data_sets(spec, arrays)
        self._enter(spec, without_data_sets(spec, arrays), kept, True, in_place)
        self._first, self.taken, self._gatherer = spec, 0, Gatherer(spec, *self._stacks)
        if spec.batches:
            self._gatherer.open_feeds(self._data_sets, self._given, self._workload_of, self._variables)

    def replace(self, spec: Spec, arrays: Arrays) -> None:
        """Between steps. `spec` takes these arrays, and the other states in the shapes that they have."""
        self._enter(spec, arrays, self._given, restarts=False)

    @property
    def upcoming(self) -> Spec:
        """The spec of the next step."""
        return self._gatherer.spec_of(self.taken) or (self.spec.later if self._has_stepped else self.spec)

    @property
    def tally(self) -> Tally:
        """Of the steps since the start. Without batches, they must have been watched."""
        return self._gatherer.tally

    @property
    def history(self) -> MetricHistory:
        return self.tally.history

    def advance(self) -> Executor:
        """Make the next step ready, with its batch, and return its executor."""
        self._gatherer.fill(self._upcoming_executor(), self.taken)
        return self.executor

    def run(
        self, count: int, watcher: Watcher | None = None, *, gathers: bool = True, waits: bool = True
    ) -> StepCounter:
        """Take `count` steps, or fewer if `until` holds. Unless it `waits`, the last burst may run on.

        Unless it `gathers`, nothing is validated, and each output is that of the last step.
        """
        self._gatherer.begin(self.executor.workload, range(self.taken, self.taken + count), gathers)
        self._counter = StepCounter(count)
        return self.finish(watcher, waits)

    def finish(self, watcher: Watcher | None = None, waits: bool = True) -> StepCounter:
        """Take the steps that are left of a run, as after `restore`."""
        counter, gatherer = self._counter, self._gatherer
        while not counter.is_over:
            executor, start = self._upcoming_executor(), self.taken
            # A plan's first step is timed alone, since it may be slow.
            is_alone = self.spec.following or (watcher and not counter.taken)
            seconds = None if is_alone else self._step_seconds.get(executor.workload)
            size = counter.next_burst(seconds, bool(self.spec.steps.until)) if seconds else 1
            began = time.perf_counter()
            size = gatherer.launch(executor, range(start, start + size), bool(watcher))
            if not waits and counter.taken + size == counter.count:
                return counter
            taken, has_ended = self.settle()
            seconds = self._step_seconds[executor.workload] = (time.perf_counter() - began) / size
            counter.add(taken, has_ended, seconds)
            if watcher or self.spec.batches:
                gatherer.add(executor, range(start, self.taken), counter.is_over)
            if watcher:
                watcher(counter, gatherer.records.since(start))
        gatherer.end()
        return counter

    def settle(self) -> tuple[int, bool]:
        """As the executor does. A fault names the operator that met it."""
        taken, has_ended = settle(self.executor, self.spec)
        self._has_stepped = True
        self.taken = self._gatherer.records.step = self.taken + taken
        if has_ended and (guard := self.executor.plan.guard):
            self.executor.variables[guard].write(None)  # The loop may go on.
        return taken, has_ended

    def saved(self) -> dict[str, Array]:
        """All that the one watched run since `start` has done. It has taken a step at least."""
        arrays = {key: variable.read() for key, variable in self._lasting().items()}
        return {**arrays, **self._counter.saved(), **self.tally.saved()}

    def restore(self, saved: Mapping[str, Array]) -> None:
        """Right after `start`, go to where a run of the same spec was `saved`."""
        self._counter = StepCounter.restored(self._first.steps.count, saved)
        self._gatherer.begin(self.executor.workload, range(self._counter.count), True)
        # Into the last step that was taken, as it has left things.
        self.taken, self._has_stepped = self._counter.taken - 1, self._counter.taken > 1
        self._upcoming_executor()
        self.taken = self._gatherer.records.step = self._counter.taken
        self._has_stepped = True
        for key, variable in self._lasting().items():
            variable.write(saved[key])
        self.tally.restore(saved, self.taken)

    def result(self, name: str) -> Array:
        """An output, as the last run has gathered it or the last step has left it, or a state."""
        held = self._gatherer.results.get(name, self._results.get(name))
        return self.variable(name).read() if held is None else held

    def results(self, on_device: bool = False) -> dict[str, Array | DeviceArray]:
        """Of the last run, as new arrays."""
        return {name: (self._on_device if on_device else self.result)(name) for name in self.spec.results}

    def returned(self, on_device: bool = False) -> dict[str, Array | DeviceArray]:
        """What Python gets: the results, and the metrics of the latest validation."""
        means = self.tally.validation_results() if self.spec.batches else {}
        return self.results(on_device) | {
            name: self.launcher.to_device(mean) if on_device else mean for name, mean in means.items()
        }

    def write_result(self, name: str, array: Array | DeviceArray) -> None:
        """To a caller's array of the right shape and dtype."""
        variable = self.variable(name)
        if not array.size or not self.launcher.can_borrow(array):
            variable.read_into(array)
        elif not variable.loan:
            variable.read_into(self.launcher.borrow(array, variable.tensor, True, self.executor.plan.target))

    def variable(self, name: str) -> Variable:
        """Where a result is."""
        return (
            self._gatherer.records.stack(name)
            if name in self._gatherer.records.tensors
            else self._of_last_step(name)
        )

    def next_inputs(self) -> dict[str, Array]:
        """What the graph of the next step would read, with its hidden inputs."""
        executor = self.advance()
        return {name: executor.variables[name].read() for name in executor.inputs}

    def release(self) -> None:
        """Let go of the caller's arrays. Only `start` may follow."""
        self._given, self._data_sets, self._results = {}, {}, {}
        del self._gatherer
        for executor in self._executors.values():
            executor.release()

    def _of_last_step(self, name: str) -> Variable:
        return self.executor.variables[self.executor.plan.states.get(name, name)]

    def _lasting(self) -> dict[str, Variable]:
        """What the steps so far have left on the device. Outputs count only once no step will follow."""
        outputs = self.spec.outputs if self._counter.is_over else ()
        return (
            {f"state/{name}": self._of_last_step(name) for name in self.spec.states}
            | {f"output/{name}": self._of_last_step(name) for name in outputs}
            | {
                f"record/{name}": self._gatherer.records.stack(name)
                for name in self._gatherer.records.tensors
            }
        )

    def _upcoming_executor(self) -> Executor:
        if (upcoming := self.upcoming) is not self.spec:
            self.replace(upcoming, {})
        return self.executor

    def _enter(
        self, spec: Spec, arrays: Arrays, kept: Collection[str], restarts: bool, in_place: bool = False
    ) -> None:
        graph = spec.ranged.graph
        states = {*spec.states, *graph.states}
        given = {name: self._given[name] for name in kept}
        given |= {name: array for name, array in arrays.items() if name not in states}
        skipped = {*given, *states, *spec.data_sets}
        others = [name for name in graph.inputs if name not in skipped]
        values: dict[str, Array | DeviceArray | None] = dict(fit_inputs(spec, arrays))
        values |= {name: spec.load(name) for name in others if self._uploaded.get(name) != spec.inputs[name]}
        values |= {name: self._start_of(spec, name) for name in states if restarts and name not in arrays}
        if is_same := bool(self._executors) and spec is self.spec:
            executor, workload = self.executor, self.executor.workload
        else:
            workload = self._workload_of(spec, {**given, **arrays, **self._data_sets})
            executor = self._executors.get(workload.identity) or Executor(workload, self._variables)
        results = {}
        # The schedules of other targets read aligned vectors.
        if in_place and self.launcher.place == HOST and executor.plan.target.is_cpu:
            results = _new_large_outputs(spec, workload.plan)
            lent = {name: values[name] for name in given.keys() & values.keys()} | results
            values |= {name: on_host(array) for name, array in lent.items() if _is_worth_lending(array)}
        executor.bind(values, workload)
        if not is_same:
            self.executor = self._executors[executor.workload.identity] = executor
        self.spec, self._results, self._has_stepped = spec, results, False
        self._given, self._uploaded = given, {name: spec.inputs[name] for name in others}

    def _start_of(self, spec: Spec, state: str) -> Array | None:
        entry = spec.inputs[state]
        if isinstance(entry.source, Zeros):
            return None
        if state not in self._starts or self._starts[state][0] != entry:
            self._starts[state] = entry, spec.load(state)
        return self._starts[state][1]

    def _on_device(self, name: str) -> DeviceArray:
        if name in self._gatherer.results:
            return self.launcher.to_device(self._gatherer.results[name])
        return self.variable(name).copied() if self.spec.has_steps else self.executor.take(name)


def _new_large_outputs(spec: Spec, plan: Plan) -> dict[str, Array]:
    """With steps, outputs may be states or records, which keep their own memory."""
    outputs = () if spec.has_steps else (plan.buffers[name].tensor for name in spec.outputs)
    tensors = (output for output in outputs if output.nbytes >= _LEAST_BYTES_IN_PLACE)
    return {tensor.name: np.empty(tensor.shape, tensor.dtype.numpy) for tensor in tensors}


def _is_worth_lending(array: object) -> TypeGuard[Array]:
    return isinstance(array, np.ndarray) and array.nbytes >= _LEAST_BYTES_IN_PLACE and array.flags.aligned
