"""A file's documents: the whole of a text file, pieces of it, or the rows of a record file."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nbkit.core.errors import DataError, some
from nbkit.core.files import MAX_RECORD_BYTES
from nbkit.formats.fields import Document, EmptyField, document_of, passed_over
from nbkit.formats.records import BadRow, parse, scan
from nbkit.formats.text import BLOCK_SIZE, read_blocks
from nbkit.tokenizing.notes import Notes

PASSAGE_CHARS = 4000
LARGE_FILE_CHARS = 4 << 20  # as one document, its tokens would take hundreds of megabytes to make
_FIRST_ROWS, _THEN_EVERY = 32, 1024  # the rows of a file in which fields that are passed over are looked for

NOT_TEXT = "Files skipped as binary, unreadable or not UTF-8"
EMPTY = "Files skipped as empty"
UNUSED_TEXT = "Files with more text than was read, as no field was named"
UNUSED_PARTS = "Files with parts of a prompt that the named fields leave out"
BAD_ROW = "Rows skipped as bad"
CUT = f"Files cut into documents of about {PASSAGE_CHARS:,} characters, as no separator was given"


@dataclass(frozen=True)
class DocumentReader:
    """How a file becomes documents. A `field` of None stands for whichever holds the text."""

    field: str | list[str] | None
    separator: str | None
    skips_bad_rows: bool
    finds_answers: bool = False  # for a loss mask

    @property
    def field_names(self) -> tuple[str | None, ...]:
        return tuple(self.field) if isinstance(self.field, list) else (self.field,)

    def documents(
        self, path: Path, as_rows: bool, alone: bool, notes: Notes
    ) -> Iterator[tuple[str, Document]]:
        """Each document with its place. A file that is not text is skipped, or refused if it is `alone`."""
        if as_rows:
            documents = self._rows(path, notes)
        else:
            blocks = read_blocks(path)
            try:
                head = "".join(itertools.islice(blocks, LARGE_FILE_CHARS // BLOCK_SIZE))
            except DataError as error:
                if alone:
                    raise
                notes.add(NOT_TEXT, error)
                return
            documents = self._texts(path, head, blocks, alone, notes)
        is_empty = True
        for document in documents:
            is_empty = False
            yield document
        if is_empty:
            notes.add(EMPTY, path)

    def _texts(
        self, path: Path, head: str, rest: Iterator[str], alone: bool, notes: Notes
    ) -> Iterator[tuple[str, Document]]:
        pieces = itertools.chain([head], rest)
        # A file that is alone must fill two splits, so it is cut as soon as it can be.
        cut_from = 2 * PASSAGE_CHARS if alone else LARGE_FILE_CHARS
        texts: Iterable[str] = [head]
        if self.separator:
            texts = _split(pieces, self.separator, path)
        elif len(head) >= cut_from:
            notes.add(CUT, path)
            texts = _passages(pieces)
        yield from ((str(path), Document(text)) for text in texts if text.strip())

    def finds_text_in(self, path: Path) -> bool:
        """Whether the file reads as rows, and the first has the field."""
        try:
            row, unit = next((row, block.unit) for block in scan(path) for row in block.rows())
            document_of(parse(row, unit), self.field, unit)
        except EmptyField:
            return unit == "row"  # a table's header has the field, though its first cell is empty
        except (DataError, StopIteration):
            return False
        return True

    def _rows(self, path: Path, notes: Notes) -> Iterator[tuple[str, Document]]:
        is_named, count = self.field is not None, 0
        unused: dict[str, str] = {}  # each field's first place
        for block in scan(path):
            for number, row in zip(block.numbers.tolist(), block.rows(), strict=True):
                place = f"{path}, {block.unit} {number}"
                try:
                    record = parse(row, block.unit)
                    document = document_of(record, self.field, block.unit)
                except BadRow as fault:
                    self.reject(fault, place, notes)
                    continue
                if count < _FIRST_ROWS or count % _THEN_EVERY == 0:
                    names = passed_over(
                        record, document.content, document.used, is_named=is_named, is_prompt=False
                    )
                    for name in names:
                        unused.setdefault(name, place)
                count += 1
                yield place, document
        if unused:
            first = next(iter(unused.values()))
            message = UNUSED_PARTS if is_named else UNUSED_TEXT
            notes.add(message, f"{first}, which also has {some(unused)}")

    def reject(self, fault: BadRow, place: str, notes: Notes) -> None:
        if not self.skips_bad_rows:
            raise fault.at(place, "--on-bad-line skip") from None
        notes.add(BAD_ROW, f"{place}: {fault}")


def _split(pieces: Iterable[str], separator: str, path: Path) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *whole, rest = (rest + piece).split(separator)
        yield from whole
        if len(rest) > MAX_RECORD_BYTES:
            raise DataError(
                f"no {separator!r} within the limit of {MAX_RECORD_BYTES >> 20} MiB for one "
                "document. Check the separator, or give none.",
                place=path,
            )
    yield rest


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    """The text in passages of one to two times PASSAGE_CHARS. No character is lost."""
    text, start = "", 0
    for piece in pieces:
        text, start = text[start:] + piece, 0
        while len(text) - start >= 2 * PASSAGE_CHARS:
            stop = _passage_end(text, start + PASSAGE_CHARS, start + 2 * PASSAGE_CHARS)
            yield text[start:stop]
            start = stop
    yield text[start:]


def _passage_end(text: str, least: int, most: int) -> int:
    """After a paragraph, or else a line, or else a word."""
    for gap in ("\n\n", "\n", " "):
        at = text.find(gap, least, most)
        if at >= 0:
            return at + len(gap)
    return least
