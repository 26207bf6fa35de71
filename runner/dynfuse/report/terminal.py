"""A run, a plan or an error, in the terminal."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from dynfuse.errors import Location
from dynfuse.experiments.records import (
    Cause,
    Curve,
    Explanation,
    GenerationRecord,
    KernelRecord,
    Memory,
    Metric,
    Report,
    StateRecord,
    TrainingRecord,
)
from dynfuse.experiments.store.folders import COMPLETIONS, WEIGHTS
from dynfuse.graph.model import Stage
from dynfuse.report import text
from dynfuse.report.text import counted, duration, figure, plain, printable, say

_MOST_KERNELS = 16
_MOST_WRAPPED_ROWS = 5
_MOST_OUTPUTS = 12
_MOST_COMPLETIONS = 3
_EXCERPT_WIDTH = 100


def show_report(console: Console, report: Report) -> None:
    _show_heading(console, report)
    if report.metrics:
        console.print()
        console.print(metric_table(report.metrics, report.curves))
        console.print()
    if device := report.device:
        say(
            console,
            "device",
            f"{device.name} ({device.type}), target {report.target}, launcher {device.launcher or 'opencl'}",
        )
        _show_totals(console, report)
        timing = report.timing
        speed = (
            f"{duration(timing.median_us)} ({text.spread(timing.samples_us)}); " if timing.samples_us else ""
        )
        say(console, "time", f"{speed}compiled in {timing.compile_s:.2f} s")
        if steps := report.loop:
            say(console, "steps", f"{steps.taken:,}: {text.pace(steps)}")
        if report.examples_per_second:
            say(console, "examples", f"{figure(report.examples_per_second)} a second")
        if report.generation:
            _show_generation(console, report.generation, has_file="prompts" in report.params)
        elif report.run_kernels:
            console.print()
            console.print(_kernel_table(report))
        console.print()
    if not report.generation:
        _show_outputs(console, report)
    show_findings(console, report)


def _show_generation(console: Console, generation: GenerationRecord, has_file: bool) -> None:
    """A single prompt's answer has been printed as it came."""
    first = f"; the first after {duration(generation.first_token_us)}" * bool(generation.first_token_us)
    speed = f"{figure(generation.tokens_per_second)} a second{first}"
    say(
        console,
        "tokens",
        f"{generation.prompt_tokens:,} read and {generation.new_tokens:,} generated, at {speed}",
    )
    say(console, "answers", f"{text.finishes(generation)}; in {COMPLETIONS}")
    for completion in generation.shown[:_MOST_COMPLETIONS] if has_file else ():
        console.print()
        say(console, "prompt", printable(text.excerpt(completion.prompt, _EXCERPT_WIDTH)))
        say(console, "answer", printable(text.excerpt(completion.text, _EXCERPT_WIDTH)))


def _show_outputs(console: Console, report: Report) -> None:
    """The metrics have been shown, and the weights' elements would push them off the screen."""
    weights = report.training.trainable if report.training and report.metrics else []
    outputs = [each for each in report.outputs if each.file or each.name not in (*report.metrics, *weights)]
    for output in outputs[:_MOST_OUTPUTS]:
        heading = f"{printable(output.name)}: {output.dtype}{output.shape}"
        if output.file:
            say(console, "output", f"{heading}, shown in {printable(output.file)}")
            continue
        separator = "\n" if "\n" in output.preview or len(output.preview) > 56 else " "
        say(console, "output", f"{heading} ={separator}{output.preview}")
    if outputs[_MOST_OUTPUTS:]:
        say(console, "output", f"and {len(outputs) - _MOST_OUTPUTS} more")
    if weights and not report.has_diverged:
        say(console, "weights", f"{counted(len(weights), 'tensor')}, in {WEIGHTS}")


def metric_table(metrics: Mapping[str, Metric], curves: Mapping[str, Curve]) -> Table:
    """What counts is bold."""
    is_validated = any(metric.validation is not None for metric in metrics.values())
    table = text.new_table(
        "metric", "goal", numbers=["training", "validation"] if is_validated else ["value"]
    )
    table.add_column(no_wrap=True, overflow="crop")
    for name, metric in metrics.items():
        line = [value for _, value in curves[name].training] if name in curves else []
        table.add_row(
            plain(name, "cyan"),
            Text(metric.goal, "dim"),
            *[text.score(metric.value)] * is_validated,
            Text(text.score(metric.score), "bold" if math.isfinite(metric.score) else "bold red"),
            Text(text.sparkline(line) if line[1:] else "", "cyan"),
        )
    return table


def show_findings(console: Console, report: Report, passes: bool = True) -> None:
    for note in report.device.notes if report.device else ():
        say(console, "note", note, "yellow")
    for warning in report.warnings:
        say(console, "warning", warning, "yellow")
    for check in report.checks:
        if passes or not check.passed:
            text.say_check(console, check)
    if report.departure:
        say(console, "cause", report.departure.detail, "red")


def show_explanation(console: Console, plan: Explanation, by_file: Mapping[str, str]) -> None:
    """`by_file` has the sources of all the kernels, if they are to be shown."""
    _show_heading(console, plan)
    say(console, "target", str(plan.target))
    _show_totals(console, plan)
    kinds = {operator.name: operator.op for operator in plan.operators}
    if plan.first_step:
        console.print(Text("\nThe first step", "bold underline"))
        _show_step(console, plan.first_step.states, plan.first_step.kernels, kinds, by_file)
        console.print(Text("\nThe later steps", "bold underline"))
    if plan.other_plans:
        console.print(Text("\nDecoding", "bold underline"))
    _show_step(console, plan.states, plan.kernels, kinds, by_file)
    for name, kernels in plan.other_plans.items():
        console.print(Text(f"\n{name.capitalize()}", "bold underline"))
        _show_step(console, (), kernels, {}, by_file)
    for step in plan.other_steps:
        console.print(Text("\nValidation" if step.validates else "\nAn epoch's last batch", "bold underline"))
        _show_step(console, (), step.kernels, kinds, by_file)
    for warning in plan.warnings:
        say(console, "warning", warning, "yellow")


def _show_step(
    console: Console,
    states: Sequence[StateRecord],
    kernels: Sequence[KernelRecord],
    kinds: Mapping[str, str],
    sources: Mapping[str, str],
) -> None:
    for state in states:
        way = "updated in place" if state.in_place else "in two buffers that swap"
        say(console, "state", printable(f"{state.name}: {state.dtype}{state.shape} <- {state.next}, {way}"))
    for position, kernel in enumerate(kernels):
        console.print()
        console.print(plain(f"{position + 1}. {kernel.name}", "bold"), Text(f"({kernel.stage} stage)", "dim"))
        operators = [f"{name} ({kinds[name]})" if name in kinds else name for name in kernel.operators]
        launches = f", in {kernel.launches} launches" if kernel.launches > 1 else ""
        rows = [
            ("operators", ", ".join(operators) or "none: it packs a constant for another kernel"),
            ("schedule", f"{kernel.schedule}{launches}; {kernel.origin} configuration"),
            (
                "moves",
                f"{decimal(kernel.bytes_moved)}: {', '.join(kernel.reads)} -> {', '.join(kernel.writes)}",
            ),
            *(("boundary", reason) for reason in kernel.boundaries),
        ]
        for label, value in rows:
            say(console, f"   {label}", printable(value), width=12)
        if sources:
            console.out(f"\n{sources[kernel.source_file]}")


def show_error(console: Console, error: Cause) -> None:
    place = str(Location(error.file, error.line, error.column))
    cause = "\n".join(map(printable, error.cause.split("\n")))
    heading = Text.assemble(
        (printable(f"{place}: ") if place else "", "bold"), ("error: ", "bold red"), cause
    )
    console.print(heading, soft_wrap=True)
    if not (error.file and error.line and error.column):
        return
    # The excerpt is a courtesy: the place has been given.
    with suppress(OSError, UnicodeError, IndexError):
        line = Path(error.file).read_text(encoding="utf-8-sig").split("\n")[error.line - 1]
        start = max(error.column - 1 - _EXCERPT_WIDTH * 2 // 3, 0)
        before = plain(line[start : error.column - 1])
        console.print(plain(f"{error.line:5} | {line[start : start + _EXCERPT_WIDTH]}"), soft_wrap=True)
        console.print(Text.assemble("      | ", " " * before.cell_len, ("^", "bold red")), soft_wrap=True)


def _show_heading(console: Console, plan: Explanation) -> None:
    description = " ".join((plan.description or "").split())
    console.print(
        Text.assemble(plain(plan.name, "bold"), plain(description and f"  {description}")), soft_wrap=True
    )
    if plan.params:
        say(console, "params", printable(text.assignments(plan.params)))
    for size in plan.sizes:
        say(console, "serves", printable(text.size_range(size)))


def _show_totals(console: Console, plan: Explanation) -> None:
    running = plan.run_kernels
    prepared = plan.first_running
    kernels = f"{counted(len(plan.operators), 'operator')} -> {counted(len(running), 'kernel')}"
    if plan.first_step:
        kernels += f" ({sum(each.stage is Stage.RUN for each in plan.first_step.kernels)} in the first step)"
    kernels += " to decode" * bool(plan.other_plans)
    kernels += f", and {prepared} to prepare" if prepared else ""
    origins = Counter(kernel.origin for kernel in running or plan.kernels)
    sources = ", ".join(
        f"{count} {origin}" if len(origins) > 1 else origin for origin, count in origins.items()
    )
    say(console, "plan", f"{kernels}; configurations: {sources}" if sources else kernels)
    if plan.states:
        in_place = sum(state.in_place for state in plan.states)
        say(console, "states", f"{len(plan.states):,}, of which {in_place:,} updated in place")
    if plan.training:
        say(console, "train", printable(_training(plan.training, plan.states)))
    if plan.batches:
        say(console, "batches", text.batching(plan.batches))
    memory = _memory(plan.memory)
    if plan.first_step and _memory(plan.first_step.memory) != memory:
        memory += f" ({_memory(plan.first_step.memory)} in the first step)"
    say(console, "memory", memory)


def _training(training: TrainingRecord, states: Sequence[StateRecord]) -> str:
    shapes = {state.name: state.shape for state in states}
    elements = sum(math.prod(shapes[name]) for name in training.trainable)
    clipping = "" if training.clip is None else f", clipped to a norm of {training.clip:g}"
    params = f", {text.assignments(training.params)}" if training.params else ""
    return (
        f"g = grad({training.loss}, w){clipping}; w <- {training.optimizer}(w, g{params});"
        f" for {counted(len(training.trainable), 'tensor')} with {counted(elements, 'element')}"
    )


def _memory(memory: Memory) -> str:
    return f"{decimal(memory.core_bytes)} core, {decimal(memory.auxiliary_bytes)} auxiliary"


def _kernel_table(report: Report) -> Table:
    """The run stage in order. Of many kernels, equal ones share a line, and only the slowest lines stay."""
    kernels, kinds = report.run_kernels, text.operator_kinds(report)
    lines: dict[str, list[KernelRecord]] = defaultdict(list)
    for kernel in kernels:
        lines[kernel.key if len(kernels) > _MOST_KERNELS else kernel.name].append(kernel)
    slowest = sorted(lines, key=lambda key: -_microseconds(lines[key]))[:_MOST_KERNELS]
    shown = [alike for key, alike in lines.items() if key in slowest]
    is_mixed = len({kernel.origin for kernel in kernels}) > 1
    table = text.new_table("kernel", "operators", "schedule", numbers=("time", "GB/s", "TFLOP/s"))
    for alike in shown:
        kernel = alike[0]
        name = f"{len(alike)}*{kernel.name}" if alike[1:] else kernel.name
        schedule = f"{kernel.schedule} ({kernel.origin})" if is_mixed else kernel.schedule
        cells = plain(name, "cyan"), plain(kinds[kernel.name]), plain(schedule)
        for cell in cells if len(shown) > _MOST_WRAPPED_ROWS else ():
            cell.no_wrap, cell.overflow = True, "ellipsis"
        table.add_row(*cells, *_rates(alike))
    if others := [kernel for key, alike in lines.items() if key not in slowest for kernel in alike]:
        table.add_row(f"{len(others)} others", "", "", *_rates(others), style="dim")
    return table


def _microseconds(kernels: list[KernelRecord]) -> float:
    return sum(kernel.time_us or 0 for kernel in kernels)


def _rates(kernels: list[KernelRecord]) -> list[str]:
    microseconds = _microseconds(kernels)
    if not microseconds:
        return ["", "", ""]
    teraflops = sum(kernel.flops for kernel in kernels) / microseconds / 1e6
    return [
        duration(microseconds),
        figure(sum(kernel.bytes_moved for kernel in kernels) / microseconds / 1e3),
        figure(teraflops) if teraflops >= 1 else f"{teraflops:.3f}",
    ]
