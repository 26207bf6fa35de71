"""Random graphs over the operator registry. A seed always gives the same graph and the same data."""

import contextlib
import math
import random
from collections import ChainMap

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.graph import Stage
from dynfuse.ir.bounded import highest
from dynfuse.ir.dtypes import DType
from dynfuse.ops import as_tuple
from tests.support import random_codes, random_decoders, random_moves, random_weights
from tests.support.graphs import Sketch
from tests.support.uncertainty import UnpredictableError, Value, results_of

#: Each move, and how often it is tried.
MOVES = random_moves.MOVES | random_weights.MOVES | random_codes.MOVES | random_decoders.MOVES

_SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 8, 12, 13, 16, 16, 17, 24, 31, 32, 33, 48, 64]
#: Long enough for several tiles, or for a row that is streamed or split.
_LONG_SIZES = [67, 72, 96, 128, 130, 257, 520, 600, 1031, 2048, 4100, 9001, 40000]
_DTYPES = [*DType, *[DType.F32] * 7, *[DType.F16] * 6, DType.BF16]
MOST_ELEMENTS = 100_000


class RandomGraph:
    """Grows by its `moves`. A move that the operator refuses leaves at most dead code."""

    moves = MOVES

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.noise = np.random.default_rng(seed)
        self.values = {}
        #: For each operation: its operator's name, inputs and attributes, as the move gave them; its results.
        self.calls = {}
        self.results = {}
        #: The values of the tensors that `grad` has added on its way, which no move reads.
        self._parts = {}
        #: Tensors that a move has found finite, and relies on.
        self.finite = set()
        self._sketch = Sketch()
        self._computed = []
        self._has_specials = self.chance(0.25)
        self._has_empty_axes = self.chance(0.06)
        # Axes of 1 and 2 leave a kernel's loops a turn or two, where compilers rearrange the most.
        self._is_thin = self.chance(0.25)
        #: How most of its decoders' weights are stored.
        self.packing = random_weights.any_packing(self)
        self.arrays = self._sketch.arrays
        self._grow()
        read = {name for each in self._sketch.graph().operations_for(self._computed) for name in each.reads}
        outputs = [name for name in self._computed if name not in read or self.chance(0.12)]
        materialized = [name for name in self._computed if name not in outputs and self.chance(0.05)]
        self.graph = self._sketch.graph(*outputs, materialized=materialized)

    def _grow(self):
        self._latest = self.fresh(self.any_shape(), self.any_dtype(), constant=self.chance(0.05))
        self._extend(self.moves, self.pick([2, 3, 4, 5, 6, 8, 11]))

    def _extend(self, moves, count):
        """By at least so many results."""
        length = len(self._computed) + count
        while len(self._computed) < length:
            (move,) = self.random.choices(list(moves), list(moves.values()))
            self.attempt(move, self._latest if self.chance(0.7) else self.pick(self.values))

    def carry(self, state, following):
        """In a loop, this makes an input a state."""

    def attempt(self, move, x):
        with contextlib.suppress(SpecError, UnpredictableError):
            move(self, x)

    @property
    def operators(self):
        return {operator for operator, _, _ in self.calls.values()}

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        return self.random.choice(list(choices))

    def shape(self, name):
        return self._sketch.builder.tensors[name].shape

    def dtype(self, name):
        return self.values[name].dtype

    def any_dtype(self):
        return self.pick(_DTYPES)

    def any_size(self):
        if self._has_empty_axes and self.chance(0.2):
            return 0
        return self.pick([1, 1, 2] if self._is_thin and self.chance(0.65) else _SIZES)

    def or_sized(self, plain, *forms):
        """In a graph with run-time sizes, it may be one of them instead, or one of these functions of it."""
        return plain

    def any_shape(self):
        while True:
            shape = [self.any_size() for _ in range(self.pick([0, 1, 1, *[2, 2, 3, 3, 4, 4, 4] * 2, 5, 5]))]
            if shape and self.chance(0.3):
                shape[self.random.randrange(len(shape))] = self.pick(_LONG_SIZES)
            if highest(math.prod(shape)) <= MOST_ELEMENTS:
                return tuple(shape)

    def fresh(self, shape, dtype, constant=None, low=None, high=None):
        """A new input or constant."""
        if math.prod(shape) > MOST_ELEMENTS:
            raise UnpredictableError
        return self.given(self._array(shape, dtype, low, high), dtype, constant)

    def _array(self, shape, dtype, low, high):
        """Most floats are multiples of 1/4, whose sums and products are exact."""
        if low is not None:
            array = self.noise.integers(low, high, shape)
        elif not dtype.is_float:
            limit = 4 if self.chance(0.6) else math.inf
            low, high = int(max(dtype.lowest, -limit)), int(min(dtype.highest, limit))
            array = self.noise.integers(low, high, shape, dtype.numpy, endpoint=True)
        else:
            array = self.noise.standard_normal(shape)
            array = np.array(np.round(array * 4) / 4 if self.chance(0.75) else array)
            for _ in range(3 if self._has_specials and array.size and self.chance(0.6) else 0):
                array.flat[self.random.randrange(array.size)] = self.pick([np.nan, np.inf, -np.inf])
        return np.asarray(array)

    def given(self, array, dtype, constant=None):
        array = np.asarray(array).astype(dtype.numpy)
        name = self._sketch.input(array, self.chance(0.3) if constant is None else constant)
        self.values[name] = Value.of(array, dtype)
        return name

    def made(self, make, shape, dtype, constant=None, depends_on=()):
        """It is `make(shape, real)`. `real` gives the values of the sizes and inputs that it `depends_on`."""
        array = make(shape, lambda each: self.values[each].array if isinstance(each, str) else each)
        return self.given(array, dtype, constant)

    def operand(self, shape, dtype, constant=None):
        """A tensor of this shape and dtype. Using one again is what makes diamonds."""
        known = [
            name for name in self.values if (self.shape(name), self.dtype(name)) == (tuple(shape), dtype)
        ]
        return self.pick(known) if known and self.chance(0.6) else self.fresh(shape, dtype, constant)

    def op(self, operator, *inputs, results=1, **attributes):
        stage = Stage.RUN if self.chance(0.03) else None
        known = set(self._sketch.builder.tensors)
        try:
            outputs = self._sketch.op(operator, *inputs, results=results, stage=stage, **attributes)
        except ValueError as refusal:  # Of an attribute, by pydantic.
            raise SpecError(str(refusal)) from None
        graph = self._sketch.graph()
        names = list(as_tuple(outputs))
        found = self._new_values(graph, names, known)
        self.values |= {name: found.pop(name) for name in names}
        self._parts |= found
        self.calls[names[0]], self.results[names[0]] = (operator, inputs, attributes), names
        self._computed += [name for name in names if results == 1 or self.chance(0.8)]
        self._latest = self.pick(names)
        return outputs

    def _new_values(self, graph, names, known):
        """Of these results, and of the tensors that they need beside those that were `known` before."""
        values = ChainMap({}, self.values, self._parts)
        new = [name for each in graph.operations_for(names) for name in each.outputs if name not in known]
        if any(highest(graph.tensors[name].size) > 2 * MOST_ELEMENTS for name in new):
            raise UnpredictableError
        graph = self._real(graph)
        for operation in graph.operations_for(names):
            if operation.outputs[0] not in known:
                values.update(results_of(graph, operation, values, self.noise))
        if not all(self.admits(values[name]) for name in new):
            raise UnpredictableError
        return values.maps[0]

    def admits(self, value):
        return True

    def _real(self, graph):
        return graph

    def __str__(self):
        graph = self.graph

        def described(name):
            return f"{name}: {graph.tensors[name].dtype}{list(graph.tensors[name].shape)}"

        operations = graph.operations_for(graph.outputs)
        read = {name for operation in operations for name in operation.reads}
        lines = [described(name) for name in graph.inputs if name in read]
        lines += [f"const {described(name)}" for name in graph.constants if name in read]
        for each in operations:
            arguments = [str(getattr(operand, "value", operand)) for operand in each.inputs]
            given = (
                pair for pair in vars(each.operator).items() if pair[0] in each.operator.model_fields_set
            )
            arguments += [f"{key}={value}" for key, value in given]
            call = f"{each.operator.name}({', '.join(arguments)})"
            lines.append(f"{', '.join(map(described, each.outputs))} = {call}  # {each.stage}")
        return "\n".join([*lines, f"outputs {graph.outputs}, materialized {sorted(graph.materialized)}"])
