"""What the count proxy and the mixing law share: predicting for any weights, and finding the best."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nbkit.errors import DataError, near_match, some
from nbkit.mixture.budget import check_budget, epoch_caps, fill
from nbkit.mixture.schedule import MIXTURES
from nbkit.mixture.tables import SizesLike, read_sizes, read_weights
from nbkit.quantities import parse_number
from nbkit.tables import TableLike

Targets = str | Iterable[str] | Mapping[str, float] | None
PULL = 0.01  # in the loss's own units, for each nat of divergence from the prior
_MOST_STEPS = 300
_VANISHED = 1e-4  # of the weight that a source started with


class Predictor:
    """Estimates a loss for each of `targets` from the weights of `sources`."""

    sources: list[str]
    targets: list[str]
    _prior: np.ndarray

    def predict(self, weights: TableLike | Mapping[str, float] | pd.Series) -> pd.DataFrame:
        """A row of losses for each row of weights, or for one mapping. A source left out has weight 0."""
        if isinstance(weights, str):
            weights = MIXTURES.get(weights, weights)
        if isinstance(weights, Mapping | pd.Series):
            weights = pd.DataFrame([dict(weights)])
        table = read_weights(weights)
        table = table.loc[:, table.any()]
        rows = np.zeros((len(table), len(self.sources)))
        rows[:, _places(table.columns, self.sources, "source")] = table.to_numpy()
        self._check_range(rows)
        return pd.DataFrame([self._losses(row) for row in rows], table.index, self.targets)

    def best(
        self,
        targets: Targets = None,
        *,
        sizes: SizesLike | None = None,
        tokens: int | str | None = None,
        max_epochs: float | None = None,
        locked: Mapping[str, float] | None = None,
        prior: Mapping[str, float] | None = None,
        pull: float = PULL,
    ) -> dict[str, float]:
        """The weights with the lowest mean loss on `targets`: a name, several, or {name: importance}.

        Given `sizes` and `tokens`, no source passes `max_epochs` (4 by default). `locked` weights stay as
        they are. `pull` times the KL divergence from `prior` is added to the loss, so that a gain too
        small to trust does not move the answer far.
        """
        fixed = _vector(locked or {}, self.sources, "source", np.nan)
        start = self._prior if prior is None else _vector(prior, self.sources, "source", 0)
        importance = self._importance(targets)
        weights = minimise(
            lambda point: self._losses(point) @ importance,
            lambda point: self._gradient(point, importance),
            start,
            self._caps(sizes, tokens, max_epochs),
            fixed,
            pull,
        )
        self._check_range(weights[None])
        return dict(zip(self.sources, weights.tolist(), strict=True))

    def _losses(self, weights: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _gradient(self, weights: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """Of `_losses(weights) @ importance`."""
        raise NotImplementedError

    def _check_range(self, rows: np.ndarray) -> None:
        """Warn of weights that the estimate should not be trusted for."""

    def _importance(self, targets: Targets) -> np.ndarray:
        if not isinstance(targets, Mapping):
            names = self.targets if targets is None else [targets] if isinstance(targets, str) else targets
            targets = dict.fromkeys(names, 1.0)
        importance = _vector(targets, self.targets, "target", 0)
        if not importance.any():
            raise ValueError(f"Choose at least one target, from {some(self.targets)}.")
        return importance / importance.sum()

    def _caps(self, sizes: SizesLike | None, tokens: Any, max_epochs: float | None) -> np.ndarray:
        if sizes is None and tokens is None and max_epochs is None:
            return np.ones(len(self.sources))
        if sizes is None or tokens is None:
            raise ValueError("An epoch cap needs both sizes and tokens.")
        held = read_sizes(sizes)
        in_order = np.array(list(held.values()))[_places(self.sources, list(held), "size for")]
        return epoch_caps(in_order, check_budget(tokens), 4 if max_epochs is None else max_epochs)


def minimise(
    loss: Callable[[np.ndarray], float],
    gradient: Callable[[np.ndarray], np.ndarray],
    prior: np.ndarray,
    caps: np.ndarray,
    fixed: np.ndarray,
    pull: float = PULL,
) -> np.ndarray:
    """Exponentiated gradient descent from `prior`, over the weights where `fixed` is NaN.

    Its steps multiply, so tiny weights move as readily as large ones, and `fill` is its exact projection.
    """
    if pull < 0:
        raise ValueError(f"pull must be 0 or more, not {pull!r}")
    weights, free = np.nan_to_num(fixed), np.isnan(fixed) & (caps > 0) & (prior > 0)
    room = 1 - weights.sum()
    if abs(room) < 1e-9:
        return weights
    if room < 0 or not (np.isnan(fixed) & (prior > 0)).any():
        raise ValueError(f"The locked weights sum to {1 - room:.4g}, and no others can make that 1.")
    anchor = prior[free] / prior.sum()

    def place(shares: np.ndarray) -> tuple[np.ndarray, float]:
        point = weights.copy()
        point[free] = fill(np.maximum(shares, 1e-15), caps[free], room)
        return point, loss(point) + pull * point[free] @ np.log(point[free] / anchor)

    weights, lowest = place(anchor)
    step, least = 1.0, _VANISHED * weights
    for _ in range(_MOST_STEPS):
        slope = gradient(weights)[free] + pull * np.log(weights[free] / anchor)
        slope -= np.average(slope, weights=weights[free])
        for _ in range(30):
            point, value = place(weights[free] * np.exp(np.clip(-step * slope, -2, 2)))
            if value < lowest - 1e-11:
                break
            step /= 2
        else:
            break
        weights, lowest, step = point, value, step * 1.5
    # Multiplying never reaches 0, and a weight of 1e-11 is only clutter in a file or an export.
    kept = free & (weights >= least)
    if caps[kept].sum() >= room:
        weights[free & ~kept], weights[kept] = 0, fill(weights[kept], caps[kept], room)
    return weights


def find_names(names: Iterable[str], known: Sequence[str]) -> list[int | None]:
    """Where each name is among `known`. Case matters only where it tells two apart."""
    places = {name.lower(): place for place, name in enumerate(known)}
    places |= {name: place for place, name in enumerate(known)}
    return [places.get(name, places.get(name.lower())) for name in map(str, names)]


def _places(names: Collection[str], known: Sequence[str], kind: str) -> list[int]:
    found = find_names(names, known)
    for name, place in zip(names, found, strict=True):
        if place is None:
            raise DataError(f"There is no {kind} {name!r}{near_match(name, known)}, only {some(known, 20)}.")
    return [place for place in found if place is not None]


def _vector(values: Mapping[str, float], known: Sequence[str], kind: str, default: float) -> np.ndarray:
    vector = np.full(len(known), default, float)
    for place, (name, value) in zip(_places(values.keys(), known, kind), values.items(), strict=True):
        vector[place] = parse_number(value, f"{kind} {name!r}")
        if vector[place] < 0:
            raise ValueError(f"{kind} {name!r}: {value!r} is negative. Use 0 or more.")
    return vector
