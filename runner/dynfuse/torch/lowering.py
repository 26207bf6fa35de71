"""From the nodes of an ATen graph to calls of operators on a trace."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from pydantic import ValidationError
from torch import fx
from torch.utils._pytree import tree_leaves

from dynfuse.errors import SpecError
from dynfuse.ops.rules import require
from dynfuse.torch.arrays import to_numpy
from dynfuse.torch.converters import find_converter
from dynfuse.torch.converters.context import NodeContext
from dynfuse.torch.converters.float8 import refuse_arithmetic
from dynfuse.torch.passes.rounding import IS_ROUNDED
from dynfuse.torch.sizes import calculated
from dynfuse.torch.tensors import hint, hinted_shape, operator_name, read_dtype
from dynfuse.tracing.trace import Trace
from dynfuse.tracing.values import Value

_signature = cache(inspect.signature)


class UnsupportedError(SpecError):
    def __init__(self, node: fx.Node, reason: str) -> None:
        self.operator = operator_name(node)
        super().__init__(f"dynfuse cannot run {self.operator}: {reason}")


def lower(
    trace: Trace,
    nodes: Iterable[fx.Node],
    given: Mapping[fx.Node, Any],
    stored: Callable[[fx.Node, Any], Any] = lambda _, value: value,
) -> dict[fx.Node, Any]:
    """Each node's `Value`, list of them, or number. `given` has those of the nodes that they read.

    `stored` may give a node's readers another value in place of its own.
    """
    values = dict(given)
    for node in nodes:
        try:
            if node.op in ("call_function", "get_attr"):
                values[node] = value = _converted(NodeContext(trace, node, values))
                if node.meta.get(IS_ROUNDED) and not value.operands("cast"):
                    values[node] = trace.call("cast", value, to=value.dtype)
                values[node] = stored(node, values[node])
        except SpecError as error:
            raise UnsupportedError(node, error.cause) from None
        except ValidationError as error:
            first = error.errors()[0]
            raise UnsupportedError(node, f"{first['loc'][0]} cannot be {first['input']}") from None
    return values


def rehearse(node: fx.Node) -> None:
    """Lower one node by itself, for the sizes of the traced call. Raises `UnsupportedError`."""
    trace = Trace()

    def stand_in(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return hint(example)
        require(example.layout is torch.strided and not example.is_meta, "a tensor is sparse or has no data")
        return trace.value(hinted_shape(example), read_dtype(example.dtype))

    try:
        given = {source: stand_in(source.meta.get("val")) for source in node.all_input_nodes}
        wanted = [stand_in(each) for each in tree_leaves(node.meta.get("val"))]
    except SpecError as error:
        raise UnsupportedError(node, error.cause) from None
    for got, expected in zip(tree_leaves(lower(trace, [node], given)[node]), wanted, strict=False):
        if isinstance(got, Value) and got.shape != expected.shape:
            raise UnsupportedError(node, f"it would give the shape {got.shape}, not {expected.shape}")


def is_arithmetic(node: fx.Node) -> bool:
    """Whether it is a Python function of sizes and other numbers."""
    examples = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    numbers = int | float | torch.SymInt | torch.SymFloat | torch.SymBool
    return node.op == "call_function" and all(isinstance(example, numbers) for example in examples)


def _converted(context: NodeContext) -> Any:
    node, trace = context.node, context.trace
    target: Any = node.target
    if node.op == "get_attr":
        constant = operator.attrgetter(target)(node.graph.owning_module)
        require(isinstance(constant, torch.Tensor), "it is not a tensor")
        return trace.constant(to_numpy(constant), read_dtype(constant.dtype))
    arguments: Any
    arguments, named = fx.map_arg((node.args, node.kwargs), context.values.__getitem__)
    if target is operator.getitem:
        return target(*arguments)
    if is_arithmetic(node):
        return calculated(target, *arguments, **named)
    converter = find_converter(target)
    if converter is None:
        raise SpecError("it has no such operator")
    refuse_arithmetic(node)
    require(
        not any(isinstance(each, complex) for each in tree_leaves((arguments, named))), "a number is complex"
    )
    try:
        _signature(converter).bind(context, *arguments, **named)
    except TypeError:
        raise SpecError(f"it lacks the form {target}") from None
    results, examples = converter(context, *arguments, **named), node.meta["val"]
    if not isinstance(examples, list | tuple):
        return _as_expected(trace, results, examples)
    for place in range(len(examples)):
        is_given = place < len(results) and results[place] is not None
        require(is_given or not context.is_used(place), f"it lacks result {place}, which gradients need")
    return [
        _as_expected(trace, *pair)
        for pair in zip([*results, *[None] * len(examples)], examples, strict=False)
    ]


def _as_expected(trace: Trace, result: Any, example: Any) -> Any:
    if example is None or not isinstance(result, Value):  # A gradient that is not wanted has no example.
        return None if example is None else result
    return trace.cast(result, read_dtype(example.dtype))
