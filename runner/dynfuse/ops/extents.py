"""Sizes"""

import numpy as np

from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, constant
from dynfuse.ir.index import Indices
from dynfuse.ops.base import Result, SingleMap
from dynfuse.ops.rules import resolve_axis


class Size(SingleMap):
    """The size of `x` along `axis`, as an i64 scalar."""

    name = "size"

    axis: int

    def infer(self, x: Tensor) -> Result:
        resolve_axis(self.axis, x.shape)
        return Result((), DType.I64)

    def reference(self, x: Array) -> Array:
        return np.array(x.shape[self.axis], np.int64)

    def element_at(self, at: Indices, x: Tensor) -> Expr:
        return constant(x.shape[self.axis], DType.I64)
