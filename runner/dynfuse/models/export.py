"""Writes a checkpoint's family out as one spec, with the comments of the files that it joins."""

import re
from functools import cache
from pathlib import Path

from dynfuse.models.checkpoint import Checkpoint
from dynfuse.spec import read_document
from dynfuse.spec.language.constant_expressions import Params
from dynfuse.spec.language.params import escaped
from dynfuse.spec.language.sections import LANGUAGE_MODEL
from dynfuse.spec.resolve.includes import join
from dynfuse.spec.yaml.nodes import YamlNode
from dynfuse.spec.yaml.writer import write_yaml

#: An entry of a section, with the comments above it.
_ENTRY = re.compile(r"(?:^  #.*\n)*^  [^ #].*\n(?:^   .*\n)*", re.MULTILINE)
_HEADING = """\
# Edit this spec, and run it like the checkpoint: dynfuse-run SPEC --set prompt="TEXT"
# It describes one step, which reads `length` tokens in each of `rows` rows, and gives the next `logits`.
# The checkpoint gives the tokenizer, the chat template, the stop tokens, and the file that `$weights` names.
# The runner sets `rows`, `length`, `page` and `pool`.
"""


def spec_text(checkpoint: Checkpoint, address: str, params: Params) -> str:
    """`address` is how it is to name the checkpoint, and `params` replace the checkpoint's."""
    family = read_document(checkpoint.spec)
    parts = join(family, {}, None)
    values = {
        name: escaped(value) if isinstance(value, str) else value
        for name, value in {**checkpoint.params, **params}.items()
        if name != "weights"
    }
    top = {"description": family.labels({}).description, LANGUAGE_MODEL: address}
    sections = {
        "params": [_param(name, node, values) for name, node in parts.params.items()],
        "weights": [f"  {_line(key, node.plain())}\n" for key, node in parts.weights[0].value.items()],
        "tensors": list(map(_as_written, parts.tensors.values())),
        "blocks": list(map(_as_written, parts.blocks.values())),
        "operators": list(map(_as_written, parts.operators)),
    }
    heading = _HEADING + "".join(f"{_line(key, value)}\n" for key, value in top.items())
    return heading + "".join(f"\n{key}:\n{''.join(entries)}" for key, entries in sections.items())


def _param(name: str, node: YamlNode, values: Params) -> str:
    own_line = node.origin.file and _text(node.origin.file).split("\n")[(node.line or 1) - 1]
    comment = re.fullmatch(rf"  {name}:.*?( +#.*)", own_line or "")
    return f"  {_line(name, values.get(name, node.plain()))}{'  ' + comment[1].strip() if comment else ''}\n"


def _line(key: str, value: object) -> str:
    """The second key keeps the writer from putting the whole mapping in braces."""
    text = write_yaml({key: value, "end": []}).removesuffix("\nend: []\n")
    return text.replace("\n", "\n  ")


def _as_written(node: YamlNode) -> str:
    text = _text(str(node.origin.file))
    return next(
        each[0] for each in _ENTRY.finditer(text) if text.count("\n", 0, each.end()) >= (node.line or 0)
    )


@cache
def _text(file: str) -> str:
    return Path(file).read_text(encoding="utf-8")
