"""Attention's backward pass"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from dynfuse.ir import anchors
from dynfuse.ir.bounded import typical
from dynfuse.ir.builder import NodeBuilder, OperandBody
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, constant, index_value, masked, non_negative, select
from dynfuse.ir.index import Index, Indices, flatten, unflatten
from dynfuse.ir.nodes import Combiner, axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import maximum
from dynfuse.ops.attention import (
    AttentionOperator,
    Cache,
    by_head,
    fits_one_kernel,
    for_each_head,
    log_sum_exp,
    shared_head,
)
from dynfuse.ops.base import FLOATS, DTypeClass, Result
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.reductions import LogSumExp
from dynfuse.ops.rules import require_shape

#: With fewer keys than this in all, heads that share them have work-groups of their own, to fill a GPU.
_FEWEST_KEYS, _MANY_QUERIES = 16384, 512


class AttentionBackward(AttentionOperator):
    """The gradients of `attention` for `q`, `k` and `v`, as three results. `grad` calls it for you.

    `y` and `lse` are the results of `attention` with `logsumexp=true`, and `dy` and `dlse` are their
    gradients. The other inputs and the attributes are those that `attention` had.

    It computes the softmax again as `exp(s - lse)`, and stores no scores, except in f64 or when `dim` is
    above 256. A float mask can make `lse` too large to be exact, so with one, a further pass over the keys
    finds the sum of each query's weights, and they are divided by it.
    """

    name = "attention_backward"
    operands = ("q", "k", "v", "y", "lse", "dy", "mask?", "offset?", "dlse?")
    independent: ClassVar[Mapping[str, DTypeClass]] = {
        **AttentionOperator.independent,
        "lse": FLOATS,
        "dlse": FLOATS,
    }

    def infer(self, *inputs: Any) -> tuple[Result, ...]:
        q, k, v, y, lse, dy, mask, offset, dlse, *_ = *inputs, None, None, None
        self._check(q, k, v, [mask] if mask else [], offset)
        for role, tensor in {"y": y, "dy": dy}.items():
            require_shape(tensor, role, (*q.shape[:3], v.shape[3]))
        for role, tensor in {"lse": lse, "dlse": dlse}.items():
            require_shape(tensor, role, q.shape[:3])
        return tuple(Result(x.shape, x.dtype) for x in (q, k, v))

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        q, k, v, y, lse, dy, mask, offsets, dlse, *_ = *inputs, None, None, None
        dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
        lse, delta = _as_origin(lse), (dy * y).sum(-1) - (0 if dlse is None else dlse)
        for head in np.ndindex(q.shape[:2]):
            shared = shared_head(head, q, k)
            scores, shift = self._scores_of_head(head, q, k[shared], [] if mask is None else [mask], offsets)
            scores -= lse[head][:, None]
            if mask is not None and mask.dtype != bool:
                scores -= _as_origin(log_sum_exp(scores))[:, None]
            weights = np.exp(scores)
            gradients = weights * (dy[head] @ v[shared].T - delta[head][:, None]) * self.scale_for(q.shape[3])
            seen = None
            if offsets is not None:
                gradients[weights == 0], seen = 0, shift + q.shape[2]
            dq[head] = gradients[:, :seen] @ k[shared][:seen]
            dk[shared] += gradients.T @ q[head]
            dv[shared] += weights.T @ dy[head]
        return dq, dk, dv

    def lower(self, build: NodeBuilder, *inputs: Any) -> tuple[Tensor, ...]:
        q, k, v, y, lse, dy, mask, offsets, dlse, *_ = *inputs, None, None, None
        dots = build.reduce(
            Combiner.SUM, lse.shape, v.shape[3:], q.dtype.computed, lambda at, r: dy.at(at + r) * y.at(at + r)
        )
        delta = dots
        if dlse:
            delta = build.map(dots.shape, dots.dtype, lambda at: dots.at(at) - cast(dlse.at(at), dots.dtype))
        lowering = _Lowering(self, build, q, k, v, dy, lse, delta, mask, offsets)
        return lowering.fused() if fits_one_kernel(q, k, v) else lowering.in_parts()

    def gradient(self, op: Formulas, g: Any, y: Any, *inputs: Any) -> Gradients:
        def in_parts(*operands: Any) -> tuple[Value, ...]:
            q, k, v, y, lse, dy, mask, offset, dlse, *_ = *operands, None, None, None
            weights, gradients = self._weights_and_score_gradients(
                op, q, k, v, y, lse, dy, mask=mask, offset=offset, dlse=dlse
            )
            gradients, wide = gradients * self.scale_for(q.shape[3]), weights.dtype
            dq = op.matmul(gradients, for_each_head(k.to(wide), q))
            dk = op.matmul(gradients, q.to(wide), transpose_a=True)
            dv = op.matmul(weights, dy.to(wide), transpose_a=True)
            return dq.to(q.dtype), _summed_value(dk, k), _summed_value(dv, v)

        return op.differentiate(in_parts, g, *inputs)


@dataclass
class _Lowering:
    """Its methods take a head of `q`, counted over the whole batch."""

    operator: AttentionBackward
    build: NodeBuilder
    q: Tensor
    k: Tensor
    v: Tensor
    dy: Tensor
    lse: Tensor
    delta: Tensor
    mask: Tensor | None
    offsets: Tensor | None

    def __post_init__(self) -> None:
        self.heads, (self.queries, self.head_dim) = self.q.shape[:2], self.q.shape[2:]
        self.keys, self.value_dim = self.v.shape[2:]
        self.query, self.key, self.value, self.gradient = (
            by_head(tensor, self.heads) for tensor in (self.q, self.k, self.v, self.dy)
        )
        self.scale = self.operator.scale_for(self.head_dim)
        self.cache = self.offsets and Cache(
            self.offsets, self.heads, self.queries, self.keys, self.operator.window
        )
        self.causal_offset = None if self.cache else self.operator.causal_offset(self.queries, self.keys)
        # Beside a mask of -1e9, `lse` has lost the logarithm of the sum. The scores less `lse` still have it.
        self.is_recentred = bool(self.mask and self.mask.dtype.is_float)

    def fused(self) -> tuple[Tensor, ...]:
        build, count = self.build, math.prod(self.heads)
        head, row, column = axes((count, self.queries, self.value_dim))
        position, element = axes((self.keys, self.head_dim), "r")
        node = anchors.AttentionBackward(
            build.tensor((count, self.queries, self.head_dim), DType.F32),
            query=self.query(head, row, element),
            key=self._seen_key(head, position, element),
            value=self.value(head, position, column),
            gradient=self.gradient(head, row, column),
            log_sum_exp=self._of_query(self.lse, head, row),
            delta=self._of_query(self.delta, head, row),
            score=self._score(anchors.RAW_SCORE, head, row, position),
            heads=count,
            queries=self.queries,
            keys=self.keys,
            value_dim=self.value_dim,
            scale=self.scale,
            causal_offset=self.causal_offset,
            operand_dtype=self.q.dtype,
            by_key=False,
            reads_cache=bool(self.cache),
        )
        if self.is_recentred:
            node = replace(node, log_sum_exp=self._log_sum_exp(node).at((head, row)))
        dq = self._summed(build.add(node), self.heads, self.q, self.scale)
        heads: Shape = self.heads[0], self.k.shape[1]
        if typical(self.queries) >= _MANY_QUERIES and typical(math.prod(heads) * self.keys) < _FEWEST_KEYS:
            heads = self.heads

        def by_key() -> Tensor:
            output = build.tensor((math.prod(heads), self.keys, self.head_dim), DType.F32)
            return build.add(replace(node, output=output, key=self.key(head, position, element), by_key=True))

        dk = by_key()
        source = dk if max(self.head_dim, self.value_dim) <= node.MAX_DIM_OF_BOTH else by_key()
        dv = build.side_result(source, anchors.VALUE_GRADIENT, (*dk.shape[:2], self.value_dim), DType.F32)
        return dq, self._summed(dk, heads, self.k, self.scale), self._summed(dv, heads, self.v, 1)

    def in_parts(self) -> tuple[Tensor, ...]:
        """Five products, with the scores in memory."""
        build, dtype = self.build, self.q.dtype
        count, *_ = shape = math.prod(self.heads), self.queries, self.keys

        def score(at: Indices) -> Expr:
            own, offset = self._score(products.at(at) * self.scale, *at), self.causal_offset
            return own if offset is None else select(non_negative(at[1] + offset - at[2]), own, -math.inf)

        def weight(at: Indices) -> Expr:
            lse = rest.at(at[:2]) if rest else self._of_query(self.lse, *at[:2])
            return apply(Primitive.EXP, _less(scores.at(at), lse))

        def score_gradient(at: Indices) -> Expr:
            own = weights.at(at) * (weight_gradients.at(at) - self._of_query(self.delta, *at[:2]))
            return select(apply(Primitive.EQ, weights.at(at), 0), 0, own) if self.cache else own

        def by_key(factors: Tensor, operand: OperandBody, width: int) -> Tensor:
            return build.contract(
                (count, self.keys, width),
                self.queries,
                dtype,
                lambda head, position, row: factors.at((head, row, position)),
                lambda head, column, row: operand(head, row, column),
            )

        products = build.contract(shape, self.head_dim, dtype, self.query, self.key)
        scores = build.map(shape, dtype.computed, score)
        rest = LogSumExp(axis=-1).lower(build, scores) if self.is_recentred else None
        weights = build.map(shape, dtype.computed, weight)
        weight_gradients = build.contract(shape, self.value_dim, dtype, self.gradient, self.value)
        gradients = build.map(shape, dtype.computed, score_gradient)
        dq = build.contract(
            (count, self.queries, self.head_dim),
            self.keys,
            dtype,
            lambda *at: gradients.at(at),
            lambda head, column, position: self._seen_key(head, position, column),
        )
        return (
            self._summed(dq, self.heads, self.q, self.scale),
            self._summed(by_key(gradients, self.query, self.head_dim), self.heads, self.k, self.scale),
            self._summed(by_key(weights, self.gradient, self.value_dim), self.heads, self.v, 1),
        )

    def _log_sum_exp(self, node: anchors.AttentionBackward) -> Tensor:
        """Of its scores, by a forward pass that has no values."""
        forward = anchors.Attention(
            self.build.tensor((node.heads, node.queries, 1), DType.F32),
            query=node.query,
            key=node.key,
            value=constant(0, node.value.dtype),
            score=node.score,
            keys=node.keys,
            head_dim=node.head_dim,
            scale=node.scale,
            causal_offset=node.causal_offset,
            masked_row_value=0,
            operand_dtype=node.operand_dtype,
        )
        mixed = self.build.add(forward)
        return self.build.side_result(mixed, anchors.LOG_SUM_EXP, mixed.shape[:2], DType.F32)

    def _of_query(self, tensor: Tensor, head: Index, row: Index) -> Expr:
        return cast(tensor.at((*unflatten(head, self.heads), row)), self.q.dtype.computed)

    def _score(self, raw: Expr, head: Index, row: Index, position: Index) -> Expr:
        masks = [self.mask.broadcast_at((*unflatten(head, self.heads), row, position))] if self.mask else []
        score = self.operator.mask_score(raw, masks)
        if self.cache or self.operator.window:
            shift = self.cache.offset(head) if self.cache else self.causal_offset
            score = self.operator.hide_distant(score, position - row, shift)
        return _less(score, self._of_query(self.lse, head, row)) if self.is_recentred else score

    def _seen_key(self, head: Index, position: Index, column: Index) -> Expr:
        """The rest of a cache may hold anything."""
        if not self.cache:
            return self.key(head, position, column)
        is_seen = index_value(position - self.queries, DType.I32) < self.cache.offset(head)
        return select(is_seen, masked(self.key(head, position, column), is_seen), 0)

    def _summed(self, parts: Tensor, heads: Shape, like: Tensor, factor: float) -> Tensor:
        """The gradient of `like`, from a part for each of `heads`."""
        sharers = _sharers(heads, like.shape)

        def part(at: Indices, within: Indices) -> Expr:
            head = [own * count + each for own, count, each in zip(at, sharers, within, strict=False)]
            return parts.at((flatten(head, heads), *at[2:]))

        total = self.build.reduce(Combiner.SUM, like.shape, sharers, parts.dtype, part)
        return self.build.map(
            like.shape, like.dtype, total.at if factor == 1 else lambda at: total.at(at) * factor
        )


def _as_origin(lse: Array) -> Array:
    """A query that sees no key gets weights of 0."""
    return np.where(np.isneginf(lse), np.inf, lse)


def _less(score: Expr, lse: Expr) -> Expr:
    return score - select(apply(Primitive.EQ, lse, -math.inf), math.inf, lse)


def _sharers(heads: Shape, shape: Shape) -> Shape:
    """How many of `heads`, along the batch and along the heads, share each head of a tensor."""
    return tuple(
        1 if count == own else count // maximum(own, 1) for count, own in zip(heads, shape, strict=False)
    )


def _summed_value(parts: Value, like: Value) -> Value:
    (batch, heads, *rest), (entries, sharers) = like.shape, _sharers(parts.shape[:2], like.shape)
    total: Value = parts.op.sum(parts.reshaped((batch, entries, heads, sharers, *rest)), axis=(1, 3))
    return total.to(like.dtype)
