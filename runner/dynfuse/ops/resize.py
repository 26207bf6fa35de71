"""Resizing"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from dynfuse.ir.bounded import gcd, require_values
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, index_value, non_negative, select
from dynfuse.ir.index import Index, Indices
from dynfuse.ir.sizes import agree, is_symbolic, maximum, may
from dynfuse.ops.attributes import AnyCase, Counts, Finite, listed
from dynfuse.ops.base import Result, SingleMap
from dynfuse.ops.rules import require
from dynfuse.ops.sliding import ImageLayout, Spatial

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


class Resize(Spatial, SingleMap):
    """Resamples images to `size`, which is `[h, w]`, with no antialiasing.

    Along an axis whose size changes from `in` to `out`, `coordinates` gives the position that pixel `i` comes
    from. It is `(i + 0.5) * in / out - 0.5` for `half_pixel`, `i * in / out` for `asymmetric`, and
    `i * (in - 1) / (out - 1)` for `align_corners`. The other choices are defined as in ONNX. If `size` was
    rounded from a factor, give that factor as `scale`, and `1 / scale` is used in place of `in / out`.

    `nearest` computes the position exactly, rounds it as `rounding` says, and takes any dtype. `bilinear` and
    `bicubic` need floats. `cubic_a` is the coefficient of the cubic kernel.
    """

    name = "resize"

    size: Counts
    mode: Annotated[Literal["nearest", "bilinear", "bicubic"], AnyCase] = "nearest"
    coordinates: Annotated[Coordinates, AnyCase] = "half_pixel"
    rounding: Annotated[Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"], AnyCase] = (
        "round_prefer_floor"
    )
    layout: ImageLayout = "nhwc"
    scale: Scales | None = None
    cubic_a: Finite = -0.75

    def infer(self, x: Tensor) -> Result:
        batch, extents, channels = self._split_shape(x)
        size = self._per_axis(self.size, "size")
        cause = f"{self.mode} needs floats, not {x.dtype}; use cast"
        require(self.mode == "nearest" or x.dtype.is_float, cause)
        require(self.scale is None or len(self.scale) in (1, 2), "scale must be a number or [h, w]")
        has_pixels = all(may(extent) or agree(count, 0) for extent, count in zip(extents, size, strict=True))
        require(has_pixels, f"x, shaped {list(x.shape)}, has no pixels to resize")
        return Result(self._join(batch, size, channels), x.dtype)

    def _line(self, axis: int, extent: int) -> tuple[int, int, int]:
        """Along a spatial axis: the first pixel's position, the step to the next, and their denominator."""
        count = self._per_axis(self.size, "size")[axis]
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

    def reference(self, x: Array) -> Array:
        for spatial, count in enumerate(self._per_axis(self.size, "size")):
            axis = self.layout.index(self.spatial_axes[spatial])
            x = np.moveaxis(self._resample_last(np.moveaxis(x, axis, -1), spatial, count), -1, axis)
        return x

    def _resample_last(self, x: Array, axis: int, count: int) -> Array:
        extent = x.shape[-1]
        if not count:
            return x[..., :0]
        first, step, denominator = self._line(axis, extent)
        positions = [Fraction(first + i * step, denominator) for i in range(count)]
        if self.mode == "bicubic":
            centres = np.array(positions, float)[:, None]
            taps = np.floor(centres).astype(int) + np.arange(-1, 3)
            distance, a = abs(taps - centres), self.cubic_a
            near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
            return np.asarray((x.take(taps, -1, mode="clip") * np.where(distance <= 1, near, far)).sum(-1))
        positions = [min(max(at, Fraction(0)), Fraction(extent - 1)) for at in positions]
        if self.mode == "nearest":
            return x[..., [_ROUNDINGS[self.rounding](at) for at in positions]]
        low, high = x[..., list(map(math.floor, positions))], x[..., list(map(math.ceil, positions))]
        weight = np.array([float(at % 1) for at in positions])
        return np.where(weight == 0, low, low * (1 - weight) + high * weight)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        extents = self._split(x.shape)[1]
        batch, pixel, channel = self._split(at)
        positions = list(map(self._position, pixel, range(2), extents))
        if self.mode == "nearest":
            return x.at(self._join(batch, list(map(self._nearest, positions, extents)), channel))
        if self.mode == "bilinear":
            positions = [
                each._replace(numerator=each.numerator.clamped(0, (extent - 1) * each.denominator))
                for each, extent in zip(positions, extents, strict=True)
            ]
        reach, blend = (range(2), _blend) if self.mode == "bilinear" else (range(-1, 3), self._cubic)
        rows, columns = (
            [(each.numerator // each.denominator + tap).clamped(0, extent - 1) for tap in reach]
            for each, extent in zip(positions, extents, strict=True)
        )
        patch = [[x.at(self._join(batch, (row, column), channel)) for column in columns] for row in rows]
        return blend([blend(line, positions[1]) for line in patch], positions[0])

    def _position(self, index: Index, axis: int, extent: int) -> _Position:
        line = self._line(axis, extent)
        first, step, denominator = (each // gcd(*line) for each in line)
        return _Position(index * step + first, denominator, not is_symbolic([first, step, denominator]))

    def _cubic(self, neighbours: Sequence[Expr], position: _Position) -> Expr:
        past, a = position.fraction(neighbours[0].dtype), self.cubic_a
        short = 1 - past
        outer = [a * past * short * short, a * short * past * past]
        inner = [((a + 2) * distance - (a + 3)) * distance * distance + 1 for distance in (past, short)]
        return reduce(Expr.__add__, map(Expr.__mul__, neighbours, (outer[0], *inner, outer[1])))

    def _nearest(self, position: _Position, extent: int) -> Index:
        numerator, denominator, _ = position
        nudge = {
            "round_prefer_floor": (denominator - 1) // 2,
            "round_prefer_ceil": denominator // 2,
            "floor": 0,
            "ceil": denominator - 1,
        }[self.rounding]
        return ((numerator + nudge) // denominator).clamped(0, extent - 1)


def _blend(neighbours: Sequence[Expr], position: _Position) -> Expr:
    low, high = neighbours
    past, weight = position.numerator % position.denominator, position.fraction(low.dtype)
    # Right on a pixel, an infinite neighbour times a weight of 0 would give NaN.
    return select(non_negative(-past), low, low * (1 - weight) + high * weight)
