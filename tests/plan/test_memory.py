"""Lifetimes, and the pooling of temporaries."""

from itertools import combinations

import pytest

from dynfuse.graph import Stage
from dynfuse.plan import Planner
from dynfuse.plan.model import Lifetime
from dynfuse.target import TargetName, typical_target
from tests.support.kernels import plan_of, spec_of
from tests.support.random_graphs import RandomGraph


def test_each_buffer_has_the_shortest_lifetime_that_will_do():
    formulas = [
        "once = softmax(w, axis=0)",
        "kept = relu(once @ w)",
        "shown = -w",
        "t = softmax(x, axis=0)",
        "y = t @ x + kept",
    ]
    plan = plan_of(spec_of("x: f32[64, 64]; const w: f32[64, 64]", *formulas, outputs="y shown"))
    assert {name: buffer.lifetime for name, buffer in plan.buffers.items()} == {
        "x": Lifetime.INPUT,
        "w": Lifetime.CONSTANT,
        "once": Lifetime.PREPARE_ONLY,
        "kept": Lifetime.PERSISTENT,
        "shown": Lifetime.PERSISTENT,
        "t": Lifetime.TEMPORARY,
        "y": Lifetime.OUTPUT,
    }
    # No run reads w.
    assert (plan.core_bytes, plan.auxiliary_bytes) == (2 * 64 * 64 * 4, 3 * 64 * 64 * 4)


def test_the_prepare_stages_scratch_and_counters_are_not_kept():
    plan = plan_of(spec_of("x: f32[1]; const w: f32[1000000]", "total = sum(w)", "y = x + total"), "mma")
    lifetimes = {plan.buffers[name].lifetime for name in plan.kernels[0].arguments}
    assert {Lifetime.PREPARE_ONLY, Lifetime.STATE} <= lifetimes
    assert plan.auxiliary_bytes == 4


def test_content_keys_tell_constants_and_computations_apart():
    def key(declarations, formula):
        return plan_of(spec_of(f"x: f32[6]; {declarations}", formula, "y = x + t")).buffers["t"].content_key

    original = key("const w: f32[6]", "t = exp(w)")
    assert original == key("const w: f32[6]; unused: f32[2]", "t = exp(w)")
    others = [
        key("const v: f32[6]", "t = exp(v)"),
        key("const w: f32[6]", "t = sin(w)"),
        key("const w: f32[1, 6]", "t = exp(w)"),
    ]
    assert original not in others


@pytest.mark.parametrize("target", TargetName)
def test_random_plans_write_before_they_read_and_share_no_live_slot(target):
    for seed in range(40):
        graph = RandomGraph(100 * list(TargetName).index(target) + seed).graph
        plan = Planner(graph, typical_target(target), fuse=seed % 4 != 0).plan()
        ready = {*graph.inputs, *graph.constants}
        for position, kernel in enumerate(plan.kernels):
            for name in set(kernel.arguments) - ready - set(kernel.results):
                assert plan.buffers[name].span == (position, position), f"{name} is not scratch, in {seed}"
            ready.update(kernel.results)
        assert ready >= {name for name in plan.outputs if graph.tensors[name].size}
        for stage in Stage:
            names = {name for kernel in plan.stage_kernels(stage) for name in kernel.arguments}
            pooled = [plan.buffers[name] for name in names if plan.buffers[name].slot is not None]
            assert all(buffer.tensor.nbytes <= plan.slots[stage][buffer.slot] for buffer in pooled)
            for one, other in combinations(pooled, 2):
                assert one.slot != other.slot or one.span[1] < other.span[0] or other.span[1] < one.span[0]
