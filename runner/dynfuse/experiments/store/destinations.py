"""Which folder each run goes to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from dynfuse.errors import DynfuseError
from dynfuse.experiments.jobs import Job, RunOptions, point_label
from dynfuse.experiments.records import Report
from dynfuse.experiments.store import folders
from dynfuse.experiments.store.locks import fingerprint
from dynfuse.experiments.store.path_names import UniqueNames
from dynfuse.experiments.store.report_reader import read_report


@dataclass(frozen=True)
class Destinations:
    runs: dict[Job, Path] = field(default_factory=dict)
    #: The jobs that each folder's summary covers.
    summaries: dict[Path, list[Job]] = field(default_factory=dict)
    #: The names of the specs' own folders.
    specs: list[str] = field(default_factory=list)

    def summary_link(self, job: Job) -> str | None:
        """From the job's folder to the page of the summary that covers it, if one does."""
        above = (folder in self.summaries for folder in self.runs[job].parents)
        return next(("../" * depth + folders.SUMMARY_PAGE for depth, has in enumerate(above, 1) if has), None)


def choose_destinations(specs: Sequence[list[Job]], out: Path | None) -> Destinations:
    """`specs` holds each spec's jobs. Without `out`, every spec gets a new folder below outputs/."""
    first = specs[0][0]
    if out and len(specs) == 1 and not first.point:
        return Destinations({first: out})
    chosen = Destinations()
    names = UniqueNames(folders.SUMMARY_TABLE, folders.SUMMARY_PAGE, folders.REPORT)
    timestamp = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
    for jobs in specs:
        name = names.take(jobs[0].spec_name)
        chosen.specs.append(name)
        folder, points = out / name if out else Path("outputs", name, timestamp), UniqueNames()
        for job in jobs:
            chosen.runs[job] = folder / points.take(point_label(job.point)) if job.point else folder
        if out or jobs[0].point:
            chosen.summaries.setdefault(out or folder, []).extend(jobs)
    return chosen


def finished_earlier(job: Job, options: RunOptions, folder: Path) -> Report | None:
    """The report in the folder, if it is of a whole run of this very job."""
    if not folders.is_complete_run(folder):
        return None
    if options.saves_outputs != (folders.OUTPUTS in folders.own_files(folder, "run")):
        return None
    try:
        report, spec = read_report(folder / folders.REPORT), job.runnable()
        # A run without --repeat will do if it took as many samples.
        repeats = (
            [options.repeat, None] if options.repeat == len(report.timing.samples_us) else [options.repeat]
        )
        fingerprints = [fingerprint(spec, replace(options, repeat=repeat)) for repeat in repeats]
        return report if report.fingerprint in fingerprints else None
    except DynfuseError:
        return None  # Running the job will say what is wrong.
