"""`grid_sample` against PyTorch's."""

import numpy as np
import pytest
import torch

import dynfuse
from dynfuse.ir.dtypes import DType
from dynfuse.tracing.sampling import grid_sample
from dynfuse.tracing.specs import finish
from dynfuse.tracing.trace import Trace
from tests.support.operator_cases import sample

MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def spec(rank, *options):
    trace, axes = Trace(), "dhw"[-rank:]
    x = trace.input("x", ["n", "c", *axes], DType.F32)
    grid = trace.input("grid", ["n", *axes.upper(), rank], DType.F32)
    return finish(trace, {"y": grid_sample(trace, x, grid, *options)}).spec()


def wanted(inputs, mode, padding, align_corners):
    x, grid = map(torch.from_numpy, inputs.values())
    return torch.nn.functional.grid_sample(x, grid, MODES[mode], padding, align_corners).numpy()


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("sizes", "mode"),
    [
        ((5, 4), "nearest"),
        ((5, 4), "linear"),
        ((5, 1), "cubic"),
        ((3, 1, 4), "nearest"),
        ((3, 2, 4), "linear"),
    ],
)
def test_every_mode_for_any_size(sizes, mode, padding, align_corners):
    rank, options = len(sizes), (mode, padding, align_corners)
    inputs = {"x": sample(2, 3, *sizes), "grid": 2 * sample(2, *[4, 3, 5][:rank], rank)}
    got = dynfuse.run_reference(spec(rank, *options), inputs)["y"]
    np.testing.assert_allclose(got, wanted(inputs, *options), atol=1e-5, strict=True)


@pytest.mark.parametrize("options", [("linear", "zeros", False), ("cubic", "reflection", True)])
def test_on_a_device(options):
    inputs = {"x": sample(2, 3, 9, 7), "grid": sample(2, 6, 5, 2)}
    got = dynfuse.compile(spec(2, *options)).run(inputs)["y"]
    np.testing.assert_allclose(got, wanted(inputs, *options), atol=2e-5, strict=True)


def test_zeros_hide_an_infinite_edge():
    inputs = {"x": np.full((1, 1, 2, 2), np.inf, np.float32), "grid": np.float32([[[[3, 0], [np.inf, 0]]]])}
    assert not dynfuse.run_reference(spec(2), inputs)["y"].any()
