"""Builds a graph one operation at a time, refusing each mistake where it is made."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from dynfuse.errors import Location, SpecError, suggestion
from dynfuse.graph.gradients import Backpropagation
from dynfuse.graph.model import Graph, Number, Operation, Stage
from dynfuse.graph.operands import typed_operands
from dynfuse.graph.untyped import Input, UntypedResults, takes_any_dtype
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Tensor
from dynfuse.ops import Operator, as_tuple
from dynfuse.ops.gradients import Grad
from dynfuse.ops.rules import require
from dynfuse.ops.sources import Identity

MAX_RANK = 8
#: Keeps every offset in bytes well inside 64 bits.
MAX_ELEMENTS = 2**56

#: The names of an operation's results, or a supply from which it takes as many as it needs.
Names = Sequence[str] | Iterator[str]


def check_limits(subject: str, shape: Shape) -> None:
    require(len(shape) <= MAX_RANK, f"{subject} has rank {len(shape)}, and the limit is {MAX_RANK}")
    require(math.prod(filter(None, shape)) <= MAX_ELEMENTS, f"{subject} is too large: {list(shape)}")


class GraphBuilder:
    """An operation may read only tensors that were added before it, so the graph is acyclic."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.operations: list[Operation] = []
        self._inputs: list[str] = []
        self._constants: list[str] = []
        #: For each tensor that the prepare stage cannot read, the first cause of that.
        self._varies_with: dict[str, str] = {}
        self._untyped = UntypedResults()
        #: The copies of each untyped result that a reader has taken in another dtype.
        self._retyped: dict[str, dict[str, None]] = defaultdict(dict)
        #: Results that are dropped if nothing reads them: those with such copies, and a gradient's parts.
        self._optional: set[str] = set()
        self._grads: list[Operation] = []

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
        inputs: Sequence[Input],
        outputs: Names,
        stage: Stage | None = None,
        location: Location | None = None,
        declared: DType | None = None,
    ) -> None:
        """Without a `stage`, an operation is prepared if it can be.

        A result that would be untyped takes the dtype that is `declared` for it.
        """
        declared = declared if takes_any_dtype(operator) and declared in operator.accepts.members else None
        try:
            given = self._given(operator, inputs, stage, declared)
            if isinstance(operator, Grad):
                assert isinstance(outputs, Sequence)
                self._add_gradients(name, given, outputs, stage, location)
                return
            self._append(name, operator, given, outputs, stage, location, declared)
        except SpecError as error:
            raise SpecError(f"{operator.name}: {error.cause}", location) from None
        operation = self.operations[-1]
        if not declared and self.tensors[operation.outputs[0]].dtype is DType.F32:
            self._untyped.note(operation, inputs, stage)

    def _given(
        self, operator: Operator, inputs: Sequence[Input], stage: Stage | None, declared: DType | None
    ) -> list[Tensor | float | None]:
        given = [self.tensor(operand) if isinstance(operand, str) else operand for operand in inputs]
        if not any(operand in self._untyped for operand in inputs):
            return given
        is_run = stage is Stage.RUN or bool(self._variation(inputs))
        dtypes = self._untyped.wanted_dtypes(operator, inputs, self.tensors, declared)
        return [
            self.read_as(each.name, dtype, is_run) if isinstance(each, Tensor) else each
            for each, dtype in zip(given, dtypes, strict=True)
        ]

    def _add_gradients(
        self,
        name: str,
        given: Sequence[Tensor | float | None],
        outputs: Sequence[str],
        stage: Stage | None,
        location: Location | None,
    ) -> None:
        _results(Grad(), typed_operands(Grad(), given), outputs)
        y, *xs = names = [each.name if isinstance(each, Tensor) else "" for each in given]
        require(all(names), "y and each x must be a tensor, not a number")
        stage = stage or (Stage.RUN if self._variation(names) else Stage.PREPARE)
        if not any(each in self._untyped for each in names):  # Only this builder knows their copies.
            self._grads.append(Operation(name, Grad(), tuple(names), tuple(outputs), stage, location))
        start = len(self.operations)
        copies = [[x, *self._retyped.get(x, ())] for x in xs]
        gradients = Backpropagation(self, stage, location).gradients(y, copies)
        self._optional.update(part for each in self.operations[start:] for part in each.outputs)
        for output, gradient in zip(outputs, gradients, strict=True):
            label = name if output == outputs[0] else f"{name}#{output}"
            self._append(label, Identity(), [self.tensors[gradient.name]], [output], stage, location, None)

    def read_as(self, name: str, dtype: DType, is_run: bool) -> Tensor:
        """The tensor for a reader of this dtype. It differs only if it is untyped, and can take the dtype."""
        if name not in self._untyped or dtype is DType.F32 or dtype not in self._untyped[name].dtypes:
            return self.tensors[name]
        names: dict[str, str] = {}
        for each in self._untyped[name].with_sources():
            operation = each.operation
            # Stored by the prepare stage, a number would lose f32's range and precision.
            is_late = is_run and dtype.is_half and operation.stage is Stage.PREPARE and not each.stage
            suffix = f"#{dtype}#run" if is_late else f"#{dtype}"
            names |= {output: output + suffix for output in operation.outputs}
            if (outputs := [names[output] for output in operation.outputs])[0] not in self.tensors:
                given = [self.tensors[names.get(x, x)] if isinstance(x, str) else x for x in each.inputs]
                stage = Stage.RUN if is_late else each.stage
                self._append(
                    operation.name + suffix,
                    operation.operator,
                    given,
                    outputs,
                    stage,
                    operation.location,
                    dtype,
                )
        for original, copy in names.items():
            self._retyped[original][copy] = None
        self._optional.update(names)
        return self.tensors[names[name]]

    def _append(
        self,
        name: str,
        operator: Operator,
        given: Sequence[Tensor | float | None],
        names: Names,
        stage: Stage | None,
        location: Location | None,
        of_numbers: DType | None,
    ) -> None:
        operands = typed_operands(operator, given, of_numbers)
        named = tuple(operand.name if isinstance(operand, Tensor) else operand for operand in operands)
        variation = self._variation(named)
        if not variation and Operation(name, operator, named, (), Stage.RUN).sizes:
            variation = "a run-time size"
        require(not (variation and stage is Stage.PREPARE), f"stage is prepare, but it needs {variation}")
        require(not (variation and operator.needs_constants), f"takes a constant, but needs {variation}")
        self._define(results := _results(operator, operands, names))
        outputs = tuple(result.name for result in results)
        stage = stage or (Stage.RUN if variation else Stage.PREPARE)
        if stage is Stage.RUN:
            for output in outputs:
                self._varies_with[output] = variation or f"'{output}', which is computed in the run stage"
        self.operations.append(Operation(name, operator, named, outputs, stage, location))

    def finish(
        self,
        outputs: Iterable[str],
        materialized: Iterable[str] = (),
        states: Mapping[str, str] | None = None,
        guard: str | None = None,
    ) -> Graph:
        """`states` give each state's next value, which becomes an output too."""
        states = dict(states or {})
        written = {output for operation in self.operations for output in operation.outputs}
        returned = tuple(dict.fromkeys([*outputs, *states.values()]))
        for name in returned:
            require(self.tensor(name).name in written, f"no operator writes '{name}', so it is not an output")
        stored = frozenset(self.tensor(name).name for name in materialized) & written
        unread = self._unread({*returned, *stored})
        return Graph(
            tensors={name: tensor for name, tensor in self.tensors.items() if name not in unread},
            operations=tuple(each for each in self.operations if each.outputs[0] not in unread),
            inputs=tuple(self._inputs),
            constants=tuple(self._constants),
            outputs=returned,
            materialized=stored,
            states=states,
            guard=guard,
            grads=tuple(self._grads),
        )

    def _unread(self, needed: set[str]) -> set[str]:
        unread: set[str] = set()
        for operation in reversed(self.operations):
            if operation.outputs[0] in self._optional and needed.isdisjoint(operation.outputs):
                unread.update(operation.outputs)
            else:
                needed.update(operation.reads)
        return unread

    def _variation(self, inputs: Sequence[object]) -> str | None:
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


def _results(operator: Operator, operands: Sequence[Tensor | Number | None], names: Names) -> list[Tensor]:
    tensors = [
        Tensor(str(each.value), (), each.dtype) if isinstance(each, Number) else each for each in operands
    ]
    results = as_tuple(operator.infer(*tensors))
    if isinstance(names, Iterator):
        names = list(islice(names, len(results)))
    noun = "result" if len(results) == 1 else "results"
    require(len(results) == len(names), f"gives {len(results)} {noun}, but the output names {len(names)}")
    return [Tensor(name, result.shape, result.dtype) for name, result in zip(names, results, strict=True)]
