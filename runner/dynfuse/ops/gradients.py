"""Gradients

[Training](training.md) has examples.
"""

from collections.abc import Mapping
from typing import ClassVar

from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import agree
from dynfuse.ops.base import FLOATS, DTypeClass, Operator, Result
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.rules import require
from dynfuse.ops.sources import Identity


class Grad(Operator):
    """The gradient of `y`, which has one element, for each `x`, as in `dw, db = grad(loss, w, b)`.

    An `x` may be any float tensor, given or computed. Its gradient has its shape and dtype, is zero if `y`
    doesn't depend on it, and can be differentiated again. At kinks and ties it is what PyTorch gives.
    """

    # It has no reference and no lowering, since a graph's builder puts other operations in its place.
    name = "grad"
    operands = ("y", "x", "...")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {"y": FLOATS, "x": FLOATS}

    def infer(self, y: Tensor, *xs: Tensor) -> tuple[Result, ...]:
        cause = f"y must have one element, but is shaped {list(y.shape)}; reduce it, as with sum or mean"
        require(agree(y.size, 1), cause)
        return tuple(Result(x.shape, x.dtype) for x in xs)


class StopGradient(Identity):
    """`x` itself, but no gradient passes through it."""

    name = "stop_gradient"

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> None:
        return None
