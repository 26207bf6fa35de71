import pytest
from typer.testing import CliRunner

from benchmarks import __main__ as command
from benchmarks.results import Results
from dynfuse.tuning import read_tuning

pytest.importorskip("torch")

TINY = ["--device", "cpu", "--peers", "recorded", "--set", "rows=8", "--set", "columns=64"]


@pytest.fixture(autouse=True)
def repository(monkeypatch, tmp_path):
    (tmp_path / "peers.json").write_bytes(command.PEERS.read_bytes())
    for name in ("RESULTS", "PEERS", "TUNING"):
        monkeypatch.setattr(command, name, tmp_path / f"{name.lower()}.json")


def invoke(*arguments):
    return CliRunner().invoke(command.app, list(map(str, arguments)), catch_exceptions=False)


def test_rows_are_checked_timed_and_merged_though_one_fails(monkeypatch, tmp_path):
    monkeypatch.setattr("benchmarks.definitions.bias_gelu", lambda tensors, _: tensors["x"])
    out = tmp_path / "run"
    assert invoke("run", "bias_gelu", "chain", "chain_cpu", "--tune", *TINY, "--out", out).exit_code == 1
    assert invoke("merge", out).exit_code == 0

    rows = Results.read(command.RESULTS).rows
    assert all("results miss" in run.error and run.ratio is None for run in rows["bias_gelu"].values())
    assert [run.peers.best for run in rows["chain"].values()] == ["eager", "eager"]
    assert [run.peers.best for run in rows["chain_cpu"].values()] == ["NumPy", "NumPy"]
    assert read_tuning(command.TUNING) == read_tuning(out / "tuning.json")
    assert "chain, default rows=8 columns=64: " in (out / "details.txt").read_text()
