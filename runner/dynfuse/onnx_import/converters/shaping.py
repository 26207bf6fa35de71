"""Constants, shapes and the operators that only rearrange elements."""

import math

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size, maximum
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.element_types import read_dtype
from dynfuse.ops.rules import broadcast_shape, require
from dynfuse.tracing.values import Value


def _constant(node: NodeContext) -> Value:
    if isinstance(value := node["value"], Value):
        return value
    for kind, dtype in (("float", DType.F32), ("int", DType.I64)):
        for name in node.attributes.keys() & {f"value_{kind}", f"value_{kind}s"}:
            return node.trace.constant(np.array(node[name], dtype.numpy), dtype)
    raise SpecError("strings and sparse data are not supported")


def _constant_of_shape(node: NodeContext, shape: Value) -> Value:
    trace = node.trace
    fill = node["value"] or trace.numbers(0, DType.F32)
    filled = trace.broadcast(trace.reshape(fill, ()), node.sizes(shape, "its shape"))
    return trace.typed(filled, trace.element_type(fill))


def _range(node: NodeContext, *bounds: Value) -> Value:
    start, stop, step = (node.size(bound, "each of its bounds") for bound in bounds)
    return node.call("arange", start=start, stop=stop, step=step, dtype=bounds[0].dtype)


def _eye_like(node: NodeContext, x: Value) -> Value:
    rows, columns = (node.call("arange", stop=size) for size in x.shape)
    diagonal = node.call("add", node.trace.reshape(rows, (x.shape[0], 1)), node["k"])
    dtype = read_dtype(node["dtype"]) if node["dtype"] else x.dtype
    return node.trace.cast(node.call("eq", diagonal, columns), dtype)


def _reshape(node: NodeContext, x: Value, shape: Value) -> Value:
    sizes = node.sizes(shape, "its shape")
    if not node["allowzero"]:
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return node.trace.reshape(x, sizes)


def flattened(node: NodeContext, x: Value, axis: int) -> Value:
    return node.trace.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(node: NodeContext, x: Value, given: Value | None = None) -> Value:
    axes = node.axes(given, x.rank)
    if axes is None:
        axes = [axis for axis, size in enumerate(node.fixed(x.shape, "the axes to drop")) if size == 1]
    return node.trace.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _unsqueeze(node: NodeContext, x: Value, given: Value | None = None) -> Value:
    rank = x.rank + len(node.numbers(given, "its axes") if given else node["axes"])
    axes, sizes = set(node.axes(given, rank) or ()), iter(x.shape)
    require(len(axes) == rank - x.rank, "an axis is repeated")
    return node.trace.reshape(x, [1 if axis in axes else next(sizes) for axis in range(rank)])


def _transpose(node: NodeContext, x: Value) -> Value:
    perm = [node.axis(x.rank, axis) for axis in node["perm"] or reversed(range(x.rank))]
    return x if perm == list(range(x.rank)) else node.call("transpose", x, perm=perm)


def _expand(node: NodeContext, x: Value, shape: Value) -> Value:
    return node.trace.broadcast(x, broadcast_shape([x.shape, node.sizes(shape, "its shape")]))


def _split(node: NodeContext, x: Value, given: Value | None = None) -> tuple[Value, ...]:
    axis, count = node.axis(x.rank), len(node.is_used)
    sizes = node.sizes(given, "its sizes") if given else node["split"]
    if not sizes:
        part = (x.shape[axis] + (count - 1)) // count
        sizes = [*[part] * (count - 1), x.shape[axis] - part * (count - 1)]
    return tuple(node.trace.results("split", x, sizes=sizes, axis=axis))


def _is_open(end: Size, step: int) -> bool:
    """Exporters write the end of an axis as one of the greatest integers."""
    return isinstance(end, int) and abs(end) in (2**31 - 1, 2**31, 2**63 - 1, 2**63) and end * step > 0


def _slice(
    node: NodeContext,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    first = node.sizes(starts, "its starts") if starts else node["starts"]
    last = node.sizes(ends, "its ends") if ends else node["ends"]
    cut = node.axes(axes, x.rank) or list(range(len(first)))
    strides = node.numbers(steps, "its steps") or [1] * len(first)
    # Going backwards from before the first element, ONNX starts at that element, where Python takes none.
    first = [
        maximum(start, -x.shape[axis]) if step < 0 and start != -1 else start
        for start, axis, step in zip(first, cut, strides, strict=True)
    ]
    last = [None if _is_open(end, step) else end for end, step in zip(last, strides, strict=True)]
    y = node.call("slice", x, starts=first, ends=last, axes=cut, steps=strides)
    return x if y.shape == x.shape and set(strides) == {1} else y


def _pad(
    node: NodeContext,
    x: Value,
    given: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    trace, mode = node.trace, node["mode"]
    amounts = node.sizes(given, "its pads") if given else node["pads"]
    padded = node.axes(axes, x.rank) or range(x.rank)
    pads: list[list[Size]] = [[0, 0] for _ in x.shape]
    cuts = {}
    for axis, *pair in zip(padded, amounts[: len(padded)], amounts[len(padded) :], strict=True):
        pads[axis] = [maximum(amount, 0) for amount in pair]
        if pads[axis] != pair:
            cuts[axis] = [kept - amount for kept, amount in zip(pads[axis], pair, strict=True)]

    def cut(y: Value) -> Value:
        """By the negative pads. They may reach into a constant's padding, but other modes see the cut."""
        for axis, (before, after) in cuts.items():
            y = trace.cut(y, axis, before, y.shape[axis] - after)
        return y

    if mode != "constant":
        return node.call("pad", cut(x), pads=pads, mode=mode)
    if fill is None or fill.scalar is not None:
        return cut(node.call("pad", x, pads=pads, value=fill.scalar if fill else node["value"]))
    inside = node.call("pad", trace.broadcast(trace.numbers(True, DType.BOOL), x.shape), pads=pads)
    return cut(node.call("where", inside, node.call("pad", x, pads=pads), trace.reshape(fill, ())))


def _trilu(node: NodeContext, x: Value, k: Value | None = None) -> Value:
    diagonal = node.size(k, "its diagonal")
    return node.call("trilu", x, k=diagonal, upper=bool(node["upper"]))


def _shuffle(node: NodeContext, x: Value) -> Value:
    operator = "depth_to_space" if node.operator == "DepthToSpace" else "space_to_depth"
    return node.call(
        operator, x, block=node["blocksize"], mode=(node["mode"] or "dcr").lower(), layout="nchw"
    )


CONVERTERS: Converters = {
    "Concat": lambda node, *parts: node.trace.join(parts, node.axis(parts[0].rank)),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _shuffle,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": lambda node, x: flattened(node, x, node["axis"]),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda node, x: node.trace.numbers(x.shape[node["start"] : node["end"]]),
    "Size": lambda node, x: node.trace.numbers(math.prod(x.shape)),
    "Slice": _slice,
    "SpaceToDepth": _shuffle,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda node, x, repeats: node.call("tile", x, repeats=node.sizes(repeats, "its repeats")),
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
