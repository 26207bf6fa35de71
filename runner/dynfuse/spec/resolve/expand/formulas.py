"""Evaluates one statement: numbers are folded, and what involves a tensor becomes a call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from dynfuse.errors import Location, SpecError, suggestion
from dynfuse.ir.dtypes import DType
from dynfuse.ops import OPERATORS, Operator
from dynfuse.spec.language.constant_expressions import (
    CONSTANTS,
    FUNCTIONS,
    NUMBER,
    Params,
    apply,
    constant,
    fold,
    look_up,
    operator_of,
    show,
    take,
)
from dynfuse.spec.language.params import placed, substitute, substitute_text
from dynfuse.spec.language.sections import Call, Entry, as_list
from dynfuse.spec.language.statements import Blocks, Statement
from dynfuse.spec.language.syntax import Instruction, Kind
from dynfuse.spec.language.validation import unknown, validate
from dynfuse.spec.resolve.expand.draft_graph import DraftGraph, Operand
from dynfuse.spec.resolve.expand.indexing import indexing_steps
from dynfuse.spec.resolve.expand.scheduler import Resumable


@dataclass(frozen=True)
class Request:
    """A call to make."""

    callee: str
    inputs: Sequence[Operand]
    #: An operator's inputs that were given by keyword.
    named_inputs: Mapping[str, Operand]
    attributes: Mapping[str, Any]
    #: Empty if the call is nested in another.
    targets: Sequence[str]
    location: Location
    #: False for a symbol such as `+`, which no block can hide.
    is_named: bool


@dataclass(frozen=True)
class _Word:
    """A bare or quoted word: a tensor as an operand, and text as an attribute."""

    text: str
    location: Location

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class _Tensor:
    name: str

    def __repr__(self) -> str:
        return self.name


def written_names(statement: Statement, params: Params) -> list[str]:
    """The names that a statement assigns."""
    node = statement.node
    with placed(node):
        if statement.formula is None:
            if missing := next((key for key in ("op", "output") if key not in node.value), None):
                raise _missing_key(statement, missing)
            written = {key: substitute(node.nearest(key), params) for key in ("op", "output")}
            return validate(Entry, written, node, "").output
        names = [_name(target, params) for target in statement.formula.targets]
        if not all(isinstance(name, str) and name for name in names):
            raise SpecError(f"cannot assign to {show(names)}: a result needs a name")
        return [str(name) for name in names]


def _missing_key(statement: Statement, missing: str) -> SpecError:
    for key in statement.node.value:
        if "did you mean" in (cause := unknown("key", key, [missing])) and key != "inputs":
            return SpecError(cause, statement.node.key_location(key))
    return SpecError(f"'{missing}' is required: an entry is {{op, inputs, output}}, or 'name = expression'")


def _name(instruction: Instruction, params: Params) -> Any:
    if instruction.kind is Kind.PARAM:
        return look_up(instruction.argument, params)
    return substitute_text(instruction.argument, params)


@dataclass
class Evaluation:
    draft: DraftGraph
    blocks: Blocks
    params: Params
    names: Mapping[str, Operand]
    call: Callable[[Request], Resumable[str]]
    #: Of what is being evaluated.
    location: Location = field(default_factory=Location)

    def run(self, statement: Statement, targets: Sequence[str]) -> Resumable[None]:
        node = statement.node
        self.location = node.location
        if statement.formula is None:
            attributes = substitute(node, self.params)
            callee, inputs = str(attributes.pop("op")), as_list(attributes.pop("inputs", None))
            del attributes["output"]
            yield from self._request(callee, inputs, attributes, targets, is_named=True)
            return
        stack: list[Any] = []
        last = statement.formula.code[-1]
        for instruction in statement.formula.code:
            self.location = node.inside(instruction.offset)
            operands = take(stack, instruction.arity)
            stack.append(
                (yield from self._step(instruction, operands, targets if instruction is last else ()))
            )
        if not isinstance(stack[0], _Tensor):
            yield from self._request("identity", stack, {}, targets)

    def _step(self, instruction: Instruction, operands: list[Any], targets: Sequence[str]) -> Resumable[Any]:
        match instruction.kind:
            case Kind.WORD | Kind.QUOTED:
                return _Word(_name(instruction, self.params), self.location)
            case Kind.PARAM:
                return _name(instruction, self.params)
            case Kind.CALL:
                return (yield from self._named_call(instruction.argument, operands, targets))
            case Kind.LIST:
                return fold(instruction, [_attribute(item) for item in operands])
        written, operands = operands, [self._resolve(operand) for operand in operands]
        if instruction.kind is Kind.SHAPE:
            return (yield from self._shape(operands[0]))
        if instruction.kind is Kind.INDEX and isinstance(operands[0], _Tensor):
            return (yield from self._index(operands[0], written[1:], targets))
        tensors = [operand for operand in operands if isinstance(operand, _Tensor)]
        if not tensors:
            return fold(instruction, operands)
        if instruction.kind not in (Kind.UNARY, Kind.BINARY):
            raise self._not_a_number(tensors[0], instruction)
        callee = operator_of(instruction)
        if callee not in OPERATORS:
            tensor = yield from self.draft.tensor(tensors[0].name, self.location)
            callee = f"{'logical' if tensor.dtype is DType.BOOL else 'bitwise'}_{callee}"
        return (yield from self._request(callee, written, {}, targets))

    def _named_call(
        self, keywords: Sequence[str], operands: list[Any], targets: Sequence[str]
    ) -> Resumable[Any]:
        named = dict(zip(keywords, take(operands, len(keywords)), strict=True))
        callee, inputs = str(_attribute(operands[0])), operands[1:]
        if callee.lower() in FUNCTIONS and not keywords and not self.blocks.find(callee):
            values = [self._resolve(operand) for operand in inputs]
            if values and all(isinstance(value, NUMBER) for value in values):
                return apply(callee.lower(), values)
        return (yield from self._request(callee, inputs, named, targets, is_named=True))

    def _shape(self, subject: Any) -> Resumable[list[int]]:
        if not isinstance(subject, _Tensor):
            raise SpecError(f"{show(subject)} is not a tensor, so it has no shape")
        return list((yield from self.draft.tensor(subject.name, self.location)).shape)

    def _index(self, subject: _Tensor, written: list[Any], targets: Sequence[str]) -> Resumable[_Tensor]:
        items, indices = [], []
        for item in map(self._resolve, written):
            if isinstance(item, list):
                raise SpecError(f"an index must be a number, a slice or a tensor, not the list {show(item)}")
            if isinstance(item, _Tensor):
                indices.append(item)
                item = yield from self.draft.tensor(item.name, self.location)
            items.append(item)
        steps = indexing_steps(tuple((yield from self._shape(subject))), items)
        for step in steps:
            inputs = [subject, *indices] if step[0] == "gather" else [subject]
            subject = yield from self._request(step[0], inputs, step[1], targets if step is steps[-1] else ())
        return subject

    def _not_a_number(self, tensor: _Tensor, instruction: Instruction) -> SpecError:
        role = "a slice's bound" if instruction.kind is Kind.SLICE else "a list's index"
        hint = "to gather a run of elements, write x[start + arange(stop=n)]"
        hint = f"the param is written ${tensor}" if tensor.name in self.params else hint
        return SpecError(f"{role} must be a number, not the tensor '{tensor}'; {hint}")

    def _request(
        self,
        callee: str,
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
        targets: Sequence[str],
        *,
        is_named: bool = False,
    ) -> Resumable[_Tensor]:
        operator = None if is_named and self.blocks.find(callee) else OPERATORS.get(callee.lower())
        roles = _input_keywords(operator, keywords) if operator and keywords else []
        attributes = {key: _attribute(value) for key, value in keywords.items() if key not in roles}
        operands = [self._operand(value) for value in inputs]
        named = {role: self._operand(keywords[role]) for role in roles if keywords[role] is not None}
        # Waiting here rather than in the call puts an unknown name's error on the name itself.
        for value in (*inputs, *(keywords[role] for role in named)) if operator else ():
            if isinstance(value, _Word) and isinstance(operand := self._operand(value), str):
                yield from self.draft.tensor(operand, value.location)
        request = Request(callee, operands, named, attributes, targets, self.location, is_named)
        return _Tensor((yield from self.call(request)))

    def _operand(self, value: Any) -> Operand:
        value = self._resolve(value)
        if isinstance(value, _Tensor):
            return value.name
        if not isinstance(value, NUMBER):
            raise SpecError(
                f"an input is a tensor or a number, not {show(value)}; attributes are given by name"
            )
        return cast(Operand, value)

    def _resolve(self, value: Any) -> Any:
        """Text that is no word comes from a param or a mapping, and may be a constant expression instead."""
        if not isinstance(value, _Word | str):
            return value
        name = value.text if isinstance(value, _Word) else str(value)
        if name in self.names:
            local = self.names[name]
            return _Tensor(local) if isinstance(local, str) else local
        if (isinstance(value, str) or name in CONSTANTS) and not self.draft.is_known(name):
            try:
                return constant(value if isinstance(value, str) else name)
            except SpecError:
                return _Tensor(name)
        return _Tensor(name)


def _input_keywords(operator: type[Operator], keywords: Iterable[str]) -> list[str]:
    """Those that name inputs, and so not attributes."""
    roles = operator.keywords()
    known = [*roles, *operator.model_fields, *Call.model_fields]
    for key in keywords:
        if key not in known and suggestion(key, known) and suggestion(key, known) == suggestion(key, roles):
            raise SpecError(f"{operator.name}: {unknown('input', key, roles)}")
    return [key for key in keywords if key in roles]


def _attribute(value: Any) -> Any:
    if isinstance(value, _Tensor):
        raise SpecError(
            "an attribute must be a number, a word or a list, not a tensor; a param is written $name"
        )
    return value.text if isinstance(value, _Word) else value
