"""A mixture while it is being tuned: what the tuner's controls do to it, and to its estimated losses."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nbkit.analysis.weights.budget import check_budget, check_positive, fill, plan_table, tokens_at_weights
from nbkit.analysis.weights.law import MixingLaw
from nbkit.analysis.weights.predictor import LEVEL, Predictor, Targets
from nbkit.analysis.weights.proxy import CountProxy
from nbkit.analysis.weights.runs import counterparts
from nbkit.core.errors import gathered_warnings, some, warn
from nbkit.core.quantities import format_count
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.packing import epoch_of
from nbkit.mixture.spec import Mixture, MixtureLike, Phase, load_mixture, normalise

_TO_SCALE = "To keep each phase's share, open the mixture with no budget, and type it in the Budget box."
# What an edit can change. Each is replaced, never altered, so a step to undo is just their values.
_EDITED = ("phases", "settings", "locks", "max_epochs")
_CURVE_WEIGHTS = np.linspace(0, 1, 21) ** 3  # even steps along a slider, whose scale is a cube root
_LARGE_NATS = 0.1
MEAN = ""  # stands among the targets for the mean of the chosen ones
# `margin` is half the change's interval, or 0, and `sign` is -1 where higher is better.
NO_COMPARISON = pd.DataFrame(columns=["estimate", "pinned", "change", "margin", "sign"], dtype=float)


class Draft:
    """Phases over the sources in `held`, whose tokens are NaN if unknown. Edits are to the `current` phase.

    `settings` are the loader's. With `corpus`, they decide what an epoch of a source with masks is.
    A single phase may have no length. There is then no budget, and so there are no epochs.
    """

    def __init__(
        self, held: Mapping[str, float], corpus: Corpus | None, settings: dict[str, Any], max_epochs: float
    ) -> None:
        self.names = [name for name, size in held.items() if size]
        self.masked = [name for name in self.names if corpus and corpus.source(name).masked]
        self.settings, self.max_epochs = settings, check_positive("max_epochs", max_epochs)
        self._held, self._corpus = held, corpus
        self._epochs_under = functools.cache(self._measure_epochs)
        self.natural = np.nan_to_num(self.sizes, nan=1)
        self.done: list[tuple[int, list[Any]]] = []  # for each step, the phase on show and _EDITED
        self.undone: list[tuple[int, list[Any]]] = []

    def open(self, mixture: Mixture, tokens: int | str | None) -> None:
        """As in the loader, the last phase fills what the others leave of `tokens`."""
        *first, last = mixture.over(self.names, strict=False).phases
        earlier = sum(phase.tokens or 0 for phase in first)
        length = last.tokens if tokens is None else check_budget(tokens) - earlier
        if length is not None and length <= 0 < earlier:
            raise ValueError(f"tokens must be over the earlier phases' {format_count(earlier)}. {_TO_SCALE}")
        if earlier and (not length or length != (last.tokens or length)):
            length = length or max(earlier // 10, last.ramp or 1)
            warn(f"The last phase runs to the end, and is shown as {format_count(length)}. {_TO_SCALE}")
        self._opened, self.paths = [*first, last._replace(tokens=length)], mixture.paths
        self.reset()

    def reset(self) -> None:
        self.phases, self.current, self.locks = self._opened, 0, frozenset[int]()
        self.fallback = self.natural  # the weights before one source took all, for when it gives some back

    def end_step(self) -> None:
        """Make all that has changed since the last call one step to undo."""
        values = [getattr(self, name) for name in _EDITED]
        if not self.done or values != self.done[-1][1]:
            self.done.append((self.current, values))
            self.undone.clear()

    def undo(self) -> None:
        """Go back a step, and to the phase that it changed."""
        if len(self.done) > 1:
            self.undone.append(self.done.pop())
            self._restore(self.undone[-1][0], self.done[-1][1])

    def redo(self) -> None:
        if self.undone:
            self.done.append(self.undone.pop())
            self._restore(*self.done[-1])

    @property
    def mixture(self) -> Mixture:
        return Mixture(self.phases, self.paths, self.settings)

    @property
    def phase(self) -> Phase:
        return self.phases[self.current]

    @property
    def weights(self) -> np.ndarray:
        """Those of the current phase."""
        return self.weights_of(self.phase)

    @weights.setter
    def weights(self, weights: np.ndarray) -> None:
        drawn = {name: weight for name, weight in zip(self.names, weights.tolist(), strict=True) if weight}
        self.phases = self._with(weights=normalise(drawn))

    def weights_of(self, phase: Phase) -> np.ndarray:
        return np.array([phase.weights.get(name, 0.0) for name in self.names])

    @property
    def locked(self) -> np.ndarray:
        return np.isin(np.arange(len(self.names)), list(self.locks))

    @property
    def budget(self) -> int:
        """It is 0 if there is none. When it is set, every phase and ramp keeps its share of the run."""
        return sum(phase.tokens or 0 for phase in self.phases)

    @budget.setter
    def budget(self, tokens: int) -> None:
        def scaled(count: int | None) -> int | None:  # to five digits, or a round 2M would be 1,999,999
            return count and int(float(f"{count * tokens / (self.budget or tokens):.5g}"))

        if tokens != self.budget:
            phases = [old._replace(tokens=scaled(old.tokens), ramp=scaled(old.ramp)) for old in self.phases]
            rest = tokens - sum(each.tokens or 0 for each in phases[:-1])
            self._arrange([*phases[:-1], phases[-1]._replace(tokens=rest)])

    @property
    def schedule(self) -> list[Phase]:
        """The phases. Those that it is set to are scaled to the present budget."""
        return self.phases

    @schedule.setter
    def schedule(self, phases: list[Phase]) -> None:
        budget, self.phases = self.budget, phases
        self.budget = budget or self.budget

    @property
    def sizes(self) -> np.ndarray:
        """The tokens that one epoch of each source draws, padding included."""
        return self._epochs()[0]

    @property
    def has_epochs(self) -> bool:
        return self.budget > 0 and not np.isnan(self.sizes).any()

    @property
    def own_share(self) -> float:
        """How much of the run the current phase's weights decide, in it and in the ramp that follows it."""
        return float(self._shares_of_phases()[self.current])

    def whole_run(self, weights: np.ndarray | float) -> np.ndarray:
        """Each source's share of the run, if the current phase had these weights."""
        shares = self._shares_of_phases()
        own, shares[self.current] = shares[self.current], 0
        return shares @ np.array(list(map(self.weights_of, self.phases))) + own * weights

    def for_whole_run(self, shares: np.ndarray) -> np.ndarray:
        """The current phase's weights that would give the sources these shares of the run, or the nearest."""
        return np.maximum(shares - self.whole_run(0), 0) / self.own_share

    @property
    def shares(self) -> np.ndarray:
        return self.whole_run(self.weights)

    @property
    def drawn(self) -> np.ndarray:
        return self.shares * (float(self.budget) or math.nan)

    @property
    def trained(self) -> np.ndarray:
        return self.drawn * self._epochs()[1]

    @property
    def over_cap(self) -> np.ndarray:
        # A weight set exactly at its cap may be a rounding over.
        return self.drawn / self.sizes > self.max_epochs * (1 + 1e-6)

    def plan(self) -> pd.DataFrame:
        table = plan_table(self.names, self.drawn, self.sizes).assign(weight=self.shares)
        return table.assign(trained_tokens=self.trained) if self.masked else table

    def caps(self) -> np.ndarray:
        """The most weight that the current phase can give each source, within the epoch cap."""
        if not self.has_epochs:
            return np.ones(len(self.names))
        return self.for_whole_run(self.sizes * self.max_epochs / float(self.budget))

    def rebalanced(self, source: int, wanted: np.ndarray) -> np.ndarray:
        """A mixture for each `wanted` weight, as far as the locks allow. The others keep their proportions.

        static/tuner_slider.js does the same during a drag.
        """
        weights, others = self.weights, ~self.locked & (np.arange(len(self.names)) != source)
        if not others.any():
            raise ValueError("No other source is free to make up the difference. Unlock one.")
        shares = next(each[others] for each in (weights, self.fallback, self.natural) if each[others].any())
        room, rows = weights[source] + weights[others].sum(), np.tile(weights, (len(wanted), 1))
        rows[:, source] = np.minimum(wanted, room)
        rows[:, others] = np.outer(room - rows[:, source], shares) / shares.sum()
        return rows

    def set_weight(self, source: int, weight: float) -> None:
        [weights] = self.rebalanced(source, np.array([weight]))
        if weight > weights[source] + 1e-9:
            warn(f"The locked sources leave only {weights[source]:.1%}.")
        if np.count_nonzero(weights) < np.count_nonzero(self.weights):
            self.fallback = self.weights
        self.weights = weights

    def set_shares(self, shares: MixtureLike, capped: bool = False) -> None:
        """Split what the locks leave in these proportions, and within the epoch cap if `capped`."""
        wanted = self.weights_of(load_mixture(shares).over(self.names, strict=False).phases[0])
        caps = self.caps() if capped else np.ones(len(self.names))
        weights, free = np.where(self.locked, self.weights, 0.0), ~self.locked & (wanted > 0)
        if not free.any():
            raise ValueError("Every source that this would use is locked. Unlock some.")
        weights[free] = fill(wanted[free], caps[free], max(1 - weights.sum(), 0))
        self.weights = weights

    def lock(self, source: int, is_locked: bool) -> None:
        self.locks = self.locks | {source} if is_locked else self.locks - {source}

    def add_phase(self) -> None:
        """The last fifth of the current phase becomes a phase of its own."""
        whole, after = self.phase.tokens or 0, self.current + 1
        if whole < 5:
            raise ValueError("This phase is too short to split. Give it a Length of 5 tokens or more.")
        name = f"phase {len(self.phases) + 1}"
        halves = self.phase._replace(tokens=whole - whole // 5), Phase(name, whole // 5, self.phase.weights)
        self._arrange([*self.phases[: self.current], *halves, *self.phases[after:]])
        self.current = after

    def remove_phase(self) -> None:
        """Its tokens go to its neighbour."""
        if len(self.phases) == 1:
            raise ValueError("A mixture needs at least one phase.")
        phases, neighbour = list(self.phases), max(self.current - 1, 0)
        tokens = (phases.pop(self.current).tokens or 0) + (phases[neighbour].tokens or 0)
        phases[neighbour] = phases[neighbour]._replace(
            tokens=tokens, ramp=phases[neighbour].ramp if neighbour else None
        )
        self._arrange(phases)
        self.current = neighbour

    def edit(self, **fields: Any) -> None:
        """Set these fields of the current phase."""
        self._arrange(self._with(**fields))

    def _with(self, **fields: Any) -> list[Phase]:
        return [
            each._replace(**fields) if at == self.current else each for at, each in enumerate(self.phases)
        ]

    def _arrange(self, phases: list[Phase]) -> None:
        """What the loader would refuse, such as a ramp in the first phase, is refused here."""
        load_mixture(Mixture(phases, {}).to_dict())
        self.phases = phases

    def _restore(self, current: int, values: list[Any]) -> None:
        vars(self).update(zip(_EDITED, values, strict=True))
        self.current = min(current, len(self.phases) - 1)

    def _shares_of_phases(self) -> np.ndarray:
        lengths = [phase.tokens or 1 for phase in self.phases]
        return tokens_at_weights(lengths, [phase.ramp or 0 for phase in self.phases]) / float(sum(lengths))

    def _epochs(self) -> np.ndarray:
        return self._epochs_under(*map(self.settings.get, ("T", "packing", "overlong", "sampling")))

    def _measure_epochs(self, T: int, packing: str | None, overlong: str | None, sampling: str) -> np.ndarray:
        """Two rows: each source's tokens in an epoch, and the share of them that is trained on."""
        epochs = {name: (self._held[name], 1.0) for name in self.names}
        # It is for the loader to refuse a source's long chats, and only if it is to draw from that one.
        overlong = "truncate" if overlong == "truncate" else "drop"
        for name in self.masked:
            assert self._corpus
            epoch = epoch_of(self._corpus.source(name), T, packing, overlong, sampling)
            drawn = max(epoch.rows, 1) * T
            epochs[name] = drawn, epoch.trained / drawn
        return np.array(list(epochs.values()), float).T


class Estimates:
    """What a predictor says of a draft. It is of the whole run's mix, since none knows the order of phases.

    `targets` are those that matter at first. Any importances among them hold for as long as it lives.
    """

    def __init__(self, draft: Draft, predictor: Predictor, targets: Targets = None) -> None:
        self.predictor, self._draft = predictor, draft
        self.law = predictor if isinstance(predictor, MixingLaw) else None
        same = counterparts(draft.names, predictor.sources)
        # [the draft's sources, the predictor's]: true where the two are the same source.
        self._shared = np.array(
            [[same.get(ours) == each for each in predictor.sources] for ours in draft.names]
        )
        self._unknown, self._rows = ~self._shared.any(axis=1), pd.Index([*predictor.targets, MEAN], object)
        self._pinned: tuple[np.ndarray, np.ndarray] | None = None  # the weights, and their losses
        self._weigh(targets)
        rates = {
            name: abs(rate) for name, rate in zip(predictor.targets, self._importance, strict=True) if rate
        }
        self.picked = [] if targets is None else list(rates)
        self._rates = rates if isinstance(targets, Mapping) else {}
        self.choose(self.picked)

    def choose(self, targets: Sequence[str]) -> None:
        """The targets that the mean, the curves and the search are about. An empty choice means all."""
        self.chosen = list(targets or self.predictor.targets)
        self.by_importance = self._rates.keys() >= set(self.chosen)
        self._weigh({name: self._rates[name] for name in self.chosen} if self.by_importance else self.chosen)

    def scale(self) -> float:
        """A change in the chosen targets' mean that is large, for what the current phase can do."""
        spread = float((self.law.losses.to_numpy() @ self._importance).std()) if self.law else 0
        return (spread / 2 or _LARGE_NATS) * self._draft.own_share

    def pin(self) -> None:
        """The next comparison becomes the baseline."""
        self._pinned = None

    def compare(self) -> pd.DataFrame:
        """By target, and last for the MEAN. It warns where the estimates are doubtful, or there are none."""
        if strangers := self._strangers(self._draft.shares):
            warn(f"The law's runs had no {strangers}. Set them to 0 to see an estimate.")
            return NO_COMPARISON
        predictor, now = self.predictor, self._present()
        predictor._check_range(now[None])
        [losses] = predictor._losses(now[None])
        self._pinned = start, pinned = self._pinned or (now, losses)
        margin = np.zeros(len(losses) + 1)
        if self.law and not np.allclose(now, start, atol=1e-12):
            _, [margin] = predictor._change(now[None], start, self._importance)
        after, before = (np.append(each, each @ self._importance * self.sign) for each in (losses, pinned))
        columns = [after, before, after - before, margin, np.append(predictor._signs, self.sign)]
        return pd.DataFrame(np.transpose(columns), self._rows, NO_COMPARISON.columns)

    def curve(self, source: int) -> dict[str, list[float]] | None:
        """The `change` in the mean at rising `weights` of one source, as far as the locks let it go."""
        draft = self._draft
        if self._strangers(draft.shares) or self._unknown[source] or np.delete(draft.locked, source).all():
            return None
        mixtures = draft.rebalanced(source, np.append(_CURVE_WEIGHTS, draft.weights[source]))
        mixtures = mixtures[np.unique(mixtures[:, source], return_index=True)[1]]
        mixtures = mixtures[(mixtures[:, self._unknown] < 1e-12).all(axis=1)]
        rows, (low, high) = draft.whole_run(mixtures) @ self._shared, self.predictor._support
        change, margin = self.predictor._change(rows, self._present(), self._importance)
        return {
            "weights": mixtures[:, source].tolist(),
            "change": (self.sign * change[:, -1]).tolist(),
            "margin": margin[:, -1].tolist(),
            "outside": ((rows < low - 1e-6) | (rows > high + 1e-6)).any(axis=1).tolist(),
        }

    def effects(self) -> pd.DataFrame:
        return self.predictor._effects(self._present())

    def optimise(self) -> None:
        """Give the current phase the best weights that the locks, the cap and the other phases allow."""
        draft, predictor, start = self._draft, self.predictor, self._present()
        if self._unknown.all():
            raise ValueError(f"The law's runs had none of these sources, only {some(predictor.sources)}.")
        least, most = (
            draft.whole_run(np.where(draft.locked, draft.weights, each)) for each in (0, draft.caps())
        )
        if strangers := self._strangers(least):
            raise ValueError(f"The law's runs had no {strangers}. Set them to 0 in every phase to optimise.")
        is_rival = self.law and not self._strangers(draft.shares) and not draft.over_cap.any()
        best = predictor._search(
            self._importance, least @ self._shared, most @ self._shared, predictor._prior
        )
        draft.weights = draft.for_whole_run(self._shared @ best)
        [[*_, change]], [[*_, margin]] = predictor._change(best[None], start, self._importance)
        if is_rival and -change <= margin:
            warn(
                "No mixture is clearly better than the starting one. The best found gains "
                f"{round(-change, 6):z.2g} ± {margin:.2g} ({LEVEL:.0%} interval)."
            )

    def _weigh(self, targets: Targets) -> None:
        with gathered_warnings() as doubts:  # the advice in them is for callers of `best`
            self._importance = self.predictor.importance(targets)
        self.in_unlike_units = bool(doubts) or self._importance.min() < 0 < self._importance.max()
        # A mean of accuracies alone is an accuracy. Beside losses, they count against the mean.
        self.sign = 1.0 if (self._importance > 0).any() else -1.0

    def _strangers(self, shares: np.ndarray) -> str:
        """The sources that have a share, and that the predictor does not know."""
        return some(itertools.compress(self._draft.names, self._unknown & (shares > 0)))

    def _present(self) -> np.ndarray:
        if isinstance(self.predictor, CountProxy):
            self.predictor.tokens = self._draft.budget
        return self._draft.shares @ self._shared
