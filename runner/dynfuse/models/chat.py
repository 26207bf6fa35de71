"""Chat templates. They come with a download, so they run in Jinja's sandbox and see only plain data."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from dynfuse.errors import SpecError

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    #: Their text, by names such as `bos_token`.
    special_tokens: Mapping[str, str]
    #: What the template takes for today. It stays as it is, so that equal chats get equal answers.
    today: date = field(default_factory=date.today)

    @property
    def reads_date(self) -> bool:
        return "strftime_now" in self.source

    def render(self, messages: Messages) -> str:
        """The conversation, up to where the assistant's next turn begins."""
        try:
            given = [{key: value for key, value in each.items() if value is not None} for each in messages]
            plain = json.loads(json.dumps(given))
        except (AttributeError, TypeError, ValueError) as error:
            raise SpecError(f"a message must be a mapping of plain JSON data ({error})") from None
        try:
            return self._template.render(
                self.special_tokens, messages=plain, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # A template may raise whatever Python's operators do.
            raise SpecError(f"the chat template failed: {error}") from error

    @cached_property
    def _template(self) -> Template:
        """With the settings and the helpers that transformers gives a template."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: self.today.strftime(pattern)
        # A class would show a template its unbound methods, which the sandbox does not guard.
        environment.globals["dict"] = lambda *pairs, **items: dict(*pairs, **items)
        environment.globals["namespace"] = lambda *pairs, **items: _Namespace(dict(*pairs, **items))
        return environment.from_string(self.source)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """With attributes such as `__html__`, it could pose as one of Python's own objects."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        super().__init__()
        for name, value in items.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute '{name}'")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
