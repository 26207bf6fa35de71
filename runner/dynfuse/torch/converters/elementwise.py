"""Elementwise operators, with PyTorch's type promotion written out as casts."""

from functools import partial
from typing import Any

import numpy as np
import torch

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import equal
from dynfuse.torch.converters.context import Converters, NodeContext, Operand
from dynfuse.torch.tensors import read_dtype
from dynfuse.tracing.values import Value


def _promoted(operator: str, node: NodeContext, *operands: Operand, **attributes: Any) -> Value:
    """Computed in the result's dtype."""
    return node.call(operator, *(node.operand(x, node.dtype) for x in operands), **attributes)


def _selecting(operator: str, node: NodeContext, *operands: Operand) -> Value:
    return node.call(operator, *(node.element(x, node.dtype) for x in operands))


def _scaling(operator: str, node: NodeContext, x: Operand, y: Operand) -> Value:
    """A scalar tensor doesn't widen the result, but keeps its precision, as a number does."""
    if isinstance(x, Value) and x.operands("broadcast") and not isinstance(y, Value):
        # As in a mean's gradient. A broadcast leaves the memory order of what follows to the other operands.
        return node.trace.broadcast(_scaling(operator, node, x.operands("broadcast")[0], y), x.shape)
    if node.dtype.is_half and isinstance(y, Value) and not y.rank and y.dtype is not node.dtype:
        return node.call(operator, node.operand(x, DType.F32), node.cast(y, DType.F32))
    return _promoted(operator, node, x, y)


def _add(operator: str, node: NodeContext, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    if alpha == 1:
        return _promoted(operator, node, x, y)
    x, y, alpha = (node.widened(node.operand(each, node.dtype)) for each in (x, y, alpha))
    return node.call(operator, x, node.call("mul", y, alpha))


def _multiply_and_add(node: NodeContext, *operands: Operand) -> Value:
    x, y, addend = (node.widened(node.operand(each, node.dtype)) for each in operands)
    return node.call("add", node.call("mul", x, y), addend)


def _divide(node: NodeContext, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _scaling("div", node, x, y)
    if rounding_mode == "floor" or node.dtype.is_integer:
        return _scaling(f"{rounding_mode}_div", node, x, y)
    return _truncate(node, node.call("cast", _scaling("div", node, x, y), to=node.dtype))


def _truncate(node: NodeContext, x: Value) -> Value:
    if not x.dtype.is_float:
        return x
    return node.call("where", node.call("lt", x, 0), node.call("ceil", x), node.call("floor", x))


def _round(node: NodeContext, x: Value, decimals: int = 0) -> Value:
    if not decimals:
        return node.call("round", x)
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    scale = 10.0 ** abs(decimals)
    return node.call(back, node.call("round", node.call(there, node.widened(x), scale)), scale)


def _power(node: NodeContext, x: Operand, y: Operand) -> Value:
    if node.dtype is DType.BOOL:
        return node.call("pow", node.operand(x, DType.U8), node.operand(y, DType.U8))
    # PyTorch takes these for roots, which differ at -inf and -0.0.
    if not isinstance(y, Value) and equal(abs(y), 0.5):
        return _promoted("sqrt" if y == 0.5 else "rsqrt", node, x)
    return _promoted("pow", node, x, y)


def _logarithm(base: int, node: NodeContext, x: Value) -> Value:
    """A power of the base gives a whole number, even where `pow` misses it by an ulp, as NVIDIA's does."""
    x = node.cast(x, node.dtype.computed)
    estimate = node.call(f"log{base}", x)
    whole = node.call("round", estimate)
    miss = node.call("abs", node.call("sub", node.call("div", node.call("pow", base, whole), x), 1))
    # Next to 1, an ulp of x is the whole logarithm.
    allowed = node.call("mul", node.call("abs", node.call("sign", whole)), float(np.finfo(x.dtype.numpy).eps))
    is_power = node.call("le", miss, allowed)
    return node.call("where", is_power, whole, estimate)


def _compare(operator: str, node: NodeContext, x: Operand, y: Operand) -> Value:
    dtype = read_dtype(torch.result_type(node.example(0), _plain(node.example(1))))
    return node.call(operator, node.element(x, dtype), node.element(y, dtype))


def _plain(example: Any) -> Any:
    """Only a number's type counts, and asking for a symbolic one's value would fix it."""
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(example), example)


def _test(operator: str, node: NodeContext, x: Value) -> Value:
    return node.call(operator, x) if x.dtype.is_float else node.full(x.shape, False, DType.BOOL)


def _sign(node: NodeContext, x: Value) -> Value:
    """PyTorch gives 0 for NaN."""
    if not x.dtype.is_float:
        return x if x.dtype is DType.BOOL else node.call("sign", x)
    return node.call("where", node.call("isnan", x), 0, node.call("sign", x))


def _where(node: NodeContext, condition: Value, x: Operand, y: Operand) -> Value:
    choices = (node.element(each, node.dtype) for each in (x, y))
    return node.call("where", node.cast(condition, DType.BOOL), *choices)


def _clamp(node: NodeContext, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x, limits = node.cast(x, node.dtype), {"maximum": min, "minimum": max}
    for operator, limit in limits.items():
        x = x if limit is None else _selecting(operator, node, x, limit)
    return x


def _elu(node: NodeContext, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if scale == input_scale == 1:
        return node.call("elu", x, alpha=alpha)
    if input_scale == 1:
        return node.call("selu", x, alpha=alpha, gamma=scale)
    x = node.widened(x)
    negative = node.call("mul", node.call("expm1", node.call("mul", x, input_scale)), alpha)
    return node.call("mul", node.call("where", node.call("gt", x, 0), x, negative), scale)


def _softplus(node: NodeContext, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    """From 20 on, only f64 can tell the result from `x`."""
    if beta == 1 and threshold >= 20 and x.dtype is not DType.F64:
        return node.call("softplus", x)
    x = node.widened(x)
    scaled = node.call("mul", x, beta)
    smooth = node.call("div", node.call("softplus", scaled), beta)
    return node.call("where", node.call("gt", scaled, threshold), x, smooth)


def _log_sigmoid(node: NodeContext, x: Value) -> tuple[Value, Value]:
    """The second result is for the gradient, and is empty on a GPU."""
    result = node.call("sub", 0, node.call("softplus", node.call("neg", x)))
    if node.example(0).device.type != "cpu":
        return result, node.full([0], 0, x.dtype)
    return result, node.call("exp", node.call("neg", node.call("abs", x)))


_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor gelu gelu_backward log log1p
    mish neg reciprocal relu rsqrt sigmoid silu sin sinh sqrt tan tanh bitwise_and bitwise_not bitwise_or
    bitwise_xor logical_and logical_not logical_or logical_xor
"""
_OTHER_NAME = {
    "bitwise_left_shift": "shift_left",
    "bitwise_right_shift": "shift_right",
    "__lshift__": "shift_left",
    "__rshift__": "shift_right",
    "hardswish": "hard_swish",
}

CONVERTERS: Converters = {
    **{name: partial(_promoted, name) for name in _SAME_NAME.split()},
    **{name: partial(_promoted, operator) for name, operator in _OTHER_NAME.items()},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: partial(_selecting, name) for name in ("maximum", "minimum", "fmod")},
    **{name: partial(_add, name) for name in ("add", "sub")},
    **{name: partial(_test, name) for name in ("isnan", "isinf")},
    "remainder": partial(_selecting, "mod"),
    "mul": partial(_scaling, "mul"),
    "prims.fma": _multiply_and_add,
    "div": _divide,
    "true_divide": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "trunc": _truncate,
    "round": _round,
    "pow": _power,
    "exp2": lambda node, x: _promoted("pow", node, 2, x),
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "sign": _sign,
    "where": _where,
    "masked_fill": lambda node, x, mask, value: _where(node, mask, value, x),
    "clamp": _clamp,
    "hardtanh": lambda node, x, low=-1, high=1: _clamp(node, x, low, high),
    "hardsigmoid": lambda node, x: node.call("hard_sigmoid", x, alpha=1 / 6),
    "leaky_relu": lambda node, x, slope=0.01: node.call("leaky_relu", x, alpha=slope),
    "elu": _elu,
    "celu": lambda node, x, alpha=1: node.call("celu", x, alpha=alpha),
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
}
