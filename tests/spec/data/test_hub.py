"""Addresses on the hub, and shards, which mostly come from there."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import dynfuse
from tests.support.commands import report_in, write
from tests.support.specs import load, reading, refusal, values, with_operators

INDEX = "model.safetensors.index.json"


def save_shards(folder, **shards):
    folder.mkdir(parents=True, exist_ok=True)
    for value, name in enumerate("abc", start=1):
        save_file({name: np.float32([value])}, folder / f"{name}.safetensors")
    weight_map = {name: f"{name}.safetensors" for name in "abc"} | shards
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """What has been asked of a hub whose every branch is at the commit c0ffee."""
    requests = []

    def download(repository, file, revision, repo_type="model"):
        requests.append((repo_type, repository, revision, file))
        path = tmp_path / "snapshots" / ("decade" if revision == "decade" else "c0ffee") / file
        save_shards(path.parent)
        return str(path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return requests


@pytest.mark.parametrize(
    ("start", "kind", "revision"),
    [
        ("o/r", "model", None),
        ("models/o/r", "model", None),
        ("models/o/r@v1", "model", "v1"),
        ("o/r@v1", "model", "v1"),
        ("o/r@refs/pr/12", "model", "refs/pr/12"),
        ("o/r@refs%2Fpr%2F12", "model", "refs/pr/12"),
        ("datasets/o/r", "dataset", None),
        ("datasets/o/r@refs/pr/1", "dataset", "refs/pr/1"),
    ],
)
def test_an_address_gives_its_commit_and_a_lock_pins_it(fetched, start, kind, revision):
    address = f"hf://{start}/folder/a.safetensors"
    assert load(reading(address)).definition.files.revisions == {address: "c0ffee"}
    assert fetched == [(kind, "o/r", revision, "folder/a.safetensors")]
    locked = reading(address) | {"lock": {"revisions": {address: "decade"}}}
    assert load(locked).definition.files.revisions == {address: "decade"}


def test_only_the_shards_in_use_are_fetched_and_from_the_commit_of_their_index(fetched):
    assert values(with_operators("y = a + c", weights=f"hf://o/r@v1/text/{INDEX}")) == {"y": [4]}
    assert [request[2:] for request in fetched] == [
        ("v1", f"text/{INDEX}"),
        ("c0ffee", "text/a.safetensors"),
        ("c0ffee", "text/c.safetensors"),
    ]


def test_the_files_of_a_branch_come_from_one_commit(fetched):
    files = {"a": "o/r/a", "b": "models/o/r/b", "c": "o/r@v1/c"}
    tensors = {name: {"data": {"file": f"hf://{file}.safetensors"}} for name, file in files.items()}
    assert values(with_operators("y = a + b + c", tensors=tensors)) == {"y": [6]}
    assert [request[2] for request in fetched] == [None, "c0ffee", "v1"]


def test_an_index_as_data():
    save_shards(Path("model"), d="a.safetensors", e="lost.safetensors")
    assert values(reading(f"model/{INDEX}", key="b")) == {"y": [2]}
    assert "does not hold it" in refusal(reading(f"model/{INDEX}", key="d")).cause
    assert "cannot read 'model/lost.safetensors'" in refusal(reading(f"model/{INDEX}", key="e")).cause
    Path(INDEX).write_text("[]")
    assert "no 'weight_map'" in refusal(reading(INDEX)).cause


@pytest.mark.parametrize(
    "shard", ["../a.safetensors", "..\\a.safetensors", "/a.safetensors", "hf://o/r/a.safetensors", INDEX, 3]
)
def test_a_shard_stays_in_its_folder(fetched, shard):
    save_shards(Path("model"), a=shard)
    assert "inside the index's folder" in refusal(with_operators("y = a", weights=f"model/{INDEX}")).cause


def test_a_lock_checks_the_shards_even_behind_the_links_of_a_cache(cli):
    save_shards(Path())
    Path("b.safetensors").rename("blob")
    Path("b.safetensors").symlink_to("blob")
    write("s.yaml", f"weights: {{file: {INDEX}, dtype: f16}}", "tensors: {y: {}}", "operators: [y = a + b]")
    cli("run s.yaml --repeat 1 --out first")
    save_file({"b": np.float32([7])}, "blob")
    cli("run first/spec.lock.yaml --repeat 1 --out second")
    report = report_in("second")
    assert (report["outputs"][0]["dtype"], report["outputs"][0]["preview"]) == ("f16", "[8.0]")
    assert "b.safetensors of input 'b' differs from the lock's" in report["warnings"][0]


def test_the_weights_of_an_include_are_fetched_only_if_they_are_used(fetched, cli):
    save_shards(Path())
    write("library.yaml", "weights: hf://o/r/b.safetensors", "tensors: {x: {shape: [1], dtype: f32}}")
    own = {"include": "library.yaml", "weights": "a.safetensors", "tensors": {"y": {}}}
    pipeline = dynfuse.compile(own | {"operators": ["y = x + a"]}, device="cpu")
    assert pipeline.run({"x": np.float32([5])})["y"].tolist() == [6]
    write("s.yaml", "include: library.yaml", "tensors: {y: {}}", "operators: [y = -x]")
    assert cli("run s.yaml --repeat 1 --input x=c.safetensors --out run").status == 0
    assert fetched == []

    for declared in ({}, {"b": {"shape": [1], "dtype": "f32"}}):
        spec = own | {"tensors": {"y": {}, **declared}, "operators": ["y = x + b"]}
        assert dynfuse.compile(spec, device="cpu").run({"x": np.float32([5])})["y"].tolist() == [7]
