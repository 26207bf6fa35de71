"""The typed, acyclic graph of operators that a spec describes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto

from dynfuse.errors import Location
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ops import Operator


class Stage(StrEnum):
    PREPARE = auto()
    RUN = auto()


@dataclass(frozen=True)
class Number:
    """A number as an operand. It has its partners' dtype, but beside f16 and bf16 keeps f32's precision."""

    value: float
    dtype: DType


@dataclass(frozen=True)
class Operation:
    """One use of an operator. Inputs and outputs are tensor names."""

    name: str
    operator: Operator
    inputs: tuple[str | Number, ...]
    outputs: tuple[str, ...]
    stage: Stage
    location: Location | None = None
    #: The names of the spec's other operations that a rewrite absorbed into this one.
    replaces: tuple[str, ...] = ()

    @property
    def reads(self) -> list[str]:
        """The inputs that are tensors."""
        return [operand for operand in self.inputs if isinstance(operand, str)]


@dataclass(frozen=True)
class Graph:
    tensors: Mapping[str, Tensor]
    #: Each comes after those that write its inputs.
    operations: tuple[Operation, ...]
    #: Bound on every run.
    inputs: tuple[str, ...]
    #: Bound once, before the prepare stage.
    constants: tuple[str, ...]
    #: Returned to the caller; an operation writes each.
    outputs: tuple[str, ...]
    #: Stored, with nothing fused across them.
    materialized: frozenset[str] = frozenset()

    def operations_for(self, names: Iterable[str]) -> list[Operation]:
        """The operations that these tensors depend on, in order."""
        needed, operations = set(names), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.reads)
                operations.append(operation)
        return operations[::-1]
