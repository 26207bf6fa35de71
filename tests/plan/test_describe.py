"""What a plan tells people about its kernels."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dynfuse.runtime import open_device
from tests.support.kernels import assert_close, plan_of, reference_values, run_kernels, run_plan, spec_of
from tests.support.specs import load


def test_operators_are_listed_in_graph_order():
    spec = spec_of(
        "x: f32[1, 8, 8, 8]; const w: f32[8, 1, 1, 8]; const s: f32[8]",
        *[
            "p = relu(x)",
            "v = p[:, ::-1]",
            "c = conv2d(v, w)",
            "n = batch_norm(c, s, s, s, s)",
            "y = tanh(n)",
        ],
    )
    (kernel,) = run_kernels(spec)
    assert kernel.operators == ("p", "v", "c", "n", "y")
    assert "p (relu), v (slice), c (conv2d), n (batch_norm), y (tanh)" in kernel.readable_source


def test_a_prologue_does_not_bring_its_siblings_names():
    spec = spec_of("x: f32[64, 64]; w: f32[64, 64]", "p = relu(x)", "z = exp(x)", "y = p @ w", outputs="y z")
    assert sorted(kernel.operators for kernel in run_kernels(spec)) == [("p", "y"), ("z",)]


@pytest.mark.parametrize(
    ("formula", "read", "written"),
    [
        ("y = x + x", 64 * 32 * 32 * 8, 64 * 32 * 32 * 8),
        ("y = x[:2, ::4]", 2 * 8 * 32 * 8, 2 * 8 * 32 * 8),
        ("y = broadcast(x[0, 0], shape=[500, 32, 8])", 32 * 8, 500 * 32 * 8),
        ("y = x[0, 1:] - x[0, :-1]", 32 * 32 * 8, 31 * 32 * 8),
        ("y = pad(x[0, 0], pads=[[0, 0], [4, 4]])", 32 * 8, 32 * 16),
        ("y = gather(x, i)", 3 + 3 * 32 * 32 * 8, 3 * 32 * 32 * 8),
        ("y = max_pool2d(x[:1, :8], kernel=3, stride=1)", 8 * 32 * 8, 6 * 30 * 8),
        ("y = conv2d(x, w, stride=2)", 64 * 16 * 16 * 8 + 16 * 8, 64 * 16 * 16 * 16),
    ],
)
def test_bytes_moved_counts_each_element_once(formula, read, written):
    (kernel,) = run_kernels(spec_of("x: f32[64, 32, 32, 8]; w: f32[16, 1, 1, 8]; i: i32[3]", formula))
    assert kernel.bytes_moved == 4 * (read + written)


def test_winograd_moves_sixteen_weights_for_each_nine():
    spec = spec_of("x: f32[1, 10, 10, 64]; const w: f32[64, 3, 3, 64]", "y = conv2d(x, w)")
    (kernel,) = run_kernels(spec, "cpu")
    assert "winograd" in kernel.schedule.details
    zero_tap_flags = 64 * 64
    assert kernel.bytes_moved == 4 * 64 * (10 * 10 + 16 * 64 + 8 * 8) + zero_tap_flags


def test_flops_skip_what_a_causal_mask_hides():
    (kernel,) = run_kernels(spec_of("q: f16[1, 1, 4, 8]", "y = attention(q, q, q, causal=true)"))
    assert kernel.flops == 2 * (1 + 2 + 3 + 4) * (8 + 8)


@pytest.mark.parametrize(
    ("declarations", "call", "flops"),
    [
        ("x: f32[64, 32]; const w: f32[48, 32]", "linear(x, w)", 2 * 64 * 48 * 32),
        ("x: f32[2, 32]; const w: f32[48, 32]", "linear(x, w)", 2 * 2 * 48 * 32),
        ("x: f32[8, 100]", "cumsum(x, axis=1)", 8 * 100),
    ],
    ids=["contraction", "skinny", "scan"],
)
def test_flops_are_the_anchors_without_its_epilogue(declarations, call, flops):
    (kernel,) = run_kernels(spec_of(declarations, f"y = relu({call})"))
    assert kernel.flops == flops


def test_identical_layers_share_one_source():
    declarations = "x: f16[64, 64]; const zebra: f16[64, 64]; const ant: f16[64, 64]"
    first, second = run_kernels(
        spec_of(declarations, "t = relu(linear(x, zebra))", "y = relu(linear(t, ant))")
    )
    assert (first.source, first.key) == (second.source, second.key)
    assert "zebra" in first.readable_source and "zebra" not in first.source


def test_any_names_are_harmless_in_the_readable_source():
    names = [
        "kernel",
        "a.b",
        "a_b",
        "*/ #error",
        "line\nbreak\\",
        "??/",
        "größe",
        "9",
        "tensor1",
        "v0",
        "__global",
    ]
    tensors = {name: {"shape": [5], "data": {"fill": number}} for number, name in enumerate(names)}
    operator = {"op": "concat", "inputs": names, "output": "y", "axis": 0, "name": "ends\n#error in \\"}
    spec = load({"tensors": tensors | {"y": {"memory": "core"}}, "operators": [operator]})
    plan = plan_of(spec)
    readable = replace(
        plan, kernels=tuple(replace(each, source=each.readable_source) for each in plan.kernels)
    )
    assert_close(run_plan(spec, open_device("cpu"), readable), reference_values(spec), 0)


_FINGERPRINT = """
import hashlib
from dynfuse.plan import Planner
from dynfuse.target import TargetName, typical_target
from tests.support.random_graphs import RandomGraph

for seed in range(20):
    plan = Planner(RandomGraph(seed).graph, typical_target(list(TargetName)[seed % 4])).plan()
    print(hashlib.sha256(repr(plan).encode()).hexdigest())
"""


def test_plans_do_not_depend_on_the_hash_seed():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", _FINGERPRINT],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": seed},
        ).split()
        for seed in "12"
    )
    assert first == second and len(first) == 20
