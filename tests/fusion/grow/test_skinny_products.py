"""What joins the products of a few vectors, and what must stay apart."""

import numpy as np
import pytest

from dynfuse.graph import Stage
from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName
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


def layer_of(rows, width, bits=16):
    tensors = f"x: bf16[{rows}, {width}]; const g: bf16[{width}]; const d: bf16[{width}, {2 * width}]; "
    tensors += f"const u: bf16[{2 * width}, {width}]; const v: bf16[{2 * width}, {width}]"
    u, v, d = (f"quantized({name}, bits={bits})" for name in "uvd")
    gate = f"h = silu(linear(a, {u})) * linear(a, {v})"
    return spec_of(tensors, "a = rms_norm(x, g)", gate, f"y = x + linear(h, {d})")


@pytest.mark.parametrize("target", ["mma", "wgmma"])
@pytest.mark.parametrize(
    ("rows", "bits", "families"),
    [
        (8, 16, "skinny skinny"),
        (8, 4, "skinny skinny"),
        (32, 16, "row skinny skinny"),
        (128, 4, "row skinny skinny"),
        (129, 16, "row tiles tiles tiles"),
    ],
)
def test_a_batch_takes_its_gate_and_a_small_one_its_norm(rows, bits, families, target):
    schedules = [str(each.schedule) for each in run_kernels(layer_of(rows, 2048, bits), target)]
    kinds = ["skinny" if "skinny" in each else "row" if "row" in each else "tiles" for each in schedules]
    assert kinds == families.split()


@pytest.mark.parametrize("target", ["mma", "wgmma"])
def test_a_lone_product_of_many_rows_keeps_its_tiles(target):
    (kernel,) = run_kernels(
        spec_of("x: f16[128, 768]; const w: f16[3072, 768]", "y = gelu(linear(x, w))"), target
    )
    assert "skinny" not in kernel.schedule.details


@pytest.mark.parametrize("bits", [16, 4])
def test_a_row_of_a_batch_has_the_same_bits_among_any_others(bits, placement):
    if placement["target"] not in ("mma", "wgmma"):
        pytest.skip("only tensor cores have this kernel")
    spec, device = layer_of(11, 32, bits), open_device(placement["device"])
    plan = Planner(spec.graph, device.target(TargetName(placement["target"]))).plan()
    workload, x = Workload(device, plan, ConstantStore(device, spec.load)), spec.load("x")

    def results(rows):
        executor = workload.bind({"x": rows})
        executor.launch()
        return executor.outputs()["y"]

    others = np.full_like(x, np.nan)
    others[[10, 0]] = x[[1, 8]]
    assert results(others)[[10, 0]].tobytes() == results(x)[[1, 8]].tobytes()


def test_vectors_too_long_for_local_memory_take_another_family():
    spec = spec_of("x: f32[4, 4096]; const w: f32[4096, 4096]", "y = linear(x, w)")
    (portable,), (hopper,) = run_kernels(spec, "portable"), run_kernels(spec, "wgmma")
    assert "skinny" in hopper.schedule.details and "skinny" not in portable.schedule.details
