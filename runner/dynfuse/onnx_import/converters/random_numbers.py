"""Random numbers. They follow the trace's counter, since ONNX leaves their generator open."""

import zlib
from collections.abc import Sequence

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.element_types import read_dtype
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value


def _draw(node: NodeContext, distribution: str, shape: Sequence[Size], dtype: DType) -> Value:
    """In the type that `dtype` is computed in. A node's seed goes into the counter's upper half."""
    require(dtype.is_float, f"it needs a float type, not {dtype}")
    counter = node.trace.counter()
    if node["seed"] is not None:
        counter = node.call("add", counter, zlib.crc32(repr(node["seed"]).encode()) << 31)
    return node.trace.cast(node.call(f"random_{distribution}", counter, shape=list(shape)), dtype.computed)


def _random(node: NodeContext, like: Value | None = None) -> Value:
    dtype = like.dtype if like and not node["dtype"] else read_dtype(node["dtype"])
    shape = like.shape if like else node["shape"]
    if node.operator.startswith("RandomNormal"):
        y, scale, shift = _draw(node, "normal", shape, dtype), node["scale"], node["mean"]
    else:
        y, scale, shift = _draw(node, "uniform", shape, dtype), node["high"] - node["low"], node["low"]
    y = y if scale == 1 else node.call("mul", y, scale)
    return node.trace.cast(node.call("add", y, shift) if shift else y, dtype)


def _bernoulli(node: NodeContext, chance: Value) -> Value:
    drawn = _draw(node, "uniform", chance.shape, chance.dtype)
    dtype = read_dtype(node["dtype"]) if node["dtype"] else chance.dtype
    return node.trace.cast(node.call("lt", drawn, node.trace.cast(chance, drawn.dtype)), dtype)


def _multinomial(node: NodeContext, logits: Value) -> Value:
    """Each sample is the number of running totals that lie below a uniform share of the last."""
    trace, call, (batch, classes) = node.trace, node.call, logits.shape
    drawn = _draw(node, "uniform", (batch, node["sample_size"], 1), logits.dtype)
    rows = trace.reshape(trace.cast(logits, drawn.dtype), (batch, 1, classes))
    totals = call("cumsum", call("softmax", rows))
    below = call("lt", totals, call("mul", drawn, trace.cut(totals, -1, -1, None)))
    return trace.cast(call("sum", below, axis=[-1]), read_dtype(node["dtype"]))


CONVERTERS: Converters = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), _random),
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
}
