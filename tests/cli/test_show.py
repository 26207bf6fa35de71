"""`show`: texts and pictures."""

import base64
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from dynfuse.experiments.jobs import Overrides, RunOptions, jobs_of
from dynfuse.experiments.run.outcomes import run_job
from tests.support.byte_tokenizer import END, save_byte_tokenizer
from tests.support.commands import report_in, write

SPELLING = """
    params: {count: null}
    steps: $count
    tensors:
      ids: {shape: [$count], constant: true, data: {file: ids.npy}}
      position: {shape: [], dtype: i64, memory: auxiliary, next: following}
      letter: {record: true, show: {text: tokenizer.json}}
    operators:
      - letter = ids[position]
      - following = position + 1
"""


def spelling(ids):
    save_byte_tokenizer()
    np.save("ids.npy", np.int64(list(ids)))
    return write("s.yaml", SPELLING)


def test_a_text_is_printed_safely_and_saved_as_it_is(cli):
    text = "né 😀\t[red]<script>\x1b]0;title\x07\n" + "long " * 40
    done = cli("run --out o", spelling([*text.encode(), END]))
    assert done.out.startswith(text.replace("\x1b", r"\x1b").replace("\x07", r"\x07") + "\n\ns\n")
    assert Path("o/letter.txt").read_bytes() == text.encode()
    assert "[red]&lt;script&gt;" in Path("o/report.html").read_text()
    assert cli("run o/spec.lock.yaml --json").json["outputs"][0]["text"] == text


def test_a_text_comes_in_whole_characters_before_the_run_ends(cli, monkeypatch):
    monkeypatch.setattr("dynfuse.pipeline.step_counter._BURST_SECONDS", 0)
    events = []
    (job,) = jobs_of(spelling("aé😀".encode() + b"\xff"), Overrides())
    run_job(
        job,
        RunOptions("cpu", repeat=0),
        progress=lambda label, done, total: label == "Steps" and events.append(done),
        on_text=lambda tensor, piece: piece and events.append(piece),
    )
    assert events == [0, 1, "a", 2, 3, "é", 4, 5, 6, 7, "😀", 8, "\N{REPLACEMENT CHARACTER}"]


def test_each_run_of_a_sweep_prints_its_rows_under_its_name(cli):
    save_byte_tokenizer()
    write(
        "s.yaml",
        """
        params: {shift: 0}
        tensors:
          ids: {data: {text: [HAL, AB], tokenizer: tokenizer.json}, pad: 999}
          y: {show: {text: tokenizer.json}}
        operators: [y = ids + $shift]
        """,
    )
    out = cli("run s.yaml --sweep shift=0,1").out
    assert out.startswith("s shift=0\nHAL\nAB\n\ns shift=1\nIBM\nBC\n\n")
    assert "omits the id 999" in out


def picture(cli, values, dtype="f32"):
    write(
        "s.yaml",
        f"tensors: {{x: {{dtype: {dtype}, data: {{values: {values}}}}}, y: {{show: image}}}}",
        "operators: [y = x]",
    )
    assert cli("run s.yaml --out o --repeat 1").status == 0
    return np.array(Image.open("o/y.png")).tolist()


@pytest.mark.parametrize(
    ("values", "dtype", "levels"),
    [
        ("[[0.2, 0.6], [nan, 1]]", "f32", [[51, 153], [0, 255]]),
        ("[[-1, 0], [4, inf]]", "f16", [[0, 51], [255, 255]]),
        ("[[[[1, 2, 3], [4, 5, 200]]]]", "i64", [[[1, 2, 3], [4, 5, 200]]]),
        ("[[true, false]]", "bool", [[255, 0]]),
    ],
)
def test_a_picture_has_the_documented_levels(cli, values, dtype, levels):
    assert picture(cli, values, dtype) == levels


def test_a_recorded_picture_is_an_animation_in_the_page(cli):
    write(
        "s.yaml",
        """
        steps: 3
        tensors:
          x: {shape: [2, 5], dtype: u8, memory: auxiliary, next: ../y}
          ../y: {record: true, show: image}
        operators: [{op: add, inputs: [x, 50], output: ../y}]
        """,
    )
    assert cli("run s.yaml --out o").status == 0
    (file,) = Path("o").glob("*.png")
    assert report_in("o")["outputs"][0]["file"] == file.name
    frames = [np.array(frame).tolist() for frame in ImageSequence.Iterator(Image.open(file))]
    assert frames == [[[level] * 5] * 2 for level in (50, 100, 150)]
    assert base64.b64encode(file.read_bytes()).decode() in Path("o/report.html").read_text()
    assert cli("run s.yaml --out o --set unknown=1").status == 2
    assert not file.exists() and file.with_suffix(".png.outdated").exists()


@pytest.mark.parametrize(
    ("show", "cause"),
    [
        ("image", "an image is [height, width]"),
        ("{text: tokenizer.json}", "integer token ids, but this is f32"),
    ],
)
def test_what_cannot_be_shown_is_refused_at_its_place(cli, show, cause):
    write("s.yaml", f"tensors:\n  x: {{data: {{values: [1]}}}}\n  y: {{show: {show}}}", "operators: [y = x]")
    done = cli("run s.yaml --json")
    assert (done.status, done.json["error"]["line"]) == (2, 3)
    assert cause in done.json["error"]["cause"]


def test_a_collected_text_has_a_line_for_each_example_after_the_name_of_its_file(cli):
    Path("words").mkdir()
    for word in ("no", "go", "so"):
        np.save(f"words/{word}.npy", np.uint8(list(word.encode())))
    spec = """
        batches: {of: x, size: 2}
        tensors:
          x: {data: {files: words}}
          y: {collect: true, show: {text: bytes}}
        operators: [y = x - 32]
    """
    assert cli("run --no-save", write("s.yaml", spec)).out.startswith("go.npy: GO\nno.npy: NO\nso.npy: SO\n")
