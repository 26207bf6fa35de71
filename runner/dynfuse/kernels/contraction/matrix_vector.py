"""A product with very few rows or columns is bound by memory, so it runs as a row reduction."""

from dataclasses import replace

from dynfuse.fusion.groups import COLUMN, ROW, Group, Reduction, anchor_result
from dynfuse.ir.index import substitute, unflatten, variable
from dynfuse.ir.nodes import Combiner, Contraction

_FEW = 4


def is_matrix_vector(node: Contraction) -> bool:
    return min(node.output.shape[1:]) <= _FEW and node.depth > 1


def as_row_group(group: Group) -> Group:
    node = group.anchor
    assert isinstance(node, Contraction)
    values = dict(
        zip(("i0", "i1", "i2"), unflatten(variable(ROW, group.rows), node.output.shape), strict=True)
    )
    body = substitute(node.left * node.right, values | {"r0": variable(COLUMN, node.depth)})
    reduction = Reduction(anchor_result(node.output.dtype), Combiner.SUM, body)
    return replace(group, anchor=None, columns=node.depth, reductions=(reduction,))
