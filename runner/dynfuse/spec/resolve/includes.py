"""Joins a spec with those that it includes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from os.path import realpath
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.spec import size_limits
from dynfuse.spec.data.files import HUB_SCHEME, download, revisions_in_cache
from dynfuse.spec.language.constant_expressions import Params, show
from dynfuse.spec.language.document import TRAINING, Document, read_document
from dynfuse.spec.language.params import (
    check_param_name,
    placed,
    resolve_params,
    substitute,
    uses_param,
    uses_params,
)
from dynfuse.spec.language.sections import as_list
from dynfuse.spec.yaml.nodes import Origin, YamlNode, from_python

#: Turns an .onnx file into a spec, whose paths are relative to that file.
ModelLoader = Callable[[Path], Mapping[str, Any]]

_NAMED = ("params", "tensors", "blocks")
_PATHS = (("data", "file"), ("data", "files"), ("data", "tokenizer"), ("show", "text"))


@dataclass
class Parts:
    """What `include` joins."""

    params: dict[str, YamlNode] = field(default_factory=dict)
    tensors: dict[str, YamlNode] = field(default_factory=dict)
    blocks: dict[str, YamlNode] = field(default_factory=dict)
    operators: list[YamlNode] = field(default_factory=list)
    #: The including spec's come first.
    weights: list[YamlNode] = field(default_factory=list)
    #: The commit of each model that is from the hub, by its address.
    revisions: dict[str, str] = field(default_factory=dict)


def join(document: Document, given: Params, load_model: ModelLoader | None) -> Parts:
    file = document.origin.file
    joiner = _Joiner(load_model, document.implied_params)
    parts = joiner.parts(document, given, (realpath(file) if file else "",))
    # A spec that has nothing to do with training gains no param, and keeps its own of that name.
    nodes = (*parts.params.values(), *parts.tensors.values(), *parts.blocks.values(), *parts.operators)
    if document.train or (TRAINING not in parts.params and any(uses_param(each, TRAINING) for each in nodes)):
        parts.params[TRAINING] = from_python(document.implied_params[TRAINING], document.origin)
    return parts


def locate_spec(name: str, folder: Path) -> tuple[Path, dict[str, str]]:
    """Where a spec or a model is and, for a model from the hub, its commit by its address."""
    if not name.lower().endswith(".onnx"):
        return folder / name, {}
    if not name.startswith(HUB_SCHEME):
        return folder / name, revisions_in_cache(folder / name)
    path, commit = download(name)
    return path, {name: commit}


class _Joiner:
    def __init__(self, load_model: ModelLoader | None, implied: Params) -> None:
        self.load_model = load_model
        self.implied = implied
        self.seen: set[str] = set()
        self.revisions: dict[str, str] = {}

    def parts(self, document: Document, given: Params, chain: tuple[str, ...]) -> Parts:
        document.check()
        root = document.root
        own = Parts(root.mapping("params"), root.mapping("tensors"), root.mapping("blocks"))
        for name in own.params:
            check_param_name(name, root.nearest("params").key_location(name))
        if (weights := root.child("weights")) and not weights.is_null:
            own.weights.append(weights)
        joined = Parts()
        if include := root.child("include"):
            known = resolve_params(own.params, given, self.implied) if uses_params(include) else {}
            params = {**known, **given}
            for position, name in enumerate(as_list(substitute(include, params))):
                with placed(include.nearest(position)):
                    _add(joined, self.included(name, root.origin, params, chain), own)
        return Parts(
            joined.params | own.params,
            joined.tensors | own.tensors,
            joined.blocks | own.blocks,
            joined.operators + root.sequence("operators"),
            own.weights + joined.weights,
            self.revisions,
        )

    def included(self, name: object, origin: Origin, params: Params, chain: tuple[str, ...]) -> Parts:
        if not isinstance(name, str) or not name.isprintable():
            raise SpecError(f"'include' takes paths, not {show(name)}")
        path, revisions = locate_spec(name, origin.folder)
        self.revisions |= revisions
        identity = realpath(path)
        if identity in chain:
            raise SpecError(f"the includes form a cycle: '{name}' includes itself")
        if identity in self.seen:
            return Parts()
        self.seen.add(identity)
        if len(self.seen) > size_limits.INCLUDES or len(chain) > size_limits.BLOCK_DEPTH:
            raise SpecError(
                f"over the limit of {size_limits.INCLUDES} includes, {size_limits.BLOCK_DEPTH} deep"
            )
        if path.suffix.lower() != ".onnx":
            document = read_document(path)
        elif self.load_model is None:
            raise SpecError(f"cannot include '{name}': no reader of ONNX models was given")
        else:
            document = Document(from_python(self.load_model(path), Origin(str(path), path.parent)))
        if (fault := document.fault) and not (fault.location and fault.location.line):
            raise SpecError(f"cannot include '{name}': {fault.cause}")
        return self.parts(document, params, (*chain, identity))


def _add(joined: Parts, included: Parts, own: Parts) -> None:
    for section in _NAMED:
        earlier: dict[str, YamlNode] = getattr(joined, section)
        for name, node in getattr(included, section).items():
            first = earlier.setdefault(name, node)
            if first is not node and name not in getattr(own, section) and not _same(first, node):
                raise SpecError(
                    f"'{name}' is in the {section} of both {first.origin.file} and {node.origin.file};"
                    " declare it here to say which is meant"
                )
    joined.operators += included.operators
    joined.weights += included.weights


def _same(first: YamlNode, second: YamlNode) -> bool:
    """Whether two declarations mean the same: a path's meaning depends on its folder, too."""
    has_path = any(first.nearest(key).child(field) for key, field in _PATHS)
    in_one_folder = first.origin.folder == second.origin.folder
    return repr(first.plain()) == repr(second.plain()) and (in_one_folder or not has_path)
