"""Unroll a short sum inside a long one, so that one kernel visits all pairs and stores none.

The squared distances between two sets of points are a sum over a few coordinates. As a map, they join the
group that reduces them, to a force or to the nearest centre.
"""

from dataclasses import replace

from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.inlining import MOST_STATEMENTS, Inliner
from dynfuse.ir.bounded import typical
from dynfuse.ir.expr import Load, non_negative, select, statement_count
from dynfuse.ir.index import as_index, substitute
from dynfuse.ir.nodes import Anchor, Map, Node, Reduce, axes, axis_names
from dynfuse.ir.sizes import is_symbolic
from dynfuse.ops.rules import replaced

#: Each becomes a reduction of its own.
_MOST_COMPONENTS = 8
#: The rows of a batch of products share no points, so each term is a gather. Tiles are faster for more.
_MOST_BATCHED_TERMS = 4


def unroll_pairwise(lowered: NodeGraph) -> NodeGraph:
    inner = _inner_sums(lowered)
    if not inner:
        return lowered
    inliner = Inliner(lowered)
    #: The unrolled sums, and the maps of them.
    pairwise: set[str] = set()
    for name, node in lowered.nodes.items():
        if name in inner and _unroll(inliner, node):
            pairwise.add(name)
        elif not pairwise.isdisjoint(node.inputs):
            if isinstance(node, Map):
                pairwise.add(name)
            elif isinstance(node, Reduce):
                _separate_components(inliner, node, pairwise)
    return inliner.finish()


def _inner_sums(lowered: NodeGraph) -> set[str]:
    """The short reductions and contractions whose results only matter to a further reduction."""
    reduced: set[str] = set()
    inner: set[str] = set()
    for name, node in reversed(list(lowered.nodes.items())):
        is_passed_on = name in reduced and name not in lowered.stored
        if is_passed_on and not is_symbolic(node.terms) and node.terms <= node.most_unrolled_terms:
            inner.add(name)
        if isinstance(node, Reduce) or (is_passed_on and isinstance(node, Map)):
            reduced.update(node.inputs)
    return inner


def _unroll(inliner: Inliner, node: Node) -> bool:
    """Only a sum that pairs elements up. One that reads each element once is a good kernel as it is."""
    count, output = node.terms, node.output
    pairs = typical(output.size * count)
    node, inlined = inliner.expanded(node, lambda source: typical(source.output.size) >= pairs)
    if any(typical(load.tensor.size) >= pairs for load in node.loads):
        return False
    is_batched = all("i0" in load.variables for load in node.loads)
    if isinstance(node, Anchor) and is_batched and count > _MOST_BATCHED_TERMS:
        return False
    # Nor can the pixels of a strided convolution be loaded as vectors.
    if isinstance(node, Anchor) and any(map(_skips_elements, node.loads)):
        return False
    if statement_count(*node.expressions) * count > MOST_STATEMENTS:
        return False
    inliner.put(Map(output, node.unrolled()), inlined)
    return True


def _skips_elements(load: Load) -> bool:
    return any(index.variables and index.alignment > 1 for index in load.indices[-1:])


def _separate_components(inliner: Inliner, node: Reduce, pairwise: set[str]) -> None:
    """A force's components share their distance. As sibling reductions, they compute it once."""
    output, iterations = node.output, typical(node.output.size * node.terms)
    expanded, inlined = inliner.expanded(node, lambda source: typical(source.output.size) >= iterations)
    shared = [load for load in expanded.loads if load.tensor.name in pairwise]
    for axis, (name, count) in enumerate(zip(axis_names(len(output.shape)), output.shape, strict=True)):
        is_short = not is_symbolic(count) and 1 < count <= _MOST_COMPONENTS
        if shared and is_short and all(name not in load.variables for load in shared):
            like = replace(output, shape=replaced(output.shape, axis, 1), dtype=output.dtype.computed)
            like = replace(like, made_for=output.made_for or output.name)
            parts = [
                replace(
                    expanded.transformed(lambda body: substitute(body, {name: as_index(component)})),  # noqa: B023
                    output=replace(like, name=f"{output.name}#component{component}"),
                )
                for component in range(count)
            ]
            at = axes(output.shape)
            body = parts[0].output.broadcast_at(at)
            for component, part in enumerate(parts[1:], 1):
                body = select(non_negative(at[axis] - component), part.output.broadcast_at(at), body)
            inliner.put(Map(output, body), inlined, parts)
            return
