import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from dynfuse.experiments.records import schema_text
from tests.support.commands import DOUBLE, python, report_in, write

jsonschema = pytest.importorskip("jsonschema")
SCHEMA = Path(__file__).parents[2] / "schemas" / "report.schema.json"


def test_a_run_fills_a_new_folder(cli):
    write("double.yaml", DOUBLE)
    np.save("x.npy", np.array([-1, 2, 3, 4], np.float32))
    done = cli("run double.yaml --input x=x.npy --set factor=3 --keep scaled --check --repeat 4")
    assert done.status == 0
    assert "y: f32[4] = [0.0, 6.0, 9.0, 12.0]" in done.out
    assert len(done.out.splitlines()) <= 24
    (folder,) = Path("outputs/double").iterdir()
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*.*")}
    assert names == {"outputs.npz", "report.json", "report.html", "spec.lock.yaml", "kernels/1-y.cl"}
    assert np.load(folder / "outputs.npz")["scaled"].tolist() == [-3, 6, 9, 12]
    report = report_in(folder)
    jsonschema.validate(report, json.loads(SCHEMA.read_text()))
    assert (report["format"], report["status"], report["params"]) == (2, "passed", {"n": 4, "factor": 3})
    assert report["device"]["type"] == "cpu"
    assert report["memory"] == {"core_bytes": 48, "auxiliary_bytes": 0}
    assert len(report["timing"]["samples_us"]) == 4
    (kernel,) = report["kernels"]
    assert (kernel["stage"], kernel["operators"], kernel["launches"]) == ("run", ["scaled", "y"], 1)
    assert kernel["origin"] == "default"
    lock = yaml.safe_load((folder / "spec.lock.yaml").read_text())["lock"]
    assert [kernel["configuration"]] == list(lock["kernels"].values())
    assert [check["name"] for check in report["checks"]] == ["reference y", "reference scaled"]


def test_the_schema_is_current():
    assert SCHEMA.read_text() == schema_text()


def test_json_is_the_saved_report_and_nothing_else(cli):
    write("s.yaml", DOUBLE)
    done = cli("run s.yaml --json --no-save --out here --set factor=.inf")
    assert done.json == report_in("here")
    assert done.json["params"]["factor"] == "Infinity"
    assert not Path("here/outputs.npz").exists()


def test_max_kernels_is_checked_only_with_fusion(cli):
    write("s.yaml", DOUBLE, "expect: {max_kernels: 0}")
    assert cli("run s.yaml").status == 1
    unfused = cli("run s.yaml --no-fuse --json")
    assert (unfused.status, len(unfused.json["kernels"]), unfused.json["checks"]) == (0, 2, [])


def test_bf16_and_awkward_names_are_saved(cli):
    write(
        "s.yaml",
        """
        tensors: {x: {dtype: bf16, data: {values: [1.5]}}, file: {}, total: {}, none: {}}
        operators: [file = -x, total = sum(x), "none = x[:0]"]
        """,
    )
    assert cli("run s.yaml --check --out o").status == 0
    saved = np.load("o/outputs.npz")
    assert (saved["file"].dtype, saved["file"].tolist()) == (np.float32, [-1.5])
    assert (saved["total"].shape, saved["none"].shape) == ((), (0,))


def test_a_bad_spec_is_shown_with_its_place(cli):
    write("s.yaml", DOUBLE.replace("relu", "rellu"))
    done = cli("run s.yaml")
    first, line, caret = done.err.splitlines()
    assert (done.status, done.out) == (2, "")
    assert first.startswith("s.yaml:7:9: error: ") and "did you mean 'relu'" in first
    assert line.index("rellu") == caret.index("^")
    error = {"cause": first.partition("error: ")[2], "file": "s.yaml", "line": 7, "column": 9}
    assert cli("run s.yaml --json").json == {"status": "error", "error": error}
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("missing.yaml", 2, "cannot read the spec"),
        ("empty", 2, "no .yaml or .yml file"),
        ("s.yaml --set facter=1", 2, "did you mean 'factor'"),
        ("s.yaml --set factor", 2, "NAME=VALUE"),
        ("s.yaml --set factor=[1", 2, "cannot read the value"),
        ("s.yaml --input z=s.npy", 2, "unknown input 'z'"),
        ("s.yaml --input x=gone.npy", 2, "no such file"),
        ("s.yaml --keep scald", 2, "did you mean 'scaled'"),
        ("s.yaml --target cuda", 2, "unknown target"),
        ("s.yaml --repeat 0", 2, "--repeat"),
        ("s.yaml --chek", 2, "--check"),
        ("s.yaml --resume", 2, "--out"),
        ("s.yaml --tuning s.yaml", 2, "not JSON"),
        ("s.yaml --out s.npy/run", 2, "is a file"),
        ("s.yaml --set n=2**45", 2, "device memory"),
        ("s.yaml --device abacus", 3, "no OpenCL device matches"),
    ],
)
def test_refusals(cli, arguments, status, cause):
    write("s.yaml", DOUBLE)
    np.save("s.npy", np.zeros(3))
    Path("empty").mkdir()
    done = cli(f"run {arguments} --json")
    assert (done.status, done.json["status"]) == (status, "error")
    assert cause in done.json["error"]["cause"]


def test_a_failed_check_gives_the_worst_element(cli):
    write(
        "s.yaml",
        """
        tensors: {x: {data: {values: [[1, 2], [3, 4]]}}, y: {}}
        operators: [y = x + 1]
        expect: {tensors: {y: {values: [[2, 3.1], [9, 5]]}}}
        """,
    )
    done = cli("run s.yaml --out o")
    assert (done.status, report_in("o")["status"]) == (1, "failed")
    assert "2 of 4 elements miss; the worst, at [1, 0], is 4.0 but should be 9.0" in done.out
    assert "every kernel agrees with the reference" in done.out


@pytest.mark.parametrize(
    ("formula", "wanted", "status"),
    [
        ("y = x + w", "unknown tensor", 0),
        ("y = x + w", "cycle", 1),
        ("y = x + 1", "cycle", 1),
        ("y = gather(x, i)", "out of range", 0),
    ],
)
def test_an_expected_error(cli, formula, wanted, status):
    tensors = "tensors: {x: {data: {values: [1]}}, i: {dtype: i32, data: {values: [5]}}, y: {}}"
    write("s.yaml", tensors, f"operators: ['{formula}']", f"expect: {{error: {wanted}}}")
    done = cli("run s.yaml --json")
    assert (done.status, done.json["checks"][0]["passed"]) == (status, status == 0)
    jsonschema.validate(done.json, json.loads(SCHEMA.read_text()))


def test_all_specs_run_and_the_highest_status_is_returned(cli):
    write("a/bad.yaml", "operators: 3")
    write("a/deep/fails.yml", DOUBLE, "expect: {max_kernels: 0}")
    write("a/good.yaml", DOUBLE)
    write("b/good.yaml", DOUBLE)
    done = cli("run a b a/good.yaml --out a/runs --json")
    assert done.status == 2
    assert [(each["name"], each["status"]) for each in done.json] == [
        ("bad", "error"),
        ("fails", "failed"),
        ("good", "passed"),
        ("good", "passed"),
    ]
    assert {path.parent.name for path in Path("a/runs").rglob("report.json")} == {"fails", "good", "good-2"}
    again = cli("run a")
    assert "1 error, 1 failed, 1 passed" in again.out, "the locks below it are not run"
    assert "bad.yaml:1:12: error" in again.err


def test_a_tuning_is_saved_and_used(cli, tmp_path, monkeypatch):
    def origins(flags):
        done = cli(f"run s.yaml --json --target portable {flags}")
        return [kernel["origin"] for kernel in done.json["kernels"]]

    write("s.yaml", DOUBLE.replace("n: 3", "n: 40000"))
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path / "cache"))
    assert origins("--out default") == ["default"]
    assert origins("--tune --save-tuning t.json") == ["tuned"]
    assert origins("") == ["cache"]
    assert origins("--tuning t.json") == ["file"]
    locked = cli("run default/spec.lock.yaml --json").json["kernels"][0]
    assert locked["origin"] == "lock"
    assert locked["configuration"] == report_in("default")["kernels"][0]["configuration"]


def test_help_does_not_import_the_compiler():
    done = python("-X", "importtime", "-m", "dynfuse.cli", "run", "--help")
    assert (done.status, "--update-expected" in done.out) == (0, True)
    assert not any(module in done.err for module in ("numpy", "pyopencl", "dynfuse.spec"))
