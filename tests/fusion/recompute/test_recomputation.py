"""Large tensors that are cheap to recompute never reach memory."""

import pytest

from dynfuse.errors import DynfuseError
from tests.support.kernels import assert_close, plan_of, reference_values, run, run_kernels, spec_of

LOGITS = "x: f32[40, 1031]; t: i32[40, 1]"
PICK = "y = gather_elements(l, t, axis=1)"
BODIES = "p: f32[200, 1, 3]; q: f32[150, 3]"
DISTANCES = "r = sum(d * d, axis=2, keepdims=true)"

#: The number of kernels, and the spec.
CASES = {
    "cross-entropy": (1, LOGITS, "l = softmax(x, log=true)", PICK),
    "logarithm of a softmax": (1, LOGITS, "l = log(softmax(x))", PICK),
    "composed cross-entropy": (
        1,
        LOGITS,
        "d = x - max(x, axis=1, keepdims=true)",
        "l = d - log(sum(exp(d), axis=1, keepdims=true))",
        PICK,
    ),
    "two layers": (
        2,
        "up: f32[300, 128]; x: f32[128]; down: f32[128, 300]",
        "y = sum(down * silu(sum(up * x, axis=1)), axis=1)",
    ),
    "norm, then columns": (2, "x: f32[200, 300]", "y = max(layer_norm(x), axis=0)"),
    "forces": (2, BODIES, "d = p - q", DISTANCES, "y = sum(d / (r + 1), axis=1)"),
    "nearest centre": (1, BODIES, "y = argmin(l2_norm(p - q, axis=2), axis=1)"),
    "nearest by a product": (1, "p: f32[200, 8]; c: f32[8, 150]", "y = argmax(p @ c, axis=1)"),
    "density": (1, BODIES, "y = mean(exp(-sum((p - q) ** 2, axis=2)), axis=0)"),
}


@pytest.mark.parametrize("name", CASES)
def test_only_small_results_are_stored(name, placement):
    count, *formulas = CASES[name]
    spec = spec_of(*formulas)
    plan, got = run(spec, placement)
    assert len(plan.kernels) == count
    assert all(plan.buffers[name].tensor.size <= 600 for kernel in plan.kernels for name in kernel.results)
    assert_close(got, reference_values(spec), 1e-5)


def test_every_operator_is_still_listed():
    forces, components = run_kernels(
        spec_of(BODIES, "d = p - q", DISTANCES, "e = d * r", "y = sum(e, axis=1)")
    )
    assert (forces.operators, components.operators) == (("d", "r/mul.1", "r", "e", "y"), ("y",))


def test_a_bad_label_is_still_an_error():
    labels = {"t": {"shape": [40, 1], "dtype": "i32", "data": {"fill": 1031}}}
    spec = spec_of("x: f32[40, 1031]", "l = softmax(x, log=true)", PICK, tensors=labels)
    with pytest.raises(DynfuseError, match="out of range"):
        run(spec, {"device": "cpu", "target": "cpu"})


@pytest.mark.parametrize(
    "formulas",
    [
        ["l = softmax(x)", "y = l[1:] == l[:-1]"],
        ["e = exp(x)", "l = softmax(e, log=true)", PICK],
        ["l = softmax(x)", "y = transpose(l) @ x"],
    ],
    ids=["compared", "compared with its peak", "costly"],
)
def test_what_must_or_should_be_stored_is(formulas):
    results = {name for kernel in run_kernels(spec_of(LOGITS, *formulas)) for name in kernel.results}
    assert not results.isdisjoint(["e", "l"])


def test_a_short_sum_that_pairs_nothing_up_keeps_its_kernel():
    kernels = run_kernels(spec_of("x: f32[50000, 4]", "t = sum(x * x, axis=1)", "y = max(t)"))
    assert [kernel.results for kernel in kernels] == [("t",), ("y",)]


@pytest.mark.parametrize(("stride", "families"), [(1, ["row"]), (2, ["contraction", "column"])])
def test_a_strided_convolution_is_not_unrolled_into_a_pool(stride, families):
    convolution = f"t = conv2d(x, w, stride={stride}, layout=nchw)"
    spec = spec_of(
        "x: f16[16, 8, 100, 100]; const w: f16[64, 8, 1, 1]", convolution, "y = mean(t, axis=[2, 3])"
    )
    assert [kernel.schedule.family for kernel in run_kernels(spec, "wgmma")] == families


def test_an_epilogue_leaves_the_squares_to_the_norm_that_follows():
    spec = spec_of(
        "x: f16[200, 64]; w: f16[64, 256]",
        "h = x @ w",
        "wide = cast(h, to=f32)",
        "y = wide * rsqrt(mean(wide * wide, axis=1, keepdims=true))",
    )
    assert [kernel.results for kernel in run_kernels(spec)] == [("h",), ("y",)]


def test_an_output_that_is_read_again_is_stored_once():
    spec = spec_of("x: f32[13, 40]; w: f32[40, 40]", "h = x @ w", "y = h @ w", outputs="h y")
    assert run_kernels(spec)[0].results == ("h",)


def test_a_value_and_its_cast_to_the_same_dtype_are_stored_once(placement):
    spec = spec_of(
        "x: f16[6, 40, 32]; w: f16[32, 32]",
        "h = softmax(x)",
        "y = cast(h, to=f16) @ w",
        "z = h @ transpose(w)",
        outputs="y z",
    )
    plan, results = run(spec, placement)
    assert len(next(kernel for kernel in plan.kernels if "h" in kernel.operators).results) == 1
    assert_close(results, reference_values(spec), 1e-2)


def test_a_norms_gradient_passes_through_memory_only_in_the_products_dtype():
    spec = spec_of(
        "x: f32[4096, 512]; scale: f32[512]; w: bf16[512, 512]; g: bf16[4096, 512]",
        "y, z = grad(sum(linear(cast(layer_norm(x, scale), to=bf16), w) * g), x, scale)",
        outputs="y z",
    )
    large = [each for each in plan_of(spec, "wgmma").buffers.values() if each.tensor.size == 4096 * 512]
    assert {each.tensor.dtype for each in large if each.slot is not None} == {"bf16"}
