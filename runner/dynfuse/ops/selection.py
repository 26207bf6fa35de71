"""Sorting and selection

Equal elements keep their original order, whether the sort is ascending or descending. -0.0 equals 0.0, and
NaN is the largest value. The axis may have up to 2**30 elements.
"""

import math

import numpy as np

from dynfuse.ir.bounded import highest
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, apply, cast, from_bits, index_value, lookup, select, to_bits
from dynfuse.ir.index import Indices
from dynfuse.ir.nodes import axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.attributes import Count, Integer
from dynfuse.ops.base import NUMBERS, Operator, Result
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.rules import replaced, require, resolve_axis


class Sort(Operator):
    """Gives two results: the sorted elements along `axis`, and their original positions as i64."""

    name = "sort"
    accepts = NUMBERS

    axis: Integer = -1
    descending: bool = False

    def infer(self, x: Tensor) -> tuple[Result, Result]:
        axis = resolve_axis(self.axis, x.shape)
        return _results(x, axis, x.shape[axis])

    def reference(self, x: Array) -> tuple[Array, Array]:
        return _reference(x, self.axis, x.shape[self.axis], self.descending)

    def lower(self, build: NodeBuilder, x: Tensor) -> tuple[Tensor, Tensor]:
        axis = resolve_axis(self.axis, x.shape)
        return _lowered(build, x, axis, x.shape[axis], self.descending)

    def gradient(self, op: Formulas, g: tuple[Value, None], y: tuple[Value, Value], x: Value) -> Value:
        return _put_back(g[0], y[1], x, self.axis)


class TopK(Operator):
    """Gives two results: the `k` largest elements along `axis`, in order, and their positions as i64.

    With `largest=false`, it takes the smallest elements.
    """

    name = "top_k"
    accepts = NUMBERS

    k: Count
    axis: Integer = -1
    largest: bool = True

    def infer(self, x: Tensor) -> tuple[Result, Result]:
        axis = resolve_axis(self.axis, x.shape)
        require(self.k <= x.shape[axis], f"k is {self.k}, but the axis has only {x.shape[axis]} elements")
        return _results(x, axis, self.k)

    def reference(self, x: Array) -> tuple[Array, Array]:
        return _reference(x, self.axis, self.k, self.largest)

    def lower(self, build: NodeBuilder, x: Tensor) -> tuple[Tensor, Tensor]:
        return _lowered(build, x, resolve_axis(self.axis, x.shape), self.k, self.largest)

    def gradient(self, op: Formulas, g: tuple[Value, None], y: tuple[Value, Value], x: Value) -> Value:
        return _put_back(g[0], y[1], x, self.axis)


def _results(x: Tensor, axis: int, kept: int) -> tuple[Result, Result]:
    require(x.shape[axis] <= 2**30, "the axis is too long: the limit is 2**30 elements")
    shape = replaced(x.shape, axis, kept)
    return Result(shape, x.dtype), Result(shape, DType.I64)


def _put_back(g: Value, positions: Value, x: Value, axis: int) -> Value:
    return g.op.scatter_elements(g.op.full(0, shape=x.shape, dtype=x.dtype), positions, g, axis=axis)


def _reference(x: Array, axis: int, kept: int, descending: bool) -> tuple[Array, Array]:
    rows = np.moveaxis(x, axis, -1)
    if descending:
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(rows, kind="stable")
    positions = np.moveaxis(order[..., :kept], -1, axis)
    return np.take_along_axis(x, positions, axis), positions


def _lowered(build: NodeBuilder, x: Tensor, axis: int, kept: int, descending: bool) -> tuple[Tensor, Tensor]:
    """What is sorted is one integer for each element: its key, its position, and a float's sign.

    The position breaks ties. The sign is there to tell -0.0 from 0.0 again, whose keys are equal.
    """
    shape, length, dtype = replaced(x.shape, axis, kept), x.shape[axis], x.dtype
    if not math.prod(shape) or length == 1:
        return build.map(shape, dtype, x.at), build.fill(shape, DType.I64, 0)
    key_bits, sign_bits = 8 * dtype.itemsize, int(dtype.is_float)
    position_bits = highest(length - 1).bit_length()

    def directed(key: Expr) -> Expr:
        return ~key if descending else key

    element = x.at(axes(x.shape))
    tag = index_value(axes(x.shape)[axis], DType.U32)
    if dtype.is_float:
        # With a shift here, clang makes a funnel shift, which Oclgrind can't run.
        tag = tag * 2 | cast(to_bits(element, dtype) >= _sign_bit(dtype), DType.U32)
    tag_bits = position_bits + sign_bits
    entries = build.sort(x.shape, axis, kept, directed(_key(element, dtype)), key_bits, tag, tag_bits)

    def position(at: Indices) -> Expr:
        return cast(_field(entries.at(at), sign_bits, position_bits), DType.I64, wrap=True)

    def value(at: Indices) -> Expr:
        if key_bits == 64:
            return x.at(replaced(at, axis, lookup(position(at), length)))
        key = cast(_field(entries.at(at), tag_bits, key_bits), dtype.unsigned, wrap=True)
        return _from_key(directed(key), cast(entries.at(at) & 1, dtype.unsigned), dtype)

    return build.map(shape, dtype, value), build.map(shape, DType.I64, position)


def _key(value: Expr, dtype: DType) -> Expr:
    """An unsigned integer of the same size that is ordered as the values are."""
    if dtype.is_integer:
        return cast(value, dtype.unsigned, wrap=True) + -dtype.lowest
    bits, sign = to_bits(value, dtype), _sign_bit(dtype)
    magnitude, infinity = bits & sign - 1, int(np.array(np.inf, dtype.numpy).view(dtype.unsigned.numpy))
    signed = select(bits < sign, sign + magnitude, sign - magnitude)
    return select(magnitude > infinity, dtype.unsigned.highest, signed)


def _from_key(key: Expr, is_negative: Expr, dtype: DType) -> Expr:
    if dtype.is_integer:
        return cast(key - -dtype.lowest, dtype, wrap=True)
    sign = _sign_bit(dtype)
    return from_bits(select(key < sign, sign - key, key - sign) | is_negative * sign, dtype)


def _sign_bit(dtype: DType) -> int:
    return 1 << 8 * dtype.itemsize - 1


def _field(word: Expr, lowest: int, bits: int) -> Expr:
    return apply(Primitive.SHIFT_RIGHT, word, lowest) & (1 << bits) - 1
