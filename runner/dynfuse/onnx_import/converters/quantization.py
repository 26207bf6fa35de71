"""Quantised tensors. Each becomes a `dequantize`, so a product reads its operands' codes."""

from collections.abc import Callable

import numpy as np
import onnx

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import agree, is_symbolic
from dynfuse.onnx_import.converters.casts import converted, limits
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.converters.images import convolution
from dynfuse.onnx_import.converters.layers import product
from dynfuse.onnx_import.element_types import NARROW, read_dtype, type_name
from dynfuse.ops.rules import replaced, require
from dynfuse.tracing.folding import evaluated
from dynfuse.tracing.values import Value

_FLOAT_FORMATS = {"float8e4m3fn": "e4m3", "float8e5m2": "e5m2"}
_FORMATS = {"int8": "i8", "uint8": "u8", **_FLOAT_FORMATS}


def is_single(parameter: Value) -> bool:
    return all(size == 1 for size in parameter.shape)


def _spread(node: NodeContext, parameter: Value, x: Value, axis: int, group: int | None) -> Value:
    """A scale or a zero point, shaped to broadcast against `x`."""
    trace = node.trace
    if is_single(parameter):
        return trace.reshape(parameter, ())
    axis = node.axis(x.rank, axis)
    if not group:
        # A symbolic size may turn out to be 1.
        length = -1 if is_symbolic(parameter.shape) else x.shape[axis]
        return trace.reshape(parameter, (length, *[1] * (x.rank - 1 - axis)))
    blocks = (x.shape[axis] + group - 1) // group
    require(group > 0 and parameter.rank == x.rank, "its blocks need a positive size, and a scale for each")
    parameter = trace.reshape(parameter, replaced(x.shape, axis, blocks))
    return node.call(
        "gather", parameter, node.call("floor_div", node.call("arange", stop=x.shape[axis]), group), axis=axis
    )


def _shortened(node: NodeContext, zero: Value | None) -> Value | None:
    """Zero points that are all alike are one number, and 0 is none."""
    if zero is None or zero.uniform == 0:
        return None
    return zero if zero.uniform is None else node.trace.numbers(zero.uniform, zero.dtype)


def _for_each(node: NodeContext, scale: Value, zero: Value | None) -> Value:
    """One scale may serve many zero points."""
    if zero and is_single(scale) and not is_single(zero):
        return node.trace.broadcast(node.trace.reshape(scale, ()), zero.shape)
    return scale


def _bits(node: NodeContext, q: Value) -> Value | None:
    """Of 8-bit floats that are constants, or that `quantized` made, perhaps with views in between."""
    if q.is_numeric:
        narrow = onnx.helper.tensor_dtype_to_np_dtype(node.trace.element_type(q))
        return node.trace.derived(q, "bits", lambda x: x.astype(narrow).view(np.uint8))
    if q.call and q.call.operator in ("reshape", "transpose") and q.call.inputs[0] in node.trace.narrow:
        bits = _bits(node, q.call.inputs[0])
        return bits and node.call(q.call.operator, bits, **q.call.attributes)
    return next(iter(q.operands("dequantize")), None)


def quantized(
    node: NodeContext,
    x: Value,
    scale: Value,
    zero: Value | None,
    to: int | None = None,
    axis: int = -1,
    group: int | None = None,
) -> Value:
    """In the zero point's type, or else in `to`."""
    trace, call = node.trace, node.call
    to = trace.element_type(zero) if zero else to or onnx.TensorProto.UINT8
    dtype, own, zero = read_dtype(to), _FORMATS.get(type_name(to)), _shortened(node, zero)
    if own and (dtype.is_integer or (not zero and node["saturate"] != 0)):
        codes = call(
            "quantize", x, _for_each(node, scale, zero), zero, axis=axis, group=group or None, to=own
        )
        return (
            trace.typed(call("dequantize", codes, 1, format=own, to=dtype), to) if dtype.is_float else codes
        )
    steps = call("div", x, trace.cast(_spread(node, scale, x, axis, group), x.dtype))
    steps = trace.cast(call("round", steps) if dtype.is_integer else steps, x.dtype.computed)
    if zero:
        steps = call("add", steps, trace.cast(_spread(node, zero, x, axis, group), steps.dtype))
    if dtype.is_float:
        return converted(node, steps, to)
    steps = call("clamp", steps, min=limits(to).min, max=limits(to).max) if to in NARROW else steps
    return trace.typed(trace.cast(steps, dtype), to)


def dequantized(
    node: NodeContext,
    q: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = -1,
    group: int | None = None,
) -> Value:
    """In the scale's type. Constant codes are made signed and packed, as the fastest kernels take them."""
    trace, element_type, packing = node.trace, node.trace.element_type(q), None
    name = type_name(element_type)
    if name in _FLOAT_FORMATS and (bits := _bits(node, q)):
        q, packing = bits, _FLOAT_FORMATS[name]
    elif q.dtype.is_float:
        y, *factors = (each and trace.cast(each, scale.dtype.computed) for each in (q, zero, scale))
        assert y
        for operator, factor in zip(("sub", "mul"), factors, strict=True):
            y = node.call(operator, y, _spread(node, factor, q, axis, group)) if factor else y
        return trace.cast(y, scale.dtype)
    elif q.is_numeric and q.dtype.itemsize == 1 and (zero is None or zero.is_numeric):
        packing = "int4" if element_type in NARROW else None
        if q.dtype.is_unsigned:
            middle = 1 << limits(element_type).bits - 1
            q, zero = (_signed(node, each, middle) for each in (q, zero or trace.numbers(0, q.dtype)))
    zero = _shortened(node, zero)
    scale = _for_each(node, scale, zero)
    return node.call("dequantize", q, scale, zero, axis=axis, group=group or None, format=packing)


def _signed(node: NodeContext, codes: Value, middle: int) -> Value:
    dtype = codes.dtype.numpy if codes.dtype.is_float else np.int8
    return node.trace.derived(codes, ("less", middle), lambda x: (x - x.dtype.type(middle)).astype(dtype))


def widened(node: NodeContext, q: Value, scale: Value, zero: Value | None = None, axis: int = -1) -> Value:
    """`dequantized`, in f32."""
    return dequantized(node, q, node.trace.cast(scale, DType.F32), zero, axis)


def dynamically_quantized(node: NodeContext, x: Value) -> tuple[Value, Value, Value]:
    """Codes, a scale and a zero point, for the range of `x` and 0."""
    call = node.call
    low, high = call("minimum", call("min", x), 0), call("maximum", call("max", x), 0)
    scale = call("where", call("eq", low, high), 1, call("div", call("sub", high, low), 255))
    zero = node.trace.cast(call("round", call("div", call("neg", low), scale)), DType.U8)
    return quantized(node, x, scale, zero), scale, zero


def _parameters(node: NodeContext, scale: Value) -> tuple[int, int | None]:
    """The axis and the size of the blocks."""
    require(node["axis"] is not None or scale.shape in ((), (1,)), "its scale must be one number")
    return node["axis"] or 0, node["block_size"]


def quantize_linear(node: NodeContext, x: Value, scale: Value, zero: Value | None = None) -> Value:
    precision = read_dtype(node["precision"]) if node["precision"] else scale.dtype
    x = node.trace.cast(x, precision if precision.is_float else DType.F32)
    return quantized(node, x, scale, zero, node["output_dtype"], *_parameters(node, scale))


def dequantize_linear(node: NodeContext, q: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = read_dtype(node["output_dtype"]) if node["output_dtype"] else scale.dtype
    scale = scale if dtype is scale.dtype else node.trace.cast(scale, DType.F32)
    y = node.trace.cast(dequantized(node, q, scale, zero, *_parameters(node, scale)), dtype)
    return _computed_now(node, y) if q.is_numeric and q.dtype is DType.I32 else y


def _computed_now(node: NodeContext, bias: Value) -> Value:
    """If it is constant. The precision may be f16, which holds neither a bias's integers nor their scale."""
    content = evaluated(bias)
    return bias if content is None else node.trace.array(content, bias.dtype)


def _of_integers(
    node: NodeContext,
    multiply: Callable[[NodeContext, Value, Value], Value],
    *operands: tuple[Value, Value | None, int],
) -> Value:
    """The product in i32 of two operands, each with its zero point and that one's axis."""
    trace = node.trace

    def centred(q: Value, zero: Value | None, axis: int) -> Value:
        require(q.dtype.itemsize == 1 and q.dtype.is_integer, f"it needs 8-bit integers, not {q.dtype}")
        zero = _shortened(node, zero)
        zero = _spread(node, zero, q, axis, None) if zero and zero.rank < 2 else zero
        # The cast of a copy is not folded, so the compiler still sees that these are bytes.
        zero = trace.copy(zero) if zero and not is_single(zero) else zero
        wide = trace.cast(q, DType.I32)
        return node.call("sub", wide, trace.cast(zero, DType.I32)) if zero else wide

    def unscaled(q: Value, zero: Value | None, axis: int) -> Value:
        return dequantized(node, q, trace.numbers(1, DType.F32), zero, axis)

    exact = multiply(node, *(centred(*each) for each in operands))
    if all(zero is None or zero.rank < 2 for _, zero, _ in operands):
        trace.in_floats[exact] = multiply(node, *(unscaled(*each) for each in operands))
    return exact


def _matmul_integer(
    node: NodeContext, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return _of_integers(node, product, (a, a_zero, -min(a.rank, 2)), (b, b_zero, -1))


def _conv_integer(
    node: NodeContext, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    return _of_integers(node, convolution, (x, x_zero, 1), (w, w_zero, 0))


def scaled_product(
    node: NodeContext,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
) -> Value:
    """In f32. The parameters are for rows of `a` and columns of `b`, perhaps other ones in each matrix."""
    rows, sides = -min(a.rank, 2), ((a, a_scale, a_zero), (b, b_scale, b_zero))
    if all(x.rank < 3 or each.rank < 2 or is_single(each) for x, *given in sides for each in given if each):
        return product(node, widened(node, *sides[0], rows), widened(node, *sides[1]))
    for summed, (_, *given) in zip((-1, -2), sides, strict=True):
        require(
            all(each.rank < 2 or agree(each.shape[summed], 1) for each in given if each),
            "its scales and zero points cannot vary along the axis that is summed",
        )
    a_scale = a_scale if a_scale.rank > 1 else _spread(node, a_scale, a, rows, None)
    scale = node.call("mul", *(node.trace.cast(each, DType.F32) for each in (a_scale, b_scale)))
    return node.call(
        "mul", converted(node, _matmul_integer(node, a, b, a_zero, b_zero), onnx.TensorProto.FLOAT), scale
    )


def _qlinear_matmul(node: NodeContext, *inputs: Value) -> Value:
    *operands, scale, zero = inputs
    return quantized(node, scaled_product(node, *operands), scale, zero, axis=-2)


def scaled_bias(node: NodeContext, bias: Value, *scales: Value) -> Value:
    """An integer bias, which counts in the product of its operands' scales."""
    scale = node.call("mul", *(node.trace.cast(each, DType.F32) for each in scales))
    return _computed_now(node, node.call("mul", node.trace.cast(bias, DType.F32), scale))


def _qlinear_conv(node: NodeContext, *inputs: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *biases = inputs
    bias = scaled_bias(node, biases[0], x_scale, w_scale) if biases else None
    y = convolution(node, widened(node, x, x_scale, x_zero), widened(node, w, w_scale, w_zero, 0), bias)
    return quantized(node, y, scale, zero, axis=1)


CONVERTERS: Converters = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": dynamically_quantized,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": quantize_linear,
}
