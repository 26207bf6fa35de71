"""Finds the attention masks that hide nothing, which transformers gives an encoder while it is traced."""

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Scalar
from dynfuse.tracing.folding import evaluated
from dynfuse.tracing.values import Value

_REARRANGING = ("broadcast", "reshape", "transpose", "slice", "tile")


def needed_mask(mask: Value | None) -> Value | None:
    return None if mask is None or _only_element(mask) == (1 if mask.dtype is DType.BOOL else 0) else mask


def _only_element(value: Value) -> Scalar | None:
    """The number that all its elements are, if that is known without the model's inputs and weights."""
    if call := value.call:
        if call.operator in _REARRANGING:
            return _only_element(call.inputs[0])
        if call.operator == "pad" and _only_element(call.inputs[0]) == (fill := call.attributes.get("value")):
            return fill
        if call.operator == "where" and (condition := _only_element(call.inputs[0])) is not None:
            return _only_element(call.inputs[1 if condition else 2])
        if call.operator == "ge" and call.inputs[1].scalar == 0 and _are_positions(call.inputs[0]):
            return True
    content = evaluated(value)
    return (
        content.item(0)
        if content is not None and content.size and (content == content.flat[0]).all()
        else None
    )


def _are_positions(value: Value) -> bool:
    """Whether it counts up from 0, however far."""
    if not (call := value.call):
        return False
    if call.operator in _REARRANGING or (call.operator == "add" and call.inputs[1].scalar == 0):
        return _are_positions(call.inputs[0])
    return call.operator == "arange" and (call.attributes.get("start"), call.attributes.get("step")) == (0, 1)
