"""When a call can do without AOTAutograd's wrappers, which take the host as long as the rest of dynfuse."""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor


def needs_prologue(captured: fx.Graph) -> bool:
    """Before a call of Dynamo's graph, they unpack subclasses and lists, and turn off autocast and autograd.

    Dynamo guards all that this depends on.
    """
    inputs, results = captured.find_nodes(op="placeholder"), captured.output_node().all_input_nodes
    examples: list[Any] = [node.meta.get("example_value") for node in (*inputs, *results)]
    return (
        any(type(each) is not FakeTensor for each in examples)
        or torch._C._is_any_autocast_enabled()
        or (torch.is_grad_enabled() and any(each.requires_grad for each in examples))
    )


def needs_epilogue(captured: fx.Graph, traced: fx.Graph, metadata: Any) -> bool:
    """After it, they replay mutations, aliases and the grad mode, and mark the sizes that may vary."""
    return bool(
        _arity(captured) != _arity(traced)
        or any(each.mutates_data or each.mutates_metadata for each in metadata.input_info)
        or metadata.num_outputs_aliased
        or metadata.dynamic_outputs
        or metadata.grad_enabled_mutation is not None
    )


def _arity(graph: fx.Graph) -> tuple[int, int]:
    """Tracing adds inputs and results for effects, random states and the bases of views."""
    results: Any = graph.output_node().args[0]
    return len(graph.find_nodes(op="placeholder")), len(results)
