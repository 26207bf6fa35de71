"""Reductions, running totals and softmax."""

import math

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.converters.indexing import is_at
from dynfuse.onnx_import.converters.shaping import flattened
from dynfuse.ops import OPERATORS
from dynfuse.tracing.values import Value

_REDUCTIONS = {
    **{f"Reduce{name}": name.lower() for name in ("Sum", "Mean", "Prod", "Max", "Min", "LogSumExp")},
    **{"ReduceL1": "l1_norm", "ReduceL2": "l2_norm", "ReduceSumSquare": "sum_square", "ReduceLogSum": "sum"},
}


def _reduce(node: NodeContext, x: Value, given: Value | None = None) -> Value:
    trace, operator, keepdims = node.trace, _REDUCTIONS[node.operator], bool(node["keepdims"])
    axes = node.axes(given, x.rank) or ([] if node["noop_with_empty_axes"] else list(range(x.rank)))
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 0 and operator in ("max", "min"):
        nothing = trace.numbers(x.dtype.lowest if operator == "max" else x.dtype.highest, x.dtype)
        return trace.broadcast(nothing, node.call("sum", x, axis=axes, keepdims=keepdims).shape)
    if operator == "mean" and x.dtype.is_integer:
        wide = x if x.dtype.itemsize == 8 else trace.cast(x, DType.I64)
        total = node.call("sum", wide, axis=axes, keepdims=keepdims)
        return trace.cast(node.call("trunc_div", total, count), x.dtype)
    has_logarithm = node.operator == "ReduceLogSum"
    needs_floats = x.dtype.is_integer and (
        has_logarithm or x.dtype not in OPERATORS[operator].accepts.members
    )
    y = node.call(operator, trace.cast(x, DType.F64) if needs_floats else x, axis=axes, keepdims=keepdims)
    return trace.cast(node.call("log", y) if has_logarithm else y, x.dtype)


def _scan(node: NodeContext, x: Value, axis: Value) -> Value:
    flags = {name: bool(node[name]) for name in ("exclusive", "reverse")}
    totals = node.call(node.operator.lower(), x, axis=node.number(axis, "its axis"), **flags)
    return node.trace.cast(totals, x.dtype)


def _over_rows(node: NodeContext, x: Value) -> Value:
    """Before opset 13, a row is the axis and all those after it."""
    match x.operands("add"):
        case [scores, mask] if scores.shape == x.shape and mask.uniform == 0:
            x = scores
    rows, axis = x, node.axis(x.rank)
    if node.version < 13 and axis != x.rank - 1:
        rows, axis = flattened(node, x, axis), 1
    if node.operator == "Hardmax":
        position = node.call("argmax", rows, axis=axis, keepdims=True)
        y = node.trace.cast(is_at(node, position, axis, rows.shape[axis]), x.dtype)
    else:
        y = node.call("softmax", rows, axis=axis - rows.rank, log=node.operator == "LogSoftmax")
    return node.trace.reshape(y, x.shape)


def _lp_normalization(node: NodeContext, x: Value) -> Value:
    norm = node.call("l1_norm" if node["p"] == 1 else "l2_norm", x, axis=[node["axis"]], keepdims=True)
    return node.call("where", node.call("eq", norm, 0), 0, node.call("div", x, norm))


CONVERTERS: Converters = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("CumSum", "CumProd"), _scan),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _over_rows),
    "LpNormalization": _lp_normalization,
}
