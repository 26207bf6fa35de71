"""Text to token ids and back, by a tokenizer.json."""

from collections.abc import Sequence
from pathlib import Path

from dynfuse.errors import SpecError


class Tokenizer:
    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError:
            raise SpecError("it needs the text extra: pip install 'dynfuse[text]'") from None
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8"))
        except OSError:
            raise
        except Exception as error:  # The library has no type of its own.
            raise SpecError(f"it is cut off, damaged or not a tokenizer.json ({error})") from error
        # A file may ask for a fixed length, which would drop the end of a long text without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer puts around a text."""
        try:
            ids: list[int] = self._tokenizer.encode(text).ids
        except Exception as error:
            raise SpecError(f"the tokenizer cannot encode the text: {error}") from error
        return ids

    def knows(self, token: int) -> bool:
        return 0 <= token < 2**32 and self._tokenizer.id_to_token(token) is not None

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens and unknown ids are left out."""
        text: str = self._tokenizer.decode([token for token in ids if self.knows(token)])
        return text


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
