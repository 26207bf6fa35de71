"""What dynfuse remembers between processes."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from dynfuse.atomic_write import replacing
from dynfuse.errors import SpecError

_FORMAT = "v2"
_TEMPORARY_PREFIX = "dynfuse-uncached-"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
#: In a cache of bounded size, which lists them all at each write.
_MOST_ENTRIES = 2048


def cache_folder(section: str) -> Path:
    root = os.environ.get("DYNFUSE_CACHE_DIR") or platformdirs.user_cache_dir("dynfuse", appauthor=False)
    return Path(root, _FORMAT, section).absolute()


@cache
def temporary_folder() -> Path:
    """For files that must exist where the cache can't be written. It lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def is_temporary(path: Path) -> bool:
    return path.parent.name.startswith(_TEMPORARY_PREFIX)


class DiskCache:
    """Bytes by key, one file each. A cache that is damaged or can't be written only misses.

    Entries hold kernels, so one is used only if its checksum fits its name, and no other user wrote it.
    Entries appear by an atomic rename, so any number of processes can share a cache without a lock.
    """

    def __init__(self, section: str, *scope: str, most_bytes: int | None = None) -> None:
        """`scope` is what all entries depend on beside their keys, such as the device and driver.

        `most_bytes` bounds the whole section: the entries that have gone unused the longest make room.
        """
        self._section = section
        self._scope = scope
        self._most_bytes = most_bytes

    def read(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb", buffering=0) as file:
                if not _is_trusted(os.fstat(file.fileno()).st_uid):
                    return None
                checksum, value = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if self._most_bytes:
            with suppress(OSError):
                os.utime(path)
        return value if checksum == _checksum(path, value) else None

    def write(self, key: str, value: bytes | memoryview) -> None:
        path = self._path(key)
        with suppress(SpecError, OSError):
            with replacing(path) as draft, draft.open("wb") as file:
                file.writelines([_checksum(path, value), value])
            if self._most_bytes:
                _trim(path.parent, self._most_bytes)

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(json.dumps([*self._scope, key]).encode()).hexdigest()
        return cache_folder(self._section) / name


def _checksum(path: Path, value: bytes | memoryview) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(value)
    return checksum.digest()


def _is_trusted(owner: int) -> bool:
    """Root may have filled the cache of an image, and is the owner of every file on Windows."""
    return owner == 0 or owner == os.geteuid()


def _trim(folder: Path, most_bytes: int) -> None:
    entries = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # Another process is at work too.
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for position, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        total += size
        if total > most_bytes or position >= _MOST_ENTRIES:
            Path(path).unlink(missing_ok=True)
