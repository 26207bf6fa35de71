"""The benchmark's command line."""

import os
import sys
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.publish import publish
from benchmarks.results import RecordedPeers, Results
from benchmarks.rows import GROUPS, ROOT, SPECS, select
from dynfuse.errors import DynfuseError
from dynfuse.spec import read_value
from dynfuse.target import TargetName
from dynfuse.tuning import read_tuning, write_tuning

RESULTS = ROOT / "benchmarks" / "results.json"
PEERS = ROOT / "benchmarks" / "peers.json"
TUNING = SPECS / "tuning.json"
PAGE = ROOT / "docs" / "performance.md"
#: What can be named beside the rows.
_EXTRAS = ("startup", "imported")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Configurations(StrEnum):
    DEFAULT = auto()
    TUNED = auto()
    BOTH = auto()


class PeerSource(StrEnum):
    MEASURED = auto()
    RECORDED = auto()


@app.command()
def run(
    names: Annotated[
        list[str] | None, typer.Argument(help="Rows, or: main, variants, cpu, startup, imported.")
    ] = None,
    configurations: Annotated[Configurations, typer.Option(help="Which to time.")] = Configurations.BOTH,
    tune: Annotated[
        bool, typer.Option("--tune", help="Search first, and save the tuning in the folder.")
    ] = False,
    tuning: Annotated[Path, typer.Option(help="The saved tuning.")] = TUNING,
    peers: Annotated[
        PeerSource,
        typer.Option(help="With recorded, a row that peers.json lacks is timed against eager alone."),
    ] = PeerSource.MEASURED,
    target: Annotated[TargetName | None, typer.Option(help="Force a schedule.")] = None,
    device: Annotated[str | None, typer.Option(help="Default: gpu, and cpu for the CPU rows.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", help="NAME=VALUE, in every spec that has that param.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Results are added to this folder's.")] = ROOT
    / "outputs"
    / "benchmark",
    skip: Annotated[list[str] | None, typer.Option(help="A row to leave out.")] = None,
) -> None:
    """Check and time rows beside their peers. details.txt gets every kernel's and every candidate's time."""
    from benchmarks.session import Session, Settings  # Only this command needs PyTorch.

    names, skip = names or ["main"], skip or []
    skipped = select([name for name in skip if name not in _EXTRAS])
    rows = [row for row in select([name for name in names if name not in _EXTRAS]) if row not in skipped]
    if tune and configurations is Configurations.DEFAULT:
        raise typer.BadParameter("--tune needs the tuned configurations")
    labels = ("default", "tuned") if configurations is Configurations.BOTH else (configurations.value,)
    recorded = _recorded_peers() if peers is PeerSource.RECORDED else None
    params = {
        name: read_value(value) for name, _, value in (text.partition("=") for text in assignments or [])
    }
    out.mkdir(parents=True, exist_ok=True)
    with (out / "details.txt").open("a", encoding="utf-8") as log:
        session = Session(Settings(out, labels, tune, tuning, recorded, device, target, params), log)
        if "startup" in names and "startup" not in skip:
            session.run_startup()
        if "imported" in names and "imported" not in skip:
            session.run_imported()
        left = session.run(rows) if rows else []
    if left:
        print("The device no longer works in this process; carrying on in a new one.", flush=True)
        done = [f"--skip={row.name}" for row in rows if row not in left]
        os.execv(
            sys.executable, [sys.executable, *sys.orig_argv[1:], *done, *(f"--skip={x}" for x in _EXTRAS)]
        )
    for group in GROUPS:
        for label in labels if target is None and not params else ():
            if mean := session.results.mean_ratio(group, label):
                print(f"geometric mean, {group}, {label}: {mean:.3f}")
    errors = [
        run.error for row in [*rows, *skipped] for run in session.results.rows.get(row.name, {}).values()
    ]
    raise typer.Exit(session.failed or any(errors))


@app.command()
def merge(folders: Annotated[list[Path], typer.Argument(exists=True, file_okay=False)]) -> None:
    """Fold runs' folders, oldest first, into the repository's results, recorded peers and tuning."""
    results = Results.read(RESULTS) if RESULTS.exists() else Results()
    recorded = _recorded_peers()
    for folder in folders:
        newer = Results.read(folder / "results.json")
        results.merge(newer)
        for row in select(["main", "variants"]):
            for label, each in newer.rows.get(row.name, {}).items():
                if each.peers and each.peers.source == "measured" and "=" not in label:
                    recorded.rows[row.name] = each.peers.model_copy(update={"source": "recorded"})
        if (folder / "tuning.json").exists():
            choices = {
                **(read_tuning(TUNING) if TUNING.exists() else {}),
                **read_tuning(folder / "tuning.json"),
            }
            write_tuning(
                TUNING, choices, "; ".join(sorted({each.device for each in results.machines.values()}))
            )
    results.write(RESULTS)
    PEERS.write_text(recorded.model_dump_json(indent=1) + "\n", encoding="utf-8")


@app.command()
def docs() -> None:
    """Write the tables and the chart of docs/performance.md from the repository's results."""
    publish(Results.read(RESULTS), PAGE)


def _recorded_peers() -> RecordedPeers:
    return RecordedPeers.model_validate_json(PEERS.read_bytes())


if __name__ == "__main__":
    try:
        app(prog_name="python -m benchmarks")
    except (DynfuseError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
