"""Recognises operators that exporters write out in parts, so that the spec names them and gets their kernels.

Each function looks at a result that was just computed, and gives an equal one, or None.
"""

import math
from collections.abc import Iterator
from typing import Any

from numpy.polynomial import Polynomial

from dynfuse.ir.dtypes import DType
from dynfuse.tracing.trace import Trace
from dynfuse.tracing.values import Value

_GELU_ARGUMENTS = {
    ("erf", "none"): Polynomial([0, math.sqrt(0.5)]),
    ("tanh", "tanh"): Polynomial([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi),
}
#: More operations than any spelling of those arguments has.
_LONGEST_ARGUMENT = 10


def recognised(trace: Trace, value: Value) -> Value:
    idioms = (_gelu, _layer_norm, _softmax, _scale_or_bias, _widened_softmax)
    candidates = (idiom(trace, value) for idiom in idioms) if value.call and value.dtype.is_float else ()
    return next((each for each in candidates if each and each.rank == value.rank), value)


def _number(value: Value) -> float | None:
    return value.scalar if isinstance(value.scalar, float) else None


def _either_way(value: Value, operator: str) -> Iterator[tuple[Value, Value]]:
    if operands := value.operands(operator):
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def _unscaled(value: Value) -> tuple[Value, float]:
    """A tensor and the number that it is multiplied by."""
    for rest, factor in _either_way(value, "mul"):
        if number := _number(factor):
            return rest, number
    if (operands := value.operands("div")) and (number := _number(operands[1])):
        return operands[0], 1 / number
    return value, 1


def _gelu(trace: Trace, value: Value) -> Value | None:
    """x * (1 + f(p(x))) / 2, with the factors in any order."""
    # As close as the constants can be after rounding to the model's type.
    tolerance = {DType.F16: 2e-3, DType.BF16: 1e-2, DType.F32: 2e-6, DType.F64: 1e-12}[value.dtype]
    product, outer = _unscaled(value)
    for left, right in _either_way(product, "mul"):
        (x, first), (gate, second) = _unscaled(left), _unscaled(right)
        for one, curve in _either_way(gate, "add") if outer * first * second == 0.5 else ():
            for (function, approximate), wanted in _GELU_ARGUMENTS.items():
                argument = _polynomial(curve.operands(function)[0], x) if curve.operands(function) else None
                if argument is None or _number(one) != 1:
                    continue
                pairs = zip(argument.coef, wanted.coef, strict=True)
                if len(argument) == len(wanted) and all(math.isclose(*p, rel_tol=tolerance) for p in pairs):
                    return trace.call("gelu", x, approximate=approximate)
    return None


def _polynomial(root: Value, x: Value) -> Polynomial | None:
    """`root` as a polynomial in `x`, if it is a short one."""
    parts: list[Value] = []
    pending = [root]
    while pending and len(parts) < _LONGEST_ARGUMENT:
        if (value := pending.pop()) is not x and value.call:
            parts.append(value)
            pending += value.call.inputs
    known: dict[Value, Any] = {x: Polynomial([0, 1])}
    for value in reversed(parts):
        assert value.call
        operands = [known.get(each, _number(each)) for each in value.call.inputs]
        match value.call.operator, operands:
            case "add", [a, b] if a is not None and b is not None:
                known[value] = a + b
            case "mul", [a, b] if a is not None and b is not None:
                known[value] = a * b
            case "div", [Polynomial() as a, float(divisor)] if divisor:
                known[value] = a / divisor
            case "pow", [Polynomial() as a, 2 | 3 as exponent]:
                known[value] = a ** int(exponent)
    found = known.get(root)
    return found if isinstance(found, Polynomial) else None


def _row_reduction_of(value: Value, operator: str, x: Value) -> int | None:
    """The one axis along which `value` reduces `x`, keeping its rank."""
    if value.call and value.operands(operator) == (x,) and value.call.attributes["keepdims"]:
        axes = value.call.attributes["axis"]
        return int(axes[0]) - x.rank if len(axes) == 1 else None
    return None


def _layer_norm(trace: Trace, value: Value) -> Value | None:
    """d / sqrt(mean(d * d) + eps), where d is x - mean(x)."""
    match value.operands("div"):
        case [centred, root] if centred.operands("sub") and root.operands("sqrt"):
            x, mean = centred.operands("sub")
            for variance, eps in _either_way(root.operands("sqrt")[0], "add"):
                (squares,) = variance.operands("mean") or (variance,)
                axes = {_row_reduction_of(mean, "mean", x), _row_reduction_of(variance, "mean", squares)}
                is_square = axes == {-1} and _polynomial(squares, centred) == Polynomial([0, 0, 1])
                if is_square and 0 < (_number(eps) or 0) < math.inf:
                    return trace.call("layer_norm", x, eps=float(f"{eps.scalar:.7g}"))
    return None


def _softmax(trace: Trace, value: Value) -> Value | None:
    """e / sum(e), or d - log(sum(e)), where e is exp(d) and d is x - max(x)."""
    match value.operands("div"), value.operands("sub"):
        case [weights, total], _ if weights.operands("exp"):
            (shifted,) = weights.operands("exp")
        case _, [shifted, logarithm] if logarithm.operands("log"):
            (total,) = logarithm.operands("log")
            (weights,) = total.operands("sum") or (total,)
        case _:
            return None
    if weights.operands("exp") == (shifted,) and shifted.operands("sub"):
        x, peak = shifted.operands("sub")
        if (axis := _row_reduction_of(peak, "max", x)) and axis == _row_reduction_of(total, "sum", weights):
            return trace.call("softmax", x, axis=axis, log=bool(value.operands("sub")))
    return None


#: For an operator with so many operands, the arithmetic that its next operand does.
_NEXT_OPERAND = {("linear", 2): "add", ("layer_norm", 1): "mul", ("layer_norm", 2): "add"}


def _scale_or_bias(trace: Trace, value: Value) -> Value | None:
    assert value.call
    for layer, vector in _either_way(value, value.call.operator) if len(value.call.inputs) == 2 else ():
        call = layer.call
        is_next = call and _NEXT_OPERAND.get((call.operator, len(call.inputs))) == value.call.operator
        if call and is_next and layer.readers == 1 and vector.is_numeric and vector.shape == layer.shape[-1:]:
            return trace.call(call.operator, *call.inputs, vector, **call.attributes)
    return None


def _widened_softmax(trace: Trace, value: Value) -> Value | None:
    """A softmax in f32 between two casts, which is how one on f16 or bf16 is computed anyway."""
    match value.operands("cast"):
        case [Value(dtype=DType.F32, call=call) as softmax] if call and softmax.operands("softmax"):
            for x in call.inputs[0].operands("cast"):
                if x.dtype is value.dtype and x.dtype.is_half:
                    return trace.call("softmax", x, **call.attributes)
    return None
