"""Long lists of plain scalars, which the JSON parser reads some twenty times as fast as YAML's events.

A pattern finds what looks like such a list, and a marker takes its place. Only YAML can tell whether it
is one, rather than part of a comment or a text: it is if the marker comes back as a list's only item.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from dynfuse.errors import SpecError

_SHORTEST = 100
_SCALAR = r"[-+]?\.?\w[\w.+-]*+"
_COMMENT = r"(?<=\s)\#[^\r\n]*+"
_UNTIL_BRACKET = rf"(?:[\w \r\n.,+\[]++|-(?!\s)|{_COMMENT})*+"
_FLOW = rf"\[(?:{_UNTIL_BRACKET}\])*+"
_DASHES = r"^[ ]*+(?:-[ ]++)++"
_BLOCK = (
    rf"(?:{_DASHES}(?:{_SCALAR}|{_FLOW})[ ]*+(?:{_COMMENT})?(?:\Z|\r?\n(?:[ ]*+(?:{_COMMENT})?\r?\n)*+))++"
)
# What follows a list's last bracket is matched too, or else each bracket in it would be tried anew.
_LIST = re.compile(rf"\n({_BLOCK})|({_FLOW}){_UNTIL_BRACKET}".encode(), re.MULTILINE)
_JSON_NUMBER = r"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?"
_OTHER_SCALAR = re.compile(rf"(?:[\s,\[\]]++|{_JSON_NUMBER}(?![\w.+-]))*+([\w.+-]++)?")
_ALL_BUT_BREAKS = bytes(set(range(256)) - set(b"\r\n"))


@dataclass(frozen=True)
class LongList:
    start: int
    text: bytes
    marker: str

    @property
    def is_flow(self) -> bool:
        return self.text.startswith(b"[")

    @property
    def opening(self) -> bytes:
        """What stands before the marker."""
        return b"[" if self.is_flow else self.text[: self.text.index(b"-")] + b"- "

    def stand_in(self) -> bytes:
        """What follows it stays at its line and column."""
        breaks = self.text.translate(None, _ALL_BUT_BREAKS)
        first = self.opening + self.marker.encode()
        last = b"]".rjust(len(self.text) - self.text.rfind(b"\n") - 1) if self.is_flow else b""
        if not breaks:
            return first + last[len(first) :]
        return first.ljust(len(self.text) - len(breaks + last)) + breaks + last

    def without_comments(self) -> str:
        return (re.sub(_COMMENT.encode(), b"", self.text) if b"#" in self.text else self.text).decode()

    def fewest_values(self) -> int:
        """Without reading them. A comma follows a value, and a dash starts one."""
        text = self.without_comments()
        return text.count(",") + text.count("- ")

    def read(self, read_scalar: Callable[[str], Any]) -> list[Any] | None:
        """None if it is no well-formed list."""
        text = self.without_comments()
        try:
            if self.is_flow:
                return _read_flow(text, read_scalar)
            parts = re.split(f"({_DASHES})", text, flags=re.MULTILINE)
            return _nest(parts[1::2], _read_flow(f"[{','.join(parts[2::2])}]", read_scalar))
        except (ValueError, RecursionError, SpecError):
            return None


def find_lists(content: bytes) -> list[LongList]:
    prefix = f"list{secrets.token_hex(8)}at"
    return [
        LongList(start, text, f"{prefix}{start}")
        for match in _LIST.finditer(content)
        if len(text := match[1] or match[2]) >= _SHORTEST and (start := match.start(1 if match[1] else 2))
    ]


def with_markers(content: bytes, lists: Collection[LongList]) -> bytes:
    parts, position = [], 0
    for each in lists:
        parts += [content[position : each.start], each.stand_in()]
        position = each.start + len(each.text)
    return b"".join([*parts, content[position:]])


def _read_flow(text: str, read_scalar: Callable[[str], Any]) -> list[Any]:
    def respell(match: re.Match[str]) -> str:
        return match[0].removesuffix(match[1]) + json.dumps(read_scalar(match[1])) if match[1] else match[0]

    text = _OTHER_SCALAR.sub(respell, text)
    # JSON takes no comma after the last item.
    items: list[Any] = json.loads(re.sub(r",(?=\s*+\])(?<![\[\s],)", "", text))
    return items


def _nest(indents: list[str], items: list[Any]) -> list[Any]:
    """Each item with the spaces and dashes before it. The first dash continues a list; others start one."""
    dashes = {indent: [match.start() for match in re.finditer("-", indent)] for indent in set(indents)}
    outermost: list[Any] = []
    open_lists = [(dashes[indents[0]][0], outermost)]
    for indent, item in zip(indents, items, strict=True):
        first, *others = dashes[indent]
        while open_lists[1:] and open_lists[-1][0] > first:
            open_lists.pop()
        column, current = open_lists[-1]
        if column != first:
            raise ValueError("the dash continues no list")
        for column in others:
            current.append(current := [])
            open_lists.append((column, current))
        current.append(item)
    return outermost
