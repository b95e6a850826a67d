"""Which runs would most reduce a law's doubt about where the optimum is."""

import numpy as np

from nbkit.analysis.weights.law_model import LawModel
from nbkit.analysis.weights.predictor import allowed

_CANDIDATES = 600
_CONTENDERS = 60
_APART = 0.05  # of the free weight, which must move for two runs to count as different


def next_runs(
    model: LawModel, importance: np.ndarray, best: np.ndarray, caps: np.ndarray, fixed: np.ndarray, n: int
) -> np.ndarray:
    """[n, sources]. Each run is the one that tells most about the contenders, given the runs before it.

    The contenders are the mixtures that would beat `best` by most if the law's doubt fell their way.
    """
    candidates = _around(best, model.prior, caps, fixed, _CANDIDATES + 10 * n)
    contenders = candidates[np.argsort(model.cautious(candidates, importance, caution=-2))[:_CONTENDERS]]
    posterior, counted = model.posterior.of(np.flatnonzero(importance).tolist()), importance[importance != 0]
    terms = posterior.terms(candidates)
    rivalry = posterior.terms(contenders) - posterior.terms(best[None])
    covariance = posterior.covariance
    apart = _APART * (1 - np.nansum(fixed))
    distance = np.full(len(candidates), np.inf)  # to the nearest run that is chosen
    chosen = []
    for _ in range(n):
        if distance.max() < 1e-6:
            raise ValueError(f"The locks and caps leave fewer than {n} different mixtures. Loosen them.")
        while distance.max() < apart:
            apart /= 2
        moves = terms @ covariance  # how a run at each candidate would move the coefficients
        variance = (moves * terms).sum(axis=2) + posterior.noise[:, None]
        told = counted**2 @ (np.square(moves @ rivalry.mT).sum(axis=2) / variance)
        pick = np.argmax(np.where(distance >= apart, told, -1))
        move = moves[:, pick]
        covariance = covariance - move[:, :, None] * move[:, None, :] / variance[:, pick, None, None]
        distance = np.minimum(distance, np.abs(candidates - candidates[pick]).sum(axis=1) / 2)
        chosen.append(pick)
    return candidates[chosen]


def _around(best: np.ndarray, usual: np.ndarray, caps: np.ndarray, fixed: np.ndarray, n: int) -> np.ndarray:
    """Allowed mixtures, from very near `best` to several times its weights. One at 0 gets a chance too."""
    centre = 0.9 * best + 0.1 * usual + 1e-6
    reach = np.geomspace(0.1, 1.2, n)[:, None]
    shares = centre * np.exp(reach * np.random.default_rng(0).normal(size=(n, len(best))))
    return np.array([allowed(row, caps, fixed) for row in shares])
