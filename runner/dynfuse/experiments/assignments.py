"""Reads the values of `--set` and `--sweep`: as YAML, but as typed for a param whose default is text."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import yaml

from dynfuse.errors import SpecError
from dynfuse.spec import Document, read_value
from dynfuse.spec.constants import Params, constant
from dynfuse.spec.includes import join
from dynfuse.spec.params import resolve_params
from dynfuse.spec.yaml_nodes import YamlNode
from dynfuse.spec.yaml_reader import NUMBER


def read_assignments(
    document: Document, settings: Mapping[str, str], sweeps: Mapping[str, list[str]]
) -> tuple[Params, dict[str, list[Any]]]:
    """The params that are set, and the values of those that are swept."""

    def read(defaults: Mapping[str, YamlNode]) -> tuple[Params, dict[str, list[Any]]]:
        texts = _text_params(defaults)
        given = {name: _read_one(typed, name in texts) for name, typed in settings.items()}
        return given, {name: _read_several(",".join(typed), name in texts) for name, typed in sweeps.items()}

    own: Mapping[str, YamlNode] = {}
    # A faulty spec is refused when its jobs are resolved.
    with suppress(SpecError):
        own = document.root.mapping("params")
        if (settings or sweeps) and document.root.child("include"):
            # The spec's own params may name its includes. A model's are all sizes, so it need not be read.
            given, swept = read(own)
            first_point = {name: values[0] for name, values in swept.items() if values}
            own = join(document, {**first_point, **given}, lambda model: {}).params
    return read(own)


def _text_params(defaults: Mapping[str, YamlNode]) -> Collection[str]:
    with suppress(SpecError):
        return [name for name, default in resolve_params(defaults, {}, {}).items() if _is_text(default)]
    return ()


def _is_text(default: object) -> bool:
    """`2 * $heads` stands for a number. "001" is text, since it needed its quotes."""
    if not isinstance(default, str):
        return False
    try:
        constant(default)
    except SpecError:
        return True
    return bool(NUMBER.fullmatch(default))


def _read_one(typed: str, is_text: bool) -> Any:
    return typed if is_text and not typed.startswith(("'", '"', "[", "{")) else read_value(typed)


def _read_several(typed: str, are_text: bool) -> list[Any]:
    values: list[Any] = read_value(f"[{typed}]")
    if not are_text:
        return values
    spellings = yaml.load(f"[{typed}]", yaml.BaseLoader)
    return [text if isinstance(text, str) else value for text, value in zip(spellings, values, strict=True)]
