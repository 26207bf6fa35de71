"""The data files that a glob or a folder stands for."""

# A Path for each of many thousand files would take most of the time.
# ruff: noqa: PTH110, PTH112, PTH113, PTH118, PTH122, PTH123, PTH207

import glob
import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.spec.data.rows import changed, stamp_of

_WILDCARD = re.compile(r"[*?\[]")
#: Images and sounds that no reader takes. To skip them, as notes are skipped, would lose examples.
_UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".jfif", ".m4a", ".aac", ".aif", ".aiff", ".wma")


def is_glob_or_folder(name: str, path: Path) -> bool:
    """A file's own name may have brackets."""
    return os.path.isdir(path) or (bool(_WILDCARD.search(name)) and not os.path.exists(path))


def split_glob(name: str, folder: Path) -> tuple[PurePath, str]:
    """The folder in which the search starts, and the glob below it. A name that exists is no pattern."""
    start, parts = PurePath(), [*PurePath(name).parts]
    while parts and (
        os.path.isdir(folder / start / parts[0]) or (parts[1:] and not _WILDCARD.search(parts[0]))
    ):
        start /= parts.pop(0)
    return start, "/".join(parts) or "*"


def matches(path: Path, pattern: str) -> Iterator[str]:
    """Relative to the folder `path`. Cameras write their suffixes in upper case."""
    if os.path.isfile(path / pattern):
        return iter([pattern])
    pattern = re.sub(r"\.\w+$", lambda suffix: "".join(map(_either_case, suffix[0])), pattern)
    return (name.replace(os.sep, "/") for name in glob.iglob(pattern, root_dir=path, recursive=True))


class FileSet:
    """In the order of their names. `kinds` says what each suffix of a data file holds."""

    def __init__(self, name: str, folder: Path, kinds: Mapping[str, str]) -> None:
        #: As the user wrote it.
        self.name = name
        self._start, self.glob = split_glob(name, folder)
        if ".." in self.glob.split("/"):
            raise SpecError(f"'{name}' has '..' after a wildcard or a folder that does not exist")
        #: The folder that `glob` and `members` are relative to.
        self.path = folder / self._start
        #: Of images, sounds, tables or arrays.
        self.kind, self.members = self._choose(sorted({*matches(self.path, self.glob)}), kinds)
        self._stamps = np.fromiter(map(self._stamp, range(len(self))), (np.int64, 2), len(self))
        #: What the headers say, for each way in which the files have been read.
        self.surveys: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self.members)

    def name_of(self, member: int) -> str:
        return os.path.join(*self._start.parts, self.members[member])

    def refuse_change(self, member: int) -> None:
        if self._stamp(member) != tuple(self._stamps[member].tolist()):
            raise changed(self.name_of(member))

    @cached_property
    def sha256(self) -> str:
        """Of each file's name and its own SHA-256. The folder's name is no part of it."""
        digest = hashlib.sha256()
        for member, name in enumerate(self.members):
            own = hashlib.sha256()
            with self._reading(member) as path, open(path, "rb", buffering=0) as file:
                while chunk := file.read(1 << 16):
                    own.update(chunk)
            self.refuse_change(member)
            digest.update(os.fsencode(unicodedata.normalize("NFC", name)) + b"\0" + own.digest())
        return digest.hexdigest()

    def _choose(self, found: list[str], kinds: Mapping[str, str]) -> tuple[str, list[str]]:
        by_kind: dict[str, list[str]] = {}
        for name in found:
            suffix = os.path.splitext(name)[1].lower()
            if suffix in _UNREADABLE:
                raise SpecError(
                    f"cannot read '{self._start / name}': {suffix} files are not supported;"
                    " convert it, or give a glob that leaves it out"
                )
            if suffix in kinds and not os.path.isdir(f"{self.path}/{name}"):
                by_kind.setdefault(kinds[suffix], []).append(name)
        if not by_kind:
            raise SpecError(f"'{self.name}' matches no data file{self._hint(found)}")
        (kind, members), *others = sorted(by_kind.items(), key=lambda entry: -len(entry[1]))
        for other, names in others:
            # Labels are often kept among the examples.
            is_beside = kind in ("images", "sounds") and other in ("tables", "arrays")
            if not (is_beside and len(names) < len(members)):
                raise SpecError(
                    f"'{self.name}' matches both {kind}, such as '{members[0]}', and {other}, such as"
                    f" '{names[0]}'; give a glob that matches one kind"
                )
        return kind, members

    def _hint(self, found: list[str]) -> str:
        if not os.path.isdir(self.path):
            return f": there is no such folder as {self.path}"
        if any((self.path / name).is_dir() for name in found):
            return f" in {self.path}; for those in the folders below it, write '{self._start / '**' / '*'}'"
        return f" in {self.path}" + (f", only others such as '{found[0]}'" if found else "")

    def _stamp(self, member: int) -> tuple[int, int]:
        with self._reading(member) as path:
            return stamp_of(path)

    @contextmanager
    def _reading(self, member: int) -> Iterator[str]:
        try:
            yield f"{self.path}/{self.members[member]}"
        except OSError as error:
            raise SpecError(f"cannot read '{self.name_of(member)}': {error.strerror}") from error


def _either_case(character: str) -> str:
    return f"[{character.lower()}{character.upper()}]" if character.isalpha() else character
