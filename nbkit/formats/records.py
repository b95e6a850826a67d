"""Rows of JSONL, JSON, CSV, Parquet and Arrow files. `scan` finds them, and `parse` reads one."""

import codecs
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.files import StrPath, reading
from nbkit.core.limits import MAX_NESTING, MAX_RECORD_BYTES
from nbkit.formats import columnar, csv_rows, typed_json
from nbkit.formats.json_yaml import check_nesting, unique_keys
from nbkit.formats.text import BLOCK_SIZE, open_text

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
    if magic.startswith(columnar.PARQUET_MAGIC):
        return _gather(enumerate(columnar.parquet_rows(path), 1), path, "row")
    if magic.startswith((columnar.ARROW_FILE_MAGIC, columnar.ARROW_STREAM_MAGIC)):
        return _gather(enumerate(columnar.arrow_rows(path), 1), path, "row")
    return _scan_text(path)


def scan_records(records: Iterable[object], name: str, unit: str) -> Iterator[Block]:
    """Python's own dicts, as the blocks of a file."""
    return _gather(enumerate(map(typed_json.encode, records), 1), name, unit)


def _scan_text(path: StrPath) -> Iterator[Block]:
    with open_text(path) as text:
        head = text.read(BLOCK_SIZE)
        pieces = itertools.chain([head], iter(lambda: text.read(BLOCK_SIZE), ""))
        if CSV_FILE.fullmatch(os.path.basename(path)) and not _STARTS_AS_JSON.match(head):
            yield from _gather(csv_rows.rows(path), path, "row", str(text.errors))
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
        record, end = (typed_json.DECODER if unit in _TYPED_UNITS else _DECODER).raw_decode(text)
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
