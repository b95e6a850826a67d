"""The rows of a CSV or TSV file of any size, as lines of typed JSON. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.files import StrPath
from nbkit.core.limits import MAX_RECORD_BYTES
from nbkit.formats import typed_json
from nbkit.formats.text import BLOCK_SIZE, open_text

DELIMITERS = "\t;|,"  # the comma is last, since files that use the others may have commas in their numbers
_ONE_COLUMN = "\0"  # splits nothing, so that commas in a lone column need no quotes
_MOST_TITLES = 10
_SAMPLE_ROWS = 50
_NAME = re.compile(r"(#|[^\W\d])[^!?]{0,40}")


class _Row(NamedTuple):
    number: int  # as a spreadsheet numbers it, with the header and the empty rows
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


def rows(path: StrPath) -> Iterator[tuple[int, str]]:
    """Each row's number, and the row under the header's names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))  # the module has one limit for all
    with open_text(path) as text:
        delimiter, header = _layout(text.read(BLOCK_SIZE))
    if header is None:
        return
    names = _names(header, path)
    width = max(column + 1 for column, name in enumerate(names) if name)
    is_spaced = all(cell.startswith(" ") for cell in header.cells[1:width]) and width > 1  # typed as "a, b"
    with open_text(path) as text:
        lines = _whole_lines(text, path)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        titles = []
        for row in _numbered(reader, path):
            if row.number > header.number:
                yield row.number, _record(row, names, width)
            elif row.number < header.number and not row.filled[0].startswith("sep="):  # Excel's own hint
                titles.append(repr(row.filled[0][:60]))
    if titles:
        warn(f"{path}: row {header.number} is the header, and what is above is passed over: {some(titles)}.")


def _layout(head: str) -> tuple[str, _Row | None]:
    """The delimiter and the header: the first row of names that is as wide as most rows below it."""
    samples = {delimiter: _sample(head, delimiter) for delimiter in DELIMITERS}
    for position in range(_MOST_TITLES + 1):
        fits = {delimiter: _fit(sample, position) for delimiter, sample in samples.items()}
        best = max(fits, key=fits.__getitem__)
        if fits[best] > 0.5:
            return best, samples[best][position]
    if not all(samples.values()):
        return _ONE_COLUMN, None
    widest = max(samples, key=lambda delimiter: len(samples[delimiter][0].cells))
    header = samples[widest][0]
    return widest if len(header.cells) > 1 else _ONE_COLUMN, header


def _sample(head: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter)
    return list(itertools.islice(_numbered(reader, None), _SAMPLE_ROWS))


def _fit(sample: list[_Row], position: int) -> float:
    """If the row at `position` could be a header, the share of the rows below that have its width."""
    if position + 1 >= len(sample):
        return 0
    titles, header, below = sample[:position], sample[position], sample[position + 1 :]
    if len(header.filled) < 2 or not all(map(_NAME.fullmatch, header.filled)):
        return 0
    if titles and all(cell.startswith(" ") for cell in header.cells[1:]):  # prose in a lone column
        return 0
    if any(len(title.filled) >= len(header.filled) and title.cells[0][:1] != "#" for title in titles):
        return 0
    return sum(len(row.cells) == len(header.cells) for row in below) / len(below)


def _whole_lines(text: io.TextIOWrapper, path: StrPath) -> Iterator[str]:
    while line := text.readline(MAX_RECORD_BYTES + 1):
        if len(line) > MAX_RECORD_BYTES:
            raise DataError(
                f"a line is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB. Split it.", place=path
            )
        yield line


def _numbered(reader: Iterable[list[str]], path: StrPath | None) -> Iterator[_Row]:
    """The rows that are not empty."""
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if any(map(str.strip, cells)):
                yield _Row(number, cells)
    except csv.Error as error:  # where the later rows start is unknown, so this one cannot be skipped
        raise DataError(
            f"not valid CSV ({error}). A cell that opens with a quote must close with one, and double "
            "those inside it. Mend it, or copy the file again if it was cut short.",
            place=f"{path}, row {number + 1}",
        ) from None


def _names(header: _Row, path: StrPath) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    twice = [name for name, count in Counter(names).items() if name and count > 1]
    if twice:
        raise DataError(f"more than one column is named {some(map(repr, twice))}. Keep one.", place=path)
    return names


def _record(row: _Row, names: list[str], width: int) -> str:
    """`width` reaches to the last column that has a name."""
    cells = row.cells
    if len(cells) < width or any(map(str.strip, cells[len(names) :])):
        return typed_json.faulty(
            cells,
            f"{counted(len(cells), 'cell')}, where the header has {width}. "
            "Put quotes around a cell that holds the separator or a line break.",
        )
    if [cell.strip("\ufeff ") for cell in cells] == names:
        return typed_json.faulty(cells, "it repeats the header, as where files were joined. Remove it.")
    columns = enumerate(zip(names, cells, strict=False), 1)
    record = {name or f"column {number}": cell for number, (name, cell) in columns if name or cell.strip()}
    return typed_json.encode(record)
