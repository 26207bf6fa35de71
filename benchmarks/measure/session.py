"""Runs rows one after another, and saves what is known after each."""

import gc
import importlib.metadata
import platform
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO, TypeVar

import torch

from benchmarks.measure.generation.checkpoint import Checkpoint, folder_for
from benchmarks.measure.generation.peer import time_peer
from benchmarks.measure.generation.sizes import Model, Sizes
from benchmarks.measure.generation.steps import Trial, time_steps
from benchmarks.measure.one_row import Entry, Measurement, torch_place
from benchmarks.measure.peers import configure_torch, time_torch
from benchmarks.measure.startup import measure_startup
from benchmarks.measure.workers import Job, WorkerError, side_by_side
from benchmarks.results import Machine, Peers, RecordedPeers, Results, Run
from benchmarks.rows.cards import Card
from benchmarks.rows.table import ROWS, Row
from dynfuse.errors import DeviceError
from dynfuse.runtime import Device, open_device
from dynfuse.runtime.compilation.workers import usable_cores
from dynfuse.target import TargetName
from dynfuse.tuning import read_tuning, write_tuning

_Result = TypeVar("_Result")
_PACKAGES = ("dynfuse", "numpy", "pyopencl", "torch", "triton", "onnxruntime", "timm", "transformers")


@dataclass(frozen=True)
class Settings:
    out: Path
    #: Of `default` and `tuned`.
    labels: tuple[str, ...]
    tune: bool
    tuning: Path
    #: Peers that are not measured again, if they are of the same device and sizes.
    recorded: RecordedPeers
    #: Whether to measure the others.
    measures_peers: bool
    #: A folder for the imported networks.
    exports: Path
    device: str | None
    target: TargetName | None
    params: Mapping[str, Any]
    #: Its limits take the place of `target`.
    card: Card | None = None


class Session:
    """Adds to the results.json, peers.json, tuning.json and details.txt in its folder."""

    def __init__(self, settings: Settings, log: TextIO) -> None:
        configure_torch()
        self._settings = settings
        self._log = log
        self._results_path = settings.out / "results.json"
        self._details_path = (settings.out / "details.txt").absolute()
        self._tuning_path = settings.out / "tuning.json"
        self.results = Results.resume(self._results_path)
        self._peers = {} if settings.params else dict(settings.recorded.rows)
        self._found = dict(read_tuning(self._tuning_path)) if self._tuning_path.exists() else {}
        self._saved = read_tuning(settings.tuning) if settings.tuning.exists() else {}
        self.failed = False

    def prepare(self, rows: Sequence[Row], exports: bool = True) -> None:
        """Measure the missing peers, saving each, and export the networks: all side by side."""
        settings, start = self._settings, time.perf_counter()
        jobs: dict[str, Job] = {}
        # The networks take longest, so they start first.
        for row in sorted(rows, key=lambda row: row.group != "imported"):
            device = self._device(row)
            arguments = (row, settings.params, torch_place(device))
            if settings.measures_peers and row.group != "cpu" and not self._known_peers(row):
                timed = ROWS[row.peers_of] if row.peers_of else row
                jobs[f"{timed.name}'s peers"] = (
                    partial(time_peer, *arguments, device.name, self._details_path)
                    if row.group == "generation"
                    else partial(time_torch, timed, *arguments[1:], device.name)
                )
            if exports and row.group == "imported":
                from benchmarks.measure.networks import export  # Only these rows need the onnx extra.

                jobs[f"{row.name}'s export"] = partial(export, *arguments, settings.exports)
        for subject, result in side_by_side(jobs, self._are_on_cuda(rows)):
            if isinstance(result, WorkerError):
                self._report(subject, str(result), result.cause)
                continue
            line = f"{subject}, after {time.perf_counter() - start:.0f} s"
            if isinstance(result, Peers):
                self._keep_peers(subject.removesuffix("'s peers"), result)
                line += f": {result.times}" + (f"; failed: {result.failed}" if result.failed else "")
            print(line, flush=True)

    def run(self, rows: Sequence[Row]) -> list[Row]:
        """Returns the rows that are left if a kernel's fault makes the device unusable in this process."""
        entries = self._plan_and_build([row for row in rows if row.group != "generation"])
        self.results.write(self._results_path)
        print(f"{'row':<20}{'configuration':<18}{'us':>9}{'peer us':>9}{'ratio':>7}{'goal':>6}  peer, error")
        self._generate([row for row in rows if row.group == "generation"])
        for position, entry in enumerate(entries):
            self._measure(entry)
            self.results.write(self._results_path)
            self._log.flush()
            try:
                entry.device.check_health()
            except DeviceError:
                return [later.row for later in entries[position + 1 :]]
            gc.collect()
            torch.cuda.empty_cache()
        return []

    def run_startup(self) -> None:
        selector = self._settings.device or "gpu"
        machine = record_machine(self.results, open_device(selector))
        with_peer = self._settings.measures_peers
        startup = self._attempt("startup", lambda: measure_startup(machine, selector, with_peer))
        if not isinstance(startup, str):
            self.results.startup = startup
            self.results.write(self._results_path)
            peer = f"; torch.compile {startup.torch_compile_s} s" if with_peer else ""
            print(f"ResNet-50's first result: {startup.cold_s} s cold, {startup.warm_s} s warm{peer}")

    def run_backend(self, rows: Sequence[Row]) -> None:
        """On a GPU they compile side by side. On a CPU, that would disturb the one that is being timed."""
        from benchmarks.measure.torch_backend import time_backend  # Only these rows need the onnx extra.

        device = self._device(rows[0])
        place, machine = torch_place(device), record_machine(self.results, device)
        arguments = (self._settings.params, place, machine, device.name)
        jobs: dict[str, Job] = {row.name: partial(time_backend, row, *arguments) for row in rows}
        for together in [jobs] if place == "cuda" else [{name: job} for name, job in jobs.items()]:
            for name, run in side_by_side(together, place == "cuda"):
                if isinstance(run, WorkerError):
                    self._report(name, str(run), run.cause)
                    run = Run(machine=machine, error=run.cause)
                self._record(ROWS[name], f"backend {device.type}", run)
                self.results.write(self._results_path)

    def _plan_and_build(self, rows: Sequence[Row]) -> list[Entry]:
        settings, start = self._settings, time.perf_counter()
        tuning = {**self._saved, **self._found} if "tuned" in settings.labels and not settings.tune else None
        entries = []
        sources: dict[Device, list[str]] = {}

        def plan(row: Row) -> None:
            device = self._device(row)
            target = settings.card.target_on(device) if settings.card else device.target(settings.target)
            entry = Entry.plan(row, device, target, settings.params, settings.exports)
            sources.setdefault(entry.device, []).extend(entry.sources(tuning, settings.tune))
            entries.append(entry)

        for row in rows:
            if error := self._attempt(row.name, partial(plan, row)):
                for label in settings.labels:
                    self._record(row, label, Run(machine="", error=error))
        for device, texts in sources.items():
            planned = time.perf_counter()
            failures = device.launcher().build_all(texts)
            print(
                f"{device.name}: planned in {planned - start:.1f} s; {len(set(texts))} programs "
                f"ready in {time.perf_counter() - planned:.1f} s, {len(failures)} failed",
                *device.notes,
                sep="\n",
            )
        return entries

    def _generate(self, rows: Sequence[Row]) -> None:
        """Side by side, since loading a model takes far longer than timing it. Only defaults are timed."""
        sizes = {row: Sizes.of(row, self._settings.params) for row in rows}
        with folder_for({each.model for each in sizes.values()}) as scratch:
            folders: dict[Model, Path] = {}
            jobs: dict[str, Job] = {}

            def add_job(row: Row) -> None:
                if (model := sizes[row].model) not in folders:
                    Checkpoint.draw(model).write(scratch / row.name)
                    folders[model] = scratch / row.name
                jobs[row.name] = partial(time_steps, self._trial(row, sizes[row], folders[model]))

            for row in rows:
                if error := self._attempt(row.name, partial(add_job, row)):
                    self._record(row, "default", Run(machine="", error=error))
            for name, run in side_by_side(jobs, self._are_on_cuda(rows)):
                row = ROWS[name]
                if isinstance(run, WorkerError):
                    self._report(name, str(run), run.cause)
                    run = Run(machine=record_machine(self.results, self._device(row)), error=run.cause)
                else:
                    run.peers = self._known_peers(row)
                self._record(row, "default", run)
                self.results.write(self._results_path)

    def _trial(self, row: Row, sizes: Sizes, folder: Path) -> Trial:
        device = self._device(row)
        return Trial(
            name=row.name,
            sizes=sizes,
            folder=folder,
            device=self._settings.device or "gpu",
            target=self._settings.target,
            place=torch_place(device),
            machine=record_machine(self.results, device),
            details=self._details_path,
        )

    def _measure(self, entry: Entry) -> None:
        row, settings, machine = entry.row, self._settings, record_machine(self.results, entry.device)
        measurement = self._attempt(row.name, lambda: Measurement(entry, settings.exports, self._log))
        if isinstance(measurement, str):
            for label in settings.labels:
                self._record(row, label, Run(machine=machine, error=measurement))
            return

        def run(label: str) -> Run:
            if label == "tuned" and settings.tune:
                self._found |= measurement.tune()
                write_tuning(self._tuning_path, self._found, entry.device.name)
            choices = {**self._saved, **self._found} if label == "tuned" else {}
            return measurement.run(self._full_label(label), choices, machine)

        outcomes = {label: self._attempt(row.name, partial(run, label)) for label in settings.labels}
        peers: Peers | str | None = self._known_peers(row)
        if row.group == "cpu":
            peers = self._attempt(f"{row.name}'s peer", measurement.time_cpu_peer)
        for label, outcome in outcomes.items():
            if isinstance(outcome, str):
                outcome = Run(machine=machine, error=outcome)
            elif isinstance(peers, Peers):
                outcome.peers = peers
            self._record(row, label, outcome)

    def _device(self, row: Row) -> Device:
        return open_device(self._settings.device or ("cpu" if row.group == "cpu" else "gpu"))

    def _are_on_cuda(self, rows: Sequence[Row]) -> bool:
        return any(torch_place(self._device(row)) == "cuda" for row in rows)

    def _known_peers(self, row: Row) -> Peers | None:
        peers = self._peers.get(row.peers_of or row.name)
        return peers if peers and peers.device == self._device(row).name else None

    def _keep_peers(self, name: str, peers: Peers) -> None:
        self._peers[name] = peers
        if not self._settings.params:  # Only the rows' own sizes are recorded.
            path = self._settings.out / "peers.json"
            RecordedPeers(rows={**RecordedPeers.resume(path).rows, name: peers}).write(path)

    def _attempt(self, subject: str, work: Callable[[], _Result]) -> _Result | str:
        """The work's result, or why it failed. Nothing that one row does may cost the others their turn."""
        try:
            return work()
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
            self._report(subject, traceback.format_exc(), cause)
            return cause

    def _report(self, subject: str, details: str, cause: str) -> None:
        self.failed = True
        print(f"\n{subject} failed:\n{details}", file=self._log, flush=True)
        print(f"{subject} failed: {cause}", file=sys.stderr)

    def _full_label(self, label: str) -> str:
        params = (f"{name}={value}" for name, value in self._settings.params.items())
        return " ".join(filter(None, (self._settings.card or self._settings.target, label, *params)))

    def _record(self, row: Row, label: str, run: Run) -> None:
        self.results.rows.setdefault(row.name, {})[self._full_label(label)] = run
        line = f"{row.name:<20}{self._full_label(label):<17} "
        line += f"{run.time_us:9.1f}" if run.time_us else f"{'failed':>9}"
        if run.peers:
            line += f"{run.peers.best_us:9.1f}{run.ratio:7.2f}{row.goal:6.2f}"
            line += f"  {run.peers.best},"
        if run.time_us:
            line += f" {run.error_share:.0%} of tolerance"
        if run.launches:
            line += f", {run.launches} launches"
        print(line, flush=True)


def record_machine(results: Results, device: Device) -> str:
    """Returns the name that runs refer to it by."""
    versions = {
        name: found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)
    }
    machine = Machine(
        device=device.name,
        platform=device.platform,
        driver=device.driver,
        cores=usable_cores(),
        versions={"python": platform.python_version(), **versions},
        vectors=torch.backends.cpu.get_cpu_capability(),
    )
    results.machines[machine.name] = machine
    return machine.name
