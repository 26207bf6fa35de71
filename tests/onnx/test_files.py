"""Models as files: `dynfuse import`, `dynfuse-run model.onnx` and `include`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import dynfuse
from dynfuse.cli.app import main, run_main
from dynfuse.onnx import Backend
from dynfuse.onnx_import import variants
from dynfuse.runtime.compilation.cache import cache_folder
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


def test_a_refused_model_can_be_cut_where_the_hint_says(model, capsys):
    text = """(float[n, 3] x, int64[1] k) => (y, z) {
        a = Exp(x) b = Less(a, one) places = NonZero(b)
        picked = Gather(a, places) y = Tile(picked, k) z = Neg(x)
    }"""
    onnx.save(parse(text, one=np.float32([1])), "net.onnx")
    assert main(["import", "net.onnx"]) == 2
    assert "dynfuse import --outputs b,a,z" in " ".join(capsys.readouterr().err.split())
    assert main(["import", "net.onnx", "--outputs", "b,a", "--outputs", "z"]) == 0
    x = sample(2, 3)
    assert_agrees(dynfuse.run_reference("net.yaml", {"x": x}), {"b": x < 0, "a": np.exp(x), "z": -x})
    assert main(["import", "net.onnx", "--outputs", "placed", "-o", "other.yaml"]) == 2
    assert "did you mean 'places'" in capsys.readouterr().err


def test_a_hint_names_only_the_first_tensors_of_a_wide_cut():
    branches = " ".join(f"b{at} = Neg(x) c{at + 1} = Add(c{at}, b{at})" for at in range(20))
    model = parse(f"(int64[3] x) => (c20) {{ a = Abs(x) c0 = NonZero(a) {branches} }}")
    with pytest.raises(dynfuse.SpecError, match=r"--outputs a,b0,.*,b10\n  later nodes also read 9 more"):
        Backend.prepare(model)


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


def saved(text, **weights):
    onnx.save(model := parse(text, **weights), "net.onnx")
    return model


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        ("y = MatMul(x, w)", sample(3, 3), sample(3, 3, seed=1)),
        ("y = MatMul(x, w)", sample(3, 2), sample(3, 2, seed=1)),
        ("y = MatMul(x, w)", sample(3, 2), sample(3, 3)),
        ("y = Gemm(x, w)", sample(3, 3), sample(3, 3, seed=1)),
        ("p = MatMul(x, w) y = Add(p, w)", sample(3, 3), sample(3, 3, seed=1)),
        ("t = Transpose(w) e = Exp(t) y = Add(x, e)", sample(3, 3), sample(3, 3, seed=1)),
        ("y = Mul(x, w)", np.float32(2), np.float32(3)),
        ("y = Clip(x, w)", np.float32(0), np.float32(0.5)),
        ("y = Reshape(x, w)", np.int64([1, 9]), np.int64([9, 1])),
        ("y = Where(w, x, zero)", np.ones(3, bool), np.array([True, False, True])),
    ],
)
def test_a_constant_replaces_the_initializer(model, body, old, new):
    text, x = f"(float[n, 3] x) => (y) <float zero = {{0}}> {{ {body} }}", {"x": sample(3, 3, seed=2)}
    saved(text, w=old)
    wanted = expected(parse(text, w=new), x)
    for spec in ("net.onnx", {"include": "net.onnx"}):
        assert_agrees(dynfuse.run_reference(spec, x, constants={"w": new}), wanted)


def test_a_matrix_that_fits_only_transposed_is_the_specs_own(model):
    w = sample(30, 40, seed=1)
    y = dynfuse.run_reference("net.onnx", {"x": X}, constants={"w": w})["y"]
    np.testing.assert_allclose(y, np.maximum(X @ w.T, 0).reshape(1, -1), atol=1e-5)


BRANCH = """(float[n, 3] x) => (y) <int64[1] first = {0}, int64[1] one = {1}> {
    p = MatMul(x, w) sizes = Shape(x) size = Gather(sizes, first) single = Equal(size, one)
    y = If(single) <
        then_branch = a () => (s) { s = Squeeze(p, first) }, else_branch = b () => (k) { k = Neg(p) }
    >
}"""


def test_a_branch_on_a_size_is_taken_for_each_shape(model):
    model = saved(BRANCH, w=sample(3, 3))
    pipeline = dynfuse.compile("net.onnx", device="cpu")
    Path("net.onnx").rename("moved.onnx")
    for x in ({"x": sample(2, 3)}, {"x": sample(1, 3)}):
        assert_agrees(pipeline.run(x), expected(model, x))
        assert_agrees(dynfuse.run_reference({"include": "moved.onnx"}, x), expected(model, x))


@pytest.mark.parametrize(
    ("text", "plans"),
    [("(float[n, 3] x) => (float[n, 3] y) { y = MatMul(x, w) }", 1), (BRANCH, 3)],
    ids=["general", "by size"],
)
def test_an_included_model_serves_a_range_unless_it_branches_on_its_size(model, text, plans):
    model = saved(text, w=sample(3, 3))
    pipeline = dynfuse.compile({"include": "net.onnx", "buckets": {"n": [4]}}, device="cpu")
    for rows in (2, 3, 4):
        x = {"x": sample(rows, 3)}
        assert_agrees(pipeline.run(x), expected(model, x))
    assert len(pipeline._engines.for_arrays()._by_graph) == plans


def test_the_size_of_a_branch_is_not_guessed_where_an_operator_writes_the_input(model):
    model, x = saved(BRANCH, w=sample(3, 3)), sample(2, 3)
    spec = {
        "include": "net.onnx",
        "tensors": {"a": {}, "x": {"memory": "auxiliary"}},
        "operators": ["x = -a"],
    }
    assert_agrees(dynfuse.run_reference(spec, {"a": x}, {"n": 2}), expected(model, {"x": -x}))
    for params, cause in (({}, "the param 'n' has no default"), ({"n": 5}, r"'x' is shaped \[2, 3\]")):
        with pytest.raises(dynfuse.SpecError, match=cause):
            dynfuse.run_reference(spec, {"a": x}, params)


def test_the_command_line_replaces_and_branches_and_its_lock_repeats_that(model, capsys):
    saved(BRANCH, w=sample(3, 3))
    x, w = sample(2, 3), sample(3, 3, seed=1)
    np.savez("given.npz", x=x, w=w)
    inputs = ["--input", "x=given.npz", "--input", "w=given.npz"]
    assert run_main(["net.onnx", *inputs, "--device", "cpu", "--out", "first"]) == 0
    assert run_main(["first/spec.lock.yaml", "--device", "cpu", "--out", "second"]) == 0
    assert "differs" not in "".join(capsys.readouterr())
    for folder in ("first", "second"):
        assert_agrees(dict(np.load(f"{folder}/outputs.npz")), {"y": -x @ w})


@pytest.fixture
def imports(monkeypatch, tmp_path):
    """The sizes of those that have been made, since the cache was empty."""
    made, make = [], variants.import_model
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(variants, "import_model", lambda *given: made.append(given[2].sizes) or make(*given))
    return made


def test_a_model_is_imported_once_for_each_size_that_it_must_know(model, imports):
    model = saved(BRANCH, w=sample(3, 3))
    for x in [{"x": sample(2, 3)}, {"x": sample(1, 3)}] * 2:
        assert_agrees(dynfuse.run_reference("net.onnx", x), expected(model, x))
    assert imports == [{}, {"n": 1}, {"n": 2}]


@pytest.mark.parametrize("is_external", [False, True])
def test_a_model_is_imported_again_if_it_or_the_cache_has_changed(model, imports, is_external):
    def check(seed):
        model = parse("(float[n, 40] x) => (y) { y = MatMul(x, w) }", w=sample(40, 200, seed=seed))
        wanted = expected(model, {"x": X})
        Path("net.data").unlink(missing_ok=True)
        onnx.save(model, "net.onnx", save_as_external_data=is_external, location="net.data")
        assert_agrees(dynfuse.run_reference("net.onnx", {"x": X}), wanted)
        return len(imports)

    assert [check(0), check(0), check(1), check(0)] == [1, 1, 2, 2]
    for entry in cache_folder("imports").iterdir():
        if entry.stat().st_size > 40 * 200 * 4:
            entry.write_bytes(entry.read_bytes()[:-4] + bytes(4))
    assert [check(0), check(0)] == [3, 3]


def test_a_damaged_copy_of_the_weights_is_written_again(model, imports):
    arguments = ["net.onnx", "--device", "cpu", "--repeat", "1", "--out"]
    assert run_main([*arguments, "first"]) == 0
    (copy,) = cache_folder("models").iterdir()
    whole = copy.read_bytes()
    copy.write_bytes(whole[:-400] + bytes(400))
    assert run_main([*arguments, "second"]) == 0
    assert copy.read_bytes() == whole


def test_an_input_may_be_an_output(model):
    model = saved("(float[n, 40] x) => (float[n, 40] x, y) { y = Neg(x) }")
    for got in (
        dynfuse.compile("net.onnx", device="cpu").run({"x": X}),
        dynfuse.run_reference("net.onnx", {"x": X}),
    ):
        assert_agrees(got, {"x": X, "y": -X})
    np.testing.assert_array_equal(Backend.prepare(model).run([X])["x"], X)


@pytest.fixture
def external(model):
    wanted = expected(model, {"x": X})
    Path("repo/snapshots/main/onnx").mkdir(parents=True)
    path = Path("repo/snapshots/main/onnx/net.onnx")
    onnx.save(model, path, save_as_external_data=True, location="net.data")
    return path, wanted


@pytest.mark.parametrize("linked", [["net.data"], ["net.onnx", "net.data"]])
def test_external_data_behind_the_links_of_a_hub_cache(external, linked):
    path, wanted = external
    Path("repo/blobs").mkdir()
    for number, name in enumerate(linked):
        path.with_name(name).rename(f"repo/blobs/{number}")
        path.with_name(name).symlink_to(f"../../../blobs/{number}")
    assert_agrees(dynfuse.run_reference(path, {"x": X}), wanted)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "../outside.data", "no path inside the model's folder"),
        ("location", "{folder}/net.data", "no path inside the model's folder"),
        ("location", "link.data", "a link that leads out"),
        ("location", "", "no such file"),
        ("offset", "99999", "cannot read its data"),
        ("offset", "far", "cannot read its data"),
        ("length", "8", "cannot read its data"),
    ],
)
def test_bad_external_data_is_refused(external, key, value, cause):
    path, _ = external
    path.parent.with_name("outside.data").write_bytes(path.with_name("net.data").read_bytes())
    path.with_name("link.data").symlink_to("../outside.data")
    model = onnx.load(path, load_external_data=False)
    (entry,) = (each for each in model.graph.initializer[0].external_data if each.key == key)
    entry.value = value.format(folder=path.parent.absolute())
    path.write_bytes(model.SerializeToString())
    with pytest.raises(dynfuse.SpecError, match=f"'w'.*{cause}"):
        dynfuse.compile(path)


def test_without_a_cache_the_run_folder_takes_the_weights(model, tmp_path):
    Path("file").touch()
    np.save("x.npy", X)
    caches = dict.fromkeys(("DYNFUSE_CACHE_DIR", "XDG_CACHE_HOME"), str(tmp_path / "file/cache"))
    Path("temporary").mkdir()
    command = [Path(sys.executable).with_name("dynfuse-run"), "net.onnx", "--input=x=x.npy", "--device=cpu"]
    environment = os.environ | caches | {"TMPDIR": str(tmp_path / "temporary")}
    subprocess.run([*command, "--out=first"], env=environment, check=True)
    assert not list(Path("temporary").glob("dynfuse*"))
    Path("first").rename("moved")
    for _ in range(2):
        assert run_main(["moved/spec.lock.yaml", "--device=cpu", "--out=moved"]) == 0
        assert_agrees(dict(np.load("moved/outputs.npz")), expected(model, {"x": X}))


def test_a_large_divisor_is_not_taken_for_a_mask(model, capsys):
    text = "(float[2] x) => (y) { large = Mul(x, w) y = Div(large, d) }"
    saved(text, w=np.float32(5e4), d=np.float32(1e9))
    assert main(["import", "net.onnx", "--precision", "f16"]) == 0
    y = dynfuse.compile("net.yaml", device="cpu").run({"x": np.float32([1, -1])})["y"]
    np.testing.assert_array_equal(y, np.float16([5e-5, -5e-5]))
    saved(text, w=np.float32(1), d=np.float32([1e9, 1]))
    assert main(["import", "net.onnx", "--precision", "f16", "-o", "other.yaml"]) == 2
    assert "'d' holds numbers too large" in capsys.readouterr().err
