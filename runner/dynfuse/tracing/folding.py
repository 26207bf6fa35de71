"""Computes calls on small constants while a model is imported. That is what removes its shape arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dynfuse.ir.dtypes import Array, DType
from dynfuse.ops import Operator, as_tuple
from dynfuse.ops.base import Result
from dynfuse.ops.sources import Cast
from dynfuse.tracing import symbols
from dynfuse.tracing.values import Value

#: Elements. Work on larger constants stays in the spec, and runs in the prepare stage.
LARGEST_FOLDED = 64

#: Their references work on arrays of objects.
_REARRANGING = ("reshape", "transpose", "broadcast", "concat", "split", "slice", "tile", "gather")


def fold(operator: Operator, inputs: Sequence[Value], results: Sequence[Result]) -> list[Array] | None:
    """The elements of each result, or None if the call must stay."""
    arrays = [value.content for value in inputs if value.content is not None]
    sizes = [*(array.size for array in arrays), *(math.prod(result.shape) for result in results)]
    if len(arrays) < len(inputs) or max(sizes) > LARGEST_FOLDED:
        return None
    if all(value.is_numeric for value in inputs):
        widened = [array if array.dtype.kind in "iub" else array.astype(np.float64) for array in arrays]
        with np.errstate(all="ignore"):
            folded = as_tuple(operator.reference(*widened))
            return [
                np.asarray(x).astype(result.dtype.numpy) for x, result in zip(folded, results, strict=True)
            ]
    if operator.name in _REARRANGING and (operator.name != "gather" or inputs[1].is_numeric):
        folded = as_tuple(operator.reference(*arrays))
        return [as_content(x, result.dtype) for x, result in zip(folded, results, strict=True)]
    if operator.name in ("sum", "prod"):
        given: Any = operator
        exact = (np.sum if operator.name == "sum" else np.prod)(
            arrays[0], given.axis, keepdims=given.keepdims
        )
    elif function := _symbolic_function(operator, inputs[0].dtype):
        exact = np.frompyfunc(function, len(arrays), 1)(*(array.astype(object) for array in arrays))
    else:
        return None
    dtype = results[0].dtype
    return [as_content(np.frompyfunc(lambda number: symbols.converted(number, dtype), 1, 1)(exact), dtype)]


def as_content(numbers: Any, dtype: DType) -> Array:
    """An array of `dtype`, unless some of the numbers are symbolic."""
    objects = np.array(numbers, dtype=object)
    return objects if symbols.is_symbolic(list(objects.flat)) else objects.astype(dtype.computed.numpy)


def _symbolic_function(operator: Operator, source: DType) -> Callable[..., Any] | None:
    if not isinstance(operator, Cast):
        return symbols.ARITHMETIC.get(operator.name)
    if operator.to is DType.BOOL:
        return lambda number: symbols.where(symbols.equal(number, 0), False, True)
    if source is DType.BOOL:
        return lambda flag: symbols.where(flag, 1, 0)
    return lambda number: number
