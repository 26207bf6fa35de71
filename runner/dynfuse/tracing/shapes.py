"""Shape rules for symbolic sizes. Plain sizes go to the operators' own rules, which also check them.

A rule may give None for any size, which the spec then reads off the result. Only the rank must be right.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from dynfuse.ir.expr import Tensor
from dynfuse.ops import Operator
from dynfuse.ops.convolution import Convolution
from dynfuse.ops.einsum import parse_equation
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.pooling import Pooling
from dynfuse.ops.reductions import Reduction, Search
from dynfuse.ops.rules import replaced
from dynfuse.ops.transposed_convolution import TransposedConvolution
from dynfuse.tracing.symbols import Size, Sizes, exact_quotient, is_natural, is_symbolic, product
from dynfuse.tracing.values import Value

Outline = Sequence[Size | None]

#: Exporters write the end of an axis as one of the greatest integers.
_OPEN_END = 2**31 - 1
_SAME_SHAPE = (
    *("softmax", "layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"),
    *("cumsum", "cumprod", "trilu", "rotary_embedding"),
)


def symbolic_shapes(operator: Operator, inputs: Sequence[Value]) -> list[Outline]:
    """One for each result. The operator's attributes are as given, unchecked, and may be symbolic."""
    given: Any = operator
    shapes = [value.shape for value in inputs]
    if operator.name == "split":
        return [replaced(shapes[0], given.axis % len(shapes[0]), size) for size in given.sizes]
    if operator.name == "top_k":
        return [replaced(shapes[0], given.axis % len(shapes[0]), given.k)] * 2
    if operator.name == "arange":
        return [[given.stop if (given.start, given.step) == (0, 1) and is_natural(given.stop) else None]]
    if isinstance(operator, Elementwise):
        return [_broadcast(shapes)]
    if isinstance(operator, Convolution | TransposedConvolution | Pooling):
        return [_windowed(operator, inputs)]
    if isinstance(operator, Reduction | Search):
        return [_reduced(shapes[0], operator.axis, operator.keepdims)]
    return [shapes[0] if operator.name in _SAME_SHAPE else _shape(given, *shapes)]


def _shape(given: Any, x: Sizes, *others: Sizes) -> Outline:
    match given.name:
        case "reshape":
            rest = exact_quotient(product(x), product(size for size in given.shape if size != -1))
            return [rest if size == -1 else size if is_natural(size) else None for size in given.shape]
        case "transpose":
            return [x[axis] for axis in given.perm]
        case "broadcast":
            return list(given.shape)
        case "concat":
            return replaced(x, given.axis % len(x), sum(shape[given.axis] for shape in (x, *others)))
        case "slice":
            cuts = dict(zip(given.axes, map(slice, given.starts, given.ends, given.steps), strict=True))
            return [_sliced(size, cuts[axis]) if axis in cuts else size for axis, size in enumerate(x)]
        case "pad":
            return [size + before + after for size, (before, after) in zip(x, given.pads, strict=True)]
        case "tile":
            return list(map(product, zip(x, given.repeats, strict=True)))
        case "gather":
            return replaced(x, given.axis % len(x), *others[0])
        case "gather_elements":
            return others[0]
        case "gather_nd":
            return others[0][:-1] + x[given.batch_dims + others[0][-1] :]
        case "matmul":
            (y,) = others
            return [*_broadcast([x[:-2], y[:-2]]), *x[-2:-1], *(y[-1:] if len(y) > 1 else ())]
        case "linear":
            return (*x[:-1], others[0][0])
        case "gemm":
            return x[given.transpose_a], others[0][not given.transpose_b]
        case "einsum":
            return [None] * len(parse_equation(given.equation, list(map(len, (x, *others))))[1])
        case "attention":
            return (*x[:-1], others[1][-1])
        case "resize":
            return (*x[:2], *given.size) if given.layout == "nchw" else (x[0], *given.size, x[3])
        case "depth_to_space":
            return x[0], x[1] // given.block**2, x[2] * given.block, x[3] * given.block
        case "space_to_depth":
            return x[0], x[1] * given.block**2, x[2] // given.block, x[3] // given.block
    raise AssertionError(f"{given.name} has no rule for symbolic shapes")


def _broadcast(shapes: Sequence[Sizes]) -> Outline:
    def size(column: Sequence[Size]) -> Size | None:
        sizes = set(column) - {1} or {1}
        sizes = {each for each in sizes if isinstance(each, int)} or sizes
        return sizes.pop() if len(sizes) == 1 else None

    return [size(column) for column in zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]


def _reduced(shape: Sizes, axis: Any, keepdims: bool) -> Outline:
    listed = range(len(shape)) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = {each % len(shape) for each in listed}
    return [1 if each in axes else size for each, size in enumerate(shape) if keepdims or each not in axes]


def _sliced(size: Any, cut: slice) -> Size | None:
    if is_symbolic([cut.start, cut.stop, cut.step]):
        return None
    if isinstance(size, int):
        return len(range(size)[cut])
    return size if (cut.start, cut.step) == (0, 1) and cut.stop >= _OPEN_END else None


def _windowed(operator: Convolution | TransposedConvolution | Pooling, inputs: Sequence[Value]) -> Outline:
    """Channels come first. Usually only the batch is symbolic, and it passes through."""
    x, attributes = inputs[0].shape, vars(operator)
    shapes: list[Any] = [(1, *x[1:]), *(value.shape for value in inputs[1:])]
    if not is_symbolic([shapes, list(attributes.values())]):
        tensors = [Tensor("", shape, inputs[0].dtype) for shape in shapes]
        return (x[0], *type(operator)(**attributes).infer(*tensors).shape[1:])
    if isinstance(operator, Pooling):
        channels = x[1]
    else:
        channels = shapes[1][0] if isinstance(operator, Convolution) else shapes[1][1] * operator.groups
    return (x[0], channels, *[None] * (len(x) - 2))
