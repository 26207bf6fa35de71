"""Each operator is credited to exactly the kernels that compute it, and each boundary has a reason."""

import random

import numpy as np
import pytest

from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.fusion.reasons import Reason
from dynfuse.graph import Stage
from dynfuse.pipeline import plan_without_device
from dynfuse.plan import Planner
from dynfuse.target import TargetName, typical_target
from tests.support.graphs import Sketch
from tests.support.kernels import plan_of, spec_of
from tests.support.random_graphs import RandomGraph
from tests.support.random_loops import random_loop
from tests.support.specs import SPECS, load


class Witnessed:
    """A random graph in which operators have an operand to themselves.

    Whatever fusion does, a kernel computes such an operator if and only if it loads that witness.
    """

    def __init__(self, seed):
        self._random, self._sketch = random.Random(seed), Sketch()
        self._dtype = self._random.choice([np.float32, np.float16])
        self._rows, self._width = self._random.choice([1, 2, 48, 512]), self._random.choice([32, 256])
        self.witnesses = {}
        moves = [
            self._scale,
            self._scale,
            self._product,
            self._norm,
            self._attention,
            self._window,
            self._part,
        ]
        moves += [self._joined, self._log_softmax, self._view, self._sum, self._sum]
        self._values = [self._fresh((self._rows, self._width))]
        for _ in range(self._random.randint(3, 14)):
            self._values.append(self._random.choice(moves)(self._any()))
        self.graph = self._sketch.graph(*{self._values[-1]: 0, self._random.choice(self._values[1:]): 0})

    def _any(self):
        return self._random.choice(self._values[-3:])

    def _fresh(self, shape, constant=False):
        return self._sketch.input(np.broadcast_to(self._dtype(0), shape), constant)

    def _op(self, operator, *inputs, witness=None, constant=False, **attributes):
        operands = [self._fresh(witness, constant)] if witness else []
        result = self._sketch.op(operator, *inputs, *operands, **attributes)
        if witness:
            self.witnesses[result] = operands[0]
        return result

    def _scale(self, x):
        return self._op(self._random.choice(["mul", "add"]), x, witness=[self._width])

    def _sum(self, x):
        return self._op("add", self._scale(x), self._any())

    def _product(self, x):
        operator = self._random.choice(["linear", "matmul"])
        return self._op(operator, x, witness=[self._width] * 2, constant=self._random.random() < 0.7)

    def _norm(self, x):
        return self._op("rms_norm", x, witness=[self._width])

    def _log_softmax(self, x):
        return self._scale(self._op("softmax", self._scale(x), log=True))

    def _view(self, x):
        return self._op("slice", x, starts=[-1], ends=[-self._width - 1], axes=[1], steps=[-1])

    def _attention(self, x):
        shape = [1, 1, self._rows, self._width]
        products = [self._op("linear", x, witness=[self._width] * 2, constant=True) for _ in "qkv"]
        heads = [self._op("reshape", each, shape=shape) for each in products]
        return self._op("reshape", self._op("attention", *heads, witness=[self._rows] * 2), shape=shape[2:])

    def _window(self, x):
        image = self._op("reshape", x, shape=[1, self._rows, self._width // 8, 8])
        convolved = self._op("conv2d", image, witness=[8, 3, 3, 8], padding=1)
        return self._op("reshape", convolved, shape=[self._rows, self._width])

    def _joined(self, x):
        both = self._op("concat", self._product(x), self._product(self._any()), axis=1)
        return self._op("linear", both, witness=[self._width, 2 * self._width])

    def _part(self, x):
        """Of a concatenation, whose other part is never read."""
        both = self._op("concat", self._scale(x), self._scale(self._view(self._any())), axis=1)
        return self._op("slice", both, starts=[0], ends=[self._width], axes=[1])


def loaded_by(plan):
    """For each kernel of the run stage, what it reads, itself or by way of the prepare stage."""
    sources = {}
    for kernel in plan.kernels:
        read = set(kernel.arguments) - set(kernel.results)
        read = read.union(*(sources.get(name, ()) for name in read))
        if kernel.stage is Stage.PREPARE:
            sources |= dict.fromkeys(kernel.results, read)
        else:
            yield kernel, read


def unexplained(plan):
    written = set()
    for kernel in plan.kernels:
        read = written.intersection(kernel.arguments).difference(kernel.results)
        yield from ((kernel.name, name) for name in read.symmetric_difference(kernel.boundaries))
        written.update(kernel.results)


def graph_of(loop):
    return load(loop.spec, loop.sequence and {"length": loop.shape(loop.sequence)[1]}).graph


def target_of(seed):
    return typical_target(list(TargetName)[seed % len(TargetName)])


@pytest.mark.parametrize("seed", [*range(32), 314, 318])
def test_an_operator_is_credited_to_the_kernels_that_load_its_witness(seed):
    draw = Witnessed(seed)
    plan = Planner(draw.graph, target_of(seed), fuse=seed % 7 > 0).plan()
    for kernel, loaded in loaded_by(plan):
        computed = {operator for operator, witness in draw.witnesses.items() if witness in loaded}
        credited = draw.witnesses.keys() & kernel.operators
        # A norm's first kernel may find only its statistics, without its scale.
        partly = {each for each in credited if any(name.startswith(f"{each}#") for name in kernel.results)}
        assert credited == computed | partly, kernel.name
    assert list(unexplained(plan)) == []


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["graph", "loop"])
def test_a_kernel_of_any_graph_is_credited_with_what_reads_its_inputs_and_gives_its_results(kind, seed):
    graph = RandomGraph(seed).graph if kind == "graph" else graph_of(random_loop(seed))
    plan = Planner(graph, target_of(seed)).plan()
    operations = {each.name: each for each in graph.operations}
    for kernel in plan.kernels:
        credited = [operations[name] for name in kernel.operators]
        inside = {name for each in credited for name in (*each.reads, *each.outputs)}
        if credited and kernel.stage is Stage.RUN:
            # Each of several updates of a state writes to the last one's result.
            results = (graph.tensors.keys() & kernel.results) - set(graph.states.values())
            assert inside >= results, kernel.name
            assert inside >= set(graph.inputs).intersection(kernel.arguments) - {graph.guard}, kernel.name
    assert list(unexplained(plan)) == []


@pytest.mark.parametrize("target", ["cpu", "wgmma"])
@pytest.mark.parametrize("example", ["transformer", "waves", "conjugate_gradients"])
def test_every_boundary_of_the_examples_has_a_reason(example, target):
    spec = jobs_of(SPECS / "examples" / f"{example}.yaml", Overrides())[0].resolve()
    for step in spec.distinct_steps:
        assert list(unexplained(plan_without_device(step, typical_target(TargetName(target))))) == []


def test_packing_has_its_reasons():
    plan = plan_of(spec_of("x: f32[64, 64]; const w: f32[64, 64]", "v = exp(w)", "y = linear(x, v)"), "cpu")
    assert [kernel.boundaries for kernel in plan.kernels] == [
        {},
        {"v": Reason.PACKING},
        {"v#packed": Reason.PREPARED},
    ]
