"""The numbers of CSV and TSV files, as [rows, columns]. What could be read in two ways is refused."""

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.formats import Format, Wanted
from dynfuse.spec.data.numerals import DECIMAL_COMMA, DECIMAL_POINT, is_number
from dynfuse.spec.data.table_columns import (
    Row,
    column_names,
    find_header,
    nameless,
    names_in,
    positions_of,
    refuse_shifted_cells,
    refuse_total,
    split,
)
from dynfuse.spec.language.constant_expressions import show
from dynfuse.spec.language.sections import Columns

_DECLARED_SEPARATOR = re.compile(r'\A"?sep=([^\n])"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
#: Python's csv module, on Windows, doubles the carriage return unless it is told not to.
_LINE_END = re.compile(r"\r\r?\n|\r")
_QUOTED = re.compile(r'"[^"]*"')
#: A name has a letter before any digit, and is not what a program writes for a missing value.
_NAME = re.compile(r"(?!(?:#?n/?a|null|none|#\S+[!?])$)\D*[^\W\d]", re.IGNORECASE)
_NAME_THE_SEPARATOR = (
    "name the separator in a first line: 'sep=;' if the file has one column, or else 'sep=,'"
)


class Table(Format):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Only names and text can hold other characters, and those are skipped.
        text = _LINE_END.sub("\n", path.read_bytes().decode("utf-8-sig", errors="replace"))
        if "\0" in text:
            raise SpecError("it is not text in UTF-8; save it as 'CSV UTF-8'")
        declared = _DECLARED_SEPARATOR.match(text)
        self._declared = declared[1] if declared else None
        self._text = text[declared.end() :] if declared else text
        self._rows_by_separator: dict[str, list[Row]] = {}
        self._selections: dict[Columns | None, _Numbers] = {}

    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        rows, columns = self._select(wanted.columns).shape
        return (rows,) if isinstance(wanted.columns, str) else (rows, columns), DType.F32

    def read(self, key: str, wanted: Wanted) -> Array:
        shape, dtype = self.describe(key, wanted)
        return self._select(wanted.columns).read(wanted.dtype or dtype).reshape(shape)

    def units(self, wanted: Wanted) -> str:
        names = self._select(wanted.columns).names
        return f"the columns {', '.join(names)}" if names else ""

    def _select(self, columns: Columns | None) -> "_Numbers":
        if columns not in self._selections:
            self._selections[columns] = self._named(columns) if columns and names_in(columns) else self._all()
        return self._selections[columns]

    def _rows(self, separator: str) -> list[Row]:
        if separator not in self._rows_by_separator:
            self._rows_by_separator[separator] = list(split(self._text, separator))
        return self._rows_by_separator[separator]

    def _all(self) -> "_Numbers":
        separator = self._declared or _find_separator(self._text, self.path.suffix.lower())
        all_rows = self._rows(separator)
        header, rows = _part_header(all_rows)
        if separator == "," and not self._declared:
            _refuse_decimal_commas(header, rows)
        if not header:
            _refuse_column_numbers(rows)
        columns = _find_columns(header, rows)
        if len(columns) == 1:
            _refuse_gaps(all_rows, header, rows, self._text.split("\n"))
        return _Numbers(rows, columns, separator)

    def _named(self, columns: Columns) -> "_Numbers":
        """Text may hold any separator and any word, so the names tell which line is the header."""
        usual = self._declared or ("\t" if self.path.suffix.lower() == ".tsv" else ",")
        separator, header = find_header(self._text, self._declared or f"{usual}\t;|, ", names_in(columns))
        all_rows = self._rows(separator)
        _refuse_data_in_titles([row for row in all_rows if row.line < header.line], header)
        rows = [row for row in all_rows if row.line > header.line and any(row.cells)]
        if not rows:
            raise SpecError(f"it has no rows below the names in line {header.line}")
        refuse_shifted_cells(self._text, separator, header, rows)
        refuse_total(rows)
        if len(header.filled) == 1:
            _refuse_gaps(all_rows, header, rows, self._text.split("\n"))
        return _Numbers(rows, positions_of(columns, header, rows), separator, column_names(header))


class _Numbers:
    """Some columns of a table."""

    def __init__(
        self, rows: list[Row], columns: Sequence[int], separator: str, header: Sequence[str] = ()
    ) -> None:
        self._rows, self._columns = rows, columns
        #: Empty unless the columns were chosen by their names.
        self.names = [header[column] for column in columns] if header else []
        self.shape = len(rows), len(columns)
        self._cells = [row.cells[column] for row in rows for column in columns]
        #: Each distinct cell, as Python writes its number.
        self._numbers = self._read_numbers(separator)

    def read(self, dtype: DType) -> Array:
        numbers = [*self._numbers.values()]
        held = _floats(numbers, dtype) if dtype.is_float else [_whole(number, dtype) for number in numbers]
        values = dict(zip(self._numbers, held, strict=True))
        if None in held:
            raise SpecError(
                f"{self._first(lambda cell: values[cell] is None)} does not fit {dtype};"
                " declare a dtype that holds it, such as f64 or i64"
            )
        return np.array([values[cell] for cell in self._cells], dtype.numpy)

    def _read_numbers(self, separator: str) -> dict[str, str]:
        """In the one notation that fits every cell."""
        cells = dict.fromkeys(self._cells)
        point = {cell: number for cell in cells if (number := DECIMAL_POINT.read(cell))}
        if len(point) == len(cells) and separator in ", " and not any("," in cell for cell in cells):
            return point
        comma = {cell: number for cell in cells if (number := DECIMAL_COMMA.read(cell))}
        if stray := self._first(lambda cell: cell not in point and cell not in comma):
            raise SpecError(
                f"{stray} is not a number; write one, or nan, or remove its row, or choose other 'columns'"
            )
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
                name = show(self.names[column]) if self.names else self._columns[column] + 1
                return f"line {self._rows[row].line}, column {name}: {show(cell)}"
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


def _part_header(all_rows: list[Row]) -> tuple[Row | None, list[Row]]:
    """The header is the last row of names above the numbers. The rows before it are titles."""
    rows = [row for row in all_rows if row.filled]
    header, start = None, 0
    is_one_column = bool(rows) and len(rows[-1].filled) == 1
    for position, row in enumerate(rows):
        # Right below the name of a single column, 'about 5' is a faulty value, not another name.
        is_value = is_one_column and header and not header.is_comment and row.line == header.line + 1
        if is_value or is_number(row.filled[0]):
            break
        if not row.has_number and any(map(_NAME.match, row.filled)):
            header, start = row, position + 1
    if start == len(rows):
        raise SpecError("it has no row of numbers, separated by commas, semicolons or tabs")
    if header:
        _refuse_data_in_titles([row for row in all_rows if row.line < header.line], header)
    return header, rows[start:]


def _refuse_data_in_titles(titles: list[Row], header: Row) -> None:
    """Only a note such as 'Rate,1000' may have a number: under no header, and set off by an empty row."""
    last_gap = max((row.line for row in titles if not row.filled), default=0)
    is_under_header = False
    for row in (row for row in titles if not row.is_comment):
        if not row.has_number:
            is_under_header |= len(row.filled) > 1
        elif is_under_header or len(row.filled) > 2 or row.line > last_gap:
            raise SpecError(
                f"line {row.line} has a number beside {show(row.filled[0])}, and line {header.line} has only"
                " names; keep one table of numbers, and start any note above it with '# '"
            )


def _refuse_column_numbers(rows: list[Row]) -> None:
    """pandas writes 0, 1, 2 as the header of columns that have no names."""
    (line, cells), below = rows[0], [cell for row in rows[1:] for cell in row.cells]
    counting = [*map(str, range(2 * len(cells)))]
    if not below or cells != counting[: len(cells)] or cells + rows[1].cells == counting:
        return
    if len(cells) > 2 or not any(cell.lstrip("-").isdigit() for cell in below):
        raise SpecError(
            f"line {line} may be data, or only number the columns; if it is data, put a line of names"
            " above it, and otherwise remove it (in pandas, with header=False)"
        )


def _refuse_gaps(all_rows: list[Row], header: Row | None, rows: list[Row], lines: list[str]) -> None:
    """In a single column, a missing value leaves an empty row. pandas writes it as a pair of quotes."""
    first, last = header.line if header else rows[0].line, rows[-1].line
    for line, cells in (row for row in all_rows if not header or row.line > header.line):
        if not any(cells) and (first < line < last or lines[line - 1] == '""'):
            raise SpecError(f"line {line} is empty; write nan if a value is missing, or else remove the line")


def _refuse_decimal_commas(header: Row | None, rows: list[Row]) -> None:
    """In a single column, no separator tells 1,5 or 1 500 from two numbers."""
    if not all(all(row.cells) and DECIMAL_COMMA.read(",".join(row.cells)) for row in rows):
        return
    for line, cells in rows:
        looks_joined = len(cells) == 2 and (
            len(header.cells) == 1 if header else re.match("0[0-9]", cells[1])
        )
        if looks_joined or re.search("[0-9] [0-9]", cells[0]):
            raise SpecError(f"line {line}: '{','.join(cells)}' is ambiguous; {_NAME_THE_SEPARATOR}")


def _find_columns(header: Row | None, rows: list[Row]) -> range:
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
        raise nameless(header, columns.start)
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


def _floats(numbers: list[str], dtype: DType) -> list[float | None]:
    """None for a number that would become infinite, and for an integer that would be rounded."""
    with np.errstate(over="ignore"):
        rounded = np.array([*map(float, numbers)]).astype(dtype.numpy).astype(np.float64).tolist()
    return [
        None
        if (math.isinf(value) and "inf" not in number)
        or (number.lstrip("+-").isdigit() and Decimal(number) != value)
        else value
        for number, value in zip(numbers, rounded, strict=True)
    ]


def _whole(number: str, dtype: DType) -> int | None:
    """None if the dtype does not hold it."""
    exact = Decimal(number)
    fits = exact.is_finite() and int(dtype.lowest) <= exact <= int(dtype.highest) and exact == int(exact)
    return int(exact) if fits else None
