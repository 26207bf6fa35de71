"""The spec of a segment, for the inputs of one call or for ranges around their sizes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from dynfuse.ir.ranges import Ranges
from dynfuse.ir.sizes import Size
from dynfuse.torch.arrays import Layout
from dynfuse.torch.lowering import lower
from dynfuse.torch.tensors import memory_order, overwritten_input
from dynfuse.tracing.specs import Traced, finish
from dynfuse.tracing.trace import Trace


@dataclass(frozen=True)
class Specialised:
    """Tensors are declared with their axes in memory order, so that a channels-last one is used in place."""

    traced: Traced
    #: By the position of each input that is a tensor.
    inputs: Mapping[int, Layout]
    outputs: Mapping[str, Layout]
    #: The outputs' shapes, with their run-time sizes.
    shapes: Mapping[str, Sequence[Size]]
    #: For each output that is the new value of an input, that input's position.
    overwrites: Mapping[str, int]

    def resized(self, inputs: Mapping[int, Layout], ranges: Ranges) -> "Specialised":
        """For other sizes within its ranges."""
        outputs = {
            name: Layout(tuple(map(ranges.real, self.shapes[name])), x.torch_dtype, x.device, x.order)
            for name, x in self.outputs.items()
        }
        return replace(self, inputs={**self.inputs, **inputs}, outputs=outputs)


def input_name(position: int) -> str:
    """A graph's own names differ from run to run, and plans are cached by theirs."""
    return f"input_{position}"


def specialise(
    graph: fx.Graph, inputs: Sequence[Any], sized: Mapping[int, Any], ranges: Ranges
) -> Specialised:
    """`sized` has the shape or the value of each input that has run-time sizes, by its position."""
    trace = Trace()
    layouts = {position: Layout.of(x) for position, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    arguments = [sized.get(position, x) for position, x in enumerate(inputs)]
    for position, layout in layouts.items():
        shape = sized.get(position, layout.shape)
        declared = trace.input(input_name(position), [shape[axis] for axis in layout.order], layout.dtype)
        arguments[position] = trace.transpose(declared, layout.places)
    positions = {node: position for position, node in enumerate(graph.find_nodes(op="placeholder"))}
    names = {node: f"output_{place}" for place, node in enumerate(graph.output_node().all_input_nodes)}
    outputs, shapes, results, overwrites = {}, {}, {}, {}

    def stored(node: fx.Node, value: Any) -> Any:
        """Readers take a result from its output, or else it would be stored a second time for them."""
        if (name := names.get(node)) is None:
            return value
        example = node.meta["val"]
        shapes[name], shape = value.shape, tuple(map(ranges.real, value.shape))
        if target := overwritten_input(node):
            overwrites[name], outputs[name] = positions[target], layouts[positions[target]]
        else:
            outputs[name] = Layout(shape, example.dtype, example.device, memory_order(example))
        results[name] = trace.transpose(value, outputs[name].order)
        if results[name] is value:
            return value
        return trace.call("transpose", results[name], perm=outputs[name].places)

    lower(trace, graph.nodes, dict(zip(positions, arguments, strict=True)), stored)
    for value in trace.values:
        if value.content is not None and value.is_numeric:
            # The specs of all shapes share one set of constants, in which a name must mean one array.
            digest = hashlib.sha256(repr((value.shape, value.dtype)).encode() + value.content.tobytes())
            value.name = f"constant_{digest.hexdigest()[:16]}"
    outputs = {name: outputs[name] for name in names.values()}
    return Specialised(finish(trace, results), layouts, outputs, shapes, overwrites)
