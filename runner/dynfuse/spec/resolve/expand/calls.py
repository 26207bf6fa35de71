"""Expands statements: a call of an operator becomes an operation, and a call of a block more statements."""

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dynfuse.errors import Location, SpecError, suggestion
from dynfuse.graph.model import Stage
from dynfuse.graph.operands import in_order
from dynfuse.ir.bounded import asked_by
from dynfuse.ir.expr import Tensor
from dynfuse.ops import OPERATORS
from dynfuse.spec import size_limits
from dynfuse.spec.language.constant_expressions import Params, check_size
from dynfuse.spec.language.params import named_entries, placed, resolve_params, substitute
from dynfuse.spec.language.sections import BlockCall, Call, Signature
from dynfuse.spec.language.statements import Block, Blocks, Statement
from dynfuse.spec.language.validation import unknown, validate
from dynfuse.spec.resolve.expand.draft_graph import DraftGraph, Operand
from dynfuse.spec.resolve.expand.formulas import Evaluation, Request, written_names
from dynfuse.spec.resolve.expand.scheduler import Job, Resumable
from dynfuse.spec.resolve.expand.size_forecast import Forecast
from dynfuse.spec.yaml.nodes import YamlNode, from_python


@dataclass(frozen=True)
class Scope:
    """The top level, or one call of a block."""

    params: Params
    block: str | None = None
    prefix: str = ""
    #: What each local name stands for in the graph.
    names: Mapping[str, Operand] = field(default_factory=dict)
    stage: Stage | None = None
    depth: int = 0
    #: How often the repeats around it run it.
    repeats: int = 1
    #: Those of `params` that are the block's own.
    local_params: Params = field(default_factory=dict)
    #: Within an optimiser, the weight whose shape and dtype its states have by default.
    weight: Tensor | None = None


@dataclass
class _Site:
    """One statement in one scope."""

    scope: Scope
    node: YamlNode
    #: Starts the names of its temporaries, and of the local tensors of blocks that it calls.
    result: str
    counts: Counter[str] = field(default_factory=Counter)


class Expander:
    def __init__(self, draft: DraftGraph, blocks: Blocks, params: Params) -> None:
        self._draft = draft
        self._blocks = blocks
        self._params = params

    def top_level(self, statements: Sequence[Statement]) -> list[Job]:
        Forecast(self._blocks, self._params).check(statements)
        scope = Scope(self._params)
        return [
            self._job(statement, written_names(statement, scope.params), scope) for statement in statements
        ]

    def optimizer_call(
        self, block: Block, weight: Tensor, gradient: str, params: Params, result: str, node: YamlNode
    ) -> Job:
        def run() -> Resumable[None]:
            request = Request(block.name, [weight.name, gradient], {}, {}, [result], node.location, True)
            scope = Scope({}, block.name, f"{result}/", depth=1, weight=weight)
            with placed(node.nearest("optimizer"), "train"):
                yield from self._call_block(block, request, self._given(block, params, node), None, scope)

        return Job(run(), (result,), node.location)

    def _job(self, statement: Statement, written: list[str], scope: Scope) -> Job:
        targets = tuple(str(scope.names.get(name, name)) for name in written)
        site = _Site(scope, statement.node, scope.prefix + written[0])
        return Job(self._run(statement, targets, site), targets, statement.node.location)

    def _run(self, statement: Statement, targets: Sequence[str], site: _Site) -> Resumable[None]:
        scope = site.scope
        evaluation = Evaluation(
            self._draft, self._blocks, scope.params, scope.names, lambda request: self._call(request, site)
        )
        try:
            self._draft.expansion.add(steps=statement.length if scope.block else 0)
            with asked_by(site.result):
                yield from evaluation.run(statement, targets)
        except SpecError as error:
            within = f" (in block '{scope.block}', called for '{scope.prefix[:-1]}')" if scope.block else ""
            raise SpecError(error.cause + within, error.location or evaluation.location) from None

    def _call(self, request: Request, site: _Site) -> Resumable[str]:
        """Returns the name of its first result."""
        block = self._blocks.find(request.callee) if request.is_named else None
        callee = block.name if block else request.callee.lower()
        if not block and callee not in OPERATORS:
            hint = suggestion(callee, [*OPERATORS, *self._blocks.by_name])
            raise SpecError(f"unknown operator '{request.callee}'{hint}")
        # A formula's attributes have no nodes of their own.
        node = (
            site.node
            if site.node.keys
            else YamlNode(None, site.node.origin, site.node.line, request.location.column)
        )
        model = BlockCall if block else Call
        common = {key: value for key, value in request.attributes.items() if key in model.model_fields}
        attributes = {key: value for key, value in request.attributes.items() if key not in common}
        call = validate(model, common, node, callee)
        label = site.result if request.targets else self._temporary(callee, site)
        stage = call.stage or site.scope.stage
        if block:
            assert isinstance(call, BlockCall)
            outer = site.scope
            inner = Scope(
                {}, callee, f"{label}/", {}, stage, outer.depth + 1, outer.repeats, {}, outer.weight
            )
            return (
                yield from self._call_block(
                    block, request, self._given(block, attributes, node), call.repeat, inner
                )
            )
        operator = validate(OPERATORS[callee], attributes, node, callee)
        outputs = request.targets or [label]
        name = site.scope.prefix + call.name if call.name else outputs[0]
        inputs = in_order(operator, request.inputs, request.named_inputs)
        yield from self._draft.add_operation(name, operator, inputs, outputs, stage, request.location)
        return outputs[0]

    def _temporary(self, callee: str, site: _Site) -> str:
        while True:
            site.counts[callee] += 1
            name = f"{site.result}/{callee}.{site.counts[callee]}"
            if name not in self._draft.scheduler.writers:
                return name

    def _given(self, block: Block, attributes: Params, node: YamlNode) -> Params:
        for key in attributes:
            if key not in block.params:
                raise SpecError(
                    f"{block.name}: {unknown('param', key, block.params)}", node.key_location(key)
                )
        for key, default in block.params.items():
            if default.is_null and key not in attributes:
                raise SpecError(f"{block.name}: the param '{key}' has no default, and must be given")
        return {key: check_size(value) for key, value in attributes.items()}

    def _call_block(
        self, block: Block, request: Request, given: Params, repeat: int | None, scope: Scope
    ) -> Resumable[str]:
        if scope.depth > size_limits.BLOCK_DEPTH:
            raise SpecError(
                f"blocks are nested deeper than the limit of {size_limits.BLOCK_DEPTH}, or in a cycle"
            )
        count = 1 if repeat is None else repeat
        size_limits.check_expansion(scope.repeats * count * max(1, len(block.statements)))
        inputs = list(request.inputs)
        if repeat is not None and not inputs:
            raise SpecError(f"{block.name}: 'repeat' chains a block through its first input, but it has none")
        if repeat == 0:
            if len(request.targets) > 1:
                raise SpecError(f"{block.name}: with repeat=0 the one result is the first input")
            target = request.targets[0] if request.targets else scope.prefix[:-1]
            yield from self._draft.copy(inputs[0], target, request.location)
            return target
        result = ""
        for index in range(count):
            counter = {} if repeat is None and "index" in self._params else {"index": index}
            outer: Params = ChainMap(counter, self._params)  # type: ignore[arg-type]
            params = {**counter, **resolve_params(block.params, given, outer)}
            this = replace(
                scope,
                params=ChainMap(params, self._params),  # type: ignore[arg-type]
                prefix=scope.prefix if repeat is None else f"{scope.prefix}{index}/",
                repeats=scope.repeats * count,
                local_params=params,
            )
            targets = request.targets if index == count - 1 else None
            result = yield from self._instantiate(block, inputs, targets, this, request.location)
            inputs[:1] = [result] if inputs else []
        return result

    def _instantiate(
        self,
        block: Block,
        inputs: list[Operand],
        targets: Sequence[str] | None,
        scope: Scope,
        location: Location,
    ) -> Resumable[str]:
        """`targets` is empty for a nested call, and None for a repetition that another follows."""
        draft, params, prefix = self._draft, scope.params, scope.prefix
        signature = _signature(block, params, len(inputs), None if targets is None else len(targets) or 1)
        draft.expansion.add(steps=1 + block.node.size)
        written = [written_names(statement, params) for statement in block.statements]
        computed = {name for names in written for name in names}
        declared = named_entries(block.node.nearest("tensors"), block.tensors, params)
        if clash := sorted((computed | set(declared)).intersection(signature.inputs)):
            cause = (
                f"block '{block.name}' writes or declares its input '{clash[0]}'; each tensor is written once"
            )
            raise SpecError(cause, block.node.nearest("inputs").location)

        names: dict[str, Operand] = {name: prefix + name for name in (*computed, *declared)}
        names |= zip(signature.inputs, inputs, strict=True)
        copies = []
        for output, target in zip(signature.output, targets or (), strict=False):
            del draft.scheduler.writers[target]
            if output in computed and names[output] == prefix + output:
                names[output] = target
                draft.alias(prefix + output, target, location)
            else:
                copies.append(
                    Job(draft.copy(names.get(output, output), target, location), (target,), location)
                )
        for name, node in declared.items():
            written_out = _shaped_like(scope.weight, node) if scope.weight and node.child("next") else node
            declaration = draft.settler.declare(prefix + name, written_out, scope.local_params)
            if name in computed:
                draft.declare_computed(str(names[name]), declaration)
            else:
                draft.declare_input(declaration, names)
        scope = replace(scope, names=names)
        yield [*(self._job(*pair, scope) for pair in zip(block.statements, written, strict=True)), *copies]
        result = names.get(signature.output[0], signature.output[0])
        if not isinstance(result, str) and not targets:
            yield from draft.copy(result, result := prefix + signature.output[0], location)
        return str(result)


def _shaped_like(weight: Tensor, state: YamlNode) -> YamlNode:
    defaults = from_python({"shape": weight.shape, "dtype": weight.dtype}, state.origin)
    return replace(state, value=defaults.value | state.value)


def _signature(block: Block, params: Params, inputs: int, results: int | None) -> Signature:
    written = {
        key: substitute(node, params) for key in Signature.model_fields if (node := block.node.child(key))
    }
    signature = validate(Signature, written, block.node, f"block '{block.name}'")
    if len(set(signature.inputs)) < len(signature.inputs):
        raise SpecError(f"block '{block.name}' names an input twice", block.node.nearest("inputs").location)
    if inputs != len(signature.inputs):
        raise SpecError(
            f"block '{block.name}' takes the inputs [{', '.join(signature.inputs)}], but got {inputs}"
        )
    if results not in (None, len(signature.output)):
        cause = f"block '{block.name}' gives [{', '.join(signature.output)}], but the call assigns {results}"
        raise SpecError(cause)
    return signature
