"""Writes the operator reference: `python -m dynfuse.ops.manual > docs/operators.md`."""

import inspect
from collections.abc import Iterator
from typing import Any

from dynfuse.ops.base import Operator
from dynfuse.ops.registry import FAMILIES, operators_in

_INTRODUCTION = """\
# Operators

<!-- Generated from the operators' definitions: python -m dynfuse.ops.manual > docs/operators.md -->

A signature lists an operator's inputs, and then its attributes. An input such as `bias?` is optional, and
`...` means that the input before it may be repeated. You may also give an input by its name, as in
`layer_norm(x, bias=b)`, which lets you skip an optional input before it.

Each attribute is shown with its default, or with its choices, of which the first is the default. An attribute
that shows `?` may be left out, and one that shows `<required>` must be given. Letter case does not matter in
the names of operators or in choices.

An operator's inputs must have the same dtype, except for conditions, indices and masks. A plain number takes
that dtype, but with f16 and bf16 it keeps f32's precision. A result that is made only of plain numbers, such
as `where(c, 0.1, 0.2)`, takes the dtype of [whatever reads it](spec.md#numerics), and is f32 otherwise."""


def manual() -> str:
    return "\n\n".join(_paragraphs()) + "\n"


def _paragraphs() -> Iterator[str]:
    yield _INTRODUCTION
    sections = {inspect.getdoc(family) or "": operators_in(family) for family in FAMILIES}
    rows = [
        f"| {text.splitlines()[0]} | {' '.join(f'[`{each.name}`](#{each.name})' for each in operators)} |"
        for text, operators in sections.items()
    ]
    yield "\n".join(["| family | operators |", "|---|---|", *rows])
    for text, operators in sections.items():
        yield f"## {text}"
        for operator in operators:
            yield f"### {operator.name}"
            yield _usage(operator)
            yield inspect.getdoc(operator) or ""


def _usage(operator: type[Operator]) -> str:
    properties = operator.model_json_schema()["properties"]
    attributes = [f"{name}={_values(schema)}" for name, schema in properties.items()]
    call = f"`{operator.name}({', '.join([*operator.operands, *attributes])})`"
    return f"{call} on {operator.accepts.description}" if operator.operands else call


def _values(schema: dict[str, Any]) -> str:
    if "default" not in schema:
        return "<required>"
    default = schema["default"]
    (shown,) = default if isinstance(default, list) else [default]
    words = ["?" if shown is None else str(shown).lower()]
    choices = [str(choice) for option in schema.get("anyOf", [schema]) for choice in option.get("enum", [])]
    return "|".join(dict.fromkeys(words + choices))


if __name__ == "__main__":
    print(manual(), end="")
