"""Text to token ids and back, by a tokenizer.json, by a GGUF file's tokenizer or as bytes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dynfuse.errors import SpecError
from dynfuse.spec.data.quantized.gguf_file import is_gguf

if TYPE_CHECKING:
    import tokenizers

#: How a vocabulary with byte fallback, such as Llama 2's, spells a byte of a character that it lacks.
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError:
            raise SpecError("it needs the text extra: pip install 'dynfuse[text]'") from None
        self.library: tokenizers.Tokenizer = _in_gguf(path) if is_gguf(path) else _in_json(path)
        # A file may ask for a fixed length, which would drop the end of a long text without a word.
        self.library.no_truncation()
        self.library.no_padding()
        added, decoder = self.library.get_added_tokens_decoder(), self.library.decoder
        self._special = {token for token, entry in added.items() if entry.special}
        self._has_byte_tokens = decoder is not None and decoder.decode(["<0x41>"]) == "A"

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The special tokens are those that the tokenizer puts around a text."""
        try:
            ids: list[int] = self.library.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:
            raise SpecError(f"the tokenizer cannot encode the text: {error}") from error
        return ids

    def add_token(self, token: int, fields: Mapping[str, Any]) -> None:
        """`fields` are as in a tokenizer.json's `added_tokens`. The library can only give it the next id."""
        from tokenizers import AddedToken

        self.library.add_tokens([added := AddedToken(**fields)])
        if self.library.token_to_id(added.content) != token:
            raise SpecError(f"the added token {added.content!r} cannot have the id {token} in this tokenizer")
        self._special |= {token} if added.special else set()

    def knows(self, token: int) -> bool:
        return 0 <= token < 2**32 and self.library.id_to_token(token) is not None

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens and unknown ids are left out."""
        known = [token for token in ids if self.knows(token) and token not in self._special]
        if not self._has_byte_tokens:
            return str(self.library.decode(known))
        tokens = [str(self.library.id_to_token(token)) for token in known]
        return str(self.library.decoder.decode(_with_valid_bytes(tokens)))


def _in_json(path: Path) -> "tokenizers.Tokenizer":
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8"))
    except OSError:
        raise
    except Exception as error:  # The library has no type of its own.
        raise SpecError(f"it is cut off, damaged or not a tokenizer.json ({error})") from error


def _in_gguf(path: Path) -> "tokenizers.Tokenizer":
    from dynfuse.spec.data.quantized.gguf_reader import read_header
    from dynfuse.spec.data.quantized.gguf_tokenizer import gguf_tokenizer

    return gguf_tokenizer(read_header(path).metadata)


class ByteTokenizer(Tokenizer):
    """Each byte of a text's UTF-8 is a token. It needs no file and no library."""

    def __init__(self) -> None:
        pass

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(text.encode())

    def knows(self, token: int) -> bool:
        return 0 <= token < 256

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token for token in ids if self.knows(token)).decode(errors="replace")


def _with_valid_bytes(tokens: Iterable[str]) -> list[str]:
    """Replaces the bytes that make no character. The library would replace all the bytes around them too."""
    valid: list[str] = []
    for are_bytes, run in groupby(tokens, lambda token: bool(_BYTE_TOKEN.fullmatch(token))):
        if are_bytes:
            text = bytes(int(token[1:-1], 16) for token in run).decode(errors="replace")
            valid += [f"<0x{byte:02X}>" for byte in text.encode()]
        else:
            valid += run
    return valid


class TextStream:
    """Decodes ids as they come. A character that spans tokens waits for the last of them.

    The library's own stream cannot be flushed, and raises on some bytes that make no character.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        #: The ids of the piece that was given last, on which the next one's spacing depends; then new ones.
        self._ids: list[int] = []
        self._given = 0

    def add(self, ids: Sequence[int]) -> str:
        self._ids += ids
        piece = self.rest()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._ids = self._ids[self._given :]
        self._given = len(self._ids)
        return piece

    def rest(self) -> str:
        """What has not been given yet."""
        given = self._tokenizer.decode(self._ids[: self._given])
        return self._tokenizer.decode(self._ids)[len(given) :]
