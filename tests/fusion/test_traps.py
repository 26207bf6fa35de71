"""Graphs where a plausible fusion would change the answer, or lose an error."""

import numpy as np
import pytest

from dynfuse import SpecError
from tests.support.kernels import assert_close, reference_values, run, spec_of


@pytest.mark.parametrize(
    "formula",
    [
        "y = conv2d(x + 1, w, padding=1)",
        "y = conv2d(x + 1, w, padding=1, method=direct)",
        "y = (x + 1) @ (m + 1)",
    ],
)
def test_padding_comes_after_a_prologue(formula, placement):
    spec = spec_of("x: f16[1, 5, 5, 9]; w: f16[8, 3, 3, 9]; m: f16[9, 7]", formula)
    plan, got = run(spec, placement)
    assert len(plan.kernels) == 1
    assert_close(got, reference_values(spec), 1e-2)


@pytest.mark.parametrize("producer", ["x + 1", "x @ x", "softmax(x)"])
def test_a_value_is_reused_only_where_it_was_computed(producer):
    uses = ["transpose(t)", "t[::-1]", "max(t, axis=1)", "max(t, axis=0, keepdims=true)", "t[0]"]
    formulas = [f"y{number} = t - {use}" for number, use in enumerate(uses)]
    spec = spec_of("x: f32[6, 6]", f"t = {producer}", *formulas, outputs="y0 y1 y2 y3 y4")
    assert_close(run(spec, {"device": "cpu", "target": "cpu"})[1], reference_values(spec), 1e-4)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    "use",
    ["-t", "-t[:2]", "t @ x", "sum(t[:0])", "pad(t, pads=[[2, 0], [0, 0]])[:2] + 1", "where(true, 1, t)"],
)
def test_a_bad_index_is_an_error_even_if_its_element_is_fused_away(use, constant):
    tensors = {"i": {"dtype": "i32", "constant": constant, "data": {"values": [0, 1, 2, 99]}}}
    spec = spec_of(f"{'const ' * constant}x: f32[5, 5]", "t = gather(x, i)", f"y = {use}", tensors=tensors)
    with pytest.raises(SpecError, match="out of range"):
        reference_values(spec)
    with pytest.raises(SpecError, match="out of range"):
        run(spec, {"device": "cpu", "target": "cpu"})


def test_a_masked_lane_reports_no_bad_index(placement):
    # A masked load gives the index 0, which the subtraction would put out of range.
    tensors = {"i": {"dtype": "i32", "data": {"values": [100, 101, 104]}}}
    spec = spec_of("x: f32[5]", "y = pad(gather(x, i - 100), pads=[[3, 13]])", tensors=tensors)
    np.testing.assert_array_equal(run(spec, placement)[1]["y"], reference_values(spec)["y"])


def test_a_product_with_a_lone_zero_keeps_nan():
    tensors = {"x": {"data": {"values": [[np.inf], [1]]}}, "w": {"data": {"values": [[0]]}}}
    spec = spec_of("", "y = linear(x, w)", tensors=tensors)
    for values in (reference_values(spec), run(spec, {"device": "cpu", "target": "cpu"})[1]):
        np.testing.assert_array_equal(values["y"], [[np.nan], [0]])


def test_a_tensor_in_another_memory_order_says_so():
    formulas = ["t = tanh(conv2d(x, w, layout=nchw))", "y = conv2d(t, w, layout=nchw)"]
    spec = spec_of("x: f32[1, 8, 8, 8]; w: f32[8, 8, 1, 1]", *formulas)
    plan, got = run(spec, {"device": "cpu", "target": "cpu"})
    assert plan.buffers["t"].tensor.memory_order == (0, 2, 3, 1)
    assert_close(got, reference_values(spec), 1e-4)
