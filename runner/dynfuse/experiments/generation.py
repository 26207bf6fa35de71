"""What a job comes to if it names a language model: a checkpoint, its settings, and prompts to answer."""

import hashlib
import re
from collections.abc import Collection, Hashable
from dataclasses import dataclass, fields, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.experiments.prompts import Prompt, PromptFile
from dynfuse.ir.dtypes import Array
from dynfuse.models.chat import ChatTemplate
from dynfuse.models.checkpoint import Checkpoint
from dynfuse.models.generator import prompt_tokens
from dynfuse.models.model_specs import checkpoint_of, has_own_step
from dynfuse.models.settings import ModelSettings, Sampling
from dynfuse.spec import Definition, Document, Spec, read_document
from dynfuse.spec.data.file_sets import FileSet
from dynfuse.spec.data.files import DataFile, Files, sha256_of
from dynfuse.spec.data.rows import stamp_of
from dynfuse.spec.language.constant_expressions import Params, show
from dynfuse.spec.language.params import escaped, resolve_params
from dynfuse.spec.language.sections import LANGUAGE_MODEL, Lock
from dynfuse.spec.language.validation import FLAGS, unknown
from dynfuse.spec.resolve.includes import join

_SOURCES = ("prompt", "prompts")
_MODEL, _SAMPLING = ([each.name for each in fields(kind)] for kind in (ModelSettings, Sampling))
_CHAT = ("chat", "date")
PARAMS = (*_SOURCES, *_CHAT, *_MODEL, "device", *_SAMPLING)
#: A step's params that the scheduler sets.
_SCHEDULED = ("rows", "length", "page", "pool")
#: Keys of a prompt's line that other programs would obey.
_INERT_KEYS = (*_SAMPLING, "max_tokens", "max_new_tokens", "system")
#: One command has one day, even if it runs past midnight.
_TODAY = date.today()


class ModelFiles(DataFile):
    """A checkpoint's .gguf file, or all that is read of its folder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.is_folder = "config.json" in checkpoint.files
        first = next(iter(checkpoint.files.values()))
        super().__init__(checkpoint.address, first.parent if self.is_folder else first)

    def _list_keys(self) -> Collection[str]:
        return ()

    @cached_property
    def members(self) -> dict[str, Path]:
        """With the shards of an index."""
        members = dict(self._checkpoint.files)
        if self.is_folder and "model.safetensors" not in members:
            index = Files(Lock()).open(f"{self.name}/model.safetensors.index.json", Path())
            shards = dict.fromkeys(map(index.holder, index.keys))
            members |= {shard.name.removeprefix(f"{self.name}/"): shard.path for shard in shards}
        return dict(sorted(members.items()))

    def stamp(self) -> Hashable:
        with self._reading():
            return tuple((path, stamp_of(path)) for path in self.members.values())

    @cached_property
    def sha256(self) -> str:
        with self._reading():
            hashes = {name: _sha256(path.resolve()) for name, path in self.members.items()}
        listing = "".join(f"{each}  {name}\n" for name, each in hashes.items())
        return hashlib.sha256(listing.encode()).hexdigest() if self.is_folder else hashes[self.path.name]


def _sha256(path: Path) -> str:
    """The hub's cache names a large file by its hash."""
    is_blob = path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name)
    return path.name if is_blob else sha256_of(path)


@dataclass(frozen=True, eq=False)
class Generation:
    """It stands where a `Spec` does, in runs, locks and checkpoints."""

    name: str
    description: str | None
    tags: tuple[str, ...]
    #: All that decide the completions, with their defaults, but for `prompts` and `device`.
    params: Params
    document: Document
    lock: Lock
    #: It has opened the file of prompts.
    files: Files
    checkpoint: Checkpoint
    settings: ModelSettings
    sampling: Sampling
    device: str | None
    prompts: list[Prompt]
    #: None for a single `prompt`.
    prompt_file: PromptFile | None

    @property
    def has_steps(self) -> bool:
        """Whether a run has results to save before its end."""
        return self.prompt_file is not None

    @property
    def set_params(self) -> Params:
        return {name: value for name, value in self.params.items() if value not in (None, [])}

    @cached_property
    def model_files(self) -> ModelFiles:
        return ModelFiles(self.checkpoint)

    @cached_property
    def own_step(self) -> Spec | None:
        """For one token, if the document has a step of its own."""
        if not has_own_step(self.document):
            return None
        include = {"include": [escaped(str(self.checkpoint.spec))], "lock": self.lock.model_dump()}
        params = {**self.checkpoint.params, "rows": 1, "length": 1, "bits": self.settings.bits}
        params |= {"precision": self.settings.precision} if self.settings.precision else {}
        return Definition(read_document(include), params).resolve()

    def is_in_checkpoint(self, name: str) -> bool:
        return f"{name}/".startswith(f"{self.checkpoint.address}/")

    @cached_property
    def step_files(self) -> dict[str, DataFile | FileSet]:
        """By tensor, what the document's own step reads besides the checkpoint."""
        inputs = self.own_step.inputs if self.own_step else {}
        stored = {name: each.source.storage for name, each in inputs.items() if each.source}
        return {
            name: file
            for name, file in stored.items()
            if file is not None and not self.is_in_checkpoint(file.name)
        }

    @property
    def inputs(self) -> dict[str, DataFile | FileSet]:
        """By their names in a lock."""
        prompts = {"prompts": self.prompt_file} if self.prompt_file else {}
        return {LANGUAGE_MODEL: self.model_files, **prompts, **self.step_files}

    @property
    def warnings(self) -> list[str]:
        return [
            f"the prompts' key '{key}' is copied to the completions, and has no other effect"
            for key in _INERT_KEYS
            if any(key in prompt.fields for prompt in self.prompts)
        ]

    def tokenized(self) -> list[Array]:
        """Refuses a prompt that the model could not answer."""
        return list(map(self._tokens_of, self.prompts))

    def _tokens_of(self, prompt: Prompt) -> Array:
        content = prompt.content
        if self.params["chat"] and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        try:
            return prompt_tokens(self.checkpoint, content, self.settings.context)
        except SpecError as error:
            raise SpecError(f"the prompt: {error.cause}", prompt.location) from None


Runnable = Spec | Generation


def resolve_generation(document: Document, given: Params, needs_prompts: bool = True) -> Generation:
    document.check()
    values = _values(document, given)
    lock = document.lock()
    files, prompts, prompt_file = Files(lock), [], None
    # Either one, as a flag, replaces whichever the spec has.
    sources = [name for name in _SOURCES if name in given] or [name for name in _SOURCES if name in values]
    if sources[1:]:
        raise SpecError("give either 'prompt' or 'prompts', not both")
    for source in sources:
        if not (isinstance(text := values[source], str) and text):
            raise SpecError(f"the param '{source}' must be a text that is not empty, not {show(text)}")
        if source == "prompt":
            prompts, values = [Prompt({"prompt": str(text)})], {"batch": 1, **values}
        else:
            folder = Path() if source in given else document.origin.folder
            prompts = (prompt_file := PromptFile(text, files.locate(text, folder))).prompts
    if needs_prompts and not sources:
        raise SpecError('a language model needs --set prompt="TEXT", or --set prompts=FILE')
    try:
        settings = ModelSettings(**{name: values[name] for name in _MODEL if name in values})
        sampling = Sampling(**{name: values[name] for name in _SAMPLING if name in values})
    except SpecError as error:
        raise SpecError(error.cause.replace("the argument", "the param", 1)) from None

    checkpoint = checkpoint_of(document)
    changed = {name: value for name, value in given.items() if name not in PARAMS}
    template = _dated(checkpoint.chat_template, values.get("date"))
    checkpoint = replace(checkpoint, params={**checkpoint.params, **changed}, chat_template=template)
    settings = replace(settings, context=min(settings.context, checkpoint.context))
    stops = [*sampling.stop_texts, *sorted(sampling.stop_tokens)]
    params = {
        **({"prompt": prompts[0].content} if sources == ["prompt"] else {}),
        "chat": _uses_chat(values.get("chat"), checkpoint),
        **({"date": template.today.isoformat()} if template and template.reads_date else {}),
        **{name: getattr(settings, name) for name in _MODEL},
        "precision": settings.precision or checkpoint.params.get("precision"),
        **{name: getattr(sampling, name) for name in _SAMPLING},
        "stop": stops,
        **changed,
    }
    labels = document.labels(values)
    return Generation(
        name=labels.name or document.stem,
        description=labels.description,
        tags=tuple(labels.tags),
        params=params,
        document=document,
        lock=lock,
        files=files,
        checkpoint=checkpoint,
        settings=settings,
        sampling=sampling,
        device=None if values.get("device") is None else str(values["device"]),
        prompts=prompts,
        prompt_file=prompt_file,
    )


def model_settings(params: Params) -> str:
    """The same for points that can share a compiled model."""
    shared = (*_SOURCES, *_CHAT, *_SAMPLING)
    return repr({name: value for name, value in params.items() if name not in shared})


def _values(document: Document, given: Params) -> dict[str, Any]:
    """Of the params that are set. A step of the document's own may have others than a checkpoint has."""
    root = document.root
    written, known = root.mapping("params"), [*PARAMS]
    if has_own_step(document):
        known += join(document, {}, None).params
    for name in (*written, *given):
        place = root.nearest("params").key_location(name) if name in written else None
        if name not in known:
            raise SpecError(unknown("param", name, known), place)
        if name in _SCHEDULED and name in given:
            raise SpecError(f"the param '{name}' cannot be set, since it follows from 'batch' and 'context'")
    return {**resolve_params(written, given, {}), **given}


def _dated(template: ChatTemplate | None, value: Any) -> ChatTemplate | None:
    try:
        today = _TODAY if value is None else date.fromisoformat(str(value))
    except ValueError:
        raise SpecError(f"the param 'date' must be a day such as 2025-12-31, not {show(value)}") from None
    return template and replace(template, today=today)


def _uses_chat(value: Any, checkpoint: Checkpoint) -> bool:
    if value is None:
        return checkpoint.has_chat_template
    if (flag := {"0": False, "1": True, **FLAGS}.get(str(value).lower())) is None:
        raise SpecError(f"the param 'chat' must be true or false, not {show(value)}")
    if flag and not checkpoint.has_chat_template:
        raise SpecError("the param 'chat' cannot be true, since this model has no chat template")
    return flag
