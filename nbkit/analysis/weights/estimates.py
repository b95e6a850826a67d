"""What a predictor says of a draft: its losses, those along each slider, and its best weights.

All come from the whole run's mix, since no predictor knows the order of phases.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.analysis.weights.draft import Draft
from nbkit.analysis.weights.law import MixingLaw
from nbkit.analysis.weights.predictor import (
    Effects,
    Predictor,
    Targets,
    find_names,
    find_optimum,
    source_effects,
)
from nbkit.analysis.weights.proxy import CountProxy
from nbkit.core.errors import gathered_warnings, some, warn

# Even steps along a slider, whose scale is a cube root.
_CURVE_WEIGHTS = np.linspace(0, 1, 21) ** 3
_LARGE_NATS = 0.1


class Comparison(NamedTuple):
    """Against the pinned weights. Each has a number a target, and last the chosen targets' mean."""

    estimate: np.ndarray
    pinned: np.ndarray
    margin: np.ndarray  # half the width of the change's interval. It is 0 if there is none
    signs: np.ndarray  # 1 if lower is better, and -1 if higher is


class Curve(NamedTuple):
    """How the chosen targets' mean would change, at each of one source's rising `weights`."""

    weights: np.ndarray
    change: np.ndarray
    margin: np.ndarray
    outside: np.ndarray  # whether the mixture lies where the predictor has no evidence


class Estimates:
    """`targets` are those that matter at first. Any importances among them hold for as long as it lives."""

    def __init__(self, draft: Draft, predictor: Predictor, targets: Targets = None) -> None:
        self.predictor, self.model, self._draft = predictor, predictor.model, draft
        # [the draft's sources, the predictor's]: true where the two are the same source.
        self._shared = np.zeros((len(draft.names), len(predictor.sources)), bool)
        for ours, theirs in enumerate(find_names(draft.names, predictor.sources)):
            if theirs is not None:
                self._shared[ours, theirs] = True
        self._unknown = ~self._shared.any(axis=1)
        self._pinned: tuple[np.ndarray, np.ndarray] | None = None  # the weights, and their losses
        shares = dict(zip(predictor.targets, self._weigh(targets)[0].tolist(), strict=True))
        self.picked = [] if targets is None else [name for name, share in shares.items() if share]
        with_importance = self.picked if isinstance(targets, Mapping) else []
        self._rates = {name: abs(shares[name]) for name in with_importance}
        self.choose(self.picked)

    def choose(self, targets: Sequence[str]) -> None:
        """The targets that the mean, the curves and the search are about. An empty choice means all."""
        self.chosen = list(targets or self.predictor.targets)
        self.by_importance = self._rates.keys() >= set(self.chosen)
        weighed = {name: self._rates[name] for name in self.chosen} if self.by_importance else self.chosen
        self._importance, self.in_unlike_units = self._weigh(weighed)
        # A mean of accuracies alone is an accuracy. Beside losses, they count against the mean.
        self.sign = 1.0 if (self._importance > 0).any() else -1.0

    def scale(self) -> float:
        """A change in the chosen targets' mean that is large, for what the current phase can do."""
        large = _LARGE_NATS
        if isinstance(self.predictor, MixingLaw):
            large = float((self.predictor.losses.to_numpy() @ self._importance).std()) / 2 or large
        return large * self._draft.own_share()

    def pin(self) -> None:
        """The next comparison becomes the baseline."""
        self._pinned = None

    def compare(self) -> Comparison | None:
        """Warns where the estimate is doubtful, or where there is none."""
        if self._strangers():
            warn(f"The law's runs had no {some(self._strangers())}. Set them to 0 to see an estimate.")
            return None
        now = self._present()
        self.model.check_range(now[None], self.predictor.sources)
        losses = self.model.losses(now[None])[0]
        self._pinned = start, pinned = self._pinned or (now, losses)
        margin = np.zeros(len(losses) + 1)
        if self.model.has_intervals and not np.allclose(now, start, atol=1e-12):
            margin = self.model.change(now[None], start, self._importance).margin[0]
        mean = self.sign * self._importance
        return Comparison(
            np.append(losses, losses @ mean),
            np.append(pinned, pinned @ mean),
            margin,
            np.append(self.model.signs, self.sign),
        )

    def curve(self, source: int) -> Curve | None:
        """Along the source's slider, as far as the locks let it go."""
        draft = self._draft
        if self._strangers() or self._unknown[source] or np.delete(draft.locked, source).all():
            return None
        mixtures = draft.rebalanced(source, np.append(_CURVE_WEIGHTS, draft.weights[source]))
        weights, distinct = np.unique(mixtures[:, source], return_index=True)
        runs = draft.elsewhere() + draft.own_share() * mixtures[distinct]
        is_known = (runs[:, self._unknown] < 1e-12).all(axis=1)
        rows = runs[is_known] @ self._shared
        change = self.model.change(rows, self._present(), self._importance)
        low, high = self.model.support()
        outside = ((rows < low - 1e-6) | (rows > high + 1e-6)).any(axis=1)
        return Curve(weights[is_known], self.sign * change.estimate[:, -1], change.margin[:, -1], outside)

    def effects(self) -> Effects:
        return source_effects(self.predictor, self._present())

    def optimise(self) -> None:
        """Give the current phase the best weights, given what the other phases draw."""
        draft, start = self._draft, self._draft.weights
        if self._unknown.all():
            raise ValueError(
                f"The law's runs had none of these sources, only {some(self.predictor.sources)}."
            )
        self._follow_budget()
        has_estimate, was_over_cap = not self._strangers(), draft.over_cap.any()
        found = find_optimum(
            self.model,
            self._importance,
            draft.caps(),
            np.where(draft.locked, start, np.nan),
            start=start,
            shared=self._shared,
            share=draft.own_share(),
            elsewhere=draft.elsewhere(),
        )
        advice = "" if np.allclose(found.weights, start) else " Undo goes back to it."
        if was_over_cap:
            advice = " The starting one was past the epoch cap."
        draft.weights = found.weights
        if self.model.has_intervals and has_estimate and not found.clearly_better:
            warn(found.verdict() + advice)

    def _weigh(self, targets: Targets) -> tuple[np.ndarray, bool]:
        """Each target's signed share of the mean, and whether they are in unlike units."""
        with gathered_warnings() as doubts:  # the advice in them is for callers of `best`
            return self.predictor.importance(targets), bool(doubts)

    def _strangers(self) -> list[str]:
        """The sources that the run draws on, and the predictor does not know."""
        return [self._draft.names[i] for i in np.flatnonzero(self._unknown & (self._draft.shares > 0))]

    def _present(self) -> np.ndarray:
        self._follow_budget()
        return self._draft.shares @ self._shared

    def _follow_budget(self) -> None:
        if isinstance(self.predictor, CountProxy):
            self.predictor.tokens = self._draft.budget
