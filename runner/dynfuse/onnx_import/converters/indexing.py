"""The operators that take or give positions."""

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.ops.rules import replaced, require
from dynfuse.ops.sizes import Size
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


def _top_k(node: NodeContext, x: Value, k: Value | None = None) -> tuple[Value, ...]:
    count = node.size(k, "its k") if k else node["k"]
    return tuple(node.trace.results("top_k", x, k=count, axis=node["axis"], largest=node["largest"] != 0))


def _search(node: NodeContext, x: Value) -> Value:
    axis, is_last = node.axis(x.rank), node["select_last_index"]
    searched = node.trace.cut(x, axis, -1, None, -1) if is_last else x
    position = node.call(node.operator.lower(), searched, axis=axis, keepdims=bool(node["keepdims"]))
    return node.call("sub", x.shape[axis] - 1, position) if is_last else position


def is_at(node: NodeContext, positions: Value, axis: int, count: Size) -> Value:
    """True along `axis`, where `positions` has size 1, at the place that it names."""
    places = node.trace.reshape(node.call("arange", stop=count), (count, *[1] * (positions.rank - 1 - axis)))
    return node.call("eq", positions, places)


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
    "TopK": _top_k,
}
