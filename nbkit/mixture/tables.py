"""The two tables that people keep about mixtures: the sizes of their sources, and their training runs."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from nbkit.errors import DataError, some, warn
from nbkit.mixture.corpus import Corpus
from nbkit.quantities import parse_count, parse_number
from nbkit.tables import Table, TableLike, read_table
from nbkit.text import unique_keys

SizesLike: TypeAlias = Mapping[str, Any] | pd.Series | Corpus | TableLike

_NAME_WORDS = ("source", "dataset", "domain", "name", "corpus", "subset")
_SIZE_WORDS = ("token", "size", "count")
_NOT_TOKENS = re.compile(r"\b[kmgt]i?b\b|byte|doc|row|word|%")
_UNIT = re.compile(r"(?<![a-z])([kmbgt]|bn|thousand|million|billion|trillion)s?(?![a-z])")
_RUN_ID = re.compile(r"|#|no\.?|unnamed: \d+|((run|trial|experiment)[ _-]?)?(index|idx|id|name|number)?")
_SUMMARY = re.compile(r"((grand )?total|sum|mean|average|avg|median):?", re.I)
_LOSS = re.compile(r"loss|bpb|ppl|perplexity", re.I)


def read_sizes(sizes: SizesLike) -> dict[str, int]:
    """Tokens by source."""
    if isinstance(sizes, Corpus):
        return sizes.sizes
    if isinstance(sizes, Mapping | pd.Series):
        pairs = [(str(name).strip(), parse_count(size, f"size of {name!r}")) for name, size in sizes.items()]
        where = "sizes"
    else:
        table = read_table(sizes, "sizes")
        pairs, where = _size_rows(table), table.where
    if not any(size for _, size in pairs):
        raise DataError(f"{where}: no source has any tokens. Give each source's size, as in `web: 1.4T`.")
    return unique_keys(pairs, where)


def _size_rows(table: Table) -> list[tuple[str, int]]:
    names, tokens = _size_columns(table)
    unit = _UNIT.search(table.header[tokens].lower())  # as in "tokens (B)"
    scale = parse_number(f"1{unit[1]}", table.where) if unit else 1
    pairs = []
    for row, place, size in zip(table.rows, table.places, table.numbers(tokens), strict=True):
        name, cell = str(row[names]).strip(), str(row[tokens])
        if table.decimal is None and not unit and re.fullmatch(r"[1-9]\d{0,2}\.000", cell):
            raise DataError(f"{place}: in {cell!r} the point may mark thousands or decimals. Leave it out.")
        size = size if re.search(r"[a-z]$", cell, re.I) else round(size * scale, 3)
        if not name or not (size >= 0 and size.is_integer()):
            raise DataError(f"{place}: expected a name and a whole number of tokens, as in `web,1.4T`.")
        pairs.append((name, int(size)))
    return _without_total(pairs, table.places)


def _without_total(pairs: list[tuple[str, int]], places: Sequence[str]) -> list[tuple[str, int]]:
    """A total is the last row or the first. Only its name can tell it from a source that is half of all."""
    for at, others in ((-1, pairs[:-1]), (0, pairs[1:])):
        (name, size), rest = pairs[at], sum(size for _, size in others)
        if others and _SUMMARY.fullmatch(name):
            if not math.isclose(size, rest, rel_tol=0.02):
                warn(f"{places[at]}: left out the row {name!r}, which is not the sum of the other rows")
            return others
        if len(others) > 2 and size and math.isclose(size, rest, rel_tol=0.002):
            warn(f"{places[at]}: {name!r} is the sum of the other rows. If it is no source, name it Total.")
    return pairs


def _size_columns(table: Table) -> tuple[int, int]:
    header = [name.lower() for name in table.header]
    if header == ["", ""]:
        return 0, 1

    def find(words: tuple[str, ...], among: list[int]) -> list[int]:
        matches = ([column for column in among if word in header[column]] for word in words)
        return next(filter(None, matches), [])

    columns = list(range(len(header)))
    texts = list(filter(table.is_text, columns))
    names = find(_NAME_WORDS, texts) or texts or find(_NAME_WORDS, columns)
    others = [
        column for column in columns if column not in names[:1] and not _NOT_TOKENS.search(header[column])
    ]
    tokens = [column for column in others if header[column] == "tokens"] or find(_SIZE_WORDS, others)
    if not names or len(tokens) != 1:
        raise DataError(
            f"{table.where}: expected one column named `source` and one named `tokens`, "
            f"but the columns are {some(map(repr, table.header), 10)}. Rename them."
        )
    return names[0], tokens[0]


def read_runs(weights: TableLike, losses: TableLike | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Weights that sum to 1 and losses, with the same runs in the same order."""
    mixes = _read_numbers(weights, "weights")
    if losses is None:
        is_loss = np.array([bool(_LOSS.search(name)) for name in mixes.columns])
        if is_loss.all() or not is_loss.any():
            raise DataError(
                "One table of runs needs columns of weights, and columns with `loss` in their names. "
                f"This one has {some(mixes.columns, 10)}. Rename them, or pass the losses as a second table."
            )
        mixes, scores = mixes.loc[:, ~is_loss], mixes.loc[:, is_loss]
    else:
        mixes, scores = _match(mixes, _read_numbers(losses, "losses"))
    if unused := [name for name in scores if scores[name].isna().all()]:
        raise DataError(f"No run has a value for {some(unused)}. Fill in the column, or remove it.")
    if (failed := scores.isna().any(axis=1).to_numpy()).any():
        warn(f"Left out {failed.sum()} run(s) with an empty loss: {some(scores.index[failed])}")
    return _normalised(_without_settings(mixes[~failed])), scores[~failed]


def _without_settings(mixes: pd.DataFrame) -> pd.DataFrame:
    """Leave out a total, and constants such as a seed, unless the weights need them to make a whole."""

    def is_whole(table: pd.DataFrame) -> bool:
        return any(math.isclose(table.sum(axis=1).median(), whole, rel_tol=0.005) for whole in (1, 100))

    constant = (mixes.nunique(dropna=False) == 1) & mixes.any()
    extra = constant | np.array([bool(_SUMMARY.fullmatch(name)) for name in mixes.columns])
    weights = mixes.loc[:, ~extra]
    if not extra.any() or not weights.any(axis=None) or (is_whole(mixes) and not is_whole(weights)):
        return mixes
    warn(f"Left out {extra.sum()} column(s) that are a total or never change: {some(mixes.columns[extra])}")
    return weights


def read_weights(weights: TableLike) -> pd.DataFrame:
    return _normalised(_read_numbers(weights, "weights"))


def _read_numbers(source: TableLike, name: str) -> pd.DataFrame:
    """A row a run, indexed by the column that names the runs, if there is one."""
    table = read_table(source, name)
    if not any(table.header):
        raise DataError(f"{table.where}: found no header over rows of numbers. Name each column.")
    columns = range(len(table.header))
    ids = [column for column in columns if _RUN_ID.fullmatch(table.header[column].lower())]
    if not ids and (table.is_text(0) or _counts_up(table.numbers(0))):
        ids = [0]
    if texts := [table.header[column] for column in columns if column not in ids and table.is_text(column)]:
        warn(f"{table.where}: left out {len(texts)} column(s) of text: {some(texts)}")
    numbers = {table.header[c]: table.numbers(c) for c in columns if c not in ids and not table.is_text(c)}
    if not numbers:
        raise DataError(f"{table.where}: there is no column of numbers, only {some(table.header)}.")
    if not ids:
        return pd.DataFrame(numbers)
    # A column that someone named says more than the row numbers that pandas wrote beside it.
    named = [column for column in ids if not re.fullmatch(r"|unnamed: \d+", table.header[column].lower())]
    runs = pd.DataFrame(numbers, index=[_run_id(cell) for cell in table.cells((named or ids)[0])])
    while len(runs) > 1 and _SUMMARY.fullmatch(str(runs.index[-1])):
        warn(f"{table.places[len(runs) - 1]}: left out the row {runs.index[-1]!r}, which is not a run")
        runs = runs.iloc[:-1]
    return runs


def _counts_up(values: np.ndarray) -> bool:
    return len(values) > 3 and bool((np.diff(np.sort(values)) == 1).all())


def _run_id(cell: Any) -> Any:
    text = str(cell).strip()
    return int(whole[1]) if (whole := re.fullmatch(r"([0-9]{1,18})(\.0)?", text)) else text


def _match(weights: pd.DataFrame, losses: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    left, right = weights.index, losses.index
    unnamed = isinstance(left, pd.RangeIndex) or isinstance(right, pd.RangeIndex)
    if left.equals(right) or (unnamed and set(left) != set(right)):
        if len(left) != len(right):
            raise DataError(
                f"There are {len(left)} rows of weights but {len(right)} of losses. "
                "Give each run one row in both, or name the runs in a `run` column of both."
            )
        return weights, losses.set_axis(left)
    if twice := [*left[left.duplicated()], *right[right.duplicated()]]:
        raise DataError(f"More than one row is run {some(dict.fromkeys(twice))}. Give each run its own name.")
    both = left[left.isin(right)]
    if both.empty:
        raise DataError(
            f"The weights are of runs {some(left, 3)}, but the losses of {some(right, 3)}. Name them alike."
        )
    if alone := [*left[~left.isin(both)], *right[~right.isin(both)]]:
        warn(f"Left out {len(alone)} run(s) that have only weights or only losses: {some(alone)}")
    return weights.loc[both], losses.loc[both]


def _normalised(weights: pd.DataFrame) -> pd.DataFrame:
    if empty := int(weights.isna().sum().sum()):
        warn(f"Took {empty} empty weight(s) as 0")
    weights = weights.fillna(0)
    totals = weights.sum(axis=1)
    if (bad := (weights < 0).any(axis=1) | (totals == 0)).any():
        raise DataError(f"The weights of run {some(weights.index[bad])} are negative or all zero. Mend them.")
    if totals.max() > 1.1 * totals.min():  # more than rounding explains
        warn(
            f"The runs' weights sum to between {totals.min():.4g} and {totals.max():.4g}, and each was "
            f"scaled to 1. Check that every column is a source: {some(weights.columns, 20)}"
        )
    return weights.div(totals, axis=0)
