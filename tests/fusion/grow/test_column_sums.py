"""On tensor cores, a product's epilogue sums its columns."""

import pytest

from dynfuse.graph import Stage
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import open_device
from dynfuse.target import TargetName
from tests.support.kernels import assert_close, reference_values, run_kernels, run_plan, spec_of
from tests.support.sized import check_range

PRODUCT = "a: f16[1100, 40]; w: f16[72, 40]; x: f16[1100, 72]"

#: The tensors, and formulas whose results are `y` and `z`.
CASES = {
    "a bias's gradient": (PRODUCT, "y = linear(a, w) * x", "z = sum(y, axis=0)"),
    "nothing else is stored": (
        PRODUCT,
        "h = linear(a, w)",
        "y = sum(exp(h / 8), axis=0)",
        "z = mean(h * h, axis=0)",
    ),
    "a batch of products": (
        "a: bf16[5, 210, 24]; b: bf16[5, 24, 64]",
        "y = a @ b",
        "z = sum(abs(y), axis=[0, 1])",
    ),
    "a batch norm": (
        "x: f16[5, 15, 15, 8]; w: f16[136, 3, 3, 8]",
        "y, mean, z = batch_norm_training(conv2d(x, w, padding=1))",
    ),
}


def sums_in_epilogue(kernel):
    return "store_sum0" in kernel.source


@pytest.mark.parametrize("name", CASES)
def test_every_tiling_gives_the_reference(name, placement):
    if placement["target"] not in ("mma", "wgmma"):
        pytest.skip("only tensor cores sum columns")
    spec, device = spec_of(*CASES[name], outputs="y z"), open_device(placement["device"])
    planner = Planner(spec.graph, device.target(TargetName(placement["target"])))
    (kernel,) = filter(sums_in_epilogue, planner.plan().stage_kernels(Stage.RUN))
    rtol = spec.graph.tensors["y"].dtype.tolerance
    for configuration in kernel.candidates[: None if device.type == "gpu" else 1]:
        plan = planner.plan({kernel.key: Choice(configuration, "test")})
        assert not plan.warnings
        assert_close(run_plan(spec, device, plan), reference_values(spec), rtol, f"with {configuration}")


def test_the_rows_may_be_a_run_time_size(placement):
    if placement["target"] not in ("mma", "wgmma"):
        pytest.skip("only tensor cores sum columns")
    formulas = "y = sum(abs(linear(a, w)), axis=0)"
    bounds = {"n": (1025, 1400)}
    plan = check_range(
        "a: f16[$n, 16]; w: f16[64, 16]", formulas, bounds=bounds, placement=placement, rtol=2e-3
    )
    assert any(map(sums_in_epilogue, plan.kernels))


def test_a_product_that_is_only_summed_is_never_stored():
    product, *_ = run_kernels(spec_of(*CASES["nothing else is stored"], outputs="y z"), "wgmma")
    assert product.bytes_moved < 1100 * 72 * 2


@pytest.mark.parametrize(
    ("declarations", "formula"),
    [
        (PRODUCT, "max(linear(a, w), axis=0)"),
        (PRODUCT, "var(linear(a, w), axis=0)"),
        (PRODUCT, "sum(linear(a, w), axis=0) * max(linear(a, w), axis=0)"),
        (PRODUCT, "sum(reshape(linear(a, w), shape=[-1, 36]), axis=0)"),
        ("a: f32[1100, 40]; w: f32[72, 40]", "sum(linear(a, w), axis=0)"),
        ("a: f16[100, 40]; w: f16[72, 40]", "sum(linear(a, w), axis=0)"),
    ],
)
def test_other_reductions_read_the_stored_product(declarations, formula):
    product, reduction = run_kernels(spec_of(declarations, f"y = {formula}"), "wgmma")
    assert not sums_in_epilogue(product) and set(product.results) <= set(reduction.arguments)
