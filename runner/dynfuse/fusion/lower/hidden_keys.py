"""Let attention skip the last keys where a constant mask hides them, as an exported causal mask does.

The prepare stage finds each query's last visible key. Exporters hide a key by adding its type's lowest
number, so that counts as hiding it too, unless the query's other keys are masked half as far.

A mask that is constant but for run-time sizes is searched in each run, once for all the layers that share it.
"""

import math
from dataclasses import replace
from functools import partial

from dynfuse.fusion.lower.editor import NodeEditor
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.graph.model import Graph
from dynfuse.ir.anchors import RAW_SCORE, Attention
from dynfuse.ir.bounded import typical
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Apply, Expr, constant, index_value, loads, may_fault, run_time_sizes, select
from dynfuse.ir.index import Indices, substitute
from dynfuse.ir.nodes import Combiner, axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import walk

#: Shorter sequences have too few tiles to skip.
_SHORTEST = 256
_LOWEST = {DType.F16: -65504.0}
_LOWEST_OF_WIDER = -3.38e38


def with_key_limits(lowered: NodeGraph, graph: Graph) -> NodeGraph:
    editor = NodeEditor(lowered, graph)
    constants, fixed = editor.constants, _fixed_by_sizes(lowered, editor.constants)
    for name, node in lowered.nodes.items():
        if (
            isinstance(node, Attention)
            and name not in constants
            and not node.may_skip_loads
            and node.factors.beta >= 1
            and min(typical(node.output.shape[1]), typical(node.keys)) >= _SHORTEST
            and (mask := _additive_mask(node.score)) is not None
            and all(load.tensor.name in fixed for load in loads(mask))
            and "r0" in mask.variables
            and not may_fault(mask)
        ):
            build, lengths = editor.builder(node), (node.output.shape[1], node.keys)
            is_prepared = not run_time_sizes(mask, *lengths) and all(
                load.tensor.name in constants for load in loads(mask)
            )
            search = partial(_key_limit, build, node, mask)
            if is_prepared:
                editor.put(replace(node, key_limit=search()))
            elif "i0" not in mask.variables:  # Searching each head's would cost about what it saves.
                editor.put(replace(node, key_limit=build.once((mask, lengths, node.operand_dtype), search)))
            editor.insert(build.nodes, node, is_prepared)
    return editor.finish()


def _fixed_by_sizes(lowered: NodeGraph, constants: set[str]) -> set[str]:
    """The constants, and what would be prepared from them if the run-time sizes were plain."""
    fixed = set(constants)
    for name, node in lowered.nodes.items():
        if fixed.issuperset(node.inputs) and (
            not constants.issuperset(node.inputs) or run_time_sizes(node.output.size, *node.expressions)
        ):
            fixed.add(name)
    return fixed


def _additive_mask(score: Expr) -> Expr | None:
    """What the score's last step adds, if that is its only mask. A fill counts as added."""

    def is_score(term: Expr) -> bool:
        return RAW_SCORE in walk([term])

    if not isinstance(score, Apply) or score.primitive not in (Primitive.ADD, Primitive.SELECT):
        return None
    *condition, left, right = score.operands
    unmasked, mask = (left, right) if is_score(left) else (right, left)
    if unmasked.variables or loads(unmasked) or any(map(is_score, (*condition, mask))):
        return None
    zero = constant(0, mask.dtype)
    return select(condition[0], *((zero, mask) if unmasked is left else (mask, zero))) if condition else mask


def _key_limit(build: NodeBuilder, node: Attention, mask: Expr) -> Expr:
    heads, queries, _ = node.output.shape
    shape = heads if "i0" in mask.variables else 1, queries
    lowest = _LOWEST.get(node.operand_dtype, _LOWEST_OF_WIDER)

    def mask_at(at: Indices, key: Indices) -> Expr:
        return substitute(mask, {"i0": at[0], "i1": at[1], "r0": key[0]})

    def end(at: Indices, key: Indices) -> Expr:
        return select(mask_at(at, key) <= lowest, 0, index_value(key[0] + 1, DType.I32))

    ends = build.reduce(Combiner.MAX, shape, (node.keys,), DType.I32, end)
    least_masked = build.reduce(Combiner.MAX, shape, (node.keys,), DType.F32, mask_at)

    def limit(at: Indices) -> Expr:
        highest = least_masked.at(at)
        return select((highest > lowest / 2) & (highest < math.inf), ends.at(at), node.keys)

    limits = build.scan(Combiner.MAX, build.map(shape, DType.I32, limit), 1, False, False)
    return limits.broadcast_at(axes((heads, queries)))
