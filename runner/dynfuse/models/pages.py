"""Which sequences hold each page of the cache, and which prefix of a prompt it has the keys and values of."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from dynfuse.ir.dtypes import Array

#: The tokens in a page.
PAGE = 32
#: Idle rows write to this page, and page tables are filled out with it.
SPARE = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def prefixes_of(prompt: Array) -> list[bytes]:
    """For each page but the last, which gives the first logits, a hash of the prompt up to its end."""
    digest, prefixes = hashlib.sha256(), []
    for end in range(PAGE, len(prompt), PAGE):
        digest.update(prompt[end - PAGE : end].data)
        prefixes.append(digest.digest())
    return prefixes


class Pages:
    """A page that nobody holds keeps its prefix until its room is needed."""

    def __init__(self, count: int) -> None:
        self._holders = [0] * count
        #: The first is taken next. Pages with a prefix come last, in the order in which they were released.
        self._free = OrderedDict.fromkeys(range(SPARE + 1, count))
        self._by_prefix: dict[bytes, int] = {}
        self._prefixes: dict[int, bytes] = {}

    def reserve(self, count: int, prefixes: Sequence[bytes]) -> tuple[list[int], int] | None:
        """So many pages, and how many of the first have their prefixes already. None if too few are free."""
        table = []
        for prefix in prefixes:
            if prefix not in self._by_prefix:
                break
            table.append(self._by_prefix[prefix])
        found = len(table)
        if count - found > len(self._free) - sum(page in self._free for page in table):
            return None
        for page in table:
            self._free.pop(page, None)
        for _ in range(count - found):
            page, _ = self._free.popitem(last=False)
            if page in self._prefixes:
                del self._by_prefix[self._prefixes.pop(page)]
            table.append(page)
        for page in table:
            self._holders[page] += 1
        return table, found

    def share(self, page: int, prefix: bytes) -> None:
        """The step that is being put together writes this page, so its later rows may read it."""
        if self._by_prefix.setdefault(prefix, page) == page:
            self._prefixes[page] = prefix

    def release(self, table: Sequence[int]) -> None:
        # From the end, since a page is of no use without those before it.
        for page in reversed(table):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._prefixes)
