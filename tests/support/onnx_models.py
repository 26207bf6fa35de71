"""Small ONNX models from text, and their results in ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import dynfuse
from dynfuse.onnx_import.importer import import_model
from dynfuse.pipeline import Resolver, plan_without_device
from dynfuse.spec import Definition, read_document
from dynfuse.target import TargetName, typical_target


def parse(text, opset=18, **weights):
    opsets = f'["": {opset}, "own": 1, "com.microsoft": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> model {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def one_node(operator, inputs, outputs="y", version=21, constants=(), symbolic=None, **attributes):
    """A model, and its feed. An input that is None is left out, as is an output called `_`.

    `symbolic` names the leading axes of some inputs.
    """
    domain, _, operator = operator.rpartition(".")
    helper, given = onnx.helper, {name: x for name, x in inputs.items() if x is not None}
    feed = {name: x for name, x in given.items() if name not in constants}

    def declared(name, x):
        labels = list((symbolic or {}).get(name, ()))
        code = helper.np_dtype_to_tensor_dtype(x.dtype)
        return helper.make_tensor_value_info(name, code, [*labels, *x.shape[len(labels) :]])

    results = [name.strip("_") for name in outputs.split()]
    names = [name * (name in given) for name in inputs]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, "the_node", domain=domain, **attributes)],
        "model",
        [declared(*each) for each in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [onnx.numpy_helper.from_array(x, name) for name, x in given.items() if name in constants],
    )
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def node_agrees(*arguments, tolerance=1e-5, **keywords):
    model, feed = one_node(*arguments, **keywords)
    imported = import_model(model)
    assert_agrees(dynfuse.run_reference(imported.spec(), feed), expected(model, feed), tolerance)
    return imported


def normal(*shape):
    """Other values for each shape."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def codes(dtype, *shape):
    """Integers over the whole range of a type, which may be narrow."""
    limits = ml_dtypes.iinfo(getattr(ml_dtypes, dtype, dtype))
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(limits.dtype)


def plan_of(spec, inputs, target="cpu"):
    resolved = Resolver(Definition(read_document(spec))).resolve(inputs)
    return plan_without_device(resolved, typical_target(TargetName(target)))


def expected(model, inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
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
