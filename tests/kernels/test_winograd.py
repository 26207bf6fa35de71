"""Winograd's convolution gives what the plain sum does, and is taken only where it is the same sum."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

from dynfuse import reference
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName
from tests.support.kernels import run_kernels, spec_of

LAYER = "x: f32[1, 14, 14, 32]; const w: f32[32, 3, 3, 32]"


def results(spec, arrays, native_floats=8, candidate=0):
    """Ours and the reference's."""
    device = open_device(os.environ.get("DYNFUSE_TEST_CPU", "cpu"))
    planner = Planner(spec.graph, replace(device.target(TargetName.CPU), native_floats=native_floats))
    [kernel] = (each for each in planner.plan().kernels if "winograd" in each.schedule.details)
    plan = planner.plan({kernel.key: Choice(kernel.candidates[candidate % len(kernel.candidates)], "test")})
    binding = Workload(device, plan, ConstantStore(device, arrays.__getitem__)).bind(
        {name: arrays[name] for name in spec.graph.inputs}
    )
    binding.launch()
    return binding.outputs()["y"], reference.evaluate(spec.graph, arrays)["y"]


def quarters(spec):
    """Their sums and products are exact. None is zero, which as a weight would call for plain products."""
    return {name: np.copysign(np.ceil(abs(spec.load(name)) * 4), spec.load(name)) / 4 for name in spec.inputs}


@pytest.mark.parametrize("seed", range(8))
def test_any_image_and_padding_gives_the_exact_sum(seed):
    draw = random.Random(seed)
    groups, layout = draw.choice([1, 1, 2]), draw.choice(["nhwc", "nhwc", "nchw"])
    channels, outputs = (draw.choice([32, 48, 80, 144, 272]) for _ in range(2))
    sizes = {
        "n": draw.randint(1, 3),
        "h": draw.randint(9, 16),
        "w": draw.randint(9, 16),
        "c": groups * channels,
    }
    padding = [draw.randint(0, 3) for _ in range(4)]
    spec = spec_of(
        f"x: f32{[sizes[axis] for axis in layout]}; const b: f32[{groups * outputs}]; "
        f"const w: f32[{groups * outputs}, 3, 3, {channels}]",
        f"y = relu(conv2d({draw.choice(['x', 'x + 1'])}, w, b, padding={padding}, groups={groups}, "
        f"layout={layout}, weight_layout=ohwi))",
    )
    arrays = quarters(spec)
    # With a few zeros, a result adds up blocks of both kinds.
    arrays["w"].flat[draw.sample(range(arrays["w"].size), seed % 2 * seed)] = 0
    np.testing.assert_array_equal(*results(spec, arrays, draw.choice([8, 16]), draw.randrange(3)))


SHAPES = {
    "a line": ("x: f32[2, 101, 48]; const w: f32[48, 3, 48]", "conv1d(x, w, padding=1)"),
    "five taps along a planar line": (
        "x: f32[1, 64, 301]; const w: f32[78, 64, 5]",
        "conv1d(x, w, dilation=3, layout=ncw)",
    ),
    "five taps by three": (
        "x: f32[2, 16, 15, 40]; const w: f32[32, 5, 3, 20]",
        "conv2d(x, w, groups=2, padding=[2, 1, 0, 1])",
    ),
    "dilated planes": (
        "x: f32[1, 24, 23, 27]; const w: f32[47, 24, 3, 5]",
        "conv2d(x, w, dilation=[2, 4], padding=[2, 4, 3, 1], layout=nchw)",
    ),
    "aligned planes": (
        "x: f32[1, 32, 6, 32]; const w: f32[32, 32, 3, 3]",
        "conv2d(x, w, padding=1, layout=nchw)",
    ),
    "a volume": (
        "x: f32[1, 24, 5, 8, 9]; const w: f32[32, 24, 2, 3, 3]",
        "conv3d(x, w, stride=[2, 1, 1], padding=1, layout=ncdhw)",
    ),
    "transposed": ("x: f32[1, 10, 12, 32]; const w: f32[32, 5, 5, 32]", "conv_transpose2d(x, w, padding=1)"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_other_shapes_give_the_exact_sum_with_and_without_zero_taps_and_infinities(name):
    declarations, formula = SHAPES[name]
    spec = spec_of(declarations, f"y = {formula}")
    arrays = quarters(spec)
    np.testing.assert_array_equal(*results(spec, arrays))
    arrays["x"].flat[1000] = np.inf
    np.testing.assert_array_equal(*results(spec, arrays))
    arrays["x"].flat[1000], arrays["w"].flat[100] = 1, 0
    np.testing.assert_array_equal(*results(spec, arrays))


@pytest.mark.parametrize("small", [0, 1e-30])
def test_a_causal_convolution_is_blind_to_later_pixels(small):
    spec = spec_of(LAYER, "y = conv2d(x, w, padding=1)")
    arrays = {name: spec.load(name).copy() for name in "xw"}
    arrays["w"][:, 1, 1:] = arrays["w"][:, 2] = small
    before, wanted = results(spec, arrays)
    np.testing.assert_allclose(before, wanted, atol=1e-4)
    arrays["x"].reshape(14 * 14, 32)[7 * 14 + 5 :] = 1e7
    after, _ = results(spec, arrays)
    np.testing.assert_array_equal(*(each.reshape(14 * 14, 32)[: 7 * 14 + 6] for each in (before, after)))


def test_live_weights_are_searched_for_zeros_in_every_run():
    spec = spec_of("x: f32[6, 14, 14, 32]; w: f32[32, 3, 3, 32]", "y = conv2d(x, w, padding=1)")
    spec = spec.with_graph(replace(spec.graph, live_weights=frozenset("w")))
    device, arrays = open_device("cpu"), {name: spec.load(name).copy() for name in "xw"}
    plan = Planner(spec.graph, device.target(TargetName.CPU)).plan()
    assert "winograd" in plan.kernels[-1].schedule.details
    workload = Workload(device, plan, ConstantStore(device, spec.load))
    for is_masked in (False, True):
        if is_masked:
            arrays["w"][:, 2], arrays["x"][:, 7:] = 0, 1e7
        binding = workload.bind(arrays)
        binding.launch()
        wanted = reference.evaluate(spec.graph, arrays)["y"]
        np.testing.assert_allclose(binding.outputs()["y"][:, :7], wanted[:, :7], atol=2e-4)


def test_one_zero_weight_hides_its_pixel_and_leaves_other_blocks_alone():
    spec = spec_of("x: f32[1, 8, 8, 256]; const w: f32[272, 3, 3, 256]", "y = conv2d(x, w, padding=1)")
    arrays = {name: spec.load(name).copy() for name in "xw"}
    dense, _ = results(spec, arrays)
    arrays["w"][270, 2, 1, 200] = 0
    before, _ = results(spec, arrays)
    np.testing.assert_array_equal(before[..., :128], dense[..., :128])
    assert (before[..., 271] != dense[..., 271]).any()
    arrays["x"][0, 5, 4, 200] = 1e9
    assert results(spec, arrays)[0][0, 4, 4, 270] == before[0, 4, 4, 270]


@pytest.mark.parametrize(
    ("name", "number"), [("x", np.inf), ("x", np.nan), ("x", 2.0**127), ("w", -np.inf), ("w", np.nan)]
)
def test_what_is_not_finite_reaches_the_results_that_it_should(name, number):
    """Two neighbours get the number, so that their sum overflows if it is finite."""
    spec = spec_of(LAYER, "y = conv2d(x, w, padding=1)")
    arrays = quarters(spec)
    arrays["w"] = arrays["w"].clip(-0.75, 0.75)
    arrays[name][0, 1, 1:3, 5] = number
    got, wanted = results(spec, arrays)
    assert np.isfinite(wanted).all() == np.isfinite(number)
    errors = np.zeros(got.shape)
    if np.isfinite(number):  # The windows that hold it have its rounding error.
        errors[0, :3, :4] = number * 2**-22
    assert np.isclose(got, wanted, 0, errors, equal_nan=True).all()


@pytest.mark.parametrize(
    ("declarations", "arguments"),
    [
        (LAYER, "stride=[1, 2]"),
        (LAYER, "stride=[2, 1]"),
        (LAYER.replace("const ", ""), "padding=1"),
        (LAYER.replace("f32", "f64"), "padding=1"),
        (LAYER.replace("3, 3", "9, 1"), "padding=1"),
    ],
)
def test_other_convolutions_are_plain_products(declarations, arguments):
    [kernel] = run_kernels(spec_of(declarations, f"y = conv2d(x, w, {arguments})"), "cpu")
    assert kernel.schedule.family == "contraction"
    assert "winograd" not in kernel.schedule.details


def test_the_roofline_counts_the_products_that_it_makes():
    [kernel] = run_kernels(spec_of(LAYER, "y = conv2d(x, w, padding=1)"), "cpu")
    assert kernel.flops == 2 * 7 * 7 * 16 * 32 * 32
