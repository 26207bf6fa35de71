"""The operators that read images at positions that are data."""

from typing import NamedTuple

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size, agree
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.ops.rules import require
from dynfuse.tracing.sampling import grid_sample
from dynfuse.tracing.values import Value

#: Adaptive samples are over half a pixel apart, so at most four reach a pixel. Two more allow for rounding.
_SAMPLES_NEAR_A_PIXEL = 6


def _grid_sample(node: NodeContext, x: Value, grid: Value) -> Value:
    mode = node["mode"].removeprefix("bi")
    return grid_sample(node.trace, x, grid, mode, node["padding_mode"], bool(node["align_corners"]))


class _Bins(NamedTuple):
    """One axis of the regions. Its tensors are [regions, bins, 1, 1], or broadcast to that."""

    node: NodeContext
    pixels: Size
    starts: Value
    length: Value

    def sample(self, number: Value, samples: Value | int) -> tuple[Value, Value]:
        """Its position, and whether that is near enough to the image to count."""
        call = self.node.call
        at = call(
            "add", self.starts, call("div", call("mul", call("add", number, 0.5), self.length), samples)
        )
        counts = call("logical_and", call("ge", at, -1), call("le", at, self.pixels))
        return call("clamp", at, min=0, max=self.pixels - 1), counts

    def weight(self, pixel: Value, position: Value, counts: Value) -> Value:
        call = self.node.call
        return call(
            "where", counts, call("relu", call("sub", 1, call("abs", call("sub", position, pixel)))), 0
        )

    def taps(self, samples: int) -> tuple[Value, Value]:
        """The two pixels of each sample and their weights, as [regions, bins, samples, 2]."""
        call, dtype = self.node.call, self.starts.dtype
        position, counts = self.sample(_along(self.node, samples, 2, dtype), samples)
        pixels = call("add", call("floor", position), _along(self.node, 2, 3, dtype))
        index = self.node.trace.cast(call("minimum", pixels, self.pixels - 1), DType.I64)
        return index, self.weight(pixels, position, counts)

    def shares(self) -> Value:
        """[regions, bins, pixels]: each pixel's part in the mean of about one sample a pixel."""
        call, dtype = self.node.call, self.starts.dtype
        samples, pixel = call("ceil", self.length), _along(self.node, self.pixels, 2, dtype)
        divisor = call("maximum", samples, 1)
        reach = call(
            "div", call("mul", call("sub", call("sub", pixel, 1), self.starts), divisor), self.length
        )
        first = call("relu", call("floor", call("sub", reach, 0.5)))
        number = call("add", first, _along(self.node, _SAMPLES_NEAR_A_PIXEL, 3, dtype))
        position, counts = self.sample(number, divisor)
        weights = self.weight(pixel, position, call("logical_and", counts, call("lt", number, samples)))
        return call("sum", call("div", weights, divisor), axis=[3])


def _along(node: NodeContext, count: Size, axis: int, dtype: DType) -> Value:
    """The numbers below `count`, along one of four axes."""
    return node.trace.reshape(node.call("arange", stop=count, dtype=dtype), (count, *[1] * (3 - axis)))


def _bins(node: NodeContext, boxes: Value, column: int, pixels: Size, count: int) -> _Bins:
    trace, call = node.trace, node.call
    require(count > 0, "its output's sizes must be positive")
    mode = node["coordinate_transformation_mode"] or "output_half_pixel"
    require(mode in ("half_pixel", "output_half_pixel"), f"the coordinates {mode} are unknown")
    scaled = call("mul", trace.reshape(boxes, (boxes.shape[0], 1, 1, 4)), node["spatial_scale"])
    scaled = call("sub", scaled, 0.5) if mode == "half_pixel" else scaled
    start, end = (trace.cut(scaled, 3, each, each + 1) for each in (column, column + 2))
    extent = call("sub", end, start)
    length = call("div", extent if mode == "half_pixel" else call("maximum", extent, 1), count)
    return _Bins(
        node, pixels, call("add", start, call("mul", _along(node, count, 1, start.dtype), length)), length
    )


def _roi_align(node: NodeContext, x: Value, boxes: Value, entries: Value) -> Value:
    trace, call, samples = node.trace, node.call, node["sampling_ratio"]
    require(
        x.rank == 4 and x.dtype.is_float and agree(boxes.shape, (*entries.shape, 4)) and entries.rank == 1,
        "it needs images of floats, boxes shaped [regions, 4], and one batch index for each",
    )
    require(node["mode"] in ("avg", "max"), f"the mode {node['mode']} is unknown")
    (batch, channels, height, width), regions = x.shape, boxes.shape[0]
    images, boxes = (trace.cast(each, x.dtype.computed) for each in (x, boxes))
    rows = _bins(node, boxes, 1, height, node["output_height"])
    columns = _bins(node, boxes, 0, width, node["output_width"])
    if samples <= 0:
        require(node["mode"] == "avg", "the mode max needs a sampling_ratio")
        operands = call("gather", images, entries), columns.shares(), rows.shares()
        return trace.cast(call("einsum", *operands, equation="rchw,rxw,ryh->rcyx"), x.dtype)

    # As [regions, rows, columns, taps along a column, taps along a row, channels].
    down = regions, node["output_height"], 1, 2 * samples, 1
    across = regions, 1, node["output_width"], 1, 2 * samples
    row, row_weight = (trace.reshape(each, down) for each in rows.taps(samples))
    column, column_weight = (trace.reshape(each, across) for each in columns.taps(samples))
    image = trace.reshape(trace.cast(entries, DType.I64), (regions, 1, 1, 1, 1))
    index = call("add", call("mul", call("add", call("mul", image, height), row), width), column)
    pixels = trace.reshape(trace.transpose(images, [0, 2, 3, 1]), (batch * height * width, channels))
    weights = trace.reshape(call("mul", row_weight, column_weight), (*index.shape, 1))
    terms = call("mul", call("gather", pixels, index), weights)
    if node["mode"] == "max":
        y = call("max", terms, axis=[3, 4])
    else:
        y = call("div", call("sum", terms, axis=[3, 4]), samples**2)
    return trace.cast(trace.transpose(y, [0, 3, 1, 2]), x.dtype)


CONVERTERS: Converters = {"GridSample": _grid_sample, "RoiAlign": _roi_align}
