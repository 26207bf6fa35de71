"""Keeps the results of an earlier command from passing for those of the latest, without deleting any.

A command first marks every run in its `--out` as outdated, so the mark holds however the command ends. It
is lifted from each run that is saved or resumed. Files that would contradict the command are also set aside,
under a suffix: the summary, and the results of a run that is refused.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dynfuse.atomic_write import reporting_failed_write
from dynfuse.errors import DynfuseError
from dynfuse.experiments.store import folders
from dynfuse.experiments.store.folders import Kind

NOTE = "dynfuse-outdated.txt"
_EXPLANATION = (
    "The latest command with this --out did not repeat this run: it was refused, interrupted or left out.\n"
    "The files here are from an earlier command. To compare them all the same, delete this note.\n"
)
_RESULTS: dict[Kind, tuple[str, ...]] = {
    "run": (folders.REPORT, folders.PAGE, folders.OUTPUTS, folders.COMPLETIONS),
    "summary": (folders.SUMMARY_TABLE, folders.SUMMARY_PAGE),
}


def mark_all(out: Path, spec_folders: Iterable[str] = ()) -> None:
    """Only the folders of this command's specs, and of earlier ones', are searched: others are the user's."""
    with reporting_failed_write(out):
        specs = [out / name for name in folders.remember_specs(out, spec_folders)]
        for folder in (out, *specs, *(point for spec in specs for point in spec.glob("*"))):
            if folders.is_run_folder(folder):
                (folder / NOTE).write_text(_EXPLANATION)
    set_aside(out, "summary")


@contextmanager
def on_refusal(out: Path | None) -> Iterator[None]:
    """For a command that is refused as a whole."""
    try:
        yield
    except DynfuseError:
        # The first cause is the one to report, even if the folder cannot be written either.
        with suppress(DynfuseError):
            if out:
                mark_all(out)
                set_aside(out, "run")
        raise


def is_marked(folder: Path) -> bool:
    return (folder / NOTE).exists()


def unmark(folder: Path) -> None:
    with reporting_failed_write(folder):
        (folder / NOTE).unlink(missing_ok=True)


def set_aside(folder: Path, kind: Kind) -> None:
    with reporting_failed_write(folder):
        for path, aside in _results(folder, kind):
            if path.exists():
                path.replace(aside)


def bring_back(folder: Path, kind: Kind) -> None:
    """For them to be resumed, read or replaced."""
    with reporting_failed_write(folder):
        for path, aside in _results(folder, kind):
            if aside.exists() and not path.exists():
                aside.replace(path)


def discard(folder: Path, kind: Kind) -> None:
    """Once they have been replaced."""
    with reporting_failed_write(folder):
        for _, aside in _results(folder, kind):
            aside.unlink(missing_ok=True)


def _results(folder: Path, kind: Kind) -> list[tuple[Path, Path]]:
    ours = folders.own_files(folder, kind)
    results = [name for name in ours if name in _RESULTS[kind] or name.endswith((".txt", ".png"))]
    return [(folder / name, folder / f"{name}.outdated") for name in results]
