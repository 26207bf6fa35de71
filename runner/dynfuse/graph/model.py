"""The typed, acyclic graph of operators that a spec describes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from dynfuse.errors import Location
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import is_symbolic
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
    #: None is an optional input that was skipped. It never comes last.
    inputs: tuple[str | Number | None, ...]
    outputs: tuple[str, ...]
    stage: Stage
    location: Location | None = None
    #: The names of the spec's other operations that a rewrite absorbed into this one.
    replaces: tuple[str, ...] = ()

    @property
    def reads(self) -> list[str]:
        """The inputs that are tensors."""
        return [operand for operand in self.inputs if isinstance(operand, str)]

    @property
    def sizes(self) -> list[object]:
        """Those of its attributes and numbers that depend on run-time sizes."""
        numbers = (each.value for each in self.inputs if isinstance(each, Number))
        return list(filter(is_symbolic, (*vars(self.operator).values(), *numbers)))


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
    #: For each input that is a state, the output that holds its next value. No two have the same.
    states: Mapping[str, str] = field(default_factory=dict)
    #: A state that is an integer scalar. Unless it is 0, a run flags no fault and stores no other output
    #: than its next value, so steps may be enqueued before it is known whether they are wanted.
    guard: str | None = None
    #: Inputs that are a model's weights. Like constants they may be packed and folded, but in every run.
    live_weights: frozenset[str] = frozenset()
    #: Whether an operation may use TF32, for those that don't follow the spec's option.
    tf32: Mapping[str, bool] = field(default_factory=dict)
    #: Each `grad` as it was written, for a rewrite to expand again. `operations` has its expansion.
    grads: tuple[Operation, ...] = ()

    def operations_for(self, names: Iterable[str]) -> list[Operation]:
        """The operations that these tensors depend on, in order."""
        needed, operations = set(names), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.reads)
                operations.append(operation)
        return operations[::-1]
