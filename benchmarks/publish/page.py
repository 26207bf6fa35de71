"""Turns results into the tables and the chart of the performance page.

The page marks where each goes: `<!-- begin NAME -->` and `<!-- end NAME -->`, with a name from `tables`.
"""

import itertools
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jinja2

from benchmarks.publish import training
from benchmarks.publish.survey import outcome_counts
from benchmarks.results import FROZEN_PEER, SLOW_RATIO, Perplexity, Results, Run, TokenRates, Training
from benchmarks.rows.batches import BATCH_ROWS
from benchmarks.rows.cards import Card
from benchmarks.rows.table import ROWS, Row, select
from benchmarks.rows.training import TRAINING_ROWS
from dynfuse.errors import Location, SpecError

_CHART = "performance.svg"
_NOT_MEASURED = "Not measured."
_LABELS = ("tuned", "default")


def publish(results: Results, page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    sections = tables(results)
    if not re.search(f"<!-- begin ({'|'.join(sections)}) -->", text):
        raise SpecError(
            f"no <!-- begin NAME --> marker, for any of {', '.join(sections)}", Location(str(page))
        )
    for name, body in sections.items():
        before, begin, rest = text.partition(f"<!-- begin {name} -->")
        _, end, after = rest.partition(f"<!-- end {name} -->")
        if begin and not end:
            raise SpecError(f"<!-- end {name} --> is missing", Location(str(page)))
        if begin:
            text = f"{before}{begin}\n{body}\n{end}{after}"
    page.write_text(text, encoding="utf-8")
    page.with_name(_CHART).write_text(chart(results), encoding="utf-8")


def tables(results: Results) -> dict[str, str]:
    forced = [f"portable {label}" for label in _LABELS]
    in_fp8 = {name: run for name, run in results.batches.items() if BATCH_ROWS[name].is_fp8}
    return {
        "chart": f"![The best peer's time over dynfuse's, for each row]({_CHART})",
        "main": _ratios(results, select(["main"]), _LABELS),
        "variants": _ratios(results, select(["variants"]), ["default"]),
        "imported": _ratios(results, select(["imported"]), ["default"]),
        "backend_gpu": _backend(results, "gpu", "reduce-overhead"),
        "backend_cpu": _backend(results, "cpu", "compile"),
        "everyday": _ratios(results, select(["everyday"]), ["default"]),
        "8bit": _ratios(results, select(["8bit"]), ["default"], with_mean=False, others=in_fp8),
        "generation": _ratios(results, select(["generation"]), ["default"]),
        "batches": batches_table({name: run for name, run in results.batches.items() if name not in in_fp8}),
        "training_gpu": _published_training(results, "GPU"),
        "training_cpu": _published_training(results, "CPU"),
        "survey": _surveys(results),
        "cards": _ratios(results, select(["cards"]), [f"{card} default" for card in Card]),
        "portable": _ratios(results, select(["main", "cards"]), forced),
        "cpu": _ratios(results, select(["cpu"]), _LABELS, with_mean=False),
        "token_rates": _token_rates(results.token_rates),
        "perplexity": _perplexity(results.perplexity),
        "startup": _startup(results),
        "memory": _memory(results),
        "machines": _machines(results),
    }


def chart(results: Results) -> str:
    rows = {row.name: runs for row in select(["main"]) if (runs := results.rows.get(row.name))}
    labels = [label for label in _LABELS if any(label in runs for runs in rows.values())]
    bars = [
        {"name": name, "ratios": [runs[label].ratio if label in runs else None for label in labels]}
        for name, runs in rows.items()
    ]
    ratios = [run.ratio or 0 for runs in rows.values() for run in runs.values()]
    template = Path(__file__).with_name("chart.svg.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    return environment.from_string(template).render(bars=bars, labels=labels, largest=max([1.5, *ratios]))


def _ratios(
    results: Results,
    rows: Sequence[Row],
    labels: Sequence[str],
    with_mean: bool = True,
    others: Mapping[str, Run] | None = None,
) -> str:
    """`others` are further lines, for a table with one label."""
    labels = [each for each in labels if others or any(each in results.rows.get(x.name, {}) for x in rows)]
    lines = []

    def add_mean(title: str, of: Sequence[Row], style: str) -> None:
        means = [results.mean_ratio(of, label) for label in labels]
        if any(means):
            cells = [cell for mean in means for cell in ("", f"{style}{mean:.2f}{style}" if mean else "")]
            lines.append([f"{style}{title}{style}", "", "", *cells])

    for kind, group in itertools.groupby(rows, lambda row: row.kind):
        for row in (parts := list(group)):
            runs = [results.rows.get(row.name, {}).get(label) for label in labels]
            if any(runs):
                cells = [cell for run in runs for cell in _time_and_ratio(run)]
                lines.append([row.name, *_best_peer(runs), *cells])
        if len(parts) > 1:
            add_mean(kind, parts, "*")
    lines += [[name, *_best_peer([run]), *_time_and_ratio(run)] for name, run in (others or {}).items()]
    if with_mean:
        add_mean("geometric mean", rows, "**")
    head = ["row", "best peer", "peer, µs", *(cell for label in labels for cell in (f"{label}, µs", "ratio"))]
    return _table(head, lines, text_columns=2)


def _best_peer(runs: Sequence[Run | None]) -> tuple[str, str]:
    peers = next((run.peers for run in runs if run and run.peers), None)
    if peers is None:
        return "", ""
    remark = f" ({', '.join(peers.failed)} failed)" if peers.failed else ""
    return peers.best + remark, f"{peers.best_us:,.0f}"


def _time_and_ratio(run: Run | None) -> tuple[str, str]:
    if run is None or run.time_us is None:
        return "failed" if run else "", ""
    return f"{run.time_us:,.0f}", f"{run.ratio:.2f}" if run.ratio else ""


def _backend(results: Results, device_type: str, peer: str) -> str:
    """Live weights beside peers that read theirs live, and frozen ones beside a frozen peer."""
    lines = []
    for row in select(["imported"]):
        run = results.rows.get(row.name, {}).get(f"backend {device_type}")
        if run and run.time_us and run.frozen_time_us and run.peers:
            live = _beside(run.time_us, run.peers.times["eager"], run.peers.times[peer])
            lines.append([row.name, *live, *_beside(run.frozen_time_us, run.peers.times[FROZEN_PEER])])
    live_titles = ["dynfuse, µs", "eager, µs", "ratio", f"{peer}, µs", "ratio"]
    return _table(["row", *live_titles, "with `freeze`, µs", "frozen peer, µs", "ratio"], lines)


def _beside(own_us: float, *peers_us: float) -> list[str]:
    return [f"{own_us:,.0f}", *(cell for us in peers_us for cell in (f"{us:,.0f}", f"{us / own_us:.2f}"))]


def batches_table(runs: Mapping[str, Run]) -> str:
    """The mean is that of the batches and the prompt, if they all have a ratio."""
    lines = [
        [name, *_best_peer([runs[name]]), *_time_and_ratio(runs[name])] for name in BATCH_ROWS if name in runs
    ]
    ratios = [name in runs and runs[name].ratio for name, row in BATCH_ROWS.items() if row.is_in_mean]
    if all(ratios):
        mean = statistics.geometric_mean(filter(None, ratios))
        lines.insert(len(ratios), ["**geometric mean**", "", "", "", f"**{mean:.2f}**"])
    return _table(["row", "best peer", "peer, µs", "dynfuse, µs", "ratio"], lines, text_columns=2)


def training_table(rows: Mapping[str, Training]) -> str:
    return _table(training.HEAD, training.table_lines(rows))


def _published_training(results: Results, device_type: str) -> str:
    rows = {name: results.training.get(f"{name} on a {device_type}") for name in TRAINING_ROWS}
    return training_table({name: row for name, row in rows.items() if row})


def _surveys(results: Results) -> str:
    """With its heading, so that the page has no such section until there are results."""
    surveys = {label: survey for label, survey in results.surveys.items() if survey.ratios}
    if not surveys:
        return ""
    figures, worst = [], []
    for label, survey in surveys.items():
        seed = min(survey.ratios, key=survey.ratios.__getitem__)
        device, seeds = (
            results.machines[survey.machine].device,
            f"{min(survey.programs)} to {max(survey.programs)}",
        )
        ratios = f"**{survey.mean_ratio:.2f}**", f"{survey.ratios[seed]:.2f}", f"{survey.slow_share:.0%}"
        figures.append([label, device, seeds, outcome_counts(survey), *ratios])
        worst.append(f"- The worst of {label} is seed {seed}: `{survey.programs[seed].program}`.")
    head = [
        "survey",
        "device",
        "seeds",
        "programs",
        "geometric mean",
        "worst",
        f"under {SLOW_RATIO} or failed",
    ]
    lead = "These programs are [drawn from seeds](#the-survey). The mean is that of the programs that passed."
    return "\n\n".join(["## Random programs", lead, _table(head, figures, text_columns=4), "\n".join(worst)])


def _startup(results: Results) -> str:
    times = {}
    if startup := results.startup:
        times = {
            "dynfuse, empty caches": startup.cold_s,
            "dynfuse, warm caches": startup.warm_s,
            "torch.compile's first call, empty caches": startup.torch_compile_s,
        }
    lines = [[name, f"{seconds:.1f}"] for name, seconds in times.items() if seconds]
    return _table(["ResNet-50's first result", "seconds"], lines)


def _perplexity(measured: Perplexity | None) -> str:
    if measured is None:
        return _NOT_MEASURED
    unrounded = next(iter(measured.values.values()))
    lines = [
        [name, f"{value:.3f}", f"{value / unrounded - 1:+.2%}"] for name, value in measured.values.items()
    ]
    table = _table(["weights", "perplexity", "against f16"], lines)
    return f"{table}\n\nOver {measured.tokens:,} tokens, on {measured.device}."


def _token_rates(measured: TokenRates | None) -> str:
    if measured is None:
        return _NOT_MEASURED
    lines = [
        [
            str(rate.bits),
            rate.llama_cpp_format,
            f"{rate.llama_cpp:.1f}",
            f"{rate.dynfuse:.1f}",
            f"{rate.dynfuse / rate.llama_cpp:.2f}",
            f"{rate.dynfuse / measured.rates[0].dynfuse:.2f}",
        ]
        for rate in measured.rates
    ]
    head = [
        "bits",
        "llama.cpp's format",
        "llama.cpp, tokens/s",
        "dynfuse, tokens/s",
        "ratio",
        "against 16 bits",
    ]
    setting = (
        f"On {measured.threads} threads of {measured.device}, with llama.cpp at {measured.llama_cpp_commit}."
    )
    return f"{_table(head, lines, text_columns=2)}\n\n{setting}"


def _memory(results: Results) -> str:
    lines = []
    for name in ROWS:
        run = results.rows.get(name, {}).get("default")
        if run and run.temporary_bytes and run.live_bytes and run.live_bytes > 1e6:
            sizes = (f"{nbytes / 1e6:,.1f}" for nbytes in (run.temporary_bytes, run.live_bytes))
            lines.append([name, *sizes, f"{run.temporary_bytes / run.live_bytes:.2f}"])
    return _table(["row", "temporaries, MB", "largest live set, MB", "ratio"], lines)


def _machines(results: Results) -> str:
    lines = [
        [
            each.device,
            f"{each.platform} {each.driver}",
            ", ".join(map(" ".join, each.versions.items())),
            f"{each.cores} with {each.vectors}" if each.vectors else str(each.cores),
        ]
        for each in results.machines.values()
    ]
    return _table(["device", "driver", "software", "host cores"], lines, text_columns=4)


def _table(head: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    if not (lines := list(lines)):
        return _NOT_MEASURED
    rule = ["---" if column < text_columns else "--:" for column in range(len(head))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *lines))
