"""The benchmark's command line."""

import os
import re
import sys
import tempfile
import time
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.publish.page import batches_table, publish, tables, training_table
from benchmarks.publish.survey import summary
from benchmarks.results import Contender, RecordedPeers, Results
from benchmarks.rows.batches import BATCH_ROWS
from benchmarks.rows.cards import Card
from benchmarks.rows.survey.suites import Suite, Through
from benchmarks.rows.table import GROUPS, ROOT, ROWS, SPECS, select
from benchmarks.rows.training import TRAINING_ROWS
from dynfuse.errors import DynfuseError, suggestion
from dynfuse.spec import read_value
from dynfuse.target import TargetName
from dynfuse.tuning import read_tuning, write_tuning

RESULTS = ROOT / "benchmarks" / "results.json"
PEERS = ROOT / "benchmarks" / "peers.json"
TUNING = SPECS / "tuning.json"
PAGE = ROOT / "docs" / "performance.md"
OUT = ROOT / "outputs" / "benchmark"
PEERS_HELP = "Measure them all, take the recorded ones, also measure those that are missing, or have none."

Out = Annotated[Path, typer.Option(help="Results are added to this folder's.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", help="NAME=VALUE, in every spec that has that param.")
]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Configurations(StrEnum):
    DEFAULT = auto()
    TUNED = auto()
    BOTH = auto()
    NONE = auto()


class PeerSource(StrEnum):
    MEASURED = auto()
    RECORDED = auto()
    MISSING = auto()
    NONE = auto()

    @property
    def measures(self) -> bool:
        return self in (PeerSource.MEASURED, PeerSource.MISSING)

    def recorded(self, *folders: Path) -> RecordedPeers:
        """The repository's, and then those of each folder."""
        recorded = RecordedPeers()
        if self in (PeerSource.RECORDED, PeerSource.MISSING):
            for path in (PEERS, *(folder / "peers.json" for folder in folders)):
                recorded.rows |= RecordedPeers.resume(path).rows
        return recorded


class DeviceType(StrEnum):
    GPU = auto()
    CPU = auto()


@app.command()
def run(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Rows, or: {', '.join(GROUPS)}, cards, startup.")
    ] = None,
    configurations: Annotated[
        Configurations, typer.Option(help="Which to time; none for peers alone.")
    ] = Configurations.BOTH,
    tune: Annotated[
        bool, typer.Option("--tune", help="Search first, and save the tuning in the folder.")
    ] = False,
    tuning: Annotated[Path, typer.Option(help="The saved tuning.")] = TUNING,
    peers: Annotated[
        PeerSource,
        typer.Option(help=PEERS_HELP),
    ] = PeerSource.MEASURED,
    target: Annotated[TargetName | None, typer.Option(help="Force a schedule.")] = None,
    card: Annotated[Card | None, typer.Option(help="Use mma, with this card's local memory.")] = None,
    device: Annotated[str | None, typer.Option(help="Default: gpu, and cpu for the CPU rows.")] = None,
    assignments: Assignments = None,
    out: Out = OUT,
    skip: Annotated[list[str] | None, typer.Option(help="A row to leave out.")] = None,
) -> None:
    """Check and time rows beside their peers. details.txt gets every kernel's and every candidate's time."""
    from benchmarks.measure.session import Session, Settings  # Only this command needs PyTorch.

    names, skip = names or ["main"], skip or []
    skipped = select([name for name in skip if name != "startup"])
    rows = [row for row in select([name for name in names if name != "startup"]) if row not in skipped]
    if tune and configurations in (Configurations.DEFAULT, Configurations.NONE):
        raise typer.BadParameter("--tune needs the tuned configurations")
    if configurations is Configurations.TUNED and any(row.group == "generation" for row in rows):
        raise typer.BadParameter("the generation rows have only default configurations")
    if card and (target or any(row.group in ("generation", "cpu") for row in rows)):
        raise typer.BadParameter("--card takes no --target, and no generation or cpu rows")
    labels = ("default", "tuned") if configurations is Configurations.BOTH else (configurations.value,)
    recorded, measures = peers.recorded(out), peers.measures
    params = _read_params(assignments)
    out.mkdir(parents=True, exist_ok=True)
    with (out / "details.txt").open("a", encoding="utf-8") as log, tempfile.TemporaryDirectory() as exports:
        settings = Settings(
            out, labels, tune, tuning, recorded, measures, Path(exports), device, target, params, card
        )
        session = Session(settings, log)
        if "startup" in names and "startup" not in skip:
            session.run_startup()
        session.prepare(rows, exports=configurations is not Configurations.NONE)
        if configurations is Configurations.NONE:
            raise typer.Exit(session.failed)
        left = session.run(rows) if rows else []
    if left:
        print("The device no longer works in this process; carrying on in a new one.", flush=True)
        done = [f"--skip={row.name}" for row in rows if row not in left]
        kept = ["--peers=missing"] if measures else []
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], *done, *kept, "--skip=startup"])
    for label in labels if not (target or card or params) else ():
        _print_means(session.results, label)
    errors = [
        run.error for row in [*rows, *skipped] for run in session.results.rows.get(row.name, {}).values()
    ]
    raise typer.Exit(session.failed or any(errors))


@app.command()
def backend(
    names: Annotated[list[str] | None, typer.Argument(help="Imported networks. Default: all.")] = None,
    device: Annotated[str, typer.Option(help="gpu or cpu.")] = "gpu",
    assignments: Assignments = None,
    out: Out = OUT,
) -> None:
    """Check and time the imported networks through torch.compile, beside PyTorch's own backend."""
    from benchmarks.measure.session import Session, Settings

    rows = select(names or ["imported"])
    if any(row.group != "imported" for row in rows):
        raise typer.BadParameter("only the imported networks are PyTorch modules")
    out.mkdir(parents=True, exist_ok=True)
    with (out / "details.txt").open("a", encoding="utf-8") as log:
        params = _read_params(assignments)
        settings = Settings(out, (), False, TUNING, RecordedPeers(), True, out, device, None, params)
        (session := Session(settings, log)).run_backend(rows)
    raise typer.Exit(session.failed)


@app.command()
def survey(
    seeds: Annotated[list[str], typer.Argument(help="Seeds, or ranges with both ends, such as 0-71.")],
    suite: Annotated[Suite, typer.Option(help="What the programs are made of.")] = Suite.LAYERS,
    through: Annotated[Through, typer.Option(help="How they reach dynfuse.")] = Through.TORCH,
    device: Annotated[DeviceType, typer.Option(help="A CPU runs smaller batches, in f32.")] = DeviceType.GPU,
    peers: Annotated[
        PeerSource | None,
        typer.Option(help=f"{PEERS_HELP} Default: missing with --peers-from, else measured."),
    ] = None,
    peers_from: Annotated[
        list[Path] | None, typer.Option(exists=True, file_okay=False, help="An earlier run's folder.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Stop then, and keep what has finished.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Seconds to compile one program, or to time it.")] = 120,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Default: 12 for a GPU, and 1 for a CPU.")
    ] = None,
    out: Out = OUT,
) -> None:
    """Check and time random PyTorch programs beside their peers, and rank the kernels that lose most time."""
    deadline = None if seconds is None else time.monotonic() + seconds
    chosen, folders = _read_seeds(seeds), peers_from or []
    peers = peers or (PeerSource.MISSING if folders else PeerSource.MEASURED)
    if folders and peers not in (PeerSource.RECORDED, PeerSource.MISSING):
        raise typer.BadParameter(f"--peers {peers} would not read --peers-from")
    for folder in folders:
        if not (folder / "peers.json").exists():
            raise typer.BadParameter(f"{folder} has no peers.json")
    from benchmarks.measure.survey.session import Settings, run_survey

    out.mkdir(parents=True, exist_ok=True)
    workers = workers or (12 if device is DeviceType.GPU else 1)
    recorded = peers.recorded(*folders, out)
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(
            out,
            suite,
            through,
            device.value,
            recorded,
            peers.measures,
            workers,
            deadline,
            limit,
            Path(scratch),
        )
        measured = run_survey(settings, chosen)
    print(summary(measured))
    raise typer.Exit(bool(measured.failures))


@app.command()
def training(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Rows, of: {', '.join(TRAINING_ROWS)}. Default: all.")
    ] = None,
    contenders: Annotated[
        list[Contender] | None,
        typer.Option("--only", help="Default: all. A peer that is left out is taken from earlier results."),
    ] = None,
    device: Annotated[DeviceType, typer.Option(help="A CPU runs smaller batches, in f32.")] = DeviceType.GPU,
    target: Annotated[TargetName | None, typer.Option(help="Force a schedule on the specs.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps' losses and bits are checked.")] = 200,
    profile: Annotated[bool, typer.Option("--profile", help="Print the specs' kernels by kind.")] = False,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Stop then, and keep what has finished.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Default: one for each core for a GPU, and 1 for a CPU.")
    ] = None,
    assignments: Assignments = None,
    out: Out = OUT,
) -> None:
    """Time whole training steps beside PyTorch's, and check their losses and that their bits repeat."""
    deadline = None if seconds is None else time.monotonic() + seconds
    for name in set(names or ()).difference(TRAINING_ROWS):
        raise typer.BadParameter(f"unknown row '{name}'{suggestion(name, TRAINING_ROWS)}")
    from benchmarks.measure.training.session import Settings, run_training

    out.mkdir(parents=True, exist_ok=True)
    chosen, params = contenders or list(Contender), _read_params(assignments)
    settings = Settings(out, chosen, device.value, target, params, steps, profile, workers, deadline)
    rows = [TRAINING_ROWS[name] for name in dict.fromkeys(names or TRAINING_ROWS)]
    measured = run_training(settings, rows, Results.resume(RESULTS))
    faults = [
        f"{label}: {contender}: {fault}"
        for label, row in measured.items()
        for contender in chosen
        if (fault := row.runs[contender].error or row.fault(contender))
    ]
    print("", training_table(measured), *faults, sep="\n")
    raise typer.Exit(bool(faults))


@app.command()
def batches(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Rows, of: {', '.join(BATCH_ROWS)}. Default: all.")
    ] = None,
    peers: Annotated[
        bool, typer.Option(help="Without them, `merge` keeps those that were measured before.")
    ] = True,
    device: DeviceType = DeviceType.GPU,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Stop then, and keep what has finished.")
    ] = None,
    assignments: Assignments = None,
    out: Out = OUT,
) -> None:
    """Check and time a language model's steps on many sequences. details.txt gets their profiles."""
    deadline = None if seconds is None else time.monotonic() + seconds
    for name in set(names or ()).difference(BATCH_ROWS):
        raise typer.BadParameter(f"unknown row '{name}'{suggestion(name, BATCH_ROWS)}")
    from benchmarks.measure.batches.session import run_batches

    out.mkdir(parents=True, exist_ok=True)
    rows = [BATCH_ROWS[name] for name in dict.fromkeys(names or BATCH_ROWS)]
    runs = run_batches(rows, _read_params(assignments), device.value, peers, out, deadline)
    print("", batches_table(runs), sep="\n")
    raise typer.Exit(any(run.error for run in runs.values()))


@app.command()
def perplexity(
    device: Annotated[str | None, typer.Option(help="Default: the best GPU, else a CPU.")] = None,
    out: Out = OUT,
) -> None:
    """SmolLM2's perplexity at 16, 8 and 4 bits, and with its weights rounded to the gguf package's Q4_0."""
    from benchmarks.measure.generation.perplexity import measure_perplexity

    _add(Results(perplexity=measure_perplexity(device)), out, "perplexity")


@app.command()
def tokens(
    llama_bench: Annotated[str, typer.Option(help="llama.cpp's llama-bench program.")] = "llama-bench",
    device: Annotated[str, typer.Option(help="A CPU.")] = "cpu",
    out: Out = OUT,
) -> None:
    """SmolLM2's tokens a second on a CPU at 16, 8 and 4 bits, beside llama.cpp's on as many threads."""
    from benchmarks.measure.generation.token_rates import measure_token_rates

    _add(Results(token_rates=measure_token_rates(device, llama_bench)), out, "token_rates")


@app.command()
def merge(folders: Annotated[list[Path], typer.Argument(exists=True, file_okay=False)]) -> None:
    """Fold runs' folders, oldest first, into the repository's results, recorded peers and tuning."""
    results = Results.resume(RESULTS)
    recorded = RecordedPeers.resume(PEERS)
    # A survey is published whole, so no seed of an older version stays in it.
    published, results.surveys = results.surveys, {}
    for folder in folders:
        results.merge(Results.resume(folder / "results.json"))
        recorded.merge(RecordedPeers.resume(folder / "peers.json"))
        if (folder / "tuning.json").exists():
            choices = {
                **(read_tuning(TUNING) if TUNING.exists() else {}),
                **read_tuning(folder / "tuning.json"),
            }
            write_tuning(
                TUNING, choices, "; ".join(sorted({each.device for each in results.machines.values()}))
            )
    for name, peers in recorded.rows.items():
        for label, each in results.rows.get(name, {}).items():
            # A row may be older than its peers. Other sizes, and the backend, have peers of their own.
            has_own = "=" in label or label.startswith("backend")
            if each.time_us and not has_own and results.machines[each.machine].device == peers.device:
                each.peers = peers
    results.surveys = published | {label: each for label, each in results.surveys.items() if each.ratios}
    for each in results.surveys.values():
        for program in each.programs.values():
            program.kernels = None
    results.write(RESULTS)
    recorded.write(PEERS)


@app.command()
def docs() -> None:
    """Write the tables and the chart of docs/performance.md from the repository's results."""
    publish(Results.read(RESULTS), PAGE)


def _read_params(assignments: list[str] | None) -> dict[str, Any]:
    return {name: read_value(value) for name, _, value in (each.partition("=") for each in assignments or [])}


def _read_seeds(texts: list[str]) -> list[int]:
    seeds: list[int] = []
    for text in texts:
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
        if not (span := match and range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise typer.BadParameter(f"'{text}' is neither a seed nor a rising range such as 0-71")
        seeds += span
    return list(dict.fromkeys(seeds))


def _add(measured: Results, out: Path, table: str) -> None:
    print(tables(measured)[table])
    out.mkdir(parents=True, exist_ok=True)
    results = Results.resume(out / "results.json")
    results.merge(measured)
    results.write(out / "results.json")


def _print_means(results: Results, label: str) -> None:
    kinds = {row.part_of: row.goal for row in ROWS.values() if row.part_of}
    for name, goal in (kinds | GROUPS).items():
        if mean := results.mean_ratio(select([name]), label):
            print(f"geometric mean, {name}, {label}: {mean:.3f}" + (f", goal {goal}" if goal else ""))


if __name__ == "__main__":
    try:
        app(prog_name="python -m benchmarks")
    except (DynfuseError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
