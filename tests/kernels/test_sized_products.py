"""Products and convolutions whose sizes are known only when they run: one kernel serves a whole range."""

import pytest

from dynfuse.graph import Stage
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.target import TargetName, typical_target
from tests.support.clang import CLANG, run_clang
from tests.support.sized import check_range, ranged_plan, sized_spec

#: By name: each size's bounds, tensor declarations, and formulas.
PRODUCTS = {
    "rows": (
        {"b": (2, 4), "n": (2, 37)},
        "x: f16[$b, $n, 72]; const w: f16[40, 72]; r: f16[$b, $n, 40]",
        "y = linear(x, w) + r",
    ),
    # From one K tile to more than the pipeline has buffers, and from one tile to several.
    "every-size": (
        {"b": (2, 3), "m": (5, 70), "n": (17, 70), "k": (9, 700)},
        "a: f16[$b, $m, $k]; b: f16[$b, $k, $n]",
        "y = relu(a @ b)",
    ),
    "long-sum": (
        {"k": (9, 20000), "n": (5, 9)},
        "a: f16[$k, 8]; b: f16[$k, $n]",
        "y = matmul(a, b, transpose_a=true)",
    ),
    # Fewer rows leave room for more splits, whose last is short.
    "split": ({"m": (5, 200)}, "x: f16[$m, 2200]; const w: f16[24, 2200]", "y = linear(x, w)"),
    "softmax": (
        {"n": (17, 64)},
        "q: f16[2, $n, 16]; k: f16[2, $n, 16]",
        "y = softmax(matmul(q, k, transpose_b=true) / 4)",
    ),
    "planes": (
        {"b": (2, 3), "h": (5, 16), "w": (5, 16)},
        "x: f16[$b, 24, $h, $w]; const w: f16[72, 24, 3, 3]",
        "y = conv2d(x, w, stride=2, padding=1, layout=nchw)",
    ),
}
#: By the schedule that they get.
CONVOLUTIONS = {
    ("cpu", "cpu winograd"): (
        {"b": (2, 4), "h": (2, 13), "w": (9, 30)},
        "x: f32[$b, 64, $h, $w]; const w: f32[64, 64, 3, 3]",
        "y = conv2d(x, w, padding=1, layout=nchw)",
    ),
    ("cpu", "cpu direct"): (
        {"b": (2, 4), "h": (5, 16), "w": (17, 64)},
        "x: f32[$b, 3, $h, $w]; const w: f32[20, 3, 3, 3]",
        "y = conv2d(x, w, stride=2, padding=1, layout=nchw)",
    ),
    ("mma", "direct mma"): (
        {"b": (2, 4), "h": (17, 40), "w": (17, 40)},
        "x: f16[$b, $h, $w, 16]; const w: f16[16, 3, 3, 16]",
        "y = conv2d(x, w, padding=1)",
    ),
}
LAYERS = {
    "encoder": (
        {"b": (5, 16), "n": (65, 256)},
        "x: f16[$b, $n, 768]; const w: f16[3072, 768]; const bias: f16[3072]",
        "y = gelu(linear(x, w, bias))",
    ),
    "prefill": ({"n": (17, 64)}, "x: bf16[1, $n, 2048]; const w: bf16[2048, 2048]", "y = linear(x, w)"),
    "convolution": (
        {"b": (17, 64)},
        "x: f16[$b, 14, 14, 256]; const w: f16[256, 3, 3, 256]",
        "y = conv2d(x, w, padding=1)",
    ),
}


def spec_from(case):
    bounds, *text = case
    return sized_spec(*text, bounds=bounds)


@pytest.mark.parametrize("name", PRODUCTS)
def test_one_product_serves_a_range(name, placement):
    bounds, *text = PRODUCTS[name]
    plan = check_range(*text, bounds=bounds, placement=placement, rtol=1e-2)
    assert any(kernel.schedule.family == "contraction" for kernel in plan.stage_kernels(Stage.RUN))


@pytest.mark.parametrize(("target", "schedule"), CONVOLUTIONS)
def test_a_specialised_convolution_serves_a_range(target, schedule):
    bounds, *text = CONVOLUTIONS[target, schedule]
    placement, rtol = {"device": "cpu", "target": target}, 1e-4 if target == "cpu" else 1e-2
    (kernel,) = check_range(*text, bounds=bounds, placement=placement, rtol=rtol).stage_kernels(Stage.RUN)
    assert kernel.schedule.details.startswith(schedule)


@pytest.mark.parametrize("name", LAYERS)
def test_run_time_rows_are_copied_asynchronously_in_whole_chunks(name):
    (kernel,) = ranged_plan(spec_from(LAYERS[name]), typical_target(TargetName.WGMMA)).stage_kernels(
        Stage.RUN
    )
    for operand in "ab":
        hook = kernel.source.partition(f"void copy_{operand}(")[2].partition("\n}")[0]
        assert "copy_async(shared" in hook and "shared[" not in hook


@pytest.mark.parametrize("target", [TargetName.CPU, TargetName.PORTABLE])
def test_weights_are_packed_once_for_a_range(target):
    plan = ranged_plan(spec_from(LAYERS["encoder"]), typical_target(target))
    assert len(plan.stage_kernels(Stage.PREPARE)) == len(plan.stage_kernels(Stage.RUN)) == 1


@pytest.mark.skipif(not CLANG, reason="needs clang")
def test_both_of_hoppers_main_loops_parse(tmp_path):
    sources = {}
    for spec in map(spec_from, (PRODUCTS | LAYERS).values()):
        planner = Planner(spec.ranged.graph, typical_target(TargetName.WGMMA))
        kernel = planner.plan().stage_kernels(Stage.RUN)[-1]
        for consumers, each in {each["consumers"]: each for each in kernel.candidates}.items():
            sources[planner.plan({kernel.key: Choice(each, "test")}).kernels[-1].source] = consumers
    assert set(sources.values()) == {0, 1, 2}
    assert run_clang(tmp_path, sources, "-fsyntax-only").stderr == ""
