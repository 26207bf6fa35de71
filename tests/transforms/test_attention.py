import numpy as np
import pytest
from numpy import inf

import dynfuse
from dynfuse.transforms import rewrite_graph
from tests.support.graphs import Sketch, rewritten, run_stage
from tests.support.operator_cases import array, sample
from tests.support.specs import load

Q, K, V = sample(2, 3, 5, 4), sample(2, 3, 7, 4), sample(2, 3, 7, 6)
#: Its first row allows nothing.
ALLOWED = np.tri(5, 7, -1, dtype=bool)

STEPS = {
    "times": lambda sketch, x: sketch.op("mul", x, 0.5),
    "times, from the left": lambda sketch, x: sketch.op("mul", 3, x),
    "over": lambda sketch, x: sketch.op("div", x, 8),
    "plus": lambda sketch, x: sketch.op("add", x, np.where(ALLOWED, sample(5, 7), -inf)),
    "plus, from the left": lambda sketch, x: sketch.op("add", sample(2, 1, 1, 7), x),
    "where": lambda sketch, x: sketch.op("where", ALLOWED, x, -inf),
    "where not": lambda sketch, x: sketch.op("where", ~ALLOWED, -1e9, x),
    "under": lambda sketch, x: sketch.op("div", 8, x),
    "negated": lambda sketch, x: sketch.op("mul", x, -1),
    "minus": lambda sketch, x: sketch.op("sub", x, sample(3, 1, 7)),
    "tanh": lambda sketch, x: sketch.op("tanh", x),
    "squared": lambda sketch, x: sketch.op("mul", x, x),
    "growing mask": lambda sketch, x: sketch.op("add", x, sample(2, 1, 1, 1, 7)),
}


def composed(sketch, steps=(), q=Q, k=K, v=V, **softmax):
    x = sketch.op("matmul", q, k, transpose_b=True)
    for step in steps:
        x = STEPS[step](sketch, x)
    return sketch.op("matmul", sketch.op("softmax", x, **softmax), v)


def assert_recognised(graph):
    assert "attention" in run_stage(graph)
    assert set(run_stage(graph)) <= {"attention", "transpose"}


@pytest.mark.parametrize("scale", [[], ["times"], ["over", "times, from the left"]])
@pytest.mark.parametrize("mask", [[], ["plus"], ["plus, from the left"], ["where"], ["where not"]])
def test_scales_and_masks(scale, mask):
    sketch = Sketch()
    y = composed(sketch, scale + mask)
    graph = rewritten(sketch, y)
    assert_recognised(graph)
    attention = graph.operations[-1]
    assert [*attention.replaces, attention.name] == [each.name for each in sketch.graph(y).operations]


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize(
    "steps",
    [
        ["plus"],
        ["times", "where", "plus, from the left"],
        ["plus", "times"],
        ["minus", "where not", "over"],
        ["over", "tanh", "times", "plus"],
        ["under"],
        ["negated"],
    ],
)
def test_several_steps_in_any_order(steps, beta):
    sketch = Sketch()
    assert_recognised(rewritten(sketch, composed(sketch, steps, beta=beta)))


def test_a_bias_that_is_itself_a_product():
    sketch = Sketch()
    bias = sketch.op("matmul", sample(5, 2), sample(2, 7))
    scores = sketch.op("add", bias, sketch.op("matmul", Q, K, transpose_b=True))
    graph = rewritten(sketch, sketch.op("matmul", sketch.op("softmax", scores), V))
    assert run_stage(graph) == ["matmul", "attention"]


@pytest.mark.parametrize(("fill", "is_recognised"), [(0, True), (1, False)])
def test_the_guard_against_fully_masked_rows(fill, is_recognised):
    sketch = Sketch()
    weights = sketch.op("softmax", STEPS["plus"](sketch, sketch.op("matmul", Q, K, transpose_b=True)))
    guarded = sketch.op("where", sketch.op("isnan", weights), fill, weights)
    assert (run_stage(rewritten(sketch, sketch.op("matmul", guarded, V))) == ["attention"]) == is_recognised


def test_scaled_operands_and_beta():
    sketch = Sketch()
    y = composed(sketch, q=sketch.op("mul", Q, 0.3), k=sketch.op("div", K, 2), beta=1.5)
    assert_recognised(rewritten(sketch, y))


def test_transposed_operands():
    sketch = Sketch()
    weights = sketch.op("softmax", sketch.op("matmul", Q.mT, K.mT, transpose_a=True))
    assert_recognised(rewritten(sketch, sketch.op("matmul", weights, V.mT, transpose_b=True)))


@pytest.mark.parametrize(
    ("q", "k", "v"), [(Q[0, 0], K[0, 0], V[0, 0]), (Q[0], K[0], V[0]), (Q[None], K[None, :, :1], V[None, :1])]
)
def test_other_ranks_and_shared_keys(q, k, v):
    sketch = Sketch()
    assert_recognised(rewritten(sketch, composed(sketch, q=q, k=k, v=v)))


@pytest.mark.parametrize(
    "variation",
    [
        {"axis": -2},
        {"log": True},
        {"beta": -1},
        {"steps": ["squared"]},
        {"steps": ["minus"] * 9},
        {"steps": ["growing mask"], "v": V[None]},
        {"q": Q[:1]},
        {"v": V[0, 0, :, 0]},
        {"v": sample(2, 3, 7, 257)},
        {"q": Q.astype(float), "k": K.astype(float), "v": V.astype(float)},
    ],
)
def test_near_misses_stay_as_written(variation):
    sketch = Sketch()
    assert "attention" not in run_stage(rewritten(sketch, composed(sketch, **variation)))


def test_scores_that_are_wanted_stay():
    sketch = Sketch()
    y = composed(sketch, ["times"])
    for operation in sketch.graph(y).operations[:-1]:
        assert "attention" not in run_stage(rewritten(sketch, y, *operation.outputs))
        assert "attention" not in run_stage(rewritten(sketch, y, materialized=operation.outputs))


def test_a_product_serves_one_attention():
    sketch = Sketch()
    y = sketch.op("matmul", sketch.op("softmax", composed(sketch)), sample(2, 3, 6, 2))
    assert run_stage(rewritten(sketch, y)) == ["attention", "softmax", "matmul"]


def spec_of(inputs, *formulas):
    tensors = {name: {"shape": list(x.shape), "dtype": x.dtype.name} for name, x in inputs.items()}
    return {"tensors": tensors | {"y": {"memory": "core"}}, "operators": list(formulas)}


def test_a_fully_masked_row_stays_nan_on_a_device(placement):
    inputs = {"q": Q[0], "k": K[0, :1], "v": V[0], "allowed": ALLOWED}
    spec = spec_of(inputs, "y = softmax(where(allowed, q @ transpose(k, perm=[0, 2, 1]) / 2, -inf)) @ v")
    got = dynfuse.compile(spec, **placement).run(inputs)["y"]
    assert np.isnan(got[:, 0]).all()
    np.testing.assert_allclose(got, dynfuse.run_reference(spec, inputs)["y"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2)])
def test_two_masks_a_cap_and_a_late_scale_on_a_device(dtype, tolerance, placement):
    q, k, v, bias = (x.astype(dtype) for x in (Q, K.mT, V, sample(2, 1, 1, 7)))
    inputs = {"q": q, "k": k, "v": v, "bias": bias, "allowed": ALLOWED}
    # f16 cannot hold this fill, which must stay finite: the first row then weighs all keys alike.
    spec = spec_of(inputs, "y = softmax(where(allowed, 3 * tanh(q @ k / 3) + bias, -1e9) / 2) @ v")
    weights = np.exp(np.where(ALLOWED, 3 * np.tanh(q.astype(float) @ k / 3) + bias, -1000) / 2)
    wanted = weights / weights.sum(-1, keepdims=True) @ v
    got = dynfuse.compile(spec, **placement).run(inputs)["y"]
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_guard_zeroes_every_nan_of_the_softmax_and_none_of_the_values(dtype, placement):
    q, k, v = (x.astype(dtype) for x in (Q, K.mT, V))
    q[0, 0, 2, 1] = k[0, 1, 3, 0] = v[1, 0, 6, 4] = np.nan
    q[0, 2, 3, 0] = v[1, 1, 0, 2] = inf
    inputs = {"q": q, "k": k, "v": v, "allowed": ALLOWED}
    spec = spec_of(inputs, "p = softmax(where(allowed, q @ k, -inf))", "y = where(isnan(p), 0, p) @ v")
    got = dynfuse.compile(spec, **placement).run(inputs)["y"]
    assert not got[0, 0, 2].any() and not got[0, 1].any() and not got[0, 2, 3].any()
    assert np.isnan(got[1, 0, :, 4]).all() and np.isnan(got[1, 1, 0, 2])
    tolerance = 1e-5 if dtype is np.float32 else 1e-2
    np.testing.assert_allclose(got, dynfuse.run_reference(spec, inputs)["y"], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("is_guarded", [False, True])
def test_split_keys_keep_far_scores_and_nan_in_their_rows(is_guarded, dtype, placement):
    random = np.random.default_rng(0)
    q, k, v = (random.integers(-4, 5, (1, rows, 8)).astype(dtype) for rows in (7, 1000, 1000))
    bias = np.zeros((7, 1000), dtype)
    bias[0], bias[1, :900], bias[2, 500], bias[3, 700] = -inf, -inf, np.nan, inf
    bias[4], bias[5], v[0, 990, 3] = np.linspace(-30000, 30000, 1000), -60000, inf
    inputs = {"q": q, "k": k.mT, "v": v, "bias": bias}
    weights = "where(isnan(p), 0, p)" if is_guarded else "p"
    spec = spec_of(inputs, "p = softmax(q @ k + bias)", f"y = {weights} @ v")
    got, wanted = (
        dynfuse.compile(spec, **placement).run(inputs)["y"],
        dynfuse.run_reference(spec, inputs)["y"],
    )
    assert not np.isfinite(got[..., 3]).any()
    np.testing.assert_allclose(np.delete(got, 3, -1), np.delete(wanted, 3, -1), atol=1e-2)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("size", "weights"),
    [
        (2.0**66, "softmax((q * 2 ** -46) @ (k * 2 ** -46))"),
        (2.0**-80, "softmax((q * 2 ** 90) @ (k / 2 ** -90))"),
        (2.0**55, "softmax(q @ k, beta=1e20)"),
        (2.0**55, "softmax(q @ k + 1, beta=1e20)"),
    ],
)
def test_factors_stay_where_the_scores_can_hold_them(size, weights, dtype, placement):
    q, k, v = (array(x, dtype) for x in (Q * size, K.mT * size, V))
    inputs = {"q": q, "k": k, "v": v}
    spec = spec_of(inputs, f"y = {weights} @ v")
    assert_recognised(rewrite_graph(load(spec).graph))
    chosen = (q.astype(float) @ k.astype(float)).argmax(-1)
    got = dynfuse.compile(spec, **placement).run(inputs)["y"]
    np.testing.assert_array_equal(got, np.take_along_axis(v, chosen[..., None], 2))
