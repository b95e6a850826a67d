"""What a source is made from: its options, its files, and the documents in each of them."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nbkit.core.errors import DataError, check_choice
from nbkit.core.files import (
    MAX_RECORD_BYTES,
    StrPath,
    find_files,
    held_out_among,
    is_held_out,
    is_visible,
    reading,
    stamp,
)
from nbkit.formats.fields import Document, EmptyField, NeedsField, check_field, document_of, unread_notice
from nbkit.formats.records import (
    ARROW_FILE,
    CSV_FILE,
    PACKED,
    BadRow,
    Record,
    Records,
    is_named_as_rows,
    parse,
    without_side_files,
)
from nbkit.formats.text import BLOCK_SIZE, read_blocks

PASSAGE_CHARS = 4000
LARGE_FILE_CHARS = 4 << 20

_JSON_FILE = re.compile(rf".*\.json{PACKED}", re.IGNORECASE)
_PROSE_FILE = re.compile(rf".*\.(txt|text|md|raw|tokens){PACKED}", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e)(\.md|\.txt)?|citation\.cff|dataset_infos\.json")
_SURELY_TEXT = {".txt", ".md", ".json", ".jsonl", ".csv"}


@dataclass
class Options:
    """The arguments of `tokenize` that each source may have for itself."""

    val_fraction: float
    field: Any
    separator: str | None
    on_bad_line: str
    chat_template: StrPath | None
    loss_on: str
    special_tokens: str | None

    def __post_init__(self) -> None:
        if not isinstance(self.val_fraction, int | float) or not 0 <= self.val_fraction < 1:
            raise ValueError(f"val_fraction must be at least 0 and below 1, not {self.val_fraction!r}")
        if not isinstance(self.separator, str | None):
            raise ValueError(f'separator must be text, such as "\\n\\n", not {self.separator!r}')
        is_several = isinstance(self.field, Iterable) and not isinstance(self.field, str)
        self.field = check_field(list(self.field) if is_several else self.field)
        check_choice("on_bad_line", self.on_bad_line, ("error", "skip"))
        check_choice("loss_on", self.loss_on, ("all", "assistant"))
        if self.special_tokens is not None:
            check_choice("special_tokens", self.special_tokens, ("text", "parse"))

    @property
    def masked(self) -> bool:
        return self.loss_on == "assistant"


class Notes(dict[str, tuple[int, str]]):
    """What was left out or cut. Each kind has its count and its first case, and makes one warning."""

    def add(self, kind: str, case: object, count: int = 1) -> None:
        before, first = self.get(kind, (0, str(case)))
        self[kind] = (before + count, first)

    def lines(self) -> list[str]:
        return [f"{kind}: {count:,}. The first is {first}" for kind, (count, first) in self.items()]


class Input:
    """One source's files. `notes` says what was passed over in listing them."""

    def __init__(self, name: str, paths: Any, options: Options, output: Path) -> None:
        if not isinstance(name, str) or not re.fullmatch(r'[^./\\*?:"<>|\0][^/\\*?:"<>|\0]*', name):
            raise ValueError(f"{name!r} cannot name a source's folder. Use letters, digits and _.")
        patterns = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
        if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
            raise ValueError(f"{name!r} needs a file, a folder, a glob or a list of those, not {paths!r:.60}")
        self.name, self.options, self.notes = name, options, Notes()
        self.origins = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
        found = [self._list(pattern, output.resolve()) for pattern in patterns]
        self.files = _once_each(file for files in found for file in files)
        others = (file for file in _contents(self.files) if not is_named_as_rows(file))
        self._is_data = any(map(is_named_as_rows, self.files)) and all(map(_is_binary, others))
        self.files = _once_each(file for files in found for file in self._for_training(files))

    @cached_property
    def size(self) -> int:
        return sum(stamp(file).size for file in self.files)

    def only_describes(self, file: Path) -> bool:
        """Whether it is the README or the like of a folder of data."""
        is_about = self._is_data and _ABOUT_THE_DATA.fullmatch(file.name)
        return bool(is_about) and os.path.abspath(file) not in self.origins

    def holds_rows(self, file: Path) -> bool:
        """Whether each row of the file is a document. Any other file is plain text."""
        # Among code, a table is a file like any other, unless it is called train.csv or the like.
        is_data = self._is_data or _is_just_a_split(file.name)
        if _JSON_FILE.fullmatch(file.name):
            return len(self.files) == 1 or self._json_holds_rows(file, is_data)
        if CSV_FILE.fullmatch(file.name):
            return is_data and bool(self.options.field or not self.options.separator)
        return is_data if ARROW_FILE.fullmatch(file.name) else is_named_as_rows(file)

    def _list(self, pattern: StrPath, output: Path) -> list[Path]:
        def keep(entry: Path) -> bool:
            if not (is_kept := is_visible(entry)):
                self.notes.add("Skipped as hidden, a cache, installed packages or a link to a folder", entry)
            return is_kept

        files = find_files(pattern, keep)
        folders = {file.parent for file in files}
        ours = {folder for folder in folders if folder.resolve().is_relative_to(output)}
        files = [file for file in files if file.parent not in ours]
        if not files:
            raise DataError("no file is there. Give a file, a folder or a glob.", place=pattern)
        return files

    def _for_training(self, files: list[Path]) -> list[Path]:
        """One folder's or glob's files, less held-out splits and what `datasets` keeps beside its rows."""
        if self._is_data and any(ARROW_FILE.fullmatch(file.name) for file in files):
            files = without_side_files(files) or files  # a cache that is named alone is meant
        contents = _contents(files)
        named = held_out_among(contents)
        prose = _prose_splits(contents) if named else set()
        held_out = dict.fromkeys(file for file in named if file in prose or self.holds_rows(file))
        if held_out:
            kind = "Files left out as named for evaluation, which are read only if given by their own path"
            self.notes.add(kind, next(iter(held_out)), len(held_out))
        return [file for file in files if file not in held_out]

    def _json_holds_rows(self, file: Path, is_data: bool) -> bool:
        """A .json file may be settings or code. It is rows if the first has text, or if it is one of data."""
        try:
            block = next(Records(file).blocks(), None)
            if block is None or not len(block.numbers):
                return False
            if not (is_data and len(block.numbers) > 1):
                document_of(parse(block.rows()[0], block.unit), self.options.field, block.unit)
        except DataError as error:  # a lone object with no text field is no row, even among data
            is_row = isinstance(error, EmptyField | NeedsField) or not isinstance(error, BadRow)
            return is_data and is_row
        return True


class Reader:
    """The documents of one file of a source, each with its row, as `convert` makes them.

    `span` keeps to the lines of a plain JSONL file that start in a range of bytes. Rows count from the first
    of those, and `rows` says at the end how many there were.
    """

    def __init__(self, source: Input, file: Path, notes: Notes, span: tuple[int, int] | None = None) -> None:
        self._source, self._file, self._notes, self._span = source, file, notes, span
        self._options = source.options
        self._is_alone = len(source.files) == 1
        self.rows = 0
        self.unread: str | None = None  # a sentence on the keys of the first row that its document lacks

    def read(self, convert: Callable[[Document], Any]) -> Iterator[tuple[int, Any]]:
        if self._source.only_describes(self._file):
            return iter(())
        if self._source.holds_rows(self._file):
            return self._read_rows(convert)
        if _JSON_FILE.fullmatch(self._file.name):
            self._notes.add("JSON files read as plain text, as they have no rows of text", self._file)
        return self._read_text(convert)

    def _read_rows(self, convert: Callable[[Document], Any]) -> Iterator[tuple[int, Any]]:
        records, field = Records(self._file, self._options.on_bad_line, self._span), self._options.field

        def converted(record: Record) -> Any:
            if len(record) == 1 and isinstance(text := record.get("text"), str) and not text.strip():
                return None  # a blank line of a text that is stored a line a row, as WikiText is
            document = document_of(record, field, records.unit)
            if self.unread is None:
                self.unread = unread_notice(record, document.used) or ""
            return convert(document)

        yield from ((row, value) for row, _, value in records.read(converted) if value is not None)
        self.rows = records.count
        if records.skipped:
            self._notes.add("Rows skipped as bad", records.first_skipped, records.skipped)

    def _read_text(self, convert: Callable[[Document], Any]) -> Iterator[tuple[int, Any]]:
        try:
            yield from enumerate(convert(Document(text)) for text in self._texts() if text.strip())
        except DataError as error:
            place, problem = error.place or self._file, error.problem
            if self._is_alone:
                raise
            if _is_binary(self._file):
                self._notes.add("Files skipped as binary", self._file)
            elif self._options.on_bad_line == "skip":
                self._notes.add("Files skipped from where they could not be used", f"{place}: {problem}")
            else:
                advice = 'To leave out such files, use on_bad_line="skip".'
                raise DataError(f"{problem} {advice}", place=place) from None

    def _texts(self) -> Iterable[str]:
        rest = read_blocks(self._file)
        head = "".join(itertools.islice(rest, LARGE_FILE_CHARS // BLOCK_SIZE))
        blocks = itertools.chain([head], rest)
        if self._options.separator:
            return _between(self._options.separator, blocks, self._file)
        # A file that is all or nearly all of its source must fill two splits, so it is cut if it can be.
        is_nearly_all = self._options.val_fraction and stamp(self._file).size > 0.9 * self._source.size
        if len(head) < (2 * PASSAGE_CHARS if self._is_alone or is_nearly_all else LARGE_FILE_CHARS):
            return [head]
        kind = f"Files cut into documents of about {PASSAGE_CHARS:,} characters, as no separator was given"
        self._notes.add(kind, self._file)
        return _passages(blocks)


def _between(separator: str, blocks: Iterable[str], file: Path) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *whole, rest = (rest + block).split(separator)
        yield from whole
        if len(rest) > MAX_RECORD_BYTES:
            raise DataError(
                f"no {separator!r} within the limit of {MAX_RECORD_BYTES >> 20} MiB for one "
                "document. Check the separator, or give none.",
                place=file,
            )
    yield rest


def _passages(blocks: Iterable[str]) -> Iterator[str]:
    """The text in passages of one to two times PASSAGE_CHARS. No character is lost."""
    text, start = "", 0
    for block in blocks:
        text, start = text[start:] + block, 0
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


def _is_binary(file: Path) -> bool:
    """As git tells it, by a zero byte near the start. Packed text has those too, but says so by name."""
    with contextlib.suppress(DataError), reading(file) as stored:
        return b"\0" in stored.read(8000) and _SURELY_TEXT.isdisjoint(map(str.lower, file.suffixes))
    return False


def _prose_splits(files: list[Path]) -> set[Path]:
    """The text files whose names may stand for splits. Code has tests and books have titles, which do not."""
    prose = {file for file in files if _PROSE_FILE.fullmatch(file.name)}
    if 2 * (len(prose) + sum(map(is_named_as_rows, files))) <= len(files):
        return set()
    if any("train" in f"{file.parent.name}/{file.name}".lower() for file in prose):
        return prose
    return {file for file in prose if _is_just_a_split(file.name) or _is_just_a_split(file.parent.name)}


def _is_just_a_split(name: str) -> bool:
    stem = name.partition(".")[0].rstrip("0123456789_-").lower()
    return stem == "train" or (stem.isalpha() and is_held_out(stem))


def _contents(files: list[Path]) -> list[Path]:
    return [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)]


def _once_each(files: Iterable[Path]) -> list[Path]:
    return list({os.path.abspath(file): file for file in files}.values())
