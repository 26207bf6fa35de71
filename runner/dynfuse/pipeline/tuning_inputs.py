"""The inputs that a spec's kernels are tuned on."""

from dynfuse.pipeline.arrays import Arrays, load_inputs
from dynfuse.pipeline.stepper import Stepper
from dynfuse.spec import Spec

#: Of a longer run, only so many steps count.
_MOST_STEPS = 512


def tuning_inputs(stepper: Stepper, spec: Spec, step: Spec, arrays: Arrays) -> Arrays:
    """For one of a spec's distinct steps.

    Later ones get the states of halfway through a run, since attention's tiling depends on its cache.
    """
    if spec.batches:
        return load_inputs(step, arrays)
    if not spec.states or step is not spec.later:
        return load_inputs(spec, arrays)
    count = min(spec.steps.count, _MOST_STEPS)
    if spec.steps.until:
        stepper.start(spec, arrays)
        count = stepper.run(count).taken
    stepper.start(spec, arrays)
    if count > 1 or spec.following:
        stepper.run(max(count // 2, 1))
    return stepper.next_inputs()
