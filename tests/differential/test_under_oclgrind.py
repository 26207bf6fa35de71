"""Each family's GPU schedules under Oclgrind, which finds races and stray accesses that right answers hide.

It exits with 0 whatever it finds, so its log is what counts. This file is also the script that it runs.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from dynfuse.graph.ranged import RangedGraph
from dynfuse.kernels.code import Launch
from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Device, Workload, open_device
from dynfuse.target import TargetName
from tests.support.family_cases import CASES, family_case
from tests.support.kernels import run_plan
from tests.support.random_sizes import SizedGraph, within_ranges

pytestmark = pytest.mark.oclgrind

#: Each part takes every fourth case. CI has time for one.
PARTS = ["first", "second", "third", "fourth"]

_FAULTY = "kernel void run(global int *y) { y[0] = get_local_id(0); y[get_local_id(0) + 1] = 1; }"


def logged(folder, options, *arguments):
    log = folder / "oclgrind.log"
    # It adds up the local memory of all of a program's kernels.
    checker = ["oclgrind", "--local-mem-size", str(1 << 20), "--log", log]
    script = [sys.executable, "-m", "tests.differential.test_under_oclgrind", *arguments]
    subprocess.run([*checker, *options, *script], cwd=Path(__file__).parents[2], check=True)
    return log.read_text()


def test_the_checker_sees_a_race_and_a_stray_write(tmp_path):
    log = logged(tmp_path, ["--data-races"])
    assert "data race" in log and "Invalid write" in log


@pytest.mark.parametrize("part", PARTS)
def test_portable_schedules_are_clean(tmp_path, part):
    assert logged(tmp_path, ["--data-races"], "portable", part, "independent", "radix") == ""


@pytest.mark.parametrize("part", PARTS)
def test_mma_schedules_are_clean(tmp_path, part):
    """Emulation is slow to simulate, so only the first and the last work-group run."""
    assert logged(tmp_path, ["--data-races", "--quick"], "mma", part, "independent") == ""


def test_the_radix_sort_of_mma_is_clean(tmp_path):
    """Its addresses come from what every work-group has counted, so all must run."""
    assert logged(tmp_path, ["--data-races"], "mma", "all", "radix") == ""


def test_schedules_that_count_arrivals_make_no_stray_access(tmp_path):
    """Oclgrind knows of no way for work-groups to wait for each other, so to it these always race."""
    assert logged(tmp_path, [], "mma", "all", "counted") == ""


@pytest.mark.parametrize("part", PARTS)
def test_run_time_sizes_make_no_stray_access(tmp_path, part):
    assert logged(tmp_path, [], "sizes", str(6 * PARTS.index(part)), "6") == ""


def kind_of(plan):
    if any("counters" in kernel.source for kernel in plan.kernels):
        return "counted"
    return "radix" if any("radix" in str(kernel.schedule) for kernel in plan.kernels) else "independent"


def run_cases(device, target, part, *kinds):
    # As on a GPU, so that long rows and long Ks are split, and each of mma's work-groups is short.
    abilities = replace(device.target(TargetName(target)), compute_units=132 if target == "mma" else 8)
    names = list(CASES) if part == "all" else list(CASES)[PARTS.index(part) :: len(PARTS)]
    launched = 0
    for spec, _ in map(family_case, names):
        plan = Planner(spec.graph, abilities, tf32=spec.options.tf32).plan()
        if kind_of(plan) in kinds:
            run_plan(spec, device, plan, runs=1)
            launched += 1
    assert launched


def run_sizes(device, seed):
    """Each buffer has just its real size, so whatever a plan for a range touches beyond it is reported."""
    draw, target = SizedGraph(seed), replace(device.target(TargetName.PORTABLE), compute_units=8)
    ranged, store = RangedGraph(draw.graph), ConstantStore(device, draw.arrays.__getitem__)
    for ranges in filter(lambda ranges: ranges.are_open, draw.other_ranges()[:3]):
        if sample := draw.sample(ranges):
            plan, ranges = within_ranges(ranged, ranges, lambda graph: Planner(graph, target).plan())
            executor = Workload(device, plan.at(ranges), store).bind(
                {x: sample[1][x] for x in draw.graph.inputs}
            )
            executor.launch()
            executor.settle()


if __name__ == "__main__":
    with mock.patch.object(Device, "check_health"):  # It needs every work-group to run.
        simulator = open_device("oclgrind")
    if sys.argv[1:2] == ["sizes"]:
        first, count = map(int, sys.argv[2:])
        for seed in range(first, first + count):
            run_sizes(simulator, seed)
    elif sys.argv[1:]:
        run_cases(simulator, *sys.argv[1:])
    else:
        simulator.prober.result(_FAULTY, Launch("run", 1, 2), [], np.zeros(2, np.int32))
