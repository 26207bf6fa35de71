"""The calls of dynfuse's operators that a model turns into, with their shapes and dtypes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.graph.builder import check_limits
from dynfuse.graph.operands import typed_operands
from dynfuse.ir.bounded import Bounded
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import Scalar, Size, Symbolic, is_symbolic
from dynfuse.ops import OPERATORS, Operator, as_tuple
from dynfuse.ops.rules import require
from dynfuse.tracing.folding import as_content, fold
from dynfuse.tracing.values import REFERENCE, Call, Value


class Trace:
    def __init__(self) -> None:
        #: By their numbers, and so each after those that it needs.
        self.values: list[Value] = []
        #: With their shapes, in which text names a param.
        self.inputs: dict[Value, Sequence[Size | str]] = {}
        self.params: dict[str, Symbolic] = {}
        self._transposed: dict[Value, Value] = {}

    def value(self, shape: Sequence[Size], dtype: DType, call: Call | None = None) -> Value:
        """The spec reads any intricate size off the tensor. So it does a -1 that `reshape` could not see."""
        known: Any = tuple(size if isinstance(size, int | Bounded) else 1 for size in shape)
        check_limits("a tensor", known)
        value = Value(len(self.values), (), dtype, call=call)
        value.shape = tuple(
            size if isinstance(size, int | Bounded) or size.is_simple_size() else value.measured(axis)
            for axis, size in enumerate(shape)
        )
        self.values.append(value)
        return value

    def input(self, name: str, shape: Sequence[Size | str], dtype: DType) -> Value:
        """Formulas read a param's size off its input, so that it is right even if an operator writes that."""
        value = self.value([1 if isinstance(size, str) else size for size in shape], dtype)
        value.name, self.inputs[value] = name, shape
        value.shape = tuple(
            self.params.setdefault(size, value.measured(axis)) if isinstance(size, str) else size
            for axis, size in enumerate(shape)
        )
        return value

    def constant(self, content: Array, dtype: DType) -> Value:
        value = self.value(content.shape, dtype)
        value.content = content
        return value

    def numbers(self, numbers: Scalar | Sequence[Scalar], dtype: DType = DType.I64) -> Value:
        return self.constant(as_content(numbers, dtype), dtype)

    def call(self, name: str, *operands: Value | Scalar | None, **attributes: Any) -> Value:
        (result,) = self.results(name, *operands, **attributes)
        return result

    def results(self, name: str, *operands: Value | Scalar | None, **attributes: Any) -> list[Value]:
        """Call an operator. Operands and attributes that are None are left out."""
        kind = OPERATORS[name]
        attributes = {key: value for key, value in attributes.items() if value is not None}
        given = [operand for operand in operands if operand is not None]
        roles = kind.operand_names(len(given))
        require(roles is not None, f"it has too few or too many inputs for {kind.signature()}")
        typed = (x for x, role in zip(given, roles or (), strict=True) if role not in kind.independent)
        dtype = next((x.dtype for x in typed if isinstance(x, Value)), DType.F32)
        inputs = tuple(x if isinstance(x, Value) else self.numbers(x, dtype) for x in given)

        operator = _validated(kind, attributes)
        tensors = [Tensor(value.name, value.shape, value.dtype) for value in inputs]  # type: ignore[arg-type]
        if tensors:
            typed_operands(operator, tensors)
        try:
            results = as_tuple(operator.infer(*tensors))
        except SpecError as error:
            error.cause = REFERENCE.sub(lambda match: self.values[int(match[1])].name, error.cause)
            raise
        if contents := fold(operator, inputs, results):
            return [self.constant(x, result.dtype) for x, result in zip(contents, results, strict=True)]
        call = Call(name, inputs, attributes)
        call.results = [self.value(result.shape, result.dtype, call) for result in results]
        return call.results

    def copy(self, x: Value) -> Value:
        """The result of a call, even if `x` is a constant."""
        call = Call("identity", (x,), {})
        call.results.append(copy := self.value(x.shape, x.dtype, call))
        return copy

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if tuple(shape) == x.shape:
            return x
        (source,) = x.operands("reshape") or (x,)
        return source if tuple(shape) == source.shape else self.call("reshape", source, shape=list(shape))

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        return x if tuple(shape) == x.shape else self.call("broadcast", x, shape=list(shape))

    def join(self, parts: Sequence[Value], axis: int) -> Value:
        return self.call("concat", *parts, axis=axis) if parts[1:] else parts[0]

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis % x.rank for axis in order]
        if x.call and x.operands("transpose"):
            earlier = x.call.attributes.get("perm") or range(x.rank)[::-1]
            x, order = x.call.inputs[0], [earlier[axis] % x.rank for axis in order]
        return x if order == sorted(order) else self.call("transpose", x, perm=order)

    def cast(self, x: Value, to: DType) -> Value:
        """Integers wrap, as they do in ONNX and PyTorch."""
        wraps = x.dtype.is_integer and to.is_integer
        return x if x.dtype is to else self.call("cast", x, to=to, overflow="wrap" if wraps else None)

    def cut(self, x: Value, axis: int, start: Size, end: Size | None, step: int = 1) -> Value:
        return self.call("slice", x, starts=[start], ends=[end], axes=[axis % x.rank], steps=[step])

    def transposed_weights(self, matrix: Value) -> Value:
        """A constant that takes the place of `matrix`, and its name."""
        assert matrix.content is not None
        if matrix not in self._transposed:
            self._transposed[matrix] = self.constant(matrix.content.T, matrix.dtype)
            self._transposed[matrix].name = matrix.name
        return self._transposed[matrix]


def _validated(kind: type[Operator], attributes: Mapping[str, Any]) -> Operator:
    """Symbolic numbers are checked as if they were 1."""

    def mapped(item: Any, function: Callable[[Symbolic], Any]) -> Any:
        if isinstance(item, list | tuple):
            return tuple(mapped(each, function) for each in item)
        return function(item) if isinstance(item, Symbolic) else item

    operator = kind(**{key: mapped(item, lambda _: 1) for key, item in attributes.items()})
    symbolic = {key: mapped(item, lambda x: x) for key, item in attributes.items() if is_symbolic(item)}
    return operator.model_copy(update=symbolic)
