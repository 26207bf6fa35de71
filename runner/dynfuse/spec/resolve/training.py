"""What a spec's `train` asks for: the loss, the optimiser's block, and that block's params."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.ir.bounded import require_values
from dynfuse.spec.language.constant_expressions import Params
from dynfuse.spec.language.document import read_document
from dynfuse.spec.language.params import substitute
from dynfuse.spec.language.sections import OPTIMIZERS, Train
from dynfuse.spec.language.statements import Block, Blocks
from dynfuse.spec.language.validation import unknown, validate
from dynfuse.spec.yaml.nodes import YamlNode

#: Starts the name of every tensor that `train` adds.
PREFIX = "train/"


@dataclass(frozen=True)
class Training:
    fields: Train
    node: YamlNode
    optimizer: Block
    #: Those that the optimiser may call: the spec's, or else the built-in ones.
    blocks: Blocks
    #: The optimiser's params, other than `lr`.
    params: Mapping[str, Any]

    def refusal(self, cause: str, key: str = "") -> SpecError:
        return SpecError(f"train: {cause}", self.node.nearest(key).location)


def read_training(node: YamlNode, params: Params, blocks: Blocks) -> Training:
    written = substitute(node, params)
    require_values(written)
    if not isinstance(written, dict):
        raise SpecError("train: should be a mapping, as in {loss: loss, optimizer: adamw}", node.location)
    common = {key: written.pop(key) for key in Train.model_fields if key in written}
    fields = validate(Train, common, node, "train")
    if not (optimizer := blocks.find(fields.optimizer)):
        if fields.optimizer.lower() not in OPTIMIZERS:
            cause = unknown("optimizer", fields.optimizer, [*OPTIMIZERS, *blocks.by_name])
            raise SpecError(f"train: {cause}", node.nearest("optimizer").location)
        blocks = _built_in_blocks()
        optimizer = blocks.by_name[fields.optimizer.lower()]
    for key in (*written, *(["lr"] if fields.lr is not None else [])):
        if key not in optimizer.params:
            cause = unknown("key", key, [*optimizer.params, "clip"])
            raise SpecError(f"train with {optimizer.name}: {cause}", node.key_location(key))
    if blocks is _built_in_blocks():
        written = validate(OPTIMIZERS[optimizer.name], written, node, "train").model_dump(
            mode="json", exclude_none=True
        )
    return Training(fields, node, optimizer, blocks, written)


@cache
def _built_in_blocks() -> Blocks:
    document = read_document(Path(__file__).with_name("optimizers.yaml"))
    document.check()
    return Blocks(document.root.mapping("blocks"))
