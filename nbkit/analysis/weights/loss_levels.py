"""Finding runs whose losses lie at separate levels, as those of several model sizes do.

Mixtures move a loss as far as model sizes do, so the levels are looked for in what the weights leave
unexplained. A quick ridge regression stands in for the law.
"""

from typing import NamedTuple

import numpy as np

_LEAST_RUNS = 8
_MOST_LEVELS = 4
_APART = 6  # errors between neighbouring levels. Halving a bell curve puts 2.7 between its halves
_EXPLAINED = 0.5  # knowing the levels must leave at most this much of the error in the overall loss
_HELPED = 0.8  # and at most this much for a target, which is noisier
_LEAST_GAP = 0.03  # of a target's value
_MOST_TARGETS = 0.6
_PENALTIES = (1e-3, 1e-2, 1e-1, 1, 10, 1e3)


class _Fit(NamedTuple):
    groups: np.ndarray  # by run
    offsets: np.ndarray  # by group
    misses: np.ndarray  # of each run, when it and its repeats are left out of the fit
    mixtures: np.ndarray  # how many different ones each group has

    @property
    def error(self) -> float:
        return float(np.sqrt(np.mean(self.misses**2)))


class _Ridge:
    """Regression on the weights, with a free offset for each group of runs."""

    def __init__(self, x: np.ndarray) -> None:
        # Logarithms follow the cliff that a loss has where its source's weight nears zero.
        terms = np.hstack([x, np.sqrt(x), np.log(x + 1e-2) / 4, np.log(x + 1e-4) / 8])
        self._axes, self._lengths, _ = np.linalg.svd(terms - terms.mean(axis=0), full_matrices=False)
        self._mixtures = np.unique(x, axis=0, return_inverse=True)[1]

    def fit(self, y: np.ndarray, groups: np.ndarray | None = None) -> _Fit:
        groups = np.zeros(len(y), int) if groups is None else groups
        # Runs of one mixture with several seeds would vouch for each other, so they are left out together.
        _, firsts, repeats = np.unique(
            self._mixtures * _MOST_LEVELS + groups, return_index=True, return_inverse=True
        )
        counts, fits = np.bincount(repeats), []
        for penalty in _PENALTIES:
            offsets, residuals, leverage = self._solve(y, groups, penalty)
            common = (np.bincount(repeats, residuals) / counts)[repeats]
            misses = residuals - common + common / np.maximum(1 - counts[repeats] * leverage, 1e-9)
            fits.append(_Fit(groups, offsets, misses, np.bincount(groups[firsts])))
        return min(fits, key=lambda fit: fit.error)

    def _solve(self, y: np.ndarray, groups: np.ndarray, penalty: float) -> tuple[np.ndarray, ...]:
        axes, members = self._axes, np.eye(groups.max() + 1)[groups]
        shrunk = axes * self._lengths**2 / (self._lengths**2 + penalty)
        members_left, y_left = members - shrunk @ (axes.T @ members), y - shrunk @ (axes.T @ y)
        inverse = np.linalg.inv(members.T @ members_left)
        offsets = inverse @ members.T @ y_left
        leverage = (shrunk * axes).sum(axis=1) + (members_left @ inverse * members_left).sum(axis=1)
        return offsets, y_left - members_left @ offsets, leverage


def separate_levels(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Each run's level, from weights [runs, sources] and targets [runs, targets]. None if there is one."""
    # A target with few values, such as an accuracy on four questions, has levels of its own.
    y = y[:, [len(np.unique(target)) > _MOST_LEVELS for target in y.T]]
    if len(y) < _LEAST_RUNS or not y.size:
        return None
    ridge, scaled = _Ridge(x), y / y.std(axis=0)
    pooled = [ridge.fit(target) for target in scaled.T]
    # A larger model lowers losses and raises accuracies. The misses show which targets go together.
    signs = np.sign(np.linalg.svd([fit.misses for fit in pooled], full_matrices=False).U[:, 0])
    overall = scaled @ signs / len(signs)
    as_one = ridge.fit(overall)
    for count in range(2, _MOST_LEVELS + 1):
        tries = [_k_means(ridge, overall, start, count) for start in (as_one.misses, overall)]
        split = min(tries, key=lambda fit: fit.error)
        if not _stand_apart(split, as_one):
            continue
        # A model's size moves nearly every target. A source's cliff moves few, and follows its weight.
        moved = [
            _moves(ridge.fit(each, split.groups), fit) for each, fit in zip(scaled.T, pooled, strict=True)
        ]
        if np.mean(moved) > _MOST_TARGETS and (len(moved) > 2 or not _follow_one_weight(x, split.groups)):
            return split.groups
    return None


def _k_means(ridge: _Ridge, y: np.ndarray, heights: np.ndarray, count: int) -> _Fit:
    """Move each run to the nearest offset and fit again, from offsets that span the runs' `heights`."""
    offsets = np.linspace(np.sort(heights)[1], np.sort(heights)[-2], count)
    for _ in range(5):
        nearest = np.abs(heights[:, None] - offsets).argmin(axis=1)
        fit = ridge.fit(y, np.unique(nearest, return_inverse=True)[1])
        offsets, heights = fit.offsets, fit.offsets[fit.groups] + fit.misses
    return fit


def _stand_apart(split: _Fit, as_one: _Fit) -> bool:
    sizes = split.mixtures
    if len(sizes) < 2 or sizes.min() < 2:  # one run alone is an outlier, which the law's fit withstands
        return False
    luck = 1 + (2.5 * (len(sizes) + 2) / sizes.sum()) ** 2  # among few runs, some split looks good by chance
    error = luck * split.error
    return np.diff(np.sort(split.offsets)).min() > _APART * error and error < _EXPLAINED * as_one.error


def _moves(split: _Fit, as_one: _Fit) -> bool:
    return split.error < _HELPED * as_one.error and np.ptp(split.offsets) > _LEAST_GAP * abs(
        as_one.offsets[0]
    )


def _follow_one_weight(x: np.ndarray, groups: np.ndarray) -> bool:
    """Whether a group is just the runs with most, or with least, of some source."""
    for group in np.unique(groups):
        own, others = x[groups == group], x[groups != group]
        if (own.max(axis=0) < others.min(axis=0)).any() or (own.min(axis=0) > others.max(axis=0)).any():
            return True
    return False
