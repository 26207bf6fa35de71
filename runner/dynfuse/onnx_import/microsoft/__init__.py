"""The operators that ONNX Runtime's optimiser and quantiser write, and the onnx library lacks."""

from importlib import import_module

from dynfuse.onnx_import.microsoft.declarations import ExtraOperator

#: By domain and name.
EXTRA_OPERATORS: dict[tuple[str, str], ExtraOperator] = {
    (each.schema.domain, each.schema.name): each
    for family in ("attention", "grouped_attention", "layers", "packed_weights", "quantized")
    for each in import_module(f"{__name__}.{family}").OPERATORS
}
