"""What the onnx library knows of an operator: its schema, and its definition as a function."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import defs

from dynfuse.errors import SpecError
from dynfuse.onnx_import.control_flow import CONTROL_FLOW
from dynfuse.onnx_import.converters import CONVERTERS
from dynfuse.onnx_import.converters.context import Converter
from dynfuse.onnx_import.element_types import type_name
from dynfuse.onnx_import.microsoft import EXTRA_OPERATORS
from dynfuse.onnx_import.model_trace import ModelTrace, TensorSequence
from dynfuse.onnx_import.refusals import SHAPED_BY_DATA
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value

#: An operator that changed outside this range of opsets has a meaning that the converters do not know.
OLDEST_OPSET, NEWEST_OPSET = 7, 29

_EXPLANATIONS = {
    SHAPED_BY_DATA: ("NonZero", "Unique", "Compress", "NonMaxSuppression"),
    "strings are not supported": ("StringConcat", "StringNormalizer", "StringSplit", "RegexFullMatch"),
}


def find_operator(proto: onnx.NodeProto, opsets: Mapping[str, int]) -> tuple[defs.OpSchema, Converter | None]:
    """For a node that is well formed, and of a supported operator. Some operators need no converter."""
    operator, domain, opset = proto.op_type, proto.domain, opsets.get(proto.domain, 0)
    if not defs.has(operator, opset, domain) and (extra := EXTRA_OPERATORS.get((domain, operator))):
        _check_form(proto, extra.schema)
        return extra.schema, extra.converter
    causes = (cause for cause, operators in _EXPLANATIONS.items() if operator in operators)
    unsupported = next(causes, f"the operator {f'of {domain} ' * bool(domain)}is not supported")
    require(
        defs.has(operator, opset, domain), unsupported if domain else f"opset {opset} has no such operator"
    )
    schema = defs.get_schema(operator, opset, domain)
    is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    require(is_function or (not domain and (operator in CONVERTERS or operator in CONTROL_FLOW)), unsupported)
    if not domain:
        oldest = defs.get_schema(operator, max(opset, OLDEST_OPSET)).since_version
        is_known = oldest == schema.since_version <= NEWEST_OPSET and opset <= defs.onnx_opset_version()
        require(is_known, f"its form in opset {opset} is not supported; convert the model to opset 21")
    _check_form(proto, schema)
    return schema, None if domain else CONVERTERS.get(operator)


def _check_form(proto: onnx.NodeProto, schema: defs.OpSchema) -> None:
    for attribute in proto.attribute:
        declared = schema.attributes.get(attribute.name)
        is_declared = declared is not None and int(declared.type) == attribute.type  # type: ignore[call-overload]
        require(is_declared, f"its attribute '{attribute.name}' is unknown, or of the wrong type")
    given = {attribute.name for attribute in proto.attribute}
    for name, declared in schema.attributes.items():
        require(name in given or not declared.required, f"it lacks the attribute '{name}'")
    is_complete = schema.min_input <= len(proto.input) <= schema.max_input
    optional = {at for at, each in enumerate(schema.inputs) if each.option == each.option.Optional}
    is_complete &= all(name or at in optional for at, name in enumerate(proto.input))
    require(is_complete, "it has too few or too many inputs")


def check_types(trace: ModelTrace, schema: defs.OpSchema, inputs: Sequence[Value | None]) -> None:
    """Axes, sizes and indices must be integers, of any width. Other dtypes are for the operators to judge."""
    for declared, value in _with_declarations(schema, inputs):
        subject, types = f"its input '{declared.name}'", declared.types
        kind = "sequence" if isinstance(value, TensorSequence) else "tensor"
        require(
            any(each.startswith(kind[:3]) for each in types or ["tensor"]), f"{subject} cannot be a {kind}"
        )
        if kind == "tensor" and types and not value.dtype.is_integer and all("int" in each for each in types):
            raise SpecError(f"{subject} must hold integers, but is {value.dtype}")
        if value in trace.narrow and types:
            name = type_name(trace.narrow[value])
            require(f"tensor({name})" in types, f"{subject} cannot be {name}")


def pass_on_narrow_types(
    trace: ModelTrace, schema: defs.OpSchema, inputs: Sequence[Value | None], results: Sequence[Value | None]
) -> None:
    """To the results that have an input's type, as those of a Reshape or a Gather do."""
    for declared, value in _with_declarations(schema, inputs):
        for position, result in enumerate(results if value in trace.narrow else ()):
            if result and any(
                each.type_str == declared.type_str for each in schema.outputs[: position + 1][-1:]
            ):
                trace.typed(result, trace.narrow[value])


def _with_declarations(
    schema: defs.OpSchema, inputs: Sequence[Value | None]
) -> Iterator[tuple[defs.OpSchema.FormalParameter, Value]]:
    """The last declaration may stand for many."""
    declared = schema.inputs
    return ((declared[min(at, len(declared) - 1)], value) for at, value in enumerate(inputs) if value)


def without_blanks(proto: onnx.NodeProto, schema: defs.OpSchema) -> onnx.NodeProto:
    """Some exporters write empty text for an attribute that they leave at its default."""
    kept = [
        each
        for each in proto.attribute
        if each.type != each.STRING or each.s or schema.attributes[each.name].required
    ]
    if len(kept) == len(proto.attribute):
        return proto
    return onnx.NodeProto(op_type=proto.op_type, input=proto.input, output=proto.output, attribute=kept)


def function_body(
    trace: ModelTrace,
    schema: defs.OpSchema,
    proto: onnx.NodeProto,
    inputs: Sequence[Value | None],
    opset: int,
) -> onnx.FunctionProto:
    """The onnx library's definition of an operator in terms of others."""
    library: Any = schema
    require(library.has_function or library.has_context_dependent_function, "it cannot take these inputs")

    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if library.has_context_dependent_function:
        types = [_type_of(trace, value) if value else onnx.TypeProto() for value in inputs]
        version = nearest(library.context_dependent_function_opset_versions)
        body = library.get_context_dependent_function_with_opset_version(
            version, proto.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        body = library.get_function_with_opset_version(nearest(library.function_opset_versions))
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    require(function.node, "the onnx library has no definition of it for these inputs")
    return function


def _type_of(trace: ModelTrace, value: Value) -> onnx.TypeProto:
    if isinstance(value, TensorSequence):
        return onnx.helper.make_sequence_type_proto(onnx.TypeProto())
    sizes = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(trace.element_type(value), sizes)
