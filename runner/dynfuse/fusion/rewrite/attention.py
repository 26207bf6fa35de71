"""Recognises attention that is written out in parts, so that its scores are never stored.

    softmax(mask(scale(q @ k))) @ v

The scale multiplies or divides by numbers, after the product or on its operands. The mask is optional: an
`add`, or a `where` with a number. PyTorch's exporter follows the softmax with `where(isnan(p), 0, p)`, for
fully masked rows. The kernel gives those rows 0 too, though a NaN in q or k stays NaN.
"""

import math
from dataclasses import dataclass, field, replace

from dynfuse.fusion.rewrite.editor import Editor, Operand, absorbing
from dynfuse.graph import Graph, Number, Operation
from dynfuse.ir.expr import Tensor
from dynfuse.ops.arithmetic import Add, Div, Mul
from dynfuse.ops.attention import Attention, fits_one_kernel
from dynfuse.ops.base import Result
from dynfuse.ops.logic import IsNan, LogicalNot, Where
from dynfuse.ops.normalization import Softmax
from dynfuse.ops.products import Matmul
from dynfuse.ops.rules import broadcasts_to
from dynfuse.ops.views import Transpose


class ComposedAttention(Attention):
    """Attention as its parts behave: at any rank, and with softmax's NaN for a fully masked row."""

    masked_row_value = math.nan

    fill: float = -math.inf

    @property
    def forbidden_score(self) -> float:
        return self.fill

    def infer(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Result:
        return Result((*q.shape[:-1], v.shape[-1]), q.dtype)


class GuardedAttention(ComposedAttention):
    """With the NaN of a fully masked row replaced by 0."""

    masked_row_value = 0.0


@dataclass
class Scores:
    """What is learnt on the way from the softmax back to the first product."""

    #: The operations passed.
    parts: list[Operation] = field(default_factory=list)
    scale: float = 1
    mask: Operand | None = None
    #: For a `where`: the score that the mask puts in, and whether it does so where it is true.
    fill: float = -math.inf
    is_inverted: bool = False
    #: The operations that replace the softmax's NaN.
    guard: list[Operation] = field(default_factory=list)


def with_attention_recognised(graph: Graph) -> Graph:
    editor = Editor(graph)
    claimed: set[tuple[str, ...]] = set()
    for operation in editor.run_stage:
        match = _match(editor, operation)
        # One attention's last product can be the next one's first, and it cannot serve both.
        if match and match[0].outputs not in claimed and _replace(editor, operation, *match):
            claimed.add(operation.outputs)
    return editor.finish()


def _match(editor: Editor, last: Operation) -> tuple[Operation, Scores] | None:
    """The first product of an attention that ends in `last`."""
    if not isinstance(last.operator, Matmul) or last.operator.transpose_a:
        return None
    softmax, *guard = _guarded_softmax(editor, last.inputs[0])
    if softmax is None:
        return None
    attributes, rank = softmax.operator, len(editor.tensor(softmax.outputs[0]).shape)
    assert isinstance(attributes, Softmax)
    if attributes.log or attributes.axis % rank != rank - 1:
        return None
    readings = [(softmax.inputs[0], Scores([softmax], attributes.beta))]
    if attributes.beta == 1:
        readings += _mask_readings(editor, softmax)
    for operand, scores in readings:
        if first := editor.private_writer(_unscaled(editor, operand, scores), Matmul):
            return first, replace(scores, guard=list(filter(None, guard)))
    return None


def _guarded_softmax(editor: Editor, weights: Operand) -> list[Operation | None]:
    """The softmax that gives `weights`, then any operations between the two."""
    where = editor.private_writer(weights, Where)
    if where is None:
        return [editor.private_writer(weights, Softmax)]
    condition, zero, kept = where.inputs
    test = editor.private_writer(condition, IsNan)
    is_guard = test and test.inputs == (kept,) and isinstance(zero, Number) and zero.value == 0
    return [editor.private_writer(kept, Softmax, readers=2) if is_guard else None, test, where]


def _mask_readings(editor: Editor, softmax: Operation) -> list[tuple[Operand, Scores]]:
    """Each way to see the softmax's input as masked scores."""
    masking = editor.private_writer(softmax.inputs[0], Add, Where)
    if masking is None:
        return []
    *condition, a, b = masking.inputs
    if not condition:
        return [(kept, Scores([masking, softmax], mask=mask)) for kept, mask in ((a, b), (b, a))]
    return [
        (kept, Scores([masking, softmax], mask=condition[0], fill=fill.value, is_inverted=is_inverted))
        for kept, fill, is_inverted in ((a, b, False), (b, a, True))
        if isinstance(fill, Number)
    ]


def _unscaled(editor: Editor, operand: Operand, scores: Scores) -> Operand:
    """Move the positive numbers that multiply or divide `operand` into the scale, and give what is left."""
    while scaling := editor.private_writer(operand, Mul, Div):
        is_product = isinstance(scaling.operator, Mul)
        left, right = scaling.inputs
        rest, factor = (right, left) if is_product and isinstance(left, Number) else (left, right)
        if not (isinstance(factor, Number) and factor.value > 0):
            break
        scores.scale = scores.scale * factor.value if is_product else scores.scale / factor.value
        scores.parts.insert(0, scaling)
        operand = rest
    return operand


def _replace(editor: Editor, last: Operation, first: Operation, scores: Scores) -> bool:
    """Put one operation in place of the parts, if the kernel can take their shapes."""
    assert isinstance(first.operator, Matmul) and isinstance(last.operator, Matmul)
    operands = [*(_unscaled(editor, operand, scores) for operand in first.inputs), last.inputs[1]]
    tensors = [editor.tensor(operand) for operand in operands]
    rank = len(tensors[0].shape)
    if rank < 2 or any(len(tensor.shape) != rank for tensor in tensors) or not 1e-30 < scores.scale < 1e30:
        return False

    added: list[Operation] = []
    swap = Transpose(perm=(*range(rank - 2), rank - 1, rank - 2))
    needs_swap = first.operator.transpose_a, not first.operator.transpose_b, last.operator.transpose_b
    for position, role in enumerate("qkv"):
        if needs_swap[position]:
            added.append(editor.derive(last, role, swap, operands[position]))
            operands[position] = added[-1].outputs[0]
    q, k, v = map(editor.tensor, operands)
    mask_shape = () if scores.mask is None else editor.tensor(scores.mask).shape
    fits = all(broadcasts_to(tensor.shape[:-2], q.shape[:-2]) for tensor in (k, v))
    if not (fits and broadcasts_to(mask_shape, (*q.shape[:-1], k.shape[-2])) and fits_one_kernel(q, k, v)):
        return False

    if scores.mask is not None and scores.is_inverted:
        added.append(editor.derive(last, "allowed", LogicalNot(), scores.mask))
        scores.mask = added[-1].outputs[0]
    inputs = tuple(operands if scores.mask is None else [*operands, scores.mask])
    kind = GuardedAttention if scores.guard else ComposedAttention
    attention = replace(last, operator=kind(scale=scores.scale, fill=scores.fill), inputs=inputs)
    editor.substitute(last, [*added, absorbing(attention, [first, *scores.parts, *scores.guard])])
    return True
