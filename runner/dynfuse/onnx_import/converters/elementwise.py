"""Arithmetic, logic, activations and casts."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.tensors import read_dtype
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Exp Expm1 Floor Gelu IsNaN Log Log1p "
    "Mish Mul Neg PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh "
    "Erf"
)
#: Those whose inputs and attributes carry over as they are.
_DIRECT = {
    **{name: name.lower() for name in _SAME_NAME.split()},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"},
    **{"LeakyRelu": "leaky_relu", "HardSigmoid": "hard_sigmoid", "HardSwish": "hard_swish"},
}


def _direct(node: NodeContext, *inputs: Value) -> Value:
    return node.call(_DIRECT[node.operator], *inputs, **{name: node[name] for name in node.attributes})


def _chain(operator: str) -> Callable[..., Value]:
    return lambda node, *inputs: reduce(partial(node.call, operator), inputs)


def _div(node: NodeContext, a: Value, b: Value) -> Value:
    return node.call("div" if a.dtype.is_float else "trunc_div", a, b)


def _pow(node: NodeContext, base: Value, exponent: Value) -> Value:
    """In a type that holds both."""
    cast, dtypes = node.trace.cast, (base.dtype, exponent.dtype)
    if base.dtype is exponent.dtype or _holds(base.dtype, exponent):
        return node.call("pow", base, cast(exponent, base.dtype))
    if base.dtype.is_integer:
        wide = DType.I64 if exponent.dtype.is_integer else DType.F64
    else:
        wide = DType.F64 if DType.F64 in dtypes else DType.F32
    parts = [exponent]
    if wide.is_float and exponent.dtype.is_integer and exponent.dtype.itemsize >= wide.itemsize:
        # Rounding would make a large odd exponent even, and lose the sign.
        odd = node.call("fmod", exponent, 2)
        parts = [node.call("sub", exponent, odd), odd]
    powers = (node.call("pow", cast(base, wide), cast(part, wide)) for part in parts)
    return cast(_chain("mul")(node, *powers), base.dtype)


def _holds(dtype: DType, constant: Value) -> bool:
    if constant.content is None or not constant.is_numeric:
        return False
    with np.errstate(all="ignore"):
        return bool(constant.content.astype(dtype.numpy).tolist() == constant.content.tolist())


def _clip(node: NodeContext, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if node.version < 11:
        return node.call("clamp", x, min=node["min"], max=node["max"])
    if all(bound is None or bound.scalar is not None for bound in (low, high)) and x.content is None:
        return node.call("clamp", x, min=low and low.scalar, max=high and high.scalar)
    x = node.call("maximum", x, low) if low else x
    return node.call("minimum", x, high) if high else x


def _where(node: NodeContext, condition: Value, a: Value, b: Value) -> Value:
    y = node.call("where", condition, a, b)
    if condition.uniform is None or y.call is None:
        return y
    # Exporters write masks that hide nothing, and those would stand between the parts of an attention.
    return node.trace.broadcast(a if condition.uniform else b, y.shape)


def _is_inf(node: NodeContext, x: Value) -> Value:
    match bool(node["detect_negative"]), bool(node["detect_positive"]):
        case True, True:
            return node.call("isinf", x)
        case False, False:
            return node.call("lt", x, -math.inf)
    return node.call("eq", x, math.inf if node["detect_positive"] else -math.inf)


def _dropout(
    node: NodeContext, x: Value, ratio: Value | None = None, training: Value | None = None
) -> tuple[Value, ...]:
    is_random = node.number(training, "training_mode") and node.number(ratio, "its ratio") != 0
    require(not is_random, "training mode is not supported")
    mask = node.trace.numbers(1, DType.BOOL if node.version >= 10 else x.dtype)
    return x, node.trace.broadcast(mask, x.shape)


def _bit_shift(node: NodeContext, a: Value, b: Value) -> Value:
    require(node["direction"] in ("LEFT", "RIGHT"), "its direction must be LEFT or RIGHT")
    return node.call(f"shift_{node['direction'].lower()}", a, b)


def _by_axis(node: NodeContext, parameter: Value, x: Value) -> Value:
    """A scale or a zero point, shaped to broadcast against `x`."""
    require(not node["block_size"], "quantization in blocks is not supported")
    if parameter.shape in ((), (1,)):
        return node.trace.reshape(parameter, ())
    require(node.version >= 13, "its scale must be one number")
    return node.trace.reshape(parameter, (-1, *[1] * (x.rank - 1 - node.axis(x.rank))))


def _quantize(node: NodeContext, x: Value, scale: Value, zero: Value | None = None) -> Value:
    cast = node.trace.cast
    dtype = zero.dtype if zero else read_dtype(node["output_dtype"]) if node["output_dtype"] else DType.U8
    precision = read_dtype(node["precision"]) if node["precision"] else scale.dtype
    steps = node.call(
        "round", node.call("div", cast(x, precision), cast(_by_axis(node, scale, x), precision))
    )
    steps = cast(steps, precision.computed)
    return cast(node.call("add", steps, cast(_by_axis(node, zero, x), steps.dtype)) if zero else steps, dtype)


def _dequantize(node: NodeContext, x: Value, scale: Value, zero: Value | None = None) -> Value:
    cast, steps = node.trace.cast, node.trace.cast(x, DType.I32)
    steps = node.call("sub", steps, cast(_by_axis(node, zero, x), DType.I32)) if zero else steps
    y = node.call("mul", cast(steps, DType.F32), cast(_by_axis(node, scale, x), DType.F32))
    return cast(y, read_dtype(node["output_dtype"]) if node["output_dtype"] else scale.dtype)


CONVERTERS: Converters = {
    **dict.fromkeys(_DIRECT, _direct),
    "BitShift": _bit_shift,
    "Cast": lambda node, x: node.trace.cast(x, read_dtype(node["to"])),
    "CastLike": lambda node, x, like: node.trace.cast(x, like.dtype),
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "Div": _div,
    "Dropout": _dropout,
    "Identity": lambda node, x: x,
    "IsInf": _is_inf,
    "Max": _chain("maximum"),
    "Mean": lambda node, *inputs: node.call("div", _chain("add")(node, *inputs), len(inputs)),
    "Min": _chain("minimum"),
    "Mod": lambda node, a, b: node.call("fmod" if node["fmod"] else "mod", a, b),
    "Pow": _pow,
    "QuantizeLinear": _quantize,
    "Sum": _chain("add"),
    "Where": _where,
    "Swish": lambda node, x: node.call("silu", x) if node["alpha"] == 1 else None,
}
