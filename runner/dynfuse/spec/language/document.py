"""One spec file or mapping, read but not yet judged."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from string import Template
from typing import Any

from dynfuse.errors import Location, SpecError
from dynfuse.spec import size_limits
from dynfuse.spec.language.constant_expressions import Params, show
from dynfuse.spec.language.params import resolve_params, substitute
from dynfuse.spec.language.sections import FORMAT_VERSION, SPEC_KEYS, Labels, Lock, as_list
from dynfuse.spec.language.validation import check_keys, validate
from dynfuse.spec.yaml.nodes import Origin, YamlNode, from_python
from dynfuse.spec.yaml.reader import read_yaml

SpecSource = str | PathLike[str] | Mapping[str, Any]

#: The param that says whether a step trains.
TRAINING = "training"


@dataclass(frozen=True)
class Header:
    """What a runner needs to know of a spec even if it is refused."""

    name: str
    tags: tuple[str, ...]
    sweep: Mapping[str, list[Any]]
    expected_error: str | None


@dataclass(frozen=True)
class Document:
    root: YamlNode
    #: The first reason that the file could not be read in full; `root` then holds what could be.
    fault: SpecError | None = None

    @property
    def origin(self) -> Origin:
        return self.root.origin

    @property
    def train(self) -> YamlNode | None:
        return self._section("train")

    @property
    def batches(self) -> YamlNode | None:
        return self._section("batches")

    def lock(self) -> Lock:
        node = self._section("lock")
        return validate(Lock, node.plain(), node, "lock") if node else Lock()

    def _section(self, key: str) -> YamlNode | None:
        node = self.root.child(key)
        return None if node is None or node.is_null else node

    @property
    def implied_params(self) -> Params:
        """Those that a spec may use without declaring them."""
        return {TRAINING: self.train is not None}

    def check(self) -> None:
        """Refuse a document that is not a spec of this format."""
        if self.fault:
            raise SpecError(self.fault.cause, self.fault.location)
        if self.root.is_null:
            raise SpecError("the spec is empty", self.root.location)
        version = self.root.child("version")
        if version and str(version.value) not in (f"{FORMAT_VERSION}", f"{FORMAT_VERSION}.0"):
            cause = f"unknown version {show(version.plain())}; this release reads version {FORMAT_VERSION}"
            raise SpecError(cause, version.location)
        check_keys(self.root, SPEC_KEYS, "a spec")

    def labels(self, params: Params) -> Labels:
        """Labels are prose, so a `$` that names no param stays as it is."""
        written = {key: node.plain() for key in Labels.model_fields if (node := self.root.child(key))}
        labels = validate(Labels, written, self.root, "")
        return labels.model_copy(
            update={
                "name": _prose(labels.name, params) if labels.name else self.stem,
                "description": labels.description and _prose(labels.description, params),
                "tags": [_prose(tag, params) for tag in labels.tags],
            }
        )

    @property
    def stem(self) -> str:
        return Path(self.origin.file).stem if self.origin.file else "spec"

    def sweep(self, params: Params) -> dict[str, list[Any]]:
        sweep = {}
        for name, node in self.root.mapping("sweep").items():
            sweep[name] = as_list(substitute(node, params))
            if not sweep[name]:
                raise SpecError(f"the sweep of '{name}' has no values", node.location)
        return sweep

    def header(self, given: Params | None = None) -> Header:
        """Never raises: a part that is faulty itself counts as absent, and is refused with the spec."""
        params: Params = given or {}
        name, tags, sweep = self.stem, [], {}
        with suppress(SpecError):
            params = resolve_params(self.root.mapping("params"), params, self.implied_params)
        with suppress(SpecError):
            labels = self.labels(params)
            name, tags = labels.name or name, labels.tags
        with suppress(SpecError):
            sweep = self.sweep(params)
        expect = self.root.child("expect")
        error = expect and expect.child("error")
        is_text = error and isinstance(error.value, str | int | float) and error.value != ""
        return Header(
            name, tuple(tags), sweep, _prose(str(error.value), params) if error and is_text else None
        )


def _prose(text: str, params: Params) -> str:
    return Template(text).safe_substitute(params)


def read_document(source: SpecSource, folder: Path | None = None) -> Document:
    """Never raises. `folder` is what a mapping's paths are relative to: by default, the working directory."""
    if isinstance(source, str | PathLike):
        return _read_file(Path(source))
    origin = Origin(None, folder or Path.cwd())
    try:
        return Document(from_python(source, origin))
    except SpecError as error:
        return Document(YamlNode(None, origin), error)


def _read_file(path: Path) -> Document:
    origin = Origin(str(path), path.absolute().parent)
    try:
        with path.open("rb") as file:
            content = file.read(size_limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = f"cannot read the spec: {getattr(error, 'strerror', None) or error}"
    else:
        if len(content) <= size_limits.FILE_BYTES:
            return Document(*read_yaml(content, origin))
        cause = (
            f"the spec is over the size limit of {size_limits.FILE_BYTES >> 20} MiB; keep large data in files"
        )
    return Document(YamlNode(None, origin), SpecError(cause, Location(origin.file)))


def read_value(text: str) -> Any:
    """A value typed as YAML, such as a param's on the command line."""
    node, fault = read_yaml(text.encode(errors="surrogateescape"), Origin(None, Path()))
    if fault:
        raise SpecError(f"cannot read the value {show(text)}: {fault.cause}")
    return node.plain()
