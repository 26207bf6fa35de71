"""Computes a run's metrics on its validation examples, from the states as they stand."""

from collections.abc import Callable, Iterator, MutableMapping

from cachetools import LRUCache

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.faults import settle
from dynfuse.pipeline.feeds import Feed
from dynfuse.runtime import Executor, Workload
from dynfuse.runtime.execution.records import Records
from dynfuse.runtime.execution.variables import Variable
from dynfuse.spec import Spec

_WARM_PLANS = 4


class Validator:
    def __init__(
        self,
        first: Spec,
        feed: Feed,
        workload_of: Callable[[Spec], Workload],
        variables: MutableMapping[Tensor, Variable],
    ) -> None:
        """`variables` are those of the run. Its executor must catch up after a validation."""
        self._first, self._feed, self._workload_of, self._variables = first, feed, workload_of, variables
        self._executors = LRUCache[object, Executor](_WARM_PLANS)
        self._step = 0

    def run(self) -> Iterator[tuple[dict[str, Array], int, int]]:
        """For each window: the metrics of its steps, their number, and the size of their batches."""
        epochs = self._feed.epochs
        step, self._step = self._step, self._step + epochs.split.steps
        while step < self._step:
            window = epochs.window(step)
            spec = self._first.for_batch(window.batch)
            workload = self._workload_of(spec)
            executor = self._executors.get(workload.identity) or Executor(workload, self._variables)
            self._executors[workload.identity] = executor
            executor.bind({}, workload)
            metrics = Records(workload.launcher)
            metrics.begin(workload, dict.fromkeys(spec.metrics, 1), window.steps)
            executor.launch(
                len(window.steps), metrics.append, self._feed.filler(window, step, executor.variables)
            )
            settle(executor, spec)
            yield metrics.since(step), len(window.steps), window.batch.size
            step = window.steps.stop
