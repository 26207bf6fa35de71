"""Results that are in range, though a part of what a kernel adds or multiplies is not."""

import numpy as np
import pytest
from numpy import inf, nan

import dynfuse
from dynfuse.ir.dtypes import DType
from tests.support.kernels import assert_close, run_kernels, spec_of


def assert_gives(wanted, formula, placement, rtol=0, **arrays):
    """The kernels and the reference do, with the signs of zeros."""
    spec = {"tensors": {name: {} for name in [*arrays, "y"]}, "operators": [f"y = {formula}"]}
    for results in dynfuse.compile(spec, **placement).run(arrays), dynfuse.run_reference(spec, arrays):
        got, wanted = results["y"].astype(np.float64), np.array(wanted, np.float64)
        np.testing.assert_allclose(got, wanted, rtol)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[wanted == 0]))


def factors(dtype, length):
    """Rows of 1024s, with these first and last elements, and each row's product."""
    ends = [(0, 2), (-1, 0), (0, inf), (inf, 0), (0, nan), (-1, inf), (1, -1), (-0.0, -3)]
    x = np.full((len(ends), length), 1024.0)
    x[:, [0, -1]] = ends
    return x.astype(DType(dtype).numpy), [0, -0.0, nan, nan, nan, -inf, -inf, 0]


@pytest.mark.parametrize(("dtype", "length"), [("f32", 20), ("f16", 300), ("f64", 300), ("f32", 70001)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_with_a_zero_is_zero(dtype, length, axis, placement):
    x, wanted = factors(dtype, length)
    assert_gives(wanted, f"prod(x, axis={axis})", placement, x=np.moveaxis(x, 1, axis))


@pytest.mark.parametrize(
    ("dtype", "length", "axis", "flags"),
    [
        ("f32", 5001, 1, ""),
        ("bf16", 400, 1, "reverse"),
        ("f64", 600, 1, "exclusive"),
        ("f32", 5001, 0, "exclusive reverse"),
        ("f64", 300, 0, ""),
    ],
)
def test_a_running_product_stays_zero(dtype, length, axis, flags, placement):
    x, totals = factors(dtype, length)
    with np.errstate(all="ignore"):
        wanted = x[:, :1].astype(np.float64) * np.minimum(
            1024.0 ** np.arange(length), np.where(x[:, :1], inf, 1)
        )
        wanted[:, -1] = totals
        if "exclusive" in flags:
            wanted = np.insert(wanted[:, :-1], 0, 1, axis=1)
        wanted = wanted.astype(x.dtype)
    step = -1 if "reverse" in flags else 1
    x, wanted = (np.moveaxis(np.tile(each[:, ::step], (2, 1)), 1, axis) for each in (x, wanted))
    attributes = "".join(f", {flag}=true" for flag in flags.split())
    assert_gives(wanted, f"cumprod(x, axis={axis}{attributes})", placement, x=x)


@pytest.mark.parametrize("length", [8, 300])
def test_a_scattered_product_with_a_zero_is_zero(length, placement):
    x, wanted = factors("f32", length + 1)
    x[:, 1:-1] = 2.0**100
    formula = "scatter_elements(x[:, :1], at, x[:, 1:], axis=1, reduce=mul)[:, 0]"
    assert_gives(wanted, formula, placement, x=x, at=np.zeros((len(x), length), np.int32))


@pytest.mark.parametrize(("dtype", "reach"), [("f32", 120), ("f64", 1016)])
def test_a_norm_is_right_at_every_magnitude(dtype, reach, placement):
    scales = 2.0 ** np.arange(-reach, reach + 1)
    x = np.vstack([scales[:, None] * [3, -4, 0, 12], [0] * 4, [1, inf, 0, 0], [inf, nan, 0, 0]])
    wanted = [*13 * scales, 0, inf, nan]
    assert_gives(wanted, "l2_norm(x, axis=1)", placement, 1e-6, x=x.astype(DType(dtype).numpy))


@pytest.mark.parametrize("target", ["cpu", "wgmma"])
@pytest.mark.parametrize("call", ["prod(x, axis=1)", "prod(x, axis=0)", "cumprod(x)", "l2_norm(x, axis=1)"])
def test_the_input_is_still_read_once(call, target):
    spec = spec_of("x: f32[4096, 1024]", f"y = {call}")
    [kernel] = run_kernels(spec, target)
    assert kernel.bytes_moved == sum(spec.graph.tensors[name].nbytes for name in "xy")


@pytest.mark.parametrize(
    ("dtype", "bits", "rows"), [("f32", 8, 1), ("f32", 4, 3), ("bf16", 8, 2), ("bf16", 4, 1), ("bf16", 8, 7)]
)
def test_quantized_weights_take_the_largest_inputs(dtype, bits, rows, placement):
    """The products with the weights are in range, but not those with their codes."""
    random, stored = np.random.default_rng(0), DType(dtype).numpy
    x, w = random.uniform(-1, 1, (rows, 320)), random.normal(0, 1e-3, (37, 320))
    x[0] *= 3e38
    tensors = {
        "x": {},
        "w": {"constant": True, "dtype": dtype, "data": {"values": w.astype(stored)}},
        "y": {},
    }
    spec = {"tensors": tensors, "operators": [f"y = linear(x, quantized(w, bits={bits}))"]}
    arrays = {"x": x.astype(stored)}
    got, wanted = (
        dynfuse.compile(spec, **placement).run(arrays)["y"],
        dynfuse.run_reference(spec, arrays)["y"],
    )
    assert np.isfinite(wanted.astype(np.float32)).all()
    assert_close(dict(enumerate(got)), dict(enumerate(wanted)), 1e-5 if dtype == "f32" else 2e-2)
