"""Telling a run table's weights from the settings and timings beside them: weights sum to a whole."""

import numpy as np
import pandas as pd
from scipy.optimize import lsq_linear

from nbkit.analysis.weights import run_columns

_WHOLES = (1, 100)
_ROUNDING = 0.02  # how far from their whole a typical run's weights may sum
_NEGLIGIBLE = 1e-4  # of a run's tokens: a column that never reaches this counts something else
_EXACT = 1e-9


def source_columns(table: pd.DataFrame) -> list[str]:
    """The columns that sum to 1 or to 100. If none do, all that may be counts of tokens."""
    filled = [name for name in table if table[name].notna().any() and not run_columns.SUMMARY.fullmatch(name)]
    numbers = table[filled].fillna(0)
    # A name decides only where the sums cannot: rounding hides a learning rate, and counts need no whole.
    is_setting = np.array([run_columns.is_setting(name) for name in filled], bool)
    is_fixed = ((numbers.nunique() == 1) & numbers.any()).to_numpy(bool)
    likely = numbers.loc[:, ~is_setting & ~is_fixed]
    if not likely.any(axis=None):
        return filled
    for whole in _WHOLES:
        chosen = _parts_of_one(numbers.to_numpy(float) / whole, is_fixed, is_setting)
        if chosen.any():
            return list(numbers.columns[chosen])
    is_negligible = likely.any() & (likely.abs().max() < _NEGLIGIBLE * likely.sum(axis=1).median())
    return list(likely.columns[~is_negligible])


def sum_to_a_whole(table: pd.DataFrame) -> bool:
    numbers, every = table.fillna(0).to_numpy(float), np.ones(table.shape[1], bool)
    return any(_miss(numbers / whole, every) <= _ROUNDING for whole in _WHOLES)


def _parts_of_one(shares: np.ndarray, is_fixed: np.ndarray, is_setting: np.ndarray) -> np.ndarray:
    """Which columns sum to 1. None is chosen if no two do."""
    typical = np.median(shares, axis=0)
    possible = (typical >= 0) & (typical <= 1) & ~(is_fixed & (typical == 1))
    varying = possible & ~is_fixed
    nothing = np.zeros_like(possible)
    if varying.sum() < 2:
        return nothing
    # Least squares points at the answer, unless the runs are too few. Then all columns are a better start.
    fitted = nothing.copy()
    fitted[varying] = lsq_linear(shares[:, varying], np.ones(len(shares)), (0, 1), "bvls").x > 0.5
    starts = (varying & ~is_setting, fitted)
    best = min((_improved(shares, start, possible) for start in starts), key=lambda each: _miss(shares, each))
    if shares[:, best & varying].any(axis=0).sum() < 2 or _miss(shares, best) > _ROUNDING:
        return nothing
    # A column that makes no clear difference is a small source, unless it is named or fixed as settings are.
    chosen = best.copy()
    for column, alone in zip(np.flatnonzero(possible), np.eye(len(best), dtype=bool)[possible], strict=True):
        with_it, without_it = _miss(shares, best | alone), _miss(shares, best & ~alone)
        if is_setting[column]:
            chosen[column] = 2 * with_it < without_it
        elif not is_fixed[column]:
            chosen[column] = with_it < 2 * without_it
    return chosen


def _improved(shares: np.ndarray, chosen: np.ndarray, possible: np.ndarray) -> np.ndarray:
    """Add or remove one column at a time, while that brings the sums nearer to 1."""
    flips = np.eye(len(chosen), dtype=bool)[possible]
    while True:
        nearest = min(chosen ^ flips, key=lambda each: _miss(shares, each))
        if _miss(shares, nearest) >= _miss(shares, chosen):
            return chosen
        chosen = nearest


def _miss(shares: np.ndarray, chosen: np.ndarray) -> float:
    """The mean distance of the sums from 1. The worst tenth of the runs may have typos, and do not count."""
    misses = np.sort(np.abs(shares @ chosen - 1))
    return max(float(misses[: len(misses) - len(misses) // 10].mean()), _EXACT)
