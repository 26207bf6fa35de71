"""Products of int8 and fp8 codes on tensor cores."""

import os
from dataclasses import replace

import numpy as np
import pytest

from dynfuse.graph import Stage
from dynfuse.ir.codes import CodeFormat
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName, typical_target
from tests.support.clang import CLANG, run_clang
from tests.support.kernels import assert_close, reference_values, run_plan, spec_of
from tests.support.sized import check_range, ranged_plan


def codes(shape, dtype="i8", constant=False):
    """Any byte at all."""
    low = -128 if dtype == "i8" else 0
    data = {"random": "uniform", "low": low, "high": low + 256}
    return {"shape": shape, "dtype": dtype, "constant": constant, "data": data}


def integers(formula, **tensors):
    """In the formula, a capital letter is that tensor as i32."""
    return spec_of(
        "", *(f"{x.upper()} = cast({x}, to=i32)" for x in tensors), f"y = {formula}", tensors=tensors
    )


def floats(m, n, k, a="e4m3", b="e4m3", scales=("", ""), block=None, result="linear(A, B)"):
    """Codes of small whole numbers, whose sums even 14 bits hold. `scales` has the shapes of the two."""
    small = {"dtype": "f32", "data": {"random": "uniform", "low": -4, "high": 4}}
    tensors = {"x": small | {"shape": [m, k]}, "w": small | {"shape": [n, k], "constant": True}}
    group = [f", group={block}" if shape.count(",") else ", axis=0" for shape in scales]
    rows = int(scales[1].partition(",")[0] or n)
    repeated = (
        f"broadcast(reshape(t, shape=[{rows}, 1, -1]), shape=[{rows}, {n // rows}, {k // (block or k)}])"
    )
    spread = f"reshape({repeated}, shape=[{n}, -1])"
    return spec_of(
        f"s: f32[{scales[0]}]; const t: f32[{scales[1]}]",
        f"a = quantize(round(x), 1, to={a})",
        f"b = quantize(round(w), 1, to={b})",
        f"A = dequantize(a, s, format={a if a[0] == 'e' else 'int'}{group[0]})",
        f"B = dequantize(b, {spread if rows < n else 't'}, format={b if b[0] == 'e' else 'int'}{group[1]})",
        f"y = {result}",
        outputs="a y",
        tensors=tensors,
    )


_REQUANTIZED = "cast(linear(A, B) // 2048 + R, to=i8)"
#: By name: the word for its arithmetic, and its spec.
CASES = {
    "signed": ("i8", lambda: integers("linear(A, B)", a=codes([70, 160]), b=codes([72, 160]))),
    "odd": (
        "u8xi8",
        lambda: integers("linear(A, B)", a=codes([5, 77], "u8"), b=codes([13, 77], constant=True)),
    ),
    "transposed": (
        "i8xu8",
        lambda: integers("matmul(A, B, transpose_a=true)", a=codes([2, 260, 300]), b=codes([260, 290], "u8")),
    ),
    "split": ("u8", lambda: integers("linear(A, B)", a=codes([8, 40000], "u8"), b=codes([24, 40000], "u8"))),
    "bytes": (
        "i8",
        lambda: integers(
            _REQUANTIZED, a=codes([70, 96]), b=codes([144, 96], constant=True), r=codes([70, 144])
        ),
    ),
    "convolution": (
        "u8xi8",
        lambda: integers(
            "conv2d(X, W, padding=1)", x=codes([2, 7, 6, 64], "u8"), w=codes([64, 3, 3, 64], constant=True)
        ),
    ),
    "planes": (
        "i8",
        lambda: integers(
            "conv2d(X, W, padding=1, layout=nchw)",
            x=codes([2, 64, 16, 16]),
            w=codes([72, 64, 3, 3], constant=True),
        ),
    ),
    "e4m3": ("e4m3", lambda: floats(130, 72, 200, scales=("130", "72"))),
    "mixed": ("e5m2xe4m3", lambda: floats(130, 40, 4096, a="e5m2")),
    "softmax": ("e4m3xe5m2", lambda: floats(130, 64, 64, b="e5m2", result="softmax(linear(A, B) / 64)")),
    "blocks": ("e4m3", lambda: floats(130, 256, 384, scales=("130, 3", "2, 3"), block=128)),
    "groups": ("i8", lambda: floats(130, 72, 160, "i8", "i8", scales=("130, 5", "72, 5"), block=32)),
}
#: Each work-group has several work tiles, and the last are ragged.
LARGE_CASES = {
    "large-bytes": (
        "i8",
        lambda: integers(
            _REQUANTIZED, a=codes([4100, 272]), b=codes([2064, 272], constant=True), r=codes([4100, 2064])
        ),
    ),
    "large-brief": ("e4m3", lambda: floats(9000, 1040, 64, scales=("9000", "1040"))),
    "large-blocks": ("e4m3", lambda: floats(4100, 2176, 640, scales=("4100, 5", "17, 5"), block=128)),
}


def product_of(plan):
    return next(each for each in plan.stage_kernels(Stage.RUN) if " contraction " in each.key)


@pytest.fixture
def on_tensor_cores(placement):
    if placement["target"] not in ("mma", "wgmma"):
        pytest.skip("has no tensor cores")
    return placement


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("name", CASES | LARGE_CASES)
def test_candidates_agree_with_the_reference(name, on_tensor_cores):
    """A CPU builds slowly, so it runs the first and the last unless asked."""
    (math, make), device = (CASES | LARGE_CASES)[name], open_device(on_tensor_cores["device"])
    if name in LARGE_CASES and device.type != "gpu":
        pytest.skip("too slow on a CPU")
    spec, target = make(), device.target(TargetName(on_tensor_cores["target"]))
    planner, wanted = Planner(spec.graph, target), reference_values(spec)
    kernel = product_of(planner.plan())
    assert f" math={math} " in kernel.key
    candidates = list(kernel.candidates)
    if device.type != "gpu" and not os.environ.get("DYNFUSE_TEST_EVERY_CANDIDATE"):
        del candidates[1:-1]
    for configuration in candidates:
        plan = planner.plan({kernel.key: Choice(configuration, "test")})
        assert not plan.warnings and "tile_k_bytes" in configuration
        assert_close(run_plan(spec, device, plan), wanted, 1e-4, f"with {configuration}")


@pytest.mark.parametrize("own", [CodeFormat.E4M3, CodeFormat.E5M2])
def test_every_float_keeps_its_value(own, on_tensor_cores):
    values = [f"dequantize({name}, 1.0, format={own}, to=f32)" for name in "ab"]
    spec = spec_of("a: u8[256, 32]; b: u8[8, 32]", f"y = linear({', '.join(values)})")
    a, ones = np.zeros((256, 32), np.uint8), np.ones((8, 32), own.numpy).view(np.uint8)
    a[range(256), np.arange(256) % 32] = range(256)
    device = open_device(on_tensor_cores["device"])
    plan = Planner(spec.graph, device.target(TargetName(on_tensor_cores["target"]))).plan()
    executor = Workload(device, plan, ConstantStore(device, spec.load)).bind({"a": a, "b": ones})
    executor.launch()
    wanted = np.arange(256, dtype=np.uint8).view(own.numpy).astype(np.float32)
    np.testing.assert_array_equal(executor.outputs()["y"][:, 3], wanted)


def test_a_long_sum_of_floats_loses_no_more_than_a_short_one(on_tensor_cores):
    """Hopper's own sums are 0.3% off at this length. An invariant size keeps the sum whole."""
    values = [f"dequantize(quantize({x}, 1, to=e4m3), 1.0, format=e4m3, to=f32)" for x in "ab"]
    spec = spec_of(
        "a: f32[$m, 16384]; b: f32[8, 16384]",
        f"y = linear({', '.join(values)})",
        params={"m": 16},
        invariant={"m": 16},
    )
    device = open_device(on_tensor_cores["device"])
    plan = ranged_plan(spec, device.target(TargetName(on_tensor_cores["target"])))
    assert product_of(plan).schedule.splits == 1
    got, wanted = run_plan(spec, device, plan.at(spec.ranges), runs=1)["y"], reference_values(spec)["y"]
    assert np.linalg.norm(got - wanted) < 3e-4 * np.linalg.norm(wanted)


def test_rows_with_block_scales_have_the_same_bits_at_every_size(on_tensor_cores):
    values = [
        f"dequantize(quantize({x}, {scales}, group=128, to=e4m3), {scales}, group=128, format=e4m3)"
        for x, scales in ("as", "bt")
    ]
    declarations = "a: f32[$m, 384]; s: f32[$m, 3]; b: f32[40, 384]; t: f32[40, 3]"
    specs = [
        spec_of(declarations, f"y = linear({', '.join(values)})", params={"m": m}, invariant={"m": 2000})
        for m in (150, 5)
    ]
    device, results = open_device(on_tensor_cores["device"]), []
    plan = ranged_plan(specs[0], device.target(TargetName(on_tensor_cores["target"])))
    for spec in specs:
        inputs = {name: specs[0].load(name)[: spec.graph.tensors[name].shape[0]] for name in "asbt"}
        executor = Workload(device, plan.at(spec.ranges), ConstantStore(device, spec.load)).bind(inputs)
        executor.launch()
        results.append(executor.outputs())
    assert_close(results[0], reference_values(specs[0]), 2e-3)
    np.testing.assert_array_equal(results[1]["y"], results[0]["y"][:5])


def test_one_kernel_serves_every_size(on_tensor_cores):
    plan = check_range(
        "a: i8[$m, $k]; b: u8[$n, $k]",
        "y = linear(cast(a, to=i32), cast(b, to=i32))",
        bounds={"m": (5, 128), "n": (17, 70), "k": (9, 700)},
        placement=on_tensor_cores,
    )
    assert "i8xu8" in product_of(plan).schedule.details


@pytest.mark.parametrize(
    ("name", "target", "abilities", "instruction"),
    [
        ("signed", "mma", {}, "m16n8k32.row.col.s32.s8.s8.s32"),
        ("e4m3", "mma", {"capability": (8, 9)}, "m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        ("e4m3", "mma", {"capability": (8, 6)}, "m16n8k16.row.col.f32.f16.f16.f32"),
        ("e4m3", "mma", {"capability": (8, 9), "driver": 535}, "m16n8k16.row.col.f32.f16.f16.f32"),
        ("mixed", "wgmma", {"driver": 535}, "k32.f32.e5m2.e4m3"),
        ("odd", "wgmma", {}, "k32.s32.u8.s8"),
        ("odd", "wgmma", {"driver": 535}, None),
        ("blocks", "mma", {"capability": (8, 0)}, None),  # Its values are f32, which tf32 would round.
    ],
)
def test_a_card_gets_only_the_instructions_that_it_has(name, target, abilities, instruction):
    own = replace(typical_target(TargetName(target)), **abilities)
    source = product_of(Planner(CASES[name][1]().graph, own).plan()).source
    assert instruction in source if instruction else "mma." not in source


def test_a_lane_stores_and_reads_16_bytes():
    tensors = {"a": codes([9000, 256]), "b": codes([1024, 256], constant=True), "r": codes([9000, 1024])}
    planner = Planner(integers(_REQUANTIZED, **tensors).graph, typical_target(TargetName.WGMMA))
    kernel = product_of(planner.plan())
    wide = next(each for each in kernel.candidates if each["tile_n"] == 128)
    plan = planner.plan({kernel.key: Choice(wide, "test")})
    hook = product_of(plan).source.partition("void epilogue(")[2].partition("\n}")[0]
    assert "int16 result" in hook and "*(global const uint4 *)" in hook and "*(global uint4 *)" in hook


@pytest.mark.skipif(not CLANG, reason="needs clang")
def test_hoppers_kernels_parse(tmp_path):
    sources = []
    for spec in (CASES["split"][1](), floats(2048, 2048, 256, scales=("2048, 2", "16, 2"), block=128)):
        planner = Planner(spec.graph, typical_target(TargetName.WGMMA))
        kernel = product_of(planner.plan())
        plans = (planner.plan({kernel.key: Choice(each, "test")}) for each in kernel.candidates[::2])
        sources += (product_of(plan).source for plan in plans)
    assert run_clang(tmp_path, sources, "-fsyntax-only").stderr == ""
