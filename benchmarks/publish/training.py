"""The training rows' results as text."""

import statistics
from collections.abc import Mapping

from benchmarks.results import Contender, Training, TrainingRun

HEAD = [
    *("row", "eager, µs", "compile, µs", "spec, µs", "ratio", "backend, µs", "ratio"),
    *("peer, MB", "spec, MB", "losses differ by", "equal bits"),
]


def run_line(run: TrainingRun) -> str:
    if run.time_us is None or not run.losses:
        return f"failed: {run.error}"
    parts = [
        f"{run.time_us:,.1f} us a step",
        run.launches and f"{run.launches} launches",
        run.peak_bytes and f"{_megabytes(run)} MB",
        f"loss {run.losses[0]:.4g} -> {run.losses[-1]:.4g} in {len(run.losses)} steps",
        run.digests and f"results {' and '.join(run.digests)}",
        f"compiled in {run.compile_s} s",
        *(run.fell_back or ()),
    ]
    return "; ".join(str(part) for part in parts if part)


def table_lines(rows: Mapping[str, Training]) -> list[list[str]]:
    """Under `HEAD`, and then the means, if every row has a ratio."""
    lines = []
    for label, row in rows.items():
        spec, gap = row.runs.get(Contender.SPEC), row.loss_gap(Contender.SPEC)
        lines.append(
            [
                label,
                *(_time(row, peer) for peer in (Contender.EAGER, Contender.COMPILE)),
                *_time_and_ratio(row, Contender.SPEC),
                *_time_and_ratio(row, Contender.BACKEND),
                *map(_megabytes, (row.best_peer, spec)),
                "" if gap is None else f"{gap:.2%}",
                ("yes" if len(set(spec.digests)) == 1 else "no") if spec and spec.digests else "",
            ]
        )
    means = [_mean(rows, contender) for contender in (Contender.SPEC, Contender.BACKEND)]
    if any(means):
        lines.append(["**geometric mean**", "", "", "", means[0], "", means[1], "", "", "", ""])
    return lines


def _time(row: Training, contender: Contender) -> str:
    run = row.runs.get(contender)
    return "" if run is None else f"{run.time_us:,.0f}" if run.time_us else "failed"


def _time_and_ratio(row: Training, contender: Contender) -> tuple[str, str]:
    ratio = row.ratio(contender)
    return _time(row, contender), f"{ratio:.2f}" if ratio else "wrong" if row.fault(contender) else ""


def _megabytes(run: TrainingRun | None) -> str:
    return f"{run.peak_bytes / 1e6:,.0f}" if run and run.peak_bytes else ""


def _mean(rows: Mapping[str, Training], contender: Contender) -> str:
    ratios = [ratio for row in rows.values() if (ratio := row.ratio(contender))]
    return f"**{statistics.geometric_mean(ratios):.2f}**" if len(ratios) == len(rows) > 1 else ""
