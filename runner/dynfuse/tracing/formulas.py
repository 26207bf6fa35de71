"""Writes a trace as a spec's formulas and weights. Only what the outputs need is written."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from dynfuse.ir.bounded import Bounded
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.polynomials import Factor, Parameter
from dynfuse.ops import OPERATORS
from dynfuse.ops.elementwise import Elementwise
from dynfuse.ops.quantization import Scaling
from dynfuse.ops.rules import require
from dynfuse.spec.language.params import escaped
from dynfuse.tracing.values import REFERENCE, Call, Value

_HAS_OPERATOR = re.compile(r"^-|[ *]")
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "matmul": "@"}
_RESERVED_WORDS = ("true", "True", "false", "False", "None", "inf", "nan")
#: Of a nested call. The limit keeps lines short, and nesting shallow.
_LONGEST_NESTED = 120
#: Masks use numbers this large to stand for infinity, so a narrower type's greatest number will do.
_MASK_MAGNITUDE = 1e9


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def formula(number: object) -> str:
    """A run-time size is written in terms of params that are named after its parameters."""

    def name_of(factor: Factor) -> str:
        if isinstance(factor, Parameter):
            return f"${factor.name}"
        call: Any = factor
        function = "i64" if call.function == "trunc" else call.function
        return f"{function}({', '.join(map(formula, call.operands))})"

    return number.written(name_of) if isinstance(number, Bounded) else str(number)


class Writer:
    """`precision`, if given, replaces every float type."""

    def __init__(self, precision: DType | None) -> None:
        self._precision = precision
        self.formulas: list[str] = []
        self.weights: dict[str, Array] = {}
        #: However large, these are no masks.
        self._divisors: set[Value] = set()

    def dtype(self, own: DType) -> DType:
        return self._precision if self._precision and own.is_float else own

    def write(self, values: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        expressions, uses = self._needed(values, outputs)
        texts = {value.number: _spelt(value.name) for value in (*inputs, *outputs)}
        taken = {value.name for value in (*inputs, *outputs)}

        def name(value: Value) -> str:
            wanted = value.name or f"{value.call.operator if value.call else 'constant'}_{value.number}"
            taken.add(wanted := unused(wanted, taken))
            texts[value.number] = _spelt(wanted)
            return wanted

        for value in values:
            if value.is_numeric and uses[value.number]:
                self.weights[name(value)] = self._converted(value, self.dtype(value.dtype))
            if value.number not in expressions:
                continue
            text = REFERENCE.sub(lambda match: texts[int(match[1])], expressions[value.number])
            results = value.call.results if value.call else [value]
            if len(results) == uses[value.number] == 1 and not value.name and len(text) <= _LONGEST_NESTED:
                texts[value.number] = f"({text})" if value.call and _is_infix(value.call) else text
                continue
            for result in results:
                if result.number not in texts:
                    name(result)
            self.formulas.append(f"{', '.join(texts[result.number] for result in results)} = {text}")

    def _needed(
        self, values: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[dict[int, str], Counter[int]]:
        """The expression of each computed value, under its call's first result, and each one's uses."""
        expressions: dict[int, str] = {}
        uses = Counter(value.number for value in outputs)
        for value in reversed(values):
            if value.call and value is value.call.results[0]:
                if any(uses[result.number] for result in value.call.results):
                    expressions[value.number] = self._call(value.call)
            elif value.content is not None and not value.is_numeric and uses[value.number]:
                expressions[value.number] = self._assembled(value)
            uses.update(map(int, REFERENCE.findall(expressions.get(value.number, ""))))
        return expressions, uses

    def _call(self, call: Call) -> str:
        self._divisors.update(call.inputs[1:] if call.operator in ("div", "quantize") else ())
        inline = _numbers_among(call)
        operands = [self._number(value) if value in inline else value.reference for value in call.inputs]
        if _is_infix(call):
            terms = (f"({text})" if _HAS_OPERATOR.search(text) else text for text in operands)
            return f" {_INFIX[call.operator]} ".join(terms)
        fields = OPERATORS[call.operator].model_fields
        attributes = [
            f"{key}={self._literal(value)}"
            for key, value in call.attributes.items()
            if not _is_default(value, fields[key].default)
        ]
        return f"{call.operator}({', '.join([*operands, *attributes])})"

    def _assembled(self, value: Value) -> str:
        """A tensor of symbolic numbers."""
        assert value.content is not None
        parts = [f"cast({self._literal(x)}, to={self.dtype(value.dtype)})" for x in value.content.flat]
        joined = f"concat({', '.join(f'{part}[None]' for part in parts)}, axis=0)" if parts[1:] else parts[0]
        return f"reshape({joined}, shape={list(value.shape)})" if value.rank else joined

    def _number(self, value: Value) -> str:
        if not (value.is_numeric and value.dtype.is_float):
            return self._literal(value.scalar)
        return str(self._converted(value, self.dtype(value.dtype).computed).flat[0])

    def _literal(self, item: Any) -> str:
        match item:
            case list() | tuple():
                return f"[{', '.join(map(self._literal, item))}]"
            case DType():
                return self.dtype(item)
            case str():
                return item if item.isidentifier() and item not in _RESERVED_WORDS else repr(item)
            case bool():
                return str(item).lower()
        return formula(item)

    def _converted(self, value: Value, stored: DType) -> Array:
        assert value.content is not None
        content, dtype = value.content, self.dtype(value.dtype)
        if dtype is not value.dtype:
            greatest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
            content = content.astype(np.float64)
            is_mask = (abs(content) >= _MASK_MAGNITUDE) & np.isfinite(content) & (value not in self._divisors)
            content = np.where(is_mask, content.clip(-greatest, greatest), content)
            with np.errstate(over="ignore"):
                overflows = np.isinf(content.astype(stored.numpy)) & np.isfinite(content)
            require(not overflows.any(), f"'{value.name}' holds numbers too large for {dtype}; try bf16")
        return np.asarray(content, stored.numpy, order="C")


def _spelt(name: str) -> str:
    is_bare = name.isascii() and name.isidentifier() and name not in _RESERVED_WORDS
    text = repr(escaped(name))
    return name if is_bare else text if '"' in text else f'"{text[1:-1]}"'


def _is_infix(call: Call) -> bool:
    return call.operator in _INFIX and not call.attributes


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(default, tuple) and isinstance(value, list):
        return all((item,) == default for item in value)
    return bool(value == default)


def _numbers_among(call: Call) -> set[Value]:
    """The operands to write as numbers. A tensor must remain, to give them their dtype and rank."""
    kind = OPERATORS[call.operator]
    if issubclass(kind, Scaling):
        return _plain_factors(call)
    if not issubclass(kind, Elementwise):
        return set()
    shared = [x for x, role in zip(call.inputs, kind.operands, strict=False) if role not in kind.independent]
    scalars = {value for value in shared if value.scalar is not None}
    rank = max((value.rank for value in call.inputs if value not in scalars), default=0)
    deepest = max(shared, key=lambda value: value.rank)
    return scalars - {deepest} if scalars.issuperset(shared) or deepest.rank > rank else scalars


def _plain_factors(call: Call) -> set[Value]:
    """A scale of 1, and the one zero point of 8-bit codes. As numbers, the compiler can simplify them."""
    x, scale, *shifts = call.inputs
    is_byte = call.operator == "quantize" or x.dtype.itemsize == 1
    zeros = {zero for zero in shifts[:1] if is_byte and zero.dtype.is_integer and zero.scalar is not None}
    is_unit = scale.scalar == 1 and "to" in call.attributes
    return (zeros | {scale} if is_unit else zeros) - {x}
