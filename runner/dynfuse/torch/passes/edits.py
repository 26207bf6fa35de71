"""What the edits of a traced graph share."""

from typing import Any

from torch import fx
from torch._dispatch.python import enable_python_dispatcher


def inserted(before: fx.Node, target: Any, *arguments: Any, **named: Any) -> fx.Node:
    """With the example of its result that tracing would have given it."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, named)
    examples: Any = fx.map_arg((arguments, named), lambda each: each.meta["val"])
    with enable_python_dispatcher():
        node.meta["val"] = target(*examples[0], **examples[1])
    return node


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """All those of an ATen operator, with the defaults."""
    target: Any = node.target
    declared = {each.name: each.default_value for each in target._schema.arguments}
    return declared | dict(zip(declared, node.args, strict=False)) | dict(node.kwargs)
