from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import DOUBLE, write


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
def test_recorded_files_pass_until_the_result_changes(cli, suffix):
    rest = f"sweep: {{factor: [1, 2]}}\nexpect: {{tensors: {{scaled: {{file: 'wanted/$factor.{suffix}'}}}}}}"
    write("specs/s.yaml", DOUBLE, rest)
    assert "--update-expected" in cli("run specs").err
    assert cli("run specs --update-expected").status == 0
    assert {path.name for path in Path("specs/wanted").iterdir()} == {f"1.{suffix}", f"2.{suffix}"}
    assert cli("run specs").status == 0
    write("specs/s.yaml", DOUBLE, rest, "seed: 1")
    assert [cli(f"run specs {flag}").status for flag in ("", "--update-expected", "")] == [1, 0, 0]


def test_points_may_share_a_file_only_if_they_agree(cli):
    write("s.yaml", DOUBLE, "expect: {tensors: {scaled: {file: y.npy}}}")
    done = cli("run s.yaml --update-expected --sweep factor=1,2")
    assert (done.status, Path("y.npy").exists()) == (2, False)
    assert "at factor=1 and 'scaled' of s at factor=2 differ" in done.err
    assert cli("run s.yaml --update-expected --sweep factor=1,1.0000001").status == 0
    assert Path("y.npy").exists()


def test_an_archive_keeps_its_other_entries_and_input_data_is_safe(cli):
    np.savez("data.npz", x=np.float32([1, -2, 3]))
    spec = DOUBLE.replace("{random: normal}", "{file: data.npz}")
    write("s.yaml", spec, "expect: {tensors: {y: {file: data.npz, key: x}}}")
    assert "would replace input data" in cli("run s.yaml --update-expected").err
    write("s.yaml", spec, "expect: {tensors: {y: {file: data.npz}}}")
    assert cli("run s.yaml --update-expected").status == 0
    assert {key: array.tolist() for key, array in np.load("data.npz").items()} == {
        "x": [1, -2, 3],
        "y": [2, 0, 6],
    }


def test_a_run_that_fails_another_check_is_not_recorded(cli):
    write("s.yaml", DOUBLE, "expect: {max_kernels: 0, tensors: {y: {file: y.npy}}}")
    assert (cli("run s.yaml --update-expected").status, Path("y.npy").exists()) == (1, False)
