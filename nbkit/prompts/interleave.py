"""Whose turn it is, among groups with weights.

A group of weight w draws at the times (due + j) / w, for j = 0, 1, …, and the groups take turns in order of
time. So any stretch, such as a batch, has close to its share of each. `due` carries a group's wait over a
change of weights, so a rare group still gets its turn when they change at every step. Draws a to b cost a
sort of about b − a + groups times, wherever they lie.
"""

from typing import NamedTuple

import numpy as np

from nbkit.core.order import ranges


class Turns(NamedTuple):
    groups: np.ndarray
    counts: np.ndarray  # how many turns that group has had before

    @staticmethod
    def between(starts: np.ndarray, stops: np.ndarray) -> "Turns":
        """Each group's turns from its start to its stop, a group after another."""
        lengths = stops - starts
        return Turns(np.arange(len(lengths)).repeat(lengths), ranges(starts, lengths))


class Interleave(NamedTuple):
    weights: np.ndarray  # they add up to 1, and some may be 0
    due: np.ndarray  # how long each group has yet to wait, from 0 to 1 of the gap between its turns

    def at(self, positions: np.ndarray) -> Turns:
        first, turns, _ = self._around(positions.min(), positions.max())
        within = positions - first.sum()
        return Turns(turns.groups[within], turns.counts[within])

    def after(self, draws: int) -> tuple[np.ndarray, np.ndarray]:
        """How many of the first `draws` turns each group has, and what `due` then is."""
        if not draws:
            return np.zeros(len(self.due), np.int64), self.due
        first, turns, times = self._around(draws - 1, draws - 1)
        taken = draws - first.sum()
        counts = first + np.bincount(turns.groups[:taken], minlength=len(first))
        return counts, np.clip(self.due + counts - times[taken - 1] * self.weights, 0, 1)

    def _around(self, low: int, high: int) -> tuple[np.ndarray, Turns, np.ndarray]:
        """Each group's turns before a run that covers those positions, that run, and its times."""
        margin = len(self.weights) + 2  # by time t, each group is within one turn of its share of t
        first, last = self._turns_before(max(0, low - margin)), self._turns_before(high + margin)
        groups, counts = Turns.between(first, last)
        times = (self.due[groups] + counts) / self.weights[groups]
        order = times.argsort(kind="stable")
        return first, Turns(groups[order], counts[order]), times[order]

    def _turns_before(self, time: int) -> np.ndarray:
        return np.ceil(time * self.weights - self.due).clip(min=0).astype(np.int64)
