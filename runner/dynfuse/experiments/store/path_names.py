"""Users' names as parts of paths."""

import hashlib
import re
import unicodedata
from urllib.parse import quote

#: What some file system refuses or gives a meaning to, and the sign that escapes it.
_UNSAFE = re.compile(r'[/\\:*?"<>|%]|^[. ]|[. ]$')
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_MOST_BYTES = 120


def path_part(name: str) -> str:
    """One visible file name that is legal everywhere. Ordinary names stay as they are."""
    escaped = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
    escaped = "".join(each if each.isprintable() else quote(each, errors="replace") for each in escaped)
    if not escaped or _WINDOWS_DEVICES.match(escaped):
        escaped = f"_{escaped}"
    if len(encoded := escaped.encode()) <= _MOST_BYTES:
        return escaped
    return f"{encoded[: _MOST_BYTES - 9].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"


class UniqueNames:
    """Hands out names that differ even on a file system that ignores letter case."""

    def __init__(self, *reserved: str) -> None:
        self._taken = set(reserved)

    def take(self, name: str) -> str:
        part = unique = path_part(name)
        count = 1
        while (key := unicodedata.normalize("NFC", unique).casefold()) in self._taken:
            count += 1
            unique = f"{part}-{count}"
        self._taken.add(key)
        return unique
