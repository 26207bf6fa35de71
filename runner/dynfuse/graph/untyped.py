"""Results that are made of plain numbers alone, such as `where(c, 0.1, 0.2)`.

Like a number, such a result takes the dtype of whatever reads it. It is f32 by itself, and the builder adds
its operations again for each other dtype that a reader has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dynfuse.graph.model import Operation, Stage
from dynfuse.ir.bounded import Bounded
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ops import Operator
from dynfuse.ops.base import FLOATS, NUMBERS, default_dtype
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.rules import holds
from dynfuse.ops.sources import Cast

#: A tensor's name or a number, as it is given to the builder.
Input = str | int | float | bool | None

#: Arithmetic on the numbers could wrap in a narrower or an unsigned integer.
_FOR_ARITHMETIC = FLOATS.members | {DType.I32, DType.I64}


@dataclass(frozen=True, eq=False)
class Untyped:
    """An operation whose results are untyped."""

    operation: Operation
    #: As they were given, so that no number has been rounded.
    inputs: tuple[Input, ...]
    stage: Stage | None
    #: The operations of its untyped operands, and its place after them all.
    sources: tuple["Untyped", ...]
    position: int
    #: Those that a reader may give it.
    dtypes: frozenset[DType]
    #: Whether its elements are numbers that were written, and whether f32 also holds each of them.
    is_choice: bool
    is_exact: bool

    def with_sources(self) -> list["Untyped"]:
        """Each after those that it reads."""
        found, pending = {self}, [self]
        while pending:
            new = set(pending.pop().sources) - found
            found |= new
            pending += new
        return sorted(found, key=lambda each: each.position)


class UntypedResults(dict[str, Untyped]):
    """By the tensor's name."""

    def note(self, operation: Operation, inputs: Sequence[Input], stage: Stage | None) -> None:
        """Of an operation with f32 results, which are untyped if it has no typed operand."""
        operator = operation.operator
        shared = _shared(operator, inputs)
        if not takes_any_dtype(operator) or any(isinstance(x, str) and x not in self for x in shared):
            return
        sources = tuple(self[each] for each in shared if isinstance(each, str))
        numbers = [each for each in shared if not isinstance(each, str)]
        dtypes = (NUMBERS.members if operator.only_moves else _FOR_ARITHMETIC) & operator.accepts.members
        dtypes = frozenset(dtype for dtype in dtypes if all(holds(dtype, number) for number in numbers))
        is_choice = operator.only_moves and all(each.is_choice for each in sources)
        untyped = Untyped(
            operation,
            tuple(inputs),
            stage,
            sources,
            position=len(self),
            dtypes=dtypes.intersection(*(each.dtypes for each in sources)),
            is_choice=is_choice,
            is_exact=is_choice and all(each.is_exact for each in sources) and all(map(_is_f32, numbers)),
        )
        self.update(dict.fromkeys(operation.outputs, untyped))

    def wanted_dtypes(
        self,
        operator: Operator,
        inputs: Sequence[Input],
        tensors: Mapping[str, Tensor],
        declared: DType | None,
    ) -> list[DType]:
        """The dtype in which `operator` would read each input, were that untyped."""
        shared = [each for each in _shared(operator, inputs) if isinstance(each, str)]
        if typed := next((name for name in shared if name not in self), None):
            dtype = tensors[typed].dtype
        elif isinstance(operator, Cast) and shared:
            dtype = _before_cast(self[shared[0]], operator.to)
        else:
            dtype = declared or default_dtype([0], operator.accepts)
        roles = operator.operand_names(len(inputs)) or [""] * len(inputs)
        classes = map(operator.independent.get, roles)
        return [default_dtype([0], own) if own else dtype for own in classes]


def takes_any_dtype(operator: Operator) -> bool:
    """Whether it works element by element, and gives whatever dtype its operands have."""
    if isinstance(operator, Elementwise):
        return operator.result_dtype is None and not isinstance(operator, Cast)
    return operator.only_moves


def _shared(operator: Operator, inputs: Sequence[Input]) -> list[str | float]:
    """The operands that share a dtype."""
    pairs = zip(operator.operand_names(len(inputs)) or (), inputs, strict=False)
    return [each for role, each in pairs if each is not None and role not in operator.independent]


def _is_f32(number: float) -> bool:
    if isinstance(number, Bounded):
        return number.is_whole and max(-number.low, number.high) <= 1 << 24
    with np.errstate(over="ignore"):
        return float(np.float32(float(number))) == number


def _before_cast(source: Untyped, to: DType) -> DType:
    """Wide enough that the cast is the only rounding, as it is for a number."""
    wide = [DType.F64] if to is DType.F64 else [DType.I64, DType.U64] * (to.is_integer and source.is_choice)
    return next((dtype for dtype in wide if dtype in source.dtypes and not source.is_exact), DType.F32)
