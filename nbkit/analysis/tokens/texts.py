"""The texts of a benchmark or of prompts, through the readers that the prompt loader uses."""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, gathered_warnings, warn
from nbkit.formats.chat import SYSTEM_ROLES, text_of
from nbkit.formats.fields import Field, check_field
from nbkit.formats.records import BadRow, is_named_as_rows, parse, scan
from nbkit.prompts.dataset import RLJSONLDataset, reader_of
from nbkit.prompts.render import read_prompt
from nbkit.prompts.sources import InMemory, find_sources

_PATIENCE = 1000  # rows; if none of the first so many is usable, the field is wrong


class Row(NamedTuple):
    file: str
    row: int | None  # in its file, from 0. A dataset is asked for it only where it is needed
    unit: str
    number: int  # what a message calls it, as in "line 3"
    data: bytes


class Text(NamedTuple):
    number: int  # among all the rows, from 0
    file: str
    row: int | None
    text: str


def rereadable(source: Any) -> Any:
    """A generator, an array or a column as a list. A loader, which may never end, is left to be refused."""
    is_one_pass = isinstance(source, Iterator) and not hasattr(source, "state_dict")
    return list(source) if is_one_pass or getattr(source, "ndim", None) == 1 else source


def field_of(source: Any, given: Field, likely: Field) -> Field:
    """`given`, or else `likely` if the rows have that. Raises if the rows cannot be read with the answer."""
    guesses = [likely] if likely and not given and not isinstance(source, RLJSONLDataset) else []
    with gathered_warnings():  # reading all the rows will raise them
        for field in guesses:
            with contextlib.suppress(DataError):
                next(read_texts(source, field))
                return field
        next(read_texts(source, given))
    return given


def read_texts(source: Any, field: Field, *, asked_only: bool = False) -> Iterator[Text]:
    """Each usable row's text. The others are counted in a warning.

    With no `field`, it is a dataset's own, or a usual one. With `asked_only`, a chat is what the user says.
    Otherwise it is every turn.
    """
    field = check_field(field)
    if isinstance(source, RLJSONLDataset):
        field = field or reader_of(source).renderer.field
    usable, unusable, first_fault = 0, 0, None
    for number, row in enumerate(_rows(source)):
        try:
            text = _text(parse(row.data, row.unit), field, row.unit, asked_only)
        except BadRow as fault:
            unusable += 1
            first_fault = first_fault or DataError(fault, place=f"{row.file}, {row.unit} {row.number}")
            if not usable and unusable >= _PATIENCE:
                break
        else:
            usable += 1
            yield Text(number, row.file, row.row, text)
    if not usable and isinstance(source, str | os.PathLike) and Path(source).suffix in (".txt", ".md"):
        remedy = "Give the texts in it as a list or as JSONL, or search what `nbkit tokenize` makes of it."
        raise DataError(f"is plain text, not rows. {remedy}", place=source)
    if not usable:
        raise first_fault or DataError("has no rows.", place=source)
    if unusable:
        share = f"{unusable:,} of {usable + unusable:,} rows"
        warn(f"{share} have no usable text, so were not compared. The first is {first_fault}")


def _rows(source: Any) -> Iterator[Row]:
    if isinstance(source, RLJSONLDataset):
        reader = reader_of(source)
        for start in range(0, len(source), reader.chunk_size):
            indices = np.arange(start, min(start + reader.chunk_size, len(source)))
            for file, number, data in reader.rows.read(indices):
                yield Row(file.name, None, file.footer.unit, number, data.partition(b"\n")[0])
        return
    if type(source) is dict or not isinstance(source, Iterable | os.PathLike):
        raise ValueError(f"Expected a path, or a list of texts or of rows, not a {type(source).__name__}.")
    for each in find_sources(_as_rows(source)):
        name, blocks = (each.name, each.scan()) if isinstance(each, InMemory) else (str(each), scan(each))
        row = 0
        for block in blocks:
            for number, data in zip(block.numbers.tolist(), block.rows(), strict=True):
                yield Row(name, row, block.unit, number, data)
                row += 1


def _as_rows(source: Any) -> Any:
    return [{"text": text} for text in source] if is_prose(source) else source


def is_prose(source: Any) -> bool:
    """Whether it is a list of the texts themselves, and not of paths."""
    if not isinstance(source, list | tuple) or any(isinstance(each, os.PathLike) for each in source):
        return False
    texts = [each for each in source if isinstance(each, str)]  # a column may have gaps
    has_words = any(len(each.split()) > 1 or not (each.isascii() or os.sep in each) for each in texts)
    return has_words and not is_named_as_rows(Path(texts[0])) and not glob.glob(texts[0])


def _text(record: dict[str, Any], field: Field, unit: str, asked_only: bool) -> str:
    prompt = read_prompt(record, field, unit)
    if isinstance(prompt.content, str):
        return prompt.content
    turns = [*prompt.content.messages, *prompt.answer]
    if asked_only:
        turns = [turn for turn in turns if turn["role"] not in (*SYSTEM_ROLES, "assistant")]
    return "\n".join(map(text_of, turns))
