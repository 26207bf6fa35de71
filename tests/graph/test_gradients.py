"""What `grad` promises, whatever operators it passes through."""

import numpy as np
import pytest

import dynfuse
from dynfuse import SpecError
from tests.support.kernels import spec_of
from tests.support.sized import check_range

X = np.array([0.5, -1.0, 2.0], np.float32)


def computed(*formulas, outputs="d", **arrays):
    arrays = {"x": X} | arrays
    tensors = {name: {"shape": list(x.shape), "dtype": x.dtype.name} for name, x in arrays.items()}
    tensors |= {name: {"memory": "core"} for name in outputs.split()}
    results = dynfuse.compile({"tensors": tensors, "operators": list(formulas)}).run(arrays)
    return [results[name] for name in outputs.split()]


@pytest.mark.parametrize(
    ("formulas", "wanted"),
    [
        (["d = grad(sum(x * x * x), x)"], 3 * X**2),
        (["d = grad(sum(grad(sum(grad(sum(x ** 4), x)), x)), x)"], 24 * X),
        (["d = grad(sum(x * stop_gradient(x)), x)"], X),
        (["d = grad(sum(stop_gradient(x)), x)"], 0 * X),
        (["d = grad(sum(cast(cast(x, to=i32), to=f32)), x)"], 0 * X),
        (["d = grad(sum(x, keepdims=true), x)"], 0 * X + 1),
        # Two tensors with the same formula are still two tensors.
        (["a = 2 * x", "b = 2 * x", "d = grad(sum(a * b * b), a)"], 4 * X**2),
        # The statement may come before those that it differentiates.
        (["d = grad(loss, x)", "loss = sum(x * x)"], 2 * X),
        (["a = where(x > 0, 1, 2)", "d = grad(sum(a * cast(x, to=f16)), a)"], X),
    ],
)
def test_known_gradients(formulas, wanted):
    np.testing.assert_allclose(computed(*formulas)[0], wanted, rtol=1e-6, strict=True)


def test_one_x_may_be_computed_from_another_or_be_y_itself():
    got = computed("h = 3 * x", "y = sum(h * h)", "a, b, c, d = grad(y, x, h, y, x)", outputs="a b c d")
    for each, wanted in zip(got, [18 * X, 6 * X, 1, 18 * X], strict=True):
        np.testing.assert_allclose(each, wanted, rtol=1e-6)


def test_a_gradient_has_the_dtype_of_its_tensor():
    (got,) = computed("d = grad(sum(cast(h, to=f32) * x), h)", h=X.astype(np.float16))
    np.testing.assert_array_equal(got, X.astype(np.float16), strict=True)


def test_only_the_gradients_that_are_asked_for_are_in_the_graph():
    spec = spec_of("x: f32[8, 4]; w: f32[4, 4]; b: f32[4]", "y = grad(sum(linear(x, w, b)), w)")
    assert [each.operator.name for each in spec.graph.operations].count("einsum") == 1


def test_it_passes_through_quantised_weights_to_their_input():
    spec = {
        "tensors": {
            "w": {"shape": [8, 32], "constant": True, "data": {"random": "normal"}},
            "x": {"shape": [32]},
        },
        "operators": ["rounded = quantized(w, bits=4)", "d = grad(sum(linear(x, rounded)), x)"],
    }
    spec["tensors"] |= {"d": {"memory": "core"}, "rounded": {"memory": "core"}}
    results = dynfuse.compile(spec).run({"x": np.ones(32, np.float32)})
    np.testing.assert_allclose(results["d"], results["rounded"].sum(0), rtol=1e-5, atol=1e-5)


def test_one_plan_serves_a_range_of_batches(placement):
    check_range(
        "x: f32[$n, 24]; w: f32[3, 24]; b: f32[3]; scale: f32[24]; labels: i64[$n]",
        "h, m, v = batch_norm_training(layer_norm(x, scale))",
        "y, z, u = grad(mean(cross_entropy(linear(h * h, w, b), labels)), w, b, x)",
        outputs="y z u",
        bounds={"n": (17, 64)},
        placement=placement,
        rtol=1e-3,
    )


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y = grad(x * x, x)", r"y must have one element, but is shaped \[3\]"),
        ("y = grad(sum(x), n)", "x must be floats, but 'n' is i64"),
        ("y = grad(sum(n), x)", "y must be floats"),
        ("y = grad(sum(x), 2)", "must be a tensor, not a number"),
        ("y = grad(sum(x))", r"expected the inputs grad\(y, x, \.\.\.\)"),
        ("y = grad(sum(x), x, x)", "gives 2 results, but the output names 1"),
    ],
)
def test_refusals(formula, cause):
    with pytest.raises(SpecError, match=cause):
        spec_of("x: f32[3]; n: i64[3]", formula)


@pytest.mark.parametrize("label", [-1, 3, 2**32])
def test_a_label_outside_the_classes_is_an_error(label):
    with pytest.raises(dynfuse.DynfuseError, match="a label is out of range"):
        computed("d = cross_entropy(x, label, ignore=-100)", label=np.array(label))
