"""Conversion and generation"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Literal

import numpy as np

from dynfuse.ir.bounded import Bounded, highest, lowest
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, apply, cast, checked, constant, index_value
from dynfuse.ir.index import Indices
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import is_symbolic, maximum, may
from dynfuse.ops.attributes import AnyCase, Positive, Scalar
from dynfuse.ops.base import ANY_DTYPE, INTEGERS, Result, SingleMap
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.rules import held, require, require_broadcast
from dynfuse.ops.views import Broadcast


class Identity(Elementwise):
    """`x` itself, as in `y = x`."""

    name = "identity"
    accepts = ANY_DTYPE
    only_moves = True

    def reference(self, x: Array) -> Array:
        return x

    def element(self, x: Expr) -> Expr:
        return x

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Gradients:
        return g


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

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return g


class Full(Broadcast):
    """A tensor of `shape` whose elements are all `value`, as in `full(0, shape=[2, 3], dtype=i32)`.

    Without `dtype`, a number takes the dtype of whatever reads the result. `value` may also be a tensor that
    broadcasts to `shape`, and is then converted as by `cast`.
    """

    name = "full"
    operands = ("value",)

    dtype: DType | None = None

    @property
    def only_moves(self) -> bool:  # type: ignore[override]
        return self.dtype is None

    def dtype_of_numbers(self, numbers: Sequence[float]) -> DType:
        return self.dtype or super().dtype_of_numbers(numbers)

    def infer(self, value: Tensor) -> Result:
        require_broadcast(value, "value", self.shape)
        return Result(self.shape, self.dtype or value.dtype)

    def reference(self, value: Array) -> Array:
        return super().reference(Cast(to=self.dtype).reference(value) if self.dtype else value)

    def element_at(self, at: Indices, value: Tensor) -> Expr:
        return cast(value.broadcast_at(at), self.dtype) if self.dtype else value.broadcast_at(at)


class OneHot(SingleMap):
    """Adds a last axis of size `num_classes`, which is 1 at the position that an index names and 0 elsewhere.

    An index outside the classes raises an error when the results are collected, and so does a negative one.
    """

    name = "one_hot"
    operands = ("indices",)
    accepts = INTEGERS

    num_classes: Positive
    dtype: DType = DType.I64

    def infer(self, indices: Tensor) -> Result:
        return Result((*indices.shape, self.num_classes), self.dtype)

    def reference(self, indices: Array) -> Array:
        for index in (int(indices.min()), int(indices.max())) if indices.size else ():
            require(0 <= index < self.num_classes, f"index {index} is outside the {self.num_classes} classes")
        return np.asarray(indices.astype(np.intp)[..., None] == np.arange(self.num_classes))

    def element_at(self, at: Indices, indices: Tensor) -> Expr:
        is_narrow = max(indices.dtype.highest, highest(self.num_classes)) <= DType.I32.highest
        index = cast(indices.at(at[:-1]), DType.I32 if is_narrow else DType.I64)
        is_named = cast(apply(Primitive.EQ, index, index_value(at[-1], index.dtype)), self.dtype.computed)
        return checked(is_named, (index < 0) | (index >= self.num_classes), "an index is outside the classes")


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
        if (self.start, self.step, self.dtype) == (0, 1, DType.I32):
            return index_value(at[0], self.dtype)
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
