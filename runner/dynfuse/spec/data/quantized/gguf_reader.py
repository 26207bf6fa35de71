"""The header of a GGUF file, by way of the `gguf` package. Import it only when a file needs it."""

import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, Shape
from dynfuse.spec.data.rows import Rows, stamp_of

try:
    from gguf import GGUFReader, GGUFValueType
except ImportError:
    raise SpecError("it needs the gguf extra: pip install 'dynfuse[gguf]'") from None

_ARRAY_START, _LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")


class GgufTensor(NamedTuple):
    #: As in F16 or Q4_K.
    type: str
    shape: Shape
    #: The bytes of each vector along the last axis.
    rows: Rows


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


class _Reader(GGUFReader):
    """The package reads past a file's end, and takes seconds to make an array of each token."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if self.byte_order != "I":
            raise SpecError("it is big-endian, which is not supported")
        self._check_end(int(offset) + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise SpecError(f"it is cut off or damaged: it has {len(self.data):,} bytes, but needs {end:,}")

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        """An array's only part is a list of its items."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = _ARRAY_START.unpack(self._get(orig_offs, np.uint8, _ARRAY_START.size).data)
        end, content = orig_offs + _ARRAY_START.size, self.data.data
        if kind == GGUFValueType.STRING:
            items: list[Any] = []
            for _ in range(count):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(content, end)[0]
                self._check_end(end)
                items.append(str(content[start:end], "utf-8", "replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            items, end = numbers.tolist(), end + numbers.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]


def read_header(path: Path) -> Header:
    return _header(path.absolute(), stamp_of(path))


@lru_cache(maxsize=1)  # A model opens its file once for each of its plans.
def _header(path: Path, stamp: object) -> Header:
    reader = _Reader(path)
    metadata = {
        name: field.parts[-1] if field.types == [GGUFValueType.ARRAY] else field.contents()
        for name, field in reader.fields.items()
    }
    if (count := metadata.get("split.count", 1)) > 1:
        raise SpecError(f"it is one of {count} parts of a model; join them with `llama-gguf-split --merge`")
    tensors = {}
    for each in reader.tensors:
        shape = tuple(each.shape.tolist()[::-1])
        count = math.prod(shape[:-1])
        rows = Rows(path, each.data_offset, (count, each.n_bytes // max(count, 1)), np.dtype(np.uint8))
        tensors[each.name] = GgufTensor(each.tensor_type.name, shape, rows)
    return Header(metadata, tensors)
