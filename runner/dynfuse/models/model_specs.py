"""Specs that name a checkpoint under `language_model`. One with operators replaces the family's spec."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dynfuse.errors import SpecError
from dynfuse.models.checkpoint import Checkpoint, open_checkpoint
from dynfuse.spec import Document, read_document
from dynfuse.spec.data.files import HUB_SCHEME, Files
from dynfuse.spec.data.quantized.gguf_file import is_gguf
from dynfuse.spec.language.constant_expressions import show
from dynfuse.spec.language.params import placed
from dynfuse.spec.language.sections import LANGUAGE_MODEL
from dynfuse.spec.resolve.includes import join
from dynfuse.spec.yaml.nodes import Origin, from_python

SPEC_SUFFIXES = (".yaml", ".yml")
#: What describes a step. The keys of other specs would have no effect.
STEP_KEYS = ("include", "weights", "tensors", "blocks", "operators")
_OTHER_KEYS = ("version", "name", "description", "tags", LANGUAGE_MODEL, "params", "sweep", "lock")


def is_checkpoint(name: str) -> bool:
    """Rather than a spec, an ONNX model or a folder of specs. It need not exist."""
    path = Path(name)
    names_spec = path.suffix.lower() in (".onnx", ".json", *SPEC_SUFFIXES)
    if name.startswith(HUB_SCHEME):
        return not names_spec
    if not path.is_dir():
        # A hub name without its scheme is refused as one, with advice.
        is_misnamed = len(path.parts) == 2 and not path.parent.exists()
        return is_gguf(path) or (is_misnamed and not names_spec)
    # A folder of specs may have a config.json for something else.
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if "model_type" in json.loads((path / "config.json").read_bytes()):
            return True
    has_specs = any(each.suffix.lower() in SPEC_SUFFIXES for each in path.rglob("*"))
    return (path / "config.json").exists() and not has_specs


def document_of_checkpoint(name: str) -> Document:
    """The spec that a checkpoint stands for."""
    if name.lower().endswith(".gguf"):
        title = Path(name).stem
    elif name.startswith(HUB_SCHEME):
        title = Path(name.partition("@")[0]).name
    else:
        title = Path(name).resolve().name
    return Document(from_python({"name": title or "model", LANGUAGE_MODEL: name}, Origin(name, Path())))


def has_own_step(document: Document) -> bool:
    return any(map(document.root.child, STEP_KEYS))


def checkpoint_of(document: Document) -> Checkpoint:
    """With the document's own step, if it has one. The checkpoint gives the params that it leaves open."""
    document.check()
    root = document.root
    if (node := root.child(LANGUAGE_MODEL)) is None:
        raise SpecError(f"this spec has no '{LANGUAGE_MODEL}', which names its checkpoint", root.location)
    if not (isinstance(name := node.value, str) and name):
        raise SpecError(
            f"'{LANGUAGE_MODEL}' takes a path or an hf:// address, not {show(name)}", node.location
        )
    for key in root.value:
        if key not in (*STEP_KEYS, *_OTHER_KEYS):
            advice = "; put it under 'params'" * (key == "seed")
            raise SpecError(f"'{key}' does not go with '{LANGUAGE_MODEL}'{advice}", root.key_location(key))
    with placed(node):
        is_on_hub = name.startswith(HUB_SCHEME)
        checkpoint = open_checkpoint(
            name if is_on_hub else Files(document.lock()).locate(name, document.origin.folder)
        )
    if not has_own_step(document):
        return checkpoint
    own = {name for name, node in root.mapping("params").items() if not node.is_null}
    open_params = join(document, {}, None).params.keys() - own
    params = {name: value for name, value in checkpoint.params.items() if name in open_params}
    return replace(checkpoint, spec=Path(str(document.origin.file)).absolute(), params=params)


def open_model(path: str) -> Checkpoint:
    """A checkpoint, or a spec that names one."""
    is_spec = Path(path).suffix.lower() in SPEC_SUFFIXES
    return checkpoint_of(read_document(path)) if is_spec else open_checkpoint(path)
