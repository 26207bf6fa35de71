"""Attention

A spec that writes attention out, as `softmax(matmul(q, k, transpose_b=true) * scale) @ v`, gets the same
kernel as the operator does. Between the product and the softmax, it may apply masks, biases and caps with up
to eight uses of `add`, `sub`, `mul`, `div`, `where` and `tanh`. A `cast` there prevents this fusion.
PyTorch's guard after the softmax, `where(isnan(p), 0, p)`, also becomes part of the kernel.

Under `grad`, the parts get the operator's kernels if `q`, `k` and `v` have four axes, and the scores are only
scaled and then have at most one tensor added. A query whose scores are all -inf may then get the operator's
gradient of 0 in place of NaN. In other cases, or if a gradient is asked for a tensor between the two
products, the scores are stored.

If a constant mask hides the last keys from a query, the kernel skips them, as it does with `causal`. A float
mask hides a key if it is -inf there, or the lowest number of its dtype. If a hidden key has an infinite
value, the result may or may not be NaN.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field

from dynfuse.ir import anchors
from dynfuse.ir.bounded import call
from dynfuse.ir.builder import NodeBuilder, OperandBody
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import TRUE, Expr, Tensor, apply, cast, index_value, lookup, non_negative, select, within
from dynfuse.ir.index import Index, Indices, flatten, unflatten
from dynfuse.ir.nodes import Combiner, axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import agree, is_symbolic, maximum, may
from dynfuse.ops.attributes import Finite, Positive
from dynfuse.ops.base import BOOL, FLOATS, INTEGERS, DTypeClass, Operator, Result, T
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.reductions import LogSumExp
from dynfuse.ops.rules import broadcasts_to, require, require_broadcast, require_rank
from dynfuse.ops.softmax import Softmax
from dynfuse.ops.updates import for_batch_entry, require_one_or_each


def _causal_word(value: Any) -> str:
    word = str(value).lower()
    return {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(word, word)


CausalWord = Literal["false", "true", "start", "end"]


def log_sum_exp(scores: Array) -> Array:
    """As with softmax, an infinite score makes its row NaN."""
    return np.where(np.isposinf(scores).any(-1), np.nan, LogSumExp(axis=-1).reference(scores))


def fits_one_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    widths = q.shape[-1], v.shape[-1]
    is_narrow = not is_symbolic(widths) and max(widths) <= anchors.Attention.MAX_HEAD_DIM
    return is_narrow and q.dtype is not DType.F64 and all(tensor.size for tensor in (q, k, v))


class AttentionOperator(Operator):
    """What attention and its backward pass share: the operands' shapes, and how the scores are made."""

    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {
        "mask": DTypeClass("floats or bool", FLOATS.members | BOOL.members),
        "offset": INTEGERS,
    }

    scale: Finite | None = None
    causal: Annotated[CausalWord, BeforeValidator(_causal_word, json_schema_input_type=bool | CausalWord)] = (
        "false"
    )
    window: Annotated[Positive, Field(le=2**30)] | None = None

    def mask_scores(self, scores: Array, masks: Sequence[Array]) -> Array:
        for mask in masks:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        return scores

    def mask_score(self, score: Expr, masks: Sequence[Expr]) -> Expr:
        for mask in masks:
            is_flag = mask.dtype is DType.BOOL
            score = select(mask, score, -math.inf) if is_flag else score + cast(mask, score.dtype)
        return score

    def scale_for(self, head_dim: int) -> Any:
        return 1 / call("sqrt", maximum(head_dim, 1)) if self.scale is None else self.scale

    def causal_offset(self, queries: int, keys: int) -> int | None:
        return {"false": None, "end": keys - queries}.get(self.causal, 0)

    def hide_distant(self, score: Expr, distance: Index, shift: Expr | int | None) -> Expr:
        """The causal mask and the window. The key lies a `distance` after the query."""
        if shift is None:
            return score
        if isinstance(shift, Expr):
            behind = shift - index_value(distance, DType.I32)
            is_seen = (behind >= 0) & (behind < self.window if self.window else TRUE)
        else:
            is_seen = (
                within([shift - distance], (self.window,)) if self.window else non_negative(shift - distance)
            )
        return select(is_seen, score, -math.inf)

    def _check(self, q: Tensor, k: Tensor, v: Tensor, masks: Sequence[Tensor], offset: Tensor | None) -> None:
        for role, tensor in zip("qkv", (q, k, v), strict=True):
            require_rank(tensor, role, 4, "[batch, heads, length, dim]")
        shapes = f"q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
        (batch, heads, queries, head_dim), (key_batch, key_heads, keys, key_dim) = q.shape, k.shape
        require(agree(k.shape[:3], v.shape[:3]), f"k and v must agree in batch, heads and length: {shapes}")
        require(
            broadcasts_to((key_batch,), (batch,)) and agree(key_dim, head_dim),
            f"q and k must agree in batch and dim: {shapes}",
        )
        is_grouped = agree(heads % key_heads if may(key_heads) else heads, 0)
        require(is_grouped, f"the heads of q must be a multiple of those of k: {shapes}")
        cause = f"causal=true needs equal lengths, not {queries} queries and {keys} keys; use start or end"
        require(offset or self.causal != "true" or agree(queries, keys), cause)
        is_causal = self.causal == "true" or "causal" not in self.model_fields_set
        require(not offset or is_causal, f"offset goes with causal=true, not causal={self.causal}")
        require(not self.window or offset or self.causal != "false", "window needs causal or an offset")
        require_one_or_each(
            offset, "offset", batch, f", or have one element for each of {batch} batch entries"
        )
        for mask in masks:
            require_broadcast(mask, "the mask", (batch, heads, queries, keys))

    def _scores_of_head(
        self, head: tuple[int, ...], q: Array, key: Array, masks: Sequence[Array], offsets: Array | None
    ) -> tuple[Array, int]:
        """In NumPy, with the last key that the first query sees."""
        queries, keys = q.shape[-2], len(key)
        parts = [np.broadcast_to(mask, (*q.shape[:-1], keys))[head] for mask in masks]
        scores = self.mask_scores(q[head] @ key.T * self.scale_for(q.shape[-1]), parts)
        shift = self.causal_offset(queries, keys)
        if offsets is not None:
            shift = min(max(int(offsets.flat[head[0] % offsets.size]), -queries), keys + (self.window or 0))
        shift = keys if shift is None else shift
        scores[~np.tri(queries, keys, shift, dtype=bool)] = -np.inf
        if self.window:
            scores[np.tri(queries, keys, shift - self.window, dtype=bool)] = -np.inf
        return scores, shift

    def _weights_and_score_gradients(
        self, op: Formulas, *operands: Value, mask: Value | None, offset: Value | None, dlse: Value | None
    ) -> tuple[Value, Value]:
        """In plain operators, which store the scores. `operands` are the backward pass's first six."""
        q, k, v, y, lse, dy = (x.to(operands[0].dtype.computed) for x in operands)
        (queries, head_dim), keys, by_query = q.shape[2:], k.shape[2], (*q.shape[:3], 1)
        scores = op.matmul(q, for_each_head(k, q), transpose_b=True) * self.scale_for(head_dim)
        if mask:
            is_flag = mask.dtype is DType.BOOL
            scores = op.where(mask, scores, -math.inf) if is_flag else scores + mask.to(q.dtype)
        shift: Any = self.causal_offset(queries, keys)
        if offset:
            shift = op.reshape(op.cast(offset, to=DType.I64), shape=(math.prod(offset.shape), 1, 1, 1))
        if shift is not None:
            distances = op.arange(stop=keys) - op.arange(stop=queries).reshaped((queries, 1))
            scores = op.where(distances <= shift, scores, -math.inf)
            if self.window:
                scores = op.where(distances + self.window <= shift, -math.inf, scores)
        weights = op.exp(scores - op.where(op.eq(lse, -math.inf), math.inf, lse).reshaped(by_query))
        if mask and mask.dtype.is_float:  # It may make `lse` too large to be exact.
            total = op.sum(weights, axis=-1, keepdims=True)
            weights = weights / op.where(op.eq(total, 0), 1, total)
        delta = op.sum(dy * y, axis=-1, keepdims=True)
        delta = delta - dlse.to(q.dtype).reshaped(by_query) if dlse else delta
        differences = op.matmul(dy, for_each_head(v, q), transpose_b=True) - delta
        return weights, weights * (op.where(op.eq(weights, 0), 0, differences) if offset else differences)


class Attention(AttentionOperator):
    """`softmax(matmul(q, k, transpose_b=true) * scale + mask) @ v`.

    `q`, `k` and `v` are shaped `[batch, heads, length, dim]`. `k` and `v` may have fewer heads than `q`, and
    each of their heads then serves several adjacent query heads. `scale` defaults to `1 / sqrt(dim)`.

    A float mask is added to the scores. A bool mask is true where attention is allowed. Either kind
    broadcasts to `[batch, heads, queries, keys]`. A query whose keys are all masked gives 0.

    With `causal=start`, query `i` sees keys 0 to `i`. With `causal=end`, it sees keys 0 to
    `i + keys - queries`. `causal=true` needs as many queries as keys, unless there is an `offset`.

    `offset` is for a cache that is partly filled, and makes query `i` see keys 0 to `offset + i`. It is a
    scalar, or has one element for each batch entry. Later keys and their values don't affect the result, even
    if they are NaN. They also cost no time, except in f64 or when `dim` is above 256.

    `k` and `v` may be gathered from [a pool of pages](loops.md#caches). With `causal` or `offset`, the pages
    are read where they are.

    `window` goes with `causal` or `offset`. With `window=N`, a query sees only the last N of those keys,
    counting the one at its own position. Earlier keys cost no time, except in a gradient. If the value of one
    is not finite, the result may or may not be NaN.

    With `logsumexp=true` there is a second result, shaped `[batch, heads, queries]`: `log(sum(exp(s)))` of
    each query's scaled and masked scores `s`, which a gradient needs. It is f32, or f64 for f64 operands, and
    it is -inf for a query whose keys are all masked.
    """

    name = "attention"
    operands = ("q", "k", "v", "mask?", "offset?")

    #: The result for a query whose scores are all -inf.
    masked_row_value: ClassVar[float] = 0.0
    is_guarded: ClassVar[bool] = False

    logsumexp: bool = False

    def extra_factors(self) -> anchors.AttentionFactors:
        return anchors.NO_FACTORS

    def masks_and_offset(self, optional: Sequence[T | None]) -> tuple[list[T], T | None]:
        mask, offset, *_ = *optional, None, None
        return [] if mask is None else [mask], offset

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None) -> Result | tuple[Result, ...]:
        self._check(q, k, v, *self.masks_and_offset(optional))
        return self._results(q, v)

    def _results(self, q: Tensor, v: Tensor) -> Result | tuple[Result, ...]:
        result = Result((*q.shape[:-1], v.shape[-1]), q.dtype)
        return (result, Result(q.shape[:-1], q.dtype.computed)) if self.logsumexp else result

    def reference(self, q: Array, k: Array, v: Array, *optional: Array | None) -> Array | tuple[Array, ...]:
        masks, offsets = self.masks_and_offset(optional)
        factors = self.extra_factors()
        q, k = q * factors.query, k * factors.key
        result, log_totals = np.empty((*q.shape[:-1], v.shape[-1])), np.empty(q.shape[:-1])
        # One head at a time, so that all the scores are never in memory.
        for head in np.ndindex(q.shape[:-2]):
            key, value = (x[shared_head(head, q, x)] for x in (k, v))
            scores, shift = self._scores_of_head(head, q, key, masks, offsets)
            weights = Softmax(beta=factors.beta).reference(scores)
            if offsets is None:
                result[head] = weights @ value
            for query in range(0 if offsets is None else q.shape[-2]):
                seen = max(shift + query + 1, 0)
                result[head][query] = weights[query, :seen] @ value[:seen]
            result[head][np.isneginf(scores).all(-1)] = self.masked_row_value
            if self.logsumexp:
                log_totals[head] = log_sum_exp(scores)
        return (result, log_totals) if self.logsumexp else result

    def lower(
        self, build: NodeBuilder, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None
    ) -> Tensor | tuple[Tensor, ...]:
        masks, offsets = self.masks_and_offset(optional)
        heads, (queries, head_dim), keys = q.shape[:-2], q.shape[-2:], k.shape[-2]
        shape = (math.prod(heads), queries, v.shape[-1])
        offset = None if offsets else self.causal_offset(queries, keys)
        query, key, value = (by_head(tensor, heads) for tensor in (q, k, v))
        cache = offsets and Cache(offsets, heads, queries, keys, self.window)
        not_finite = None
        if cache and not fits_one_kernel(q, k, v):
            not_finite = cache.not_finite(build, value, shape, v.dtype)
            value = cache.finite(value)

        def masked(score: Expr, head: Index, row: Index, position: Index) -> Expr:
            at = (*unflatten(head, heads), row, position)
            return self.mask_score(score, [mask.broadcast_at(at) for mask in masks])

        def score_at(products: Tensor, at: Indices) -> Expr:
            score = masked(products.at(at) * self.scale_for(head_dim), *at)
            return self.hide_distant(score, at[2] - at[1], cache.offset(at[0]) if cache else offset)

        if fits_one_kernel(q, k, v):
            (head, row, column), (position, element) = axes(shape), axes((keys, head_dim), "r")
            node = anchors.Attention(
                build.tensor(shape, DType.F32),
                query=query(head, row, element),
                key=key(head, position, element),
                value=value(head, position, column),
                score=masked(anchors.RAW_SCORE, head, row, position),
                keys=keys,
                head_dim=head_dim,
                scale=self.scale_for(head_dim),
                causal_offset=offset,
                masked_row_value=self.masked_row_value,
                operand_dtype=q.dtype,
                factors=self.extra_factors(),
                is_guarded=self.is_guarded,
                offset=cache.offset(head) if cache else None,
                window=self.window,
            )
            mixed = build.add(node)
            log_totals = build.side_result(mixed, anchors.LOG_SUM_EXP, shape[:2], DType.F32)
        else:
            products = build.contract((shape[0], queries, keys), head_dim, q.dtype, query, key)
            scores = build.map(products.shape, products.dtype, lambda at: score_at(products, at))
            mixed, log_totals = self._mix(build, scores, value, shape, q.dtype)

        def result(at: Indices) -> Expr:
            at = flatten(at[:-2], heads), *at[-2:]
            return mixed.at(at) + not_finite.at(at) if not_finite else mixed.at(at)

        def log_total(at: Indices) -> Expr:
            return log_totals.at((flatten(at[:-1], heads), at[-1]))

        output = build.map((*heads, *shape[1:]), q.dtype, result)
        return (output, build.map(q.shape[:-1], log_totals.dtype, log_total)) if self.logsumexp else output

    def gradient(
        self, op: Formulas, g: Any, y: Any, q: Value, k: Value, v: Value, *optional: Any
    ) -> Gradients:
        mask, offset, *_ = *optional, None, None
        if self.logsumexp:
            (y, lse), (g, dlse) = y, g
        else:  # A transform makes one operation of this and the forward pass.
            (_, lse), dlse = op.apply(self.with_log_sum_exp(), q, k, v, mask, offset), None
        dlse = None if dlse and dlse.is_zero else dlse
        given = self.model_fields_set & AttentionOperator.model_fields.keys()
        attributes = {name: getattr(self, name) for name in given}
        dq, dk, dv = op.call("attention_backward", q, k, v, y, lse, g, mask, offset, dlse, **attributes)
        if not (mask and mask.dtype.is_float):
            return dq, dk, dv
        _, dmask = self._weights_and_score_gradients(
            op, q, k, v, y, lse, g, mask=mask, offset=offset, dlse=dlse
        )
        return dq, dk, dv, dmask

    def with_log_sum_exp(self) -> Self:
        return self.model_copy(update={"logsumexp": True})

    def _mix(
        self,
        build: NodeBuilder,
        scores: Tensor,
        value: OperandBody,
        shape: tuple[int, int, int],
        dtype: DType,
    ) -> tuple[Tensor, Tensor]:
        """softmax(scores) @ value, in separate anchors, and the scores' log-sum-exp."""
        peak, weights, total = Softmax().lower_weights(build, scores)
        sums = build.contract(
            shape,
            scores.shape[-1],
            dtype,
            lambda *at: weights.at(at),
            lambda head, column, position: value(head, position, column),
        )

        def body(at: Indices) -> Expr:
            is_masked = apply(Primitive.EQ, peak.broadcast_at(at), -math.inf)
            inverse = apply(Primitive.FAST_RECIPROCAL, total.broadcast_at(at))
            return select(is_masked, self.masked_row_value, sums.at(at) * inverse)

        def log_total(at: Indices) -> Expr:
            highest, own_total = peak.at((*at, 0)), total.at((*at, 0))
            is_masked = apply(Primitive.EQ, highest, -math.inf)
            return select(is_masked, highest, highest + apply(Primitive.LOG, own_total))

        return build.map(shape, sums.dtype, body), build.map(shape[:2], sums.dtype, log_total)


@dataclass(frozen=True)
class Cache:
    """Keys with an offset.

    A value that only some queries see is multiplied by 0 for the others, which would spread a NaN or an
    infinity. Attention's own kernels avoid that. Where it is computed in parts, such values are taken out of
    the product, and added to the results of the queries that see them.
    """

    offsets: Tensor
    heads: Shape
    queries: int
    keys: int
    window: int | None

    def offset(self, head: Index) -> Expr:
        given = for_batch_entry(self.offsets, unflatten(head, self.heads)[0])
        most = self.keys + (self.window or 0)
        return cast(apply(Primitive.MIN, apply(Primitive.MAX, given, -self.queries), most), DType.I32)

    def finite(self, value: OperandBody) -> OperandBody:
        def element(head: Index, position: Index, column: Index) -> Expr:
            own, is_seen_by_all = (
                value(head, position, column),
                index_value(position, DType.I32) <= self.offset(head),
            )
            return select(is_seen_by_all | (abs(own) < math.inf), own, 0)

        return element

    def not_finite(self, build: NodeBuilder, value: OperandBody, shape: Shape, dtype: DType) -> Tensor:
        """For each query, the sum of what `finite` takes from the values that it sees."""

        def newly_seen(at: Indices) -> Expr:
            head, query, column = at
            position = self.offset(head) + index_value(query, DType.I32)
            own = value(head, lookup(position, self.keys), column)
            exists = non_negative(query - 1) & (position >= 0) & (position < self.keys)
            return select(exists & ~(abs(own) < math.inf), own, 0)

        return build.scan(Combiner.SUM, build.map(shape, dtype.computed, newly_seen), 1, False, False)


def by_head(tensor: Tensor, heads: Shape) -> OperandBody:
    """Index a tensor by a query head. Where it has fewer heads or batches, neighbours share one."""

    def element(head: Index, position: Index, column: Index) -> Expr:
        sizes = zip(unflatten(head, heads), heads, tensor.shape[:-2], strict=True)
        return tensor.at((*(index // (count // own) for index, count, own in sizes), position, column))

    return element


def shared_head(head: tuple[int, ...], q: Array, x: Array) -> tuple[int, ...]:
    """Which head of the keys or values `x` serves a head of `q`."""
    return tuple(own * x.shape[axis] // q.shape[axis] for axis, own in enumerate(head))


def for_each_head(x: Value, q: Value) -> Value:
    """Keys or values, repeated for the heads of `q` that share them."""
    batch, heads, *rest = x.shape
    if heads == q.shape[1]:
        return x
    shape = (batch, heads, q.shape[1] // heads, *rest)
    repeated: Value = x.op.broadcast(x.reshaped((batch, heads, 1, *rest)), shape=shape)
    return repeated.reshaped((batch, q.shape[1], *rest))
