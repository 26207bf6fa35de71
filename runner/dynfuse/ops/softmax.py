"""Softmax

It is stable for every finite input.
"""

import math

import numpy as np

from dynfuse.ir.bounded import at_most
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor, apply, cast, select
from dynfuse.ir.index import Indices
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.approximations import LOG2_E
from dynfuse.ops.attributes import Finite, Integer
from dynfuse.ops.base import FLOATS, Operator, Result
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.reductions import Rows
from dynfuse.ops.rules import require, resolve_axis


class Softmax(Operator):
    """`exp(beta * x)` divided by its sum along `axis`. With `log`, the result is the logarithm of that.

    `-inf` masks an element. A row that is all `-inf` gives NaN.
    """

    name = "softmax"
    accepts = FLOATS

    axis: Integer = -1
    beta: Finite = 1
    log: bool = False

    def infer(self, x: Tensor) -> Result:
        resolve_axis(self.axis, x.shape)
        require(abs(self.beta) < 1e38, f"beta {self.beta} is too large")
        return Result(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        # Halved, since the difference of two finite numbers can overflow.
        shifted = x * math.copysign(0.5, self.beta)
        shifted -= shifted.max(self.axis, keepdims=True, initial=-np.inf)
        shifted *= 2 * abs(self.beta)
        if self.log:
            return np.asarray(shifted - np.logaddexp.reduce(shifted, self.axis, keepdims=True))
        weights = np.exp(shifted, out=shifted)
        weights /= weights.sum(self.axis, keepdims=True)
        return weights

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        peak, weights, total = self.lower_weights(build, x)
        if self.log:
            offset = self._log_total(build, x, peak, weights)
            return build.map(
                x.shape, x.dtype, lambda at: self._shifted(x, peak, at, 1) - offset.broadcast_at(at)
            )
        inverse = build.map(
            total.shape, total.dtype, lambda at: apply(Primitive.FAST_RECIPROCAL, total.at(at))
        )
        return build.map(x.shape, x.dtype, lambda at: weights.at(at) * inverse.broadcast_at(at))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Gradients:
        g = g if self.beta == 1 else g * self.beta
        if self.log:
            return g - op.exp(y) * op.sum(g, axis=self.axis, keepdims=True)
        return y * (g - op.sum(g * y, axis=self.axis, keepdims=True))

    def lower_weights(self, build: NodeBuilder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's heaviest element, the weights relative to it, and their sum."""
        rows, dtype = Rows(x.shape, (resolve_axis(self.axis, x.shape),)), x.dtype.computed
        peak = rows.reduce(build, Combiner.MIN if self.beta < 0 else Combiner.MAX, dtype, x.at)
        weights = build.map(
            x.shape, dtype, lambda at: apply(Primitive.FAST_EXP2, self._shifted(x, peak, at, LOG2_E))
        )
        return peak, weights, rows.reduce(build, Combiner.SUM, dtype, weights.at)

    def _log_total(self, build: NodeBuilder, x: Tensor, peak: Tensor, weights: Tensor) -> Tensor:
        """The peak's own weight of 1 is kept out of the sum, where it would swamp small ones."""
        rows, dtype = Rows(x.shape, (resolve_axis(self.axis, x.shape),)), weights.dtype

        def is_peak(at: Indices) -> Expr:
            return apply(Primitive.EQ, self._shifted(x, peak, at, LOG2_E), 0)

        peaks = rows.reduce(build, Combiner.SUM, dtype, lambda at: cast(is_peak(at), dtype))
        rest = rows.reduce(build, Combiner.SUM, dtype, lambda at: select(is_peak(at), 0, weights.at(at)))
        return build.map(rest.shape, dtype, lambda at: apply(Primitive.LOG1P, peaks.at(at) - 1 + rest.at(at)))

    def _shifted(self, x: Tensor, peak: Tensor, at: Indices, unit: float) -> Expr:
        """(x - peak) * beta * unit."""
        if at_most(1, abs(self.beta)):
            return (x.at(at) - peak.broadcast_at(at)) * (self.beta * unit)
        # The difference may overflow although the product would not.
        return apply(Primitive.FMA, x.at(at), 0.5, peak.broadcast_at(at) * -0.5) * (2 * self.beta * unit)
