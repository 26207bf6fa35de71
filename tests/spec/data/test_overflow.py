"""A finite value never becomes infinite on its way into a tensor."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import dynfuse
from dynfuse.ir.dtypes import DType
from dynfuse.spec.data.conversion import convert
from tests.support.specs import load, refusal, with_operators


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("source", "dtype", "fits", "overflows"),
    [
        (np.float32, "f16", 65519, 65520),
        (ml_dtypes.bfloat16, "f16", 65280, 65536),
        (np.float32, "bf16", 3.39e38, 3.4e38),
        (">f8", "f32", 3.4e38, 3.5e38),
    ],
)
def test_only_a_value_that_rounds_to_infinity_is_refused(source, dtype, fits, overflows, sign):
    converted = convert(np.array([np.nan, np.inf, -np.inf, sign * fits], source), DType(dtype))
    assert np.isfinite(converted).tolist() == [False, False, False, True]
    for values in (sign * overflows, [np.nan, -np.inf, 1, sign * overflows]):
        with pytest.raises(dynfuse.SpecError, match=f"would become infinite in {dtype}"):
            convert(np.array(values, source), DType(dtype))


@pytest.mark.parametrize(
    "fields",
    [
        {"data": {"values": [1, 100_000]}},
        {"data": {"fill": -1e5}},
        {"data": {"fill": 0}, "pad": -1e9},
        {"data": {"random": "normal", "mean": 1e5}},
        {"data": {"random": "uniform", "high": 1e5}},
        {"data": {"file": "w.npz"}},
        {"data": {"file": "w.safetensors"}},
    ],
)
def test_data_that_is_too_large(fields):
    np.savez("w.npz", w=np.float32([1, 1e5]))
    save_file({"w": np.float32([1, 1e5])}, "w.safetensors")
    cause = refusal(with_operators("y = x", tensors={"x": {"shape": [2], "dtype": "f16", **fields}})).cause
    assert cause.startswith("tensor 'x'") and "would become infinite in f16" in cause


def test_weights_and_expected_values_that_are_too_large():
    save_file({"w": np.array([1, 2**17], ml_dtypes.bfloat16)}, "w.safetensors")
    spec = with_operators("y = w", weights={"file": "w.safetensors", "dtype": "f16"})
    assert "the value 131072 would become infinite" in refusal(spec).cause
    with pytest.raises(dynfuse.SpecError, match="would become infinite"):
        load(spec | {"expect": {"tensors": {"y": {"values": [1, 1e5]}}}}).expected("y")


def test_bound_arrays_that_are_too_large():
    half, fine, large = {"shape": [1], "dtype": "f16"}, np.float32([1]), np.float32([1e5])
    spec = with_operators("y = x + w", tensors={"x": half, "w": half | {"constant": True}})
    pipeline = dynfuse.compile(spec, device="cpu", constants={"w": fine})
    for call in (
        lambda: pipeline.run({"x": large}),
        lambda: pipeline.bind({"x": fine}).update({"x": large}),
        lambda: pipeline.loop({"x": large}).run(),
        lambda: dynfuse.run_reference(spec, {"x": large}, constants={"w": fine}),
        lambda: dynfuse.compile(spec, device="cpu", constants={"w": large}).run({"x": fine}),
    ):
        with pytest.raises(dynfuse.SpecError, match="the value 100000 would become infinite in f16"):
            call()
