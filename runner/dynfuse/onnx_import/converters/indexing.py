"""The operators that take or give positions."""

from functools import partial

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.ops.rules import replaced, require
from dynfuse.tracing.values import Value


def _gather(node: NodeContext, x: Value, indices: Value) -> Value:
    axis, index = node.axis(x.rank), indices.scalar
    if not isinstance(index, int) or x.content is not None:
        return node.call("gather", x, indices, axis=axis)
    # One known index is only a view.
    size = x.shape[axis]
    require(not isinstance(size, int) or -size <= index < size, f"index {index} is out of range")
    row = node.trace.cut(x, axis, index, index + 1 or None)
    return node.trace.reshape(row, replaced(x.shape, axis, *indices.shape))


def _scatter(node: NodeContext, x: Value, indices: Value, updates: Value) -> Value:
    name = "scatter_nd" if node.operator == "ScatterND" else "scatter_elements"
    scatter = partial(node.call, name, axis=node["axis"])
    if node["reduction"] != "mean":
        return scatter(x, indices, updates, reduce=node["reduction"])
    trace, wide = node.trace, x.dtype.computed if x.dtype.is_float else DType.I64
    totals = scatter(trace.cast(x, wide), indices, trace.cast(updates, wide), reduce="add")
    counts = scatter(trace.broadcast(trace.numbers(1, wide), x.shape), indices, 1, reduce="add")
    return trace.cast(node.call("div" if wide.is_float else "floor_div", totals, counts), x.dtype)


def _tensor_scatter(node: NodeContext, cache: Value, values: Value, starts: Value | None = None) -> Value:
    trace, axis = node.trace, node.axis(cache.rank)
    require(node["mode"] in ("linear", "circular"), f"the mode {node['mode']} is unknown")
    require(axis, "its axis cannot be the batch's")
    if node["mode"] == "linear" or starts is None:
        return node.call("update", cache, values, starts or trace.numbers(0), axis=axis)
    firsts = trace.reshape(trace.cast(starts, DType.I64), (cache.shape[0], *[1] * (cache.rank - 1)))
    places = node.call(
        "mod", node.call("add", firsts, _places(node, values, axis, values.shape[axis])), cache.shape[axis]
    )
    return node.call("scatter_elements", cache, trace.broadcast(places, values.shape), values, axis=axis)


def _top_k(node: NodeContext, x: Value, k: Value | None = None) -> tuple[Value, ...]:
    count = node.size(k, "its k") if k else node["k"]
    return tuple(node.trace.results("top_k", x, k=count, axis=node["axis"], largest=node["largest"] != 0))


def _search(node: NodeContext, x: Value) -> Value:
    axis, is_last = node.axis(x.rank), node["select_last_index"]
    searched = node.trace.cut(x, axis, -1, None, -1) if is_last else x
    position = node.call(node.operator.lower(), searched, axis=axis, keepdims=bool(node["keepdims"]))
    return node.call("sub", x.shape[axis] - 1, position) if is_last else position


def _places(node: NodeContext, x: Value, axis: int, count: Size) -> Value:
    """The numbers below `count`, along an axis of `x`."""
    return node.trace.reshape(node.call("arange", stop=count), (count, *[1] * (x.rank - 1 - axis)))


def is_at(node: NodeContext, positions: Value, axis: int, count: Size) -> Value:
    """True along `axis`, where `positions` has size 1, at the place that it names."""
    return node.call("eq", positions, _places(node, positions, axis, count))


def _one_hot(node: NodeContext, indices: Value, depth: Value, values: Value) -> Value:
    trace, axis = node.trace, node.axis(indices.rank + 1)
    count = node.size(trace.cast(depth, DType.I64), "its depth")
    shape = (*indices.shape[:axis], 1, *indices.shape[axis:])
    positions = trace.reshape(trace.cast(indices, DType.I64), shape)
    if node.version >= 11:
        positions = node.call(
            "where", node.call("lt", positions, 0), node.call("add", positions, count), positions
        )
    off, on = (trace.cut(values, 0, start, start + 1) for start in range(2))
    return node.call("where", is_at(node, positions, axis, count), on, off)


CONVERTERS: Converters = {
    "ArgMax": _search,
    "ArgMin": _search,
    "Gather": _gather,
    "GatherElements": lambda node, x, indices: node.call("gather_elements", x, indices, axis=node["axis"]),
    "GatherND": lambda node, x, indices: node.call("gather_nd", x, indices, batch_dims=node["batch_dims"]),
    "OneHot": _one_hot,
    "Scatter": _scatter,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
}
