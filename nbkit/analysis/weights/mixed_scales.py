"""Noticing that a table holds runs of several model sizes or lengths, which one law cannot fit."""

import re

import numpy as np
import pandas as pd

from nbkit.analysis.weights.loss_levels import separate_levels
from nbkit.analysis.weights.run_columns import is_scale
from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.quantities import format_count, parse_number

_SIZE_IN_TEXT = re.compile(r"(?<![a-z\d.])\d+(?:[.p]\d+)?[kmbt](?![a-z\d])", re.I)
_SAME_SCALE = 1.25  # a ratio: runs stop a few steps apart, and sizes are counted in more than one way
_REMEDY = (
    "One law for all of them takes the gap between them for an effect of the weights. "
    "Filter the table to one size. To use larger runs too, fit the law to the smallest and pass "
    "those of one larger size to its `calibrate`."
)


def check_one_scale(weights: pd.DataFrame, losses: pd.DataFrame, labels: pd.DataFrame) -> None:
    """Warn if the runs are of several scales. `labels` are the table's other columns, as text."""
    evidence = _told_by_a_column(labels) or _told_by_the_losses(weights, losses, labels)
    if evidence:
        warn(f"The runs seem to be of several model sizes or token budgets: {evidence}. {_REMEDY}")


def _told_by_a_column(labels: pd.DataFrame) -> str | None:
    for name in sorted(labels, key=lambda name: not is_scale(name)):
        scales = _scales(name, labels[name][labels[name] != ""])
        if scales.nunique() > 1:
            return _tally(name, scales)
    return None


def _scales(name: str, cells: pd.Series) -> pd.Series:
    """Each run's scale as far as this column tells it, or nothing if it tells of something else."""
    nothing = cells[:0]
    if is_scale(name):
        try:
            sizes = cells.map(lambda cell: parse_number(cell, name, decimal="."))
        except DataError:
            pass
        else:
            # Models may be numbered 1, 2, 3, as runs are.
            if name.lower().startswith("model") and sizes.is_unique and sizes.max() <= 2 * len(sizes):
                return nothing
            return sizes.map(format_count) if sizes.max() > _SAME_SCALE * sizes.min() else nothing
    sizes = cells.map(lambda cell: " ".join(_SIZE_IN_TEXT.findall(cell)).upper())
    is_phrase = cells.str.contains(r"[a-zA-Z].*[a-zA-Z]|[-_ ]\d")  # and not a bare number, such as 90K
    if (sizes != "").all() and is_phrase.all() and _are_groups(sizes):
        return sizes
    return cells if is_scale(name) and _are_groups(cells) else nothing


def _are_groups(values: pd.Series) -> bool:
    """Whether the values sort the runs into a few kinds, and do not just name each."""
    return 2 * values.nunique() <= len(values)


def _tally(name: str, values: pd.Series) -> str:
    kinds = [
        f"{value or 'nothing'} ({counted(count, 'run')})" for value, count in values.value_counts().items()
    ]
    return f"{f'the column {name!r}' if name else 'the index'} has {some(kinds)}"


def _told_by_the_losses(weights: pd.DataFrame, losses: pd.DataFrame, labels: pd.DataFrame) -> str | None:
    groups = separate_levels(weights.to_numpy(float), losses.to_numpy(float))
    if groups is None:
        return None
    for name, cells in labels.items():
        if cells.nunique() > 1 and (cells.groupby(groups).nunique() == 1).all():
            return f"{_tally(name, cells)}, and the losses differ with it more than the weights explain"
    # Tables that were stacked use each name once for each size.
    names = (
        losses.index if losses.index.is_unique else pd.Index([f"row {row + 1}" for row in range(len(losses))])
    )
    members = [names[groups == group] for group in np.unique(groups)]
    told = "; ".join(f"{counted(len(runs), 'run')} ({some(runs, 3)})" for runs in members)
    return f"their losses lie at {len(members)} separate levels that the weights do not explain, with {told}"
