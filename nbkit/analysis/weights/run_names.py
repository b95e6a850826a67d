"""Which row of a table is which run, and pairing the rows of two tables."""

import re
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from nbkit.analysis.weights.run_columns import SUMMARY
from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.names import fold
from nbkit.formats.tables import Spreadsheet

_UNNAMED = re.compile(r"|unnamed: \d+")
_COUNTER = re.compile(r"#|no\.?|index|idx|number")
_KEY = re.compile(r"run|(run[ _-]?)?id")
_NAME = re.compile(r"((run|trial|experiment|mix|mixture|job)[ _-]?)?(index|idx|id|name|number)?")


def name_columns(sheet: Spreadsheet) -> list[int]:
    """The columns that name or number the runs, the most telling first."""
    header = list(map(fold, sheet.header))
    columns = [
        column
        for column, name in enumerate(header)
        if any(pattern.fullmatch(name) for pattern in (_UNNAMED, _COUNTER, _NAME))
        and not (name and _has_fractions(sheet, column))  # `id` and `no` are also languages
    ]
    if not columns and (sheet.is_text(0) or _counts_up(sheet.rough_numbers(0))):
        return [0]
    # A column that someone named says more than the row numbers that pandas wrote beside it.
    return sorted(columns, key=lambda column: bool(_UNNAMED.fullmatch(header[column])))


def run_names(sheet: Spreadsheet, column: int | None = None) -> pd.Index:
    """From `column`, or else the most telling one. A RangeIndex stands for runs that have no names."""
    columns = name_columns(sheet) if column is None else [column]
    if not columns:
        return pd.RangeIndex(len(sheet.rows))
    return pd.Index([_run_name(cell) for cell in sheet.cells(columns[0])])


def without_summaries(sheet: Spreadsheet) -> Spreadsheet:
    """Less its closing rows, such as a spreadsheet's Average."""
    names, count = run_names(sheet), len(sheet.rows)
    while count > 1 and SUMMARY.fullmatch(str(names[count - 1])):
        count -= 1
        warn(f"{sheet.places[count]}: left out the row {names[count]!r}, which is not a run")
    return sheet.take(range(count))


def pair_rows(weights: Spreadsheet, losses: Spreadsheet) -> tuple[pd.Index, Spreadsheet, Spreadsheet]:
    """The runs that are in both tables, and each table's rows for them."""
    left, right = _names_to_match(weights, losses)
    unnamed = isinstance(left, pd.RangeIndex) or isinstance(right, pd.RangeIndex)
    if left.equals(right) or (unnamed and set(left) != set(right)):
        if len(left) != len(right):
            raise DataError(
                f"There are {len(left)} rows of weights but {len(right)} of losses. "
                "Give each run one row in both, or name the runs in a `run` column of both."
            )
        return left, weights, losses
    for names, sheet in ((left, weights), (right, losses)):
        if names.has_duplicates:
            raise DataError(
                f"More than one row is run {some(names[names.duplicated()].unique())} in {sheet.where}. "
                "Give each run its own name. If the rows are of several model sizes or checkpoints, keep one."
            )
    both = left[left.isin(right)]
    if both.empty:
        raise DataError(
            f"The weights are of runs {some(left, 3)}, but the losses of {some(right, 3)}. Name them alike."
        )
    alone = [(names[~names.isin(both)], sheet) for names, sheet in ((left, weights), (right, losses))]
    told = [f"{some(names, 10)} (only in {sheet.where})" for names, sheet in alone if len(names)]
    if told:
        runs = counted(len(left) + len(right) - 2 * len(both), "run")
        warn(f"Left out {runs} with only weights or only losses: {'; '.join(told)}")
    return both, weights.take(left.get_indexer(both)), losses.take(right.get_indexer(both))


def _names_to_match(weights: Spreadsheet, losses: Spreadsheet) -> tuple[pd.Index, pd.Index]:
    """Names count for more than numbers, which each table may have given to its own rows afresh."""

    def shared(pair: tuple[int, int]) -> int:
        return len(set(run_names(weights, pair[0])) & set(run_names(losses, pair[1])))

    def merit(pair: tuple[int, int]) -> tuple[int, bool, int]:
        left, right = pair
        are_keys = all(_KEY.fullmatch(fold(name)) for name in (weights.header[left], losses.header[right]))
        return min(_standing(weights, left), _standing(losses, right)), are_keys, shared(pair)

    pairs = list(product(name_columns(weights), name_columns(losses)))
    for left, name in enumerate(weights.header):
        # Under any header, text that differs in every row and is in both tables names the runs.
        if name in losses.header and weights.is_text(left):
            pair = left, losses.header.index(name)
            if run_names(weights, left).is_unique and 2 * shared(pair) > len(weights.rows):
                pairs.append(pair)
    if not pairs:
        return run_names(weights), run_names(losses)
    left, right = max(pairs, key=merit)
    return run_names(weights, left), run_names(losses, right)


def _standing(sheet: Spreadsheet, column: int) -> int:
    """0 for pandas' row numbers or an empty column, 1 for other row numbers, and 2 for names."""
    name = fold(sheet.header[column])
    if sheet.is_text(column):
        return 2
    if _UNNAMED.fullmatch(name) or np.isnan(sheet.rough_numbers(column)).all():
        return 0
    return 1 if _COUNTER.fullmatch(name) else 2


def _has_fractions(sheet: Spreadsheet, column: int) -> bool:
    return not sheet.is_text(column) and bool((sheet.rough_numbers(column) % 1 > 0).any())


def _counts_up(values: np.ndarray) -> bool:
    return len(values) > 3 and bool((np.diff(np.sort(values)) == 1).all())


def _run_name(cell: Any) -> Any:
    text = str(cell).strip()
    whole = re.fullmatch(r"([0-9]{1,18})(\.0)?", text)
    return int(whole[1]) if whole else text
