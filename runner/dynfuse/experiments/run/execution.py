"""Runs one resolved spec on a device: compile, launch, check, measure."""

import statistics
import time
from dataclasses import asdict, dataclass, field, replace

from dynfuse.errors import DynfuseError
from dynfuse.experiments import records
from dynfuse.experiments.diagnose.checks import Expectations, metric_check
from dynfuse.experiments.diagnose.divergence import find_divergence
from dynfuse.experiments.generation import Runnable
from dynfuse.experiments.jobs import RunOptions
from dynfuse.experiments.run.checkpointing import Checkpointer, Keeper, as_checkpointed
from dynfuse.experiments.run.measurement import measure
from dynfuse.experiments.run.metric_watch import OnMetrics
from dynfuse.experiments.run.rendering import OnText, Rendered, Renderer
from dynfuse.experiments.store import make_records
from dynfuse.experiments.store.locks import lock_differences, make_lock
from dynfuse.experiments.store.metric_records import describe_curves, describe_metrics
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline import Engine, locked_target
from dynfuse.runtime import Device, LauncherName, Progress, measure_ceilings, open_device
from dynfuse.spec import Spec
from dynfuse.spec.data.sources import Random
from dynfuse.spec.language.sections import Lock

#: Beyond this, random data is drawn again, so that a large model's weights are never all on the host.
_MOST_CACHED_BYTES = 512 << 20


@dataclass(frozen=True)
class Run:
    """Plain data, so that it can come back from another machine."""

    report: records.Report
    outputs: dict[str, Array]
    #: By `KernelRecord.source_file`.
    sources: dict[str, str]
    lock: Lock
    rendered: Rendered = field(default_factory=Rendered)
    #: A language model's, as lines of JSON.
    completions: str | None = None


def execute(
    spec: Spec,
    options: RunOptions,
    progress: Progress | None = None,
    on_text: OnText | None = None,
    on_metrics: OnMetrics | None = None,
    keeper: Keeper | None = None,
) -> Run:
    progress = progress or (lambda label, done, total: None)
    spec = _with_random_data_cached(spec, {})
    for name in spec.inputs:
        spec.source(name)  # An unbound input is refused before anything is built.
    expectations, renderer = Expectations(spec, options.recording), Renderer(spec, on_text)
    device = open_device(options.device)
    options = as_checkpointed(options, keeper, device)

    progress("Compiling", 0, 0)
    start = time.perf_counter()
    engine = engine_for(spec, options, device, progress)
    plans = [engine.workload(step).plan for step in spec.distinct_steps]
    compile_seconds = time.perf_counter() - start

    checkpointer = Checkpointer(keeper, spec, plans, device) if keeper and spec.has_steps else None
    measured = measure(spec, engine, options.repeat, progress, renderer, on_metrics, checkpointer)
    results, samples, taken = measured.results, measured.samples, measured.steps.taken
    device_record = describe_device(device, engine.launcher.name, with_ceilings=bool(samples))

    progress("Checking", 0, 0)
    metrics = describe_metrics(spec, measured.tally.history, is_final=True)
    first_mismatch: records.FirstMismatch | None
    if divergence := measured.divergence:
        checks = [records.Check(name=records.DIVERGED, passed=False, detail=divergence.detail)]
        saved = checkpointer.latest if checkpointer else None
        first_mismatch = find_divergence(spec, engine, divergence, saved, progress)
    else:
        returned = results | measured.tally.validation_results()
        checks, first_mismatch = expectations.check(engine, returned, taken, progress)
        checks = [*(metric_check(spec, name, metrics[name]) for name in spec.expect.metrics), *checks]
    rendered = renderer.render(results)
    lock = make_lock(spec, plans, device)
    changes = [*lock_differences(spec, plans, lock), *(checkpointer.warnings if checkpointer else ())]
    used_plans = plans if spec.batches else plans[:taken]
    explanation = make_records.explain_steps(spec, used_plans)
    times = measured.kernel_times
    report = records.Report(
        **dict(
            explanation,
            kernels=[
                each.model_copy(update={"time_us": times.get(each.name)}) for each in explanation.kernels
            ],
            warnings=[*changes, *explanation.warnings, *rendered.warnings],
        ),
        status="passed" if all(check.passed for check in checks) else "failed",
        device=device_record,
        environment=make_records.environment(),
        timing=records.Timing(
            compile_s=compile_seconds,
            median_us=statistics.median(samples) if samples else None,
            samples_us=samples,
            step_batches=measured.step_batches,
        ),
        steps=measured.steps,
        examples_per_second=_examples_per_second(explanation.batches, taken, samples),
        metrics=metrics,
        curves=describe_curves(measured.tally.history),
        checks=checks,
        departure=first_mismatch,
        outputs=[
            make_records.describe_output(name, array, expectations.rtols[name]).model_copy(
                update={"file": rendered.files.get(name), "text": rendered.texts.get(name)}
            )
            for name, array in results.items()
        ],
    )
    return Run(report, results, make_records.kernel_sources(explanation, used_plans), lock, rendered)


def engine_for(
    spec: Runnable, options: RunOptions, device: Device, progress: Progress | None = None
) -> Engine:
    target = options.target or locked_target(spec.lock, device)
    return Engine(device, target, None, options.tune, options.tuning, progress, options.launcher, warns=False)


def _examples_per_second(
    batches: records.BatchesRecord | None, taken: int, samples: list[float]
) -> float | None:
    if not (batches and samples):
        return None
    epochs, steps = divmod(taken, batches.steps_per_epoch)
    return (epochs * batches.examples + steps * batches.size) * 1e6 / statistics.median(samples)


def describe_device(device: Device, launcher: LauncherName, with_ceilings: bool) -> records.DeviceRecord:
    ceilings, notes = None, list(device.notes)
    # The simulator would take hours over the measurement, and has no limits worth knowing.
    if with_ceilings and device.platform != "Oclgrind":
        try:
            ceilings = records.Ceilings(**asdict(measure_ceilings(device)))
        except DynfuseError as error:
            notes.append(f"its bandwidth and arithmetic rate could not be measured: {error.cause}")
    return make_records.describe_device(device.info).model_copy(
        update={"notes": notes, "ceilings": ceilings, "launcher": launcher.value}
    )


@dataclass(frozen=True)
class _Cached(Random):
    """Random data that is drawn once for the device, the reference and the lock together."""

    arrays: dict[Tensor, Array] = field(default_factory=dict, compare=False)

    def _load(self, tensor: Tensor) -> Array:
        if tensor in self.arrays:
            return self.arrays[tensor]
        array = super()._load(tensor)
        if array.nbytes + sum(each.nbytes for each in self.arrays.values()) <= _MOST_CACHED_BYTES:
            self.arrays[tensor] = array
        return array


def _with_random_data_cached(spec: Spec, arrays: dict[Tensor, Array]) -> Spec:
    cached = {
        name: replace(entry, source=_Cached(source.data, source.seed, arrays, location=source.location))
        for name, entry in spec.inputs.items()
        if isinstance(source := entry.source, Random)
    }
    following = spec.following and _with_random_data_cached(spec.following, arrays)
    return replace(spec, inputs={**spec.inputs, **cached}, following=following)
