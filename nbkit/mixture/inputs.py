"""The documents of a source: text files, the parts of one, or the rows of a record file."""

import codecs
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nbkit.errors import DataError, some
from nbkit.fields import Chat, content_of
from nbkit.files import StrPath, matching
from nbkit.limits import MAX_RECORD_BYTES
from nbkit.records import RECORD_FILE, BadRow, parse, scan
from nbkit.streams import open_utf8

PASSAGE_CHARS = 4000
LARGE_FILE_CHARS = 4 << 20  # as one document, its tokens would take hundreds of megabytes to make

HIDDEN = "Skipped as hidden, a cache, installed packages or a link to a folder"
NOT_TEXT = "Files skipped as binary, unreadable or not UTF-8"
EMPTY = "Files skipped as empty"
JSON_AS_TEXT = "JSON files read as plain text, as their first row has no text field"
UNUSED_TEXT = "Files with more text than was read, as no field was named"
BAD_ROW = "Rows skipped as bad"
CUT = f"Files cut into documents of about {PASSAGE_CHARS:,} characters, as no separator was given"
_NOT_THE_USERS = ("__pycache__", "node_modules", "site-packages")


@dataclass
class Notes:
    """For each message, its count and its first case."""

    found: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, message: str, case: object, count: int = 1) -> None:
        before, first = self.found.get(message, (0, str(case)))
        self.found[message] = (before + count, first)

    def lines(self) -> list[str]:
        return [
            f"{message}: {count:,}. The first is {first}" for message, (count, first) in self.found.items()
        ]


def list_files(pattern: StrPath, output: Path, notes: Notes) -> list[Path]:
    """The files of a path, a folder or a glob, in an order that is the same on every machine."""
    files = [file for match in matching(pattern) for file in _walk(match, notes)]
    output = output.resolve()
    files = [path for path in dict.fromkeys(files) if output not in path.resolve().parents]
    if not files:
        raise DataError(f"{pattern}: no file is there. Give a file, a folder or a glob.")
    return files


def _walk(path: Path, notes: Notes) -> Iterator[Path]:
    if not path.is_dir() or not os.access(path, os.R_OK):  # reading it will say what is wrong
        yield path
        return
    for inner in sorted(path.iterdir()):
        if (
            inner.name.startswith(".")
            or inner.name in _NOT_THE_USERS
            or (inner.is_symlink() and inner.is_dir())
        ):
            notes.add(HIDDEN, inner)
        else:
            yield from _walk(inner, notes)


@dataclass(frozen=True)
class Reader:
    fields: tuple[str | None, ...]
    separator: str | None
    skips_bad_rows: bool

    def documents(self, path: Path, alone: bool, notes: Notes) -> Iterator[tuple[str, str | Chat]]:
        """Each document with its place. A file that is not text is skipped, or refused if it is `alone`."""
        as_rows = RECORD_FILE.fullmatch(path.name) and (alone or self._holds_records(path, notes))
        skipped, document = notes.found.get(NOT_TEXT), None
        for document in self._rows(path, notes) if as_rows else self._texts(path, alone, notes):
            yield document
        if document is None and skipped == notes.found.get(NOT_TEXT):
            notes.add(EMPTY, path)

    def _texts(self, path: Path, alone: bool, notes: Notes) -> Iterator[tuple[str, str]]:
        pieces = _decode(path)
        try:
            head = _take(pieces, LARGE_FILE_CHARS)
        except DataError:
            if alone:
                raise
            notes.add(NOT_TEXT, path)
            return
        texts: Iterable[str] = [head]
        if self.separator:
            texts = _split(itertools.chain([head], pieces), self.separator, path)
        elif len(head) >= (
            2 * PASSAGE_CHARS if alone else LARGE_FILE_CHARS
        ):  # alone, it must fill two splits
            notes.add(CUT, path)
            texts = _passages(itertools.chain([head], pieces))
        yield from ((str(path), text) for text in texts if text.strip())

    def _holds_records(self, path: Path, notes: Notes) -> bool:
        """In a folder of code, a .json file is text like any other unless its first row has the field."""
        if ".json" not in [suffix.lower() for suffix in path.suffixes[-2:]]:
            return True
        try:
            first = next(parse(row, block.unit) for block in scan(path) for row in block.rows())
            return bool(self._content(first))
        except (DataError, StopIteration):
            notes.add(JSON_AS_TEXT, path)
            return False

    def _rows(self, path: Path, notes: Notes) -> Iterator[tuple[str, str | Chat]]:
        looks_for_more = self.fields == (None,)
        for block in scan(path):
            for number, row in zip(block.numbers.tolist(), block.rows(), strict=True):
                place = f"{path}, {block.unit} {number}"
                try:
                    content = self._content(record := parse(row, block.unit))
                except BadRow as fault:
                    self.reject(fault, place, notes)
                    continue
                if looks_for_more and (unused := _other_prose(record, content)):
                    notes.add(UNUSED_TEXT, f"{place}, which also has {some(map(repr, unused))}")
                looks_for_more = False
                yield place, content

    def reject(self, fault: BadRow, place: str, notes: Notes) -> None:
        if not self.skips_bad_rows:
            raise fault.at(place, "--on-bad-line skip") from None
        notes.add(BAD_ROW, f"{place}: {fault}")

    def _content(self, record: dict[str, object]) -> str | Chat:
        texts = []
        for name in self.fields:
            content = content_of(record, name)
            if isinstance(content, Chat):
                if len(self.fields) > 1:
                    raise BadRow(
                        f"{name!r} is a chat, which cannot be joined to other fields. Name it alone."
                    )
                return content
            texts += [content] if isinstance(content, str) else content
        return "\n".join(texts)


def _other_prose(record: dict[str, object], used: str | Chat) -> list[str]:
    """Fields such as the answer beside a question. Ids, dates and links have too few words to count."""
    texts = {name: value for name, value in record.items() if isinstance(value, str) and value != used}
    return [] if isinstance(used, Chat) else [name for name, text in texts.items() if text.count(" ") >= 7]


def _decode(path: Path) -> Iterator[str]:
    """A text file in pieces, with every line ending as a newline."""
    decoder, line = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True), 1
    with open_utf8(path) as stream:
        try:
            for block in stream.blocks:
                yield decoder.decode(block)
                line += block.count(b"\n")
            yield decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise DataError(
                f"{path}, line {line}: these bytes are not UTF-8. Save the file as UTF-8."
            ) from None


def _take(pieces: Iterator[str], least: int) -> str:
    text = ""
    while len(text) < least and (piece := next(pieces, None)) is not None:
        text += piece
    return text


def _split(pieces: Iterable[str], separator: str, path: Path) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *whole, rest = (rest + piece).split(separator)
        yield from whole
        if len(rest) > MAX_RECORD_BYTES:
            raise DataError(
                f"{path}: no {separator!r} within the limit of {MAX_RECORD_BYTES >> 20} MiB for one "
                "document. Check the separator, or give none."
            )
    yield rest


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    """Cut after a paragraph, or else a line, or else a word. No character is lost."""
    text, start = "", 0
    for piece in pieces:
        text, start = text[start:] + piece, 0
        while len(text) - start >= 2 * PASSAGE_CHARS:
            least, most = start + PASSAGE_CHARS, start + 2 * PASSAGE_CHARS
            ends = (at + len(gap) for gap in ("\n\n", "\n", " ") if (at := text.find(gap, least, most)) >= 0)
            stop = next(ends, least)
            yield text[start:stop]
            start = stop
    yield text[start:]
