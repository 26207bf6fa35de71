"""Sorts and scans on values that random data lacks, on a small device, and with their neighbours fused."""

from dataclasses import replace

import numpy as np
import pytest

from dynfuse import reference
from dynfuse.ir.dtypes import DType
from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName
from tests.support.kernels import run_kernels, spec_of


def on_a_small_device(placement, formula, x, outputs="y"):
    """The kernel, its results and the reference's. Rows soon outgrow such a device's work-groups."""
    spec = spec_of(f"x: {DType(x.dtype.name)}{list(x.shape)}", formula, outputs=outputs)
    device = open_device(placement["device"])
    target = device.target(TargetName(placement["target"]))
    plan = Planner(spec.graph, replace(target, compute_units=8, max_work_group=32, local_memory=16384)).plan()
    binding = Workload(device, plan, ConstantStore(device, spec.load)).bind({"x": x})
    binding.launch()
    [kernel] = plan.kernels
    return kernel, binding.outputs(), reference.evaluate(spec.graph, {"x": x})


def any_bits(dtype, shape):
    """Half are ties: both zeros, the extremes, and NaN of either sign."""
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype.numpy)[..., 0]
    ties = np.array([0, dtype.lowest, dtype.highest, *[-0.0, np.nan, -np.nan] * dtype.is_float], dtype.numpy)
    return np.where(random.random(shape) < 0.5, x, random.choice(ties, shape))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize(
    ("dtype", "shape", "call", "is_radix"),
    [
        ("f32", (3, 100), "sort(x, descending=true)", False),
        ("bf16", (40, 3), "sort(x, axis=0)", False),
        ("f16", (2, 20000), "top_k(x, k=60, largest=false)", False),
        ("f64", (1, 3000), "top_k(x, k=7)", False),
        ("f32", (1, 20000), "sort(x)", True),
        ("u8", (1100, 2), "top_k(x, k=700, axis=0)", True),
        ("i64", (2, 600), "sort(x, descending=true)", True),
    ],
)
def test_ties_keep_their_order_and_zeros_their_sign(dtype, shape, call, is_radix, placement):
    x = any_bits(DType(dtype), shape)
    kernel, got, wanted = on_a_small_device(placement, f"y, at = {call}", x, outputs="y at")
    assert ("radix" in kernel.schedule.details) == is_radix
    np.testing.assert_array_equal(got["at"], wanted["at"])
    is_nan = wanted["y"] != wanted["y"]
    np.testing.assert_array_equal(got["y"] != got["y"], is_nan)
    assert got["y"][~is_nan].tobytes() == wanted["y"][~is_nan].tobytes()


def test_a_long_running_sum_stays_accurate(placement):
    """Added one by one in f32, these would be off by 0.3%."""
    _, got, wanted = on_a_small_device(placement, "y = cumsum(x)", np.full(400_000, 0.1, np.float32))
    np.testing.assert_allclose(got["y"], wanted["y"], rtol=2e-5)


@pytest.mark.parametrize("target", TargetName)
@pytest.mark.parametrize("shape", ["500, 30", "2, 3000000"])
@pytest.mark.parametrize(
    "formulas",
    [
        ["y = log(cumsum(exp(x), reverse=true)) + x"],
        ["y = cumprod(transpose(x) / 2, axis=0) > 1"],
        ["values, at = sort(exp(x))", "y = values * cast(at, to=f16)"],
        ["values, at = top_k(sigmoid(x), k=8)", "y = where(values > 0.9, at, -1)"],
    ],
)
def test_prologues_and_epilogues_need_no_kernel(formulas, shape, target):
    assert len(run_kernels(spec_of(f"x: f16[{shape}]", *formulas), target)) == 1
