"""Gives the epilogue of an integer product its fused multiply-adds.

Such an epilogue takes as long as the product, and each instruction counts. The scaled sum has no one rounded
value to keep, since its scales have already moved. Any other sum keeps its roundings.
"""

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Apply, Expr, apply
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.quantized import Dequantized
from dynfuse.ir.terms import Term, rewrite, walk


def with_multiply_adds(group: Group) -> Group:
    anchor = group.anchor
    if not (anchor and anchor.multiplies_codes and anchor.output.dtype is DType.I32):
        return group
    result = anchor_result(DType.I32)

    def is_scaled_sum(term: Expr) -> bool:
        """With or without its bias."""
        match term:
            case Apply(Primitive.MUL | Primitive.FMA, DType.F32, (Apply(Primitive.CONVERT, _, (total,)), *_)):
                return total.dtype is DType.I32 and result in walk([total])
        return False

    def fused(term: Term) -> Term:
        if not (isinstance(term, Apply) and term.primitive is Primitive.ADD):
            return term
        for one, other in (term.operands, term.operands[::-1]):
            match one, other:
                case Apply(Primitive.MUL, _, factors), _ if is_scaled_sum(one):
                    return apply(Primitive.FMA, *factors, other)
                case _, Dequantized(stored=DType.F32, offset=None) as residual if is_scaled_sum(one):
                    return Dequantized(residual.code, residual.zero, residual.scale, DType.F32, one)
        return term

    return group.transformed(lambda body: rewrite(body, fused))
