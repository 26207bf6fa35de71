"""Narrow types and quantised tensors."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

import dynfuse
from dynfuse.graph import Stage
from dynfuse.ir.dtypes import DType
from dynfuse.onnx import Backend
from dynfuse.onnx_import.importer import import_model
from dynfuse.pipeline import Resolver
from dynfuse.spec import Definition, read_document
from tests.support import quantized_networks
from tests.support.code_formats import code_formats
from tests.support.onnx_models import (
    assert_agrees,
    codes,
    expected,
    imported_agrees,
    node_agrees,
    normal,
    one_node,
    parse,
    plan_of,
)

FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]


def element_type(name):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(getattr(ml_dtypes, name)))


@pytest.mark.parametrize("name", FLOATS)
def test_every_half_and_its_neighbours_round_as_in_ml_dtypes(name):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    halves = halves[~np.isnan(halves)]
    x = np.concatenate([halves, *(np.nextafter(halves, each) for each in np.float32([-np.inf, np.inf]))])
    model, feed = one_node("Cast", {"x": x}, version=23, to=element_type(name), saturate=0)
    (got,) = Backend.prepare(model).run(feed)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, x.astype(getattr(ml_dtypes, name)).astype(np.float16), strict=True)


def test_a_narrow_type_lasts_through_views_and_ends_at_a_cast():
    text = """(float[4] x) => (y, z) {
        flat = Reshape(zero, shape)
        q = QuantizeLinear(x, scale, flat)
        y = DequantizeLinear(q, scale, flat)
        wide = Cast<to = 3>(flat)
        z = QuantizeLinear(x, scale, wide)
    }"""
    weights = {"zero": np.ones((1, 1), ml_dtypes.int4), "shape": np.int64([1]), "scale": np.float32([0.5])}
    got = dynfuse.run_reference(import_model(parse(text, 21, **weights)).spec(), {"x": [-9, 0.25, 2, 9]})
    assert_agrees(got, {"y": np.float32([-4.5, 0, 2, 3]), "z": np.int8([-17, 1, 5, 19])})


def test_arithmetic_on_a_narrow_type_is_refused():
    with pytest.raises(dynfuse.SpecError, match="Add: its input 'A' cannot be int4"):
        import_model(parse("(int4[2] x) => (y) { y = Add(x, x) }", 21))


def held_bytes(spec, feed):
    plan = plan_of(spec, feed)
    read = {plan.buffers[name] for kernel in plan.stage_kernels(Stage.RUN) for name in kernel.arguments}
    return sum(each.tensor.nbytes for each in read if each.lifetime in ("constant", "persistent"))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("w", "zero", "bits"),
    [
        (codes("int4", 128, 64), None, 4),
        (codes("uint4", 128, 64), codes("uint4", 4, 64), 4),
        (codes("uint8", 128, 64), codes("uint8", 4, 64), 8),
        (normal(128, 64).astype(ml_dtypes.float8_e4m3fn), None, 8),
        (normal(128, 64).astype(ml_dtypes.float8_e5m2), None, 8),
    ],
)
def test_weights_in_blocks_stay_packed(w, zero, bits, rows):
    given = {"w": w, "s": normal(4, 64) / 2**bits} | ({} if zero is None else {"z": zero})
    body = f"d = DequantizeLinear<axis = 0, block_size = 32>({', '.join(given)}) y = MatMul(x, d)"
    model, feed = parse(f"(float[n, 128] x) => (y) {{ {body} }}", 21, **given), {"x": normal(rows, 128)}
    spec = import_model(model).spec()
    shift = 0 if zero is None else zero.astype(np.float32).repeat(32, 0)
    wanted = feed["x"] @ ((w.astype(np.float32) - shift) * given["s"].repeat(32, 0))
    assert_agrees(dynfuse.compile(spec).run(feed), {"y": wanted}, 1e-4)
    assert held_bytes(spec, feed) <= w.size * bits // 8 + 2 * given["s"].nbytes


def test_quantising_in_blocks_with_a_shorter_last_one():
    inputs = {"x": 9 * normal(3, 10), "s": abs(normal(3, 3)) + 0.1, "z": codes("int8", 3, 3) // 9}
    node_agrees("QuantizeLinear", inputs, symbolic={"x": "n"}, axis=-1, block_size=4)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_product_of_integers_is_exact_and_its_cast_keeps_the_weights_packed(dtype):
    weights = {"w": codes(dtype, 2048, 64), "z": codes(dtype, 64)}
    feed = {"x": codes("uint8", 9, 2048), "at": np.array(3, np.uint8)}
    text = "(uint8[9, 2048] x, uint8 at) => (%s) { n = MatMulInteger(x, w, at, z) y = Cast<to = 1>(n) }"
    exact = (feed["x"] - np.int32(3)) @ (weights["w"].astype(np.int32) - weights["z"])
    np.testing.assert_array_equal(
        Backend.prepare(parse(text % "n", **weights)).run(feed)[0], exact, strict=True
    )
    spec = import_model(parse(text % "y", **weights)).spec()
    np.testing.assert_array_equal(dynfuse.compile(spec).run(feed)["y"], np.float32(exact), strict=True)
    assert held_bytes(spec, feed) < 1.05 * weights["w"].nbytes


def test_convolutions_of_integers():
    x, w, zero = codes("uint8", 2, 4, 7, 6), codes("uint8", 6, 2, 3, 3), np.array(117, np.uint8)
    text = (
        "(uint8[n, 4, 7, 6] x) => (n, y) { n = ConvInteger<group = 2, pads = [1, 0, 2, 1]>(x, w, z, z) %s }"
    )
    model = parse(text % "y = Cast<to = 1>(n)", w=w, z=zero)
    imported_agrees(model, {"x": x})
    assert_agrees(Backend.prepare(model).run({"x": x})._asdict(), expected(model, {"x": x}))
    scale = np.array(0.013, np.float32)
    inputs = {"x": x, "xs": scale, "xz": zero, "w": w, "ws": abs(normal(6)) / 99, "wz": zero.repeat(6)}
    inputs |= {"ys": scale * np.float32([5]), "yz": zero, "b": np.int32(999 * normal(6))}
    node_agrees("QLinearConv", inputs, constants=list(inputs)[1:], group=2, strides=[2, 1], pads=[1, 1, 1, 1])


def test_each_matrix_of_a_batch_has_its_own_scales():
    a, b, zeros = codes("uint8", 2, 3, 4), codes("uint8", 2, 4, 5), codes("uint8", 2, 1, 5)
    scales, zero = abs(normal(2, 1, 5)) / 50, np.array(120, np.uint8)
    inputs = {"a": a, "as": np.array(0.02, np.float32), "az": zero, "b": b, "bs": scales, "bz": zeros}
    inputs |= {"s": np.array(0.1, np.float32), "z": zero}
    node_agrees("QLinearMatMul", inputs)
    with pytest.raises(dynfuse.SpecError, match="cannot vary along the axis that is summed"):
        node_agrees("QLinearMatMul", inputs | {"bs": abs(normal(2, 4, 1)), "bz": codes("uint8", 2, 4, 1)})


def formats_of(model, feed):
    return code_formats(Resolver(Definition(read_document(import_model(model).spec()))).resolve(feed).graph)


BYTES = {
    "a": codes("uint8", 40, 64),
    "batch": codes("uint8", 2, 40, 64),
    "image": codes("uint8", 2, 16, 9, 9),
    "x": normal(40, 64),
    "sequence": normal(1, 40, 64),
}
PARAMETERS = {
    "w": codes("int8", 64, 48),
    "ws": abs(normal(48)) / 99 + 0.001,
    "wz": codes("int8", 48) // 9,
    "stack": codes("int8", 2, 64, 48),
    "stack_s": abs(normal(2, 1, 48)) / 99,
    "stack_z": codes("int8", 2, 1, 48) // 9,
    "filters": codes("int8", 48, 16, 3, 3),
    "bias": normal(48),
    "s": np.array(0.03, np.float32),
    "z": np.array(117, np.uint8),
    "none": np.zeros(48, np.int8),
    "gates": codes("int8", 1, 64, 256),
    "gates_s": np.float32([0.001]),
    "gates_z": np.int8([0]),
}
PRODUCTS = {
    "QDQ": "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, ws, wz)"
    " y = MatMul(d, v)",
    "QDQ Gemm": "d = DequantizeLinear(a, s, z) v = DequantizeLinear(w, ws) y = Gemm<alpha = 0.5>(d, v, bias)",
    "QDQ of float weights": "f = Cast<to = 1>(w) q = QuantizeLinear(f, ws, none)"
    " v = DequantizeLinear(q, ws, none) d = DequantizeLinear(a, s, z) y = MatMul(d, v)",
    "QDQ Conv": "d = DequantizeLinear(image, s, z) v = DequantizeLinear<axis = 0>(filters, ws)"
    " y = Conv<pads = [1, 1, 1, 1]>(d, v)",
    "QLinearConv": "y = QLinearConv<pads = [1, 1, 1, 1]>(image, s, z, filters, ws, none, s, z)",
    "QLinearMatMul": "y = QLinearMatMul(a, s, z, w, ws, wz, s, z)",
    "QLinearMatMul of stacks": "y = QLinearMatMul(batch, s, z, stack, stack_s, stack_z, s, z)",
    "ConvInteger": "y = ConvInteger<pads = [1, 1, 1, 1]>(image, filters, z)",
    "MatMulInteger": "y = MatMulInteger(a, w, z, wz)",
    "DynamicQuantizeLinear": "q, t, p = DynamicQuantizeLinear(x) n = MatMulInteger(q, w, p, wz)"
    " y = Cast<to = 1>(n)",
    "QGemm": "y = com.microsoft.QGemm(a, s, z, w, ws, wz)",
    "MatMulIntegerToFloat": "y = com.microsoft.MatMulIntegerToFloat(a, w, s, ws, z, wz, bias)",
    "DynamicQuantizeMatMul": "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz)",
    "QAttention": "y = com.microsoft.QAttention<num_heads = 1>(batch, w, bias, s, ws, , z, wz)",
    "DynamicQuantizeLSTM": "y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 64>"
    "(sequence, gates, gates, , , , , , gates_s, gates_z, gates_s, gates_z)",
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_form_of_product_multiplies_codes(name):
    words = set(re.findall(r"\w+", PRODUCTS[name]))
    feed, weights = ({key: x for key, x in each.items() if key in words} for each in (BYTES, PARAMETERS))
    declared = (
        f"{'float' if x.dtype.kind == 'f' else x.dtype}{list(x.shape)} {key}" for key, x in feed.items()
    )
    model = parse(f"({', '.join(declared)}) => (y) {{ {PRODUCTS[name]} }}", 21, **weights)
    assert set(formats_of(model, feed)) == {"u8 i8"}


@pytest.mark.parametrize("block", [0, 32])
def test_8_bit_floats_are_multiplied_as_codes_through_views(block):
    """Quarters times powers of two, whose sums are exact."""
    x, w = (
        np.round(36 * normal(64, 40)) / 4,
        (np.round(4 * normal(64, 48)) / 4).astype(ml_dtypes.float8_e4m3fn),
    )
    scale = np.exp2(np.round(normal(2, 40) if block else normal(40)) - 3)
    text = f"""(float[64, 40] x) => (y) {{
        q = QuantizeLinear<axis = {0 if block else 1}, block_size = {block}, output_dtype = 17>(x, s)
        rows = Transpose(q)
        t = Transpose(s)
        d = DequantizeLinear<axis = {1 if block else 0}, block_size = {block}>(rows, t)
        v = DequantizeLinear(w, half)
        y = MatMul(d, v)
    }}"""
    model = parse(text, 21, s=scale, w=w, half=np.array(0.5, np.float32))
    spread = scale.repeat(32, 0) if block else scale
    rounded = (x / spread).clip(-448, 448).astype(w.dtype).astype(np.float32) * spread
    assert_agrees(Backend.prepare(model).run([x])._asdict(), {"y": rounded.T @ w.astype(np.float32) / 2})
    assert formats_of(model, {"x": x}) == ["e4m3 e4m3"]


def test_zero_points_that_are_all_alike_are_written_as_a_number():
    inputs = {"x": normal(3, 80), "s": abs(normal(80)) / 50, "z": np.full(80, -128, np.int8)}
    spec = node_agrees("QuantizeLinear", inputs, constants="sz").spec()
    assert spec["operators"] == ["y = quantize(x, s, -128, axis=1)"]


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.QGemm(a, s, z, w, s, none, bias)",
        "t = Mul(s, s) b = DequantizeLinear(bias, t) d = DequantizeLinear(a, s, z) v = DequantizeLinear(w, s)"
        " y = Gemm(d, v, b)",
    ],
)
def test_a_bias_of_integers_survives_a_precision_of_f16(body):
    a, w, bias = codes("uint8", 3, 8), codes("int8", 8, 80), np.int32(1e7 * normal(80))
    scale, zero = np.array(2.0**-13, np.float32), np.array(117, np.uint8)
    model = parse(
        f"(uint8[3, 8] a) => (y) {{ {body} }}", 21, w=w, bias=bias, s=scale, z=zero, none=np.int8(0)
    )
    got = dynfuse.compile(import_model(model, DType.F16).spec()).run({"a": a})
    assert_agrees(got, {"y": np.float16(((a - 117.0) @ w + bias) * 2.0**-26)}, 1e-3)


@pytest.fixture(scope="module")
def small_resnet(tmp_path_factory):
    text = """(float[n, 3, 16, 16] x) => (float[n, 10] logits) {
        c = Conv<pads = [1, 1, 1, 1]>(x, stem, bias) r = Relu(c)
        skip = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r)
        d = Conv<pads = [1, 1, 1, 1]>(skip, w) sum = Add(d, skip) h = Relu(sum)
        pooled = GlobalAveragePool(h) flat = Flatten(pooled) logits = Gemm<transB = 1>(flat, head)
    }"""
    weights = {"stem": normal(32, 3, 3, 3), "bias": normal(32), "w": normal(32, 32, 3, 3) / 9}
    model = parse(text, head=normal(10, 32), **weights)
    del model.opset_import[1:]
    onnx.save(model, path := tmp_path_factory.mktemp("resnet") / "model.onnx")
    return path


@pytest.mark.parametrize("form", quantized_networks.FORMS)
def test_a_network_from_onnx_runtimes_quantiser(form, small_resnet, tmp_path):
    """A tie may move a logit to the next code. `quantized_networks` compares trained networks."""
    pytest.importorskip("onnxruntime")
    path, images = tmp_path / "quantized.onnx", normal(16, 3, 16, 16)
    quantized_networks.quantize(small_resnet, path, form, images)
    theirs = quantized_networks.in_onnx_runtime(path, images, optimized=True, precise=True)
    ours, model = quantized_networks.in_dynfuse(path, images), onnx.load(path)
    (step,) = (onnx.numpy_helper.to_array(x) for x in model.graph.initializer if x.name == "logits_scale")
    steps = np.round(abs(ours - theirs) / step)
    assert steps.max() <= 1 and steps.mean() <= 0.05
    formats = formats_of(model, {"x": images})
    assert len(formats) == 3 and "floats" not in formats
