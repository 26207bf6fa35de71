"""Numbers that depend on run-time sizes, as rows of plain data for the cache of plans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dynfuse.ir.bounded import Bounded, call, number_of
from dynfuse.ir.polynomials import Call, Parameter


@dataclass(frozen=True)
class StoredSize:
    """A parameter, a call, or a sum of products. A number that is text is the position of an earlier row."""

    parameter: tuple[str, int, int] | None = None
    call: tuple[str, tuple[int | float | str, ...]] | None = None
    products: tuple[tuple[int | str, ...], ...] = ()


class SizeTable:
    def __init__(self) -> None:
        self.rows: list[StoredSize] = []
        self._positions: dict[Bounded, int] = {}

    def add(self, number: Any) -> Any:
        """A plain number as it is, and any other as -1 less the position of its row."""
        return -1 - int(self._reference(number)) if isinstance(number, Bounded) else number

    def _reference(self, number: Any) -> Any:
        if not isinstance(number, Bounded):
            return number
        if number not in self._positions:
            self.rows.append(self._row(number))
            self._positions[number] = len(self.rows) - 1
        return str(self._positions[number])

    def _row(self, number: Bounded) -> StoredSize:
        match number.terms:
            case [((Parameter(name, low, high),), 1)]:
                return StoredSize(parameter=(name, low, high))
            case [((Call(function, operands),), 1)]:
                return StoredSize(call=(function, tuple(map(self._reference, operands))))
        products = ((weight, *map(self._reference, map(number_of, each))) for each, weight in number.terms)
        return StoredSize(products=tuple(products))


def restored_sizes(rows: Sequence[StoredSize]) -> list[Any]:
    sizes: list[Any] = []

    def read(number: float | str) -> Any:
        return sizes[int(number)] if isinstance(number, str) else number

    for row in rows:
        if row.parameter:
            sizes.append(number_of(Parameter(*row.parameter)))
        elif row.call:
            sizes.append(call(row.call[0], *map(read, row.call[1])))
        else:
            sizes.append(sum(math.prod(map(read, each)) for each in row.products))
    return sizes
