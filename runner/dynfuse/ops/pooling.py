"""Pooling

`kernel`, `stride` and `dilation` are a number or one per axis, and `stride` defaults to `kernel`. `padding`
is as for `conv2d`. With `ceil_mode`, as in PyTorch, a last window may overhang if it starts inside the image.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from dynfuse.ir.bounded import at_most, highest
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, index_value, select, within
from dynfuse.ir.index import Index, Indices, as_index, flatten, greatest, least
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import agree, is_symbolic, maximum, may
from dynfuse.ops.attributes import Counts, Positives
from dynfuse.ops.base import FLOATS, INTEGERS, NUMBERS, DTypeClass, Result
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.rules import held, require, require_rank, require_shape
from dynfuse.ops.sliding import (
    OnAnyAxes,
    OnImages,
    OnLines,
    OnVolumes,
    Padding,
    Phases,
    Slide,
    Spatial,
    combined,
    covering,
    rearranged_array,
    reference_spread,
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

    @property
    def _attributes(self) -> dict[str, Any]:
        """For an operator that makes a gradient."""
        return {name: vars(self)[name] for name in (*Pooling.model_fields, "layout")}

    def _pooled(self, x: Tensor) -> Result:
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
        return combine(combiner, self._pooled(x).shape, kernel, dtype, body)


class MaxPooling(Pooling):
    accepts = NUMBERS

    def infer(self, x: Tensor) -> Result:
        return self._pooled(x)

    def reference(self, x: Array) -> Array:
        x = rearranged_array(x, self._layout, self._channels_last)
        taps = reference_taps(x, self._window(x.shape[1:-1]), DType(x.dtype.name).lowest)
        greatest_values = reduce(np.maximum, (patch for _, patch in taps))
        return rearranged_array(greatest_values, self._channels_last, self._layout)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        return self._pool(build, x, Combiner.MAX, x.dtype)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        is_small = highest(math.prod(self._per_axis(self.kernel, "kernel"))) <= DType.U8.highest
        taps = op.argmax_pool(x, y, dtype=DType.U8 if is_small else DType.I32, **self._attributes)
        return op.unpool(g, taps, size=self._split(x.shape)[1], **self._attributes)


class Averaging(Pooling):
    accepts = FLOATS

    count_padding: bool = False

    def _reference_counts(self, slides: Sequence[Slide]) -> Array:
        """What each window of a channels-last image is divided by."""
        counted = [
            np.pad(np.ones(s.extent), (s.before, s.after), constant_values=self.count_padding) for s in slides
        ]
        counts = [
            np.array(
                [line[position * s.stride :][: s.span : s.dilation].sum() for position in range(s.count)]
            )
            for line, s in zip(counted, slides, strict=True)
        ]
        return np.asarray(reduce(np.multiply.outer, counts)[..., None])

    def _shared(self, total: Expr, dtype: DType, slides: Sequence[Slide], position: Indices) -> Expr:
        """`total` over the count of the window at `position`."""
        first, *others = (index_value(count, total.dtype) for count in map(self._count, slides, position))
        divide = Primitive.DIV_BY_SHARED if dtype.is_half else Primitive.DIV
        return apply(divide, total, math.prod(others, start=first))

    def _count(self, slide: Slide, position: Index) -> Index:
        """How many of the window's taps along one axis count."""
        low, high = (-slide.before, slide.extent + slide.after) if self.count_padding else (0, slide.extent)
        start = slide.source(position, as_index(0))
        first, end = (-((start - bound) // slide.dilation) for bound in (low, high))
        return least(end, slide.kernel) - greatest(first, 0)


class AveragePooling(Averaging):
    def infer(self, x: Tensor) -> Result:
        return self._pooled(x)

    def reference(self, x: Array) -> Array:
        x = rearranged_array(x, self._layout, self._channels_last)
        slides = self._window(x.shape[1:-1])
        total = reduce(np.add, (patch for _, patch in reference_taps(x, slides, 0)))
        return rearranged_array(total / self._reference_counts(slides), self._channels_last, self._layout)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        total = self._pool(build, x, Combiner.SUM, x.dtype.computed)
        slides = self._window(self._split(x.shape)[1])
        return build.map(
            total.shape, x.dtype, lambda at: self._shared(total.at(at), x.dtype, slides, self._split(at)[1])
        )

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        size = self._split(x.shape)[1]
        return op.unpool(g, size=size, count_padding=self.count_padding, **self._attributes)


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


class ArgmaxPool(OnAnyAxes, Pooling):
    """Which tap of each window a max pool takes, given the pool's input `x` and its result `y`.

    The taps of a kernel are numbered in row-major order. As in PyTorch, the first of equal elements is taken,
    and the last NaN. A window that has no element equal to its `y` gives 0.
    """

    name = "argmax_pool"
    operands = ("x", "y")
    accepts = NUMBERS

    dtype: DType = DType.I64

    def infer(self, x: Tensor, y: Tensor) -> Result:
        require_shape(y, "y", self._pooled(x).shape)
        require(self.dtype.is_integer, f"dtype must be an integer type, not {self.dtype}")
        held(math.prod(self._per_axis(self.kernel, "kernel")) - 1, self.dtype, "the last tap's number")
        return Result(self._pooled(x).shape, self.dtype)

    def reference(self, x: Array, y: Array) -> Array:
        x, y = (rearranged_array(each, self._layout, self._channels_last) for each in (x, y))
        slides = self._window(x.shape[1:-1])
        patches, is_inside = (
            np.stack([patch for _, patch in reference_taps(each, slides, 0)])
            for each in (x, np.ones(x.shape, bool))
        )
        is_nan = np.isnan(patches)
        last_nan = len(patches) - 1 - is_nan[::-1].argmax(0)
        taps = np.where(is_nan.any(0), last_nan, ((patches == y) & is_inside).argmax(0))
        return rearranged_array(taps, self._channels_last, self._layout)

    def lower(self, build: NodeBuilder, x: Tensor, y: Tensor) -> Tensor:
        """It reads `y` in place, so it can be the pool's epilogue."""
        slides, kernel = self._window(self._split(x.shape)[1]), self._per_axis(self.kernel, "kernel")
        terms = math.prod(kernel)

        def rank(at: Indices, taps: Indices) -> Expr:
            """The least wins: minus the number of a NaN's tap, or else that of a match."""
            batch, position, channel = self._split(at)
            source, number = (
                self._join(batch, sources(slides, position, taps), channel),
                flatten(taps, kernel),
            )
            element = x.padded_at(source, 0)
            is_match = apply(Primitive.EQ, element, y.at(at)) & within(source, x.shape)
            found = select(is_match, index_value(number, DType.I32), terms)
            return select(apply(Primitive.NE, element, element), index_value(-number, DType.I32), found)

        ranks = combined(build, Combiner.MIN, y.shape, kernel, DType.I32, rank)
        return build.map(
            y.shape,
            self.dtype,
            lambda at: cast(select(ranks.at(at) < terms, abs(ranks.at(at)), 0), self.dtype, wrap=True),
        )


class Unpool(OnAnyAxes, Averaging):
    """The gradient of a pool's input, whose spatial sizes are `size`, given the gradient `g` of its result.

    Each element of `g` goes to the tap of its window that `taps` names, as `argmax_pool` finds them for a max
    pool. Without `taps` it is shared among the whole window, as an average pool would count it. Where windows
    overlap, their contributions are added.
    """

    name = "unpool"
    operands = ("g", "taps?")
    independent: ClassVar[Mapping[str, DTypeClass]] = {"taps": INTEGERS}

    size: Counts

    def infer(self, g: Tensor, taps: Tensor | None = None) -> Result:
        require_rank(g, "g", len(self._layout), self._layout)
        batch, _, channels = self._split(g.shape)
        shape = self._join(batch, self._per_axis(self.size, "size"), channels)
        require_shape(g, "g", self._pooled(Tensor("x", shape, g.dtype)).shape)
        require_shape(taps, "taps", g.shape)
        return Result(shape, g.dtype)

    def reference(self, g: Array, taps: Array | None = None) -> Array:
        g = rearranged_array(g, self._layout, self._channels_last)
        slides = self._window(self._per_axis(self.size, "size"))

        def patch(number: int) -> Array:
            if taps is None:
                return np.asarray(g / self._reference_counts(slides))
            return np.where(rearranged_array(taps, self._layout, self._channels_last) == number, g, 0)

        kernel = np.ndindex(self._per_axis(self.kernel, "kernel"))
        spread = reference_spread(((tap, patch(number)) for number, tap in enumerate(kernel)), slides, g)
        return rearranged_array(spread, self._channels_last, self._layout)

    def lower(self, build: NodeBuilder, g: Tensor, taps: Tensor | None = None) -> Tensor:
        """Each pixel gathers from the few windows that cover it."""
        slides = self._window(self._per_axis(self.size, "size"))
        axes, kernel = list(map(Phases, slides)), self._per_axis(self.kernel, "kernel")

        def term(at: Indices, turn: Indices) -> Expr:
            batch, position, channel = self._split(at)
            window, tap, exists = covering(axes, position, turn)
            source = self._join(batch, window, channel)
            if taps is None:
                return select(exists, self._shared(g.at(source, exists), g.dtype, slides, window), 0)
            dtype = DType.I32 if taps.dtype.itemsize < 4 else taps.dtype
            own, chosen = index_value(flatten(tap, kernel), dtype), cast(taps.at(source, exists), dtype)
            return select(exists & apply(Primitive.EQ, chosen, own), g.at(source, exists), 0)

        turns = tuple(axis.taps for axis in axes)
        # Where windows overlap, a patch of pixels shares its loads. With one term, either gives a map.
        combine = build.reduce if is_symbolic(turns) else build.window
        return combine(Combiner.SUM, self.infer(g, taps).shape, turns, g.dtype, term)

    def gradient(self, op: Formulas, g: Value, y: Value, given: Value, taps: Value | None = None) -> Value:
        slides = self._window(self._per_axis(self.size, "size"))
        if taps is None:
            name = f"avg_pool{len(slides)}d"
            return op.call(name, g, count_padding=self.count_padding, **self._attributes)  # type: ignore[no-any-return]
        # A further stride of padding covers the last window of ceil_mode.
        padded = op.pad(g, pads=self._join((0, 0), [(s.before, s.after + s.stride) for s in slides], (0, 0)))
        offsets, rest = op.cast(0, to=DType.I64), taps.to(DType.I64)
        for axis, slide in reversed(list(zip(self._pixel_axes[1:], slides, strict=True))):
            starts = op.arange(stop=slide.count).reshaped((slide.count, *[1] * (len(g.shape) - 1 - axis)))
            position = starts * slide.stride + op.mod(rest, slide.kernel) * slide.dilation
            offsets += position * math.prod(padded.shape[axis + 1 : self._pixel_axes[-1] + 1])
            rest = op.floor_div(rest, slide.kernel)
        lines = (self._as_line(padded), self._as_line(offsets))
        return op.gather_elements(*lines, axis=self._pixel_axes[1]).reshaped(given.shape)

    def _as_line(self, x: Value) -> Value:
        """With its spatial axes merged."""
        first, last = self._pixel_axes[1], self._pixel_axes[-1] + 1
        return x.reshaped((*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))
