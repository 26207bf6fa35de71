"""Narrow types and quantised tensors."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import dynfuse
from dynfuse.graph import Stage
from dynfuse.onnx import Backend
from dynfuse.onnx_import.importer import import_model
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
    np.testing.assert_allclose(dynfuse.compile(spec).run(feed)["y"], exact, atol=1e-5 * abs(exact).max())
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
