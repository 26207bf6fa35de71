"""Reductions

Without `axis`, every axis is reduced. With `keepdims`, the reduced axes stay, with size 1. NaN passes
through. Sums of f16 and bf16 are taken in f32. A sum or a product of bool, or of integers of fewer than 32
bits, is i64. Wider integers keep their dtype, and wrap.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dynfuse.ir.bounded import at_most
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, constant, index_value, select
from dynfuse.ir.float_classes import float_class, reference_product, settled_product
from dynfuse.ir.index import Indices, flatten, unflatten
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import maximum
from dynfuse.ops.approximations import fast_exp
from dynfuse.ops.attributes import Finite, Integer, Integers
from dynfuse.ops.base import FLOATS, NUMBERS, Operator, Result
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.logic import is_nan
from dynfuse.ops.rules import require, resolve_axes


@dataclass(frozen=True)
class Rows:
    """A shape, seen as rows that run along some of its axes."""

    shape: Shape
    #: In ascending order.
    axes: tuple[int, ...]

    @property
    def extents(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def length(self) -> int:
        return math.prod(self.extents)

    def reduced_shape(self, keepdims: bool = True) -> Shape:
        ones = [1 if axis in self.axes else extent for axis, extent in enumerate(self.shape)]
        return tuple(extent for axis, extent in enumerate(ones) if keepdims or axis not in self.axes)

    def reduce(
        self,
        build: NodeBuilder,
        combiner: Combiner,
        dtype: DType,
        element: Callable[[Indices], Expr],
        keepdims: bool = True,
    ) -> Tensor:
        """Combine `element`, which takes indices of the whole shape, along each row."""

        def body(row: Indices, column: Indices) -> Expr:
            outer = (index for axis, index in enumerate(row) if not (keepdims and axis in self.axes))
            inner = iter(column)
            return element(tuple(next(inner if axis in self.axes else outer) for axis in range(rank)))

        rank = len(self.shape)
        return build.reduce(combiner, self.reduced_shape(keepdims), self.extents, dtype, body)

    def centred(
        self, build: NodeBuilder, dtype: DType, element: Callable[[Indices], Expr]
    ) -> Callable[[Indices], Expr]:
        """`element`, less the mean of its row."""
        total = self.reduce(build, Combiner.SUM, dtype, element)
        mean = build.map(total.shape, dtype, lambda at: total.at(at) / self.length)
        return build.map(self.shape, dtype, lambda at: element(at) - mean.broadcast_at(at)).at


def dtype_of_totals(operand: DType) -> DType:
    """That of sums and products, which would soon wrap in a narrow integer."""
    return operand if operand.is_float or operand.itemsize >= 4 else DType.I64


class Reduction(Operator):
    combiner: ClassVar[Combiner]
    ufunc: ClassVar[np.ufunc]

    axis: Integers | None = None
    keepdims: bool = False

    def _rows(self, x: Tensor | Value) -> Rows:
        return Rows(x.shape, tuple(sorted(resolve_axes(self.axis, x.shape))))

    def _with_axes(self, reduced: Value, x: Value) -> Value:
        """As it would be with `keepdims`."""
        return reduced.reshaped(self._rows(x).reduced_shape())

    def _dtype(self, operand: DType) -> DType:
        return dtype_of_totals(operand) if self.combiner in (Combiner.SUM, Combiner.PROD) else operand

    def infer(self, x: Tensor) -> Result:
        rows = self._rows(x)
        if self.combiner in (Combiner.MAX, Combiner.MIN):
            _require_elements(rows)
        return Result(rows.reduced_shape(self.keepdims), self._dtype(x.dtype))

    def reference(self, x: Array) -> Array:
        dtype = self._dtype(DType(x.dtype.name)).numpy
        terms = self._term(x.astype(dtype, copy=False))
        return np.asarray(self.ufunc.reduce(terms, self.axis, dtype, keepdims=self.keepdims))

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        dtype = self._dtype(x.dtype)
        return self._rows(x).reduce(
            build, self.combiner, dtype, lambda at: self._term(cast(x.at(at), dtype.computed)), self.keepdims
        )

    def _term(self, x: Any) -> Any:
        """What is combined, given an array or an expression that has the result's dtype."""
        return x


def _require_elements(rows: Rows) -> None:
    require(rows.length, f"a reduced axis of {list(rows.shape)} is empty, so there is no element to choose")


def _as_divisor(norm: Value) -> Value:
    """Where a norm is 0, so is its gradient."""
    return norm.op.where(norm.op.eq(norm, 0), math.inf, norm)


class Sum(Reduction):
    """The sum. On bool, it is the count of true elements."""

    name = "sum"
    combiner = Combiner.SUM
    ufunc = np.add

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return self._with_axes(g, x)


class Mean(Sum):
    """The sum divided by the number of elements. It is NaN if there are none."""

    name = "mean"
    accepts = FLOATS

    def reference(self, x: Array) -> Array:
        count = x.size if self.axis is None else math.prod(x.shape[axis] for axis in self.axis)
        return super().reference(x) / count

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        rows = self._rows(x)
        total = rows.reduce(build, Combiner.SUM, x.dtype.computed, x.at, self.keepdims)
        return build.map(total.shape, x.dtype, lambda at: total.at(at) / rows.length)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        count: int = maximum(self._rows(x).length, 1)
        return self._with_axes(g, x) / count


class Var(Sum):
    """The variance: the sum of the squared distances from the mean, over `max(0, N - correction)`.

    N is the number of elements. The default is the variance of a sample, as in PyTorch. NumPy's is that of
    `correction=0`.
    """

    name = "var"
    accepts = FLOATS

    correction: Finite = 1

    def _divisor(self, count: int) -> float:
        return maximum(count - self.correction, 0)  # type: ignore[no-any-return]

    def reference(self, x: Array) -> Array:
        count = x.size if self.axis is None else math.prod(x.shape[axis] for axis in self.axis)
        for _ in range(2):
            x = x - np.sum(x, self.axis, keepdims=True) / count
        return np.asarray(super().reference(np.asarray(x * x)) / self._divisor(count))

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        rows, dtype = self._rows(x), x.dtype.computed
        distance = rows.centred(build, dtype, x.at)
        if not x.dtype.is_half:
            # A large mean's rounding error can rival the spread, unless the mean is wider than the data.
            distance = rows.centred(build, dtype, distance)
        total = rows.reduce(build, Combiner.SUM, dtype, lambda at: distance(at) * distance(at), self.keepdims)
        divisor = self._divisor(rows.length)
        return build.map(total.shape, x.dtype, lambda at: self._of_variance(total.at(at) / divisor))

    def _of_variance(self, variance: Expr) -> Expr:
        return variance

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        rows, wide = self._rows(x), x.to(x.dtype.computed)
        for _ in range(1 if x.dtype.is_half else 2):
            wide = wide - op.mean(wide, axis=rows.axes, keepdims=True)
        return self._with_axes(g, x).to(wide.dtype) * 2 / self._divisor(rows.length) * wide


class Std(Var):
    """The standard deviation, which is the square root of `var`."""

    name = "std"

    def reference(self, x: Array) -> Array:
        return np.sqrt(super().reference(x))

    def _of_variance(self, variance: Expr) -> Expr:
        return apply(Primitive.SQRT, variance)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return super().gradient(op, g / _as_divisor(y) * 0.5, y, x)


class L1Norm(Sum):
    """The sum of the magnitudes."""

    name = "l1_norm"
    accepts = NUMBERS

    def _term(self, x: Any) -> Any:
        return abs(x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return self._with_axes(g, x) * op.sign(x)


class SumSquare(Sum):
    """The sum of the squares."""

    name = "sum_square"
    accepts = NUMBERS

    def _term(self, x: Any) -> Any:
        return x * x

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return self._with_axes(g, x) * 2 * x


class L2Norm(SumSquare):
    """The square root of the sum of the squares. It is right even where the squares overflow or vanish."""

    name = "l2_norm"
    accepts = FLOATS

    def reference(self, x: Array) -> Array:
        _, exponent = np.frexp(np.max(abs(x), self.axis, keepdims=True, initial=0))
        norm = np.sqrt(super().reference(np.asarray(np.ldexp(x, -exponent))))
        return np.asarray(np.ldexp(norm, exponent.reshape(norm.shape)))

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        """As in Blue's algorithm, the same pass also sums the squares scaled down, and scaled up."""
        rows, dtype = self._rows(x), x.dtype.computed

        def squares_of(term: Callable[[Expr], Expr]) -> Tensor:
            return rows.reduce(
                build, Combiner.SUM, dtype, lambda at: self._term(term(x.at(at))), self.keepdims
            )

        plain = squares_of(lambda value: value)
        if x.dtype is DType.F16:
            return build.map(plain.shape, x.dtype, lambda at: apply(Primitive.SQRT, plain.at(at)))
        # The bounds cut off what cannot matter to a sum, before it makes slow denormals or overflows.
        unit = np.finfo(dtype.numpy).maxexp // 16
        scale, least, most = 2.0 ** (11 * unit), 2.0 ** (4 * unit), 2.0 ** (-5 * unit)
        large = squares_of(lambda value: select(abs(value) > least, value, 0) * (1 / scale))
        small = squares_of(lambda value: select(abs(value) < most, value, 0) * scale)

        def norm(at: Indices) -> Expr:
            is_large, is_small = apply(Primitive.EQ, plain.at(at), math.inf), plain.at(at) < most * most
            squares = select(is_large, large.at(at), select(is_small, small.at(at), plain.at(at)))
            factor = select(is_large, scale, select(is_small, 1 / scale, constant(1, dtype)))
            return apply(Primitive.SQRT, squares) * factor

        return build.map(plain.shape, x.dtype, norm)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return self._with_axes(g, x) * (x / self._with_axes(_as_divisor(y), x))


class LogSumExp(Sum):
    """`log(sum(exp(x)))`, stable for every input."""

    name = "logsumexp"
    accepts = FLOATS

    def reference(self, x: Array) -> Array:
        peak = np.max(x, self.axis, keepdims=True, initial=-np.inf)
        peak = np.where(np.isfinite(peak), peak, 0)
        total = super().reference(np.asarray(np.exp(x - peak)))
        return np.asarray(np.log(total) + peak.reshape(total.shape))

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        rows, dtype = self._rows(x), x.dtype.computed
        peak = rows.reduce(build, Combiner.MAX, dtype, x.at)
        shift = build.map(peak.shape, dtype, lambda at: select(abs(peak.at(at)) < math.inf, peak.at(at), 0))
        exp = fast_exp if x.dtype.is_half else partial(apply, Primitive.EXP)
        total = rows.reduce(build, Combiner.SUM, dtype, lambda at: exp(x.at(at) - shift.broadcast_at(at)))
        shape = self.infer(x).shape

        def body(at: Indices) -> Expr:
            row = unflatten(flatten(at, shape), total.shape)
            return apply(Primitive.LOG, total.at(row)) + shift.at(row)

        return build.map(shape, x.dtype, body)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        wide = x.to(x.dtype.computed)
        # In an exponent, the rounding of f16 or bf16 would cost too much.
        total = op.apply(self, wide) if x.dtype.is_half else y
        return self._with_axes(g, x).to(wide.dtype) * op.exp(wide - self._with_axes(total, x))


class Prod(Reduction):
    """The product. Finite factors with a zero among them give zero, even if the others overflow."""

    name = "prod"
    combiner = Combiner.PROD
    ufunc = np.multiply

    def reference(self, x: Array) -> Array:
        return reference_product(super().reference, x)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        if not x.dtype.is_float:
            return super().lower(build, x)
        multiply = partial(
            self._rows(x).reduce, build, Combiner.PROD, x.dtype.computed, keepdims=self.keepdims
        )
        values, classes = multiply(x.at), multiply(lambda at: float_class(x.at(at)))
        return build.map(values.shape, x.dtype, lambda at: settled_product(values.at(at), classes.at(at)))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        # Each element gets the product of the others. Nothing is divided, so zeros need no care.
        gradient, factors = self._with_axes(g, x).to(x.dtype.computed), x.to(x.dtype.computed)
        for axis in self._rows(x).axes:
            before, after = (
                op.cumprod(factors, axis=axis, exclusive=True, reverse=end) for end in (False, True)
            )
            gradient, factors = gradient * (before * after), op.prod(factors, axis=(axis,), keepdims=True)
        return gradient


class Extreme(Reduction):
    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        """Equal elements share it evenly."""
        y, wide = self._with_axes(y, x), x.dtype.computed
        if x.dtype.is_half:  # Otherwise, one of them might be rounded and the other not.
            x, y = op.cast(x, to=x.dtype), op.cast(y, to=x.dtype)
        is_chosen = op.eq(x, y).to(wide)
        count = op.sum(is_chosen, axis=self._rows(x).axes, keepdims=True)
        return self._with_axes(g, x).to(wide) / count * is_chosen


class Max(Extreme):
    """The greatest element."""

    name = "max"
    combiner = Combiner.MAX
    ufunc = np.maximum


class Min(Extreme):
    """The least element."""

    name = "min"
    combiner = Combiner.MIN
    ufunc = np.minimum


class Quantifier(Reduction):
    def _dtype(self, operand: DType) -> DType:
        return DType.BOOL


class AnyTrue(Quantifier):
    """Whether any element is true, or is a number other than 0. It is false if there are none."""

    name = "any"
    combiner = Combiner.SUM
    ufunc = np.logical_or


class AllTrue(Quantifier):
    """Whether every element is true, or is a number other than 0. It is true if there are none."""

    name = "all"
    combiner = Combiner.PROD
    ufunc = np.logical_and


class Search(Operator):
    """Two reductions: the extreme value, then the least position that holds it."""

    combiner: ClassVar[Combiner]

    axis: Integer | None = None
    keepdims: bool = False

    def _rows(self, x: Tensor) -> Rows:
        return Rows(x.shape, resolve_axes(None if self.axis is None else [self.axis], x.shape))

    def infer(self, x: Tensor) -> Result:
        _require_elements(self._rows(x))
        return Result(self._rows(x).reduced_shape(self.keepdims), DType.I64)

    def reference(self, x: Array) -> Array:
        search: Callable[..., Array] = np.argmax if self.combiner is Combiner.MAX else np.argmin
        return np.asarray(search(x, self.axis, keepdims=self.keepdims))

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        rows = self._rows(x)
        compared = DType.I32 if x.dtype is DType.BOOL else x.dtype.computed
        counted = DType.I32 if at_most(rows.length, DType.I32.highest) else DType.I64
        extreme = rows.reduce(build, self.combiner, compared, lambda at: cast(x.at(at), compared))

        def candidate(at: Indices) -> Expr:
            value = cast(x.at(at), compared)
            is_hit = apply(Primitive.EQ, value, extreme.broadcast_at(at)) | is_nan(value)
            position = flatten([at[axis] for axis in rows.axes], rows.extents)
            return select(is_hit, index_value(position, counted), rows.length - 1)

        first = rows.reduce(build, Combiner.MIN, counted, candidate, self.keepdims)
        return build.map(first.shape, DType.I64, lambda at: cast(first.at(at), DType.I64))


class ArgMax(Search):
    """The position of the first greatest element, as i64. NaN counts as the greatest.

    Without `axis`, the position is counted over all the elements, in row-major order.
    """

    name = "argmax"
    combiner = Combiner.MAX


class ArgMin(Search):
    """The position of the first least element, as i64. NaN counts as the least.

    Without `axis`, the position is counted over all the elements, in row-major order.
    """

    name = "argmin"
    combiner = Combiner.MIN
