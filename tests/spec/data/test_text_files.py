"""Texts in .txt files, and the tokenizer that is built in."""

import json
from pathlib import Path

import pytest

from dynfuse.spec.data.texts import ByteTokenizer, TextStream
from tests.support.byte_tokenizer import END, save_byte_tokenizer
from tests.support.commands import write
from tests.support.specs import refusal, values, with_operators

TEXT = "né\nb<end>\n"


def reading(file="a.txt", **data):
    return with_operators("y = x", tensors={"x": {"data": {"file": file, **data}}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_is_one_row_however_it_was_saved(encoding, line_end):
    Path("a.txt").write_text(TEXT, encoding, newline=line_end)
    assert values(reading(tokenizer="bytes")) == {"y": [list(TEXT.encode())]}


def test_windows_are_whole_and_count_tokens():
    save_byte_tokenizer()
    Path("a.txt").write_text(TEXT, "utf-8")
    rows = [[110, 0xC3, 0xA9], [10, 98, END]]
    assert values(reading(tokenizer="tokenizer.json", window=3)) == {"y": rows}


@pytest.mark.parametrize(
    ("content", "spec", "cause"),
    [
        (b"abc", reading(), "cannot read 'a.txt': its tensor's data needs a 'tokenizer'"),
        (b"abc", reading(tokenizer="bytes", window=4), "it has 3 tokens, which is less than one window of 4"),
        (b"", reading(tokenizer="bytes"), "cannot read 'a.txt': it is empty"),
        ("a\nné".encode("cp1252"), reading(tokenizer="bytes"), "line 2 is not text in UTF-8"),
        ("ab".encode("utf-16-le"), reading(tokenizer="bytes"), "it has zero bytes"),
        (b"abc", reading("a.csv", window=1), "'window' is for .txt files, and 'a.csv' is not one"),
    ],
)
def test_refusals(content, spec, cause):
    Path("a.txt").write_bytes(content)
    Path("a.csv").write_text("1,2\n")
    assert cause in refusal(spec).cause


def test_bytes_are_decoded_in_whole_characters():
    stream = TextStream(ByteTokenizer())
    assert [stream.add([token]) for token in (97, 0xC3, 0xA9, 256, 0xFF, 98)] == [
        "a",
        "",
        "é",
        "",
        "",
        "\ufffdb",
    ]


@pytest.mark.parametrize("own", ["file: missing.txt, window: 2", "text: unused"])
def test_another_file_is_read_in_the_same_way_and_the_lock_repeats_it(cli, own):
    spec = f"""
        params: {{rows: null, length: null}}
        tensors:
          x: {{shape: [$rows, $length], data: {{{own}, tokenizer: bytes}}}}
          y: {{show: {{text: bytes}}}}
        operators: [y = x + 1]
    """
    write("s.yaml", spec)
    Path("b.txt").write_text("abcde")
    wanted = "bc\nde" if "window" in own else "bcdef"
    for command in ("run s.yaml --input x=b.txt --out o", "run o/spec.lock.yaml --no-save"):
        assert cli(f"{command} --json").json["outputs"][0]["text"] == wanted


def test_a_lock_notices_another_tokenizer(cli):
    vocabulary = save_byte_tokenizer()
    Path("a.txt").write_text("abc")
    assert cli("run --out o", write("s.yaml", json.dumps(reading(tokenizer="tokenizer.json")))).status == 0
    vocabulary.write_text(vocabulary.read_text().replace(": 97,", ": 300,"))
    assert (
        "of input 'x' differs from the lock's"
        in cli("run o/spec.lock.yaml --no-save --json").json["warnings"][0]
    )
