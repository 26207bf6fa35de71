"""Branches and loops, which are decided and unrolled while the model is imported.

Each function gives no results if a node of its subgraph was refused.
"""

from collections.abc import Callable, Sequence

import onnx

from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.converters.context import NodeContext
from dynfuse.ops.rules import replaced, require
from dynfuse.tracing.values import Value

#: From a subgraph's inputs to its outputs, or to none.
Body = Callable[[Sequence[Value]], list[Value]]
OpenBody = Callable[[onnx.GraphProto], Body]


def _branch(node: NodeContext, open_body: OpenBody, condition: Value) -> list[Value]:
    return open_body(node["then_branch" if node.number(condition, "its condition") else "else_branch"])([])


def _loop(
    node: NodeContext,
    open_body: OpenBody,
    count: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
) -> list[Value]:
    """If data decides when it ends, all its trips are taken, and those after the end change nothing."""
    trace, body, carried = node.trace, open_body(node["body"]), list(initial)
    require(count or condition, "it has neither a trip count nor a condition, so it never ends")
    require(len(node["body"].output) > len(carried), "its body has too few outputs")
    most = node.number(count, "its trip count")
    is_short = most is not None and most <= node.MOST_STEPS
    may_run_on = is_short and not any(node.is_used[len(carried) :])
    true = trace.numbers(True, DType.BOOL)
    goes_on, rows = condition or true, list[list[Value]]()
    while most is None or len(rows) < most:
        is_decided = goes_on.content is not None or not may_run_on
        if is_decided and not node.number(goes_on, "its condition"):
            break
        node.require_unrolled(len(rows) + 1 if condition else most)
        if not (results := body([trace.numbers(len(rows)), trace.broadcast(true, goes_on.shape), *carried])):
            return []
        wanted, *following = results[: len(carried) + 1]
        if not is_decided:
            is_live = trace.reshape(goes_on, ())
            wanted = node.call("logical_and", is_live, wanted)
            following = [_kept(node, is_live, *pair) for pair in zip(following, carried, strict=True)]
        wanted, *left = _between_steps(node, [wanted, *following, *results[len(carried) + 1 :]])
        goes_on, carried = wanted if condition else true, left[: len(carried)]
        rows.append(left[len(carried) :])
    if rows or not any(node.is_used[len(carried) :]):
        return [*carried, *(trace.stack(column, 0) for column in zip(*rows, strict=True))]
    results = body([trace.numbers(0), true, *carried])
    return results and [*carried, *(_no_rows(node, each, 0) for each in results[len(carried) + 1 :])]


def _between_steps(node: NodeContext, results: Sequence[Value]) -> list[Value]:
    stored = {each: node.trace.between_steps(each) for each in dict.fromkeys(results)}
    return [stored[each] for each in results]


def _kept(node: NodeContext, is_live: Value, new: Value, old: Value) -> Value:
    require(type(new) is Value and new.shape == old.shape, "the shape of what it carries depends on the data")
    return node.call("where", is_live, new, old)


def _no_rows(node: NodeContext, row: Value, axis: int) -> Value:
    zero = node.trace.numbers(0, row.dtype)
    return node.trace.broadcast(zero, (*row.shape[:axis], 0, *row.shape[axis:]))


def _scan(node: NodeContext, open_body: OpenBody, *inputs: Value) -> list[Value]:
    body = open_body(node["body"])
    if node.version >= 9:
        return _scanned(node, body, inputs)
    # Before opset 9, everything has a batch axis.
    lengths, *batched = inputs
    require(lengths is None, "sequence_lens is not supported")
    node.require_unrolled(entries := node.fixed(batched[0].shape[0], "its batch"))
    rows = [_scanned(node, body, [node.trace.item(x, 0, entry) for x in batched]) for entry in range(entries)]
    return [node.trace.stack(column, 0) for column in zip(*rows, strict=True)] if all(rows) else []


def _scanned(node: NodeContext, body: Body, inputs: Sequence[Value]) -> list[Value]:
    trace, count = node.trace, node["num_scan_inputs"]
    require(0 < count <= len(inputs), f"num_scan_inputs is {count}, but it has {len(inputs)} inputs")
    states, scanned = list(inputs[:-count]), inputs[-count:]
    require(len(node["body"].output) >= max(len(states), 1), "its body has too few outputs")
    given = zip(scanned, node["scan_input_axes"] or [0] * count, strict=True)
    axes = [node.axis(x.rank, axis) for x, axis in given]
    backwards = node["scan_input_directions"] or node["directions"] or [0] * count
    lengths = {node.fixed(x.shape[axis], "its length") for x, axis in zip(scanned, axes, strict=True)}
    require(len(lengths) == 1, f"its inputs have different lengths: {sorted(lengths)}")
    node.require_unrolled(length := lengths.pop())

    def row(x: Value, axis: int, is_reversed: int, step: int) -> Value:
        if length:
            return trace.item(x, axis, length - 1 - step if is_reversed else step)
        return trace.broadcast(trace.numbers(0, x.dtype), replaced(x.shape, axis))

    rows = []
    # With no steps, one is traced for the shapes of its results.
    for step in range(length or 1):
        node.require_unrolled(length)
        items = (row(*each, step) for each in zip(scanned, axes, backwards, strict=True))
        if not (results := body([*states, *items])):
            return []
        results = _between_steps(node, results)
        rows.append(results[len(states) :])
        states = results[: len(states)] if length else states

    def stacked(column: Sequence[Value], axis: int, is_reversed: int) -> Value:
        axis = node.axis(column[0].rank + 1, axis)
        ordered = column[::-1] if is_reversed else column
        return trace.stack(ordered, axis) if length else _no_rows(node, column[0], axis)

    options = (node[f"scan_output_{name}"] or [0] * len(rows[0]) for name in ("axes", "directions"))
    return [*states, *(stacked(*each) for each in zip(zip(*rows, strict=True), *options, strict=True))]


CONTROL_FLOW: dict[str, Callable[..., list[Value]]] = {"If": _branch, "Loop": _loop, "Scan": _scan}
