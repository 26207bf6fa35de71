"""Short labels for long names, which keep what tells the names apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import reduce
from itertools import groupby
from operator import and_

_LONGEST = 30
#: A word with its number, such as "layer.11/" or "hidden[3]/". A longer word is taken in pieces.
_PART = re.compile(r"[^\W_]{1,12}(?:[._\[]\d{1,6}\]?)?[\W_]{0,3}|.", re.DOTALL)
_MOST_PARTS = 24


def short_labels(names: Iterable[str]) -> dict[str, str]:
    """No two are equal. A name's commonest parts go first, and never one that sets it apart from another."""
    parts = {name: _parts(name) for name in names}
    #: The names that have a part, as bits: anywhere, and at one position.
    anywhere: dict[str, int] = defaultdict(int)
    placed: dict[tuple[int, str], int] = defaultdict(int)
    for bit, own in enumerate(parts.values()):
        for position, part in enumerate(own):
            anywhere[part] |= 1 << bit
            placed[position, part] |= 1 << bit

    def shortened(own: list[str]) -> str:
        holders = [anywhere[part] << len(parts) | placed[position, part] for position, part in enumerate(own)]
        return _without_commonest(own, holders)

    labels = {name: name if len(name) <= _LONGEST else shortened(own) for name, own in parts.items()}
    uses = Counter(labels.values())
    return {name: label if uses[label] == 1 else name for name, label in labels.items()}


def _parts(name: str) -> list[str]:
    parts = _PART.findall(name)
    size = len(parts) // _MOST_PARTS + 1
    return ["".join(parts[start : start + size]) for start in range(0, len(parts), size)]


def _without_commonest(parts: list[str], holders: list[int]) -> str:
    def label() -> str:
        runs = groupby(range(len(parts)), kept.__contains__)
        return "".join("".join(parts[each] for each in run) if is_kept else "…" for is_kept, run in runs)

    kept, alike = set(range(len(parts))), reduce(and_, holders)
    for position in sorted(kept, key=lambda each: -holders[each].bit_count()):
        others = [holders[each] for each in kept - {position}]
        if others and reduce(and_, others) == alike:
            kept.remove(position)
            if len(label()) <= _LONGEST:
                break
    return label()
