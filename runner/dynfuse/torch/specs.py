"""The spec of a segment, for the inputs of one call."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from dynfuse.torch.arrays import Layout
from dynfuse.torch.lowering import lower
from dynfuse.torch.tensors import memory_order
from dynfuse.tracing.specs import Traced, finish
from dynfuse.tracing.trace import Trace


@dataclass(frozen=True)
class Specialised:
    """Tensors are declared with their axes in memory order, so that a channels-last one is used in place."""

    traced: Traced
    #: By the position of each input that is a tensor.
    inputs: Mapping[int, Layout]
    outputs: Mapping[str, Layout]


def input_name(position: int) -> str:
    """A graph's own names differ from run to run, and plans are cached by theirs."""
    return f"input_{position}"


def specialise(graph: fx.Graph, inputs: Sequence[Any]) -> Specialised:
    trace = Trace()
    layouts = {position: Layout.of(x) for position, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    arguments = list(inputs)
    for position, layout in layouts.items():
        stored = trace.input(input_name(position), layout.stored_shape, layout.dtype)
        arguments[position] = trace.transpose(stored, layout.places)
    values = lower(trace, graph.nodes, dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True)))

    outputs, results = {}, {}
    returned: Any = graph.output_node().args[0]
    for place, node in enumerate(returned):
        name, value, example = f"output_{place}", values[node], node.meta["val"]
        outputs[name] = Layout(value.shape, value.dtype, example.device, memory_order(example))
        results[name] = trace.transpose(value, outputs[name].order)
    for value in trace.values:
        if value.content is not None:
            # The specs of all shapes share one set of constants, in which a name must mean one array.
            digest = hashlib.sha256(repr((value.shape, value.dtype)).encode() + value.content.tobytes())
            value.name = f"constant_{digest.hexdigest()[:16]}"
    return Specialised(finish(trace, results), layouts, outputs)
