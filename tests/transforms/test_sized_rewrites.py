"""The rewrites hold for whole ranges of run-time sizes, which may be among their numbers too."""

import pytest

from dynfuse import reference
from dynfuse.graph.ranged import RangedGraph
from dynfuse.transforms import rewrite_graph
from tests.support.graphs import run_stage
from tests.support.kernels import assert_close, reference_values
from tests.support.sized import sized_spec

ROWS = "x: f32[$b, $n]"
HEADS = "q: f32[$b, 2, $n, 4]; k: f32[$b, 2, $n + 3, 4]; v: f32[$b, 2, $n + 3, 6]; m: f32[$b, 1, 1, $n + 3]"
CENTRED = "d = x - mean(x, axis=1, keepdims=true)"
CASES = {
    "gelu": (ROWS, ["y = x * 0.5 * (1 + erf(x / 1.4142135))"], ["gelu"]),
    "no gelu": (ROWS, ["y = x * (1 + erf(x / $n * $b))"], ["div", "mul", "erf", "add", "mul"]),
    "layer norm": (
        ROWS,
        [CENTRED, "y = d / sqrt(mean(d * d, axis=1, keepdims=true) + 1 / $n)"],
        ["layer_norm"],
    ),
    "softmax": (
        ROWS,
        ["e = exp(x - max(x, axis=1, keepdims=true))", "y = e / sum(e, axis=1, keepdims=true)"],
        ["softmax"],
    ),
    "scaled scores": (
        HEADS,
        ["y = softmax(matmul(q, k, transpose_b=true) / sqrt($n) + m) @ v"],
        ["attention"],
    ),
    "scaled queries": (
        HEADS,
        ["y = softmax(matmul(q / $n, k, transpose_b=true), beta=$b) @ v"],
        ["attention"],
    ),
    "siblings": (
        "x: f32[$b, $n, 3]; const v: f32[4, 3]; const w: f32[4, 3]",
        ["y = matmul(linear(x, v), linear(x, w), transpose_b=true)"],
        ["linear", "split", "matmul"],
    ),
    "batch norm": (
        "x: f32[$b, $n, 3]; const s: f32[3]",
        ["y = batch_norm(x, s, s, s, abs(s))"],
        ["channel_affine"],
    ),
    "batch norm that can't be prepared": (
        "x: f32[$b, $n, 3]; const s: f32[3]",
        ["y = batch_norm(x, s, s, s, abs(s), eps=1 / $n)"],
        ["batch_norm"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_holds_for_a_whole_range(name):
    declarations, formulas, operators = CASES[name]
    spec = sized_spec(declarations, *formulas, bounds={"b": (2, 4), "n": (2, 64)}, values={"b": 3, "n": 7})
    assert spec.ranges.are_open and not spec.ranges.narrowed_by
    graph = rewrite_graph(spec.ranged.graph)
    assert run_stage(graph) == operators
    arrays = {name: spec.load(name) for name in spec.inputs}
    assert_close(reference.evaluate(RangedGraph(graph).at(spec.ranges), arrays), reference_values(spec), 1e-5)
