import hashlib
from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest

from dynfuse import SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.spec.data.conversion import convert
from tests.support.specs import load


def generate(data, shape=None, dtype=None, name="x", seed=0):
    tensors = {name: {"shape": shape, "dtype": dtype, "data": data}, "y": {}}
    return load({"seed": seed, "tensors": tensors, "operators": [f"y = {name}"]}).load(name)


def test_random_values_never_change():
    assert generate({"random": "normal"}, [3]).tolist() == [
        -1.1476331949234009,
        -0.4476783275604248,
        -1.1113202571868896,
    ]
    assert generate({"random": "uniform"}, [3]).tolist() == [
        0.6427133679389954,
        0.5383462905883789,
        0.17831164598464966,
    ]
    assert generate({"random": "uniform", "low": -5, "high": 100}, [5], "i8").tolist() == [0, 6, 11, 64, 31]
    many = generate({"random": "normal", "mean": 1, "std": 0.1}, [300_001], "f64", seed=7)
    assert hashlib.sha256(many.astype("<f8").tobytes()).hexdigest()[:16] == "eb19ee917e664e66"


def test_random_values_depend_on_seed_and_name_but_not_on_dtype():
    first = generate({"random": "normal"}, [999])
    assert not np.any(first == generate({"random": "normal"}, [999], seed=1))
    assert not np.any(first == generate({"random": "normal"}, [999], name="z"))
    assert np.array_equal(generate({"random": "normal"}, [999], "f64").astype(np.float32), first)
    for dtype in (DType.F16, DType.BF16):
        assert np.array_equal(generate({"random": "normal"}, [999], dtype), first.astype(dtype.numpy))


def test_normal_values_are_normal():
    sample = generate({"random": "normal", "mean": 3, "std": 2}, [10**6])
    shares = [0.001, 0.02, 0.3, 0.5, 0.9, 0.999]
    wanted = [NormalDist(3, 2).inv_cdf(share) for share in shares]
    np.testing.assert_allclose(np.quantile(sample, shares), wanted, atol=0.06)
    assert 4.2 < np.abs(sample - 3).max() / 2 < 6.4


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8", "u64"])
def test_uniform_excludes_high(dtype):
    sample = generate({"random": "uniform", "low": 1, "high": 4}, [50_000], dtype).astype(float)
    assert set(np.floor(sample)) == {1, 2, 3}


def test_uniform_bool_and_the_widest_integers():
    assert 0.45 < generate({"random": "uniform"}, [5000], "bool").mean() < 0.55
    wide = generate({"random": "uniform", "low": -(2**63), "high": 2**63}, [100], "i64")
    assert wide.min() < -(2**62) < 2**62 < wide.max()


def test_inline_values():
    assert generate({"values": [2**64 - 1, 1.0]}, dtype="u64").tolist() == [2**64 - 1, 1]
    assert generate({"values": ["-inf", "1 / 4", True]}).tolist() == [-np.inf, 0.25, 1]
    assert generate({"values": ["yes", False]}, dtype="bool").tolist() == [True, False]
    assert generate({"values": [1, 2, 3, 4]}, [2, 2]).tolist() == [[1, 2], [3, 4]]
    assert generate({"values": [[], []]}).shape == (2, 0)
    assert generate({"fill": 2**53 + 1}, [], "i64").tolist() == 2**53 + 1


@pytest.mark.parametrize(
    ("data", "dtype", "cause"),
    [
        ({"values": [[1, 2], [3]]}, "f32", "ragged"),
        ({"values": [1, 2, 3]}, "f32", "its shape is [2], but its data's is [3]"),
        ({"values": [1, None]}, "f32", "must be numbers"),
        ({"values": [1, 1.5]}, "i32", "i32 cannot hold the value 1.5"),
        ({"fill": 256}, "u8", "u8 cannot hold the value 256"),
        ({"fill": "nan"}, "i8", "cannot hold"),
        ({"fill": 1, "values": [1, 2]}, "f32", "exactly one"),
        ({"fill": 1, "std": 2}, "f32", "'std' goes with 'random'"),
        ({"random": "normal", "low": 0}, "f32", "takes no 'low'"),
        ({"random": "uniform", "low": 2}, "f32", "must be less than"),
        ({"random": "uniform", "high": 257}, "u8", "cannot hold"),
    ],
)
def test_refusals(data, dtype, cause):
    with pytest.raises(SpecError) as caught:
        generate(data, [2], dtype)
    assert cause in caught.value.cause


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.int64([0, 255]), "u8"),
        (np.float64([-128, 127]), "i8"),
        (np.int64([-(2**63), 2**24]), "f32"),
        (np.int32([0, 1]), "bool"),
        (np.array([True]), "bf16"),
        (np.array([3], ml_dtypes.bfloat16), "i64"),
        (np.array([1.5], ml_dtypes.bfloat16), "f16"),
        (np.array([[1, 2], [3, 4]], ">f8").T[::-1], "f32"),
        (np.array(7, ">i4"), "i32"),
        (np.arange(600, dtype="<u2").reshape(20, 30)[:, ::2], "i32"),
        (np.arange(600, dtype=">u2").reshape(20, 30), "i64"),
    ],
)
def test_conversions_that_keep_values(array, dtype):
    converted = convert(array, DType(dtype))
    assert converted.tolist() == array.tolist()
    assert converted.dtype == DType(dtype).numpy
    assert converted.flags.c_contiguous


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.int8([-1]), "u8"),
        (np.uint64([2**63]), "i64"),
        (np.int64([2**63 - 1]), "f64"),
        (np.int32([2**24 + 1]), "f32"),
        (np.int32([-(2**31)]), "f16"),
        (np.float32([np.nan]), "i32"),
        (np.float64([2.0**63]), "i64"),
        (np.float32(0.5), "i32"),
        (np.int32([2]), "bool"),
    ],
)
def test_conversions_that_would_change_a_value(array, dtype):
    with pytest.raises(SpecError, match="would change"):
        convert(np.asarray(array), DType(dtype))
