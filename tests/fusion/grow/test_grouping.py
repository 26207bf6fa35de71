"""Which kernels a graph becomes, and the reasons given for their boundaries. No device is needed."""

from dataclasses import replace

import pytest

from dynfuse.fusion.reasons import Reason
from dynfuse.graph import Stage
from dynfuse.plan import Planner
from dynfuse.target import TargetName, typical_target
from tests.support.kernels import plan_of, run_kernels, spec_of

IMAGE = "x: f32[8, 56, 56, 64]; const w: f32[64, 3, 3, 64]"
MATRICES = "a: f32[2048, 1024]; b: f32[1024, 1024]; c: f32[2048, 1024]"
ROWS = "x: f32[4096, 512]; g: f32[512]"

ONE_KERNEL = {
    "diamond": (ROWS, "t = exp(x)", "y = t * t + tanh(t) * g"),
    "stacked views": (ROWS, "y = relu(reshape(transpose(relu(x)[::-1, 2:258]), shape=[64, -1]))"),
    "concatenation": (ROWS, "y = concat(relu(x), x * g, axis=1) + 1"),
    "gather": (f"{ROWS}; i: i32[300]", "y = layer_norm(gather(x, i) + g)"),
    "epilogue": (MATRICES, "y = gelu(a @ b) + c"),
    "epilogue through views": (MATRICES, "y = relu(transpose(reshape(a @ b, shape=[32, 64, 1024])))"),
    "softmax with its neighbours": (ROWS, "y = softmax(x * g, axis=0) * x"),
    "composed norm": (
        ROWS,
        "d = x - mean(x, axis=1, keepdims=true)",
        "y = d / max(abs(d), axis=1, keepdims=true)",
    ),
    "sibling reductions": (ROWS, "y = max(x, axis=1) - min(x, axis=1)"),
    "address-only prologue": (MATRICES, "y = transpose(a)[:, :1024] @ pad(b[1:], pads=[[0, 1], [0, 0]])"),
    "cheap prologue": ("a: f32[4096, 512]; b: f32[512, 64]", "y = relu(a) @ b"),
    "residual": (IMAGE, "y = relu(conv2d(x, w, padding=1) + x)"),
    "batch norm": (f"{IMAGE}; const s: f32[64]", "y = relu(batch_norm(conv2d(x, w), s, s, s, s))"),
    "attention from its parts": ("q: f16[2, 4, 128, 64]", "y = softmax(matmul(q, q, transpose_b=true)) @ q"),
}

#: The kernels' results, and the last kernel's reason for being apart.
BOUNDARIES = {
    "residual cycle": ((IMAGE, "t = tanh(x)", "y = t + conv2d(t, w, padding=1)"), "t y", Reason.COSTLY),
    "two products": ((MATRICES, "t = a @ b", "y = t @ b"), "t y", Reason.REUSED),
    "costly prologue": ((MATRICES, "t = tanh(erf(a))", "y = t @ b"), "t y", Reason.COSTLY),
    "reduced product": ((MATRICES, "t = a @ b", "y = softmax(t)"), "t y", Reason.OTHER_ROWS),
    "crossed reductions": ((ROWS, "t = softmax(x)", "y = softmax(t, axis=0)"), "t y", Reason.OTHER_ROWS),
    "partly read gather": (
        (f"{ROWS}; i: i32[30]", "t = gather(x, i)", "y = -t[:2]"),
        "t y",
        Reason.INDICES_CHECKED,
    ),
}


def results(kernels):
    return [sorted(name.partition("#")[0] for name in kernel.results) for kernel in kernels]


@pytest.mark.parametrize("target", TargetName)
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_these_are_one_kernel(name, target):
    (kernel,) = run_kernels(spec_of(*ONE_KERNEL[name]), target)
    assert kernel.results == ("y",)


@pytest.mark.parametrize("name", BOUNDARIES)
def test_each_boundary_has_its_reason(name):
    formulas, wanted, reason = BOUNDARIES[name]
    kernels = run_kernels(spec_of(*formulas))
    assert results(kernels) == [[each] for each in wanted.split()]
    packed = {each: Reason.PREPARED for each in kernels[-1].arguments if each.endswith("#packed")}
    assert kernels[-1].boundaries == {kernels[0].results[0]: reason, **packed}


def test_a_kernel_may_have_several_results():
    spec = spec_of(ROWS, "t = x + g", "m = max(t, axis=1)", "y = softmax(t)", outputs="t m y")
    assert results(run_kernels(spec)) == [["m", "t", "y"]]


def test_sibling_maps_share_their_read():
    spec = spec_of(ROWS, "y = exp(x)", "z = x * g", "other = g + 1", outputs="y z other")
    assert sorted(results(run_kernels(spec))) == [["other"], ["y", "z"]]


def test_sibling_products_become_one():
    weights = "x: f16[1, 2, 64, 32]; const q: f16[32, 32]; const k: f16[32, 32]; const v: f16[32, 32]"
    product, attention = run_kernels(spec_of(weights, "y = attention(x @ q, x @ k, x @ v)"))
    assert product.schedule.family == "contraction" and len(product.operators) == 3
    assert attention.schedule.family == "attention"


def test_work_on_constants_is_prepared():
    plan = plan_of(spec_of("x: f32[9]; const w: f32[9]", "t = exp(w)", "y = x * t"))
    assert [(kernel.stage, kernel.results) for kernel in plan.kernels] == [
        ("prepare", ("t",)),
        ("run", ("y",)),
    ]
    assert plan.kernels[1].boundaries == {"t": Reason.PREPARED}


@pytest.mark.parametrize("formula", ["t = x * g", "t = transpose(x)", "t = sum(x, axis=0)"])
def test_nothing_fuses_across_a_materialized_tensor(formula):
    marked = {"t": {"memory": "auxiliary", "materialize": True}}
    kernels = run_kernels(spec_of(ROWS, formula, "y = relu(t)", tensors=marked))
    assert results(kernels) == [["t"], ["y"]]
    assert kernels[1].boundaries == {"t": Reason.MATERIALIZED}


def test_without_fusion_no_kernel_spans_two_operators():
    spec = spec_of(ROWS, "a = x * g", "b = x * g", "c = transpose(a)", "d = softmax(c)", "y = d @ b")
    kernels = run_kernels(spec, fuse=False)
    assert sorted(kernel.operators for kernel in kernels) == [(name,) for name in "abcdy"]
    assert {reason for kernel in kernels for reason in kernel.boundaries.values()} == {Reason.FUSION_OFF}


def test_stacked_stencils_stay_small():
    formulas = [f"t{turn + 1} = t{turn}[2:] + t{turn}[1:-1] * t{turn}[:-2]" for turn in range(24)]
    kernels = run_kernels(spec_of("t0: f32[5000]", *formulas, outputs="t24"))
    # Inlined blindly, the last result would be 3**24 loads.
    assert len(kernels) <= 8
    assert max(kernel.source.count("\n") for kernel in kernels) < 2500


def test_an_nchw_network_needs_no_transposing_kernel():
    spec = spec_of(
        "x: f16[8, 16, 32, 32]; const w: f16[16, 16, 3, 3]; const d: f16[16, 1, 3, 3]",
        "a = relu(conv2d(x, w, padding=1, layout=nchw))",
        "b = max_pool2d(a, kernel=2, layout=nchw)",
        "c = relu(conv2d(b, w, padding=1, layout=nchw) + b)",
        "y = mean(conv2d(c, d, groups=16, layout=nchw), axis=[2, 3])",
    )
    plan = plan_of(spec, "wgmma")
    kernels = plan.stage_kernels(Stage.RUN)
    families = [kernel.schedule.family for kernel in kernels]
    assert families == ["contraction", "window", "contraction", "window", "column"]
    assert all(plan.buffers[name].tensor.shape[-1] == 16 for kernel in kernels for name in kernel.results)


@pytest.mark.parametrize(
    ("operands", "kernels"),
    [("const a: f32[64, 8]; const b: f32[8, 512]", 1), ("const a: f32[64, 1]; b: f32[1, 512]", 2)],
    ids=["constant product", "outer product"],
)
def test_a_transposed_table_is_stored_in_the_order_that_it_is_read(operands, kernels):
    spec = spec_of(f"q: f32[32, 512, 64]; {operands}", "table = cos(transpose(a @ b))", "y = q * table")
    plan = plan_of(spec, "wgmma")
    assert plan.buffers["table"].tensor.shape == (512, 64)
    assert len(plan.stage_kernels(Stage.RUN)) == kernels


NAMES = [f"x{number}" for number in range(200)]
MANY_ARGUMENTS = {
    "map": ["y = " + " + ".join(NAMES)],
    "concat": [f"y = concat({', '.join(NAMES)}, axis=0)"],
    "epilogue": ["y = x0 @ x1 + " + " + ".join(NAMES)],
    "prologue": [f"y = concat({', '.join(NAMES)}, axis=0) @ x0"],
    "reductions": ["y = " + " + ".join(f"sum({name})" for name in NAMES)],
    "results": [f"y{number} = x0 * {number}" for number in range(200)],
}


@pytest.mark.parametrize("limit", [32, 128])
@pytest.mark.parametrize("name", MANY_ARGUMENTS)
def test_no_kernel_passes_the_argument_limit(name, limit):
    formulas = MANY_ARGUMENTS[name]
    outputs = " ".join(formula.split()[0] for formula in formulas)
    spec = spec_of("; ".join(f"{name}: f32[8, 8]" for name in NAMES), *formulas, outputs=outputs)
    plan = Planner(spec.graph, replace(typical_target(TargetName.MMA), max_arguments=limit)).plan()
    assert 12 < max(len(kernel.arguments) for kernel in plan.kernels) <= limit


def test_a_kernel_that_only_reads_a_product_does_not_list_it():
    kernels = run_kernels(spec_of(MATRICES, "t = a @ b", "y = softmax(t)"))
    assert [list(kernel.operators) for kernel in kernels] == [["t"], ["y"]]
