"""A mixture while it is being tuned: what each of the tuner's controls does to it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbkit.errors import some, warn
from nbkit.mixture.budget import check_budget, check_positive, fill, plan_table
from nbkit.mixture.optimise import Predictor, Targets, find_names, minimise
from nbkit.mixture.proxy import CountProxy
from nbkit.mixture.schedule import Mixture, Phase, normalise
from nbkit.quantities import format_count


@dataclass(eq=False)
class Stage:
    name: str
    tokens: int
    weights: np.ndarray  # over the sources that are there, summing to 1
    missing: dict[str, float]  # as written, so that saving loses nothing


class Draft:
    """Phases over the sources in `sizes`. One is `current`, and changes apply to it."""

    def __init__(
        self, mixture: Mixture, sizes: Mapping[str, int], tokens: int | str | None, max_epochs: float
    ) -> None:
        self.names = [name for name, size in sizes.items() if size]
        self.sizes = np.array([sizes[name] for name in self.names], float)
        self.paths, self.max_epochs = mixture.paths, check_positive("max_epochs", max_epochs)
        self.open(mixture, None if tokens is None else check_budget(tokens))

    def open(self, mixture: Mixture, tokens: int | None) -> None:
        """As in the loader, the last phase fills what the others leave of `tokens`."""
        *first, last = map(self._stage, mixture.spelt_as(self.names).phases)
        earlier = sum(stage.tokens for stage in first)
        if tokens is not None and tokens <= earlier:
            raise ValueError(f"The phases before the last take {format_count(earlier)}. Raise the budget.")
        if tokens is None and earlier and not last.tokens:
            warn(f"Phase {last.name!r} has no length, so it is shown as a tenth of those before it.")
        default = max(earlier // 10, 1) if earlier else int(self.sizes.sum())
        last.tokens = tokens - earlier if tokens else last.tokens or default
        self._opened = [*first, last]
        self.reset()

    def reset(self) -> None:
        self.stages = copy.deepcopy(self._opened)
        self.current, self.locked = self.stages[0], np.zeros(len(self.names), bool)

    @property
    def budget(self) -> int:
        return sum(stage.tokens for stage in self.stages)

    @property
    def drawn(self) -> np.ndarray:
        return np.sum([stage.weights * float(stage.tokens) for stage in self.stages], axis=0)

    def plan(self) -> pd.DataFrame:
        return plan_table(self.names, self.drawn, self.sizes)

    def mixture(self, with_missing: bool = True) -> Mixture:
        phases = []
        for stage in self.stages:
            missing = stage.missing if with_missing else {}
            shares = stage.weights * (1 - sum(missing.values()))
            weights = {name: share for name, share in zip(self.names, shares.tolist(), strict=True) if share}
            phases.append(Phase(stage.name, stage.tokens, normalise(weights | missing)))
        return Mixture(phases, self.paths)

    def set_weight(self, source: int, weight: float) -> None:
        """The other unlocked sources make up the difference, and keep their proportions."""
        weights, others = self.current.weights, ~self.locked
        others[source] = False
        if not others.any():
            raise ValueError("No other source is free to make up the difference. Unlock one.")
        room = weights[source] + weights[others].sum()
        if weight > room + 1e-9:
            warn(f"The locked sources leave only {room:.1%}.")
        shares = weights[others] if weights[others].any() else self.sizes[others]
        weights[source] = min(weight, room)
        weights[others] = (room - weights[source]) * shares / shares.sum()

    def set_shares(self, shares: Mapping[str, float], capped: bool = False) -> None:
        """Split what the locks leave in these proportions, and within the epoch cap if `capped`."""
        stage = self._stage(Phase("", None, normalise(shares)))
        caps = self._caps() if capped else np.ones(len(self.names))
        weights, free = self.current.weights * self.locked, ~self.locked & (stage.weights > 0)
        if not free.any():
            raise ValueError("Every source that this would use is locked. Unlock some.")
        weights[free] = fill(stage.weights[free], caps[free], 1 - weights.sum())
        self.current.weights, self.current.missing = weights, stage.missing

    def set_budget(self, tokens: int) -> None:
        """Every phase keeps its share of the run."""
        before = self.budget
        lengths = [stage.tokens * tokens // before for stage in self.stages[:-1]]
        if not all(lengths):
            raise ValueError(f"{tokens} tokens are too few for {len(self.stages)} phases.")
        for stage, length in zip(self.stages, [*lengths, tokens - sum(lengths)], strict=True):
            stage.tokens = length

    def add_phase(self) -> None:
        """The last fifth of the current phase becomes a phase of its own."""
        old = self.current
        if old.tokens < 5:
            raise ValueError("This phase is too short to split. Lengthen it.")
        self.current = Stage(
            f"phase {len(self.stages) + 1}", old.tokens // 5, old.weights.copy(), old.missing
        )
        old.tokens -= self.current.tokens
        self.stages.insert(self.stages.index(old) + 1, self.current)

    def remove_phase(self) -> None:
        """Its tokens go to its neighbour."""
        if len(self.stages) == 1:
            raise ValueError("A mixture needs at least one phase.")
        number = self.stages.index(self.current)
        tokens = self.stages.pop(number).tokens
        self.current = self.stages[max(number - 1, 0)]
        self.current.tokens += tokens

    def estimate(self, predictor: Predictor) -> dict[str, float]:
        """Each target's loss, from the whole run's mix. No predictor knows the order of phases."""
        places, weights = self._places(predictor), self.drawn / float(self.budget)
        if unknown := [self.names[i] for i in np.flatnonzero((places < 0) & (weights > 0))]:
            warn(f"The law's runs had no {some(unknown)}. Set them to 0 to see an estimate.")
            return {}
        if isinstance(predictor, CountProxy):
            predictor.tokens = self.budget
        weights = np.bincount(places + 1, weights, len(predictor.sources) + 1)[1:]
        predictor._check_range(weights[None])
        return dict(zip(predictor.targets, predictor._losses(weights).tolist(), strict=True))

    def optimise(self, predictor: Predictor, targets: Targets) -> None:
        """The best weights for the current phase, given what the other phases draw."""
        importance, share = predictor._importance(targets), self.current.tokens / self.budget
        elsewhere = self._elsewhere() / float(self.budget)
        theirs = self._places(predictor)[:, None] == np.arange(len(predictor.sources))  # ours by theirs

        def whole_run(weights: np.ndarray) -> np.ndarray:
            return (elsewhere + share * weights) @ theirs

        self.current.weights = minimise(
            lambda weights: predictor._losses(whole_run(weights)) @ importance / share,
            lambda weights: theirs @ predictor._gradient(whole_run(weights), importance),
            theirs @ predictor._prior,
            self._caps(),
            np.where(self.locked, self.current.weights, np.nan),
        )
        self.current.missing = {}

    def _places(self, predictor: Predictor) -> np.ndarray:
        """Where each source is among the predictor's, or -1."""
        return np.array([-1 if at is None else at for at in find_names(self.names, predictor.sources)])

    def _elsewhere(self) -> np.ndarray:
        return np.maximum(self.drawn - self.current.weights * float(self.current.tokens), 0)

    def _caps(self) -> np.ndarray:
        return np.maximum(self.sizes * self.max_epochs - self._elsewhere(), 0) / float(self.current.tokens)

    def _stage(self, phase: Phase) -> Stage:
        weights = np.array([phase.weights.get(name, 0.0) for name in self.names])
        missing = {name: share for name, share in phase.weights.items() if share and name not in self.names}
        if not weights.any():
            raise ValueError(f"None of {some(missing)} is among the sources, which are {some(self.names)}.")
        return Stage(phase.name, phase.tokens or 0, weights / weights.sum(), missing)
