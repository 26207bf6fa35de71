"""Notices that a run has diverged, and finds the step and the tensor where that began."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from dynfuse.errors import first_few
from dynfuse.experiments.diagnose.first_mismatch import find_first_mismatch
from dynfuse.experiments.diagnose.overflow import kernel_of, overflows, trace_non_finite
from dynfuse.experiments.diagnose.tolerances import default_rtols, is_finite
from dynfuse.experiments.records import FirstMismatch
from dynfuse.graph.model import Graph, Number, Operation, Stage
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline import Engine, Stepper
from dynfuse.pipeline.epochs import Epochs
from dynfuse.pipeline.metrics import MetricHistory
from dynfuse.pipeline.tally import Tally
from dynfuse.plan.model import Plan
from dynfuse.runtime import Progress
from dynfuse.spec import Spec
from dynfuse.spec.language.sections import Tolerance

#: A replay checks the weights whenever it has gone this part of the remaining way.
_STRIDES = 16


@dataclass(frozen=True)
class Divergence:
    #: The steps after which it showed.
    steps: int
    detail: str


def diverged_metric(history: MetricHistory, start: int = 0) -> Divergence | None:
    """The first value that isn't finite after `start` steps."""
    found = []
    for name in history.names:
        values = history.curve(name)[start:]
        for index in np.flatnonzero(~np.isfinite(values))[:1].tolist():
            step = start + index + 1
            found.append(Divergence(step, f"'{name}' is {values[index]} in step {step:,}"))
    for step, means in reversed(history.validations):
        if step < start:
            break
        found += [
            Divergence(step, f"'{name}' is {mean} in the validation after step {step:,}")
            for name, mean in means.items()
            if not math.isfinite(mean)
        ]
    return min(found, key=lambda each: each.steps, default=None)


def diverged_weights(spec: Spec, stepper: Stepper) -> Divergence | None:
    names, steps = (
        [f"'{name}'" for name in spec.trained if not is_finite(stepper.result(name))],
        stepper.taken,
    )
    detail = f"the weights {first_few(names, 3)} are not finite after step {steps:,}"
    return Divergence(steps, detail) if names else None


def find_divergence(
    spec: Spec, engine: Engine, divergence: Divergence, saved: Mapping[str, Array] | None, progress: Progress
) -> FirstMismatch:
    """Steps repeat bit for bit, so they are taken again: from where the run was `saved`, if all was well."""
    number, step, inputs = _first_bad_step(spec, engine, divergence.steps, saved, progress)
    got, place = _outputs(engine, step, inputs), f"in step {number:,}"
    watched = (*Tally(spec).history.names, *(step.graph.states[name] for name in spec.trained))
    suspects = [name for name in watched if not is_finite(got[name])]
    states = {name: got[holder] for name, holder in step.graph.states.items()}
    validation = _validation_steps(spec, inputs | states)
    while not suspects and (batch := next(validation, None)):
        (step, inputs), place = batch, f"in the validation after step {number:,}"
        got = _outputs(engine, step, inputs)
        suspects = [name for name in spec.metrics if not is_finite(got[name])]
    if suspects:
        found = _cause(engine, step, inputs, suspects)
    else:
        found = FirstMismatch(kernel=None, detail="every batch's results are finite when it is run again")
    return found.model_copy(update={"detail": f"{place}, {found.detail}", "step": number})


def _outputs(engine: Engine, step: Spec, inputs: Mapping[str, Array]) -> dict[str, Array]:
    executor = engine.workload(step).bind(inputs)
    executor.launch()
    return executor.outputs()


def _validation_steps(spec: Spec, known: Mapping[str, Array]) -> Iterator[tuple[Spec, dict[str, Array]]]:
    """Each with its inputs."""
    if not (spec.batches and spec.batches.validation):
        return
    epochs = Epochs(spec, spec.batches.validation, {})
    for number in range(epochs.split.steps):
        step = spec.for_batch(epochs.window(number).batch)
        arrays = {**known, **epochs.take(epochs.positions(range(number, number + 1)))}
        yield step, {name: arrays[name] if name in arrays else step.load(name) for name in step.graph.inputs}


def _cause(engine: Engine, step: Spec, inputs: dict[str, Array], suspects: list[str]) -> FirstMismatch:
    """`suspects` are outputs that aren't finite on the device."""
    graph, workload = step.graph, engine.workload(step)
    data = inputs | {name: step.load(name) for name in graph.constants}
    if found := _first_non_finite(graph, data, workload.plan, suspects):
        return found
    rtols = default_rtols(graph, step.options.tf32)
    found = find_first_mismatch(graph, data, workload.bind(inputs), suspects, Tolerance(), rtols)
    detail = f"'{suspects[0]}' isn't finite, though it is in the reference: {found.detail}"
    return found.model_copy(update={"detail": detail, "tensor": found.tensor or suspects[0]})


def _first_bad_step(
    spec: Spec, engine: Engine, last: int, saved: Mapping[str, Array] | None, progress: Progress
) -> tuple[int, Spec, dict[str, Array]]:
    """Its number, spec and inputs. The weights may have gone bad before the `last`, and never recover."""
    stepper = engine.stepper()

    def take_steps(count: int) -> None:
        stepper.run(count, lambda *_: progress("Looking for the cause", stepper.taken, last), gathers=False)

    def start() -> None:
        stepper.start(spec, {})
        if saved:
            stepper.restore(saved)

    start()
    if saved and (stepper.taken >= last or diverged_weights(spec, stepper)):
        saved = None
        start()
    while True:
        sound, stride = stepper.taken, max((last - stepper.taken) // _STRIDES, 1)
        before = (stepper.upcoming, stepper.next_inputs()) if stride == 1 else None
        take_steps(stride)
        if stepper.taken == last or diverged_weights(spec, stepper):
            if before:
                return stepper.taken, *before
            last = stepper.taken
            start()
            take_steps(sound - stepper.taken)


def _first_non_finite(
    graph: Graph, data: Mapping[str, Array], plan: Plan, suspects: list[str]
) -> FirstMismatch | None:
    """In the reference, among the tensors that lead to the `suspects`."""
    path, values = trace_non_finite(graph, data, suspects)
    if not path:
        return None
    read = dict.fromkeys(name for operation, _ in path for name in operation.reads if name in data)
    for name in read:
        # A constant's infinities are likely to be a mask's.
        if np.isnan(data[name]).any() or (name in graph.inputs and not is_finite(data[name])):
            detail = f"the first tensor that isn't finite is the input '{name}': {_damage(data[name])}"
            return FirstMismatch(kernel=None, detail=detail, tensor=name)
    operation, name = next((each for each in path if _is_origin(*each, values)), path[0])
    detail = (
        f"the first tensor that isn't finite is '{name}', the result of {operation.operator.name}: "
        f"{_damage(values[name])}"
    )
    if overflows(operation, name, values):
        detail += f", since it overflows {graph.tensors[name].dtype}"
    kernel = kernel_of(operation, plan)
    return FirstMismatch(kernel=kernel, detail=detail, tensor=name, operator=kernel and operation.name)


def _is_origin(operation: Operation, name: str, values: Mapping[str, Array]) -> bool:
    """A mask's infinities are meant, and so are those that only come from them."""
    if np.isnan(values[name]).any() or overflows(operation, name, values):
        return True
    numbers = (each.value for each in operation.inputs if isinstance(each, Number))
    operands = (*map(np.asarray, numbers), *(values[each] for each in operation.reads))
    return operation.stage is Stage.RUN and all(map(is_finite, operands))


def _damage(array: Array) -> str:
    if array.size == 1:
        return f"it is {array.item()}"
    counts = {"NaN": np.isnan(array).sum(), "infinite": np.isinf(array).sum()}
    found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"it has {found} among its {array.size:,} elements"
