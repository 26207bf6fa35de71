"""Running totals

Each element is combined with all those before it along `axis`. With `reverse`, it is combined with all those
after it. With `exclusive`, the element itself is left out. The work is linear in the length of the axis.
Integers of fewer than 32 bits give i64.
"""

from typing import ClassVar

import numpy as np

from dynfuse.ir.bounded import highest
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor, cast
from dynfuse.ir.float_classes import reference_product
from dynfuse.ir.nodes import Combiner
from dynfuse.ops.along_axis import shifted
from dynfuse.ops.attributes import Integer
from dynfuse.ops.base import NUMBERS, Operator, Result
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.reductions import dtype_of_totals
from dynfuse.ops.rules import resolve_axis


class RunningTotal(Operator):
    accepts = NUMBERS

    combiner: ClassVar[Combiner]
    ufunc: ClassVar[np.ufunc]

    axis: Integer = -1
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: Tensor) -> Result:
        resolve_axis(self.axis, x.shape)
        return Result(x.shape, dtype_of_totals(x.dtype))

    def reference(self, x: Array) -> Array:
        step = -1 if self.reverse else 1
        rows = np.moveaxis(x, self.axis, 0)[::step]
        if self.exclusive:
            rows = np.concatenate([np.full_like(rows[:1], self.ufunc.identity), rows[:-1]])
        totals = self.ufunc.accumulate(rows, dtype=dtype_of_totals(DType(x.dtype.name)).numpy)
        return np.moveaxis(totals[::step], 0, self.axis)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        axis, dtype = resolve_axis(self.axis, x.shape), dtype_of_totals(x.dtype)
        terms = x if dtype is x.dtype else build.map(x.shape, dtype, lambda at: cast(x.at(at), dtype))
        return build.scan(self.combiner, terms, axis, self.exclusive, self.reverse)


class CumSum(RunningTotal):
    """The running sum."""

    name = "cumsum"
    combiner = Combiner.SUM
    ufunc = np.add

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        return op.cumsum(g, axis=self.axis, exclusive=self.exclusive, reverse=not self.reverse)


class CumProd(RunningTotal):
    """The running product. After a zero it stays zero, however large the factors are, if they are finite."""

    name = "cumprod"
    combiner = Combiner.PROD
    ufunc = np.multiply

    def reference(self, x: Array) -> Array:
        return reference_product(super().reference, x)

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value) -> Value:
        """The product of the elements before `i`, times `total[i] = g[i] + x[i + 1] * total[i + 1]`.

        Each round doubles the reach of the totals. Nothing is divided, so zeros need no care at any order.
        """
        axis, ahead = resolve_axis(self.axis, x.shape), -1 if self.reverse else 1
        x, g = x.to(x.dtype.computed), g.to(x.dtype.computed)
        total, links = shifted(g, axis, ahead) if self.exclusive else g, shifted(x, axis, ahead)
        for level in range(highest(x.shape[axis] - 1).bit_length()):
            total = total + links * shifted(total, axis, ahead << level)
            links = links * shifted(links, axis, ahead << level)
        return op.cumprod(x, axis=axis, exclusive=True, reverse=self.reverse) * total
