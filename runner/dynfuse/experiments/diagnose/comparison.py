"""What differs between two runs, or between two sweeps point by point."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dynfuse.errors import Location, SpecError
from dynfuse.experiments.diagnose.tolerances import compare_arrays, compare_with_baseline
from dynfuse.experiments.jobs import point_label, value_text
from dynfuse.experiments.records import DIVERGED, Check, OutputRecord, Record, Report, Timing
from dynfuse.experiments.store.folders import COMPLETIONS, LOCK, OUTPUTS, REPORT, visible_below
from dynfuse.experiments.store.outdated import NOTE, is_marked
from dynfuse.experiments.store.report_reader import read_report
from dynfuse.ir.dtypes import Array
from dynfuse.spec import read_document
from dynfuse.spec.data.files import DataFile
from dynfuse.spec.language.sections import Tolerance

#: The characters that are shown of completions that differ.
_EXCERPT = 40


class Change(Record):
    """None stands for something that one run lacks."""

    section: Literal["params", "inputs", "environment", "kernels"]
    name: str
    first: str | None
    second: str | None


class RunComparison(Record):
    label: str
    changes: list[Change]
    checks: list[Check]
    timings: tuple[Timing, Timing]
    #: The second's median time over the first's.
    slowdown: float | None
    #: Microseconds, for the run stage's kernels that both have.
    kernel_times: dict[str, tuple[float, float]]


class Comparison(Record):
    format: Literal[1] = 1
    status: Literal["passed", "failed"]
    runs: list[RunComparison]
    only_in_first: list[str]
    only_in_second: list[str]
    #: The folders that were left out.
    outdated: list[str]


@dataclass(frozen=True)
class _SavedRun:
    folder: Path
    report: Report

    def output(self, name: str) -> Array:
        file = DataFile(str(self.folder / OUTPUTS), self.folder / OUTPUTS)
        return file.read(file.choose_key(name, name))

    def completions(self) -> list[tuple[str, list[int], str]]:
        path = self.folder / COMPLETIONS
        try:
            entries = map(json.loads, path.read_bytes().splitlines())
            return [(str(each["text"]), each["tokens"], each["finish"]) for each in entries]
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = getattr(error, "strerror", None) or "the file has been changed or damaged"
            raise SpecError(f"cannot read the completions: {cause}", Location(str(path))) from error


def compare(first: Path, second: Path, tolerance: Tolerance, max_slowdown: float | None) -> Comparison:
    """The first is the baseline: what it has and the second lacks is a failure."""
    (before, outdated), (after, also_outdated) = _find_runs(first), _find_runs(second)
    if len(before) == len(after) == 1:
        old, new = {before[0].report.name: before[0]}, {before[0].report.name: after[0]}
    else:
        with_names = any(len({run.report.name for run in runs}) > 1 for runs in (before, after))
        old, new = _labelled(before, with_names), _labelled(after, with_names)
    if old.keys().isdisjoint(new):
        raise SpecError(f"{first} and {second} have no spec and sweep point in common")
    runs = [
        _compare_runs(label, old[label], new[label], tolerance, max_slowdown) for label in old if label in new
    ]
    missing = [label for label in old if label not in new]
    passed = not missing and all(check.passed for run in runs for check in run.checks)
    return Comparison(
        status="passed" if passed else "failed",
        runs=runs,
        only_in_first=missing,
        only_in_second=[label for label in new if label not in old],
        outdated=[str(folder) for folder in (*outdated, *also_outdated)],
    )


def _find_runs(path: Path) -> tuple[list[_SavedRun], list[Path]]:
    """The current runs, and the folders of outdated ones."""
    if path.is_file():
        files, outdated = [path], [path.parent] if is_marked(path.parent) else []
    elif (path / REPORT).is_file() and not is_marked(path):
        files, outdated = [path / REPORT], []
    else:
        files, outdated = visible_below(path, REPORT), [note.parent for note in visible_below(path, NOTE)]
    if runs := [_SavedRun(file.parent, read_report(file)) for file in files if not is_marked(file.parent)]:
        return runs, outdated
    cause = f"there is no finished run here: no {REPORT} is in it" if path.exists() else "no such folder"
    if outdated:
        cause = f"there are only outdated runs here; see {outdated[0] / NOTE}"
    raise SpecError(cause, Location(str(path)))


def _labelled(runs: list[_SavedRun], with_names: bool) -> dict[str, _SavedRun]:
    labelled, seen = {}, Counter[str]()
    for run in runs:
        point = point_label(dict(sorted(run.report.point.items())))
        label = f"{run.report.name} {point}".strip() if with_names or not point else point
        seen[label] += 1
        labelled[label if seen[label] == 1 else f"{label} ({seen[label]})"] = run
    return labelled


def _compare_runs(
    label: str, first: _SavedRun, second: _SavedRun, tolerance: Tolerance, max_slowdown: float | None
) -> RunComparison:
    before, after = _compared_values(first), _compared_values(second)
    changes = [
        Change(section=key[0], name=key[1], first=before.get(key), second=after.get(key))
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    checks = [_compare_metric(name, first.report, second.report, tolerance) for name in first.report.metrics]
    checks += [check for check in second.report.checks if check.name == DIVERGED]
    answers = [_compare_completions(first, second)] if first.report.generation else []
    checks += answers
    # After a token that differs, log-probabilities are those of other tokens.
    if all(check.passed for check in answers):
        checks += [_compare_output(output, first, second, tolerance) for output in first.report.outputs]
    timings = first.report.timing, second.report.timing
    old, new = (timing.median_us for timing in timings)
    slowdown = new / old if old and new else None
    if slowdown is not None and max_slowdown is not None:
        is_noise = slowdown > max_slowdown and timings[0].overlaps(timings[1])
        detail = f"{slowdown:.3f} times as long, of at most {max_slowdown:g}"
        detail += ", but within the spread of the samples" * is_noise
        checks.append(Check(name="slowdown", passed=slowdown <= max_slowdown or is_noise, detail=detail))
    times = {kernel.name: kernel.time_us for kernel in second.report.run_kernels}
    kernel_times = {
        kernel.name: (kernel.time_us, other)
        for kernel in first.report.run_kernels
        if kernel.time_us and (other := times.get(kernel.name))
    }
    return RunComparison(
        label=label,
        changes=changes,
        checks=checks,
        timings=timings,
        slowdown=slowdown,
        kernel_times=kernel_times,
    )


def _compared_values(run: _SavedRun) -> dict[tuple[Any, str], str]:
    report, device = run.report, run.report.device
    hardware = {"device": device.name, "platform": device.platform, "driver": device.driver} if device else {}
    lock = read_document(run.folder / LOCK).root
    seed = lock.child("seed")
    sections: Mapping[str, Mapping[str, Any]] = {
        "params": {
            **report.params,
            **{f"options.{name}": node.value for name, node in lock.mapping("options").items()},
            **({"seed": seed.value} if seed else {}),
            **({"steps taken": report.loop.taken} if report.loop else {}),
        },
        "inputs": {
            name: f"{node.value}"[:12] for name, node in lock.nearest("lock").mapping("inputs").items()
        },
        "environment": {**hardware, "target": report.target, **report.environment},
        "kernels": {
            "in the run stage": len(report.run_kernels),
            **{
                kernel.name: f"{kernel.schedule} {_tiling(kernel.configuration)}".strip()
                for kernel in report.run_kernels
            },
        },
    }
    return {
        (section, name): value_text(value)
        for section in sections
        for name, value in sections[section].items()
    }


def _compare_metric(name: str, first: Report, second: Report, tolerance: Tolerance) -> Check:
    """It may get better by any amount, and worse within the tolerance."""
    label, old, new = f"metric {name}", first.metrics[name], second.metrics.get(name)
    if new is None:
        return Check(name=label, passed=False, detail="the second run has no such metric")
    change = f"{old.score:.6g} -> {new.score:.6g}{' in validation' * (new.validation is not None)}"
    if second.has_diverged or not math.isfinite(new.score):
        return Check(name=label, passed=False, detail=f"{change}, and the second run diverged")
    if first.has_diverged or not math.isfinite(old.score):
        return Check(name=label, passed=True, detail=f"{change}, and the first run diverged")
    if (old.goal, old.validation is None) != (new.goal, new.validation is None):
        cause = (
            "it has another goal in the second run" if old.goal != new.goal else "only one run validates it"
        )
        return Check(name=label, passed=False, detail=cause)
    if new.cost <= old.cost:
        return Check(
            name=label, passed=True, detail=f"{change}, {'better' if new.cost < old.cost else 'equal'}"
        )
    rtol = max((each.rtol for each in (*first.outputs, *second.outputs) if each.name == name), default=0)
    is_close = compare_arrays(np.array(new.score), np.array(old.score), tolerance, rtol).passed
    detail = f"{change}, worse by {new.cost - old.cost:.3g}{', which is within the tolerance' * is_close}"
    return Check(name=label, passed=is_close, detail=detail)


def _compare_completions(first: _SavedRun, second: _SavedRun) -> Check:
    if second.report.generation is None:
        return Check(name="completions", passed=False, detail="the second run has none")
    before, after = first.completions(), second.completions()
    if len(before) != len(after):
        detail = f"the first run has {len(before):,}, and the second has {len(after):,}"
        return Check(name="completions", passed=False, detail=detail)
    differing = [place for place in range(len(before)) if before[place] != after[place]]
    if not differing:
        return Check(
            name="completions", passed=True, detail=f"{len(before):,} of {len(before):,} are the same"
        )
    old, new = before[differing[0]][0], after[differing[0]][0]
    shared = next((at for at in range(len(old)) if old[at] != new[at : at + 1]), len(old))
    start = max(shared - _EXCERPT // 4, 0)
    excerpts = " -> ".join(repr("…" * bool(start) + text[start : start + _EXCERPT]) for text in (old, new))
    detail = (
        f"{len(differing):,} of {len(before):,} differ; the first is number {differing[0] + 1:,}: {excerpts}"
    )
    return Check(name="completions", passed=False, detail=detail)


def _compare_output(output: OutputRecord, first: _SavedRun, second: _SavedRun, tolerance: Tolerance) -> Check:
    name = f"output {output.name}"
    other = next((each for each in second.report.outputs if each.name == output.name), None)
    if other is None:
        return Check(name=name, passed=False, detail="the second run has no such output")
    if not all((run.folder / OUTPUTS).exists() for run in (first, second)):
        same = (output.shape, output.dtype, output.sha256) == (other.shape, other.dtype, other.sha256)
        detail = (
            "equal" if same else f"the bits differ, and without {OUTPUTS} there is no telling by how much"
        )
        return Check(name=name, passed=same, detail=detail)
    got, wanted = second.output(output.name), first.output(output.name)
    # A spec that expects a tensor and passes has stated its values, finite or not.
    is_stated = any(check.passed and check.name == f"tensor {output.name}" for check in first.report.checks)
    agreement = (compare_arrays if is_stated else compare_with_baseline)(
        got, wanted, tolerance, max(output.rtol, other.rtol)
    )
    return Check(name=name, passed=agreement.passed, detail=agreement.detail)


def _tiling(configuration: dict[str, int]) -> str:
    return point_label(dict(sorted(configuration.items())))
