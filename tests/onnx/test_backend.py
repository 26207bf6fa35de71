import subprocess
import sys

import numpy as np
import onnx
import pytest

from dynfuse import SpecError
from dynfuse.onnx import Backend
from tests.support.onnx_models import parse
from tests.support.operator_cases import array, sample


def test_it_specialises_on_each_value_of_a_shape():
    prepared = Backend.prepare(parse("(float[n] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"))
    for size, shape in [(6, (2, 3)), (6, (3, 2)), (4, (2, 2)), (6, (2, 3))]:
        outputs = prepared.run({"x": sample(size), "shape": array(shape, "i64")})
        np.testing.assert_array_equal(outputs["y"], sample(size).reshape(shape), strict=True)
    with pytest.raises(SpecError, match="cannot reshape"):
        prepared.run([sample(6), array([4, 4], "i64")])
    with pytest.raises(SpecError, match="the input 'shape' is not given"):
        prepared.run({"x": sample(6)})


def test_one_node():
    (y,) = Backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [sample(3)])
    np.testing.assert_array_equal(y, -sample(3), strict=True)


def test_what_is_unsupported_is_refused_before_any_run():
    model = parse("(float[3] x) => (y) { y = NonZero(x) }")
    assert not Backend.is_compatible(model)
    with pytest.raises(SpecError, match="NonZero"):
        Backend.prepare(model)


def test_devices():
    assert Backend.supports_device("CPU")
    assert not Backend.supports_device("no such device")


def test_it_is_reached_from_the_package_alone():
    subprocess.run([sys.executable, "-c", "import dynfuse; dynfuse.onnx.Backend"], check=True)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("model", lambda: Backend.prepare("model.onnx")),
        ("model", lambda: Backend.run_model(b"", [])),
        ("model", lambda: Backend.is_compatible(None)),
        ("device", lambda: Backend.prepare(onnx.ModelProto(), ["CPU"])),
        ("device", lambda: Backend.supports_device(["CPU"])),
        ("node", lambda: Backend.run_node("Neg", [])),
        ("inputs", lambda: Backend.run_node(onnx.NodeProto(), 1)),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_by_name(name, call):
    with pytest.raises(SpecError, match=f"the argument '{name}' must be"):
        call()
