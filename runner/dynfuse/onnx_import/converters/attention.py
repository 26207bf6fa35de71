"""Attention and its position embedding."""

import math

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value

_HEADS_FIRST = [0, 2, 1, 3]


def _split_heads(node: NodeContext, x: Value, attribute: str) -> Value:
    if x.rank == 4:
        return x
    heads = node[attribute]
    require(x.rank == 3 and heads, f"its inputs must have rank 4, or rank 3 beside {attribute}")
    split = node.trace.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return node.call("transpose", split, perm=_HEADS_FIRST)


def _joined_heads(node: NodeContext, y: Value) -> Value:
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
    q = _split_heads(node, query, "q_num_heads")
    k, v = (_split_heads(node, each, "kv_num_heads") for each in (key, value))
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
    return _joined_heads(node, y) if query.rank == 3 else y, k, v


def _rotary_embedding(
    node: NodeContext, x: Value, cos: Value, sin: Value, positions: Value | None = None
) -> Value:
    heads = _split_heads(node, x, "num_heads")
    pairs = (node["rotary_embedding_dim"] or heads.shape[-1]) // 2

    def angles(table: Value) -> Value:
        table = node.call("gather", table, positions) if positions else table
        table = table if table.shape[-1] == pairs else node.trace.cut(table, -1, 0, pairs)
        return node.trace.reshape(table, (table.shape[0], 1, *table.shape[1:]))

    y = node.call("rotary_embedding", heads, angles(cos), angles(sin), interleaved=bool(node["interleaved"]))
    return _joined_heads(node, y) if x.rank == 3 else y


CONVERTERS: Converters = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
