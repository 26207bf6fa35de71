"""Thousands of operators plan in linear time, and give right answers."""

import cProfile
import pstats

import pytest

from dynfuse.plan import Planner
from dynfuse.reference import evaluate
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName, typical_target
from tests.support import large_graphs
from tests.support.kernels import assert_close


def planning_calls(make, count):
    """Function calls stand in for time, which a busy machine would blur."""
    sketch, outputs = make(count)
    graph = sketch.graph(*outputs)
    with cProfile.Profile() as profile:
        Planner(graph, typical_target(TargetName.PORTABLE)).plan()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("chain", 100),
        ("views", 100),
        ("shuffles", 100),
        ("lookups", 30),
        ("layers", 18),
        ("siblings", 50),
        ("wide_sum", 50),
    ],
)
def test_ten_times_the_operators_take_at_most_fifteen_times_the_work(name, count):
    make = getattr(large_graphs, name)
    planning_calls(make, 6)  # Templates are compiled on first use.
    assert planning_calls(make, 10 * count) <= 15 * planning_calls(make, count)


@pytest.mark.parametrize(
    ("name", "count"),
    [("chain", 10_000), ("wide_sum", 1000), ("shuffles", 80), ("lookups", 80), ("stencils", 20)],
)
def test_large_graphs_run(name, count):
    sketch, outputs = getattr(large_graphs, name)(count)
    graph, device = sketch.graph(*outputs), open_device()
    plan = Planner(graph, device.target()).plan()
    binding = Workload(device, plan, ConstantStore(device, sketch.arrays.__getitem__)).bind(sketch.arrays)
    binding.launch()
    assert_close(binding.outputs(), evaluate(graph, sketch.arrays), 0)
