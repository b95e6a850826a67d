"""A law moved to the scale of a few runs of a larger model.

A few runs cannot say much of one target, so the work is in two steps. First, all the targets' laws are bent
alike: in slope, in how fast returns diminish, in the cliff near a weight of 0, and in how well other sources
stand in. Then each target strays from its bent law along that law's terms, by a Gaussian update. The bends,
and the sizes of the strays, are those that make the larger runs likeliest.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from nbkit.analysis.weights.law_form import Posterior, by_term, spreads

_MOST_RUNS = 32  # that choose the bends and the sizes. The cost grows with their cube
_BENDS, _SIZES = 5, 5
_FREE_OFFSET = 100  # spreads
_BORROWED_RUNS = 3  # what the other targets' slopes count for, beside a target's own


def calibrated(small: Posterior, seen: np.ndarray, x: np.ndarray, y: np.ndarray) -> Posterior:
    """`small`, which was fitted at the weights `seen`, updated by larger runs with weights x and losses y."""
    small_spread = spreads(small.estimate(small.terms(seen)))
    ratios = _ratios(small.estimate(small.terms(x)) / small_spread, y / small_spread)
    scaled, spread = small.scaled(ratios), ratios * small_spread
    few = np.random.default_rng(0).permutation(len(x))[:_MOST_RUNS]

    def surprise(numbers: np.ndarray) -> float:
        """Twice the negative log posterior. Each number is a standard normal beforehand."""
        _, misses, kernel = _compare(_prior(scaled, spread, numbers), x[few], y[few])
        misses -= misses.mean(axis=1, keepdims=True)  # the offset is free
        misfit = np.vdot(misses, np.linalg.solve(kernel, misses[..., None]))
        return misfit + np.linalg.slogdet(kernel).logabsdet.sum() + numbers @ numbers

    count = _BENDS + _SIZES
    found = minimize(surprise, np.zeros(count), bounds=[(-4, 4)] * count, options={"eps": 1e-4, "ftol": 1e-4})
    return _updated(_prior(scaled, spread, found.x), x, y)


def _ratios(guesses: np.ndarray, y: np.ndarray) -> np.ndarray:
    """By target: about how many times farther the larger runs' losses move than the small law's `guesses`."""
    small, large = guesses.std(axis=0), y.std(axis=0)
    usual = np.median(large) / np.median(small) if min(np.median(small), np.median(large)) > 1e-9 else 1.0
    borrowed = _BORROWED_RUNS / len(y)
    return np.sqrt((large**2 + borrowed * usual**2) / (small**2 + borrowed))


def _prior(law: Posterior, spread: np.ndarray, numbers: np.ndarray) -> Posterior:
    """What to expect of the larger model, given the `numbers` that the targets share."""
    slope, mending, returns, cliff, transfer = numbers[:_BENDS]
    in_slope, in_shape, in_transfer, in_mending, in_noise = np.exp(0.75 * numbers[_BENDS:])
    sources = law.sources

    fits = law.fits + by_term(sources, p=0.4 * returns, e=cliff)
    log_t = by_term(sources, t=1) > 0
    # The source that stands in best for a target stays, and the others move against it.
    usefulness = np.exp(fits[:, log_t] - fits[:, log_t].max(axis=1, keepdims=True))
    fits[:, log_t] += transfer * (1 - usefulness)
    kept = 1 + 0.5 * mending  # what mends a small model's law may not carry over
    bent = law.coefficients * by_term(sources, b=1, p=1, e=1, t=1, u=kept, v=kept) * np.exp(0.4 * slope)

    along_law = 0.4 * in_slope * bent
    strays = by_term(sources, p=0.25 * in_shape, e=in_shape, t=0.5 * in_transfer)
    strays = strays + np.outer(
        spread, by_term(sources, c=_FREE_OFFSET, u=0.3 * in_mending, v=0.3 * in_mending)
    )
    covariance = law.covariance + along_law[:, :, None] * along_law[:, None, :]
    covariance += strays[:, :, None] ** 2 * np.eye(strays.shape[1])
    return Posterior(fits, bent, covariance, in_noise**2 * (law.noise + (0.1 * spread) ** 2))


def _compare(prior: Posterior, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By target: the runs' terms, how far `prior` misses them, and the covariance of those misses."""
    terms = prior.terms(x)
    kernel = terms @ prior.covariance @ terms.mT + prior.noise[:, None, None] * np.eye(len(x))
    return terms, (y - prior.estimate(terms)).T, kernel


def _updated(prior: Posterior, x: np.ndarray, y: np.ndarray) -> Posterior:
    terms, misses, kernel = _compare(prior, x, y)
    offsets = misses.mean(axis=1, keepdims=True)
    with_runs = terms @ prior.covariance
    gain = np.linalg.solve(kernel, with_runs)
    moves = np.einsum("tnk,tn->tk", gain, misses - offsets) + offsets * by_term(prior.sources, c=1)
    return replace(
        prior, coefficients=prior.coefficients + moves, covariance=prior.covariance - gain.mT @ with_runs
    )
