"""Walks a model's nodes, through functions and decided branches, and collects all that it must refuse."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from onnx.shape_inference import InferenceError

from dynfuse.errors import SpecError
from dynfuse.ir.expr import Tensor
from dynfuse.onnx_import.converters import CONVERTERS
from dynfuse.onnx_import.converters.context import NodeContext, UnknownError
from dynfuse.onnx_import.idioms import recognised
from dynfuse.onnx_import.refusals import Finding, require_text
from dynfuse.onnx_import.schemas import check_dtypes, checked_schema, function_body, without_blanks
from dynfuse.onnx_import.tensors import read_tensor
from dynfuse.ops import as_tuple
from dynfuse.ops.rules import require
from dynfuse.ops.sizes import UndecidedError
from dynfuse.spec.data.sources import Source
from dynfuse.tracing.trace import Trace
from dynfuse.tracing.values import Value

_DEEPEST_NESTING = 32
#: What converters and the onnx library meet in a node whose attributes do not fit its inputs.
_MISFITS = (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError, InferenceError)


@dataclass(frozen=True)
class Scope:
    """A graph, or one call of a function."""

    #: None for a name whose node was refused.
    values: MutableMapping[str, Value | None]
    opsets: Mapping[str, int]
    #: Those of the node that called the function.
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    #: The optional inputs that the call left out.
    absent: frozenset[str] = frozenset()
    #: The model's nodes that lead here, as (operator, name).
    callers: tuple[tuple[str, str], ...] = ()
    #: Whether its tensors keep their names. A standard function's are of no use to a reader.
    is_named: bool = True


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}


class Walker:
    def __init__(
        self, model: onnx.ModelProto, trace: Trace, replacements: Mapping[str, Source], path: Path | None
    ) -> None:
        self.findings: list[Finding] = []
        #: The names of the model's constants, and of those among them that were replaced.
        self.constants: set[str] = set()
        self.replaced: set[str] = set()
        self._replacements, self._path = replacements, path
        self._trace = trace
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    def graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Value | None]:
        for tensor in graph.initializer:
            if tensor.name not in scope.values:
                try:
                    own = self._trace.constant(*read_tensor(tensor, self._path))
                    scope.values[tensor.name] = value = self._constant(tensor.name, own)
                    value.name = tensor.name
                except SpecError as error:
                    scope.values[tensor.name] = None
                    self.findings.append(Finding(f"the weights '{tensor.name}'", error.cause))
        for sparse in graph.sparse_initializer:
            scope.values[sparse.values.name] = None
            self.findings.append(
                Finding(f"the weights '{sparse.values.name}'", "sparse data is not supported")
            )
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def _constant(self, name: str, own: Value) -> Value:
        """The model's own, or what the caller replaces it with."""
        self.constants.add(name)
        source = self._replacements.get(name)
        # A matrix that fits only when transposed is bound to the spec's tensor, as `linear` takes it.
        if source is None or (own.rank == 2 and own.shape != source.shape == own.shape[::-1]):
            return own
        self.replaced.add(name)
        return self._trace.constant(source.load(Tensor(name, source.shape or (), own.dtype)), own.dtype)

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[Value | None]:
        readers = Counter([*outputs, *(name for node in nodes for name in node.input)])
        for proto in _needed(nodes, outputs):
            label = proto.name or next(filter(None, proto.output), "")
            try:
                results = self._node(proto, label, scope, readers)
            except (SpecError, *_MISFITS) as error:
                self._refuse(proto.op_type, label, error, scope)
                results = []
            for position, name in enumerate(proto.output):
                value = results[position] if position < len(results) else None
                if value and value.is_numeric and not scope.callers:
                    value = self._constant(name, value)
                scope.values[name] = value
                if value:
                    value.name = value.name or (name if scope.is_named else "")
                    value.readers += readers[name] - (not scope.is_named and name in outputs)
        return [self._look_up(name, scope) for name in outputs]

    def _refuse(self, operator: str, label: str, error: Exception, scope: Scope) -> None:
        cause = error.cause if isinstance(error, SpecError) else f"it is malformed: {error}".splitlines()[0]
        wanted = (
            frozenset(getattr(error, "inputs", ()))
            if isinstance(error, UnknownError | UndecidedError)
            else None
        )
        path = [*scope.callers, (operator, label)]
        subject = " in ".join(str(operator) for operator, _ in reversed(path))
        self.findings.append(Finding(subject, cause, label if scope.is_named else path[0][1], wanted))

    def _look_up(self, name: str, scope: Scope) -> Value | None:
        require(name in scope.values, f"'{name}' is used, but no earlier node computes it")
        return scope.values[name]

    def _node(
        self, proto: onnx.NodeProto, label: str, scope: Scope, readers: Counter[str]
    ) -> Sequence[Value | None]:
        """No results if an input is missing because of an earlier refusal."""
        require_text(proto.op_type, *proto.input, *proto.output)
        proto = _bound(proto, scope)
        inputs = [self._look_up(name, scope) if name else None for name in proto.input]
        require(len(scope.callers) < _DEEPEST_NESTING, "functions or branches are nested too deeply")
        inner = replace(scope, callers=(*scope.callers, (proto.op_type, label)))
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._expand(function, proto, inputs, inner, function.attribute_proto)
        schema = checked_schema(proto, scope.opsets)
        if any(name and value is None for name, value in zip(proto.input, inputs, strict=True)):
            return []
        check_dtypes(schema, inputs)
        proto = without_blanks(proto, schema)
        is_used = [bool(name and readers[name]) for name in proto.output]
        node = NodeContext(self._trace, proto, schema, is_used, self._path)
        if proto.op_type == "If":
            branch = node["then_branch" if node.number(inputs[0], "its condition") else "else_branch"]
            own: dict[str, Value | None] = {}
            shadowed = {tensor.name for tensor in branch.initializer}
            outer = {name: value for name, value in scope.values.items() if name not in shadowed}
            return self.graph(branch, replace(inner, values=ChainMap(own, outer)))
        converter = CONVERTERS.get(proto.op_type)
        while inputs and inputs[-1] is None:
            inputs.pop()
        if converter and (converted := converter(node, *inputs)) is not None:
            results = as_tuple(converted)
            require(not any(is_used[len(results) :]), "only its first output is supported")
            return [recognised(self._trace, value) for value in results]
        body = function_body(schema, proto, inputs, scope.opsets[schema.domain])
        return self._expand(body, proto, inputs, replace(inner, is_named=False), node.attributes.values())

    def _expand(
        self,
        function: onnx.FunctionProto,
        proto: onnx.NodeProto,
        inputs: Sequence[Value | None],
        scope: Scope,
        defaults: Iterable[onnx.AttributeProto],
    ) -> list[Value | None]:
        given = {
            own: value for own, name, value in zip(function.input, proto.input, inputs, strict=False) if name
        }
        inner = replace(
            scope,
            values=given,
            opsets={**scope.opsets, **read_opsets(function.opset_import)},
            attributes={attribute.name: attribute for attribute in (*defaults, *proto.attribute)},
            absent=frozenset(function.input).difference(given),
        )
        wanted = [own for own, name in zip(function.output, proto.output, strict=False) if name]
        results = iter(self._nodes(function.node, wanted, inner))
        return [next(results, None) if name else None for name in proto.output]


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """A node that no output depends on need not be supported."""
    names, kept = set(outputs), []
    for node in reversed(nodes):
        if not names.isdisjoint(filter(None, node.output)):
            kept.append(node)
            pending = [node]
            while pending:
                names.update((inner := pending.pop()).input)
                for graph in (attribute.g for attribute in inner.attribute if attribute.HasField("g")):
                    pending += graph.node
                    names.update(output.name for output in graph.output)
    return kept[::-1]


def _bound(proto: onnx.NodeProto, scope: Scope) -> onnx.NodeProto:
    """A node of a function, with the call's attributes, and without the inputs that the call left out."""
    if not scope.callers and proto.domain != "ai.onnx":
        return proto
    inputs = ["" if name in scope.absent else name for name in proto.input]
    domain = "" if proto.domain == "ai.onnx" else proto.domain
    bound = onnx.NodeProto(
        op_type=proto.op_type, domain=domain, overload=proto.overload, input=inputs, output=proto.output
    )
    for attribute in proto.attribute:
        if given := scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound
