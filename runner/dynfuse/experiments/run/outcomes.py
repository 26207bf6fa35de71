"""Runs a job to its outcome. No error gets past it, so one job never stops the next."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import cast

from dynfuse.errors import DeviceError, DynfuseError, Location, SpecError
from dynfuse.experiments.diagnose.checks import error_check
from dynfuse.experiments.generation import Generation, Runnable
from dynfuse.experiments.jobs import Job, RunOptions, evaluated
from dynfuse.experiments.records import Refusal, Report
from dynfuse.experiments.run.execution import Run, execute
from dynfuse.experiments.run.generating import ModelCache, generate
from dynfuse.experiments.run.kept_tensors import deciding_run, specs_to_run
from dynfuse.experiments.run.metric_watch import OnMetrics
from dynfuse.experiments.run.rendering import OnText
from dynfuse.experiments.store.checkpoints import Checkpoints
from dynfuse.experiments.store.make_records import environment
from dynfuse.runtime import Progress
from dynfuse.spec import Spec

Result = Report | Refusal


@dataclass(frozen=True)
class Outcome:
    job: Job
    result: Result
    #: Both are None unless the spec ran.
    spec: Runnable | None = None
    run: Run | None = None


def run_job(
    job: Job,
    options: RunOptions,
    progress: Progress | None = None,
    on_text: OnText | None = None,
    on_metrics: OnMetrics | None = None,
    checkpoints: Checkpoints | None = None,
    models: ModelCache | None = None,
) -> Outcome:
    if progress:
        progress("Reading", 0, 0)
    try:
        with as_dynfuse_errors():
            specs = specs_to_run(job)
            keepers = checkpoints.open(specs) if checkpoints else [None for _ in specs]
            (spec, keeper), *others = zip(specs, keepers, strict=True)
            if isinstance(spec, Generation):
                return outcome_of_runs(
                    job, specs, [generate(spec, options, progress, on_text, keeper, models)]
                )
            runs = [execute(spec, options, progress, on_text, on_metrics, keeper)]
            runs += [execute(cast(Spec, other), options, progress, keeper=its) for other, its in others]
            return outcome_of_runs(job, specs, runs)
    except DynfuseError as error:
        return outcome_of_error(job, error)


def outcome_of_runs(job: Job, specs: Sequence[Runnable], runs: Sequence[Run]) -> Outcome:
    spec, run = deciding_run(specs, runs)
    report = run.report.model_copy(update={"point": evaluated(job.point), "date": _now()})
    return Outcome(job, report, spec, run)


def outcome_of_error(job: Job, error: DynfuseError) -> Outcome:
    """A refusal, unless the spec expects one."""
    wanted = job.header.expected_error
    if wanted is None or not isinstance(error, SpecError):
        error.location = error.location or Location(job.document.origin.file)
        return Outcome(job, Refusal.of(error))
    check = error_check(wanted, error.cause)
    report = Report(
        name=job.header.name,
        status="passed" if check.passed else "failed",
        params=evaluated(job.params),
        point=evaluated(job.point),
        environment=environment(),
        checks=[check],
        date=_now(),
    )
    return Outcome(job, report)


def _now() -> datetime:
    return datetime.now().astimezone().replace(microsecond=0)


@contextmanager
def as_dynfuse_errors() -> Iterator[None]:
    """Python's own exit status for a crash is 1, which here would mean a failed expectation."""
    try:
        yield
    except DynfuseError:
        raise
    except MemoryError:
        raise SpecError("the run is too large for this computer's memory") from None
    except Exception as error:
        raise DeviceError(
            f"a fault in dynfuse itself; please report it.\n{traceback.format_exc()}"
        ) from error
