"""Fused norms, activations and products. They are written out, and the compiler fuses them again."""

from typing import Any

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import NodeContext, from_the_start, plus
from dynfuse.onnx_import.converters.images import convolution
from dynfuse.onnx_import.converters.layers import gemm, layer_normalization, product
from dynfuse.onnx_import.converters.recurrent import activated
from dynfuse.onnx_import.microsoft.declarations import declare
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value

Results = tuple[Value | None, ...]


def _gelu(node: NodeContext, x: Value, bias: Value | None = None) -> Value:
    return node.call("gelu", plus(node, x, bias), approximate="tanh" if "Fast" in node.operator else None)


def _gemm_gelu(node: NodeContext, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return _gelu(node, product(node, x, weights), bias)


def _quick_gelu(node: NodeContext, x: Value) -> Value:
    if node["alpha"] == 1:
        return node.call("silu", x)
    return node.call("mul", x, node.call("sigmoid", node.call("mul", x, node["alpha"])))


def _layer_norm(node: NodeContext, x: Value, scale: Value, bias: Value | None = None) -> Results:
    return layer_normalization(node, x, *filter(None, (scale, bias)))


def _rms_norm(node: NodeContext, x: Value, scale: Value) -> Value:
    wide = max(x.dtype, scale.dtype, key=lambda dtype: dtype.itemsize)
    operands = (node.trace.cast(each, wide) for each in (x, scale))
    y = node.call("rms_norm", *operands, axis=node["axis"], eps=node["epsilon"])
    return node.trace.cast(y, scale.dtype)


def _skip_layer_norm(
    node: NodeContext,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
) -> Results:
    total = plus(node, x, bias, skip)
    return node.call("layer_norm", total, gamma, beta, eps=node["epsilon"]), None, None, total


def _skip_rms_norm(
    node: NodeContext, x: Value, skip: Value, gamma: Value, bias: Value | None = None
) -> Results:
    total = plus(node, x, bias, skip)
    return node.call("rms_norm", total, gamma, eps=node["epsilon"]), None, None, total


def embed_layer_norm(
    node: NodeContext,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
) -> Results:
    """The second result counts each entry's unmasked tokens."""
    trace, call, (batch, length) = node.trace, node.call, ids.shape
    require(position_ids or length <= positions.shape[0], "it has more tokens than positions")

    def rows(table: Value, indices: Value) -> Value:
        return call("gather", table, from_the_start(node, indices, table.shape[0]))

    places = rows(positions, position_ids) if position_ids else trace.cut(positions, 0, 0, length)
    total = plus(node, rows(words, ids), places, segments and segment_ids and rows(segments, segment_ids))
    counts = (
        call("sum", call("eq", mask, 1), axis=[1]) if mask else trace.broadcast(trace.numbers(0), (batch,))
    )
    return call("layer_norm", total, gamma, beta, eps=node["epsilon"]), trace.cast(counts, DType.I32), total


def _fused_matmul(node: NodeContext, a: Value, b: Value) -> Value:
    def arranged(x: Value, side: str) -> Value:
        order = list(range(x.rank))
        if node[f"transBatch{side}"]:
            order = [*order[1:-1], order[0], order[-1]]
        return node.trace.transpose(x, [*order[:-2], *order[-2:][::-1]] if node[f"trans{side}"] else order)

    y = product(node, arranged(a, "A"), arranged(b, "B"))
    return y if node["alpha"] == 1 else node.call("mul", y, node["alpha"])


def _fused_gemm(node: NodeContext, a: Value, b: Value, c: Value | None = None) -> Value | None:
    y = gemm(node, a, b, c)
    parameters = (node[f"activation_{name}"] for name in ("alpha", "beta"))
    activation = activated(node, node["activation"], [[] if each is None else [each] for each in parameters])
    return y and activation(y)


def _fused_conv(
    node: NodeContext, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    y, parameters = plus(node, convolution(node, x, w, bias), residual), node["activation_params"] or []
    if node["activation"] == "Clip":
        return node.call("clamp", y, min=parameters[0], max=parameters[1])
    return (
        activated(node, node["activation"], [parameters[:1], parameters[1:]])(y) if node["activation"] else y
    )


_NORM: dict[str, Any] = {"domain": "", "axis": -1, "epsilon": 1e-5, "stash_type": 1}
WINDOW: dict[str, Any] = {
    "auto_pad": "NOTSET",
    "kernel_shape": list[int],
    "pads": list[int],
    "strides": list[int],
}

OPERATORS = [
    *(declare(name, _gelu) for name in ("Gelu", "BiasGelu", "FastGelu")),
    declare("EmbedLayerNormalization", embed_layer_norm, epsilon=1e-12, mask_index_type=int),
    declare(
        "FusedConv",
        _fused_conv,
        activation=str,
        activation_params=list[float],
        dilations=list[int],
        group=1,
        **WINDOW,
    ),
    declare(
        "FusedGemm",
        _fused_gemm,
        activation="",
        activation_alpha=float,
        activation_beta=float,
        alpha=1.0,
        beta=1.0,
        transA=0,
        transB=0,
    ),
    declare("FusedMatMul", _fused_matmul, alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0),
    declare("GemmFastGelu", _gemm_gelu),
    # ONNX Runtime writes these two in ONNX's own domain, in any opset.
    declare("LayerNormalization", _layer_norm, **_NORM),
    declare("SimplifiedLayerNormalization", _rms_norm, **_NORM),
    declare("QuickGelu", _quick_gelu, alpha=1.702),
    declare("SkipLayerNormalization", _skip_layer_norm, epsilon=1e-12),
    declare("SkipSimplifiedLayerNormalization", _skip_rms_norm, epsilon=1e-12),
]
