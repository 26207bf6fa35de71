"""Small ONNX models from text, and their results in ONNX Runtime."""

import numpy as np
import onnx
import pytest

import dynfuse
from dynfuse.onnx_import.importer import import_model


def parse(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def expected(model, inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip([each.name for each in model.graph.output], session.run(None, inputs), strict=True))


def assert_agrees(got, wanted, tolerance=1e-5):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], tolerance, tolerance, err_msg=name, strict=True)


def imported_agrees(model, *input_sets):
    """The import, after checking it on each set of inputs."""
    imported = import_model(model)
    for inputs in input_sets:
        assert_agrees(dynfuse.run_reference(imported.spec(), inputs), expected(model, inputs))
    return imported
