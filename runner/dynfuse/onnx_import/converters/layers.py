"""Matrix products and normalization."""

import math

from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.element_types import read_dtype
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value


def _as_rows(node: NodeContext, b: Value) -> Value | None:
    """The transpose of a matrix of weights, plain or quantised, as `linear` takes it. None for any other."""
    parts = b.operands("dequantize") or (b,)
    if b.rank != 2 or not all(part.is_numeric for part in parts):
        return None
    rows = [node.trace.transposed_weights(part) if part.rank == 2 else part for part in parts]
    if b.call is None:
        return rows[0]
    return node.call("dequantize", *rows, **{**b.call.attributes, "axis": 1 - b.call.attributes["axis"] % 2})


def product(node: NodeContext, a: Value, b: Value) -> Value:
    if a.content is None and (rows := _as_rows(node, b)):
        return node.call("linear", a, rows)
    return node.call("matmul", a, b)


def gemm(node: NodeContext, a: Value, b: Value, c: Value | None = None) -> Value | None:
    if not a.dtype.is_float:
        return None
    beta = 1 if node["beta"] is None else node["beta"]
    c = c if beta else None
    is_plain = node["alpha"] == 1 and not node["transA"] and b.rank == 2
    has_bias = c is None or (beta == 1 and c.shape == b.shape[not node["transB"] :][:1])
    if is_plain and has_bias and (rows := b if node["transB"] else _as_rows(node, b)):
        return node.call("linear", a, rows, c)
    if a.rank != 2:
        return None
    flags = {"transpose_a": bool(node["transA"]), "transpose_b": bool(node["transB"])}
    return node.call("gemm", a, b, c, alpha=node["alpha"], beta=beta, **flags)


def _batch_normalization(node: NodeContext, x: Value, *statistics: Value) -> Value:
    require(not node["training_mode"] and len(node.is_used) == 1, "training mode is not supported")
    require(node["spatial"] != 0, "spatial=0 is not supported")
    # In f32 if the statistics are, since a variance may not fit in f16.
    dtype = max((x, *statistics), key=lambda value: value.dtype.itemsize).dtype
    # A vector is a batch of one channel.
    channels = node.trace.reshape(x, (*x.shape, 1)) if x.rank == 1 else x
    widened = [node.trace.cast(value, dtype) for value in (channels, *statistics)]
    y = node.call("batch_norm", *widened, axis=1, eps=node["epsilon"])
    return node.trace.reshape(node.trace.cast(y, x.dtype), x.shape)


def _group_normalization(node: NodeContext, x: Value, *affine: Value) -> Value:
    trace, groups = node.trace, node["num_groups"]
    if node.version < 21:
        # Then, there was a scale and a bias for each group.
        shape = (groups, x.shape[1] // groups)
        spread = (trace.broadcast(trace.reshape(each, (groups, 1)), shape) for each in affine)
        affine = tuple(trace.reshape(each, (-1,)) for each in spread)
    return node.call("group_norm", x, *affine, groups=groups, axis=1, eps=node["epsilon"])


def layer_normalization(node: NodeContext, x: Value, *affine: Value) -> tuple[Value, ...]:
    trace, axis, eps = node.trace, node.axis(x.rank), node["epsilon"]
    y = node.call("layer_norm", x, *affine, axis=axis - x.rank, eps=eps)
    if not any(node.is_used[1:]):
        return (y,)
    rows = {"axis": list(range(axis, x.rank)), "keepdims": True}
    stashed = trace.cast(x, read_dtype(node["stash_type"]))
    mean = node.call("mean", stashed, **rows)
    variance = node.call("mean", node.call("pow", node.call("sub", stashed, mean), 2), **rows)
    return y, mean, node.call("rsqrt", node.call("add", variance, eps))


def _rms_normalization(node: NodeContext, x: Value, scale: Value) -> Value | None:
    if x.dtype is not scale.dtype:
        return None
    return node.call("rms_norm", x, scale, axis=node["axis"], eps=node["epsilon"])


def _local_response_normalization(node: NodeContext, x: Value) -> Value:
    size, lines = node["size"], (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    window = {
        "kernel": [size, 1],
        "stride": [1],
        "padding": [(size - 1) // 2, size // 2, 0, 0],
        "count_padding": True,
    }
    squares = node.call(
        "avg_pool2d", node.trace.reshape(node.call("pow", x, 2), lines), layout="nchw", **window
    )
    level = node.call(
        "add", node.call("mul", node.trace.reshape(squares, x.shape), node["alpha"]), node["bias"]
    )
    return node.call("div", x, node.call("pow", level, node["beta"]))


CONVERTERS: Converters = {
    "BatchNormalization": _batch_normalization,
    "Einsum": lambda node, *inputs: node.call("einsum", *inputs, equation=node["equation"]),
    "Gemm": gemm,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": lambda node, *inputs: node.call(
        "instance_norm", *inputs, axis=1, eps=node["epsilon"]
    ),
    "LRN": _local_response_normalization,
    "LayerNormalization": layer_normalization,
    "MatMul": product,
    "RMSNormalization": _rms_normalization,
}
