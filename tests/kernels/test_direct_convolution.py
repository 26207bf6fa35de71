"""Convolutions from a patch in local memory, on a device so small that these shapes fill it."""

from dataclasses import replace

import numpy as np
import pytest

from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import open_device
from dynfuse.target import TargetName
from tests.support.kernels import assert_close, reference_values, run, run_kernels, run_plan, spec_of

CASES = {
    "channels last": (
        "x: f16[2, 9, 11, 32]; const w: f16[32, 3, 3, 32]; r: f16[2, 9, 11, 32]",
        "y = relu(conv2d(x, w, padding=1) + r)",
    ),
    "channels first, with a residual": (
        "x: f16[2, 24, 9, 16]; const w: f16[10, 24, 3, 3]; const b: f16[10]; r: f16[2, 10, 9, 16]",
        "y = conv2d(x, w, b, padding=1, layout=nchw) + r",
    ),
    "odd sizes and groups": (
        "x: f16[1, 18, 15, 13]; const w: f16[15, 6, 2, 3]",
        "y = conv2d(x, w, groups=3, layout=nchw)",
    ),
    "strides and dilations": (
        "x: f16[2, 23, 31, 8]; const w: f16[7, 3, 3, 8]",
        "y = conv2d(x, w, stride=[2, 3], dilation=[2, 2], padding=[1, 2, 0, 3])",
    ),
    "several slices": ("x: f16[1, 140, 88]; const w: f16[24, 3, 88]", "y = conv1d(x, w, dilation=2)"),
    "a loop over taps": (
        "x: f16[1, 6, 7, 9, 16]; const w: f16[4, 5, 3, 3, 16]",
        "y = conv3d(x, w, padding=1)",
    ),
    "small images": ("x: f16[19, 3, 3, 8]; const w: f16[16, 3, 3, 8]", "y = conv2d(x, w, padding=1)"),
    "a prologue": (
        "x: f16[1, 8, 12, 12]; s: f16[8, 1, 1]; const w: f16[8, 8, 3, 3]",
        "y = conv2d(cast(cast(x, to=f32), to=f16)[:, :, ::-1], w, padding=1, layout=nchw) * s",
    ),
    "many outputs": (
        "x: f16[1, 24, 9, 16]; const w: f16[56, 24, 3, 3]",
        "y = conv2d(x, w, padding=1, layout=nchw)",
    ),
    "many outputs and slices": (
        "x: f16[1, 5, 6, 7, 88]; const w: f16[40, 3, 3, 3, 88]",
        "y = conv3d(x, w, padding=1)",
    ),
    "many outputs in tf32": ("x: f32[1, 12, 200]; const w: f32[44, 12, 5]", "y = conv1d(x, w, layout=ncw)"),
    "a phase with no taps": (
        "x: f16[1, 8, 6, 7]; const w: f16[8, 48, 2, 4]",
        "y = conv_transpose2d(x, w, stride=[3, 2], layout=nchw)",
    ),
    "bytes": (
        "x: u8[2, 9, 11, 48]; const w: i8[32, 3, 3, 48]",
        "y = quantize(conv2d(dequantize(x, 1.0), dequantize(w, 1.0), padding=1), 4, -99, to=i8)",
    ),
    "bytes in planes": (
        "x: i8[1, 24, 9, 16]; const w: i8[36, 24, 3, 3]",
        "y = conv2d(cast(x, to=i32), cast(w, to=i32), padding=1, layout=nchw)",
    ),
    "tf32": ("x: f32[1, 3, 14, 14]; const w: f32[12, 3, 3, 3]", "y = conv2d(x, w, layout=nchw)"),
    "transposed": (
        "x: f16[1, 11, 12, 16]; const w: f16[16, 3, 3, 8]",
        "y = conv_transpose2d(x, w, dilation=2, padding=1)",
    ),
    "transposed, in phases": (
        "x: f16[1, 8, 6, 7]; const w: f16[8, 5, 3, 3]",
        "y = conv_transpose2d(x, w, stride=2, padding=1, output_padding=1, layout=nchw)",
    ),
}


def direct_plans(spec, placement):
    if placement["target"] not in ("mma", "wgmma"):
        pytest.skip("it needs tensor cores")
    device = open_device(placement["device"])
    target = replace(device.target(TargetName(placement["target"])), compute_units=1)
    planner = Planner(spec.graph, target, tf32=True)
    (kernel,) = (each for each in planner.plan().kernels if "direct" in each.schedule.details)
    return device, [planner.plan({kernel.key: Choice(each, "test")}) for each in kernel.candidates]


@pytest.mark.parametrize("name", CASES)
def test_every_candidate_agrees_with_the_reference(name, placement):
    spec = spec_of(*CASES[name])
    device, plans = direct_plans(spec, placement)
    for plan in plans if device.type == "gpu" else plans[:1]:
        assert_close(run_plan(spec, device, plan, runs=1), reference_values(spec), 1e-2)


@pytest.mark.parametrize(
    ("weights", "call"),
    [("8, 3, 3, 8", "conv2d(t, abs(w))"), ("8, 3, 3, 8", "conv_transpose2d(t, abs(w), stride=2)")],
)
def test_an_infinite_pixel_meets_no_weight_that_only_pads(weights, call, placement):
    tensors = {"t": {"memory": "auxiliary", "materialize": True}}
    formulas = "t = where(x > 3, x / 0, x)", f"y = {call}"
    spec = spec_of(f"x: f16[1, 14, 14, 8]; const w: f16[{weights}]", *formulas, tensors=tensors)
    device, plans = direct_plans(spec, placement)
    wanted = reference_values(spec)
    assert np.isinf(wanted["y"]).any() and not np.isnan(wanted["y"]).any()
    assert_close(run_plan(spec, device, plans[0], runs=1), wanted, 1e-2)


@pytest.mark.parametrize("outputs", [64, 88])
def test_every_wide_candidate_agrees_with_the_reference(outputs, placement):
    if placement["target"] != "wgmma":
        pytest.skip("only wgmma has so many outputs")
    tensors = f"x: f16[2, 40, 9, 20]; const w: f16[{outputs}, 40, 3, 3]"
    spec = spec_of(tensors, "y = conv2d(x, w, padding=1, layout=nchw)")
    device, plans = direct_plans(spec, placement)
    assert "direct wgmma" in plans[0].kernels[-1].schedule.details
    for plan in plans:
        assert_close(run_plan(spec, device, plan, runs=1), reference_values(spec), 1e-2)


@pytest.mark.parametrize("outputs", [40, 56, 64])
def test_every_candidate_sums_bytes_exactly_with_wgmma(outputs, placement):
    if placement["target"] != "wgmma":
        pytest.skip("only wgmma has so many outputs")
    tensors = f"x: u8[2, 9, 20, 48]; const w: i8[{outputs}, 3, 3, 48]"
    spec = spec_of(tensors, "y = conv2d(cast(x, to=i32), cast(w, to=i32), padding=1)")
    device, plans = direct_plans(spec, placement)
    for plan in plans:
        assert_close(run_plan(spec, device, plan, runs=1), reference_values(spec), 0)


@pytest.mark.parametrize(
    ("image", "weights", "layout", "is_direct"),
    [
        ("32, 128, 128, 64", "16, 3, 3, 64", "nhwc", False),
        ("32, 128, 128, 64", "16, 5, 5, 64", "nhwc", True),
        ("32, 128, 128, 8", "16, 3, 3, 8", "nhwc", True),
        ("32, 64, 128, 128", "16, 64, 3, 3", "nchw", True),
        ("8, 128, 32, 32, 32", "16, 128, 3, 3, 3", "ncdhw", False),
    ],
)
def test_a_strided_convolution_is_direct_only_where_a_patch_pays(image, weights, layout, is_direct):
    call = f"y = conv{len(layout) - 2}d(x, w, stride=2, padding=1, layout={layout})"
    (kernel,) = run_kernels(spec_of(f"x: f16[{image}]; const w: f16[{weights}]", call), "wgmma")
    assert ("direct" in kernel.schedule.details) == is_direct


def test_a_small_or_a_wide_convolution_stays_an_implicit_gemm():
    def is_direct(images, outputs):
        tensors = f"x: f16[{images}, 56, 56, 64]; const w: f16[{outputs}, 3, 3, 64]"
        (kernel,) = run_kernels(spec_of(tensors, "y = conv2d(x, w)"), "wgmma")
        return "direct" in kernel.schedule.details

    assert [is_direct(32, 16), is_direct(1, 16), is_direct(32, 128)] == [True, False, False]


@pytest.mark.parametrize(
    ("channels", "outputs", "layout", "schedule"),
    [
        (64, 64, "nchw", "direct wgmma"),
        (64, 48, "nchw", "direct mma"),
        (16, 96, "nchw", "direct wgmma"),
        (96, 96, "nchw", "wgmma"),
        (32, 64, "nhwc", "direct wgmma"),
        (64, 64, "nhwc", "wgmma"),
    ],
)
def test_the_schedule_follows_the_channels_and_the_layout(channels, outputs, layout, schedule):
    image, filters = (
        f"{channels}, {side}" if layout == "nchw" else f"{side}, {channels}" for side in ("56, 56", "3, 3")
    )
    tensors = f"x: f16[32, {image}]; const w: f16[{outputs}, {filters}]"
    (kernel,) = run_kernels(spec_of(tensors, f"y = conv2d(x, w, layout={layout})"), "wgmma")
    assert kernel.schedule.details.startswith(schedule)


def test_an_infinite_weight_that_meets_only_padding_gives_nan():
    weights = {
        "w": {"dtype": "f16", "constant": True, "data": {"values": [[[[np.inf] * 8, [1] * 8, [1] * 8]]] * 2}}
    }
    spec = spec_of("x: f16[200, 1, 1, 8]", "y = conv2d(x, w, padding=same, method=gemm)", tensors=weights)
    plan, got = run(spec, {"device": "cpu", "target": "mma"}, compute_units=1)
    assert "direct" in plan.kernels[-1].schedule.details and np.isnan(got["y"]).all()
