"""Finds the attention masks that hide nothing, which transformers gives an encoder while it is traced."""

import math

from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.sizes import Scalar, is_symbolic
from dynfuse.ops import OPERATORS
from dynfuse.tracing.folding import computed
from dynfuse.tracing.values import Value

#: Elements. Such a mask is a broadcast of a few positions' tests.
_LARGEST_EVALUATED = 1 << 18
_REARRANGING = ("broadcast", "reshape", "transpose", "slice", "tile")


def hides_nothing(mask: Value) -> bool:
    return _only_element(mask) == (1 if mask.dtype is DType.BOOL else 0)


def _only_element(value: Value) -> Scalar | None:
    """The number that all its elements are, if that is known without the model's inputs and weights."""
    if call := value.call:
        if call.operator in _REARRANGING:
            return _only_element(call.inputs[0])
        if call.operator == "pad" and _only_element(call.inputs[0]) == (fill := call.attributes.get("value")):
            return fill
        if call.operator == "where" and (condition := _only_element(call.inputs[0])) is not None:
            return _only_element(call.inputs[1 if condition else 2])
    content = _evaluated(value)
    return (
        content.item(0)
        if content is not None and content.size and (content == content.flat[0]).all()
        else None
    )


def _has_run_time_sizes(value: Value) -> bool:
    return is_symbolic([value.shape, value.scalar, *(value.call.attributes.values() if value.call else ())])


def _evaluated(value: Value) -> Array | None:
    needed = sorted(value.needed(), key=lambda each: each.number)
    if any(map(_has_run_time_sizes, needed)):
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
