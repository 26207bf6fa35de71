"""The runs of one `dynfuse run`: running, saving and showing them."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from dynfuse.atomic_write import remove_drafts
from dynfuse.cli.output import as_data, print_json, show_refusal
from dynfuse.errors import DynfuseError
from dynfuse.experiments.generation import model_settings
from dynfuse.experiments.jobs import Job, RunOptions, evaluated
from dynfuse.experiments.records import Refusal, Report
from dynfuse.experiments.run.generating import ModelCache
from dynfuse.experiments.run.kept_tensors import specs_to_run
from dynfuse.experiments.run.outcomes import Outcome, as_dynfuse_errors, run_job
from dynfuse.experiments.run.update_expected import Recorder, without_expected_files
from dynfuse.experiments.store import folders, outdated
from dynfuse.experiments.store.checkpoints import (
    CHECKPOINT,
    PARTIAL_COMPLETIONS,
    CheckpointFile,
    Checkpoints,
    run_so_far,
)
from dynfuse.experiments.store.completions import as_lines, from_saved
from dynfuse.experiments.store.destinations import choose_destinations, finished_earlier
from dynfuse.experiments.store.locks import fingerprint, lock_files, repeating_command
from dynfuse.experiments.store.make_records import bf16_widened
from dynfuse.plan.model import Choice, Origin
from dynfuse.report import summary
from dynfuse.report.pages import report_page
from dynfuse.report.progress import Bars
from dynfuse.report.prose import ProseWriter
from dynfuse.report.rows import Row
from dynfuse.report.terminal import show_error, show_report
from dynfuse.report.text import STATUS_STYLES, counted, make_console, printable, say
from dynfuse.spec import Spec
from dynfuse.tuning import write_tuning


class Batch:
    def __init__(self, specs: Sequence[list[Job]], options: RunOptions, out: Path | None) -> None:
        self._options, self._out = options, out
        self._destinations = choose_destinations(specs, out)
        self._check_room()
        self._rows: dict[Job, Row] = {}
        self._recorder, self._models = Recorder(), ModelCache()
        #: Labelled lines for the end of the output.
        self._notes: list[tuple[str, str]] = []
        #: Errors that belong to no one run.
        self._refusals: list[Refusal] = []

    def run(self, cluster: str | None, resume: bool, writes_texts: bool = False) -> None:
        if self._out:
            outdated.mark_all(self._out, self._destinations.specs)
        with self._naming_checkpoints(), Bars(len(self._destinations.runs)) as bars:
            missing: dict[Job, Checkpoints] = {}
            for job, folder in self._destinations.runs.items():
                remove_drafts(folder)
                outdated.bring_back(folder, "run")
                checkpoints = Checkpoints(folder, resume, partial(_warn, bars))
                if resume and (report := finished_earlier(job, self._options, folder)):
                    outdated.unmark(folder)
                    _remove_own_checkpoints(job, checkpoints)
                    self._rows[job] = Row(job, report, folder)
                    bars.finish_run()
                else:
                    missing[job] = checkpoints
            if self._rows:
                self._notes.append(("resumed", f"{counted(len(self._rows), 'run')} had finished already"))
            writers = {job: ProseWriter(bars, self._label(job)) for job in missing if writes_texts}
            if cluster and missing:
                from dynfuse.experiments.run.cluster import run_on_cluster

                outcomes = run_on_cluster(missing, self._options, cluster)
            else:
                outcomes = (
                    self._run_here(job, missing[job], bars, writers.get(job)) for job in _by_model(missing)
                )
            with closing(outcomes):
                for outcome in outcomes:
                    self._add_outcome(outcome, missing[outcome.job])
                    if outcome.run and writes_texts:
                        writers[outcome.job].write_remaining(outcome.run.rendered.texts)
                    bars.finish_run()

    def _run_here(
        self, job: Job, checkpoints: Checkpoints, bars: Bars, writer: ProseWriter | None
    ) -> Outcome:
        on_text = writer.write if writer else None
        if not job.generates:
            self._models.clear()
        try:
            return run_job(
                job, self._options, bars.step, on_text, bars.show_metrics, checkpoints, self._models
            )
        finally:
            # An error or Ctrl-C may have cut a text short.
            if writer:
                writer.end()

    @contextmanager
    def _naming_checkpoints(self) -> Iterator[None]:
        """After Ctrl-C, says how to go on."""
        try:
            yield
        except KeyboardInterrupt:
            console = make_console(stderr=True)
            for job, folder in self._destinations.runs.items():
                with suppress(DynfuseError):
                    saved = run_so_far(path := folder / CHECKPOINT)
                    with suppress(DynfuseError):
                        path = _write_partial_completions(job, folder) if job.generates else path
                    advice = "repeat the command with --resume"
                    if not self._out:
                        advice = f"run {'this point' if job.point else 'the spec'} alone, with --resume"
                        advice += f" --out {shlex.quote(str(folder))}"
                    say(
                        console,
                        "saved",
                        printable(f"{counted(saved.steps, saved.unit)} in {path}; to go on, {advice}"),
                    )
            raise

    def _label(self, job: Job) -> str:
        return job.label if job.point or len(self._destinations.runs) > 1 else ""

    def _check_room(self) -> None:
        """Before any long work."""
        names = [folders.REPORT, folders.PAGE, folders.LOCK, *[folders.OUTPUTS] * self._options.saves_outputs]
        for job, folder in self._destinations.runs.items():
            own = [folders.WEIGHTS] * bool(job.document.train) + [folders.COMPLETIONS] * job.generates
            folders.check_room(folder, "run", [*names, *own])
        for folder in self._destinations.summaries:
            folders.check_room(folder, "summary", [folders.SUMMARY_TABLE, folders.SUMMARY_PAGE])

    def _add_outcome(self, outcome: Outcome, checkpoints: Checkpoints) -> None:
        job, result = outcome.job, outcome.result
        if self._options.recording and not self._refusals:
            with self._keeping_errors():
                self._recorder.add(outcome)
        self._rows[job] = Row(job, result, None)
        if outcome.run and (steps := outcome.run.report.steps) and steps.resumed_after:
            self._notes.append(("resumed", f"{job.label} went on after step {steps.resumed_after:,}"))
        if outcome.run and (answers := outcome.run.report.generation) and answers.resumed_after:
            self._notes.append(
                ("resumed", f"{job.label} had {counted(answers.resumed_after, 'completion')} already")
            )
        # If the run cannot be saved, its report is still shown.
        with self._keeping_errors():
            if isinstance(result, Report):
                self._rows[job] = self._save(outcome, result, self._destinations.runs[job])
                if outcome.run:
                    checkpoints.remove()
            else:
                outdated.set_aside(folder := self._destinations.runs[job], "run")
                if job.generates and (folder / CHECKPOINT).exists():
                    with suppress(DynfuseError):
                        note = f"the finished completions are in {_write_partial_completions(job, folder)}"
                        say(make_console(stderr=True), "saved", printable(note))

    def _save(self, outcome: Outcome, report: Report, folder: Path) -> Row:
        files: dict[str, folders.Content] = {}
        spec, run = outcome.spec, outcome.run
        if spec and run:
            # While recording, the expected files that a lock would name are yet to be written.
            spec = (
                without_expected_files(spec) if self._options.recording and isinstance(spec, Spec) else spec
            )
            command = repeating_command(folder / folders.LOCK, self._options.for_run(spec))
            report = report.model_copy(
                update={"fingerprint": fingerprint(spec, self._options), "command": command}
            )
            files |= {**run.sources, **lock_files(spec, run.lock, outcome.job.revisions, folder)}
            files |= run.rendered.contents
            if not isinstance(spec, Spec):
                files[folders.COMPLETIONS] = run.completions or ""
            elif report.has_diverged and spec.trained:
                report = _with_earlier_weights(report, folder, files)
            elif weights := {name: run.outputs[name] for name in spec.trained}:
                files[folders.WEIGHTS] = partial(folders.write_safetensors, weights)
            if self._options.saves_outputs:
                arrays = {name: bf16_widened(array) for name, array in run.outputs.items()}
                files[folders.OUTPUTS] = partial(folders.write_npz, arrays)
        sources, pictures = (run.sources, run.rendered.pictures) if run else ({}, {})
        files[folders.PAGE] = report_page(
            report, sources, pictures, self._destinations.summary_link(outcome.job)
        )
        files[folders.REPORT] = json.dumps(as_data(report), indent=1) + "\n"
        folders.write_files(folder, "run", files)
        outdated.unmark(folder)
        return Row(outcome.job, report, folder)

    def save_aggregates(self, tuning: Path | None) -> None:
        """What rests on all the runs: expected files, the tuning and the summaries."""
        if self._options.recording and not self._refusals:
            with self._keeping_errors():
                written = [("recorded", str(path)) for path in self._recorder.write()]
                self._notes += written or [
                    ("recorded", "nothing: no run that passed expects a tensor in a file")
                ]
        reports = [row.result for row in self._rows.values() if isinstance(row.result, Report)]
        if tuning and (devices := {report.device.name for report in reports if report.device}):
            choices = {
                kernel.key: Choice(kernel.configuration, kernel.origin)
                for report in reports
                for kernel in report.all_kernels
                if kernel.origin is not Origin.DEFAULT
            }
            with self._keeping_errors():
                write_tuning(tuning, {**self._options.tuning, **choices}, ", ".join(sorted(devices)))
                self._notes.append(("tuning", f"{counted(len(choices), 'configuration')} saved in {tuning}"))
        for folder, jobs in self._destinations.summaries.items():
            rows = [self._rows[job] for job in jobs]
            with self._keeping_errors():
                page, table = summary.summary_page(rows, folder), summary.summary_csv(rows, folder)
                folders.write_files(
                    folder, "summary", {folders.SUMMARY_PAGE: page, folders.SUMMARY_TABLE: table}
                )
                outdated.discard(folder, "summary")
                self._notes.append(("summary", str(folder / folders.SUMMARY_PAGE)))

    def show(self, as_json: bool) -> int:
        """Returns the exit status."""
        rows = [self._rows[job] for job in self._destinations.runs]
        results = [*(row.result for row in rows), *self._refusals]
        status = max(result.exit_status for result in results)
        is_single = len(rows) == 1 and not rows[0].job.point
        if as_json:
            listed = [*map(_as_json, rows), *map(as_data, self._refusals)]
            print_json(as_data(results[-1]) if is_single else listed)
            return status
        console, errors = make_console(), make_console(stderr=True)
        if not is_single:
            summary.show_summary(console, rows)
            summary.show_problems(console, errors, rows)
            closing_line = summary.tally(rows)
        elif isinstance(rows[0].result, Report):
            show_report(console, rows[0].result)
            closing_line = f"saved in {rows[0].folder}" if rows[0].folder else "not saved"
        else:
            show_refusal(rows[0].result, as_json)
            return status
        for label, note in self._notes:
            say(console, label, printable(note))
        for refusal in self._refusals:
            show_error(errors, refusal.error)
        verdict = ("passed", "failed", "error", "error")[status]
        say(console, verdict, printable(closing_line), f"bold {STATUS_STYLES[verdict]}")
        return status

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            with as_dynfuse_errors():
                yield
        except DynfuseError as error:
            self._refusals.append(Refusal.of(error))


def _warn(bars: Bars, warning: str) -> None:
    say(bars.console, "warning", printable(warning), "yellow")


def _by_model(jobs: Iterable[Job]) -> list[Job]:
    """In their order, but that the points which can share a compiled language model come together."""
    groups: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[(id(job.document), model_settings(job.params)) if job.generates else job].append(job)
    return [job for group in groups.values() for job in group]


def _write_partial_completions(job: Job, folder: Path) -> Path:
    """Those of the checkpoint, which is refused if it is not the job's."""
    generation = job.generation()
    saved = CheckpointFile(folder / CHECKPOINT, generation, lambda warning: None).read()
    folders.replace_file(folder / PARTIAL_COMPLETIONS, as_lines(generation.prompts, from_saved(saved.arrays)))
    return folder / PARTIAL_COMPLETIONS


def _remove_own_checkpoints(job: Job, checkpoints: Checkpoints) -> None:
    """Of a job that has finished. Those of another spec are refused, and so stay."""
    with suppress(DynfuseError):
        if checkpoints.paths:
            checkpoints.open(specs_to_run(job))
            checkpoints.remove()


def _with_earlier_weights(report: Report, folder: Path, files: dict[str, folders.Content]) -> Report:
    """A run that diverged has no weights worth saving, so those that its folder has are added to `files`."""
    warning = "no weights were saved"
    if (earlier := folder / folders.WEIGHTS).is_file():
        files[folders.WEIGHTS] = earlier.read_bytes()
        warning += f", so {folders.WEIGHTS} is still that of an earlier run"
    return report.model_copy(update={"warnings": [*report.warnings, warning]})


def _as_json(row: Row) -> dict[str, object]:
    """In a list, a refusal says which run it is of."""
    if isinstance(row.result, Report):
        return as_data(row.result)
    point = json.loads(json.dumps(evaluated(row.job.point)), parse_constant=str)
    return {**as_data(row.result), "name": row.job.header.name, "point": point}
