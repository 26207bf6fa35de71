"""Resizing"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Annotated, Literal

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor, index_value, non_negative, select
from dynfuse.ir.index import Index, Indices, least
from dynfuse.ops.attributes import AnyCase, Counts
from dynfuse.ops.base import Result
from dynfuse.ops.rules import require
from dynfuse.ops.sliding import ImageLayout, Spatial

_HALF = Fraction(1, 2)
_ROUNDINGS: dict[str, Callable[[Fraction], int]] = {
    "round_prefer_floor": lambda at: math.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: math.floor(at + _HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


class Resize(Spatial):
    """Resamples images to `size`, which is `[h, w]`, with no antialiasing.

    Pixel `i` of `out` comes from position `(i + 0.5) * in / out - 0.5` (`half_pixel`), `i * in / out`
    (`asymmetric`) or `i * (in - 1) / (out - 1)` (`align_corners`). `nearest` rounds that position exactly, by
    `rounding`, and takes any dtype; `bilinear` needs floats.
    """

    name = "resize"

    size: Counts
    mode: Annotated[Literal["nearest", "bilinear"], AnyCase] = "nearest"
    coordinates: Annotated[Literal["half_pixel", "asymmetric", "align_corners"], AnyCase] = "half_pixel"
    rounding: Annotated[Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"], AnyCase] = (
        "round_prefer_floor"
    )
    layout: ImageLayout = "nhwc"

    def infer(self, x: Tensor) -> Result:
        batch, extents, channels = self._split_shape(x)
        size = self._per_axis(self.size, "size")
        require(self.mode == "nearest" or x.dtype.is_float, f"bilinear needs floats, not {x.dtype}; use cast")
        has_pixels = all(extent or not count for extent, count in zip(extents, size, strict=True))
        require(has_pixels, f"x, shaped {list(x.shape)}, has no pixels to resize")
        return Result(self._join(batch, size, channels), x.dtype)

    def reference(self, x: Array) -> Array:
        for letter, count in zip(self.spatial_axes, self._per_axis(self.size, "size"), strict=True):
            axis = self.layout.index(letter)
            x = np.moveaxis(self._resample_last(np.moveaxis(x, axis, -1), count), -1, axis)
        return x

    def _resample_last(self, x: Array, count: int) -> Array:
        extent = x.shape[-1]
        if not count:
            return x[..., :0]
        first, step = {
            "half_pixel": (Fraction(extent, 2 * count) - _HALF, Fraction(extent, count)),
            "asymmetric": (Fraction(0), Fraction(extent, count)),
            "align_corners": (Fraction(0), Fraction(extent - 1, max(count - 1, 1))),
        }[self.coordinates]
        positions = [min(max(first + i * step, Fraction(0)), Fraction(extent - 1)) for i in range(count)]
        if self.mode == "nearest":
            return x[..., [_ROUNDINGS[self.rounding](at) for at in positions]]
        low, high = x[..., list(map(math.floor, positions))], x[..., list(map(math.ceil, positions))]
        weight = np.array([float(at % 1) for at in positions])
        return np.where(weight == 0, low, low * (1 - weight) + high * weight)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        shape = self.infer(x).shape
        extents, size = self._split(x.shape)[1], self._split(shape)[1]

        def body(at: Indices) -> Expr:
            batch, pixel, channel = self._split(at)
            positions = list(map(self._position, pixel, extents, size))
            if self.mode == "nearest":
                return x.at(self._join(batch, list(map(self._nearest, positions, extents)), channel))
            clamped = [
                (numerator.clamped(0, (extent - 1) * denominator), denominator)
                for (numerator, denominator), extent in zip(positions, extents, strict=True)
            ]
            rows, columns = (
                (numerator // denominator, least(numerator // denominator + 1, extent - 1))
                for (numerator, denominator), extent in zip(clamped, extents, strict=True)
            )
            corners = [
                [x.at(self._join(batch, (row, column), channel)) for column in columns] for row in rows
            ]
            return _blend([_blend(pair, clamped[1]) for pair in corners], clamped[0])

        return build.map(shape, x.dtype, body)

    def _position(self, index: Index, extent: int, count: int) -> tuple[Index, int]:
        """Where a pixel comes from, as a numerator and a denominator."""
        slope, offset, denominator = {
            "half_pixel": (2 * extent, extent - count, 2 * count),
            "asymmetric": (extent, 0, count),
            "align_corners": (extent - 1, 0, max(count - 1, 1)),
        }[self.coordinates]
        common = math.gcd(slope, offset, denominator)
        return index * (slope // common) + offset // common, denominator // common

    def _nearest(self, position: tuple[Index, int], extent: int) -> Index:
        numerator, denominator = position
        nudge = {
            "round_prefer_floor": (denominator - 1) // 2,
            "round_prefer_ceil": denominator // 2,
            "floor": 0,
            "ceil": denominator - 1,
        }[self.rounding]
        return ((numerator + nudge) // denominator).clamped(0, extent - 1)


def _blend(neighbours: Sequence[Expr], position: tuple[Index, int]) -> Expr:
    (low, high), (numerator, denominator) = neighbours, position
    past = numerator % denominator
    weight = index_value(past, low.dtype) * (1 / denominator)
    # Right on a pixel, an infinite neighbour times a weight of 0 would give NaN.
    return select(non_negative(-past), low, low * (1 - weight) + high * weight)
