"""Convolution, pooling and sampling. PyTorch puts the channels first, and may leave the batch out."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import is_symbolic
from dynfuse.torch.converters.context import Converters, NodeContext
from dynfuse.torch.passes.pools import Window, max_pool_with_taps, unpool
from dynfuse.torch.tensors import per_axis
from dynfuse.tracing.folding import evaluated
from dynfuse.tracing.sampling import grid_sample
from dynfuse.tracing.values import Value

_LAYOUTS = {1: "ncw", 2: "nchw", 3: "ncdhw"}
_SAMPLING_MODES = ("linear", "nearest", "cubic")
_SAMPLING_PADDINGS = ("zeros", "border", "reflection")
Sizes = Sequence[int]


def _both_sides(padding: int | Sizes, axes: int) -> list[int]:
    widths = per_axis(padding, axes)
    return widths[:1] if len(set(widths)) == 1 else [side for width in widths for side in (width, width)]


def _convolution(
    node: NodeContext,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *_: bool,
) -> Value:
    axes = w.rank - 2
    return node.call(
        f"conv_transpose{axes}d" if transposed else f"conv{axes}d",
        x,
        w,
        bias,
        stride=per_axis(stride, axes),
        padding=_both_sides(padding, axes),
        output_padding=per_axis(output_padding, axes) if transposed else None,
        dilation=per_axis(dilation, axes),
        groups=groups,
        layout=_LAYOUTS[axes],
    )


def _batched(node: NodeContext, operator: str, axes: int, *images: Value, **attributes: Any) -> Value:
    batches = (node.reshape(x, (1, *x.shape)[-axes - 2 :]) for x in images)
    y = node.call(operator, *batches, layout=_LAYOUTS[axes], **attributes)
    return node.reshape(y, y.shape[-images[0].rank :])


def _pool(node: NodeContext, operator: str, axes: int, x: Value, **attributes: Any) -> Value:
    return _batched(node, f"{operator}{axes}d", axes, x, **attributes)


class _Windows:
    """Any pooling, by gathers. Each pooled axis has a table of positions, with a row for each window."""

    def __init__(self, node: NodeContext, x: Value, tables: Sequence[Value]) -> None:
        """A position outside the image is padding."""
        self._node = node
        self._axes = list(range(1 - 2 * len(tables), 0, 2))
        self._elements, self._inside, self._positions = (
            x,
            node.trace.numbers(True, DType.BOOL),
            node.integers(0),
        )
        for later, (table, size) in enumerate(zip(tables[::-1], x.shape[::-1], strict=False)):
            clamped = node.call("minimum", node.call("maximum", table, 0), size - 1)
            spread = (*table.shape, *[1] * 2 * later)
            is_inside = node.reshape(node.call("eq", table, clamped), spread)
            offsets = node.call("mul", node.reshape(clamped, spread), math.prod(x.shape[x.rank - later :]))
            self._elements = node.call("gather", self._elements, self._stored(clamped), axis=-1 - 2 * later)
            self._inside = node.call("logical_and", self._inside, self._stored(is_inside))
            self._positions = node.call("add", self._positions, self._stored(offsets))

    def _stored(self, table: Value) -> Value:
        """As a constant, unless it depends on run-time sizes."""
        return (
            table
            if (content := evaluated(table)) is None
            else self._node.trace.constant(content, table.dtype)
        )

    def _reduced(self, operator: str, x: Value, where: Value, other: float, keepdims: bool = False) -> Value:
        chosen = self._node.call("where", where, x, other)
        return self._node.call(operator, chosen, axis=self._axes, keepdims=keepdims)

    def sum(self) -> Value:
        return self._reduced("sum", self._node.widened(self._elements), self._inside, 0)

    def mean(self) -> Value:
        total, counts = self.sum(), self._node.call("sum", self._inside, axis=self._axes)
        return self._node.call("div", total, self._node.cast(counts, total.dtype))

    def max(self, keepdims: bool = False) -> Value:
        return self._reduced("max", self._elements, self._inside, self._elements.dtype.lowest, keepdims)

    def argmax(self) -> Value:
        """The position in the image of each window's first greatest element."""
        call, x = self._node.call, self._elements
        is_greatest = call("logical_or", call("eq", x, self.max(keepdims=True)), call("ne", x, x))
        return self._reduced("min", self._positions, call("logical_and", is_greatest, self._inside), 2**62)


def _sliding_windows(node: NodeContext, x: Value, pooled: Value, axes: int, **window: Any) -> _Windows:
    kernel, stride, padding, dilation = (
        per_axis(window.get(name, 1), axes) for name in ("kernel", "stride", "padding", "dilation")
    )
    tables = []
    for axis, count in enumerate(pooled.shape[-axes:]):
        starts = node.call("sub", node.call("mul", _column(node, count), stride[axis]), padding[axis])
        taps = node.call("mul", node.call("arange", stop=kernel[axis]), dilation[axis])
        tables.append(node.call("add", starts, taps))
    return _Windows(node, x, tables)


def _column(node: NodeContext, count: Any) -> Value:
    """The windows' numbers."""
    return node.reshape(node.call("arange", stop=count), (count, 1))


def _max_pool(
    axes: int,
    node: NodeContext,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: int | Sizes = 0,
    dilation: int | Sizes = 1,
    ceil_mode: bool = False,
) -> list[Value | None]:
    window = {"kernel": kernel, "stride": stride or kernel, "dilation": dilation}
    y = _pool(node, "max_pool", axes, x, padding=_both_sides(padding, axes), ceil_mode=ceil_mode, **window)
    if not node.is_used(1):
        return [y, None]
    return [y, _sliding_windows(node, x, y, axes, padding=padding, **window).argmax()]


def _window_attributes(window: Window) -> dict[str, Any]:
    given = dict(zip(("kernel", "stride", "padding", "dilation", "ceil_mode"), window, strict=True))
    return given | {"padding": _both_sides(given["padding"], len(given["kernel"]))}


def _max_pool_with_taps(node: NodeContext, x: Value, window: Window) -> list[Value]:
    axes, attributes = len(window[0]), _window_attributes(window)
    y = _pool(node, "max_pool", axes, x, **attributes)
    return [y, _batched(node, "argmax_pool", axes, x, y, dtype=DType.U8, **attributes)]


def _unpool(node: NodeContext, g: Value, taps: Value, shape: Sizes, _: Sizes, window: Window) -> Value:
    axes = len(window[0])
    return _batched(node, "unpool", axes, g, taps, size=list(shape[-axes:]), **_window_attributes(window))


def _average_pool(
    axes: int,
    node: NodeContext,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: int | Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    x = x if x.dtype.is_float else node.cast(x, DType.F64)
    window = {"kernel": kernel, "stride": stride or kernel, "ceil_mode": ceil_mode}
    sides = _both_sides(padding, axes)
    y = _pool(node, "avg_pool", axes, x, padding=sides, count_padding=count_include_pad, **window)
    if divisor is None:
        return y
    return node.call("div", _sliding_windows(node, x, y, axes, padding=padding, **window).sum(), divisor)


def _adaptive_windows(node: NodeContext, x: Value, counts: Sizes) -> _Windows:
    call, tables = node.call, []
    for count, size in zip(counts, x.shape[-len(counts) :], strict=True):
        scaled = call("mul", _column(node, count), size)
        starts, ends = (call("floor_div", call("add", scaled, more), count) for more in (0, size + count - 1))
        table = call("add", starts, call("arange", stop=_widest_window(size, count)))
        tables.append(call("where", call("lt", table, ends), table, -1))
    return _Windows(node, x, tables)


def _widest_window(size: Any, count: int) -> Any:
    """With run-time sizes, only a bound."""
    if is_symbolic([size, count]):
        return -(-size // count) + 1
    return max([1, *(-(-(at + 1) * size // count) - at * size // count for at in range(count))])


def _even_kernel(x: Value, counts: Sizes) -> list[Any] | None:
    """For an adaptive pooling whose windows are all alike."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    is_even = all(count and size % count == 0 for size, count in pairs)
    return [size // count for size, count in pairs] if is_even else None


def _adaptive_average_pool(axes: int, node: NodeContext, x: Value, counts: Sizes) -> Value:
    counts = per_axis(counts, axes)
    if kernel := _even_kernel(x, counts):
        return _pool(node, "avg_pool", axes, x, kernel=kernel)
    return _adaptive_windows(node, x, counts).mean()


def _adaptive_max_pool(axes: int, node: NodeContext, x: Value, counts: Sizes) -> list[Value | None]:
    counts = per_axis(counts, axes)
    if kernel := _even_kernel(x, counts):
        return _max_pool(axes, node, x, kernel)
    windows = _adaptive_windows(node, x, counts)
    return [windows.max(), windows.argmax()]


def _grid_sample(
    node: NodeContext, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    return grid_sample(node.trace, x, grid, _SAMPLING_MODES[mode], _SAMPLING_PADDINGS[padding], align_corners)


_POOLS: Converters = {
    "max_pool{}d_with_indices": _max_pool,
    "avg_pool{}d": _average_pool,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
    "adaptive_max_pool{}d": _adaptive_max_pool,
}

CONVERTERS: Converters = {
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    max_pool_with_taps: _max_pool_with_taps,
    unpool: _unpool,
    **{name.format(axes): partial(pool, axes) for name, pool in _POOLS.items() for axes in (2, 3)},
}
