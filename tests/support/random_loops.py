"""Random specs with states, steps and buckets, and random ways to drive their loops.

`Stepper` says what a loop means. It shares nothing with dynfuse but the graph of one step.
"""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.graph import GraphBuilder, Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ops import OPERATORS
from tests.support import random_states
from tests.support.random_decoders import Extent
from tests.support.random_graphs import MOVES, RandomGraph
from tests.support.random_moves import need, with_size
from tests.support.uncertainty import UnpredictableError, Value, results_of

#: A loop takes many steps only if one has fewer elements than this.
_FEW_ELEMENTS = 5_000


class Visit(NamedTuple):
    """One call on a loop."""

    #: "whole" is `Pipeline.run`; "run" and "stream" go on, the stream being left after `count` steps.
    method: str
    count: int
    #: Inputs and core states that it replaces.
    inputs: dict
    resets_first: bool = False


class Stepper:
    """Takes a loop's steps. `evaluate` gives a graph's outputs, on whatever `lift` makes of arrays."""

    def __init__(self, loop, evaluate, lift=lambda array: array):
        self._loop, self._evaluate, self._lift = loop, evaluate, lift
        self._start = self.values = {name: lift(loop.arrays[name]) for name in loop.sources}

    def steps(self, visit):
        """What each step gives: the outputs, and the core states after it."""
        loop = self._loop
        values = self._start if visit.resets_first or visit.method == "whole" else self.values
        values = values | {name: self._lift(array) for name, array in visit.inputs.items()}
        for _ in range(visit.count):
            known = values | self._evaluate(loop.step_graph(values), values)
            values = values | {state: known[following] for state, following in loop.states.items()}
            if visit.method != "whole":
                self.values = values
            yield {name: values.get(name, known[name]) for name in (*loop.outputs, *loop.core_states)}
            if loop.until and _array(known[loop.until]).item():
                return


def _array(value):
    return value.array if isinstance(value, Value) else value


def _value(array):
    return Value.of(array, DType(array.dtype.name))


def random_loop(seed):
    """Most draws are of use; the others become unpredictable within two steps."""
    for other in itertools.count(seed, 2**40):
        with contextlib.suppress(SpecError, UnpredictableError):
            return RandomLoop(other)


class RandomLoop(RandomGraph):
    def __init__(self, seed):
        self.states, self.until, self.buckets = {}, None, None
        #: The input or state whose axis 1 has the param `length`, and the last result that has it too.
        self.sequence = self._rows = None
        #: The values of the tensors that moves no longer see, since their shapes may change.
        self._hidden = {}
        self._bounded, self._graphs = set(), {}
        super().__init__(seed)
        self.values |= self._hidden
        self._choose_roles()
        #: Each with a tolerance for what each of its steps gives.
        self.visits = list(self._choose_visits())

    def _grow(self):
        if self.chance(0.4):
            self.buckets = self.pick([None, [4, 16], [8], [16, 64], [1, 5, 32]])
            self.sequence, self._rows, fixed = random_states.sequence(self)
            self._hidden, self.values = self.values, {name: self.values[name] for name in fixed}
            self._latest = fixed[-1]
            self._extend(MOVES | random_states.MOVES, self.pick([0, 0, 1, 3]))
        else:
            self._latest = self.fresh(self.any_shape(), self.any_dtype(), False)
            for _ in range(self.pick([1, 1, 2, 3])):
                self._extend(MOVES, self.pick([0, 1, 1, 2, 3]))
                self._extend(random_states.MOVES, 1)
            self._extend(MOVES, self.pick([0, 0, 1, 2]))
        if self.chance(0.4):
            self.until = random_states.until(self, self._latest)

    def fresh(self, shape, dtype, constant=None, low=None, high=None):
        name = super().fresh(shape, dtype, constant, low, high)
        if low is not None:
            self._bounded.add(name)
        return name

    def carry(self, state, following):
        self.states[state] = following

    def plain_inputs(self):
        """Those that may become states: an index would soon be out of range."""
        taken = self._bounded | set(self.states)
        return [name for name in self._sketch.graph().inputs if name in self.values and name not in taken]

    def _choose_roles(self):
        graph, following = self.graph, self.states.values()
        self.outputs = [name for name in graph.outputs if name not in following or self.chance(0.3)]
        if self.sequence and self._rows != self.sequence and self.chance(0.5):
            self.outputs = list(dict.fromkeys([*self.outputs, self._rows]))
        changing = self._hidden if self.sequence in self.states else {}
        self.recorded = [name for name in self.outputs if name not in changing and self.chance(0.5)]
        self.core_states = [
            name
            for name in self.states
            if name == self.sequence or self.arrays[name].size > _FEW_ELEMENTS or self.chance(0.7)
        ]
        need(self.outputs or self.core_states)
        self._results = [*self.outputs, *following, *filter(None, [self.until])]
        self._operations = graph.operations_for(self._results)
        used = {*self.states, *following, *(name for each in self._operations for name in each.reads)}
        self.sources = [name for name in self.arrays if name in used]
        self.constants = {name: self.arrays[name] for name in self.sources if name in graph.constants}
        auxiliary = self.states.keys() - self.core_states
        unbound = {*self.constants, *auxiliary}
        self.inputs = {name: self.arrays[name] for name in self.sources if name not in unbound}

    def _choose_visits(self):
        size = sum(self.graph.tensors[name].size for each in self._operations for name in each.outputs)
        counts = [1, 2, 2, 3, 3, 4, 5, 8, *[19, 70] * (size < _FEW_ELEMENTS)]
        stepper, last_method = Stepper(self, self._predicted, _value), None
        for method in ["whole", *(self.pick(["run", "run", "stream"]) for _ in range(self.pick([2, 3, 4])))]:
            has_begun = last_method not in (None, "whole")
            inputs = self._replacements() if method == "run" and self.chance(0.4) else {}
            count = self.pick([*counts, 1000] if method == "whole" and self.until else counts)
            visit, steps = Visit(method, count, inputs, has_begun and self.chance(0.3)), []
            try:
                for step in stepper.steps(visit):
                    steps.append({name: self._tolerance(value) for name, value in step.items()})
                    need(len(steps) <= max(counts))
            except (SpecError, UnpredictableError):
                need(method != "whole" or len(steps) > 1)
                visit = visit._replace(count=len(steps))
            if steps:
                last_method = method
                yield visit, steps

    def _tolerance(self, value):
        return np.broadcast_to(value.tolerance(self.noise), value.array.shape)

    def _replacements(self):
        """The same elements in another order, and the sequence in another length."""
        arrays = {
            name: self.noise.permuted(array) if array.ndim else array
            for name, array in self.inputs.items()
            if self.chance(0.3) and name not in self._hidden
        }
        if self.sequence and self.chance(0.8):
            array = self.arrays[self.sequence]
            shape = with_size(array.shape, 1, self.pick([1, 2, 3, 4, 6, 9, 20]))
            arrays[self.sequence] = self.noise.choice(array.ravel(), shape)
        return arrays

    def _predicted(self, graph, values):
        """The moves that need finite operands saw only the first step's."""
        values = dict(values)
        for operation in graph.operations:
            if operation.operator.needs_constants:  # These are slow, and the same in every step.
                values |= {name: self.values[name] for name in operation.outputs}
            else:
                values |= results_of(graph, operation, values, self.noise)
        for name, value in values.items():
            need(np.isfinite(value.array).all() or not np.isfinite(self.values[name].array).all())
        return values

    def step_graph(self, values):
        """For the shapes that the inputs and states now have."""
        shapes = tuple(_array(values[name]).shape for name in self.sources)
        if shapes not in self._graphs:
            builder = GraphBuilder()
            for name, shape in zip(self.sources, shapes, strict=True):
                add = builder.add_constant if name in self.constants else builder.add_input
                add(Tensor(name, shape, self.dtype(name)))
            for each in self._operations:
                operator, inputs, attributes = self.calls[each.name]
                plain = {
                    key: builder.tensors[value.tensor].shape[1] if isinstance(value, Extent) else value
                    for key, value in attributes.items()
                }
                made = OPERATORS[operator](**plain).seeded(0, each.name)
                builder.add_operation(each.name, made, inputs, each.outputs)
            self._graphs[shapes] = builder.finish(name for name in self._results if name not in self.sources)
        return self._graphs[shapes]

    @property
    def spec(self):
        tensors = {name: self._declaration(name) for name in self.sources}
        written = {name for each in self._operations for name in each.outputs}
        tensors |= {name: {"materialize": True} for name in sorted(self.graph.materialized & written)}
        tensors |= {name: {"memory": "core", "record": name in self.recorded} for name in self.outputs}
        count = self.visits[0][0].count
        spec = {"steps": {"count": count, "until": self.until} if self.until else count}
        if self.sequence:
            spec |= {"params": {"length": None}, "buckets": {"length": self.buckets} if self.buckets else {}}
            if self._rows in self.outputs and self.sequence not in self.states:
                tensors[self._rows]["shape"] = list(with_size(self.shape(self._rows), 1, "$length"))
        return spec | {"tensors": tensors, "operators": list(map(self._formula, self._operations))}

    def _declaration(self, name):
        array, dtype = self.arrays[name], self.dtype(name)
        fields = {"shape": list(array.shape), "dtype": dtype.value}
        if name in self.constants:
            fields["constant"] = True
        if name == self.sequence:
            fields["shape"][1] = "$length"
        if name in self.states:
            fields["next"] = self.states[name]
        if name in self.states and name not in self.core_states:
            fields["memory"] = "auxiliary"
            if array.any():
                fields["data"] = {"values": self.values[name].array.ravel().tolist()}
        return fields

    def _formula(self, operation):
        operator, inputs, attributes = self.calls[operation.name]
        count = inputs.index(None) if None in inputs else len(inputs)
        named = zip(OPERATORS[operator].keywords()[count:], inputs[count:], strict=False)
        arguments = [*map(str, inputs[:count]), *(f"{key}={value}" for key, value in named)]
        arguments += [f"{key}={_listed(value)!r}" for key, value in attributes.items()]
        is_held_back = operation.stage is Stage.RUN and set(operation.reads) <= set(self.constants)
        arguments += ["stage=run"] * is_held_back
        return f"{', '.join(operation.outputs)} = {operator}({', '.join(arguments)})"

    def __str__(self):
        spec = self.spec
        tensors, operators = spec.pop("tensors"), spec.pop("operators")
        lines = [f"{key}: {value}" for key, value in spec.items()]
        lines += ["tensors:", *(f"  {name}: {fields}"[:200] for name, fields in tensors.items())]
        lines += ["operators:", *(f"  - {formula}" for formula in operators)]
        shapes = {name: list(array.shape) for name, array in self.inputs.items() if name == self.sequence}
        lines += [f"# {name} begins as {shape}" for name, shape in shapes.items()]
        for visit, steps in self.visits:
            replaced = {name: list(array.shape) for name, array in visit.inputs.items()}
            lines.append(f"# {visit._replace(inputs=replaced)} takes {len(steps)}")
        return "\n".join(lines)


def _listed(value):
    return list(map(_listed, value)) if isinstance(value, list | tuple) else value
