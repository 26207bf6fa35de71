"""Transposes quantised weights in the prepare stage, if a product would read their codes down columns.

The fast kernels stream rows of codes along the summed axis. The codes and their scales stay as they are.
"""

from collections.abc import Container
from dataclasses import replace

from dynfuse.fusion.lower.editor import NodeEditor
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.graph.model import Graph
from dynfuse.ir.anchors import Contraction
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.codes import sharing_terms
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import Expr, IndexValue, Load, loads, may_fault, run_time_sizes
from dynfuse.ir.index import Indices, flatten, substitute, variable
from dynfuse.ir.nibbles import packed_nibbles
from dynfuse.ir.quantized import NIBBLES, Dequantized, Nibble, nibble_at
from dynfuse.ir.terms import Term, rewrite

#: The lengths of the groups that are worth the transpose. Shorter ones don't fill a kernel's load.
_GROUPS = (1024, 512, 256, 128, 64, 32, 16)


def with_codes_in_rows(lowered: NodeGraph, graph: Graph) -> NodeGraph:
    editor = NodeEditor(lowered, graph)
    made: dict[Expr, Expr] = {}
    for name, node in lowered.nodes.items():
        if isinstance(node, Contraction) and name not in editor.constants:
            build = editor.builder(node)
            for weights, unit in ((node.a, 1), (node.b, 2)):
                if weights not in made and _lies_in_columns(weights, f"i{unit}", editor.constants):
                    batches = node.output.shape[0] if "i0" in weights.variables else 1
                    made[weights] = _in_rows(build, weights, (batches, node.output.shape[unit], node.k), unit)
            editor.insert(build.nodes, node, is_prepared=True)
            editor.put(replace(node, a=made.get(node.a, node.a), b=made.get(node.b, node.b)))
    return editor.finish()


def _lies_in_columns(weights: Expr, unit: str, constants: Container[str]) -> bool:
    match weights:
        case Dequantized(Load() as code):
            position = code.offset
        case Dequantized(Nibble(Load() as word, IndexValue(slot))):
            position = word.offset * NIBBLES + slot
        case _:
            return False
    is_fixed = all(load.tensor.name in constants for load in loads(weights)) and not may_fault(weights)
    return is_fixed and position.stride(unit) == 1 and position.stride("r0") != 1


def _in_rows(build: NodeBuilder, weights: Expr, shape: Shape, unit: int) -> Expr:
    """`shape` is batches by rows by K. The weights stay as they are unless their groups lie along K."""
    assert isinstance(weights, Dequantized)
    if run_time_sizes(weights, *shape) or shape[-1] % _GROUPS[-1]:
        return weights
    names, (*outer, k) = ("i0", f"i{unit}", "r0"), shape
    *row, column = map(variable, names, shape)
    factors = [each for each in loads(weights) if each not in loads(weights.code) and "r0" in each.variables]
    groups = {factor: sharing_terms(factor, k, _GROUPS) for factor in factors}
    if not all(groups.values()):
        return weights

    def element(value: Expr, at: Indices, step: int = 1) -> Expr:
        return substitute(value, dict(zip(names, (*at[:-1], at[-1] * step), strict=True)))

    def moved(term: Term) -> Term:
        if term is weights.code and isinstance(term, Nibble):
            words = packed_nibbles(build, shape, lambda at: element(term, at))
            return nibble_at(words, flatten((*row, column), shape))
        if isinstance(term, Load) and (term is weights.code or term in groups):
            step = groups.get(term, 1)
            copy = build.map((*outer, k // step), term.tensor.dtype, lambda at: element(term, at, step))
            return copy.at((*row, column // step))
        return term

    return rewrite(weights, moved)
