"""Inputs that stand for a loop's steps when its kernels are tuned."""

from dynfuse.ir.dtypes import Array
from dynfuse.pipeline.arrays import Arrays
from dynfuse.pipeline.stepping import Stepper
from dynfuse.spec import Spec

#: Of a longer run, only so many steps count.
_MOST_STEPS = 512


def midway_inputs(stepper: Stepper, spec: Spec, arrays: Arrays) -> dict[str, Array]:
    """Of a later step, halfway through a run: attention's best tiling depends on how full its cache is."""
    count = min(spec.steps.count, _MOST_STEPS)
    if spec.steps.until:
        stepper.start(spec, arrays)
        count = stepper.run(count).taken
    stepper.start(spec, arrays)
    if count > 1 or spec.following:
        stepper.run(max(count // 2, 1))
    return stepper.next_inputs()
