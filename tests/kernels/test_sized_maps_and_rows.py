"""One map, row or window kernel serves a whole range of sizes, and keeps the schedule that makes it fast."""

import re

import pytest

from dynfuse.kernels.emit import bands
from dynfuse.runtime import open_device
from dynfuse.target import TargetName, typical_target
from tests.support.clang import CLANG, run_clang
from tests.support.kernels import assert_close, reference_values, run_plan
from tests.support.sized import check_range, ranged_plan, sized_spec

IMAGE = {"b": (2, 4), "h": (17, 40), "w": (17, 70)}
#: By name: each size's bounds, the tensors, the formula, and a part of the schedule on a CPU and on a GPU.
CASES = {
    "a map that may be all tail": ({"n": (2, 99)}, "x: f32[$n]", "y = gelu(x)", "map x16", "map x4"),
    "a broadcast": (IMAGE, "x: f32[$b, $h, $w]; m: f32[$b, 1, $w]", "y = x * m", "map x16", "map x4"),
    "a transpose": (
        {"h": (17, 150), "w": (5, 90)},
        "x: f32[2, $h, $w]",
        "y = transpose(x, perm=[0, 2, 1])",
        "tiled",
        "tiled",
    ),
    "a stencil": (
        {"h": (19, 40), "w": (19, 70)},
        "x: f32[$h, $w]",
        "y = x[1:-1, 1:-1] + x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]",
        "map x16",
        "patch",
    ),
    "a kept row": ({"n": (17, 150)}, "x: f32[3, $n, $n]", "y = softmax(x)", "row x16", "row x1"),
    # The shortest row leaves most of its splits empty.
    "a split row": ({"n": (17, 400000)}, "x: f32[$n]", "y = softmax(x)", "split", "split"),
    "a staged column": (
        IMAGE,
        "x: f32[$b, $h, $w]",
        "y = softmax(transpose(x, perm=[0, 2, 1]))",
        "staged",
        "staged",
    ),
    "interleaved rows": (
        {"b": (2, 4), "n": (65, 3000)},
        "x: f32[$b, $n, 32]",
        "y = group_norm(x, groups=8)",
        "interleaved",
        "interleaved",
    ),
    "a pool of planes": (
        IMAGE,
        "x: f32[$b, 3, $h, $w]",
        "y = max_pool2d(x, kernel=3, stride=2, padding=1, layout=nchw)",
        "planes",
        "along rows",
    ),
    "a depthwise convolution": (
        IMAGE,
        "x: f32[$b, $h, $w, 16]; const k: f32[16, 3, 3, 1]",
        "y = conv2d(x, k, padding=1, groups=16)",
        "window patch",
        "window patch",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_kernel_serves_a_range(name, placement):
    bounds, declarations, formula, on_cpu, on_gpu = CASES[name]
    plan = check_range(declarations, formula, bounds=bounds, placement=placement)
    assert (on_cpu if placement["target"] == "cpu" else on_gpu) in str(plan.kernels[-1].schedule)


def test_a_streamed_row_is_summarized_up_to_its_real_end(placement):
    device = open_device(placement["device"])
    rows = 4 * device.target(TargetName(placement["target"])).compute_units
    bounds = {"n": (17, 20000 if placement["target"] == "cpu" else 70000)}
    plan = check_range(f"x: f32[{rows}, $n]", "y = layer_norm(x)", bounds=bounds, placement=placement)
    assert "streamed, online" in str(plan.kernels[-1].schedule)


def test_bands_cover_a_result_of_any_size(placement, monkeypatch):
    for name in ("_CACHED_BYTES", "_CACHED_BYTES_ON_CPU", "_BAND_BYTES", "_BAND_BYTES_ON_CPU"):
        monkeypatch.setattr(bands, name, 20000)
    declarations, bounds = "x: f32[$b, $n, 100]; m: f32[$n, 100]", {"b": (3, 7), "n": (2, 1500)}
    plan = check_range(declarations, "y = x + m", bounds=bounds, placement=placement)
    assert "banded(ARGUMENTS" in plan.kernels[-1].source


@pytest.mark.parametrize(("most", "product"), [(40, r"\* \(uint"), (2000, r"\* \(ulong"), (30000, "mul_hi")])
def test_a_division_by_a_size_is_an_exact_product(most, product, placement):
    device, plan = open_device(placement["device"]), None
    for h, w in ((most, 2), (2, most), (37, most - 1)):
        bounds, values = dict.fromkeys("hw", (2, most)), {"h": h, "w": w}
        spec = sized_spec("x: f32[$h, 1]; m: f32[$w]", "y = x + m", bounds=bounds, values=values)
        plan = plan or ranged_plan(spec, device.target(TargetName(placement["target"])))
        assert_close(run_plan(spec, device, plan.at(spec.ranges)), reference_values(spec), 0)
    assert placement["target"] == "cpu" or re.search(product, plan.kernels[-1].source)


@pytest.mark.skipif(not CLANG, reason="needs clang")
def test_the_kernels_for_hopper_parse(tmp_path):
    specs = (sized_spec(tensors, formula, bounds=bounds) for bounds, tensors, formula, *_ in CASES.values())
    sources = [ranged_plan(spec, typical_target(TargetName.WGMMA)).kernels[-1].source for spec in specs]
    assert run_clang(tmp_path, sources, "-fsyntax-only").stderr == ""
