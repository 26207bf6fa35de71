"""Transposed convolution

As in PyTorch, each pixel of `x` adds a scaled copy of the filter to the result, and the copies are `stride`
apart. `padding` is cut from the edges of the result, and takes the same numeric forms as in `conv2d`.
`output_padding` is added at the end of the result.

The weights are laid out as `ihwo` with `nhwc`, and as `iohw` with `nchw`. Their `o` axis has the size
`outputs / groups`.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, Shape
from dynfuse.ir.expr import Expr, Tensor, non_negative, select, within
from dynfuse.ir.index import Index, Indices, flatten, unflatten
from dynfuse.ir.sizes import agree, may
from dynfuse.ops.attributes import Counts, Positive, Positives
from dynfuse.ops.base import NUMBERS, Result
from dynfuse.ops.rules import require, require_rank, require_shape
from dynfuse.ops.sliding import OnImages, OnLines, OnVolumes, Slide, Spatial, rearranged_array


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

    def lower(self, build: NodeBuilder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        """Pixels at the same phase of the stride meet the same taps, so each phase is one convolution."""
        (batch, extents, channels), (_, kernel, group_outputs) = self._split(x.shape), self._split(w.shape)
        axes, group_inputs = list(map(_Phases, self._window(extents, kernel))), channels // self.groups
        phases = (self.groups, *(axis.count for axis in axes))
        pixels = (batch, *(axis.pixels for axis in axes))
        taps = (*(axis.taps for axis in axes), group_inputs)

        def meeting(matrix: Index, k: Index) -> tuple[Index, Indices, Indices, Expr]:
            """The input channel; per axis, the shift in x and the element of the kernel; if there is one."""
            (group, *phase), (*tap, channel) = unflatten(matrix, phases), unflatten(k, taps)
            shifts, elements = zip(*map(_Phases.meeting, axes, phase, tap), strict=True)
            return group * group_inputs + channel, shifts, elements, within(elements, kernel)

        def input_at(matrix: Index, row: Index, k: Index) -> Expr:
            (channel, shifts, _, exists), (image, *pixel) = meeting(matrix, k), unflatten(row, pixels)
            source = self._join(image, list(map(Index.__add__, pixel, shifts)), channel)
            return _or_zero(x, source, exists & within(source, x.shape))

        def weight_at(matrix: Index, column: Index, k: Index) -> Expr:
            channel, _, elements, exists = meeting(matrix, k)
            return _or_zero(w, self._join(channel, elements, column), exists)

        shape = (math.prod(phases), math.prod(pixels), group_outputs)
        sums = build.contract(
            shape, math.prod(taps), x.dtype, input_at, weight_at, **self._named(pixels, taps)
        )

        def body(at: Indices) -> Expr:
            image, position, output = self._split(at)
            pixel, phase, is_met = zip(*map(_Phases.locate, axes, position), strict=True)
            matrix, row = flatten((output // group_outputs, *phase), phases), flatten((image, *pixel), pixels)
            total = _or_zero(sums, [matrix, row, output % group_outputs], reduce(Expr.__and__, is_met))
            return total if bias is None else total + bias.at([output])

        # Every phase has as many pixels as the first, so the last few may lie beyond the result.
        grid = [axis.pixels * axis.slide.stride for axis in axes]
        whole = build.map(self._join(batch, grid, self.groups * group_outputs), x.dtype, body)
        result = self.infer(x, w).shape
        return whole if whole.shape == result else build.map(result, x.dtype, whole.at)


class _Phases:
    """One axis of the result, as interleaved phases that are each a convolution with stride 1."""

    def __init__(self, slide: Slide) -> None:
        self.slide = slide
        #: Taps reach only one in so many of the result's pixels.
        self._gap = math.gcd(slide.stride, slide.dilation)
        self.count, self._dilation = slide.stride // self._gap, slide.dilation // self._gap
        #: Of each phase.
        self.pixels, self.taps = -(-slide.extent // slide.stride), -(-slide.kernel // self.count)

    def meeting(self, phase: Index, tap: Index) -> tuple[Index, Index]:
        """How far beyond a phase's pixel a tap reads in x, and its element, which the kernel may lack."""
        reach = phase + (self.slide.before + self._gap - 1) // self._gap
        first, later = reach * pow(self._dilation, -1, self.count) % self.count, self.taps - 1 - tap
        shift = reach // self.count - first * self._dilation // self.count - later * self._dilation
        return shift, first + later * self.count

    def locate(self, position: Index) -> tuple[Index, Index, Expr]:
        """The pixel and the phase of a position in the result, and whether any tap reaches it."""
        is_met = non_negative(-((position + self.slide.before) % self._gap))
        return position // self.slide.stride, position % self.slide.stride // self._gap, is_met


def _or_zero(tensor: Tensor, indices: Sequence[Index], exists: Expr) -> Expr:
    return select(exists, tensor.at(indices, exists), 0)


class ConvTranspose1d(OnLines, TransposedConvolution):
    """A transposed convolution along one axis."""

    name = "conv_transpose1d"


class ConvTranspose2d(OnImages, TransposedConvolution):
    """A transposed convolution along two axes."""

    name = "conv_transpose2d"


class ConvTranspose3d(OnVolumes, TransposedConvolution):
    """A transposed convolution along three axes."""

    name = "conv_transpose3d"
