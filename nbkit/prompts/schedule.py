"""The stream from the latest change on, for a loader that has excluded prompts.

A change is folded in as it is made, so a schedule holds two flags a prompt and no history, and costs a few
passes over those flags. From there on a batch is a pure function of the epoch and the step again.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from nbkit.prompts.sampler import Sampler, whole_order


@dataclass(frozen=True, eq=False)
class Schedule:
    """An epoch is the sampler's own order, less the excluded prompts."""

    sampler: Sampler
    epoch: int
    step: int
    left: int  # draws from that step to the end of its epoch
    included: np.ndarray
    pending: np.ndarray  # included, and not yet drawn in this epoch

    @staticmethod
    def starting(sampler: Sampler, epoch: int = 0, step: int = 0) -> "Schedule":
        """With every prompt in, and with pending what `sampler` has yet to draw there."""
        taken = step * sampler.global_batch
        included, pending = np.ones(sampler.total, bool), sampler.pending(epoch, taken)
        return Schedule(sampler, epoch, step, sampler.total - taken, included, pending)

    @cached_property
    def total(self) -> int:
        """The draws in each later epoch."""
        return count(self.included)

    @property
    def steps(self) -> int:
        return self.steps_in(self.epoch + 1)

    def steps_in(self, epoch: int) -> int:
        if epoch < self.epoch:
            return 0
        first_step, draws = self._extent(epoch)
        return first_step + math.ceil(draws / self.sampler.global_batch)

    def rows(self, epoch: int, runs: Iterable[range]) -> Iterator[np.ndarray]:
        """For each run of steps, this rank's batches end to end."""
        first_step, draws = self._extent(epoch)
        positions = (self.sampler.positions(steps, draws, first_step) for steps in runs)
        return self._draw(epoch, positions)

    def at(self, epoch: int, step: int) -> Self:
        """The schedule that starts at a later batch, with all that lies between counted as drawn."""
        first_step, draws = self._extent(epoch)
        taken = (step - first_step) * self.sampler.global_batch
        return replace(self._after(epoch, taken), epoch=epoch, step=step, left=draws - taken)

    def without(self, rows: np.ndarray) -> Self:
        included, pending = self.included.copy(), self.pending.copy()
        included[rows] = pending[rows] = False
        gone = count(self.pending) - count(pending)
        left = max(0, self.left - gone) if self.step else count(included)
        return replace(self, included=included, pending=pending, left=left)

    def order(self, epoch: int) -> np.ndarray:
        """Every prompt, excluded or not, in the order of an epoch with no weights."""
        return whole_order(self.sampler.total, self.sampler.seed, self.sampler.shuffle, epoch)

    def _extent(self, epoch: int) -> tuple[int, int]:
        """The first step that it knows of an epoch, and the draws from there on."""
        return (self.step, self.left) if epoch == self.epoch else (0, self.total)

    def _draw(self, epoch: int, runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The rows at each run of positions among those draws."""
        order = self.order(epoch)
        # An epoch's first prompts fill a last batch that has fewer than there are ranks.
        filling = np.resize(order[self.included[order]][: self.sampler.world_size], self.sampler.world_size)
        queue = np.concatenate([order[self._pending_in(epoch)[order]], filling])
        for positions in runs:
            yield queue[positions].astype(np.int64)

    def _after(self, epoch: int, taken: int) -> Self:
        """With the first `taken` of those draws no longer pending."""
        order, pending = self.order(epoch), self._pending_in(epoch).copy()
        pending[order[pending[order]][:taken]] = False
        return replace(self, pending=pending)

    def _pending_in(self, epoch: int) -> np.ndarray:
        return self.pending if epoch == self.epoch else self.included


def count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))
