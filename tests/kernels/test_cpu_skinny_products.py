"""A CPU's products of 1 to 32 vectors, with each kind of weights."""

import numpy as np
import pytest

import dynfuse
from dynfuse.graph import Stage
from dynfuse.ir.dtypes import DType
from tests.support.kernels import assert_close, reference_values, run, spec_of

CPU = {"device": "cpu", "target": "cpu"}
#: The dtype, K, the shapes of the scales `s` and the zero points `z`, and how the codes `q` are read.
FORMATS = {
    "one word for each of four lanes": ("f16", 32, "1", "1", "s, z, group=32, format=int4"),
    "a last block that overlaps": ("bf16", 608, "19", "19", "s, z, s, group=32, format=int4"),
    "a group of a block and a half": ("f32", 288, "3", "3", "s, z, group=96, format=int4"),
    "a short last group and one zero": ("f16", 224, "2", None, "s, z, group=128, format=int4"),
    "bytes in short groups": ("f32", 304, "19", "19", "s, z, s, group=16"),
    "bytes with a scale for each row": ("bf16", 192, "1", "1", "s, z, group=192"),
}


@pytest.mark.parametrize(
    ("name", "native_floats"), [*((name, 8) for name in FORMATS), ("bytes in short groups", 16)]
)
def test_each_format_is_streamed(name, native_floats):
    dtype, k, scales, zeros, operands = FORMATS[name]
    tensors = f"x: {dtype}[7, {k}]; const c: f32[21, {k}]; const s: {dtype}[21, {scales}]; "
    tensors += f"const z: i8[{f'21, {zeros}' if zeros else ''}]"
    spec = spec_of(tensors, "q = cast(c * 40, to=i8)", f"y = linear(x, dequantize(q, {operands}))")
    plan, results = run(spec, CPU, native_floats=native_floats)
    assert ["skinny" in each.schedule.details for each in plan.stage_kernels(Stage.RUN)] == [True]
    assert_close(results, reference_values(spec), 1e-5 if dtype == "f32" else 1e-2)


@pytest.mark.parametrize(("dtype", "bits", "k"), [("bf16", 16, 72), ("f32", 8, 96), ("f16", 4, 6176)])
def test_a_row_has_the_same_bits_however_many_there_are(dtype, bits, k):
    """The longest vectors don't all fit the cache at once."""
    spec = {
        "params": {"rows": None},
        "invariant": {"rows": 32},
        "tensors": {
            "x": {"shape": ["$rows", k], "dtype": dtype},
            "w": {"shape": [k // 16 + 40, k], "dtype": dtype, "constant": True, "data": {"random": "normal"}},
            "y": {"memory": "core"},
        },
        "operators": [f"y = cast(linear(rms_norm(x), quantized(w, bits={bits})), to=f32)"],
    }
    pipeline = dynfuse.compile(spec, **CPU)
    x = np.random.default_rng(0).standard_normal((32, k)).astype(DType(dtype).numpy)
    whole = pipeline.run({"x": x})
    assert_close(whole, dynfuse.run_reference(spec, {"x": x}), 1e-5 if dtype == "f32" else 1e-2)
    for rows in (1, 2, 3, 6, 13, 31):
        np.testing.assert_array_equal(pipeline.run({"x": x[-rows:]})["y"], whole["y"][-rows:])


def test_nibbles_take_inputs_of_any_size_and_keep_what_is_not_finite_to_its_row():
    x = np.random.default_rng(0).standard_normal((6, 64)).astype(np.float32)
    x[:4] *= np.float32([[1e-30], [1e30], [0], [1]])
    x[3, :8], x[4, 9], x[5, 63] = np.nextafter(np.float32(2), 0), np.inf, np.nan
    w = np.resize([1.0, -2, 4], (9, 64))
    tensors = {"x": {}, "w": {"constant": True, "dtype": "f32", "data": {"values": w}}, "y": {}}
    spec = {"tensors": tensors, "operators": ["y = linear(x, quantized(w, bits=4))"]}
    got, wanted = dynfuse.compile(spec, **CPU).run({"x": x}), dynfuse.run_reference(spec, {"x": x})
    assert_close(dict(enumerate(got["y"])), dict(enumerate(wanted["y"])), 1e-5)
