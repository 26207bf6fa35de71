"""A model's types, defaults and sizes mean what they do in ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import dynfuse
from dynfuse.onnx import Backend
from dynfuse.onnx_import.importer import import_model
from tests.support.onnx_models import assert_agrees, expected, imported_agrees, node_agrees, one_node, parse
from tests.support.onnx_mutations import fault, mutant
from tests.support.operator_cases import array, sample


@pytest.mark.parametrize(
    ("opset", "node", "indices", "updates"),
    [
        (10, "Scatter<axis = 1>", [[2, 0], [1, 2]], (2, 2)),
        (18, 'ScatterElements<axis = -1, reduction = "add">', [[2, -1], [0, 1]], (2, 2)),
        (13, "ScatterND", [[1, 2], [-1, 0]], (2,)),
        (18, 'ScatterND<reduction = "max">', [[1], [1], [0]], (3, 3)),
    ],
)
def test_scatters_for_any_size(opset, node, indices, updates):
    text = f"(float[n, 3] x) => (y) {{ y = {node}(x, i, u) }}"
    model = parse(text, opset, i=array(indices, "i64"), u=sample(*updates))
    imported_agrees(model, {"x": sample(2, 3)}, {"x": sample(5, 3)})


@pytest.mark.parametrize("extent", ["n", None])
@pytest.mark.parametrize(
    ("size", "body", "k"),
    [
        (10, "f = Cast<to = 1>(s) p = Mul(f, k) r = Floor(p)", array([0.7])),
        (10, "f = Cast<to = 1>(s) p = Mul(f, k) r = Ceil(p)", array([0.3])),
        (3, "f = Cast<to = 1>(s) r = Div(f, k)", array([0.1])),
        (3, "f = Cast<to = 1>(s) p = Add(f, k) r = Sub(p, k)", array([2**24])),
        (10, "f = Cast<to = 11>(s) r = Mul(f, k)", array([0.3], "f64")),
        (2049, "f = Cast<to = 10>(s) p = Cast<to = 7>(f) r = Add(p, k)", array([0], "i64")),
        (300, "f = Cast<to = 3>(s) p = Cast<to = 7>(f) r = Add(p, k)", array([0], "i64")),
        (5, "f = Cast<to = 6>(s) r = Mul(f, k)", array([2**30], "i32")),
        (5, "f = Cast<to = 12>(s) r = Sub(f, k)", array([7], "u32")),
        (5, "r = Mul(s, k)", array([2**62], "i64")),
        (5, "p = Neg(s) r = Div(p, k)", array([2], "i64")),
        (5, "p = Neg(s) r = Mod<fmod = 1>(p, k)", array([3], "i64")),
        (5, "r = Pow(k, s)", array([2.5])),
        (10, "f = Cast<to = 1>(s) c = Concat<axis = 0>(f, k) p = Mul(c, k) r = Floor(p)", array([0.7])),
    ],
)
def test_arithmetic_on_sizes_rounds_and_wraps(size, body, k, extent):
    model = parse(f"(float[{extent or size}] x) => (y) {{ s = Shape(x) {body} y = Cast<to = 7>(r) }}", k=k)
    # Without this, ONNX Runtime drops a pair of casts through f16.
    wanted = ReferenceEvaluator(model).run(None, {"x": sample(size)})[0]
    got = dynfuse.run_reference(import_model(model).spec(), {"x": sample(size)})["y"]
    np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("shape", ["1, 1, 10, 20", "n, 1, h, w"])
@pytest.mark.parametrize("scales", [(0.7, 1.3), (0.9, 0.35), (2.1, 1.15)])
@pytest.mark.parametrize(
    ("opset", "node"), [(18, 'Resize<mode = "linear">(x, "", s)'), (18, 'Resize(x, "", s)')]
)
def test_a_scale_gives_the_size_that_f32_does(shape, scales, opset, node):
    model = parse(f"(float[{shape}] x) => (y) {{ y = {node} }}", opset, s=array([1, 1, *scales]))
    imported_agrees(model, {"x": sample(1, 1, 10, 20)})


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_integers_are_resized_to_the_nearest(dtype, mode):
    text = f'({dtype}[1, 1, 3, 4] x) => (y) {{ y = Resize<mode = "{mode}">(x, "", s) }}'
    model, limits = parse(text, 19, s=array([1, 1, 2, 2])), np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (1, 1, 3, 4), dtype)
    (wanted,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_array_equal(Backend.prepare(model).run([x])[0], wanted, strict=True)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("base", "exponent", "wanted"),
    [
        (np.float16([-1, 2]), np.int32([2049, 3]), [-1, 8]),
        (np.float16([-1, 1]), np.float32([2049, 1e6]), [-1, 1]),
        (np.float32([-1, -1, 0, -2]), np.int64([2**24 + 1, -(2**53) - 1, -1, -3]), [-1, -1, np.inf, -0.125]),
        (np.float32([-1]), np.float64([2**24 + 1]), [-1]),
        (np.int32([0, 3]), np.int64([2**32, 2]), [0, 9]),
        (np.int32([16, 2]), np.float32([0.5, 3]), [4, 8]),
    ],
)
def test_an_exponent_keeps_its_own_type(base, exponent, wanted, is_constant):
    names = {"float32": "float", "float64": "double"}
    x, p = (f"{names.get(each.dtype.name, each.dtype.name)}[n]" for each in (base, exponent))
    weights = {"p": exponent} if is_constant else {}
    model = parse(f"({x} x, {p} p) => (y) {{ y = Pow(x, p) }}", **weights)
    y = dynfuse.run_reference(
        import_model(model).spec(), {"x": base} if weights else {"x": base, "p": exponent}
    )["y"]
    np.testing.assert_array_equal(y, np.array(wanted, base.dtype), strict=True)


@pytest.mark.parametrize(
    ("node", "blank"),
    [
        ("Conv<group = 1%s>(x, x)", "auto_pad"),
        ("ConvTranspose<group = 1%s>(x, x)", "auto_pad"),
        ("AveragePool<kernel_shape = [2, 2]%s>(x)", "auto_pad"),
        ('Resize<mode = "nearest"%s>(x, "", s)', "nearest_mode"),
        ('Resize<mode = "linear"%s>(x, "", s)', "coordinate_transformation_mode"),
        ("DepthToSpace<blocksize = 2%s>(x)", "mode"),
    ],
)
def test_empty_text_stands_for_the_default(node, blank):
    text, x = f"(float[4, 4, 3, 3] x) => (y) {{ y = {node} }}", {"x": sample(4, 4, 3, 3)}
    plain, model = (parse(text % each, s=array([1, 1, 2, 1.5])) for each in ("", f', {blank} = ""'))
    assert_agrees(dynfuse.run_reference(import_model(model).spec(), x), expected(plain, x))


def test_batch_norm_of_a_vector():
    model = parse("(float[n] x) => (y) { y = BatchNormalization(x, a, b, b, a) }", a=array([2]), b=array([3]))
    imported_agrees(model, {"x": sample(5)})


def test_a_damaged_model_is_refused_by_the_importer_or_is_sound():
    assert {seed: cause for seed in range(500) if (cause := fault(mutant(seed)))} == {}


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_ceil_mode_holds_for_a_valid_pool(operator):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "auto_pad": "VALID"}
    node_agrees(operator, {"x": sample(1, 2, 6, 7)}, **window)


def test_the_mean_of_large_integers():
    node_agrees("ReduceMean", {"x": np.int32([2**30, 2**30, 2**30, 2**29])})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
@pytest.mark.parametrize(
    ("operator", "wanted"),
    [
        ("ReduceSum", [9]),
        ("ReduceProd", [24]),
        ("ReduceMean", [3]),
        ("ReduceL1", [9]),
        ("ReduceSumSquare", [29]),
        ("CumSum", [2, 5, 9]),
        ("CumProd", [2, 6, 24]),
    ],
)
def test_totals_of_integers_keep_their_type(operator, wanted, dtype):
    inputs = {"x": np.array([2, 3, 4], dtype), "axis": np.array(0 if "Cum" in operator else [0])}
    model, feed = one_node(operator, inputs, version=26, constants=["axis"])
    assert_agrees(dynfuse.run_reference(import_model(model).spec(), feed), {"y": np.array(wanted, dtype)})
