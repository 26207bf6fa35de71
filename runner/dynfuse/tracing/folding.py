"""Computes calls on small constants while they are traced. That is what removes shape arithmetic."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dynfuse.ir.bounded import Bounded
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.sizes import Scalar, compute, equal, is_symbolic, where
from dynfuse.ops import OPERATORS, Operator, as_tuple
from dynfuse.ops.base import Result
from dynfuse.spec.language.constant_expressions import apply
from dynfuse.tracing.values import Value

#: Elements. Work on larger constants stays in the spec, and runs in the prepare stage.
LARGEST_FOLDED = 64
#: Enough for the tests of positions that a mask is a broadcast of.
_LARGEST_EVALUATED = 1 << 18

#: Their references work on arrays of objects.
_REARRANGING = ("reshape", "transpose", "broadcast", "concat", "split", "slice", "tile", "gather")
_COUNTING = ("arange", "add", "mul", "cast", "reshape")


def calculate(function: str, *numbers: Scalar) -> Any:
    """One of the functions that a spec computes on numbers."""
    return compute(function, *numbers, plain=lambda *_: apply(function, numbers))


_SAME_NAME = "add sub mul div mod pow neg abs sqrt reciprocal floor ceil round minimum maximum eq lt le"
#: The elementwise operators that fold on symbolic numbers. A cast's work is the conversion that ends each.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: partial(calculate, name) for name in _SAME_NAME.split()},
    "cast": lambda a: a,
    "gt": lambda a, b: b < a,
    "ge": lambda a, b: b <= a,
    "trunc_div": lambda a, b: where(where(b < 0, a > 0, a < 0), -(-a // b), a // b),
    "fmod": lambda a, b: calculate("mod", abs(a), abs(b)) * where(a < 0, -1, 1),
    "where": where,
    "logical_not": lambda a: where(a, False, True),
    "logical_and": lambda a, b: where(a, b, False),
    "logical_or": lambda a, b: where(a, True, b),
}


def fold(operator: Operator, inputs: Sequence[Value], results: Sequence[Result]) -> list[Array] | None:
    """The elements of each result, or None if the call must stay."""
    arrays = [value.content for value in inputs if value.content is not None]
    if len(arrays) < len(inputs) or is_symbolic([*vars(operator).values()]):
        return None
    if max([*(x.size for x in arrays), *(math.prod(result.shape) for result in results)]) > LARGEST_FOLDED:
        return None
    if all(value.is_numeric for value in inputs):
        return computed(operator, arrays, [result.dtype for result in results])
    if any(isinstance(value.scalar, Bounded) for value in inputs):
        return None  # A kernel can compare or round a run-time size without narrowing its range.
    if operator.name in _REARRANGING and (operator.name != "gather" or inputs[1].is_numeric):
        folded = as_tuple(operator.reference(*arrays))
        return [as_content(x, result.dtype) for x, result in zip(folded, results, strict=True)]
    if operator.name in ("sum", "prod"):
        given: Any = operator
        exact = getattr(np, operator.name)(arrays[0], given.axis, keepdims=given.keepdims)
    elif function := _ARITHMETIC.get(operator.name):
        exact = np.frompyfunc(function, len(arrays), 1)(*(array.astype(object) for array in arrays))
    else:
        return None
    dtype = results[0].dtype
    if dtype is not DType.BOOL:
        exact = np.frompyfunc(partial(calculate, dtype.value), 1, 1)(exact)
    elif operator.name == "cast":
        exact = np.frompyfunc(lambda number: where(equal(number, 0), False, True), 1, 1)(exact)
    return [as_content(exact, dtype)]


def computed(operator: Operator, arrays: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
    widened = [array if array.dtype.kind in "iub" else array.astype(np.float64) for array in arrays]
    with np.errstate(all="ignore"):
        results = as_tuple(operator.reference(*widened))
        return [np.asarray(x).astype(dtype.numpy) for x, dtype in zip(results, dtypes, strict=True)]


def counted(value: Value) -> Array | None:
    """The elements of a value that is arithmetic on ranges and numbers, however many they are."""
    arrays: dict[Value, Array] = {}
    for each in sorted(value.needed(), key=lambda each: each.number):
        if each.content is not None and each.is_numeric:
            arrays[each] = each.content
        elif (
            (call := each.call)
            and call.operator in _COUNTING
            and not is_symbolic([*call.attributes.values()])
        ):
            operator = OPERATORS[call.operator](**call.attributes)
            (arrays[each],) = computed(operator, [arrays[source] for source in call.inputs], [each.dtype])
        else:
            return None
    return arrays[value]


def _has_symbols(value: Value) -> bool:
    return is_symbolic([value.shape, value.scalar, *(value.call.attributes.values() if value.call else ())])


def evaluated(value: Value) -> Array | None:
    """The elements of a value that depends on no input and no symbolic size, unless they are many."""
    needed = sorted(value.needed(), key=lambda each: each.number)
    if any(map(_has_symbols, needed)):
        return None
    if value.inputs_behind() or any(math.prod(each.shape) > _LARGEST_EVALUATED for each in needed):
        return None
    contents = {each: each.content for each in needed if each.content is not None}
    for each in needed:
        if each not in contents and (call := each.call):
            operator, arrays = OPERATORS[call.operator](**call.attributes), [contents[x] for x in call.inputs]
            results = computed(operator, arrays, [result.dtype for result in call.results])
            contents |= zip(call.results, results, strict=True)
    return contents[value]


def as_content(numbers: Any, dtype: DType) -> Array:
    """An array of `dtype`, unless some of the numbers are symbolic."""
    if isinstance(numbers, Bounded):  # NumPy would ask for its value.
        return np.fromiter([numbers], object).reshape(())
    objects = np.array(numbers, dtype=object)
    return objects if is_symbolic(list(objects.flat)) else objects.astype(dtype.computed.numpy)
