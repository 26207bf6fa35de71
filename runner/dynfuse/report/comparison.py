"""A comparison of runs, in the terminal."""

from rich.console import Console

from dynfuse.experiments.diagnose.comparison import Comparison, RunComparison
from dynfuse.report import text
from dynfuse.report.text import duration, plain, printable, say

_MOST_CHANGES_IN_SECTION = 10
_MOST_KERNEL_TIMES = 5


def show_comparison(console: Console, comparison: Comparison) -> None:
    for run in comparison.runs:
        console.print(plain(run.label, "bold"), soft_wrap=True)
        _show_changes(console, run)
        _show_times(console, run)
        for check in run.checks:
            text.say_check(console, check)
        console.print()
    for label in comparison.only_in_first:
        say(console, "FAILED", f"{printable(label)} is missing from the second", "bold red")
    for label in comparison.only_in_second:
        say(console, "note", f"{printable(label)} is only in the second", "yellow")
    for folder in comparison.outdated:
        say(console, "note", f"{printable(folder)} is outdated, and was left out", "yellow")
    summary = f"{text.counted(len(comparison.runs), 'run')} compared"
    say(console, comparison.status, summary, f"bold {text.STATUS_STYLES[comparison.status]}")


def _show_changes(console: Console, run: RunComparison) -> None:
    if not run.changes:
        say(console, "same", "params, inputs, environment and kernels")
        return
    table = text.new_table("differs", "", "first", "second")
    for section in dict.fromkeys(change.section for change in run.changes):
        changes = [change for change in run.changes if change.section == section]
        for change in changes[:_MOST_CHANGES_IN_SECTION]:
            cells = (
                plain(value) if value is not None else plain("-", "dim")
                for value in (change.first, change.second)
            )
            table.add_row(plain(section, "dim"), plain(change.name), *cells)
        if rest := changes[_MOST_CHANGES_IN_SECTION:]:
            table.add_row(plain(section, "dim"), f"and {len(rest)} more")
    console.print(table)


def _show_times(console: Console, run: RunComparison) -> None:
    if run.slowdown is None:
        return
    for label, timing in zip(("first", "second"), run.timings, strict=True):
        say(console, label, f"{duration(timing.median_us)} ({text.spread(timing.samples_us)})")
    overlap = run.timings[0].overlaps(run.timings[1])
    say(
        console, "time", f"the second takes {run.slowdown:.2f} times as long{', within the spread' * overlap}"
    )
    by_change = sorted(run.kernel_times.items(), key=lambda entry: -abs(entry[1][1] - entry[1][0]))
    for name, (old, new) in by_change[:_MOST_KERNEL_TIMES] if len(by_change) > 1 else ():
        say(console, "kernel", f"{printable(name)}: {duration(old)} -> {duration(new)}")
