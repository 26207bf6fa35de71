"""Recognises operators that are written out in parts, as exporters do, so that they get their own kernels."""

import math
from collections.abc import Iterator
from dataclasses import replace

from numpy.polynomial import Polynomial

from dynfuse.graph import Number, Operation
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import is_symbolic
from dynfuse.ops.activations import Gelu
from dynfuse.ops.arithmetic import Add, Div, Mul, Pow
from dynfuse.ops.functions import Erf, Exp, Log, Sqrt, Tanh
from dynfuse.ops.normalization import LayerNorm
from dynfuse.ops.products import Linear
from dynfuse.ops.reductions import Max, Mean, Sum
from dynfuse.ops.softmax import Softmax
from dynfuse.ops.sources import Cast
from dynfuse.ops.views import Broadcast
from dynfuse.transforms.editor import Operand, absorbing
from dynfuse.transforms.patterns import Call, Literal, Match, Pattern, Replacement, Scaled, Wildcard, rule

#: As close as a coefficient can be after rounding to the model's type.
_TOLERANCES = {DType.F16: 2e-3, DType.BF16: 1e-2, DType.F32: 2e-6, DType.F64: 1e-12}
#: More operations than any spelling of a GELU's polynomial has.
_LONGEST_POLYNOMIAL = 10

x = Wildcard()


class _PolynomialOfX(Pattern):
    """However it is spelt. `x` must have been matched before it."""

    def __init__(self, *coefficients: float) -> None:
        self._coefficients = coefficients

    def ways(self, operand: Operand, match: Match) -> Iterator[Match]:
        parts: list[Operation] = []

        def expanded(term: Operand) -> Polynomial:
            if isinstance(term, Number):
                return Polynomial([math.nan if is_symbolic(term.value) else term.value])
            if term == match[x]:
                return Polynomial([0, 1])
            if len(parts) < _LONGEST_POLYNOMIAL and (writer := match.editor.writer(term)):
                parts.append(writer)
                match writer.operator, writer.inputs:
                    case Add(), (a, b):
                        return expanded(a) + expanded(b)
                    case Mul(), (a, b):
                        return expanded(a) * expanded(b)
                    case Div(), (a, Number(divisor)) if not is_symbolic(divisor) and divisor:
                        return expanded(a) * (1 / divisor)
                    case Pow(), (a, Number(2 | 3 as exponent)) if a == match[x]:
                        return expanded(a) ** int(exponent)
            return Polynomial([math.nan])

        found, tolerance = expanded(operand).coef, _TOLERANCES[match.tensor(x).dtype]
        pairs = zip(found, self._coefficients, strict=True)
        if len(found) == len(self._coefficients) and all(math.isclose(*p, rel_tol=tolerance) for p in pairs):
            yield match.including(*parts)


def _reduced_axis(match: Match, reduction: Pattern) -> int | None:
    """Counted from the end. None unless there is exactly one."""
    axes, rank = match.operator(reduction).axis, len(match.tensor(x).shape)
    return axes[0] % rank - rank if axes and len(axes) == 1 else None


_SLOPE = math.sqrt(2 / math.pi)
by_erf = Call(Erf, _PolynomialOfX(0, math.sqrt(0.5)))
by_tanh = Call(Tanh, _PolynomialOfX(0, _SLOPE, 0, 0.044715 * _SLOPE))
gated, gate = Scaled(x), Scaled(Literal(1) + (by_erf | by_tanh))
gelu = Scaled(gated * gate)


@rule(gelu)
def with_gelus(match: Match) -> Replacement:
    if gelu.factor(match) * gated.factor(match) * gate.factor(match) != 0.5:
        return None
    return match.replaced_by(Gelu(approximate="tanh" if by_tanh in match else "none"), match[x])


mean, eps = Call(Mean, x, keepdims=True), Literal()
centred = x - mean
variance = Call(Mean, centred * centred | Call(Pow, centred, Literal(2)), keepdims=True)


@rule(centred / Call(Sqrt, variance + eps))
def with_layer_norms(match: Match) -> Replacement:
    if not _reduced_axis(match, mean) == _reduced_axis(match, variance) == -1:
        return None
    return match.replaced_by(LayerNorm.of(eps=match.number(eps)), match[x])


peak = Call(Max, x, keepdims=True)
shifted = x - peak
weights = Call(Exp, shifted)
total = Call(Sum, weights, keepdims=True)
log_softmax = shifted - Call(Log, total)


@rule(weights / total | log_softmax)
def with_softmaxes(match: Match) -> Replacement:
    axis = _reduced_axis(match, peak)
    if axis is None or axis != _reduced_axis(match, total):
        return None
    return match.replaced_by(Softmax(axis=axis, log=log_softmax in match), match[x])


wide_softmax = Call(Softmax, Call(Cast, x, to=DType.F32))
narrowed = Call(Cast, wide_softmax)


@rule(narrowed)
def with_softmaxes_narrowed(match: Match) -> Replacement:
    """One on f16 or bf16 is computed in f32 anyway. The last cast stays, since it promises to round."""
    dtype = match.tensor(x).dtype
    if not (dtype.is_half and match.tensor(narrowed).dtype is dtype):
        return None
    wide, cast = absorbing(match.operation(wide_softmax), match.parts[1:]), match.operation(narrowed)
    softmax = match.editor.derive(wide, "narrow", wide.operator, match[x])
    return [softmax, replace(cast, inputs=softmax.outputs)]


divisor = Wildcard()
repeated_divisor = Call(Broadcast, divisor)


@rule(x / repeated_divisor)
def with_shared_divisors(match: Match) -> Replacement:
    """PyTorch's `normalize` expands its norms, which hides that many elements can share a reciprocal."""
    if isinstance(match[x], Number) or match.tensor(x).shape != match.tensor(repeated_divisor).shape:
        return None
    return match.replaced_by(Div(), match[x], match[divisor])


vector = Wildcard()
lacks_scale = Call(LayerNorm, x)
lacks_bias = Call(Linear, x, Wildcard()) | Call(LayerNorm, x, Wildcard())


@rule(lacks_scale * vector | lacks_bias + vector)
def with_scales_and_biases(match: Match) -> Replacement:
    last, layer = match.parts
    is_per_column = match.tensor(vector).shape == match.editor.tensor(layer.outputs[0]).shape[-1:]
    if not (is_per_column and match.editor.is_constant(match[vector])):
        return None
    # It keeps the layer's name, by which a product is allowed TF32.
    return [absorbing(replace(layer, inputs=(*layer.inputs, match[vector]), outputs=last.outputs), [last])]
