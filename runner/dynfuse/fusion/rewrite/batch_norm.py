"""Turns a batch norm after a convolution or linear layer into one multiply-add in that layer's epilogue.

The weights stay as they are. Scaling them instead would round them again, and could overflow f16.
"""

from dataclasses import replace

import numpy as np

from dynfuse.fusion.rewrite.editor import Editor
from dynfuse.graph import Graph, Operation
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor, apply
from dynfuse.ir.index import Indices
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.base import Operator, Result
from dynfuse.ops.convolution import Convolution
from dynfuse.ops.normalization import BatchNorm
from dynfuse.ops.products import Linear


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
        def offset(at: Indices) -> Expr:
            centred = -mean.at(at) if bias is None else bias.at(at) - mean.at(at)
            return apply(Primitive.FMA, centred, factor.at(at), shift.at(at))

        shape, dtype = scale.shape, scale.dtype.computed
        factor = build.map(
            shape, dtype, lambda at: scale.at(at) / apply(Primitive.SQRT, var.at(at) + self.eps)
        )
        return factor, build.map(shape, dtype, offset)


class ChannelAffine(Operator):
    """`x * factor + offset`, with one of each for every channel along `axis`."""

    name = "channel_affine"
    operands = ("x", "factor", "offset")

    axis: int

    def infer(self, x: Tensor, *others: Tensor) -> Result:
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, factor: Array, offset: Array) -> Array:
        return np.asarray(np.moveaxis(np.moveaxis(x, self.axis, -1) * factor + offset, -1, self.axis))

    def lower(self, build: NodeBuilder, x: Tensor, factor: Tensor, offset: Tensor) -> Tensor:
        def body(at: Indices) -> Expr:
            channel = [at[self.axis]]
            return apply(Primitive.FMA, x.at(at), factor.at(channel), offset.at(channel))

        return build.map(x.shape, x.dtype, body)


def with_batch_norms_folded(graph: Graph) -> Graph:
    editor = Editor(graph)
    for norm in editor.run_stage:
        if isinstance(norm.operator, BatchNorm):
            _fold(editor, norm, norm.operator)
    return editor.finish()


def _fold(editor: Editor, norm: Operation, attributes: BatchNorm) -> None:
    normalized, *statistics = norm.inputs
    layer = editor.private_writer(normalized, Convolution, Linear)
    if layer is None:
        return
    x, w, *bias = layer.inputs
    rank = len(editor.tensor(normalized).shape)
    axis = layer.operator.channel_axis if isinstance(layer.operator, Convolution) else rank - 1
    if attributes.axis % rank == axis and all(map(editor.is_constant, (w, *bias, *statistics))):
        folded = editor.prepare(
            norm, ("factor", "offset"), FoldStatistics(eps=attributes.eps), *statistics, *bias
        )
        editor.substitute(layer, [replace(layer, inputs=(x, w))])
        affine = replace(norm, operator=ChannelAffine(axis=axis), inputs=(normalized, *folded))
        editor.substitute(norm, [affine])
