"""The table that people keep of the sizes of their sources."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import pandas as pd

from nbkit.analysis.weights.run_columns import SUMMARY
from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.quantities import parse_count, parse_number
from nbkit.formats.json_yaml import unique_keys
from nbkit.formats.spreadsheet import Spreadsheet, SpreadsheetLike, read_spreadsheet
from nbkit.mixture.corpus import Corpus

SizesLike: TypeAlias = Mapping[str, Any] | pd.Series | Corpus | SpreadsheetLike

_NAME_WORDS = ("source", "dataset", "domain", "name", "corpus", "subset")
_SIZE_WORDS = ("token", "size", "count")
_NOT_TOKENS = re.compile(r"\b[kmgt]i?b\b|byte|doc|row|word|%")
_UNIT = re.compile(r"(?<![a-z])([kmbgt]|bn|thousand|million|billion|trillion)s?(?![a-z])")
_FEW_TOKENS = 50_000  # as a count, too few to train on; as billions, more than any source holds
_OFFER_UNIT = "If the sizes are in billions, name the column `tokens (B)`."


def read_sizes(sizes: SizesLike) -> dict[str, int]:
    """Tokens by source."""
    if isinstance(sizes, Corpus):
        return sizes.sizes
    if isinstance(sizes, Mapping | pd.Series):
        pairs = [(str(name).strip(), parse_count(size, f"size of {name!r}")) for name, size in sizes.items()]
        where = "sizes"
    else:
        sheet = read_spreadsheet(sizes, "sizes", _NAME_WORDS + _SIZE_WORDS)
        pairs, where = _size_rows(sheet), sheet.where
    if not any(size for _, size in pairs):
        raise DataError("no source has any tokens. Give each source's size, as in `web: 1.4T`.", place=where)
    return unique_keys(pairs, where)


def _size_rows(sheet: Spreadsheet) -> list[tuple[str, int]]:
    names, tokens = _size_columns(sheet)
    unit = _UNIT.search(sheet.header[tokens].lower())  # as in "tokens (B)"
    scale = parse_number(f"1{unit[1]}", sheet.where) if unit else 1
    pairs, has_any_unit = [], bool(unit)
    for row, place, size in zip(sheet.rows, sheet.places, sheet.numbers(tokens), strict=True):
        name, cell = str(row[names]).strip(), str(row[tokens])
        if sheet.decimal is None and not unit and re.fullmatch(r"[1-9]\d{0,2}\.000", cell):
            raise DataError(
                f"in {cell!r} the point may mark thousands or decimals. Leave it out.", place=place
            )
        has_own_unit = re.search(r"[a-z]$", cell, re.I)
        if not has_own_unit:
            size = round(size * scale, 3)
        if not name or not (size >= 0 and size.is_integer()):
            problem = "expected a name and a whole number of tokens, as in `web,1.4T`."
            lacks_unit = name and size > 0 and not unit and not has_own_unit
            raise DataError(f"{problem} {_OFFER_UNIT}" if lacks_unit else problem, place=place)
        pairs.append((name, int(size)))
        has_any_unit = has_any_unit or bool(has_own_unit)
    largest = max(unique_keys(pairs, sheet.where).values(), default=0)
    if not has_any_unit and 0 < largest < _FEW_TOKENS:
        warn(f"{sheet.where}: the largest source has only {counted(largest, 'token')}. {_OFFER_UNIT}")
    return _without_total(pairs, sheet.places)


def _without_total(pairs: list[tuple[str, int]], places: Sequence[str]) -> list[tuple[str, int]]:
    """A total is the last row or the first. Only its name can tell it from a source that is half of all."""
    for at, others in ((-1, pairs[:-1]), (0, pairs[1:])):
        name, size = pairs[at]
        rest = sum(size for _, size in others)
        if others and SUMMARY.fullmatch(name):
            if not math.isclose(size, rest, rel_tol=0.02):
                warn(f"{places[at]}: left out the row {name!r}, which is not the sum of the other rows")
            return others
        if len(others) > 2 and size and math.isclose(size, rest, rel_tol=0.002):
            warn(f"{places[at]}: {name!r} is the sum of the other rows. If it is no source, name it Total.")
    return pairs


def _size_columns(sheet: Spreadsheet) -> tuple[int, int]:
    header = [name.lower() for name in sheet.header]
    if header == ["", ""]:
        return 0, 1

    def find(words: tuple[str, ...], among: list[int]) -> list[int]:
        """The columns that hold the first of the words that any holds."""
        for word in words:
            matches = [column for column in among if word in header[column]]
            if matches:
                return matches
        return []

    columns = list(range(len(header)))
    texts = list(filter(sheet.is_text, columns))
    names = find(_NAME_WORDS, texts) or texts or find(_NAME_WORDS, columns)
    others = [
        column for column in columns if column not in names[:1] and not _NOT_TOKENS.search(header[column])
    ]
    tokens = [column for column in others if header[column] == "tokens"] or find(_SIZE_WORDS, others)
    if not names or len(tokens) != 1:
        raise DataError(
            f"expected one column named `source` and one named `tokens`, "
            f"but the columns are {some(map(repr, sheet.header), 10)}. Rename them.",
            place=sheet.where,
        )
    return names[0], tokens[0]
