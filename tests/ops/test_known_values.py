"""Each operator's reference against values worked out from its definition."""

import math

import numpy as np
import pytest
from numpy import inf, nan

from dynfuse.ops import OPERATORS
from tests.support.graphs import reference_of
from tests.support.operator_cases import array, case

A, B = array([-7, 7, 2]), array([2, -2, 2])
P, Q = array([0, 0, 1, 1], "bool"), array([0, 1, 0, 1], "bool")
GRID = array([[1, 2, 3], [4, 5, 6]])
IMAGE = array(range(1, 10)).reshape(1, 3, 3, 1)
LINE = array([0, 10, 20, 30]).reshape(1, 1, 4, 1)
#: With equal scores, attention averages the values that a query sees.
BLANK, VALUES = np.zeros((1, 1, 3, 2), np.float32), array([3, 6, 12]).reshape(1, 1, 3, 1)
ONE = np.ones((1, 1, 1, 1), np.float32)
LN2, LN3 = math.log(2), math.log(3)

KNOWN = [
    (case("trunc_div", array([-7, 7, 5, -128], "i8"), array([2, -2, 0, -1], "i8")), [-3, -3, 0, -128]),
    (case("fmod", A, B), [-1, 1, 0]),
    (case("log2", array([8, 0.5])), [3, -1]),
    (case("log10", array([1000, 1])), [3, 0]),
    (case("atan2", array([1, -1]), array([1, -1])), [math.pi / 4, -3 * math.pi / 4]),
    (case("gelu_backward", A, array([0, 50, -50])), [-3.5, 7, 0]),
    (case("full", 2.5, shape=[1, 2]), [[2.5, 2.5]]),
    (case("one_hot", array([2, 0], "i64"), num_classes=3), [[0, 0, 1], [1, 0, 0]]),
    (case("dropout", A, array(5, "i64"), rate=0), [-7, 7, 2]),
    (case("stop_gradient", A), [-7, 7, 2]),
    (case("squeeze", LINE), [0, 10, 20, 30]),
    (case("stack", A, B, axis=1), [[-7, 2], [7, -2], [2, 2]]),
    (case("roll", GRID, shift=1, axis=1), [[3, 1, 2], [6, 4, 5]]),
    (case("var", GRID, axis=0), [4.5, 4.5, 4.5]),
    (case("std", GRID, axis=0, correction=0), [1.5, 1.5, 1.5]),
    (case("any", P.reshape(2, 2), axis=0), [True, True]),
    (case("all", P.reshape(2, 2), axis=1), [False, True]),
    (case("cross_entropy", array([[0, LN3], [1, 2]]), array([0, 9], "i64"), ignore=9), [2 * LN2, 0]),
    (case("shift_left", array([3, 65, 1], "i8"), array([2, 1, 8], "i8")), [12, -126, 0]),
    (case("shift_right", array([12, -7, -1], "i8"), array([2, 1, 8], "i8")), [3, -4, -1]),
    (case("isinf", array([-inf, nan, 1])), [1, 0, 0]),
    *((case(name, array(0.5)), getattr(math, name)(0.5)) for name in ["tan", "asin", "acos", "atan", "sinh"]),
    *((case(name, array(0.5)), getattr(math, name)(0.5)) for name in ["cosh", "asinh", "atanh"]),
    (case("acosh", array(1.25)), LN2),
    *((case(name, array(1e-20)), 1e-20) for name in ["expm1", "log1p"]),
    (case("prelu", A, B), [-14, 7, 2]),
    (case("elu", array([-LN2, 3]), alpha=4), [-2, 3]),
    (case("selu", array([-LN2, 3]), alpha=4, gamma=2), [-4, 6]),
    (case("celu", array([-4 * LN2, 3]), alpha=4), [-2, 3]),
    (case("softsign", array([-3, inf])), [-0.75, 1]),
    (case("mish", array([LN2, -inf])), [0.8 * LN2, 0]),
    (case("hard_sigmoid", A), [0, 1, 0.9]),
    (case("tile", A[1:], repeats=2), [7, 2, 7, 2]),
    (case("trilu", GRID, k=1), [[0, 2, 3], [0, 0, 6]]),
    (case("pad", A, pads=[[1, 2]], mode="wrap"), [2, -7, 7, 2, -7, 7]),
    (case("gather_elements", GRID, array([[1, -2, 1]], "i32")), [[4, 2, 6]]),
    (case("gather_nd", GRID, array([[1, 0], [0, -1]], "i32")), [4, 3]),
    (case("gather_nd", GRID, array([[2], [0]], "i32"), batch_dims=1), [3, 4]),
    (case("l1_norm", A), 16),
    (case("sum_square", A), 102),
    (case("l2_norm", array([3, -4])), 5),
    (case("logsumexp", array([[1000, 1000], [-inf, -inf]]), axis=1), [1000 + LN2, -inf]),
    (case("softmax", array([0, -50]), log=True), [-math.exp(-50), -50]),
    (case("cumsum", A, exclusive=True, reverse=True), [9, 2, 0]),
    (case("cumprod", GRID, axis=0), [[1, 2, 3], [4, 10, 18]]),
    (case("sort", array([2, nan, 1, 2]), results=2), [[1, 2, 2, nan], [2, 0, 3, 1]]),
    (case("sort", array([2, nan, 1, 2]), descending=True, results=2), [[nan, 2, 2, 1], [1, 0, 3, 2]]),
    (case("top_k", array([2, 5, nan, 5]), k=3, results=2), [[nan, 5, 5], [2, 1, 3]]),
    (case("top_k", array([2, 1, nan, 1]), k=3, largest=False, results=2), [[1, 1, 2], [1, 3, 0]]),
    (case("instance_norm", array([[[1, 0], [3, 8]]]), eps=0), [[[-1, -1], [1, 1]]]),
    (case("group_norm", array([[1, 3, 8, 0]]), groups=2, eps=0), [[-1, 1, 1, -1]]),
    (case("gemm", GRID, GRID, array([1, 2]), alpha=2, beta=-1, transpose_b=True), [[27, 62], [63, 152]]),
    (case("einsum", GRID, A, equation="ij,j->i"), [13, 19]),
    (case("rotary_embedding", A, array([0]), array([1])), [-7, -7, 2]),
    (case("quantized", array([-127, 3.4, 64.6, 254, 3.2]), group=3), [-127, 3, 65, 254, 4]),
    (case("quantize", array([-300, 0.75, 1.25, 300]), 0.5, 100, to="uint8"), [0, 102, 102, 255]),
    (case("dequantize", array([0, 130, 255], "u8"), array([0.5, 2]), 128, group=2), [-64, 1, 254]),
    (case("update", A, array([8, 9]), 2, 1), [-7, 7, 8]),
    (case("scatter_elements", A, array([2, 0, 2], "i32"), array([1, 3, 5])), [3, 7, 5]),
    (case("scatter_nd", A, array([[1], [1]], "i64"), array([1, 3]), reduce="add"), [-7, 11, 2]),
    (case("size", A, axis=0), 3),
    # Seeds must give the same numbers in every release. These are the PyTorch oracle's.
    (case("random_uniform", array(7, "i64"), shape=[2]), [0.53208941, 0.52038735]),
    (case("random_normal", array(7, "i64"), shape=[2]), [-0.0033672974, -1.3335445]),
    (case("add", A, B), [-5, 5, 4]),
    (case("add", array([127], "i8"), 1), [-128]),
    (case("add", P, Q), [0, 1, 1, 1]),
    (case("sub", 1, array([2], "u8")), [255]),
    (case("mul", A, B), [-14, -14, 4]),
    (case("div", A, array([2, 0, -inf])), [-3.5, inf, 0]),
    (case("floor_div", A, B), [-4, -4, 1]),
    (case("floor_div", array([-7, 5, -128], "i8"), array([2, 0, -1], "i8")), [-4, 0, -128]),
    (case("mod", A, B), [1, -1, 0]),
    (case("mod", array([-7, 5], "i32"), array([2, 0], "i32")), [1, 0]),
    (case("pow", A, 2), [49, 49, 4]),
    (case("pow", array([-inf, -4, 4]), 0.5), [inf, nan, 2]),
    (case("pow", array([3, 2, -1, -1, 0], "i8"), array([5, -1, -3, -2, -1], "i8")), [-13, 0, -1, 1, 0]),
    (case("minimum", array([1, nan, 3]), 2), [1, nan, 2]),
    (case("maximum", 2, array([1, nan, 3])), [2, nan, 3]),
    (case("neg", A), [7, -7, -2]),
    (case("abs", array([-128, -3], "i8")), [-128, 3]),
    (case("sign", array([-3, 0, 2, nan])), [-1, 0, 1, nan]),
    (case("floor", array([-0.5, 1.5])), [-1, 1]),
    (case("ceil", array([-1.5, 1.5])), [-1, 2]),
    (case("round", array([0.5, 1.5, -2.5, 2.6])), [0, 2, -2, 3]),
    (case("round", array([2**62 + 1], "i64")), [2**62 + 1]),
    (case("exp", array([0, LN2, -inf])), [1, 2, 0]),
    (case("log", array([2, 0, -1])), [LN2, -inf, nan]),
    (case("sqrt", array([9, -1])), [3, nan]),
    (case("rsqrt", array([4, 0])), [0.5, inf]),
    (case("reciprocal", array([4, -0.0])), [0.25, -inf]),
    (case("sin", array([math.pi / 6])), [0.5]),
    (case("cos", array([math.pi / 3])), [0.5]),
    (case("tanh", array([LN2, -inf])), [0.6, -1]),
    (case("erf", array([1, -inf])), [0.8427008, -1]),
    (case("eq", array([1, 2, nan]), array([1, 3, nan])), [1, 0, 0]),
    (case("ne", array([1, 2, nan]), array([1, 3, nan])), [0, 1, 1]),
    (case("lt", A, B), [1, 0, 0]),
    (case("le", A, B), [1, 0, 1]),
    (case("gt", A, B), [0, 1, 0]),
    (case("ge", A, B), [0, 1, 1]),
    (case("isnan", array([inf, nan])), [0, 1]),
    (case("bitwise_and", array([12], "u8"), 10), [8]),
    (case("bitwise_or", array([12], "u8"), 10), [14]),
    (case("bitwise_xor", array([12], "u8"), 10), [6]),
    (case("bitwise_not", array([12], "u8")), [243]),
    (case("logical_and", P, Q), [0, 0, 0, 1]),
    (case("logical_or", P, Q), [0, 1, 1, 1]),
    (case("logical_xor", P, Q), [0, 1, 1, 0]),
    (case("logical_not", P), [1, 1, 0, 0]),
    (case("where", Q, 1, -inf), [-inf, 1, -inf, 1]),
    (case("relu", array([-1, 2, nan])), [0, 2, nan]),
    (case("leaky_relu", A), [-0.07, 7, 2]),
    (case("clamp", array([-1, 3, 9, nan]), min=0, max=6), [0, 3, 6, nan]),
    (case("sigmoid", array([LN3, -1e30, 1e30])), [0.75, 0, 1]),
    (case("silu", array([LN3, -inf, inf])), [0.75 * LN3, 0, inf]),
    (case("softplus", array([LN2, 1e30, -50])), [LN3, 1e30, 1.9287499e-22]),
    (case("hard_swish", array([-inf, -1.5, 4])), [0, -0.375, 4]),
    (case("gelu", array([1, -10, -inf, inf, nan])), [0.8413447, -7.619853e-23, 0, inf, nan]),
    (case("gelu", array([1, -1e30, 1e30]), approximate="tanh"), [0.841192, 0, 1e30]),
    (case("identity", A), [-7, 7, 2]),
    (case("cast", array([-1.9, 1.9, 300, -inf, nan]), to="i8"), [-1, 1, 127, -128, 0]),
    (case("cast", array([2.0**63, -1e30]), to="i64"), [2**63 - 1, -(2**63)]),
    (case("cast", array([-1, 300], "i32"), to="u8"), [0, 255]),
    (case("cast", array([-1, 300], "i32"), to="u8", overflow="wrap"), [255, 44]),
    (case("cast", array([2**64 - 1], "u64"), to="i64"), [2**63 - 1]),
    (case("cast", array([0, -0.0, 0.5, nan]), to="bool"), [0, 0, 1, 1]),
    (case("cast", array([257, 259]), to="bf16"), [256, 260]),
    (case("arange", start=5, stop=-1, step=-2), [5, 3, 1]),
    (case("arange", stop=1, step=0.25, dtype="f32"), [0, 0.25, 0.5, 0.75]),
    (case("reshape", GRID, shape=[-1, 2]), [[1, 2], [3, 4], [5, 6]]),
    (case("transpose", GRID), [[1, 4], [2, 5], [3, 6]]),
    (case("broadcast", A, shape=[2, 3]), [[-7, 7, 2], [-7, 7, 2]]),
    (case("concat", A, B, axis=-1), [-7, 7, 2, 2, -2, 2]),
    (case("split", GRID, parts=3, results=3), [[[1], [4]], [[2], [5]], [[3], [6]]]),
    (case("slice", GRID, starts=[9], ends=[None], axes=[-1], steps=[-2]), [[3, 1], [6, 4]]),
    (case("pad", A, pads=[[1, 2]], value=9), [9, -7, 7, 2, 9, 9]),
    (case("pad", A, pads=[[1, 2]], mode="edge"), [-7, -7, 7, 2, 2, 2]),
    (case("pad", A, pads=[[1, 3]], mode="reflect"), [7, -7, 7, 2, 7, -7, 7]),
    (case("gather", GRID, array([-1, 0], "i8"), axis=1), [[3, 1], [6, 4]]),
    (case("sum", GRID, axis=1, keepdims=True), [[6], [15]]),
    (case("sum", array([200, 100], "u8")), 300),
    (case("sum", array([2**31 - 1, 1], "i32")), -(2**31)),
    (case("prod", array([300, -300], "i16")), -90000),
    (case("l1_norm", array([-128, 127], "i8")), 255),
    (case("sum_square", array([65535, 2], "u16")), 65535**2 + 4),
    (case("cumsum", array([200, 100, 255], "u8")), [200, 300, 555]),
    (case("cumprod", array([-128, 2, 100], "i8"), exclusive=True), [1, -128, -256]),
    (case("sum", P), 2),
    (case("mean", GRID, axis=0), [2.5, 3.5, 4.5]),
    (case("mean", array([])), nan),
    (case("prod", GRID), 720),
    (case("max", array([[1, nan], [1, 2]]), axis=1), [nan, 2]),
    (case("min", GRID, axis=[0, 1]), 1),
    (case("argmax", array([[1, 3, 3], [9, nan, nan]]), axis=1), [1, 1]),
    (case("argmin", array([[4, 2], [1, 1]])), 2),
    (case("softmax", array([[0, LN3, -inf], [-inf] * 3])), [[0.25, 0.75, 0], [nan] * 3]),
    (case("softmax", array([0, LN3]), beta=-2, log=True), [math.log(0.9), math.log(0.1)]),
    (case("softmax", array([1e308, -1e308], "f64"), beta=5), [1, 0]),
    (case("layer_norm", array([1, 7]), array([2, 4]), array([10, 20]), eps=16), [8.8, 22.4]),
    (case("layer_norm", array([[1e308, -1e308], [1e308, 1e308]], "f64")), [[1, -1], [0, 0]]),
    (case("rms_norm", array([1, 7]), array([5, 10]), eps=0), [1, 14]),
    (
        case("batch_norm", GRID, *array([[2, 6], [0, 1], [1, 4], [3, 8]]), axis=0, eps=1),
        [[0, 1, 2], [1, 3, 5]],
    ),
    (case("matmul", GRID, GRID, transpose_b=True), [[14, 32], [32, 77]]),
    (case("matmul", GRID, array([1, -1]), transpose_a=True), [-3, -3, -3]),
    (case("linear", A, GRID, array([100, 200])), [113, 219]),
    (
        case("gather_linear", array([1, 2]), array([[[1, 0]], [[3, 4]]]), array([1, 0, -1], "i32")),
        [[11], [1], [11]],
    ),
]

KNOWN_PIXELS = [
    (case("depth_to_space", array(range(8)).reshape(1, 1, 2, 4), block=2), [0, 1, 4, 5, 2, 3, 6, 7]),
    (
        case("space_to_depth", array(range(8)).reshape(1, 2, 2, 2), block=2, mode="crd"),
        [0, 2, 4, 6, 1, 3, 5, 7],
    ),
    *(
        (case(name.format(rank), *(x.reshape(*[1] * rank, -1, 1) for x in inputs), **attributes), wanted)
        for rank in (1, 2, 3)
        for name, inputs, attributes, wanted in [
            ("conv{}d", (LINE, B), {}, [20, 40]),
            ("conv_transpose{}d", (A, B), {"stride": 2}, [-14, 14, 0, -14, 18, -4, 4]),
            (
                "max_pool{}d",
                (LINE,),
                {"kernel": [1] * (rank - 1) + [2], "dilation": 2, "stride": 1},
                [20, 30],
            ),
            (
                "avg_pool{}d",
                (LINE,),
                {"kernel": [1] * (rank - 1) + [2], "dilation": 2, "stride": 1},
                [10, 20],
            ),
        ]
    ),
    (case("conv2d", IMAGE, array([1, 0, 0, 10]).reshape(1, 2, 2, 1), array([100])), [151, 162, 184, 195]),
    (case("conv2d", IMAGE, np.ones((1, 2, 2, 1), "f4"), stride=2, padding="same"), [12, 9, 15, 9]),
    (case("conv2d", IMAGE, np.ones((1, 2, 2, 1), "f4"), dilation=2, padding=[1, 0, 0, 0]), [10, 20]),
    (case("max_pool2d", -IMAGE, kernel=2, padding=1), [-1, -2, -4, -5]),
    (case("max_pool2d", IMAGE, kernel=2, ceil_mode=True), [5, 6, 8, 9]),
    (case("avg_pool2d", IMAGE, kernel=2, padding=1), [1, 2.5, 5.5, 7]),
    (case("avg_pool2d", IMAGE, kernel=2, padding=1, count_padding=True), [0.25, 1.25, 2.75, 7]),
    (case("resize", LINE, size=[1, 2]), [0, 20]),
    (case("resize", LINE, size=[1, 2], rounding="round_prefer_ceil"), [10, 30]),
    (case("resize", LINE, size=[1, 3], coordinates="asymmetric", rounding="ceil"), [0, 20, 30]),
    (case("resize", LINE, size=[1, 8], mode="bilinear"), [0, 2.5, 7.5, 12.5, 17.5, 22.5, 27.5, 30]),
    (case("resize", LINE, size=[1, 3], mode="bilinear", coordinates="align_corners"), [0, 15, 30]),
    (case("attention", BLANK, BLANK, VALUES, causal=True), [3, 4.5, 7]),
    (case("attention", BLANK, BLANK, VALUES, causal=True, window=2), [3, 4.5, 9]),
    (case("attention", BLANK[:, :, :2], BLANK, VALUES, causal="end"), [4.5, 7]),
    (case("attention", BLANK, BLANK, VALUES, array([[1, 0, 1], [0] * 3, [0, 1, 0]], "bool")), [7.5, 0, 6]),
    (case("attention", BLANK[:, :, :1], BLANK, VALUES, array([LN2, 0, -inf])), [4]),
    (
        case(
            "attention_backward",
            *(ONE, 0 * VALUES, VALUES, 7 * ONE, LN3 * ONE[0], 3 * ONE),
            results=3,
        ),
        [0, -4, -1, 5, 1, 1, 1],
    ),
    (case("batch_norm_training", array([[1, 0], [3, 8]]), eps=0, results=3), [-1, -1, 1, 1, 2, 4, 1, 16]),
    (case("conv_weight_gradient", IMAGE, np.ones((1, 2, 2, 1), "f4"), kernel=2), [12, 16, 24, 28]),
    (case("argmax_pool", LINE, LINE[:, :, 1::2], kernel=[1, 2]), [1, 1]),
    (case("unpool", LINE[:, :, 1:3], kernel=[1, 2], size=[1, 4]), [5, 5, 10, 10]),
    (case("resize_gradient", LINE, size=[1, 2]), [10, 50]),
]


def result_of(known):
    return reference_of(known.operator, *known.inputs, results=known.results, **known.attributes)


@pytest.mark.parametrize(("known", "wanted"), KNOWN, ids=[known.operator for known, _ in KNOWN])
def test_values(known, wanted):
    got = np.asarray(result_of(known))
    if got.dtype.kind in "iub":
        assert got.tolist() == wanted
    else:
        np.testing.assert_allclose(got.astype(float), np.array(wanted, float), rtol=1e-6, strict=True)


@pytest.mark.parametrize(("known", "wanted"), KNOWN_PIXELS, ids=[known.operator for known, _ in KNOWN_PIXELS])
def test_values_in_row_major_order(known, wanted):
    np.testing.assert_allclose(np.concatenate(result_of(known), axis=None), wanted, rtol=1e-6)


def test_every_operator_has_a_known_value():
    assert {known.operator for known, _ in KNOWN + KNOWN_PIXELS} == set(OPERATORS) - {"grad"}
