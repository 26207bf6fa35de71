"""A spec's steps in the reference."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from dynfuse import reference
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline.arrays import Arrays, load_inputs, on_host
from dynfuse.spec import Spec


def evaluate_spec(
    spec: Spec, arrays: Arrays | None = None, on_step: Callable[[], None] | None = None
) -> dict[str, Array]:
    """What a run should return."""
    records: dict[str, list[Array]] = {name: [] for name in spec.recorded}
    results: dict[str, Array] = {}
    for results in _steps(spec, arrays, spec.steps.count):
        for name, values in records.items():
            values.append(results[name])
        if on_step:
            on_step()
    return results | {name: np.stack(values) for name, values in records.items()}


def _steps(spec: Spec, arrays: Arrays | None, count: int) -> Iterator[dict[str, Array]]:
    """Each step's outputs, and the core states after it."""
    values = on_host(load_inputs(spec, arrays))
    until = [spec.steps.until] if spec.steps.until else []
    for step, repeats in [(spec, count)] if spec.later is spec else [(spec, 1), (spec.later, count - 1)]:
        next_values = {name: holder for name, holder in step.graph.states.items() if name in step.states}
        graph = replace(step.graph, outputs=(*step.outputs, *next_values.values()))
        values |= {
            name: step.load(name)
            for name in graph.constants
            if name not in values or step.inputs[name].tensor != spec.inputs[name].tensor
        }
        prepared: dict[str, Array] | None = {} if repeats > 1 else None
        for _ in range(repeats):
            computed = reference.evaluate(graph, values, until, prepared)
            values |= {name: np.array(computed[holder]) for name, holder in next_values.items()}
            yield {
                name: computed[name] if name in step.outputs else np.array(values[name])
                for name in step.results
            }
            if until and computed[until[0]].item():
                return
