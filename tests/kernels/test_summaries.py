"""Rows that are too long to keep are read once for their statistics, with no loss of accuracy."""

from dataclasses import replace

import numpy as np
import pytest

import dynfuse
from dynfuse import reference
from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName
from tests.support.kernels import run_kernels, spec_of

LENGTH = 70_001
CENTRED = "d = x - mean(x, axis=AXIS, keepdims=true)"
FORMULAS = {
    "variance": [CENTRED, "y = mean(d ** 2, axis=AXIS)"],
    "layer norm": ["y = layer_norm(x, eps=0)"],
    "logsumexp": ["y = logsumexp(x, axis=AXIS)"],
    "log-softmax": ["y = softmax(x, axis=AXIS, log=true, beta=-0.5)"],
    "ties": ["y = sum(cast(x - max(x, axis=AXIS, keepdims=true) == 0, to=f32), axis=AXIS)"],
}


def hard_rows(length):
    noise, ramp = np.random.default_rng(0).standard_normal(length), np.linspace(0, 1, length)

    def with_values(*values):
        row = noise.copy()
        row[[0, length // 2, -1][: len(values)]] = values
        return row

    plain = [noise, noise * 30, np.zeros(length), np.round(noise), ramp, ramp * -50, noise * 1e-25]
    special = [
        with_values(*each) for each in ([1e6], [-60], [np.nan], [np.inf] * 3, [-np.inf], [3e38, -3e38])
    ]
    masked = [np.where(ramp < 0.9, -np.inf, noise), np.full(length, -np.inf)]
    return np.array([*plain, *special, *masked, np.round(noise * 4) + 50_000], np.float32)


def results(formulas, x, axis, placement):
    formulas = [each.replace("AXIS", str(axis)) for each in formulas]
    graph = spec_of(f"x: f32{list(x.shape)}", *formulas).graph
    device = open_device(placement["device"])
    # A large device would split these rows too finely for summaries to pay.
    plan = Planner(graph, replace(device.target(TargetName(placement["target"])), compute_units=2)).plan()
    binding = Workload(device, plan, ConstantStore(device, {}.__getitem__)).bind({"x": x})
    binding.launch()
    with np.errstate(all="ignore"):
        return plan.kernels[0].schedule, binding.outputs()["y"], reference.evaluate(graph, {"x": x})["y"]


@pytest.mark.parametrize("name", FORMULAS)
def test_hard_rows(name, placement):
    schedule, got, wanted = results(FORMULAS[name], hard_rows(LENGTH), 1, placement)
    assert "online" in schedule.details
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=2e-6 * (name == "layer norm") + 1e-30)


@pytest.mark.parametrize("name", ["variance", "log-softmax"])
def test_hard_columns(name, placement):
    schedule, got, wanted = results(FORMULAS[name], hard_rows(LENGTH).T.copy(), 0, placement)
    assert "online" in schedule.details and schedule.splits > 1
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(
    ("formula", "is_online"),
    [
        ("sum(exp((x - max(x)) / 3))", True),
        ("sum_square(2 * (x - mean(x)))", True),
        ("sum(x - max(x))", False),
        ("sum(abs(x - mean(x)))", False),
        ("sum(exp(x * max(x)))", False),
        ("sum((x - mean(x)) * (x - max(x)))", False),
    ],
)
def test_which_sums_have_a_summary(formula, is_online):
    (kernel,) = run_kernels(spec_of("x: f32[50000000]", f"y = {formula}"))
    assert ("online" in kernel.schedule.details) == is_online


@pytest.mark.parametrize("shape", [(12_000, 3), (300_001, 2), (4_000, 700)])
def test_a_long_sum_stays_accurate(shape, placement):
    """Equal terms round the same way each time, so a run of 3,000 of them would be off by 3e-5."""
    spec = {"tensors": {"x": {}, "y": {}}, "operators": ["y = mean(x, axis=0)"]}
    got = dynfuse.compile(spec, **placement).run({"x": np.full(shape, 0.1, np.float32)})
    np.testing.assert_allclose(got["y"], 0.1, rtol=6e-6)
