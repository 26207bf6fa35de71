import numpy as np
import pytest

import dynfuse
from dynfuse.graph import Stage
from tests.support.graphs import Sketch, rewritten, run_stage
from tests.support.kernels import reference_values, run, spec_of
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
    assert run_stage(graph) == [operator, "channel_affine"]
    assert [each.name for each in graph.operations] == [norm, layer, norm]
    assert graph.operations[1].inputs[1:] == (parameters[0],)


@pytest.mark.parametrize("obstacle", ["axis", "statistics", "weights", "output", "materialized", "reader"])
def test_what_keeps_a_norm_apart_from_its_layer(obstacle):
    sketch = Sketch()
    w = sketch.op("neg", sketch.constant(sample(4, 4)), stage=Stage.RUN if obstacle == "weights" else None)
    layer = sketch.op("linear", sample(4, 4, seed=1), w)
    norm = normalized(sketch, layer, 0 if obstacle == "axis" else 1, constant=obstacle != "statistics")
    others = {"output": [layer], "reader": [sketch.op("abs", layer)]}.get(obstacle, [])
    graph = rewritten(sketch, norm, *others, materialized=[layer] if obstacle == "materialized" else [])
    (last,) = (each for each in graph.operations if each.outputs == (norm,))
    assert last.operator.name == ("batch_norm" if obstacle == "statistics" else "channel_affine")
    assert len(last.inputs) > 3, "it still subtracts the mean"


def test_a_norm_of_its_own_is_one_kernel_and_keeps_its_precision():
    data = {"mean": {"fill": 1e5}, "var": {"fill": 3}, "x": {"random": "normal", "mean": 1e5}}
    tensors = {
        name: {"shape": [9, 4] if name == "x" else [4], "dtype": "f32", "constant": name != "x", "data": each}
        for name, each in data.items()
    }
    spec = spec_of("const s: f32[4]; const b: f32[4]", "y = batch_norm(x, s, b, mean, var)", tensors=tensors)
    plan, got = run(spec, {"device": "cpu", "target": "cpu"})
    assert len(plan.stage_kernels(Stage.RUN)) == 1
    np.testing.assert_allclose(got["y"], reference_values(spec)["y"], atol=1e-5)


def test_folded_statistics_on_a_device(placement):
    shapes = {"w": [3, 3, 4, 6], "bias": [6], "scale": [6], "shift": [6], "mean": [6], "var": [6]}
    data = {"random": "uniform", "low": 0.5, "high": 2}
    spec = {
        "tensors": {name: {"shape": shape, "constant": True, "data": data} for name, shape in shapes.items()}
        | {"x": {"shape": [2, 5, 5, 4], "data": {"random": "normal"}}, "y": {"memory": "core"}},
        "operators": ["y = batch_norm(conv2d(x, w, bias, weight_layout=hwio), scale, shift, mean, var)"],
    }
    got = dynfuse.compile(spec, **placement).run({})["y"]
    np.testing.assert_allclose(got, dynfuse.run_reference(spec, {})["y"], rtol=1e-5, atol=1e-5)


def test_weights_times_the_factor_may_exceed_f16(placement):
    values = {"w": [[300]], "scale": [300], "shift": [0], "mean": [0], "var": [1]}
    tensors = {
        name: {"dtype": "f16", "constant": True, "data": {"values": each}} for name, each in values.items()
    }
    tensors |= {"x": {"dtype": "f16", "data": {"values": [[0.125]]}}, "y": {"memory": "core"}}
    spec = {"tensors": tensors, "operators": ["y = batch_norm(linear(x, w), scale, shift, mean, var, eps=0)"]}
    assert dynfuse.compile(spec, **placement).run()["y"].tolist() == [[np.float16(11250)]]


@pytest.mark.parametrize("layer", ["linear(x, w[:, 0, 0])", "conv2d(x, w, padding=1)"])
def test_an_f16_layer_with_its_norm_is_rounded_only_once(layer, placement):
    positive = {
        "shape": [16],
        "dtype": "f16",
        "constant": True,
        "data": {"random": "uniform", "low": 0.5, "high": 2},
    }
    spec = spec_of(
        "x: f16[2, 5, 5, 32]; const w: f16[16, 3, 3, 32]; const shift: f16[16]; const mean: f16[16]",
        f"y = batch_norm({layer}, scale, shift, mean, var)",
        tensors={"scale": positive, "var": positive},
    )
    plan, got = run(spec, placement)
    assert len(plan.stage_kernels(Stage.RUN)) == 1
    # Only a result within f32's error of a tie may round the other way.
    assert np.mean(got["y"] != reference_values(spec)["y"]) < 0.01
