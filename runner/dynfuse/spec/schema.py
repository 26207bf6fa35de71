"""The JSON Schema of a spec, for editors: `python -m dynfuse.spec.schema > schemas/spec.schema.json`.

The models describe values after substitution, so each of their schemas is widened to what may be written.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from dynfuse.ir.dtypes import DType
from dynfuse.ops import OPERATORS
from dynfuse.spec.language import sections
from dynfuse.spec.language.validation import FLAGS

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_PARAM: Schema = {"$ref": "#/$defs/param"}


def spec_schema() -> Schema:
    definitions: Schema = {"param": {"description": "Text with a param in it", **_TEXT, "pattern": r"\$"}}

    def written(model: type[BaseModel]) -> Schema:
        schema = model.model_json_schema()
        definitions.update({name: _widen(part) for name, part in schema.pop("$defs", {}).items()})
        return _widen_parts(schema)

    def section(entries: Schema) -> Schema:
        return {"type": ["object", "null"], "additionalProperties": entries}

    entry, signature, steps = written(sections.Entry), written(sections.Signature), written(sections.Steps)
    tensors = section({"anyOf": [written(sections.Declaration), {"type": "null"}, _PARAM]})
    call = {"type": "object", "properties": entry["properties"], "required": entry["required"]}
    operators = {"type": ["array", "null"], "items": {"anyOf": [{**_TEXT, "pattern": r"[=$]"}, call]}}
    block = {"description": _TEXT, "params": section({}), "tensors": tensors, "operators": operators}
    # A block that is the optimiser may have any params, and give those of the built-in ones another meaning.
    train = {**written(sections.Train), "additionalProperties": True}
    built_in = {key: True for model in sections.OPTIMIZERS.values() for key in model.model_fields}
    properties = {
        "version": {"enum": [sections.FORMAT_VERSION, str(sections.FORMAT_VERSION)]},
        **written(sections.Labels)["properties"],
        sections.LANGUAGE_MODEL: _TEXT,
        "params": section({}),
        "weights": {"anyOf": [written(sections.Weights), _TEXT, {"type": "null"}]},
        "include": {"type": ["string", "array", "null"], "items": _TEXT},
        "tensors": tensors,
        "blocks": section({**signature, "properties": block | signature["properties"]}),
        "operators": operators,
        **{key: _or_null(part) for key, part in written(sections.Settings)["properties"].items()},
        "steps": {"anyOf": [steps, steps["properties"]["count"], {"type": "null"}]},
        "batches": _or_null(written(sections.Batching)),
        "train": _or_null({**train, "properties": built_in | train["properties"]}),
        "buckets": section(written(sections.Bucket)["properties"]["sizes"]),
        "invariant": section(written(sections.Invariance)["properties"]["most"]),
        "sweep": section({}),
        "lock": _or_null(written(sections.Lock)),
    }
    attributes = [
        {
            "if": {"type": "object", "properties": {"op": _any_case([name])}},
            "then": _with_keys(written(operator), [*entry["properties"], *operator.keywords()]),
        }
        for name, operator in OPERATORS.items()
    ]
    known = {"properties": {"op": {"anyOf": [{"enum": list(OPERATORS)}, _any_case(OPERATORS), _PARAM]}}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "dynfuse spec",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        # A block may hide any operator, so attributes can be checked only where there are no blocks.
        "if": {"anyOf": [{"required": ["blocks"]}, {"required": ["include"]}]},
        "else": {"properties": {"operators": {"items": {**known, "allOf": attributes}}}},
        "$defs": definitions,
    }


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _with_keys(schema: Schema, keys: Iterable[str]) -> Schema:
    return {**schema, "properties": {**dict.fromkeys(keys, True), **schema["properties"]}}


def _any_case(words: Iterable[str]) -> Schema:
    patterns = (re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", word) for word in words)
    return {**_TEXT, "pattern": f"^({'|'.join(patterns)})$"}


def _widen_parts(schema: Schema) -> Schema:
    widened = {key: value for key, value in schema.items() if key != "title"}
    for key in ("anyOf", "prefixItems"):
        if key in schema:
            widened[key] = [_widen(part) for part in schema[key]]
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            widened[key] = _widen(schema[key])
    if "properties" in schema:
        widened["properties"] = {name: _widen(part) for name, part in schema["properties"].items()}
    return widened


def _widen(schema: Schema) -> Schema:
    widened = _widen_parts(schema)
    notes: Schema = {key: widened.pop(key) for key in ("description", "default") if key in widened}
    others = _other_spellings(schema)
    return {**notes, "anyOf": [widened, *others]} if others else notes | widened


def _other_spellings(schema: Schema) -> list[Schema]:
    choices = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    if choices:
        words = [choice for choice in choices if isinstance(choice, str)]
        words += [dtype.numpy.name for dtype in DType] if words == list(DType) else []
        words += list(FLAGS) if any(isinstance(choice, bool) for choice in choices) else []
        return [_any_case(words), _PARAM, *([{"type": "null"}] if "none" in words else [])]
    match schema.get("type"):
        case "integer" | "number" | "array":
            return [_TEXT]  # A constant expression.
        case "boolean":
            return [{"enum": [0, 1]}, _any_case(FLAGS), _PARAM]
        case "string":
            return [{"type": "number"}]
        case "object":
            return [_PARAM]
    return []


def schema_text() -> str:
    return json.dumps(spec_schema(), indent=1) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
