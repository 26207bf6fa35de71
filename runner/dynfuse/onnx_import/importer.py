"""From a model to a spec and its weights."""

import math
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.sizes import is_symbolic
from dynfuse.onnx_import.element_types import read_dtype
from dynfuse.onnx_import.model_trace import ModelTrace, TensorSequence
from dynfuse.onnx_import.refusals import Finding, UnsupportedError, require_text
from dynfuse.onnx_import.subgraphs import last_computed, tensor_names
from dynfuse.onnx_import.walk import Scope, Walker, read_opsets
from dynfuse.ops.rules import require
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.sources import Source
from dynfuse.spec.language.validation import unknown
from dynfuse.tracing.folding import LARGEST_FOLDED
from dynfuse.tracing.formulas import unused
from dynfuse.tracing.specs import Traced, finish
from dynfuse.tracing.values import Value

_ONLY_TENSORS = "only tensors are supported, not sequences or optionals"


@dataclass(frozen=True)
class Imported(Traced):
    #: The model's constants, whether or not the spec has them, and those that the caller replaced.
    constants: Set[str]
    replaced: Set[str]
    #: Those that the model declares in numbers and params. Nothing has checked them.
    output_shapes: Mapping[str, Sequence[int | str]]
    #: For a model that needs sizes or values, only the declarations hold: an output that needs them is 0.
    is_outline: bool = False
    #: The inputs whose values an outline needs.
    needed_inputs: Sequence[str] = ()
    #: The input that chooses its random numbers, if it draws any. The model has no such input.
    random_counter: str | None = None
    #: What the steps of unrolled loops pass on.
    materialized: Sequence[str] = ()

    def spec(
        self, weights_file: str | None = None, default: int | None = None, sampled: bool = False
    ) -> dict[str, Any]:
        spec = super().spec(weights_file, default, sampled)
        if name := self.random_counter:
            spec["tensors"][name] = {**self.inputs[name], "data": {"values": 0}}
        spec["tensors"] |= {name: {"materialize": True} for name in self.materialized}
        return spec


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


class AssumptionsNeededError(UnsupportedError):
    """The import can go on once the symbolic dimensions are fixed, and some small inputs' values."""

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
    trace, dimensions = ModelTrace(set(map(str, tensor_names(model)))), _Dimensions(assumed.sizes)
    walker = Walker(model, trace, assumed.constants, path)
    values: dict[str, Value | None] = dict.fromkeys(input_names(model))
    for declared in model.graph.input:
        try:
            if declared.name in values:
                values[declared.name] = _input(trace, declared, assumed, dimensions)
        except SpecError as error:
            wanted = frozenset[str]() if isinstance(error, _RanklessError) else None
            walker.findings.append(Finding(f"the input '{declared.name}'", error.cause, wanted=wanted))
    for param in assumed.sizes:
        require(
            param in dimensions.params.values(), unknown("dimension", param, [*dimensions.params.values()])
        )
    has_inputs, small = not walker.findings, {each.name for each in trace.inputs if _is_small(each)}
    results = walker.graph(model.graph, Scope(values, read_opsets(model.opset_import)))
    needed = sorted({name for each in walker.findings for name in each.wanted or ()})
    can_go_on = has_inputs and (trace.params or needed) and small.issuperset(needed)
    if walker.findings and not (can_go_on and all(each.wanted is not None for each in walker.findings)):
        raise UnsupportedError(walker.findings, last_computed(model.graph, values))

    outputs: dict[str, Value] = {}
    for declared, result in zip(model.graph.output, results, strict=True):
        require(result or walker.findings, f"nothing computes the output '{declared.name}'")
        if isinstance(result, TensorSequence):
            raise UnsupportedError([Finding(f"the output '{declared.name}'", _ONLY_TENSORS)])
        outputs[declared.name] = result or trace.numbers(0)
    # Formulas around the model may read these. As objects, they are written as numbers and not as weights.
    static = {
        name: trace.constant(value.astype(object) if value.size else value, dtype_of(value.dtype))
        for name, value in assumed.values.items()
        if name not in outputs
    }
    traced = finish(trace, outputs | static, precision)
    traced = replace(traced, outputs=[name for name in traced.outputs if name not in static])
    shapes = {each.name: shape for each in model.graph.output if (shape := dimensions.known_shape(each))}
    passed_on = {value.name for value in trace.materialized}.difference(traced.outputs)
    imported = Imported(
        **vars(traced),
        random_counter=trace.random_counter.name if trace.random_counter else None,
        materialized=[name for each in traced.formulas if (name := each.partition(" = ")[0]) in passed_on],
        constants=walker.constants,
        replaced=walker.replaced,
        output_shapes=shapes,
    )
    if walker.findings:
        refusal = AssumptionsNeededError(walker.findings, last_computed(model.graph, values))
        refusal.outline = replace(imported, is_outline=True, needed_inputs=needed)
        raise refusal
    return imported


def _is_small(x: Value) -> bool:
    """A vector of integers with no fixed length is taken for a shape, or the like."""
    if is_symbolic(x.shape):
        return x.rank == 1 and x.dtype.is_integer
    return math.prod(x.shape) <= LARGEST_FOLDED


class _RanklessError(SpecError):
    pass


def _input(
    trace: ModelTrace, declared: onnx.ValueInfoProto, assumed: Assumptions, dimensions: "_Dimensions"
) -> Value:
    name, tensor = declared.name, declared.type.tensor_type
    require(declared.type.HasField("tensor_type"), _ONLY_TENSORS)
    dtype = read_dtype(tensor.elem_type)
    if name in assumed.values:
        return trace.stored(assumed.values[name], tensor.elem_type)
    if name not in assumed.shapes and not tensor.HasField("shape"):
        raise _RanklessError("the model does not give its rank")
    sizes = (dimensions.read(name, *each) for each in enumerate(tensor.shape.dim))
    return trace.typed(
        trace.input(name, assumed.shapes[name] if name in assumed.shapes else list(sizes), dtype),
        tensor.elem_type,
    )


@dataclass(frozen=True)
class _Dimensions:
    fixed: Mapping[str, int]
    #: By the model's label, or else by input and axis.
    params: dict[object, str] = field(default_factory=dict)

    def read(self, tensor: str, axis: int, dimension: onnx.TensorShapeProto.Dimension) -> int | str:
        """A size, or the name of a param."""
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            return dimension.dim_value
        # Some exporters call every unknown size "?", and those need not be equal.
        label = dimension.dim_param if re.search(r"[^\W\d]", dimension.dim_param) else ""
        wanted = re.sub(r"[^A-Za-z0-9_]+|^(?=\d)", "_", label or f"{tensor}_{axis}")
        param = self.params.setdefault(label or (tensor, axis), unused(wanted, self.params.values()))
        return self.fixed.get(param, param)

    def known_shape(self, declared: onnx.ValueInfoProto) -> list[int | str] | None:
        """None if a size is neither a number nor one that an input has."""
        shape = [
            each.dim_value or self.params.get(each.dim_param, 0)
            for each in declared.type.tensor_type.shape.dim
        ]
        return shape if all(shape) else None
