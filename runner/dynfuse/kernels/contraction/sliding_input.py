"""Finds the image that a convolution's implicit matrix is made of, whatever has been fused into it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce

from dynfuse.ir.bounded import known_divisor
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import (
    TRUE,
    Apply,
    Expr,
    Load,
    conjuncts,
    constant,
    masked,
    replace_loads,
    run_time_sizes,
    select,
    within,
)
from dynfuse.ir.index import Index, Indices, flatten, substitute, variable
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import rewrite, walk
from dynfuse.kernels.emit.operands import Operand


@dataclass(frozen=True)
class SlidingAxis:
    """Tap t of result r reads the position `r * stride + t * dilation`. The batch is an axis with one tap."""

    results: int
    taps: int
    stride: int
    dilation: int

    def reach(self, results: int) -> int:
        """The positions that so many neighbouring results read."""
        return (results - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class SlidingInput:
    axes: tuple[SlidingAxis, ...]
    channels: int
    #: Over `batch`, `channel`, and `position0` and so on for the axes. It includes the padding.
    image: Expr
    #: Over `batch`, and `tap0` and so on. A tap for which it is false reads nothing, as some do in the
    #: phases of a transposed convolution.
    has_tap: Expr

    @classmethod
    def of(cls, operand: Operand) -> "SlidingInput | None":
        """None unless the operand is shown to depend on each result and tap only through their position."""
        if not operand.k_axes or run_time_sizes(operand.k):
            return None
        pixels, (*kernel, channels) = (
            [size for _, size in each] for each in (operand.mn_axes, operand.k_axes)
        )
        results, taps = _variables("result", pixels), _variables("tap", [1, *kernel])
        k = flatten([*taps[1:], variable("channel", channels)], (*kernel, channels))
        matrix = substitute(operand.body, {"mn": flatten(results, tuple(pixels)), "k": k})
        of_taps = {"batch", *(name for tap in taps for name in tap.variables)}
        # Any other tap is there, even if it meets only padding, whose zeros make NaN of an infinite weight.
        tests = [test for test in nonzero_tests(matrix) if {"batch"} <= test.variables <= of_taps]
        image = matrix = assuming(matrix, tests)
        axes, positions = [], {}
        for number, (result, tap) in enumerate(zip(results, taps, strict=True)):
            stride, dilation = _steps(matrix, f"result{number}", f"tap{number}")
            axes.append(axis := SlidingAxis(result.high + 1, tap.high + 1, stride, dilation))
            position = variable(f"position{number}", axis.reach(axis.results))
            # By Bézout's identity, these are a result and a tap that read the position, if out of range.
            per_tap = pow(dilation, -1, stride) if result.summands and tap.summands else min(tap.high, 1)
            per_result = (1 - per_tap * dilation) // stride
            image = substitute(
                image, {f"result{number}": position * per_result, f"tap{number}": position * per_tap}
            )
            positions[f"position{number}"] = result * stride + tap * dilation
        if substitute(image, positions) is not matrix:
            return None
        # A tap that reads only padding is missing too, and its test was what kept a load inside its tensor.
        image = replace_loads(image, _kept_inside) if tests else image
        return cls(tuple(axes), channels, image, reduce(Expr.__and__, tests, TRUE))

    @property
    def taps(self) -> Shape:
        return tuple(axis.taps for axis in self.axes)

    def at(self, positions: Indices, channel: Index) -> Expr:
        """Zero beyond the edges."""
        extents = (*(axis.reach(axis.results) for axis in self.axes), self.channels)
        inside = within([*positions, channel], extents)
        values = {f"position{number}": each for number, each in enumerate(positions)} | {"channel": channel}
        return select(inside, masked(substitute(self.image, values), inside), 0)


def _variables(prefix: str, extents: list[int]) -> list[Index]:
    return [variable(f"{prefix}{number}", extent) for number, extent in enumerate(extents)]


def _kept_inside(load: Load) -> Expr:
    tests = (
        test
        for test in conjuncts(within(load.indices, load.tensor.shape))
        if test not in conjuncts(load.mask)
    )
    inside = reduce(Expr.__and__, tests, TRUE)
    return select(inside, masked(load, inside), 0)


def nonzero_tests(value: Expr) -> list[Expr]:
    """Conditions without which a value is 0, as its outermost selections show them."""
    tests = []
    while isinstance(value, Apply) and value.primitive is Primitive.SELECT:
        condition, value, otherwise = value.operands
        if otherwise is not constant(0, otherwise.dtype):
            break
        tests += conjuncts(condition)
    return tests


def assuming(value: Expr, tests: Collection[Expr]) -> Expr:
    return rewrite(value, lambda term: TRUE if term in tests else term)


def _steps(matrix: Expr, result: str, tap: str) -> tuple[int, int]:
    """The stride and the dilation, without their common factor, as the first index that has both shows."""
    for term in walk([matrix]):
        if isinstance(term, Index):
            stride, dilation = (
                known_divisor(0 if step is None else step) for step in map(term.stride, (result, tap))
            )
            if stride and dilation:
                common = math.gcd(stride, dilation)
                return stride // common, dilation // common
    return 1, 1
