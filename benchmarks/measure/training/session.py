"""Runs the training rows' contenders side by side, and saves what is known after each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure.session import record_machine
from benchmarks.measure.training.spec_steps import time_spec
from benchmarks.measure.training.torch_steps import time_torch
from benchmarks.measure.training.trial import Trial
from benchmarks.measure.workers import Job, WorkerError, add_details, side_by_side
from benchmarks.publish.training import run_line
from benchmarks.results import Contender, Results, Training, TrainingRun
from benchmarks.rows.training import TrainingRow
from dynfuse.runtime import open_device


@dataclass(frozen=True)
class Settings:
    out: Path
    contenders: Sequence[Contender]
    device_type: str
    target: str | None
    params: Mapping[str, Any]
    steps: int
    #: Whether the profile is printed. It always goes to details.txt.
    prints_profile: bool
    workers: int | None
    #: By `time.monotonic`.
    deadline: float | None


def run_training(settings: Settings, rows: Sequence[TrainingRow], recorded: Results) -> dict[str, Training]:
    """Adds to the results.json and details.txt in its folder, and returns this run's rows by their labels.

    A peer that is not asked for is taken from the folder or from `recorded`, if it ran on the same device.
    """
    out, device = settings.out, open_device(settings.device_type)
    results = Results.resume(out / "results.json")
    machine = record_machine(results, device)
    results.machines |= recorded.machines
    measured: dict[str, Training] = {}
    jobs: dict[str, Job] = {}
    owners: dict[str, tuple[str, Contender]] = {}
    for row in rows:
        changed = row.own_params(settings.params)
        params = row.params_on(device.type) | changed
        trial = Trial(row, params, device.type, machine, settings.steps, settings.target)
        changes = (
            f"{name}={value}" for name, value in {**changed, "target": settings.target}.items() if value
        )
        label = ", ".join([f"{row.name} on a {device.type.upper()}", *changes])
        measured[label] = Training(device=device.name)
        for earlier in (recorded.training.get(label), results.training.get(label)):
            if earlier and earlier.device == device.name:
                measured[label].runs |= earlier.peers
        for contender in settings.contenders:
            owners[name := f"{label}: {contender}"] = label, contender
            is_spec = contender is Contender.SPEC
            jobs[name] = partial(time_spec, trial) if is_spec else partial(time_torch, trial, contender)

    is_gpu = device.type == "gpu"
    workers = settings.workers or (None if is_gpu else 1)
    for name, result in side_by_side(jobs, is_gpu, workers, settings.deadline):
        label, contender = owners.pop(name)
        has_failed = isinstance(result, WorkerError)
        run = TrainingRun(machine=machine, error=result.cause) if has_failed else result
        measured[label].runs[contender] = run
        line = f"{name}: {run_line(run)}"
        print(line, *(run.profile if settings.prints_profile else ()), sep="\n", flush=True)
        add_details(out / "details.txt", line, *([str(result)] if has_failed else run.profile))
        results.merge(Results(training={label: measured[label]}))
        results.write(out / "results.json")
    for label, contender in owners.values():
        measured[label].runs[contender] = TrainingRun(
            machine=machine, error="it had not ended by the deadline"
        )
    return measured
