import errno

import pytest

from dynfuse.atomic_write import replacing
from dynfuse.errors import SpecError


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_of_two_writers_at_once_the_last_to_finish_wins(tmp_path):
    path = tmp_path / "new" / "file.txt"
    with replacing(path) as slow:
        slow.write_text("slow")
        with replacing(path) as quick:
            quick.write_text("quick")
        assert path.read_text() == "quick"
    assert contents(path.parent) == {"file.txt": "slow"}


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), SpecError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_only_the_old_file(tmp_path, error, raised):
    (path := tmp_path / "file.txt").write_text("old")
    with pytest.raises(raised), replacing(path) as draft:
        draft.write_text("half of the new")
        raise error
    assert contents(tmp_path) == {"file.txt": "old"}


def test_the_error_names_the_file_and_not_its_draft(tmp_path):
    (path := tmp_path / "folder").mkdir()
    with pytest.raises(SpecError, match="folder: cannot write here"), replacing(path) as draft:
        draft.write_text("text")
