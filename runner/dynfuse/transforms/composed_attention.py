"""The operators that stand for attention that was written in parts, and give the same answers as those."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from dynfuse.ir.anchors import AttentionFactors
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor
from dynfuse.ops import as_tuple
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
    factors: AttentionFactors

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None) -> Result | tuple[Result, ...]:
        return self._results(q, v)

    def masks_and_offset(self, optional: Sequence[T | None]) -> tuple[list[T], T | None]:
        return [mask for mask in optional if mask is not None], None

    def extra_factors(self) -> AttentionFactors:
        return self.factors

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
    """With the softmax's NaN replaced by 0, whether a row is fully masked or has a score of NaN or inf.

    Such a row is NaN throughout, so its result is zeros times `v`: 0, or NaN where a column of `v` is not
    finite. That product can stand in for every NaN of the unguarded result, since the only others are in
    those same columns.
    """

    is_guarded = True

    def reference(self, q: Array, k: Array, v: Array, *masks: Array | None) -> Array | tuple[Array, ...]:
        unguarded, *lse = as_tuple(super().reference(q, k, v, *masks))
        guarded = np.where(np.isnan(unguarded), (0 * v).sum(-2, keepdims=True), unguarded)
        return (guarded, *lse) if lse else guarded
