"""Finds what release 0.1.0 stored in locks and tuning files, for kernels that have changed since."""

from dataclasses import replace

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.expr import Apply, Load
from dynfuse.ir.nodes import NO_FACTORS, RAW_SCORE, Attention, Contraction
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import Term, rewrite


def as_released(group: Group) -> Group:
    """The group that 0.1.0 made of the same operators. Its key is the one that was stored."""
    anchor = group.anchor
    if isinstance(anchor, Attention):
        return replace(group, anchor=_with_one_scale(anchor))
    if anchor is None:
        return group
    total = anchor_result(anchor.output.dtype)
    dtype = anchor.operand_dtype if isinstance(anchor, Contraction) else anchor.loads[-1].tensor.dtype

    def as_bias(term: Term) -> Term:
        """A batch norm's factor was in the weights, and its offset had their dtype."""
        match term:
            case Apply(Primitive.FMA, _, (value, Load(), Load() as offset)) if value is total:
                return total + replace(offset.tensor, dtype=dtype).at(offset.indices)
        return term

    return group.transformed(lambda body: rewrite(body, as_bias))


def _with_one_scale(node: Attention) -> Attention:
    """Every factor was applied to the scores."""
    query, key, beta = node.factors
    if node.score is not RAW_SCORE and beta != 1:
        node, beta = replace(node, score=node.score * beta), 1
    return replace(node, scale=node.scale * beta * query * key, factors=NO_FACTORS)
