"""The spec that a trace becomes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.sizes import Size
from dynfuse.spec.language.params import escaped
from dynfuse.tracing.formulas import Writer, formula, unused
from dynfuse.tracing.trace import Trace
from dynfuse.tracing.values import Value


@dataclass(frozen=True)
class Traced:
    #: Each is a symbolic dimension.
    params: list[str]
    #: Declarations, by the names that the model has for them.
    inputs: dict[str, dict[str, Any]]
    outputs: list[str]
    #: A spec's tensor is not both an input and an output. These outputs are copies of the inputs named.
    aliases: dict[str, str]
    formulas: list[str]
    weights: dict[str, Array]

    def spec(
        self, weights_file: str | None = None, default: int | None = None, sampled: bool = False
    ) -> dict[str, Any]:
        """Without a file, it holds the weights. `default` is the params'; `sampled` inputs are random."""
        tensors = {
            name: {**declaration, "data": _sample(declaration["dtype"])} if sampled else declaration
            for name, declaration in self.inputs.items()
        }
        tensors |= {name: {"memory": "core"} for name in self.outputs}
        if weights_file is None:
            tensors |= {name: {"constant": True, "data": {"values": x}} for name, x in self.weights.items()}
        sections: dict[str, Any] = {
            "params": dict.fromkeys(self.params, default),
            "weights": weights_file and self.weights and {"file": escaped(weights_file)},
            "tensors": {escaped(name): declaration for name, declaration in tensors.items()},
            "operators": self.formulas,
        }
        return {key: section for key, section in sections.items() if section}


def _sample(dtype: str) -> dict[str, Any]:
    """Integers are 0 or 1, which suits indices and masks alike."""
    return {"random": "normal"} if DType(dtype).is_float else {"random": "uniform", "high": 2}


def _declared(size: Size | str) -> int | str:
    return size if isinstance(size, int) else f"${size}" if isinstance(size, str) else formula(size)


def finish(trace: Trace, outputs: Mapping[str, Value], precision: DType | None = None) -> Traced:
    """`precision`, if given, replaces every float type."""
    writer, input_names = Writer(precision), {value.name for value in trace.inputs}
    written: dict[Value, str] = {}
    for name, value in outputs.items():
        if value.call is None or value in written:
            value = trace.copy(value)  # An operator must write each output.
        value.name = unused(name, {*input_names, *outputs}) if name in input_names else name
        written[value] = name
    writer.write(trace.values, list(trace.inputs), list(written))
    inputs = {
        value.name: {
            "shape": list(map(_declared, shape)),
            "dtype": writer.dtype(value.dtype).value,
        }
        for value, shape in trace.inputs.items()
    }
    aliases = {value.name: name for value, name in written.items() if value.name != name}
    names = [value.name for value in written]
    return Traced(list(trace.params), inputs, names, aliases, writer.formulas, writer.weights)
