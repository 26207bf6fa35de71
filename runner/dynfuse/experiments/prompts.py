"""Files of prompts: a .txt with one on each line, or a .jsonl of {prompt} or {messages}."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynfuse.errors import Location, SpecError, suggestion
from dynfuse.spec.data.files import DataFile
from dynfuse.spec.data.text_files import read_text

_KEYS = ("prompt", "messages")
_FORMS = '{"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}'


@dataclass(frozen=True)
class Prompt:
    #: A text under 'prompt' or a list under 'messages', and whatever else its line has.
    fields: dict[str, Any]
    location: Location | None = None

    @property
    def content(self) -> str | list[dict[str, Any]]:
        content: str | list[dict[str, Any]] = self.fields.get("prompt") or self.fields["messages"]
        return content

    @property
    def as_text(self) -> str:
        if isinstance(content := self.content, str):
            return content
        return "\n".join(f"{message['role']}: {message['content']}" for message in content)


class PromptFile(DataFile):
    """It holds no arrays."""

    def __init__(self, name: str, path: Path) -> None:
        if path.suffix.lower() not in (".txt", ".jsonl"):
            raise SpecError(
                f"'prompts' takes a .txt or a .jsonl file, not '{name}'; for one text, set 'prompt'"
            )
        super().__init__(name, path)
        read = _read_json if path.suffix.lower() == ".jsonl" else _read_plain
        # Files that were joined may each have begun with a byte order mark.
        lines = (line.removeprefix("\ufeff") for line in self._text.split("\n"))
        self.prompts = [
            read(line, Location(str(path), number)) for number, line in enumerate(lines, 1) if line.strip()
        ]
        if not self.prompts:
            raise SpecError(f"'{name}' has only blank lines")
        self.sha256  # noqa: B018  Now, since the file may be edited during the run.

    def _list_keys(self) -> Collection[str]:
        self._text = read_text(self.path)
        return ()


def _read_plain(line: str, location: Location) -> Prompt:
    return Prompt({"prompt": line.strip()}, location)


def _read_json(line: str, location: Location) -> Prompt:
    try:
        fields = json.loads(line)
        json.dumps(fields, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        cause = f"this line is not JSON ({error.msg.removesuffix(' at')}); each must be one whole {_FORMS}"
        raise SpecError(cause, Location(location.file, location.line, error.colno)) from None
    except UnicodeError:
        raise SpecError("this line has half of a character: a \\u escape lacks its pair", location) from None
    except (ValueError, RecursionError):
        raise SpecError("this line has too long a number, or is nested too deeply", location) from None
    if fault := _fault(fields):
        raise SpecError(fault, location)
    return Prompt(fields, location)


def _fault(fields: Any) -> str | None:
    if not isinstance(fields, dict):
        return f"this line must be {_FORMS}"
    # A table that was saved as JSON has null in the column that a row doesn't use.
    prompt, messages = (fields.get(key) for key in _KEYS)
    if prompt is None and messages is None:
        hints = (f", only '{key}'{hint}" for key in fields.keys() - _KEYS if (hint := suggestion(key, _KEYS)))
        return f"this line has no 'prompt' and no 'messages'{min(hints, default='')}"
    if prompt is not None and messages is not None:
        return "this line has both 'prompt' and 'messages'; leave out one of them"
    if messages is None:
        return None if prompt and isinstance(prompt, str) else "'prompt' must be a text that is not empty"
    if not (messages and isinstance(messages, list)):
        return "'messages' must be a list of one message or more"
    for number, message in enumerate(messages, 1):
        for key in ("role", "content"):
            if not (isinstance(message, dict) and isinstance(message.get(key), str)):
                return f"message {number} needs a text under '{key}'"
    return None
