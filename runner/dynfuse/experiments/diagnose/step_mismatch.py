"""Finds the first step, and in it the first kernel, whose result differs from the reference."""

from dynfuse import reference
from dynfuse.experiments.diagnose.first_mismatch import find_first_mismatch
from dynfuse.experiments.diagnose.first_operator import with_first_operator
from dynfuse.experiments.diagnose.overflow import find_overflow
from dynfuse.experiments.diagnose.tolerances import compare_arrays, default_rtols, is_finite
from dynfuse.experiments.records import FirstMismatch
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline import Engine
from dynfuse.runtime import Progress
from dynfuse.spec import Spec
from dynfuse.spec.language.sections import Tolerance

#: The reference is slow, and a kernel that is at fault seldom waits longer to show it.
_MOST_STEPS = 200


def find_step_mismatch(
    spec: Spec, engine: Engine, taken: int, tolerance: Tolerance, is_spoilt: bool, progress: Progress
) -> FirstMismatch:
    """Each step of the reference starts from the device's states, so rounding errors do not add up.

    If the run `is_spoilt` by infinities or NaNs, an overflow counts even though the reference shares it.
    """
    count = min(taken, _MOST_STEPS)
    stepper, earlier = engine.stepper(), None
    stepper.start(spec, {})
    for number in range(count):
        progress("Looking for the cause", number, count)
        step, inputs = stepper.upcoming, stepper.next_inputs()
        graph, workload = step.graph, engine.workload(step)
        if step is not earlier:
            earlier, rtols = step, default_rtols(graph, step.options.tf32)
            constants, prepared = {name: step.load(name) for name in graph.constants}, dict[str, Array]()
        data = constants | inputs
        executor = workload.bind(inputs)
        executor.launch()
        got, wanted = executor.outputs(), reference.evaluate(graph, data, prepared=prepared)
        found = None
        if wrong := [
            name for name in got if not compare_arrays(got[name], wanted[name], tolerance, rtols[name]).passed
        ]:
            fresh = workload.bind(inputs)  # The step may have overwritten the other's states.
            found = find_first_mismatch(graph, data, fresh, wrong, tolerance, rtols)
        elif is_spoilt:
            infinite = [name for name in got if not is_finite(got[name])]
            found = find_overflow(graph, data, workload.plan, infinite)
        if found and found.tensor:
            found = with_first_operator(found, step, data, engine, tolerance)
            detail = f"in step {number + 1:,}, {found.detail}"
            return found.model_copy(update={"detail": detail, "step": number + 1})
        stepper.run(1, gathers=False)
    scope = "each step" if count == taken else f"each of the first {count} steps"
    return FirstMismatch(kernel=None, detail=f"{scope} agrees with the reference, given the same states")
