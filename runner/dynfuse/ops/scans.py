"""Running totals

Each element is combined with all before it along `axis`, or with `reverse`, all after it. With `exclusive`,
the element itself is left out. The work is linear in the length of the axis.
"""

from typing import ClassVar

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.ir.nodes import Combiner
from dynfuse.ops.attributes import Integer
from dynfuse.ops.base import NUMBERS, Operator, Result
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
        return Result(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        step = -1 if self.reverse else 1
        rows = np.moveaxis(x, self.axis, 0)[::step]
        if self.exclusive:
            rows = np.concatenate([np.full_like(rows[:1], self.ufunc.identity), rows[:-1]])
        return np.moveaxis(self.ufunc.accumulate(rows, dtype=x.dtype)[::step], 0, self.axis)

    def lower(self, build: NodeBuilder, x: Tensor) -> Tensor:
        axis = resolve_axis(self.axis, x.shape)
        return build.scan(self.combiner, x, axis, self.exclusive, self.reverse)


class CumSum(RunningTotal):
    """The running sum."""

    name = "cumsum"
    combiner = Combiner.SUM
    ufunc = np.add


class CumProd(RunningTotal):
    """The running product."""

    name = "cumprod"
    combiner = Combiner.PROD
    ufunc = np.multiply
