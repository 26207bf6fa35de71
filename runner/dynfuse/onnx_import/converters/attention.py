"""Attention and its position embedding."""

import math

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size
from dynfuse.onnx_import.converters.context import Converters, NodeContext, from_the_start
from dynfuse.tracing.values import Value

_HEADS_FIRST = [0, 2, 1, 3]


def split_heads(node: NodeContext, x: Value, heads: Size | None) -> Value:
    if x.rank == 4:
        return x
    if not (x.rank == 3 and heads):
        raise SpecError("its inputs must have rank 4, or rank 3 beside a number of heads")
    split = node.trace.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return node.call("transpose", split, perm=_HEADS_FIRST)


def joined_heads(node: NodeContext, y: Value) -> Value:
    moved = node.call("transpose", y, perm=_HEADS_FIRST)
    return node.trace.reshape(moved, (*moved.shape[:2], math.prod(moved.shape[2:])))


def _attention(
    node: NodeContext,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
) -> tuple[Value, ...] | None:
    """The forms that the `attention` operator lacks are left to ONNX's definition."""
    has_window = any(node[side] not in (None, -1) for side in ("left_window_size", "right_window_size"))
    is_mixed = value.dtype is not query.dtype or (mask and mask.dtype.is_integer)
    if has_window or is_mixed or lengths or node["softcap"] or any(node.is_used[3:]):
        return None
    q = split_heads(node, query, node["q_num_heads"])
    k, v = (split_heads(node, each, node["kv_num_heads"]) for each in (key, value))
    causal = "start" if node["is_causal"] else None
    if past_key and past_value:
        if causal and q.shape[2] != k.shape[2]:
            return None
        causal = causal and "end"
        k, v = (node.call("concat", *parts, axis=2) for parts in ((past_key, k), (past_value, v)))
    if mask and mask.rank and node.version >= 24 and mask.shape[-1] != k.shape[2]:
        pads = [*[[0, 0]] * (mask.rank - 1), [0, k.shape[2] - mask.shape[-1]]]
        mask = node.call("pad", mask, pads=pads, value=0 if mask.dtype is DType.BOOL else -math.inf)
    y = node.call("attention", q, k, v, mask, scale=node["scale"], causal=causal)
    return joined_heads(node, y) if query.rank == 3 else y, k, v


def rotated(
    node: NodeContext,
    heads: Value,
    cos: Value,
    sin: Value,
    positions: Value | None,
    width: Size,
    interleaved: int,
) -> Value:
    """The first `width` elements of each head, or with 0, all."""
    pairs = (width or heads.shape[-1]) // 2

    def angles(table: Value) -> Value:
        table = node.call("gather", table, positions) if positions else table
        table = table if table.shape[-1] == pairs else node.trace.cut(table, -1, 0, pairs)
        return node.trace.reshape(table, (table.shape[0], 1, *table.shape[1:]))

    return node.call("rotary_embedding", heads, angles(cos), angles(sin), interleaved=bool(interleaved))


def _rotary_embedding(
    node: NodeContext, x: Value, cos: Value, sin: Value, positions: Value | None = None
) -> Value:
    heads = split_heads(node, x, node["num_heads"])
    positions = positions and from_the_start(node, positions, cos.shape[0])
    y = rotated(node, heads, cos, sin, positions, node["rotary_embedding_dim"], node["interleaved"])
    return joined_heads(node, y) if x.rank == 3 else y


CONVERTERS: Converters = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
