"""Arithmetic on numbers alone, which is done while a spec is read."""

import math
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from dynfuse.errors import SpecError, suggestion
from dynfuse.ir.bounded import Bounded
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import compute
from dynfuse.ops.sources import Cast
from dynfuse.spec import size_limits
from dynfuse.spec.language.syntax import Instruction, Kind, parse_expression
from dynfuse.spec.yaml.nodes import check_integer

Params = Mapping[str, Any]
NUMBER = int | float | Bounded

#: The operator that each symbol stands for. `and`, `or`, `xor` and `not` are logical or bitwise, by dtype.
_UNARY = {"-": "neg", "+": "identity", "~": "not"}
_BINARY = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floor_div", "%": "mod", "**": "pow"},
    **{"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"},
    **{"@": "matmul", "&": "and", "|": "or", "^": "xor"},
}


def _power(base: float, exponent: float) -> float:
    # A power is the one result that can be too large even to compute, so its float goes first.
    estimate = math.pow(base, exponent)
    return base**exponent if isinstance(base + exponent, int) and exponent >= 0 else estimate


def _converted(dtype: DType, number: float) -> Any:
    exact = np.array(number % 2**64, np.uint64) if dtype.is_integer and isinstance(number, int) else None
    with np.errstate(over="ignore"):
        wrapping = Cast(to=dtype, overflow="wrap")
        return wrapping.reference(np.array(number, np.float64) if exact is None else exact).item()


FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{dtype.value: partial(_converted, dtype) for dtype in DType if dtype is not DType.BOOL},
    **{name: getattr(operator, name) for name in "add sub mul mod neg abs eq ne lt le gt ge xor".split()},  # noqa: SIM905
    **{name: getattr(math, name) for name in "floor ceil exp log2 log10 sqrt sin cos tanh atan2 erf".split()},  # noqa: SIM905
    "div": operator.truediv,
    "floor_div": operator.floordiv,
    "pow": _power,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda value: not value if isinstance(value, bool) else ~value,
    "log": lambda value: math.log(value),
    "round": lambda value: round(value),
    "rsqrt": lambda value: 1 / math.sqrt(value),
    "reciprocal": lambda value: 1 / value,
    "minimum": lambda a, b: a if a <= b or math.isnan(a) else b,
    "maximum": lambda a, b: a if a >= b or math.isnan(a) else b,
    "where": lambda condition, a, b: a if condition else b,
}

#: Unlike `inf` and `nan`, these are no reserved words: a tensor of the same name hides one.
CONSTANTS: Mapping[str, float] = {"pi": math.pi}


class Computed(str):
    """Text with params substituted, which keeps its worth as an expression: `$a ** 2` is 9 for -3."""

    outcome: Any


def show(value: object) -> str:
    """A value in a message, kept short."""
    return reprlib.repr(str(value) if isinstance(value, str) else value)


def look_up(name: str, params: Params) -> Any:
    if name not in params:
        raise SpecError(f"unknown param '{name}'{suggestion(name, params)}")
    return params[name]


def constant(value: Any) -> Any:
    """A value where a number, or a list of them, is wanted: text is read as a constant expression."""
    if not isinstance(value, str):
        return value
    if not isinstance(value, Computed):
        return evaluate(parse_expression(value), {})
    if isinstance(value.outcome, SpecError):
        raise SpecError(value.outcome.cause)
    return value.outcome


def evaluate(code: Sequence[Instruction], params: Params) -> Any:
    stack: list[Any] = []
    for position, instruction in enumerate(code):
        operands = take(stack, instruction.arity)
        match instruction.kind:
            case Kind.PARAM:
                stack.append(constant(look_up(instruction.argument, params)))
            case Kind.WORD if instruction.argument in FUNCTIONS and position + 1 < len(code):
                stack.append(instruction.argument)
            case Kind.WORD if instruction.argument in CONSTANTS:
                stack.append(CONSTANTS[instruction.argument])
            case Kind.CALL if isinstance(operands[0], str) and not instruction.argument:
                stack.append(apply(operands[0], operands[1:]))
            case Kind.WORD | Kind.QUOTED:
                raise SpecError(f"'{instruction.argument}' is not a number; a param is written $name")
            case Kind.CALL | Kind.SHAPE:
                raise SpecError("only numbers and params may stand in a constant expression")
            case _:
                stack.append(fold(instruction, operands))
    return stack.pop()


def take(stack: list[Any], count: int) -> list[Any]:
    operands = stack[len(stack) - count :]
    del stack[len(stack) - count :]
    return operands


def fold(instruction: Instruction, operands: list[Any]) -> Any:
    """Run an instruction that involves no name and no tensor."""
    match instruction.kind, operands:
        case Kind.LITERAL, _:
            return instruction.argument
        case Kind.LIST, _:
            return check_size(operands)
        case Kind.SLICE, _:
            bounds = [None if bound is None else whole_number(bound) for bound in operands]
            if bounds[2:] == [0]:
                raise SpecError("a slice's step cannot be 0")
            return slice(*bounds)
        case Kind.INDEX, [list(items), slice() as part]:
            return items[part]
        case Kind.INDEX, [list(items), index]:
            if not -len(items) <= (position := whole_number(index)) < len(items):
                raise SpecError(f"index {position} is out of range for {show(items)}")
            return items[position]
        case Kind.INDEX, _:
            raise SpecError(f"{show(operands[0])} cannot be indexed this way")
        case Kind.BINARY, [list(left), list(right)] if instruction.argument == "+":
            return check_size(left + right)
        case Kind.UNARY, [value] if instruction.argument == "+":
            return value
    return apply(operator_of(instruction), operands)


def operator_of(symbol: Instruction) -> str:
    return (_UNARY if symbol.kind is Kind.UNARY else _BINARY)[symbol.argument]


def apply(function: str, operands: Sequence[Any]) -> Any:
    try:
        if not all(isinstance(operand, NUMBER) for operand in operands):
            raise TypeError
        result = compute(function, *operands, plain=FUNCTIONS[function])
    except ZeroDivisionError:
        reason = "division by zero"
    except OverflowError:
        reason = f"the result is too large: the limit is 2**{size_limits.INTEGER_BITS}"
    except (KeyError, TypeError, ValueError):
        reason = "it is not defined for these values"
    else:
        return check_integer(result) if isinstance(result, int) else result
    raise SpecError(f"cannot compute {function}({', '.join(map(show, operands))}): {reason}")


def whole_number(value: Any) -> int:
    number = constant(value)
    if isinstance(number, Bounded):
        return cast(int, number) if number.is_whole else int(number)
    if isinstance(number, float) and number.is_integer():
        return int(number)
    if not isinstance(number, int) or isinstance(number, bool):
        raise SpecError(f"an index must be a whole number, not {show(value)}")
    return number


def check_size(value: Any) -> Any:
    """Refuse a value that params built from params have blown up."""
    pending, size = [(value, 0)], 0
    while pending:
        item, depth = pending.pop()
        size += 1 + (len(item) if isinstance(item, str) else 0)
        if size > size_limits.PARAM_SIZE or depth > size_limits.NESTING:
            raise SpecError(
                f"a value is over the limit of {size_limits.PARAM_SIZE:,} items and characters,"
                f" or of {size_limits.NESTING} levels"
            )
        if isinstance(item, list | dict):
            pending += [(child, depth + 1) for child in (item.values() if isinstance(item, dict) else item)]
    return value
