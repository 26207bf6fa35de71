"""The fusion passes, in order."""

from dynfuse.fusion.assembly import assemble
from dynfuse.fusion.attribution import with_operations
from dynfuse.fusion.groups import Group
from dynfuse.fusion.growth import partition
from dynfuse.fusion.lowering import lower
from dynfuse.fusion.prologues import inline_prologues
from dynfuse.fusion.rewrite import rewrite_graph, without_dead_code
from dynfuse.fusion.views import inline_views
from dynfuse.graph.model import Graph
from dynfuse.target import Target

#: Arguments that a kernel family may add: partial sums, counters, fault flags, packed constants.
_RESERVED_ARGUMENTS = 16


def fuse_graph(graph: Graph, target: Target, fuse: bool) -> list[Group]:
    """Groups in an order that they can run in. Without `fuse`, no group spans two operations."""
    graph = rewrite_graph(graph) if fuse else without_dead_code(graph)
    lowered = inline_views(lower(graph, target, fuse))
    max_tensors = target.max_arguments - _RESERVED_ARGUMENTS
    groups = assemble(lowered, partition(lowered, fuse, max_tensors))
    return with_operations(lowered, inline_prologues(lowered, groups, max_tensors))
