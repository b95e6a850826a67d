"""A mixing law, fitted to training runs: what it predicts, how sure it is, and what to run next."""

import copy
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from nbkit.analysis.weights.budget import SizesLike
from nbkit.analysis.weights.calibration import calibrated
from nbkit.analysis.weights.law_form import fit_posterior
from nbkit.analysis.weights.law_model import LawModel
from nbkit.analysis.weights.name_patterns import Names, as_list, matching
from nbkit.analysis.weights.next_runs import next_runs
from nbkit.analysis.weights.predictor import (
    LEVEL,
    PULL,
    Mixtures,
    Predictor,
    Targets,
    find_names,
    weigh_targets,
)
from nbkit.analysis.weights.run_tables import read_runs
from nbkit.core.errors import DataError, check_int, some, warn
from nbkit.core.quantities import parse_number
from nbkit.formats.tables import SpreadsheetLike

_LEAST_RUNS = 4
_LEAST_LARGER_RUNS = 3
_MOST_SUGGESTIONS = 500
_RUNS_A_SOURCE = 3
_TRUSTED_RANKING = 0.5


class MixingLaw(Predictor):
    """Losses as a function of the weights, fitted to training runs. `fit_law` checks the runs and makes one.

    `weights` has a row a run and a column for each of `sources`. `losses` has the same rows, and a column
    for each of `targets`. `held_out` has each run's losses as predicted by a fit that did not see the run.
    `maximise` names the targets for which higher is better. Every figure is in its target's own units.
    """

    _model: LawModel

    def __init__(self, weights: pd.DataFrame, losses: pd.DataFrame, *, maximise: Names = ()) -> None:
        x, y = weights.to_numpy(float), losses.to_numpy(float)
        raised = matching(maximise, list(losses.columns), "target")
        signs = np.where(losses.columns.isin(raised), -1.0, 1.0)
        self._adopt(weights, losses, LawModel(fit_posterior, x, y, signs, seen=x))

    @property
    def maximise(self) -> list[str]:
        """The targets for which higher is better."""
        return [name for name, sign in zip(self.targets, self._model.signs, strict=True) if sign < 0]

    @property
    def scores(self) -> pd.DataFrame:
        """By target, and for a run's mean loss: the cross-validated Spearman correlation and RMS error.

        If only some targets are maximised, the mean is in units of each one's spread, as in `best`.
        """
        signs = self._model.signs
        rates = signs / self._model.spreads if len(set(signs)) > 1 else 1
        guess = self.held_out.assign(mean=(self.held_out * rates).mean(axis=1))
        truth = self.losses.assign(mean=(self.losses * rates).mean(axis=1))
        with np.errstate(invalid="ignore", divide="ignore"):  # a loss that never changes has no ranking
            spearman = guess.rank().corrwith(truth.rank())
        return pd.DataFrame({"spearman": spearman, "rmse": ((guess - truth) ** 2).mean() ** 0.5})

    def interval(self, weights: Mixtures, level: float = LEVEL) -> tuple[pd.DataFrame, pd.DataFrame]:
        """(low, high), each shaped like `predict`'s answer for the same `weights`.

        A new run lands between them with probability `level`. They cover the doubt in the fit and the noise
        of a run, and widen away from the runs that the law saw.
        """
        chance = parse_number(level, "level")
        if not 0 < chance < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        mixtures = self._rows(weights)
        rows = mixtures.to_numpy()
        estimate = pd.DataFrame(self._model.losses(rows), mixtures.index, self.targets)
        margins = self._model.margins(rows, chance)
        return estimate - margins, estimate + margins

    def calibrate(self, weights: SpreadsheetLike, losses: SpreadsheetLike | None = None) -> "MixingLaw":
        """A new law in the units of a larger model, from a few of its runs. Eight or more is best.

        `weights` and `losses` are tables of those runs, as `fit_law` takes them. The new law has the targets
        that they share with this one. Its `weights`, `losses`, `held_out` and `scores` are of those runs.
        """
        run_weights, run_losses = read_runs(
            weights, losses, known_sources=self.sources, known_targets=self.targets
        )
        run_weights = self._over_sources(run_weights)
        _count_mixtures(run_weights, _LEAST_LARGER_RUNS, "calibration")
        columns = find_names(self.targets, list(run_losses.columns))
        kept = [target for target, column in enumerate(columns) if column is not None]
        names = [self.targets[target] for target in kept]
        if not kept:
            raise DataError(
                f"The larger runs have {some(run_losses.columns)}, and the law has {some(self.targets)}. "
                "Give the same targets the same names."
            )
        if len(kept) < len(self.targets):
            lacking = [name for name in self.targets if name not in names]
            warn(f"The larger runs have no {some(lacking)}, so the calibrated law has none either.")
        run_losses = run_losses.iloc[:, [columns[target] for target in kept]].set_axis(names, axis=1)
        small, x, y = self._model, run_weights.to_numpy(), run_losses.to_numpy(float)
        fit = partial(calibrated, small.posterior.of(kept), small.seen)
        law = copy.copy(self)
        law._adopt(
            run_weights, run_losses, LawModel(fit, x, y, small.signs[kept], np.vstack([small.seen, x]))
        )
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
        """
        count, importance = check_int("n", n), weigh_targets(self, targets)
        if count > _MOST_SUGGESTIONS:
            raise ValueError(
                f"n must be {_MOST_SUGGESTIONS} or fewer, not {count}. Run those, and fit again."
            )
        caps, fixed = self._caps(sizes, tokens, max_epochs), self._fixed(locked)
        best = self._optimum(importance, caps, fixed, prior, pull).weights
        if prior is not None:
            left_out = ~(self._fixed(prior) > 0) & np.isnan(fixed)
            fixed[left_out] = 0
        return pd.DataFrame(
            next_runs(self._model, importance, best, caps, fixed, count), columns=self.sources
        )

    def _adopt(self, weights: pd.DataFrame, losses: pd.DataFrame, model: LawModel) -> None:
        super().__init__(list(weights.columns), list(losses.columns), model)
        self.weights, self.losses = weights, losses
        self.held_out = pd.DataFrame(model.held_out, losses.index, losses.columns)

    def __repr__(self) -> str:
        return f"MixingLaw({len(self.weights)} runs, {len(self.sources)} sources, {len(self.targets)} losses)"


def fit_law(
    weights: SpreadsheetLike,
    losses: SpreadsheetLike | None = None,
    *,
    sources: Names | None = None,
    targets: Names | None = None,
    maximise: Names = (),
) -> MixingLaw:
    """Fit a `MixingLaw` to training runs, and warn if it should not be trusted.

    `weights` is a DataFrame or a CSV file with a row a run and a column a source. `losses` is another, with
    a column a target. Without `losses`, they are the columns of `weights` that have `loss`, `bpb`, `ppl` or
    `perplexity` in their names. A column such as `index` or `run` names the runs, and matches the rows of
    the two tables.

    `sources` and `targets` choose the columns, by names or patterns such as "eval/*". `maximise` chooses,
    in the same way, the targets for which higher is better, such as accuracies. In a single table, those are
    targets too. A table that seems to hold several model sizes gets a warning: see `calibrate`.
    """
    maximise = as_list(maximise)
    run_weights, run_losses = read_runs(weights, losses, sources=sources, targets=targets, maximise=maximise)
    runs, width = _count_mixtures(run_weights, _LEAST_RUNS, "a law"), run_weights.shape[1]
    law = MixingLaw(run_weights, run_losses, maximise=maximise)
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


def _count_mixtures(weights: pd.DataFrame, least: int, purpose: str) -> int:
    count = len(weights.drop_duplicates())
    if count < least:
        raise DataError(f"Too few runs: {purpose} needs {least} or more different mixtures, not {count}.")
    return count
