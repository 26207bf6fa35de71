"""Matrix products

Products of f16 and bf16 are summed in f32.
"""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np

from dynfuse.ir.builder import NodeBuilder, OperandBody
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, checked, lookup, select
from dynfuse.ir.index import Index, Indices, as_index, flatten, unflatten
from dynfuse.ir.nodes import axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import agree, may
from dynfuse.ops.attributes import Finite
from dynfuse.ops.base import FLOATS, INTEGERS, NUMBERS, DTypeClass, Operator, Result
from dynfuse.ops.einsum import Einsum
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.gathers import in_range, out_of_range, position_of
from dynfuse.ops.grouped_products import sorted_into_tiles, tile_height
from dynfuse.ops.rules import broadcast_shape, require, require_broadcast, require_rank, require_shape


class MatrixStack:
    """An operand seen as `batch` matrices, each with a summed axis and a free one, which a vector lacks."""

    def __init__(self, tensor: Tensor, sums_last: bool) -> None:
        require(tensor.shape, "a matrix product cannot take a scalar; use mul")
        self._tensor, self._step = tensor, 1 if sums_last else -1
        self.batch = tensor.shape[:-2]
        *free, self.k = tensor.shape[-2:][:: self._step]
        self.free: Shape = tuple(free)

    def at(self, outer: Indices, k: Index) -> Expr:
        """`outer` indexes a batch that this one broadcasts to, then the free axis."""
        split = len(outer) - len(self.free)
        return self._tensor.broadcast_at((*outer[:split], *(*outer[split:], k)[:: self._step]))


class Matmul(Operator):
    """`a @ b`, as in NumPy. Leading axes are batches, which broadcast. Either operand may be a vector.

    `transpose_a` and `transpose_b` first swap an operand's last two axes.
    """

    name = "matmul"
    operands = ("a", "b")
    accepts = NUMBERS

    transpose_a: bool = False
    transpose_b: bool = False

    def _stacks(self, a: Tensor, b: Tensor) -> tuple[MatrixStack, MatrixStack]:
        return MatrixStack(a, sums_last=not self.transpose_a), MatrixStack(b, sums_last=self.transpose_b)

    def infer(self, a: Tensor, b: Tensor) -> Result:
        left, right = self._stacks(a, b)
        cause = f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}"
        require(agree(left.k, right.k), f"{cause}: the inner sizes are {left.k} and {right.k}")
        batch = broadcast_shape([left.batch, right.batch], "batch shapes")
        return Result(batch + left.free + right.free, a.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        a = a.mT if self.transpose_a and a.ndim > 1 else a
        b = b.mT if self.transpose_b and b.ndim > 1 else b
        return np.asarray(a @ b)

    def lower(
        self,
        build: NodeBuilder,
        a: Tensor,
        b: Tensor,
        finish: Callable[[Expr, Indices], Expr] = lambda total, _: total,
    ) -> Tensor:
        """`finish` turns a sum into the result's element."""
        left, right = self._stacks(a, b)
        shape = self.infer(a, b).shape
        end = len(shape) - len(right.free)

        def outer_product(at: Indices) -> Expr:
            right_at, k = (*at[: end - len(left.free)], *at[end:]), as_index(0)
            return finish(apply(Primitive.FMA, left.at(at[:end], k), right.at(right_at, k), 0), at)

        if left.k == 1:  # As a map it fuses with its readers, in whatever order they take it.
            return build.map(shape, a.dtype, outer_product)

        # Against one matrix, a batch is just more rows, which fill the tiles better.
        start = 0 if math.prod(right.batch) == 1 else end - len(left.free)
        batch, rows, columns = shape[:start], shape[start:end], shape[end:]

        def right_at(matrix: Index, column: Index, k: Index) -> Expr:
            return right.at(unflatten(matrix, batch or right.batch) + unflatten(column, columns), k)

        sums = build.contract(
            (math.prod(batch), math.prod(rows), math.prod(columns)),
            left.k,
            a.dtype,
            lambda matrix, row, k: left.at(unflatten(matrix, batch) + unflatten(row, rows), k),
            right_at,
        )

        def body(at: Indices) -> Expr:
            total = sums.at(
                [flatten(at[:start], batch), flatten(at[start:end], rows), flatten(at[end:], columns)]
            )
            return finish(total, at)

        return build.map(shape, a.dtype, body)

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value) -> tuple[Value, ...]:
        # As an einsum, a batch that an operand lacks is summed within the product.
        rows, columns = "m" * (len(a.shape) > 1), "n" * (len(b.shape) > 1)
        left = f"k{rows}" if self.transpose_a else f"{rows}k"
        right = f"{columns}k" if self.transpose_b else f"k{columns}"
        return Einsum(equation=f"...{left},...{right}->...{rows}{columns}").gradient(op, g, y, a, b)


class Linear(Operator):
    """`x @ transpose(w) + bias`, where `x` is `[..., in]`, `w` is `[out, in]` and `bias` is `[out]`."""

    name = "linear"
    operands = ("x", "w", "bias?")
    accepts = NUMBERS

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Result:
        require_rank(w, "w", 2, "[out, in]")
        cause = f"x, shaped {list(x.shape)}, must end in {w.shape[1]}, as w is [out, in] = {list(w.shape)}"
        require(agree(x.shape[-1:], w.shape[1:]), cause)
        require_shape(bias, "bias", w.shape[:1])
        return Result(x.shape[:-1] + w.shape[:1], x.dtype)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        product = x @ w.T  # Unlike np.dot, it doesn't skip a lone zero, which would hide NaN.
        return product if bias is None else product + bias

    def lower(self, build: NodeBuilder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return Matmul(transpose_b=True).lower(
            build, x, w, lambda total, at: total if bias is None else total + bias.at(at[-1:])
        )

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, w: Value, *bias: Value) -> Gradients:
        return *Matmul(transpose_b=True).gradient(op, g, y, x, w), g


class GatherLinear(Operator):
    """`linear(x[i], w[indices[i]])` for each position `i` of `indices`, as in a mixture of experts.

    `w` is `[matrices, out, in]`, and `x` is `[..., in]`, whose leading axes broadcast to those of `indices`.
    The result has the shape of `indices`, followed by `out`. So if `chosen` is `[tokens, k]`, then
    `gather_linear(x[:, None], w, chosen)` multiplies each token by its own `k` matrices.

    Only the chosen matrices are read. Many rows are first sorted by their indices, once for all the products
    that have those, so that rows with the same matrix are multiplied together. A row's result does not depend
    on the other rows. Indices are treated as in [`gather`](#gather). The gradient of `w` costs as much as if
    every row had chosen every matrix.
    """

    name = "gather_linear"
    operands = ("x", "w", "indices")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {"indices": INTEGERS}

    def infer(self, x: Tensor, w: Tensor, indices: Tensor) -> Result:
        require_rank(w, "w", 3, "[matrices, out, in]")
        shapes = f"x, shaped {list(x.shape)}, must end in {w.shape[2]}"
        require(agree(x.shape[-1:], w.shape[2:]), f"{shapes}, as w is [matrices, out, in] = {list(w.shape)}")
        require_broadcast(x, "x", indices.shape + w.shape[2:])
        require(may(indices.size <= 2**24), "there are too many indices: the limit is 2**24")
        return Result(indices.shape + w.shape[1:2], x.dtype)

    def reference(self, x: Array, w: Array, indices: Array) -> Array:
        result = np.zeros(indices.shape + w.shape[1:2], x.dtype)
        rows, chosen = np.broadcast_to(x, indices.shape + w.shape[2:]), in_range(indices, len(w))
        for matrix in np.unique(chosen):
            result[chosen == matrix] = rows[chosen == matrix] @ w[matrix].T
        return result

    def lower(self, build: NodeBuilder, x: Tensor, w: Tensor, indices: Tensor) -> Tensor:
        (matrices, columns, k), count = w.shape, indices.size
        shape = (*indices.shape, columns)

        def position(at: Indices) -> Expr:
            value, fault = position_of(indices.at(unflatten(at[0], indices.shape)), matrices)
            return checked(cast(select(fault, 0, value), DType.I32), fault, out_of_range(matrices))

        chosen = build.once((self, indices, matrices), lambda: build.map((count,), DType.I32, position))
        build.materialized.add(chosen)
        if not count * w.size:
            return build.fill(shape, x.dtype, 0)

        def x_at(row: Index, summed: Index) -> Expr:
            return x.broadcast_at((*unflatten(row, indices.shape), summed))

        def w_of(choices: Tensor) -> OperandBody:
            return lambda batch, n, summed: w.at([lookup(choices.at([batch]), matrices), n, summed])

        height = tile_height(count, matrices, build.has_tensor_cores and x.dtype.is_half)
        if height == 1:
            sums = build.contract(
                (count, 1, columns), k, x.dtype, lambda row, _, summed: x_at(row, summed), w_of(chosen)
            )
            return build.map(shape, x.dtype, lambda at: sums.at([flatten(at[:-1], shape[:-1]), 0, at[-1]]))

        tiles = build.once((chosen, height), lambda: sorted_into_tiles(build, chosen, matrices, height))
        sums = build.contract(
            (tiles.rows.size, height, columns),
            k,
            x.dtype,
            lambda tile, row, summed: x_at(lookup(tiles.members.at([tile, row]), count), summed),
            w_of(tiles.matrices),
            tiles.rows.at(axes(tiles.rows.shape)),
        )
        rounded = build.map(
            (tiles.members.size, columns),
            x.dtype,
            lambda at: sums.at([*unflatten(at[0], tiles.members.shape), at[1]]),
        )

        def in_order(at: Indices) -> Expr:
            slot = tiles.slots.at([flatten(at[:-1], indices.shape)])
            return rounded.at([lookup(slot, tiles.members.size), at[-1]])

        return build.map(shape, x.dtype, in_order)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, w: Value, indices: Value) -> Gradients:
        (matrices, _, k), count = w.shape, math.prod(indices.shape)
        chosen = op.mod(op.cast(indices, to=DType.I64).reshaped((count, 1)), matrices)
        is_chosen = op.eq(chosen, op.arange(stop=matrices).reshaped((matrices, 1, 1)))

        def by_matrix(rows: Value) -> Value:
            return op.where(is_chosen, rows.reshaped((count, rows.shape[-1])), 0)

        rows = op.broadcast(x, shape=(*indices.shape, k))
        return (
            op.apply(self, g, op.transpose(w, perm=(0, 2, 1)), indices),
            op.matmul(by_matrix(g), by_matrix(rows), transpose_a=True),
        )


class Gemm(Operator):
    """`alpha * (a @ b) + beta * c`, for matrices `a` and `b`. `c` broadcasts to the result."""

    name = "gemm"
    operands = ("a", "b", "c?")
    accepts = FLOATS

    alpha: Finite = 1
    beta: Finite = 1
    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def _product(self) -> Matmul:
        return Matmul(transpose_a=self.transpose_a, transpose_b=self.transpose_b)

    def infer(self, a: Tensor, b: Tensor, c: Tensor | None = None) -> Result:
        for role, tensor in (("a", a), ("b", b)):
            require_rank(tensor, role, 2, "as a matrix")
        result = self._product.infer(a, b)
        require_broadcast(c, "c", result.shape)
        return result

    def reference(self, a: Array, b: Array, c: Array | None = None) -> Array:
        product = self.alpha * self._product.reference(a, b)
        return product if c is None else product + self.beta * c

    def lower(self, build: NodeBuilder, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        def finish(total: Expr, at: Indices) -> Expr:
            return total * self.alpha if c is None else total * self.alpha + c.broadcast_at(at) * self.beta

        return self._product.lower(build, a, b, finish)

    def gradient(self, op: Formulas, g: Value, y: Value, a: Value, b: Value, *c: Value) -> Gradients:
        da, db = self._product.gradient(op, g, y, a, b)
        return da * self.alpha, db * self.alpha, g * self.beta
