"""Schemas for the operators that have none in the onnx library."""

import inspect
from typing import Any, NamedTuple, get_args

import onnx
from onnx.defs import OpSchema

from dynfuse.onnx_import.converters.context import Converter

_KINDS = {
    int: "INT",
    float: "FLOAT",
    str: "STRING",
    list[int]: "INTS",
    list[float]: "FLOATS",
    list[str]: "STRINGS",
}


class Required(NamedTuple):
    kind: Any


class ExtraOperator(NamedTuple):
    schema: OpSchema
    converter: Converter


def declare(
    name: str, converter: Converter, domain: str = "com.microsoft", **attributes: Any
) -> ExtraOperator:
    """Its inputs are the converter's parameters. An attribute is a default, a type, or `Required`."""
    _, *parameters = inspect.signature(converter).parameters.values()
    inputs = [_input(each) for each in parameters if each.kind is not each.KEYWORD_ONLY]
    declared = [_attribute(*each) for each in attributes.items()]
    any_type: list[Any] = [("T", [], "")]
    return ExtraOperator(
        OpSchema(name, domain, 1, inputs=inputs, attributes=declared, type_constraints=any_type), converter
    )


def _input(parameter: inspect.Parameter) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    option = options.Optional if type(None) in get_args(parameter.annotation) else options.Single
    option = options.Variadic if parameter.kind is parameter.VAR_POSITIONAL else option
    return OpSchema.FormalParameter(parameter.name, "T", param_option=option)


def _attribute(name: str, given: Any) -> OpSchema.Attribute:
    if isinstance(given, int | float | str):
        return OpSchema.Attribute(name, onnx.helper.make_attribute(name, given))
    is_required = isinstance(given, Required)
    kind = getattr(OpSchema.AttrType, _KINDS[given.kind if is_required else given])
    return OpSchema.Attribute(name, kind, required=is_required)
