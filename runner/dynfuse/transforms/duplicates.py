"""Computes each common subexpression once."""

from collections.abc import Hashable
from dataclasses import replace

from dynfuse.graph import Graph, Operation
from dynfuse.transforms.dead_code import without_dead_code
from dynfuse.transforms.editor import absorbing


def without_duplicates(graph: Graph) -> Graph:
    stored = graph.materialized.union(graph.outputs)
    originals: dict[str, str] = {}
    #: An operation, then those that repeat it.
    groups: list[list[Operation]] = []
    by_work: dict[Hashable, list[Operation]] = {}
    for written in graph.operations:
        inputs = tuple(
            originals.get(each, each) if isinstance(each, str) else each for each in written.inputs
        )
        operation = replace(written, inputs=inputs)
        # Compared as text, which tells -0.0 from 0.0 and makes NaN equal to itself.
        work = repr(operation.operator), repr(inputs), operation.stage
        if work in by_work and stored.isdisjoint(operation.outputs):
            originals.update(zip(operation.outputs, by_work[work][0].outputs, strict=True))
            by_work[work].append(operation)
        else:
            groups.append([operation])
            by_work.setdefault(work, groups[-1])
    operations = tuple(absorbing(first, repeats) for first, *repeats in groups)
    return without_dead_code(replace(graph, operations=operations))
