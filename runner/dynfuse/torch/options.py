"""What `torch.compile` is told about this backend."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

from dynfuse.errors import SpecError, check_argument
from dynfuse.pipeline.arguments import check_flags
from dynfuse.spec.language.validation import unknown

#: Whether each of PyTorch's modes tunes. Overhead is always reduced.
_MODES = {"reduce-overhead": False, "max-autotune": True, "max-autotune-no-cudagraphs": True}


@dataclass(frozen=True)
class Options:
    strict: bool = False
    freeze: bool = False
    tune: bool = False
    device: str | int | None = None


def read_options(given: Mapping[str, Any], mode: str | None) -> Options:
    if mode is not None and mode not in _MODES:
        raise SpecError(unknown("mode", mode, list(_MODES)))
    known = [each.name for each in fields(Options)]
    for name in given.keys() - known:
        raise SpecError(unknown("option", str(name), known))
    options = replace(Options(tune=_MODES.get(mode or "", False)), **given)
    check_flags(strict=options.strict, freeze=options.freeze, tune=options.tune)
    check_argument("device", options.device, str | Integral | None, "text or an index")
    return options
