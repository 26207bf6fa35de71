"""What `show` makes of a run's results: texts and pictures."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from dynfuse.errors import SpecError, first_few
from dynfuse.experiments.run.png import encode_png, picture_shape
from dynfuse.experiments.store.outdated import NOTE
from dynfuse.experiments.store.path_names import UniqueNames
from dynfuse.ir.dtypes import Array, Shape
from dynfuse.spec import Spec
from dynfuse.spec.data.sources import Stacked
from dynfuse.spec.data.texts import TextStream, Tokenizer
from dynfuse.spec.language.params import placed

#: Takes a tensor's name and the next piece of its text, or None at the text's end.
OnText = Callable[[str, str | None], None]


@dataclass
class Rendered:
    """By tensor."""

    #: Names in the run folder.
    files: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    pictures: dict[str, bytes] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def contents(self) -> dict[str, str | bytes]:
        """By file."""
        return {self.files[name]: content for name, content in (self.texts | self.pictures).items()}


class Renderer:
    """A tensor that cannot be shown is refused at once, before any long work."""

    def __init__(self, spec: Spec, on_text: OnText | None = None) -> None:
        self._spec = spec
        self._on_text = on_text
        self._tokenizers: dict[str, Tokenizer] = {}
        for name, declared in spec.shown.items():
            with placed(declared.node.nearest("show"), f"tensor '{name}': show"):
                if declared.fields.show == "image":
                    for shape in self._shapes(name):
                        picture_shape(shape)
                elif not (dtype := spec.graph.tensors[name].dtype).is_integer:
                    raise SpecError(f"text is decoded from integer token ids, but this is {dtype}")
                if file := spec.tokenizer_of(name):
                    self._tokenizers[name] = file.tokenizer
        # Two texts that came at once would be mixed up, so the others wait for the end.
        single = (name for name in self._tokenizers if math.prod(self._shapes(name)[0][:-1]) == 1)
        #: The tensor whose text is passed on as it comes.
        self.streamed = next((name for name in single if on_text and name in spec.recorded), None)
        self._stream = None if self.streamed is None else TextStream(self._tokenizers[self.streamed])

    def _shapes(self, name: str) -> list[Shape]:
        """In one step. A run may end after the first, or after a later one."""
        spec = self._spec
        if name not in spec.states:
            return [step.graph.tensors[name].shape for step in (spec, spec.later)]
        return [spec.later.inputs[name].tensor.shape]

    def add_steps(self, records: Mapping[str, Array]) -> None:
        """The recorded values of the steps that were just taken."""
        if self._on_text and self._stream and self.streamed:
            self._on_text(self.streamed, self._stream.add(records[self.streamed].reshape(-1).tolist()))

    def end_steps(self) -> None:
        if self._on_text and self._stream and self.streamed:
            self._on_text(self.streamed, self._stream.rest())
            self._on_text(self.streamed, None)

    def render(self, results: Mapping[str, Array]) -> Rendered:
        rendered, stems = Rendered(), UniqueNames(PurePath(NOTE).stem)
        for name in self._spec.shown:
            rendered.files[name] = stems.take(name) + (".txt" if name in self._tokenizers else ".png")
            steps = results[name] if name in self._spec.recorded else results[name][None]
            if (tokenizer := self._tokenizers.get(name)) is None:
                rendered.pictures[name] = encode_png(steps.reshape(-1, *picture_shape(steps.shape[1:])))
                continue
            if name in self._spec.collected:
                lines = self._by_example([tokenizer.decode(row.ravel().tolist()) for row in results[name]])
            else:
                lines = list(map(tokenizer.decode, _rows(steps)))
            rendered.texts[name] = "\n".join(lines)
            if strangers := [token for token in np.unique(steps).tolist() if not tokenizer.knows(token)]:
                omitted = f"the id {first_few(strangers, 1)}, which its tokenizer lacks"
                rendered.warnings.append(f"the text of '{name}' omits {omitted}")
        return rendered

    def _by_example(self, texts: list[str]) -> list[str]:
        """Each after the name of its file, if the examples are files and all of them have a text."""
        sources = (entry.source for entry in self._spec.inputs.values() if entry.whole)
        files = next((source.files for source in sources if isinstance(source, Stacked)), None)
        if not (files and self._spec.batches and len(texts) == self._spec.batches.count):
            return texts
        return [f"{file}: {text}" for file, text in zip(files.members, texts, strict=False)]


def _rows(steps: Array) -> list[list[int]]:
    """A text lies along the last axis, and goes on from step to step."""
    by_step = steps.reshape(len(steps), math.prod(steps.shape[1:-1]), math.prod(steps.shape[1:][-1:]))
    return [by_step[:, row].reshape(-1).tolist() for row in range(by_step.shape[1])]
