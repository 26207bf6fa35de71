"""For each ONNX operator, a function from a node and its inputs to its results.

One that returns None leaves the node to the onnx library's definition of the operator, as a function.
"""

from importlib import import_module

from dynfuse.onnx_import.converters.context import Converters

_FAMILIES = """
    attention casts elementwise images indexing layers quantization random_numbers recurrent reductions
    sampling sequences shaping signals
"""
CONVERTERS: Converters = {
    name: converter
    for family in _FAMILIES.split()
    for name, converter in import_module(f"{__name__}.{family}").CONVERTERS.items()
}
