"""The form of the mixing law, and its fit to runs: each loss as a function of the weights w.

    loss = c - b log(e + sum of t_i w_i^p) + u.w + v.sqrt(w)

The sum is how much of the mixture is of use to that loss: t_i says how well source i stands in for it, and
p < 1 gives diminishing returns. The u and v terms mend what that misses, and are held near 0 unless the runs
insist. `python -m benchmarks.mixing_law` cross-validates this form beside the usual ones.

Near its fit, the law is linear in its derivatives by each parameter, which are called its terms here. A
Gaussian over their coefficients then says what the runs leave in doubt.
"""

from dataclasses import dataclass

import numpy as np

_TINY = 1e-15  # stands in for a weight of 0 under a logarithm
_LINEAR = dict.fromkeys("cbuv", 1)  # the parameters that the law is linear in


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

    def of(self, targets: list[int]) -> "Posterior":
        return Posterior(
            self.fits[targets], self.coefficients[targets], self.covariance[targets], self.noise[targets]
        )

    def scaled(self, factors: np.ndarray) -> "Posterior":
        """The same beliefs, of each loss times its factor. The terms of p, e and t carry theirs in b."""
        units = np.where(by_term(self.sources, **_LINEAR), factors[:, None], 1)
        covariance = self.covariance * units[:, :, None] * units[:, None, :]
        return Posterior(self.fits * units, self.coefficients * units, covariance, self.noise * factors**2)


def fit_posterior(x: np.ndarray, y: np.ndarray) -> Posterior:
    """From weights [runs, sources] and losses [runs, targets]. Cross-validation must scale its variances."""
    standard = (y - y.mean(axis=0)) / spreads(y)
    fits, covariance = map(np.array, zip(*(_fit(x, column) for column in standard.T), strict=True))
    fits[:, 0] += y.mean(axis=0) / spreads(y)
    coefficients = fits * by_term(x.shape[1], **_LINEAR)
    return Posterior(fits, coefficients, covariance, np.ones(len(fits))).scaled(spreads(y))


def by_term(sources: int, **values: float) -> np.ndarray:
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
    stiffness = by_term(sources, c=1e-3, b=1e-2, p=0.2, e=0.1, t=0.05, u=0.15, v=0.15)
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
    """Levenberg-Marquardt on the normal equations, which the stiffness keeps well conditioned."""

    def cost(point: np.ndarray) -> float:
        with np.errstate(all="ignore"):  # a wild step costs inf or NaN, and is refused
            misfit = np.square(trust * (_evaluate(point, x) - y)).sum()
        return misfit + np.square(stiffness * (point - start)).sum()

    damping, lowest = 0.01, cost(fit)
    for _ in range(60):
        jacobian = trust[:, None] * _jacobian(fit, x)
        slope = jacobian.T @ (trust * (_evaluate(fit, x) - y)) + stiffness**2 * (fit - start)
        curvature = jacobian.T @ jacobian + np.diag(stiffness**2 + damping)
        point = fit - np.linalg.solve(curvature, slope)
        value = cost(point)
        if not value <= lowest:  # NaN is refused too
            damping *= 5
            continue
        gain = lowest - value
        fit, lowest = point, value
        damping /= 4
        if gain <= 1e-4 * lowest:
            break
    return fit
