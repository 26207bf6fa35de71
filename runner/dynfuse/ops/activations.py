"""Activations

Each activation is stable for every finite input. For an infinite input, it gives the function's limit.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, apply, select
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.approximations import LOG2_E, expm1, fast_exp, polynomial, softplus
from dynfuse.ops.attributes import AnyCase, Finite, Scalar
from dynfuse.ops.base import NUMBERS, Result
from dynfuse.ops.elementwise import Approximated, Elementwise
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.functions import each
from dynfuse.ops.rules import held, require

#: Every element in NumPy, one in a kernel, or a tensor in a gradient rule.
Real = Any

#: Every gate is exactly 0 below this. Raising x to it keeps -inf * 0 from giving NaN.
_GATE_CLOSED = -1e4
#: Further from 0 than this, GELU's slope is exactly 0 or 1.
_GELU_FLAT = 40

#: Weighted minimax fits of log2(P(Z > t)), for a standard normal Z and 0 <= t <= _TAIL_END, from the
#: constant term up. Both end below -150, where exp2 gives 0.
_TAIL_END = 14.5
# fmt: off
_TAIL_FOR_HALVES = (
    -1.0, -1.1496121, -0.46278593, -0.050147694, 6.966558e-3, -6.171733e-4, 3.041602e-5, -6.245669e-7,
)
_TAIL_FOR_F32 = (
    -1.0, -1.1511316, -0.45901272, -0.052975554, 7.6067895e-3, -4.5300054e-4, -9.5020376e-5,
    3.0982592e-5, -4.4241074e-6, 3.7837165e-7, -1.9790656e-8, 5.843177e-10, -7.4679455e-12,
)
#: GELU's slope at -t is (_GELU_TROUGH - t) times 2 to the power of these fits, made in the same way.
_GELU_TROUGH = 0.7517915246935644
_SLOPE_FOR_HALVES = (
    -0.58840454, -0.38008505, -0.5715784, -0.041911967, 7.5623845e-3, -7.991526e-4, 4.3838616e-5,
    -9.525788e-7,
)
_SLOPE_FOR_F32 = (
    -0.58840454, -0.38319448, -0.56058276, -0.05519704, 0.015360226, -3.3857806e-3, 5.746952e-4,
    -7.294558e-5, 6.7107712e-6, -4.3035058e-7, 1.8127526e-8, -4.4890583e-10, 4.9388093e-12,
)
# fmt: on


def _logistic_of_power(exponent: Expr) -> Expr:
    """1 / (1 + 2 ** exponent)."""
    return apply(Primitive.FAST_RECIPROCAL, 1 + apply(Primitive.FAST_EXP2, exponent))


def _scaled(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * factor


def _gated(x: Expr, gate: Expr) -> Expr:
    return apply(Primitive.MAX, x, _GATE_CLOSED) * gate


def _logistic_reference(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gated_reference(x: Array, gate: Array) -> Array:
    return np.where(gate == 0, -0.0, x * gate)


class Relu(Elementwise):
    """`maximum(x, 0)`."""

    name = "relu"
    accepts = NUMBERS

    def reference(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def element(self, x: Expr) -> Expr:
        return apply(Primitive.MAX, x, 0)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.where(y <= 0, 0, g)


class LeakyRelu(Elementwise):
    """`alpha * x` where `x` is negative, and `x` elsewhere."""

    name = "leaky_relu"

    alpha: Finite = 0.01

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, x * self.alpha, x)

    def element(self, x: Expr) -> Expr:
        return select(x < 0, x * self.alpha, x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        # Where the result has the same sign, x need not be kept.
        return op.where((y if self.alpha >= 0 else x) > 0, g, g * self.alpha)


class Prelu(Elementwise):
    """`slope * x` where `x` is negative, and `x` elsewhere. The operands broadcast."""

    name = "prelu"
    operands = ("x", "slope")
    accepts = NUMBERS

    def reference(self, x: Array, slope: Array) -> Array:
        return np.where(x < 0, x * slope, x)

    def element(self, x: Expr, slope: Expr) -> Expr:
        return select(x < 0, x * slope, x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, slope: Value) -> Gradients:
        return op.where(x > 0, g, g * slope), op.where(x > 0, 0, g * x)


class Elu(Approximated):
    """`alpha * (exp(x) - 1)` where `x` is negative, and `x` elsewhere."""

    name = "elu"

    alpha: Finite = 1

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * np.expm1(x), x)

    def element(self, x: Expr, dtype: DType) -> Expr:
        return select(x < 0, _scaled(expm1(x, dtype), self.alpha), x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.where(x <= 0, g * self.alpha * op.exp(op.where(x < 0, x, 0)), g)


class Selu(Elu):
    """`gamma * elu(x, alpha)`."""

    name = "selu"

    alpha: Finite = 1.6732632423543772
    gamma: Finite = 1.0507009873554805

    def reference(self, x: Array) -> Array:
        return self.gamma * super().reference(x)

    def element(self, x: Expr, dtype: DType) -> Expr:
        return self.gamma * super().element(x, dtype)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return super().gradient(op, g * self.gamma, y, x)


class Celu(Elu):
    """`alpha * (exp(x / alpha) - 1)` where `x` is negative, and `x` elsewhere."""

    name = "celu"

    def infer(self, *inputs: Tensor) -> Result:
        require(self.alpha, "alpha cannot be 0")
        return super().infer(*inputs)

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * np.expm1(x / self.alpha), x)

    def element(self, x: Expr, dtype: DType) -> Expr:
        return select(x < 0, _scaled(expm1(_scaled(x, 1 / self.alpha), dtype), self.alpha), x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.where(x < 0, g * op.exp(op.where(x < 0, x, 0) / self.alpha), g)


class Clamp(Elementwise):
    """`minimum(maximum(x, min), max)`. Either bound may be left out."""

    name = "clamp"
    accepts = NUMBERS

    min: Scalar | None = None
    max: Scalar | None = None

    def infer(self, *inputs: Tensor) -> Result:
        for bound in (self.min, self.max):
            held(0 if bound is None else bound, inputs[0].dtype, "the bound")
        return super().infer(*inputs)

    def reference(self, x: Array) -> Array:
        for bound, limit in ((self.min, np.maximum), (self.max, np.minimum)):
            x = x if bound is None else limit(x, x.dtype.type(bound))
        return x

    def element(self, x: Expr) -> Expr:
        for bound, limit in ((self.min, Primitive.MAX), (self.max, Primitive.MIN)):
            x = x if bound is None else apply(limit, x, bound)
        return x

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        g = g if self.min is None else op.where(x >= self.min, g, 0)
        return g if self.max is None else op.where(x <= self.max, g, 0)


class Sigmoid(Elementwise):
    """`1 / (1 + exp(-x))`."""

    name = "sigmoid"

    def reference(self, x: Array) -> Array:
        return _logistic_reference(x)

    def element(self, x: Expr) -> Expr:
        return _logistic_of_power(x * -LOG2_E)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * (y * (1 - y))


class Silu(Elementwise):
    """`x * sigmoid(x)`."""

    name = "silu"

    def reference(self, x: Array) -> Array:
        return _gated_reference(x, _logistic_reference(x))

    def element(self, x: Expr) -> Expr:
        return _gated(x, _logistic_of_power(x * -LOG2_E))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        gate = op.sigmoid(x)
        return g * (gate * (1 + x * (1 - gate)))


class Softplus(Approximated):
    """`log(1 + exp(x))`."""

    name = "softplus"

    def reference(self, x: Array) -> Array:
        return np.logaddexp(x, 0)

    def element(self, x: Expr, dtype: DType) -> Expr:
        return softplus(x, dtype)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g * op.sigmoid(x)


class Softsign(Approximated):
    """`x / (1 + abs(x))`."""

    name = "softsign"

    def reference(self, x: Array) -> Array:
        return np.where(np.isinf(x), np.sign(x), x / (1 + abs(x)))

    def element(self, x: Expr, dtype: DType) -> Expr:
        ratio = x * apply(Primitive.FAST_RECIPROCAL, 1 + abs(x)) if dtype.is_half else x / (1 + abs(x))
        return select(abs(x) > 1e30, apply(Primitive.COPYSIGN, 1, x), ratio)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g / (1 + op.abs(x)) ** 2


class Mish(Elementwise):
    """`x * tanh(softplus(x))`."""

    name = "mish"

    def reference(self, x: Array) -> Array:
        return _gated_reference(x, np.tanh(np.logaddexp(x, 0)))

    def element(self, x: Expr) -> Expr:
        # With e = exp(x), the gate is e * (e + 2) / (e * (e + 2) + 2), which has rounded to 1 by x = 20.
        power = fast_exp(apply(Primitive.MIN, x, 20))
        numerator = power * (power + 2)
        return _gated(x, numerator * apply(Primitive.FAST_RECIPROCAL, numerator + 2))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        gate = op.tanh(op.softplus(x))
        return g * (gate + x * op.sigmoid(x) * (1 - gate * gate))


class HardSigmoid(Elementwise):
    """`clamp(alpha * x + beta, min=0, max=1)`. The defaults are ONNX's; PyTorch's `alpha` is 1/6."""

    name = "hard_sigmoid"

    alpha: Finite = 0.2
    beta: Finite = 0.5

    def reference(self, x: Array) -> Array:
        return np.asarray(np.clip(self.alpha * x + self.beta, 0, 1))

    def element(self, x: Expr) -> Expr:
        return Clamp(min=0, max=1).element(apply(Primitive.FMA, x, self.alpha, self.beta))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        line = x * self.alpha + self.beta
        return op.where((line > 0) & (line < 1), g * self.alpha, 0)


class HardSwish(Elementwise):
    """`x * clamp(x + 3, min=0, max=6) / 6`."""

    name = "hard_swish"

    def reference(self, x: Array) -> Array:
        return _gated_reference(x, np.clip(x + 3, 0, 6) / 6)

    def element(self, x: Expr) -> Expr:
        raised = apply(Primitive.MAX, x, -3)
        return raised * (apply(Primitive.MIN, raised + 3, 6) * (1 / 6))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.where(x <= -3, 0, op.where(x < 3, g * (x * (1 / 3) + 0.5), g))


class Gelu(Elementwise):
    """`x * (1 + erf(x / sqrt(2))) / 2`, or its usual approximation by `tanh`.

    Before the result is rounded, the first form's relative error for `x` above -4 is under 1e-5 in f32, and
    under 2e-4 in f16 and bf16.
    """

    name = "gelu"

    approximate: Annotated[Literal["none", "tanh"], AnyCase] = "none"

    def reference(self, x: Array) -> Array:
        if self.approximate == "tanh":
            # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative u.
            return _gated_reference(
                x, _logistic_reference(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
            )
        return _gated_reference(x, each(math.erfc, x / -math.sqrt(2)) / 2)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        if self.approximate == "tanh":
            return self._map(build, [x], _gelu_by_tanh)
        if x.dtype is DType.F64:
            return self._map(build, [x], _gelu_by_erfc)
        return self._map(
            build, [x], partial(_gelu_by_fit, _TAIL_FOR_HALVES if x.dtype.is_half else _TAIL_FOR_F32)
        )

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.gelu_backward(g, x, approximate=self.approximate)


def _gelu_by_tanh(x: Expr) -> Expr:
    return _gated(x, _gate_by_tanh(x))


def _gate_by_tanh(x: Expr) -> Expr:
    slope = -math.sqrt(8 / math.pi) * LOG2_E
    return _logistic_of_power(x * apply(Primitive.FMA, x * x, slope * 0.044715, slope))


def _gelu_by_erfc(x: Expr) -> Expr:
    return _gated(x, apply(Primitive.ERFC, x * -math.sqrt(0.5)) * 0.5)


def _gelu_by_fit(coefficients: tuple[float, ...], x: Expr) -> Expr:
    """relu(x) - |x| * P(Z > |x|), which stays accurate in the negative tail, where 1 + erf would cancel."""
    distance = apply(Primitive.MIN, abs(x), _TAIL_END)
    exponent = polynomial(coefficients, distance)
    return apply(Primitive.FMA, -distance, apply(Primitive.FAST_EXP2, exponent), select(x < 0, -0.0, x))


class GeluBackward(Elementwise):
    """`g` times the slope of `gelu` at `x`, which is what `grad` uses. The operands broadcast.

    The slope is as accurate as `gelu` is, and costs about as much.
    """

    name = "gelu_backward"
    operands = ("g", "x")

    approximate: Annotated[Literal["none", "tanh"], AnyCase] = "none"

    def reference(self, g: Array, x: Array) -> Array:
        x = np.clip(x, -_GELU_FLAT, _GELU_FLAT)
        if self.approximate == "tanh":
            return np.asarray(g * _slope_by_tanh(x, _logistic_reference))
        return np.asarray(g * _slope_by_erfc(x, partial(each, math.erfc), np.exp))

    def lower(self, build: NodeBuilder, g: Tensor, x: Tensor) -> Tensor:
        return self._map(build, [g, x], lambda factor, value: factor * self._slope(value, x.dtype))

    def _slope(self, x: Expr, dtype: DType) -> Real:
        if self.approximate == "none" and dtype is not DType.F64:
            return _slope_by_fit(_SLOPE_FOR_HALVES if dtype.is_half else _SLOPE_FOR_F32, x)
        x = Clamp(min=-_GELU_FLAT, max=_GELU_FLAT).element(x)
        if self.approximate == "tanh":
            gate, slope = _gate_by_tanh(x), math.sqrt(8 / math.pi)
            inner = x * apply(Primitive.FMA, x * x, 3 * slope * 0.044715, slope)
            return apply(Primitive.FMA, apply(Primitive.FMA, -gate, gate, gate), inner, gate)
        return _slope_by_erfc(x, partial(apply, Primitive.ERFC), fast_exp)

    def gradient(self, op: Formulas, outer: Value, y: Value, g: Value, x: Value) -> Gradients:
        def in_parts(g: Value, x: Value) -> Real:
            # In f16, the powers of x could overflow.
            x = op.clamp(op.cast(x, to=y.dtype.computed), min=-_GELU_FLAT, max=_GELU_FLAT)
            if self.approximate == "tanh":
                return g * _slope_by_tanh(x, op.sigmoid).to(y.dtype)
            return g * _slope_by_erfc(x, lambda t: 1 - op.erf(t), op.exp).to(y.dtype)

        return op.differentiate(in_parts, outer, g, x)


def _slope_by_tanh(x: Real, logistic: Callable[[Real], Real]) -> Real:
    slope, square = math.sqrt(8 / math.pi), x * x
    gate = logistic(x * (square * (slope * 0.044715) + slope))
    return gate * (1 + (1 - gate) * (x * (square * (3 * slope * 0.044715) + slope)))


def _slope_by_erfc(x: Real, erfc: Callable[[Real], Real], exp: Callable[[Real], Real]) -> Real:
    return erfc(x * -math.sqrt(0.5)) * 0.5 + x * exp(x * x * -0.5) * (1 / math.sqrt(math.tau))


def _slope_by_fit(coefficients: tuple[float, ...], x: Expr) -> Expr:
    """The slopes at x and at -x add up to 1."""
    distance = apply(Primitive.MIN, abs(x), _TAIL_END)
    below = (_GELU_TROUGH - distance) * apply(Primitive.FAST_EXP2, polynomial(coefficients, distance))
    return select(x < 0, below, 1 - below)
