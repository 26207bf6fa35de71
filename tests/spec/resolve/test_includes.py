import numpy as np
import pytest

from dynfuse.spec import Definition, read_document
from tests.support.specs import refusal, values

MODEL = """
params: {gain: 2}
weights: {file: w.npz}
tensors:
  x: {shape: [2], dtype: f32}
  h: {memory: core}
operators: [h = x * w * $gain]
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "model").mkdir()
    np.savez(tmp_path / "model/w.npz", w=np.float32([1, 10]))
    (tmp_path / "model/net.yaml").write_text(MODEL)

    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_a_spec_adds_operators_around_the_one_it_includes(write):
    write("again.yaml", "include: model/net.yaml")
    path = write(
        "main.yaml",
        "include: [$net, again.yaml]\nparams: {net: model/net.yaml}\n"
        "tensors: {raw: {data: {values: [1, 2]}}, x: {memory: auxiliary}, h: {memory: auxiliary}, y: {}}\n"
        "operators: [x = raw + 1, y = -h]",
    )
    assert values(path, {"gain": 3}) == {"y": [-6, -90]}


def test_refusals_name_the_file_at_fault(write):
    write("other.yaml", "params: {gain: 5}")
    write("bad.yaml", "\noperators: [y = ]")
    assert "cycle" in refusal(write("loop.yaml", "include: loop.yaml")).cause
    assert "a.yaml:1:10: cannot include 'absent.yaml'" in str(
        refusal(write("a.yaml", "include: absent.yaml"))
    )
    assert "bad.yaml:2:" in str(refusal(write("b.yaml", "include: bad.yaml")))
    assert (
        "'gain' is in the params of both"
        in refusal(write("c.yaml", "include: [model/net.yaml, other.yaml]")).cause
    )


def test_a_model_is_read_by_the_loader_that_is_passed_in(write):
    def load_model(path):
        weight = {"constant": True, "data": {"values": np.int8([len(path.name)])}}
        return {"tensors": {"w": weight, "y": {}}, "operators": ["y = -w"]}

    document = read_document(write("main.yaml", "include: net.onnx"))
    assert Definition(document, load_model=load_model).resolve().load("w").tolist() == [8]
