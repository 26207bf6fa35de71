"""Takes a compiled spec's results and times: of a single launch, or of a run of steps."""

import statistics
import time
from dataclasses import dataclass, field

from dynfuse.experiments.diagnose.divergence import Divergence
from dynfuse.experiments.records import StepTimes
from dynfuse.experiments.run.checkpointing import Checkpointer
from dynfuse.experiments.run.metric_watch import MetricWatch, OnMetrics
from dynfuse.experiments.run.rendering import Renderer
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline import Engine, StepCounter, Stepper
from dynfuse.pipeline.arrays import on_host
from dynfuse.pipeline.tally import Tally
from dynfuse.runtime import Progress
from dynfuse.spec import Spec

_MOST_PROFILE_PASSES = 5
#: A longer run of steps has been timed well enough by taking them.
_LONGEST_REPEATED_SECONDS = 0.25
_MOST_BURSTS = 200


@dataclass(frozen=True)
class Measurement:
    results: dict[str, Array]
    steps: StepTimes
    tally: Tally
    divergence: Divergence | None
    #: Microseconds for whole runs, and for each kernel of the last step. Both are empty if `repeat` is 0.
    samples: list[float]
    kernel_times: dict[str, float]
    step_batches: list[tuple[int, float]] = field(default_factory=list)


def measure(
    spec: Spec,
    engine: Engine,
    repeat: int | None,
    progress: Progress,
    renderer: Renderer,
    on_metrics: OnMetrics | None,
    checkpointer: Checkpointer | None,
) -> Measurement:
    stepper = engine.stepper()
    metrics = MetricWatch(spec, stepper, on_metrics)
    counter, run_us = _run(
        stepper, spec, "Steps" if spec.has_steps else "Running", progress, renderer, metrics, checkpointer
    )
    metrics.finish()
    if checkpointer and not metrics.divergence:
        checkpointer.save_end(stepper)
    renderer.end_steps()
    results, tally, divergence = on_host(stepper.results()), stepper.tally, metrics.divergence
    taken, step_seconds = counter.taken, counter.median_us / 1e6

    # The first run's own time would count what a driver does only once.
    warm_seconds = taken * step_seconds
    is_long = spec.has_steps and warm_seconds >= _LONGEST_REPEATED_SECONDS
    count = (0 if is_long or spec.batches else _usual_samples(warm_seconds)) if repeat is None else repeat
    count = 0 if divergence else count
    progress("Timing", 0, 0)
    if spec.has_steps:
        runs = [_run(stepper, spec, "Timing", progress) for _ in range(count)] or [(counter, run_us)]
    else:
        samples = stepper.executor.time_runs(count) if count else [run_us]
        runs = [(StepCounter(1, 1, batches=[(1, sample)]), sample) for sample in samples]
    counters, samples = [each for each, _ in runs], [each for _, each in runs]
    steps = StepTimes(
        taken=taken,
        first_us=statistics.median(each.first_us for each in counters),
        median_us=statistics.median(each.median_us for each in counters),
        resumed_after=checkpointer.resumed_after if checkpointer else None,
    )
    if repeat == 0:
        return Measurement(results, steps, tally, divergence, [], {})

    # The states as the run has left them, since attention's time follows the keys in its cache.
    # But with batches, the next one might not be full.
    if (taken == 1 and spec.states) or spec.batches:
        stepper.start(spec, {})
    kernel_times = stepper.advance().profile(min(_usual_samples(step_seconds), _MOST_PROFILE_PASSES))
    typical = counters[samples.index(statistics.median_low(samples))]
    bursts = _joined(typical.batches) if spec.has_steps else []
    return Measurement(results, steps, tally, divergence, samples, kernel_times, bursts)


def _run(
    stepper: Stepper,
    spec: Spec,
    label: str,
    progress: Progress,
    renderer: Renderer | None = None,
    metrics: MetricWatch | None = None,
    checkpointer: Checkpointer | None = None,
) -> tuple[StepCounter, float]:
    """All the steps from the start, and their microseconds."""

    def watch(counter: StepCounter, records: dict[str, Array]) -> None:
        progress(label, counter.taken, total)
        if renderer:
            renderer.add_steps(records)
        if metrics:
            metrics.look(counter)

    total = spec.steps.count if spec.has_steps else 0
    progress(label, 0, total)
    stepper.start(spec, {})
    if checkpointer:
        counter, seconds = checkpointer.take_steps(stepper, watch)
        return counter, seconds * 1e6
    start = time.perf_counter()
    counter = stepper.run(spec.steps.count, watch)
    return counter, (time.perf_counter() - start) * 1e6


def _joined(bursts: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """A long run has too many to keep. The first stays apart, since it is slower."""
    span, joined = -(-len(bursts) // (_MOST_BURSTS - 1)), bursts[:1]
    for start in range(1, len(bursts), span):
        counts, times = zip(*bursts[start : start + span], strict=True)
        joined.append((sum(counts), statistics.fmean(times, counts)))
    return joined


def _usual_samples(seconds_per_run: float) -> int:
    return 7 if seconds_per_run < 0.02 else 3 if seconds_per_run < 2 else 1
