"""Imports on disk, so that a warm start need not parse a model."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from dynfuse.ir.dtypes import Array, DType
from dynfuse.onnx_import.importer import Assumptions, Imported
from dynfuse.onnx_import.tensors import data_file
from dynfuse.runtime import DiskCache
from dynfuse.runtime.compilation import source_digest
from dynfuse.spec.data.conversion import dtype_of

_MOST_BYTES = 2 << 30
#: To hash and copy a larger model takes about as long as to import it.
_LARGEST_MODEL = _MOST_BYTES // 4
#: A larger weight is an entry of its own, which the imports for other sizes share.
_LARGEST_INLINE = 16 << 10

_writers: set[threading.Thread] = set()


class ImportCache:
    """For one model, which is known by the contents of its files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        scope = source_digest.COMPILER.digest, onnx.__version__
        self._imports = DiskCache("imports", *scope, most_bytes=_MOST_BYTES)
        self._weights = DiskCache("imports", most_bytes=_MOST_BYTES)
        self._shared: dict[str, bytes] = {}
        self._model = self._digest([])
        listed = self._model and self._imports.read(self._model)
        self._locations: list[str] = json.loads(listed) if listed else []
        #: With its external data. None if the model is not to be cached.
        self._whole = self._digest(self._locations) if self._locations else self._model

    def add_data_files(self, proto: onnx.ModelProto) -> None:
        """Call this before an import that is to be written."""
        if self._model and (locations := sorted(set(_locations(proto)))) != self._locations:
            self._imports.write(self._model, json.dumps(locations).encode())
            self._locations, self._whole = locations, self._digest(locations)

    def read(self, assumed: Assumptions) -> Imported | None:
        for thread in _writers.copy():
            thread.join()
            _writers.discard(thread)
        if not (self._whole and (entry := self._imports.read(self._key(assumed)))):
            return None
        fields = json.loads(entry)
        weights = {}
        for name, weight in fields["weights"].items():
            data = bytes.fromhex(weight["data"]) if "data" in weight else self._weight(weight["digest"])
            if data is None:
                return None
            weights[name] = np.frombuffer(data, DType(weight["dtype"]).numpy).reshape(weight["shape"])
        return Imported(
            **fields | {"weights": weights, "constants": set(fields["constants"]), "replaced": set()}
        )

    def write(self, assumed: Assumptions, imported: Imported) -> None:
        """Only what was imported from the very files, and by the very code, that the key names."""
        if (
            not self._whole
            or self._whole != self._digest(self._locations)
            or source_digest.COMPILER.has_changed()
        ):
            return
        # The rest takes about as long as the import, and may outlast the call: it reads no model file.
        unchanging = replace(imported, weights=dict(imported.weights))
        thread = threading.Thread(target=self._write, args=(self._key(assumed), unchanging))
        thread.start()
        _writers.add(thread)

    def _write(self, key: str, imported: Imported) -> None:
        weights = {name: self._written(array) for name, array in imported.weights.items()}
        fields = vars(imported) | {"weights": weights, "constants": list(imported.constants), "replaced": []}
        with suppress(TypeError):  # Protobuf gives bytes for a name that is not UTF-8.
            self._imports.write(key, json.dumps(fields).encode())

    def _key(self, assumed: Assumptions) -> str:
        values = {name: value.tobytes().hex() for name, value in assumed.values.items()}
        return json.dumps([self._whole, assumed.sizes, values], sort_keys=True)

    def _weight(self, digest: str) -> bytes | None:
        if digest not in self._shared and (data := self._weights.read(digest)):
            self._shared[digest] = data
        return self._shared.get(digest)

    def _written(self, array: Array) -> dict[str, Any]:
        # A view, since a copy would hold up the other threads.
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        described = {"shape": array.shape, "dtype": dtype_of(array.dtype)}
        if len(data) <= _LARGEST_INLINE:
            return described | {"data": data.hex()}
        if self._weights.read(digest := hashlib.sha256(data).hexdigest()) is None:
            self._weights.write(digest, data)
        return described | {"digest": digest}

    def _digest(self, locations: list[str]) -> str | None:
        """None for a model that is too large, or whose files the import itself will refuse."""
        try:
            paths = [self._path, *(data_file("", location, self._path) for location in locations)]
            if not self._path.is_file() or sum(path.stat().st_size for path in paths) > _LARGEST_MODEL:
                return None
            return " ".join(map(_file_digest, paths))
        except OSError:
            return None


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _locations(message: Message) -> Iterator[str]:
    """Of the external data of every tensor: in graphs, branches, functions and attributes."""
    if isinstance(message, onnx.TensorProto):
        yield from (str(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _locations(inner)
