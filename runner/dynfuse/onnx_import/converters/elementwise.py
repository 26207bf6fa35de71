"""Arithmetic, logic and activations."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import Converters, NodeContext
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


CONVERTERS: Converters = {
    "BitShift": _bit_shift,
    "Clip": _clip,
    "Div": _div,
    "Dropout": _dropout,
    "Identity": lambda node, x: x,
    "IsInf": _is_inf,
    "Max": _chain("maximum"),
    "Mean": lambda node, *inputs: node.call("div", _chain("add")(node, *inputs), len(inputs)),
    "Min": _chain("minimum"),
    "Mod": lambda node, a, b: node.call("fmod" if node["fmod"] else "mod", a, b),
    "Pow": _pow,
    "Sum": _chain("add"),
    "Where": _where,
    "Swish": lambda node, x: node.call("silu", x) if node["alpha"] == 1 else None,
    **dict.fromkeys(_DIRECT, _direct),
}
