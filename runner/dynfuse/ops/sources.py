"""Conversion and generation"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Literal

import numpy as np

from dynfuse.ir.bounded import Bounded, highest, lowest
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, apply, cast, constant, index_value
from dynfuse.ir.index import Indices
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import is_symbolic, maximum, may
from dynfuse.ops.attributes import AnyCase, Scalar
from dynfuse.ops.base import ANY_DTYPE, Result, SingleMap
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.rules import held, require


class Identity(Elementwise):
    """`x` itself, as in `y = x`."""

    name = "identity"
    accepts = ANY_DTYPE
    only_moves = True

    def reference(self, x: Array) -> Array:
        return x

    def element(self, x: Expr) -> Expr:
        return x


class Cast(Elementwise):
    """Converts to the dtype `to`, and always rounds, even when fused.

    A float becomes an integer by truncating and saturating, and NaN gives 0. From one integer type to
    another, `overflow` decides what happens to a value that does not fit. In a cast to bool, every value
    except 0 is true.
    """

    name = "cast"
    accepts = ANY_DTYPE

    to: DType
    overflow: Annotated[Literal["saturate", "wrap"], AnyCase] = "saturate"

    def dtype_of_numbers(self, numbers: Sequence[float]) -> DType:
        """Wide enough that the cast is the only rounding."""
        (number,) = numbers
        if isinstance(lowest(number), int) and DType.I64.lowest <= number <= DType.U64.highest:
            return DType.I64 if number <= DType.I64.highest else DType.U64
        return DType.F64 if self.to is DType.F64 else DType.F32

    def infer(self, *inputs: Tensor) -> Result:
        return Result(inputs[0].shape, self.to)

    def reference(self, x: Array) -> Array:
        if self.to.is_half and x.dtype.kind != "f":
            x = x.astype(np.float32)
        if self.to.is_integer and x.dtype.kind == "f":
            return self._truncated(x)
        if self.to.is_integer and x.dtype.kind != "b" and self.overflow == "saturate":
            own = np.iinfo(x.dtype)
            x = np.clip(x, max(own.min, self.to.lowest), min(own.max, self.to.highest))
        return x.astype(self.to.numpy)

    def _truncated(self, x: Array) -> Array:
        # f64 cannot hold the greatest 64-bit integers, but does hold the power of two above them.
        is_too_high = x >= float(self.to.highest + 1)
        safe = np.where(is_too_high | np.isnan(x), 0, np.maximum(x, float(self.to.lowest)))
        return np.where(is_too_high, np.array(self.to.highest, self.to.numpy), safe.astype(self.to.numpy))

    def element(self, x: Expr) -> Expr:
        return cast(x, self.to, wrap=self.overflow == "wrap")


class Arange(SingleMap):
    """The numbers `start`, `start + step`, and so on, that come before `stop`."""

    name = "arange"
    operands = ()

    start: Scalar = 0
    stop: Scalar
    step: Scalar = 1
    dtype: DType = DType.I64

    def infer(self) -> Result:
        bounds = (self.start, self.stop, self.step)
        require(
            all(may(abs(highest(bound)) < 1e300) for bound in bounds), "start, stop and step must be finite"
        )
        require(self.step, "step cannot be 0")
        require(self.dtype is not DType.BOOL, "dtype cannot be bool")
        start, stop, step = map(_exact, bounds)
        # With no float in the way, a run-time length is seen to equal the size that it came from.
        is_whole = all(isinstance(lowest(each), int) for each in (start, stop, step))
        if self.dtype.is_float and not (is_whole and is_symbolic(bounds)):
            steps = (self.stop - self.start) / self.step
            require(highest(steps) < math.inf, "step is too small")
            return Result((math.ceil(maximum(steps, 0)),), self.dtype)
        require(self.start % 1 == self.step % 1 == 0, "a fractional start or step needs a float dtype")
        length = maximum(-((start - stop) // step), 0)
        length = math.ceil(length) if isinstance(length, Bounded) else length
        for position in (0, length - 1) if may(length) else ():
            held(start + position * step, self.dtype, "the value")
        return Result((length,), self.dtype)

    def reference(self) -> Array:
        (length,) = self.infer().shape
        if self.dtype.is_float:
            return np.arange(length, dtype=np.float64) * float(self.step) + float(self.start)
        start, step = (np.uint64(int(number) % 2**64) for number in (self.start, self.step))
        return (np.arange(length, dtype=np.uint64) * step + start).astype(self.dtype.numpy)

    def element_at(self, at: Indices) -> Expr:
        if self.dtype.is_float:
            return apply(Primitive.FMA, index_value(at[0], self.dtype), self.step, self.start)
        # In wrapping arithmetic, since a step need not fit the dtype that the values do.
        start, step = map(_wrapped, (self.start, self.step))
        return cast(index_value(at[0], DType.U64) * step + start, self.dtype, wrap=True)


def _exact(number: float) -> Any:
    if isinstance(number, float):
        return int(number) if number.is_integer() else Fraction(number)
    return number


def _wrapped(number: float) -> Expr:
    if isinstance(number, Bounded):
        return cast(constant(number, DType.I64), DType.U64, wrap=True)
    return constant(int(number) % 2**64, DType.U64)
