"""Tunings saved for use on other machines."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, StrictInt, ValidationError

from dynfuse.atomic_write import replacing
from dynfuse.errors import Location, SpecError
from dynfuse.plan.model import Choice, Origin
from dynfuse.tuning.records import records_of


class _TuningFile(BaseModel, extra="forbid"):
    format: Literal[1, 2]
    #: Where it was measured, for people.
    device: str = ""
    kernels: dict[str, dict[str, StrictInt]]


def write_tuning(path: Path, choices: Mapping[str, Choice], device: str = "") -> None:
    """Save one record to a line, so that a change reads well as a diff."""
    lines = ",\n".join(
        f"    {json.dumps(name)}: {json.dumps(tiling, sort_keys=True)}"
        for name, tiling in records_of(choices).items()
    )
    text = f'{{\n  "format": 2,\n  "device": {json.dumps(device)},\n  "kernels": {{\n{lines}\n  }}\n}}\n'
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def read_tuning(path: Path) -> Mapping[str, Choice]:
    """By the names that were stored. `pinned_choices` finds their kernels."""
    location = Location(str(path))
    try:
        kernels = _TuningFile.model_validate(json.loads(path.read_bytes())).kernels
    except OSError as error:
        raise SpecError(f"can't read the tuning: {error.strerror}", location) from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise SpecError(f"not a tuning that this version reads: {place}: {first['msg']}", location) from error
    except ValueError as error:
        raise SpecError(f"the tuning is not JSON: {error}", location) from error
    return {key: Choice(configuration, Origin.FILE) for key, configuration in kernels.items()}
