"""The types of operators' attributes, which accept what people write in YAML and in formulas."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter


def _refuse_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _lower_case(value: Any) -> Any:
    return str(value).lower() if value is None or isinstance(value, str) else value


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


_FLOAT = TypeAdapter(float)


def _exact_number(value: Any) -> float:
    return int(value) if isinstance(value, int) else _FLOAT.validate_python(value)


#: Marks a `Literal` whose values may be written in any letter case.
AnyCase = BeforeValidator(_lower_case)

_NotFlag = BeforeValidator(_refuse_flag)

Integer = Annotated[int, _NotFlag]
Count = Annotated[int, Field(ge=0), _NotFlag]
Positive = Annotated[int, Field(ge=1), _NotFlag]

Finite = Annotated[float, Field(allow_inf_nan=False), _NotFlag]
Epsilon = Annotated[float, Field(ge=0, allow_inf_nan=False), _NotFlag]
#: A value for a tensor of any dtype. An integer stays one, so that all 64 bits count.
Scalar = Annotated[float, PlainValidator(_exact_number, json_schema_input_type=float | bool)]

#: A list, or its only item.
Integers = Annotated[tuple[Integer, ...], BeforeValidator(listed, json_schema_input_type=int | list[int])]
Counts = Annotated[tuple[Count, ...], BeforeValidator(listed, json_schema_input_type=int | list[int])]
Positives = Annotated[tuple[Positive, ...], BeforeValidator(listed, json_schema_input_type=int | list[int])]
