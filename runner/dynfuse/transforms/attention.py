"""Recognises attention that is written out in parts, so that its scores are never stored.

It also lets a gradient take attention's log-sum-exp from the forward pass.
"""

from dataclasses import replace

from dynfuse.graph import Graph, Operation
from dynfuse.ir.anchors import NO_FACTORS, AttentionFactors
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ops.arithmetic import Add
from dynfuse.ops.attention import Attention, fits_one_kernel
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.functions import Tanh
from dynfuse.ops.logic import IsNan, Where
from dynfuse.ops.products import Matmul
from dynfuse.ops.softmax import Softmax
from dynfuse.ops.sources import Cast
from dynfuse.ops.views import Transpose
from dynfuse.transforms.composed_attention import ComposedAttention, GuardedAttention, Step
from dynfuse.transforms.editor import Editor, Operand
from dynfuse.transforms.patterns import (
    Call,
    Literal,
    Match,
    Pattern,
    Repeated,
    Replacement,
    Scaled,
    Wildcard,
    is_between,
    rule,
)

#: Each step may add arguments to a kernel that cannot be split.
_MAX_STEPS = 8


def _step(x: Pattern) -> Pattern:
    """A mask, a bias, a further scale or a cap."""
    other, condition = Wildcard(), Wildcard()
    arithmetic = x + other | x - other | other - x | x * other | x / other | other / x
    choice = Call(Where, condition, x, other) | Call(Where, condition, other, x)
    return arithmetic | choice | Call(Tanh, x) | Call(Cast, x)


q, k, v = Wildcard(), Wildcard(), Wildcard()
queries, keys = Scaled(q), Scaled(k)
first_product = Call(Matmul, queries, keys)
scaled_product = Scaled(first_product)
scores = Repeated(_step, scaled_product, counts=range(_MAX_STEPS + 1))
softmax = Call(Softmax, scores, log=False)
weights = softmax | Call(Cast, softmax)
#: PyTorch's exporter writes this for fully masked rows.
guarded_weights = Call(Where, Call(IsNan, weights), Literal(0), weights)
attention = Call(Matmul, weights | guarded_weights, v, transpose_a=False)


def _as_one_operator(match: Match) -> Replacement:
    editor, dtype, rank = match.editor, match.tensor(q).dtype, len(match.tensor(q).shape)
    beta, axis = match.operator(softmax).beta, match.operator(softmax).axis
    scale = scaled_product.factor(match)
    factors = AttentionFactors(queries.factor(match), keys.factor(match), beta)
    if dtype is DType.F16:
        # No sum of f16 products overflows f32 or vanishes, and unscaled tiles can be copied asynchronously.
        scale, factors = scale * factors.query * factors.key, AttentionFactors(beta=beta)
    casts = {part.operator.to for part in match.parts if isinstance(part.operator, Cast)}
    if not (
        all(is_between(1e-30, factor, 1e30) for factor in (scale, *factors))
        and len(match.tensor(k).shape) == len(match.tensor(v).shape) == rank >= 2
        and axis in (-1, rank - 1)
        and match.tensor(v).dtype is dtype
        and casts <= {dtype, dtype.computed}
    ):
        return None

    (transposes, operands), (steps, masks) = _operands(match, rank), _steps(match)
    query, key, value = map(editor.tensor, operands)
    if not (
        all(_broadcasts(tensor.shape[:-2], query.shape[:-2]) for tensor in (key, value))
        and all(_broadcasts(editor.tensor(x).shape, (*query.shape[:-1], key.shape[-2])) for x in masks)
        and fits_one_kernel(query, key, value)
    ):
        return None
    kind = GuardedAttention if guarded_weights in match else ComposedAttention
    operator = kind.of(scale=scale, steps=tuple(steps), factors=factors)
    return [*transposes, *match.replaced_by(operator, *operands, *masks)]


with_attention_recognised = rule(attention)(_as_one_operator)


@rule(attention)
def with_differentiable_attention_recognised(match: Match) -> Replacement:
    """Only what `attention_backward` can take. Factors of q and k stay outside, in a shorter match."""
    if not (replacement := _as_one_operator(match)):
        return None
    operator, (query, key, value, *masks) = replacement[-1].operator, replacement[-1].inputs
    assert isinstance(operator, ComposedAttention)
    widening = Cast(to=match.tensor(q).dtype.computed)
    steps = [type(step.operator) for step in operator.steps if step.operator != widening]
    query_shape, key_shape, value_shape = (match.editor.tensor(x).shape for x in (query, key, value))
    is_plain = (
        operator.factors == NO_FACTORS and steps in ([], [Add]) and all(isinstance(x, str) for x in masks)
    )
    return replacement if is_plain and len(query_shape) == 4 and key_shape[:3] == value_shape[:3] else None


def with_log_sum_exps_shared(graph: Graph) -> Graph:
    """A gradient repeats attention for its log-sum-exp. With that result too, the first is a duplicate."""
    editor = Editor(graph)
    attentions = [(each, each.operator) for each in editor.run_stage if isinstance(each.operator, Attention)]
    repeated = {(repr(operator), each.inputs) for each, operator in attentions if operator.logsumexp}
    for operation, operator in attentions:
        whole = operator.with_log_sum_exp()
        if not operator.logsumexp and (repr(whole), operation.inputs) in repeated:
            both = editor.derive(operation, ("result", "lse"), whole, *operation.inputs)
            editor.substitute(operation, [replace(both, outputs=(*operation.outputs, both.outputs[1]))])
    return editor.finish()


def _broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether that is certain."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(own in (1, wanted) for own, wanted in pairs)


def _operands(match: Match, rank: int) -> tuple[list[Operation], list[Operand]]:
    """The transposes that give each of q, k and v a row for each position, and the three after them."""
    first, last = match.operator(first_product), match.operator(attention)
    needs_swap = first.transpose_a, not first.transpose_b, last.transpose_b
    swap = Transpose(perm=(*range(rank - 2), rank - 1, rank - 2))
    transposes, operands = [], [match[q], match[k], match[v]]
    for position, role in enumerate("qkv"):
        if needs_swap[position]:
            transposes.append(match.editor.derive(match.operation(attention), role, swap, operands[position]))
            operands[position] = transposes[-1].outputs[0]
    return transposes, operands


def _steps(match: Match) -> tuple[list[Step], list[Operand]]:
    """The steps, and their operands other than the scores."""
    steps: list[Step] = []
    masks: list[Operand] = []
    for operation, position in scores.steps(match):
        assert isinstance(operation.operator, Elementwise)
        steps.append(Step(operation.operator, position))
        masks += [*operation.inputs[:position], *operation.inputs[position + 1 :]]
    return steps, masks
