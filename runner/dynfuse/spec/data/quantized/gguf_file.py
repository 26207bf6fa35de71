"""The tensors of a GGUF file, as the checkpoint that it was converted from had them."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.conversion import convert
from dynfuse.spec.data.formats import Format, Wanted
from dynfuse.spec.data.quantized.chunks import decoded_in_chunks
from dynfuse.spec.data.quantized.ggml_blocks import BLOCK_FORMATS
from dynfuse.spec.data.quantized.gguf_names import Converted, original_key
from dynfuse.spec.data.quantized.packing import Packing, Part

_PLAIN_TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")


def is_gguf(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".gguf"


class Gguf(Format):
    def __init__(self, path: Path) -> None:
        from dynfuse.spec.data.quantized.gguf_reader import read_header

        super().__init__(path)
        self._header = read_header(path)

    @cached_property
    def keys(self) -> dict[str, Converted]:
        return dict(original_key(name, self._header.metadata) for name in self._header.tensors)

    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        entry = self.keys[key]
        kind, shape, _ = self._header.tensors[entry.name]
        if kind not in (*_PLAIN_TYPES, *BLOCK_FORMATS):
            known = " ".join([*_PLAIN_TYPES[:3], *BLOCK_FORMATS])
            raise SpecError(
                f"'{entry.name}' has the type {kind}, which is not supported; the types are {known}"
            )
        if entry.heads and shape[0] % (2 * entry.heads):
            raise SpecError(f"the {shape[0]} rows of '{entry.name}' do not make {entry.heads} heads")
        dtype = DType.F32 if kind in BLOCK_FORMATS else DType(kind.lower())
        return shape[::-1] if entry.is_transposed else shape, dtype

    def packing(self, key: str) -> Packing | None:
        entry = self.keys[key]
        kind, shape, _ = self._header.tensors[entry.name]
        blocks = BLOCK_FORMATS.get(kind)
        return blocks.packing(shape, entry.is_transposed) if blocks and not entry.shift else None

    def read_part(self, key: str, part: Part) -> Array:
        blocks = BLOCK_FORMATS[self._header.tensors[self.keys[key].name].type]
        return self._decoded(self.keys[key], partial(blocks.part, part))

    def read(self, key: str, wanted: Wanted) -> Array:
        entry, (_, stored) = self.keys[key], self.describe(key, wanted)
        kind, shape, _ = self._header.tensors[entry.name]
        if blocks := BLOCK_FORMATS.get(kind):
            array = blocks.packing(shape, False).widened(partial(self.read_part, key))
        else:
            dtype = wanted.dtype if wanted.dtype and stored.is_float and not entry.shift else stored
            array = self._decoded(entry, lambda content: convert(content.view(stored.numpy), dtype))
        array = array.astype(np.float32) - entry.shift if entry.shift else array
        return array.T if entry.is_transposed else array.reshape(shape)

    def _decoded(self, entry: Converted, decode: Callable[[Array], Array]) -> Array:
        """`decode` takes the bytes of some rows."""
        _, shape, rows = self._header.tensors[entry.name]
        count, row_bytes = rows.shape
        array = decoded_in_chunks(count, row_bytes, lambda chunk: decode(rows.run(chunk)))
        array = array.reshape(*shape[:-1], array.shape[1])
        if entry.heads:
            return array.reshape(entry.heads, -1, 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        return array
