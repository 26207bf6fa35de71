"""The operators that stand for attention that was written in parts, and give the same answers as those."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor
from dynfuse.ops.attention import Attention
from dynfuse.ops.base import Result
from dynfuse.ops.elementwise import Elementwise

T = TypeVar("T")


class Step(NamedTuple):
    """An operator between the first product and the softmax."""

    operator: Elementwise
    #: Which of its operands the scores are.
    position: int

    def operands(self, scores: T, masks: Iterator[T]) -> list[T]:
        operands = list(islice(masks, len(self.operator.operands) - 1))
        operands.insert(self.position, scores)
        return operands


class ComposedAttention(Attention):
    """At any rank, and with softmax's NaN for a fully masked row. The masks are the steps' other operands."""

    masked_row_value = math.nan

    steps: tuple[Step, ...] = ()

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Result:
        return Result((*q.shape[:-1], v.shape[-1]), q.dtype)

    def mask_scores(self, scores: Array, masks: Sequence[Array]) -> Array:
        unused = iter(masks)
        for step in self.steps:
            scores = step.operator.reference(*step.operands(scores, unused))
        return scores

    def mask_score(self, score: Expr, masks: Sequence[Expr]) -> Expr:
        unused = iter(masks)
        for step in self.steps:
            score = step.operator.element(*step.operands(score, unused))
        return score


class GuardedAttention(ComposedAttention):
    """With the NaN of a fully masked row replaced by 0."""

    masked_row_value = 0.0
