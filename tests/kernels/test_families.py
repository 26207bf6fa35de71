"""Each family's configurations against the reference."""

import os

import pytest

from dynfuse.graph import Stage
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import open_device
from dynfuse.target import TargetName
from tests.support.family_cases import CASES, LARGE_CASES, family_case
from tests.support.kernels import assert_close, reference_values, run, run_plan


def check_candidates(name, placement):
    """A GPU runs every candidate. A CPU builds slowly, so it runs the first and the last unless asked."""
    spec, rtol = family_case(name)
    device = open_device(placement["device"])
    planner = Planner(spec.graph, device.target(TargetName(placement["target"])), tf32=spec.options.tf32)
    kernel = planner.plan().stage_kernels(Stage.RUN)[-1]
    candidates = list(kernel.candidates)
    if device.type != "gpu" and not os.environ.get("DYNFUSE_TEST_EVERY_CANDIDATE"):
        del candidates[1:-1]
    wanted = reference_values(spec)
    for configuration in candidates:
        plan = planner.plan({kernel.key: Choice(configuration, "test")})
        assert not plan.warnings
        assert_close(run_plan(spec, device, plan), wanted, rtol, f"with {configuration}")


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("name", CASES)
def test_candidates_agree_with_the_reference(name, placement):
    check_candidates(name, placement)


def test_a_row_too_long_to_keep_is_streamed(placement):
    """On a device so small that the row is neither split nor shared among enough work-items."""
    spec, rtol = family_case("row-long")
    plan, results = run(spec, placement, compute_units=1, max_work_group=64)
    assert "streamed" in plan.kernels[-1].schedule.details
    assert_close(results, reference_values(spec), rtol)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_CASES)
def test_candidates_agree_on_a_full_device(name, placement):
    if placement["device"] != "gpu":
        pytest.skip("too slow on a CPU")
    check_candidates(name, placement)
