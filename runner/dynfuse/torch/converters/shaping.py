"""Views, copies, and tensors that are made from nothing."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from dynfuse.ir.bounded import require_values
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Scalar, equal
from dynfuse.ops.rules import require
from dynfuse.torch.converters.assignments import slice_of
from dynfuse.torch.converters.context import Converters, NodeContext
from dynfuse.torch.converters.float8 import decoded, encoded
from dynfuse.torch.tensors import FLOAT8_FORMATS
from dynfuse.tracing.values import Value


def _same(node: NodeContext, x: Value, *_: object, **__: object) -> Value:
    """Memory order and the device are settled where results are stored."""
    return x


def _convert(node: NodeContext, x: Value, *_: object, position: int = 0, **__: object) -> Value:
    """`position` is that of `x` among the node's arguments."""
    given, wanted = node.example(position).dtype, node.result.dtype
    if given is wanted:
        return x
    x = decoded(node, x, given) if given in FLOAT8_FORMATS else x
    if wanted in FLOAT8_FORMATS:
        return encoded(node, x, wanted)
    # A float reaches a narrow integer by wrapping, where dynfuse's cast would saturate.
    is_narrowed = x.dtype.is_float and node.dtype.is_integer and node.dtype.itemsize < 4
    return node.cast(x, DType.I64) if is_narrowed else x


def _copy(node: NodeContext, x: Value, source: Value, _: bool = False) -> Value:
    return node.trace.broadcast(_convert(node, source, position=1), x.shape)


def _reshape(node: NodeContext, x: Value, shape: Sequence[int], *_: object) -> Value:
    known = math.prod(size for size in shape if size != -1)
    shape = [math.prod(x.shape) // known if size == -1 else size for size in shape]
    return _unflattened_product(node, x, shape) or node.reshape(x, shape)


def _unflattened_product(node: NodeContext, y: Value, shape: Sequence[Any]) -> Value | None:
    """PyTorch flattens a product's leading axes. Fusion needs them back, to find attention."""
    source: Any = node.node.args[0]
    if not (y.call and len(source.users) == 1 and len(shape) > y.rank):
        return None
    if y.operands("linear") and shape[-1] == y.shape[-1]:
        x, *weights = y.call.inputs
        return node.call("linear", node.reshape(x, (*shape[:-1], x.shape[-1])), *weights)
    if y.operands("matmul") and y.rank == 3 and tuple(shape[-2:]) == y.shape[1:]:
        return node.call("matmul", *(node.reshape(x, (*shape[:-2], *x.shape[1:])) for x in y.call.inputs))
    return None


def _squeeze(node: NodeContext, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    listed = range(x.rank) if dims is None or not x.rank else [dims] if isinstance(dims, int) else dims
    axes = {axis % x.rank for axis in listed}
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes or not equal(size, 1)]
    return node.reshape(x, kept)


def _unsqueeze(node: NodeContext, x: Value, dim: int) -> Value:
    axis = dim % (x.rank + 1)
    return node.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _swap(node: NodeContext, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return node.transpose(x, order)


def _expand(node: NodeContext, x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    sizes = [x.shape[axis] if size == -1 else size for axis, size in enumerate(shape, -len(shape))]
    return node.trace.broadcast(x, sizes)


def _broadcast_in_dim(node: NodeContext, x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return node.trace.broadcast(node.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _split(node: NodeContext, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    return [x] if len(sizes) == 1 else node.trace.results("split", x, sizes=list(sizes), axis=dim)


def _concatenate(node: NodeContext, parts: Sequence[Value], dim: int = 0) -> Value:
    """A part shaped [0] goes with any others."""
    parts = [node.cast(x, node.dtype) for x in [x for x in parts if x.shape != (0,)] or parts[:1]]
    return node.trace.join(parts, dim)


def _flip(node: NodeContext, x: Value, dims: Sequence[int]) -> Value:
    if not (x.rank and dims):
        return x
    open_ends = [None] * len(dims)
    return node.call("slice", x, starts=open_ends, ends=open_ends, axes=list(dims), steps=[-1] * len(dims))


def _repeat(node: NodeContext, x: Value, repeats: Sequence[int]) -> Value:
    x = node.reshape(x, (*[1] * (len(repeats) - x.rank), *x.shape))
    return node.call("tile", x, repeats=list(repeats)) if repeats else x


def _pad(mode: str, node: NodeContext, x: Value, widths: Sequence[int], value: Scalar = 0) -> Value:
    """The widths begin with the last axis, and a negative one crops."""
    pairs = [[0, 0]] * (x.rank - len(widths) // 2)
    pairs += [list(widths[at : at + 2]) for at in reversed(range(0, len(widths), 2))]
    if any(width > 0 for width in widths):
        added = [[max(width, 0) for width in pair] for pair in pairs]
        require_values(value)
        filling = node.element(value, x.dtype).scalar if mode == "constant" else None
        x = node.call("pad", x, pads=added, mode=mode, value=filling)
    for axis, (before, after) in enumerate(pairs):
        x = slice_of(node, x, axis, max(-before, 0), after if after < 0 else None)
    return x


def _arange(node: NodeContext, *bounds: float, **_: object) -> Value:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if node.dtype.is_float:
        return node.call("arange", start=start, stop=stop, step=step, dtype=node.dtype.computed)
    require(all(bound % 1 == 0 for bound in bounds), "an integer range has a fractional bound")
    return node.call("arange", start=math.floor(start), stop=math.floor(stop), step=math.floor(step))


def _iota(node: NodeContext, length: int, *, start: int, step: int, **_: object) -> Value:
    return _arange(node, start, start + length * step, step)


def _full(node: NodeContext, shape: Sequence[int], number: Scalar, **_: object) -> Value:
    return node.full(shape, number, node.dtype)


def _empty(node: NodeContext, shape: Sequence[int], *_: object, **__: object) -> Value:
    return node.full(shape, 0, node.dtype)


def _view_as_dtype(node: NodeContext, x: Value, dtype: torch.dtype) -> Value:
    same_bits = x.dtype.is_integer and node.dtype.is_integer and x.dtype.itemsize == node.dtype.itemsize
    require(x.dtype is node.dtype or same_bits, "the bits of one dtype can't be read as another's")
    return x


_PADDING_MODES = {"reflection": "reflect", "replication": "edge"}

CONVERTERS: Converters = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy", "prims.view_of"), _same),
    **dict.fromkeys(("_to_copy", "prims.convert_element_type"), _convert),
    **dict.fromkeys(("view.default", "_unsafe_view", "_reshape_alias"), _reshape),
    **dict.fromkeys(("t", "transpose.int"), _swap),
    **dict.fromkeys(("empty", "empty_strided", "empty_permuted", "_efficientzerotensor"), _empty),
    **{
        f"{name}_pad{axes}d": partial(_pad, mode)
        for name, mode in _PADDING_MODES.items()
        for axes in (1, 2, 3)
    },
    "view.dtype": _view_as_dtype,
    **dict.fromkeys(("copy", "copy_"), _copy),
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "permute": lambda node, x, order: node.transpose(x, order),
    "expand": _expand,
    "prims.broadcast_in_dim": _broadcast_in_dim,
    "split_with_sizes": _split,
    "cat": _concatenate,
    "flip": _flip,
    "repeat": _repeat,
    "tril": lambda node, x, diagonal=0: node.call("trilu", x, k=diagonal, upper=False),
    "triu": lambda node, x, diagonal=0: node.call("trilu", x, k=diagonal),
    "constant_pad_nd": partial(_pad, "constant"),
    "arange": _arange,
    "prims.iota": _iota,
    "full": _full,
    "full_like": lambda node, x, number, **_: _full(node, x.shape, number),
    "scalar_tensor": lambda node, number, **_: _full(node, (), number),
    "sym_size.int": lambda node, x, dim: x.shape[dim],
    "sym_numel": lambda node, x: math.prod(x.shape),
}
