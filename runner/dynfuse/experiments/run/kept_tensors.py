"""Keeps `--keep` from changing a verdict. A kept tensor is stored, and so rounded, checked and counted."""

from collections.abc import Sequence
from dataclasses import replace

from dynfuse.errors import SpecError
from dynfuse.experiments.generation import Runnable
from dynfuse.experiments.jobs import Job
from dynfuse.experiments.run.execution import Run
from dynfuse.spec.language.sections import Expect


def specs_to_run(job: Job) -> list[Runnable]:
    """The job's spec and, if `--keep` could change its verdict, the spec without that flag."""
    if job.generates:
        return [job.generation()]
    spec = job.resolve()
    if not job.overrides.keep or spec.expect == Expect():
        return [spec]
    try:
        plain = replace(job, overrides=replace(job.overrides, keep=())).resolve()
    except SpecError:
        return [spec]  # Its only outputs are the kept ones, so it has no verdict of its own.
    return [spec] if set(plain.results) == set(spec.results) else [spec, plain]


def deciding_run(specs: Sequence[Runnable], runs: Sequence[Run]) -> tuple[Runnable, Run]:
    """Of the runs of `specs_to_run`, the first, unless it fails other checks than the spec as written."""
    kept, plain = runs[0], runs[-1]
    if _failures(kept).keys() == _failures(plain).keys():
        return specs[0], kept
    added = [output for output in kept.report.outputs if output.name not in plain.outputs]
    names = ", ".join(f"'{output.name}'" for output in added)
    warnings = [
        f"--keep would change which checks pass, so this is a run without it; a second run gave {names}",
        *(f"with --keep, {name} fails: {detail}" for name, detail in _failures(kept).items()),
    ]
    report = plain.report.model_copy(
        update={"outputs": [*plain.report.outputs, *added], "warnings": [*plain.report.warnings, *warnings]}
    )
    outputs = plain.outputs | {output.name: kept.outputs[output.name] for output in added}
    return specs[-1], replace(plain, report=report, outputs=outputs)


def _failures(run: Run) -> dict[str, str]:
    return {check.name: check.detail for check in run.report.checks if not check.passed}
