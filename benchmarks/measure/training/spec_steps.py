"""Checks, times and profiles a training row's spec."""

import hashlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import dynfuse
from benchmarks.measure.generation.steps import profile_by_kind
from benchmarks.measure.peers import median_us
from benchmarks.measure.training.trial import Trial
from benchmarks.measure.workers import GpuLock
from benchmarks.results import TrainingRun
from dynfuse.graph import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Kernel


def time_spec(trial: Trial, gpu: GpuLock) -> TrainingRun:
    """It is a worker's job."""
    start = time.perf_counter()
    loop = dynfuse.compile(trial.row.path, trial.params, trial.device_type, target=trial.target).loop()
    loop.stream()  # This builds the kernels, and takes no step.
    compile_s = time.perf_counter() - start
    with gpu.shared():
        first = loop.run(steps=trial.steps)
        loop.reset()
        second = loop.run(steps=trial.steps)
    # The public interface has no times of kernels, and would copy the weights after each batch of steps.
    assert loop._stepper
    executor = loop._stepper.executor
    with gpu.exclusive():
        time_us = median_us(executor.launch, executor.settle)
        times = executor.profile(3)
    plan, kernels = executor.plan, executor.plan.stage_kernels(Stage.RUN)
    return TrainingRun(
        machine=trial.machine,
        time_us=round(time_us, 1),
        compile_s=round(compile_s, 1),
        peak_bytes=plan.core_bytes + plan.auxiliary_bytes,
        launches=sum(len(kernel.launches) for kernel in kernels),
        losses=first["loss"].tolist(),
        digests=[_digest(first), _digest(second)],
        profile=[*_profile(kernels, times), *(f"warning: {warning}" for warning in plan.warnings)],
    )


def _digest(results: Mapping[str, Array]) -> str:
    """Of the losses, the weights and the running statistics."""
    digest = hashlib.sha256()
    for name in sorted(results):
        digest.update(results[name].tobytes())
    return digest.hexdigest()[:16]


def _profile(kernels: Sequence[Kernel], times: Mapping[str, float]) -> list[str]:
    """The kinds that take longest come first, and the sums by family last."""
    by_kind, by_family = Counter[str](), dict[str, list[float]]()
    for kernel in kernels:
        by_kind[kernel.key] += round(times[kernel.name] * 1000)
        by_family.setdefault(str(kernel.schedule).split()[0], []).append(times[kernel.name])
    return [
        *profile_by_kind(sorted(kernels, key=lambda kernel: -by_kind[kernel.key]), times),
        *(f"{sum(each):8.1f} {len(each):5}  in {family} kernels" for family, each in by_family.items()),
    ]
