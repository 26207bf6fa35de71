"""Fusion never changes an answer: random graphs agree fused, unfused, in the reference and in PyTorch."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import hypothesis
import pytest
from hypothesis import strategies

from dynfuse.fusion.passes import fuse_graph
from dynfuse.graph import Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ops import OPERATORS
from dynfuse.runtime import open_device
from dynfuse.target import TargetName, typical_target
from tests.support.differential import ORACLES, check_gradients, check_graph, check_loop, check_sizes, compare
from tests.support.random_gradients import (
    GradientGraph,
    compare_with_autograd,
    differentiate,
    random_gradient_graph,
)
from tests.support.random_graphs import MOVES, RandomGraph
from tests.support.random_loops import Stepper, random_loop
from tests.support.random_moves import any_operator, attend, convolve, elementwise, pool, resize


def test_fused_and_unfused_agree_with_the_reference(placement):
    device = open_device(placement["device"])

    # A smaller seed is no smaller a graph, so there is nothing to shrink.
    @hypothesis.settings(
        max_examples=8, deadline=None, database=None, phases=[hypothesis.Phase.generate], print_blob=False
    )
    @hypothesis.seed(placement["target"])
    @hypothesis.given(strategies.integers(0, 2**32))
    def check(seed):
        check_graph(seed, device, placement["target"])

    check()


@pytest.mark.parametrize("turn", range(2))
def test_loops_agree_with_the_reference(turn, placement):
    seed = turn * len(TargetName) + list(TargetName).index(placement["target"])
    check_loop(seed, open_device(placement["device"]), placement["target"])


@pytest.mark.parametrize("turn", range(3))
def test_one_plan_agrees_with_the_reference_at_several_sizes(turn, placement):
    seed = turn * len(TargetName) + list(TargetName).index(placement["target"])
    check_sizes(seed, open_device(placement["device"]), placement["target"])


@pytest.mark.parametrize("turn", range(2))
def test_gradients_agree_with_the_reference(turn, placement):
    seed = turn * len(TargetName) + list(TargetName).index(placement["target"])
    check_gradients(seed, open_device(placement["device"]), placement["target"])


def test_gradients_agree_with_autograd():
    draws = [random_gradient_graph(seed) for seed in range(16)]
    for draw in draws:
        compare_with_autograd(draw)
    assert {len(draw.gradients) for draw in draws} == {1, 2}


@pytest.mark.parametrize("seed", range(4))
def test_fused_and_unfused_agree_with_pytorch(seed):
    check_graph(seed, open_device("cpu"), "cpu", oracle="torch")


@pytest.fixture(scope="module")
def draws():
    return [RandomGraph(seed) for seed in range(150)]


def test_the_oracles_agree(draws):
    """Building no kernels, this affords many more graphs."""
    for seed, draw in enumerate(draws[:80]):
        ours, theirs = (evaluate(draw.graph, draw.arrays) for evaluate in ORACLES.values())
        for name, got in ours.items():
            compare(f"{name} of seed {seed}", got, theirs[name], draw.values[name].tolerance(draw.noise))


@pytest.fixture(scope="module")
def loops():
    return [random_loop(seed) for seed in range(16)]


def test_the_oracles_agree_on_loops(loops):
    for draw in loops[:8]:
        visit, tolerances = draw.visits[0]
        runs = (Stepper(draw, evaluate).steps(visit) for evaluate in ORACLES.values())
        for ours, theirs, allowed in zip(*runs, tolerances, strict=True):
            for name, got in ours.items():
                compare(f"{name} of\n{draw}\n", got, theirs[name], allowed[name])


def test_the_loops_cover_the_corners(loops):
    visits = [(visit, len(steps)) for draw in loops for visit, steps in draw.visits]
    assert {visit.method for visit, _ in visits} == {"whole", "run", "stream"}
    assert any(visit.resets_first for visit, _ in visits) and any(visit.inputs for visit, _ in visits)
    assert any(1 < taken < visit.count for visit, taken in visits)
    assert any(draw.buckets and draw.sequence in draw.states for draw in loops)
    assert any(set(draw.states.values()) & set(draw.states) for draw in loops)
    assert any(draw.recorded and draw.states.keys() - draw.core_states for draw in loops)
    assert {"update", "attention", "quantized"} <= {name for draw in loops for name in draw.operators}


def test_fusion_moves_more_bytes_only_to_save_a_launch_that_costs_more(draws):
    """A device whose launches are free stands for tensors so large that launches don't count."""
    for seed, draw in enumerate(draws[:130]):
        typical = typical_target(list(TargetName)[seed % len(TargetName)])
        if draw.operators & {"quantized", "dequantize"}:
            continue  # These stay packed whatever it costs, as it does with i32 codes or groups of one.
        for target in (typical, replace(typical, launch_bytes=0)):
            fused, unfused = (
                sum(
                    group.bytes_moved + target.launch_bytes
                    for group in fuse_graph(draw.graph, target, fuse)
                    if group.stage is Stage.RUN
                )
                for fuse in (True, False)
            )
            assert fused <= unfused, f"seed {seed}\n{draw}"


def test_the_default_oracle_needs_no_pytorch(pytestconfig):
    program = "import sys, tests.support.differential; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, check=True)


def test_the_moves_cover_the_registry():
    drawn = set()
    for seed in range(300):
        # Some operators are drawn only as parts of a gradient.
        draw = GradientGraph(seed)
        for move in (convolve, pool, resize, attend):
            draw.attempt(move, draw.fresh((2, 4, 4, 4), DType.F32))
            draw.attempt(differentiate, [*draw.values][-1])
        drawn |= draw.operators | {each.operator.name for each in draw.operations_for(draw.gradients)}
        draw = RandomGraph(seed)
        for move, weight in (MOVES | {elementwise: 200, any_operator: 60}).items():
            for _ in range(weight):
                shape = (2, 4, 4, 4, 4)[: draw.pick([2, 3, 4, 4, 5])]
                draw.attempt(
                    move, draw.fresh(shape, DType(draw.pick(["f32", "f32", "f32", "i32"])), low=1, high=4)
                )
        drawn |= draw.operators
        if drawn == set(OPERATORS):
            break
    assert drawn == set(OPERATORS)


def test_the_graphs_cover_the_corners(draws):
    outputs = [draw.values[name] for draw in draws for name in draw.graph.outputs]
    assert {each.dtype for each in outputs} == set(DType)
    assert {0, 1, 2, 13, 16} <= {size for each in outputs for size in each.array.shape}
    assert any(draw.graph.materialized for draw in draws)
    selected = [
        draw.values[each.inputs[0]]
        for draw in draws
        for each in draw.graph.operations
        if each.operator.name == "top_k"
    ]
    assert any(each.shadows for each in selected)
    # Most results are compared exactly, where even one wrong rounding shows.
    is_exact = Counter(not each.shadows for each in outputs)
    assert is_exact[True] > is_exact[False] > 0


def test_a_seed_always_gives_the_same_graph():
    assert str(RandomGraph(7)) == str(RandomGraph(7))
    assert str(random_loop(7)) == str(random_loop(7))
