"""The stream from the latest change on, for a loader that draws groups of prompts by their weights.

The groups take turns, and each goes through its prompts in shuffled passes that run on through changes and
epochs. So `pending` is what a group's current pass has not reached, and an epoch is only a number of draws.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from nbkit.core.order import derive_key, permute, random_bits
from nbkit.prompts.interleave import Interleave, Turns
from nbkit.prompts.schedule import Schedule, count


class _Members(NamedTuple):
    """Some of the prompts, a group after another."""

    rows: np.ndarray
    sizes: np.ndarray

    def shuffled(self, keys: np.ndarray, groups: np.ndarray, positions: np.ndarray) -> np.ndarray:
        firsts = self.sizes.cumsum() - self.sizes
        return self.rows[firsts[groups] + permute(keys, positions, self.sizes[groups])]


@dataclass(frozen=True, eq=False)
class WeightedSchedule(Schedule):
    of_row: np.ndarray  # each prompt's group
    weights: np.ndarray  # as they were given, even for a group that has no prompt left
    due: np.ndarray  # as Interleave has it

    @property
    def group_sizes(self) -> np.ndarray:
        return self._included_members.sizes

    def unweighted(self) -> Schedule:
        """An epoch that has begun ends with the prompts that their groups' passes had not reached."""
        pending = self.pending if self.step else self.included
        return Schedule(self.sampler, self.epoch, self.step, count(pending), self.included, pending)

    def _draw(self, epoch: int, runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for positions in runs:
            yield self._rows_of(self._interleave.at(self._draws_before(epoch) + positions))

    def _after(self, epoch: int, taken: int) -> Self:
        counts, due = self._interleave.after(self._draws_before(epoch) + taken)
        latest_turns = Turns(np.arange(len(counts)), counts - 1)
        passes, positions = self._passes(latest_turns)
        pending = np.where((passes > 0)[self.of_row], self.included, self.pending)
        pass_starts = latest_turns.counts - positions
        pending[self._rows_of(Turns.between(pass_starts, counts))] = False
        return replace(self, pending=pending, due=due)

    def _draws_before(self, epoch: int) -> int:
        return 0 if epoch == self.epoch else self.left + (epoch - self.epoch - 1) * self.total

    def _passes(self, turns: Turns) -> tuple[np.ndarray, np.ndarray]:
        """Each turn's pass and its position there. Pass 0 is what was pending."""
        beyond = turns.counts - self._pending_members.sizes[turns.groups]
        whole_passes, positions = np.divmod(beyond, np.maximum(self.group_sizes[turns.groups], 1))
        return np.where(beyond < 0, 0, whole_passes + 1), np.where(beyond < 0, turns.counts, positions)

    def _rows_of(self, turns: Turns) -> np.ndarray:
        passes, positions = self._passes(turns)
        key = derive_key(self.sampler.seed, "groups", self.epoch, self.step)
        keys = random_bits(random_bits(key, turns.groups), passes)
        rows = np.empty(len(passes), np.int64)
        for members, these in ((self._pending_members, passes == 0), (self._included_members, passes > 0)):
            rows[these] = members.shuffled(keys[these], turns.groups[these], positions[these])
        return rows

    @cached_property
    def _interleave(self) -> Interleave:
        weights = np.where(self.group_sizes > 0, self.weights, 0)
        weights /= weights.max()  # so that no sum overflows
        return Interleave(weights / math.fsum(weights), self.due)

    @cached_property
    def _included_members(self) -> _Members:
        return self._members(self.included)

    @cached_property
    def _pending_members(self) -> _Members:
        return self._members(self.pending)

    def _members(self, flags: np.ndarray) -> _Members:
        rows = np.flatnonzero(flags)
        groups = self.of_row[rows]
        sizes = np.bincount(groups, minlength=len(self.weights))
        return _Members(rows[groups.argsort(kind="stable")], sizes)


def weighted(schedule: Schedule, of_row: np.ndarray, weights: np.ndarray) -> WeightedSchedule:
    """Each group goes on with its pass, and with its wait if it has one."""
    if isinstance(schedule, WeightedSchedule):
        return replace(schedule, weights=weights)
    due = random_bits(derive_key(schedule.sampler.seed, "turns"), np.arange(len(weights))) / 2.0**64
    common = {field.name: getattr(schedule, field.name) for field in fields(Schedule)}
    return WeightedSchedule(**common, of_row=of_row, weights=weights, due=due)
