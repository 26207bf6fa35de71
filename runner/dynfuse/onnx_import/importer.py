"""From a model to a spec and its weights."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.onnx_import.refusals import Finding, UnsupportedError, require_text
from dynfuse.onnx_import.tensors import read_dtype
from dynfuse.onnx_import.walk import Scope, Walker, read_opsets
from dynfuse.ops.rules import require
from dynfuse.spec.data.sources import Source
from dynfuse.spec.validation import unknown
from dynfuse.tracing.formulas import Writer, escaped, spelt
from dynfuse.tracing.symbols import Size
from dynfuse.tracing.trace import Trace
from dynfuse.tracing.values import Call, Value


@dataclass(frozen=True)
class Imported:
    #: Each is a symbolic dimension.
    params: list[str]
    #: Declarations, by the names that the model has for them.
    inputs: dict[str, dict[str, Any]]
    outputs: list[str]
    formulas: list[str]
    weights: dict[str, Array]
    #: A spec's tensor is not both an input and an output. These outputs are copies of the inputs named.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: The model's constants, whether or not the spec has them, and those that the caller replaced.
    constants: frozenset[str] = frozenset()
    replaced: frozenset[str] = frozenset()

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


@dataclass(frozen=True)
class Assumptions:
    """What the spec may take for granted."""

    #: By param.
    sizes: Mapping[str, int] = field(default_factory=dict)
    #: By input. One whose value is given becomes a constant.
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    #: What replaces the model's constants.
    constants: Mapping[str, Source] = field(default_factory=dict)


class SizesNeededError(UnsupportedError):
    """The model can be imported once its symbolic dimensions are fixed."""

    #: Its declarations, with a placeholder for each output.
    outline: Imported


def input_names(model: onnx.ModelProto) -> list[str]:
    """Older models list their weights among the inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [each.name for each in model.graph.input if each.name not in weights]


def import_model(
    model: onnx.ModelProto,
    precision: DType | None = None,
    assumed: Assumptions | None = None,
    path: Path | None = None,
) -> Imported:
    """External data is found from the model's `path`."""
    assumed = assumed or Assumptions()
    require(model.graph.output, "the model has no outputs; is it an ONNX model?")
    for each in (*model.graph.input, *model.graph.output):
        require(each.name, "an input or an output of the model has no name")
        require_text(each.name, *(size.dim_param for size in each.type.tensor_type.shape.dim))
    require(precision is None or precision.is_float, f"the precision must be a float type, not {precision}")
    trace, writer = Trace(), Writer(precision)
    walker, signature = Walker(model, trace, assumed.constants, path), _Signature(trace, assumed)
    values: dict[str, Value | None] = dict.fromkeys(input_names(model))
    for declared in model.graph.input:
        try:
            if declared.name in values:
                values[declared.name] = signature.input(declared)
        except SpecError as error:
            wanted = frozenset[str]() if isinstance(error, _RanklessError) else None
            walker.findings.append(Finding(f"the input '{declared.name}'", error.cause, wanted=wanted))
    signature.refuse_unknown_sizes()
    inputs = {
        value.name: {"shape": shape, "dtype": writer.dtype(value.dtype).value}
        for value, shape in signature.shapes.items()
    }
    is_declared = not walker.findings
    results = walker.graph(model.graph, Scope(values, read_opsets(model.opset_import)))
    names = {
        each.name: _unused(each.name, values) if each.name in inputs else each.name
        for each in model.graph.output
    }
    if walker.findings:
        if not (
            is_declared and signature.params and all(each.wanted == frozenset() for each in walker.findings)
        ):
            raise UnsupportedError(walker.findings)
        refusal, placeholders = (
            SizesNeededError(walker.findings),
            [f"{spelt(name)} = 0" for name in names.values()],
        )
        refusal.outline = Imported(list(signature.params), inputs, list(names.values()), placeholders, {})
        raise refusal

    outputs: dict[str, Value] = {}
    for declared, result in zip(model.graph.output, results, strict=True):
        require(result, f"nothing computes the output '{declared.name}'")
        if result and (name := names[declared.name]) not in outputs:
            is_spare = result.call is not None and result not in outputs.values()
            outputs[name] = result if is_spare else _copy(trace, result)
            outputs[name].name = name
    writer.write(trace.values, list(signature.shapes), list(outputs.values()))
    return Imported(
        list(signature.params),
        inputs,
        list(outputs),
        writer.formulas,
        writer.weights,
        aliases={name: own for own, name in names.items() if name != own},
        constants=frozenset(walker.constants),
        replaced=frozenset(walker.replaced),
    )


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _copy(trace: Trace, value: Value) -> Value:
    """An operator must write each output, so this one is never folded."""
    call = Call("identity", (value,), {})
    call.results.append(trace.value(value.shape, value.dtype, call))
    return call.results[0]


class _RanklessError(SpecError):
    pass


class _Signature:
    """The inputs. Formulas read a size off its input, so that it is right even if an operator writes that."""

    def __init__(self, trace: Trace, assumed: Assumptions) -> None:
        self._trace, self._assumed = trace, assumed
        #: As the spec declares them.
        self.shapes: dict[Value, list[int | str]] = {}
        self.params: dict[str, Size] = {}
        self._names: dict[object, str] = {}

    def input(self, declared: onnx.ValueInfoProto) -> Value:
        name, tensor = declared.name, declared.type.tensor_type
        require(
            declared.type.HasField("tensor_type"), "only tensors are supported, not sequences or optionals"
        )
        dtype = read_dtype(tensor.elem_type)
        if name in self._assumed.values:
            return self._trace.constant(self._assumed.values[name], dtype)
        written: list[int | str]
        if name in self._assumed.shapes:
            written = list(self._assumed.shapes[name])
        elif tensor.HasField("shape"):
            written = [self._dimension(name, *each) for each in enumerate(tensor.shape.dim)]
        else:
            raise _RanklessError("the model does not give its rank")
        value = self._trace.value([size if isinstance(size, int) else None for size in written], dtype)
        value.name = name
        value.shape = tuple(
            size if isinstance(size, int) else self.params.setdefault(size, value.measured(axis))
            for axis, size in enumerate(written)
        )
        self.shapes[value] = [size if isinstance(size, int) else f"${size}" for size in written]
        return value

    def _dimension(self, tensor: str, axis: int, dimension: onnx.TensorShapeProto.Dimension) -> int | str:
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            return dimension.dim_value
        # Some exporters call every unknown size "?", and those need not be equal.
        label = dimension.dim_param if re.search(r"[^\W\d]", dimension.dim_param) else ""
        identity = label or (tensor, axis)
        if identity not in self._names:
            param = re.sub(r"[^A-Za-z0-9_]+|^(?=\d)", "_", label or f"{tensor}_{axis}")
            self._names[identity] = _unused(param, self._names.values())
        return self._assumed.sizes.get(self._names[identity], self._names[identity])

    def refuse_unknown_sizes(self) -> None:
        for param in self._assumed.sizes:
            require(param in self._names.values(), unknown("dimension", param, list(self._names.values())))
