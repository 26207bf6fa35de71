""".txt files, as rows of token ids."""

import codecs
import io
from functools import cached_property
from pathlib import Path

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.formats import Format, Wanted
from dynfuse.spec.data.texts import Tokenizer


class TextFile(Format):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._ids: dict[Tokenizer, Array] = {}

    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        return self.read(key, wanted).shape, DType.I64

    def read(self, key: str, wanted: Wanted) -> Array:
        """One row, or a row for each whole window."""
        if wanted.tokenizer is None:
            raise SpecError("its tensor's data needs a 'tokenizer': a tokenizer.json file, or 'bytes'")
        if (tokenizer := wanted.tokenizer.tokenizer) not in self._ids:
            self._ids[tokenizer] = np.array(tokenizer.encode(self._text), np.int64)
        ids = self._ids[tokenizer]
        if not ids.size:
            raise SpecError(f"it has no tokens in '{wanted.tokenizer.name}'")
        if (window := wanted.window or ids.size) > ids.size:
            raise SpecError(f"it has {ids.size:,} tokens, which is less than one window of {window:,}")
        return ids[: ids.size - ids.size % window].reshape(-1, window)

    @cached_property
    def _text(self) -> str:
        return read_text(self.path)


def read_text(path: Path) -> str:
    """The same, whichever system's editor has saved it."""
    content, advice = path.read_bytes(), "save it as UTF-8"
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-16" if is_wide else "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SpecError(f"line {line:,} is not text in UTF-8; {advice}") from None
    if "\0" in text:
        raise SpecError(f"it has zero bytes, so it is not text in UTF-8; {advice}")
    if not text:
        raise SpecError("it is empty")
    return text
