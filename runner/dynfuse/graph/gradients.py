"""Reverse-mode differentiation, which puts ordinary operations in the place of a `grad`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

from dynfuse.errors import Location
from dynfuse.graph.model import Number, Operation, Stage
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import equal
from dynfuse.ops import OPERATORS, Operator, as_tuple
from dynfuse.ops.formulas import Formulas, Gradients, Value

if TYPE_CHECKING:
    from dynfuse.graph.builder import GraphBuilder


class Backpropagation(Formulas):
    """Adds the operations of one `grad`. Those that the rules write in vain are dropped later."""

    def __init__(self, builder: "GraphBuilder", stage: Stage, location: Location | None) -> None:
        self._builder, self._stage, self._location = builder, stage, location
        #: New tensors are named after this one, whose gradient they pass on.
        self._subject = ""
        self._counts: Counter[str] = Counter()

    def gradients(self, y: str, xs: Sequence[Sequence[str]]) -> list[Value]:
        """Each of `xs` lists a tensor, and then its copies in other dtypes."""
        self._subject, result = y, self._value(y)
        seed = self._filled(1, result.shape, result.dtype)
        found = self._propagate([*self._builder.operations], [(result, seed)], [x for own in xs for x in own])
        self._subject = y
        return [
            self._total(self._value(own[0]), [found[name] for name in own if name in found]) for own in xs
        ]

    def call(self, name: str, /, *operands: Value | float | None, **attributes: Any) -> Any:
        return self.apply(OPERATORS[name].of(**attributes), *operands)

    def apply(self, operator: Operator, *operands: Value | float | None) -> Any:
        inputs = [(x.name if x.number is None else x.number) if isinstance(x, Value) else x for x in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = self._new_name()
        outputs = chain([name], iter(self._new_name, None))
        self._builder.add_operation(name, operator, inputs, outputs, self._stage, self._location)
        return _unwrapped(map(self._value, self._builder.operations[-1].outputs))

    def differentiate(self, function: Callable[..., Any], g: Any, *operands: Value | None) -> Gradients:
        # Copies keep the operands apart, though one may be another, or be computed from it.
        copies = [self.identity(x) if x and x.number is None else x for x in operands]
        start, subject = len(self._builder.operations), self._subject
        seeds = zip(as_tuple(function(*copies)), as_tuple(g), strict=True)
        used = [(result, seed) for result, seed in seeds if seed and not seed.is_zero]
        found = self._propagate(self._builder.operations[start:], used, [x.name for x in copies if x])
        self._subject = subject
        return tuple(x and found.get(x.name) for x in copies)

    def _propagate(
        self, operations: Sequence[Operation], seeds: Iterable[tuple[Value, Value]], xs: Iterable[str]
    ) -> dict[str, Value]:
        """The gradient of each tensor that lies between `xs` and the results that have `seeds`."""
        active = {name for name in xs if name and self._builder.tensors[name].dtype.is_float}
        for operation in operations:
            if not active.isdisjoint(operation.reads):
                active.update(y for y in operation.outputs if self._builder.tensors[y].dtype.is_float)
        found: dict[str, Value] = {}

        def accumulate(x: Value | None, gradient: Value | None) -> None:
            if x and gradient and x.name in active:
                found[x.name] = self._total(x, [*filter(None, [found.get(x.name)]), gradient])

        for pair in seeds:
            accumulate(*pair)
        for operation in reversed(operations):
            if active.isdisjoint(operation.reads) or found.keys().isdisjoint(operation.outputs):
                continue
            self._subject = operation.outputs[0].partition("#grad")[0]
            results, operands = (
                [*map(self._value, operation.outputs)],
                [*map(self._operand, operation.inputs)],
            )
            g = [found.get(y.name) or (self._total(y, []) if y.dtype.is_float else None) for y in results]
            gradients = operation.operator.gradient(self, _unwrapped(g), _unwrapped(results), *operands)
            for x, gradient in zip(operands, as_tuple(gradients), strict=False):
                accumulate(x, gradient)
        return found

    def _total(self, x: Value, gradients: Sequence[Value]) -> Value:
        if not gradients:
            return replace(self._filled(0, x.shape, x.dtype), is_zero=True)
        return reduce(self.add, (self._fitted(gradient, x) for gradient in gradients))

    def _fitted(self, gradient: Value, x: Value) -> Value:
        """In the shape and dtype of `x`. Along an axis that `x` was broadcast over, it is summed."""
        sizes = zip_longest(reversed(gradient.shape), reversed(x.shape[-len(gradient.shape) :]), fillvalue=1)
        axes = [
            -place for place, (given, own) in enumerate(sizes, 1) if given not in (1, own) and equal(own, 1)
        ]
        if axes:
            gradient = self.sum(gradient, axis=tuple(axes[::-1]), keepdims=True)
        gradient = gradient.reshaped(gradient.shape[max(len(gradient.shape) - len(x.shape), 0) :]).to(x.dtype)
        return gradient if gradient.shape == x.shape else self.broadcast(gradient, shape=x.shape)

    def _filled(self, number: float, shape: Shape, dtype: DType) -> Value:
        scalar: Value = self.cast(number, to=dtype)
        return self.broadcast(scalar, shape=shape) if shape else scalar

    def _operand(self, operand: str | Number | None) -> Value | None:
        if isinstance(operand, Number):
            return Value(self, "", (), operand.dtype, operand.value)
        return None if operand is None else self._value(operand)

    def _value(self, name: str) -> Value:
        tensor: Tensor = self._builder.tensors[name]
        return Value(self, name, tensor.shape, tensor.dtype)

    def _new_name(self) -> str:
        while True:
            self._counts[self._subject] += 1
            if (name := f"{self._subject}#grad.{self._counts[self._subject]}") not in self._builder.tensors:
                return name


def _unwrapped(values: Iterable[Value | None]) -> Any:
    first, *others = values
    return (first, *others) if others else first
