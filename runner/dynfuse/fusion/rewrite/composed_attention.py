"""The operators that stand for attention that was written in parts, and give the same answers as those."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, select
from dynfuse.ir.index import Indices
from dynfuse.ir.nodes import AttentionFactors, Combiner
from dynfuse.ops.attention import Attention
from dynfuse.ops.base import Result
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.logic import IsNan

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

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Result:
        return Result((*q.shape[:-1], v.shape[-1]), q.dtype)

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

    def reference(self, q: Array, k: Array, v: Array, *masks: Array) -> Array:
        unguarded = super().reference(q, k, v, *masks)
        return np.where(np.isnan(unguarded), (0 * v).sum(-2, keepdims=True), unguarded)

    def lower(self, build: NodeBuilder, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Tensor:
        *heads, keys, value_dim = v.shape
        unweighted = build.reduce(
            Combiner.SUM,
            (*heads, 1, value_dim),
            (keys,),
            DType.F32,
            lambda at, key: v.at((*at[:-2], *key, at[-1])) * 0,
        )
        unguarded = super().lower(build, q, k, v, *masks)

        def guarded(at: Indices) -> Expr:
            value = unguarded.at(at)
            return select(IsNan().element(value), unweighted.broadcast_at(at), value)

        return build.map(unguarded.shape, unguarded.dtype, guarded)
