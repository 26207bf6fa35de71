import errno
import os
from pathlib import Path

import pytest

from dynfuse.experiments.store import folders
from tests.support.commands import DOUBLE, python, report_in, snapshot, write


@pytest.fixture
def earlier(cli):
    write("s.yaml", DOUBLE)
    assert cli("run s.yaml --no-fuse --out o").status == 0
    return snapshot("o")


def test_a_second_run_replaces_only_what_the_first_wrote(cli, earlier):
    mine = [write("o/notes.txt", "mine"), write("o/kernels/mine.cl", "mine")]
    assert cli("run s.yaml --out o --no-save").status == 0
    assert [path.read_text() for path in mine] == ["mine\n"] * 2
    assert {path.name for path in Path("o/kernels").iterdir()} == {"1-y.cl", "mine.cl"}
    assert not Path("o/outputs.npz").exists()


def test_a_summary_leaves_a_run_in_the_same_folder_alone(cli, earlier):
    assert cli("run s.yaml --out o --sweep factor=1,2").status == 0
    del earlier[Path("o/.dynfuse.json")]
    assert snapshot("o").items() >= earlier.items()


@pytest.mark.parametrize("name", ["report.json", "outputs.npz", "kernels/1-y.cl", "kernels"])
def test_a_file_of_the_users_is_never_replaced(cli, name):
    mine = write(f"o/{name}", "mine")
    done = cli("run --out o", write("s.yaml", DOUBLE))
    assert (done.status, mine.read_text()) == (2, "mine\n")
    assert not folders.is_complete_run(Path("o"))


def test_an_edited_manifest_cannot_reach_outside_its_folder(cli):
    write("o/.dynfuse.json", '{"format": 1, "files": {"run": ["../s.yaml"]}}')
    assert cli("run --out o", write("s.yaml", DOUBLE)).status == 0
    assert Path("s.yaml").exists()


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(errno.ENOSPC, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_failed_write_loses_nothing(cli, earlier, monkeypatch, failure, status):
    def write_some(arrays, file):
        file.write(b"half")
        raise failure

    monkeypatch.setattr(folders, "write_npz", write_some)
    for out in ("o", "new"):
        done = cli(f"run s.yaml --out {out}")
        assert (done.status, "Traceback" in done.err) == (status, False)
    assert snapshot("o").items() >= earlier.items()
    assert snapshot("o").keys() - earlier.keys() == {Path("o/dynfuse-outdated.txt")}
    assert sorted(os.listdir()) == ["o", "s.yaml"]  # noqa: PTH208


def test_an_interruption_while_files_move_in_still_leaves_a_whole_run(cli, earlier, monkeypatch):
    interruptions = [KeyboardInterrupt()]

    def replace(path, target, original=Path.replace):
        if target.name == "outputs.npz" and interruptions:
            raise interruptions.pop()
        return original(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    assert cli("run s.yaml --out o").status == 130
    assert folders.is_complete_run(Path("o"))
    assert len(report_in("o")["kernels"]) == 1


def test_a_kill_while_writing_leaves_nothing_that_looks_complete(cli, earlier):
    script = (
        "import os; from dynfuse.cli.app import run_main; from dynfuse.experiments.store import folders;"
        "folders.write_npz = lambda arrays, file: os._exit(9); run_main(['s.yaml', '--out', 'o'])"
    )
    assert python("-c", script).status == 9
    assert snapshot("o").items() >= earlier.items()
    assert list(Path().rglob("report.json")) == [Path("o/report.json")]
    assert cli("run s.yaml --out o").status == 0
