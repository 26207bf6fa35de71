"""Widens a small batch of 8-bit floats once, ahead of its products with constant weights.

Such a product is bound by reading the weights, so 8-bit instructions would gain nothing. The skinny kernel
copies 16-bit vectors as they are, and the kernel that quantises them can store them so.
"""

from collections.abc import Container
from dataclasses import replace
from functools import partial

from dynfuse.fusion.lower.editor import NodeEditor
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.graph.model import Graph
from dynfuse.ir.anchors import Contraction
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.expr import Expr, cast, loads, run_time_sizes
from dynfuse.ir.index import substitute, variable
from dynfuse.ir.skinny import LARGEST_BATCH, MOST_VECTORS


def with_vectors_widened(lowered: NodeGraph, graph: Graph) -> NodeGraph:
    """For a device with tensor cores."""
    editor = NodeEditor(lowered, graph)
    constants = editor.constants
    for name, node in lowered.nodes.items():
        if isinstance(node, Contraction) and name not in constants and _is_small_batch(node, constants):
            build = editor.builder(node)
            editor.put(
                replace(node, a=build.once((node.a, node.operand_dtype), partial(_widened, build, node)))
            )
            editor.insert(build.nodes, node)
    return editor.finish()


def _is_small_batch(node: Contraction, constants: Container[str]) -> bool:
    batches, m, n = node.output.shape
    if run_time_sizes(batches, m, n, node.k) or node.m_axes or node.k_axes or not node.operand_dtype.is_half:
        return False
    has_weights = all(load.tensor.name in constants for load in loads(node.b))
    is_small = batches == 1 and MOST_VECTORS < m <= LARGEST_BATCH and m < n
    return is_small and has_weights and node.codes is not None and node.codes[0].format.is_float


def _widened(build: NodeBuilder, node: Contraction) -> Expr:
    shape, dtype = (node.output.shape[1], node.k), node.operand_dtype
    copy = build.map(shape, dtype, lambda at: cast(substitute(node.a, {"i1": at[0], "r0": at[1]}), dtype))
    return copy.at([variable("i1", shape[0]), variable("r0", shape[1])])
