"""Attention

A spec that writes attention out as `softmax(q @ k * scale) @ v` gets the same kernel. Between the product and
the softmax it may have up to eight of `add`, `sub`, `mul`, `div`, `where` and `tanh`, for masks, biases and
caps; a `cast` there keeps the parts apart. PyTorch's guard after the softmax, `where(isnan(p), 0, p)`, is
part of the kernel too.

Trailing keys that a constant mask hides are skipped, as those of `causal` are. A mask at its type's lowest
number hides a key, as -inf does. Whether a hidden key's infinite value makes a result NaN is left open.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator

from dynfuse.ir import nodes
from dynfuse.ir.builder import NodeBuilder, OperandBody
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, non_negative, select
from dynfuse.ir.index import Index, Indices, flatten, unflatten
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.attributes import Finite
from dynfuse.ops.base import BOOL, FLOATS, DTypeClass, Operator, Result
from dynfuse.ops.normalization import Softmax
from dynfuse.ops.rules import broadcasts_to, require, require_broadcast, require_rank
from dynfuse.ops.sizes import agree, may


def _causal_word(value: Any) -> str:
    word = str(value).lower()
    return {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(word, word)


CausalWord = Literal["false", "true", "start", "end"]


def fits_one_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    is_narrow = max(q.shape[-1], v.shape[-1]) <= nodes.Attention.MAX_HEAD_DIM
    return is_narrow and q.dtype is not DType.F64 and all(tensor.size for tensor in (q, k, v))


class Attention(Operator):
    """`softmax(q @ transpose(k) * scale + mask) @ v`, on tensors shaped `[batch, heads, length, dim]`.

    `k` and `v` may have fewer heads than `q`; each then serves adjacent query heads. `scale` defaults to
    `1 / sqrt(dim)`. A float mask is added, and a bool mask is true where attention is allowed; either
    broadcasts to `[batch, heads, queries, keys]`. With `causal`, query `i` sees keys 0 to `i` (`start`) or
    to `i + keys - queries` (`end`); `true` needs equal lengths. A fully masked row gives 0.
    """

    name = "attention"
    operands = ("q", "k", "v", "mask?")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {
        "mask": DTypeClass("floats or bool", FLOATS.members | BOOL.members)
    }

    #: The result for a query whose scores are all -inf.
    masked_row_value: ClassVar[float] = 0.0
    is_guarded: ClassVar[bool] = False

    scale: Finite | None = None
    causal: Annotated[CausalWord, BeforeValidator(_causal_word, json_schema_input_type=bool | CausalWord)] = (
        "false"
    )

    def mask_scores(self, scores: Array, masks: Sequence[Array]) -> Array:
        for mask in masks:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        return scores

    def mask_score(self, score: Expr, masks: Sequence[Expr]) -> Expr:
        for mask in masks:
            is_flag = mask.dtype is DType.BOOL
            score = select(mask, score, -math.inf) if is_flag else score + cast(mask, score.dtype)
        return score

    def extra_factors(self) -> nodes.AttentionFactors:
        return nodes.NO_FACTORS

    def _scale(self, head_dim: int) -> float:
        return 1 / math.sqrt(max(head_dim, 1)) if self.scale is None else self.scale

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Result:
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
        require(self.causal != "true" or agree(queries, keys), cause)
        for mask in masks:
            require_broadcast(mask, "the mask", (batch, heads, queries, keys))
        return Result((batch, heads, queries, v.shape[-1]), q.dtype)

    def reference(self, q: Array, k: Array, v: Array, *masks: Array) -> Array:
        queries, keys = q.shape[-2], k.shape[-2]
        factors = self.extra_factors()
        q, k = q * factors.query, k * factors.key
        result = np.empty((*q.shape[:-1], v.shape[-1]))
        is_visible = np.tri(queries, keys, keys - queries if self.causal == "end" else 0, dtype=bool)
        # One head at a time, so that all the scores are never in memory.
        for head in np.ndindex(q.shape[:-2]):
            key, value = (
                x[tuple(own * x.shape[axis] // q.shape[axis] for axis, own in enumerate(head))]
                for x in (k, v)
            )
            parts = [np.broadcast_to(mask, (*q.shape[:-1], keys))[head] for mask in masks]
            scores = self.mask_scores(q[head] @ key.T * self._scale(q.shape[-1]), parts)
            if self.causal != "false":
                scores[~is_visible] = -np.inf
            result[head] = Softmax(beta=factors.beta).reference(scores) @ value
            result[head][np.isneginf(scores).all(-1)] = self.masked_row_value
        return result

    def lower(self, build: NodeBuilder, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Tensor:
        heads, (queries, head_dim), keys = q.shape[:-2], q.shape[-2:], k.shape[-2]
        shape = (math.prod(heads), queries, v.shape[-1])
        offset = None if self.causal == "false" else keys - queries if self.causal == "end" else 0
        query, key, value = (_by_head(tensor, heads) for tensor in (q, k, v))

        def masked(score: Expr, head: Index, row: Index, position: Index) -> Expr:
            at = (*unflatten(head, heads), row, position)
            return self.mask_score(score, [mask.broadcast_at(at) for mask in masks])

        def score_at(products: Tensor, at: Indices) -> Expr:
            score = masked(products.at(at) * self._scale(head_dim), *at)
            return score if offset is None else select(non_negative(at[1] + offset - at[2]), score, -math.inf)

        if fits_one_kernel(q, k, v):
            mixed = build.attend(
                shape,
                keys=keys,
                head_dim=head_dim,
                dtype=q.dtype,
                query=query,
                key=key,
                value=value,
                score=masked,
                scale=self._scale(head_dim),
                causal_offset=offset,
                masked_row_value=self.masked_row_value,
                factors=self.extra_factors(),
                is_guarded=self.is_guarded,
            )
        else:
            products = build.contract((shape[0], queries, keys), head_dim, q.dtype, query, key)
            scores = build.map(products.shape, products.dtype, lambda at: score_at(products, at))
            mixed = self._mix(build, scores, value, shape, q.dtype)
        return build.map(
            (*heads, *shape[1:]), q.dtype, lambda at: mixed.at((flatten(at[:-2], heads), *at[-2:]))
        )

    def _mix(
        self,
        build: NodeBuilder,
        scores: Tensor,
        value: OperandBody,
        shape: tuple[int, int, int],
        dtype: DType,
    ) -> Tensor:
        """softmax(scores) @ value, in separate nodes."""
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

        return build.map(shape, sums.dtype, body)


def _by_head(tensor: Tensor, heads: Shape) -> OperandBody:
    """Index a tensor by a query head. Where it has fewer heads or batches, neighbours share one."""

    def element(head: Index, position: Index, column: Index) -> Expr:
        sizes = zip(unflatten(head, heads), heads, tensor.shape[:-2], strict=True)
        return tensor.at((*(index // (count // own) for index, count, own in sizes), position, column))

    return element
