"""The flags that commands share, and the reading of their values."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dynfuse.errors import SpecError

if TYPE_CHECKING:
    from dynfuse.experiments.jobs import Overrides

Set = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Set a param: as YAML, unless its default is text."),
]
Input = Annotated[
    list[str] | None, Option("--input", metavar="NAME=FILE", help="Bind a tensor, overriding its data.")
]
Keep = Annotated[list[str] | None, Option(metavar="NAME", help="Also return this intermediate tensor.")]
Device = Annotated[
    str | None,
    Option(
        metavar="D",
        help="gpu, cpu, an index, or part of a device's or platform's name. "
        "Default: DYNFUSE_DEVICE, else the best GPU, else a CPU.",
    ),
]
Target = Annotated[
    str | None,
    Option(metavar="T", help="Force a schedule: portable, mma, wgmma or cpu. Default: the device's best."),
]
NoFuse = Annotated[bool, Option("--no-fuse", help="One kernel or more per operator.")]
Tuning = Annotated[Path | None, Option(metavar="FILE", help="Use the configurations of a saved tuning.")]
Json = Annotated[bool, Option("--json", help="Print JSON, alone, on standard output.")]


def read_overrides(
    params: list[str] | None,
    inputs: list[str] | None,
    keep: list[str] | None,
    no_fuse: bool,
    sweep: list[str] | None = None,
    check: bool = False,
    steps: int | None = None,
) -> "Overrides":
    from dynfuse.experiments.jobs import Overrides

    swept: dict[str, list[str]] = {}
    for name, text in _pairs("--sweep", "NAME=V1,V2", sweep):
        swept[name] = [*swept.get(name, []), text.removesuffix(",")]
    settings = once_each("--set", map(_setting, params or ()))
    if both := [name for name in swept if name in settings]:
        raise SpecError(f"'{both[0]}' is given to both --set and --sweep; leave out one of them")
    return Overrides(
        params=settings,
        sweep=swept,
        # A shell leaves the ~ of NAME=~/FILE as it is.
        inputs={
            name: str(Path.home() / file[2:]) if file.startswith("~/") else file
            for name, file in once_each("--input", _pairs("--input", "NAME=FILE", inputs)).items()
        },
        keep=tuple(keep or ()),
        check=check,
        no_fuse=no_fuse,
        steps=steps,
    )


def once_each(flag: str, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A second value for a name would replace the first unnoticed."""
    values: dict[str, str] = {}
    for name, value in pairs:
        if name in values:
            raise SpecError(f"{flag} gives '{name}' twice: as '{values[name]}', and as '{value}'")
        values[name] = value
    return values


def _setting(entry: str) -> tuple[str, str]:
    """The value stays whole, since it may be a text for a tokenizer."""
    name, equals, value = entry.partition("=")
    if not (name.strip() and equals):
        raise SpecError(f"--set takes NAME=VALUE, not '{entry}'")
    return name.strip(), value


def _pairs(flag: str, form: str, entries: list[str] | None) -> list[tuple[str, str]]:
    pairs = []
    for entry in entries or ():
        name, _, value = map(str.strip, entry.partition("="))
        if not (name and value) or value.startswith("#"):
            raise SpecError(f"{flag} takes {form}, not '{entry}'")
        pairs.append((name, value))
    return pairs
