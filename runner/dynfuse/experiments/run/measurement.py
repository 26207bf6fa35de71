"""Takes a compiled spec's results and times: of a single launch, or of a run of steps."""

import statistics
import time
from dataclasses import dataclass, field

from dynfuse.experiments.records import StepTimes
from dynfuse.experiments.run.rendering import Renderer
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline import Engine, Progression, Stepper, load_inputs
from dynfuse.pipeline.arrays import on_host
from dynfuse.runtime import Progress
from dynfuse.spec import Spec
from dynfuse.spec.resolve.buckets import crop_array

_MOST_PROFILE_PASSES = 5
#: A longer run of steps has been timed well enough by taking them.
_LONGEST_REPEATED_SECONDS = 0.25


@dataclass(frozen=True)
class Measurement:
    results: dict[str, Array]
    steps: StepTimes
    #: Microseconds for whole runs, and for each kernel of the last step. Both are empty if `repeat` is 0.
    samples: list[float]
    kernel_times: dict[str, float]
    step_batches: list[tuple[int, float]] = field(default_factory=list)


def measure_launch(spec: Spec, engine: Engine, repeat: int | None, progress: Progress) -> Measurement:
    progress("Running", 0, 0)
    binding = engine.workload(spec).bind(load_inputs(spec))
    start = time.perf_counter()
    binding.launch()
    binding.wait()
    seconds = time.perf_counter() - start
    results = {name: crop_array(array, spec.output_shapes[name]) for name, array in binding.outputs().items()}

    progress("Timing", 0, 0)
    count = _usual_samples(seconds) if repeat is None else repeat
    samples = binding.time_runs(count) if count else []
    kernel_times = binding.profile(min(count, _MOST_PROFILE_PASSES)) if count else {}
    step_us = statistics.median(samples or [seconds * 1e6])
    return Measurement(
        results, StepTimes(taken=1, first_us=step_us, median_us=step_us), samples, kernel_times
    )


def measure_steps(
    spec: Spec, engine: Engine, repeat: int | None, progress: Progress, renderer: Renderer
) -> Measurement:
    stepper = engine.stepper()
    progression, run_us = _run(stepper, spec, "Steps", progress, renderer)
    renderer.end_steps()
    results = on_host(stepper.results())
    taken, step_seconds = progression.taken, progression.median_us / 1e6

    # The first run's own time would count what a driver does only once.
    warm_seconds = taken * step_seconds
    usual = _usual_samples(warm_seconds) if warm_seconds < _LONGEST_REPEATED_SECONDS else 0
    runs = [_run(stepper, spec, "Timing", progress) for _ in range(usual if repeat is None else repeat)]
    progressions, samples = zip(*runs or [(progression, run_us)], strict=True)
    steps = StepTimes(
        taken=taken,
        first_us=statistics.median(each.first_us for each in progressions),
        median_us=statistics.median(each.median_us for each in progressions),
    )
    if repeat == 0:
        return Measurement(results, steps, [], {})

    progress("Timing", 0, 0)
    # The states as the run has left them, since attention's time follows the keys in its cache.
    inputs = stepper.next_inputs() if taken > 1 else load_inputs(spec)
    workload = stepper.workload
    del stepper  # The device may have no room for two sets of states.
    passes = min(_usual_samples(step_seconds), _MOST_PROFILE_PASSES)
    typical = progressions[samples.index(statistics.median_low(samples))]
    return Measurement(results, steps, list(samples), workload.bind(inputs).profile(passes), typical.batches)


def _run(
    stepper: Stepper, spec: Spec, label: str, progress: Progress, renderer: Renderer | None = None
) -> tuple[Progression, float]:
    """All the steps from the start, and their microseconds."""

    def watch(progression: Progression, records: dict[str, Array]) -> None:
        progress(label, progression.taken, progression.count)
        if renderer:
            renderer.add_steps(records)

    progress(label, 0, spec.steps.count)
    stepper.start(spec, {})
    start = time.perf_counter()
    progression = stepper.run(spec.steps.count, watch)
    return progression, (time.perf_counter() - start) * 1e6


def _usual_samples(seconds_per_run: float) -> int:
    return 7 if seconds_per_run < 0.02 else 3 if seconds_per_run < 2 else 1
