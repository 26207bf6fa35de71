"""What dynfuse remembers between processes."""

import hashlib
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path

import platformdirs

_FORMAT = "v1"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder(section: str) -> Path:
    root = os.environ.get("DYNFUSE_CACHE_DIR") or platformdirs.user_cache_dir("dynfuse", appauthor=False)
    return Path(root, _FORMAT, section).absolute()


class DiskCache:
    """Bytes by key, one checksummed file each. A cache that is damaged or can't be written only misses.

    Entries appear by an atomic rename, so any number of processes can share a cache without a lock.
    """

    def __init__(self, section: str, *scope: str) -> None:
        """`scope` is what all entries depend on beside their keys, such as the device and driver."""
        self._section = section
        self._scope = scope

    def read(self, key: str) -> bytes | None:
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, value = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return value if hashlib.sha256(value).digest() == checksum else None

    def write(self, key: str, value: bytes) -> None:
        path = self._path(key)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(hashlib.sha256(value).digest() + value)
            partial.replace(path)
        except OSError:
            with suppress(OSError):
                partial.unlink()

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(json.dumps([*self._scope, key]).encode()).hexdigest()
        return cache_folder(self._section) / name
