"""Casts. One to a narrow type rounds to its numbers, in the dtype that holds them."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.element_types import NARROW, read_dtype, type_name
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value


def limits(element_type: int) -> Any:
    """NumPy's `finfo` or `iinfo`, for a narrow type too."""
    library: Any = ml_dtypes
    describe = library.finfo if read_dtype(element_type).is_float else library.iinfo
    return describe(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def converted(node: NodeContext, x: Value, to: int) -> Value:
    trace, dtype = node.trace, read_dtype(to)
    if to == trace.element_type(x):
        return x
    if dtype in (DType.F16, DType.BF16, DType.F32) and x in trace.in_floats:
        return converted(node, trace.in_floats[x], to)
    if to not in NARROW:
        # The tensor that it comes from stays narrow.
        return node.call("identity", x) if x.dtype is dtype else trace.cast(x, dtype)
    if dtype.is_integer:
        y = _wrapped(node, x, limits(to))
    else:
        x = trace.cast(x, DType.F64 if x.dtype is DType.F64 else DType.F32)
        y = _power_of_two(node, x, limits(to)) if type_name(to) == "float8e8m0" else _rounded(node, x, to)
    return trace.typed(trace.cast(y, dtype), to)


def _wrapped(node: NodeContext, x: Value, integers: Any) -> Value:
    whole = node.trace.cast(node.call("round", x) if x.dtype.is_float else x, DType.I32)
    low_bits = node.call("bitwise_and", node.call("sub", whole, integers.min), 2**integers.bits - 1)
    return node.call("add", low_bits, integers.min)


def _exponents(node: NodeContext, x: Value, rounding: str, least: int, most: int) -> Value:
    """Counted from `least`. Right beside a boundary, one may be its neighbour."""
    exponent = node.call(rounding, node.call("mul", node.call("log", node.call("abs", x)), 1 / math.log(2)))
    clamped = node.call("clamp", exponent, min=least, max=most)
    return node.trace.cast(node.call("sub", clamped, least), DType.I32)


def _rounded(node: NodeContext, x: Value, to: int) -> Value:
    """To the nearest, with ties to even. Beside a power of two, the steps on either side give the same."""
    call, floats, name = node.call, limits(to), type_name(to)
    greatest, has_nan = float(floats.max), floats.bits == 8
    saturates = node["saturate"] != 0 or not has_nan
    x = call("clamp", x, min=-greatest, max=greatest) if saturates else x
    most = math.floor(math.log2(greatest))
    steps = node.trace.array(2.0 ** (np.arange(floats.minexp, most + 1) - floats.nmant), x.dtype)
    step = call("gather", steps, _exponents(node, x, "floor", floats.minexp, most))
    y = call("mul", call("round", call("div", x, step)), step)
    if not saturates:
        beyond = call("mul", y, math.inf) if name == "float8e5m2" else math.nan
        y = call("where", call("gt", call("abs", y), greatest), beyond, y)
    if name.endswith("uz"):
        y = call("where", call("eq", y, 0), 0, y)
    return y if has_nan else call("where", call("isnan", y), 0, y)


def _power_of_two(node: NodeContext, x: Value, floats: Any) -> Value:
    call, mode = node.call, node["round_mode"] or "up"
    require(mode in ("up", "down", "nearest"), f"the round_mode {mode} is unknown")
    least, most, x = floats.minexp, floats.maxexp - 1, call("abs", x)
    powers = node.trace.array(2.0 ** np.arange(least, most + 1), x.dtype)
    near = call("gather", powers, _exponents(node, x, "round", least, most))
    y = below = call("where", call("lt", x, near), call("mul", near, 0.5), near)
    if mode != "down":
        goes_up = call("gt", x, below) if mode == "up" else call("ge", x, call("mul", below, 1.5))
        y = call("where", goes_up, call("mul", below, 2), below)
    clamped = call("clamp", y, min=2.0**least, max=2.0**most)
    if node["saturate"] == 0:
        is_held = call("logical_and", call("ge", x, 2.0**least), call("le", x, 2.0**most))
        return call("where", is_held, clamped, math.nan)
    return call("where", call("isnan", x), x, clamped)


CONVERTERS: Converters = {
    "Cast": lambda node, x: converted(node, x, node["to"]),
    "CastLike": lambda node, x, like: converted(node, x, node.trace.element_type(like)),
}
