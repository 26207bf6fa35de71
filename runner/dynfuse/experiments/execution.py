"""Runs one resolved spec on a device: compile, launch, check, measure."""

import statistics
import time
from dataclasses import asdict, dataclass, field, replace

from dynfuse.errors import DynfuseError
from dynfuse.experiments import describe, records
from dynfuse.experiments.checks import Expectations
from dynfuse.experiments.jobs import RunOptions
from dynfuse.experiments.locks import lock_differences, make_lock
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline import Engine, load_inputs, locked_target
from dynfuse.runtime import Device, LauncherName, Progress, measure_ceilings, open_device
from dynfuse.spec import Spec
from dynfuse.spec.data.sources import Random
from dynfuse.spec.models import Lock

_MOST_PROFILE_PASSES = 5


@dataclass(frozen=True)
class Run:
    """Plain data, so that it can come back from another machine."""

    report: records.Report
    outputs: dict[str, Array]
    #: By `KernelRecord.source_file`.
    sources: dict[str, str]
    lock: Lock


def execute(spec: Spec, options: RunOptions, progress: Progress | None = None) -> Run:
    def begin(step: str) -> None:
        if progress:
            progress(step, 0, 0)

    spec = _with_random_data_cached(spec)
    for name in spec.inputs:
        spec.source(name)  # An unbound input is refused before anything is built.
    expectations = Expectations(spec, options.recording)
    device = open_device(options.device)

    begin("Compiling")
    start = time.perf_counter()
    target = options.target or locked_target(spec.definition, device)
    engine = Engine(
        device, target, tune=options.tune, tuning=options.tuning, progress=progress, launcher=options.launcher
    )
    workload = engine.workload(spec)
    compile_seconds = time.perf_counter() - start
    plan = workload.plan

    begin("Running")
    binding = workload.bind(load_inputs(spec))
    start = time.perf_counter()
    binding.launch()
    binding.wait()
    count = _usual_samples(time.perf_counter() - start) if options.repeat is None else options.repeat
    outputs = binding.outputs()

    begin("Timing")
    samples = binding.time_runs(count) if count else []
    times = binding.profile(min(count, _MOST_PROFILE_PASSES)) if count else {}
    device_record = _describe_device(device, workload.launcher.name, with_ceilings=count > 0)

    begin("Checking")
    checks, first_mismatch = expectations.check(plan, binding, outputs)
    lock = make_lock(spec, plan, device)
    explanation = describe.explain_plan(spec, plan)
    kernels = [each.model_copy(update={"time_us": times.get(each.name)}) for each in explanation.kernels]
    report = records.Report(
        **dict(
            explanation,
            kernels=kernels,
            warnings=[*lock_differences(spec, plan, lock), *explanation.warnings],
        ),
        status="passed" if all(check.passed for check in checks) else "failed",
        device=device_record,
        environment=describe.environment(),
        timing=records.Timing(
            compile_s=compile_seconds,
            median_us=statistics.median(samples) if samples else None,
            samples_us=samples,
        ),
        checks=checks,
        departure=first_mismatch,
        outputs=[describe.describe_output(name, outputs[name], expectations.rtols[name]) for name in outputs],
    )
    sources = {
        record.source_file: kernel.readable_source
        for record, kernel in zip(kernels, plan.kernels, strict=True)
    }
    return Run(report, outputs, sources, lock)


def _usual_samples(seconds_per_run: float) -> int:
    return 7 if seconds_per_run < 0.02 else 3 if seconds_per_run < 2 else 1


def _describe_device(device: Device, launcher: LauncherName, with_ceilings: bool) -> records.DeviceRecord:
    ceilings, notes = None, list(device.notes)
    # The simulator would take hours over the measurement, and has no limits worth knowing.
    if with_ceilings and device.platform != "Oclgrind":
        try:
            ceilings = records.Ceilings(**asdict(measure_ceilings(device)))
        except DynfuseError as error:
            notes.append(f"its bandwidth and arithmetic rate could not be measured: {error.cause}")
    return describe.describe_device(device.info).model_copy(
        update={"notes": notes, "ceilings": ceilings, "launcher": launcher.value}
    )


@dataclass(frozen=True)
class _Cached(Random):
    """Random data that is drawn once for the device, the reference and the lock together."""

    arrays: dict[Tensor, Array] = field(default_factory=dict, compare=False)

    def _load(self, tensor: Tensor) -> Array:
        if tensor not in self.arrays:
            self.arrays[tensor] = super()._load(tensor)
        return self.arrays[tensor]


def _with_random_data_cached(spec: Spec) -> Spec:
    cached = {
        name: replace(entry, source=_Cached(source.data, source.seed, location=source.location))
        for name, entry in spec.inputs.items()
        if isinstance(source := entry.source, Random)
    }
    return replace(spec, inputs={**spec.inputs, **cached})
