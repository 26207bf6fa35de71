"""Opens a language model as people publish it: a folder, a repository on the hub, or a GGUF file."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.models.chat import ChatTemplate, Messages
from dynfuse.spec.data.files import HUB_SCHEME, Files, at_commit, download_folder
from dynfuse.spec.data.quantized.gguf_file import is_gguf
from dynfuse.spec.data.texts import Tokenizer
from dynfuse.spec.language.constant_expressions import show
from dynfuse.spec.language.sections import Lock

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ROPE_DIVISORS = "rope_freqs.weight"
#: All that is read of a checkpoint, besides its weights.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _INDEX,
)


@dataclass(frozen=True)
class Checkpoint:
    #: Opens the same checkpoint again: an absolute path, or hf://OWNER/REPO@COMMIT.
    address: str
    #: The family's YAML file.
    spec: Path
    #: For the spec. They include `weights`, and the `precision` that suits the model.
    params: Mapping[str, Any]
    #: With `encode`, `decode` and `TextStream`, as a spec's texts have.
    text: Tokenizer
    chat_template: ChatTemplate | None
    stop_tokens: tuple[int, ...]
    #: The longest that the model was made for.
    context: int
    #: Where each file that was read is, by its name. The shards that an index names are not among them.
    files: Mapping[str, Path]

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    def chat(self, messages: Messages) -> str:
        if self.chat_template is None:
            raise SpecError(f"'{self.address}' has no chat template, so a prompt must be a text")
        return self.chat_template.render(messages)

    def encode(self, prompt: str | Messages) -> list[int]:
        """A template writes its own special tokens, so the tokenizer adds them only to a raw text."""
        if isinstance(prompt, str):
            return self.text.encode(prompt)
        return self.text.encode(self.chat(prompt), add_special_tokens=False)


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Whatever can be refused without the weights is refused before they are fetched."""
    name = os.fspath(path)
    if is_gguf(name) and not Path(name).is_dir():
        return _open_gguf(name)
    # Their classes would delay the run of every other spec.
    from dynfuse.models.families import read_config
    from dynfuse.models.scaled_codes import read_scheme

    if name.startswith(HUB_SCHEME):
        folder, address = download_folder(name, _SMALL_FILES)
    else:
        folder = Path(name).expanduser().absolute()
        address = str(folder)
    if not folder.is_dir():
        raise SpecError(f"'{name}' is not a folder; a model on the hub is named hf://OWNER/REPO")
    if not (folder / "config.json").exists():
        raise SpecError(f"'{name}' has no config.json; if it holds GGUF files, name one of them")

    with _reading(f"{name}/config.json"):
        config = _read_json(folder / "config.json")
        scheme, family = read_scheme(config.get("quantization_config")), read_config(config)
    if not (folder / "tokenizer.json").exists():
        raise SpecError(f"'{name}' has no tokenizer.json; the `save_pretrained` of its tokenizer writes one")
    files = Files(Lock())
    text = files.open_tokenizer(str(folder / "tokenizer.json"), folder).tokenizer
    with _reading(name):
        settings = _read_json(folder / "special_tokens_map.json") | _read_json(
            folder / "tokenizer_config.json"
        )
        _add_missing_tokens(text, settings.get("added_tokens_decoder") or {})
        special_tokens = _special_tokens(settings)
        template = _template_source(folder, settings)
        stop_tokens = [
            *_token_ids(_read_json(folder / "generation_config.json").get("eos_token_id")),
            *_token_ids(family.eos_token_id),
            *_token_ids(text.library.token_to_id(special_tokens.get("eos_token", ""))),
        ]

    is_sharded = (folder / _INDEX).exists() and not (folder / _WEIGHTS).exists()
    if not (is_sharded or name.startswith(HUB_SCHEME) or (folder / _WEIGHTS).exists()):
        raise SpecError(f"'{name}' has no {_WEIGHTS} or {_INDEX}; pickles are never loaded")
    weights = files.open(f"{address}/{_INDEX if is_sharded else _WEIGHTS}", folder)
    with _reading(name):
        params = {"weights": weights.name, **family.params(weights.keys)}
        params |= scheme.params(weights, params["prefix"]) if scheme else {}
    return Checkpoint(
        address=address,
        spec=family.spec,
        params=params,
        text=text,
        chat_template=None if template is None else ChatTemplate(template, special_tokens),
        stop_tokens=tuple(dict.fromkeys(stop_tokens)),
        context=family.context,
        files={each: folder / each for each in (*_SMALL_FILES, _WEIGHTS) if (folder / each).exists()},
    )


def _open_gguf(name: str) -> Checkpoint:
    from dynfuse.models import gguf_config

    files, is_on_hub = Files(Lock()), name.startswith(HUB_SCHEME)
    weights = files.open(name if is_on_hub else str(Path(name).expanduser()), Path.cwd())
    address = at_commit(name, files.revisions[name]) if is_on_hub else str(weights.path)
    with _reading(name):
        from dynfuse.spec.data.quantized.gguf_reader import read_header

        metadata = read_header(weights.path).metadata
        family = gguf_config.read_metadata(metadata, weights.keys)
        params = {"weights": address, **family.params(weights.keys)}
        if not isinstance(template := metadata.get("tokenizer.chat_template"), str | None):
            raise SpecError(f"'tokenizer.chat_template' should be a text, not {show(template)}")
        if _ROPE_DIVISORS in weights.keys:
            if "rope" in params:
                raise SpecError(
                    f"it stretches its rotary embeddings both by '{_ROPE_DIVISORS}' and by a factor"
                )
            params |= {"rope": "listed_rope", "rope_divisors": weights.read(_ROPE_DIVISORS).tolist()}
    return Checkpoint(
        address=address,
        spec=family.spec,
        params=params,
        text=files.open_tokenizer(weights.name, Path.cwd()).tokenizer,
        chat_template=ChatTemplate(template, gguf_config.special_tokens(metadata)) if template else None,
        stop_tokens=tuple(dict.fromkeys(gguf_config.stop_tokens(metadata))),
        context=family.context,
        files={weights.path.name: weights.path},
    )


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"cannot use '{name}': {error.cause}") from None
    except (OSError, UnicodeError) as error:
        raise SpecError(f"cannot use '{name}': {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path.name} is cut off, damaged or not JSON ({error})") from None
    if not isinstance(content, dict):
        raise SpecError(f"{path.name} should hold a JSON object")
    return content


def _add_missing_tokens(text: Tokenizer, added: Mapping[str, Any]) -> None:
    """tokenizer_config.json may have more than tokenizer.json does."""
    try:
        for token in sorted(map(int, added)):
            if not text.knows(token):
                text.add_token(
                    token, {key: each for key, each in added[str(token)].items() if key != "__type"}
                )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SpecError(f"'added_tokens_decoder' in tokenizer_config.json is damaged ({error})") from None


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Older files give a token as an object."""
    tokens = {key: each.get("content") if isinstance(each, dict) else each for key, each in settings.items()}
    return {key: text for key, text in tokens.items() if key.endswith("_token") and isinstance(text, str)}


def _template_source(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig")
    source = settings.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        source = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}
    if isinstance(source, dict):
        if "default" not in source:
            raise SpecError(f"none of its chat templates is named 'default': {show(list(source))}")
        source = source["default"]
    if not isinstance(source, str | None):
        raise SpecError(f"'chat_template' should be a text, not {show(source)}")
    return source


def _token_ids(value: object) -> list[int]:
    ids: list[Any] = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(each, int) for each in ids):
        raise SpecError(f"'eos_token_id' should be a token's id or a list of them, not {show(value)}")
    return ids
