"""A mixture while it is being tuned: what each of the tuner's controls does to it."""

import copy
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.weights.budget import check_budget, check_positive, fill, plan_table, tokens_at_weights
from nbkit.core.errors import warn
from nbkit.core.quantities import format_count
from nbkit.mixture.spec import Mixture, MixtureLike, Phase, load_mixture, normalise

_TO_SCALE = "To keep each phase's share, open the mixture with no budget, and type it in the Budget box."


@dataclass(eq=False)
class DraftPhase:
    """A `Phase` that can be edited, with its weights as an array."""

    name: str
    tokens: int
    ramp: int  # its first tokens, over which the weights move from those of the phase before
    weights: np.ndarray  # they sum to 1
    fallback: np.ndarray  # the weights before one source took everything, for when it gives some back


class _Snapshot(NamedTuple):
    phases: list[DraftPhase]
    current: int
    locked: np.ndarray
    max_epochs: float

    def content(self) -> object:
        """What an edit can change. Looking at another phase is no edit."""
        phases = [
            (each.name, each.tokens, each.ramp, each.weights.round(12).tolist()) for each in self.phases
        ]
        return phases, self.locked.tolist(), self.max_epochs


class Draft:
    """Phases over the sources in `sizes`, all NaN if unknown. Changes apply to the `current` phase.

    A mixture with no length, given no `tokens`, is one pass over the sources if `one_pass` says so. Else it
    has no budget, and so no epochs and no second phase.
    """

    def __init__(
        self,
        mixture: Mixture,
        sizes: Mapping[str, float],
        tokens: int | str | None,
        max_epochs: float,
        one_pass: bool = True,
    ) -> None:
        self.names = [name for name, size in sizes.items() if size]
        self.sizes = np.array([sizes[name] for name in self.names], float)
        self.trained: np.ndarray | None = None  # the share of each source's drawn tokens, if any is not all
        self.natural = np.nan_to_num(self.sizes, nan=1)
        self.paths, self.max_epochs = mixture.paths, check_positive("max_epochs", max_epochs)
        if tokens is None and one_pass and not any(phase.tokens for phase in mixture.phases):
            tokens = int(self.sizes.sum())
        self.open(mixture, None if tokens is None else check_budget(tokens))
        self._done = [self._snapshot()]
        self._undone: list[_Snapshot] = []

    def open(self, mixture: Mixture, tokens: int | None) -> None:
        """As in the loader, the last phase fills what the others leave of `tokens`."""
        *first, last = map(self._draft_phase, mixture.over(self.names, strict=False).phases)
        earlier = sum(phase.tokens for phase in first)
        if tokens is not None and tokens <= earlier:
            raise ValueError(
                f"tokens must be over the {format_count(earlier)} that the phases before the last take, "
                f"not {format_count(tokens)}. {_TO_SCALE}"
            )
        if tokens and earlier and last.tokens and last.tokens != tokens - earlier:
            warn(
                f"As in a loader, only the last phase follows the budget, so {last.name!r} opened with "
                f"{format_count(tokens - earlier)} in place of its {format_count(last.tokens)}. {_TO_SCALE}"
            )
        if tokens:
            last.tokens = tokens - earlier
        elif earlier and not last.tokens:
            last.tokens = max(earlier // 10, last.ramp, 1)
            warn(f"Phase {last.name!r} has no length, so it is shown as {format_count(last.tokens)}.")
        self._opened = [*first, last]
        self.reset()

    def reset(self) -> None:
        self.phases = copy.deepcopy(self._opened)
        self.current, self.locked = self.phases[0], np.zeros(len(self.names), bool)

    def end_step(self) -> None:
        """Make all that has changed since the last call one step to undo."""
        now = self._snapshot()
        if now.content() != self._done[-1].content():
            self._done.append(now)
            self._undone.clear()

    @property
    def can_undo(self) -> bool:
        return len(self._done) > 1

    @property
    def can_redo(self) -> bool:
        return bool(self._undone)

    def undo(self) -> None:
        """Go back a step, and to the phase that it changed."""
        if self.can_undo:
            self._undone.append(self._done.pop())
            self._restore(self._done[-1]._replace(current=self._undone[-1].current))

    def redo(self) -> None:
        if self.can_redo:
            self._done.append(self._undone.pop())
            self._restore(self._done[-1])

    @property
    def budget(self) -> int:
        """It is 0 if there is none. When it is set, every phase and ramp keeps its share of the run."""
        return sum(phase.tokens for phase in self.phases)

    @budget.setter
    def budget(self, tokens: int) -> None:
        lengths = [_tidy(phase.tokens * tokens // self.budget) for phase in self.phases[:-1]]
        if lengths and (not all(lengths) or sum(lengths) >= tokens):
            raise ValueError(f"{tokens} tokens are too few for {len(self.phases)} phases.")
        for phase, length in zip(self.phases, [*lengths, tokens - sum(lengths)], strict=True):
            phase.ramp, phase.tokens = phase.ramp and _tidy(phase.ramp * length // phase.tokens), length
        _fit_ramps(self.phases)

    @property
    def schedule(self) -> list[tuple[str, Fraction, Fraction, list[float]]]:
        """The phases apart from the budget: each one's name, its length and ramp as shares, and weights."""
        whole = self.budget or 1
        return [
            (each.name, Fraction(each.tokens or 1, whole), Fraction(each.ramp, whole), each.weights.tolist())
            for each in self.phases
        ]

    @schedule.setter
    def schedule(self, phases: list[tuple[str, Fraction, Fraction, list[float]]]) -> None:
        whole = self.budget
        if whole >= len(phases) or len(phases) == 1:
            self.phases = [
                DraftPhase(
                    name, math.ceil(length * whole), int(ramp * whole), np.array(weights), self.natural
                )
                for name, length, ramp, weights in phases
            ]
            self.current = self.phases[0]
            self.budget = whole  # takes up the rounding

    @property
    def locks(self) -> list[bool]:
        return self.locked.tolist()

    @locks.setter
    def locks(self, locks: list[bool]) -> None:
        self.locked = np.array(locks)

    @property
    def has_epochs(self) -> bool:
        return self.budget > 0 and not np.isnan(self.sizes).any()

    @property
    def shares(self) -> np.ndarray:
        """Each source's share of the whole run."""
        return self._shares_of_phases() @ np.array([phase.weights for phase in self.phases])

    @property
    def drawn(self) -> np.ndarray:
        return self._tokens_at_weights() @ np.array([phase.weights for phase in self.phases])

    @property
    def over_cap(self) -> np.ndarray:
        # A weight set exactly at its cap may be a rounding over.
        return self.drawn / self.sizes > self.max_epochs * (1 + 1e-6)

    def plan(self) -> pd.DataFrame:
        drawn = self.drawn if self.budget else np.full(len(self.names), np.nan)
        table = plan_table(self.names, drawn, self.sizes).assign(weight=self.shares)
        return table if self.trained is None else table.assign(trained_tokens=drawn * self.trained)

    def mixture(self) -> Mixture:
        phases = []
        for phase in self.phases:
            weights = {
                name: share for name, share in zip(self.names, phase.weights.tolist(), strict=True) if share
            }
            phases.append(Phase(phase.name, phase.tokens or None, normalise(weights), phase.ramp or None))
        return Mixture(phases, self.paths)

    def own_share(self) -> float:
        """How much of the run the current phase's weights decide, in it and in the ramp that follows it."""
        return float(self._shares_of_phases()[self.phases.index(self.current)])

    def elsewhere(self) -> np.ndarray:
        """Each source's share of the run that the other phases' weights decide."""
        others = np.array([phase.weights * (phase is not self.current) for phase in self.phases])
        return self._shares_of_phases() @ others

    def caps(self) -> np.ndarray:
        """The most weight that the current phase can give each source, within the epoch cap."""
        if not self.has_epochs:
            return np.ones(len(self.names))
        allowed = self.sizes * self.max_epochs / float(self.budget)
        return np.maximum(allowed - self.elsewhere(), 0) / self.own_share()

    def room_for(self, source: int) -> float:
        """The most weight that the locks leave it."""
        return self.current.weights[source] + self.current.weights[self._free_beside(source)].sum()

    def rebalanced(self, source: int, wanted: np.ndarray) -> np.ndarray:
        """A mixture for each `wanted` weight, in which the other unlocked sources keep their proportions.

        static/tuner_slider.js does the same during a drag.
        """
        weights, others = self.current.weights, self._free_beside(source)
        if not others.any():
            raise ValueError("No other source is free to make up the difference. Unlock one.")
        proportions = (each[others] for each in (weights, self.current.fallback, self.natural))
        shares = next(each for each in proportions if each.any())
        room, rows = self.room_for(source), np.tile(weights, (len(wanted), 1))
        rows[:, source] = np.minimum(wanted, room)
        rows[:, others] = np.outer(room - rows[:, source], shares) / shares.sum()
        return rows

    def set_weight(self, source: int, weight: float) -> None:
        [weights] = self.rebalanced(source, np.array([weight]))
        if weight > weights[source] + 1e-9:
            warn(f"The locked sources leave only {weights[source]:.1%}.")
        if self.current.weights[self._free_beside(source)].any():
            self.current.fallback = self.current.weights
        self.current.weights = weights

    def set_shares(self, shares: MixtureLike, capped: bool = False) -> None:
        """Split what the locks leave in these proportions, and within the epoch cap if `capped`."""
        [wanted] = map(self._draft_phase, load_mixture(shares).over(self.names, strict=False).phases)
        caps = self.caps() if capped else np.ones(len(self.names))
        weights = np.where(self.locked, self.current.weights, 0.0)
        free = ~self.locked & (wanted.weights > 0)
        if not free.any():
            raise ValueError("Every source that this would use is locked. Unlock some.")
        weights[free] = fill(wanted.weights[free], caps[free], 1 - weights.sum())
        self.current.weights = weights

    def set_length(self, tokens: int) -> None:
        self.current.tokens = tokens
        _fit_ramps(self.phases)

    def set_ramp(self, tokens: int) -> None:
        if tokens and self.current is self.phases[0]:
            raise ValueError("The first phase has no weights to ramp from. Choose a later one.")
        if tokens > self.current.tokens and self.current is not self.phases[-1]:
            raise ValueError(f"A ramp must fit in its phase, which is {format_count(self.current.tokens)}.")
        self.current.ramp = tokens

    def add_phase(self) -> None:
        """The last fifth of the current phase becomes a phase of its own."""
        old = self.current
        if old.tokens < 5:
            raise ValueError("This phase is too short to split. Give it a Length of 5 tokens or more.")
        taken = {phase.name for phase in self.phases}
        names = (f"phase {number}" for number in itertools.count(len(self.phases) + 1))
        self.current = copy.deepcopy(old)
        self.current.name = next(name for name in names if name not in taken)
        self.current.tokens, self.current.ramp = old.tokens // 5, 0
        old.tokens -= self.current.tokens
        self.phases.insert(self.phases.index(old) + 1, self.current)
        _fit_ramps(self.phases)

    def choose_phase(self, index: int) -> None:
        self.current = self.phases[index]

    def rename_phase(self, name: str) -> None:
        if any(phase.name == name for phase in self.phases if phase is not self.current):
            raise ValueError(f"Another phase is named {name!r}. Choose a different name.")
        self.current.name = name or self.current.name

    def remove_phase(self) -> None:
        """Its tokens go to its neighbour."""
        if len(self.phases) == 1:
            raise ValueError("A mixture needs at least one phase.")
        number = self.phases.index(self.current)
        tokens = self.phases.pop(number).tokens
        self.current = self.phases[max(number - 1, 0)]
        self.current.tokens += tokens
        _fit_ramps(self.phases)

    def _free_beside(self, source: int) -> np.ndarray:
        return ~self.locked & (np.arange(len(self.names)) != source)

    def _snapshot(self) -> _Snapshot:
        current = self.phases.index(self.current)
        return copy.deepcopy(_Snapshot(self.phases, current, self.locked, self.max_epochs))

    def _restore(self, snapshot: _Snapshot) -> None:
        self.phases, current, self.locked, self.max_epochs = copy.deepcopy(snapshot)
        self.current = self.phases[min(current, len(self.phases) - 1)]

    def _tokens_at_weights(self) -> np.ndarray:
        return tokens_at_weights([each.tokens for each in self.phases], [each.ramp for each in self.phases])

    def _shares_of_phases(self) -> np.ndarray:
        return self._tokens_at_weights() / float(self.budget) if self.budget else np.ones(1)

    def _draft_phase(self, phase: Phase) -> DraftPhase:
        weights = np.array([phase.weights.get(name, 0.0) for name in self.names])
        return DraftPhase(phase.name, phase.tokens or 0, phase.ramp or 0, weights, self.natural)


def _fit_ramps(phases: list[DraftPhase]) -> None:
    """After a change of lengths or order, since the loader takes only ramps that fit."""
    if phases[0].ramp:
        warn(f"Phase {phases[0].name!r} is now the first, so its ramp is removed.")
        phases[0].ramp = 0
    for phase in phases[:-1]:  # the last runs on
        if phase.ramp > phase.tokens:
            warn(f"The ramp of {phase.name!r} is shortened to the phase's {format_count(phase.tokens)}.")
            phase.ramp = phase.tokens


def _tidy(tokens: int) -> int:
    """2,000,000 for 1,999,999, which is what scaling a whole number of tokens leaves of a round share."""
    rounded = int(float(f"{tokens:.3g}"))
    return rounded if math.isclose(rounded, tokens, rel_tol=1e-5) else tokens
