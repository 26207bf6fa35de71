"""Products of 8-bit codes without 8-bit tensor cores. Sums of integers equal NumPy's exactly."""

import os
from dataclasses import replace

import numpy as np
import pytest

from dynfuse import reference
from dynfuse.graph import Stage
from dynfuse.ir.codes import CodeFormat
from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import ByteDot, TargetName
from tests.support.kernels import plan_of, run_kernels, spec_of
from tests.support.sized import ranged_plan, sized_spec

CPU = os.environ.get("DYNFUSE_TEST_CPU", "cpu")
OPERANDS = "cast(x, to=i32), cast(w, to=i32)"
#: By name: the schedule that a CPU takes, the tensors, the operator and its arguments.
CASES = {
    "packed": ("cpu", "x: u8[37, 1301]; const w: i8[70, 1301]", "linear", ""),
    "aligned": ("cpu", "x: i8[40, 96]; w: i8[48, 96]", "linear", ""),
    "batched": ("cpu", "x: i8[2, 21, 44]; w: u8[2, 44, 36]", "matmul", ""),
    "columns": ("cpu", "x: u8[67, 32]; w: u8[67, 19]", "matmul", "transpose_a=true"),
    "one row": ("cpu", "x: u8[1, 515]; const w: i8[515, 100]", "matmul", ""),
    "three rows": ("cpu", "x: i8[3, 64]; const w: u8[33, 64]", "linear", ""),
    "strided": ("cpu", "x: u8[1, 9, 9, 32]; const w: i8[96, 3, 3, 32]", "conv2d", "stride=2, padding=1"),
    "photo": (
        "cpu direct",
        "x: u8[2, 3, 19, 23]; const w: i8[24, 3, 5, 5]",
        "conv2d",
        "stride=2, padding=2, layout=nchw",
    ),
    "odd channels": ("cpu direct", "x: i8[1, 9, 13, 42]; const w: i8[10, 3, 3, 21]", "conv2d", "groups=2"),
    "transposed": (
        "cpu direct",
        "x: u8[1, 7, 8, 10]; const w: i8[10, 3, 3, 12]",
        "conv_transpose2d",
        "stride=2",
    ),
    "winograd": ("cpu winograd", "x: u8[2, 9, 11, 64]; const w: i8[48, 3, 3, 64]", "conv2d", "padding=1"),
    "winograd of planes": (
        "cpu winograd",
        "x: i8[1, 79, 11, 12]; const w: u8[80, 79, 5, 3]",
        "conv2d",
        "padding=1, layout=nchw",
    ),
    "winograd of a line": ("cpu winograd", "x: i8[1, 51, 96]; const w: i8[96, 3, 96]", "conv1d", ""),
}


def formula(operator, arguments):
    return f"y = {operator}({', '.join(filter(None, [OPERANDS, arguments]))})"


def codes(spec):
    """Half of them are the least or the greatest."""
    draw, arrays = np.random.default_rng(0), {}
    for name in spec.inputs:
        like = spec.load(name)
        limits = np.iinfo(like.dtype)
        wide = draw.integers(limits.min - 128, limits.max + 128, like.shape)
        arrays[name] = wide.clip(limits.min, limits.max).astype(like.dtype)
    return arrays


def check(spec, device, plan, arrays):
    executor = Workload(device, plan, ConstantStore(device, arrays.__getitem__)).bind(
        {name: arrays[name] for name in spec.graph.inputs}
    )
    executor.launch()
    np.testing.assert_array_equal(executor.outputs()["y"], reference.evaluate(spec.graph, arrays)["y"])


def run(spec, device, target, arrays=None, **abilities):
    """Checks the results, and returns the product's kernel."""
    device = open_device(device)
    plan = Planner(spec.graph, replace(device.target(TargetName(target)), **abilities)).plan()
    check(spec, device, plan, arrays or codes(spec))
    return plan.stage_kernels(Stage.RUN)[-1]


def case(name):
    _, tensors, *call = CASES[name]
    return spec_of(tensors, formula(*call))


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", CASES)
def test_sums_are_exact(name, placement):
    run(case(name), **placement)


@pytest.mark.parametrize("name", CASES)
def test_a_cpu_multiplies_pairs_in_each_family(name):
    [kernel] = run_kernels(case(name), "cpu")
    assert kernel.schedule.details.split(",")[0].rstrip("0123456789x ") == CASES[name][0]
    assert "multiply_pairs" in kernel.source


@pytest.mark.parametrize(("name", "lanes"), [("packed", 16), ("winograd", 16), ("photo", 4), ("aligned", 4)])
def test_other_registers_give_the_same_sums(name, lanes):
    run(case(name), CPU, "cpu", native_floats=lanes)


@pytest.mark.parametrize("name", ["packed", "batched"])
def test_a_gpu_with_no_dot_product_gives_the_same_sums(name):
    kernel = run(case(name), CPU, "portable", byte_dot=ByteDot.ARITHMETIC)
    assert "dot_4x8" not in kernel.source


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(("x", "w"), [(np.uint8(255), np.int8(-128)), (np.uint8(255), np.uint8(255))])
def test_a_long_sum_of_extreme_codes_is_exact(x, w, placement):
    """Two such products would saturate 16 bits, and their sum nearly fills 32."""
    k = (2**31 - 1) // abs(int(x) * int(w))
    spec = spec_of(f"x: u8[7, {k}]; const w: {w.dtype.kind}8[17, {k}]", formula("linear", ""))
    run(spec, **placement, arrays={"x": np.full((7, k), x), "w": np.full((17, k), w)})


@pytest.mark.parametrize(("channels", "is_winograd"), [(1824, True), (1856, False)])
def test_winograd_takes_only_sums_that_still_fit_with_doubled_weights(channels, is_winograd):
    spec = spec_of(f"x: u8[1, 10, 10, {channels}]; const w: i8[64, 3, 3, {channels}]", formula("conv2d", ""))
    arrays = {"x": np.full_like(spec.load("x"), 255), "w": np.full_like(spec.load("w"), -128)}
    assert ("winograd" in run(spec, CPU, "cpu", arrays).schedule.details) is is_winograd


SIZED = {
    "rows": ({"m": (2, 40)}, "x: u8[$m, 75]; const w: i8[40, 75]", "linear", ""),
    "every size": (
        {"m": (5, 30), "n": (17, 40), "k": (9, 1500)},
        "x: i8[$m, $k]; w: u8[$k, $n]",
        "matmul",
        "",
    ),
    "image": (
        {"h": (6, 13), "w": (9, 20)},
        "x: u8[1, $h, $w, 64]; const w: i8[64, 3, 3, 64]",
        "conv2d",
        "padding=1",
    ),
}


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("name", SIZED)
def test_one_kernel_serves_a_range_of_sizes(name, placement):
    bounds, tensors, *call = SIZED[name]
    device, plan = open_device(placement["device"]), None
    for share in (1, 0, 0.37):
        values = {size: round(low + (high - low) * share) for size, (low, high) in bounds.items()}
        spec = sized_spec(tensors, formula(*call), bounds=bounds, values=values)
        plan = plan or ranged_plan(spec, device.target(TargetName(placement["target"])))
        check(spec, device, plan.at(spec.ranges), codes(spec))


X = "dequantize(x, 0.5, format=e4m3, to=f32)"
#: By name: a word of the schedule, the weights' format, the tensors and the product.
FLOAT_CASES = {
    "one row": (
        "skinny",
        "e4m3",
        "x: u8[1, 144]; w: u8[37, 144]",
        f"linear({X}, dequantize(w, 2, format=e4m3, to=f32))",
    ),
    "blocks": (
        "skinny",
        "e5m2",
        "x: u8[3, 128]; const w: u8[20, 128]; const s: f32[20, 4]",
        f"linear({X}, dequantize(w, s, group=32, format=e5m2))",
    ),
    "columns": (
        "skinny",
        "e4m3",
        "x: u8[2, 70]; const w: u8[70, 24]",
        f"{X} @ dequantize(w, 2, format=e4m3, to=f32)",
    ),
    "packed": (
        "contraction",
        "e5m2",
        "x: u8[40, 75]; const w: u8[50, 75]",
        f"linear({X}, dequantize(w, 2, format=e5m2, to=f32))",
    ),
    "convolution": (
        "contraction",
        "e4m3",
        "x: u8[1, 8, 9, 12]; const w: u8[10, 3, 3, 12]",
        f"conv2d({X}, dequantize(w, 2, format=e4m3, to=f32), padding=1)",
    ),
}


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("name", FLOAT_CASES)
def test_floats_that_are_small_integers_sum_exactly_and_a_nan_spreads(name, placement):
    schedule, weights, tensors, product = FLOAT_CASES[name]
    spec, draw = spec_of(tensors, f"y = {product}"), np.random.default_rng(0)
    arrays = {name: draw.integers(-4, 5, spec.load(name).shape).astype(np.float32) for name in spec.inputs}
    arrays["w"].flat[5] = np.nan
    for operand, own in (("x", "e4m3"), ("w", weights)):
        arrays[operand] = arrays[operand].astype(CodeFormat(own).numpy).view(np.uint8)
    device = open_device(placement["device"])
    plan = Planner(spec.graph, device.target(TargetName(placement["target"]))).plan()
    assert schedule in str(plan.stage_kernels(Stage.RUN)[-1].schedule)
    check(spec, device, plan, arrays)


def test_a_padded_copy_reads_a_quantised_image_in_whole_vectors():
    spec = spec_of(
        "x: f32[1, 3, 40, 40]; const w: i8[8, 3, 3, 3]",
        "q = quantize(x, 0.02, 114, to=u8)",
        "y = conv2d(dequantize(q, 0.02, 114, to=f32), dequantize(w, 0.5, to=f32), padding=1, layout=nchw)",
    )
    copy, _ = run_kernels(spec, "cpu")
    assert "vload16(0, tensor0" in copy.source


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_packed_floats_stay_bytes(target):
    *_, tensors, product = FLOAT_CASES["packed"]
    plan = plan_of(spec_of(tensors, f"y = {product}"), target)
    [packed] = (each.tensor for name, each in plan.buffers.items() if "packed" in name)
    assert packed.dtype.itemsize == 1
