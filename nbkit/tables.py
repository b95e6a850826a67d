"""CSV and TSV files as spreadsheets save them, and DataFrames, as one kind of table of cells."""

import csv
import io
import os
import re
import statistics
from collections import Counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from nbkit.errors import DataError, some
from nbkit.files import StrPath
from nbkit.limits import MAX_SETTINGS_BYTES
from nbkit.quantities import parse_number
from nbkit.text import read_text

TableLike: TypeAlias = StrPath | pd.DataFrame
_Row = tuple[int, list[str]]  # its line, and its cells

_DELIMITERS = "\t;|,"  # the comma is last, since files that use the others may have commas in their numbers
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,_'’\s]*(e[-+]?\d+)?\s*([%kmbgt]|bn|\w+illion)?(\s*tokens?)?", re.I)
_GROUPS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_BLANKS = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")


class Table(NamedTuple):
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


def read_table(table: TableLike, name: str = "the table") -> Table:
    """`name` stands for a DataFrame in messages. Its index, unless the default, becomes a first column."""
    if isinstance(table, pd.DataFrame):
        return _from_frame(table, name)
    if not isinstance(table, str | os.PathLike):
        raise ValueError(f"{name} must be a DataFrame or the path of a CSV file, not {type(table).__name__}")
    if os.fspath(table).lower().endswith((".xlsx", ".xls", ".ods")):
        raise DataError(f"{table}: this is a workbook. Save the sheet as CSV.")
    text = read_text(os.path.expanduser(table), MAX_SETTINGS_BYTES)
    header, rows = _split_header(_split_cells(text, table))
    width = len(header) or Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise DataError(
                f"{table}, line {line}: {len(cells)} cell(s), where the table has {width} columns. "
                "Fill in the row, or put quotes around a value that holds the separator."
            )
    header = header or [""] * width
    used = [column for column in range(width) if header[column] or any(cells[column] for _, cells in rows)]
    return _table(
        str(table),
        [header[column] for column in used],
        [[cells[column] for column in used] for _, cells in rows],
        [f"{table}, line {line}" for line, _ in rows],
    )


def _from_frame(frame: pd.DataFrame, name: str) -> Table:
    header, rows = [str(column).strip() for column in frame.columns], frame.to_numpy(object).tolist()
    if not frame.index.equals(pd.RangeIndex(len(frame))):
        header, rows = ["", *header], [[label, *row] for label, row in zip(frame.index, rows, strict=True)]
    return _table(name, header, rows, [f"{name}, row {label!r}" for label in frame.index])


def _table(where: str, header: list[str], rows: list[list[Any]], places: list[str]) -> Table:
    if not rows:
        raise DataError(f"{where}: there are no rows of data.")
    if twice := [name for name, count in Counter(map(str.lower, header)).items() if name and count > 1]:
        raise DataError(f"{where}: more than one column is named {some(map(repr, twice))}. Keep one.")
    marks = {_decimal_mark(cell) for row in rows for cell in row if isinstance(cell, str)} - {None}
    return Table(where, header, rows, places, marks.pop() if len(marks) == 1 else None)


def _split_cells(text: str, where: object) -> list[_Row]:
    """The rows that are not empty, split by the delimiter that gives most of them one width."""
    splits: dict[int, list[_Row]] = {}
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise DataError(f"{where}, line {reader.line_num}: {error}. Look for an open quote.") from None
        rows = [(line, cells) for line, cells in rows if any(cells)]
        # "# notes" are comments, but "#" alone heads a column of row numbers.
        rows = [(line, cells) for line, cells in rows if not cells[0].startswith("# ")]
        widths = Counter(len(cells) for _, cells in rows if sum(map(bool, cells)) > 1)
        splits.setdefault(max(widths.values(), default=0), rows)
    if not max(splits):
        raise DataError(f"{where}: no table here. Separate its columns with commas, semicolons or tabs.")
    return splits[max(splits)]


def _split_header(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The header is the row with most words above where the numbers start. Above it are titles."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    numeric = [sum(map(_is_number, cells)) for _, cells in rows]
    full = statistics.median_low(filled)
    for start in range(1, len(rows)):
        if filled[start] * 2 > full and numeric[start] > 2 * numeric[start - 1]:
            words = [sum(map(_is_word, cells)) for _, cells in rows[:start]]
            number = max(reversed(range(start)), key=words.__getitem__)
            return rows[number][1], rows[number + 1 :]
    if not any(numeric):
        return rows[0][1], rows[1:]
    return [], rows


def _decimal_mark(cell: str) -> str | None:
    digits = re.search(r"[\d.,]+", cell) if _NUMBER.fullmatch(cell) else None
    marks = re.sub(r"\d", "", digits[0]) if digits else ""
    if not digits or not marks or _GROUPS_OR_DECIMALS.fullmatch(digits[0]):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else {".": ",", ",": "."}[marks[-1]]


def _is_blank(cell: Any) -> bool:
    return cell.strip().lower() in _BLANKS if isinstance(cell, str) else pd.isna(cell) is True


def _is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell) < 100 and bool(_NUMBER.fullmatch(cell.strip()))
    return isinstance(cell, int | float | np.number)


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha() and not _is_blank(cell) and cell.lower() not in ("inf", "infinity")
