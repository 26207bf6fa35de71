"""Reads the values of `--set` and `--sweep`: as YAML, but as typed for a param whose default is text."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from string import Template
from typing import Any

import yaml

from dynfuse.errors import SpecError
from dynfuse.spec import Document, read_value
from dynfuse.spec.language.constant_expressions import Params, constant
from dynfuse.spec.language.params import resolve_params
from dynfuse.spec.language.sections import LANGUAGE_MODEL
from dynfuse.spec.resolve.includes import Parts, join
from dynfuse.spec.yaml.nodes import YamlNode
from dynfuse.spec.yaml.reader import NUMBER

#: A language model's params that are read as typed.
_MODEL_TEXTS = ("prompt", "prompts", "stop", "date")


def read_assignments(
    document: Document, settings: Mapping[str, str], sweeps: Mapping[str, list[str]]
) -> tuple[Params, dict[str, list[Any]]]:
    """The params that are set, and the values of those that are swept."""
    parts = Parts()
    # A faulty spec is refused when its jobs are resolved.
    with suppress(SpecError):
        parts.params = document.root.mapping("params")
        parts.tensors = document.root.mapping("tensors")
        if (settings or sweeps) and document.root.child("include"):
            # The spec's own params may name its includes. A model's are all sizes, so it need not be read.
            given: dict[str, Any] = {}
            for name, typed in settings.items():
                with suppress(SpecError):  # It may be a text for an include's tokenizer.
                    given |= _read_settings(parts, {name: typed})
            first_point = {name: values[0] for name, values in _read_sweeps(parts, sweeps).items() if values}
            parts = join(document, {**first_point, **given}, lambda model: {})
    texts = _MODEL_TEXTS if document.root.child(LANGUAGE_MODEL) else ()
    return _read_settings(parts, settings, texts), _read_sweeps(parts, sweeps, texts)


def _read_settings(
    parts: Parts, settings: Mapping[str, str], model_texts: Collection[str] = ()
) -> dict[str, Any]:
    prose, texts = _prose_params(parts), _text_params(parts.params)
    return {
        name: _read_model_text(name, typed)
        if name in model_texts
        else _read_prose(typed, isinstance(parts.params[name].value, list))
        if name in prose
        else _read_one(name, typed, name in texts)
        for name, typed in settings.items()
    }


def _read_sweeps(
    parts: Parts, sweeps: Mapping[str, list[str]], model_texts: Collection[str] = ()
) -> dict[str, list[Any]]:
    texts = {*model_texts, *_prose_params(parts), *_text_params(parts.params)}
    return {name: _read_several(",".join(typed), name in texts) for name, typed in sweeps.items()}


def _prose_params(parts: Parts) -> Collection[str]:
    """Those that reach a tokenizer, perhaps through other params, unless their default is a number."""
    data = (node.child("data") for node in parts.tensors.values())
    pending = [text for node in data if node and (text := node.child("text"))]
    found: dict[str, YamlNode] = {}
    for node in pending:
        if isinstance(node.value, list):
            pending += node.value
        for name in Template(node.value).get_identifiers() if isinstance(node.value, str) else ():
            if name in parts.params and name not in found:
                found[name] = parts.params[name]
                pending.append(found[name])
    return [name for name, default in found.items() if not isinstance(default.value, int | float)]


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


def _read_one(name: str, typed: str, is_text: bool) -> Any:
    value = typed.strip()
    if not value or value.startswith("#"):
        raise SpecError(f"--set takes NAME=VALUE, not '{name}={typed}'")
    return value if is_text and not value.startswith(("'", '"', "[", "{")) else read_value(value)


def _read_model_text(name: str, typed: str) -> Any:
    """Only `stop` takes a list, which may hold token ids."""
    if name == "stop" and re.fullmatch(r"""\[(\s*([0-9]+|".*"|'.*')\s*,?)*+\s*\]""", typed):
        with suppress(SpecError):
            return read_value(typed)
    if name == "prompts":
        # A shell leaves the ~ of NAME=~/FILE as it is.
        return os.path.expanduser(typed.strip())  # noqa: PTH111  A Path would spoil an hf:// address.
    return text if isinstance(text := _read_prose(typed, False), str) else typed


def _read_prose(typed: str, takes_list: bool) -> str | list[str]:
    """As typed, unless all of it is one quoted text, or one list of texts."""
    try:
        node = yaml.compose(typed, yaml.BaseLoader) if typed.startswith(("'", '"', "[")) else None
    except (yaml.YAMLError, RecursionError):
        return typed
    if node is None or node.end_mark.index != len(typed):
        return typed
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    # Bare words in brackets, as in [INST], are a list only where the default is one.
    if all(isinstance(item, yaml.ScalarNode) and (item.style or takes_list) for item in node.value):
        return [item.value for item in node.value]
    return typed


def _read_several(typed: str, are_text: bool) -> list[Any]:
    values: list[Any] = read_value(f"[{typed}]")
    if not are_text:
        return values
    # libyaml, as for the values: PyYAML's own parser reads a question mark in a list otherwise.
    spellings = yaml.load(f"[{typed}]", yaml.CBaseLoader)
    return [text if isinstance(text, str) else value for text, value in zip(spellings, values, strict=True)]
