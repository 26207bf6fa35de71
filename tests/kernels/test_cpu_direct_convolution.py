"""A CPU's convolutions from a patch in its cache, in either memory order and with any vector registers."""

import os
from dataclasses import replace

import numpy as np
import pytest

from dynfuse.fusion.passes import fuse_graph
from dynfuse.ir.expr import loads
from dynfuse.ir.index import as_index
from dynfuse.kernels.contraction.sliding_input import SlidingInput
from dynfuse.kernels.emit.operands import contraction_operands
from dynfuse.plan import Planner
from dynfuse.runtime import open_device
from dynfuse.target import TargetName, typical_target
from tests.support.kernels import assert_close, reference_values, run, run_kernels, run_plan, spec_of

CASES = {
    "a photo": (
        "x: f32[2, 3, 13, 37]; const w: f32[150, 3, 3, 3]; const b: f32[150]; r: f32[2, 150, 7, 19]",
        "y = relu(conv2d(x, w, b, stride=2, padding=1, layout=nchw) + r)",
    ),
    "uneven slices of channels": (
        "x: f32[1, 9, 11, 67]; const w: f32[7, 2, 3, 67]",
        "y = conv2d(x + 1, w, dilation=[2, 1], padding=[1, 2, 0, 3])",
    ),
    "narrow groups": (
        "x: f32[1, 24, 5, 6, 7]; const w: f32[6, 8, 3, 2, 3]",
        "y = conv3d(x, w, groups=3, padding=1, layout=ncdhw)",
    ),
    "a long line": ("x: f32[1, 80, 3001]; const w: f32[24, 80, 1]", "y = conv1d(x, w, layout=ncw)"),
    "aligned planes": (
        "x: f32[1, 4, 3, 80]; const w: f32[6, 4, 1, 3]",
        "y = conv2d(x, w, padding=[0, 1], layout=nchw)",
    ),
    "halves": ("x: f16[3, 8, 20, 8]; const w: f16[40, 3, 3, 8]", "y = conv2d(x, w, stride=[1, 3])"),
    "transposed, in phases": (
        "x: f32[1, 8, 6, 9]; const w: f32[8, 5, 3, 3]",
        "y = conv_transpose2d(x, w, stride=2, padding=1, layout=nchw)",
    ),
    "a part of a concatenation": (
        "x: f32[2, 9, 5, 17]; const w: f32[10, 9, 1, 1]",
        "y = concat(x, conv2d(x, w, layout=nchw), axis=1)",
    ),
}


@pytest.mark.parametrize(
    ("name", "native_floats", "compute_units"),
    [*((name, 8, 1) for name in CASES), ("a photo", 16, 64), ("a long line", 16, 64)],
)
def test_it_gives_the_reference_s_results(name, native_floats, compute_units):
    spec, device = spec_of(*CASES[name]), open_device(os.environ.get("DYNFUSE_TEST_CPU", "cpu"))
    target = replace(
        device.target(TargetName.CPU),
        native_floats=native_floats,
        compute_units=compute_units,
        cache_bytes=1024,
    )
    plan = Planner(spec.graph, target).plan()
    assert any("cpu direct" in each.schedule.details for each in plan.kernels)
    assert_close(run_plan(spec, device, plan), reference_values(spec), 2e-3 if name == "halves" else 1e-5)


def test_a_patch_has_no_input_for_taps_that_read_only_padding():
    spec = spec_of("x: f32[2, 1, 9, 4]; const w: f32[8, 3, 1, 4]", "y = conv2d(x, w, padding=[1, 0])")
    [group] = fuse_graph(spec.graph, typical_target(TargetName.CPU), fuse=True)
    image = SlidingInput.of(contraction_operands(group.anchor)[0])
    first = as_index(0)
    assert not loads(image.at((first, first, first), first))
    assert loads(image.at((first, as_index(1), first), first))


@pytest.mark.parametrize(("height", "dilation"), [(1, 1), (4, 4)])
def test_an_infinite_weight_that_meets_only_padding_gives_nan(height, dilation):
    values = [[[[np.inf] * 4], [[1] * 4], [[1] * 4]]] * 8
    formula = f"y = conv2d(x, w, dilation=[{dilation}, 1], padding=[{dilation}, 0])"
    weights = {"w": {"dtype": "f32", "constant": True, "data": {"values": values}}}
    _, got = run(
        spec_of(f"x: f32[2, {height}, 9, 4]", formula, tensors=weights), {"device": "cpu", "target": "cpu"}
    )
    assert np.isnan(got["y"]).all()


def test_one_small_image_is_divided_among_the_cores():
    spec = spec_of("x: f32[1, 3, 64, 64]; const w: f32[32, 3, 3, 3]", "y = conv2d(x, w, layout=nchw)")
    [kernel] = run_kernels(spec, "cpu")
    assert kernel.launches[0].groups >= 16
