"""Keeps a quantised entry of a file packed, as the `dequantize` of constants that are its parts."""

from dynfuse.graph import GraphBuilder
from dynfuse.ir.expr import Tensor
from dynfuse.ops import Operator
from dynfuse.ops.gathers import Gather
from dynfuse.ops.quantization import Dequantize
from dynfuse.ops.selection import Sort
from dynfuse.ops.views import Transpose
from dynfuse.spec.data.quantized.packing import Part
from dynfuse.spec.data.sources import Stored, StoredPart
from dynfuse.spec.resolve.inputs import Input


def add_packed_constant(builder: GraphBuilder, entry: Input) -> dict[str, Input]:
    """Returns the parts."""
    source, packing, name = entry.source, entry.packing, entry.tensor.name
    assert isinstance(source, Stored) and packing
    names, parts = {part: f"{name}#{part}" for part in packing.parts}, {}
    for part, own in names.items():
        tensor = Tensor(own, *packing.describe(part, entry.tensor.dtype))
        part_source = StoredPart(source, part, location=source.location)
        parts[own] = Input(tensor, True, part_source, entry.location, is_hidden=True)
        builder.add_constant(tensor)

    def add(operator: Operator, inputs: list[str | None], *outputs: str) -> str:
        builder.add_operation(outputs[-1], operator, inputs, outputs, location=entry.location)
        return outputs[-1]

    is_reordered = Part.GROUPS in names
    operands = [names.get(part) for part in (Part.CODES, Part.SCALE, Part.ZERO, Part.OFFSET)]
    while operands[-1] is None:
        operands.pop()
    widening = Dequantize(
        group=packing.group, format="int4" if packing.bits == 4 else "int", to=entry.tensor.dtype
    )
    rows = add(widening, operands, f"{name}#rows" if is_reordered or packing.is_transposed else name)
    if packing.is_transposed:
        add(Transpose(), [rows], name)
    elif is_reordered:
        order = add(Sort(), [names[Part.GROUPS]], f"{name}#sorted", f"{name}#order")
        add(Gather(axis=-1), [rows, add(Sort(), [order], f"{name}#columns", f"{name}#places")], name)
    return parts
