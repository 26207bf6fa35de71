import pytest

from tests.support.graphs import Sketch, rewritten, run_stage
from tests.support.operator_cases import sample


def attend(sketch, q, k, v):
    heads = [sketch.op("reshape", each, shape=[1, 5, 2, -1]) for each in (q, k, v)]
    return sketch.op("attention", *(sketch.op("transpose", each, perm=[0, 2, 1, 3]) for each in heads))


@pytest.mark.parametrize(
    ("operator", "attributes", "has_bias"),
    [
        ("linear", {}, True),
        ("linear", {}, False),
        ("matmul", {}, False),
        ("matmul", {"transpose_b": True}, False),
    ],
)
def test_projections_merge(operator, attributes, has_bias):
    sketch = Sketch()
    x, projections = sketch.input(sample(5, 3)), []
    for seed, width in enumerate([4, 4, 6]):
        w = sample(width, 3, seed=seed)
        # Computed between the products, so the merged one must come after all three.
        w = sketch.op("neg", sketch.constant(w if operator == "linear" or attributes else w.T))
        bias = [sketch.constant(sample(width, seed=seed))] * has_bias
        projections.append(sketch.op(operator, x, w, *bias, **attributes))
    graph = rewritten(sketch, attend(sketch, *projections))
    assert run_stage(graph)[:3] == [operator, "split", "reshape"]
    (merged,) = (each for each in graph.operations if each.operator.name == operator)
    assert [merged.name, *merged.replaces] == projections


@pytest.mark.parametrize("obstacle", ["epilogue", "output", "materialized", "weights", "bias"])
def test_an_unlike_sibling_stays_apart(obstacle):
    sketch = Sketch()
    x = sketch.input(sample(5, 3))
    q, k = (sketch.op("linear", x, sketch.constant(sample(4, 3, seed=seed))) for seed in (1, 2))
    bias = [sketch.constant(sample(4))] if obstacle == "bias" else []
    v = sketch.op("linear", x, sketch.input(sample(4, 3), constant=obstacle != "weights"), *bias)
    view = sketch.op("identity", v)
    y = attend(sketch, q, k, sketch.op("relu", view) if obstacle == "epilogue" else view)
    outputs = [y, view] if obstacle == "output" else [y]
    graph = rewritten(sketch, *outputs, materialized=[v] if obstacle == "materialized" else [])
    assert run_stage(graph)[:3] == ["linear", "split", "linear"]


def test_projections_merge_ahead_of_a_rotary_embedding_that_is_written_out():
    sketch = Sketch()
    x = sketch.input(sample(5, 3))
    q, k, v = (sketch.op("linear", x, sketch.constant(sample(4, 3, seed=seed))) for seed in range(3))

    def rotated(whole):
        swapped = sketch.op("concat", *sketch.op("split", whole, parts=2, results=2)[::-1], axis=-1)
        return sketch.op("add", sketch.op("mul", whole, 0.6), swapped)

    assert run_stage(rewritten(sketch, attend(sketch, rotated(q), rotated(k), v))).count("linear") == 1
