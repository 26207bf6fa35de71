"""Weights that are inputs, as a PyTorch module's are. They are packed and folded in every run."""

from dataclasses import replace

import pytest

from dynfuse.graph import Stage
from dynfuse.plan.model import Arithmetic
from tests.support.kernels import assert_close, plan_of, reference_values, run, run_kernels, spec_of


def live(declarations, *formulas):
    """Every input but `x` is a weight."""
    spec = spec_of(declarations, *formulas)
    return spec.with_graph(replace(spec.graph, live_weights=frozenset(spec.graph.inputs) - {"x"}))


def network(dtype):
    """Its filters are in PyTorch's order, and of several sizes."""
    return live(
        f"x: {dtype}[2, 9, 9, 3]; w: {dtype}[24, 3, 3, 3]; v: {dtype}[8, 24, 3, 3]; u: {dtype}[7, 8];"
        f"scale: {dtype}[24]; shift: {dtype}[24]; mean: {dtype}[24]; spread: {dtype}[24]; b: {dtype}[24]",
        "a = conv2d(x, transpose(w, perm=[0, 2, 3, 1]), b, padding=1)",
        "n = relu(batch_norm(a, scale, shift, mean, spread, eps=9))",
        "c = conv2d(n, transpose(v, perm=[0, 2, 3, 1]), stride=2)",
        "y = linear(mean(c, axis=[1, 2]), u)",
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-4), ("f16", 1e-2)])
def test_a_network_has_one_launch_for_its_weights_and_it_goes_first(dtype, tolerance, placement):
    spec = network(dtype)
    plan, results = run(spec, placement)
    assert_close(results, {"y": reference_values(spec)["y"]}, tolerance)
    assert [each.makes_weights for each in plan.kernels] == [True] + [False] * (len(plan.kernels) - 1)
    assert not plan.stage_kernels(Stage.PREPARE)


@pytest.mark.parametrize("rows", [1, 70])
def test_a_matrix_is_read_where_it_is(rows, placement):
    spec = live(f"x: f16[{rows}, 96]; w: f16[200, 96]", "y = linear(x, w)")
    plan, results = run(spec, placement)
    assert_close(results, {"y": reference_values(spec)["y"]}, 1e-2)
    [kernel] = plan.kernels
    assert "w" in kernel.arguments


def test_a_layer_that_is_called_twice_is_packed_once():
    filters = "transpose(w, perm=[0, 2, 3, 1])"
    spec = live("x: f16[2, 20, 20, 32]; w: f16[32, 32, 3, 3]", f"y = conv2d(conv2d(x, {filters}), {filters})")
    assert sum("#packed" in name for name in plan_of(spec, "wgmma").buffers) == 1


@pytest.mark.parametrize("products", [False, True])
def test_an_operation_may_have_its_own_tf32_setting(products):
    spec = spec_of(
        "x: f32[4, 32, 32, 64]; w: f32[64, 3, 3, 64]; u: f32[64, 64]", "c = conv2d(x, w)", "y = c @ u"
    )
    spec = spec.with_graph(replace(spec.graph, tf32={spec.graph.operations[0].name: not products}))
    kernels = run_kernels(spec, "wgmma", tf32=products)
    assert [each.arithmetic is Arithmetic.TENSOR_TF32 for each in kernels] == [not products, products]


@pytest.mark.parametrize("reader", ["joined", "joined + joined[::-1]"])
def test_a_weight_that_is_joined_to_a_result_fills_only_its_part(reader, placement):
    spec = live(
        "x: f32[2, 6, 6, 8]; w: f32[32, 8, 3, 3]; token: f32[2, 1, 32]",
        "patches = reshape(conv2d(x, transpose(w, perm=[0, 2, 3, 1])), shape=[2, 16, 32])",
        "joined = concat(token, patches, axis=1)",
        f"y = ({reader}) * 2",
    )
    plan, results = run(spec, placement)
    assert_close(results, {"y": reference_values(spec)["y"]}, 1e-4)
    assert not any(each.makes_weights for each in plan.kernels if "x" in each.arguments)


def test_a_small_filter_is_transformed_in_one_launch_with_other_weights():
    spec = live(
        "x: f32[4, 30, 30, 16]; w: f32[32, 16, 3, 3]; v: f32[8, 32, 3, 3]",
        "a = conv2d(x, transpose(w, perm=[0, 2, 3, 1]))",
        "y = conv2d(a, transpose(v, perm=[0, 2, 3, 1]), stride=2)",
    )
    plan, results = run(spec, {"device": "cpu", "target": "cpu"})
    assert_close(results, {"y": reference_values(spec)["y"]}, 1e-4)
    assert [each.makes_weights for each in plan.kernels] == [True, False, False]
    assert "winograd" in plan.kernels[1].schedule.details
