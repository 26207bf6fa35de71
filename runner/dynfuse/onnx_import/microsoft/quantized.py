"""Operators on 8-bit tensors. Each is its float operator, between dequantising and quantising."""

from collections.abc import Callable
from functools import partial

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters import quantization
from dynfuse.onnx_import.converters.context import Converter, NodeContext, plus
from dynfuse.onnx_import.converters.images import average_pool, whole_window_average
from dynfuse.onnx_import.converters.layers import gemm
from dynfuse.onnx_import.converters.quantization import (
    dynamically_quantized,
    is_single,
    quantized,
    scaled_bias,
    scaled_product,
    widened,
)
from dynfuse.onnx_import.converters.recurrent import recurrent_layer
from dynfuse.onnx_import.converters.shaping import flattened
from dynfuse.onnx_import.microsoft.declarations import Required, declare
from dynfuse.onnx_import.microsoft.layers import WINDOW, Results, embed_layer_norm
from dynfuse.ops.rules import inverse_order, require
from dynfuse.tracing.values import Value


def _unary(function: Callable[[NodeContext, Value], Value]) -> Converter:
    def convert(
        node: NodeContext,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        order = [0, x.rank - 1, *range(1, x.rank - 1)] if node["channels_last"] else list(range(x.rank))
        y = function(node, node.trace.transpose(widened(node, x, x_scale, x_zero), order))
        y = node.trace.transpose(y, inverse_order(order))
        return quantized(node, y, scale, zero, node.trace.element_type(x))

    return convert


def _binary(
    node: NodeContext,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    operator = node.operator.removeprefix("QLinear").lower()
    y = node.call(operator, widened(node, a, a_scale, a_zero), widened(node, b, b_scale, b_zero))
    return quantized(node, y, scale, zero, node.trace.element_type(a))


def _triples(node: NodeContext, inputs: tuple[Value, ...]) -> list[Value]:
    require(len(inputs) % 3 == 0, "each tensor needs a scale and a zero point")
    return [widened(node, *each) for each in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)]


def _concat(node: NodeContext, scale: Value, zero: Value, *parts: Value) -> Value:
    return quantized(node, node.trace.join(_triples(node, parts), node["axis"]), scale, zero)


def _where(node: NodeContext, condition: Value, *others: Value) -> Value:
    return quantized(
        node, node.call("where", condition, *_triples(node, others[:-2])), others[-2], others[-1]
    )


def _softmax(node: NodeContext, x: Value) -> Value:
    if node["opset"] >= 13:
        return node.call("softmax", x, axis=node["axis"])
    return node.trace.reshape(node.call("softmax", flattened(node, x, node.axis(x.rank))), x.shape)


def _average_pool(node: NodeContext, x: Value) -> Value:
    overhangs = node["ceil_mode"] and not node["auto_pad"].startswith("SAME")
    return (whole_window_average if overhangs and node["count_include_pad"] else average_pool)(node, x)


def _global_pool(node: NodeContext, x: Value) -> Value:
    return node.call("mean", x, axis=list(range(2, x.rank)), keepdims=True)


def _gemm(
    node: NodeContext,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value | None:
    bias = c and node.call("mul", scaled_bias(node, c, a_scale, b_scale), node["alpha"])
    y = gemm(
        node,
        widened(node, a, a_scale, a_zero),
        widened(node, b, b_scale, b_zero, 0 if node["transB"] else 1),
        bias,
    )
    return quantized(node, y, scale, zero) if y and scale else y


def _matmul_to_float(
    node: NodeContext,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """It stands for a product of integers times the scales, so those broadcast against the result."""
    trace, one = node.trace, node.trace.numbers(1, DType.F32)
    # A scale that its operand can take costs nothing there.
    a_own = a_scale if is_single(a_scale) else one
    b_own = b_scale if is_single(b_scale) or _is_per_column(b_scale, b) else one
    y = scaled_product(node, a, a_own, a_zero, b, b_own, b_zero)
    for scale, own in ((a_scale, a_own), (b_scale, b_own)):
        y = y if own is scale else node.call("mul", y, trace.broadcast(trace.cast(scale, DType.F32), y.shape))
    return plus(node, trace.cast(y, a_scale.dtype), bias)


def _is_per_column(scale: Value, b: Value) -> bool:
    return b.rank > 1 and scale.shape in (b.shape[-1:], (*[1] * (b.rank - 1), b.shape[-1]))


def _rounded(node: NodeContext, x: Value) -> Value:
    return widened(node, *dynamically_quantized(node, x))


def _dynamic_matmul(
    node: NodeContext,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    codes, a_scale, a_zero = dynamically_quantized(node, a)
    return _matmul_to_float(node, codes, b, a_scale, b_scale, a_zero, b_zero, bias)


def _dynamic_lstm(
    node: NodeContext,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None,
    lengths: Value | None,
    first_hidden: Value | None,
    first_cell: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
) -> Results:
    """Its weights are transposed, with a scale for each direction or for each column."""

    def weights(*parts: Value) -> Value:
        def of_direction(way: int) -> Value:
            codes, scale, zero = (
                node.trace.derived(each, (way, "T"), lambda content: content[way].T) for each in parts
            )
            return widened(node, codes, scale, zero, axis=0)

        return node.trace.stack(
            [of_direction(way) for way in range(node.fixed(w.shape[0], "its directions"))], 0
        )

    others = biases, lengths, first_hidden, first_cell, peepholes
    return recurrent_layer(
        node,
        x,
        weights(w, w_scale, w_zero),
        weights(r, r_scale, r_zero),
        *others,
        operand=partial(_rounded, node),
    )


def _embed_layer_norm(
    node: NodeContext,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
) -> Results:
    return embed_layer_norm(
        node,
        ids,
        segment_ids,
        widened(node, words, word_scale, word_zero),
        widened(node, positions, position_scale, position_zero),
        segments and segment_scale and widened(node, segments, segment_scale, segment_zero),
        widened(node, gamma, gamma_scale, gamma_zero),
        widened(node, beta, beta_scale, beta_zero),
        mask,
    )


OPERATORS = [
    declare("DequantizeLinear", quantization.dequantize_linear, axis=1),
    declare(
        "DynamicQuantizeLSTM",
        _dynamic_lstm,
        activation_alpha=list[float],
        activation_beta=list[float],
        activations=list[str],
        clip=float,
        direction="forward",
        hidden_size=int,
        input_forget=0,
    ),
    declare("DynamicQuantizeMatMul", _dynamic_matmul),
    declare("MatMulIntegerToFloat", _matmul_to_float),
    declare("QEmbedLayerNormalization", _embed_layer_norm, epsilon=1e-12),
    declare("QGemm", _gemm, alpha=1.0, transA=0, transB=0),
    declare("QLinearAdd", _binary),
    declare(
        "QLinearAveragePool",
        _unary(_average_pool),
        ceil_mode=0,
        channels_last=0,
        count_include_pad=0,
        **WINDOW,
    ),
    declare("QLinearConcat", _concat, axis=Required(int)),
    declare("QLinearGlobalAveragePool", _unary(_global_pool), channels_last=0),
    declare(
        "QLinearLeakyRelu",
        _unary(lambda node, x: node.call("leaky_relu", x, alpha=node["alpha"])),
        alpha=0.01,
    ),
    declare("QLinearMul", _binary),
    declare("QLinearSigmoid", _unary(lambda node, x: node.call("sigmoid", x))),
    declare("QLinearSoftmax", _unary(_softmax), axis=-1, opset=Required(int)),
    declare("QLinearWhere", _where),
    declare("QuantizeLinear", quantization.quantize_linear, axis=1),
]
