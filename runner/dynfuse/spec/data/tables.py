"""CSV and TSV files of numbers, as [rows, columns]. What could be read in two ways is refused."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.constants import show
from dynfuse.spec.data.conversion import convert
from dynfuse.spec.data.formats import Format
from dynfuse.spec.data.numerals import DECIMAL_COMMA, DECIMAL_POINT, is_number

_DECLARED_SEPARATOR = re.compile(r'\A"?sep=([^\n])"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
_QUOTED = re.compile(r'"[^"]*"')
#: A name has a letter before any digit, and is not what a program writes for a missing value.
_NAME = re.compile(r"(?!(?:#?n/?a|null|none|#\S+[!?])$)\D*[^\W\d]", re.IGNORECASE)
_NAME_THE_SEPARATOR = (
    "name the separator in a first line: 'sep=;' if the file has one column, or else 'sep=,'"
)


class _Row(NamedTuple):
    line: int
    cells: list[str]


class Table(Format):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Only names can hold other characters, and those are skipped.
        text = path.read_text("utf-8-sig", errors="replace")
        if "\0" in text:
            raise SpecError("it is not text in UTF-8; save it as 'CSV UTF-8'")
        declared = _DECLARED_SEPARATOR.match(text)
        separator = declared[1] if declared else _find_separator(text, path.suffix.lower())
        self._all_rows = _split(text[declared.end() :] if declared else text, separator)
        self._header, self._rows = _part_header([row for row in self._all_rows if any(row.cells)])
        if separator == "," and not declared:
            _refuse_decimal_commas(self._header, self._rows)
        self._columns = _find_columns(self._header, self._rows)
        self._cells = [
            cell for row in self._rows for cell in row.cells[self._columns.start : self._columns.stop]
        ]
        #: Each distinct cell, as Python writes its number.
        self._numbers = self._read_numbers(separator)

    def describe(self, key: str) -> tuple[Shape, DType]:
        return (len(self._rows), len(self._columns)), DType.F32

    def read(self, key: str, dtype: DType | None = None) -> Array:
        dtype = dtype or DType.F32
        read = float if dtype.is_float else lambda number: _whole(number, dtype)
        values = {cell: read(number) for cell, number in self._numbers.items()}
        if misfit := self._first(lambda cell: values[cell] is None):
            raise SpecError(f"{misfit} does not fit {dtype}; declare a dtype that holds it")
        elements = np.array(
            [values[cell] for cell in self._cells], np.float64 if dtype.is_float else dtype.numpy
        )
        return convert(elements, dtype).reshape(self.describe(key)[0])

    def warnings(self, key: str, dtype: DType) -> Iterator[str]:
        if dtype.is_float:
            integers = {
                cell: int(text)
                for cell, text in self._numbers.items()
                if re.fullmatch(r"[-+]?\d{3,99}", text)
            }
            held = convert(np.array([*integers.values()], np.float64), dtype).astype(np.float64).tolist()
            rounded = {
                cell for (cell, exact), kept in zip(integers.items(), held, strict=True) if exact != kept
            }
            if first := self._first(rounded.__contains__):
                yield f"{first} is rounded in {dtype}; to keep it, declare an integer dtype"
        top, bottom = self._rows[0], self._rows[-1]
        if len(self._columns) > 2 and top is self._all_rows[0] and top.cells == [*map(str, self._columns)]:
            yield f"line {top.line} is read as data; if it numbers the columns, as pandas does, remove it"
        for row in self._all_rows:
            if (
                (self._header or top).line < row.line < bottom.line
                and not any(row.cells)
                and len(self._columns) == 1
            ):
                yield f"line {row.line} is empty, and is skipped; if a value is missing, write nan"
                break

    def _read_numbers(self, separator: str) -> dict[str, str]:
        """In the one notation that fits every cell."""
        cells = dict.fromkeys(self._cells)
        point = {cell: number for cell in cells if (number := DECIMAL_POINT.read(cell))}
        if len(point) == len(cells) and separator in ", " and not any("," in cell for cell in cells):
            return point
        comma = {cell: number for cell in cells if (number := DECIMAL_COMMA.read(cell))}
        if stray := self._first(lambda cell: cell not in point and cell not in comma):
            raise SpecError(f"{stray} is not a number; write one, or nan, or remove its row or column")
        needs_comma = self._first(lambda cell: cell not in point)
        needs_point = self._first(lambda cell: cell not in comma)
        if needs_comma and needs_point:
            raise SpecError(
                f"{needs_comma} has a decimal comma, but {needs_point} a decimal point; use only one"
            )
        if not (needs_comma or needs_point) and (
            open_ := self._first(lambda cell: point[cell] != comma[cell])
        ):
            raise SpecError(
                f"{open_} is ambiguous: its mark may be decimal, or set off thousands;"
                " save the file without thousands separators, or give a number a fourth decimal"
            )
        return comma if needs_comma else point

    def _first(self, is_wanted: Callable[[str], bool]) -> str | None:
        """Such a cell's place and text."""
        for position, cell in enumerate(self._cells):
            if is_wanted(cell):
                row, column = divmod(position, len(self._columns))
                return f"line {self._rows[row].line}, column {self._columns[column] + 1}: {show(cell)}"
        return None


def _find_separator(text: str, suffix: str) -> str:
    """From the last line with a number, since a title may hold anything."""
    lines = (line for line in reversed(text.split("\n")) if re.search(r"\w", line))
    line = next(lines, "").strip()
    unquoted = _QUOTED.sub("", line)
    for separator in "\t;|" if suffix == ".tsv" else "\t;|,":
        if separator in unquoted:
            return separator
    if " " in unquoted and not is_number(line):
        return " "
    return "\t" if suffix == ".tsv" else ","


def _split(text: str, separator: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]


def _part_header(rows: list[_Row]) -> tuple[_Row | None, list[_Row]]:
    """The header is the last row of names above the numbers. The rows before it are titles."""
    header, start = None, 0
    width = sum(map(bool, rows[-1].cells)) if rows else 0
    for position, row in enumerate(rows):
        filled = [cell for cell in row.cells if cell]
        if is_number(filled[0]):
            break
        # Below the name of a single column, 'about 5' is a faulty value, not another name.
        words = filled[0].split() if header and width == 1 else filled
        if not any(map(is_number, words)) and any(map(_NAME.match, filled)):
            header, start = row, position + 1
    if start == len(rows):
        raise SpecError("it has no row of numbers, separated by commas, semicolons or tabs")
    return header, rows[start:]


def _refuse_decimal_commas(header: _Row | None, rows: list[_Row]) -> None:
    """In a single column, no separator tells 1,5 or 1 500 from two numbers."""
    if not all(all(row.cells) and DECIMAL_COMMA.read(",".join(row.cells)) for row in rows):
        return
    for line, cells in rows:
        looks_joined = len(cells) == 2 and (
            len(header.cells) == 1 if header else re.match("0[0-9]", cells[1])
        )
        if looks_joined or re.search("[0-9] [0-9]", cells[0]):
            raise SpecError(f"line {line}: '{','.join(cells)}' is ambiguous; {_NAME_THE_SEPARATOR}")


def _find_columns(header: _Row | None, rows: list[_Row]) -> range:
    """Without the empty ones on either side. Every row must fill them."""
    # NumPy starts its header with a #.
    named = (
        [column for column, cell in enumerate(header.cells) if cell]
        if header and header.cells[0] != "#"
        else []
    )
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    # A single name may be a title, which says nothing of the columns.
    used = filled.union(named) if len(named) > 1 else filled
    columns = range(min(used), max(used) + 1)
    if header and named and named[0] > columns.start and len(named) == len(columns) - 1:
        raise SpecError(
            f"line {header.line}: column {columns.start + 1} has no name, so it may only number the rows;"
            " name it, or remove it (in pandas, with index=False)"
        )
    for line, cells in rows:
        if len(cells) < columns.stop:
            hint = f", or {_NAME_THE_SEPARATOR}" if len(columns) == 2 else ""
            raise SpecError(
                f"line {line}: the row ends after {show(cells[-1])}, in column {len(cells)}"
                f" of {columns.stop}; give every row as many numbers{hint}"
            )
        if "" in cells[columns.start : columns.stop]:
            column = cells.index("", columns.start) + 1
            raise SpecError(f"line {line}, column {column} is empty; write a number there, or nan")
    return columns


def _whole(number: str, dtype: DType) -> int | None:
    """None if the dtype does not hold it."""
    exact = Decimal(number)
    fits = exact.is_finite() and int(dtype.lowest) <= exact <= int(dtype.highest) and exact == int(exact)
    return int(exact) if fits else None
