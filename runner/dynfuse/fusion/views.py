"""Inline views, so that they cost index arithmetic and no memory."""

from dataclasses import replace

from dynfuse.fusion.layout import MemoryOrders
from dynfuse.fusion.program import Program
from dynfuse.ir.expr import (
    Constant,
    Expr,
    IndexValue,
    Load,
    masked,
    plain_load,
    replace_loads,
    statement_count,
)
from dynfuse.ir.index import substitute
from dynfuse.ir.nodes import Map, Node, axis_names

#: Stacked views may never simplify. One with more index arithmetic than this is stored instead.
_MOST_STATEMENTS = 40


def inline_views(program: Program) -> Program:
    views: dict[str, Map] = {}
    nodes: dict[str, Node] = {}
    origins = dict(program.origins)
    absorbed: dict[str, tuple[str, ...]] = {}
    orders = MemoryOrders(program)

    def read_through(load: Load) -> Expr:
        return _inlined(views[load.tensor.name], load) if load.tensor.name in views else load

    for name, node in program.nodes.items():
        read = dict.fromkeys(load.tensor.name for load in node.loads if load.tensor.name in views)
        absorbed[name] = tuple(read)
        if read:
            node = node.transformed(lambda body: replace_loads(body, read_through))
        if not _is_view(node) and (reordered := orders.reorder(node)):
            stored, node = reordered
            nodes[stored.output.name] = stored
            origins[stored.output.name], absorbed[stored.output.name] = origins[name], absorbed[name]
            absorbed[name] = ()
        nodes[name] = node
        if isinstance(node, Map) and _is_view(node) and name not in program.barriers:
            views[name] = node
    return replace(program, nodes=nodes, origins=origins, absorbed=absorbed).without_dead_nodes()


def _is_view(node: Node) -> bool:
    """Whether a node only moves data. Gathers and concatenations cost more, and count as other maps do."""
    if not isinstance(node, Map):
        return False
    if isinstance(node.body, Constant | IndexValue):
        return True
    load = plain_load(node.body, any_fill=True)
    if load is None or len(node.loads) > 1 or statement_count(*load.indices, load.mask) > _MOST_STATEMENTS:
        return False
    rounds = node.output.dtype.is_half and node.output.dtype is not load.tensor.dtype
    return not rounds


def _inlined(view: Map, load: Load) -> Expr:
    values = dict(zip(axis_names(len(load.indices)), load.indices, strict=True))
    return masked(substitute(view.body, values), load.mask)
