import numpy as np
import pytest

import dynfuse
from dynfuse.graph import Stage
from tests.support.graphs import Sketch, rewritten, run_stage
from tests.support.operator_cases import sample


def normalized(sketch, x, axis=-1, constant=True):
    statistics = [sketch.input(abs(sample(4, seed=seed)) + 0.5, constant) for seed in range(4)]
    return sketch.op("batch_norm", x, *statistics, axis=axis, eps=0.1)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("operator", "weights", "attributes", "axis"),
    [
        ("conv2d", (4, 3, 3, 4), {"padding": 1}, -1),
        ("conv2d", (1, 1, 2, 4), {"weight_layout": "hwio", "groups": 2}, 3),
        ("conv2d", (4, 4, 1, 1), {"layout": "nchw"}, 1),
        ("linear", (4, 4), {}, -1),
    ],
)
def test_a_norm_folds_into_the_layer(operator, weights, attributes, axis, has_bias):
    sketch = Sketch()
    parameters = [sketch.constant(sample(*shape)) for shape in [weights, (4,)][: 1 + has_bias]]
    layer = sketch.op(operator, sample(2, 4, 4, 4), *parameters, **attributes)
    norm = normalized(sketch, layer, axis)
    graph = rewritten(sketch, norm)
    assert run_stage(graph) == [operator]
    assert [(each.name, each.replaces) for each in graph.operations] == [(norm, ()), (layer, (norm,))]


@pytest.mark.parametrize("obstacle", ["axis", "statistics", "weights", "output", "materialized", "reader"])
def test_what_prevents_folding(obstacle):
    sketch = Sketch()
    w = sketch.op("neg", sketch.constant(sample(4, 4)), stage=Stage.RUN if obstacle == "weights" else None)
    layer = sketch.op("linear", sample(4, 4, seed=1), w)
    norm = normalized(sketch, layer, 0 if obstacle == "axis" else 1, constant=obstacle != "statistics")
    others = {"output": [layer], "reader": [sketch.op("abs", layer)]}.get(obstacle, [])
    graph = rewritten(sketch, norm, *others, materialized=[layer] if obstacle == "materialized" else [])
    assert "batch_norm" in run_stage(graph)


def test_folded_weights_on_a_device(placement):
    shapes = {"w": [3, 3, 4, 6], "bias": [6], "scale": [6], "shift": [6], "mean": [6], "var": [6]}
    data = {"random": "uniform", "low": 0.5, "high": 2}
    spec = {
        "tensors": {name: {"shape": shape, "constant": True, "data": data} for name, shape in shapes.items()}
        | {"x": {"shape": [2, 5, 5, 4], "data": {"random": "normal"}}, "y": {"memory": "core"}},
        "operators": ["y = batch_norm(conv2d(x, w, bias, weight_layout=hwio), scale, shift, mean, var)"],
    }
    got = dynfuse.compile(spec, **placement).run({})["y"]
    np.testing.assert_allclose(got, dynfuse.run_reference(spec, {})["y"], rtol=1e-5, atol=1e-5)


def test_a_fold_that_overflows_f16_is_an_error_with_a_way_round(placement):
    values = {"w": [[300]], "scale": [300], "shift": [0], "mean": [0], "var": [1]}
    tensors = {
        name: {"dtype": "f16", "constant": True, "data": {"values": each}} for name, each in values.items()
    }
    tensors |= {"x": {"dtype": "f16", "data": {"values": [[0.125]]}}, "y": {"memory": "core"}}
    operators = ["h = linear(x, w)", "y = batch_norm(h, scale, shift, mean, var, eps=0)"]
    with pytest.raises(dynfuse.SpecError, match=r"overflows f16.*materialize"):
        dynfuse.compile({"tensors": tensors, "operators": operators}, **placement).run()
    unfolded = {"tensors": tensors | {"h": {"materialize": True}}, "operators": operators}
    assert dynfuse.compile(unfolded, **placement).run()["y"].tolist() == [[np.float16(11250)]]
