"""Attention's backward pass"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, index_value, masked, non_negative, select
from dynfuse.ir.index import Index, Indices, flatten, unflatten
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import maximum
from dynfuse.ops.attention import AttentionOperator, Cache, by_head, for_each_head, shared_head
from dynfuse.ops.base import FLOATS, DTypeClass, Result
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.rules import require_shape


class AttentionBackward(AttentionOperator):
    """The gradients of `attention` for `q`, `k` and `v`, as three results. `grad` calls it for you.

    `y` and `lse` are the results of `attention` with `logsumexp=true`, and `dy` and `dlse` are their
    gradients. The other inputs and the attributes are those that `attention` had.

    It computes the softmax again as `exp(s - lse)`, and stores no scores, except in f64 or when `dim` is
    above 256.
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
        lse, delta = np.where(np.isneginf(lse), np.inf, lse), (dy * y).sum(-1) - (0 if dlse is None else dlse)
        for head in np.ndindex(q.shape[:2]):
            shared = shared_head(head, q, k)
            scores, shift = self._scores_of_head(head, q, k[shared], [] if mask is None else [mask], offsets)
            weights = np.exp(scores - lse[head][:, None])
            gradients = weights * (dy[head] @ v[shared].T - delta[head][:, None]) * self._scale(q.shape[3])
            seen = None
            if offsets is not None:
                gradients[weights == 0], seen = 0, shift + q.shape[2]
            dq[head] = gradients[:, :seen] @ k[shared][:seen]
            dk[shared] += gradients.T @ q[head]
            dv[shared] += weights.T @ dy[head]
        return dq, dk, dv

    def lower(self, build: NodeBuilder, *inputs: Any) -> tuple[Tensor, ...]:
        q, k, v, y, lse, dy, mask, offsets, dlse, *_ = *inputs, None, None, None
        heads, (queries, head_dim), (keys, value_dim) = q.shape[:2], q.shape[2:], v.shape[2:]
        count, wide, scale = math.prod(heads), q.dtype.computed, self._scale(head_dim)
        query, key, value, gradient = (by_head(tensor, heads) for tensor in (q, k, v, dy))
        offset = None if offsets else self._causal_offset(queries, keys)
        cache = offsets and Cache(offsets, heads, queries, keys)
        dots = build.reduce(
            Combiner.SUM, lse.shape, (value_dim,), wide, lambda at, r: dy.at((*at, *r)) * y.at((*at, *r))
        )

        def of_query(tensor: Tensor, head: Index, row: Index) -> Expr:
            return cast(tensor.at((*unflatten(head, heads), row)), wide)

        def delta(head: Index, row: Index) -> Expr:
            return (
                of_query(dots, head, row) - of_query(dlse, head, row) if dlse else of_query(dots, head, row)
            )

        def log_total(head: Index, row: Index) -> Expr:
            """A query that sees no key gets weights of 0."""
            given = of_query(lse, head, row)
            return select(apply(Primitive.EQ, given, -math.inf), math.inf, given)

        def score(raw: Expr, head: Index, row: Index, position: Index) -> Expr:
            masks = [mask.broadcast_at((*unflatten(head, heads), row, position))] if mask else []
            if cache:
                masks.append(index_value(position - row, DType.I32) <= cache.offset(head))
            return self.mask_score(raw, masks)

        def seen_key(head: Index, position: Index, column: Index) -> Expr:
            """The rest of a cache may hold anything."""
            if not cache:
                return key(head, position, column)
            is_seen = index_value(position - queries, DType.I32) < cache.offset(head)
            return select(is_seen, masked(key(head, position, column), is_seen), 0)

        def weight(products: Tensor, at: Indices) -> Expr:
            own = score(products.at(at) * scale, *at)
            own = own if offset is None else select(non_negative(at[1] + offset - at[2]), own, -math.inf)
            return apply(Primitive.EXP, own - log_total(*at[:2]))

        def score_gradient(at: Indices) -> Expr:
            own = weights.at(at) * (weight_gradients.at(at) - delta(*at[:2]))
            return select(apply(Primitive.EQ, weights.at(at), 0), 0, own) if cache else own

        pairs = (count, queries, keys)
        products = build.contract(pairs, head_dim, q.dtype, query, key)
        weights = build.map(pairs, wide, lambda at: weight(products, at))
        weight_gradients = build.contract(pairs, value_dim, q.dtype, gradient, value)
        gradients = build.map(pairs, wide, score_gradient)
        dq = build.contract(
            (count, queries, head_dim),
            keys,
            q.dtype,
            lambda *at: gradients.at(at),
            lambda head, column, position: seen_key(head, position, column),
        )
        dk, dv = (
            build.contract(
                (count, keys, width),
                queries,
                q.dtype,
                lambda head, position, row, a=a: a.at((head, row, position)),  # type: ignore[misc]
                lambda head, column, row, b=b: b(head, row, column),  # type: ignore[misc]
            )
            for a, b, width in ((gradients, query, head_dim), (weights, gradient, value_dim))
        )
        results = zip((dq, dk, dv), (q, k, v), (scale, scale, 1), strict=True)
        return tuple(_summed(build, parts, heads, like, factor) for parts, like, factor in results)

    def gradient(self, op: Formulas, g: Any, y: Any, *inputs: Any) -> Gradients:
        def in_parts(*operands: Any) -> tuple[Value, ...]:
            q, k, v, y, lse, dy, mask, offset, dlse, *_ = *operands, None, None, None
            weights, gradients = self._weights_and_score_gradients(
                op, q, k, v, y, lse, dy, mask=mask, offset=offset, dlse=dlse
            )
            gradients, wide = gradients * self._scale(q.shape[3]), weights.dtype
            dq = op.matmul(gradients, for_each_head(k.to(wide), q))
            dk = op.matmul(gradients, q.to(wide), transpose_a=True)
            dv = op.matmul(weights, dy.to(wide), transpose_a=True)
            return dq.to(q.dtype), _summed_value(dk, k), _summed_value(dv, v)

        return op.differentiate(in_parts, g, *inputs)


def _sharers(heads: Shape, shape: Shape) -> Shape:
    """How many of `heads`, along the batch and along the heads, share each head of a tensor."""
    return tuple(
        1 if count == own else count // maximum(own, 1) for count, own in zip(heads, shape, strict=False)
    )


def _summed(build: NodeBuilder, parts: Tensor, heads: Shape, like: Tensor, factor: float) -> Tensor:
    """The gradient of `like`, from a part for each of `heads`."""
    sharers = _sharers(heads, like.shape)

    def part(at: Indices, within: Indices) -> Expr:
        head = [own * count + each for own, count, each in zip(at, sharers, within, strict=False)]
        return parts.at((flatten(head, heads), *at[2:]))

    total = build.reduce(Combiner.SUM, like.shape, sharers, parts.dtype, part)
    return build.map(
        like.shape, like.dtype, lambda at: total.at(at) if factor == 1 else total.at(at) * factor
    )


def _summed_value(parts: Value, like: Value) -> Value:
    (batch, heads, *rest), (entries, sharers) = like.shape, _sharers(parts.shape[:2], like.shape)
    total: Value = parts.op.sum(parts.reshaped((batch, entries, heads, sharers, *rest)), axis=(1, 3))
    return total.to(like.dtype)
