import sys

import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from dynfuse.ir.dtypes import DType
from tests.support.specs import load, reading, refusal, with_operators

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def save_all():
    np.save("a.npy", np.asfortranarray(GRID.astype(">f4")))
    np.savez_compressed("a.npz", x=GRID, other=GRID + 1)
    save_file({"only": GRID.astype(ml_dtypes.bfloat16)}, "a.safetensors")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 20, 3), np.uint8)).save("a.png")


def test_array_files():
    save_all()
    for file in ("a.npy", "a.npz", "a.safetensors"):
        assert load(reading(file)).load("x").tolist() == GRID.tolist()
    assert load(reading("a.npz", key="other")).load("x").tolist() == (GRID + 1).tolist()
    assert load(reading("a.safetensors")).graph.tensors["x"].dtype is DType.BF16


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f64"])
def test_a_long_entry_is_converted_as_numpy_would(dtype):
    every = np.arange(3 * 50_000).astype(np.uint16).view(ml_dtypes.bfloat16).reshape(3, -1)
    with np.errstate(all="ignore"):
        every[np.isinf(every.astype(DType(dtype).numpy))] = np.inf
    save_file({"scalar": np.array(1.5), "empty": GRID[:0], "w": every}, "w.safetensors")
    weights = {"file": "w.safetensors", "dtype": dtype}
    spec = load(with_operators("y = w + scalar", "z = empty", weights=weights, tensors={"y": {}, "z": {}}))
    with np.errstate(all="ignore"):
        assert spec.load("w").tobytes() == every.astype(DType(dtype).numpy).tobytes()
    assert (spec.load("scalar").tolist(), spec.load("empty").shape) == (1.5, (0, 3))


def test_paths_are_relative_to_the_spec_and_a_file_decides_dimensions(tmp_path):
    (tmp_path / "dépôt").mkdir()
    np.save("dépôt/é.npy", GRID)
    path = tmp_path / "dépôt/spec.yaml"
    text = "params: {n: 9}\ntensors: {x: {shape: [$n, 3], data: {file: é.npy}}, y: {}}\noperators: [y = x]"
    path.write_text(text, "utf-8")
    assert load(path).params == {"n": 2}


def test_weights_are_constants_and_only_used_ones_are_read():
    np.savez("w.npz", **{"fc.weight": GRID, "steps": np.int64(3), "pickled": np.array([{}])})
    spec = load(with_operators('y = "fc.weight"', "z = steps", weights={"file": "w.npz", "dtype": "f16"}))
    assert {name: spec.load(name).dtype.name for name in spec.graph.constants} == {
        "fc.weight": "float16",
        "steps": "int64",
    }
    assert "did you mean 'fc.weight'?" in refusal(with_operators('y = "fc.wieght"', weights="w.npz")).cause


@pytest.mark.parametrize("file", ["a.npy", "a.npz", "a.safetensors", "a.png"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[: -len(data) // 10], lambda data: b"", lambda data: b"<html>" * 9]
)
def test_a_cut_off_or_wrong_file_is_named(tmp_path, file, damage):
    save_all()
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    cause = refusal(reading(file)).cause
    assert f"cannot read '{file}'" in cause
    assert "cut off" in cause


def test_refusals():
    save_all()
    np.save("objects.npy", np.array([{}]))
    assert "pickles are never loaded" in refusal(reading("objects.npy")).cause
    assert "pickles are never loaded" in refusal(reading("model.pt")).cause
    assert "did you mean 'a.npy'?" in refusal(reading("aa.npy")).cause
    assert "did you mean 'other'?" in refusal(reading("a.npz", key="othr")).cause
    assert "takes no 'key'" in refusal(reading("a.npy", key="x")).cause
    assert "OWNER/REPO" in refusal(reading("hf://model.npz")).cause


def test_the_hub_extra_is_named_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "dynfuse[hub]" in refusal(reading("hf://owner/repo/a.npy")).cause
