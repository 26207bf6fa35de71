"""`dynfuse init`."""

import os
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Argument

from dynfuse.errors import Location, SpecError


def init(
    path: Annotated[Path, Argument(help="The file to write, or its folder.")] = Path("spec.yaml"),
) -> None:
    """Write a spec to start from."""
    from dynfuse.experiments.store.folders import replace_file

    if path.is_dir() or not path.suffix:
        path /= "spec.yaml"
    if os.path.lexists(path):
        raise SpecError("the file exists; name another, as in 'dynfuse init other.yaml'", Location(str(path)))
    replace_file(path, files("dynfuse.cli").joinpath("starter.yaml").read_text(encoding="utf-8"))
    print(f"Wrote {path}. Run it with: dynfuse-run {shlex.quote(str(path))}")
