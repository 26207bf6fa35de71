"""Several runs at a glance: in the terminal, as a page and as CSV."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from dynfuse.experiments.jobs import evaluated, value_text
from dynfuse.experiments.records import GenerationRecord, Refusal, Report
from dynfuse.experiments.store.folders import PAGE
from dynfuse.report import text
from dynfuse.report.overlays import MetricCharts
from dynfuse.report.pages import render
from dynfuse.report.rows import MEASURES, Row
from dynfuse.report.standings import goals_of, ranked, sweeps_of
from dynfuse.report.terminal import show_error, show_findings

_BAR_CELLS = 16
#: The last columns of the CSV, if any run took steps.
_STEP_MEASURES = {"steps": "taken", "first_step_us": "first_us", "step_us": "median_us"}
#: And after them, if any is of a language model.
_GENERATION_MEASURES = ("prompts", "prompt_tokens", "new_tokens", "tokens_per_second", "first_token_us")


def tally(rows: Sequence[Row]) -> str:
    counts = Counter(row.result.status for row in rows)
    return ", ".join(
        text.counted(count, status) if status == "error" else f"{count} {status}"
        for status, count in counts.items()
    )


def show_summary(console: Console, rows: Sequence[Row]) -> None:
    has_steps, metrics = any(row.steps for row in rows), list(goals_of(rows))
    winners = [(sweep.best, sweep.metric) for sweep in sweeps_of(rows) if sweep.best and sweep.metric]
    generates = any(row.generation for row in rows)
    paces = [*["steps", "per step"] * has_steps, *["tokens", "tokens/s", "first token"] * generates]
    table = text.new_table("run", "status", numbers=(*metrics, "kernels", *paces, "time", ""))
    table.columns[-1].justify = "left"
    longest = max(row.measures["median_us"] or 0 for row in rows)
    for row in ranked(rows):
        status, kernels, median = row.result.status, row.measures["kernels"], row.measures["median_us"]
        steps = [f"{row.steps.taken:,}", text.duration(row.steps.median_us)] if row.steps else ["", ""]
        table.add_row(
            text.plain(row.label),
            Text(status, text.STATUS_STYLES[status]),
            *(_score(row.score(name)) for name in metrics),
            "" if kernels is None else str(kernels),
            *steps * has_steps,
            *_tokens(row.generation) * generates,
            text.duration(median),
            Text(
                "■" * max(round(_BAR_CELLS * median / longest), 1) if median and not metrics else "", "cyan"
            ),
        )
    console.print(table)
    console.print()
    for row, name in winners:
        score = text.score(row.metrics[name].score)
        text.say(console, "best", text.printable(f"{row.label}: {name} {score}"), "bold green")


def _tokens(generation: GenerationRecord | None) -> list[str]:
    if generation is None:
        return ["", "", ""]
    speed, first = text.figure(generation.tokens_per_second), text.duration(generation.first_token_us)
    return [f"{generation.new_tokens:,}", speed, first]


def _score(score: float | None) -> Text:
    return Text() if score is None else Text(text.score(score), "bold" if math.isfinite(score) else "red")


def show_problems(console: Console, errors: Console, rows: Sequence[Row]) -> None:
    for row in ranked(rows):
        result = row.result
        if isinstance(result, Refusal):
            errors.print(text.plain(row.label, "bold"), soft_wrap=True)
            show_error(errors, result.error)
        elif result.exit_status or result.warnings or (result.device and result.device.notes):
            console.print(text.plain(row.label, "bold"), soft_wrap=True)
            show_findings(console, result, passes=False)


def summary_page(rows: Sequence[Row], root: Path) -> str:
    names = {row.job.spec_name for row in rows}
    return render(
        "summary.html.jinja",
        title=text.counted(len(names), "spec") if len(names) > 1 else rows[0].job.spec_name,
        tally=tally(rows),
        sweeps=sweeps_of(rows),
        goals_of=goals_of,
        charts_of=MetricCharts,
        singles=[row for row in rows if not row.job.point],
        reports=[row.result for row in rows if isinstance(row.result, Report)],
        link=lambda row: f"{row.place(root)}/{PAGE}",
    )


def summary_csv(rows: Sequence[Row], root: Path) -> str:
    swept = list(dict.fromkeys(name for row in rows for name in row.job.point))
    of_steps = _STEP_MEASURES if any(row.steps for row in rows) else {}
    of_tokens = _GENERATION_MEASURES if any(row.generation for row in rows) else ()
    fixed, metrics = (*MEASURES, "folder", "problem", *of_steps, *of_tokens), list(goals_of(rows))
    taken = ("name", "status", *fixed)
    params = [f"params.{name}" if name in (*taken, *metrics) else name for name in swept]
    scores = [f"metrics.{name}" if name in taken else name for name in metrics]
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(map(_cell, ["name", *params, "status", *scores, *fixed]))
    for row in ranked(rows):
        point = [evaluated(row.job.point.get(name)) for name in swept]
        measures = map(_rounded, row.measures.values())
        steps = [row.steps and _rounded(getattr(row.steps, field)) for field in of_steps.values()]
        tokens = [row.generation and _rounded(getattr(row.generation, field)) for field in of_tokens]
        cells = [row.job.header.name, *point, row.result.status, *map(row.score, metrics), *measures]
        writer.writerow(map(_cell, [*cells, row.place(root), row.problem, *steps, *tokens]))
    return output.getvalue()


def _rounded(measure: Any) -> Any:
    return round(measure, 3) if isinstance(measure, float) else measure


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, unless it is a negative number."""
    cell = "" if value is None else value_text(value)
    return f"'{cell}" if isinstance(value, str) and re.match(r"\s*[=+@]|\s*-(?![0-9.]+\Z)", cell) else cell
