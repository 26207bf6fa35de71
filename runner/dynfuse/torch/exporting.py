"""`dynfuse.torch.export`."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import KeyPath, keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from dynfuse.atomic_write import replacing
from dynfuse.errors import Location, SpecError, check_argument
from dynfuse.ir.dtypes import Array
from dynfuse.spec.language.params import escaped
from dynfuse.spec.yaml.writer import write_yaml
from dynfuse.torch.arrays import to_numpy
from dynfuse.torch.decompositions import decompositions
from dynfuse.torch.lowering import lower
from dynfuse.torch.passes.rounding import mark_rounded_values
from dynfuse.torch.tensors import read_dtype
from dynfuse.tracing.files import write_arrays
from dynfuse.tracing.formulas import unused
from dynfuse.tracing.specs import Traced, finish
from dynfuse.tracing.trace import Trace


def export(
    model: torch.nn.Module,
    args: Sequence[Any],
    path: str | PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Write `model(*args, **kwargs)` as a spec that needs no PyTorch, and expects the module's own outputs.

    Beside `NAME.yaml` go `NAME.weights.safetensors` and, with inputs and outputs, `NAME.example.safetensors`.
    """
    check_argument("model", model, torch.nn.Module, "a torch.nn.Module")
    check_argument("args", args, tuple | list, "a tuple of the module's arguments, such as (x,)")
    check_argument("path", path, str | PathLike, "a path")
    check_argument("kwargs", kwargs, Mapping | None, "a mapping from names to arguments")
    path, call = Path(path), (tuple(args), dict(kwargs or {}))
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise SpecError("the spec's name must end in .yaml or .yml", Location(str(path)))

    with torch.no_grad():
        # Copies, since one tensor may be given twice, and the module may change its arguments.
        program = torch.export.export(model, *_copied(call)).run_decompositions(decompositions())
        _refuse_changing_state(program)
        copied_args, copied_kwargs = _copied(call)
        outputs = tree_flatten_with_path(model(*copied_args, **copied_kwargs))[0]
    traced, example = _traced(program, tree_leaves(call), outputs)

    weights, examples = (path.with_suffix(f".{part}.safetensors") for part in ("weights", "example"))
    source = {"file": escaped(examples.name)}
    spec = {"description": f"Exported from {type(model).__name__}.", **traced.spec(weights.name)}
    for name in traced.inputs:
        spec["tensors"][escaped(name)] = {**traced.inputs[name], "data": source}
    spec["expect"] = {"tensors": {escaped(name): source for name in traced.outputs}}
    with replacing(path) as draft:
        draft.write_text(write_yaml(spec), "utf-8")
        write_arrays(example, examples)
        if traced.weights:
            write_arrays(traced.weights, weights)


def _copied(call: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, call)


def _refuse_changing_state(program: torch.export.ExportedProgram) -> None:
    for output in program.graph_signature.output_specs:
        if output.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise SpecError(f"the module changes '{output.target}' in each call; is it in training mode?")


def _traced(
    program: torch.export.ExportedProgram, arguments: Sequence[Any], outputs: Sequence[tuple[Any, Any]]
) -> tuple[Traced, dict[str, Array]]:
    """Also the arrays of its inputs and outputs. Weights keep the names of the module's `state_dict`."""
    trace, signature, remaining = Trace(), program.graph_signature, iter(arguments)
    stored = {**program.state_dict, **program.constants}
    given, example = {}, {}
    for node, declared in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        is_argument = declared.kind is InputKind.USER_INPUT
        given[node] = x = next(remaining) if is_argument else stored[declared.target or ""]
        if isinstance(x, torch.Tensor) and is_argument:
            given[node], example[node.name] = (
                trace.input(node.name, x.shape, read_dtype(x.dtype)),
                to_numpy(x),
            )
        elif isinstance(x, torch.Tensor):
            given[node] = trace.constant(to_numpy(x), read_dtype(x.dtype))
            given[node].name = declared.target
    mark_rounded_values(program.graph)
    values = lower(trace, (node for node in program.graph.nodes if not _is_assertion(node)), given)

    returned: Any = program.graph.output_node().args[0]
    nodes = (
        node
        for node, declared in zip(returned, signature.output_specs, strict=True)
        if declared.kind is OutputKind.USER_OUTPUT
    )
    results = {}
    for node, (keys, output) in zip(nodes, outputs, strict=True):
        if isinstance(output, torch.Tensor):
            name = unused(_output_name(keys), example)
            results[name], example[name] = values[node], to_numpy(output)
    if not results:
        raise SpecError("the module returns no tensor")
    return finish(trace, results), example


def _is_assertion(node: torch.fx.Node) -> bool:
    return str(node.target).startswith("aten._assert")


def _output_name(keys: KeyPath) -> str:
    """By its place in what the module returns: `output`, `output_1` or `logits`."""
    parts = re.findall(r"\w+", keystr(keys))
    return "_".join(parts if parts and not parts[0].isdecimal() else ["output", *parts])
