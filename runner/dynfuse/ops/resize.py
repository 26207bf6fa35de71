"""Resizing"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from dynfuse.ir.bounded import gcd, require_values
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, cast, index_value, non_negative, select, within
from dynfuse.ir.index import Index, Indices
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.sizes import agree, is_symbolic, maximum, may
from dynfuse.ops.attributes import AnyCase, Counts, Finite, listed
from dynfuse.ops.base import FLOATS, Result
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.rules import replaced, require
from dynfuse.ops.sliding import ImageLayout, Spatial, combined

_HALF = Fraction(1, 2)
_ROUNDINGS: dict[str, Callable[[Fraction], int]] = {
    "round_prefer_floor": lambda at: math.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: math.floor(at + _HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


Coordinates = Literal[
    "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric"
]
Scales = Annotated[
    tuple[Annotated[Finite, Field(ge=1e-6, le=1e6)], ...],
    BeforeValidator(listed, json_schema_input_type=float | list[float]),
]
#: From a pixel of the result and one of the source.
_Weights = Callable[[Index, Index], Expr]


class _Position(NamedTuple):
    """Where a pixel comes from, along one axis."""

    numerator: Index
    denominator: int
    #: With run-time sizes, the two may have a factor in common.
    is_reduced: bool

    def fraction(self, dtype: DType) -> Expr:
        """How far it is past a pixel. A half is exact, which a product with 1 / 448 need not be."""
        past = index_value(self.numerator % self.denominator, dtype)
        return past * (1 / self.denominator) if self.is_reduced else past / self.denominator


class _Line(NamedTuple):
    """An axis of `extent` pixels before and `count` after. Pixel i is at (first + i * step) / denominator."""

    extent: int
    count: int  # type: ignore[assignment]
    first: int
    step: int
    denominator: int

    def position(self, index: Index) -> _Position:
        is_reduced = not is_symbolic([self.first, self.step, self.denominator])
        return _Position(index * self.step + self.first, self.denominator, is_reduced)

    @property
    def positions(self) -> list[Fraction]:
        return [Fraction(self.first + i * self.step, self.denominator) for i in range(self.count)]

    @property
    def stretch(self) -> int:
        """An antialiasing filter's unit of distance, over the denominator."""
        return maximum(self.step, self.denominator)  # type: ignore[no-any-return]


class Resampling(Spatial):
    """What `resize` has in common with its gradient."""

    size: Counts
    mode: Annotated[Literal["nearest", "bilinear", "bicubic"], AnyCase] = "nearest"
    coordinates: Annotated[Coordinates, AnyCase] = "half_pixel"
    rounding: Annotated[Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"], AnyCase] = (
        "round_prefer_floor"
    )
    layout: ImageLayout = "nhwc"
    scale: Scales | None = None
    cubic_a: Finite = -0.75
    antialias: bool = False

    def _resized(self, x: Tensor) -> Result:
        batch, _, channels = self._split_shape(x)
        cause = f"{self.mode} needs floats, not {x.dtype}; use cast"
        require(self.mode == "nearest" or x.dtype.is_float, cause)
        require(self.mode != "nearest" or not self.antialias, "antialias needs the mode bilinear or bicubic")
        require(self.scale is None or len(self.scale) in (1, 2), "scale must be a number or [h, w]")
        return Result(self._join(batch, self._per_axis(self.size, "size"), channels), x.dtype)

    def _require_pixels(self, source: Shape, result: Shape) -> None:
        sizes = zip(self._split(source)[1], self._split(result)[1], strict=True)
        has_pixels = all(may(extent) or agree(count, 0) for extent, count in sizes)
        require(has_pixels, f"x, shaped {list(source)}, has no pixels to resize")

    def _transposed(self, op: Formulas, name: str, g: Value, x: Value) -> Value:
        return op.call(name, g, **vars(self) | {"size": self._split(x.shape)[1]})  # type: ignore[no-any-return]

    def _lines(self, source: Shape, result: Shape) -> dict[int, _Line]:
        """By their axes."""
        lines = {}
        for spatial, axis in enumerate(self._pixel_axes[1:]):
            line = self._line(spatial, source[axis], result[axis])
            lines[axis] = _Line(source[axis], result[axis], *(each // (gcd(*line) or 1) for each in line))
        return lines

    def _line(self, axis: int, extent: int, count: int) -> tuple[int, int, int]:
        """Along a spatial axis: the first pixel's position, the step to the next, and their denominator."""
        step, unit = extent, count
        if self.scale:
            require_values(scale := self.scale[axis % len(self.scale)])
            unit, step = Fraction(scale).limit_denominator(10**6).as_integer_ratio()
        if self.coordinates == "align_corners":
            return 0, extent - 1, maximum(count - 1, 1)
        if self.coordinates == "half_pixel_symmetric":
            return (extent - 1) * unit - (count - 1) * step, 2 * step, 2 * unit
        if self.coordinates == "asymmetric" or (self.coordinates == "pytorch_half_pixel" and agree(count, 1)):
            return 0, step, unit
        return step - unit, 2 * step, 2 * unit

    @property
    def _radius(self) -> int:
        """Of the filter, in pixels."""
        return 2 if self.mode == "bicubic" else 1

    def _reference_taps(self, line: _Line) -> tuple[Array, Array]:
        """For each pixel of the result, a row of its sources and a row of their weights."""
        if self.mode == "nearest":
            nearest = np.array([[_ROUNDINGS[self.rounding](at)] for at in line.positions])
            return nearest.clip(0, line.extent - 1), np.ones(nearest.shape)
        stretch = line.stretch / line.denominator if self.antialias else 1
        last = line.extent - 1
        is_clamped = self.mode == "bilinear" and not self.antialias
        centres = np.array(
            [[min(max(at, Fraction(0)), last) if is_clamped else at] for at in line.positions], float
        )
        reach = math.ceil(self._radius * stretch)
        taps = np.floor(centres).astype(int) + np.arange(1 - reach, 1 + reach)
        distance, a = np.minimum(abs(taps - centres) / stretch, self._radius), self.cubic_a
        near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
        weights = np.where(distance <= 1, near, far) if self.mode == "bicubic" else 1 - distance
        if self.antialias:
            weights = np.where((taps >= 0) & (taps <= last), weights, 0)
            weights /= np.where(total := weights.sum(-1, keepdims=True), total, 1)
        return taps.clip(0, last), weights

    def _reference_terms(self, pixels: Array, weights: Array) -> Array:
        """An infinite pixel with a weight of 0 is left out, unless plain bicubic sampling multiplies it."""
        is_plain_cubic = self.mode == "bicubic" and not self.antialias
        return np.where(is_plain_cubic | (weights != 0), pixels * weights, 0)

    def _nudge(self, denominator: int) -> int:
        """Added to a numerator, it makes the floor of a position its nearest pixel."""
        return {
            "round_prefer_floor": (denominator - 1) // 2,
            "round_prefer_ceil": denominator // 2,
            "floor": 0,
            "ceil": denominator - 1,
        }[self.rounding]

    def _neighbours(self, line: _Line, index: Index) -> tuple[_Position, list[Index]]:
        """With no antialiasing: a pixel's position, and the pixels that it is made of."""
        position, last = line.position(index), line.extent - 1
        numerator, denominator, _ = position
        if self.mode == "nearest":
            return position, [((numerator + self._nudge(denominator)) // denominator).clamped(0, last)]
        if self.mode == "bilinear":
            position = position._replace(numerator=numerator.clamped(0, last * denominator))
        reach = range(1 - self._radius, 1 + self._radius)
        return position, [(position.numerator // denominator + tap).clamped(0, last) for tap in reach]

    def _blend(self, neighbours: Sequence[Expr], position: _Position) -> Expr:
        if self.mode == "nearest":
            return neighbours[0]
        past, a = position.fraction(neighbours[0].dtype), self.cubic_a
        short = 1 - past
        if self.mode == "bilinear":
            low, high = neighbours
            # Right on a pixel, an infinite neighbour times a weight of 0 would give NaN.
            is_on_pixel = non_negative(-(position.numerator % position.denominator))
            return select(is_on_pixel, low, low * short + high * past)
        outer = [a * past * short * short, a * short * past * past]
        inner = [self._near_cubic(distance) for distance in (past, short)]
        return reduce(Expr.__add__, map(Expr.__mul__, neighbours, (outer[0], *inner, outer[1])))

    def _near_cubic(self, distance: Expr) -> Expr:
        return ((self.cubic_a + 2) * distance - (self.cubic_a + 3)) * distance * distance + 1

    def _filter(self, line: _Line, index: Index, source: Index, dtype: DType) -> Expr:
        """With antialiasing: the weight of `source` in a pixel, before their sum is made 1."""
        offset = line.position(index).numerator - source * line.denominator
        distance = abs(index_value(offset, dtype)) / line.stretch
        weight = 1 - distance
        if self.mode == "bicubic":
            far = self.cubic_a * (distance - 1) * (distance - 2) * (distance - 2)
            weight = select(distance < 1, self._near_cubic(distance), far)
        return select(within([source], (line.extent,)) & (distance < self._radius), weight, 0)

    def _filtered(self, line: _Line, index: Index, tap: Index) -> Index:
        """The source that a tap of a pixel's antialiasing filter reads."""
        start = line.position(index).numerator - self._radius * line.stretch
        return start // line.denominator + 1 + tap

    def _filter_taps(self, line: _Line) -> Shape:
        return (-(-2 * self._radius * line.stretch // line.denominator),)

    def _antialiasing(self, build: NodeBuilder, line: _Line, dtype: DType) -> _Weights:
        def weight(at: Indices, tap: Indices) -> Expr:
            return self._filter(line, at[0], self._filtered(line, at[0], tap[0]), dtype)

        totals = build.reduce(Combiner.SUM, (line.count,), self._filter_taps(line), dtype, weight)

        def normalised(index: Index, source: Index) -> Expr:
            total = totals.padded_at([index], 0)
            return self._filter(line, index, source, dtype) / select(abs(total) > 0, total, 1)

        return normalised


def _weighted(x: Tensor, at: Indices, weight: Expr) -> Expr:
    """An infinite pixel with a weight of 0 is left out."""
    return select(abs(weight) > 0, x.padded_at(at, 0) * weight, 0)


class Resize(Resampling):
    """Resamples images to `size`, which is `[h, w]`.

    Along an axis whose size changes from `in` to `out`, `coordinates` gives the position that pixel `i` comes
    from. It is `(i + 0.5) * in / out - 0.5` for `half_pixel`, `i * in / out` for `asymmetric`, and
    `i * (in - 1) / (out - 1)` for `align_corners`. The other choices are defined as in ONNX. If `size` was
    rounded from a factor, give that factor as `scale`, and `1 / scale` is used in place of `in / out`.

    `nearest` computes the position exactly, rounds it as `rounding` says, and takes any dtype. `bilinear` and
    `bicubic` need floats. `cubic_a` is the coefficient of the cubic kernel.

    With `antialias`, the filter is widened by the factor that the image shrinks by. It stops at the edges of
    the image, and its weights are scaled to add up to 1. So do PyTorch and Pillow, whose antialiased
    `bicubic` has `cubic_a=-0.5`.
    """

    name = "resize"

    def infer(self, x: Tensor) -> Result:
        result = self._resized(x)
        self._require_pixels(x.shape, result.shape)
        return result

    def reference(self, x: Array) -> Array:
        batch, _, channels = self._split(x.shape)
        shape = self._join(batch, self._per_axis(self.size, "size"), channels)
        if not math.prod(shape):
            return np.empty(shape, x.dtype)
        for axis, line in self._lines(x.shape, shape).items():
            sources, weights = self._reference_taps(line)
            pixels = np.moveaxis(x, axis, -1)[..., sources]
            rows = (
                pixels[..., 0] if self.mode == "nearest" else self._reference_terms(pixels, weights).sum(-1)
            )
            x = np.moveaxis(rows, -1, axis)
        return x

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return self._transposed(op, "resize_gradient", g, x)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        result = self.infer(x)
        if not self.antialias or 0 in result.shape:
            return build.map(result.shape, x.dtype, lambda at: self._sample(x, result.shape, at))
        for axis, line in self._lines(x.shape, result.shape).items():
            x = self._antialiased(build, x, axis, line)
        return build.map(result.shape, result.dtype, x.at)

    def _sample(self, x: Tensor, shape: Shape, at: Indices) -> Expr:
        batch, pixel, channel = self._split(at)
        (down, rows), (across, columns) = map(self._neighbours, self._lines(x.shape, shape).values(), pixel)
        patch = [[x.at(self._join(batch, (row, column), channel)) for column in columns] for row in rows]
        return self._blend([self._blend(line, across) for line in patch], down)

    def _antialiased(self, build: NodeBuilder, x: Tensor, axis: int, line: _Line) -> Tensor:
        weight = self._antialiasing(build, line, x.dtype.computed)

        def term(at: Indices, tap: Indices) -> Expr:
            source = self._filtered(line, at[axis], tap[0])
            return _weighted(x, replaced(at, axis, source), weight(at[axis], source))

        shape = replaced(x.shape, axis, line.count)
        return combined(build, Combiner.SUM, shape, self._filter_taps(line), x.dtype.computed, term)


class ResizeGradient(Resampling):
    """The gradient of the input of a `resize`, given the gradient `g` of its result.

    `size` is the input's `[h, w]`, and the other attributes are those of the `resize`.
    """

    name = "resize_gradient"
    operands = ("g",)
    accepts = FLOATS

    def infer(self, g: Tensor) -> Result:
        result = self._resized(g)
        self._require_pixels(result.shape, g.shape)
        return result

    def reference(self, g: Array) -> Array:
        batch, _, channels = self._split(g.shape)
        shape = self._join(batch, self._per_axis(self.size, "size"), channels)
        if not g.size:
            return np.zeros(shape, g.dtype)
        for axis, line in self._lines(shape, g.shape).items():
            (sources, weights), rows = self._reference_taps(line), np.moveaxis(g, axis, -1)
            terms = np.where(weights != 0, rows[..., None] * weights, 0)
            totals = np.zeros((line.extent, *rows.shape[:-1]), g.dtype)
            np.add.at(totals, sources, np.moveaxis(terms, (-2, -1), (0, 1)))
            g = np.moveaxis(totals, 0, axis)
        return g

    def gradient(self, op: Formulas, g: Value, y: Value, given: Value) -> Value:
        return self._transposed(op, "resize", g, given)

    def lower(self, build: NodeBuilder, g: Tensor) -> Tensor:
        result = self.infer(g)
        if not g.size:
            return build.fill(result.shape, result.dtype, 0)
        for axis, line in self._lines(result.shape, g.shape).items():
            g = self._gathered(build, g, axis, line)
        return build.map(result.shape, result.dtype, g.at)

    def _gathered(self, build: NodeBuilder, g: Tensor, axis: int, line: _Line) -> Tensor:
        """Along one axis, each pixel adds up the run of pixels that may have read it."""
        dtype, step = g.dtype.computed, maximum(line.step, 1)
        antialiased = self._antialiasing(build, line, dtype) if self.antialias else None
        # A pixel is read from the positions that are up to `before` ahead of it, and `length` from there on.
        radius = self._radius * (line.stretch if self.antialias else line.denominator)
        is_nearest = self.mode == "nearest"
        before, length = (self._nudge(radius), radius) if is_nearest else (radius, 2 * radius)
        readers = -(-length // step)

        def first_reader(source: Any) -> Any:
            return (source * line.denominator - before - line.first + step - 1) // step

        # Positions beyond the edges read the edges.
        early = maximum(first_reader(0), 0)
        late = maximum(line.count - first_reader(line.extent - 1) - readers, 0)

        def term(at: Indices, tap: Indices) -> Expr:
            source, index = at[axis], first_reader(at[axis]) - early + tap[0]
            if antialiased:
                weight = antialiased(index, source)
            else:
                position, sources = self._neighbours(line, index)
                is_read = (within([each - source], (1,)) for each in sources)
                weight = self._blend([cast(each, dtype) for each in is_read], position)
            return _weighted(g, replaced(at, axis, index), weight)

        shape = replaced(g.shape, axis, line.extent)
        return combined(build, Combiner.SUM, shape, (early + readers + late,), dtype, term)
