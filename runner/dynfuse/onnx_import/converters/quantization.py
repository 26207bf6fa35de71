"""Quantised tensors. Each becomes a `dequantize`, so products read their operands packed."""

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
from dynfuse.tracing.values import Value

_FLOAT_FORMATS = {"float8e4m3fn": "e4m3", "float8e5m2": "e5m2"}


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


def quantized(
    node: NodeContext,
    x: Value,
    scale: Value,
    zero: Value | None,
    to: int | None = None,
    axis: int = -1,
    group: int | None = None,
) -> Value:
    """In the zero point's type, or else in `to`. The quotient is taken in the type of `x`."""
    trace, call = node.trace, node.call
    to = trace.element_type(zero) if zero else to or onnx.TensorProto.UINT8
    dtype = read_dtype(to)
    steps = call("div", x, trace.cast(_spread(node, scale, x, axis, group), x.dtype))
    steps = trace.cast(call("round", steps) if dtype.is_integer else steps, x.dtype.computed)
    if zero and zero.uniform != 0:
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
    if q.is_numeric and name in _FLOAT_FORMATS:
        narrow = onnx.helper.tensor_dtype_to_np_dtype(element_type)
        q, packing = trace.derived(q, "bits", lambda x: x.astype(narrow).view(np.uint8)), _FLOAT_FORMATS[name]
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
    zero = None if zero is None or zero.uniform == 0 else zero
    return node.call("dequantize", q, scale, zero, axis=axis, group=group or None, format=packing)


def _signed(node: NodeContext, codes: Value, middle: int) -> Value:
    dtype = codes.dtype.numpy if codes.dtype.is_float else np.int8
    return node.trace.derived(codes, ("less", middle), lambda x: (x - x.dtype.type(middle)).astype(dtype))


def widened(node: NodeContext, q: Value, scale: Value, zero: Value | None = None, axis: int = -1) -> Value:
    """`dequantized`, in f32. One scale may serve many zero points."""
    scale = node.trace.cast(scale, DType.F32)
    if zero and is_single(scale) and not is_single(zero):
        scale = node.trace.broadcast(node.trace.reshape(scale, ()), zero.shape)
    return dequantized(node, q, scale, zero, axis)


def widened_matrices(node: NodeContext, q: Value, scale: Value, zero: Value | None, axis: int) -> Value:
    """An operand of a product, with parameters for its rows or columns, perhaps other ones in each matrix."""
    given = [each for each in (zero, scale) if each and not is_single(each)]
    if q.rank < 3 or all(each.rank < 2 for each in given):
        return widened(node, q, scale, zero, axis)
    summed = -1 if axis == -2 else -2
    require(
        all(each.rank < 2 or agree(each.shape[summed], 1) for each in given),
        "its scales and zero points cannot vary along the axis that is summed",
    )
    y = node.trace.cast(q, DType.F32)
    for operator, parameter in (("sub", zero), ("mul", scale)):
        if parameter:
            spread = parameter if parameter.rank > 1 else _spread(node, parameter, q, axis, None)
            y = node.call(operator, y, node.trace.cast(spread, DType.F32))
    return y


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
    return node.trace.cast(dequantized(node, q, scale, zero, *_parameters(node, scale)), dtype)


def _of_integers(
    node: NodeContext,
    multiply: Callable[[NodeContext, Value, Value], Value],
    *operands: tuple[Value, Value | None, int],
) -> Value:
    """The exact product of two operands, each with its zero point and that one's axis.

    Quantisers cast it to floats at once, and that cast gets a product which leaves the operands packed.
    """
    trace = node.trace

    def centred(q: Value, zero: Value | None, axis: int) -> Value:
        require(q.dtype.itemsize == 1 and q.dtype.is_integer, f"it needs 8-bit integers, not {q.dtype}")
        zero = _spread(node, zero, q, axis, None) if zero and zero.rank < 2 else zero
        wide = trace.cast(q, DType.I32)
        return node.call("sub", wide, trace.cast(zero, DType.I32)) if zero else wide

    def unscaled(q: Value, zero: Value | None, axis: int) -> Value:
        ones = trace.array(np.ones(node.fixed(zero.shape, "its zero points") if zero else ()), DType.F32)
        return dequantized(node, q, ones, zero, axis)

    exact = multiply(node, *(centred(*each) for each in operands))
    if all(zero is None or (zero.rank < 2 and (zero.is_numeric or not zero.rank)) for _, zero, _ in operands):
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


def _qlinear_matmul(node: NodeContext, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    left = widened_matrices(node, a, a_scale, a_zero, -min(a.rank, 2))
    right = widened_matrices(node, b, b_scale, b_zero, -1)
    return quantized(node, product(node, left, right), scale, zero, axis=-2)


def scaled_bias(node: NodeContext, bias: Value, *scales: Value) -> Value:
    """An integer bias, which counts in the product of its operands' scales."""
    scale = node.call("mul", *(node.trace.cast(each, DType.F32) for each in scales))
    return node.call("mul", node.trace.cast(bias, DType.F32), scale)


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
