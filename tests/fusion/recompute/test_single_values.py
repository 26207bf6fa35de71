"""A tensor has one value for whatever compares it, however it is fused."""

import numpy as np
import pytest

from tests.support.kernels import reference_values, run, run_kernels, spec_of

PRODUCERS = ["exp(x)", "rsqrt(abs(x) + 1)", "sigmoid(x)", "batch_norm(x, c, c, c, abs(c))"]


@pytest.mark.parametrize("k", [5, 260])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_top_k_of_an_inexact_value(producer, k):
    spec = spec_of("x: f32[3, 300]; c: f32[300]", f"y, at = top_k({producer}, k={k})", outputs="y at")
    got, wanted = run(spec, {"device": "cpu", "target": "cpu"})[1], reference_values(spec)
    np.testing.assert_allclose(got["y"], wanted["y"], rtol=1e-5, atol=1e-6)
    assert all(len(set(row)) == k for row in got["at"])


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_every_peak_equals_its_pooled_value(dtype, placement):
    formulas = ["t = sigmoid(x)", "peaks = max_pool2d(t, kernel=3, stride=3)"]
    formulas.append(
        "y = max(reshape(t, shape=[3, 3, 3, 3, 7]) == reshape(peaks, shape=[3, 1, 3, 1, 7]), axis=[1, 3])"
    )
    assert run(spec_of(f"x: {dtype}[1, 9, 9, 7]", *formulas), placement)[1]["y"].all()


def test_an_f16_maximum_that_another_kernel_reads_still_equals_its_element(placement):
    formulas = [
        "t = exp(x)",
        "peak = max(t, axis=1, keepdims=true)",
        "y = t == peak",
        "z = transpose(peak) @ x",
    ]
    assert run(spec_of("x: f16[9, 40]", *formulas, outputs="y z"), placement)[1]["y"].any(axis=1).all()


@pytest.mark.parametrize(
    ("producer", "use", "kernels"),
    [
        ("exp(x)", "t[1:] == t[:-1]", 2),
        ("exp(x)", "floor(t[1:] - t[:-1])", 2),
        ("exp(x)", "t[1:] - t[:-1]", 1),
        ("exp(x)", "t[1:] > 2", 1),
        ("x * 3 + 1", "t[1:] == t[:-1]", 1),
    ],
)
def test_only_what_could_differ_and_would_matter_is_stored(producer, use, kernels):
    assert len(run_kernels(spec_of("x: f32[100]", f"t = {producer}", f"y = {use}"))) == kernels
