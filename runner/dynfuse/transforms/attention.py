"""Recognises attention that is written out in parts, so that its scores are never stored.

    softmax(steps(scale(q @ k))) @ v

The scale multiplies or divides by numbers, after the product or on its operands. The steps are any few
masks, biases, further scales or caps. PyTorch's exporter follows the softmax with `where(isnan(p), 0, p)`,
for fully masked rows.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dynfuse.graph import Graph, Number, Operation
from dynfuse.ir.anchors import AttentionFactors
from dynfuse.ir.dtypes import DType
from dynfuse.ops.arithmetic import Add, Div, Mul, Sub
from dynfuse.ops.attention import fits_one_kernel
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.functions import Tanh
from dynfuse.ops.logic import IsNan, Where
from dynfuse.ops.normalization import Softmax
from dynfuse.ops.products import Matmul
from dynfuse.ops.rules import broadcasts_to
from dynfuse.ops.views import Transpose
from dynfuse.transforms.composed_attention import ComposedAttention, GuardedAttention, Step
from dynfuse.transforms.editor import Editor, Operand, absorbing

_STEP_KINDS = (Add, Sub, Mul, Div, Where, Tanh)
#: Each step may add arguments to a kernel that cannot be split.
_MAX_STEPS = 8


@dataclass(frozen=True)
class Scores:
    """What is learnt on the way from the softmax back to the first product."""

    #: The operations passed.
    parts: tuple[Operation, ...]
    is_guarded: bool
    beta: float
    scale: float = 1
    steps: tuple[Step, ...] = ()
    masks: tuple[Operand, ...] = ()

    def preceded_by(self, step: Step, masks: tuple[Operand, ...], *parts: Operation) -> "Scores":
        return replace(
            self, parts=(*parts, *self.parts), steps=(step, *self.steps), masks=(*masks, *self.masks)
        )


def with_attention_recognised(graph: Graph) -> Graph:
    editor = Editor(graph)
    claimed: set[tuple[str, ...]] = set()
    for last in editor.run_stage:
        for first, scores in _matches(editor, last):
            # One attention's last product can be the next one's first, and it cannot serve both.
            if first.outputs not in claimed and _replace(editor, last, first, scores):
                claimed.add(last.outputs)
                break
    return editor.finish()


def _matches(editor: Editor, last: Operation) -> Iterator[tuple[Operation, Scores]]:
    """Each product that could be the first of an attention that ends in `last`, the nearest first."""
    if not isinstance(last.operator, Matmul) or last.operator.transpose_a:
        return
    softmax, *guard = _guarded_softmax(editor, last.inputs[0])
    if softmax is None:
        return
    attributes, weights = softmax.operator, editor.tensor(softmax.outputs[0])
    assert isinstance(attributes, Softmax)
    if attributes.log or attributes.beta <= 0 or attributes.axis not in (-1, len(weights.shape) - 1):
        return
    start = Scores((softmax, *filter(None, guard)), bool(guard), attributes.beta)
    pending = deque([(softmax.inputs[0], start)])
    while pending:
        operand, scores = pending.popleft()
        product, scale, parts = _without_scale(editor, operand)
        if first := editor.private_writer(product, Matmul):
            yield first, replace(scores, scale=scale, parts=(*parts, *scores.parts))
        elif len(scores.steps) < _MAX_STEPS:
            pending += _earlier_scores(editor, operand, scores)


def _guarded_softmax(editor: Editor, weights: Operand) -> list[Operation | None]:
    """The softmax that gives `weights`, then any operations between the two."""
    where = editor.private_writer(weights, Where)
    if where is None:
        return [editor.private_writer(weights, Softmax)]
    condition, zero, kept = where.inputs
    test = editor.private_writer(condition, IsNan)
    is_guard = test and test.inputs == (kept,) and isinstance(zero, Number) and zero.value == 0
    return [editor.private_writer(kept, Softmax, readers=2) if is_guard else None, test, where]


def _earlier_scores(editor: Editor, operand: Operand, scores: Scores) -> Iterator[tuple[Operand, Scores]]:
    """Each way to see `operand` as one step's work on scores."""
    if writer := editor.private_writer(operand, *_STEP_KINDS):
        assert isinstance(writer.operator, Elementwise)
        for position, (role, earlier) in enumerate(zip(writer.operator.operands, writer.inputs, strict=True)):
            masks = (*writer.inputs[:position], *writer.inputs[position + 1 :])
            if role not in writer.operator.independent and earlier not in masks:
                yield earlier, scores.preceded_by(Step(writer.operator, position), masks, writer)


def _without_scale(editor: Editor, operand: Operand) -> tuple[Operand, float, list[Operation]]:
    """`operand` before positive numbers multiplied or divided it, their factor, and the operations."""
    scale, parts = 1.0, []
    while scaling := editor.private_writer(operand, Mul, Div):
        is_product = isinstance(scaling.operator, Mul)
        left, right = scaling.inputs
        rest, factor = (right, left) if is_product and isinstance(left, Number) else (left, right)
        if not (isinstance(factor, Number) and factor.value > 0):
            break
        scale = scale * factor.value if is_product else scale / factor.value
        parts.append(scaling)
        operand = rest
    return operand, scale, parts[::-1]


def _replace(editor: Editor, last: Operation, first: Operation, scores: Scores) -> bool:
    """Put one operation in place of the parts, if the kernel can take their shapes."""
    assert isinstance(first.operator, Matmul) and isinstance(last.operator, Matmul)
    queries, query_scale, query_parts = _without_scale(editor, first.inputs[0])
    keys, key_scale, key_parts = _without_scale(editor, first.inputs[1])
    operands = [queries, keys, last.inputs[1]]
    tensors = [editor.tensor(operand) for operand in operands]
    rank = len(tensors[0].shape)
    scale, factors = scores.scale, AttentionFactors(query_scale, key_scale, scores.beta)
    if tensors[0].dtype is DType.F16:
        # No sum of f16 products overflows f32 or vanishes, and unscaled tiles can be copied asynchronously.
        scale, factors = scale * query_scale * key_scale, AttentionFactors(beta=scores.beta)
    is_moderate = all(1e-30 < factor < 1e30 for factor in (scale, *factors))
    if rank < 2 or any(len(tensor.shape) != rank for tensor in tensors) or not is_moderate:
        return False

    added: list[Operation] = []
    swap = Transpose(perm=(*range(rank - 2), rank - 1, rank - 2))
    needs_swap = first.operator.transpose_a, not first.operator.transpose_b, last.operator.transpose_b
    for position, role in enumerate("qkv"):
        if needs_swap[position]:
            added.append(editor.derive(last, role, swap, operands[position]))
            operands[position] = added[-1].outputs[0]
    q, k, v = map(editor.tensor, operands)
    if not (
        all(broadcasts_to(tensor.shape[:-2], q.shape[:-2]) for tensor in (k, v))
        and all(
            broadcasts_to(editor.tensor(mask).shape, (*q.shape[:-1], k.shape[-2])) for mask in scores.masks
        )
        and fits_one_kernel(q, k, v)
    ):
        return False

    kind = GuardedAttention if scores.is_guarded else ComposedAttention
    operator = kind(scale=scale, steps=scores.steps, factors=factors)
    attention = replace(last, operator=operator, inputs=(*operands, *scores.masks))
    editor.substitute(last, [*added, absorbing(attention, [first, *key_parts, *query_parts, *scores.parts])])
    return True
