"""GroupQueryAttention, which writes its keys and values into a cache."""

import math

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size, agree, maximum
from dynfuse.onnx_import.converters.attention import joined_heads, rotated, split_heads
from dynfuse.onnx_import.converters.context import NodeContext, from_the_start
from dynfuse.onnx_import.microsoft.attention import position_ids
from dynfuse.onnx_import.microsoft.declarations import Required, declare
from dynfuse.onnx_import.microsoft.layers import Results
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value


def _group_query_attention(
    node: NodeContext,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_keys: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
) -> Results:
    """`last_keys` holds the position of each entry's last token."""
    trace, call, heads, shared = node.trace, node.call, node["num_heads"], node["kv_num_heads"]
    is_plain = node["k_quant_type"] == node["v_quant_type"] == "NONE" and not node["sliding_window_cache"]
    require(is_plain and not (key_scale or value_scale), "a quantised or sliding cache is not supported")
    require(not (query_norm or key_norm), "norms of the queries and keys are not supported")
    require(node["causal"], "causal=0 is not supported")
    if key and value:
        q, k, v = split_heads(node, query, heads), *(split_heads(node, each, shared) for each in (key, value))
    else:
        q, k, v = trace.results(
            "split", split_heads(node, query, heads + 2 * shared), sizes=[heads, shared, shared], axis=1
        )
    length, total = q.shape[2], node.size(total_length, "its total_sequence_length")
    require(agree(k.shape[2], length), "it needs as many new keys as queries")
    require((past_key and past_value) or agree(total, length), "its total length needs a past")
    # A first prompt has no past, and may be padded at its end.
    is_prompt, last = call("eq", trace.numbers(total), length), trace.reshape(last_keys, q.shape[:1])
    offsets = call("where", is_prompt, 0, call("relu", call("sub", last, length - 1)))
    own = position_ids(node, offsets, length)
    if node["do_rotary"]:
        require(cos and sin, "do_rotary needs the tables of cos and sin")
        assert cos and sin
        places = own
        if positions:
            places = from_the_start(node, _given_positions(node, positions, length, is_prompt), cos.shape[0])
        q, k = (
            rotated(node, x, cos, sin, places, 2 * cos.shape[-1], node["rotary_interleaved"]) for x in (q, k)
        )

    def cached(past: Value | None, new: Value) -> Value:
        if past is None:
            return new
        room = maximum(total - past.shape[2], 0)
        roomy = past if room == 0 else call("pad", past, pads=[[0, 0], [0, 0], [0, room], [0, 0]])
        return call("update", roomy, new, offsets, axis=2)

    k, v = cached(past_key, k), cached(past_value, v)
    if bias:
        bias = call("pad", bias, pads=[[0, 0], [0, 0], [0, 0], [0, k.shape[2] - bias.shape[3]]])
    keys = call("arange", stop=k.shape[2])
    behind = call("sub", trace.reshape(own, (q.shape[0], 1, length, 1)), keys)
    visible = trace.numbers(True, DType.BOOL)
    if length != 1 and is_prompt.uniform is not False:
        visible = call("le", keys, trace.reshape(trace.cast(last, DType.I64), (q.shape[0], 1, 1, 1)))
    if node["local_window_size"] >= 0:
        visible = call("logical_and", visible, call("lt", behind, node["local_window_size"]))
    if node["softcap"] or sinks or node["smooth_softmax"] == 1:
        y = _written_out(node, q, k, v, bias, call("logical_and", visible, call("ge", behind, 0)), sinks)
    else:
        mask = call("where", visible, bias, -math.inf) if bias else visible
        y = call("attention", q, k, v, mask, offsets, scale=node["scale"] or None, causal=True)
    return joined_heads(node, y), k, v


def _given_positions(node: NodeContext, positions: Value, length: Size, is_prompt: Value) -> Value:
    """In a first prompt, every entry counts up from the first position of all."""
    trace = node.trace
    require(positions.rank == 2, "its position_ids must be shaped [batch, length]")
    counted = position_ids(node, trace.cut(trace.reshape(positions, (-1,)), 0, 0, 1), length)
    return node.call("where", is_prompt, counted, trace.cast(trace.cut(positions, 1, 0, length), DType.I64))


def _written_out(
    node: NodeContext, q: Value, k: Value, v: Value, bias: Value | None, visible: Value, sinks: Value | None
) -> Value:
    """For a cap on the scores, or a sink: one more score in the softmax, which has no value."""
    trace, call, (batch, heads, length, dim) = node.trace, node.call, q.shape
    shared, keys = k.shape[1:3]
    grouped = (batch, shared, heads // shared * length)
    scores = call("matmul", trace.reshape(q, (*grouped, dim)), k, transpose_b=True)
    scale = node["scale"] or 1 / math.sqrt(node.fixed(dim, "the size of its heads"))
    scores = call("mul", trace.reshape(scores, (batch, heads, length, keys)), scale)
    if cap := node["softcap"]:
        scores = call("mul", call("tanh", call("div", scores, cap)), cap)
    scores = call("where", visible, call("add", scores, bias) if bias else scores, -math.inf)
    if sinks or node["smooth_softmax"] == 1:
        sink = trace.reshape(sinks, (heads, 1, 1)) if sinks else trace.numbers(0, q.dtype)
        scores = trace.join([scores, trace.broadcast(sink, (batch, heads, length, 1))], 3)
    # A query that sees no key has a softmax of NaN.
    weights = call("where", visible, trace.cut(call("softmax", scores), 3, 0, keys), 0)
    weights = trace.reshape(weights, (*grouped, keys))
    return trace.reshape(call("matmul", weights, v), (batch, heads, length, v.shape[3]))


OPERATORS = [
    declare(
        "GroupQueryAttention",
        _group_query_attention,
        causal=1,
        do_rotary=0,
        k_quant_type="NONE",
        kv_cache_bit_width=int,
        kv_num_heads=Required(int),
        local_window_size=-1,
        num_heads=Required(int),
        qk_output=0,
        rotary_interleaved=0,
        scale=float,
        sliding_window_cache=0,
        smooth_softmax=0,
        softcap=0.0,
        v_quant_type="NONE",
    )
]
