"""The expected tokens are those that llama.cpp's rules give."""

import pytest

from dynfuse.spec.data.texts import Tokenizer
from tests.support.quantized_files import write_gguf
from tests.support.specs import load, refusal, with_operators

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PIECES = ["bc", "ab", "▁a", "▁ab", "▁", "a", "b", "c"]
SENTENCE_PIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "  ", *(f"<0x{each:02X}>" for each in range(256)), *PIECES],
    "token_type": [UNKNOWN, CONTROL, CONTROL, USER_DEFINED, *[BYTE] * 256, *[NORMAL] * len(PIECES)],
    "scores": [*[0.0] * 260, *(-float(rank) for rank in range(len(PIECES)))],
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BYTE_LEVEL = {
    "model": "gpt2",
    "tokens": ["<s>", "<think>", "[PAD2]", *"1234abAĠÃ©eÌģ", "12", "34", "1234", "Ġ1", "ab", "aA", "ba"],
    "token_type": [CONTROL, USER_DEFINED, UNUSED, *[NORMAL] * 20],
    "merges": ["Ġ 1", "1 2", "3 4", "12 34", "a b", "a A"],
    "bos_token_id": 0,
}


def save(path, fields):
    return write_gguf(path, {}, metadata={f"tokenizer.ggml.{key}": value for key, value in fields.items()})


def tokens_of(fields, text, tmp_path):
    tokenizer = Tokenizer(save(tmp_path / "m.gguf", fields))
    return " ".join(fields["tokens"][each].replace(" ", "_") for each in tokenizer.encode(text))


@pytest.mark.parametrize(
    ("changes", "text", "tokens"),
    [
        ({}, "ab abc", "<s> ▁ab ▁a bc"),
        ({}, "aé</s>c", "<s> ▁a <0xC3> <0xA9> </s> ▁ c"),
        ({"add_space_prefix": False}, "ab   a", "<s> ab __ ▁a"),
        ({"add_bos_token": False, "add_eos_token": True}, "a", "▁a </s>"),
    ],
)
def test_sentence_piece(changes, text, tokens, tmp_path):
    assert tokens_of(SENTENCE_PIECE | changes, text, tmp_path) == tokens


@pytest.mark.parametrize(
    ("pre", "tokens"),
    [
        ("gpt-2", "1234 Ġ1 <think> b a <s> aA e Ì ģ"),
        ("smollm", "1 2 3 4 Ġ 1 <think> b a <s> aA e Ì ģ"),
        ("qwen2", "1 2 3 4 Ġ 1 <think> b a <s> aA Ã ©"),
        ("llama-bpe", "<s> 12 3 4 Ġ 1 <think> ba <s> aA e Ì ģ"),
        ("tekken", "<s> 1 2 3 4 Ġ 1 <think> ba <s> a A e Ì ģ"),
    ],
)
def test_each_way_to_cut_words(pre, tokens, tmp_path):
    text = "1234 1<think>ba<s>aAe\N{COMBINING ACUTE ACCENT}"
    assert tokens_of(BYTE_LEVEL | {"pre": pre}, text, tmp_path) == tokens


def test_decoding_leaves_out_control_tokens_and_unused_ones(tmp_path):
    pieces = Tokenizer(save(tmp_path / "pieces.gguf", SENTENCE_PIECE))
    assert pieces.decode(pieces.encode("ab é</s>")) == "ab é"
    words = Tokenizer(save(tmp_path / "words.gguf", BYTE_LEVEL | {"pre": "llama-bpe"}))
    assert words.decode([*words.encode("<think>ab é"), 2]) == "<think>ab é"


def tokenizing(fields):
    data = {"text": "ab", "tokenizer": save("m.gguf", fields)}
    return with_operators("y = x", tensors={"x": {"data": data}})


def test_a_spec_may_name_a_gguf_file_as_its_tokenizer():
    assert load(tokenizing(SENTENCE_PIECE)).load("x").tolist() == [[1, 263]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "bert"}, "'tokenizer.ggml.model' is 'bert', but only gpt2 and llama are supported"),
        ({"model": "llama", "tokens": ["a"]}, "'tokenizer.ggml.scores' is missing"),
        (BYTE_LEVEL, "'tokenizer.ggml.pre' is None, which is not one of gpt-2, "),
        (BYTE_LEVEL | {"pre": "gpt-2", "merges": ["x y"]}, "damaged"),
        (SENTENCE_PIECE | {"scores": [0.0]}, "damaged"),
        (
            SENTENCE_PIECE | {"bos_token_id": 999},
            "'tokenizer.ggml.bos_token_id' is 999, which is not a token",
        ),
    ],
)
def test_tokenizers_that_cannot_be_built(fields, cause):
    assert cause in refusal(tokenizing(fields)).cause
