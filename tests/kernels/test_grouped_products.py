"""`gather_linear` reads only the chosen matrices, and a row's bits don't depend on the other rows."""

import numpy as np
import pytest

import dynfuse
from dynfuse import SpecError
from dynfuse.graph import Stage
from tests.support.kernels import assert_close, plan_of, reference_values, run, spec_of


def mixture(tokens, dtype="f16", bits=16, experts=12):
    """The declarations and formulas of a gated feed-forward layer, in which each token has two experts."""
    weights = f"const gate: {dtype}[{experts}, 32, 64]; const up: {dtype}[{experts}, 32, 64]"
    return (
        f"x: {dtype}[{tokens}, 64]; scores: f32[{tokens}, {experts}]; {weights}; "
        f"const down: {dtype}[{experts}, 64, 32]",
        "best, chosen = top_k(scores, k=2)",
        f"g = gather_linear(x[:, None] / 8, quantized(gate, bits={bits}), chosen)",
        f"u = gather_linear(x[:, None] / 8, quantized(up, bits={bits}), chosen)",
        f"each = gather_linear(silu(g) * u, quantized(down, bits={bits}), chosen)",
        f"y = sum(each * cast(softmax(best), to={dtype})[..., None], axis=1)",
    )


@pytest.mark.parametrize(
    ("tokens", "dtype", "bits"),
    [(1, "bf16", 16), (11, "f16", 4), (150, "f16", 16)],
)
def test_a_mixture_of_experts_is_right(tokens, dtype, bits, placement):
    spec = spec_of(*mixture(tokens, dtype, bits))
    _, results = run(spec, placement)
    assert_close(results, reference_values(spec), {"f16": 5e-3, "bf16": 4e-2}[dtype])


@pytest.mark.parametrize("rows", [3, 9])
def test_an_index_out_of_range_is_an_error(rows, placement):
    spec = spec_of(f"x: f32[{rows}, 16]; w: f32[2, 8, 16]; i: i32[{rows}]", "y = gather_linear(x, w, i + 2)")
    with pytest.raises(SpecError, match="out of range"):
        run(spec, placement)


@pytest.mark.parametrize("most", [12, 100])
def test_a_tokens_bits_do_not_depend_on_the_others(most, placement):
    experts, random = 12, np.random.default_rng(0)
    spec = {
        "params": {"n": None},
        "invariant": {"n": most},
        "tensors": {
            "x": {"shape": ["$n", 64], "dtype": "f16"},
            "chosen": {"shape": ["$n", 2], "dtype": "i32"},
            "y": {"memory": "core"},
            "w": {"shape": [experts, 24, 64], "dtype": "f16", "constant": True, "data": {"random": "normal"}},
        },
        "operators": ["y = gather_linear(x[:, None], w, chosen)"],
    }
    pipeline = dynfuse.compile(spec, **placement)
    x = random.normal(size=(most, 64)).astype(np.float16)
    # Most tokens crowd into two experts, which then need several tiles.
    chosen = np.where(random.random((most, 1)) < 0.8, [3, 11], random.integers(0, experts, (most, 2)))
    inputs = {"x": x, "chosen": chosen.astype(np.int32)}
    together = pipeline.run(inputs)["y"]
    for rows in ([most - 1], random.permutation(most)[: most // 2 + 1]):
        apart = pipeline.run({name: array[rows] for name, array in inputs.items()})["y"]
        np.testing.assert_array_equal(apart, together[rows])


@pytest.mark.parametrize("target", ["wgmma", "portable", "cpu"])
@pytest.mark.parametrize("tokens", [1, 11, 150])
def test_quantised_experts_stay_packed_and_share_one_sort(tokens, target):
    plan = plan_of(spec_of(*mixture(tokens, bits=4)), target)
    kernels = plan.stage_kernels(Stage.RUN)
    tensors = [plan.buffers[name].tensor for kernel in kernels for name in kernel.arguments]
    assert 12 * 32 * 64 not in {each.size for each in tensors if each.dtype.is_float}
    assert sum(kernel.schedule.family == "sort" for kernel in kernels) == 1 + (tokens > 1)
    if tokens < 150:
        assert sum("skinny" in kernel.schedule.details for kernel in kernels) == 2
