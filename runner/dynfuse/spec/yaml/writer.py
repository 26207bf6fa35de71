"""Writes plain data as YAML that the reader gives back unchanged."""

import io
import json
import re
import secrets
from typing import Any

import numpy as np
import yaml

from dynfuse.spec.yaml.nodes import levels
from dynfuse.spec.yaml.reader import NUMBER

_BaseDumper: Any = yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper
_NUMERIC = {list, int, float, bool}
_WORD = re.compile(r"[-+$.\w]+", re.ASCII)


class _Dumper(_BaseDumper):  # type: ignore[misc]
    def __init__(self, stream: io.StringIO) -> None:
        super().__init__(stream, sort_keys=False, allow_unicode=True, default_flow_style=None, width=1 << 30)
        #: The text of each long list of numbers, by the marker that the emitter writes in its place.
        self.long_lists: dict[str, str] = {}

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_dict(self, entries: dict[str, Any]) -> Any:
        is_long = (
            len(entries) > 8 or sum(len(each) for each in entries.values() if isinstance(each, str)) > 60
        )
        return self.represent_mapping("tag:yaml.org,2002:map", entries, False if is_long else None)

    def represent_list(self, items: list[Any]) -> Any:
        """Formulas read best one to a line, and shapes on one."""
        if _is_long_and_numeric(items):
            marker = f"list{secrets.token_hex(8)}"
            self.long_lists[marker] = _flow_text(items)
            return self.represent_str(marker)
        has_formulas = any(isinstance(item, str) and "=" in item for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, False if has_formulas else None)


# PyYAML quotes text that YAML 1.1 would take for a number, but 1.2 takes more, such as 1e-5.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(f"(?:{NUMBER.pattern})$", NUMBER.flags), list("+-.0123456789")
)
_Dumper.add_representer(dict, _Dumper.represent_dict)
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str(text)))
_Dumper.add_representer(np.ndarray, lambda dumper, array: dumper.represent_data(array.tolist()))


def _is_long_and_numeric(items: list[Any]) -> bool:
    """Among numbers there may be words, such as inf, and params."""
    found = list(levels(items))
    mixed = (level for level in found if not set(map(type, level)) <= _NUMERIC)
    others = (item for level in mixed for item in level if type(item) not in _NUMERIC)
    is_long = sum(map(len, found)) > 1000
    return is_long and all(isinstance(item, str) and _WORD.fullmatch(item) for item in others)


def _flow_text(items: list[Any]) -> str:
    """JSON, respelt where YAML 1.1 differs. PyYAML would take seconds."""
    text = json.dumps(items)
    for start in ("[", " ", "[-", " -"):
        text = text.replace(f"{start}Infinity", f"{start}.inf").replace(f"{start}NaN", f"{start}.nan")
    return re.sub(r"e(?:(?<=[\[ ][0-9]e)|(?<=[\[ ]-[0-9]e))", ".0e", text)


def write_yaml(data: object) -> str:
    dumper = _Dumper(stream := io.StringIO())
    dumper.open()
    dumper.represent(data)
    dumper.close()
    return re.sub(
        "list[0-9a-f]{16}", lambda match: dumper.long_lists.get(match[0], match[0]), stream.getvalue()
    )
