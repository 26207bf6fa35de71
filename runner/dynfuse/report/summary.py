"""Several runs at a glance: in the terminal, as CSV and as a page."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich.console import Console
from rich.text import Text

from dynfuse.experiments.folders import PAGE
from dynfuse.experiments.jobs import Job, evaluated, point_label, value_text
from dynfuse.experiments.records import Refusal, Report
from dynfuse.report import text
from dynfuse.report.pages import render
from dynfuse.report.terminal import show_error, show_findings

_BAR_CELLS = 16
_MEASURES: dict[str, Callable[[Report], Any]] = {
    "median_us": lambda report: report.timing.median_us,
    "min_us": lambda report: min(report.timing.samples_us, default=None),
    "max_us": lambda report: max(report.timing.samples_us, default=None),
    "kernels": lambda report: len(report.run_kernels),
    "compile_s": lambda report: report.timing.compile_s,
    "core_bytes": lambda report: report.memory.core_bytes,
    "auxiliary_bytes": lambda report: report.memory.auxiliary_bytes,
    "device": lambda report: report.device and report.device.name,
}


@dataclass(frozen=True)
class Row:
    job: Job
    result: Report | Refusal
    #: None if nothing was saved.
    folder: Path | None

    @property
    def label(self) -> str:
        return f"{self.job.header.name} {point_label(self.job.point)}".strip()

    @property
    def measures(self) -> dict[str, Any]:
        report = self.result
        if isinstance(report, Refusal) or report.device is None:
            return dict.fromkeys(_MEASURES)
        return {name: measure(report) for name, measure in _MEASURES.items()}

    @property
    def problem(self) -> str:
        if isinstance(self.result, Refusal):
            return self.result.error.cause
        return "; ".join(f"{check.name}: {check.detail}" for check in self.result.checks if not check.passed)

    def place(self, root: Path) -> str:
        return self.folder.relative_to(root).as_posix() if self.folder else ""


def tally(rows: Sequence[Row]) -> str:
    counts = Counter(row.result.status for row in rows)
    return ", ".join(
        text.counted(count, status) if status == "error" else f"{count} {status}"
        for status, count in counts.items()
    )


def show_summary(console: Console, rows: Sequence[Row]) -> None:
    table = text.new_table("run", "status", numbers=("kernels", "time", ""))
    table.columns[-1].justify = "left"
    longest = max(row.measures["median_us"] or 0 for row in rows)
    for row in rows:
        status, kernels, median = row.result.status, row.measures["kernels"], row.measures["median_us"]
        table.add_row(
            text.plain(row.label),
            Text(status, text.STATUS_STYLES[status]),
            "" if kernels is None else str(kernels),
            text.duration(median),
            Text("■" * max(round(_BAR_CELLS * median / longest), 1) if median else "", "cyan"),
        )
    console.print(table)
    console.print()


def show_problems(console: Console, errors: Console, rows: Sequence[Row]) -> None:
    for row in rows:
        result = row.result
        if isinstance(result, Refusal):
            errors.print(text.plain(row.label, "bold"), soft_wrap=True)
            show_error(errors, result.error)
        elif result.exit_status or result.warnings or (result.device and result.device.notes):
            console.print(text.plain(row.label, "bold"), soft_wrap=True)
            show_findings(console, result, passes=False)


def summary_csv(rows: Sequence[Row], root: Path) -> str:
    swept = list(dict.fromkeys(name for row in rows for name in row.job.point))
    fixed = ("status", *_MEASURES, "folder", "problem")
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(
        ["name", *(f"params.{name}" if name in ("name", *fixed) else name for name in swept), *fixed]
    )
    for row in rows:
        point = [evaluated(row.job.point.get(name)) for name in swept]
        measures = [round(each, 3) if isinstance(each, float) else each for each in row.measures.values()]
        cells = [row.job.header.name, *point, row.result.status, *measures, row.place(root), row.problem]
        writer.writerow(map(_cell, cells))
    return output.getvalue()


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, unless it is a negative number."""
    cell = "" if value is None else value_text(value)
    return f"'{cell}" if isinstance(value, str) and re.match(r"\s*[=+@]|\s*-(?![0-9.]+\Z)", cell) else cell


def summary_page(rows: Sequence[Row], root: Path) -> str:
    names = list(dict.fromkeys(row.job.spec_name for row in rows))
    entries = [
        {
            "label": point_label(row.job.point) if len(names) == 1 and row.job.point else row.label,
            "status": row.result.status,
            "link": row.folder and f"{quote(row.place(root))}/{PAGE}",
            "problem": row.problem,
            **row.measures,
        }
        for row in rows
    ]
    title = names[0] if len(names) == 1 else text.counted(len(names), "spec")
    return render("summary.html.jinja", title=title, tally=tally(rows), rows=entries)
