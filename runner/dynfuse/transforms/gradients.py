"""Differentiates a graph again, once the attention that it writes out in parts has been recognised."""

from dataclasses import replace

from dynfuse.graph import Graph, GraphBuilder
from dynfuse.ops.gradients import Grad
from dynfuse.transforms.attention import with_differentiable_attention_recognised
from dynfuse.transforms.dead_code import without_dead_code


def with_attention_differentiated_whole(graph: Graph) -> Graph:
    """A `grad` reads each tensor that it is asked about, so no match swallows one of those."""
    if not graph.grads:
        return graph
    grads = {name: grad for grad in graph.grads for name in grad.outputs}
    graph = replace(graph, grads=())
    operations = (grads.get(each.outputs[0], each) for each in graph.operations)
    unique = {each.outputs: each for each in operations}
    unexpanded = without_dead_code(replace(graph, operations=tuple(unique.values())))
    recognised = with_differentiable_attention_recognised(unexpanded)
    if recognised is unexpanded:
        return graph
    # The old parts keep their names, so that no new tensor is mistaken for one of the reference's.
    builder, known = GraphBuilder(), {**graph.tensors, **recognised.tensors}
    builder.tensors = {name: tensor for name, tensor in known.items() if name not in grads}
    for each in recognised.operations:
        if not isinstance(each.operator, Grad):
            builder.operations.append(each)
            continue
        start = len(builder.operations)
        builder.add_operation(each.name, each.operator, each.reads, each.outputs, each.stage, each.location)
        # Plans name only the operations of the graph as it was given.
        builder.operations[start:] = [replace(part, name=each.name) for part in builder.operations[start:]]
    return replace(recognised, tensors=builder.tensors, operations=tuple(builder.operations))
