"""Work-groups take a large broadcast operand in bands, and still compute every element."""

import pytest

from dynfuse.target import TargetName
from tests.support.kernels import assert_close, reference_values, run, run_kernels, spec_of

BANDED = {
    "map with a tail": ("x: f32[3, 3031, 1013]; m: f32[3031, 1013]", "y = x + m"),
    "map of an inner axis": ("x: f32[2, 2, 3100000]; m: f32[2, 1, 3100000]", "y = x * m"),
    "outer product": ("x: f32[3, 1]; m: f32[4100001]", "y = x * m"),
    "row": ("x: f32[3, 3031, 1000]; m: f32[3031, 1000]", "y = softmax(x + m)"),
    "column": ("x: f32[2, 250, 16388]; m: f32[250, 16388]", "y = max(x + m, axis=1)"),
    "pairwise": ("x: f32[2, 1, 512]; m: f32[15501, 512]", "y = sum(abs(x - m), axis=2)"),
}
PLAIN = {
    "no broadcast": ("x: f32[3, 2048, 2048]; m: f32[3, 2048, 2048]", "y = x + m"),
    "a cached mask": ("x: f16[128, 512, 512]; m: f16[512, 512]", "y = softmax(x + m)"),
    "a small share": ("x: f32[8, 8192, 1024]; m: f32[8192, 1]", "y = x * m"),
}


@pytest.mark.parametrize("name", BANDED)
def test_bands_cover_the_result(name, placement):
    # Each target has its own data, so that what another left in memory can't stand in for a missed element.
    spec = spec_of(*BANDED[name], seed=list(TargetName).index(placement["target"]))
    plan, got = run(spec, placement)
    assert "banded(" in plan.kernels[-1].source
    assert_close(got, reference_values(spec), 1e-5)


@pytest.mark.parametrize("name", PLAIN)
def test_the_order_is_plain_where_bands_would_save_nothing(name):
    [kernel] = run_kernels(spec_of(*PLAIN[name]), "wgmma")
    assert "banded(" not in kernel.source


@pytest.mark.parametrize(("target", "is_banded"), [("wgmma", True), ("cpu", False)])
def test_a_cpus_cache_keeps_a_larger_mask(target, is_banded):
    spec = spec_of("x: f32[16, 1024, 1024]; m: f32[1024, 1024]", "y = softmax(x + m)")
    [kernel] = run_kernels(spec, target)
    assert ("banded(" in kernel.source) == is_banded
