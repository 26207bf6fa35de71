"""Parts of a graph: the nodes that some tensors need, and where a model can be cut."""

from collections.abc import Iterator, Mapping, Sequence

import onnx

from dynfuse.errors import SpecError
from dynfuse.onnx_import.converters.random_numbers import CONVERTERS as RANDOM
from dynfuse.spec.language.validation import unknown
from dynfuse.tracing.values import Value


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """By the node, and by its subgraphs."""
    pending = [node]
    while pending:
        yield from (inner := pending.pop()).input
        for graph in (attribute.g for attribute in inner.attribute if attribute.HasField("g")):
            pending += graph.node
            yield from (output.name for output in graph.output)


def tensor_names(model: onnx.ModelProto) -> Iterator[str]:
    yield from (each.name for each in (*model.graph.input, *model.graph.output))
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        yield from (name for node in nodes for name in names_read(node))


def needed(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """A node that no output depends on need not be supported."""
    names, kept = set(outputs), []
    for node in reversed(nodes):
        if not names.isdisjoint(filter(None, node.output)):
            kept.append(node)
            names.update(names_read(node))
    return kept[::-1]


def repeated_apart(
    nodes: Sequence[onnx.NodeProto], inputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """The nodes of a loop's body that give the same on every trip, and the others."""
    varying, once, repeated = set(inputs), [], []
    for node in nodes:
        may_draw = node.op_type in RANDOM or node.domain or any(each.HasField("g") for each in node.attribute)
        if may_draw or not varying.isdisjoint(node.input):
            varying.update(filter(None, node.output))
            repeated.append(node)
        else:
            once.append(node)
    return once, repeated


def last_computed(graph: onnx.GraphProto, values: Mapping[str, Value | None]) -> list[str]:
    """The tensors that refused nodes read, and the outputs that need none of those. Failing those, inputs."""
    refused = (node for node in graph.node if any(values.get(name, True) is None for name in node.output))
    names = [*(name for node in refused for name in names_read(node)), *(each.name for each in graph.output)]
    known = {name: value for name in names if (value := values.get(name)) and value.number >= 0}
    computed = [name for name, value in known.items() if value.call and value.inputs_behind()]
    return computed or [name for name, value in known.items() if value.content is None]


def cut_at(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Make these the outputs, and drop the inputs and weights that they don't need. Commas may join names."""
    declared = {each.name: each for each in (*graph.input, *graph.value_info, *graph.output)}
    known = {name for node in graph.node for name in node.output if name}
    known.update(each.name for each in graph.input)
    parts = ([each] if each in known else each.split(",") for each in outputs)
    names = list(dict.fromkeys(name for part in parts for name in part))
    for name in names:
        if name not in known:
            raise SpecError(unknown("tensor", name, sorted(map(str, known))))
    read = {*names, *(name for node in needed(graph.node, names) for name in names_read(node))}
    graph.ClearField("output")
    graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in names)
    for tensors in (graph.input, graph.initializer):
        for position in reversed(range(len(tensors))):
            if tensors[position].name not in read:
                del tensors[position]
