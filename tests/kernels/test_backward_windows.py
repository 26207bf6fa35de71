"""The kernels of the gradients of convolutions, pools, resizes and embeddings."""

import numpy as np
import pytest

from dynfuse.graph import Stage
from tests.support.kernels import assert_close, reference_values, run, run_kernels, spec_of
from tests.support.sized import check_range

WEIGHTS = "y = conv_weight_gradient(x, g, kernel=3, padding=1)"
STRIDED = "y = conv_transpose2d(g, w, stride=2, padding=1, output_padding=1)"


def test_a_weight_gradient_fills_the_device_and_copies_its_operands_where_they_are():
    [kernel] = run_kernels(spec_of("x: bf16[64, 28, 28, 128]; g: bf16[64, 28, 28, 128]", WEIGHTS), "wgmma")
    multiply, merge = kernel.launches
    assert 120 <= multiply.groups <= 132 and merge.entry == "merge"
    assert kernel.choice.configuration["consumers"] and "shared[(" not in kernel.source


def test_a_cpu_splits_a_weight_gradient_that_has_few_tiles():
    spec = spec_of("x: f32[5, 21, 19, 16]; g: f32[5, 21, 19, 21]", WEIGHTS)
    plan, results = run(spec, {"device": "cpu", "target": "cpu"}, compute_units=1)
    assert plan.kernels[-1].choice.configuration["split_k"] == 4
    assert_close(results, reference_values(spec), 1e-4)


@pytest.mark.parametrize("target", ["cpu", "mma", "wgmma"])
def test_a_strided_data_gradient_skips_the_taps_that_a_phase_lacks(target):
    [kernel] = run_kernels(spec_of("g: bf16[64, 14, 14, 256]; w: bf16[256, 3, 3, 256]", STRIDED), target)
    assert "has_tap(ARGUMENTS" in kernel.source


def test_a_strided_pointwise_data_gradient_multiplies_only_the_pixels_that_were_read():
    spec = spec_of(
        "g: bf16[8, 14, 14, 256]; w: bf16[256, 1, 1, 128]",
        "y = conv_transpose2d(g, w, stride=2, output_padding=1)",
    )
    assert run_kernels(spec, "wgmma")[0].flops == pytest.approx(2 * 8 * 14 * 14 * 256 * 128, rel=0.01)


def test_phases_with_no_taps_at_all_give_zeros(placement):
    spec = spec_of("g: f16[1, 9, 64]; w: f16[64, 2, 16]", "y = conv_transpose1d(g, w, stride=3)")
    assert_close(run(spec, placement)[1], reference_values(spec), 1e-2)


@pytest.mark.parametrize("window", ["kernel=2", "kernel=3, stride=2, padding=1"])
def test_a_max_pool_finds_its_taps_itself_and_its_gradient_takes_an_epilogue(window, placement):
    spec = spec_of(
        "x: bf16[2, 14, 10, 16]; g: bf16[2, 7, 5, 16]",
        f"z = max_pool2d(x, {window})",
        "y = where(x > 0, grad(sum(z * g), x), 0)",
        outputs="y z",
    )
    plan, results = run(spec, placement)
    assert_close(results, reference_values(spec), 2e-2)
    assert len(plan.stage_kernels(Stage.RUN)) == 2


@pytest.mark.parametrize("places", [16, 400])
def test_an_embedding_sums_runs_of_every_length(places):
    """They start and end on both sides of a block's edge. Few places find their own totals."""
    lengths = [1, 0, 14, 1, 16, 17, 0, 0, 207, 256, 1, 15, 2, 0]
    indices = np.random.default_rng(0).permutation(np.repeat(np.arange(len(lengths)), lengths))
    tokens = {"shape": [len(indices)], "dtype": "i32", "data": {"values": indices.tolist()}}
    spec = spec_of(
        f"table: f32[{places}, 16]; g: f32[{len(indices)}, 16]",
        "y = grad(sum(gather(table, tokens) * g), table)",
        tensors={"tokens": tokens},
    )
    assert_close(run(spec, {"device": "cpu", "target": "cpu"})[1], reference_values(spec), 1e-5)


PHOTO = "x: f32[$n, $h, 18, 4]", {"n": (2, 3), "h": (9, 32)}
RANGES = {
    "convolution": ("w: f32[16, 3, 3, 4]", "conv2d(x, w, stride=2, padding=1)", "x, w"),
    "depthwise": ("w: f32[4, 3, 3, 1]", "conv2d(x, w, padding=same, groups=4)", "x, w"),
    "max pool": ("", "max_pool2d(x, kernel=3, stride=2, padding=1)", "x"),
    "whole window": ("", "avg_pool2d(x, kernel=[$h, 18])", "x"),
    "antialiased": ("", "resize(x, size=[12, 7], mode=bilinear, antialias=true)", "x"),
}


@pytest.mark.parametrize("name", RANGES)
def test_a_gradient_is_right_throughout_its_ranges(name):
    (image, bounds), (weights, layer, xs) = PHOTO, RANGES[name]
    outputs = [f"d{x}" for x in xs.split(", ")]
    formula = f"{', '.join(outputs)} = grad(sum(sin({layer})), {xs})"
    placement = {"device": "cpu", "target": "cpu"}
    check_range(f"{image}; {weights}", formula, bounds=bounds, placement=placement, outputs=" ".join(outputs))
