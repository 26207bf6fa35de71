"""Slices, and assignments to them.

An assignment gives a concatenation of the old tensor's pieces and the new one. Later slices take those pieces
themselves, so a loop that fills a tensor row by row ends as one concatenation of its rows.
"""

from collections.abc import Iterator

from dynfuse.ops.rules import replaced
from dynfuse.torch.converters.context import Converters, NodeContext
from dynfuse.tracing.values import Value


def slice_of(
    node: NodeContext, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    kept = range(_length(x, dim))[start:end:step]
    if len(kept) == x.shape[dim]:
        return x
    if step == 1 and len(pieces := list(_pieces(node, x, dim, kept.start, kept.stop))) == 1:
        return pieces[0]
    return node.trace.cut(x, dim, kept.start, kept.stop, step)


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
    return int(x.shape[dim])  # type: ignore[arg-type]


def _select(node: NodeContext, x: Value, dim: int, index: int) -> Value:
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
    places = range(length := _length(x, dim))[start:end:step]
    values = node.trace.broadcast(node.cast(values, x.dtype), replaced(x.shape, dim % x.rank, len(places)))
    if not places:
        return x
    if step == 1:
        before, after = _pieces(node, x, dim, 0, places.start), _pieces(node, x, dim, places.stop, length)
        return node.trace.join([*before, values, *after], dim)
    positions = node.call("arange", start=places.start, stop=places.stop, step=step)
    along = node.reshape(positions, replaced([1] * x.rank, dim % x.rank, len(places)))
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
