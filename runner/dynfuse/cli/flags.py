"""The flags that commands share, and the reading of their values."""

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
    list[str] | None,
    Option("--input", metavar="NAME=FILE", help="Bind a tensor to a file, a glob or a folder."),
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
    for entry in sweep or ():
        name, text = _pair("--sweep", "NAME=V1,V2", entry)
        swept[name] = [*swept.get(name, []), text.removesuffix(",")]
    # A value stays whole, since it may be a text for a tokenizer.
    settings = assignments("--set", "NAME=VALUE", params, is_verbatim=True)
    if both := [name for name in swept if name in settings]:
        raise SpecError(f"'{both[0]}' is given to both --set and --sweep; leave out one of them")
    return Overrides(
        params=settings,
        sweep=swept,
        # A shell leaves the ~ of NAME=~/FILE as it is.
        inputs={
            name: str(Path.home() / file[2:]) if file.startswith("~/") else file
            for name, file in assignments("--input", "NAME=FILE", inputs).items()
        },
        keep=tuple(keep or ()),
        check=check,
        no_fuse=no_fuse,
        steps=steps,
    )


def assignments(flag: str, form: str, entries: list[str] | None, is_verbatim: bool = False) -> dict[str, str]:
    """A second value for a name would replace the first unnoticed, so it is refused."""
    values: dict[str, str] = {}
    for entry in entries or ():
        name, value = _pair(flag, form, entry, is_verbatim)
        if name in values:
            raise SpecError(f"{flag} gives '{name}' twice: as '{values[name]}', and as '{value}'")
        values[name] = value
    return values


def _pair(flag: str, form: str, entry: str, is_verbatim: bool = False) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    is_blank = not value.strip() or value.lstrip().startswith("#")
    if not (name.strip() and equals) or (is_blank and not is_verbatim):
        raise SpecError(f"{flag} takes {form}, not '{entry}'")
    return name.strip(), value if is_verbatim else value.strip()
