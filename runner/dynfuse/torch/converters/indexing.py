"""Gathers and scatters, and the views whose positions are easiest to compute."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import is_symbolic, maximum, minimum
from dynfuse.ops.rules import broadcast_shape, inverse_order, replaced, require
from dynfuse.torch.converters.context import Converters, NodeContext, Operand
from dynfuse.torch.tensors import is_dense, is_view, memory_order
from dynfuse.tracing.folding import counted
from dynfuse.tracing.values import Value

_REDUCTIONS = {None: "none", "add": "add", "sum": "add", "mean": "add", "amax": "max", "amin": "min"}
_REDUCTIONS |= dict.fromkeys(("multiply", "prod"), "mul")


def from_the_start(node: NodeContext, indices: Value, x: Value, dim: int) -> Value:
    """Only `x[indices]` counts from the end. Elsewhere a negative index is sent out of range, as an error."""
    indices = node.cast(indices, DType.I64)
    return node.call("where", node.call("lt", indices, 0), x.shape[dim] if x.rank else 1, indices)


def _embedding(node: NodeContext, table: Value, indices: Value, *_: object) -> Value:
    return node.call("gather", table, from_the_start(node, indices, table, 0))


def _index_select(node: NodeContext, x: Value, dim: int, indices: Value) -> Value:
    indices = from_the_start(node, indices, x, dim)
    picked = node.call("gather", node.with_an_axis(x), node.with_an_axis(indices), axis=dim)
    return picked if x.rank else node.reshape(picked, ())


def _cross_entropy(node: NodeContext, x: Value, dim: int, labels: Value) -> Value | None:
    """If one element is picked from each row of a log-softmax that nothing else reads."""
    source = node.node.all_input_nodes[0]
    if x.operands("cast") and x.dtype is x.operands("cast")[0].dtype.computed:  # As autocast adds.
        (x,) = x.operands("cast")
    attributes = x.call.attributes if x.call else {}
    if not (x.operands("softmax") and attributes["log"] and len(source.users) == 1):
        return None
    if not attributes["axis"] % x.rank == dim % x.rank == x.rank - 1 or labels.shape != (*x.shape[:-1], 1):
        return None
    return node.call("cross_entropy", *x.operands("softmax"), node.reshape(labels, x.shape[:-1]))


def _gather(node: NodeContext, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    if not math.prod(indices.shape):
        return node.full(indices.shape, 0, x.dtype)
    if loss := _cross_entropy(node, x, dim, indices):
        return node.reshape(node.call("neg", loss), indices.shape)
    indices = from_the_start(node, indices, x, dim)
    picked = node.call("gather_elements", node.with_an_axis(x), node.with_an_axis(indices), axis=dim)
    return node.reshape(picked, indices.shape)


def _scatter(
    node: NodeContext, x: Value, dim: int, indices: Value, values: Operand, reduce: str | None = None
) -> Value:
    if not math.prod(indices.shape):
        return x
    indices = node.with_an_axis(from_the_start(node, indices, x, dim))
    values = node.element(values, x.dtype)
    for axis, size in enumerate(values.shape):
        values = (
            values if size == indices.shape[axis] else node.trace.cut(values, axis, 0, indices.shape[axis])
        )
    whole = node.with_an_axis(x)
    scattered = node.call("scatter_elements", whole, indices, values, axis=dim, reduce=_REDUCTIONS[reduce])
    return node.reshape(scattered, x.shape)


def _scatter_reduce(
    node: NodeContext,
    x: Value,
    dim: int,
    indices: Value,
    values: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    if not include_self:
        neutral = {"prod": 1, "amax": x.dtype.lowest, "amin": x.dtype.highest}.get(reduce, 0)
        x = _scatter(node, x, dim, indices, neutral)
    total = _scatter(node, x, dim, indices, values, reduce)
    if reduce != "mean":
        return total
    counts = _scatter(node, node.full(x.shape, include_self, DType.I64), dim, indices, 1, "add")
    counts = node.cast(node.call("maximum", counts, 1), x.dtype)
    return node.call("div" if x.dtype.is_float else "floor_div", total, counts)


class _AdvancedIndex:
    """NumPy's advanced indexing, as `gather_nd` on a tensor whose indexed axes come first."""

    def __init__(self, node: NodeContext, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: each for axis, each in enumerate(indices) if each}
        require(
            all(each.dtype not in (DType.BOOL, DType.U8) for each in given.values()),
            "what a mask selects has a shape that depends on its data",
        )
        shape = broadcast_shape([each.shape for each in given.values()])
        columns = (node.trace.broadcast(node.cast(each, DType.I64), shape) for each in given.values())
        self.rows = node.call("concat", *(node.reshape(each, (*shape, 1)) for each in columns), axis=-1)
        self.order = [*given, *(axis for axis in range(x.rank) if axis not in given)]
        self.indexed = node.transpose(x, self.order)
        self.gathered_shape = (*shape, *self.indexed.shape[len(given) :])
        # The indices' axes take the place of the indexed ones, if those are adjacent.
        before = min(given) if max(given) - min(given) < len(given) else 0
        axes = list(range(len(self.gathered_shape)))
        self.placing = [*axes[len(shape) :][:before], *axes[: len(shape)], *axes[len(shape) + before :]]


def _upsampled(node: NodeContext, x: Value, indices: Sequence[Value | None]) -> Value | None:
    """A view, if the indices only repeat each pixel. PyTorch traces nearest upsampling as such indexing."""
    first = next(axis for axis, each in enumerate(indices) if each)
    repeats, extents = [1] * x.rank, list[Any](x.shape)
    for axis, each in enumerate(indices[first:], first):
        extent, trailing = extents[axis], (1,) * (len(indices) - axis - 1)
        if not (each and each.dtype is DType.I64 and each.rank and each.shape[1:] == trailing and extent):
            return None
        if is_symbolic([each.shape[0], extent]):
            return None
        repeats[axis], rest = divmod(each.shape[0], extent)
        positions = None if rest or not repeats[axis] else counted(each)
        if positions is None or (positions.ravel() != np.arange(extent).repeat(repeats[axis])).any():
            return None
    for axis, count in enumerate(repeats):
        if count > 1:
            before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
            spread = node.trace.broadcast(node.reshape(x, (*before, 1, *after)), (*before, count, *after))
            x = node.reshape(spread, replaced(x.shape, axis, x.shape[axis] * count))
    return x


def _index(node: NodeContext, x: Value, indices: Sequence[Value | None]) -> Value:
    if upsampled := _upsampled(node, x, indices):
        return upsampled
    match [(axis, each) for axis, each in enumerate(indices) if each]:
        case [(axis, only)] if only.dtype in (DType.I32, DType.I64):
            return node.call("gather", x, only, axis=axis)
    index = _AdvancedIndex(node, x, indices)
    return node.transpose(node.call("gather_nd", index.indexed, index.rows), index.placing)


def _index_put(
    node: NodeContext, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    values = node.cast(values, x.dtype)
    match [(axis, each) for axis, each in enumerate(indices) if each]:
        case [(axis, mask)] if mask.dtype is DType.BOOL and math.prod(values.shape) == 1:
            mask = node.reshape(mask, (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
            value = node.reshape(values, ())
            return node.call("where", mask, node.call("add", x, value) if accumulate else value, x)
    index = _AdvancedIndex(node, x, indices)
    shape = [index.gathered_shape[axis] for axis in index.placing]
    values = node.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    values = node.transpose(node.trace.broadcast(values, shape), inverse_order(index.placing))
    scattered = node.call(
        "scatter_nd", index.indexed, index.rows, values, reduce="add" if accumulate else None
    )
    return node.transpose(scattered, inverse_order(index.order))


def _positions(node: NodeContext, shape: Sequence[Any], strides: Sequence[Any], offset: int) -> Value:
    positions = node.trace.numbers(offset)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        steps = node.call("mul", node.call("arange", stop=size), stride)
        positions = node.call("add", positions, node.reshape(steps, (size, *[1] * (len(shape) - axis - 1))))
    return positions


def _in_memory(node: NodeContext, x: Value, example: torch.Tensor) -> Value:
    """The elements as PyTorch would have stored them."""
    require(is_dense(example), "its input lies among other elements")
    return node.reshape(node.transpose(x, memory_order(example)), [math.prod(x.shape)])


def _is_in_order(shape: Sequence[int], strides: Sequence[int], flat: Value) -> bool:
    """Whether the strides only reshape it, as they do around the global pool of a channels-last image."""
    inner = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    are_dense = (size == 1 or stride == own for size, stride, own in zip(shape, strides, inner, strict=True))
    return all(are_dense) and (math.prod(shape),) == flat.shape


def _as_strided(
    node: NodeContext, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Value:
    source: Any = node.node.args[0]
    # Where an input starts in its memory may change from call to call.
    is_computed = isinstance(source, fx.Node) and source.op == "call_function" and not is_view(source)
    require(offset is None or is_computed, "its offset counts from memory outside its input")
    flat = _in_memory(node, x, node.example(0))
    if not offset and _is_in_order(shape, strides, flat):
        return node.reshape(flat, shape)
    last = (offset or 0) + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    require(last < flat.shape[0] or 0 in shape, "it reaches memory outside its input")
    return node.call("gather", flat, _positions(node, shape, strides, offset or 0))


def _as_strided_scatter(
    node: NodeContext,
    x: Value,
    values: Value,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None = None,
) -> Value:
    example, count = node.example(0), [math.prod(shape)]
    require(str(example.storage_offset()) == "0", "its offset counts from memory outside its input")
    flat, values = _in_memory(node, x, example), node.reshape(values, count)
    if offset or not _is_in_order(shape, strides, flat):
        positions = node.reshape(_positions(node, shape, strides, offset or 0), count)
        values = _scatter(node, flat, 0, positions, values)
    order = memory_order(example)
    return node.transpose(node.reshape(values, [x.shape[axis] for axis in order]), inverse_order(order))


def _unfold(node: NodeContext, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return node.trace.broadcast(x, [size])
    axis = dim % x.rank
    starts = (x.shape[axis] - size) // step + 1
    windows = node.call("gather", x, _positions(node, [starts, size], [step, 1], 0), axis=axis)
    return node.transpose(windows, [*replaced(range(windows.rank), axis + 1), axis + 1])


def _diagonal(node: NodeContext, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    axes = [first % x.rank, second % x.rank]
    matrices = node.transpose(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    *batch, rows, columns = matrices.shape
    length = maximum(minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start, flat = max(offset, -offset * columns), node.reshape(matrices, (*batch, rows * columns))
    return node.trace.cut(flat, -1, start, start + length * (columns + 1), columns + 1)


CONVERTERS: Converters = {
    **dict.fromkeys(("index.Tensor", "_unsafe_index"), _index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    "embedding": _embedding,
    "index_select": _index_select,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": lambda node, x, dim, indices, values: _scatter(node, x, dim, indices, values, "add"),
    "scatter_reduce": _scatter_reduce,
    "as_strided": _as_strided,
    "as_strided_scatter": _as_strided_scatter,
    "unfold": _unfold,
    "diagonal": _diagonal,
}
