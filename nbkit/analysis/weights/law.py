"""A mixing law, fitted to training runs: what it predicts, how sure it is, and what to run next."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from nbkit.analysis.weights.budget import SizesLike
from nbkit.analysis.weights.law_form import BORROWED_RUNS, Posterior, calibrated, fit_posterior, spreads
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

Fit = Callable[[np.ndarray, np.ndarray], Posterior]  # of weights [runs, sources] and losses [runs, targets]

_LEAST_RUNS = 4
_LEAST_LARGER_RUNS = 3
_MOST_SUGGESTIONS = 500
_RUNS_A_SOURCE = 3
_TRUSTED_RANKING = 0.5
_FOLDS = 5
# Misses follow Student's t, since some runs go astray. With 4 degrees of freedom its mean size is 1.
_DEGREES = 4
_CAUTION = 2  # deviations that a search adds to the estimate
_UNLIKE_SIZES = 10
_CANDIDATES = 600
_CONTENDERS = 60
_APART = 0.05  # of the weight, which must move for two runs to count as different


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
    means none. It is needed for a target that is named as a score, or may be a share or a percentage.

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
        check_directions(run_losses)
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
        self._learn(fit_posterior, weights, losses)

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
        law._learn(partial(calibrated, self._posterior.of(kept), self._seen), run_weights, run_losses)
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
            spreads(self.losses.to_numpy(float))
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
    rates = signs / spreads(measured.to_numpy(float)) if len(set(signs)) > 1 else 1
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
    borrowed = BORROWED_RUNS / (BORROWED_RUNS + len(misses))
    return own ** (1 - borrowed) * np.median(own) ** borrowed


def _correlation(misses: np.ndarray) -> np.ndarray:
    """Between the targets' misses. With few runs, it is drawn towards none."""
    scaled = misses / (np.sqrt(np.square(misses).mean(axis=0)) + 1e-12)
    correlation = scaled.T @ scaled / (len(misses) + BORROWED_RUNS)
    np.fill_diagonal(correlation, 1)
    return correlation


def _quantile(level: float) -> float:
    return stdtrit(_DEGREES, (1 + level) / 2)


def _count_mixtures(weights: pd.DataFrame, least: int, purpose: str) -> int:
    count = len(weights.drop_duplicates())
    if count < least:
        raise DataError(f"Too few runs: {purpose} needs {least} or more different mixtures, not {count}.")
    return count
