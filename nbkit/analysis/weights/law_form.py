"""The form of the mixing law, and its fit to runs: each loss as a function of the weights w.

    loss = c - b log(e + sum of t_i w_i^p) + u.w + v.sqrt(w)

The sum is how much of the mixture is of use to that loss: t_i says how well source i stands in for it, and
p < 1 gives diminishing returns. The u and v terms mend what that misses, and are held near 0 unless the runs
insist. `python -m benchmarks.mixing_law` cross-validates this form beside the usual ones.

Near its fit, the law is linear in its derivatives by each parameter, which are called its terms here. A
Gaussian over their coefficients then says what the runs leave in doubt, and lets a few runs of a larger model
correct the law. The error bars are that Gaussian's, widened to fit the misses in cross-validation.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

BORROWED_RUNS = 3  # what the other targets' misses or slopes count for, beside a target's own
_TINY = 1e-15  # stands in for a weight of 0 under a logarithm
_LINEAR = dict.fromkeys("cbuv", 1)  # the parameters that the law is linear in
_MOST_LARGER_RUNS = 32  # that choose the bends and the sizes of a calibration. Its cost is cubic
_BENDS, _SIZES = 5, 5
_FREE_OFFSET = 100  # spreads


@dataclass
class Posterior:
    """What is believed of each target's law. The first axis of each array is the target."""

    fits: np.ndarray  # the parameters at which the terms are taken
    coefficients: np.ndarray
    covariance: np.ndarray  # of the coefficients
    noise: np.ndarray  # the variance of a run about its law

    @property
    def sources(self) -> int:
        return (self.fits.shape[1] - 4) // 3

    def terms(self, rows: np.ndarray) -> np.ndarray:
        """Weights [n, sources] to [targets, n, terms]."""
        return np.stack([_jacobian(fit, rows) for fit in self.fits])

    def estimate(self, terms: np.ndarray) -> np.ndarray:
        """[n, targets]."""
        return np.einsum("tnk,tk->nt", terms, self.coefficients)

    def doubt(self, terms: np.ndarray) -> np.ndarray:
        """The variance of `estimate`."""
        # One row is a slider on the move. BLAS would leave its threads spinning on the browser's cores.
        is_one_row = terms.shape[1] == 1
        product = np.einsum("tnk,tkj->tnj", terms, self.covariance) if is_one_row else terms @ self.covariance
        return np.maximum(np.einsum("tnk,tnk->nt", product, terms), 0)

    def of(self, targets: np.ndarray) -> "Posterior":
        return Posterior(
            self.fits[targets], self.coefficients[targets], self.covariance[targets], self.noise[targets]
        )

    def scaled(self, factors: np.ndarray) -> "Posterior":
        """The same beliefs, of each loss times its factor. The terms of p, e and t carry theirs in b."""
        units = np.where(_by_term(self.sources, **_LINEAR), factors[:, None], 1)
        covariance = self.covariance * units[:, :, None] * units[:, None, :]
        return Posterior(self.fits * units, self.coefficients * units, covariance, self.noise * factors**2)


def fit_posterior(x: np.ndarray, y: np.ndarray) -> Posterior:
    """From weights [runs, sources] and losses [runs, targets]. Cross-validation must scale its variances."""
    standard = (y - y.mean(axis=0)) / spreads(y)
    fits, covariance = map(np.array, zip(*(_fit(x, column) for column in standard.T), strict=True))
    fits[:, 0] += y.mean(axis=0) / spreads(y)
    coefficients = fits * _by_term(x.shape[1], **_LINEAR)
    return Posterior(fits, coefficients, covariance, np.ones(len(fits))).scaled(spreads(y))


def _by_term(sources: int, **values: float) -> np.ndarray:
    """A number for each term, from one for each kind of term. A kind that is left out gets 0."""
    counts = dict.fromkeys("cbpe", 1) | dict.fromkeys("tuv", sources)
    return np.repeat([float(values.get(kind, 0)) for kind in counts], list(counts.values()))


def spreads(y: np.ndarray) -> np.ndarray:
    """Each target's standard deviation over the runs, or 1 for a target that changes only by rounding."""
    return np.where(y.std(axis=0) > 1e-12 * np.abs(y).max(axis=0), y.std(axis=0), 1.0)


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


def _fit(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For losses with a spread of 1: the parameters, and their covariance if a run's noise were 1 too.

    It starts from the source that explains most alone, and stays near that start where the runs say little.
    """
    sources = x.shape[1]
    starts = [_start_from(source, x, y) for source in range(sources)]
    start = min(starts, key=lambda each: np.square(_evaluate(each, x) - y).sum())
    stiffness = _by_term(sources, c=1e-3, b=1e-2, p=0.2, e=0.1, t=0.05, u=0.15, v=0.15)
    fit, trust = start, np.ones(len(x))
    for _ in range(3):
        fit = _least_squares(fit, x, y, trust, start, stiffness)
        # A run that went astray counts for less in the next round.
        misses = np.abs(_evaluate(fit, x) - y)
        trust = (1 + (misses / (2 * np.median(misses) + 0.01)) ** 2) ** -0.25
    terms = _jacobian(fit, x) * trust[:, None]
    return fit, np.linalg.inv(terms.T @ terms + np.diag(stiffness**2))


def _start_from(source: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A fit in which one source does nearly all the work. Only c and b are fitted, by a straight line."""
    sources, p, log_e = x.shape[1], 0.6, -5
    log_t = np.full(sources, -4.0)
    log_t[source] = 0
    useful = np.exp(log_e) + x**p @ np.exp(log_t)
    design = np.column_stack([np.ones(len(x)), -np.log(useful)])
    c, b = np.linalg.lstsq(design, y)[0]
    return np.concatenate([[c, b, np.log(p), log_e], log_t, np.zeros(2 * sources)])


def _least_squares(
    fit: np.ndarray, x: np.ndarray, y: np.ndarray, trust: np.ndarray, start: np.ndarray, stiffness: np.ndarray
) -> np.ndarray:
    """Gauss-Newton in a trust region. The stiffness keeps the normal equations well conditioned.

    scipy's `least_squares` gives the same fits, but takes four times as long at 100 sources.
    """

    def misfit(point: np.ndarray) -> tuple[float, np.ndarray]:
        misses, strays = trust * (_evaluate(point, x) - y), stiffness * (point - start)
        slope = (trust * misses) @ _jacobian(point, x) + stiffness * strays
        return (misses @ misses + strays @ strays) / 2, slope

    def curvature(point: np.ndarray) -> np.ndarray:
        jacobian = trust[:, None] * _jacobian(point, x)
        return jacobian.T @ jacobian + np.diag(stiffness**2)

    options = {"gtol": 0.01, "maxiter": 60, "initial_trust_radius": 4, "max_trust_radius": 8}
    return minimize(misfit, fit, method="dogleg", jac=True, hess=curvature, options=options).x


def calibrated(small: Posterior, seen: np.ndarray, x: np.ndarray, y: np.ndarray) -> Posterior:
    """`small`, which was fitted at the weights `seen`, updated by larger runs with weights x and losses y.

    A few runs cannot say much of one target, so the work is in two steps. First, all the targets' laws are
    bent alike: in slope, in how fast returns diminish, in the cliff near a weight of 0, and in how well other
    sources stand in. Then each target strays from its bent law along that law's terms, by a Gaussian update.
    The bends, and the sizes of the strays, are those that make the larger runs likeliest.
    """
    small_spread = spreads(small.estimate(small.terms(seen)))
    ratios = _ratios(small.estimate(small.terms(x)) / small_spread, y / small_spread)
    scaled, spread = small.scaled(ratios), ratios * small_spread
    few = np.random.default_rng(0).permutation(len(x))[:_MOST_LARGER_RUNS]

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
    borrowed = BORROWED_RUNS / len(y)
    return np.sqrt((large**2 + borrowed * usual**2) / (small**2 + borrowed))


def _prior(law: Posterior, spread: np.ndarray, numbers: np.ndarray) -> Posterior:
    """What to expect of the larger model, given the `numbers` that the targets share."""
    slope, mending, returns, cliff, transfer = numbers[:_BENDS]
    in_slope, in_shape, in_transfer, in_mending, in_noise = np.exp(0.75 * numbers[_BENDS:])
    sources = law.sources

    fits = law.fits + _by_term(sources, p=0.4 * returns, e=cliff)
    log_t = _by_term(sources, t=1) > 0
    # The source that stands in best for a target stays, and the others move against it.
    usefulness = np.exp(fits[:, log_t] - fits[:, log_t].max(axis=1, keepdims=True))
    fits[:, log_t] += transfer * (1 - usefulness)
    kept = 1 + 0.5 * mending  # what mends a small model's law may not carry over
    bent = law.coefficients * _by_term(sources, b=1, p=1, e=1, t=1, u=kept, v=kept) * np.exp(0.4 * slope)

    along_law = 0.4 * in_slope * bent
    strays = _by_term(sources, p=0.25 * in_shape, e=in_shape, t=0.5 * in_transfer)
    strays = strays + np.outer(
        spread, _by_term(sources, c=_FREE_OFFSET, u=0.3 * in_mending, v=0.3 * in_mending)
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
    moves = np.einsum("tnk,tn->tk", gain, misses - offsets) + offsets * _by_term(prior.sources, c=1)
    return replace(
        prior, coefficients=prior.coefficients + moves, covariance=prior.covariance - gain.mT @ with_runs
    )
