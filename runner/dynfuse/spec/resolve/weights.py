"""The files that `weights` names. An include's is opened only if a tensor may need it."""

from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dynfuse.errors import SpecError, first_few
from dynfuse.spec.data.files import HUB_SCHEME, DataFile, Files
from dynfuse.spec.language.constant_expressions import Params
from dynfuse.spec.language.params import placed, substitute
from dynfuse.spec.language.sections import Weights
from dynfuse.spec.language.validation import validate
from dynfuse.spec.yaml.nodes import YamlNode

_NAMED_ENTRIES = 5


@dataclass(frozen=True)
class WeightsFile:
    fields: Weights
    node: YamlNode
    files: Files
    is_included: bool

    @property
    def is_costly(self) -> bool:
        """Whether to look into it may mean a download that the spec's author has no use for."""
        return self.is_included and self.fields.file.startswith(HUB_SCHEME)

    def open(self) -> DataFile:
        with placed(self.node.nearest("file")):
            file = self.files.open(self.fields.file, self.node.origin.folder)
            if "" in file.keys:
                raise SpecError(
                    f"the weights must be a .safetensors, .gguf or .npz file, not '{self.fields.file}'"
                )
        return file

    def is_trainable(self, name: str) -> bool:
        return any(fnmatchcase(name, each) for each in self.fields.trainable) and name in self.open().keys

    def refuse_idle_patterns(self, trainable: Collection[str]) -> None:
        """A misspelt pattern would quietly leave its weights as they are."""
        for position, pattern in enumerate(self.fields.trainable):
            if not any(fnmatchcase(name, pattern) for name in trainable):
                raise SpecError(
                    f"weights: the trainable pattern '{pattern}' matches no entry of '{self.fields.file}'"
                    " that the spec can train",
                    self.node.nearest("trainable", position).location,
                )

    def refuse_unused(self, used: Container[str]) -> None:
        unused = [
            key
            for key in self.open().unused(used)
            if not any(fnmatchcase(key, pattern) for pattern in self.fields.ignore)
        ]
        if unused:
            names = first_few([f"'{key}'" for key in sorted(unused)], _NAMED_ENTRIES)
            raise SpecError(
                f"the weights are strict, but the spec does not use {names} of '{self.fields.file}';"
                " make the spec fit the file, or list under 'ignore' what is not needed",
                self.node.nearest("strict").location,
            )


def read_weights(
    nodes: list[YamlNode], own: YamlNode | None, params: Params, files: Files
) -> Iterator[WeightsFile]:
    for node in nodes:
        written = substitute(node, params)
        fields = validate(
            Weights, {"file": written} if isinstance(written, str) else written, node, "weights"
        )
        weights = WeightsFile(fields, node, files, node is not own)
        if not weights.is_included:
            weights.open()
        yield weights
