import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from dynfuse.spec import read_value
from dynfuse.spec.yaml.writer import write_yaml
from tests.support.commands import DOUBLE, report_in, write


@pytest.fixture
def project(cli):
    """Files named from a block, from two specs' weights, from an expectation and from the command line."""
    write(
        "my $project/parts/layers.yaml",
        """
        weights: shift.npz
        blocks:
          layer:
            inputs: [x]
            tensors: {w: {constant: true, data: {file: "w$index.npy"}}}
            operators: [y = tanh(x @ w) + shift]
            output: y
        """,
    )
    write(
        "my $project/model.yaml",
        """
        name: costs $$5
        include: parts/layers.yaml
        weights: {file: gain.npz, dtype: f32}
        seed: 7
        params: {rows: null, label: none, power: -3, square: $power ** 2}
        sweep: {power: [-3]}
        tensors:
          x: {shape: [$rows, 4], dtype: f32}
          noise: {shape: [4], constant: true, data: {random: normal}}
          y: {}
          nine: {}
        operators:
          - h = layer(x, repeat=2)
          - y = softmax(h * gain + noise)
          - nine = sum(gain) * 0 + $square
        expect: {tensors: {nine: {values: $square}, h/0/y: {file: h.npy, atol: 9}}}
        """,
    )
    generator = np.random.default_rng(0)
    for name in ("parts/w0", "parts/w1"):
        np.save(f"my $project/{name}.npy", generator.normal(size=(4, 4)).astype(np.float32))
    np.savez("my $project/parts/shift.npz", shift=np.float32([1, 2, 3, 4]))
    np.savez("my $project/gain.npz", gain=np.float64([4, 3, 2, 1]))
    np.save("my $project/h.npy", np.zeros((5, 4)))
    np.save("x.npy", generator.normal(size=(5, 4)))
    flags = "--input x=x.npy --keep y/mul.1 --keep h --no-fuse --target portable --set power=-3 --out first"
    done = cli(f"run {flags} --set", "label='1e-5 $x'", "my $project/model.yaml")
    assert done.status == 0, done
    return Path("first").absolute()


def test_a_lock_repeats_the_run_from_anywhere(cli, project, monkeypatch):
    Path("elsewhere/below").mkdir(parents=True)
    shutil.copy(project / "spec.lock.yaml", "elsewhere/below")
    for spec in Path("my $project").rglob("*.yaml"):
        spec.unlink()
    monkeypatch.chdir("elsewhere")
    assert cli("run below/spec.lock.yaml --out second").status == 0
    first, second = report_in(project), report_in("second")
    assert (second["name"], second["target"], second["warnings"]) == ("costs $5", "portable", [])
    assert second["params"] == first["params"] == {"rows": 5, "label": "1e-5 $x", "power": -3, "square": 9}
    assert second["outputs"] == first["outputs"]
    assert second["checks"] == first["checks"]
    assert {kernel["origin"] for kernel in second["kernels"]} == {"lock"}
    # It lies one folder deeper.
    rewritten = Path("second/spec.lock.yaml").read_text().replace("../../", "../")
    assert yaml.safe_load(rewritten) == yaml.safe_load((project / "spec.lock.yaml").read_text())


def test_a_lock_says_which_file_has_changed(cli, project):
    lock = yaml.safe_load((project / "spec.lock.yaml").read_text())["lock"]
    assert lock["inputs"]["x"] == hashlib.sha256(Path("x.npy").read_bytes()).hexdigest()
    np.save("x.npy", np.zeros((5, 4)))
    (warning,) = cli("run first/spec.lock.yaml --json").json["warnings"]
    assert "x.npy of input 'x' differs" in warning


@pytest.mark.parametrize(
    ("field", "value", "warning"),
    [
        ("device", "abacus", "the device differs from the lock's: it was 'abacus'"),
        ("driver", "0.1", "the driver differs"),
        ("inputs", {"x": "0"}, "the data of input 'x' differs"),
        ("kernels", {"other": {}}, "no configuration for 1 of 1 kernels"),
        ("kernels", None, "is stale; using the default"),
    ],
)
def test_a_lock_says_what_else_differs(cli, field, value, warning):
    cli("run --out first", write("s.yaml", DOUBLE))
    spec = yaml.safe_load(Path("first/spec.lock.yaml").read_text())
    spec["lock"][field] = value or {key: {"odd": 1} for key in spec["lock"]["kernels"]}
    done = cli("run", write("edited.yaml", yaml.safe_dump(spec)))
    assert (done.status, warning in done.out) == (0, True)


def test_a_lock_pins_the_revision_on_the_hub(cli, monkeypatch, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    latest = "aaa"

    def download(repository, file, revision):
        path = tmp_path / "snapshots" / (revision or latest) / file
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.float32([len(path.parent.name)]))
        return path

    monkeypatch.setattr(hub, "hf_hub_download", download)
    write("s.yaml", "tensors: {x: {data: {file: 'hf://owner/model/x.npy'}}, y: {}}", "operators: [y = -x]")
    assert "[-3.0]" in cli("run s.yaml --out first").out
    latest = "bbbb"
    assert "[-4.0]" in cli("run s.yaml").out
    assert "[-3.0]" in cli("run first/spec.lock.yaml").out


ADDRESS, CACHED = "hf://owner/net/onnx/model.onnx", "models--owner--net/snapshots/abc123/onnx/model.onnx"


@pytest.mark.parametrize("name", [ADDRESS, CACHED])
@pytest.mark.parametrize("is_included", [False, True], ids=["direct", "included"])
def test_a_lock_names_the_revision_of_a_model(cli, monkeypatch, tmp_path, name, is_included):
    hub, onnx = pytest.importorskip("huggingface_hub"), pytest.importorskip("onnx")
    graph = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(graph), write(CACHED, ""))
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, file, revision: tmp_path / CACHED)
    np.save("x.npy", np.float32([1, 2]))
    spec = write("s.yaml", f"include: {name}") if is_included else name
    assert "[-1.0, -2.0]" in cli("run --input x=x.npy --out first", spec).out
    assert cli("run first/spec.lock.yaml --out second").status == 0
    for folder in ("first", "second"):
        lock = yaml.safe_load(Path(folder, "spec.lock.yaml").read_text())["lock"]
        assert lock["revisions"] == {ADDRESS: "abc123"}


def test_a_model_that_cannot_be_fetched_is_refused_by_its_address(cli):
    error = cli("run hf://model.onnx --json").json["error"]
    assert (error["file"], "should have the form" in error["cause"]) == ("hf://model.onnx", True)


def test_written_yaml_reads_back_the_same():
    data = {"<<": ["1e-5", "0o17", "09", "no", "null", "", "é: #", "a = b", 1e-5, -np.inf, 2**70, None, True]}
    assert read_value(write_yaml(data)) == data
