"""A resolved spec as one mapping that needs no includes, no flags and no particular folder."""

from collections.abc import Callable
from typing import Any

from dynfuse.experiments.jobs import evaluated
from dynfuse.spec import Spec
from dynfuse.spec.data.files import HUB_SCHEME, DataFile, ShardIndex
from dynfuse.spec.data.sources import Stored
from dynfuse.spec.models import FORMAT_VERSION
from dynfuse.spec.params import named_entries, placed

#: Gives the path by which the mapping is to name a file.
Place = Callable[[DataFile], str]


def lasting_address(file: DataFile) -> str:
    if file.name.startswith(HUB_SCHEME):
        return file.name
    # A link in the hub's cache leads to a file without a suffix, whose format could not be told.
    target = file.path.resolve()
    return str(target if target.suffix == file.path.suffix else file.path.parent.resolve() / file.path.name)


def standalone(spec: Spec, place: Place = lasting_address) -> dict[str, Any]:
    """Blocks and formulas stay as they were written. It has no `sweep` and no `lock`."""
    parts = spec.definition.parts
    weights_file, weights = _own_weights(spec, place)
    sections = {
        "version": FORMAT_VERSION,
        **_escaped({"name": spec.name, "description": spec.description, "tags": list(spec.tags)}),
        "seed": spec.seed,
        "params": {name: node.plain() for name, node in parts.params.items()}
        | _escaped(evaluated(dict(spec.given_params))),
        "options": spec.options.model_dump(),
        "weights": _escaped(weights),
        "tensors": _tensors(spec, weights_file, place),
        "blocks": {name: node.plain() for name, node in parts.blocks.items()},
        "operators": [node.plain() for node in parts.operators],
        "expect": _escaped(_expect(spec, place)),
    }
    return {key: value for key, value in sections.items() if value not in (None, [], {})}


def _escaped(value: Any) -> Any:
    """Escapes text whose params are substituted already."""
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


def _own_weights(spec: Spec, place: Place) -> tuple[DataFile | None, dict[str, Any]]:
    """A spec has room for one file of weights. What it uses of shards and of includes' files is declared."""
    for weights in spec.weights:
        if not weights.is_included and not isinstance(file := weights.open(), ShardIndex):
            return file, weights.fields.model_dump(mode="json", exclude_none=True) | {"file": place(file)}
    return None, {}


def _tensors(spec: Spec, weights: DataFile | None, place: Place) -> dict[str, Any]:
    definition = spec.definition
    declared = named_entries(definition.document.root, definition.parts.tensors, spec.params)
    tensors = {_escaped(name): node.plain() for name, node in declared.items()}
    # A declaration at the top level replaces a block's, whose path may rest on the block's params.
    for name, entry in spec.inputs.items():
        source = entry.source
        if isinstance(source, Stored) and (name in declared or (source.file, source.key) != (weights, name)):
            tensors[_escaped(name)] = {
                "shape": list(entry.tensor.shape),
                "dtype": entry.tensor.dtype.value,
                "constant": entry.is_constant,
                "data": _escaped({"file": place(source.file)} | ({"key": source.key} if source.key else {})),
            }
    for name in spec.graph.outputs:
        stored = {"materialize": True} if name in spec.graph.materialized else {}
        tensors[_escaped(name)] = {"memory": "core", **stored}
    return tensors


def _expect(spec: Spec, place: Place) -> dict[str, Any]:
    expect = spec.expect.model_dump(exclude_defaults=True)
    for name, expected in spec.expect.tensors.items():
        if expected.file is None:
            expect["tensors"][name]["values"] = evaluated(expected.values)
            continue
        root = spec.definition.document.root
        with placed(root.nearest("expect", "tensors", name)):
            expect["tensors"][name]["file"] = place(
                spec.definition.files.open(expected.file, root.origin.folder)
            )
    return expect
