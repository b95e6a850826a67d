"""CSV and TSV files as spreadsheets save them, and DataFrames, as one kind of table of cells."""

import contextlib
import csv
import io
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from nbkit.core.errors import DataError, counted, some
from nbkit.core.files import MAX_SETTINGS_BYTES, StrPath, local_path
from nbkit.core.names import fold
from nbkit.core.quantities import parse_number
from nbkit.formats.text import read_text

SpreadsheetLike: TypeAlias = StrPath | pd.DataFrame
_Row = tuple[int, list[str]]  # its line, and its cells

DELIMITERS = "\t;|,"
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,_'’\s]*(e[-+]?\d+)?\s*([%kmbgt]|bn|\w+illion)?(\s*tokens?)?", re.I)
_DATE_OR_VERSION = re.compile(r"\d+\.\d{1,2}\.[\d.]+")
_GROUPS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_BLANKS = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")


class Spreadsheet(NamedTuple):
    where: str
    header: list[str]  # empty names where there is no header row
    rows: list[list[Any]]
    places: list[str]  # of each row, for messages
    decimal: str | None  # the decimal mark, if some cell shows it beyond doubt

    def cells(self, column: int) -> list[Any]:
        return [row[column] for row in self.rows]

    def is_text(self, column: int) -> bool:
        """Mostly words. A column of numbers with a typo in it is not."""
        filled = [cell for cell in self.cells(column) if not _is_blank(cell)]
        return sum(map(_is_number, filled)) * 2 < len(filled)

    def numbers(self, column: int) -> np.ndarray:
        """With NaN for an empty cell."""
        name = repr(self.header[column] or column + 1)
        values = np.full(len(self.rows), np.nan)
        for number, (cell, place) in enumerate(zip(self.cells(column), self.places, strict=True)):
            if not _is_blank(cell):
                values[number] = parse_number(cell, f"{place}, column {name}", decimal=self.decimal)
        return values

    def rough_numbers(self, column: int) -> np.ndarray:
        """With NaN for a bad cell too, and a guess at a doubtful one. They tell what a column holds."""
        values = np.full(len(self.rows), np.nan)
        for number, cell in enumerate(self.cells(column)):
            with contextlib.suppress(DataError):
                values[number] = parse_number(
                    cell, self.where, decimal=self.decimal or _decimal_mark(str(cell)) or "."
                )
        return values

    def texts(self, column: int) -> list[str]:
        """With "" for an empty cell."""
        return ["" if _is_blank(cell) else str(cell).strip() for cell in self.cells(column)]

    def take(self, numbers: Iterable[int]) -> "Spreadsheet":
        """Only these rows, in this order."""
        chosen = list(numbers)
        return self._replace(rows=[self.rows[at] for at in chosen], places=[self.places[at] for at in chosen])


def read_spreadsheet(
    table: SpreadsheetLike, name: str = "the table", expected: Sequence[str] = ()
) -> Spreadsheet:
    """`name` stands for a DataFrame in messages. Its index, unless the default, becomes a first column.

    `expected` are words that the header is likely to hold. They tell it from a row with words for numbers.
    """
    if isinstance(table, pd.DataFrame):
        return _from_frame(table, name)
    if not isinstance(table, str | os.PathLike):
        raise ValueError(f"{name} must be a DataFrame or the path of a CSV file, not {type(table).__name__}")
    if os.fspath(table).lower().endswith((".xlsx", ".xls", ".ods")):
        raise DataError("this is a workbook. Save the sheet as CSV.", place=table)
    text = read_text(local_path(table), MAX_SETTINGS_BYTES)
    header, rows = _split_header(_split_cells(text, table), expected)
    width = len(header) or Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise DataError(
                f"{counted(len(cells), 'cell')}, where the table has {width} columns. "
                "Fill in the row, or put quotes around a value that holds the separator.",
                place=f"{table}, line {line}",
            )
    header = header or [""] * width
    used = [column for column in range(width) if header[column] or any(cells[column] for _, cells in rows)]
    return _table(
        str(table),
        [header[column] for column in used],
        [[cells[column] for column in used] for _, cells in rows],
        [f"{table}, line {line}" for line, _ in rows],
    )


def _from_frame(frame: pd.DataFrame, name: str) -> Spreadsheet:
    header, rows = [str(column).strip() for column in frame.columns], frame.to_numpy(object).tolist()
    if not frame.index.equals(pd.RangeIndex(len(frame))):
        header, rows = ["", *header], [[label, *row] for label, row in zip(frame.index, rows, strict=True)]
    return _table(name, header, rows, [f"{name}, row {label!r}" for label in frame.index])


def _table(where: str, header: list[str], rows: list[list[Any]], places: list[str]) -> Spreadsheet:
    if not rows:
        raise DataError("there are no rows of data.", place=where)
    marks = {_decimal_mark(cell) for row in rows for cell in row if isinstance(cell, str)} - {None}
    sheet = Spreadsheet(where, header, rows, places, marks.pop() if len(marks) == 1 else None)
    # Case may tell columns of text apart: a tracker's export has its own `Name` beside the user's `name`.
    has_numbers = [any(map(_is_number, sheet.cells(column))) for column in range(len(header))]
    keys = [fold(name) if numeric else name for name, numeric in zip(header, has_numbers, strict=True)]
    twice = [name for names in (keys, header) for name, count in Counter(names).items() if name and count > 1]
    if twice:
        names = some(map(repr, dict.fromkeys(twice)))
        raise DataError(f"more than one column is named {names}. Keep one.", place=where)
    return sheet


def _split_cells(text: str, where: object) -> list[_Row]:
    """The rows that are not empty, split by the delimiter that gives most of them one width."""
    splits: dict[int, list[_Row]] = {}
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise DataError(
                f"{error}. Look for an open quote.", place=f"{where}, line {reader.line_num}"
            ) from None
        rows = [(line, cells) for line, cells in rows if any(cells)]
        # "# notes" are comments, but "#" alone heads a column of row numbers.
        rows = [(line, cells) for line, cells in rows if not cells[0].startswith("# ")]
        widths = Counter(len(cells) for _, cells in rows if sum(map(bool, cells)) > 1)
        splits.setdefault(max(widths.values(), default=0), rows)
    if not max(splits):
        raise DataError("no table here. Separate its columns with commas, semicolons or tabs.", place=where)
    return splits[max(splits)]


def _split_header(rows: list[_Row], expected: Sequence[str]) -> tuple[list[str], list[_Row]]:
    """The header is the row with most words above where the numbers start. Above it are titles."""

    def likeness(number: int) -> tuple[int, int, int]:
        words = [cell.lower() for cell in rows[number][1] if _is_word(cell)]
        known = sum(any(word in cell for word in expected) for cell in words)
        with_digits = sum(any(map(str.isdigit, cell)) for cell in words)
        return len(words), known, -with_digits

    filled = [sum(map(bool, cells)) for _, cells in rows]
    numeric = [sum(map(_is_number, cells)) for _, cells in rows]
    full = statistics.median_low(filled)
    for start in range(1, len(rows)):
        if filled[start] * 2 > full and numeric[start] > 2 * numeric[start - 1]:
            number = max(reversed(range(start)), key=likeness)
            return rows[number][1], rows[number + 1 :]
    if not any(numeric):
        return rows[0][1], rows[1:]
    return [], rows


def _decimal_mark(cell: str) -> str | None:
    digits = re.search(r"[\d.,]+", cell) if _is_number(cell) else None
    marks = re.sub(r"\d", "", digits[0]) if digits else ""
    if not digits or not marks or _GROUPS_OR_DECIMALS.fullmatch(digits[0]):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else {".": ",", ",": "."}[marks[-1]]


def _is_blank(cell: Any) -> bool:
    return cell.strip().lower() in _BLANKS if isinstance(cell, str) else pd.isna(cell) is True


def _is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        text = cell.strip()
        return len(text) < 100 and bool(_NUMBER.fullmatch(text)) and not _DATE_OR_VERSION.fullmatch(text)
    return isinstance(cell, int | float | np.number) and not isinstance(cell, bool)


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha() and not _is_blank(cell) and cell.lower() not in ("inf", "infinity")
