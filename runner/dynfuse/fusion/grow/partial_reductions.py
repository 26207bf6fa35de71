"""Split a reduction that is too long for an anchor's epilogue, so that the anchor's result is never stored.

The epilogue reduces each run of columns, and a small kernel combines the runs in a fixed order.
"""

from dataclasses import replace

from dynfuse.fusion.grow.partition import Partition, ReducibleColumns
from dynfuse.fusion.grow.placement import Member
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.inlining import Inliner
from dynfuse.ir.bounded import is_multiple
from dynfuse.ir.expr import Tensor
from dynfuse.ir.index import substitute, unflatten, variable
from dynfuse.ir.nodes import Anchor, Reduce, axes, axis_names


def with_partial_reductions(
    lowered: NodeGraph, partition: Partition, reducible: ReducibleColumns
) -> NodeGraph:
    """The same object if nothing is split."""
    editor = None
    for domain in partition.domains:
        readers = {each for name in domain.members for each in lowered.readers[name]} - domain.members.keys()
        is_kept = not lowered.stored.isdisjoint(domain.members)
        if not isinstance(domain.seed, Anchor) or domain.columns != 1 or is_kept or len(readers) != 1:
            continue
        node = lowered.nodes[readers.pop()]
        if not isinstance(node, Reduce):
            continue
        if columns := next((each for each in reducible(domain.seed) if is_multiple(node.terms, each)), 0):
            partial, whole = _split(node, columns)
            if columns != node.terms and isinstance(domain.in_rows_of(columns).place(partial), Member):
                editor = editor or Inliner(lowered)
                editor.put(whole, [], [partial])
    return editor.finish() if editor else lowered


def _split(node: Reduce, columns: int) -> tuple[Reduce, Reduce]:
    output, runs = node.output, node.terms // columns
    shape = (*output.shape, runs)
    partials = Tensor(f"{output.name}#runs", shape, node.body.dtype, made_for=output.made_for or output.name)
    term = axes(shape)[-1] * columns + variable("r0", columns)
    at = dict(zip(axis_names(len(node.extents), "r"), unflatten(term, node.extents), strict=True))
    partial = replace(node, output=partials, body=substitute(node.body, at), extents=(columns,))
    return partial, replace(
        node, body=partials.at([*axes(output.shape), variable("r0", runs)]), extents=(runs,)
    )
