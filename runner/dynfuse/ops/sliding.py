"""What operators on images share: layouts, and windows that slide over any number of spatial axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import PlainValidator, TypeAdapter

from dynfuse.ir.anchors import NamedAxes
from dynfuse.ir.builder import NodeBuilder, ReductionBody
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, non_negative, select, within
from dynfuse.ir.index import Index, Indices, as_index, unflatten
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.sizes import is_symbolic, maximum, minimum
from dynfuse.ops.attributes import AnyCase, Counts
from dynfuse.ops.base import Operator
from dynfuse.ops.rules import require, require_rank

T = TypeVar("T")

#: So many terms are written out in a map, which fuses on both sides.
_MOST_UNROLLED = 16

PaddingWord = Literal["same", "valid"]
_COUNTS: TypeAdapter[Shape] = TypeAdapter(Counts)


def _padding(value: Any) -> Shape | str:
    if not (isinstance(value, str) and value.isalpha()):
        return _COUNTS.validate_python(value)
    if value.lower() not in ("same", "valid"):
        raise ValueError("expected a number, a list of numbers, same or valid")
    return value.lower()


Padding = Annotated[
    Shape | PaddingWord, PlainValidator(_padding, json_schema_input_type=int | list[int] | PaddingWord)
]
ImageLayout = Annotated[Literal["nhwc", "nchw"], AnyCase]


def rearranged(items: Sequence[T], layout: str, wanted: str) -> tuple[T, ...]:
    """A shape or indices in another order. Both layouts name each axis by a letter."""
    return tuple(items[layout.index(letter)] for letter in wanted)


def rearranged_array(array: Array, layout: str, wanted: str) -> Array:
    return np.einsum(f"{layout}->{wanted}", array)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Slide:
    """How a window moves along one spatial axis."""

    extent: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    #: How many positions the window takes.
    count: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def source(self, position: Index, tap: Index | int) -> Index:
        """Which element a tap of the window reads; out of range in the padding."""
        return position * self.stride + tap * self.dilation - self.before


def sources(slides: Sequence[Slide], positions: Sequence[Index], taps: Sequence[Index]) -> Indices:
    return tuple(map(Slide.source, slides, positions, taps))


class Phases:
    """One axis of the image, as interleaved phases. The pixels of a phase all meet the same taps."""

    def __init__(self, slide: Slide) -> None:
        self.slide = slide
        dilation = slide.stride if slide.kernel == 1 else slide.dilation
        #: Taps reach only one in so many of the image's pixels.
        self.gap = dilation if dilation in (1, slide.stride) else math.gcd(slide.stride, dilation)
        self.count, self._dilation = slide.stride // self.gap, dilation // self.gap
        #: Of each phase.
        self.pixels, self.taps = -(-slide.extent // slide.stride), -(-slide.kernel // self.count)

    def meeting(self, phase: Index, tap: Index) -> tuple[Index, Index]:
        """How far beyond a phase's pixel a tap's window is, and its element, which the kernel may lack."""
        reach = phase + (self.slide.before + self.gap - 1) // self.gap
        inverse = 1 if self._dilation == 1 else pow(self._dilation, -1, self.count)
        first, later = reach * inverse % self.count, self.taps - 1 - tap
        shift = reach // self.count - first * self._dilation // self.count - later * self._dilation
        return shift, first + later * self.count

    def locate(self, position: Index) -> tuple[Index, Index, Expr]:
        """The pixel and the phase of a position in the image, and whether any tap reaches it."""
        is_met = non_negative(-((position + self.slide.before) % self.gap))
        return position // self.slide.stride, position % self.slide.stride // self.gap, is_met


def covering(axes: Sequence[Phases], position: Indices, taps: Indices) -> tuple[Indices, Indices, Expr]:
    """One of the windows that read a pixel, the element of the kernel that does, and whether there is one."""
    pixels, phases, is_met = zip(*map(Phases.locate, axes, position), strict=True)
    shifts, elements = zip(*map(Phases.meeting, axes, phases, taps), strict=True)
    windows = tuple(map(Index.__add__, pixels, shifts))
    counts, kernel = zip(*((axis.slide.count, axis.slide.kernel) for axis in axes), strict=True)
    return windows, elements, reduce(Expr.__and__, is_met) & within(windows + elements, counts + kernel)


def combined(
    build: NodeBuilder, combiner: Combiner, shape: Shape, extents: Shape, dtype: DType, body: ReductionBody
) -> Tensor:
    """As `build.reduce`, but as a map if there are few terms."""
    if is_symbolic(extents) or math.prod(extents) > _MOST_UNROLLED:
        return build.reduce(combiner, shape, extents, dtype, body)
    terms = [unflatten(as_index(term), extents) for term in range(math.prod(extents))]
    return build.map(shape, dtype, lambda at: reduce(combiner.combine, (body(at, each) for each in terms)))


def or_zero(tensor: Tensor, indices: Sequence[Index], exists: Expr) -> Expr:
    return select(exists, tensor.at(indices, exists), 0)


def sides(slides: Sequence[Slide]) -> Shape:
    """Their padding, as an attribute."""
    return tuple(side for slide in slides for side in (slide.before, slide.after))


def reference_taps(x: Array, slides: Sequence[Slide], fill: float) -> Iterator[tuple[Shape, Array]]:
    """For each tap of the window, what it reads of a channels-last `x` at every position."""
    # A further stride of padding covers the last window of ceil_mode.
    pads = [(0, 0), *((slide.before, slide.after + slide.stride) for slide in slides), (0, 0)]
    padded = np.pad(x, pads, constant_values=np.array(fill, x.dtype))
    for tap in np.ndindex(*(slide.kernel for slide in slides)):
        view = padded[:, *(np.s_[k * s.dilation :: s.stride] for k, s in zip(tap, slides, strict=True))]
        yield tap, view[:, *(np.s_[: slide.count] for slide in slides)]


def reference_spread(patches: Iterator[tuple[Shape, Array]], slides: Sequence[Slide], like: Array) -> Array:
    """The transpose of `reference_taps`. `like` has the result's batch, channels and dtype."""
    extents = (slide.before + slide.extent + slide.after + slide.stride for slide in slides)
    padded = np.zeros((len(like), *extents, like.shape[-1]), like.dtype)
    for tap, patch in patches:
        view = padded[:, *(np.s_[k * s.dilation :: s.stride] for k, s in zip(tap, slides, strict=True))]
        view[:, *(np.s_[: slide.count] for slide in slides)] += patch
    return padded[:, *(np.s_[slide.before : slide.before + slide.extent] for slide in slides)]


class Spatial(Operator):
    """An operator on a batch of images with channels. A subclass gives `layout` its choices."""

    #: One letter for each spatial axis.
    spatial_axes: ClassVar[str] = "hw"

    @property
    def _layout(self) -> str:
        return str(vars(self)["layout"])

    @property
    def _channels_last(self) -> str:
        return f"n{self.spatial_axes}c"

    @property
    def _pixel_axes(self) -> Shape:
        """All but the channels'."""
        return tuple(axis for axis, letter in enumerate(self._layout) if letter != "c")

    def _split(self, items: Sequence[T]) -> tuple[T, tuple[T, ...], T]:
        """The batch, spatial and channel parts of a shape or of indices."""
        ordered = rearranged(items, self._layout, self._channels_last)
        return ordered[0], ordered[1:-1], ordered[-1]

    def _join(self, batch: T, spatial: Sequence[T], channel: T) -> tuple[T, ...]:
        return rearranged((batch, *spatial, channel), self._channels_last, self._layout)

    def _split_shape(self, x: Tensor) -> tuple[int, Shape, int]:
        require_rank(x, "x", len(self._layout), self._layout)
        return self._split(x.shape)

    def _named(self, pixels: Shape, taps: Shape) -> dict[str, NamedAxes]:
        """What an implicit product's M and K are made of: images and pixels, and taps and channels."""
        m_names = ["image", *(f"out_{axis}" for axis in self.spatial_axes)]
        k_names = [*(f"tap_{axis}" for axis in self.spatial_axes), "channel"]
        return {
            "m_axes": tuple(zip(m_names, pixels, strict=True)),
            "k_axes": tuple(zip(k_names, taps, strict=True)),
        }

    def _per_axis(self, values: Shape, role: str) -> Shape:
        rank = len(self.spatial_axes)
        require(len(values) in (1, rank), f"{role} must be a number or [{', '.join(self.spatial_axes)}]")
        return values * (rank // len(values))

    def _slides(
        self,
        extents: Shape,
        *,
        kernel: Shape,
        stride: Shape,
        dilation: Shape,
        padding: Shape | PaddingWord,
        ceil_mode: bool = False,
    ) -> list[Slide]:
        sizes = zip(
            extents,
            self._per_axis(kernel, "kernel"),
            self._per_axis(stride, "stride"),
            self._per_axis(dilation, "dilation"),
            self._pad_pairs(padding),
            strict=True,
        )
        return [_slide(*size, ceil_mode) for size in sizes]

    def _pad_pairs(self, padding: Shape | PaddingWord) -> Sequence[Shape | None]:
        """None stands for `same`."""
        rank = len(self.spatial_axes)
        if isinstance(padding, str):
            return [None if padding == "same" else (0, 0)] * rank
        cause = (
            f"padding must be one number, {rank} (one per axis) or {2 * rank} (before and after each axis)"
        )
        require(len(padding) in (1, rank, 2 * rank), cause)
        sides = [side for side in padding for _ in range(2 * rank // len(padding))]
        return list(zip(sides[::2], sides[1::2], strict=True))


class OnLines(Spatial):
    spatial_axes = "w"
    layout: Annotated[Literal["nwc", "ncw"], AnyCase] = "nwc"


class OnImages(Spatial):
    layout: ImageLayout = "nhwc"


class OnVolumes(Spatial):
    spatial_axes = "dhw"
    layout: Annotated[Literal["ndhwc", "ncdhw"], AnyCase] = "ndhwc"


class OnAnyAxes(Spatial):
    layout: Annotated[Literal["nhwc", "nchw", "nwc", "ncw", "ndhwc", "ncdhw"], AnyCase] = "nhwc"

    @property
    def spatial_axes(self) -> str:  # type: ignore[override]
        return self.layout[1:].replace("c", "")


def _slide(
    extent: int, kernel: int, stride: int, dilation: int, pads: Shape | None, ceil_mode: bool
) -> Slide:
    span = (kernel - 1) * dilation + 1
    if pads is None:
        count = -(-extent // stride)
        total = maximum((count - 1) * stride + span - extent, 0)
        return Slide(extent, kernel, stride, dilation, total // 2, total - total // 2, count)
    before, after = pads
    room = before + extent + after - span
    # A last window that overhangs must still start inside the image.
    count = (minimum(room + stride, before + extent) - 1 if ceil_mode else room) // stride + 1
    require(count > 0, f"a window of size {span} does not fit in a padded size of {before + extent + after}")
    return Slide(extent, kernel, stride, dilation, before, after, count)
