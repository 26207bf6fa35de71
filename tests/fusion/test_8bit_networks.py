"""A quantised network stays in 8 bits: what its plan stores, and what its rewritten layers compute."""

import numpy as np
import pytest

from dynfuse.fusion.reasons import Reason
from dynfuse.graph import Stage
from dynfuse.plan.model import Lifetime
from tests.support.kernels import assert_close, plan_of, reference_values, run, run_kernels, spec_of
from tests.support.specs import SPECS, load


def codes(*shape, dtype="i8", constant=False):
    low = -128 * (dtype == "i8")
    data = {"random": "uniform", "low": low, "high": low + 256}
    return {"shape": list(shape), "dtype": dtype, "constant": constant, "data": data}


def scale(value):
    return {"dtype": "f32", "constant": True, "data": {"values": value}}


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
    assert "direct wgmma" in stem.schedule.details and "float" not in pool.source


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


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(("dtype", "step"), [("u8", "s"), ("i8", "-s"), ("u8", "-0.5"), ("i8", "0.5")])
def test_a_max_pool_compares_codes_whatever_the_sign_of_the_scale(dtype, step, placement):
    spec = spec_of(
        "",
        f"pooled = max_pool2d(dequantize(q, {step}, 5), kernel=3, stride=2, padding=1)",
        f"y = dequantize(quantize(pooled, {step}, 5, to={dtype}), {step}, 5)",
        tensors={"q": codes(2, 9, 9, 16, dtype=dtype), "s": scale(0.3)},
    )
    plan, got = run(spec, placement)
    assert not any("quantize_by" in kernel.source for kernel in plan.kernels)
    np.testing.assert_array_equal(got["y"], reference_values(spec)["y"])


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
