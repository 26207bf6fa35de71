"""Models as files: `dynfuse import`, `dynfuse-run model.onnx` and `include`."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import dynfuse
from dynfuse.cli.app import main, run_main
from tests.support.onnx_models import assert_agrees, expected, parse
from tests.support.operator_cases import sample

X = sample(5, 40)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "(float[batch, 40] x) => (y) { a = MatMul(x, w) b = Relu(a) y = Flatten<axis = 0>(b) }"
    model = parse(text, w=sample(40, 30))
    onnx.save(model, "net.onnx")
    return model


def test_an_imported_spec_stands_alone(model, tmp_path):
    wanted = expected(model, {"x": X})
    Path("far").mkdir()
    onnx.save(model, "far/net.onnx", save_as_external_data=True, location="net.data")
    assert main(["import", "far/net.onnx", "-o", "specs/net.yaml"]) == 0
    Path("far/net.data").unlink()
    assert sorted(path.name for path in Path("specs").iterdir()) == ["net.safetensors", "net.yaml"]
    assert "- a = linear(x, w)\n" in Path("specs/net.yaml").read_text()
    assert_agrees(dynfuse.compile("specs/net.yaml", device="cpu").run({"x": X}), wanted)
    assert run_main(["specs/net.yaml", "--check", "--device", "cpu"]) == 0
    with pytest.raises(dynfuse.SpecError, match=r"cannot read the model: .*net\.data"):
        dynfuse.compile("far/net.onnx")


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_precision(model, precision):
    assert main(["import", "net.onnx", "--precision", precision]) == 0
    y = dynfuse.run_reference("net.yaml", {"x": X})["y"]
    assert y.itemsize == 2
    assert_agrees({"y": y.astype(np.float32)}, expected(model, {"x": X}), 0.1)


def test_a_model_runs_directly_and_its_lock_repeats_the_run(model):
    np.save("x.npy", X)
    assert run_main(["net.onnx", "--input", "x=x.npy", "--device", "cpu", "--out", "first"]) == 0
    assert Path("first/spec.lock.yaml").stat().st_size < 3000
    assert run_main(["first/spec.lock.yaml", "--device", "cpu", "--out", "second"]) == 0
    for folder in ("first", "second"):
        assert_agrees(dict(np.load(f"{folder}/outputs.npz")), expected(model, {"x": X}))


def test_a_spec_adds_operators_before_and_after(model):
    spec = {
        "include": "net.onnx",
        "tensors": {"raw": {}, "x": {"memory": "auxiliary"}, "y": {"memory": "auxiliary"}, "z": {}},
        "operators": ["x = raw * 2", "z = -y"],
    }
    assert_agrees(dynfuse.run_reference(spec, {"raw": X}), {"z": -expected(model, {"x": X * 2})["y"]})


@pytest.mark.parametrize(
    "name", ["input:0", "a b #c", "$cost", 'it\'s "{1}"\\', "1e3", "nan", "größe", "a\nb"]
)
def test_any_name_is_kept(model, name):
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = name
    graph.initializer[0].name = graph.node[0].input[1] = f"{name}.w"
    graph.output[0].name = graph.node[-1].output[0] = f"{name}/y"
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"{name} + n"
    onnx.save(model, "$net.onnx")
    assert main(["import", "$net.onnx"]) == 0
    assert_agrees(dynfuse.run_reference("$net.yaml", {name: X}), expected(model, {name: X}))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "no outputs"), (b"version https://git-lfs", "not an ONNX file")],
)
def test_a_bad_file_is_refused(model, content, cause, capsys):
    if content is not None:
        Path("bad.onnx").write_bytes(content)
    assert main(["import", "bad.onnx"]) == run_main(["bad.onnx"]) == 2
    assert " ".join("".join(capsys.readouterr()).split()).count(cause) == 2
    assert not Path("bad.yaml").exists()


@pytest.mark.parametrize("existing", ["net.yaml", "net.safetensors"])
def test_no_stranger_file_is_replaced(model, existing):
    Path(existing).write_text("precious")
    assert main(["import", "net.onnx"]) == 2
    assert Path(existing).read_text() == "precious"
