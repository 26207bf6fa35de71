"""Sequences inside a model, as exporters write for a list of tensors."""

from collections.abc import Sequence

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.model_trace import TensorSequence
from dynfuse.ops.rules import replaced, require
from dynfuse.tracing.values import Value


def _sequence(items: Sequence[Value]) -> TensorSequence:
    return TensorSequence(-1, (), DType.BOOL, items=items)


def _position(node: NodeContext, given: Value | None, length: int, last: int) -> int:
    """From the front; by default, `last`."""
    position: int = node.number(given, "its position") if given else last
    require(-length <= position <= last, f"position {position} is out of range for {length} tensors")
    return position + length if position < 0 else position


def _at(node: NodeContext, sequence: TensorSequence, position: Value) -> Value:
    return sequence.items[_position(node, position, len(sequence.items), len(sequence.items) - 1)]


def _insert(node: NodeContext, sequence: TensorSequence, x: Value, position: Value | None = None) -> Value:
    at = _position(node, position, len(sequence.items), len(sequence.items))
    return _sequence((*sequence.items[:at], x, *sequence.items[at:]))


def _erase(node: NodeContext, sequence: TensorSequence, position: Value | None = None) -> Value:
    at = _position(node, position, len(sequence.items), len(sequence.items) - 1)
    return _sequence(replaced(sequence.items, at))


def _split(node: NodeContext, x: Value, given: Value | None = None) -> Value:
    axis = node.axis(x.rank)
    if given and given.rank:
        return _sequence(node.trace.results("split", x, sizes=node.sizes(given, "its sizes"), axis=axis))
    length, part = node.fixed(x.shape[axis], "its length"), node.number(given, "its size") if given else 1
    require(part > 0, f"its size must be positive, but is {part}")
    node.require_unrolled(length // part)
    if not (given or node["keepdims"]):
        return _sequence([node.trace.item(x, axis, index) for index in range(length)])
    return _sequence([node.trace.cut(x, axis, start, start + part) for start in range(0, length, part)])


def _concat(node: NodeContext, sequence: TensorSequence) -> Value:
    require(sequence.items, "its sequence is empty")
    axis = node.axis(sequence.items[0].rank + bool(node["new_axis"]))
    return (node.trace.stack if node["new_axis"] else node.trace.join)(sequence.items, axis)


CONVERTERS: Converters = {
    "ConcatFromSequence": _concat,
    "SequenceAt": _at,
    "SequenceConstruct": lambda node, *items: _sequence(items),
    "SequenceEmpty": lambda node: _sequence(()),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda node, sequence: node.trace.numbers(len(sequence.items)),
    "SplitToSequence": _split,
}
