"""Finds and opens data files, here or on the Hugging Face hub."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Container, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from itertools import count, takewhile
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from dynfuse.errors import SpecError, suggestion
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.file_sets import FileSet, matches, split_glob
from dynfuse.spec.data.formats import AS_STORED, Format, Npy, Npz, Safetensors, Wanted
from dynfuse.spec.data.images import Netpbm, Picture, Png
from dynfuse.spec.data.quantized.gguf_file import Gguf
from dynfuse.spec.data.quantized.gptq import GptqLayers, quantized_layers
from dynfuse.spec.data.quantized.packing import Packing, Part
from dynfuse.spec.data.rows import Rows, stamp_of
from dynfuse.spec.data.sounds import Sound
from dynfuse.spec.data.tables import Table
from dynfuse.spec.data.text_files import TextFile
from dynfuse.spec.data.texts import ByteTokenizer, Tokenizer
from dynfuse.spec.data.tiffs import Tiff
from dynfuse.spec.language.sections import Lock
from dynfuse.spec.language.validation import unknown

HUB_SCHEME = "hf://"
_HUB_ADDRESS = re.compile(
    r"""hf://(?:models/|(?P<dataset>datasets/))?+(?P<repository>[^/@]+/[^/@]+)
        (?:@(?P<revision>refs/pr/[0-9]+|refs/convert/[^/]+|[^/]+))?/(?P<file>.+)""",
    re.VERBOSE,
)
_INDEX_SUFFIX = ".safetensors.index.json"
_CONFIG = "config.json"
_LARGE_FILE_BYTES = 16 << 20
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_SOUNDS = (".wav", ".flac", ".ogg", ".opus", ".mp3")


def _open_picture(path: Path) -> Picture:
    """By its content, since downloaded images often have the wrong suffix."""
    with path.open("rb") as file:
        start = file.read(2)
    if start in (b"II", b"MM"):
        return Tiff(path)
    return Png(path) if start == b"\x89P" else Netpbm(path) if start[:1] == b"P" else Picture(path)


_FORMATS: dict[str, Callable[[Path], Format]] = {
    ".npy": Npy,
    ".npz": Npz,
    ".safetensors": Safetensors,
    ".gguf": Gguf,
    ".csv": Table,
    ".tsv": Table,
    ".txt": TextFile,
    **dict.fromkeys(_SOUNDS, Sound),
    **dict.fromkeys(_PICTURES, _open_picture),
}
_KIND_OF_READER: dict[object, str] = {_open_picture: "images", Sound: "sounds", Table: "tables"}
#: What a set of files may hold. A text among them is a note.
_KINDS = {
    suffix: _KIND_OF_READER.get(reader, "arrays")
    for suffix, reader in _FORMATS.items()
    if reader is not TextFile
}


def sha256_of(path: Path) -> str:
    """A large file is read once for all that ask. A small one could be rewritten with the same stamp."""
    status = path.stat()
    # A copy can keep its source's time of modification, but not the time of its last change.
    stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return (_remembered_sha256 if status.st_size >= _LARGE_FILE_BYTES else _sha256)(path.resolve(), stamp)


def _sha256(path: Path, _stamp: Hashable) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_remembered_sha256 = lru_cache(1024)(_sha256)


class DataFile:
    """A file of arrays. Every fault in it becomes an error that names it."""

    def __init__(self, name: str, path: Path) -> None:
        #: As the user wrote it.
        self.name = name
        self.path = path
        with self._reading():
            if not path.exists():
                beside = [other.name for other in path.parent.glob("*")]
                raise SpecError(f"there is no such file as {path}{suggestion(path.name, beside)}")
            self.keys = self._list_keys()

    def _list_keys(self) -> Collection[str]:
        self._format = _FORMATS[self.path.suffix.lower()](self.path)
        return self._format.keys

    def holder(self, key: str) -> "DataFile":
        """The file to read this entry from."""
        return self

    def numbered(self, key: str) -> list[str]:
        """The keys that have 0, 1, 2 and so on where `key` has its one `*`."""
        if key.count("*") != 1 or key in self.keys:
            return []
        return [*takewhile(self.keys.__contains__, (key.replace("*", str(each)) for each in count()))]

    def holds(self, key: str) -> bool:
        return key in self.keys or bool(self.numbered(key))

    def choose_key(self, key: str | None, preferred: str) -> str:
        """Without a key, the only entry will do, or else the one named `preferred`."""
        if key is None and len(self.keys) == 1:
            return next(iter(self.keys))
        if self.holds(wanted := preferred if key is None else key):
            return wanted
        if "" in self.keys:
            raise SpecError(f"'{self.name}' holds one array, so it takes no 'key'")
        advice = " holds several arrays, so give a 'key'" if key is None else ""
        raise SpecError(f"'{self.name}'{advice}: {unknown('key', wanted, self.keys)}")

    @property
    def kind(self) -> str:
        """Images, sounds, tables, texts or arrays."""
        suffix = self.path.suffix.lower()
        return "texts" if _FORMATS.get(suffix) is TextFile else _KINDS.get(suffix, "arrays")

    def describe(self, key: str, wanted: Wanted = AS_STORED) -> tuple[Shape, DType]:
        with self._reading():
            return self._format.describe(key, wanted)

    def read(self, key: str, wanted: Wanted = AS_STORED) -> Array:
        with self._reading():
            return self._format.read(key, wanted)

    def peek(self, key: str, wanted: Wanted) -> tuple[Shape, DType, str]:
        """The shape, the dtype and the units, with as little decoding as can be."""
        with self._reading():
            return *self._format.peek(key, wanted), self._format.units(wanted)

    def rows(self, key: str) -> Rows | None:
        with self._reading():
            return self._format.rows(key)

    def packing(self, key: str) -> Packing | None:
        with self._reading():
            return self._format.packing(key)

    def read_part(self, key: str, part: Part) -> Array:
        with self._reading():
            return self._format.read_part(key, part)

    def unused(self, used: Container[str]) -> list[str]:
        return [key for key in self.keys if key not in used]

    def stamp(self) -> Hashable:
        with self._reading():
            return stamp_of(self.path)

    @cached_property
    def sha256(self) -> str:
        with self._reading():
            return sha256_of(self.path)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            raise SpecError(f"cannot read '{self.name}': {error.cause}") from None
        except ImportError as error:
            raise SpecError(f"cannot read '{self.name}': {error}") from error
        except Exception as error:  # The decoders raise a dozen unrelated types for a damaged file.
            damage = f"it is cut off, damaged or not a {self.path.suffix} file ({error})"
            raise SpecError(
                f"cannot read '{self.name}': {getattr(error, 'strerror', None) or damage}"
            ) from error


class ShardIndex(DataFile):
    """Says which .safetensors file holds each entry. A shard is opened, and fetched, when it is needed."""

    def __init__(self, name: str, path: Path, open_file: Callable[[str], DataFile]) -> None:
        self._open_file = open_file
        super().__init__(name, path)

    def _list_keys(self) -> Collection[str]:
        index = json.loads(self.path.read_bytes())
        shards = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(shards, dict):
            raise SpecError("it has no 'weight_map' from each entry to its shard")
        for shard in map(str, shards.values()):
            # Windows' rules take either slash for a separator. On the hub, an @ would start a revision.
            path = PureWindowsPath(shard)
            if path.anchor or ".." in path.parts or re.search("[:@]", shard) or path.suffix != ".safetensors":
                raise SpecError(f"the shard {shard!r} is not a .safetensors file inside the index's folder")
        self._shards: dict[str, str] = shards
        return shards

    def holder(self, key: str) -> DataFile:
        shard = self._open_file(self.name.removesuffix(Path(self.name).name) + self._shards[key])
        if key not in shard.keys:
            raise SpecError(f"'{self.name}' puts '{key}' in '{shard.name}', which does not hold it")
        return shard


class GptqFile(DataFile):
    """A .safetensors file or an index, with a `weight` added for each layer that GPTQ or AWQ quantised."""

    def __init__(self, stored: DataFile, find_config: Callable[[], Path]) -> None:
        self._stored, self._layers = stored, GptqLayers(stored, find_config)
        super().__init__(stored.name, stored.path)

    def _list_keys(self) -> Collection[str]:
        self._format = self._layers
        return self._format.keys

    def holder(self, key: str) -> DataFile:
        """A layer may lie in two shards."""
        return self if key in self._layers.layers else self._stored.holder(key)

    def unused(self, used: Container[str]) -> list[str]:
        with self._reading():
            also_used = self._layers.used_with(used)
        return [key for key in super().unused(used) if key not in also_used]

    @cached_property
    def _shards(self) -> list[DataFile]:
        return [*dict.fromkeys(map(self._stored.holder, self._stored.keys))]

    def stamp(self) -> Hashable:
        return tuple(shard.stamp() for shard in self._shards)

    @cached_property
    def sha256(self) -> str:
        hashes = [shard.sha256 for shard in self._shards]
        return hashlib.sha256(" ".join([*hashes, self._layers.config.format]).encode()).hexdigest()


class TokenizerFile(DataFile):
    """It holds no arrays."""

    def _list_keys(self) -> Collection[str]:
        self.tokenizer = Tokenizer(self.path)
        return ()


class _Bytes(TokenizerFile):
    def __init__(self) -> None:
        self.name, self.tokenizer = "bytes", ByteTokenizer()


#: The tokenizer that is built in. It has no path.
BYTES = _Bytes()


class Files:
    """Opens each of a spec's files once."""

    def __init__(self, lock: Lock) -> None:
        self._pinned, self._former_paths = lock.revisions, lock.paths
        self._opened: dict[tuple[str, Path], DataFile] = {}
        self._with_layers: dict[tuple[str, Path], DataFile] = {}
        self._tokenizers: dict[tuple[str, Path], TokenizerFile] = {}
        self._sets: dict[tuple[str, Path], FileSet] = {}
        #: The commit behind each hf:// address that has been opened.
        self.revisions: dict[str, str] = {}
        #: The hub is asked once where a branch is, which also keeps a model's files to one commit.
        self._heads: dict[object, str] = {}

    @property
    def paths(self) -> list[Path]:
        """Of all that have been opened. A set of files has its glob."""
        return [folder / name for name, folder in (*self._opened, *self._tokenizers, *self._sets)]

    def open(self, name: str, folder: Path) -> DataFile:
        if (name, folder) not in self._with_layers:
            file = self._open_as_stored(name, folder)
            if ".safetensors" in Path(name).suffixes and quantized_layers(file.keys):
                file = GptqFile(file, partial(self._config_beside, file))
            self._with_layers[name, folder] = file
        return self._with_layers[name, folder]

    def _config_beside(self, file: DataFile) -> Path:
        if not file.name.startswith(HUB_SCHEME):
            return file.path.with_name(_CONFIG)
        return self._locate(f"{file.name.rpartition('/')[0]}/{_CONFIG}", Path(), self.revisions[file.name])[0]

    def _open_as_stored(self, name: str, folder: Path, commit: str | None = None) -> DataFile:
        """A shard is read from the `commit` of its index."""
        if (name, folder) in self._opened:
            return self._opened[name, folder]
        # The index of a variant is named like model.safetensors.index.fp16.json.
        is_index = re.search(r"\.safetensors\.index(\.\w+)?\.json$", name, re.IGNORECASE)
        if not is_index and Path(name).suffix.lower() not in _FORMATS:
            raise SpecError(
                f"cannot read '{name}': a data file ends in one of {' '.join(_FORMATS)} {_INDEX_SUFFIX};"
                " pickles are never loaded"
            )
        path, commit = self._locate(name, folder, commit)
        open_shard = partial(self._open_as_stored, folder=folder, commit=commit)
        file = self._opened[name, folder] = (
            ShardIndex(name, path, open_shard) if is_index else DataFile(name, path)
        )
        return file

    def open_set(self, name: str, folder: Path) -> FileSet:
        """`name` is a glob or a folder."""
        if name.startswith(HUB_SCHEME):
            raise SpecError(f"'{name}' is on the hub, but 'files' must be on this computer; download them")
        if (name, folder) not in self._sets:
            self._sets[name, folder] = FileSet(self._where_found(name, folder), folder, _KINDS)
        return self._sets[name, folder]

    def open_tokenizer(self, name: str, folder: Path) -> TokenizerFile:
        if name == BYTES.name:
            return BYTES
        if (name, folder) not in self._tokenizers:
            self._tokenizers[name, folder] = TokenizerFile(name, self._locate(name, folder)[0])
        return self._tokenizers[name, folder]

    def locate(self, name: str, folder: Path) -> Path:
        """A file or a folder that the caller reads itself."""
        return self._locate(name, folder)[0]

    def _where_found(self, name: str, folder: Path) -> str:
        """A lock that was moved without its data finds it where it was."""
        former = self._former_paths.get(name)
        return former if former and not _exists(name, folder) and _exists(former, folder) else name

    def _locate(self, name: str, folder: Path, commit: str | None = None) -> tuple[Path, str | None]:
        if not name.startswith(HUB_SCHEME):
            return folder / self._where_found(name, folder), None
        address, pinned = _HUB_ADDRESS.fullmatch(name), self._pinned.get(name, commit)
        branch = address.group("dataset", "repository", "revision") if address else name
        path, self.revisions[name] = download(name, pinned or self._heads.get(branch))
        if not pinned:
            self._heads[branch] = self.revisions[name]
        return path, self.revisions[name]


def _exists(name: str, folder: Path) -> bool:
    start, pattern = split_glob(name, folder)
    return any(matches(folder / start, pattern))


def revisions_in_cache(path: Path) -> dict[str, str]:
    """The address and the commit of a file that lies in the hub's cache; nothing for any other."""
    found = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/([^/]+)/(.+)", path.absolute().as_posix())
    return {f"{HUB_SCHEME}{found[1]}/{found[2]}/{found[4]}": found[3]} if found else {}


def at_commit(name: str, commit: str) -> str:
    """The address of a model's file on the hub, at that commit."""
    address = _HUB_ADDRESS.fullmatch(name)
    assert address
    return f"{HUB_SCHEME}{address['dataset'] or ''}{address['repository']}@{commit}/{address['file']}"


def download(name: str, pinned: str | None = None) -> tuple[Path, str]:
    """Where the file at an hf:// address now is, and the commit that it is from."""
    address = _HUB_ADDRESS.fullmatch(name)
    if address is None:
        raise SpecError(f"'{name}' should have the form hf://[models/|datasets/]OWNER/REPO[@REVISION]/FILE")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise SpecError(f"'{name}' needs the hub extra: pip install 'dynfuse[hub]'") from None
    revision = pinned or (address["revision"] and unquote(address["revision"]))
    fetch = partial(hf_hub_download, repo_type="dataset") if address["dataset"] else hf_hub_download
    try:
        path = Path(fetch(address["repository"], address["file"], revision=revision))
    except Exception as error:  # Its HTTP client, and with it these types, changes between releases.
        raise SpecError(f"cannot fetch '{name}': {' '.join(str(error).split())}") from error
    # The hub's cache keeps a file at snapshots/COMMIT/FILE.
    return path, path.parents[address["file"].count("/")].name


def download_folder(name: str, files: Collection[str]) -> tuple[Path, str]:
    """Fetches those of the files that a model has. Gives their folder, and the address of that commit."""
    address = _HUB_ADDRESS.fullmatch(f"{name.rstrip('/')}/.")
    if address is None or address["dataset"] or address["file"] != ".":
        raise SpecError(f"'{name}' should have the form hf://OWNER/REPO[@REVISION]")
    try:
        from huggingface_hub import snapshot_download
        from tqdm import tqdm
    except ImportError:
        raise SpecError(f"'{name}' needs the hub extra: pip install 'dynfuse[hub]'") from None

    class Silent(tqdm):  # type: ignore[misc]
        """The library would draw a bar even if it has all the files."""

        def __init__(self, *arguments: object, **keywords: object) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})

    repository, revision = address["repository"], address["revision"] and unquote(address["revision"])
    try:
        folder = Path(
            snapshot_download(repository, revision=revision, allow_patterns=[*files], tqdm_class=Silent)
        )
    except Exception as error:
        raise SpecError(f"cannot fetch '{name}': {' '.join(str(error).split())}") from error
    return folder, f"{HUB_SCHEME}{repository}@{folder.name}"
