"""Turns i8 codes with the zero point -128, as quantisers give a ReLU's result, into u8 codes with none.

A product of those needs no correction for its zero point, and a convolution can pad them with zeros.
"""

from dataclasses import replace

from dynfuse.graph import Graph, Number, Operation
from dynfuse.ir.codes import CodeFormat
from dynfuse.ir.dtypes import DType
from dynfuse.ops.quantization import Dequantize, Quantize
from dynfuse.transforms.editor import Editor


def with_codes_unsigned(graph: Graph) -> Graph:
    editor = Editor(graph)
    for signed in editor.run_stage:
        operator, readers = signed.operator, editor.readers(signed.outputs[0])
        if (
            isinstance(operator, Quantize)
            and operator.to is CodeFormat.I8
            and _has_least_zero(signed)
            and not editor.is_stored(signed.outputs[0])
            and all(_dequantizes(each) and _has_least_zero(each) for each in readers)
        ):
            to_unsigned = operator.model_copy(update={"to": CodeFormat.U8})
            unsigned = editor.derive(signed, "unsigned", to_unsigned, *signed.inputs[:2])
            editor.substitute(signed, [unsigned])
            for each in readers:
                editor.substitute(each, [replace(each, inputs=(*unsigned.outputs, each.inputs[1]))])
    return editor.finish()


def _dequantizes(operation: Operation) -> bool:
    return isinstance(operation.operator, Dequantize) and operation.operator.format == "int"


def _has_least_zero(operation: Operation) -> bool:
    match operation.inputs:
        case (_, _, Number(value=zero)):
            return zero == DType.I8.lowest
    return False
