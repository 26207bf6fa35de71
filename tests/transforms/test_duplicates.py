"""Dead code and common subexpressions."""

from dynfuse.graph import Stage
from tests.support.graphs import Sketch, rewritten, run_stage
from tests.support.operator_cases import sample


def test_dead_code_goes_but_inputs_and_materialized_tensors_stay():
    sketch = Sketch()
    x, unused = sketch.input(sample(3)), sketch.input(sample(4))
    sketch.op("neg", sketch.op("exp", unused))
    graph = rewritten(sketch, sketch.op("abs", x), materialized=[sketch.op("sin", x)])
    assert (run_stage(graph), graph.inputs) == (["abs", "sin"], (x, unused))


def test_repeated_chains_are_computed_once():
    sketch = Sketch()
    x = sketch.input(sample(4))
    first, second = (sketch.op("split", sketch.op("mul", x, 2), parts=2, results=2) for _ in range(2))
    graph = rewritten(sketch, sketch.op("sub", first[0], second[1]))
    assert run_stage(graph) == ["mul", "split", "sub"]
    assert (graph.operations[1].name, graph.operations[1].replaces) == (first[0], (second[0],))


def test_the_sign_of_zero_tells_operations_apart():
    sketch = Sketch()
    x = sketch.input(sample(3))
    products = [sketch.op("mul", x, zero) for zero in (0.0, -0.0)]
    padded = [sketch.op("pad", x, pads=[[1, 0]], value=zero) for zero in (0.0, -0.0)]
    graph = rewritten(sketch, sketch.op("reciprocal", sketch.op("concat", *products, *padded, axis=0)))
    assert run_stage(graph)[:4] == ["mul", "mul", "pad", "pad"]


def test_stored_tensors_and_forced_stages_are_kept():
    sketch = Sketch()
    x, w = sketch.input(sample(3)), sketch.constant(sample(3))
    first, output, materialized = (sketch.op("exp", x) for _ in range(3))
    total = sketch.op("add", sketch.op("neg", w), sketch.op("neg", w, stage=Stage.RUN))
    graph = rewritten(sketch, first, output, total, materialized=[materialized])
    assert run_stage(graph) == ["exp", "exp", "exp", "neg", "add"]


def test_a_long_chain_needs_no_recursion():
    sketch = Sketch()
    x = sketch.input(sample(1))
    for _ in range(1500):
        x = sketch.op("maximum", sketch.op("neg", x), sketch.op("neg", x))
    assert len(rewritten(sketch, x).operations) == 3000
