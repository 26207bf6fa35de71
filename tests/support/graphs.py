"""Graphs built straight from arrays, for tests of the layers below the spec."""

from pathlib import Path

import numpy as np

from dynfuse.graph import GraphBuilder, Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import is_symbolic
from dynfuse.ops import OPERATORS, as_tuple
from dynfuse.reference import evaluate
from dynfuse.spec.language.validation import validate
from dynfuse.spec.yaml.nodes import Origin, YamlNode
from dynfuse.transforms import rewrite_graph


class Sketch:
    """Each method gives the name of a new tensor. An operation is named after its first result."""

    def __init__(self):
        self.builder = GraphBuilder()
        self.arrays = {}
        self._count = 0

    def _name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def input(self, array, constant=False, name=None):
        name = name or self._name("x")
        self.arrays[name] = array
        tensor = Tensor(name, array.shape, DType(array.dtype.name))
        (self.builder.add_constant if constant else self.builder.add_input)(tensor)
        return name

    def constant(self, array):
        return self.input(array, constant=True)

    def op(self, operator, *inputs, results=1, stage=None, **attributes):
        """An array among the inputs becomes an input of the graph."""
        add = self.constant if OPERATORS[operator].needs_constants else self.input
        operands = [add(each) if isinstance(each, np.ndarray) else each for each in inputs]
        outputs = tuple(self._name(operator) for _ in range(results))
        made = _operator(OPERATORS[operator], attributes).seeded(0, outputs[0])
        self.builder.add_operation(outputs[0], made, operands, outputs, stage)
        return outputs if results > 1 else outputs[0]

    def graph(self, *outputs, materialized=()):
        return self.builder.finish(outputs, materialized)

    def values(self, *outputs, **options):
        return evaluate(self.graph(*outputs), self.arrays, **options)


def _operator(kind, attributes):
    if is_symbolic(list(attributes.values())):
        return validate(kind, attributes, YamlNode(None, Origin(None, Path())), kind.name)
    return kind(**attributes)


def reference_of(operator, *inputs, **attributes):
    """One operator's result, or a tuple of them."""
    sketch = Sketch()
    outputs = sketch.op(operator, *inputs, **attributes)
    values = sketch.values(*as_tuple(outputs))
    return values[outputs] if isinstance(outputs, str) else tuple(values.values())


def rewritten(sketch, *outputs, materialized=()):
    """The rewritten graph, after checking that it is well formed and gives the same values."""
    graph = sketch.graph(*outputs, materialized=materialized)
    result = rewrite_graph(graph)
    stages = dict.fromkeys(graph.inputs, Stage.RUN) | dict.fromkeys(graph.constants, Stage.PREPARE)
    for operation in result.operations:
        assert {stages[name] for name in operation.reads} <= {Stage.PREPARE, operation.stage}
        assert stages.keys().isdisjoint(operation.outputs)
        stages |= dict.fromkeys(operation.outputs, operation.stage)
    assert stages.keys() == result.tensors.keys()
    assert {each.name for each in result.operations} <= {each.name for each in graph.operations}
    got, wanted = (evaluate(each, sketch.arrays, keep=materialized) for each in (result, graph))
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], rtol=1e-5, atol=1e-5, strict=True)
    return result


def run_stage(graph):
    """The names of the operators that run on every call."""
    return [operation.operator.name for operation in graph.operations if operation.stage is Stage.RUN]
