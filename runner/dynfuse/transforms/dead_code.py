"""Drops the operations whose results nobody asked for."""

from dataclasses import replace

from dynfuse.graph import Graph


def without_dead_code(graph: Graph) -> Graph:
    """Inputs and constants stay, used or not, since callers bind them."""
    operations = graph.operations_for([*graph.outputs, *graph.materialized])
    alive = {*graph.inputs, *graph.constants}.union(*(operation.outputs for operation in operations))
    tensors = {name: tensor for name, tensor in graph.tensors.items() if name in alive}
    return replace(graph, tensors=tensors, operations=tuple(operations))
