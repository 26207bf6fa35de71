"""Running totals

Each element is combined with all before it along `axis`, or with `reverse`, all after it. With `exclusive`,
the element itself is left out. The work is linear in the length of the axis.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Expr, Tensor, non_negative, select, within
from dynfuse.ir.index import Indices
from dynfuse.ir.nodes import Combiner
from dynfuse.ops.attributes import Integer
from dynfuse.ops.base import NUMBERS, Operator, Result
from dynfuse.ops.rules import replaced, resolve_axis

#: An element sums its own block directly, and takes the earlier blocks from a scan of their totals.
_BLOCK = 32


class Scan(Operator):
    accepts = NUMBERS

    combiner: ClassVar[Combiner]
    ufunc: ClassVar[np.ufunc]

    axis: Integer = -1
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: Tensor) -> Result:
        resolve_axis(self.axis, x.shape)
        return Result(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        step = -1 if self.reverse else 1
        rows = np.moveaxis(x, self.axis, 0)[::step]
        if self.exclusive:
            rows = np.concatenate([np.full_like(rows[:1], self.ufunc.identity), rows[:-1]])
        return np.moveaxis(self.ufunc.accumulate(rows, dtype=x.dtype)[::step], 0, self.axis)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        axis = resolve_axis(self.axis, x.shape)

        def directed(at: Indices) -> Indices:
            return replaced(at, axis, x.shape[axis] - 1 - at[axis]) if self.reverse else at

        levels = [build.map(x.shape, x.dtype, lambda at: x.at(directed(at)))]
        while levels[-1].shape[axis] > _BLOCK:
            levels.append(self._block_totals(build, levels[-1], axis))
        running = None
        for level in reversed(levels):
            is_exclusive = self.exclusive or level is not levels[0]
            running = self._running(build, level, axis, is_exclusive, running)
        return build.map(x.shape, x.dtype, lambda at: running(directed(at)))  # type: ignore[misc]

    def _block_totals(self, build: NodeBuilder, x: Tensor, axis: int) -> Tensor:
        def body(at: Indices, step: Indices) -> Expr:
            source = replaced(at, axis, at[axis] * _BLOCK + step[0])
            return x.padded_at(source, self.combiner.identity(x.dtype))

        shape = replaced(x.shape, axis, -(-x.shape[axis] // _BLOCK))
        return build.reduce(self.combiner, shape, (_BLOCK,), x.dtype.computed, body)

    def _running(
        self,
        build: NodeBuilder,
        x: Tensor,
        axis: int,
        is_exclusive: bool,
        earlier_blocks: Callable[[Indices], Expr] | None,
    ) -> Callable[[Indices], Expr]:
        def body(at: Indices, step: Indices) -> Expr:
            source = replaced(at, axis, at[axis] // _BLOCK * _BLOCK + step[0])
            counts = non_negative(at[axis] % _BLOCK - step[0] - int(is_exclusive)) & within(source, x.shape)
            return select(counts, x.at(source, counts), self.combiner.identity(x.dtype))

        own = build.reduce(self.combiner, x.shape, (min(x.shape[axis], _BLOCK),), x.dtype.computed, body)
        if earlier_blocks is None:
            return own.at
        return build.map(
            own.shape,
            own.dtype,
            lambda at: self.combiner.combine(
                earlier_blocks(replaced(at, axis, at[axis] // _BLOCK)), own.at(at)
            ),
        ).at


class CumSum(Scan):
    """The running sum."""

    name = "cumsum"
    combiner = Combiner.SUM
    ufunc = np.add


class CumProd(Scan):
    """The running product."""

    name = "cumprod"
    combiner = Combiner.PROD
    ufunc = np.multiply
