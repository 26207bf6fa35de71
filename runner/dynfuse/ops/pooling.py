"""Pooling

`kernel`, `stride` and `dilation` are a number or one per axis, and `stride` defaults to `kernel`. `padding`
is as for `conv2d`. With `ceil_mode`, as in PyTorch, a last window may overhang if it starts inside the image.
"""

import math
from functools import reduce

import numpy as np

from dynfuse.ir.bounded import at_most
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, index_value
from dynfuse.ir.index import Index, Indices, as_index, greatest, least
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import agree, is_symbolic, maximum, may
from dynfuse.ops.attributes import Positives
from dynfuse.ops.base import FLOATS, NUMBERS, Result
from dynfuse.ops.rules import require
from dynfuse.ops.sliding import (
    OnImages,
    OnLines,
    OnVolumes,
    Padding,
    Slide,
    Spatial,
    rearranged_array,
    reference_taps,
    sources,
)

_LONGEST_WINDOW, _LONGEST_GLOBAL_WINDOW = 128, 16


class Pooling(Spatial):
    kernel: Positives
    stride: Positives | None = None
    padding: Padding = (0,)
    dilation: Positives = (1,)
    ceil_mode: bool = False

    def _window(self, extents: Shape) -> list[Slide]:
        return self._slides(
            extents,
            kernel=self.kernel,
            stride=self.kernel if self.stride is None else self.stride,
            dilation=self.dilation,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
        )

    def infer(self, x: Tensor) -> Result:
        batch, extents, channels = self._split_shape(x)
        slides = self._window(extents)
        for slide in slides:
            require(maximum(slide.before, slide.after) < slide.span, "padding must be less than the kernel")
            require(
                may(slide.extent) or agree(slide.count, 0),
                f"x, shaped {list(x.shape)}, has no pixels to pool",
            )
        return Result(self._join(batch, [slide.count for slide in slides], channels), x.dtype)

    def _pool(self, build: NodeBuilder, x: Tensor, combiner: Combiner, dtype: DType) -> Tensor:
        slides = self._window(self._split(x.shape)[1])

        def body(at: Indices, taps: Indices) -> Expr:
            batch, position, channel = self._split(at)
            source = self._join(batch, sources(slides, position, taps), channel)
            return x.padded_at(source, combiner.identity(dtype))

        kernel = tuple(slide.kernel for slide in slides)
        # A long window that shares nothing with its neighbours is better divided among work-items.
        is_apart = all(slide.count == 1 or at_most(slide.span, slide.stride) for slide in slides)
        is_global = all(slide.count == 1 for slide in slides)
        longest = _LONGEST_GLOBAL_WINDOW if is_global else _LONGEST_WINDOW
        is_reduction = is_symbolic(kernel) or (is_apart and math.prod(kernel) > longest)
        combine = build.reduce if is_reduction else build.window
        return combine(combiner, self.infer(x).shape, kernel, dtype, body)


class MaxPooling(Pooling):
    accepts = NUMBERS

    def reference(self, x: Array) -> Array:
        x = rearranged_array(x, self._layout, self._channels_last)
        taps = reference_taps(x, self._window(x.shape[1:-1]), DType(x.dtype.name).lowest)
        greatest_values = reduce(np.maximum, (patch for _, patch in taps))
        return rearranged_array(greatest_values, self._channels_last, self._layout)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        return self._pool(build, x, Combiner.MAX, x.dtype)


class AveragePooling(Pooling):
    accepts = FLOATS

    count_padding: bool = False

    def reference(self, x: Array) -> Array:
        x = rearranged_array(x, self._layout, self._channels_last)
        slides = self._window(x.shape[1:-1])
        counted = [
            np.pad(np.ones(s.extent), (s.before, s.after), constant_values=self.count_padding) for s in slides
        ]
        counts = [
            np.array(
                [line[position * s.stride :][: s.span : s.dilation].sum() for position in range(s.count)]
            )
            for line, s in zip(counted, slides, strict=True)
        ]
        total = reduce(np.add, (patch for _, patch in reference_taps(x, slides, 0)))
        mean = total / reduce(np.multiply.outer, counts)[..., None]
        return rearranged_array(mean, self._channels_last, self._layout)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        total = self._pool(build, x, Combiner.SUM, x.dtype.computed)
        slides = self._window(self._split(x.shape)[1])

        def body(at: Indices) -> Expr:
            first, *others = (
                index_value(count, total.dtype) for count in map(self._count, slides, self._split(at)[1])
            )
            divide = Primitive.DIV_BY_SHARED if x.dtype.is_half else Primitive.DIV
            return apply(divide, total.at(at), math.prod(others, start=first))

        return build.map(total.shape, x.dtype, body)

    def _count(self, slide: Slide, position: Index) -> Index:
        """How many of the window's taps along one axis count."""
        low, high = (-slide.before, slide.extent + slide.after) if self.count_padding else (0, slide.extent)
        start = slide.source(position, as_index(0))
        first, end = (-((start - bound) // slide.dilation) for bound in (low, high))
        return least(end, slide.kernel) - greatest(first, 0)


class MaxPool2d(OnImages, MaxPooling):
    """The greatest element of each window. Padding is ignored, and a window with a NaN gives NaN."""

    name = "max_pool2d"


class AveragePool2d(OnImages, AveragePooling):
    """The mean of each window. Padding is ignored, or with `count_padding`, it counts as zeros."""

    name = "avg_pool2d"


class MaxPool1d(OnLines, MaxPooling):
    """`max_pool2d` along one axis."""

    name = "max_pool1d"


class AveragePool1d(OnLines, AveragePooling):
    """`avg_pool2d` along one axis."""

    name = "avg_pool1d"


class MaxPool3d(OnVolumes, MaxPooling):
    """`max_pool2d` along three axes."""

    name = "max_pool3d"


class AveragePool3d(OnVolumes, AveragePooling):
    """`avg_pool2d` along three axes."""

    name = "avg_pool3d"
