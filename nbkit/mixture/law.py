"""A mixing law: each loss as a function of the weights w, fitted to training runs.

    loss = c - b log(e + sum of t_i w_i^p) + u.w + v.sqrt(w)

The sum is how much of the mixture is of use to that loss: t_i says how well source i stands in for it, and
p < 1 gives diminishing returns. The u and v terms mend what that misses, and are held near 0 unless the runs
insist. `python -m benchmarks.mixing_law` cross-validates this form beside the usual ones.
"""

import numpy as np
import pandas as pd

from nbkit.errors import DataError, some, warn
from nbkit.mixture.optimise import Predictor
from nbkit.mixture.tables import read_runs
from nbkit.tables import TableLike

_FOLDS = 5
_LEAST_RUNS = 4
_RUNS_A_SOURCE = 3
_TRUSTED_RANKING = 0.5
_TINY = 1e-15  # stands in for a weight of 0 under a logarithm


class MixingLaw(Predictor):
    """Made by `fit_law`. `held_out` has each run's losses as predicted by a fit that did not see the run."""

    def __init__(self, weights: pd.DataFrame, losses: pd.DataFrame) -> None:
        self.sources, self.targets = list(weights.columns), list(losses.columns)
        self.weights, self.losses = weights, losses
        x, y = weights.to_numpy(), losses.to_numpy()
        self._prior, self._range = x.mean(axis=0), (x.min(axis=0), x.max(axis=0))
        self._fits = [_fit(x, column) for column in y.T]
        # Runs of one mixture share a fold, or a repeat with another seed would give the answer away.
        mixtures = np.unique(x, axis=0, return_inverse=True)[1].ravel()
        folds = np.random.default_rng(0).permutation(mixtures.max() + 1)[mixtures] % _FOLDS
        guesses = np.empty_like(y)
        for fold in np.unique(folds):
            out = folds == fold
            guesses[out] = np.transpose([_evaluate(_fit(x[~out], each[~out]), x[out]) for each in y.T])
        self.held_out = pd.DataFrame(guesses, losses.index, losses.columns)

    @property
    def scores(self) -> pd.DataFrame:
        """By target, and for a run's mean loss: the cross-validated Spearman correlation and RMS error."""
        guess, truth = (table.assign(mean=table.mean(axis=1)) for table in (self.held_out, self.losses))
        with np.errstate(invalid="ignore", divide="ignore"):  # a loss that never changes has no ranking
            spearman = guess.rank().corrwith(truth.rank())
        return pd.DataFrame({"spearman": spearman, "rmse": ((guess - truth) ** 2).mean() ** 0.5})

    def __repr__(self) -> str:
        return f"MixingLaw({len(self.weights)} runs, {len(self.sources)} sources, {len(self.targets)} losses)"

    def _losses(self, weights: np.ndarray) -> np.ndarray:
        return np.array([_evaluate(fit, weights[None])[0] for fit in self._fits])

    def _gradient(self, weights: np.ndarray, importance: np.ndarray) -> np.ndarray:
        x, gradient = np.maximum(weights, _TINY), np.zeros(len(weights))
        for fit, share in zip(self._fits, importance, strict=True):
            (_, b, p, e), t, u, v = _unpack(fit)
            gradient += share * (-b * p * t * x ** (p - 1) / (e + t @ x**p) + u + v / (2 * np.sqrt(x)))
        return gradient

    def _check_range(self, rows: np.ndarray) -> None:
        low, high = self._range
        margin = 0.1 * (high - low) + 0.005
        outside = (rows < low - margin) | (rows > high + margin)
        if outside.any():
            details = [
                f"{self.sources[i]} at {rows[outside[:, i], i][0]:.1%} (runs: {low[i]:.1%} to {high[i]:.1%})"
                for i in np.flatnonzero(outside.any(axis=0))
            ]
            which = "This mixture lies" if len(rows) == 1 else f"{outside.any(axis=1).sum()} mixture(s) lie"
            warn(f"{which} outside the runs that the law saw: {some(details, 3)}. Add runs near there.")


def fit_law(weights: TableLike, losses: TableLike | None = None) -> MixingLaw:
    """Fit to two DataFrames or CSV files with a row a run, or to one whose losses have `loss` in their names.

    A column such as `index` or `run` names the runs, and matches the rows of the two tables.
    """
    mixes, scores = read_runs(weights, losses)
    runs, sources = len(mixes.drop_duplicates()), mixes.shape[1]
    if runs < _LEAST_RUNS:
        raise DataError(f"Too few runs: a law needs {_LEAST_RUNS} or more different mixtures, not {runs}.")
    law = MixingLaw(mixes, scores)
    ranking = law.scores["spearman"].drop("mean")
    if runs < _RUNS_A_SOURCE * sources:
        warn(
            f"Too few runs to trust the law: {runs} mixtures of {sources} sources. "
            f"Aim for {_RUNS_A_SOURCE * sources} or more, and read its `scores`."
        )
    elif poor := list(ranking.index[ranking < _TRUSTED_RANKING]):
        warn(f"The law ranks unseen runs poorly for {len(poor)} loss(es): {some(poor)}. See its `scores`.")
    return law


def _unpack(fit: np.ndarray) -> tuple[tuple[float, ...], np.ndarray, np.ndarray, np.ndarray]:
    """(c, b, p, e), t, u, v. Those that must be positive are kept as logarithms."""
    log_t, u, v = fit[4:].reshape(3, -1)
    return (fit[0], fit[1], np.exp(fit[2]), np.exp(fit[3])), np.exp(log_t), u, v


def _evaluate(fit: np.ndarray, x: np.ndarray) -> np.ndarray:
    (c, b, p, e), t, u, v = _unpack(fit)
    return c - b * np.log(e + x**p @ t) + x @ u + np.sqrt(x) @ v


def _jacobian(fit: np.ndarray, x: np.ndarray) -> np.ndarray:
    (_, b, p, e), t, _, _ = _unpack(fit)
    terms = x**p * t
    useful = e + terms.sum(axis=1)
    by_p = p * (terms * np.log(np.maximum(x, _TINY))).sum(axis=1)
    inner = np.column_stack([by_p, np.full(len(x), e), terms]) * (-b / useful)[:, None]
    return np.column_stack([np.ones(len(x)), -np.log(useful), inner, x, np.sqrt(x)])


def _fit(x: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Start from the source that explains most alone, and stay near that start where the runs say little."""
    sources, spread = x.shape[1], losses.std() or 1.0
    y = (losses - losses.mean()) / spread
    starts = []
    for source in range(sources):
        start = np.concatenate([[0, 0, np.log(0.6), -5], np.full(sources, -4), np.zeros(2 * sources)])
        start[4 + source] = 0
        design = np.column_stack([np.ones(len(x)), -np.log(np.exp(-5) + x**0.6 @ _unpack(start)[1])])
        start[:2] = np.linalg.lstsq(design, y)[0]
        starts.append(start)
    start = min(starts, key=lambda each: np.square(_evaluate(each, x) - y).sum())
    stiffness = np.concatenate([[1e-3, 1e-2, 0.2, 0.1], np.full(sources, 0.05), np.full(2 * sources, 0.15)])
    fit, trust = start, np.ones(len(x))
    for _ in range(3):
        fit = _least_squares(fit, x, y, trust, start, stiffness)
        # A run that went astray counts for less in the next round.
        misses = np.abs(_evaluate(fit, x) - y)
        trust = (1 + (misses / (2 * np.median(misses) + 0.01)) ** 2) ** -0.25
    fit[:2] *= spread
    fit[4 + sources :] *= spread
    fit[0] += losses.mean()
    return fit


def _least_squares(
    fit: np.ndarray, x: np.ndarray, y: np.ndarray, trust: np.ndarray, start: np.ndarray, stiffness: np.ndarray
) -> np.ndarray:
    """Levenberg-Marquardt on the normal equations, which the stiffness keeps well conditioned."""

    def cost(point: np.ndarray) -> float:
        with np.errstate(all="ignore"):  # a wild step costs inf or NaN, and is refused
            misfit = np.square(trust * (_evaluate(point, x) - y)).sum()
        return misfit + np.square(stiffness * (point - start)).sum()

    damping, lowest = 0.01, cost(fit)
    for _ in range(60):
        jacobian = trust[:, None] * _jacobian(fit, x)
        slope = jacobian.T @ (trust * (_evaluate(fit, x) - y)) + stiffness**2 * (fit - start)
        point = fit - np.linalg.solve(jacobian.T @ jacobian + np.diag(stiffness**2 + damping), slope)
        if not (value := cost(point)) <= lowest:
            damping *= 5
            continue
        fit, lowest, damping, gain = point, value, damping / 4, lowest - value
        if gain <= 1e-4 * lowest:
            break
    return fit
