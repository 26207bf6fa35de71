"""Attention, MultiHeadAttention and their position embedding."""

import math
from typing import Any

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size
from dynfuse.onnx_import.converters.attention import joined_heads, rotated, split_heads
from dynfuse.onnx_import.converters.context import NodeContext, from_the_start, plus
from dynfuse.onnx_import.converters.layers import product
from dynfuse.onnx_import.converters.quantization import widened
from dynfuse.onnx_import.microsoft.declarations import Required, declare
from dynfuse.onnx_import.microsoft.layers import Results
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value


def _visible(node: NodeContext, mask: Value, batch: Size, keys: Size) -> Value:
    """A mask holds the ends of the keys, or their ends and then their starts, or a flag for each."""
    trace, call = node.trace, node.call
    require(1 <= mask.rank <= 3, f"a mask of rank {mask.rank} is not supported")
    if mask.rank > 1:
        return trace.reshape(call("gt", mask, 0), (mask.shape[0], 1, *[1] * (3 - mask.rank), *mask.shape[1:]))
    if mask.shape[0] not in (batch, 2 * batch):
        node.fixed([mask.shape[0], batch], "the meaning of its mask")
    has_starts = mask.shape[0] == 2 * batch
    require(has_starts or mask.shape[0] == batch, "its mask must have one or two numbers for each entry")
    bounds = trace.reshape(mask, (1 + has_starts, batch, 1, 1, 1))
    places = call("arange", stop=keys, dtype=mask.dtype)
    visible = call("lt", places, trace.item(bounds, 0, 0))
    return (
        call("logical_and", visible, call("ge", places, trace.item(bounds, 0, 1))) if has_starts else visible
    )


def _unidirectional(node: NodeContext, queries: Size, keys: Size, past: Size) -> Value:
    """A query sees the past and the new keys up to its own place. The last query sees every key."""
    call = node.call
    rows = node.trace.reshape(call("arange", stop=queries), (queries, 1))
    is_earlier = call("le", call("arange", stop=keys), call("add", rows, past))
    return call("logical_or", is_earlier, call("eq", rows, queries - 1))


def _attend(
    node: NodeContext, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None, past: Size
) -> Value:
    """The first `past` keys are from earlier runs."""
    queries, keys = q.shape[2], k.shape[2]
    if mask:
        penalty = node.trace.numbers(node["mask_filter_value"], q.dtype)
        bias = plus(node, node.call("where", _visible(node, mask, q.shape[0], keys), 0, penalty), bias)
    causal = "end" if node["unidirectional"] else None
    if causal and queries not in (1, keys - past):
        visible, causal = _unidirectional(node, queries, keys, past), None
        bias = node.call("where", visible, bias, -math.inf) if bias else visible
    return joined_heads(
        node, node.call("attention", q, k, v, bias, scale=node["scale"] or None, causal=causal)
    )


def _attention(
    node: NodeContext,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
) -> Results:
    require(not node["do_rotary"], "do_rotary is not supported")
    require(
        not (node["past_present_share_buffer"] or past_length), "past_present_share_buffer is not supported"
    )
    trace, projected = node.trace, plus(node, product(node, x, weights), bias)
    sizes = node["qkv_hidden_sizes"]
    parts = trace.results("split", projected, sizes=sizes, parts=None if sizes else 3)
    q, k, v = (split_heads(node, each, node["num_heads"]) for each in parts)
    if past:
        k, v = (trace.join([trace.item(past, 0, at), new], 2) for at, new in enumerate((k, v)))
    present = trace.stack([k, v], 0) if any(node.is_used[1:]) else None
    return _attend(node, q, k, v, mask, attention_bias, k.shape[2] - q.shape[2]), present


def _quantized_attention(
    node: NodeContext,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
) -> Results:
    x, weights = widened(node, x, x_scale, x_zero), widened(node, weights, weight_scale, weight_zero)
    cast = node.trace.cast
    return _attention(node, cast(x, bias.dtype), cast(weights, bias.dtype), bias, mask, past)


def _multi_head_attention(
    node: NodeContext,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
) -> Results:
    require(not (past_length or beams), "a cache that is shared between past and present is not supported")
    trace, heads = node.trace, node["num_heads"]
    # Keys and values of rank 4 were projected earlier, with their bias.
    given = list(filter(None, (query, key, value)))
    if given[-1].rank == 5:
        packed, count = given.pop(), 3 - len(given)
        shape = (*packed.shape[:2], heads * packed.shape[4])
        given += [trace.reshape(trace.item(packed, 3, at), shape) for at in range(count)]
    require(len(given) == 3, "it needs a query, a key and a value")
    if bias:
        biases = trace.results(
            "split", bias, sizes=[*[given[0].shape[-1]] * 2, bias.shape[0] - 2 * given[0].shape[-1]]
        )
        given = [plus(node, x, own if x.rank == 3 else None) for x, own in zip(given, biases, strict=True)]
    q, k, v = (split_heads(node, each, heads) for each in given)
    require(bool(past_key) == bool(past_value), "it needs both past keys and past values, or neither")
    if past_key and past_value:
        k, v = trace.join([past_key, k], 2), trace.join([past_value, v], 2)
    return _attend(node, q, k, v, mask, attention_bias, past_key.shape[2] if past_key else 0), k, v


def position_ids(node: NodeContext, starts: Value, length: Size) -> Value:
    """[entries, length], counting up from each start."""
    firsts = node.trace.reshape(node.trace.cast(starts, DType.I64), (-1, 1))
    return node.call("add", firsts, node.call("arange", stop=length))


def _rotary_embedding(node: NodeContext, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    require(not node["is_packed_batching"], "is_packed_batching is not supported")
    require(node["scale"] == 1, "a scale is not supported")
    heads = split_heads(node, x, node["num_heads"] or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.rank < 2:
        positions = position_ids(node, node.trace.reshape(positions, ()), heads.shape[2])
    positions = from_the_start(node, positions, cos.shape[0])
    y = rotated(node, heads, cos, sin, positions, node["rotary_embedding_dim"], node["interleaved"])
    return joined_heads(node, y) if x.rank == 3 else y


_COMMON: dict[str, Any] = {
    "num_heads": Required(int),
    "mask_filter_value": -10000.0,
    "scale": float,
    "unidirectional": 0,
}
_PROJECTING: dict[str, Any] = {"do_rotary": 0, "past_present_share_buffer": 0, **_COMMON}

OPERATORS = [
    declare("Attention", _attention, qkv_hidden_sizes=list[int], rotary_embedding_dim=int, **_PROJECTING),
    declare("MultiHeadAttention", _multi_head_attention, **_COMMON),
    declare("QAttention", _quantized_attention, **_PROJECTING),
    declare(
        "RotaryEmbedding",
        _rotary_embedding,
        interleaved=0,
        is_packed_batching=0,
        num_heads=0,
        rotary_embedding_dim=0,
        scale=1.0,
    ),
]
