"""Builds the tokenizer that a GGUF file's metadata describes. Import it only when a file needs it."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from dynfuse.errors import SpecError
from dynfuse.spec.language.constant_expressions import show

_PREFIX = "tokenizer.ggml."
#: How SentencePiece spells a space.
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class _Words(NamedTuple):
    """How a text is cut before its bytes are merged. The patterns are those of the models' own tokenizers."""

    patterns: tuple[str, ...]
    #: Whether a word that is in the vocabulary is a token, whatever the merges would make of it.
    are_looked_up: bool = False
    are_composed: bool = False
    follow_a_start_token: bool = False


_ENDINGS, _NO_LETTER = "'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_QWEN2 = rf"(?i:{_ENDINGS})|{_NO_LETTER}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_LLAMA3 = rf"(?i:{_ENDINGS})|{_NO_LETTER}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_NO_LETTER}{_UPPER}*{_LOWER}+|{_NO_LETTER}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
#: By `tokenizer.ggml.pre`.
_WORDS = {
    "gpt-2": _Words((_GPT2,)),
    "smollm": _Words((r"\p{N}", _GPT2)),
    "smaug-bpe": _Words((_LLAMA3,)),
    "tekken": _Words((_TEKKEN,), are_looked_up=True, follow_a_start_token=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Words((_QWEN2,), are_composed=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Words((_LLAMA3,), are_looked_up=True, follow_a_start_token=True)
    ),
}


def gguf_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if (model := fields.get("model")) not in ("gpt2", "llama"):
        raise SpecError(f"'{_PREFIX}model' is {show(model)}, but only gpt2 and llama are supported")
    for key in ("tokens", "merges" if model == "gpt2" else "scores"):
        if key not in fields:
            raise SpecError(f"'{_PREFIX}{key}' is missing")
    tokens = fields["tokens"]
    kinds = dict(zip(tokens, fields.get("token_type", [_Kind.NORMAL] * len(tokens)), strict=True))
    vocabulary = {token: position for position, token in enumerate(tokens) if kinds[token] != _Kind.UNUSED}
    if model == "gpt2":
        words = _words(fields.get("pre", "gpt-2" if metadata.get("general.architecture") == "gpt2" else None))
        tokenizer, has_start = _byte_level(vocabulary, fields["merges"], words), words.follow_a_start_token
    else:
        tokenizer, has_start = _sentence_piece(vocabulary, kinds, fields), True

    special = [token for token, kind in kinds.items() if kind in (_Kind.CONTROL, _Kind.UNKNOWN)]
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in special])
    whole = [token for token, kind in kinds.items() if kind == _Kind.USER_DEFINED]
    tokenizer.add_tokens([AddedToken(each, normalized=_SPACE in each) for each in whole])

    is_added = {"bos": fields.get("add_bos_token", has_start), "eos": fields.get("add_eos_token")}
    added = {name: fields.get(f"{name}_token_id") for name in is_added if is_added[name]}
    if missing := next((name for name, token in added.items() if token not in range(len(tokens))), None):
        raise SpecError(f"'{_PREFIX}{missing}_token_id' is {show(added[missing])}, which is not a token")
    template = [each for each in ("bos", "$A", "eos") if each in ("$A", *added)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=list(added.items()))
    return tokenizer


def _words(name: object) -> _Words:
    if not isinstance(name, str) or name not in _WORDS:
        raise SpecError(f"'{_PREFIX}pre' is {show(name)}, which is not one of {', '.join(_WORDS)}")
    return _WORDS[name]


def _byte_level(vocabulary: dict[str, int], merges: Sequence[str], words: _Words) -> Tokenizer:
    pairs = [each.partition(" ")[::2] for each in merges]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=words.are_looked_up))
    if words.are_composed:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in words.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(
    vocabulary: dict[str, int], kinds: dict[str, int], fields: Mapping[str, Any]
) -> Tokenizer:
    """It has no list of merges. It joins the two neighbours that make the piece with the best score."""
    scores = dict(zip(fields["tokens"], fields["scores"], strict=True))
    pieces = sorted((each for each in vocabulary if kinds[each] == _Kind.NORMAL), key=lambda x: -scores[x])
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = next((token for token, kind in kinds.items() if kind == _Kind.UNKNOWN), None)
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    spelling: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if fields.get("add_space_prefix", True):
        spelling.insert(0, normalizers.Prepend(_SPACE))
        reading.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(spelling), decoders.Sequence(reading)
    return tokenizer
