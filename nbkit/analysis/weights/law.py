"""The mixing law: each loss as a function of the weights w, fitted to training runs.

    loss = c - b log(e + sum of t_i w_i^p) + u.w + v.sqrt(w)

The sum is how much of the mixture is of use to that loss: t_i says how well source i stands in for it, and
p < 1 gives diminishing returns. The u and v terms mend what that misses, and are held near 0 unless the runs
insist. `python -m benchmarks.mixing_law` cross-validates this form beside the usual ones.

Near its fit, the law is linear in its derivatives by each parameter, which are called its terms here. A
Gaussian over their coefficients then says what the runs leave in doubt, and lets a few runs of a larger model
correct the law. The error bars are that Gaussian's, widened to fit the misses in cross-validation.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import stdtrit

from nbkit.analysis.weights.budget import SizesLike
from nbkit.analysis.weights.predictor import LEVEL, PULL, Mixtures, Predictor, Targets, within
from nbkit.analysis.weights.runs import (
    Names,
    Runs,
    Where,
    as_list,
    check_directions,
    counterparts,
    matching,
    read_runs,
)
from nbkit.core.errors import DataError, check_int, counted, some, warn
from nbkit.core.quantities import parse_number
from nbkit.formats.tables import TableLike

Fit = Callable[[np.ndarray, np.ndarray], "Posterior"]  # of weights [runs, sources] and losses [runs, targets]

_LEAST_RUNS = 4
_LEAST_LARGER_RUNS = 3
_MOST_SUGGESTIONS = 500
_RUNS_A_SOURCE = 3
_TRUSTED_RANKING = 0.5
_FOLDS = 5
# Misses follow Student's t, since some runs go astray. With 4 degrees of freedom its mean size is 1.
_DEGREES = 4
_CAUTION = 2  # deviations that a search adds to the estimate
_BORROWED_RUNS = 3  # what the other targets' misses or slopes count for, beside a target's own
_UNLIKE_SIZES = 10
_CANDIDATES = 600
_CONTENDERS = 60
_APART = 0.05  # of the weight, which must move for two runs to count as different
_TINY = 1e-15  # stands in for a weight of 0 under a logarithm
_LINEAR = dict.fromkeys("cbuv", 1)  # the parameters that the law is linear in
_MOST_LARGER_RUNS = 32  # that choose the bends and the sizes of a calibration. Its cost is cubic
_BENDS, _SIZES = 5, 5
_FREE_OFFSET = 100  # spreads


def fit_law(
    weights: Runs,
    losses: TableLike | None = None,
    *,
    sources: Names | None = None,
    targets: Names | None = None,
    maximise: Names | None = None,
    where: Where = None,
) -> "MixingLaw":
    """Fit a `MixingLaw` to training runs of one model size.

    `weights` is a DataFrame or a CSV file with a row a run. It may hold the results too, or `losses` may, as
    a second table. A list of the two will do too. A column such as `run` or `index` matches their rows.

    `sources` and `targets` choose the columns of weights and of results, by names or patterns such as
    "eval/*". By default the sources are the columns that sum to 1 or to 100, and the targets are those named
    as a loss, `bpb` or `ppl`, or all the results in a second table. A training loss is left out.

    `maximise` chooses the targets for which higher is better, and in a single table makes them targets. []
    means none. It is needed unless each target is named as a loss, or after a source as `run_trials` does.

    `where` chooses rows, as {column: value}. A value may be a pattern, or a list of values. It is needed if
    a column such as `model`, `params` or `step` says that the runs are of several sizes.

        law = fit_law("runs.csv", maximise="*/acc", where={"model": "30M"})
        law.best()
    """
    raised = [] if maximise is None else as_list(maximise)
    run_weights, run_losses = read_runs(
        weights, losses, sources=sources, targets=targets, maximise=raised, where=where
    )
    if maximise is None:
        check_directions(run_losses, run_weights.columns)
    runs, width = _count_mixtures(run_weights, _LEAST_RUNS, "a law"), run_weights.shape[1]
    law = MixingLaw(run_weights, run_losses, maximise=raised)
    ranking = law.scores["spearman"].drop("mean")
    poor = list(ranking.index[ranking < _TRUSTED_RANKING])
    if runs < _RUNS_A_SOURCE * width:
        warn(
            f"Too few runs to trust the law: {runs} mixtures of {width} sources. "
            f"Aim for {_RUNS_A_SOURCE * width} or more, and read its `scores`."
        )
    elif poor:
        warn(f"The law ranks unseen runs poorly for {some(poor)}. See its `scores`.")
    return law


class MixingLaw(Predictor):
    """Losses as a function of the weights, fitted to training runs. `fit_law` checks the runs and makes one.

    `weights` has a row a run and a column for each of `sources`. `losses` has the same rows, and a column
    for each of `targets`. `held_out` has each run's losses as predicted by a fit that did not see the run.
    `maximise` names the targets for which higher is better. Every figure is in its target's own units.
    """

    def __init__(self, weights: pd.DataFrame, losses: pd.DataFrame, *, maximise: Names = ()) -> None:
        raised = matching(maximise, list(losses.columns), "target")
        self._signs, self._seen = np.where(losses.columns.isin(raised), -1.0, 1.0), weights.to_numpy(float)
        self._learn(_fit_posterior, weights, losses)

    @property
    def maximise(self) -> list[str]:
        """The targets for which higher is better."""
        return [name for name, sign in zip(self.targets, self._signs, strict=True) if sign < 0]

    @property
    def scores(self) -> pd.DataFrame:
        """By target, and for a run's mean loss: the cross-validated Spearman correlation and RMS error.

        If only some targets are maximised, the mean is in units of each one's spread, as in `best`.
        """
        guess, truth = (
            each.assign(mean=overall(each, self.losses, self.maximise))
            for each in (self.held_out, self.losses)
        )
        with np.errstate(invalid="ignore", divide="ignore"):  # a loss that never changes has no ranking
            spearman = guess.rank().corrwith(truth.rank())
        return pd.DataFrame({"spearman": spearman, "rmse": ((guess - truth) ** 2).mean() ** 0.5})

    def interval(self, weights: Mixtures, level: float = LEVEL) -> tuple[pd.DataFrame, pd.DataFrame]:
        """(low, high), each shaped like `predict`'s answer for the same `weights`.

        A new run lands between them with probability `level`. They cover the doubt in the fit and the noise
        of a run, and widen away from the runs that the law saw.

            low, high = law.interval({"web": 0.8, "math": 0.2})
        """
        chance = parse_number(level, "level")
        if not 0 < chance < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        estimate, posterior = self.predict(weights), self._posterior
        doubt = posterior.doubt(posterior.terms(self._rows(weights).to_numpy()))
        margins = _quantile(chance) * np.sqrt(doubt + posterior.noise)
        return estimate - margins, estimate + margins

    def gain(self, weights: Mapping[str, float], targets: Targets = None) -> tuple[float, float]:
        """(gain, margin): how much better a run of `weights` should do than one of the runs' mean mixture.

        It is in the mean of `targets`, which are as in `best`. The margin is half its 90% interval, with the
        noise of both runs, so a smaller gain could go either way.

            gain, margin = law.gain(law.best())
        """
        change, margin = self._change(self._rows(weights).to_numpy(), self._prior, self.importance(targets))
        return -float(change[0, -1]), float(margin[0, -1])

    def calibrate(
        self, weights: Runs, losses: TableLike | None = None, *, where: Where = None
    ) -> "MixingLaw":
        """A new law in the units of a larger model, from a few of its runs. Eight or more is best.

        `weights`, `losses` and `where` give those runs, as in `fit_law`. The new law has the targets that
        they share with this one. Its `weights`, `losses`, `held_out` and `scores` are of those runs.

            larger = law.calibrate("runs.csv", where={"model": "1B"})
        """
        run_weights, run_losses = read_runs(
            weights, losses, where=where, known_sources=self.sources, known_targets=self.targets
        )
        _count_mixtures(run_weights, _LEAST_LARGER_RUNS, "calibration")
        found = counterparts(self.targets, run_losses.columns)
        kept = np.isin(self.targets, list(found))
        if not found:
            raise DataError(
                f"The larger runs have {some(run_losses.columns)}, and the law has {some(self.targets)}. "
                "Give the same targets the same names."
            )
        if lacking := [name for name in self.targets if name not in found]:
            warn(f"The larger runs have no {some(lacking)}, so the calibrated law has none either.")
        run_weights = self._over_sources(run_weights)
        run_losses = pd.DataFrame({name: run_losses[found[name]] for name in self.targets if name in found})
        law = copy.copy(self)
        law._signs, law._seen = self._signs[kept], np.vstack([self._seen, run_weights])
        law._learn(partial(_calibrated, self._posterior.of(kept), self._seen), run_weights, run_losses)
        return law

    def suggest(
        self,
        n: int,
        targets: Targets = None,
        *,
        sizes: SizesLike | None = None,
        tokens: int | str | None = None,
        max_epochs: float | None = None,
        locked: Mapping[str, float] | None = None,
        prior: Mapping[str, float] | None = None,
        pull: float = PULL,
    ) -> pd.DataFrame:
        """The `n` mixtures most worth running next, with a row each, as `run_trials` takes them.

        They are the runs that would most reduce the doubt near the optimum, the most telling first.
        `targets`, `sizes`, `tokens`, `max_epochs`, `locked`, `prior` and `pull` are as in `best`. The runs
        keep to its locks and caps, but may lie outside the runs so far.

            law.suggest(4).to_csv("next.csv")
        """
        count, importance = check_int("n", n), self.importance(targets)
        if count > _MOST_SUGGESTIONS:
            raise ValueError(f"n must be {_MOST_SUGGESTIONS} or fewer, not {count}. Run those, then refit.")
        least, most, anchor = self._limits(sizes, tokens, max_epochs, locked, prior)
        best = self._search(importance, least, most, anchor, pull)
        # From very near the best to several times its weights. A source at 0 gets a chance too.
        reach = np.geomspace(0.1, 1.2, _CANDIDATES + 10 * count)[:, None]
        strays = np.exp(reach * np.random.default_rng(0).normal(size=(len(reach), len(best))))
        centre = 0.9 * best + 0.1 * self._prior + 1e-6
        candidates = np.array([within(row, least, most) for row in centre * strays])
        return pd.DataFrame(self._most_telling(candidates, best, importance, count), columns=self.sources)

    def __repr__(self) -> str:
        raised = f", higher is better for {some(self.maximise)}" if self.maximise else ""
        targets = counted(len(self.targets), "target")
        return f"MixingLaw({len(self.weights)} runs, {len(self.sources)} sources, {targets}{raised})"

    def _learn(self, fit: Fit, weights: pd.DataFrame, losses: pd.DataFrame) -> None:
        """Fit to these runs. `_seen` has the weights of all that are evidence, the smaller model's too."""
        self.weights, self.losses, self.sources, self.targets = weights, losses, list(weights), list(losses)
        self._prior, self._support = self._seen.mean(axis=0), (self._seen.min(axis=0), self._seen.max(axis=0))
        x, y = weights.to_numpy(float), losses.to_numpy(float)
        guesses, deviations = _cross_validate(fit, x, y)
        self.held_out, misses = (
            pd.DataFrame(guesses, losses.index, losses.columns),
            (y - guesses) / deviations,
        )
        found, widening = fit(x, y), _widening(misses) ** 2
        self._posterior = replace(
            found, covariance=found.covariance * widening[:, None, None], noise=found.noise * widening
        )
        self._correlation = _correlation(misses)

    def _losses(self, rows: np.ndarray) -> np.ndarray:
        return self._posterior.estimate(self._posterior.terms(rows))

    def _change(
        self, rows: np.ndarray, start: np.ndarray, importance: np.ndarray, noisy: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        posterior = self._posterior
        terms = posterior.terms(rows) - posterior.terms(start[None])  # doubt that the two share cancels
        changes = posterior.estimate(terms)
        deviations = np.sqrt(posterior.doubt(terms) + noisy * 2 * posterior.noise)
        margins = _quantile(LEVEL) * np.column_stack([deviations, self._of_sum(deviations, importance)])
        return np.column_stack([changes, changes @ importance]), margins

    def _objective(self, weights: np.ndarray, importance: np.ndarray) -> tuple[float, np.ndarray]:
        steps = 1e-6 * weights + 1e-10  # in proportion, since a loss is steep near a weight of 0
        values = self._cautious(np.vstack([weights, weights + np.diag(steps)]), importance, _CAUTION)
        return values[0], (values[1:] - values[0]) / steps

    def _cautious(self, rows: np.ndarray, importance: np.ndarray, caution: float) -> np.ndarray:
        """[n]: the estimates summed by importance, plus `caution` deviations of that sum."""
        terms = self._posterior.terms(rows)
        deviation = self._of_sum(np.sqrt(self._posterior.doubt(terms)), importance)
        return self._posterior.estimate(terms) @ importance + caution * deviation

    def _of_sum(self, deviations: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """The deviation of a sum of targets, whose errors go together as their misses did."""
        parts = deviations * importance
        return np.sqrt((parts @ self._correlation * parts).sum(axis=1))

    def _unlike_units(self, chosen: np.ndarray) -> np.ndarray | None:
        sizes, both_ways = self.losses.abs().mean()[chosen], len(set(self._signs[chosen])) > 1
        return (
            _spreads(self.losses.to_numpy(float))
            if both_ways or sizes.max() > _UNLIKE_SIZES * sizes.min()
            else None
        )

    def _most_telling(
        self, candidates: np.ndarray, best: np.ndarray, importance: np.ndarray, n: int
    ) -> np.ndarray:
        """`n` of the candidates. Each tells most about the contenders, given the runs before it.

        The contenders are the mixtures that would beat `best` by most if the law's doubt fell their way.
        """
        contenders = candidates[np.argsort(self._cautious(candidates, importance, -_CAUTION))[:_CONTENDERS]]
        posterior, rates = self._posterior.of(importance != 0), importance[importance != 0]
        terms, covariance = posterior.terms(candidates), posterior.covariance
        rivalry = posterior.terms(contenders) - posterior.terms(best[None])
        distance = np.full(len(candidates), np.inf)  # to the nearest run that is chosen
        chosen, apart = [], _APART
        for _ in range(n):
            if distance.max() < 1e-6:
                raise ValueError(f"The locks and caps leave fewer than {n} different mixtures. Loosen them.")
            while distance.max() < apart:
                apart /= 2
            moves = terms @ covariance  # how a run at each candidate would move the coefficients
            variance = (moves * terms).sum(axis=2) + posterior.noise[:, None]
            told = rates**2 @ (np.square(moves @ rivalry.mT).sum(axis=2) / variance)
            pick = np.argmax(np.where(distance >= apart, told, -1))
            move = moves[:, pick]
            covariance = covariance - move[:, :, None] * move[:, None, :] / variance[:, pick, None, None]
            distance = np.minimum(distance, np.abs(candidates - candidates[pick]).sum(axis=1) / 2)
            chosen.append(pick)
        return candidates[chosen]


def overall(values: pd.DataFrame, measured: pd.DataFrame, maximise: Names) -> pd.Series:
    """Each run's mean. If only some targets are maximised, it is of each over its spread in `measured`."""
    signs = np.where(measured.columns.isin(as_list(maximise)), -1, 1)
    rates = signs / _spreads(measured.to_numpy(float)) if len(set(signs)) > 1 else 1
    return (values[measured.columns] * rates).mean(axis=1)


def _cross_validate(fit: Fit, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


def _count_mixtures(weights: pd.DataFrame, least: int, purpose: str) -> int:
    count = len(weights.drop_duplicates())
    if count < least:
        raise DataError(f"Too few runs: {purpose} needs {least} or more different mixtures, not {count}.")
    return count


# The arithmetic of the fit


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


def _fit_posterior(x: np.ndarray, y: np.ndarray) -> Posterior:
    """From weights [runs, sources] and losses [runs, targets]. Cross-validation must scale its variances."""
    standard = (y - y.mean(axis=0)) / _spreads(y)
    fits, covariance = map(np.array, zip(*(_fit(x, column) for column in standard.T), strict=True))
    fits[:, 0] += y.mean(axis=0) / _spreads(y)
    coefficients = fits * _by_term(x.shape[1], **_LINEAR)
    return Posterior(fits, coefficients, covariance, np.ones(len(fits))).scaled(_spreads(y))


def _by_term(sources: int, **values: float) -> np.ndarray:
    """A number for each term, from one for each kind of term. A kind that is left out gets 0."""
    counts = dict.fromkeys("cbpe", 1) | dict.fromkeys("tuv", sources)
    return np.repeat([float(values.get(kind, 0)) for kind in counts], list(counts.values()))


def _spreads(y: np.ndarray) -> np.ndarray:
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


# The arithmetic of calibration


def _calibrated(small: Posterior, seen: np.ndarray, x: np.ndarray, y: np.ndarray) -> Posterior:
    """`small`, which was fitted at the weights `seen`, updated by larger runs with weights x and losses y.

    A few runs cannot say much of one target, so the work is in two steps. First, all the targets' laws are
    bent alike: in slope, in how fast returns diminish, in the cliff near a weight of 0, and in how well other
    sources stand in. Then each target strays from its bent law along that law's terms, by a Gaussian update.
    The bends, and the sizes of the strays, are those that make the larger runs likeliest.
    """
    small_spread = _spreads(small.estimate(small.terms(seen)))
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
    borrowed = _BORROWED_RUNS / len(y)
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
