"""A spec's steps in the reference."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from dynfuse import reference
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline.arrays import Arrays, data_sets, load_inputs, on_host
from dynfuse.pipeline.epochs import Epochs
from dynfuse.pipeline.tally import Tally
from dynfuse.spec import Spec


def evaluate_spec(
    spec: Spec, arrays: Arrays | None = None, on_step: Callable[[], None] | None = None
) -> dict[str, Array]:
    """What a run should return."""
    run, tally = _Run(spec, arrays or {}), Tally(spec)
    records: dict[str, list[Array]] = {name: [] for name in spec.recorded}
    results: dict[str, Array] = {}
    for number in range(spec.steps.count):
        results, positions, has_ended = run.take(number)
        for name, interval in spec.recorded.items():
            records[name] += [] if number % interval else [results[name]]
        tally.add_steps(results, 1, positions)
        is_last = has_ended or number + 1 == spec.steps.count
        if run.validation and (is_last or (number + 1) % tally.history.steps_per_epoch == 0):
            tally.add_validation(run.validate(run.validation))
        if on_step:
            on_step()
        if has_ended:
            break
    stacks = {name: np.stack(values) for name, values in records.items()}
    return results | stacks | tally.results() | tally.validation_results()


class _Run:
    def __init__(self, first: Spec, arrays: Arrays) -> None:
        self._first = self._step = first
        self._values = on_host(load_inputs(first, arrays)) | {x: first.load(x) for x in first.graph.constants}
        self._prepared: dict[str, Array] = {}
        sets, batches = data_sets(first, arrays), first.batches
        self._training = batches and Epochs(first, batches.training, sets)
        self.validation = batches and batches.validation and Epochs(first, batches.validation, sets)

    def take(self, number: int) -> tuple[dict[str, Array], Array | None, bool]:
        """The step's outputs and the core states after it, its examples, and whether it is the last."""
        if self._training:
            step, positions = self._fed(self._training, number)
        else:
            step, positions = self._first.later if number else self._first, None
        until = [step.steps.until] if step.steps.until else []
        next_values = {name: holder for name, holder in step.graph.states.items() if name in step.states}
        computed = self._evaluate(step, (*step.outputs, *next_values.values()), until)
        self._values |= {name: np.array(computed[holder]) for name, holder in next_values.items()}
        results = {x: computed[x] if x in step.outputs else np.array(self._values[x]) for x in step.results}
        return results, positions, any(computed[name].item() for name in until)

    def validate(self, epochs: Epochs) -> Iterator[tuple[dict[str, Array], int, int]]:
        for number in range(epochs.split.steps):
            step, positions = self._fed(epochs, number)
            yield self._evaluate(step, step.outputs, []), 1, len(positions)

    def _fed(self, epochs: Epochs, number: int) -> tuple[Spec, Array]:
        positions = epochs.positions(range(number, number + 1))
        self._values |= epochs.take(positions)
        return self._first.for_batch(epochs.window(number).batch), positions

    def _evaluate(self, step: Spec, outputs: tuple[str, ...], kept: list[str]) -> dict[str, Array]:
        if step is not self._step:
            before = self._step.inputs
            changed = (
                x
                for x in step.graph.constants
                if x not in before or step.inputs[x].tensor != before[x].tensor
            )
            self._values |= {name: step.load(name) for name in changed}
            self._step, self._prepared = step, {}
        # What a single step prepares is dropped as soon as it has been read.
        repeats = step.steps.count > 1 and not step.following
        graph = replace(step.graph, outputs=outputs)
        return reference.evaluate(graph, self._values, kept, self._prepared if repeats else None)
