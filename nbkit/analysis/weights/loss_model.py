"""The arithmetic that the count proxy and the mixing law each supply, for the optimiser and the tuner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEVEL = 0.9


class Change(NamedTuple):
    """[n, targets + 1]: each target in its own units and sign, and last their sum by importance."""

    estimate: np.ndarray
    margin: np.ndarray  # half the interval's width. It is 0 from a model that has no error bars


class LossModel(ABC):
    """It takes arrays, in the order of the predictor's sources and targets.

    An `importance` has a number a target, which is negative where higher is better. So the sum of the
    losses by importance is always to be lowered.
    """

    prior: np.ndarray  # the weights that a search starts from, and is pulled towards
    signs: np.ndarray  # by target: 1 if lower is better, and -1 if higher is
    has_intervals = False

    @abstractmethod
    def losses(self, rows: np.ndarray) -> np.ndarray:
        """Weights [n, sources] to losses [n, targets]."""

    @abstractmethod
    def gradient(self, weights: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """Of `objective`, by each weight."""

    def objective(self, weights: np.ndarray, importance: np.ndarray) -> float:
        """What a search lowers: one mixture's losses summed by importance, plus any allowance for doubt."""
        return self.losses(weights[None])[0] @ importance

    def change(self, rows: np.ndarray, start: np.ndarray, importance: np.ndarray) -> Change:
        """How a run of each row would differ from a run of the weights `start`."""
        changes = self.losses(rows) - self.losses(start[None])
        estimate = np.column_stack([changes, changes @ importance])
        return Change(estimate, np.zeros_like(estimate))

    def support(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most weight of each source that there is evidence for."""
        return np.zeros(len(self.prior)), np.ones(len(self.prior))

    def unlike_units(self, chosen: np.ndarray) -> np.ndarray | None:
        """Each target's spread, if the `chosen` ones cannot be averaged as they are."""
        return None

    def check_range(self, rows: np.ndarray, sources: Sequence[str]) -> None:
        """Warn of rows of weights that the estimate should not be trusted for."""
        return

    def sizes_and_budget(self) -> tuple[np.ndarray, int] | None:
        """Those of the run that is modelled, if the model knows them."""
        return None
