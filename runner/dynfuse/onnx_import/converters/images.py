"""Convolution, pooling and resizing. ONNX puts the channels first."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size, maximum
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.ops.rules import replaced, require
from dynfuse.tracing.folding import calculate
from dynfuse.tracing.values import Value

_LAYOUTS = {3: "ncw", 4: "nchw", 5: "ncdhw"}
_RESIZE_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def _sliding(node: NodeContext, x: Value) -> dict[str, Any]:
    require(x.rank in _LAYOUTS, "only 1 to 3 spatial axes are supported")
    require(node["auto_pad"] in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "its auto_pad is unknown")
    ones = [1] * (x.rank - 2)
    return {
        "stride": node["strides"] or ones,
        "dilation": node["dilations"] or ones,
        "layout": _LAYOUTS[x.rank],
    }


def _given_padding(node: NodeContext, axes: int) -> list[Size]:
    """Before and after each axis in turn."""
    pads = node["pads"] if node["pads"] and node["auto_pad"] == "NOTSET" else [0] * 2 * axes
    return [side for pair in zip(pads[:axes], pads[axes:], strict=True) for side in pair]


def _halves(node: NodeContext, total: Size) -> list[Size]:
    return [total // 2, total - total // 2][:: 1 if node["auto_pad"] == "SAME_UPPER" else -1]


def _spans(kernel: Sequence[Size], dilations: Sequence[int]) -> list[Size]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def _window(node: NodeContext, x: Value, kernel: Sequence[Size]) -> dict[str, Any]:
    window = _sliding(node, x)
    if node["auto_pad"] == "SAME_UPPER":
        return {**window, "padding": "same"}
    padding = _given_padding(node, x.rank - 2)
    if node["auto_pad"] == "SAME_LOWER":
        padding = []
        for size, stride, span in zip(
            x.shape[2:], window["stride"], _spans(kernel, window["dilation"]), strict=True
        ):
            padding += _halves(node, maximum((size - 1) // stride * stride + span - size, 0))
    return {**window, "padding": padding[:1] if len(set(padding)) == 1 else padding}


def convolution(node: NodeContext, x: Value, w: Value, bias: Value | None = None) -> Value:
    window = _window(node, x, w.shape[2:])
    return node.call(f"conv{x.rank - 2}d", x, w, bias, groups=node["group"], **window)


def _conv_transpose(node: NodeContext, x: Value, w: Value, bias: Value | None = None) -> Value:
    axes, window = x.rank - 2, _sliding(node, x)
    padding, extra = _given_padding(node, axes), node["output_padding"] or [0] * axes
    if node["output_shape"] or node["auto_pad"].startswith("SAME"):
        for axis, span in enumerate(_spans(w.shape[2:], window["dilation"])):
            size, stride = x.shape[2 + axis], window["stride"][axis]
            excess = size * stride - node["output_shape"][axis - axes] if node["output_shape"] else 0
            total = excess + span - stride + extra[axis]
            cut = maximum(total, 0)
            padding[2 * axis : 2 * axis + 2], extra[axis] = _halves(node, cut), extra[axis] + cut - total
    attributes = {"padding": padding, "output_padding": extra, "groups": node["group"], **window}
    return node.call(f"conv_transpose{axes}d", x, w, bias, **attributes)


def _pool(node: NodeContext, operator: str, x: Value, **attributes: Any) -> Value:
    kernel = node["kernel_shape"]
    window = _window(node, x, kernel)
    rounds_up = bool(node["ceil_mode"]) and not node["auto_pad"].startswith("SAME")
    return node.call(
        f"{operator}{x.rank - 2}d", x, kernel=kernel, ceil_mode=rounds_up, **window, **attributes
    )


def average_pool(node: NodeContext, x: Value) -> Value:
    counts_padding = bool(node["count_include_pad"])
    require(
        not (counts_padding and node["ceil_mode"] and max(node["dilations"] or [1]) > 1),
        "runtimes disagree on what count_include_pad counts beside both ceil_mode and dilations",
    )
    return _pool(node, "avg_pool", x, count_padding=counts_padding)


def whole_window_average(node: NodeContext, x: Value) -> Value:
    """A window that `ceil_mode` lets overhang the padding is still divided by its full size."""
    kernel, counts = node["kernel_shape"], average_pool(node, x).shape[2:]
    window, starts = _sliding(node, x), _given_padding(node, x.rank - 2)[::2]
    pads = [
        [start, maximum((count - 1) * stride + span - start - size, 0)]
        for size, count, stride, span, start in zip(
            x.shape[2:], counts, window["stride"], kernel, starts, strict=True
        )
    ]
    padded = node.call("pad", x, pads=[[0, 0], [0, 0], *pads])
    return node.call(f"avg_pool{x.rank - 2}d", padded, kernel=kernel, **window)


def _lp_pool(node: NodeContext, x: Value) -> Value:
    require(not node["ceil_mode"], "ceil_mode is not supported")
    mean = _pool(node, "avg_pool", node.call("pow", node.call("abs", x), node["p"]), count_padding=True)
    return node.call("pow", node.call("mul", mean, math.prod(node["kernel_shape"])), 1 / node["p"])


def _global(node: NodeContext, operator: str, x: Value) -> Value:
    return node.call(operator, x, axis=list(range(2, x.rank)), keepdims=True)


def _global_lp_pool(node: NodeContext, x: Value) -> Value:
    total = _global(node, "sum", node.call("pow", node.call("abs", x), node["p"]))
    return node.call("pow", total, 1 / node["p"])


def _resize(node: NodeContext, x: Value, *others: Value | None) -> Value:
    if x.dtype.is_integer and node["mode"] != "nearest":
        floats = node.trace.cast(x, DType.F32 if x.dtype.itemsize < 4 else DType.F64)
        return node.trace.cast(node.call("round", _resize(node, floats, *others)), x.dtype)
    # Before opset 11 there was no region of interest, and no choice of coordinates.
    scales, sizes = [*others[node.version >= 11 :], None, None][:2]
    require(node["mode"] in _RESIZE_MODES, f"the mode {node['mode']} is not supported")
    coordinates = node["coordinate_transformation_mode"] or "asymmetric"
    require(not coordinates.startswith("tf_"), f"{coordinates} is not supported")
    require(not node["antialias"], "antialias is not supported")
    require(not (node["exclude_outside"] and node["mode"] == "cubic"), "exclude_outside is not supported")
    changes = _resized_axes(node, x, node.sizes(sizes, "its sizes"), scales)
    how = {"mode": _RESIZE_MODES[node["mode"]], "coordinates": coordinates, "cubic_a": node["cubic_coeff_a"]}
    how["rounding"] = node["nearest_mode"] or "floor"

    def resized(image: Value, axes: Sequence[int | None], layout: str) -> Value:
        unchanged = [(image.shape[layout.index(letter)], None) for letter in "hw"]
        size, scale = zip(*map(changes.get, axes, unchanged), strict=True)  # type: ignore[arg-type]
        factors = [each or 1 for each in scale] if any(scale) else None
        return node.call("resize", image, size=list(size), scale=factors, layout=layout, **how)

    if node.version < 11 and node["mode"] == "nearest":
        is_shrunk = {scale < 1 for _, scale in changes.values()}
        require(len(is_shrunk) < 2, "growing one axis while shrinking another is not supported")
        how["rounding"] = "ceil" if True in is_shrunk else "floor"
    for axes, layout in (([2, 3], "nchw"), ([1, 2], "nhwc")):
        if x.rank == 4 and changes.keys() <= set(axes):
            return resized(x, axes, layout)
    for axis, (size, _) in changes.items():
        lines = node.trace.reshape(
            x, (math.prod(x.shape[:axis]), 1, x.shape[axis], math.prod(x.shape[axis + 1 :]))
        )
        x = node.trace.reshape(resized(lines, [None, axis], "nhwc"), replaced(x.shape, axis, size))
    return x


def _resized_axes(
    node: NodeContext, x: Value, sizes: Any, scales: Value | None
) -> dict[int, tuple[Any, Any]]:
    """For each axis that changes: its size, and the factor that this was rounded from, if any."""
    axes = node.axes(None, x.rank) or range(x.rank)
    policy = node["keep_aspect_ratio_policy"] or "stretch"
    if sizes and policy == "stretch":
        return {axis: (size, None) for axis, size in zip(axes, sizes, strict=True) if size != x.shape[axis]}
    if sizes:
        extents = node.fixed([[x.shape[axis] for axis in axes], sizes], "a kept aspect ratio")[0]
        require(all(extents), "it has no pixels to resize")
        scale = (min if policy == "not_larger" else max)(np.divide(sizes, extents, dtype=np.float32))
        rounded = (int(float(scale * np.float32(extent)) + 0.5) for extent in extents)
        return {axis: (size, float(str(scale))) for axis, size in zip(axes, rounded, strict=True)}
    factors = np.array(node.numbers(scales, "its scales") or node["scales"] or [], np.float32)
    require(len(factors) == len(axes), f"it needs sizes or scales, one for each of {len(axes)} axes")
    return {
        axis: (_scaled(x.shape[axis], float(factor)), float(str(factor)))
        for axis, factor in zip(axes, factors, strict=True)
        if factor != 1
    }


def _scaled(size: Size, factor: float) -> Any:
    """The product is rounded to f32 first, so that 10 times 0.7 is 7."""
    if factor % 1 == 0:
        return size * int(factor)
    return calculate("floor", calculate("f32", size * factor))


CONVERTERS: Converters = {
    "AveragePool": average_pool,
    "Conv": convolution,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda node, x: _global(node, "mean", x),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": lambda node, x: _global(node, "max", x),
    "LpPool": _lp_pool,
    "MaxPool": lambda node, x: _pool(node, "max_pool", x),
    "Resize": _resize,
    "Upsample": _resize,
}
