"""Splits a table into rows, and finds its columns by the names in its header."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from dynfuse.errors import SpecError
from dynfuse.spec.data.numerals import is_number
from dynfuse.spec.language.constant_expressions import show
from dynfuse.spec.language.sections import Columns, OtherColumns
from dynfuse.spec.language.validation import unknown

#: The header is looked for in so many rows at the top.
_TOP_ROWS = 200
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def has_number(self) -> bool:
        return any(map(is_number, self.filled))

    @property
    def is_comment(self) -> bool:
        return " ".join(self.filled).startswith("# ")


def split(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)


def names_in(columns: Columns) -> list[str]:
    names = columns.excepted if isinstance(columns, OtherColumns) else columns
    return [_composed(name) for name in ([names] if isinstance(names, str) else names)]


def column_names(header: Row) -> list[str]:
    """NumPy starts its header with a #."""
    first, *others = map(_composed, header.cells)
    return [first.removeprefix("# "), *others]


def _composed(name: str) -> str:
    """An accented letter can be written as one character, or as two."""
    return unicodedata.normalize("NFC", name)


def find_header(text: str, separators: str, names: list[str]) -> tuple[str, Row]:
    """The first row that holds the names, and the separator by which it does."""
    candidates = [
        (separator, Row(line, cells[1:] if separator == " " and cells[0] == "#" else cells))
        for separator in dict.fromkeys(separators)
        for line, cells in _top_rows(text, separator)
    ]

    def fit(candidate: tuple[str, Row]) -> tuple[int, bool, int]:
        """A title may be one of the names, or hold one among its words."""
        separator, row = candidate
        found = len(set(names).intersection(column_names(row)))
        return found, len(row.filled) > 1 and separator != " ", -row.line

    if not candidates:
        raise SpecError("it is empty")
    separator, header = max(candidates, key=fit)
    known = [name for name in column_names(header) if name]
    for name in (name for name in names if name not in known):
        if all(map(is_number, known)):
            raise SpecError(f"it has no line of names above its numbers, so it has no column '{name}'")
        encoding = "; the names are not in UTF-8, so save it as 'CSV UTF-8'" * ("\ufffd" in "".join(known))
        raise SpecError(unknown("column", name, known) + encoding)
    return separator, header


def _top_rows(text: str, separator: str) -> Iterator[Row]:
    """By the wrong separator, a quote may seem never to close."""
    with suppress(csv.Error):
        yield from (row for row in islice(split(text, separator), _TOP_ROWS) if row.filled)


def refuse_shifted_cells(text: str, separator: str, header: Row, rows: list[Row]) -> None:
    """A stray separator or quote in a text would put other numbers under the names."""
    width = max(column for column, cell in enumerate(header.cells, start=1) if cell)
    if any("\n" in cell for row in rows for cell in row.cells):
        _refuse_open_quotes(text, separator)
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise SpecError(
                f"line {line} has {len(cells)} cells, but the names in line {header.line} are for {width};"
                f" give every column a name and every row a cell in it, and quote what holds a {separator!r}"
            )


def _refuse_open_quotes(text: str, separator: str) -> None:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for _ in reader:
            start = reader.line_num + 1
    except csv.Error:
        raise SpecError(f"line {start} has a quote that does not end with its cell") from None


def refuse_total(rows: list[Row]) -> None:
    """Its label lies in a column of text, where nothing else would notice it."""
    line, cells = rows[-1]
    for column, cell in enumerate(cells):
        if _TOTAL.fullmatch(cell) and all(row.cells[column] != cell for row in rows[:-1]):
            raise SpecError(
                f"line {line} says {show(cell)}, so it may only sum up the others;"
                " remove it, or change that word if it is data"
            )


def positions_of(columns: Columns, header: Row, rows: list[Row]) -> list[int]:
    names, known = names_in(columns), column_names(header)
    if not isinstance(columns, OtherColumns):
        for name in (name for name in names if known.count(name) > 1):
            raise SpecError(f"line {header.line}: {known.count(name)} columns are named {show(name)}")
        return [known.index(name) for name in names]
    for column in (column for column, name in enumerate(known) if not name):
        if any(any(row.cells[column : column + 1]) for row in rows):
            raise nameless(header, column)
    if not (others := [column for column, name in enumerate(known) if name and name not in names]):
        raise SpecError("'except' leaves none of its columns")
    return others


def nameless(header: Row, column: int) -> SpecError:
    return SpecError(
        f"line {header.line}: column {column + 1} has no name, so it may only number the rows;"
        " name it, or remove it (in pandas, with index=False)"
    )
