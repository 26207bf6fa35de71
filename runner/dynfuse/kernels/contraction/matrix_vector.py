"""A product with very few rows or columns is bound by memory, so it runs as a row reduction."""

from collections.abc import Iterator
from dataclasses import replace

from dynfuse.fusion.groups import COLUMN, ROW, Group, Reduction, anchor_result
from dynfuse.ir.anchors import Contraction
from dynfuse.ir.bounded import at_most, highest
from dynfuse.ir.expr import TRUE, Tensor
from dynfuse.ir.index import substitute, unflatten, variable
from dynfuse.ir.nodes import Combiner, axis_names
from dynfuse.kernels.contraction.words import Words, multiplies_bytes
from dynfuse.kernels.emit.operands import contraction_operands
from dynfuse.kernels.row.family import RowFamily, RowTiling
from dynfuse.target import Target

_FEW = 4


class MatrixVectorContraction(RowFamily):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        node = group.anchor
        assert isinstance(node, Contraction)
        # Here a padded convolution would test each tap again for every output channel.
        is_padded = any(load.mask is not TRUE for load in node.loads)
        is_thin = any(at_most(each, _FEW) for each in node.output.shape[1:])
        # A CPU's microkernel streams packed bytes, and multiplies two at a time.
        is_streamed = (
            target.is_cpu
            and multiplies_bytes(node)
            and not at_most(node.output.shape[2], _FEW)
            and Words.of_pairs(contraction_operands(node)[1]).can_be_packed(constants)
        )
        self._applies = is_thin and highest(node.k) > 1 and not (is_padded or is_streamed)
        element = unflatten(variable(ROW, group.rows), node.output.shape)
        values = dict(zip(axis_names(3), element, strict=True)) | {"r0": variable(COLUMN, node.k)}
        body = substitute(node.a * node.b, values)
        reduction = Reduction(anchor_result(node.output.dtype), Combiner.SUM, body)
        rows = replace(group, anchor=None, columns=node.k, reductions=(reduction,))
        super().__init__(rows, target, constants)

    def candidates(self) -> Iterator[RowTiling]:
        return super().candidates() if self._applies else iter(())
