"""Finds and opens data files, here or on the Hugging Face hub."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from dynfuse.errors import SpecError, suggestion
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.formats import FORMATS
from dynfuse.spec.validation import unknown

HUB_SCHEME = "hf://"
_HUB_ADDRESS = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


class DataFile:
    """A file of arrays. Every fault in it becomes an error that names it."""

    def __init__(self, name: str, path: Path, revision: str | None = None) -> None:
        #: As the user wrote it.
        self.name = name
        self.path = path
        #: The commit that a file from the hub was read from.
        self.revision = revision
        with self._reading():
            if not path.exists():
                beside = [other.name for other in path.parent.glob("*")]
                raise SpecError(f"there is no such file as {path}{suggestion(path.name, beside)}")
            self._format = FORMATS[path.suffix.lower()](path)
            self.keys: Collection[str] = self._format.list_keys()

    def choose_key(self, key: str | None, preferred: str) -> str:
        """Without a key, the only entry will do, or else the one named `preferred`."""
        if key is None and len(self.keys) == 1:
            return next(iter(self.keys))
        if (wanted := preferred if key is None else key) in self.keys:
            return wanted
        if "" in self.keys:
            raise SpecError(f"'{self.name}' holds one array, so it takes no 'key'")
        advice = " holds several arrays, so give a 'key'" if key is None else ""
        raise SpecError(f"'{self.name}'{advice}: {unknown('key', wanted, self.keys)}")

    def describe(self, key: str) -> tuple[Shape, DType]:
        with self._reading():
            return self._format.describe(key)

    def read(self, key: str) -> Array:
        with self._reading():
            return self._format.read(key)

    @cached_property
    def sha256(self) -> str:
        with self._reading(), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            raise SpecError(f"cannot read '{self.name}': {error.cause}") from None
        except Exception as error:  # The decoders raise a dozen unrelated types for a damaged file.
            damage = f"it is cut off, damaged or not a {self.path.suffix} file ({error})"
            raise SpecError(
                f"cannot read '{self.name}': {getattr(error, 'strerror', None) or damage}"
            ) from error


class Files:
    """Opens each of a spec's files once."""

    def __init__(self, pinned_revisions: Mapping[str, str]) -> None:
        self._pinned = pinned_revisions
        self._opened: dict[tuple[str, Path], DataFile] = {}

    def open(self, name: str, folder: Path) -> DataFile:
        if Path(name).suffix.lower() not in FORMATS:
            raise SpecError(
                f"cannot read '{name}': a data file ends in one of {' '.join(FORMATS)};"
                " pickles are never loaded"
            )
        if (name, folder) not in self._opened:
            is_remote = name.startswith(HUB_SCHEME)
            self._opened[name, folder] = self._download(name) if is_remote else DataFile(name, folder / name)
        return self._opened[name, folder]

    @property
    def revisions(self) -> dict[str, str]:
        """The commit behind each hf:// address that has been opened."""
        return {file.name: file.revision for file in self._opened.values() if file.revision}

    def _download(self, name: str) -> DataFile:
        return DataFile(name, *download(name, self._pinned.get(name)))


def revisions_in_cache(path: Path) -> dict[str, str]:
    """The address and the commit of a file that lies in the hub's cache; nothing for any other."""
    found = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/([^/]+)/(.+)", path.absolute().as_posix())
    return {f"{HUB_SCHEME}{found[1]}/{found[2]}/{found[4]}": found[3]} if found else {}


def download(name: str, pinned: str | None = None) -> tuple[Path, str]:
    """Where the file at an hf:// address now is, and the commit that it is from."""
    address = _HUB_ADDRESS.fullmatch(name)
    if address is None:
        raise SpecError(f"'{name}' should have the form hf://OWNER/REPO[@REVISION]/FILE")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise SpecError(f"'{name}' needs the hub extra: pip install 'dynfuse[hub]'") from None
    revision = pinned or (address["revision"] and unquote(address["revision"]))
    try:
        path = Path(hf_hub_download(address["repository"], address["file"], revision=revision))
    except Exception as error:  # Its HTTP client, and with it these types, changes between releases.
        raise SpecError(f"cannot fetch '{name}': {' '.join(str(error).split())}") from error
    # The hub's cache keeps a file at snapshots/COMMIT/FILE.
    return path, path.parents[address["file"].count("/")].name
