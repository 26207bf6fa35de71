"""Slices, and assignments to them.

An assignment gives a concatenation of the old tensor's pieces and the new one. Later slices take those pieces
themselves, so a loop that fills a tensor row by row ends as one concatenation of its rows.
"""

from collections.abc import Iterator

from dynfuse.ir.bounded import at_most
from dynfuse.ir.sizes import is_symbolic
from dynfuse.ops.rules import replaced
from dynfuse.ops.views import sliced_range
from dynfuse.torch.converters.context import Converters, NodeContext
from dynfuse.tracing.values import Value


def slice_of(
    node: NodeContext, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    start, stop, count = _range(_length(x, dim), start, end, step)
    if count == x.shape[dim]:
        return x
    if step == 1 and len(pieces := list(_pieces(node, x, dim, start, stop))) == 1:
        return pieces[0]
    return node.trace.cut(x, dim, start, stop, step)


def _range(length: int, start: int | None, end: int | None, step: int) -> tuple[int, int, int]:
    """The start, the stop and the length of `range(length)[start:end:step]`, for run-time sizes too."""
    first, count = sliced_range(length, slice(start, end, step))
    return first, sliced_range(length, slice(end))[1], count


def _pieces(node: NodeContext, x: Value, dim: int, start: int, stop: int) -> Iterator[Value]:
    """Those that make up a range of `x`, cut from the tensors that it was joined from. None is empty."""
    if x.call and x.operands("concat") and x.call.attributes["axis"] % x.rank == dim % x.rank:
        for part in x.call.inputs:
            if max(start, 0) < min(stop, length := _length(part, dim)):
                yield from _pieces(node, part, dim, max(start, 0), min(stop, length))
            start, stop = start - length, stop - length
    elif start < stop:
        yield x if stop - start == x.shape[dim] else _cut(node, x, dim % x.rank, start, stop)


def _cut(node: NodeContext, x: Value, axis: int, start: int, stop: int) -> Value:
    """A slice of a slice is taken from the first one's source."""
    match x.operands("slice"), x.call and x.call.attributes:
        case [source], {"axes": [along], "starts": [first], "steps": [1]} if along == axis:
            return node.trace.cut(source, axis, first + start, first + stop)
    return node.trace.cut(x, axis, start, stop)


def _length(x: Value, dim: int) -> int:
    return x.shape[dim]  # type: ignore[return-value]


def _select(node: NodeContext, x: Value, dim: int, index: int) -> Value:
    length = _length(x, dim)
    if is_symbolic([index, length]) and not (at_most(-length, index) and at_most(index + 1, length)):
        # PyTorch has checked the index, but a slice would be empty for some sizes of the ranges.
        return node.call("gather", x, node.trace.numbers(index), axis=dim)
    return node.reshape(slice_of(node, x, dim, index, index + 1 or None), replaced(x.shape, dim % x.rank))


def _slice_scatter(
    node: NodeContext,
    x: Value,
    values: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    start, stop, count = _range(length := _length(x, dim), start, end, step)
    values = node.trace.broadcast(node.cast(values, x.dtype), replaced(x.shape, dim % x.rank, count))
    if not count:
        return x
    if step == 1:
        before, after = _pieces(node, x, dim, 0, start), _pieces(node, x, dim, stop, length)
        return node.trace.join([*before, values, *after], dim)
    positions = node.call("arange", start=start, stop=stop, step=step)
    along = node.reshape(positions, replaced([1] * x.rank, dim % x.rank, count))
    return node.call("scatter_elements", x, node.trace.broadcast(along, values.shape), values, axis=dim)


def _select_scatter(node: NodeContext, x: Value, values: Value, dim: int, index: int) -> Value:
    row = node.reshape(values, replaced(x.shape, dim % x.rank, 1))
    return _slice_scatter(node, x, row, dim, index, index + 1 or None)


CONVERTERS: Converters = {
    "slice.Tensor": slice_of,
    "select.int": _select,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
}
