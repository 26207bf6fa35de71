"""Counts what statements must at least expand to, so that too many are refused before any is built."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from dynfuse.errors import SpecError
from dynfuse.spec import size_limits
from dynfuse.spec.language.constant_expressions import Params, evaluate, whole_number
from dynfuse.spec.language.params import placed, resolve_params, substitute
from dynfuse.spec.language.sections import as_list
from dynfuse.spec.language.statements import Block, Blocks, Statement
from dynfuse.spec.language.syntax import Instruction, Kind
from dynfuse.spec.size_limits import Expansion

_WORDS = (Kind.WORD, Kind.QUOTED)
_OPERATORS = (Kind.UNARY, Kind.BINARY, Kind.INDEX)


class _Scope(NamedTuple):
    #: Those that are known so early.
    params: Params
    #: A block's inputs that may have been given numbers. Any other word is a tensor.
    numbers: frozenset[str]
    depth: int


class _Call(NamedTuple):
    block: Block
    #: Whether each input is sure to be a tensor.
    tensors: tuple[bool, ...]
    #: None where it is not known so early.
    attributes: dict[str, Any]


class Forecast:
    """What is in doubt counts as nothing: the limits are checked again as the graph is built."""

    def __init__(self, blocks: Blocks, params: Params) -> None:
        self._blocks = blocks
        self._params = params
        self._costs: dict[str, Expansion] = {}

    def check(self, statements: Sequence[Statement]) -> None:
        total, scope = Expansion(), _Scope(self._params, frozenset(), 0)
        for statement in statements:
            with placed(statement.node):
                self._add_statement(statement, scope, total)

    def _add_statement(self, statement: Statement, scope: _Scope, total: Expansion) -> None:
        if statement.formula:
            operations, calls = self._read_formula(statement.formula.code, scope)
        else:
            calls = list(self._read_mapping(statement, scope))
            operations = 0 if calls else 1
        total.add(operations, statement.length if scope.depth else 0)
        for call in calls if scope.depth < size_limits.BLOCK_DEPTH else ():
            count = 0
            with suppress(SpecError):
                count = max(0, whole_number(call.attributes.pop("repeat", 1)))
            if count:
                cost = self._cost(call, scope.depth + 1)
                total.add(count * cost.operations, count * cost.steps)

    def _read_formula(self, code: list[Instruction], scope: _Scope) -> tuple[int, list[_Call]]:
        operations, calls = 0, []
        # For each value, where its code starts, and whether it is sure to be a tensor.
        starts: list[int] = []
        tensors: list[bool] = []
        for position, (kind, argument, arity, _) in enumerate(code):
            if not arity:
                starts.append(position)
                tensors.append(kind in _WORDS and argument not in scope.numbers and "$" not in argument)
                continue
            first = len(starts) - arity
            if kind is Kind.CALL:
                inputs, callee = tensors[first + 1 : len(starts) - len(argument)], code[starts[first]]
                is_tensor = callee.kind is Kind.WORD and any(inputs)
                if callee.kind is Kind.WORD and (block := self._blocks.find(callee.argument)):
                    bounds = [*starts[len(starts) - len(argument) :], position]
                    values = (_known(code[start:end], scope.params) for start, end in pairwise(bounds))
                    calls.append(_Call(block, tuple(inputs), dict(zip(argument, values, strict=True))))
                    is_tensor = True
                else:
                    operations += is_tensor
            else:
                is_tensor = kind in _OPERATORS and any(tensors[first:])
                operations += is_tensor
            del starts[first + 1 :]
            tensors[first:] = [is_tensor]
        return operations if calls else max(operations, 1), calls

    def _read_mapping(self, statement: Statement, scope: _Scope) -> Iterator[_Call]:
        if block := next(filter(None, map(self._blocks.find, statement.callees())), None):
            attributes = {"repeat": None}
            with suppress(SpecError):
                attributes = substitute(statement.node, scope.params)
            yield _Call(block, (), attributes)

    def _cost(self, call: _Call, depth: int) -> Expansion:
        """Of one repetition."""
        block = call.block
        given = {name: value for name, value in call.attributes.items() if name in block.params}
        key = repr((block.name, call.tensors, given))
        if key not in self._costs:
            params = {
                name: value for name, value in self._params.items() if name not in (*block.params, "index")
            }
            if None not in given.values():
                with suppress(SpecError):
                    params |= resolve_params(block.params, given, params)
            written = block.node.child("inputs")
            inputs = [str(name) for name in as_list(written and written.plain())]
            numbers = set(inputs) - {name for name, sure in zip(inputs, call.tensors, strict=False) if sure}
            cost = Expansion(0, 1 + block.node.size)
            # With a param in its inputs' names, any word may be a number.
            for statement in () if "$" in "".join(inputs) else block.statements:
                self._add_statement(statement, _Scope(params, frozenset(numbers), depth), cost)
            self._costs[key] = cost
        return self._costs[key]


def _known(code: list[Instruction], params: Params) -> Any:
    with suppress(SpecError):
        return evaluate(code, params)
    return None
