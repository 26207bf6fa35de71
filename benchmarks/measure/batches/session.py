"""Runs the rows of batched generation and their peers side by side, and saves what is known after each."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.measure.batches.peer import time_peer
from benchmarks.measure.batches.steps import mixed_lengths, time_model
from benchmarks.measure.batches.trial import Trial
from benchmarks.measure.generation.checkpoint import folder_for
from benchmarks.measure.session import record_machine
from benchmarks.measure.workers import Job, WorkerError, add_details, side_by_side
from benchmarks.results import Peers, Results, Run
from benchmarks.rows.batches import BATCH_ROWS, BatchRow, Work
from dynfuse.runtime import open_device


def run_batches(
    rows: Sequence[BatchRow],
    params: Mapping[str, int],
    device_type: str,
    measures_peers: bool,
    out: Path,
    deadline: float | None,
) -> dict[str, Run]:
    """Adds to the results.json and details.txt in `out`. A row that has not ended in time has an error."""
    device, results, details = (
        open_device(device_type),
        Results.resume(out / "results.json"),
        out / "details.txt",
    )
    machine = record_machine(results, device)
    unplaced = [Trial(row, row.sizes(params), out, device.type, machine, details) for row in rows]
    runs = {row.name: Run(machine=machine, error="it had not ended by the deadline") for row in rows}
    peers: dict[str, Peers] = {}
    with folder_for({trial.folder: trial.model for trial in unplaced}.values()) as folder:
        trials = [replace(trial, checkpoints=folder) for trial in unplaced]
        for place, trial in {trial.folder: trial for trial in trials}.items():
            trial.checkpoint().write(place)
        # All of them together would not fit in 80 GB.
        waves: dict[object, dict[str, Job]] = defaultdict(dict)
        for trial in trials:
            waves[trial.model][trial.row.name] = partial(time_model, trial)
            if measures_peers and trial.row.work is not Work.MIXED:
                waves["peers"][_peer_of(trial)] = partial(time_peer, trial, device.name)
        is_gpu = device.type == "gpu"
        ended = (side_by_side(jobs, is_gpu, None if is_gpu else 1, deadline) for jobs in waves.values())
        for name, result in itertools.chain.from_iterable(ended):
            if isinstance(result, WorkerError):
                add_details(details, name, str(result))
                result = Run(machine=machine, error=result.cause)
            if isinstance(result, Peers):
                peers[name] = result
            else:
                runs[name] = result
            print(f"{name}: {result.times if name in peers else result.error or result.time_us}", flush=True)
            for trial in trials:
                is_mixed = trial.row.work is Work.MIXED
                own = _at_own_rates(trial, runs, device.name) if is_mixed else peers.get(_peer_of(trial))
                runs[trial.row.name].peers = own
            results.batches |= {name: run for name, run in runs.items() if name in BATCH_ROWS}
            results.write(out / "results.json")
    return runs


def _peer_of(trial: Trial) -> str:
    """Rows that differ only in their bits have one peer."""
    return f"the peer of {trial.row.model}, {trial.row.work.name.lower()} at batch {trial.sizes['batch']}"


def _at_own_rates(trial: Trial, runs: Mapping[str, Run], device: str) -> Peers | None:
    """What the mixed row would take if every step were full, and the scheduler cost nothing."""
    step, prefill = (runs[name].time_us if name in runs else None for name in ("1b_b32", "1b_prefill"))
    if not (step and prefill):
        return None
    prompts, completions = mixed_lengths(trial).sum(axis=1).tolist()
    time_us = step * completions / trial.sizes["batch"] + prefill * prompts / trial.sizes["prompt"]
    return Peers(device=device, times={"full steps at the rates above": round(time_us)})
