"""Transposed convolution

As in PyTorch, each pixel of `x` adds a scaled copy of the filter to the result, and the copies are `stride`
apart. `padding` is cut from the edges of the result, and takes the same numeric forms as in `conv2d`.
`output_padding` is added at the end of the result.

The weights are laid out as `ihwo` with `nhwc`, and as `iohw` with `nchw`. Their `o` axis has the size
`outputs / groups`.
"""

import math
from functools import reduce

import numpy as np

from dynfuse.ir.bounded import require_values
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, Shape
from dynfuse.ir.expr import Expr, Tensor, within
from dynfuse.ir.index import Index, Indices, as_index, flatten, unflatten
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.sizes import agree, is_symbolic, may
from dynfuse.ops.attributes import Counts, Positive, Positives
from dynfuse.ops.base import NUMBERS, Result
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.rules import require, require_rank, require_shape
from dynfuse.ops.sliding import (
    OnImages,
    OnLines,
    OnVolumes,
    Phases,
    Slide,
    Spatial,
    covering,
    or_zero,
    rearranged_array,
    sides,
)


class TransposedConvolution(Spatial):
    """The weights' axes are in the order of those of `x`, with inputs for n and outputs for c."""

    operands = ("x", "w", "bias?")
    accepts = NUMBERS

    stride: Positives = (1,)
    padding: Counts = (0,)
    output_padding: Counts = (0,)
    dilation: Positives = (1,)
    groups: Positive = 1

    def _window(self, extents: Shape, kernel: Shape) -> list[Slide]:
        """That of the convolution which this one transposes: its `extent` is the result's."""
        slides = []
        for count, size, stride, dilation, extra, pads in zip(
            extents,
            kernel,
            self._per_axis(self.stride, "stride"),
            self._per_axis(self.dilation, "dilation"),
            self._per_axis(self.output_padding, "output_padding"),
            self._pad_pairs(self.padding),
            strict=True,
        ):
            before, after = pads or (0, 0)
            extent = (count - 1) * stride + (size - 1) * dilation + 1 + extra - before - after
            require(all(map(may, (count, size, extent > 0))), "the result would have no pixels")
            slides.append(Slide(extent, size, stride, dilation, before, after, count))
        return slides

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Result:
        batch, extents, channels = self._split_shape(x)
        weight_layout = self._layout.replace("n", "i").replace("c", "o")
        require_rank(w, "w", len(x.shape), weight_layout)
        inputs, kernel, group_outputs = self._split(w.shape)
        cause = f"x has {channels} channels, but w, shaped {list(w.shape)} ({weight_layout}), takes {inputs}"
        require(agree(inputs, channels), cause)
        require(agree(channels % self.groups, 0), f"groups={self.groups} does not divide {channels} channels")
        require_shape(bias, "bias", (group_outputs * self.groups,))
        pixels = [slide.extent for slide in self._window(extents, kernel)]
        return Result(self._join(batch, pixels, group_outputs * self.groups), x.dtype)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        x, w = (rearranged_array(each, self._layout, self._channels_last) for each in (x, w))
        slides = self._window(x.shape[1:-1], w.shape[1:-1])
        split = (self.groups, len(w) // self.groups)
        y = np.zeros(
            (len(x), *(s.before + s.extent + s.after for s in slides), self.groups, w.shape[-1]), x.dtype
        )
        for tap in np.ndindex(w.shape[1:-1]):
            view = y[:, *(np.s_[k * s.dilation :: s.stride] for k, s in zip(tap, slides, strict=True))]
            view[:, *(np.s_[: s.count] for s in slides)] += np.einsum(
                "...gi,gio->...go", x.reshape(*x.shape[:-1], *split), w[:, *tap].reshape(*split, w.shape[-1])
            )
        y = y[:, *(np.s_[s.before : s.before + s.extent] for s in slides)]
        y = y.reshape(*y.shape[:-2], self.groups * w.shape[-1])
        return rearranged_array(y if bias is None else y + bias, self._channels_last, self._layout)

    def gradient(
        self, op: Formulas, g: Value, y: Value, x: Value, w: Value, bias: Value | None = None
    ) -> Gradients:
        kernel = self._split(w.shape)[1]
        window = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        window |= {"padding": sides(self._window(self._split(x.shape)[1], kernel)), "layout": self._layout}
        dx: Value = op.call(f"conv{len(kernel)}d", g, w, **window)
        if dx.shape != x.shape:  # An `output_padding` of a whole stride makes room for more windows.
            x, dx = (
                op.pad(x, pads=tuple((0, more - own) for own, more in zip(x.shape, dx.shape, strict=True))),
                op.slice(dx, starts=(0,) * len(x.shape), ends=x.shape),
            )
        return dx, op.conv_weight_gradient(g, x, kernel=kernel, **window), op.sum(g, axis=self._pixel_axes)

    def lower(self, build: NodeBuilder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        require_values(self.stride)
        extents, (_, kernel, group_outputs) = self._split(x.shape)[1], self._split(w.shape)
        axes = list(map(Phases, self._window(extents, kernel)))
        is_depthwise = group_outputs == 1 and self.groups != 1 and not is_symbolic(w.shape)
        return (self._direct if is_depthwise else self._implicit_product)(build, axes, x, w, bias)

    def _direct(
        self, build: NodeBuilder, axes: list[Phases], x: Tensor, w: Tensor, bias: Tensor | None
    ) -> Tensor:
        """With one output to a group."""
        group_inputs = w.shape[0] // self.groups

        def product(at: Indices, tap: Indices) -> Expr:
            image, position, group = self._split(at)
            pixel, elements, exists = covering(axes, position, tap[:-1])
            channel = group * group_inputs + tap[-1]
            weight = w.padded_at(self._join(channel, elements, as_index(0)), 0)
            return or_zero(x, self._join(image, pixel, channel), exists) * weight

        shape, taps = self.infer(x, w).shape, (*(axis.taps for axis in axes), group_inputs)
        sums = build.window(Combiner.SUM, shape, taps, x.dtype.computed, product)
        return build.map(
            shape, x.dtype, lambda at: sums.at(at) + bias.at([self._split(at)[2]]) if bias else sums.at(at)
        )

    def _implicit_product(
        self, build: NodeBuilder, axes: list[Phases], x: Tensor, w: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Pixels at the same phase of the stride meet the same taps, so each phase is one convolution."""
        (batch, _, channels), (_, kernel, group_outputs) = self._split(x.shape), self._split(w.shape)
        group_inputs = channels // self.groups
        phases = (self.groups, *(axis.count for axis in axes))
        pixels = (batch, *(axis.pixels for axis in axes))
        taps = (*(axis.taps for axis in axes), group_inputs)

        def meeting(matrix: Index, k: Index) -> tuple[Index, Indices, Indices, Expr]:
            """The input channel; per axis, the shift in x and the element of the kernel; if there is one."""
            (group, *phase), (*tap, channel) = unflatten(matrix, phases), unflatten(k, taps)
            shifts, elements = zip(*map(Phases.meeting, axes, phase, tap), strict=True)
            return group * group_inputs + channel, shifts, elements, within(elements, kernel)

        def input_at(matrix: Index, row: Index, k: Index) -> Expr:
            (channel, shifts, _, exists), (image, *pixel) = meeting(matrix, k), unflatten(row, pixels)
            source = self._join(image, list(map(Index.__add__, pixel, shifts)), channel)
            return or_zero(x, source, exists & within(source, x.shape))

        def weight_at(matrix: Index, column: Index, k: Index) -> Expr:
            channel, _, elements, exists = meeting(matrix, k)
            return or_zero(w, self._join(channel, elements, column), exists)

        shape = (math.prod(phases), math.prod(pixels), group_outputs)
        sums = build.contract(
            shape, math.prod(taps), x.dtype, input_at, weight_at, **self._named(pixels, taps)
        )
        if bias is None and any(axis.gap != 1 for axis in axes):
            # With gaps to fill, the result is no epilogue, so the sums are stored.
            sums = build.map(shape, x.dtype, sums.at)

        def body(at: Indices) -> Expr:
            image, position, output = self._split(at)
            pixel, phase, is_met = zip(*map(Phases.locate, axes, position), strict=True)
            matrix, row = flatten((output // group_outputs, *phase), phases), flatten((image, *pixel), pixels)
            total = or_zero(sums, [matrix, row, output % group_outputs], reduce(Expr.__and__, is_met))
            return total if bias is None else total + bias.at([output])

        # Every phase has as many pixels as the first, so the last few may lie beyond the result.
        grid = [axis.pixels * axis.slide.stride for axis in axes]
        whole = build.map(self._join(batch, grid, self.groups * group_outputs), x.dtype, body)
        result = self.infer(x, w).shape
        return whole if whole.shape == result else build.map(result, x.dtype, whole.at)


class ConvTranspose1d(OnLines, TransposedConvolution):
    """A transposed convolution along one axis."""

    name = "conv_transpose1d"


class ConvTranspose2d(OnImages, TransposedConvolution):
    """A transposed convolution along two axes."""

    name = "conv_transpose2d"


class ConvTranspose3d(OnVolumes, TransposedConvolution):
    """A transposed convolution along three axes."""

    name = "conv_transpose3d"
