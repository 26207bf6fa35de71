"""Finds the widest ranges that something can be made for, by narrowing them and trying again."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from dynfuse.errors import SpecError
from dynfuse.ir.bounded import OpenSizeError
from dynfuse.ir.ranges import Ranges

_Made = TypeVar("_Made")


class Outcomes(Generic[_Made]):
    """What came of the latest tries: the thing that was made, or the question that was left open."""

    def __init__(self, kept: int, refusals: tuple[type[SpecError], ...] = ()) -> None:
        """After any of the `refusals` it tries the real sizes. They may suit, or else the error has them."""
        self._latest = LRUCache[Hashable, _Made | OpenSizeError](kept)
        self._refusals = refusals

    def widest(
        self, ranges: Ranges, kind: Hashable, make: Callable[[Ranges, _Made | None], _Made]
    ) -> tuple[_Made, Ranges]:
        """`kind` is all else that the outcome depends on. `make` also gets what it last made of the same."""
        while True:
            key = kind, *ranges.sizes.items()
            if isinstance(earlier := self._latest.get(key), OpenSizeError):
                ranges = ranges.narrowed(earlier)
                continue
            try:
                self._latest[key] = made = make(ranges, earlier)
            except OpenSizeError as error:
                self._latest[key] = error.with_traceback(None)
            except self._refusals as error:
                if not ranges.are_open:
                    raise
                ranges = ranges.exact(error.cause.partition(":")[0])
            else:
                ranges.require_invariance()
                return made, ranges
