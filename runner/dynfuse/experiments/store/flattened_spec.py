"""A resolved spec as one mapping that needs no includes, no flags and no particular folder."""

from collections.abc import Callable
from typing import Any

from dynfuse.experiments.generation import PARAMS, Generation, Runnable
from dynfuse.experiments.jobs import evaluated
from dynfuse.ir.sizes import is_symbolic
from dynfuse.spec import Spec
from dynfuse.spec.data.file_sets import FileSet
from dynfuse.spec.data.files import BYTES, HUB_SCHEME, DataFile, ShardIndex
from dynfuse.spec.data.sources import Source, Stacked, Stored, Tokens
from dynfuse.spec.language.params import escaped, named_entries, placed
from dynfuse.spec.language.sections import FORMAT_VERSION, LANGUAGE_MODEL, Data
from dynfuse.spec.resolve.batches import Batches
from dynfuse.spec.resolve.run_time_sizes import invariant_ends, listed_ends
from dynfuse.spec.yaml.nodes import YamlNode

#: Gives the path by which the mapping is to name a file, or the folder of a set of them.
Place = Callable[[DataFile | FileSet], str]


def lasting_address(file: DataFile | FileSet) -> str:
    if isinstance(file, FileSet):
        return str(file.path.resolve())
    if file.name.startswith(HUB_SCHEME):
        return file.name
    # A link in the hub's cache leads to a file without a suffix, whose format could not be told.
    target = file.path.resolve()
    return str(target if target.suffix == file.path.suffix else file.path.parent.resolve() / file.path.name)


def flatten_spec(spec: Runnable, place: Place = lasting_address) -> dict[str, Any]:
    """Blocks and formulas stay as they were written. It has no `sweep` and no `lock`."""
    if isinstance(spec, Generation):
        return _flatten_generation(spec, place)
    parts = spec.definition.parts
    weights_file, weights = _own_weights(spec, place)
    sections = {
        "version": FORMAT_VERSION,
        **_escaped({"name": spec.name, "description": spec.description, "tags": list(spec.tags)}),
        "seed": spec.seed,
        "params": {name: node.plain() for name, node in parts.params.items()}
        | _escaped(evaluated(spec.given_params)),
        "options": spec.options.model_dump(),
        "weights": _escaped(weights),
        "buckets": bucket_ends(spec),
        "invariant": invariant_ends(spec.definition.document.root, spec.params),
        "steps": _escaped(_steps(spec)),
        "batches": spec.batches and _batches(spec.batches, place),
        "train": spec.training and spec.training.node.plain(),
        "tensors": _tensors(spec, weights_file, place),
        "blocks": {name: node.plain() for name, node in parts.blocks.items()},
        "operators": [node.plain() for node in parts.operators],
        "expect": _escaped(_expect(spec, place)),
    }
    return {key: value for key, value in sections.items() if value not in (None, [], {})}


def _flatten_generation(generation: Generation, place: Place) -> dict[str, Any]:
    labels = {"name": generation.name, "description": generation.description, "tags": list(generation.tags)}
    prompts = {"prompts": place(generation.prompt_file)} if generation.prompt_file else {}
    step = _own_step(generation, generation.own_step, place) if generation.own_step else {}
    sections = {
        "version": FORMAT_VERSION,
        **_escaped(labels),
        LANGUAGE_MODEL: place(generation.model_files),
        **step,
        "params": step.get("params", {}) | _escaped({**prompts, **generation.set_params}),
    }
    return {key: value for key, value in sections.items() if value not in (None, [], {})}


def _own_step(generation: Generation, step: Spec, place: Place) -> dict[str, Any]:
    """It has to serve any rows and lengths, so only the tensors that read other files are rewritten."""
    parts, is_in_checkpoint = step.definition.parts, generation.is_in_checkpoint
    tensors = _tensors(step, None, lambda file: file.name if is_in_checkpoint(file.name) else place(file))
    settled = {name: value for name, value in generation.checkpoint.params.items() if name != "weights"}
    written = {name: node.plain() for name, node in parts.params.items() if name not in PARAMS}
    return {
        "params": written | _escaped(settled),
        "weights": next(
            (each.node.plain() for each in step.weights if is_in_checkpoint(each.fields.file)), None
        ),
        "tensors": {name: node.plain() for name, node in parts.tensors.items()}
        | {name: tensors[name] for name in map(_escaped, generation.step_files)},
        "blocks": {name: node.plain() for name, node in parts.blocks.items()},
        "operators": [node.plain() for node in parts.operators],
    }


def _escaped(value: Any) -> Any:
    """Escapes text whose params are substituted already."""
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return escaped(value) if isinstance(value, str) else value


def _steps(spec: Spec) -> dict[str, Any]:
    if spec.batches is None:
        return spec.steps.model_dump(exclude_defaults=True)
    epochs, rest = divmod(spec.steps.count, spec.batches.steps_per_epoch)
    length = {"count": spec.steps.count} if rest else {"epochs": epochs}
    return length | spec.steps.model_dump(include={"until"}, exclude_none=True)


def _batches(batches: Batches, place: Place) -> dict[str, Any]:
    """A param that is the `size` may stand in shapes too, so it stays."""
    section: dict[str, Any] = _escaped(batches.fields.model_dump(exclude_defaults=True))
    section["size"] = _written(batches.node, "size") or batches.fields.size
    validation = section.get("validation", {})
    for name, entry in batches.held_out.items():
        written = batches.node.nearest("validation").child(name)
        own = _written(written) or evaluated(validation[_escaped(name)])
        validation[_escaped(name)] = _data(entry.source, written, place) or own
    return section


def _own_weights(spec: Spec, place: Place) -> tuple[DataFile | None, dict[str, Any]]:
    """A spec has room for one file of weights. What it uses of shards and of includes' files is declared.

    So is all that a spec that trains uses, since a file of weights would override a trainable tensor's data.
    """
    for weights in () if spec.training else spec.weights:
        if not weights.is_included and not isinstance(file := weights.open(), ShardIndex):
            return file, weights.fields.model_dump(mode="json", exclude_none=True) | {"file": place(file)}
    return None, {}


def _tensors(spec: Spec, weights: DataFile | None, place: Place) -> dict[str, Any]:
    definition = spec.definition
    declared = named_entries(definition.document.root, definition.parts.tensors, spec.params)
    tensors = {_escaped(name): node.plain() for name, node in declared.items()}
    # A declaration at the top level replaces a block's, whose path may rest on the block's params.
    for name, entry in spec.inputs.items():
        source, node = entry.source, declared.get(name)
        is_weight = isinstance(source, Stored) and not node and (source.file, source.key) == (weights, name)
        if is_weight or not (data := _data(source, node and node.child("data"), place)):
            continue
        # A param in a shape says which axis has a run-time size, and follows a text.
        is_open = isinstance(source, Tokens) or spec.ranges.sizes
        shape = _written(node, "shape") if is_open or entry.whole else None
        if not (shape or entry.whole):
            shape = _shape_with_params(spec, name)
        tensors[_escaped(name)] = {
            **({} if shape is None else {"shape": shape}),
            "dtype": entry.tensor.dtype.value,
            **({"trainable": True} if entry.is_trained else {"constant": entry.is_constant}),
            "data": data,
            **({"pad": entry.pad} if entry.pad else {}),
            **_escaped(_as_state(spec, name) | _as_result(spec, name, place)),
        }
    for name in spec.outputs:
        tensors[_escaped(name)] = {
            "memory": "core",
            **({"materialize": True} if name in spec.graph.materialized else {}),
            **_escaped(_as_result(spec, name, place)),
        }
    return tensors


def _data(source: Source | None, written: YamlNode | None, place: Place) -> dict[str, Any] | None:
    """None if it names no file."""
    if isinstance(source, Tokens):
        text = _written(written, "text") or _escaped(source.texts)
        return {"text": text, "tokenizer": _escaped(_tokenizer(source.file, place))}
    if not isinstance(source, Stored | Stacked):
        return None
    where = (
        {"file": place(source.file)}
        if isinstance(source, Stored)
        else {"files": f"{place(source.files)}/{source.files.glob}"}
    )
    reading = {"key": source.key or None, "rate": source.wanted.rate, "columns": source.wanted.columns}
    if tokenizer := source.wanted.tokenizer:
        reading |= {"tokenizer": _tokenizer(tokenizer, place), "window": source.wanted.window}
    data = Data.model_validate(where).model_copy(update=reading)
    return dict(_escaped(data.model_dump(mode="json", by_alias=True, exclude_none=True)))


def _tokenizer(file: DataFile, place: Place) -> str:
    return file.name if file is BYTES else place(file)


def bucket_ends(spec: Spec) -> dict[str, list[int]]:
    """The mapping gives every param a value, so only these keep a run-time size in its range."""
    bounds = (each for each in spec.ranges.first_bounds.items() if each[0] not in spec.ranges.invariant)
    ends = {name: [low - 1, high] for name, (low, high) in bounds if low < high and name in spec.params}
    return ends | listed_ends(spec.definition.document.root, spec.params)


def _shape_with_params(spec: Spec, name: str) -> list[int | str]:
    params = {size: f"${param}" for param, size in spec.ranges.sizes.items() if is_symbolic(size)}
    return [params.get(each, spec.ranges.real(each)) for each in spec.ranged.graph.tensors[name].shape]


def _written(node: YamlNode | None, *path: str) -> Any:
    """A part of a declaration, with its params."""
    for key in path:
        node = node and node.child(key)
    return node and node.plain()


def _as_state(spec: Spec, name: str) -> dict[str, Any]:
    state = None if spec.inputs[name].is_trained else spec.states.get(name)
    return {"next": state.next, "memory": "core" if state.is_core else "auxiliary"} if state else {}


def _as_result(spec: Spec, name: str, place: Place) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if every := spec.recorded.get(name):
        fields["record"] = every == 1 or {"every": every}
    if name in spec.collected:
        fields["collect"] = True
    if name in spec.metrics:
        fields["metric"] = spec.metrics[name]
    if name in spec.shown:
        file = spec.tokenizer_of(name)
        fields["show"] = {"text": _tokenizer(file, place)} if file else "image"
    return fields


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
