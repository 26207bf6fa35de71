"""The calls of dynfuse's operators that a model turns into, with their shapes and dtypes."""

from collections.abc import Sequence
from typing import Any

from dynfuse.graph.builder import check_limits
from dynfuse.graph.operands import typed_operands
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor
from dynfuse.ops import OPERATORS, Operator, as_tuple
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.reductions import Search
from dynfuse.ops.rules import require
from dynfuse.tracing.folding import as_content, fold
from dynfuse.tracing.shapes import symbolic_shapes
from dynfuse.tracing.symbols import Scalar, Size, is_symbolic
from dynfuse.tracing.values import Call, Value

#: A size whose expression is longer than this is read off its tensor instead.
_LONGEST_SIZE = 60


class Trace:
    def __init__(self) -> None:
        #: By their numbers, and so each after those that it needs.
        self.values: list[Value] = []
        self._transposed: dict[Value, Value] = {}

    def value(self, shape: Sequence[Size | None], dtype: DType, call: Call | None = None) -> Value:
        """A size that is None is left for the spec to read."""
        check_limits("a tensor", tuple(size if isinstance(size, int) else 1 for size in shape))
        value = Value(len(self.values), (), dtype, call=call)
        value.shape = tuple(
            value.measured(axis) if size is None or (call and len(str(size)) > _LONGEST_SIZE) else size
            for axis, size in enumerate(shape)
        )
        self.values.append(value)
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

        is_plain = not is_symbolic([[value.shape for value in inputs], list(attributes.values())])
        operator = kind(**attributes) if is_plain else kind.model_construct(**attributes)
        tensors = [Tensor(value.name, value.shape, value.dtype) for value in inputs]  # type: ignore[arg-type]
        if tensors:
            typed_operands(operator, tensors)
        call = Call(name, inputs, attributes)
        if is_plain:
            results = as_tuple(operator.infer(*tensors))
            if contents := fold(operator, inputs, results):
                return [self.constant(x, result.dtype) for x, result in zip(contents, results, strict=True)]
            call.results = [self.value(result.shape, result.dtype, call) for result in results]
        else:
            shapes = enumerate(symbolic_shapes(operator, inputs))
            call.results = [self.value(shape, _dtype(operator, dtype, at), call) for at, shape in shapes]
        return call.results

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if tuple(shape) == x.shape:
            return x
        (source,) = x.operands("reshape") or (x,)
        return source if tuple(shape) == source.shape else self.call("reshape", source, shape=list(shape))

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        return x if tuple(shape) == x.shape else self.call("broadcast", x, shape=list(shape))

    def cast(self, x: Value, to: DType) -> Value:
        """As ONNX does, where integers wrap."""
        wraps = x.dtype.is_integer and to.is_integer
        return x if x.dtype is to else self.call("cast", x, to=to, overflow="wrap" if wraps else None)

    def cut(self, x: Value, axis: int, start: Size, end: Size, step: int = 1) -> Value:
        return self.call("slice", x, starts=[start], ends=[end], axes=[axis % x.rank], steps=[step])

    def transposed_weights(self, matrix: Value) -> Value:
        """A constant that takes the place of `matrix`, and its name."""
        assert matrix.content is not None
        if matrix not in self._transposed:
            self._transposed[matrix] = self.constant(matrix.content.T, matrix.dtype)
            self._transposed[matrix].name = matrix.name
        return self._transposed[matrix]


def _dtype(operator: Operator, operands: DType, result: int) -> DType:
    if isinstance(operator, Search) or (operator.name, result) == ("top_k", 1):
        return DType.I64
    attributes = vars(operator)
    own = operator.result_dtype if isinstance(operator, Elementwise) else None
    return attributes.get("to") or attributes.get("dtype") or own or operands
