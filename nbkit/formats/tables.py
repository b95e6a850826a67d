"""Small tables of names and numbers, from a DataFrame or from a CSV file as a spreadsheet saves it."""

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from nbkit.core.errors import DataError, counted, some
from nbkit.core.files import MAX_SETTINGS_BYTES, StrPath
from nbkit.core.quantities import parse_number
from nbkit.formats.text import fold, read_csv, read_text

TableLike: TypeAlias = StrPath | pd.DataFrame

UNNAMED = re.compile(r"Unnamed: \d+")  # as pandas calls a column with no name
SUMMARY = re.compile(r"((grand )?total|sum|mean|average|avg|median):?", re.IGNORECASE)
_BLANKS = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_GROUPS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Table:
    """Cells as they were written. Only a column that is asked for as `numbers` has to be free of typos."""

    where: str
    cells: dict[str, list[Any]]  # by column
    places: list[str]  # of each row, for messages
    decimal: str | None  # the decimal mark, if some cell shows it beyond doubt

    def texts(self, name: str) -> list[str]:
        return ["" if pd.isna(cell) is True else str(cell).strip() for cell in self.cells[name]]

    def numbers(self, names: Iterable[str]) -> pd.DataFrame:
        """With NaN for an empty cell."""

        def number(cell: Any, place: str) -> float:
            return np.nan if _is_blank(cell) else parse_number(cell, place, decimal=self.decimal)

        def column(name: str) -> list[float]:
            return list(map(number, self.cells[name], (f"{place}, column {name!r}" for place in self.places)))

        return pd.DataFrame({name: column(name) for name in names})

    @functools.cached_property
    def numeric(self) -> pd.DataFrame:
        """The columns that are not mostly words, with NaN for a bad cell. They tell what a column holds."""
        columns = {}
        for name, cells in self.cells.items():
            values = np.array([_rough_number(cell, self.decimal) for cell in cells], float)
            if 2 * np.isfinite(values).sum() >= sum(not _is_blank(cell) for cell in cells):
                columns[name] = values
        return pd.DataFrame(columns, range(len(self.places)))

    def take(self, rows: Iterable[int]) -> "Table":
        """Only these rows, in this order."""
        chosen = list(rows)
        cells = {name: [column[row] for row in chosen] for name, column in self.cells.items()}
        return replace(self, cells=cells, places=[self.places[row] for row in chosen])


def read_table(table: TableLike, name: str = "the table", headings: tuple[str, ...] = ()) -> Table:
    """`name` stands for a DataFrame in messages. Its index, unless the default, becomes a first column.

    `headings` are how a column's name may start. They tell a file's header from its title.
    """
    if isinstance(table, pd.DataFrame):
        where, header, rows = name, [str(column).strip() for column in table], table.to_numpy(object).tolist()
        places = [f"{name}, row {label!r}" for label in table.index]
        if not table.index.equals(pd.RangeIndex(len(table))):
            header = ["", *header]
            rows = [[label, *row] for label, row in zip(table.index, rows, strict=True)]
    elif isinstance(table, str | os.PathLike):
        where, (header, rows, places) = str(table), _read_file(table, headings)
    else:
        raise ValueError(f"{name} must be a DataFrame or the path of a CSV file, not {type(table).__name__}")
    if not rows:
        raise DataError("there are no rows of data.", place=where)

    columns = [(key, list(cells)) for key, cells in zip(header, zip(*rows, strict=True), strict=True)]
    # Case may tell columns of text apart: a tracker's export has its own `Name` beside the user's `name`.
    folded = [fold(key) for key, cells in columns if any(map(_is_number, cells))]
    twice = {key for keys in (header, folded) for key, count in Counter(keys).items() if key and count > 1}
    if twice:
        raise DataError(f"more than one column is named {some(map(repr, twice))}. Keep one.", place=where)
    unnamed = (f"Unnamed: {at}" for at in range(len(header) + 1) if f"Unnamed: {at}" not in header)
    named = {key or next(unnamed): cells for key, cells in columns if key or not all(map(_is_blank, cells))}
    written = (cell for row in rows for cell in row if isinstance(cell, str) and _is_number(cell))
    marks = set(map(_decimal_mark, written)) - {None}
    return Table(where, named, places, marks.pop() if len(marks) == 1 else None)


def _read_file(path: StrPath, headings: tuple[str, ...]) -> tuple[list[str], list[list[str]], list[str]]:
    """The header, the rows and their places. A first row of numbers is no header."""
    if os.fspath(path).lower().endswith((".xlsx", ".xls", ".ods")):
        raise DataError("this is a workbook. Save the sheet as CSV.", place=path)
    lines = read_text(path, MAX_SETTINGS_BYTES).split("\n")
    # "# notes" are comments, but "#" alone heads a column of row numbers.
    found = [row for row in read_csv(path, may_be_one_column=False) if not row.cells[0].startswith("# ")]
    if not found or len(found[0].cells) < 2:
        raise DataError("no table here. Separate its columns with commas, semicolons or tabs.", place=path)
    for at, (_, cells) in enumerate(found[:3]):  # a title can be as wide as a narrow table
        if any(fold(cell).startswith(headings) for cell in cells[1:]) and not any(map(_is_number, cells)):
            found = found[at:]
            break
    header = [cell.strip() for cell in found[0].cells]
    least = found[0].reach
    if all(map(_is_number, filter(None, header[1:]))):
        if any(line.strip()[:1] not in "#" for line in lines[: found[0].number - 1]):  # titles, or lost rows?
            raise DataError(
                "there is no header above it. Name each column.", place=f"{path}, row {found[0].number}"
            )
        header = [""] * len(header)
    else:
        del found[0]
    for row in found:
        if len(row.cells) < least or row.reach > len(header):
            raise DataError(
                f"{counted(len(row.cells), 'cell')}, where the table has {least} columns. "
                "Fill in the row, or put quotes around a value that holds the separator.",
                place=f"{path}, row {row.number}",
            )
    rows = [[cell.strip() for cell in row.cells + [""] * len(header)][: len(header)] for row in found]
    return header, rows, [f"{path}, row {row.number}" for row in found]


def _decimal_mark(cell: str) -> str | None:
    """The one that a number shows: "," for 0,25 and for 1.000.000, and None for 1,400."""
    digits = re.search(r"[\d.,]+", cell)
    marks = re.sub(r"\d", "", digits[0]) if digits else ""
    if not digits or not marks or _GROUPS_OR_DECIMALS.fullmatch(digits[0]):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else {".": ",", ",": "."}[marks[-1]]


def _rough_number(cell: Any, decimal: str | None = None) -> float:
    with contextlib.suppress(DataError):
        shown = _decimal_mark(cell) if isinstance(cell, str) else None
        return parse_number(cell, None, decimal=shown or decimal or ".")
    return np.nan


def _is_number(cell: Any) -> bool:
    return not np.isnan(_rough_number(cell))


def _is_blank(cell: Any) -> bool:
    return cell.strip().lower() in _BLANKS if isinstance(cell, str) else pd.isna(cell) is True
