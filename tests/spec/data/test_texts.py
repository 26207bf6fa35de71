import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

import dynfuse
from dynfuse.spec.data import texts
from tests.support.byte_tokenizer import END, save_byte_tokenizer
from tests.support.commands import write
from tests.support.specs import load, refusal, values, with_operators

ECHO = """
    params: {prompt: Hello, length: null}
    tensors:
      x: {shape: [1, $length], data: {text: $prompt, tokenizer: tokenizer.json}}
      y: {}
    operators: [y = x]
"""


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_byte_tokenizer()


def reading(text, tokenizer="tokenizer.json", **fields):
    return with_operators("y = x", tensors={"x": {"data": {"text": text, "tokenizer": tokenizer}, **fields}})


def test_a_text_gives_a_row_of_ids_and_a_param_its_length():
    spec = load(ECHO, {"prompt": "é<end>"})
    assert (spec.params["length"], spec.load("x").dtype) == (3, np.int64)
    assert spec.load("x").tolist() == [[0xC3, 0xA9, END]]


def test_shorter_texts_are_filled_with_the_pad():
    assert values(reading(["a", "bcd"])) == {"y": [[97, 0, 0], [98, 99, 100]]}
    assert values(reading(["ab", "c"], pad=-1, dtype="i16")) == {"y": [[97, 98], [99, -1]]}


def test_a_length_that_the_file_asks_for_neither_cuts_nor_pads():
    fixed = Tokenizer.from_file("tokenizer.json")
    fixed.enable_padding(length=3)
    fixed.enable_truncation(3)
    fixed.save("tokenizer.json")
    assert values(reading("a")) == {"y": [[97]]}
    assert values(reading("abcd")) == {"y": [[97, 98, 99, 100]]}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (reading(["a", ""]), "text 2 of the list is empty"),
        (reading("a", "tokeniser.json"), "did you mean 'tokenizer.json'?"),
        (reading("<end>", dtype="u8"), "u8 cannot hold the value 256"),
        (reading(["a", "bc"], pad=0.5), "i64 cannot hold the value 0.5"),
        (reading("ab", shape=[1, 3]), "its shape is [1, 3], but its text's tokens are [1, 2]"),
    ],
)
def test_what_does_not_fit_is_refused(spec, cause):
    assert cause in refusal(spec).cause


def test_a_text_without_tokens_is_refused():
    stripping = Tokenizer.from_file("tokenizer.json")
    stripping.normalizer = normalizers.Strip()
    stripping.save("tokenizer.json")
    assert "the text, ' ', has no tokens in 'tokenizer.json'" in refusal(reading(" ")).cause


@pytest.mark.parametrize("content", [b"", b'{"version": "1.0", "mod', b"[]", b"\xff\xfe"])
def test_a_broken_tokenizer_is_named_rather_than_the_length_that_it_leaves_open(tokenizer, content):
    tokenizer.write_bytes(content)
    error = refusal(ECHO)
    assert "cannot read 'tokenizer.json': it is cut off, damaged or not a tokenizer.json" in error.cause
    assert error.location.line == 3


def test_without_the_extra_only_ids_will_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install 'dynfuse[text]'" in refusal(ECHO).cause
    assert dynfuse.run_reference(write("s.yaml", ECHO), {"x": np.int32([[4, 5]])})["y"].tolist() == [[4, 5]]


@pytest.mark.parametrize("has_fallback", [False, True])
@pytest.mark.parametrize("batch", [1, 4, 99])
@pytest.mark.parametrize("content", ["日本語".encode()[:-1], "é".encode() + b"\xff" + "日a".encode()])
def test_a_broken_character_spares_its_neighbours(tokenizer, has_fallback, batch, content):
    if has_fallback:
        spelling = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, []))
        spelling.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        spelling.add_special_tokens(["<end>"])
        spelling.save(str(tokenizer))
    ids, wanted = [content[0], END, *content[1:], END], content.decode(errors="replace")
    assert texts.Tokenizer(tokenizer).decode(ids) == wanted
    stream = texts.TextStream(texts.Tokenizer(tokenizer))
    pieces = [stream.add(ids[start : start + batch]) for start in range(0, len(ids), batch)]
    assert "".join(pieces) + stream.rest() == wanted


def test_a_tokenizer_from_the_hub_has_its_commit_noted(monkeypatch):
    path = save_byte_tokenizer("snapshots/c0ffee/tokenizer.json")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, file, revision: str(path))
    spec = load(reading("a", "hf://o/r/tokenizer.json"))
    assert spec.definition.files.revisions == {"hf://o/r/tokenizer.json": "c0ffee"}


PROMPTS = [
    *("It costs $5, or $length: ${x} $$", "key: value # not a comment", "# A heading", "007", "1e3", "null"),
    *('"Go," she said', "'tis", '"a" # "b"', "[INST] Hi [/INST]", "[INST]", '{"a": 1}', "a=b", "2 * 3"),
    *(" spaces ", "two\nlines\n", "\ttab\r\n", "Привет, 世界 🙂", "\x1b[2J\x85\u2028"),
]


def typed_back(cli, *arguments, spec="s.yaml"):
    finished = cli(f"run {spec} --repeat 1 --out o", *arguments)
    assert finished.status == 0, finished.err
    return [bytes(row).rstrip(b"\0").decode() for row in np.load("o/outputs.npz")["y"].tolist()]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_prompt_stays_as_typed(cli, prompt):
    write("s.yaml", ECHO)
    assert typed_back(cli, "--set", f"prompt={prompt}") == [prompt]
    assert typed_back(cli, spec="o/spec.lock.yaml") == [prompt]


def test_a_lock_takes_another_prompt_and_warns_of_other_tokens(cli, tokenizer):
    cli("run --repeat 1 --out first", write("s.yaml", ECHO))
    assert typed_back(cli, "--set", "prompt=Bye", spec="first/spec.lock.yaml") == ["Bye"]
    lowering = Tokenizer.from_file("tokenizer.json")
    lowering.normalizer = normalizers.Lowercase()
    lowering.save("tokenizer.json")
    (warning,) = cli("run first/spec.lock.yaml --json --repeat 1").json["warnings"]
    assert "input 'x' differs from the lock's" in warning


def test_a_prompt_may_pass_through_params_and_includes(cli):
    write("echo.yaml", ECHO)
    write("s.yaml", "include: echo.yaml", "params: {question: null, prompt: 'Q: $question'}")
    assert typed_back(cli, "--set", "question=[sic $1 ") == ["Q: [sic $1 "]


def test_one_quoted_text_and_a_list_of_them_are_yaml(cli):
    write("s.yaml", ECHO.replace("shape: [1, $length], ", "").replace(", length: null", ""))
    assert typed_back(cli, "--set", r'prompt="a\nb"') == ["a\nb"]
    assert typed_back(cli, "--set", """prompt=["a, b", '07']""") == ["a, b", "07"]


@pytest.mark.parametrize(("prompt", "cause"), [("", "the text is empty"), ("caf\udce9", "not valid UTF-8")])
def test_a_prompt_that_is_no_text_is_refused_with_its_place(cli, prompt, cause):
    write("s.yaml", ECHO)
    finished = cli("run s.yaml --json --set", f"prompt={prompt}")
    assert (finished.status, finished.json["error"]["line"]) == (2, 3)
    assert cause in finished.json["error"]["cause"]
    assert not Path("outputs").exists()
