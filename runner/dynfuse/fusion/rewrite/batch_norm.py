"""Folds a batch norm into the constant weights of the convolution or linear layer before it."""

from dataclasses import replace

import numpy as np

from dynfuse.fusion.rewrite.editor import Editor, absorbing
from dynfuse.graph import Graph, Operation
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, apply, cast, checked
from dynfuse.ir.index import Index, Indices
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.base import Operator, Result
from dynfuse.ops.convolution import Convolution
from dynfuse.ops.normalization import BatchNorm
from dynfuse.ops.products import Linear


class FoldBatchNorm(Operator):
    """The weights and the bias of a layer that includes the norm. Each is rounded only once."""

    name = "fold_batch_norm"
    operands = ("w", "scale", "shift", "mean", "var", "bias?")

    #: The weights' axis of output channels.
    axis: int
    eps: float

    def infer(self, w: Tensor, scale: Tensor, *others: Tensor) -> tuple[Result, Result]:
        return Result(w.shape, w.dtype), Result(scale.shape, w.dtype)

    def reference(
        self, w: Array, scale: Array, shift: Array, mean: Array, var: Array, bias: Array | float = 0
    ) -> tuple[Array, Array]:
        factor = scale / np.sqrt(var + self.eps)
        return np.moveaxis(np.moveaxis(w, self.axis, -1) * factor, -1, self.axis), (
            bias - mean
        ) * factor + shift

    def lower(
        self,
        build: NodeBuilder,
        w: Tensor,
        scale: Tensor,
        shift: Tensor,
        mean: Tensor,
        var: Tensor,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        def factor(channel: Index) -> Expr:
            return scale.at([channel]) / apply(Primitive.SQRT, var.at([channel]) + self.eps)

        def folded_bias(at: Indices) -> Expr:
            centred = -mean.at(at) if bias is None else bias.at(at) - mean.at(at)
            return _storable(apply(Primitive.FMA, centred, factor(at[0]), shift.at(at)), w.dtype)

        weights = build.map(w.shape, w.dtype, lambda at: _storable(w.at(at) * factor(at[self.axis]), w.dtype))
        return weights, build.map(scale.shape, w.dtype, folded_bias)


def _storable(value: Expr, dtype: DType) -> Expr:
    """A folded value can outgrow f16 where the unfolded results would not, and must not pass as infinity."""
    if dtype is not DType.F16:
        return value
    overflows = (abs(value) < np.inf) & (abs(cast(value, dtype)) >= np.inf)
    cause = "folding a batch norm into its weights overflows f16; mark the norm's input `materialize`"
    return checked(value, overflows, cause)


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
    weight_axis, channel_axis = (
        layer.operator.output_channel_axes if isinstance(layer.operator, Convolution) else (0, rank - 1)
    )
    if attributes.axis % rank == channel_axis and all(map(editor.is_constant, (w, *bias, *statistics))):
        fold = FoldBatchNorm(axis=weight_axis, eps=attributes.eps)
        folded = editor.prepare(norm, "folded", fold, w, *statistics, *bias)
        editor.substitute(
            norm, [absorbing(replace(layer, inputs=(x, *folded), outputs=norm.outputs), [norm])]
        )
