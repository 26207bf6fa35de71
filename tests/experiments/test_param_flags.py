from pathlib import Path

import numpy as np
import pytest

from dynfuse.experiments.param_flags import read_assignments
from dynfuse.spec import read_document
from tests.support.commands import write

TEXTS = ["007", "1.10", "1e3", "0x10", "+5", "7", "true", "null", ".inf", "no"]


def read(default, typed, several="1"):
    document = read_document({"params": {"heads": 2, "word": "a", "p": default}})
    given, swept = read_assignments(document, {"p": typed}, {"p": [several]})
    return given["p"], swept["p"]


@pytest.mark.parametrize("default", ["001", "1", "1.0", "final", "", "$word", "step_$heads"])
def test_a_param_whose_default_is_text_takes_values_as_typed(default):
    texts = [*TEXTS, "a: b", "take #2", "*", "@home"]
    assert [read(default, text)[0] for text in texts] == texts
    assert read(default, "x", ", ".join(TEXTS))[1] == TEXTS
    assert read(default, "'0, 1'", "'0, 1',[1, 2]") == ("0, 1", ["0, 1", [1, 2]])
    assert read(default, "[1, 2]")[0] == [1, 2]


def test_swept_texts_may_be_questions():
    assert read("hello", "x", "why?,how so? now")[1] == ["why?", "how so? now"]


@pytest.mark.parametrize("default", [1, None, True, [1], "2**10", "$heads * 64", "$heads", "inf"])
def test_any_other_takes_yaml(default):
    assert read(default, "007", "1.10,true,'007'") == (7, [1.1, True, "007"])


def test_text_reaches_paths_folders_and_locks_through_an_include(cli):
    write("part_01.yaml", "params: {tag: '001'}", "tensors: {x: {data: {file: 'step_${tag}.npy'}}}")
    write(
        "s.yaml", "params: {part: none}", "include: part_$part.yaml", "tensors: {y: {}}", "operators: [y = x]"
    )
    for number, tag in enumerate(["007", "7"]):
        np.save(f"step_{tag}.npy", np.float32([number]))
    assert cli("run s.yaml --set part=01 --sweep tag=007,7 --out o").status == 0
    assert {path.parent.name: np.load(path)["y"].item() for path in Path("o").rglob("*.npz")} == {
        "tag=007": 0,
        "tag=7": 1,
    }
    wanted = {"part": "01", "tag": "007"}
    assert cli("run o/s/tag=007/spec.lock.yaml --json").json["params"] == wanted
    assert cli("explain s.yaml --set part=01 --set tag=007 --json").json["params"] == wanted


def test_text_still_serves_where_a_number_or_a_flag_is_wanted(cli):
    write(
        "s.yaml",
        """
        params: {padding: same, fuse: yes, n: '2'}
        options: {fuse: $fuse}
        tensors: {x: {shape: [1, 2, 2, 1], data: {fill: $n}}, v: {data: {values: [$n]}}, y: {}}
        operators: ['y = max_pool2d(x, kernel=3, stride=1, padding=$padding) * $n + v']
        """,
    )
    assert cli("run s.yaml --set padding=1 --set fuse=false --set n=3 --out o").status == 0
    assert np.load("o/outputs.npz")["y"].ravel().tolist() == [12] * 4
