"""The search for the best weights, which `best` and the tuner's Optimise share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbkit.analysis.weights.budget import fill
from nbkit.analysis.weights.loss_model import LEVEL, LossModel

PULL = 0.01  # in the loss's own units, for each nat of divergence from the prior
_MOST_STEPS = 300
_VANISHED = 1e-4  # of the weight that a source started with


class Optimum(NamedTuple):
    weights: np.ndarray
    gain: float  # how much lower the sum by importance is estimated to be than at the start
    margin: float  # half the width of the gain's interval

    @property
    def clearly_better(self) -> bool:
        return self.gain > self.margin

    def verdict(self) -> str:
        """What to say of one that is not clearly better."""
        return (
            "No mixture is clearly better than the starting one. The best found gains "
            f"{round(self.gain, 6):z.2g} ± {self.margin:.2g} ({LEVEL:.0%} interval)."
        )


def find_optimum(
    model: LossModel,
    importance: np.ndarray,
    caps: np.ndarray,
    fixed: np.ndarray,
    *,
    start: np.ndarray | None = None,
    prior: np.ndarray | None = None,
    pull: float = PULL,
    shared: np.ndarray | None = None,
    share: float = 1.0,
    elsewhere: np.ndarray | float = 0.0,
) -> Optimum:
    """The weights with the lowest cautious estimate, among those that the model has evidence for.

    The arrays are over the caller's sources. `fixed` is NaN where a weight is free. `shared` is [the
    caller's sources, the model's], true where two are the same. The weights decide `share` of the run, and
    `elsewhere` is each source's share of the run that other phases decide.

    The gain is over `start`, which is by default the nearest to `prior` that the caps and locks allow.
    """
    to_model = np.eye(len(caps)) if shared is None else shared
    if prior is None:
        prior = to_model @ model.prior

    def whole_run(weights: np.ndarray) -> np.ndarray:
        return (elsewhere + share * weights) @ to_model

    low, high = (np.maximum(to_model @ bound - elsewhere, 0) / share for bound in model.support())
    weights = minimise(
        lambda point: model.objective(whole_run(point), importance) / share,
        lambda point: to_model @ model.gradient(whole_run(point), importance),
        prior,
        caps,
        fixed,
        pull,
        (low, high),
    )
    if start is None:
        start = allowed(prior, caps, fixed)
    change = model.change(whole_run(weights)[None], whole_run(start), importance)
    return Optimum(weights, -float(change.estimate[0, -1]), float(change.margin[0, -1]))


def allowed(shares: np.ndarray, caps: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """The fixed weights, and the rest in proportion to `shares` within the caps."""
    weights, free = np.nan_to_num(fixed), np.isnan(fixed) & (shares > 0)
    room = 1 - weights.sum()
    if room > 1e-9:
        weights[free] = fill(shares[free], caps[free], room)
    return weights


def minimise(
    loss: Callable[[np.ndarray], float],
    gradient: Callable[[np.ndarray], np.ndarray],
    prior: np.ndarray,
    caps: np.ndarray,
    fixed: np.ndarray,
    pull: float = PULL,
    support: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Exponentiated gradient descent from `prior`, over the weights where `fixed` is NaN.

    Its steps multiply, so tiny weights move as readily as large ones, and `fill` is its exact projection.
    It stays between the bounds in `support`, as far as the caps and the fixed weights allow.
    """
    if pull < 0:
        raise ValueError(f"pull must be 0 or more, not {pull!r}")
    weights = np.nan_to_num(fixed)
    movable = np.isnan(fixed) & (prior > 0)
    free = movable & (caps > 0)
    room = 1 - weights.sum()
    if abs(room) < 1e-9:
        return weights
    if room < 0 or not movable.any():
        raise ValueError(f"The locked weights sum to {1 - room:.4g}, and no others can make that 1.")
    anchor = prior[free] / prior.sum()
    floors, ceilings = np.zeros(len(prior)), caps.copy()
    if support is not None:
        floors[free], ceilings[free] = _bounds(support[0][free], support[1][free], caps[free], room)

    def project(shares: np.ndarray) -> tuple[np.ndarray, float]:
        """The allowed weights nearest to these shares, and their loss with the pull added."""
        point = weights.copy()
        point[free] = _fill_between(np.maximum(shares, 1e-15), floors[free], ceilings[free], room)
        return point, loss(point) + pull * point[free] @ np.log(point[free] / anchor)

    weights, lowest = project(anchor)
    step, least = 1.0, _VANISHED * weights
    for _ in range(_MOST_STEPS):
        slope = gradient(weights)[free] + pull * np.log(weights[free] / anchor)
        # A weight at a bound may be pressed hard against it, and must not set the others' level.
        inside = ((weights > floors) & (weights < ceilings))[free]
        slope -= np.average(slope, weights=weights[free] * np.where(inside, 1, 1e-9))
        for _ in range(30):
            point, value = project(weights[free] * np.exp(np.clip(-step * slope, -2, 2)))
            if value < lowest - 1e-11:
                break
            step /= 2
        else:
            break
        weights, lowest, step = point, value, step * 1.5
    # Multiplying never reaches 0, and a weight of 1e-11 is only clutter in a file or an export.
    kept = free & ((weights >= least) | (floors > 0))
    if ceilings[kept].sum() >= room:
        weights[free & ~kept] = 0
        weights[kept] = fill(weights[kept], ceilings[kept], room)
    return weights


def _bounds(
    low: np.ndarray, high: np.ndarray, caps: np.ndarray, room: float
) -> tuple[np.ndarray, np.ndarray]:
    """Floors and ceilings that can sum to `room`. The caps are the user's, so the support gives way."""
    floors, ceilings = np.minimum(low, caps), np.minimum(high, caps)
    if floors.sum() > room:
        floors *= room / floors.sum()
    if ceilings.sum() < room:
        return ceilings, caps
    return floors, ceilings


def _fill_between(shares: np.ndarray, floors: np.ndarray, ceilings: np.ndarray, total: float) -> np.ndarray:
    """As `fill`, with no part below its floor."""
    parts = fill(shares, ceilings, total)
    raised = np.zeros(len(shares), bool)
    while (parts < floors).any():  # raising some only lowers the others, so none is raised in vain
        raised |= parts < floors
        parts[raised] = floors[raised]
        if not raised.all():
            parts[~raised] = fill(shares[~raised], ceilings[~raised], max(total - floors[raised].sum(), 0))
    return parts
