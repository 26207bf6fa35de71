"""Tensors whose offsets need 64 bits."""

import numpy as np
import pytest

import dynfuse
from dynfuse.plan import Planner
from dynfuse.runtime import open_device
from dynfuse.target import TargetName
from tests.support.differential import wide_indices
from tests.support.family_cases import family_case
from tests.support.kernels import assert_close, reference_values, run_kernels, run_plan, spec_of

#: Primes, so that an offset which wraps at 2**31 or 2**32 lands on another value.
ROWS, COLUMNS = 65_699, 65_537


@pytest.mark.gpu
def test_a_map_a_reduction_and_a_gather_pass_2_to_the_32_elements():
    try:
        open_device("gpu")
    except dynfuse.DeviceError as error:
        pytest.skip(error.cause)
    check_huge_tensor("gpu")


def check_huge_tensor(device):
    """The tensor exists only on the device. Its rows repeat 256 patterns, which the host can afford."""
    random = np.random.default_rng(0)
    down, across = (random.integers(0, 256, size, np.uint8) for size in (ROWS, COLUMNS))
    size = ROWS * COLUMNS
    positions = np.array([0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, *random.integers(2**32, size, 50), size - 1])
    inputs = {"down": down[:, None], "across": across, "positions": positions}
    tensors = {name: {} for name in inputs} | {
        name: {"memory": "core"} for name in ("sums", "total", "picked")
    }
    tensors |= {name: {"memory": "auxiliary", "materialize": True} for name in ("huge", "mapped")}
    formulas = [
        "huge = down + across",
        "mapped = huge ^ 85",
        "sums = sum(cast(mapped, to=u32), axis=1)",
        "total = sum(cast(mapped, to=u64))",
        "picked = gather(reshape(mapped, shape=[-1]), positions)",
    ]
    got = dynfuse.compile({"tensors": tensors, "operators": formulas}, device=device).run(inputs)
    patterns = (np.arange(256, dtype=np.uint8)[:, None] + across) ^ 85
    sums = patterns.sum(axis=1)[down]
    picked = patterns[down[positions // COLUMNS], positions % COLUMNS]
    assert_close(got, {"sums": sums, "total": sums.sum(), "picked": picked}, 0)


@pytest.mark.parametrize(
    ("declarations", "formula", "index_type"),
    [
        ("x: u8[1000, 1000]", "y = x + 1", "int"),
        ("x: u8[70000, 70000]", "y = x[-1]", "long"),
        ("x: u8[70000]", "y = sum(x[:, None] * x)", "long"),
        ("x: u8[2, 70000]", "y = pad(x, pads=[[0, 70000], [0, 0]])[:, 0]", "long"),
    ],
)
def test_indices_are_wide_only_where_they_must_be(declarations, formula, index_type):
    (kernel,) = run_kernels(spec_of(declarations, formula))
    assert f"typedef {index_type} index_t;" in kernel.source


def test_each_family_works_with_wide_indices(placement):
    device = open_device(placement["device"])
    names = ["map-tail", "map-transposed", "row-split", "column", "pool", "convolution", "attention-masked"]
    names += ["scan-split", "sort-long", "top-k"]
    cases = list(map(family_case, names))
    with wide_indices():
        plans = [
            Planner(spec.graph, device.target(TargetName(placement["target"]))).plan() for spec, _ in cases
        ]
    assert all("typedef long index_t;" in kernel.source for plan in plans for kernel in plan.kernels)
    for name, (spec, rtol), plan in zip(names, cases, plans, strict=True):
        assert_close(run_plan(spec, device, plan), reference_values(spec), rtol, name)
