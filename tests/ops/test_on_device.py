"""Every operator's kernels against its reference and against PyTorch, for each target."""

from functools import partial

import numpy as np
import pytest

import dynfuse
from tests.support import torch_oracle
from tests.support.operator_cases import GROUPS, array, case, mismatches, sample, spec_of


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("group", GROUPS)
def test_kernels_agree_with_the_reference_and_with_pytorch(group, placement):
    spec, inputs = spec_of(GROUPS[group])
    got, wanted = dynfuse.compile(spec, **placement).run(inputs), dynfuse.run_reference(spec, inputs)
    failures = [
        *mismatches(GROUPS[group], got, wanted, "the reference"),
        *mismatches(GROUPS[group], got, torch_oracle.outputs_of(spec, inputs), "PyTorch"),
    ]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("dtype", "bound", "tail_bound"), [("f32", 1e-5, 1e-3), ("f16", 2e-4, 5e-2), ("bf16", 2e-4, 5e-2)]
)
def test_gelu_keeps_its_relative_error_bounds(dtype, bound, tail_bound, placement):
    x = array(np.linspace(-12, 16, 50_001), dtype)
    spec = {
        "tensors": {"x": {"shape": [len(x)], "dtype": dtype}, "y": {"memory": "core"}},
        # Fused with the cast, the result is never rounded to a storage type.
        "operators": ["y = cast(gelu(x), to=f32)"],
    }
    got, wanted = (
        dynfuse.compile(spec, **placement).run({"x": x})["y"],
        dynfuse.run_reference(spec, {"x": x})["y"],
    )
    is_tail = x.astype(np.float32) < -4
    np.testing.assert_allclose(got[~is_tail], wanted[~is_tail], rtol=bound)
    np.testing.assert_allclose(got[is_tail], wanted[is_tail], rtol=tail_bound)


@pytest.mark.parametrize(("dtype", "strays"), [("i64", [5, -6, 2**32, -(2**63)]), ("u32", [5, 2**32 - 1])])
def test_an_index_out_of_range_is_an_error(dtype, strays, placement):
    spec, inputs = spec_of([case("gather", sample(5, 3), array([0, 4], dtype))])
    pipeline = dynfuse.compile(spec, **placement)
    for stray in strays:
        with pytest.raises(dynfuse.SpecError, match="out of range"):
            pipeline.run({**inputs, "x1": array([0, stray], dtype)})
    np.testing.assert_array_equal(pipeline.run(inputs)["y0_0"], sample(5, 3)[[0, 4]])


@pytest.mark.parametrize("stray", [5, -1, 2**32])
def test_one_hot_refuses_an_index_outside_the_classes(stray, placement):
    spec, inputs = spec_of([case("one_hot", array([0, stray], "i64"), num_classes=5)])
    for run in (dynfuse.compile(spec, **placement).run, partial(dynfuse.run_reference, spec)):
        with pytest.raises(dynfuse.SpecError, match=r"outside the .*classes"):
            run(inputs)
