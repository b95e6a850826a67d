"""The rows of JSONL, JSON, CSV, Parquet and Arrow files and of lists, each with its place.

Whatever they were stored as, rows travel as blocks of JSON lines. So any row can be kept in an index and
read alone, and one parser finds the bad ones. A plain JSONL file is such lines already, and is read in place.
"""

import base64
import codecs
import datetime
import decimal
import functools
import io
import itertools
import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, check_choice, counted, some
from nbkit.core.files import MAX_NESTING, MAX_RECORD_BYTES, StrPath, reading
from nbkit.formats.columns import read_arrow, read_parquet
from nbkit.formats.text import BLOCK_SIZE, TOO_DEEP, open_text, read_csv, read_json, unique_keys

PACKED = r"(\.gz|\.zst|\.zstd)?"
RECORD_FILE = re.compile(rf".*\.(json|jsonl|ndjson|parquet){PACKED}", re.IGNORECASE)
ARROW_FILE = re.compile(r".*\.(arrow|arrows|feather)", re.IGNORECASE)
CSV_FILE = re.compile(rf".*\.(csv|tsv){PACKED}", re.IGNORECASE)

_PARQUET_MAGIC, _ARROW_MAGIC = b"PAR1", (b"ARROW1", b"\xff\xff\xff\xff")
# An array or an indented object, unless its first line is a whole array with another line after it.
_SPANS_LINES = re.compile(r'\s*+(?!\[[^\n]*\][ \t\r]*\n\s*\S)(\[\s*[{[\]"]|\{[ \t\r]*\n[ \t]+")')
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_UNITS = {"plain": "line", "lines": "line", "json": "item", "list": "record"}
_TOO_LARGE = f"larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one row. Split it."

Record = dict[str, Any]
Convert = Callable[[Record], Any] | None


class BadRow(DataError):
    """A fault of one row. Whoever knows the row's place adds it."""

    can_skip = True

    def at(self, place: str, switch: str = 'on_bad_line="skip"') -> DataError:
        advice = f" To leave out such rows, use {switch}." if self.can_skip else ""
        return DataError(f"{self}{advice}", place=place)


class Row(NamedTuple):
    row: int  # from 0, counting the bad rows too
    number: int  # as its user knows it: the line in an editor, or the row in a spreadsheet
    value: Any


class Block(NamedTuple):
    """Rows `data[starts[i]:stops[i]]`, each JSON on one line. A user knows them as `unit` `numbers[i]`."""

    data: bytes
    starts: np.ndarray
    stops: np.ndarray
    numbers: np.ndarray
    unit: str
    offset: int | None  # where `data` lies in the file; None if the file holds it in another form
    first: int  # how many rows come before

    def rows(self) -> list[bytes]:
        return [self.data[a:b] for a, b in zip(self.starts.tolist(), self.stops.tolist(), strict=True)]


class Records:
    """The rows of one file, list of dicts or `datasets.Dataset`. A bad one is an error, or is counted.

        records = Records("train.jsonl", on_bad_line="skip")
        for row, number, text in records.read(lambda record: content_of(record, "body", records.unit)):
            print(records.place(number), text)

    A file's format is told by its content, but CSV by its name. One that is read `in_place` can be shared
    out: `span` keeps to the lines that start in a range of bytes, and counts rows from the first of those.
    """

    def __init__(self, source: Any, on_bad_line: str = "error", span: tuple[int, int] | None = None) -> None:
        self._source, self._span = source, span
        self._skips = check_choice("on_bad_line", on_bad_line, ("error", "skip")) == "skip"
        self.count = self.skipped = 0  # of the rows so far
        self.first_skipped = ""
        self._format = _format_of(source)
        self.name = {"list": "<list>", "dataset": "<Dataset>"}.get(self._format) or str(source)
        self.unit, self.in_place = _UNITS.get(self._format, "row"), self._format == "plain"
        if span and not self.in_place:
            raise ValueError(f"span needs a plain JSONL file, and {self.name} is not one")

    def read(self, convert: Convert = None) -> Iterator[Row]:
        """Each good row. Its value is its dict, or what `convert` makes of that. It may raise BadRow."""
        for block in self.blocks():
            yield from self.read_block(block, convert)

    def read_block(self, block: Block, convert: Convert = None) -> list[Row]:
        rows = []
        for row, number, line in zip(itertools.count(block.first), block.numbers.tolist(), block.rows()):
            try:
                record = parse(line, block.unit)
                rows.append(Row(row, number, convert(record) if convert else record))
            except BadRow as fault:
                self.reject(fault, number)
        return rows

    def reject(self, fault: BadRow, number: int) -> None:
        """Raise a row's fault with its place, or count the row as skipped."""
        if not (self._skips and fault.can_skip):
            raise fault.at(self.place(number)) from None
        self.skipped += 1
        self.first_skipped = self.first_skipped or f"{self.place(number)}: {fault}"

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number + (self._lines_before_span if self._span else 0)}"

    def blocks(self) -> Iterator[Block]:
        """The rows unparsed, about a megabyte at a time. Saved states hold digests of a list's blocks."""
        offset = self._bounds[0] if self.in_place else 0
        self.count, number, rest = 0, 1, b""
        for piece in itertools.chain(self._pieces(), [b""]):
            data = rest + piece if piece else rest + b"\n"  # the last line may lack its end
            stops = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            starts = np.append(0, stops + 1)
            if too_large := np.flatnonzero(np.append(stops, len(data)) - starts > MAX_RECORD_BYTES).tolist():
                raise DataError(_TOO_LARGE, place=self.place(number + too_large[0]))
            used, starts = int(starts[-1]), starts[:-1]
            kept = np.frombuffer(data, np.uint8)[starts] == ord("{")
            for odd in np.flatnonzero(~kept & (starts < stops)).tolist():  # only these may be blank
                kept[odd] = bool(data[starts[odd] : stops[odd]].removeprefix(codecs.BOM_UTF8).strip())
            if kept.any():
                numbers, first = number + np.flatnonzero(kept), self.count
                self.count += len(numbers)
                at = offset if self.in_place else None
                yield Block(data, starts[kept], stops[kept], numbers, self.unit, at, first)
            offset, number, rest = offset + used, number + len(stops), data[used:]

    def _pieces(self) -> Iterator[bytes]:
        """The source as JSONL, in which a row's line is its number."""
        if self.unit == "line":
            return _stored(self._source, *self._bounds) if self.in_place else _as_utf8(self._source)
        if self._format in ("csv", "json"):  # a file's bad bytes are put back
            read_lines = _csv_lines if self._format == "csv" else _json_items
            return _joined(read_lines(self._source), "surrogateescape")
        read: Any = {"parquet": read_parquet, "arrow": read_arrow, "dataset": _dataset_rows, "list": iter}
        # A lone surrogate gets JSON's own escape.
        return _joined(map(_encode, read[self._format](self._source)), "backslashreplace")

    @functools.cached_property
    def _bounds(self) -> list[int]:
        """Where the span's first line starts, and where its last one ends."""
        bounds = []
        with reading(self._source) as file:
            for cut in self._span or (0, os.fstat(file.fileno()).st_size):
                file.seek(max(cut - 1, 0))
                bounds.append(cut - 1 + len(file.readline(MAX_RECORD_BYTES + 1)) if cut else 0)
        return bounds

    @functools.cached_property
    def _lines_before_span(self) -> int:
        """Counted only when a place is named, since it means reading all that comes before."""
        return sum(piece.count(b"\n") for piece in _stored(self._source, 0, self._bounds[0]))


def parse(line: bytes, unit: str) -> Record:
    """One row of a block. A bare list of messages counts as {"messages": [...]}."""
    try:
        text = line.decode().strip(" \t\r\ufeff")  # joining files with `cat` leaves their marks inside
        record, end = (_PLAIN_JSON if unit in ("line", "item") else _TYPED_JSON).raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except UnicodeDecodeError as error:
        raise BadRow(f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except DataError as error:
        raise BadRow(error.problem) from None
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise BadRow(f"not valid JSON ({cause}). Mend it.") from None
    if isinstance(record, list) and record and all(isinstance(item, dict) for item in record):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise BadRow(f'not a JSON object but {text[:30]!r}. Write each row as {{"text": ...}}.')
    is_flat = end <= 2 * MAX_NESTING or {dict, list}.isdisjoint(map(type, record.values()))
    if not is_flat and text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(record)
    return record


def check_nesting(value: Any) -> None:
    """Refuse a value that is deep enough to overflow the stack of whatever walks it later."""
    level = [value]
    for _ in range(MAX_NESTING):
        holders = (holder.values() if type(holder) is dict else holder for holder in level)
        level = [item for items in holders for item in items if type(item) in (dict, list)]
        if not level:
            return
    raise BadRow(TOO_DEEP)


def _format_of(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        return "list" if isinstance(path, list) else "dataset"
    with reading(path) as file:
        magic = file.read(8)
    if magic.startswith(_PARQUET_MAGIC):
        return "parquet"
    if magic.startswith(_ARROW_MAGIC):
        return "arrow"
    with open_text(path) as text:
        head = text.read(BLOCK_SIZE)
        is_unpacked_utf8 = isinstance(text.buffer, io.BufferedReader) and text.encoding.startswith("utf-8")
        ends_in_newlines = text.newlines in (None, "\n", "\r\n", ("\n", "\r\n"))
    if CSV_FILE.fullmatch(os.path.basename(path)) and not _STARTS_AS_JSON.match(head):
        return "csv"
    if _SPANS_LINES.match(head):
        return "json"
    return "plain" if is_unpacked_utf8 and ends_in_newlines else "lines"


def _stored(path: StrPath, start: int, stop: int) -> Iterator[bytes]:
    with reading(path) as file:
        file.seek(start)
        for at in range(start, stop, BLOCK_SIZE):
            yield file.read(min(BLOCK_SIZE, stop - at))


def _as_utf8(path: StrPath) -> Iterator[bytes]:
    with open_text(path) as text:
        while piece := text.read(BLOCK_SIZE):
            yield piece.encode(errors="surrogateescape")


def _joined(lines: Iterator[str], errors: str) -> Iterator[bytes]:
    data = bytearray()
    for line in lines:
        data += line.encode(errors=errors) + b"\n"
        if len(data) >= BLOCK_SIZE:
            yield bytes(data)
            data.clear()
    yield bytes(data)


def _json_items(path: StrPath) -> Iterator[str]:
    """The items of one array, or indented objects one after another. Such files run to gigabytes."""
    decoder = json.JSONDecoder(parse_int=str)  # `parse` refuses a huge number, in its own row
    with open_text(path) as file:
        text, line = file.read(BLOCK_SIZE), 1
        is_open = text.lstrip().startswith("[")
        at = text.index("[") + 1 if is_open else 0
        while True:
            at = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
            if is_open and text.startswith("]", at):
                is_open, at = False, at + 1
                continue
            try:
                end = decoder.raw_decode(text, at)[1]
            except RecursionError:
                raise DataError(TOO_DEEP, place=path) from None
            except json.JSONDecodeError as error:  # the item may only lack its end
                size = len(text) - at
                if size <= MAX_RECORD_BYTES and (more := file.read(max(BLOCK_SIZE, size // 2))):
                    line, text, at = line + text.count("\n", 0, at), text[at:] + more, 0
                    continue
                if not size and not is_open:
                    return
                or_large = f", or {_TOO_LARGE}" if size > MAX_RECORD_BYTES else "."
                raise DataError(
                    f"not valid JSON ({error.msg}){or_large} Mend it, or copy the file again if it was cut "
                    "short. Only in JSONL can a broken row be skipped.",
                    place=f"{path}, line {line + error.lineno - 1}",
                ) from None
            yield text[at:end].replace("\n", " ")
            at = end


def _csv_lines(path: StrPath) -> Iterator[str]:
    """Each row under the header's names, after a blank line for each that holds no data. Cells stay text."""
    rows = read_csv(path)
    header = next(rows, None)
    if header is None:
        return
    names, width = [cell.strip() for cell in header.cells], header.reach
    twice = [name for name, count in Counter(names).items() if name and count > 1]
    if twice:
        raise DataError(f"more than one column is named {some(map(repr, twice))}. Keep one.", place=path)
    last = 0
    for number, cells in rows:
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            remedy = "Put quotes around a cell that holds the separator or a line break."
            line = _faulty(cells, f"{counted(len(cells), 'cell')}, where the header has {width}. {remedy}")
        elif [cell.strip("\ufeff ") for cell in cells] == names:
            line = _faulty(cells, "it repeats the header, as where files were joined. Remove it.")
        else:
            columns = enumerate(zip(names, cells, strict=False), 1)
            record = {key or f"column {at}": cell for at, (key, cell) in columns if key or cell.strip()}
            line = _encode(record)
        yield "\n" * (number - last - 1) + line
        last = number


def _dataset_rows(dataset: Any) -> Iterator[Record]:
    """Through the library, which knows what select, shuffle and filter have left."""
    if dataset.format["type"] != "custom":  # a transform is part of the data, but torch's format is not
        dataset = dataset.with_format(None)
    for columns in dataset.iter(256):
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))


# Values that JSON lacks travel as {_TAG: [type, text]}.
_TAG = "\0nbkit"
_FAULT = "fault"
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (str, datetime.date.fromisoformat),
    datetime.time: (str, datetime.time.fromisoformat),
    datetime.timedelta: (lambda t: (t.days, t.seconds, t.microseconds), lambda t: datetime.timedelta(*t)),
    decimal.Decimal: (str, decimal.Decimal),
    uuid.UUID: (str, uuid.UUID),
}


def _encode(record: object) -> str:
    try:
        return _ENCODER.encode(record)
    except (TypeError, ValueError, RecursionError) as error:
        return _faulty(repr(record)[:200], f"it cannot be kept as JSON ({error}). Convert or remove that.")


def _faulty(written: object, problem: str) -> str:
    """A row that raises `problem` when it is decoded, so it is refused or skipped as any bad line is."""
    return _ENCODER.encode({"row": written, _TAG: [_FAULT, problem]})


def _tag(value: Any) -> Any:
    for kind, (write, _) in _CODECS.items():
        if isinstance(value, kind):
            return {_TAG: [kind.__name__, write(value)]}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"a field holds a {type(value).__name__}")


def _untag(mapping: dict[str, Any]) -> Any:
    if _TAG in mapping:
        name, written = mapping[_TAG]
        if name == _FAULT:
            raise DataError(written)
        for kind, (_, read) in _CODECS.items():
            if kind.__name__ == name:
                return read(written)
    return mapping


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_tag)
_TYPED_JSON = json.JSONDecoder(object_hook=_untag)
_PLAIN_JSON = json.JSONDecoder(object_pairs_hook=unique_keys)


def is_named_as_rows(file: Path) -> bool:
    return any(kind.fullmatch(file.name) for kind in (RECORD_FILE, ARROW_FILE, CSV_FILE))


def without_side_files(files: list[Path]) -> list[Path]:
    """Less what `datasets` keeps beside its rows: descriptions, and the caches of later maps and shuffles."""
    arrow_folders = {file.parent for file in files if ARROW_FILE.fullmatch(file.name)}
    saved = {folder: _saved_files(folder) for folder in arrow_folders}

    def is_side_file(file: Path) -> bool:
        if file.parent not in saved:
            return file.name == "dataset_dict.json"
        is_cache = file.match("cache-*.arrow") and file.name not in saved[file.parent]
        return is_cache or file.name in ("state.json", "dataset_info.json")

    return [file for file in files if not is_side_file(file)]


def _saved_files(folder: Path) -> list[str]:
    """The names that save_to_disk listed, if it wrote the folder. One that is gone is an error."""
    path = folder / "state.json"
    state = read_json(path) if path.is_file() else None
    try:
        names = [entry["filename"] for entry in state["_data_files"]]  # type: ignore[index]
    except (KeyError, TypeError):
        return []
    missing = [name for name in names if not (folder / name).exists()]
    if missing:
        raise DataError(f"it lists files that are missing: {some(missing)}. Copy them again.", place=path)
    return names
