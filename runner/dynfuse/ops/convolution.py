"""Convolution

`stride` and `dilation` are a number or `[h, w]`. `padding` is a number, `[h, w]`,
`[top, bottom, left, right]`, `same` (with any odd pixel at the end) or `valid`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import numpy as np

from dynfuse.ir.bounded import at_most, is_multiple, typical
from dynfuse.ir.builder import NodeBuilder, OperandBody
from dynfuse.ir.dtypes import Array, Shape
from dynfuse.ir.expr import TRUE, Expr, Tensor, masked, select, within
from dynfuse.ir.index import Index, Indices, as_index, flatten, unflatten
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.sizes import agree, is_symbolic, may
from dynfuse.ops.attributes import AnyCase, Positive, Positives
from dynfuse.ops.base import FLOATS, NUMBERS, Result
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.rules import require, require_rank, require_shape
from dynfuse.ops.sliding import (
    OnAnyAxes,
    OnImages,
    OnLines,
    OnVolumes,
    Padding,
    Slide,
    Spatial,
    or_zero,
    rearranged,
    rearranged_array,
    reference_taps,
    sides,
    sources,
)

#: With no more output channels per group than this, and few inputs, a product's tiles would be nearly empty.
_DIRECT_OUTPUT_LIMIT = 4
#: Tensor cores are fed in aligned chunks of this many 16-bit elements.
_CHUNK = 8
#: Gathering fewer taps than this one by one is quicker than a kernel that pads the channels.
WORTH_PADDING = 1 << 22
#: The most rows and columns that one work-item sums for a depthwise filter's gradient.
_BLOCK_OF_PIXELS = 4, 128


class Filtering(Spatial):
    """What a convolution has in common with its weights' gradient: how filters slide over `x`."""

    stride: Positives = (1,)
    padding: Padding = (0,)
    dilation: Positives = (1,)
    groups: Positive = 1

    @property
    def _usual_weight_layout(self) -> str:
        return self._layout.replace("n", "o").replace("c", "i")

    @property
    def _inputs_last(self) -> str:
        return f"o{self.spatial_axes}i"

    def _window(self, extents: Shape, kernel: Shape) -> list[Slide]:
        return self._slides(
            extents, kernel=kernel, stride=self.stride, dilation=self.dilation, padding=self.padding
        )

    def _attributes(self, slides: Sequence[Slide]) -> dict[str, Any]:
        """For an operator that makes a gradient."""
        shared = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        return shared | {"padding": sides(slides), "layout": self._layout}

    def _input_gradient(self, op: Formulas, g: Value, x: Value, w: Value) -> Value | None:
        """`w` has the usual layout."""
        if 0 in x.shape:
            return None
        slides = self._window(self._split(x.shape)[1], self._split(w.shape)[1])
        unread = tuple(s.before + s.extent + s.after - s.span - (s.count - 1) * s.stride for s in slides)
        name = f"conv_transpose{len(slides)}d"
        return op.call(name, g, w, output_padding=unread, **self._attributes(slides))  # type: ignore[no-any-return]

    def _input_at(self, x: Tensor, taps: Shape, pixel: Sequence[Index], group: Index, tap: Indices) -> Expr:
        """What a tap, which ends in a channel of the group, reads for an output pixel."""
        spatial = sources(self._window(self._split(x.shape)[1], taps[:-1]), pixel[1:], tap[:-1])
        return x.padded_at(self._join(pixel[0], spatial, group * taps[-1] + tap[-1]), 0)

    def _repays_padding(self, build: NodeBuilder, x: Tensor, pixels: Shape, taps: Shape) -> bool:
        is_ragged = x.dtype.is_half and self.groups == 1 and not is_multiple(taps[-1], _CHUNK)
        return build.has_tensor_cores and is_ragged and typical(math.prod(pixels + taps)) >= WORTH_PADDING

    def _padded_input(
        self, build: NodeBuilder, x: Tensor, taps: Shape
    ) -> tuple[Shape, Callable[[Indices, Indices, Expr], Expr]]:
        """Pad the input first, so that its taps are whole chunks: a pixel each, or two of a photo's.

        Returns the new taps, and what a pixel reads at one of them where a mask holds.
        """
        (batch, extents, channels), kernel = self._split(x.shape), taps[:-1]
        slides = self._window(extents, kernel)
        in_pairs = at_most(2 * channels, _CHUNK) and slides[-1].stride % 2 == 0 and slides[-1].dilation == 1
        extra_taps = kernel[-1] % 2 if in_pairs else 0
        padded_channels = _CHUNK // 2 if in_pairs else channels + -channels % _CHUNK
        taps = (*kernel[:-1], kernel[-1] + extra_taps, padded_channels)
        extents = tuple(
            (slide.count - 1) * slide.stride + (size - 1) * slide.dilation + 1
            for slide, size in zip(slides, taps, strict=False)
        )

        def padded_at(at: Indices) -> Expr:
            spatial = [index - slide.before for index, slide in zip(at[1:], slides, strict=False)]
            return x.padded_at(self._join(at[0], spatial, at[-1]), 0)

        padded = build.map((batch, *extents, padded_channels), x.dtype, padded_at)
        build.materialized.add(padded)

        def input_at(pixel: Indices, tap: Indices, mask: Expr) -> Expr:
            spatial = zip(sources(slides, pixel[1:], tap[:-1]), slides, strict=True)
            return or_zero(padded, [pixel[0], *(at + slide.before for at, slide in spatial), tap[-1]], mask)

        return taps, input_at


class Convolution(Filtering):
    """A subclass gives `layout` and `weight_layout` their choices."""

    operands = ("x", "w", "bias?")
    accepts = NUMBERS

    method: Annotated[Literal["auto", "direct", "gemm"], AnyCase] = "auto"

    @property
    def _weight_layout(self) -> str:
        return str(vars(self)["weight_layout"] or self._usual_weight_layout)

    @property
    def channel_axis(self) -> int:
        return self._layout.index("c")

    @property
    def layouts(self) -> tuple[tuple[str, str], tuple[str, str]]:
        """Of `x` and of `w`: its own layout, and the same with the summed channels last."""
        return (self._layout, self._channels_last), (self._weight_layout, self._inputs_last)

    def slides(self, x: Tensor, w: Tensor) -> list[Slide]:
        return self._window(self._split(x.shape)[1], self._weight_sizes(w)[1:-1])

    def _weight_sizes(self, w: Tensor) -> Shape:
        """Output channels, the kernel's sizes, and input channels per group."""
        require_rank(w, "w", len(self._weight_layout), self._weight_layout)
        return rearranged(w.shape, self._weight_layout, self._inputs_last)

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Result:
        batch, extents, channels = self._split_shape(x)
        outputs, *kernel, group_inputs = self._weight_sizes(w)
        weights = f"w, shaped {list(w.shape)} ({self._weight_layout}),"
        require(
            agree(group_inputs * self.groups, channels),
            f"x, shaped {list(x.shape)} ({self._layout}), has {channels} channels, "
            f"but {weights} takes {group_inputs * self.groups} with groups={self.groups}",
        )
        require(
            agree(outputs % self.groups, 0), f"groups={self.groups} does not divide {outputs} output channels"
        )
        require(all(map(may, kernel)), f"{weights} has an empty kernel")
        require_shape(bias, "bias", (outputs,))
        counts = [slide.count for slide in self._window(extents, tuple(kernel))]
        return Result(self._join(batch, counts, outputs), x.dtype)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        x = rearranged_array(x, self._layout, self._channels_last)
        w = rearranged_array(w, self._weight_layout, self._inputs_last)
        slides = self._window(x.shape[1:-1], w.shape[1:-1])
        pixels = (len(x), *(slide.count for slide in slides))
        group_inputs, group_outputs = w.shape[-1], len(w) // self.groups
        total = np.zeros((math.prod(pixels), self.groups, group_outputs), x.dtype)
        by_tap = np.moveaxis(w, 0, -2)
        for tap, patch in reference_taps(x, slides, 0):
            rows = patch.reshape(len(total), self.groups, group_inputs)
            weights = np.ascontiguousarray(by_tap[tap]).reshape(self.groups, group_outputs, group_inputs)
            if group_inputs == 1:
                total += rows * weights[..., 0]
            else:
                total += (rows.swapaxes(0, 1) @ weights.mT).swapaxes(0, 1)
        y = total.reshape(*pixels, len(w))
        return rearranged_array(y if bias is None else y + bias, self._channels_last, self._layout)

    def gradient(
        self, op: Formulas, g: Value, y: Value, x: Value, w: Value, bias: Value | None = None
    ) -> Gradients:
        own, usual = self._weight_layout, self._usual_weight_layout
        w = _in_layout(op, w, own, usual)
        kernel = self._split(w.shape)[1]
        window = self._attributes(self._window(self._split(x.shape)[1], kernel))
        dw = _in_layout(op, op.conv_weight_gradient(x, g, kernel=kernel, **window), usual, own)
        return self._input_gradient(op, g, x, w), dw, op.sum(g, axis=self._pixel_axes)

    def lower(self, build: NodeBuilder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs, *_, group_inputs = self._weight_sizes(w)
        is_depthwise = group_inputs == 1 and self.groups != 1
        is_narrow = at_most(outputs // self.groups, _DIRECT_OUTPUT_LIMIT) and at_most(
            group_inputs, _CHUNK - 1
        )
        prefers_direct = (is_depthwise or is_narrow) and not is_symbolic(w.shape)
        is_direct = prefers_direct if self.method == "auto" else self.method == "direct"
        total = self._direct(build, x, w) if is_direct else self._implicit_product(build, x, w)
        return build.map(
            self.infer(x, w).shape,
            x.dtype,
            lambda at: total(at) if bias is None else total(at) + bias.at([self._split(at)[2]]),
        )

    def _weight_at(self, w: Tensor, output: Index, tap: Indices) -> Expr:
        return w.at(rearranged((output, *tap), self._inputs_last, self._weight_layout))

    def _direct(self, build: NodeBuilder, x: Tensor, w: Tensor) -> Callable[[Indices], Expr]:
        outputs, *taps = self._weight_sizes(w)
        has_channel = taps[-1] != 1

        def product(at: Indices, tap: Indices) -> Expr:
            batch, position, output = self._split(at)
            tap = tap if has_channel else (*tap, as_index(0))
            group = output // (outputs // self.groups)
            read = self._input_at(x, tuple(taps), (batch, *position), group, tap)
            return read * self._weight_at(w, output, tap)

        extents = tuple(taps if has_channel else taps[:-1])
        return build.window(Combiner.SUM, self.infer(x, w).shape, extents, x.dtype.computed, product).at

    def _implicit_product(self, build: NodeBuilder, x: Tensor, w: Tensor) -> Callable[[Indices], Expr]:
        """For each group, a matrix of pixels by taps, which is never stored, times one of outputs by taps."""
        batch, counts, outputs = self._split(self.infer(x, w).shape)
        pixels, taps, group_outputs = (batch, *counts), self._weight_sizes(w)[1:], outputs // self.groups

        def input_at(group: Index, row: Index, k: Index) -> Expr:
            return self._input_at(x, taps, unflatten(row, pixels), group, unflatten(k, taps))

        def weight_at(group: Index, column: Index, k: Index) -> Expr:
            return self._weight_at(w, group * group_outputs + column, unflatten(k, taps))

        a: OperandBody = input_at
        b: OperandBody = weight_at
        if self._repays_padding(build, x, pixels, taps):
            taps, (a, b) = self._padded_operands(build, x, w, pixels)
        shape = (self.groups, math.prod(pixels), group_outputs)
        sums = build.contract(shape, math.prod(taps), x.dtype, a, b, **self._named(pixels, taps))

        def total(at: Indices) -> Expr:
            image, position, output = self._split(at)
            return sums.at(
                [output // group_outputs, flatten((image, *position), pixels), output % group_outputs]
            )

        return total

    def _padded_operands(
        self, build: NodeBuilder, x: Tensor, w: Tensor, pixels: Shape
    ) -> tuple[Shape, tuple[OperandBody, OperandBody]]:
        own = self._weight_sizes(w)[1:]
        taps, padded_at = self._padded_input(build, x, own)

        def input_at(_: Index, row: Index, k: Index) -> Expr:
            tap = unflatten(k, taps)
            # An extra tap's weight is 0, but that would not hide an infinite pixel.
            return padded_at(unflatten(row, pixels), tap, within(tap[:-1], own[:-1]))

        def weight_at(_: Index, column: Index, k: Index) -> Expr:
            return w.padded_at(
                rearranged((column, *unflatten(k, taps)), self._inputs_last, self._weight_layout), 0
            )

        return taps, (input_at, weight_at)


def _even_side(extent: int, most: int) -> int:
    """The least side that needs no more blocks."""
    extent = max(typical(extent), 1)
    return math.ceil(extent / math.ceil(extent / most))


def _in_layout(op: Formulas, x: Value, layout: str, wanted: str) -> Value:
    return x if layout == wanted else op.transpose(x, perm=tuple(map(layout.index, wanted)))


class Conv2d(OnImages, Convolution):
    """Cross-correlates the images `x` with the filters `w`, and adds a `bias` per output channel.

    Each filter has `channels / groups` input channels. If `groups` equals the number of channels, the
    convolution is depthwise. `weight_layout` defaults to `ohwi` with `nhwc`, and to `oihw` with `nchw`.

    `method` chooses between a direct loop and an implicit matrix product (`gemm`). `auto` takes the direct
    loop if the convolution is depthwise, or if each group has at most four output channels and fewer than
    eight input channels.
    """

    name = "conv2d"

    weight_layout: Annotated[Literal["ohwi", "oihw", "hwio"], AnyCase] | None = None


class Conv1d(OnLines, Convolution):
    """`conv2d` along one axis. `weight_layout` defaults to `owi` with `nwc`, and to `oiw` with `ncw`."""

    name = "conv1d"

    weight_layout: Annotated[Literal["owi", "oiw", "wio"], AnyCase] | None = None


class Conv3d(OnVolumes, Convolution):
    """`conv2d` along three axes. `weight_layout` defaults to `odhwi` with `ndhwc`, else to `oidhw`."""

    name = "conv3d"

    weight_layout: Annotated[Literal["odhwi", "oidhw", "dhwio"], AnyCase] | None = None


class ConvWeightGradient(OnAnyAxes, Filtering):
    """The gradient of a convolution's filters, given its input `x` and the gradient `g` of its result.

    `kernel` is the filters' size, and the other attributes are the convolution's. The result has the default
    `weight_layout`. `grad` uses this operator, and takes the gradient of `x` from a transposed convolution.
    """

    name = "conv_weight_gradient"
    operands = ("x", "g")
    accepts = FLOATS

    kernel: Positives

    def _taps(self, x: Tensor) -> Shape:
        return *self._per_axis(self.kernel, "kernel"), self._split(x.shape)[2] // self.groups

    def infer(self, x: Tensor, g: Tensor) -> Result:
        batch, extents, channels = self._split_shape(x)
        require_rank(g, "g", len(x.shape), self._layout)
        outputs, taps = self._split(g.shape)[2], self._taps(x)
        for count in (channels, outputs):
            require(agree(count % self.groups, 0), f"groups={self.groups} does not divide {count} channels")
        counts = [slide.count for slide in self._window(extents, taps[:-1])]
        require_shape(g, "g", self._join(batch, counts, outputs))
        return Result(self._join(outputs, taps[:-1], taps[-1]), x.dtype)

    def reference(self, x: Array, g: Array) -> Array:
        x, g = (rearranged_array(each, self._layout, self._channels_last) for each in (x, g))
        kernel, pixels = self._per_axis(self.kernel, "kernel"), math.prod(g.shape[:-1])
        dw = np.empty((g.shape[-1], *kernel, x.shape[-1] // self.groups), x.dtype)
        by_group = g.reshape(pixels, self.groups, len(dw) // self.groups).transpose(1, 2, 0)
        for tap, patch in reference_taps(x, self._window(x.shape[1:-1], kernel), 0):
            rows = patch.reshape(pixels, self.groups, dw.shape[-1]).swapaxes(0, 1)
            np.moveaxis(dw, 0, -2)[tap] = (by_group @ rows).reshape(len(dw), dw.shape[-1])
        return rearranged_array(dw, self._channels_last, self._layout)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, given: Value) -> Gradients:
        slides = self._window(self._split(x.shape)[1], self.kernel)
        return self._input_gradient(op, given, x, g), op.call(
            f"conv{len(slides)}d", x, g, **self._attributes(slides)
        )

    def lower(self, build: NodeBuilder, x: Tensor, g: Tensor) -> Tensor:
        is_depthwise = self._taps(x)[-1] == 1 and self.groups != 1
        total = self._direct(build, x, g) if is_depthwise else self._implicit_product(build, x, g)

        def body(at: Indices) -> Expr:
            output, tap, channel = self._split(at)
            return total(output, (*tap, channel))

        return build.map(self.infer(x, g).shape, x.dtype, body)

    def _direct(self, build: NodeBuilder, x: Tensor, g: Tensor) -> Callable[[Index, Indices], Expr]:
        """With one input to a group. A window sums each block of pixels, where the taps share their loads."""
        (batch, counts, outputs), taps = self._split(g.shape), self._taps(x)
        pixels, dtype = (batch, *counts), x.dtype.computed
        block = tuple(map(_even_side, counts[::-1], _BLOCK_OF_PIXELS[::-1]))[::-1]
        sides = (*[1] * (len(pixels) - len(block)), *block)
        grid = tuple(-(-count // side) for count, side in zip(pixels, sides, strict=True))

        def product(at: Indices, own: Indices) -> Expr:
            corner, (*tap, output) = unflatten(at[0], grid), at[1:]
            own = (*[as_index(0)] * (len(sides) - len(own)), *own)
            pixel = [first * side + rest for first, side, rest in zip(corner, sides, own, strict=True)]
            read = self._input_at(x, taps, pixel, output // (outputs // self.groups), tuple(tap))
            is_pixel = within(pixel, pixels)
            given = or_zero(g, self._join(pixel[0], pixel[1:], output), is_pixel)
            return select(is_pixel, masked(read, is_pixel), 0) * given

        parts = build.window(Combiner.SUM, (math.prod(grid), *taps, outputs), block, dtype, product)
        sums = build.reduce(
            Combiner.SUM, parts.shape[1:], parts.shape[:1], dtype, lambda at, part: parts.at(part + at)
        )
        return lambda output, tap: sums.at((*tap, output))

    def _implicit_product(self, build: NodeBuilder, x: Tensor, g: Tensor) -> Callable[[Index, Indices], Expr]:
        """For each group, outputs by pixels times taps by pixels. The second is never stored."""
        (batch, counts, outputs), taps = self._split(g.shape), self._taps(x)
        pixels, group_outputs, padded_at = (batch, *counts), outputs // self.groups, None
        if self._repays_padding(build, x, pixels, taps):
            taps, padded_at = self._padded_input(build, x, taps)

        def gradient_at(group: Index, row: Index, k: Index) -> Expr:
            image, *position = unflatten(k, pixels)
            return g.at(self._join(image, position, group * group_outputs + row))

        def input_at(group: Index, column: Index, k: Index) -> Expr:
            pixel, tap = unflatten(k, pixels), unflatten(column, taps)
            return padded_at(pixel, tap, TRUE) if padded_at else self._input_at(x, taps, pixel, group, tap)

        shape = (self.groups, group_outputs, math.prod(taps))
        sums = build.contract(shape, math.prod(pixels), x.dtype, gradient_at, input_at)
        return lambda output, tap: sums.at(
            [output // group_outputs, output % group_outputs, flatten(tap, taps)]
        )
