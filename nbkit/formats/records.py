"""Rows of JSONL, JSON, CSV, Parquet and Arrow files. `scan` finds them, and `parse` reads one."""

import base64
import codecs
import contextlib
import csv
import datetime
import decimal
import io
import itertools
import json
import os
import pickle
import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, counted, import_extra, some, warn
from nbkit.core.files import MAX_NESTING, MAX_RECORD_BYTES, StrPath, reading, writing
from nbkit.formats.text import BLOCK_SIZE, check_nesting, open_text, read_json, unique_keys

# Rows that were not stored as JSON, as lines of JSON that keep their types.
#
# In that form any row can be read alone, without unpacking its row group or finding where its quotes open.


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


def encode(record: object) -> str:
    try:
        return _ENCODER.encode(record)
    except (TypeError, ValueError, RecursionError) as error:
        return faulty(repr(record)[:200], f"it cannot be kept as JSON ({error}). Convert or remove that.")


def faulty(written: object, problem: str) -> str:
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
DECODER = json.JSONDecoder(object_hook=_untag)


# The rows of a CSV or TSV file of any size, as lines of typed JSON. Every cell stays text.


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
        return faulty(
            cells,
            f"{counted(len(cells), 'cell')}, where the header has {width}. "
            "Put quotes around a cell that holds the separator or a line break.",
        )
    if [cell.strip("\ufeff ") for cell in cells] == names:
        return faulty(cells, "it repeats the header, as where files were joined. Remove it.")
    columns = enumerate(zip(names, cells, strict=False), 1)
    record = {name or f"column {number}": cell for number, (name, cell) in columns if name or cell.strip()}
    return encode(record)


# The rows of Parquet and Arrow files as lines of typed JSON, a few at a time.


PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

_MOST_ROWS = 1024  # that are Python objects at one time


def parquet_rows(path: StrPath) -> Iterator[str]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    with reading(path) as file, _read_as("Parquet", path):
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            values = sum(group.column(column).num_values for column in range(group.num_columns))
            size = max(1, group.total_byte_size + 8 * values)
            if size > MAX_RECORD_BYTES * max(1, group.num_rows):
                raise DataError(
                    f"its rows unpack to more than the limit of "
                    f"{MAX_RECORD_BYTES >> 20} MiB each. Split them.",
                    place=f"{path}, row group {number + 1}",
                )
            # Values are stored once and repeated, so each row may be as large as its whole group.
            count = min(max(8 * MAX_RECORD_BYTES // size, 8), _MOST_ROWS)
            for batch in table.iter_batches(count, [number], use_threads=False):
                yield from _rows(batch)


def arrow_rows(path: StrPath) -> Iterator[str]:
    """Of a stream, as `datasets` writes, or of a file, which Feather is too."""
    arrow = import_extra("pyarrow", "parquet", f"Reading {path}")
    # Mapped, because one batch may be the whole file.
    with _read_as("Arrow", path), arrow.memory_map(os.fspath(path)) as source:
        if source.read_at(len(ARROW_FILE_MAGIC), 0) == ARROW_FILE_MAGIC:
            file = arrow.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(source)
        for batch in batches:
            batch.validate(full=True)  # pyarrow trusts a file's offsets, and a damaged one would crash it
            fitting = MAX_RECORD_BYTES * len(batch) // max(1, batch.nbytes)
            count = min(max(fitting, 1), _MOST_ROWS)
            for start in range(0, len(batch), count):
                yield from _rows(batch.slice(start, count))


@contextlib.contextmanager
def _read_as(kind: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # pyarrow raises many kinds, and so do Python's types for its values
        raise DataError(f"not readable as {kind} ({error}). Write or copy it again.", place=path) from None


def _rows(batch: Any) -> Iterator[str]:
    json_columns = [column for column in batch.schema if _holds_json(column)]
    for record in batch.to_pylist():
        try:
            values = {column.name: _decoded(record[column.name], column) for column in json_columns}
        except (ValueError, RecursionError) as error:
            yield faulty(record, f"a JSON-typed column is not valid JSON ({error}). Mend it.")
        else:
            yield encode(record | values)


def _is_json(column: Any) -> bool:
    # A pyarrow that does not know the type leaves its name in the metadata.
    in_metadata = (column.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return getattr(column.type, "extension_name", in_metadata) == "arrow.json"


def _children(column: Any) -> list[Any]:
    """A struct's fields, or the one field of a list's items."""
    return [column.type.field(number) for number in range(column.type.num_fields)]


def _holds_json(column: Any) -> bool:
    return _is_json(column) or any(map(_holds_json, _children(column)))


def _decoded(value: Any, column: Any) -> Any:
    """The value, with the text of each JSON-typed part read."""
    if isinstance(value, str) and _is_json(column):
        return json.loads(value)
    children = _children(column)
    if isinstance(value, dict) and children:
        return {child.name: _decoded(value[child.name], child) for child in children}
    if isinstance(value, tuple):  # a map's key and value
        return [_decoded(part, child) for part, child in zip(value, children, strict=True)]
    if isinstance(value, list) and children:
        return [_decoded(item, children[0]) for item in value]
    return value


PACKED = r"(\.gz|\.zst|\.zstd)?"
RECORD_FILE = re.compile(rf".*\.(json|jsonl|ndjson|parquet){PACKED}", re.IGNORECASE)
ARROW_FILE = re.compile(r".*\.(arrow|arrows|feather)", re.IGNORECASE)
CSV_FILE = re.compile(rf".*\.(csv|tsv){PACKED}", re.IGNORECASE)

# An array or an indented object, unless its first line is a whole array with another line after it.
_SPANS_LINES = re.compile(r'\s*+(?!\[[^\n]*\][ \t\r]*\n\s*\S)(\[\s*[{\]"]|\{[ \t\r]*\n[ \t]+")')
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_TYPED_UNITS = ("row", "record")  # a table's and a list's; a "line" or an "item" is the user's own JSON


class BadRow(DataError):
    """A fault of one row alone, which can therefore be skipped. Whoever knows the row's place adds it."""

    def at(self, place: str, switch: str = 'on_bad_line="skip"') -> DataError:
        return DataError(f"{self} To leave out such rows, use {switch}.", place=place)


class Block(NamedTuple):
    """Rows `data[starts[i]:stops[i]]`, each JSON on one line. A user knows them as `unit` `numbers[i]`."""

    data: bytes
    starts: np.ndarray
    stops: np.ndarray
    numbers: np.ndarray
    unit: str
    offset: int | None  # where `data` lies in the file; None if the file holds it in another form

    def rows(self) -> list[bytes]:
        return [self.data[a:b] for a, b in zip(self.starts.tolist(), self.stops.tolist(), strict=True)]


def scan(path: StrPath) -> Iterator[Block]:
    """The file's rows, about a megabyte at a time. The format is told by content, but CSV by its name."""
    with reading(path) as file:
        magic = file.read(8)
    if magic.startswith(PARQUET_MAGIC):
        return _gather(enumerate(parquet_rows(path), 1), path, "row")
    if magic.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)):
        return _gather(enumerate(arrow_rows(path), 1), path, "row")
    return _scan_text(path)


def scan_records(records: Iterable[object], name: str, unit: str) -> Iterator[Block]:
    """Python's own dicts, as the blocks of a file."""
    return _gather(enumerate(map(encode, records), 1), name, unit)


def _scan_text(path: StrPath) -> Iterator[Block]:
    with open_text(path) as text:
        head = text.read(BLOCK_SIZE)
        pieces = itertools.chain([head], iter(lambda: text.read(BLOCK_SIZE), ""))
        if CSV_FILE.fullmatch(os.path.basename(path)) and not _STARTS_AS_JSON.match(head):
            yield from _gather(rows(path), path, "row", str(text.errors))
        elif _SPANS_LINES.match(head):
            yield from _gather(enumerate(_json_items(pieces, path), 1), path, "item", str(text.errors))
        elif _is_plain(text):
            with reading(path) as file:
                yield from _lines(iter(lambda: file.read(BLOCK_SIZE), b""), path, in_place=True)
        else:
            yield from _lines((piece.encode(errors=str(text.errors)) for piece in pieces), path)


def parse(row: bytes, unit: str) -> dict[str, Any]:
    try:
        text = row.decode().strip(" \t\r\ufeff")  # joining files with `cat` leaves their marks inside
        if len(text) > 2 * MAX_NESTING:
            check_nesting(text)
        record, end = (DECODER if unit in _TYPED_UNITS else _DECODER).raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except UnicodeDecodeError as error:
        raise BadRow(f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg}: column {error.colno}). Mend it.") from None
    except DataError as error:
        raise BadRow(error.problem) from None
    except (ValueError, RecursionError) as error:  # such as an integer of thousands of digits
        raise BadRow(f"not usable JSON ({error}).") from None
    if not isinstance(record, dict):
        raise BadRow(f'not a JSON object but {text[:30]!r}. Write each row as {{"text": ...}}.')
    return record


def _is_plain(text: io.TextIOWrapper) -> bool:
    """Whether the file's own bytes are lines of UTF-8, so that a row can be read where it lies."""
    is_packed = not isinstance(text.buffer, io.BufferedReader)
    ends_in_newlines = text.newlines in (None, "\n", "\r\n", ("\n", "\r\n"))
    return text.encoding.startswith("utf-8") and ends_in_newlines and not is_packed


def _lines(blocks: Iterable[bytes], path: StrPath, in_place: bool = False) -> Iterator[Block]:
    offset, number, rest = 0, 1, bytearray()
    for block in itertools.chain(blocks, [b"\n"]):
        stops = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + len(rest)
        if (stops[0] if stops.size else len(rest) + len(block)) > MAX_RECORD_BYTES:
            raise _too_large(f"{path}, line {number}")
        if not stops.size:
            rest += block
            continue
        data = bytes(rest) + block
        starts = np.append(0, stops[:-1] + 1)
        kept = np.frombuffer(data, np.uint8)[starts] == ord("{")
        for odd in np.flatnonzero(~kept & (starts < stops)).tolist():
            kept[odd] = bool(data[starts[odd] : stops[odd]].removeprefix(codecs.BOM_UTF8).strip())
        numbers = number + np.flatnonzero(kept)
        yield Block(data, starts[kept], stops[kept], numbers, "line", offset if in_place else None)
        used = int(stops[-1]) + 1
        offset += used
        number, rest = number + len(stops), bytearray(data[used:])


def _json_items(pieces: Iterator[str], path: StrPath) -> Iterator[str]:
    """The items of one array, or indented objects one after another, without holding the whole file."""
    head = next(pieces)
    text = head.lstrip()
    line = 1 + head.count("\n", 0, len(head) - len(text))
    in_array = text.startswith("[")
    at = 1 if in_array else 0
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # `parse` refuses a huge number

    def here() -> str:
        breaks = text.count("\n", 0, at)
        return f"{path}, line {line + breaks}"

    while True:
        at = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
        if in_array and text.startswith("]", at):
            in_array, at = False, at + 1
            continue
        fault = None
        try:
            end = decoder.raw_decode(text, at)[1]
        except json.JSONDecodeError as error:
            fault = error
        except RecursionError:
            check_nesting(text[at:], here())
            raise
        # An item that fails, or that ends where the text does, may only lack its next piece.
        may_go_on = _is_near_end(fault) if fault else end == len(text)
        if may_go_on:
            if len(text) - at > MAX_RECORD_BYTES:
                raise _too_large(here())
            wanted = 1 + (len(text) - at) // (2 * BLOCK_SIZE)  # more as it grows, since each try starts over
            more = "".join(itertools.islice(pieces, wanted))
            if more:
                line, text, at = line + text.count("\n", 0, at), text[at:] + more, 0
                continue
        if at == len(text) and not in_array:
            return
        if fault:
            raise DataError(
                f"not valid JSON ({fault.msg}). Mend it, or copy the "
                "file again if it was cut short. Only in JSONL can a broken row be skipped.",
                place=f"{path}, line {line + fault.lineno - 1}",
            )
        yield text[at:end].replace("\n", " ")
        at = end


def _is_near_end(fault: json.JSONDecodeError) -> bool:
    """Whether more text might cure it."""
    return fault.msg.startswith("Unterminated") or fault.pos >= len(fault.doc) - 16


def _gather(
    rows: Iterable[tuple[int, str]], path: StrPath, unit: str, errors: str = "backslashreplace"
) -> Iterator[Block]:
    """Rows that were found one by one, with their numbers, as blocks. `errors` is as for str.encode."""
    data = bytearray()
    numbers: list[int] = []

    def block() -> Block:
        stops = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        return Block(bytes(data), np.append(0, stops[:-1] + 1), stops, np.array(numbers), unit, None)

    for number, row in rows:
        line = row.encode(errors=errors)
        if len(line) > MAX_RECORD_BYTES:
            raise _too_large(f"{path}, {unit} {number}")
        data += line + b"\n"
        numbers.append(number)
        if len(data) >= BLOCK_SIZE:
            yield block()
            data, numbers = bytearray(), []
    if numbers:
        yield block()


def _too_large(place: str) -> DataError:
    return DataError(
        f"larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one row. "
        "Split it, or write the file as JSONL with one record a line.",
        place=place,
    )


# Which of a folder's files hold rows, as far as their names tell.


_DATASET_SIDE_FILES = ("state.json", "dataset_info.json")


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
        return is_cache or file.name in _DATASET_SIDE_FILES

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


# Writing rows as JSONL or Parquet, a chunk at a time, whole or not at all.


Chunks = Iterable[list[dict[str, Any]]]

_ROW_GROUP_BYTES = 32 << 20


def write_records(path: Path, chunks: Chunks) -> None:
    """The format is told by the path's ending."""
    write = {".jsonl": _write_jsonl, ".parquet": _write_parquet}.get(path.suffix.lower())
    if write is None:
        raise ValueError(f"path must end in .jsonl or .parquet, and {str(path)!r} does not")
    if path.is_dir():
        raise DataError("this is a folder. Give the path of a file.", place=path)
    with writing(path) as file:
        write(file, chunks, path)


def _write_jsonl(file: BinaryIO, chunks: Chunks, path: Path) -> None:
    made_text: set[str] = set()

    def as_text(value: Any) -> str:
        made_text.add(type(value).__name__)
        return value.isoformat() if hasattr(value, "isoformat") else str(value)

    encoder = json.JSONEncoder(ensure_ascii=False, default=as_text)
    for rows in chunks:
        lines = "".join(encoder.encode(row) + "\n" for row in rows)
        file.write(lines.encode(errors="backslashreplace"))  # which is JSON's own escape for a lone surrogate
    if made_text:
        warn(f"{path}: JSON has no {some(sorted(made_text))}, so those values are text. Parquet keeps them.")


def _write_parquet(file: BinaryIO, chunks: Chunks, path: Path) -> None:
    """Two passes, because the last row may add a column, or give the first value of one."""
    arrow = import_extra("pyarrow", "parquet", f"Writing {path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Writing {path}")
    columns: dict[str, Any] = {}
    with tempfile.TemporaryFile(dir=path.resolve().parent) as spool:
        count = 0
        for rows in chunks:
            for name in dict.fromkeys(key for row in rows for key in row):
                with _as_column(name, path):
                    found = arrow.schema([(name, arrow.array([row.get(name) for row in rows]).type)])
                    known = columns.get(name, found)
                    columns[name] = arrow.unify_schemas([known, found], promote_options="permissive")
            pickle.dump(rows, spool)
            count += 1
        spool.seek(0)
        schema = arrow.unify_schemas(list(columns.values()))
        with _as_column(None, path):
            writer = parquet.ParquetWriter(file, schema)
        with writer:
            tables, size = [], 0
            for number in range(1, count + 1):
                with _as_column(None, path):
                    tables.append(arrow.Table.from_pylist(pickle.load(spool), schema))
                size += tables[-1].nbytes
                if size >= _ROW_GROUP_BYTES or number == count:
                    writer.write_table(arrow.concat_tables(tables))
                    tables, size = [], 0


@contextlib.contextmanager
def _as_column(name: str | None, path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:  # pyarrow's are among these
        field = "a field" if name is None else f"the field {name!r}"
        raise DataError(
            f"Parquet needs one type a column, and cannot hold {field} ({error}). Save as .jsonl.", place=path
        ) from None
