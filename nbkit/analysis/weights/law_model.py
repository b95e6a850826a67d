"""A fitted law's estimates, with error bars as wide as its misses on runs that it had not seen."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from nbkit.analysis.weights.law_form import Posterior, spreads
from nbkit.analysis.weights.predictor import LEVEL, Change, LossModel
from nbkit.core.errors import some, warn

_FOLDS = 5
# Misses follow Student's t, since some runs go astray. With 4 degrees of freedom its mean size is 1.
_DEGREES = 4
_CAUTION = 2  # deviations that a search adds to the estimate
_BORROWED_RUNS = 3  # what the other targets' misses count for, beside a target's own
_UNLIKE_SIZES = 10


class LawModel(LossModel):
    """What `fit` makes of runs with weights `x` [runs, sources] and losses `y` [runs, targets].

    `seen` has the weights of every run that is evidence, which for a calibrated law includes the small ones.
    """

    has_intervals = True

    def __init__(
        self,
        fit: Callable[[np.ndarray, np.ndarray], Posterior],
        x: np.ndarray,
        y: np.ndarray,
        signs: np.ndarray,
        seen: np.ndarray,
    ) -> None:
        self.signs, self.seen, self.prior = signs, seen, seen.mean(axis=0)
        self.spreads, self._sizes = spreads(y), np.abs(y).mean(axis=0)
        self.held_out, deviations = _cross_validate(fit, x, y)
        misses = (y - self.held_out) / deviations
        widening = _widening(misses) ** 2
        found = fit(x, y)
        self.posterior = replace(
            found, covariance=found.covariance * widening[:, None, None], noise=found.noise * widening
        )
        self._correlation = _correlation(misses)

    def losses(self, rows: np.ndarray) -> np.ndarray:
        return self.posterior.estimate(self.posterior.terms(rows))

    def margins(self, rows: np.ndarray, level: float) -> np.ndarray:
        """[n, targets]: how far from `losses` a run lands, at most, with probability `level`."""
        posterior = self.posterior
        return _quantile(level) * np.sqrt(posterior.doubt(posterior.terms(rows)) + posterior.noise)

    def change(self, rows: np.ndarray, start: np.ndarray, importance: np.ndarray) -> Change:
        posterior = self.posterior
        terms = posterior.terms(rows) - posterior.terms(start[None])  # doubt that the two share cancels
        changes = posterior.estimate(terms)
        deviations = np.sqrt(posterior.doubt(terms) + 2 * posterior.noise)
        return Change(
            np.column_stack([changes, changes @ importance]),
            _quantile(LEVEL) * np.column_stack([deviations, self._overall(deviations, importance)]),
        )

    def objective(self, weights: np.ndarray, importance: np.ndarray) -> float:
        return self.cautious(weights[None], importance)[0]

    def gradient(self, weights: np.ndarray, importance: np.ndarray) -> np.ndarray:
        steps = 1e-6 * weights + 1e-10  # in proportion, since a loss is steep near a weight of 0
        values = self.cautious(np.vstack([weights, weights + np.diag(steps)]), importance)
        return (values[1:] - values[0]) / steps

    def cautious(self, rows: np.ndarray, importance: np.ndarray, caution: float = _CAUTION) -> np.ndarray:
        """[n]: the estimates summed by importance, plus `caution` deviations of that sum."""
        terms = self.posterior.terms(rows)
        deviation = self._overall(np.sqrt(self.posterior.doubt(terms)), importance)
        return self.posterior.estimate(terms) @ importance + caution * deviation

    def support(self) -> tuple[np.ndarray, np.ndarray]:
        return self.seen.min(axis=0), self.seen.max(axis=0)

    def unlike_units(self, chosen: np.ndarray) -> np.ndarray | None:
        sizes = self._sizes[chosen]
        both_ways = len(set(self.signs[chosen])) > 1
        return self.spreads if both_ways or sizes.max() > _UNLIKE_SIZES * sizes.min() else None

    def check_range(self, rows: np.ndarray, sources: Sequence[str]) -> None:
        low, high = self.support()
        margin = 0.1 * (high - low) + 0.005
        outside = (rows < low - margin) | (rows > high + margin)
        if not outside.any():
            return
        details = []
        for i in np.flatnonzero(outside.any(axis=0)).tolist():
            example = rows[outside[:, i], i][0]
            details.append(f"{sources[i]} at {example:.1%} (runs: {low[i]:.1%} to {high[i]:.1%})")
        which = (
            "This mixture lies"
            if len(rows) == 1
            else f"Of these mixtures, {outside.any(axis=1).sum()} would lie"
        )
        warn(f"{which} outside the runs that the law saw: {some(details, 3)}. Add runs near there.")

    def _overall(self, deviations: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """The deviation of a sum of targets, whose errors go together as their misses did."""
        parts = deviations * importance
        return np.sqrt((parts @ self._correlation * parts).sum(axis=1))


def _cross_validate(
    fit: Callable[[np.ndarray, np.ndarray], Posterior], x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each run's losses from a fit to the other folds, and the deviations which that fit claimed."""
    # Runs of one mixture share a fold, or a repeat with another seed would give the answer away.
    mixtures, mixture_of_run = np.unique(x, axis=0, return_inverse=True)
    fold_of_mixture = np.random.default_rng(0).permutation(len(mixtures)) % _FOLDS
    folds = fold_of_mixture[mixture_of_run.ravel()]
    guesses, deviations = np.empty(y.shape), np.empty(y.shape)
    for fold in np.unique(folds):
        unseen = folds == fold
        posterior = fit(x[~unseen], y[~unseen])
        terms = posterior.terms(x[unseen])
        guesses[unseen] = posterior.estimate(terms)
        deviations[unseen] = np.sqrt(posterior.doubt(terms) + posterior.noise)
    return guesses, deviations


def _widening(misses: np.ndarray) -> np.ndarray:
    """By target: how many times larger the misses were than claimed. Few runs lean on the other targets."""
    own = np.abs(misses).mean(axis=0) + 1e-9
    borrowed = _BORROWED_RUNS / (_BORROWED_RUNS + len(misses))
    return own ** (1 - borrowed) * np.median(own) ** borrowed


def _correlation(misses: np.ndarray) -> np.ndarray:
    """Between the targets' misses. With few runs, it is drawn towards none."""
    scaled = misses / (np.sqrt(np.square(misses).mean(axis=0)) + 1e-12)
    correlation = scaled.T @ scaled / (len(misses) + _BORROWED_RUNS)
    np.fill_diagonal(correlation, 1)
    return correlation


def _quantile(level: float) -> float:
    return stdtrit(_DEGREES, (1 + level) / 2)
