"""Which folder each run goes to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from dynfuse.errors import DynfuseError
from dynfuse.experiments import folders
from dynfuse.experiments.jobs import Job, RunOptions, point_label
from dynfuse.experiments.locks import fingerprint
from dynfuse.experiments.names import Siblings
from dynfuse.experiments.records import Report, read_report


@dataclass(frozen=True)
class Destinations:
    runs: dict[Job, Path] = field(default_factory=dict)
    #: The jobs that each folder's summary covers.
    summaries: dict[Path, list[Job]] = field(default_factory=dict)


def choose_destinations(specs: Sequence[list[Job]], out: Path | None) -> Destinations:
    """`specs` holds each spec's jobs. Without `out`, every spec gets a new folder below outputs/."""
    first = specs[0][0]
    if out and len(specs) == 1 and not first.point:
        return Destinations({first: out})
    chosen = Destinations()
    names = Siblings(folders.SUMMARY_TABLE, folders.SUMMARY_PAGE, folders.REPORT)
    timestamp = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
    for jobs in specs:
        name = names.take(jobs[0].document.header(jobs[0].overrides.params).name)
        folder, points = out / name if out else Path("outputs", name, timestamp), Siblings()
        for job in jobs:
            chosen.runs[job] = folder / points.take(point_label(job.point)) if job.point else folder
        if out or jobs[0].point:
            chosen.summaries.setdefault(out or folder, []).extend(jobs)
    return chosen


def finished_earlier(job: Job, options: RunOptions, folder: Path) -> Report | None:
    """The report in the folder, if it is of a whole run of this very job."""
    if not folders.is_complete_run(folder):
        return None
    try:
        report = read_report(folder / folders.REPORT)
        return report if report.fingerprint == fingerprint(job.resolve(), options) else None
    except DynfuseError:
        return None  # Running the job will say what is wrong.
