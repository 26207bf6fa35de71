"""Tiles, rolls, triangles and pixel shuffles

Like views, these usually cost no kernel.
"""

import math
from typing import Annotated, Literal

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor, non_negative, select
from dynfuse.ir.index import Index, Indices, flatten, unflatten
from dynfuse.ir.sizes import agree
from dynfuse.ops.along_axis import sum_of_runs
from dynfuse.ops.attributes import AnyCase, Counts, Integer, Integers, Positive
from dynfuse.ops.base import Result, SingleMap
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.rules import require, resolve_axis
from dynfuse.ops.sliding import ImageLayout, Spatial, rearranged, rearranged_array


class Tile(SingleMap):
    """Repeats the whole of `x`, `repeats[i]` times along axis `i`."""

    name = "tile"
    only_moves = True

    repeats: Counts

    def infer(self, x: Tensor) -> Result:
        require(len(self.repeats) == len(x.shape), f"repeats needs a number for each axis of {list(x.shape)}")
        return Result(tuple(map(math.prod, zip(x.shape, self.repeats, strict=True))), x.dtype)

    def reference(self, x: Array) -> Array:
        return np.tile(x, self.repeats)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        return x.at([index % extent for index, extent in zip(at, x.shape, strict=True)])

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        for axis, (count, extent) in enumerate(zip(self.repeats, x.shape, strict=True)):
            g = sum_of_runs(g, axis, count, extent)
        return g


class Roll(SingleMap):
    """Moves the elements `shift` places along `axis`. Those that pass the end come back at the start.

    Both may be lists of the same length. Without `axis`, the elements move in row-major order.
    """

    name = "roll"
    only_moves = True

    shift: Integers
    axis: Integers | None = None

    def infer(self, x: Tensor) -> Result:
        axes = [None] if self.axis is None else [resolve_axis(axis, x.shape) for axis in self.axis]
        require(len(axes) == len(self.shift), "shift needs one number for each axis, or one without axis")
        return Result(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return np.roll(x, self.shift, self.axis) if self.shift else x

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        if self.axis is None:
            return x.at(unflatten(_rolled(flatten(at, x.shape), self.shift[0], x.size), x.shape))
        source = list(at)
        for axis, shift in zip(self.axis, self.shift, strict=True):
            source[axis] = _rolled(source[axis], shift, x.shape[axis])
        return x.at(source)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.roll(g, shift=tuple(-shift for shift in self.shift), axis=self.axis)


def _rolled(index: Index, shift: int, extent: int) -> Index:
    return (index + -shift % extent) % extent


class Trilu(SingleMap):
    """Keeps the upper or the lower triangle of each matrix, and zeroes the rest.

    The triangle starts at diagonal `k`, and includes it. On that diagonal, the column minus the row is `k`.
    """

    name = "trilu"
    only_moves = True

    k: Integer = 0
    upper: bool = True

    def infer(self, x: Tensor) -> Result:
        require(len(x.shape) >= 2, f"x must be one or more matrices, but is shaped {list(x.shape)}")
        return Result(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return (np.triu if self.upper else np.tril)(x, min(max(self.k, -x.shape[-2]), x.shape[-1]))

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        above = at[-1] - at[-2] - self.k
        return select(non_negative(above if self.upper else -above), x.at(at), 0)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.trilu(g, **vars(self))


class PixelShuffle(Spatial, SingleMap):
    """A deep image's channel is made of the digits y and x, within a block, and c, the shallow channel."""

    block: Positive
    mode: Annotated[Literal["dcr", "crd"], AnyCase] = "dcr"
    layout: ImageLayout = "nhwc"

    @property
    def _digits(self) -> str:
        return "yxc" if self.mode == "dcr" else "cyx"

    def _radices(self, channels: int) -> tuple[int, ...]:
        return rearranged((self.block, self.block, channels), "yxc", self._digits)


class DepthToSpace(PixelShuffle):
    """Spreads each pixel's channels over `block` by `block` pixels.

    In `dcr` mode, the position in the block varies slowest along the channels. In `crd` mode, which is
    PyTorch's `pixel_shuffle`, it varies fastest.
    """

    name = "depth_to_space"

    def infer(self, x: Tensor) -> Result:
        batch, extents, channels = self._split_shape(x)
        area = self.block**2
        require(agree(channels % area, 0), f"{channels} channels do not fill blocks of {area} pixels")
        return Result(
            self._join(batch, [extent * self.block for extent in extents], channels // area), x.dtype
        )

    def reference(self, x: Array) -> Array:
        x = rearranged_array(x, self.layout, "nhwc")
        batch, height, width, channels = *x.shape[:3], x.shape[3] // self.block**2
        split = x.reshape(batch, height, width, *self._radices(channels))
        spread = rearranged_array(split, f"nhw{self._digits}", "nhywxc")
        y = spread.reshape(batch, height * self.block, width * self.block, channels)
        return rearranged_array(y, "nhwc", self.layout)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        batch, pixel, channel = self._split(at)
        digits = rearranged((*(index % self.block for index in pixel), channel), "yxc", self._digits)
        deep = flatten(digits, self._radices(self._split(x.shape)[2] // self.block**2))
        return x.at(self._join(batch, [index // self.block for index in pixel], deep))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.space_to_depth(g, **vars(self))


class SpaceToDepth(PixelShuffle):
    """The inverse of `depth_to_space`."""

    name = "space_to_depth"

    def infer(self, x: Tensor) -> Result:
        batch, extents, channels = self._split_shape(x)
        cause = f"block={self.block} does not divide an image of {list(extents)}"
        require(all(agree(extent % self.block, 0) for extent in extents), cause)
        blocks = [extent // self.block for extent in extents]
        return Result(self._join(batch, blocks, channels * self.block**2), x.dtype)

    def reference(self, x: Array) -> Array:
        x, block = rearranged_array(x, self.layout, "nhwc"), self.block
        batch, height, width, channels = len(x), x.shape[1] // block, x.shape[2] // block, x.shape[3]
        split = x.reshape(batch, height, block, width, block, channels)
        gathered = rearranged_array(split, "nhywxc", f"nhw{self._digits}")
        y = gathered.reshape(batch, height, width, channels * block**2)
        return rearranged_array(y, "nhwc", self.layout)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        batch, pixel, deep = self._split(at)
        digits = unflatten(deep, self._radices(self._split(x.shape)[2]))
        *inside, channel = rearranged(digits, self._digits, "yxc")
        source = [index * self.block + offset for index, offset in zip(pixel, inside, strict=True)]
        return x.at(self._join(batch, source, channel))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.depth_to_space(g, **vars(self))
