"""A mixture while it is being tuned: what each of the tuner's controls does to it."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from nbkit.analysis.weights.budget import check_budget, check_positive, fill, plan_table, tokens_at_weights
from nbkit.core.errors import warn
from nbkit.core.quantities import format_count
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.packing import epoch_of
from nbkit.mixture.spec import Mixture, MixtureLike, Phase, load_mixture, normalise

_TO_SCALE = "To keep each phase's share, open the mixture with no budget, and type it in the Budget box."
# What an edit can change. Each is replaced, never altered, so a step to undo is just their values.
_EDITED = ("phases", "settings", "locks", "max_epochs")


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
        if earlier and not length:
            length = max(earlier // 10, last.ramp or 1)
            warn(f"Phase {last.name!r} has no length, so it is shown as {format_count(length)}.")
        elif earlier and length and last.tokens and length != last.tokens:
            warn(
                f"As in a loader, only the last phase follows the budget, so {last.name!r} opened with "
                f"{format_count(length)} in place of its {format_count(last.tokens)}. {_TO_SCALE}"
            )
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
        self._edit(weights=normalise(drawn))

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
        if tokens == self.budget:
            return
        lengths = [_tidy((phase.tokens or 0) * tokens // self.budget) for phase in self.phases[:-1]]
        lengths.append(tokens - sum(lengths))
        if min(lengths) < 1:
            raise ValueError(f"{tokens} tokens are too few for {len(self.phases)} phases.")
        ramps = [_tidy((phase.ramp or 0) * tokens // (self.budget or 1)) or None for phase in self.phases]
        scaled = zip(self.phases, lengths, ramps, strict=True)
        self._arrange([phase._replace(tokens=length, ramp=ramp) for phase, length, ramp in scaled])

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
    def shares(self) -> np.ndarray:
        """Each source's share of the whole run."""
        return self._shares_of_phases() @ np.array([self.weights_of(phase) for phase in self.phases])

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

    def own_share(self) -> float:
        """How much of the run the current phase's weights decide, in it and in the ramp that follows it."""
        return float(self._shares_of_phases()[self.current])

    def elsewhere(self) -> np.ndarray:
        """Each source's share of the run that the other phases' weights decide."""
        return np.maximum(self.shares - self.own_share() * self.weights, 0)

    def caps(self) -> np.ndarray:
        """The most weight that the current phase can give each source, within the epoch cap."""
        if not self.has_epochs:
            return np.ones(len(self.names))
        allowed = self.sizes * self.max_epochs / float(self.budget)
        return np.maximum(allowed - self.elsewhere(), 0) / self.own_share()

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

    def set_length(self, tokens: int) -> None:
        self._edit(tokens=tokens)

    def set_ramp(self, tokens: int) -> None:
        if tokens and self.current == 0:
            raise ValueError("The first phase has no weights to ramp from. Choose a later one.")
        self._edit(ramp=tokens or None)

    def choose_phase(self, index: int) -> None:
        self.current = index

    def rename_phase(self, name: str) -> None:
        if name != self.phase.name and any(phase.name == name for phase in self.phases):
            raise ValueError(f"Another phase is named {name!r}. Choose a different name.")
        self._edit(name=name or self.phase.name)

    def add_phase(self) -> None:
        """The last fifth of the current phase becomes a phase of its own."""
        whole, after = self.phase.tokens or 0, self.current + 1
        if whole < 5:
            raise ValueError("This phase is too short to split. Give it a Length of 5 tokens or more.")
        names = (f"phase {number}" for number in itertools.count(len(self.phases) + 1))
        name = next(name for name in names if all(name != phase.name for phase in self.phases))
        halves = self.phase._replace(tokens=whole - whole // 5), Phase(name, whole // 5, self.phase.weights)
        self._arrange([*self.phases[: self.current], *halves, *self.phases[after:]])
        self.current = after

    def remove_phase(self) -> None:
        """Its tokens go to its neighbour."""
        if len(self.phases) == 1:
            raise ValueError("A mixture needs at least one phase.")
        freed = self.phase.tokens or 0
        self.phases = self.phases[: self.current] + self.phases[self.current + 1 :]
        self.current = max(self.current - 1, 0)
        self._edit(tokens=(self.phase.tokens or 0) + freed)

    def _edit(self, **fields: Any) -> None:
        phases = list(self.phases)
        phases[self.current] = self.phase._replace(**fields)
        self._arrange(phases)

    def _arrange(self, phases: list[Phase]) -> None:
        """The loader takes no ramp in the first phase, nor one past its phase's end, but in the last."""
        for number, phase in enumerate(phases):
            if phase.ramp and number == 0:
                warn(f"Phase {phase.name!r} is now the first, so its ramp is removed.")
                phases[number] = phase._replace(ramp=None)
            elif phase.ramp and phase.tokens and phase.ramp > phase.tokens and number < len(phases) - 1:
                warn(f"The ramp of {phase.name!r} is shortened to the phase's {format_count(phase.tokens)}.")
                phases[number] = phase._replace(ramp=phase.tokens)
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


def _tidy(tokens: int) -> int:
    """2,000,000 for 1,999,999, which is what scaling a whole number of tokens leaves of a round share."""
    rounded = int(float(f"{tokens:.3g}"))
    return rounded if math.isclose(rounded, tokens, rel_tol=1e-5) else tokens
