"""Users' text made safe for a terminal, and quantities in words."""

import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dynfuse.experiments.jobs import value_text
from dynfuse.experiments.records import (
    BatchesRecord,
    Check,
    Explanation,
    GenerationRecord,
    SizeRecord,
    StepTimes,
)

#: Control characters, stray surrogates, and the marks that reorder the text around them.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
_PREFIXES = ("", "k", "M", "G", "T", "P")
_SPARKS, _SPARK_CELLS = "▁▂▃▄▅▆▇█", 24
_FINISHES = {
    "end": "ended by the model",
    "stop": "ended by a stop",
    "length": "cut off at the limit of tokens",
}
STATUS_STYLES = {"passed": "green", "failed": "red", "error": "red"}


def make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 120  # A log has no edge to wrap at.
    return console


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_prose(text: str) -> str:
    """Line breaks and tabs stay."""
    return re.sub(r"[^\n\t]+", lambda match: printable(match[0]), text)


def plain(text: str, style: str = "") -> Text:
    """One line."""
    return Text(printable(text), style)


def say(console: Console, label: str, text: str, style: str = "dim", width: int = 8) -> None:
    """A labelled paragraph. The terminal wraps it, so that it stays one line for grep."""
    lines = f"\n{' ' * (width + 1)}".join(map(printable, text.strip("\n").split("\n")))
    console.print(Text.assemble((label.ljust(width), style), " ", lines), soft_wrap=True)


def say_check(console: Console, check: Check) -> None:
    label, style = ("ok", "green") if check.passed else ("FAILED", "bold red")
    say(console, label, f"{printable(check.name)}: {check.detail}", style)


def new_table(*headings: str, numbers: Iterable[str] = ()) -> Table:
    """Text columns fold to fit the terminal, and those of numbers never do."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(plain(heading), overflow="fold")
    for heading in numbers:
        table.add_column(plain(heading), justify="right", no_wrap=True)
    return table


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    scale, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "µs")
    return f"{figure(microseconds / scale)} {unit}"


def rate(per_second: float, unit: str) -> str:
    power = min(max(int(math.log10(per_second or 1) // 3), 0), len(_PREFIXES) - 1)
    return f"{figure(per_second / 1000**power)} {_PREFIXES[power]}{unit}/s"


def score(value: float) -> str:
    """Four significant digits."""
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e7 else f"{value:#.4g}"


def sparkline(values: Sequence[float]) -> str:
    middles = [statistics.median_low(part) for part in np.array_split(values, min(len(values), _SPARK_CELLS))]
    return "".join(
        _SPARKS[round(level)] for level in np.interp(middles, [min(middles), max(middles)], [0, 7])
    )


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def spread(samples: list[float]) -> str:
    if len(samples) == 1:
        return "1 sample"
    return f"{duration(min(samples))} to {duration(max(samples))} over {counted(len(samples), 'sample')}"


def pace(steps: StepTimes) -> str:
    first = f"the first in {duration(steps.first_us)}"
    if steps.taken == 1:
        return first
    return f"{first}, then {duration(steps.median_us)} each ({figure(1e6 / steps.median_us)} a second)"


def batching(batches: BatchesRecord) -> str:
    held_out = f"; {batches.validation_examples:,} more to validate on" * bool(batches.validation_examples)
    return (
        f"{counted(batches.examples, 'example')} in batches of {batches.size:,}, "
        f"so {counted(batches.steps_per_epoch, 'step')} to an epoch{held_out}"
    )


def finishes(generation: GenerationRecord) -> str:
    counts: Mapping[Any, int] = generation.finishes
    return ", ".join(f"{counts[finish]:,} {words}" for finish, words in _FINISHES.items() if finish in counts)


def excerpt(prose: str, most: int) -> str:
    """Its start, on one line."""
    line = " ".join(prose.split())
    return line if len(line) <= most else f"{line[: most - 1]}…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def assignments(params: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value_text(value)}" for name, value in params.items())


def size_range(size: SizeRecord) -> str:
    values = f"from {size.low} to {size.high}" if size.low < size.high else f"= {size.low} alone"
    steps = f" in steps of {size.step}" * (size.step > 1)
    return f"{size.name} {values}{steps}" + f", because of {', '.join(size.narrowed_by)}" * bool(
        size.narrowed_by
    )


def operator_kinds(plan: Explanation) -> dict[str, str]:
    """For each kernel, the kinds of operator in it: 'conv2d 2*add relu'."""
    kinds = {operator.name: operator.op for operator in plan.operators}
    described = {}
    for kernel in plan.kernels:
        counts = Counter(kinds[name] for name in kernel.operators if name in kinds)
        words = [kind if count == 1 else f"{count}*{kind}" for kind, count in counts.items()]
        described[kernel.name] = " ".join(words) or "packing"
    return described
