"""Quantised weights round alike everywhere, and stay packed whatever reads them."""

import numpy as np
import pytest

from dynfuse import SpecError
from dynfuse.graph import Stage
from tests.support.graphs import Sketch
from tests.support.kernels import assert_close, reference_values, run, spec_of


def rounded(*operands, **attributes):
    sketch = Sketch()
    name = sketch.op("quantized", *(sketch.constant(np.float32(each)) for each in operands), **attributes)
    return sketch.values(name)[name]


def held_bytes(plan):
    read = {plan.buffers[name] for kernel in plan.stage_kernels(Stage.RUN) for name in kernel.arguments}
    return sum(each.tensor.nbytes for each in read if each.lifetime in ("constant", "persistent"))


def test_values_on_a_grid_are_kept():
    grid = np.arange(-8, 8) / 4
    np.testing.assert_array_equal(rounded([grid, -grid], bits=4), [grid, -grid])
    np.testing.assert_array_equal(rounded([0.1, 0.3], bits=16), np.float32([0.1, 0.3]))


def test_four_bits_do_better_than_the_peak_alone():
    w = np.random.default_rng(0).standard_normal((500, 32)).astype(np.float32)
    scale = np.take_along_axis(w, abs(w).argmax(1, keepdims=True), 1) / -8
    plain = np.clip(np.rint(w / scale), -8, 7) * scale
    assert np.square((rounded(w, bits=4) - w) * w).sum() < 0.8 * np.square((plain - w) * w).sum()


def test_offsets_do_better_than_the_range_alone_and_spare_what_is_important():
    w = np.random.default_rng(0).standard_normal((500, 32)).astype(np.float32) + 3
    low, scale = w.min(1, keepdims=True), np.ptp(w, 1, keepdims=True) / 15
    plain = np.square(np.rint((w - low) / scale) * scale + low - w).mean()
    assert np.square(rounded(w, bits=4, offsets=True) - w).mean() < 0.95 * plain
    errors = np.square(rounded(w, [100, 100, *[1] * 30], bits=4, offsets=True) - w)
    assert errors[:, :2].mean() < 0.4 * plain and errors.mean() < 1.5 * plain


READERS = {
    "one row": "linear(x[:1], q)",
    "many rows": "linear(x, q)",
    "transposed": "x[:, :48] @ q",
    "siblings": "linear(x, q) @ transpose(linear(x, quantized(v, bits=4)))",
    "gathered": "q[rows]",
    "padded and sliced": "x[:50, :40] * pad(q, pads=[[1, 1], [0, 0]], value=2)[:, 3:43]",
}


@pytest.mark.parametrize(
    ("reader", "bits", "group"),
    [(reader, (8, 4)[turn % 2], (32, 32, 20)[turn % 3]) for turn, reader in enumerate(READERS)],
)
def test_only_the_packed_form_outlasts_the_prepare_stage(reader, bits, group, placement):
    tensors = "x: f16[70, 128]; const w: f16[48, 128]; const v: f16[48, 128]; rows: i32[5]"
    spec = spec_of(tensors, f"q = quantized(w, bits={bits}, group={group})", f"y = {READERS[reader]}")
    plan, outputs = run(spec, placement)
    assert_close(outputs, reference_values(spec), 1e-2)
    assert held_bytes(plan) == (1 + (reader == "siblings")) * 48 * (128 * bits / 8 + 2 * -(-128 // group))


@pytest.mark.parametrize("reader", ["one row", "many rows", "gathered"])
def test_codes_with_offsets_stay_packed(reader, placement):
    tensors = "x: f16[70, 96]; const c: i8[48, 96]; const s: f32[48, 3]; const o: f32[48, 3]; rows: i32[5]"
    weights = "q = dequantize(c, s, offset=o, group=32, format=int4, to=f16)"
    spec = spec_of(tensors, weights, f"y = {READERS[reader]}")
    plan, outputs = run(spec, placement)
    assert_close(outputs, reference_values(spec), 1e-2)
    assert held_bytes(plan) == 48 * (96 / 2 + 2 * 3 * 4)


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("quantized(x * 2)", "takes a constant, but needs the input 'x'"),
        ("quantized(w, bits=3)", "4, 8 or 16"),
        ("quantized(w, w[0])", "importance needs offsets=true"),
        ("quantized(w, w, offsets=true)", r"importance must be shaped \[6\]"),
        ("quantized(w[0, 0])", "is a scalar"),
        ("dequantize(q, w[:, :2])", r"no group, scale must be a scalar or shaped \[6\]"),
        ("dequantize(q, w[:, :2], group=2)", r"shaped \[4, 3\], but is \[4, 2\]"),
        ("dequantize(q, w[0], q)", "like scale, zero must be shaped"),
        ("dequantize(q, w[0], offset=w)", "like scale, offset must be shaped"),
        ("dequantize(q, w[0], to=i8)", "to must be a float's dtype"),
    ],
)
def test_mistakes_are_named(formula, cause):
    with pytest.raises(SpecError, match=cause):
        spec_of("x: f32[4, 6]; const w: f32[4, 6]; const q: i8[4, 6]", f"y = {formula}")
