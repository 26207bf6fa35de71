"""Let attention read gathered keys and values where they are, as it must to read a paged cache.

Causal attention skips keys, and so could miss a bad index. The indices are therefore checked apart, by a map
that stores them as a page table. All the gathers with the same indices share that table.
"""

from functools import partial

from dynfuse.fusion.lower.editor import NodeEditor
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.inlining import with_maps
from dynfuse.graph.model import Graph
from dynfuse.ir.anchors import Attention
from dynfuse.ir.bounded import highest
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Checked, Expr, Load, Lookup, Tensor, cast, loads, lookup, may_fault, swapped
from dynfuse.ir.index import Indices, substitute
from dynfuse.ir.nodes import Map, Node, axes, axis_names
from dynfuse.ir.terms import rewrite


def with_pages_read_in_place(lowered: NodeGraph, graph: Graph) -> NodeGraph:
    editor = NodeEditor(lowered, graph)
    gathers: dict[Tensor, Map] = {}
    for name, node in lowered.nodes.items():
        if read := dict.fromkeys(load.tensor.name for load in node.loads if load.tensor in gathers):
            editor.put(node := with_maps(node, gathers))
            editor.absorbed[name] += tuple(read)
        if isinstance(node, Map) and (found := _gathered(node)) and _only_feeds_attention(node, lowered):
            load, page = found
            number = cast(page.value, DType.I32) if highest(page.extent) <= DType.I32.highest else page.value
            entry, shape, at = _table_entry(node, swapped(node.body, load, number))
            build = editor.builder(node)
            table = build.once((entry, shape), partial(_table, build, entry, shape))
            editor.insert(build.nodes, node)
            gathers[node.output] = Map(node.output, _from_page(load, page, table.at(at)))
            editor.put(gathers[node.output])
    return editor.finish()


def _table(build: NodeBuilder, entry: Expr, shape: Shape) -> Tensor:
    return build.add(Map(build.tensor(shape, entry.dtype), entry))


def _gathered(node: Map) -> tuple[Load, Lookup] | None:
    """The load of a gather along one axis, and its index from data."""
    if not (isinstance(node.body, Checked) and isinstance(load := node.body.value, Load)):
        return None
    pages = [atom for atom, _ in load.offset.summands if isinstance(atom, Lookup)]
    is_plain = len(pages) == 1 and load.tensor.dtype is node.output.dtype
    return (load, pages[0]) if is_plain and not may_fault(load) else None


def _only_feeds_attention(gather: Map, lowered: NodeGraph) -> bool:
    """Whether it is nothing but the keys or values of attention that skips some, with each head whole."""
    assert isinstance(gather.body, Checked)
    name, fault = gather.output.name, gather.body.fault

    def reads_whole_heads(reader: Node) -> bool:
        if not (isinstance(reader, Attention) and reader.may_skip_loads):
            return False
        own = [load for load in reader.loads if load.tensor == gather.output]
        places = (dict(zip(axis_names(len(load.indices)), load.indices, strict=True)) for load in own)
        return set(own) <= set(loads(reader.key, reader.value)) and all(
            substitute(fault, place).variables <= {"i0", "r0"} for place in places
        )

    readers = lowered.readers[name]
    return (
        name not in lowered.stored
        and all(lowered.origins[each].stage is lowered.origins[name].stage for each in readers)
        and all(reads_whole_heads(lowered.nodes[each]) for each in readers)
    )


def _table_entry(gather: Map, index: Expr) -> tuple[Expr, Shape, Indices]:
    """The index over only the axes that it depends on, their sizes, and which of the gather's they are."""
    names, whole = axis_names(len(gather.output.shape)), gather.output.shape
    kept = [axis for axis, name in enumerate(names) if name in index.variables]
    shape = tuple(whole[axis] for axis in kept)
    entry = substitute(index, {names[axis]: own for axis, own in zip(kept, axes(shape), strict=True)})
    return entry, shape, tuple(axes(whole)[axis] for axis in kept)


def _from_page(load: Expr, page: Lookup, number: Expr) -> Expr:
    return rewrite(load, lambda term: lookup(number, page.extent) if term is page else term)
