"""The pattern matcher. A pattern is written like the formula that it finds.

    x = Wildcard()

    @rule(x * Call(Sigmoid, x))
    def with_silu(match: Match) -> Replacement:
        return match.replaced_by(Silu(), match[x])

A pattern that appears twice stands for the same tensor both times. Sums and products match in either order.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from itertools import pairwise
from typing import Any

from dynfuse.graph import Graph, Number, Operation
from dynfuse.ir.bounded import highest, lowest
from dynfuse.ir.expr import Tensor
from dynfuse.ops import Operator
from dynfuse.ops.arithmetic import Add, Div, Mul, Sub
from dynfuse.transforms.editor import Editor, Operand, absorbing

#: The operations to put in place of a match's last one, or None to refuse the match.
Replacement = Sequence[Operation] | None


@dataclass(frozen=True)
class Match:
    editor: Editor
    operands: Mapping["Pattern", Operand]
    #: The operations that were matched. The first gives the result of the whole pattern.
    parts: tuple[Operation, ...] = ()

    def __contains__(self, pattern: "Pattern") -> bool:
        return pattern in self.operands

    def __getitem__(self, pattern: "Pattern") -> Operand:
        return self.operands[pattern]

    def tensor(self, pattern: "Pattern") -> Tensor:
        return self.editor.tensor(self[pattern])

    def operation(self, pattern: "Pattern") -> Operation:
        return next(part for part in self.parts if self[pattern] in part.outputs)

    def operator(self, pattern: "Pattern") -> Any:
        return self.operation(pattern).operator

    def number(self, pattern: "Pattern") -> float:
        operand = self[pattern]
        assert isinstance(operand, Number)
        return operand.value

    def including(self, *parts: Operation) -> "Match":
        return Match(self.editor, self.operands, (*self.parts, *parts))

    def is_self_contained(self) -> bool:
        """Whether only the last result is wanted elsewhere, so that a replacement leaves no part behind."""
        results = {part.outputs for part in self.parts}
        inputs = [operand for pattern, operand in self.operands.items() if isinstance(pattern, Wildcard)]
        return all(
            not (self.editor.is_stored(name) or name in inputs)
            and all(reader.outputs in results for reader in self.editor.readers(name))
            for part in self.parts[1:]
            for name in part.outputs
        )

    def replaced_by(self, operator: Operator, *inputs: Operand) -> list[Operation]:
        last, *others = self.parts
        return [absorbing(replace(last, operator=operator, inputs=inputs), others[::-1])]


class Pattern:
    def matches(self, operand: Operand, match: Match) -> Iterator[Match]:
        """Each way to extend `match` so that this pattern stands for `operand`."""
        if self not in match:
            for extended in self.ways(operand, match):
                yield Match(match.editor, {**extended.operands, self: operand}, extended.parts)
        elif match[self] == operand:
            yield match

    def ways(self, operand: Operand, match: Match) -> Iterator[Match]:
        """The same, for a pattern that `match` has not met yet."""
        raise NotImplementedError

    def __add__(self, other: "Pattern") -> "Pattern":
        return Call(Add, self, other)

    def __mul__(self, other: "Pattern") -> "Pattern":
        return Call(Mul, self, other)

    def __sub__(self, other: "Pattern") -> "Pattern":
        return Call(Sub, self, other)

    def __truediv__(self, other: "Pattern") -> "Pattern":
        return Call(Div, self, other)

    def __or__(self, other: "Pattern") -> "Pattern":
        return Either(self, other)


class Wildcard(Pattern):
    """Any tensor or number."""

    def ways(self, operand: Operand, match: Match) -> Iterator[Match]:
        yield match


def is_between(low: float, number: float, high: float) -> bool:
    """Strictly, and for every run-time size."""
    return bool(low < lowest(number) and highest(number) < high)


class Literal(Pattern):
    """This number, or by default any that is positive and finite."""

    def __init__(self, value: float | None = None) -> None:
        self._value = value

    def ways(self, operand: Operand, match: Match) -> Iterator[Match]:
        if isinstance(operand, Number) and (
            is_between(0, operand.value, math.inf) if self._value is None else operand.value == self._value
        ):
            yield match


class Call(Pattern):
    """The result of an operator with these inputs, or with any if none are given, and these attributes."""

    def __init__(self, kind: type[Operator], *inputs: Pattern, **attributes: object) -> None:
        self._kind, self._inputs, self._attributes = kind, inputs, attributes

    def ways(self, operand: Operand, match: Match) -> Iterator[Match]:
        writer = match.editor.writer(operand)
        if not (writer and type(writer.operator) is self._kind):
            return
        has_attributes = all(getattr(writer.operator, key) == x for key, x in self._attributes.items())
        if not has_attributes or len(self._inputs) not in (0, len(writer.inputs)):
            return
        for inputs in (writer.inputs, writer.inputs[::-1]) if self._kind in (Add, Mul) else (writer.inputs,):
            found = [match.including(writer)]
            for pattern, given in zip(self._inputs, inputs, strict=False):
                found = [extended for each in found for extended in pattern.matches(given, each)]
            yield from found


class Either(Pattern):
    """The choices are tried in order."""

    def __init__(self, *choices: Pattern) -> None:
        self._choices = choices

    def ways(self, operand: Operand, match: Match) -> Iterator[Match]:
        for choice in self._choices:
            yield from choice.matches(operand, match)


class Repeated(Either):
    """`start`, after one operation that fits `step` was applied to it any of `counts` times."""

    def __init__(self, step: Callable[[Pattern], Pattern], start: Pattern, counts: Sequence[int]) -> None:
        self._stages = [start]
        for _ in range(max(counts)):
            self._stages.append(step(self._stages[-1]))
        super().__init__(*(self._stages[count] for count in counts))

    def steps(self, match: Match) -> Iterator[tuple[Operation, int]]:
        """Each operation in order, and which of its inputs the earlier result is."""
        for before, after in pairwise(stage for stage in self._stages if stage in match):
            yield match.operation(after), match.operation(after).inputs.index(match[before])


class Scaled(Repeated):
    """`start`, multiplied or divided by a few positive numbers, or by none."""

    def __init__(self, start: Pattern) -> None:
        super().__init__(lambda x: x * Literal() | x / Literal(), start, counts=(3, 2, 1, 0))

    def factor(self, match: Match) -> float:
        factor = 1.0
        for operation, position in self.steps(match):
            number = operation.inputs[1 - position]
            assert isinstance(number, Number)
            factor = factor * number.value if isinstance(operation.operator, Mul) else factor / number.value
        return factor


def rule(pattern: Pattern) -> Callable[[Callable[[Match], Replacement]], Callable[[Graph], Graph]]:
    """Turns a function of a match into a pass over a graph. Each operation gets its first replacement."""

    def as_pass(rewrite: Callable[[Match], Replacement]) -> Callable[[Graph], Graph]:
        @wraps(rewrite)
        def rewritten(graph: Graph) -> Graph:
            editor = Editor(graph)
            for last in editor.run_stage:
                for match in pattern.matches(last.outputs[0], Match(editor, {})):
                    if match.is_self_contained() and (replacement := rewrite(match)):
                        editor.substitute(last, replacement)
                        break
            return editor.finish()

        return rewritten

    return as_pass
