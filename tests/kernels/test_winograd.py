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
    """Their sums and products are exact."""
    return {name: np.round(spec.load(name) * 4) / 4 for name in spec.inputs}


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
    np.testing.assert_array_equal(*results(spec, quarters(spec), draw.choice([8, 16]), draw.randrange(3)))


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
        (LAYER, "dilation=[2, 1]"),
        (LAYER, "dilation=[1, 2]"),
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
