"""Which source helps which target: what each loss does when one source is given more weight."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.weights.predictor import Predictor, find_names, loss_model
from nbkit.analysis.weights.run_tables import read_weights
from nbkit.core.errors import DataError, some

_STEP = 0.25  # of the range of weights that there is evidence for


class Effects(NamedTuple):
    """Each table has a column a source."""

    steps: pd.DataFrame  # its weight "before" and "after"
    change: pd.DataFrame  # a row a target, in that target's own units
    margin: pd.DataFrame  # half the width of the interval for the change on average, without a run's noise
    signs: np.ndarray  # by target: 1 if lower is better, and -1 if higher is


def starting_weights(predictor: Predictor, weights: Mapping[str, float] | None) -> np.ndarray:
    """In the order of the predictor's sources. The default is where a search for the best starts."""
    if weights is None:
        return loss_model(predictor).prior
    written = read_weights(pd.DataFrame([dict(weights)])).iloc[0]
    shares = written[written > 0].to_dict()
    start = np.zeros(len(predictor.sources))
    for name, place in zip(shares, find_names(shares, predictor.sources), strict=True):
        if place is None:
            raise DataError(f"There is no source {name!r}, only {some(predictor.sources, 20)}.")
        start[place] = shares[name]
    return start


def source_effects(predictor: Predictor, weights: np.ndarray) -> Effects:
    """Raise each source in turn from `weights`, which are in the order of the predictor's sources.

    A step that would pass the evidence starts lower down. The others make room in proportion.
    """
    model = loss_model(predictor)
    low, high = model.support()
    step = _STEP * (high - low)
    before = np.clip(weights, low, high - step)
    changes, margins = [], []
    for source in range(len(weights)):
        start, end = _with_weight(weights, model.prior, source, before[source] + [0, step[source]])
        change = model.change(np.array([end, start]), start, model.signs)
        whole, noise = change.margin[:, :-1]  # two runs of one mixture differ by noise alone
        changes.append(change.estimate[0, :-1])
        margins.append(np.sqrt(np.maximum(whole**2 - noise**2, 0)))
    return Effects(
        pd.DataFrame([before, before + step], ["before", "after"], predictor.sources),
        pd.DataFrame(changes, predictor.sources, predictor.targets).T,
        pd.DataFrame(margins, predictor.sources, predictor.targets).T,
        model.signs,
    )


def _with_weight(weights: np.ndarray, prior: np.ndarray, source: int, wanted: np.ndarray) -> np.ndarray:
    """A mixture for each `wanted` weight. If the source had everything, the others share by `prior`."""
    own = np.arange(len(weights)) == source
    others = np.where(own, 0, weights if weights[~own].any() else prior)
    if not others.any():
        return np.tile(weights, (len(wanted), 1))
    return np.outer(wanted, own) + np.outer(1 - wanted, others / others.sum())
