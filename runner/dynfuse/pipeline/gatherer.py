"""What goes on between a run's steps: batches go in, and records, metrics and collected rows come out."""

from collections.abc import Mapping, MutableMapping
from functools import cached_property

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.arrays import Arrays
from dynfuse.pipeline.epochs import Epochs
from dynfuse.pipeline.feeds import Feed, WorkloadOf, open_feed
from dynfuse.pipeline.tally import Tally
from dynfuse.pipeline.validator import Validator
from dynfuse.runtime import Executor, Workload
from dynfuse.runtime.devices.capacity import RecordError
from dynfuse.runtime.execution.records import Records
from dynfuse.runtime.execution.variables import Variable
from dynfuse.runtime.launcher import Buffer
from dynfuse.spec import Spec


class Gatherer:
    """For one set of states, from their start."""

    def __init__(self, first: Spec, records: Records, tallied: Records) -> None:
        """`records` take the outputs that a run stacks, and `tallied` those of one burst for the tally."""
        self._first, self.records, self._tallied = first, records, tallied
        self._feed: Feed | None = None
        self._validator: Validator | None = None
        self._steps, self._gathers = range(0), False
        #: The results of the last run that are not on the device.
        self.results: dict[str, Array] = {}

    @cached_property
    def tally(self) -> Tally:
        return Tally(self._first)

    def open_feeds(
        self,
        data_sets: Mapping[str, Array],
        inputs: Arrays,
        workload_of: WorkloadOf,
        variables: MutableMapping[Tensor, Variable],
    ) -> None:
        first, batches = self._first, self._first.batches
        assert batches
        passes = -(-first.steps.count // batches.steps_per_epoch)
        arrays = {**inputs, **data_sets}
        beside = workload_of(first, arrays)
        splits = filter(None, (batches.training, batches.validation))
        epochs = (Epochs(first, each, data_sets, not beside.plan.target.is_cpu) for each in splits)
        self._feed, *others = (open_feed(each, passes, beside, workload_of) for each in epochs)
        for feed in others:
            self._validator = Validator(first, feed, lambda step: workload_of(step, arrays), variables)

    def spec_of(self, step: int) -> Spec | None:
        """None without batches."""
        return self._first.for_batch(self._feed.epochs.window(step).batch) if self._feed else None

    def begin(self, workload: Workload, steps: range, gathers: bool) -> None:
        """A run. Unless it `gathers`, nothing is validated, and each output is that of the last step."""
        self._steps, self._gathers, self.results = steps, gathers, {}
        try:
            self.records.begin(workload, self._first.recorded if gathers else {}, steps)
        except RecordError as error:
            raise SpecError(error.cause, self._first.place_of(error.tensor, "record")) from None

    def fill(self, executor: Executor, step: int) -> None:
        """Give this step its batch, and launch nothing."""
        if self._feed:
            self._feed.filler(self._feed.epochs.window(step), step, executor.variables)(0)
            executor.launcher.wait()

    def launch(self, executor: Executor, steps: range, is_watched: bool) -> int:
        """Enqueue these steps, or as many of them as have their batches at hand. Returns their number."""
        tallied, fill = list(self.tally.history.names) if is_watched or self._feed else [], None
        if feed := self._feed:
            window, per_epoch = feed.epochs.window(steps.start), feed.epochs.split.steps
            steps = range(steps.start, min(steps.stop, window.steps.stop))
            fill = feed.filler(window, steps.start, executor.variables)
            if self._first.steps.until or steps.start // per_epoch == self._steps[-1] // per_epoch:
                tallied += self._first.collected
        self._tallied.begin(executor.workload, dict.fromkeys(tallied, 1), steps)
        stacks = [each for each in (self.records, self._tallied) if each.tensors]

        def append(buffers: Mapping[str, Buffer]) -> None:
            for each in stacks:
                each.append(buffers)

        executor.launch(len(steps), append if stacks else None, fill)
        return len(steps)

    def add(self, executor: Executor, taken: range, is_last: bool) -> None:
        """Those of the launched steps that were taken, once they have settled."""
        self._tallied.step = taken.stop
        positions = self._feed.epochs.positions(taken) if self._feed else None
        self.tally.add_steps(self._tallied.since(taken.start), len(taken), positions)
        ends_epoch = taken.stop % self.tally.history.steps_per_epoch == 0
        if self._validator and self._gathers and (is_last or ends_epoch):
            self.tally.add_validation(self._validator.run())
            executor.bind({})

    def end(self) -> None:
        self.results = self.tally.results() if self._feed and self._gathers else {}
