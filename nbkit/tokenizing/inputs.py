"""The files that a source is made from, and which of them are read as rows."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nbkit.core.errors import DataError, some
from nbkit.core.files import StrPath, held_out_notice, is_visible, matching, stamp, walk
from nbkit.core.progress import Progress
from nbkit.formats.chat import Chat
from nbkit.formats.fields import ROWS_SEARCHED, Document
from nbkit.formats.records import (
    ARROW_FILE,
    CSV_FILE,
    PACKED,
    RECORD_FILE,
    BadRow,
    is_named_as_rows,
    without_side_files,
)
from nbkit.formats.template import Template
from nbkit.tokenizing.answers import AnswerFinder, Span
from nbkit.tokenizing.documents import DocumentReader
from nbkit.tokenizing.notes import Notes

HIDDEN = "Skipped as hidden, a cache, installed packages or a link to a folder"
JSON_AS_TEXT = "JSON files read as plain text, as their first row has no text field"
TABLE_AS_TEXT = "CSV files read as plain text, as their first row has no text field"
SPECIAL = "Documents that spell out a special token, which becomes the real one"
IGNORED = "Chats with tools or options that the chat template never reads"
_NOT_THE_USERS = ("__pycache__", "node_modules", "site-packages")

_JSON_FILE = re.compile(rf".*\.json{PACKED}", re.IGNORECASE)
_PROSE_FILE = re.compile(rf".*\.(txt|raw|tokens){PACKED}", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?", re.IGNORECASE)


class Rendered(NamedTuple):
    """A document as the tokenizer gets it."""

    text: str
    is_chat: bool
    answers: list[Span]  # what is trained on, where the reader finds answers


class Input:
    """The files that one source is made from. `notes` says what was passed over in listing them."""

    def __init__(self, name: str, path: StrPath, output: Path, reader: DocumentReader) -> None:
        if not re.fullmatch(r'[^./\\*?:"<>|\0][^/\\*?:"<>|\0]*', name):
            raise ValueError(f"{name!r} cannot name a source's folder. Use letters, digits and _.")
        self.name, self.path, self.reader = name, path, reader
        self.origin = os.path.abspath(os.path.expanduser(path))
        self.notes = Notes()
        self.files = _list_files(path, output, self.notes)
        # Among code, a table is a file like any other.
        self._reads_tables = all(map(is_named_as_rows, _contents(self.files)))
        if self._reads_tables and any(ARROW_FILE.fullmatch(file.name) for file in self.files):
            self.files = without_side_files(self.files) or self.files  # a cache that is named alone is meant
        notice = held_out_notice(_data_among(_contents(self.files)))
        if notice:
            self.notes.remarks.append(notice)

    def holds_rows(self, file: Path) -> bool:
        """A .json or a CSV file could be text too, so its first row decides where there is doubt."""
        alone = len(self.files) == 1
        if _JSON_FILE.fullmatch(file.name):
            return alone or self.reader.finds_text_in(file)
        if CSV_FILE.fullmatch(file.name):
            if self.reader.field:
                return self._reads_tables
            return self._reads_tables and not self.reader.separator and self.reader.finds_text_in(file)
        if ARROW_FILE.fullmatch(file.name):
            return self._reads_tables
        return bool(RECORD_FILE.fullmatch(file.name))

    def has_answers(self) -> bool:
        """Whether it has chats, or rows of prompt and completion."""
        return _holds(self, _has_answer)

    def documents(self, file: Path, notes: Notes) -> Iterator[tuple[str, Document]]:
        as_rows = self.holds_rows(file)
        if not as_rows and _JSON_FILE.fullmatch(file.name):
            notes.add(JSON_AS_TEXT, file)
        if not as_rows and self._reads_tables and CSV_FILE.fullmatch(file.name) and not self.reader.separator:
            notes.add(TABLE_AS_TEXT, file)
        return self.reader.documents(file, as_rows, len(self.files) == 1, notes)

    def texts(
        self, files: list[Path], template: Template, notes: Notes, progress: Progress
    ) -> Iterator[Rendered]:
        """Each document of some of the files, with chats rendered. `progress` counts bytes."""
        markers = template.tokenizer.markers()
        finder = AnswerFinder(template)
        for file in files:
            end = progress.n + stamp(file).size
            for place, document in self.documents(file, notes):
                content = document.content
                try:
                    text = template.render(content) if isinstance(content, Chat) else content
                    answers = _answers(document, text, finder) if self.reader.finds_answers else []
                except BadRow as fault:
                    self.reader.reject(fault, place, notes)
                    continue
                if isinstance(content, Chat):
                    ignored = template.ignored(content)
                    if ignored:
                        notes.add(IGNORED, f"{place}: {some(map(repr, ignored))}")
                else:
                    marker = markers.search(text)
                    if marker:
                        notes.add(SPECIAL, f"{place}: {marker[0]}")
                progress.update(min(len(text), end - progress.n))  # a packed file has more text than bytes
                yield Rendered(text, isinstance(content, Chat), answers)
            progress.update(end - progress.n)


def check_options(inputs: Sequence[Input], chat_template: StrPath | None) -> None:
    """Refuse an option that none of the sources has a use for. They all have the same reader."""
    reader = inputs[0].reader
    files = [(each, file) for each in inputs for file in each.files]
    if reader.field and not any(each.holds_rows(file) for each, file in files):
        raise ValueError(
            f"field would have no effect, as no file has rows with {some(map(repr, reader.field_names))}, "
            "and each would be read as plain text. Check the name, or leave it out."
        )
    if reader.separator and all(each.holds_rows(file) for each, file in files):
        raise ValueError("separator would have no effect, as each row is one document. Leave it out.")
    if chat_template is not None and not any(_holds(each, _is_chat) for each in inputs):
        raise ValueError(
            "chat_template would have no effect, as no chat was found among the documents. "
            "Name the field that holds the messages, or leave it out."
        )
    for each in inputs:
        if reader.finds_answers and not each.has_answers():
            raise ValueError(
                f"loss_on='assistant' would have no effect on {each.name!r}, as it has no chats and no rows "
                "of prompt and completion. Name the field that holds the messages, or tokenise this source "
                "in a run of its own without the option."
            )


def _holds(source: Input, is_wanted: Callable[[Document], bool]) -> bool:
    for file in filter(source.holds_rows, source.files):
        documents = itertools.islice(source.documents(file, Notes()), ROWS_SEARCHED)
        if any(is_wanted(document) for _, document in documents):
            return True
    return False


def _is_chat(document: Document) -> bool:
    return isinstance(document.content, Chat)


def _has_answer(document: Document) -> bool:
    return _is_chat(document) or document.completion_start is not None


def _answers(document: Document, text: str, finder: AnswerFinder) -> list[Span]:
    if isinstance(document.content, Chat):
        return finder.spans(document.content, text)
    if document.completion_start is not None:
        return [(document.completion_start, len(text))]
    raise BadRow("this is plain text, with no assistant turn or completion to train on. Move it out.")


def _contents(files: list[Path]) -> list[Path]:
    return [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)]


def _data_among(files: list[Path]) -> list[Path]:
    """The files that may be splits. A folder of code has none, whatever its tests are called."""
    data = [file for file in files if is_named_as_rows(file)]
    prose = [file for file in files if _PROSE_FILE.fullmatch(file.name)]
    if any("train" in f"{file.parent.name}/{file.name}".lower() for file in prose):  # else they are titles
        data += prose
    return data if 2 * len(data) > len(files) else []


def _list_files(pattern: StrPath, output: Path, notes: Notes) -> list[Path]:
    """The files of a path, a folder or a glob, in an order that is the same on every machine."""

    def keep(entry: Path) -> bool:
        if not is_visible(entry) or entry.name in _NOT_THE_USERS:
            notes.add(HIDDEN, entry)
            return False
        return True

    files = [file for match in matching(pattern) for file in walk(match, keep)]
    output = output.resolve()
    files = [path for path in dict.fromkeys(files) if output not in path.resolve().parents]
    if not files:
        raise DataError("no file is there. Give a file, a folder or a glob.", place=pattern)
    return files
