"""Choose the memory order of auxiliary tensors.

A tensor keeps the order of what it is computed from, whatever the order of its axes in the spec. That may be
a transposed view of an input, or the result of a contraction, which writes its columns innermost. That is how
NCHW networks run channels-last inside. Constants keep the spec's order, since they are written once and read
in every run.
"""

import math
from dataclasses import replace

from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.graph.model import Stage
from dynfuse.ir.bounded import typical
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import Load, looks_up
from dynfuse.ir.index import as_index, substitute
from dynfuse.ir.nodes import Map, Node, Reduce, axes, axis_names


class MemoryOrders:
    """Sees each node in order."""

    def __init__(self, lowered: NodeGraph) -> None:
        self._lowered = lowered
        self._ordered_by_anchor: set[str] = set()

    def reduced_in_order(self, node: Node) -> Node:
        """A reduction with its reduced axes in the order of memory too."""
        if not isinstance(node, Reduce) or not (lead := self._lead(node)):
            return node
        order = axes_by_stride(lead, node.extents, "r")
        extents = tuple(node.extents[axis] for axis in order)
        values = {f"r{axis}": index for axis, index in zip(order, axes(extents, "r"), strict=True)}
        return replace(node, body=substitute(node.body, values), extents=extents)

    def reorder(self, node: Node) -> tuple[Node, Map] | None:
        """The node with its axes in a better order, and a view of that as the original tensor."""
        output = node.output
        if node.sets_memory_order and self._lowered.origins[output.name].stage is Stage.RUN:
            self._ordered_by_anchor.add(output.name)
        if not node.takes_any_memory_order or output.name in self._lowered.stored:
            return None
        if not (lead := self._lead(node)):
            return None
        if lead.tensor.name in self._ordered_by_anchor:
            self._ordered_by_anchor.add(output.name)
        order = axes_by_stride(lead, output.shape, "i")
        if order == sorted(order):
            return None
        stored = replace(output, shape=tuple(output.shape[axis] for axis in order), memory_order=tuple(order))
        values = {f"i{axis}": index for axis, index in zip(order, axes(stored.shape), strict=True)}
        reordered = replace(node.transformed(lambda body: substitute(body, values)), output=stored)
        return reordered, Map(output, stored.at([axes(output.shape)[axis] for axis in order]))

    def _lead(self, node: Node) -> Load | None:
        """The load whose order a node follows. An anchor's result comes first, as it can have no other."""
        if self._lowered.origins[node.output.name].stage is not Stage.RUN:
            return None
        anchored = [load for load in node.loads if load.tensor.name in self._ordered_by_anchor]
        if anchored:
            return max(anchored, key=lambda load: typical(load.tensor.size))
        lead = widest_load(node)
        return None if lead and not lead.tensor.memory_order and self._is_table(node) else lead

    def _is_table(self, node: Node) -> bool:
        """Whether a much larger map reads it many times over, so that the reader's order matters more."""
        readers = (self._lowered.nodes[name] for name in self._lowered.readers[node.output.name])
        return isinstance(node, Map) and any(
            isinstance(each, Map) and typical(each.output.size) > 4 * typical(node.output.size)
            for each in readers
        )


def widest_load(node: Node) -> Load | None:
    """The largest of the loads that move along the most of a node's result, unlike a weight or a bias."""
    extents = dict(zip(axis_names(len(node.output.shape)), node.output.shape, strict=True))

    def reach(load: Load) -> tuple[int, int]:
        return typical(math.prod(extents.get(name, 1) for name in load.offset.variables)), typical(
            load.tensor.size
        )

    widest = max(node.loads, key=reach, default=None)
    return None if widest is None or looks_up(widest.offset) else widest


def axes_by_stride(load: Load, shape: Shape, prefix: str) -> list[int]:
    """The axes from the slowest in `load` to the fastest. Those it ignores keep their place."""
    origin = dict.fromkeys(load.offset.variables, as_index(0))
    start = substitute(load.offset, origin)
    strides = {}
    for axis, name in enumerate(axis_names(len(shape), prefix)):
        gathered = [
            weight for atom, weight in load.offset.summands if name in atom.variables and looks_up(atom)
        ]
        if gathered:
            strides[axis] = float(abs(typical(gathered[0])))
        elif name in origin:
            # An upsampled axis stands still between neighbours, and a grouped one jumps between its groups.
            first, mean = (
                abs(typical((substitute(load.offset, origin | {name: as_index(steps)}) - start).constant))
                / max(typical(steps), 1)
                for steps in (1, shape[axis] - 1)
            )
            strides[axis] = min(first, mean) if first else mean
    moved = iter(sorted(strides, key=lambda axis: -strides[axis]))
    return [next(moved) if axis in strides else axis for axis in range(len(shape))]
