"""Rows of JSONL, JSON and Parquet files. `scan` finds them without parsing, and `parse` reads one."""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nbkit import parquet
from nbkit.errors import DataError
from nbkit.files import StrPath, reading
from nbkit.limits import MAX_NESTING, MAX_RECORD_BYTES
from nbkit.streams import BLOCK_BYTES, Stream, open_utf8
from nbkit.text import check_nesting, unique_keys

RECORD_FILE = re.compile(r".*\.(json|jsonl|ndjson|parquet)(\.gz|\.zst|\.zstd)?", re.IGNORECASE)

# An array or an indented object, unless its first line is a whole array with another line after it.
_SPANS_LINES = re.compile(rb'\s*+(?!\[[^\n]*\][ \t\r]*\n\s*\S)(\[\s*[{\]"]|\{[ \t\r]*\n[ \t]+")')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(object_pairs_hook=functools.partial(unique_keys, where=""))


class BadRow(DataError):
    """A fault of one row alone, which can therefore be skipped. Whoever knows the row's place adds it."""

    def at(self, place: str, switch: str = 'on_bad_line="skip"') -> DataError:
        return DataError(f"{place}: {self} To leave out such rows, use {switch}.")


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
    """The file's rows, about a megabyte at a time. The format is told by content, not by name."""
    with reading(path) as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet:
        yield from _gather(parquet.rows(path), path, "row")
        return
    with open_utf8(path) as stream:
        if _SPANS_LINES.match(stream.head):
            yield from _gather(_json_items(stream, path), path, "item")
        else:
            yield from _lines(stream, path)


def parse(row: bytes, unit: str) -> dict[str, Any]:
    try:
        text = row.decode().strip(" \t\r\ufeff")  # joining files with `cat` leaves their marks inside
        if len(text) > 2 * MAX_NESTING:
            check_nesting(text, "")
        record, end = (parquet.DECODER if unit == "row" else _DECODER).raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except UnicodeDecodeError as error:
        raise BadRow(f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg}: column {error.colno}). Mend it.") from None
    except DataError as error:
        raise BadRow(str(error).removeprefix(": ")) from None
    except (ValueError, RecursionError) as error:  # such as an integer of thousands of digits
        raise BadRow(f"not usable JSON ({error}).") from None
    if not isinstance(record, dict):
        raise BadRow(f'not a JSON object but {text[:30]!r}. Write each row as {{"text": ...}}.')
    return record


def _lines(stream: Stream, path: StrPath) -> Iterator[Block]:
    offset, number, rest = stream.offset, 1, bytearray()
    for block in itertools.chain(stream.blocks, [b"\n"]):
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
        yield Block(data, starts[kept], stops[kept], number + np.flatnonzero(kept), "line", offset)
        used = int(stops[-1]) + 1
        offset = None if offset is None else offset + used
        number, rest = number + len(stops), bytearray(data[used:])


def _json_items(stream: Stream, path: StrPath) -> Iterator[bytes]:
    """The items of one array, or indented objects one after another, without holding the whole file."""
    pieces = codecs.iterdecode(stream.blocks, "utf-8", "surrogateescape")
    text = next(pieces).lstrip()
    line = 1 + stream.head[: -len(stream.head.lstrip())].count(b"\n")
    in_array = text.startswith("[")
    at, decoder = int(in_array), json.JSONDecoder(parse_int=len, parse_float=len)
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
            check_nesting(text[at:], f"{path}, line {line + text.count(chr(10), 0, at)}")
            raise
        # An item that fails, or that ends where the text does, may only lack its next piece.
        if fault or end == len(text):
            if len(text) - at > MAX_RECORD_BYTES and not (fault and _inside(fault)):
                raise _too_large(f"{path}, line {line + text.count(chr(10), 0, at)}")
            wanted = 0 if fault and _inside(fault) else 1 + (len(text) - at) // (2 * BLOCK_BYTES)
            if more := "".join(itertools.islice(pieces, wanted)):
                line, text, at = line + text.count("\n", 0, at), text[at:] + more, 0
                continue
        if at == len(text) and not in_array:
            return
        if fault:
            raise DataError(
                f"{path}, line {line + fault.lineno - 1}: not valid JSON ({fault.msg}). Mend it, or copy the "
                "file again if it was cut short. Only in JSONL can a broken row be skipped."
            )
        yield text[at:end].replace("\n", " ").encode(errors="surrogateescape")
        at = end


def _inside(fault: json.JSONDecodeError) -> bool:
    """Whether the fault lies well before the end of the text, so that more text cannot cure it."""
    return not fault.msg.startswith("Unterminated") and fault.pos < len(fault.doc) - 16


def _gather(rows: Iterable[bytes], path: StrPath, unit: str) -> Iterator[Block]:
    """Rows that were found one by one, as blocks."""
    data, first = bytearray(), 1
    for line in itertools.chain((row + b"\n" for row in rows), [b""]):
        if len(line) > MAX_RECORD_BYTES + 1:
            raise _too_large(f"{path}, {unit} {first + data.count(10)}")
        data += line
        if data and (len(data) >= BLOCK_BYTES or not line):
            stops = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            numbers = first + np.arange(len(stops))
            yield Block(bytes(data), np.append(0, stops[:-1] + 1), stops, numbers, unit, None)
            data, first = bytearray(), first + len(stops)


def _too_large(place: str) -> DataError:
    return DataError(
        f"{place}: larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one row. "
        "Split it, or write the file as JSONL with one record a line."
    )
