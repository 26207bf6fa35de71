"""For each ONNX operator, a function from a node and its inputs to its results.

One that returns None leaves the node to the onnx library's definition of the operator, as a function.
"""

from importlib import import_module

from dynfuse.onnx_import.converters.context import Converters

CONVERTERS: Converters = {
    name: converter
    for family in ("attention", "elementwise", "images", "indexing", "layers", "reductions", "shaping")
    for name, converter in import_module(f"{__name__}.{family}").CONVERTERS.items()
}
