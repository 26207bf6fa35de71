"""Inline views, so that they cost index arithmetic and no memory."""

from collections.abc import Mapping
from dataclasses import replace

from dynfuse.fusion.lower.memory_order import MemoryOrders
from dynfuse.fusion.lower.repeats import without_repeats
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.inlining import with_maps
from dynfuse.graph.model import Stage
from dynfuse.ir.bounded import typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import (
    Apply,
    Constant,
    IndexValue,
    Load,
    Tensor,
    loads,
    plain_load,
    statement_count,
)
from dynfuse.ir.index import flatten
from dynfuse.ir.nodes import Map, Node, axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.quantized import Dequantized

#: Stacked views may never simplify. One with more index arithmetic than this is stored instead.
_MOST_STATEMENTS = 40


def inline_views(lowered: NodeGraph) -> NodeGraph:
    views: dict[Tensor, Map] = {}
    nodes: dict[str, Node] = {}
    absorbed: dict[str, tuple[str, ...]] = {}
    origins, distinct = dict(lowered.origins), set[str]()
    lowered = replace(lowered, origins=origins)
    orders = MemoryOrders(lowered)
    pending = list(lowered.nodes.values())[::-1]
    while pending:
        node = pending.pop()
        name = node.output.name
        read = dict.fromkeys(load.tensor.name for load in node.loads if load.tensor in views)
        # The view of a tensor in another memory order is no operator's work.
        absorbed[name] = absorbed.get(name, ()) + tuple(
            each for each in read if not nodes[each].output.memory_order
        )
        if read:
            node = with_maps(node, views)
        if not (isinstance(node, Map) and _is_view(node)) and (parts := without_repeats(node, distinct)):
            added = [each.output.name for each in parts[:-1]]
            distinct.update(added)
            origins.update(dict.fromkeys(added, origins[name]))
            absorbed[added[0]] = absorbed.pop(name)
            pending += reversed(parts)
            continue
        node = orders.reduced_in_order(node)
        if isinstance(node, Map) and _is_view(node) and not _interleaves_for_crop(node, lowered):
            # Reading through an output would have its source stored a second time.
            is_kept = name in lowered.barriers or (
                name in lowered.stored and (_renames(node, nodes) or _is_only_use(node, lowered))
            )
            is_kept |= origins[name].stage is Stage.PREPARE and _widens_a_bias(node)
            views.update({} if is_kept else {node.output: node})
        elif reordered := orders.reorder(node):
            node, view = reordered
            views[view.output] = view
        nodes[name] = node
    return replace(lowered, nodes=nodes, absorbed=absorbed).without_dead_nodes()


def _interleaves_for_crop(view: Map, lowered: NodeGraph) -> bool:
    """Whether it interleaves a product's result for a crop. One index for both has no inverse."""
    load, size = view.body, view.output.size
    source = lowered.nodes.get(load.tensor.name) if isinstance(load, Load) else None
    if not (source and source.sets_memory_order and source.output.size == size):
        return False
    is_split = any(view.loads[0].offset.stride(name) is None for name in view.body.variables)
    readers = (lowered.nodes[name] for name in lowered.readers[view.output.name])
    return is_split and any(
        only_moves(each) and 1 / 2 < typical(each.output.size) / typical(size) < 1 for each in readers
    )


def _renames(view: Map, nodes: Mapping[str, Node]) -> bool:
    """Whether it has the very bytes of a result whose node sets its memory order."""
    load, output = view.body, view.output
    return (
        isinstance(load, Load)
        and load.tensor.name in nodes
        and nodes[load.tensor.name].sets_memory_order
        and (load.tensor.size, load.tensor.dtype) == (output.size, output.dtype)
        and load.offset is flatten(axes(output.shape), output.shape)
    )


def _is_only_use(view: Map, lowered: NodeGraph) -> bool:
    """Whether it has all of a result that nothing else reads, with the same innermost axis."""
    load, output = view.body, view.output
    return (
        isinstance(load, Load)
        and load.tensor.name in lowered.nodes
        and load.tensor.name not in lowered.stored
        and [*lowered.readers[load.tensor.name]] == [output.name]
        and (load.tensor.size, load.tensor.dtype) == (output.size, output.dtype)
        and load.offset.stride(f"i{len(output.shape) - 1}") == 1
    )


def only_moves(node: Node) -> bool:
    """Whether it is a view with no arithmetic."""
    return isinstance(node, Map) and _is_view(node) and not _only_widens(node)


def _is_view(node: Map) -> bool:
    """Whether a node only moves data. Gathers and concatenations cost more, and count as other maps do."""
    if isinstance(node.body, Constant | IndexValue) or _only_widens(node):
        return True
    load = plain_load(node.body, any_fill=True)
    if load is None or len(node.loads) > 1 or statement_count(*load.indices, load.mask) > _MOST_STATEMENTS:
        return False
    rounds = node.output.dtype.is_half and node.output.dtype is not load.tensor.dtype
    return not rounds


def _widens_a_bias(node: Map) -> bool:
    """Whether it dequantises a vector of i32, whose values take no more memory than its codes."""
    match node.body, node.output.shape:
        case Dequantized(Load(dtype=DType.I32)), (_,):
            return True
    return False


def _only_widens(node: Map) -> bool:
    """Whether it is a view of quantised weights, perhaps padded. Stored, they would no longer be packed."""
    value = node.body
    while isinstance(value, Apply) and value.primitive is Primitive.SELECT:
        condition, value, fill = value.operands
        if loads(condition) or not isinstance(fill, Constant):
            return False
    if not isinstance(value, Dequantized) or (
        node.output.dtype.is_half and node.output.dtype is not value.stored
    ):
        return False
    addresses = [(*load.indices, load.mask) for load in node.loads]
    return all(not loads(*each) and statement_count(*each) <= _MOST_STATEMENTS for each in addresses)
