"""Whether a product's weights repay being packed, if that must be done again in every run."""

from dynfuse.fusion.groups import Group
from dynfuse.fusion.grow.skinny_bundles import Bundle
from dynfuse.ir.anchors import Contraction
from dynfuse.ir.bounded import typical
from dynfuse.ir.expr import Expr, loads, plain_load
from dynfuse.kernels.contraction.direct import MOST_COLUMNS_IF_REPACKED
from dynfuse.kernels.contraction.repack import is_awkward
from dynfuse.kernels.emit.operands import Operand, contraction_operands
from dynfuse.kernels.emit.tiles import CHUNK_BYTES, copy_bytes
from dynfuse.target import Target

#: A matrix is worth packing in each run if every element goes into at least this many results.
_PACKING_REUSE = 1024


def seldom_reused_matrices(group: Group, target: Target) -> set[str]:
    node = group.anchor
    assert isinstance(node, Contraction)
    # A skinny product that needs no packing only wants to know what it may fetch early.
    if Bundle.of(group, target, ()):
        return set()
    operands = zip(contraction_operands(node), node.output.shape[:0:-1], strict=True)
    has_few_columns = typical(node.output.shape[2]) <= MOST_COLUMNS_IF_REPACKED
    seldom = (
        each.body
        for each, reuse in operands
        if (typical(reuse) < _PACKING_REUSE and _is_matrix(each.body))
        or (target.has_tensor_cores and _is_copied_transposed(each) and not has_few_columns)
    )
    return {load.tensor.name for load in loads(*seldom)}


def _is_copied_transposed(operand: Operand) -> bool:
    """As the weights of a data gradient are. Tensor cores take them so at nearly their full speed."""
    return operand.is_transposed and copy_bytes(operand) == CHUNK_BYTES and not is_awkward(operand)


def _is_matrix(operand: Expr) -> bool:
    """Whether its rows or its columns are contiguous. A convolution's filters in PyTorch's order are not."""
    load = plain_load(operand)
    return load is not None and 1 in (load.offset.stride("k"), load.offset.stride("mn"))
