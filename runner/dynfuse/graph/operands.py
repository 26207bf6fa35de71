"""The rules that all operators' operands follow: their count, their dtypes, and the dtypes of numbers."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from dynfuse.errors import SpecError
from dynfuse.graph.model import Number
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ops import Operator
from dynfuse.ops.base import default_dtype
from dynfuse.ops.rules import held, require

T = TypeVar("T")


def in_order(operator: Operator, positional: Sequence[T], named: Mapping[str, T]) -> list[T | None]:
    """The operands in their places, with None for each optional one that a later one skips."""
    roles = operator.keywords()
    for role in roles[: len(positional)]:
        require(role not in named, f"{operator.name}: the input '{role}' is given twice")
    rest = [named.get(role) for role in roles[len(positional) :]]
    while rest and rest[-1] is None:
        rest.pop()
    return [*positional, *rest]


def typed_operands(
    operator: Operator, given: Sequence[Tensor | float | None], of_numbers: DType | None = None
) -> list[Tensor | Number | None]:
    """Check the operands, and give each number its dtype: `of_numbers`, if any, where no tensor decides."""
    roles = operator.operand_names(len(given))
    if roles is None:
        attributes = ", ".join(f"{name}=" for name in type(operator).model_fields)
        has_extra = attributes and len(given) > len(operator.operands)
        hint = f"; attributes are given by name: {attributes}" if has_extra else ""
        raise SpecError(f"expected the inputs {operator.signature()}, but got {len(given)}{hint}")
    pairs = list(zip(roles, given, strict=True))
    for role, operand in pairs:
        require(operand is not None or role not in operator.operands, f"the input '{role}' is required")
    sharing = [operand for role, operand in pairs if operand is not None and role not in operator.independent]
    shared = _shared_dtype(operator, sharing, of_numbers)
    typed: list[Tensor | Number | None] = []
    for role, operand in pairs:
        own = operator.independent.get(role)
        if operand is None:
            typed.append(None)
        elif not isinstance(operand, Tensor):
            dtype = shared if own is None else default_dtype([operand], own)
            typed.append(Number(held(operand, dtype), dtype))
        elif own is None or operand.dtype in own.members:
            typed.append(operand)
        else:
            raise SpecError(
                f"{role} must be {own.description}, but {_described(operand)}; convert it with cast"
            )
    return typed


def _shared_dtype(operator: Operator, operands: Sequence[Tensor | float], of_numbers: DType | None) -> DType:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        numbers = [number for number in operands if not isinstance(number, Tensor)]
        return of_numbers or operator.dtype_of_numbers(numbers)
    first = tensors[0]
    for other in tensors:
        if other.dtype is not first.dtype:
            # The hint must not be a cast that loses values, such as that of x to bool in (x > 0) * x.
            narrow, wide = sorted((first, other), key=_generality)
            subject = narrow.name if narrow.name.isidentifier() else "..."
            raise SpecError(
                f"the inputs must share a dtype, but {_described(first)} and {_described(other)}; "
                f"convert one, as in cast({subject}, to={wide.dtype})"
            )
    require(
        first.dtype in operator.accepts.members,
        f"needs {operator.accepts.description}, but {_described(first)}; {operator.dtype_hint}",
    )
    return first.dtype


def _generality(tensor: Tensor) -> tuple[bool, bool, int]:
    return tensor.dtype.is_float, tensor.dtype.is_integer, tensor.dtype.itemsize


def _described(tensor: Tensor) -> str:
    return f"'{tensor.name}' is {tensor.dtype}"
