"""Cases for every operator, in groups that each make one spec."""

import zlib
from dataclasses import dataclass, field
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np
from numpy import inf, nan

from dynfuse.ir.dtypes import DType
from dynfuse.ops import OPERATORS
from dynfuse.ops.elementwise import Elementwise

#: Two units in the last place for the storage types; for the others, what sums and library functions need.
TOLERANCES = {DType.F16: 2**-9, DType.BF16: 2**-6, DType.F32: 1e-5, DType.F64: 1e-12}

#: `floor` values: equal to the bit, equal but for the sign of zero, and close however small.
BITWISE, EQUAL, RELATIVE = "bitwise", "equal", 0.0


@dataclass
class Case:
    operator: str
    inputs: tuple
    #: BITWISE, EQUAL, or the magnitude below which an error counts as absolute.
    floor: str | float
    attributes: dict = field(default_factory=dict)
    results: int = 1

    def __str__(self):
        inputs = [f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else str(x) for x in self.inputs]
        return f"{self.operator}({', '.join(inputs)}) {self.attributes}"

    def check(self, got, wanted):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), self
        dtype = DType(wanted.dtype.name)
        if dtype.is_float:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        if dtype.is_float and self.floor not in (BITWISE, EQUAL):
            rtol = TOLERANCES[dtype]
            # Devices may flush the subnormals of f32; those of f16 are spaced evenly.
            tiny = float(ml_dtypes.finfo(dtype.numpy).tiny) * (rtol if dtype is DType.F16 else 4)
            np.testing.assert_allclose(got, wanted, rtol, rtol * self.floor + tiny, err_msg=str(self))
            return
        np.testing.assert_array_equal(got, wanted, err_msg=str(self))
        if dtype.is_float and self.floor == BITWISE:
            np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]), str(self))


def case(operator, *inputs, floor=BITWISE, results=1, **attributes):
    return Case(operator, inputs, floor, attributes, results)


def array(values, dtype="f32"):
    with np.errstate(over="ignore"):
        return np.array(values, np.float64 if DType(dtype).is_float else object).astype(DType(dtype).numpy)


@cache
def sample(*shape, dtype="f32", seed=0):
    """Normal floats, integers over their whole range, or flags."""
    random, dtype = np.random.RandomState(zlib.crc32(repr((shape, seed)).encode())), DType(dtype)
    if dtype.is_float:
        return np.asarray(random.standard_normal(shape)).astype(dtype.numpy)
    return random.randint(int(dtype.lowest), int(dtype.highest) + 1, shape, dtype.numpy)


@cache
def special_values(dtype):
    if dtype.is_float:
        magnitudes = [0.0, 1e-3, 0.1, 0.5, 1, 1.5, 2.5, 3, 7.25, 20, 100, 300, 70000, 2.0**31, 1e30, inf]
        return array([*magnitudes, *np.negative(magnitudes), nan], dtype)
    candidates = [0, 1, -1, 2, -2, 3, 7, -7, 100, 200, 70000, -70000, 2**40, dtype.lowest, dtype.highest]
    return array([value for value in candidates if dtype.lowest <= value <= dtype.highest], dtype)


_ELEMENTWISE_FLOORS = {
    **dict.fromkeys(["minimum", "maximum", "relu", "clamp"], EQUAL),
    **dict.fromkeys(
        ["floor_div", "mod", "pow", "exp", "log", "rsqrt", "sin", "cos", "tanh", "erf"], RELATIVE
    ),
    **dict.fromkeys(["sigmoid", "silu", "softplus", "hard_swish", "leaky_relu"], RELATIVE),
    **dict.fromkeys(["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"], RELATIVE),
    **dict.fromkeys(["expm1", "log1p", "prelu", "elu", "selu", "celu", "softsign", "mish"], RELATIVE),
    **dict.fromkeys(["log2", "log10", "atan2"], RELATIVE),
    "gelu": 1e-6,
    "gelu_backward": 1e-3,
    "hard_sigmoid": 1,
}


def _elementwise(dtype):
    """Each operator that takes `dtype`, on every special value or pair of them."""
    b = special_values(dtype)
    a, flags = b[:, None], sample(len(b), len(b), dtype="bool")
    variants = {
        "cast": [],
        "clamp": [{"min": 1, "max": 6}, {"max": 2}, {"min": 3, "max": 1}],
        "gelu": [{}, {"approximate": "tanh"}],
        "gelu_backward": [{}, {"approximate": "tanh"}],
        "leaky_relu": [{}, {"alpha": 2}, {"alpha": -1}],
        "celu": [{"alpha": 2}],
    }
    for name, operator in OPERATORS.items():
        if issubclass(operator, Elementwise) and dtype in operator.accepts.members:
            for attributes in variants.get(name, [{}]):
                inputs = (flags, a, b)[-len(operator.operands) :]
                if name == "gelu_backward":  # A large factor would magnify the slope's floor.
                    inputs = (array([[1], [-2.5], [0], [nan]], dtype), b)
                yield case(name, *inputs, floor=_ELEMENTWISE_FLOORS.get(name, BITWISE), **attributes)
    for to in DType:
        yield case("cast", b, to=to.value)
        if dtype.is_integer and to.is_integer:
            yield case("cast", b, to=to.value, overflow="wrap")
    if dtype is not DType.BOOL:
        for exponent in [0, 1, 2, 3, 4, 5, *([-1, 0.5, -0.5] if dtype.is_float else [])]:
            yield case("pow", b, exponent, floor=RELATIVE)
        yield case("sub", 3, b)
        yield case("mul", b, 1e-9 if dtype.is_float else dtype.highest)


def _sources():
    yield case("arange", stop=7)
    yield case("arange", start=200, stop=3, step=-7, dtype="u8")
    yield case("arange", start=-5, stop=5.5, step=5, dtype="i32")
    yield case("arange", start=2**64 - 3, stop=2**64, dtype="u64")
    yield case("arange", start=-1, stop=2, step=0.3, dtype="f32", floor=1)
    yield case("arange", stop=3000, step=7, dtype="f16")
    yield case("arange", stop=0)
    yield case("identity", 2.5)
    yield case("size", sample(2, 0, 3), axis=-1)
    yield case("cast", 2**53 + 1, to="i64")
    yield case("cast", 2**64 - 1, to="f32")
    yield case("cast", 0.1, to="f64")
    yield case("where", sample(5, dtype="bool"), 0, -inf)
    yield case("full", 0.1, shape=[2, 3])
    yield case("full", 2**53 + 1, shape=[2], dtype="i64")
    yield case("full", sample(dtype="f16"), shape=[3, 2], dtype="f64")
    yield case("one_hot", array([[0, 4], [2, 2]], "u8"), num_classes=5)
    yield case("one_hot", array([299, 0, 7], "i64"), num_classes=300, dtype="f16")
    yield case("one_hot", 1, num_classes=2, dtype="bool")
    yield case("add", sample(), sample(seed=1))
    yield case("add", sample(3, 0), sample(3, 1))


def _views(dtype):
    x, row = sample(3, 5, 7, dtype=dtype), special_values(DType(dtype))
    yield case("reshape", x, shape=[7, -1, 3])
    yield case("transpose", x, perm=[1, -1, 0])
    yield case("broadcast", sample(5, 1, dtype=dtype), shape=[3, 5, 7])
    yield case("concat", x, sample(3, 0, 7, dtype=dtype), sample(3, 2, 7, dtype=dtype), x, axis=1)
    yield case("split", x, sizes=[2, 0, 5], results=3)
    yield case("slice", x, starts=[-2, 1], ends=[None, 99], axes=[2, 1], steps=[-2, 3])
    yield case("pad", row, pads=[[2, 3]], value=1)
    yield case("gather", x, array([[6, -7], [-1, 2]], "i32"), axis=-1)
    yield case("gather_elements", x, array([[[4, -5, 0]], [[1, 2, -1]]], "i64"), axis=1)
    yield case("gather_nd", x, array([[2, -1], [0, 3]], "i32"))
    values = sample(3, 2, 7, dtype=dtype, seed=1)
    yield case("update", x, values, 3, axis=1)
    yield case("update", x, values, array([4, 0, 5], "u8"), array([1, 2, 0], "i64"), axis=-2)
    yield case("update", row, np.concatenate([row, row]), array(1, "i32"), 1)
    yield case("tile", x, repeats=[2, 1, 3])
    yield case("stack", x, sample(3, 5, 7, dtype=dtype, seed=1), x, axis=-2)
    yield case("squeeze", sample(1, 3, 1, 2, dtype=dtype), axis=[-2, 1])
    yield case("roll", x, shift=[2, -9], axis=[0, -1])
    yield case("trilu", x, k=1)
    yield case("depth_to_space", sample(2, 3, 5, 12, dtype=dtype), block=2)


def _view_corners():
    x = sample(3, 5, 7)
    yield case("reshape", sample(1, 1), shape=[])
    yield case("reshape", sample(0, 3), shape=[3, 0, 2])
    yield case("transpose", x)
    yield case("broadcast", 2.5, shape=[3])
    yield case("concat", x, axis=0)
    yield case("split", x, parts=3, axis=0, results=3)
    yield case("slice", x, starts=[2], ends=[1])
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield case("pad", x, pads=[[0, 1], [4, 0], [2, 6]], mode=mode, value=-inf)
        yield case("pad", sample(1, 3), pads=[[1, 2], [7, 9]], mode=mode)
    yield case("pad", sample(0, 2), pads=[[1, 1], [0, 0]], value=nan)
    yield case("gather", x, -1)
    yield case("gather", sample(300, 3), array([-128, 127, -1], "i8"))
    yield case("gather", x, array([4, 0], "u64"), axis=1)
    yield case("gather", sample(1, 4), array([0, -1], "i64"))
    yield case("gather_nd", x, array([[[4]], [[-1]], [[0]]], "i64"), batch_dims=1)
    yield case("stack", sample(), 2.5)
    yield case("stack", x, axis=3)
    yield case("squeeze", sample(1, 3, 1, 0))
    yield case("roll", x, shift=11)
    yield case("roll", x, shift=[1, 3], axis=[1, -2])
    yield case("roll", sample(3, 0), shift=1, axis=1)
    yield case("trilu", x, k=-2, upper=False)
    for mode, layout in [("crd", "nchw"), ("crd", "nhwc"), ("dcr", "nchw")]:
        yield case("depth_to_space", sample(1, 18, 2, 9), block=3, mode=mode, layout=layout)
        yield case("space_to_depth", sample(2, 4, 6, 2), block=2, mode=mode, layout=layout)


def _indices(shape, extent, dtype="i32"):
    """Anywhere in an axis, counted from either end."""
    return (sample(*shape, dtype="u32") % (2 * extent)).astype(DType(dtype).numpy) - np.int8(extent)


def _scatters(dtype):
    x = sample(3, 5, 7, dtype=dtype)
    few, many = _indices((2, 3, 7), 5), _indices((3, 20, 6), 5, "i8")
    rows = np.stack([_indices((2, 11), 3, "i64"), _indices((11, 2), 5, "i64").T], axis=-1)
    yield case("scatter_elements", x, few, sample(2, 3, 7, dtype=dtype), axis=1, reduce="max")
    yield case("scatter_elements", x, many, sample(3, 20, 6, dtype=dtype), axis=-2)
    yield case("scatter_nd", x, rows, sample(2, 11, 7, dtype=dtype), reduce="add", floor=3)


def _scatter_corners():
    x, specials = sample(3, 5), special_values(DType.F32)
    for reduce in ("none", "mul", "min"):
        yield case(
            "scatter_elements", sample(24), _indices((33,), 24), specials, reduce=reduce, floor=RELATIVE
        )
    yield case("scatter_elements", array([0] * 10, "i32"), _indices((300,), 10), 1, reduce="add")
    yield case("scatter_elements", sample(1), _indices((9,), 1), sample(9))
    yield case("scatter_elements", x, array([[4, 0, 4]], "u64"), -inf, axis=1)
    yield case("scatter_elements", x, sample(0, 5, dtype="i32"), 1)
    yield case("scatter_nd", x, array([2, -1], "i32"), 7)
    yield case("scatter_nd", x, array([[1], [-2], [0]], "i8"), sample(3, 1), reduce="mul", floor=RELATIVE)
    yield case("scatter_nd", x, sample(2, 0, dtype="i64"), sample(2, 3, 5), reduce="add", floor=1)
    yield case("scatter_nd", x, sample(0, 1, dtype="i64"), sample(5))
    yield case("scatter_nd", sample(3, 0), array([[1]], "i64"), 1)


def _random_numbers():
    for counter in (array(-5, "i8"), array([2**63 + 9], "u64"), 3):
        yield case("random_uniform", counter, shape=[3, 37])
    yield case("random_uniform", 0, shape=[])
    yield case("random_uniform", array([4, -(2**40), 4], "i64"), shape=[3, 2, 37])
    yield case("random_normal", array(2**40, "i64"), shape=[1000], floor=1)
    yield case("random_normal", 1, shape=[2, 0])
    yield case("dropout", sample(3, 37), array([7], "i32"), floor=EQUAL)
    yield case("dropout", sample(3, 37, dtype="bf16"), 3, rate=0.1, floor=RELATIVE)
    for rate in (0, 1):
        yield case("dropout", special_values(DType.F32), 3, rate=rate, floor=EQUAL)


def _reductions(dtype):
    x = sample(3, 37, 5, dtype=dtype)
    yield case("sum", x, axis=1, floor=5)
    yield case("prod", x, axis=-1, keepdims=True, floor=RELATIVE)
    yield case("max", x, axis=[2, 0])
    yield case("min", x)
    yield case("argmax", x, axis=1, keepdims=True)
    yield case("argmin", x)
    sparse = np.where(sample(3, 37, 5) > 0, x, np.zeros_like(x))
    yield case("any", sparse, axis=0)
    yield case("all", sparse, axis=[-1], keepdims=True)
    if DType(dtype).is_float:
        yield case("mean", x, axis=[1, 2], floor=1)
        yield case("var", x, axis=1, keepdims=True, correction=0, floor=RELATIVE)
        yield case("std", x, axis=[0, 2], floor=RELATIVE)
        yield case("l2_norm", x, axis=1, floor=RELATIVE)
        yield case("logsumexp", x, axis=[0, 2], floor=1)
    if dtype != "bool":
        yield case("l1_norm", x, axis=1, floor=RELATIVE)
        yield case("sum_square", x, axis=0, keepdims=True, floor=RELATIVE)
        yield case("cumsum", x, axis=1, floor=5)
        yield case("top_k", x, k=4, axis=1, results=2)
        yield case("sort", x, axis=1, results=2)


def _reduction_corners():
    rows = array([[1, nan, 3, nan], [-inf] * 4, [2, inf, inf, -inf], [5, -1, 5, -1]])
    for name in ("sum", "mean", "prod", "max", "min", "argmax", "argmin"):
        yield case(name, rows, axis=-1)
    for name in ("sum", "mean", "prod"):
        yield case(name, sample(3, 0), axis=1)
    for name in ("any", "all"):
        yield case(name, array([[0, nan], [0, -0.0], [inf, nan]]), axis=1, keepdims=True)
        yield case(name, sample(3, 0), axis=1)
    yield case("var", rows, axis=-1, floor=RELATIVE)
    yield case("var", sample(3, 1), axis=1)
    yield case("var", sample(2, 333) + np.float32(1e6), axis=1, floor=RELATIVE)
    yield case("std", array([[0.1] * 7, range(7)]), axis=1, keepdims=True, correction=0.5, floor=RELATIVE)
    yield case("max", sample(0, 3), axis=1)
    yield case("sum", sample())
    yield case("sum", sample(3, 5), axis=[])
    yield case("argmax", sample(4, 1), axis=1)
    yield case("sum", array([1] * 5000, "f16"))
    yield case("logsumexp", rows, axis=-1, floor=1)
    yield case("logsumexp", sample(3, 0), axis=1)


def _scans_and_selection():
    rows = array([[1, nan, 3, nan], [-inf] * 4, [2, inf, inf, -inf], [5, -1, 5, -1]])
    yield case("cumsum", rows, floor=EQUAL)
    yield case("cumsum", sample(2, 1100, dtype="i32"), exclusive=True, reverse=True)
    yield case("cumsum", sample(3, 1), exclusive=True)
    yield case("cumsum", sample(3, 0))
    yield case("cumprod", sample(35, 3), axis=0, exclusive=True, floor=RELATIVE)
    for largest in (True, False):
        yield case("top_k", rows, k=3, largest=largest, results=2)
        yield case("sort", rows, descending=largest, results=2)
    yield case("sort", sample(3, 0), results=2)
    yield case("sort", sample(0, 3), results=2)
    yield case("sort", sample(3, 1), results=2)
    yield case("top_k", rows, k=0, results=2)
    yield case("top_k", sample(3, 1), k=1, results=2)
    yield case("top_k", sample(2, 2051, dtype="i8"), k=9, results=2)
    yield case("top_k", sample(300, 2, dtype="i8"), k=290, axis=0, largest=False, results=2)


def _normalization(dtype):
    x, scale, bias = sample(3, 5, 37, dtype=dtype), sample(37, dtype=dtype), sample(37, dtype=dtype, seed=1)
    yield case("softmax", x, floor=RELATIVE)
    yield case("softmax", x, axis=1, beta=-2, log=True, floor=1)
    yield case("layer_norm", x, scale, bias, floor=1)
    yield case("rms_norm", x, scale, axis=1, floor=RELATIVE)
    yield case("batch_norm", x, scale, bias, scale, abs(bias), floor=5)
    yield case("batch_norm_training", x, scale, sample(len(bias)), results=3, floor=5)
    yield case("batch_norm_training", sample(4, 3, 5, dtype=dtype), axis=1, eps=0.1, results=3, floor=5)
    labels = array([[0, 36, 5], [7, 7, 20]], "i64")
    yield case("cross_entropy", sample(2, 3, 37, dtype=dtype), labels, floor=1)
    yield case("cross_entropy", sample(3, 5, dtype=dtype), array([4, -100, 0], "i8"), ignore=-100, floor=1)
    yield case("instance_norm", x, scale, bias, floor=1)
    yield case("group_norm", sample(2, 6, 3, 5, dtype=dtype), scale[:6], groups=2, axis=1, floor=1)
    top = float(ml_dtypes.finfo(DType(dtype).numpy).max)
    extremes = [[top, -top, top / 2], [top] * 3, [top / 1e3, 0, 1], [0, 0, 0], [1, -inf, 2], [nan, 1, 2]]
    rows = array([*extremes, [-inf] * 3, [inf, 0, 1], [50000.1] * 3, [1e-3, 2e-3, 0]], dtype)
    yield case("softmax", rows, beta=3, floor=RELATIVE)
    yield case("softmax", rows, beta=0.25, log=True, floor=1)
    yield case("layer_norm", rows, floor=1)
    yield case("rms_norm", rows, floor=1e-6)


def _normalization_corners():
    yield case("softmax", sample(4, 1))
    yield case("softmax", sample(3, 0))
    yield case("softmax", array([3e38, -3e38, 0]), beta=1e-37, floor=1e-3)
    yield case("softmax", sample(2, 9), beta=0, floor=RELATIVE)
    yield case("layer_norm", sample(3, 0))
    for name in ("layer_norm", "instance_norm"):
        yield case(name, sample(2, 3, 7), None, sample(7), floor=1)
    yield case("layer_norm", sample(3, 5, 7), sample(5, 7), axis=1, eps=0.5, floor=1)
    yield case("layer_norm", sample(3, 333) + np.float32(1e6), floor=1)
    yield case("layer_norm", sample(3, 7) * np.float32(1e-30), eps=0, floor=1)
    yield case(
        "batch_norm", sample(2, 3, 5), *[abs(sample(3, seed=seed)) for seed in range(4)], axis=1, floor=5
    )


def _products(dtype):
    x = sample(2, 9, 37, dtype=dtype)
    yield case("matmul", x, sample(3, 1, 37, 11, dtype=dtype), floor=5)
    yield case("linear", x, sample(19, 37, dtype=dtype), sample(19, dtype=dtype), floor=5)
    yield case("linear", x[..., :1], sample(19, 1, dtype=dtype), sample(19, dtype=dtype), floor=5)
    yield case("einsum", x, sample(2, 37, 3, 5, dtype=dtype), equation="bij,bjkl->lbik", floor=5)
    if DType(dtype).is_float:
        operands = (sample(*shape, dtype=dtype) for shape in [(37, 9), (37, 5), (9, 1)])
        yield case("gemm", *operands, alpha=0.5, beta=-2, transpose_a=True, floor=5)
        chosen = array([[2, -1], [0, 2]], "i32")
        yield case("gather_linear", x[:, :1], sample(3, 19, 37, dtype=dtype), chosen, floor=5)


def _product_corners():
    for transpose_a, transpose_b in product([False, True], repeat=2):
        a = sample(3, 7, 5) if transpose_a else sample(3, 5, 7)
        b = sample(1, 2, 7) if transpose_b else sample(1, 7, 2)
        yield case("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b, floor=3)
    for a, b in [
        ((7,), (7,)),
        ((7,), (3, 7, 2)),
        ((3, 5, 7), (7,)),
        ((5, 7), (1, 1, 7, 2)),
        ((5, 1), (1, 3)),
        ((2, 1, 5, 1), (3, 1, 4)),
        ((1,), (3, 1, 4)),
        ((3, 5, 1), (1,)),
        ((1,), (1,)),
    ]:
        yield case("matmul", sample(*a), sample(*b, seed=1), floor=3)
    yield case("matmul", sample(2, 1, 5), sample(3, 1, seed=1), transpose_a=True, transpose_b=True)
    yield case("matmul", sample(2, 0), sample(0, 3))
    yield case("matmul", sample(0, 2, 3), sample(3, 4))
    yield case("matmul", array([[inf, 1], [nan, 1], [2, 3]]), array([[1, 0, -1], [1, 1, 1]]))
    for equation, shapes in {
        "...ii": [(2, 3, 3)],
        "i,j": [(3,), (5,)],
        "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
        "ab, bcx, cd -> da": [(2, 3), (3, 4, 2), (4, 5)],
        "i,i->": [(7,), (1,)],
    }.items():
        yield case("einsum", *(sample(*shape) for shape in shapes), equation=equation, floor=5)
    yield case("linear", sample(7), sample(3, 7), floor=3)
    yield case("linear", sample(2, 0), sample(3, 0), sample(3))
    yield case("gather_linear", sample(20, 7), sample(4, 3, 7), np.arange(20) ** 2 % 4, floor=3)
    yield case("gather_linear", sample(0), sample(4, 3, 0), np.arange(2))


def _quantization(dtype):
    w, highest = sample(3, 5, 21, dtype=dtype), float(ml_dtypes.finfo(DType(dtype).numpy).max)
    corners = array([[0, 0, 0], [1, nan, 2], [-inf, 1, 0], [1e-38, -1e-35, 0], [highest, -highest, 1]], dtype)
    for bits in (4, 8):
        yield case("quantized", w, bits=bits, group=8, floor=EQUAL)
        yield case("quantized", corners, bits=bits, floor=EQUAL)
    if dtype == "bf16":
        importance = array([nan, inf, -1, *np.exp(sample(18) * 3)])
        yield case("quantized", w, importance, bits=4, group=8, offsets=True, floor=EQUAL)
    elif dtype != "f64":
        yield case("quantized", corners, bits=8 if dtype == "f32" else 4, offsets=True, floor=EQUAL)
    yield case("quantized", w, bits=16)
    q, scales = sample(3, 5, 4, dtype="u8"), sample(3, 2, 4, dtype=dtype)
    yield case("dequantize", q, scales, sample(3, 2, 4, dtype="u8"), axis=1, group=3, floor=RELATIVE)
    offsets = sample(3, 2, 4, dtype=dtype, seed=1)
    yield case("dequantize", q, scales, None, offsets, axis=1, group=3, format="int4", floor=1)
    yield case(
        "dequantize", q, scales, 128, offsets, axis=1, group=3, to="f32" if dtype != "f64" else dtype, floor=1
    )
    for packing in ("int4", "e4m3", "e5m2"):
        every = array(range(256), "u8").reshape(4, 64)
        yield case(
            "dequantize", every, sample(4, 2, dtype=dtype), 1, group=32, format=packing, floor=RELATIVE
        )
    yield case("dequantize", sample(4, 3, dtype="i8"), sample(4, dtype=dtype), 2.5, axis=0, floor=RELATIVE)
    wide = array([2**30 + 1, 2**30 - 7], "i32")
    yield case("dequantize", wide, sample(1, dtype=dtype), array(2**30, "i32"), floor=RELATIVE)
    yield from _quantize(dtype)


def _quantize(dtype):
    x, corners = sample(3, 5, 4, dtype=dtype), [nan, inf, -inf, 0, -0.0, 1e-30, 6e4, -6e4]
    ties = array([*corners, *np.arange(-300, 300) * 1.5], dtype)
    yield case("quantize", ties, 3)
    yield case("quantize", ties, 3, 7, to="u8")
    yield case("quantize", x, array([0.01, -0.02, 0, inf, 1e-30], "f32"), sample(5, dtype="i8"), axis=1)
    if dtype == "f32":
        yield case("quantize", x, sample(3, 2, 4, dtype="f16"), 300, axis=1, group=3, to="u8")
        for to, own in {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}.items():
            every = np.arange(128, dtype=np.uint8).view(own).astype(np.float32)
            between = (every[1:] + every[:-1]) / 2
            near = [np.nextafter(between, np.float32(side)) for side in (0, inf)]
            yield case("quantize", array([*corners, *every, *-between, *near[0], *near[1]]), 1, to=to)


def _attention(dtype):
    q, k, v = (sample(*shape, dtype=dtype) for shape in [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)])
    yield case("attention", q, k, v, floor=1)
    yield case("attention", q, k, v, sample(2, 1, 5, 7, dtype="bool"), causal="start", scale=0.5, floor=1)
    yield case("attention", q, k, v, causal="start", logsumexp=True, results=2, floor=1)
    # Neither the unseen keys nor a value that only later queries see may reach a result.
    cache = np.where(np.arange(7)[:, None] < 6, v, nan).astype(v.dtype)
    cache[0, 0, 3, 1], cache[1, 1, 2, 0] = inf, nan
    yield case("attention", q, k, cache, None, array([1, -2], "i64"), causal=True, floor=1)
    yield case("attention", q[:, :, :1], k, cache, sample(7, dtype="bool"), 1, floor=1)
    for pairs, interleaved in [(4, False), (3, True), (3, False)]:
        cos, sin = (sample(5, pairs, dtype=dtype, seed=seed) for seed in range(2))
        yield case("rotary_embedding", q, cos, sin, interleaved=interleaved, floor=3)


def _backward_case(q, k, v, *optional, **attributes):
    """With a log-sum-exp that keeps the weights small, and is -inf for queries that see no key."""
    y, dy = (sample(*q.shape[:3], v.shape[3], dtype=q.dtype.name, seed=seed) for seed in (1, 2))
    lse = abs(sample(*q.shape[:3])) + 2
    if attributes.get("causal") == "end":
        lse[..., : q.shape[2] - k.shape[2]] = -inf
    return case("attention_backward", q, k, v, y, lse, dy, *optional, floor=3, results=3, **attributes)


def _attention_corners():
    q, k, v = sample(2, 2, 7, 3), sample(1, 1, 5, 3), sample(1, 1, 5, 4)
    additive = np.where(np.tri(7, 5, -2), sample(7, 5), -inf).astype(np.float16)
    yield case("attention", q, k, v, causal="end", floor=1)
    yield case("attention", q, q, q, causal=True, scale=-1, floor=1)
    yield case("attention", q, k, v, additive, floor=1)
    yield case("attention", q, k, v, additive, array([2**40, -(2**40)], "i64"), floor=1)
    yield case("attention", q, q, q, causal=True, window=3, floor=1)
    yield case("attention", q, k, v, additive, array([-1, 6], "i64"), window=4, floor=1)
    yield case("attention", q, k, sample(1, 1, 5, 259), causal="end", window=2, floor=1)
    yield case("attention", q, k, sample(1, 1, 5, 259), None, 1, window=1, floor=1)
    yield case("attention", q, sample(2, 2, 1, 3), sample(2, 2, 1, 4), floor=1)
    yield case("attention", q, sample(2, 2, 0, 3), sample(2, 2, 0, 4))
    yield case("attention", q, k, sample(1, 1, 5, 259), additive, causal="end", floor=1)
    for values in (v, sample(1, 1, 5, 259)):
        yield case("attention", q, k, values, additive, logsumexp=True, results=2, floor=1)
    yield case("attention", q, sample(2, 2, 0, 3), sample(2, 2, 0, 4), logsumexp=True, results=2)
    yield _backward_case(q, k, v, additive, None, sample(2, 2, 7), causal="end", scale=-0.5)
    yield _backward_case(q, k, v, sample(2, 1, 1, 5, dtype="bool"), array([1, -4], "i64"))
    yield _backward_case(q, k, sample(1, 1, 5, 259) / 8, additive, 1)
    yield _backward_case(q, k, v, causal="end", window=2)
    yield _backward_case(q, k, v, None, array([1, -4], "i64"), window=3)
    yield _backward_case(q, sample(2, 2, 0, 3), sample(2, 2, 0, 4))


def _images(dtype):
    x = sample(2, 9, 7, 6, dtype=dtype)
    w, bias = sample(10, 3, 2, 6, dtype=dtype), sample(10, dtype=dtype)
    yield case("conv2d", x, w, bias, stride=[2, 1], padding=1, floor=5)
    yield case("conv2d", x, sample(6, 3, 3, 1, dtype=dtype), groups=6, padding="same", floor=3)
    yield case("max_pool2d", x, kernel=3, stride=2, padding=1)
    yield case("resize", x, size=[4, 11])
    yield case("conv_transpose2d", x, sample(6, 3, 2, 10, dtype=dtype), bias, stride=2, padding=1, floor=5)
    if DType(dtype).is_float:
        yield case("avg_pool2d", x, kernel=[3, 2], padding=1, floor=1)
        yield case("resize", x, size=[4, 11], mode="bilinear", floor=1)
        g, taps = sample(2, 5, 4, 6, dtype=dtype), sample(2, 5, 4, 6, dtype="u8") % 9
        yield case("conv_weight_gradient", x, g, kernel=3, stride=2, padding=1, floor=5)
        yield case("unpool", g, taps, size=[9, 7], kernel=3, stride=2, padding=1, floor=1)
        yield case("resize_gradient", g, size=[3, 7], mode="bilinear", floor=1)


def _convolution_corners():
    nhwc, nchw = sample(2, 9, 7, 6), sample(2, 6, 9, 7)
    for method in ("direct", "gemm"):
        common = {"method": method, "floor": 5}
        yield case("conv2d", nchw, sample(10, 3, 2, 3), sample(10), layout="nchw", groups=2, **common)
        yield case("conv2d", nhwc, sample(2, 2, 6, 5), weight_layout="hwio", dilation=[3, 2], **common)
        yield case("conv2d", nhwc, sample(12, 2, 4, 1), groups=6, stride=2, padding="same", **common)
        yield case("conv2d", nhwc, sample(3, 1, 1, 6), stride=3, padding=[0, 2, 3, 1], **common)
    yield case("conv2d", nhwc, sample(6, 1, 1, 1), groups=6, floor=RELATIVE)
    yield case("conv2d", sample(0, 4, 4, 2), sample(5, 3, 3, 2))
    yield case("conv2d", sample(1, 4, 4, 0), sample(5, 3, 3, 0), sample(5))
    line, volume = sample(2, 6, 9), sample(1, 4, 5, 3, 2)
    yield case("conv1d", line, sample(10, 3, 2), layout="ncw", groups=2, padding=[2, 0], floor=5)
    yield case("conv3d", volume, sample(5, 2, 3, 1, 2), stride=[1, 2, 1], padding="same", floor=5)
    spread = {"stride": 3, "dilation": 2, "padding": [4, 1], "output_padding": 2, "groups": 2}
    yield case("conv_transpose1d", line, sample(6, 5, 3), layout="ncw", floor=5, **spread)
    yield case("conv_transpose2d", nchw, sample(6, 1, 2, 2), layout="nchw", stride=2, groups=6, floor=5)
    yield case("conv_transpose3d", volume, sample(2, 1, 2, 3, 3), stride=[2, 1, 2], floor=5)
    yield case("conv_transpose2d", nhwc, sample(6, 1, 1, 4), stride=[2, 1], output_padding=[1, 2], floor=5)
    for groups in (2, 6):
        window = {"kernel": 2, "dilation": 3, "padding": "same", "groups": groups, "layout": "ncw"}
        yield case("conv_weight_gradient", line, sample(2, 12, 9), floor=5, **window)


def _pooling_corners():
    x = sample(2, 3, 8, 5)
    common = {"kernel": 3, "stride": 2, "padding": 1, "ceil_mode": True, "layout": "nchw"}
    yield case("max_pool2d", -abs(x), **common)
    yield case("avg_pool2d", x, floor=1, **common)
    yield case("avg_pool2d", x, count_padding=True, floor=1, **common)
    yield case("avg_pool2d", x, kernel=2, stride=1, padding="same", floor=1)
    yield case("max_pool2d", x, kernel=1, stride=2)
    for name in ("max_pool", "avg_pool"):
        yield case(f"{name}1d", x[0], kernel=3, stride=2, dilation=2, padding=1, ceil_mode=True, floor=1)
        yield case(f"{name}3d", x[None], kernel=[2, 3, 2], padding=1, layout="ncdhw", floor=1)
    for name in ("max_pool2d", "avg_pool2d"):
        yield case(name, array([1, nan, -inf, -inf, inf, 2]).reshape(1, 1, 6, 1), kernel=[1, 2])
    ties = np.maximum(x.round(), 0)
    yield case("max_pool2d", ties, **common)
    yield case("max_pool1d", ties.reshape(1, 40, 6), kernel=19, stride=1)
    yield case("argmax_pool", ties, np.ones((2, 3, 5, 3), np.float32), dtype="u8", **common)
    spaced = {"kernel": 2, "stride": 1, "dilation": 2, "layout": "nchw"}
    yield case("argmax_pool", ties, np.ones((2, 3, 6, 3), np.float32), **spaced)
    yield case(
        "unpool", sample(2, 3, 6, 3), sample(2, 3, 6, 3, dtype="u8") % 4, size=[8, 5], floor=1, **spaced
    )
    line, peaks = array([-inf, -inf, 1, 1, nan, nan]).reshape(1, 6, 1), array([[[-inf], [1], [nan]]])
    yield case("argmax_pool", line, peaks, kernel=3, stride=2, padding=1, layout="nwc")
    for count_padding in (False, True):
        yield case("unpool", sample(2, 3, 5, 3), size=[8, 5], count_padding=count_padding, floor=1, **common)


def _resize_corners():
    x = sample(1, 2, 6, 5)
    for coordinates in ("half_pixel", "asymmetric", "align_corners"):
        common = {"coordinates": coordinates, "layout": "nchw"}
        yield case("resize", x, size=[1, 13], mode="bilinear", floor=1, **common)
        for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
            yield case("resize", x, size=[3, 10], rounding=rounding, **common)
    for coordinates in ("align_corners", "pytorch_half_pixel", "half_pixel_symmetric"):
        common = {"coordinates": coordinates, "layout": "nchw", "floor": 1}
        yield case("resize", x, size=[1, 11], scale=[0.3, 2.3], mode="bicubic", **common)
    line = array([1, inf, 3]).reshape(1, 1, 3, 1)
    yield case("resize", line, size=[1, 5], mode="bilinear", coordinates="align_corners")
    yield case("resize", x, size=[0, 3])
    for mode in ({"mode": "bilinear"}, {"mode": "bicubic", "cubic_a": -0.5}):
        common = {"antialias": True, "layout": "nchw", "floor": 1, **mode}
        yield case("resize", sample(1, 2, 23, 5), size=[4, 7], **common)
        yield case("resize_gradient", x, size=[17, 3], **common)
    yield case("resize_gradient", x, size=[1, 2], rounding="ceil", coordinates="asymmetric", floor=1)
    yield case("resize_gradient", x, size=[5, 2], scale=[0.3, 1.2], mode="bicubic", floor=1)


_FLOATS = ["f16", "bf16", "f32", "f64"]
_BY_DTYPE = {
    _views: ["f16", "f32", "u8", "i64", "bool"],
    _scatters: ["f16", "f32", "u64", "bool"],
    _reductions: [*_FLOATS, "i8", "u64", "bool"],
    _normalization: _FLOATS,
    _products: [*_FLOATS, "i8", "i64"],
    _quantization: _FLOATS,
    _attention: _FLOATS,
    _images: [*_FLOATS, "i8", "u32"],
}
_ONCE = [
    _sources,
    _random_numbers,
    _view_corners,
    _scatter_corners,
    _reduction_corners,
    _scans_and_selection,
    _normalization_corners,
    _product_corners,
    _attention_corners,
    _convolution_corners,
    _pooling_corners,
    _resize_corners,
]

GROUPS = {
    **{f"elementwise-{dtype}": list(_elementwise(dtype)) for dtype in DType},
    **{f"{make.__name__[1:]}-{dtype}": list(make(dtype)) for make in _BY_DTYPE for dtype in _BY_DTYPE[make]},
    **{make.__name__[1:]: list(make()) for make in _ONCE},
}


def _output_names(position, case):
    return [f"y{position}_{result}" for result in range(case.results)]


def mismatches(cases, got, wanted, oracle):
    """A message for each wrong output of `spec_of(cases)`."""
    for position, each in enumerate(cases):
        for name in _output_names(position, each):
            try:
                each.check(got[name], wanted[name])
            except AssertionError as failure:
                yield f"against {oracle}: {failure}"


def spec_of(cases):
    """A spec that runs all `cases`, and its inputs. Each operator's entry lists its outputs."""
    names, inputs, operators = {}, {}, []
    for position, each in enumerate(cases):
        operands = []
        for operand in each.inputs:
            if isinstance(operand, np.ndarray):
                name = names.setdefault(id(operand), f"x{len(names)}")
                inputs[name], operand = operand, name
            operands.append(operand)
        outputs = _output_names(position, each)
        # The inputs after one that is skipped go by keyword.
        count = operands.index(None) if None in operands else len(operands)
        named = dict(zip(OPERATORS[each.operator].keywords()[count:], operands[count:], strict=False))
        entry = {"op": each.operator, "inputs": operands[:count], "output": outputs}
        operators.append({**entry, **named, **each.attributes})
    tensors = {name: {"shape": list(x.shape), "dtype": x.dtype.name} for name, x in inputs.items()}
    for name in {x for entry in operators if OPERATORS[entry["op"]].needs_constants for x in entry["inputs"]}:
        tensors[name] |= {"constant": True, "data": {"values": inputs.pop(name).astype(float).tolist()}}
    tensors |= {name: {"memory": "core"} for entry in operators for name in entry["output"]}
    return {"tensors": tensors, "operators": operators}, inputs
