"""Choose the memory order of auxiliary tensors.

Some anchors set their result's order, as a contraction does, which writes its columns innermost. Whatever is
computed from that result keeps its order, whatever the order of its axes in the spec. That is how NCHW
networks run channels-last inside. Constants keep the spec's order, since they are written once and read in
every run.
"""

from dataclasses import replace

from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import Load
from dynfuse.ir.index import as_index, substitute
from dynfuse.ir.nodes import Map, Node, Reduce, axes, axis_names


class MemoryOrders:
    """Sees each node in order."""

    def __init__(self, lowered: NodeGraph) -> None:
        self._lowered = lowered
        self._ordered_by_anchor: set[str] = set()

    def reduced_in_order(self, node: Node) -> Node:
        """A reduction with its reduced axes in the order of memory too."""
        leads = [load for load in node.loads if load.tensor.name in self._ordered_by_anchor]
        if not isinstance(node, Reduce) or not leads:
            return node
        order = _axes_by_stride(max(leads, key=lambda load: load.tensor.size), node.extents, "r")
        extents = tuple(node.extents[axis] for axis in order)
        values = {f"r{axis}": index for axis, index in zip(order, axes(extents, "r"), strict=True)}
        return replace(node, body=substitute(node.body, values), extents=extents)

    def reorder(self, node: Node) -> tuple[Node, Map] | None:
        """The node with its axes in a better order, and a view of that as the original tensor."""
        output = node.output
        if node.sets_memory_order and self._lowered.origins[output.name].stage is Stage.RUN:
            self._ordered_by_anchor.add(output.name)
        leads = [load for load in node.loads if load.tensor.name in self._ordered_by_anchor]
        if not node.takes_any_memory_order or not leads or output.name in self._lowered.stored:
            return None
        self._ordered_by_anchor.add(output.name)
        order = _axes_by_stride(max(leads, key=lambda load: load.tensor.size), output.shape, "i")
        if order == sorted(order):
            return None
        stored = replace(output, shape=tuple(output.shape[axis] for axis in order), memory_order=tuple(order))
        values = {f"i{axis}": index for axis, index in zip(order, axes(stored.shape), strict=True)}
        reordered = replace(node.transformed(lambda body: substitute(body, values)), output=stored)
        return reordered, Map(output, stored.at([axes(output.shape)[axis] for axis in order]))


def _axes_by_stride(load: Load, shape: Shape, prefix: str) -> list[int]:
    """The axes from the slowest in `load` to the fastest. Those it ignores keep their place."""
    origin = dict.fromkeys(load.offset.variables, as_index(0))
    start = substitute(load.offset, origin)
    strides = {}
    for axis, name in enumerate(axis_names(len(shape), prefix)):
        if name in origin:
            # An upsampled axis stands still between neighbours, and a grouped one jumps between its groups.
            first, mean = (
                abs((substitute(load.offset, origin | {name: as_index(steps)}) - start).constant) / steps
                for steps in (1, shape[axis] - 1)
            )
            strides[axis] = min(first, mean) if first else mean
    moved = iter(sorted(strides, key=lambda axis: -strides[axis]))
    return [next(moved) if axis in strides else axis for axis in range(len(shape))]
