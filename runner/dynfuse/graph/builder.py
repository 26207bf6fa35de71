"""Builds a graph one operation at a time, refusing each mistake where it is made."""

import math
from collections.abc import Iterable, Mapping, Sequence

from dynfuse.errors import Location, SpecError, suggestion
from dynfuse.graph.model import Graph, Number, Operation, Stage
from dynfuse.graph.operands import typed_operands
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import Tensor
from dynfuse.ops import Operator, as_tuple
from dynfuse.ops.rules import require

MAX_RANK = 8
#: Keeps every offset in bytes well inside 64 bits.
MAX_ELEMENTS = 2**56


def check_limits(subject: str, shape: Shape) -> None:
    require(len(shape) <= MAX_RANK, f"{subject} has rank {len(shape)}, and the limit is {MAX_RANK}")
    require(math.prod(filter(None, shape)) <= MAX_ELEMENTS, f"{subject} is too large: {list(shape)}")


class GraphBuilder:
    """An operation may read only tensors that were added before it, so the graph is acyclic."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._operations: list[Operation] = []
        self._inputs: list[str] = []
        self._constants: list[str] = []
        #: For each tensor that the prepare stage cannot read, the first cause of that.
        self._varies_with: dict[str, str] = {}

    def add_input(self, tensor: Tensor) -> None:
        self._define([tensor])
        self._inputs.append(tensor.name)
        self._varies_with[tensor.name] = f"the input '{tensor.name}', which is not constant"

    def add_constant(self, tensor: Tensor) -> None:
        self._define([tensor])
        self._constants.append(tensor.name)

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise SpecError(f"unknown tensor '{name}'{suggestion(name, self.tensors)}")
        return self.tensors[name]

    def is_result_of_run(self, name: str) -> bool:
        return name in self._varies_with and name not in self._inputs

    def add_operation(
        self,
        name: str,
        operator: Operator,
        inputs: Sequence[str | int | float | bool | None],
        outputs: Sequence[str],
        stage: Stage | None = None,
        location: Location | None = None,
    ) -> None:
        """Without a `stage`, an operation is prepared if it can be."""
        try:
            given = [self.tensor(operand) if isinstance(operand, str) else operand for operand in inputs]
            operands = typed_operands(operator, given)
            variation = self._variation(inputs)
            require(not (variation and stage is Stage.PREPARE), f"stage is prepare, but it needs {variation}")
            require(not (variation and operator.needs_constants), f"takes a constant, but needs {variation}")
            self._define(_results(operator, operands, outputs))
        except SpecError as error:
            raise SpecError(f"{operator.name}: {error.cause}", location) from None
        stage = stage or (Stage.RUN if variation else Stage.PREPARE)
        if stage is Stage.RUN:
            for output in outputs:
                self._varies_with[output] = variation or f"'{output}', which is computed in the run stage"
        named = tuple(operand.name if isinstance(operand, Tensor) else operand for operand in operands)
        self._operations.append(Operation(name, operator, named, tuple(outputs), stage, location))

    def finish(
        self,
        outputs: Iterable[str],
        materialized: Iterable[str] = (),
        states: Mapping[str, str] | None = None,
        guard: str | None = None,
    ) -> Graph:
        """`states` give each state's next value, which becomes an output too."""
        states = dict(states or {})
        written = {output for operation in self._operations for output in operation.outputs}
        returned = tuple(dict.fromkeys([*outputs, *states.values()]))
        for name in returned:
            require(self.tensor(name).name in written, f"no operator writes '{name}', so it is not an output")
        return Graph(
            tensors=dict(self.tensors),
            operations=tuple(self._operations),
            inputs=tuple(self._inputs),
            constants=tuple(self._constants),
            outputs=returned,
            materialized=frozenset(self.tensor(name).name for name in materialized) & written,
            states=states,
            guard=guard,
        )

    def _variation(self, inputs: Sequence[str | float | None]) -> str | None:
        causes = (self._varies_with.get(operand) for operand in inputs if isinstance(operand, str))
        return next(filter(None, causes), None)

    def _define(self, tensors: Sequence[Tensor]) -> None:
        added: dict[str, Tensor] = {}
        for tensor in tensors:
            name = tensor.name
            require(
                name not in self.tensors and name not in added,
                f"'{name}' is written twice; each tensor has one value",
            )
            check_limits(f"'{name}'", tensor.shape)
            added[name] = tensor
        self.tensors |= added


def _results(
    operator: Operator, operands: Sequence[Tensor | Number | None], names: Sequence[str]
) -> list[Tensor]:
    tensors = [
        Tensor(str(each.value), (), each.dtype) if isinstance(each, Number) else each for each in operands
    ]
    results = as_tuple(operator.infer(*tensors))
    noun = "result" if len(results) == 1 else "results"
    require(len(results) == len(names), f"gives {len(results)} {noun}, but the output names {len(names)}")
    return [Tensor(name, result.shape, result.dtype) for name, result in zip(names, results, strict=True)]
