"""Lets a layer reorder its input, so that quantised weights whose columns are permuted can stay packed."""

from dataclasses import replace

from dynfuse.graph import Graph, Operation
from dynfuse.ops import Operator
from dynfuse.ops.gathers import Gather
from dynfuse.ops.products import Linear
from dynfuse.ops.quantization import Dequantize, Quantized
from dynfuse.ops.selection import Sort
from dynfuse.transforms.editor import Editor, Operand


def with_inputs_permuted(graph: Graph) -> Graph:
    """`linear(x, w[:, places])` is `linear(x[..., order], w)`, if `places` are what sorts a permutation."""
    editor = Editor(graph)
    writers = {each.outputs[-1]: each for each in graph.operations}

    def writer(operand: Operand, kind: type[Operator]) -> Operation | None:
        found = writers.get(operand) if isinstance(operand, str) else None
        if found and isinstance(found.operator, Quantized) and found.operator.bits == 16:
            return writer(found.inputs[0], kind)
        return found if found and isinstance(found.operator, kind) else None

    for layer in editor.run_stage:
        if (
            isinstance(layer.operator, Linear)
            and (gather := writer(layer.inputs[1], Gather))
            and gather.operator == Gather(axis=-1)
            and writer(rows := gather.inputs[0], Dequantize)
            and (places := writer(gather.inputs[1], Sort))
            and places.operator == Sort()
            and writer(order := places.inputs[0], Sort)
            and editor.tensor(order).shape == editor.tensor(rows).shape[1:]
        ):
            permuted = editor.derive(layer, "permuted", gather.operator, layer.inputs[0], order)
            inputs = (*permuted.outputs, rows, *layer.inputs[2:])
            editor.substitute(layer, [permuted, replace(layer, inputs=inputs)])
    return editor.finish()
