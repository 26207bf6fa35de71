"""Lower each operation of a graph to nodes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.reasons import Reason
from dynfuse.fusion.state.updates import InPlace, lower_in_place
from dynfuse.graph.model import Graph, Number, Operation, Stage
from dynfuse.ir.bounded import asked_by
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.expr import Tensor, with_tensors
from dynfuse.ir.nodes import Node
from dynfuse.ops import as_tuple
from dynfuse.ops.base import Overwriting
from dynfuse.target import Target


def lower(graph: Graph, target: Target, fuse: bool, chains: Iterable[InPlace] = ()) -> NodeGraph:
    in_place = {update.outputs: chain for chain in chains for update in chain.updates}
    nodes: dict[str, Node] = {}
    origins: dict[str, Operation] = {}
    barriers = dict.fromkeys(graph.materialized, Reason.MATERIALIZED)
    shared = {stage: dict[Hashable, object]() for stage in Stage}
    for operation in sorted(graph.operations, key=lambda operation: operation.stage is Stage.RUN):
        build = NodeBuilder(
            operation.outputs[0], graph.tensors, target.has_tensor_cores, shared[operation.stage]
        )
        with asked_by(operation.name):
            own_nodes = _lower_operation(build, graph, operation, in_place.get(operation.outputs))
        nodes.update((node.output.name, node) for node in own_nodes)
        origins.update((node.output.name, operation) for node in own_nodes)
        barriers.update((tensor.name, Reason.FASTER_TO_READ) for tensor in build.materialized)
        if operation.outputs in in_place:
            barriers[operation.outputs[0]] = Reason.UPDATED
        elif not fuse:
            barriers.update(dict.fromkeys(operation.outputs, Reason.FUSION_OFF))
    stored = frozenset(graph.outputs) | frozenset(barriers)
    return NodeGraph(nodes, origins, {}, stored, barriers).without_dead_nodes()


def _lower_operation(
    build: NodeBuilder, graph: Graph, operation: Operation, in_place: InPlace | None
) -> list[Node]:
    def operand(source: str | Number | None) -> Tensor | None:
        if source is None:
            return None
        if isinstance(source, str):
            return graph.tensors[source]
        tensor = build.fill((), source.dtype, source.value)
        build.numbers[tensor] = source.value
        return tensor

    operator, operands = operation.operator, list(map(operand, operation.inputs))
    if in_place and isinstance(operator, Overwriting):
        results = as_tuple(lower_in_place(build, operator, list(filter(None, operands)), in_place.is_apart))
    else:
        results = as_tuple(operator.lower(build, *operands))
    renamed = {result: graph.tensors[name] for result, name in zip(results, operation.outputs, strict=True)}
    for result, declared in renamed.items():
        assert replace(result, name=declared.name) == declared, f"{operation.name} lowered to {result}"
    return [_renamed(node, renamed) for node in build.nodes]


def _renamed(node: Node, names: Mapping[Tensor, Tensor]) -> Node:
    if any(load.tensor in names for load in node.loads):
        node = node.transformed(lambda body: with_tensors(body, lambda tensor: names.get(tensor, tensor)))
    return replace(node, output=names.get(node.output, node.output))
