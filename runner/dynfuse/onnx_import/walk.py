"""Walks a model's nodes, through functions and subgraphs, and collects all that it must refuse."""

from collections import ChainMap
from collections.abc import Container, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

import onnx
from onnx.shape_inference import InferenceError

from dynfuse.errors import SpecError
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import UndecidedError
from dynfuse.onnx_import.control_flow import CONTROL_FLOW, Body
from dynfuse.onnx_import.converters.context import NodeContext, UnknownError
from dynfuse.onnx_import.model_trace import ModelTrace
from dynfuse.onnx_import.refusals import Finding, require_text
from dynfuse.onnx_import.schemas import (
    check_types,
    find_operator,
    function_body,
    pass_on_narrow_types,
    without_blanks,
)
from dynfuse.onnx_import.subgraphs import names_read, needed, repeated_apart
from dynfuse.onnx_import.tensors import read_tensor
from dynfuse.ops.rules import require
from dynfuse.spec.data.sources import Source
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
        self, model: onnx.ModelProto, trace: ModelTrace, replacements: Mapping[str, Source], path: Path | None
    ) -> None:
        self.findings: list[Finding] = []
        #: The names of the model's constants, and of those among them that were replaced.
        self.constants: set[str] = set()
        self.replaced: set[str] = set()
        self._replacements, self._path = replacements, path
        self._trace = trace
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    def graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Value | None]:
        self._initializers(graph, scope, given=scope.values)
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def _body(self, graph: onnx.GraphProto, scope: Scope) -> Body:
        """What a subgraph's inputs do not reach is converted once, however often it is called."""
        outer = replace(scope, values=ChainMap({}, scope.values))
        self._initializers(graph, outer, given=())
        inputs, outputs = ([each.name for each in side] for side in (graph.input, graph.output))
        once, repeated = repeated_apart(needed(graph.node, outputs), inputs)
        read = {*outputs, *(name for node in repeated for name in names_read(node))}
        self._nodes(once, [name for node in once for name in node.output if name and name in read], outer)

        def call(arguments: Sequence[Value]) -> list[Value]:
            require(len(arguments) == len(inputs), f"its subgraph must take {len(arguments)} inputs")
            own: dict[str, Value | None] = dict(zip(inputs, arguments, strict=True))
            inner = replace(scope, values=ChainMap(own, outer.values), is_named=scope.is_named and not inputs)
            results = self._nodes(repeated, outputs, inner)
            return list(filter(None, results)) if all(results) else []

        return call

    def _initializers(self, graph: onnx.GraphProto, scope: Scope, given: Container[str]) -> None:
        for tensor in graph.initializer:
            if tensor.name not in given:
                try:
                    own = self._trace.stored(read_tensor(tensor, self._path), tensor.data_type)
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

    def _constant(self, name: str, own: Value) -> Value:
        """The model's own, or what the caller replaces it with."""
        self.constants.add(name)
        source = self._replacements.get(name)
        # A matrix that fits only when transposed is bound to the spec's tensor, as `linear` takes it.
        if source is None or (own.rank == 2 and own.shape != source.shape == own.shape[::-1]):
            return own
        self.replaced.add(name)
        content = source.load(Tensor(name, source.shape or (), own.dtype))
        return self._trace.stored(content, self._trace.element_type(own))

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[Value | None]:
        read = {*outputs, *(name for node in nodes for name in names_read(node))}
        for proto in needed(nodes, outputs):
            label = proto.name or next(filter(None, proto.output), "")
            try:
                results = self._node(proto, label, scope, read)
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
        self, proto: onnx.NodeProto, label: str, scope: Scope, read: Container[str]
    ) -> Sequence[Value | None]:
        """No results if an input is missing because of an earlier refusal."""
        require_text(proto.op_type, *proto.input, *proto.output)
        proto = _bound(proto, scope)
        inputs = [self._look_up(name, scope) if name else None for name in proto.input]
        require(len(scope.callers) < _DEEPEST_NESTING, "functions or branches are nested too deeply")
        inner = replace(scope, callers=(*scope.callers, (proto.op_type, label)))
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._expand(function, proto, inputs, inner, function.attribute_proto)
        schema, converter = find_operator(proto, scope.opsets)
        if any(name and value is None for name, value in zip(proto.input, inputs, strict=True)):
            return []
        check_types(self._trace, schema, inputs)
        proto = without_blanks(proto, schema)
        is_used = [bool(name) and name in read for name in proto.output]
        node = NodeContext(self._trace, proto, schema, is_used, self._path)
        while inputs and inputs[-1] is None:
            inputs.pop()
        if not proto.domain and proto.op_type in CONTROL_FLOW:
            return CONTROL_FLOW[proto.op_type](node, lambda graph: self._body(graph, inner), *inputs)
        if converter and (converted := converter(node, *inputs)) is not None:
            results = [converted] if isinstance(converted, Value) else converted
            for position, result in zip_longest(range(len(is_used)), results[: len(is_used)]):
                require(result or not is_used[position], f"its output {position + 1} is not supported")
            pass_on_narrow_types(self._trace, schema, inputs, results)
            return results
        body = function_body(self._trace, schema, proto, inputs, scope.opsets[schema.domain])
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
