"""Turns a batch norm into one multiply-add, whose factors are computed ahead of it.

After a convolution or a linear layer it takes in that layer's bias. The weights stay as they are: scaling
them instead would round them again, and could overflow f16.
"""

from dataclasses import replace

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor, apply
from dynfuse.ir.index import Indices
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.base import Operator, Result
from dynfuse.ops.convolution import Conv1d, Conv2d, Conv3d
from dynfuse.ops.normalization import BatchNorm
from dynfuse.ops.products import Linear
from dynfuse.transforms.patterns import Call, Match, Replacement, Wildcard, rule


class FoldStatistics(Operator):
    """The factor and the offset for each channel, in f32, that stand for the norm and the layer's bias."""

    name = "fold_statistics"
    operands = ("scale", "shift", "mean", "var", "bias?")

    eps: float

    def infer(self, scale: Tensor, *others: Tensor) -> tuple[Result, Result]:
        return Result(scale.shape, scale.dtype.computed), Result(scale.shape, scale.dtype.computed)

    def reference(
        self, scale: Array, shift: Array, mean: Array, var: Array, bias: Array | float = 0
    ) -> tuple[Array, Array]:
        factor = scale / np.sqrt(var + self.eps)
        return factor, (bias - mean) * factor + shift

    def lower(
        self,
        build: NodeBuilder,
        scale: Tensor,
        shift: Tensor,
        mean: Tensor,
        var: Tensor,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        def factor(at: Indices) -> Expr:
            return scale.at(at) / apply(Primitive.SQRT, var.at(at) + self.eps)

        def offset(at: Indices) -> Expr:
            centred = -mean.at(at) if bias is None else bias.at(at) - mean.at(at)
            return apply(Primitive.FMA, centred, factor(at), shift.at(at))

        shape, dtype = scale.shape, scale.dtype.computed
        return build.map(shape, dtype, factor), build.map(shape, dtype, offset)


class ChannelAffine(Operator):
    """`(x - mean) * factor + offset`, with one of each for every channel along `axis`."""

    name = "channel_affine"
    operands = ("x", "factor", "offset", "mean?")

    axis: int

    def infer(self, x: Tensor, *others: Tensor) -> Result:
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, factor: Array, offset: Array, mean: Array | float = 0) -> Array:
        centred = np.moveaxis(x, self.axis, -1) - mean
        return np.asarray(np.moveaxis(centred * factor + offset, -1, self.axis))

    def lower(
        self, build: NodeBuilder, x: Tensor, factor: Tensor, offset: Tensor, mean: Tensor | None = None
    ) -> Tensor:
        def body(at: Indices) -> Expr:
            channel = [at[self.axis]]
            centred = x.at(at) if mean is None else x.at(at) - mean.at(channel)
            return apply(Primitive.FMA, centred, factor.at(channel), offset.at(channel))

        return build.map(x.shape, x.dtype, body)


layer = Call(Conv1d) | Call(Conv2d) | Call(Conv3d) | Call(Linear)
norm = Call(BatchNorm, layer | Wildcard(), Wildcard(), Wildcard(), Wildcard(), Wildcard())


@rule(norm)
def with_batch_norms_folded(match: Match) -> Replacement:
    editor, operation, tensor = match.editor, match.operation(norm), match.tensor(norm)
    (x, *statistics), rank = operation.inputs, len(tensor.shape)
    axis, bias = match.operator(norm).axis % rank, []
    if operation.sizes or not all(editor.is_weight(each) for part in match.parts for each in part.inputs[1:]):
        return None
    if layer in match:
        if axis != getattr(match.operator(layer), "channel_axis", rank - 1):
            return None
        product = match.operation(layer)
        bias = list(product.inputs[2:])
        editor.substitute(product, [replace(product, inputs=product.inputs[:2])])
    folding = FoldStatistics(eps=match.operator(norm).eps)
    factor, offset = editor.prepare(operation, ("factor", "offset"), folding, *statistics, *bias)
    # Data may lie far from 0, and a wide type then needs its mean subtracted first.
    rest = [offset] if layer in match or tensor.dtype.is_half else statistics[1:3]
    return [replace(operation, operator=ChannelAffine(axis=axis), inputs=(x, factor, *rest))]
