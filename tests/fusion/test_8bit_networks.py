"""A quantised network stays in 8 bits: what its plan stores, and what its rewritten layers compute."""

import numpy as np
import pytest

from dynfuse.fusion.reasons import Reason
from dynfuse.graph import Stage
from dynfuse.plan.model import Lifetime
from dynfuse.reference import evaluate
from dynfuse.target import TargetName, typical_target
from dynfuse.transforms import with_codes_in_chunks
from tests.support.kernels import assert_close, plan_of, reference_values, run, run_kernels, spec_of
from tests.support.sized import ranged_plan, sized_spec
from tests.support.specs import SPECS, load


def codes(*shape, constant=False):
    data = {"random": "uniform", "low": -128, "high": 128}
    return {"shape": list(shape), "dtype": "i8", "constant": constant, "data": data}


def temporaries(plan):
    results = (plan.buffers[name] for kernel in plan.kernels for name in kernel.results)
    return [each.tensor for each in results if each.lifetime is Lifetime.TEMPORARY]


def assert_stays_in_8_bits(plan, kernels):
    assert len(plan.stage_kernels(Stage.RUN)) == kernels
    assert {tensor.dtype.itemsize for tensor in temporaries(plan)} == {1}
    for kernel in plan.stage_kernels(Stage.RUN):
        assert len(kernel.launches) == len(kernel.results) == 1
        assert kernel.schedule.family != "contraction" or "i8" in kernel.schedule.details


def test_resnet50_has_a_kernel_for_each_layer_and_stores_only_codes():
    plan = plan_of(load(SPECS / "scoreboard/8bit/resnet50_int8.yaml"), "wgmma")
    assert_stays_in_8_bits(plan, kernels=1 + 53 + 2 + 1)
    image, stem, pool, *_ = plan.stage_kernels(Stage.RUN)
    assert "x16" in image.schedule.details and "x16" in pool.schedule.details
    assert "float" not in pool.source and stem.flops < 2 * 2 * 64 * 112**2 * 64 * 147


@pytest.mark.parametrize(("to", "least", "other"), [("i8", -128, -14), ("u8", 0, 114)])
def test_so_does_the_form_that_onnx_runtime_writes(to, least, other):
    """It is NCHW with i32 biases. Every result is quantised, and a ReLU is left to the zero point."""

    def pair(name, formula, zero, own=None):
        own = own or f"{name}_scale"
        return f"{name} = dequantize(quantize({formula}, {own}, {zero}, to={to}), {own}, {zero})"

    def conv(x, w, options=""):
        weights, bias = (f"dequantize({w}{part}, {w}_scale, axis=0)" for part in ("", "_bias"))
        return f"conv2d({x}, {weights}, {bias}, layout=nchw{options})"

    filters = {"w1": "64, 3, 7, 7", "w2": "64, 64, 3, 3", "w3": "64, 64, 1, 1"}
    declarations = [
        f"const {w}: i8[{shape}]; const {w}_scale: f32[64]; const {w}_bias: i32[64]"
        for w, shape in filters.items()
    ]
    declarations += [f"const {name}_scale: f32[]" for name in ("image", "stem", "first", "second", "total")]
    spec = spec_of(
        "; ".join(["x: f32[32, 3, 224, 224]", *declarations]),
        pair("image", "x", other),
        pair("stem", conv("image", "w1", ", stride=2, padding=3"), least),
        pair("pooled", "max_pool2d(stem, kernel=3, stride=2, padding=1, layout=nchw)", least, "stem_scale"),
        pair("first", conv("pooled", "w2", ", padding=1"), least),
        pair("second", conv("first", "w3"), other),
        pair("total", "second + pooled", least),
        "y = mean(total, axis=[2, 3])",
    )
    plan = plan_of(spec, "wgmma")
    assert_stays_in_8_bits(plan, kernels=6)
    assert all(tensor.shape[-1] in (16, 64) for tensor in temporaries(plan))
    assert "float" not in plan.stage_kernels(Stage.RUN)[2].source


def test_a_product_never_quantises_what_it_loads():
    formula = "y = linear(dequantize(quantize(x, 0.1), 0.1), dequantize(w, 0.1))"
    _, product = run_kernels(spec_of("x: f16[64, 64]; const w: i8[64, 64]", formula), "wgmma")
    assert [*product.boundaries.values()] == [Reason.MULTIPLIED]


@pytest.mark.parametrize(("dtype", "step"), [("u8", "positive"), ("i8", "-positive"), ("u8", "-0.01")])
def test_a_max_pool_compares_codes_whatever_the_sign_of_the_scale(dtype, step, placement):
    spec = spec_of(
        "x: f32[2, 9, 9, 16]; const s: f32[]",
        "positive = abs(s) / 99 + 0.01",
        f"values = dequantize(quantize(x, {step}, 5, to={dtype}), {step}, 5)",
        "pooled = max_pool2d(values, kernel=3, stride=2, padding=1)",
        f"y = dequantize(quantize(pooled, {step}, 5, to={dtype}), {step}, 5)",
    )
    plan, got = run(spec, placement)
    assert not any("-INFINITY" in kernel.source for kernel in plan.kernels)  # the padding of floats
    np.testing.assert_array_equal(got["y"], reference_values(spec)["y"])


@pytest.mark.long
def test_resnet50_gives_the_references_logits_exactly(placement):
    if placement["device"] != "gpu" and placement["target"] != "cpu":
        pytest.skip("a GPU's schedule is too slow on a CPU for 53 layers")
    spec = load(SPECS / "scoreboard/8bit/resnet50_int8.yaml", {"batch": 2, "size": 96})
    assert_close(run(spec, placement)[1], reference_values(spec), 0)


def test_a_residual_block_has_the_references_codes_if_its_scales_are_short(placement):
    """Their products with codes are then exact, so fused multiply-adds change nothing."""
    spec = spec_of(
        "const s: bf16[32]; const b: f32[32]",
        "x = dequantize(q, 0.75)",
        "c = conv2d(x, dequantize(w, s, axis=0, to=f32), b, padding=1)",
        "y = quantize(relu(c + dequantize(q, 96.0, 3)), 700, to=u8)",
        tensors={"q": codes(1, 6, 6, 32), "w": codes(32, 3, 3, 32, constant=True)},
    )
    assert_close(run(spec, placement)[1], reference_values(spec), 0)


def test_a_concatenation_of_codes_is_written_in_place():
    def in_8_bits(formula, step):
        return f"dequantize(quantize({formula}, {step}, to=u8), {step})"

    spec = spec_of(
        "q: u8[8, 56, 56, 64]; const w: i8[32, 1, 1, 64]; const v: i8[16, 1, 1, 96]",
        "x = dequantize(q, 0.1)",
        f"a = {in_8_bits('conv2d(x, dequantize(w, 0.2))', 0.3)}",
        f"b = {in_8_bits('avg_pool2d(x, kernel=3, stride=1, padding=1)', 0.4)}",
        f"y = conv2d({in_8_bits('concat(a, b, axis=3)', 0.5)}, dequantize(v, 0.6))",
    )
    plan = plan_of(spec, "wgmma")
    assert_stays_in_8_bits(plan, kernels=3)
    assert {tensor.shape[-1] for tensor in temporaries(plan)} == {96}


def test_a_sum_of_codes_moves_16_at_a_time():
    formula = "y = quantize(dequantize(a, 0.1) + dequantize(b, 0.2, 3), 0.3)"
    (kernel,) = run_kernels(spec_of("a: u8[64, 4096]; b: i8[64, 4096]", formula), "wgmma")
    assert kernel.schedule.details == "x16"


SCALES = {
    "fixed": ("s = c", ""),
    "row": ("s = max(abs(cast(h, to=f32)), axis=-1) / 448", ", axis=0"),
    "block": ("s = max(abs(reshape(cast(h, to=f32), shape=[2048, -1, 128])), axis=-1) / 448", ", group=128"),
}
PRODUCERS = {"norm": "h = rms_norm(x, g)", "gate": "h = silu(r) * linear(x, w)"}


@pytest.mark.parametrize(
    ("producer", "scale", "kernels"),
    [
        *(("norm", "fixed", 1), ("norm", "row", 1), ("norm", "block", 2)),
        *(("gate", "fixed", 1), ("gate", "block", 1)),
    ],
)
def test_a_language_models_activations_reach_memory_only_as_codes(producer, scale, kernels):
    """For blocks, a norm's statistics take a kernel of their own."""
    formula, options = SCALES[scale]
    spec = spec_of(
        "x: bf16[2048, 4096]; r: bf16[2048, 4096]; const g: bf16[4096]; "
        "const w: bf16[4096, 4096]; const c: f32[]",
        PRODUCERS[producer],
        formula,
        f"y = quantize(h, s, to=e4m3{options})",
        outputs="y" if scale == "fixed" else "y s",
    )
    plan = plan_of(spec, "wgmma")
    assert len(plan.stage_kernels(Stage.RUN)) == kernels
    assert all(tensor.size <= 2048 for tensor in temporaries(plan))


FOLDED = {
    "a stem": ((1, 33, 30, 3), (16, 7, 7, 3), "dequantize(q, 0.5, -7)", "stride=2, padding=3"),
    "from floats": (
        (1, 3, 20, 21),
        (8, 3, 3, 3),
        "dequantize(quantize(q * 1.5, 2, 9, to=u8), 2, 9)",
        "stride=[1, 2], padding=1, layout=nchw",
    ),
    "dilated": (
        (1, 25, 25, 5),
        (8, 2, 3, 5),
        "dequantize(q, 0.5)",
        "stride=2, dilation=[2, 1], padding=same",
    ),
}


@pytest.mark.parametrize("name", FOLDED)
def test_few_channels_are_folded_into_chunks(name, placement, monkeypatch):
    if placement["target"] not in ("mma", "wgmma"):
        pytest.skip("it needs tensor cores")
    monkeypatch.setattr("dynfuse.transforms.code_chunks.WORTH_PADDING", 0)
    image, filters, values, options = FOLDED[name]
    spec = spec_of(
        f"const s: f32[{filters[0]}]",
        f"y = conv2d({values.replace('q *', 'cast(q, to=f32) *')}, dequantize(w, s, z, axis=0), {options})",
        tensors={
            "q": codes(*image),
            "w": codes(*filters, constant=True),
            "z": codes(filters[0], constant=True),
        },
    )
    plan, got = run(spec, placement, compute_units=1)
    assert any(tensor.dtype.itemsize == 1 and tensor.shape[-1] == 16 for tensor in temporaries(plan))
    assert_close(got, reference_values(spec), 1e-5)
    arrays = {name: spec.load(name) for name in spec.inputs}
    assert_close(evaluate(with_codes_in_chunks(spec.graph), arrays), got, 1e-5)


def test_one_plan_folds_every_batch():
    formula = "y = conv2d(dequantize(quantize(x, 0.1), 0.1), dequantize(w, 0.1), stride=2, padding=3)"
    spec = sized_spec("x: f16[$n, 224, 224, 3]; const w: i8[64, 7, 7, 3]", formula, bounds={"n": (9, 16)})
    assert_stays_in_8_bits(ranged_plan(spec, typical_target(TargetName.WGMMA)), kernels=2)
