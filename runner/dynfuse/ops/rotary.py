"""Position embeddings"""

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor, non_negative, select
from dynfuse.ir.index import Indices
from dynfuse.ir.sizes import may
from dynfuse.ops.along_axis import cut
from dynfuse.ops.base import FLOATS, Result, SingleMap
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.rules import require, require_broadcast, require_shape


class RotaryEmbedding(SingleMap):
    """Rotates pairs of elements along the last axis of `x`, by angles given as their `cos` and `sin`.

    The last axis of `cos` and `sin` has `n` angles, and their other axes broadcast to those of `x`. Pair `i`
    is the elements `i` and `n + i`. With `interleaved`, it is the elements `2 * i` and `2 * i + 1`. The
    elements from `2 * n` on are unchanged.
    """

    name = "rotary_embedding"
    operands = ("x", "cos", "sin")
    accepts = FLOATS

    interleaved: bool = False

    def infer(self, x: Tensor, cos: Tensor, sin: Tensor) -> Result:
        require(
            x.shape and cos.shape and may(cos.shape[-1]) and 2 * cos.shape[-1] <= x.shape[-1],
            f"cos, shaped {list(cos.shape)}, must end in at most half the last size of {list(x.shape)}",
        )
        require_broadcast(cos, "cos", (*x.shape[:-1], cos.shape[-1]))
        require_shape(sin, "sin", cos.shape)
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, cos: Array, sin: Array) -> Array:
        pairs = np.arange(cos.shape[-1])
        first, second = (2 * pairs, 2 * pairs + 1) if self.interleaved else (pairs, pairs + len(pairs))
        y = x.copy()
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., second] * cos + x[..., first] * sin
        return y

    def element_at(self, at: Indices, x: Tensor, cos: Tensor, sin: Tensor) -> Expr:
        pairs = cos.shape[-1]
        *outer, element = at
        if self.interleaved:
            pair, member = element // 2 % pairs, element % 2
            partner = 2 * pair + 1 - member
        else:
            pair, member = element % pairs, element // pairs % 2
            partner = pair + (1 - member) * pairs
        cross = x.at((*outer, partner)) * sin.broadcast_at((*outer, pair))
        rotated = x.at(at) * cos.broadcast_at((*outer, pair)) + select(non_negative(-member), -cross, cross)
        return select(non_negative(2 * pairs - 1 - element), rotated, x.at(at))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, cos: Value, sin: Value) -> Gradients:
        pairs, last = cos.shape[-1], len(x.shape) - 1
        members = (
            [(0, 2 * pairs, 2), (1, 2 * pairs, 2)] if self.interleaved else [(0, pairs), (pairs, 2 * pairs)]
        )
        (g1, g2), (x1, x2) = ([cut(each, last, *member) for member in members] for each in (g, x))
        return op.apply(self, g, cos, -sin), g1 * x1 + g2 * x2, g2 * x1 - g1 * x2
