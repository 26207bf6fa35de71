"""Products of two 8-bit operands multiply their codes, and integer sums are exact."""

import numpy as np
import pytest

from dynfuse.fusion.passes import fuse_graph
from dynfuse.graph import Stage
from dynfuse.ir.anchors import Contraction, Window
from dynfuse.ir.dtypes import DType
from dynfuse.target import TargetName, typical_target
from tests.support.kernels import assert_close, reference_values, run, spec_of
from tests.support.sized import check_range

_SIGNED, _UNSIGNED = {"low": -128, "high": 128}, {"low": 0, "high": 256}


def codes(shape, dtype="i8", constant=False):
    data = {"random": "uniform", **(_SIGNED if dtype == "i8" else _UNSIGNED)}
    return {"shape": shape, "dtype": dtype, "constant": constant, "data": data}


_MATRICES = {"a": codes([37, 96], "u8"), "w": codes([40, 96], constant=True)}
_ZEROS = {"za": codes([37], "u8"), "zw": codes([40], constant=True), "z": codes([], "u8")}
_IMAGES = {"x": codes([2, 9, 8, 16], "u8"), "w": codes([24, 3, 3, 16], constant=True), "z": codes([], "u8")}
_FLOATS = "x: f32[37, 256]; const v: f32[40, 256]"

#: Scales are powers of two, so that the reference's floats are exact too.
EXACT = {
    "scales for tensors": ("y = linear(dequantize(a, 0.5), dequantize(w, 4))", _MATRICES),
    "zero points for rows and columns": (
        "y = linear(dequantize(a, cast(za % 2 + 1, to=f32), za, axis=0),"
        " dequantize(w, cast(zw % 2 + 1, to=f32), zw, axis=0))",
        _MATRICES | _ZEROS,
    ),
    "a view of the values": ("y = matmul(dequantize(a, 1, 131), transpose(dequantize(w, 2, -5)))", _MATRICES),
    "integers": ("y = linear(cast(a, to=i32) - cast(z, to=i32), cast(w, to=i32))", _MATRICES | _ZEROS),
    "padding": ("y = conv2d(dequantize(x, 2), dequantize(w, 1, 3), padding=1, stride=2)", _IMAGES),
    "padding with a zero point": ("y = conv2d(dequantize(x, 2, z), dequantize(w, 1, 3), padding=1)", _IMAGES),
    "integers with padding": (
        "y = conv2d(cast(x, to=i32) - 100, cast(w, to=i32), padding=[2, 1], dilation=2)",
        _IMAGES,
    ),
}
CLOSE = {
    "scales for rows": "y = linear(dequantize(quantize(x, s, axis=0, to=e4m3), s, axis=0, format=e4m3),"
    " dequantize(quantize(v, 2, to=e5m2), 2, format=e5m2))",
    "blocks": "y = linear(dequantize(quantize(x, b, group=128, to=e4m3), b, group=128, format=e4m3),"
    " dequantize(quantize(v, c, group=128, to=e4m3), c, group=128, format=e4m3))",
    "integers in blocks and rows": "y = linear(dequantize(quantize(x, s / 32, axis=0), s, axis=0),"
    " dequantize(quantize(v, c / 32, group=128), c, group=128))",
}


def run_groups(spec):
    groups = fuse_graph(spec.graph, typical_target(TargetName.PORTABLE), fuse=True)
    return [group for group in groups if group.stage is Stage.RUN]


def exact_spec(name):
    formula, tensors = EXACT[name]
    return spec_of(
        "", formula, tensors={key: each for key, each in tensors.items() if key in _words(formula)}
    )


def _words(formula):
    return "".join(each if each.isalnum() else " " for each in formula).split()


def close_spec(name):
    scales = {"s": "s: f32[37]", "b": "b: f32[37, 2]", "c": "const c: f32[40, 2]"}
    used = (each for key, each in scales.items() if key in _words(CLOSE[name]))
    return spec_of("; ".join([_FLOATS, *used]), CLOSE[name])


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_the_product_is_of_codes(name):
    spec = exact_spec(name) if name in EXACT else close_spec(name)
    (product,) = (each.anchor for each in run_groups(spec) if each.anchor)
    assert [bool(each.scale) for each in product.codes] == [name == "blocks", "blocks" in name]
    assert (product.output.dtype is DType.I32) == (name in EXACT)


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("name", EXACT)
def test_integer_sums_are_exact(placement, name):
    spec = exact_spec(name)
    np.testing.assert_array_equal(run(spec, placement)[1]["y"], reference_values(spec)["y"])


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("name", CLOSE)
def test_floats_and_blocks_match_the_reference(placement, name):
    spec = close_spec(name)
    assert_close(run(spec, placement)[1], reference_values(spec), 1e-3)


def test_the_sums_of_constant_weights_are_prepared():
    spec = spec_of("", "y = linear(dequantize(a, 0.5, 7), dequantize(w, 4))", tensors=_MATRICES)
    assert len(run_groups(spec)) == 1


def test_a_depthwise_convolution_sums_integers(placement):
    tensors = {"x": codes([2, 9, 8, 16], "u8"), "w": codes([16, 3, 3, 1], constant=True)}
    spec = spec_of(
        "", "y = conv2d(dequantize(x, 2, 9), dequantize(w, 1), padding=1, groups=16)", tensors=tensors
    )
    (group,) = run_groups(spec)
    assert isinstance(group.anchor, Window) and group.anchor.output.dtype is DType.I32
    np.testing.assert_array_equal(run(spec, placement)[1]["y"], reference_values(spec)["y"])


def test_sums_that_would_overflow_i32_are_taken_in_i64():
    full = {"shape": [5, 40_000], "dtype": "u8", "data": {"fill": 255}}
    spec = spec_of("", "y = linear(dequantize(a, 1), dequantize(w, 1))", tensors={"a": full, "w": full})
    _, results = run(spec, {"device": "cpu", "target": "cpu"})
    np.testing.assert_array_equal(results["y"], np.full((5, 5), 255 * 255 * 40_000, np.float32))


def test_floats_are_never_rounded_to_codes():
    spec = spec_of("x: f32[37, 96]", "y = linear(x, dequantize(w, 4))", tensors={"w": _MATRICES["w"]})
    assert not any(isinstance(each.anchor, Contraction) and each.anchor.codes for each in run_groups(spec))


def test_codes_with_the_least_zero_point_need_no_padded_copy():
    formula = "y = conv2d(dequantize(quantize(x, 0.25, -128), 0.25, -128), dequantize(w, 1), padding=1)"
    spec = spec_of("x: f32[2, 9, 8, 16]", formula, tensors={"w": _IMAGES["w"]})
    (product,) = (each.anchor for each in run_groups(spec) if each.anchor)
    assert product.codes[0].format == "u8"
    _, results = run(spec, {"device": "cpu", "target": "cpu"})
    np.testing.assert_array_equal(results["y"], reference_values(spec)["y"])


def test_one_plan_serves_images_of_any_size(placement):
    tensors = {"x": codes(["$n", "$h", 8, 16], "u8"), "w": _IMAGES["w"]}
    formula = "y = conv2d(dequantize(x, 2, 77), dequantize(w, 1, 3), padding=1)"
    check_range("", formula, bounds={"n": (2, 3), "h": (3, 9)}, placement=placement, rtol=0, tensors=tensors)
