"""What joins the products of a few vectors, and what must stay apart."""

import pytest

from dynfuse.graph import Stage
from tests.support.kernels import assert_close, reference_values, run, run_kernels, spec_of

TENSORS = "x: f32[2, 48]; const u: f32[48, 48]; const v: f32[48, 48]; const g: f32[48]; "
TENSORS += "c: f32[8]; s: f32[8]; m: f32[9, 48]"
HEADS = "reshape(linear(x, {}), shape=[2, 3, 16])"

#: The number of kernels, the outputs, and the formulas.
CASES = {
    "a gate after a norm": (1, "y", "a = rms_norm(x, g)", "y = silu(linear(a, u)) * linear(a, v)"),
    "a gate on weights that must be packed": (1, "y", "y = silu(x @ u) * linear(x, v)"),
    "a gate with its rows reversed": (1, "y", "y = silu(linear(x, u))[:, ::-1] * linear(x, v)"),
    "rotary embeddings of two products": (
        1,
        "y z",
        f"y = rotary_embedding(relu({HEADS.format('u')}), c, s)",
        f"z = rotary_embedding(tanh({HEADS.format('v')}), c, s, interleaved=true)",
    ),
    "a norm that is also returned": (2, "y a", "a = layer_norm(x)", "y = linear(a, u)"),
    "a norm that the epilogue reads": (2, "y", "a = layer_norm(x)", "y = linear(a, u) + a"),
    "a gate that is also returned": (2, "y z", "z = silu(linear(x, u))", "y = z * linear(x, v)"),
    "another vector's product": (2, "y", "y = silu(linear(x, u))[::-1] * linear(x, v)"),
    "a kernel in between": (3, "y", "y = cumsum(relu(linear(x, u)), axis=1) * linear(x, v)"),
    "weights that a sibling computes": (
        2,
        "y",
        "y = linear(x, reshape(relu(linear(x, tile(u, repeats=[4, 1]))), shape=[8, 48]))",
    ),
    "a norm of a constant": (1, "y", "y = linear(rms_norm(v[:2]), m)"),
    "a partial rotary embedding": (2, "y", f"y = rotary_embedding({HEADS.format('u')}, c[:4], s[:4])"),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels_and_values(name, placement):
    count, outputs, *formulas = CASES[name]
    spec = spec_of(TENSORS, *formulas, outputs=outputs)
    plan, results = run(spec, placement)
    assert len(plan.stage_kernels(Stage.RUN)) == count
    assert_close(results, reference_values(spec), 1e-4)


def test_vectors_too_long_for_local_memory_take_another_family():
    spec = spec_of("x: f32[4, 4096]; const w: f32[4096, 4096]", "y = linear(x, w)")
    (portable,), (hopper,) = run_kernels(spec, "portable"), run_kernels(spec, "wgmma")
    assert "skinny" in hopper.schedule.details and "skinny" not in portable.schedule.details
