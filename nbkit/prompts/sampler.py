"""Which prompt each draw of an epoch is: a pure function of the seed, the epoch and the draw's position.

A run begins as a `Shuffle`. Excluding prompts or changing weights turns that into a `Schedule`, which holds
two flags a prompt and no history, and is a pure function again from there on. Saved states pin this
arithmetic, so it must not change.
"""

import base64
import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.order import derive_key, permute, random_bits, ranges

_BLOCK = 1 << 16  # draws that are worked out at a time, as that takes several times their size


@dataclass(frozen=True)
class Shuffle:
    """An epoch is one shuffle of all the prompts, or with `quotas`, of so many draws from each file."""

    sizes: tuple[int, ...]  # prompts in each file
    global_batch: int
    seed: int
    is_shuffled: bool = True  # or else an epoch is in the order of the files
    quotas: tuple[int, ...] | None = None

    @property
    def total(self) -> int:
        return sum(self.sizes)

    def extent(self, epoch: int) -> tuple[int, int]:
        """The first step that it knows of an epoch, and the draws from there on."""
        return 0, self.total

    def draw(self, epoch: int, runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The prompts at each run of positions among those draws. Past the end, they begin again."""
        return (self.at(epoch, positions % self.total) for positions in runs)

    def at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not self.is_shuffled:
            return positions
        slots = permute(derive_key(self.seed, "prompts", epoch), positions, self.total)
        if self.quotas is None:
            return slots
        quotas = np.array(self.quotas)
        first_slots = quotas.cumsum() - quotas
        files = quotas.cumsum().searchsorted(slots, "right")
        return self._prompts_of(Turns(files, epoch * quotas[files] + slots - first_slots[files]))

    def from_step(self, epoch: int, step: int) -> "Schedule":
        """The schedule that goes on from there. Pending are the prompts least drawn of their file."""
        taken = step * self.global_batch
        times = np.zeros(self.total, np.int64)
        for positions in _blocks(taken):
            np.add.at(times, self.at(epoch, positions), 1)
        pending = times == 0
        if self.quotas is not None:
            earlier = epoch * np.array(self.quotas)
            unfinished_passes = Turns.between(earlier - earlier % np.maximum(self.sizes, 1), earlier)
            times[self._prompts_of(unfinished_passes)] += 1
            by_file = np.split(times, np.cumsum(self.sizes)[:-1])
            pending = np.concatenate([counts == counts.min() for counts in by_file if counts.size])
        return Schedule(self, epoch, step, self.total - taken, np.ones(self.total, bool), pending)

    def _prompts_of(self, turns: "Turns") -> np.ndarray:
        """A file's turns are counted on through the epochs, and each pass over it is a new shuffle."""
        sizes, files = np.array(self.sizes), turns.groups
        passes, positions = np.divmod(turns.counts, sizes[files])
        keys = random_bits(random_bits(derive_key(self.seed, "files"), files), passes)
        return (sizes.cumsum() - sizes)[files] + permute(keys, positions, sizes[files])


@dataclass(frozen=True, eq=False)
class Schedule:
    """From one step on, an epoch is the shuffle's own order, less the excluded prompts."""

    shuffle: Shuffle
    epoch: int
    step: int
    left: int  # draws from that step to the end of its epoch
    included: np.ndarray
    pending: np.ndarray  # included, and not yet drawn in this epoch

    @cached_property
    def total(self) -> int:
        """The draws in each later epoch."""
        return _count(self.included)

    def extent(self, epoch: int) -> tuple[int, int]:
        if epoch == self.epoch:
            return self.step, self.left
        return 0, self.total if epoch > self.epoch else 0

    def draw(self, epoch: int, runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        order, batch = self._order(epoch), self.shuffle.global_batch
        beginning = np.resize(order[self.included[order]][:batch], batch)
        queue = np.concatenate([order[self._pending_in(epoch)[order]], beginning])
        for positions in runs:
            yield queue[positions].astype(np.int64)

    def from_step(self, epoch: int, step: int) -> Self:
        """The schedule that starts at a later step, with all that lies between counted as drawn."""
        first_step, draws = self.extent(epoch)
        taken = (step - first_step) * self.shuffle.global_batch
        return replace(self._after(epoch, taken), epoch=epoch, step=step, left=draws - taken)

    def can_draw(self) -> bool:
        return self.total > 0

    def without(self, prompts: np.ndarray) -> Self:
        included, pending = self.included.copy(), self.pending.copy()
        included[prompts] = pending[prompts] = False
        gone = _count(self.pending) - _count(pending)
        left = max(0, self.left - gone) if self.step else _count(included)
        return replace(self, included=included, pending=pending, left=left)

    def weighted(self, groups: np.ndarray, weights: np.ndarray) -> "WeightedSchedule":
        """Each group goes on with its pass."""
        due = random_bits(derive_key(self.shuffle.seed, "turns"), np.arange(len(weights))) / 2.0**64
        common = {field.name: getattr(self, field.name) for field in fields(Schedule)}
        return WeightedSchedule(**common, groups=groups, weights=weights, due=due)

    def state(self) -> dict[str, Any]:
        """As plain JSON. In the epoch's order, what was drawn is one run, which packs to nearly nothing."""
        return {
            "epoch": self.epoch,
            "step": self.step,
            "left": self.left,
            "included": _packed(self.included),
            "pending": _packed(self.pending[self._order(self.epoch)]),
            "weights": None,
            "due": None,
        }

    def _after(self, epoch: int, taken: int) -> Self:
        """With the first `taken` of an epoch's draws no longer pending."""
        order, pending = self._order(epoch), self._pending_in(epoch).copy()
        pending[order[pending[order]][:taken]] = False
        return replace(self, pending=pending)

    def _pending_in(self, epoch: int) -> np.ndarray:
        return self.pending if epoch == self.epoch else self.included

    def _order(self, epoch: int) -> np.ndarray:
        return _whole_epoch(replace(self.shuffle, quotas=None), epoch)


@dataclass(frozen=True, eq=False)
class WeightedSchedule(Schedule):
    """Groups of prompts take turns by their weights, and each goes through its own in shuffled passes.

    The passes run on through changes and epochs. So `pending` is what a group's current pass has not
    reached, and an epoch is only a number of draws.
    """

    groups: np.ndarray  # each prompt's
    weights: np.ndarray  # as they were given, even for a group that has no prompt left
    due: np.ndarray  # as Interleave has it

    @property
    def sizes(self) -> np.ndarray:
        """How many prompts each group has left."""
        return self._included_members.sizes

    def draw(self, epoch: int, runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for positions in runs:
            yield self._prompts_of(self._interleave.at(self._draws_before(epoch) + positions))

    def weighted(self, groups: np.ndarray, weights: np.ndarray) -> "WeightedSchedule":
        return replace(self, weights=weights)

    def can_draw(self) -> bool:
        return bool(self.weights[self.sizes > 0].any())

    def unweighted(self) -> Schedule:
        """An epoch that has begun ends with the prompts that their groups' passes had not reached."""
        pending = self.pending if self.step else self.included
        return Schedule(self.shuffle, self.epoch, self.step, _count(pending), self.included, pending)

    def state(self) -> dict[str, Any]:
        return super().state() | {"weights": self.weights.tolist(), "due": self.due.tolist()}

    def _after(self, epoch: int, taken: int) -> Self:
        counts, due = self._interleave.after(self._draws_before(epoch) + taken)
        latest_turns = Turns(np.arange(len(counts)), counts - 1)
        passes, positions = self._passes(latest_turns)
        pending = np.where((passes > 0)[self.groups], self.included, self.pending)
        pass_starts = latest_turns.counts - positions
        pending[self._prompts_of(Turns.between(pass_starts, counts))] = False
        return replace(self, pending=pending, due=due)

    def _order(self, epoch: int) -> np.ndarray:
        return np.arange(self.shuffle.total)

    def _draws_before(self, epoch: int) -> int:
        return 0 if epoch == self.epoch else self.left + (epoch - self.epoch - 1) * self.total

    def _passes(self, turns: "Turns") -> tuple[np.ndarray, np.ndarray]:
        """Each turn's pass and its position there. Pass 0 is what was pending."""
        beyond = turns.counts - self._pending_members.sizes[turns.groups]
        whole_passes, positions = np.divmod(beyond, np.maximum(self.sizes[turns.groups], 1))
        return np.where(beyond < 0, 0, whole_passes + 1), np.where(beyond < 0, turns.counts, positions)

    def _prompts_of(self, turns: "Turns") -> np.ndarray:
        passes, positions = self._passes(turns)
        key = derive_key(self.shuffle.seed, "groups", self.epoch, self.step)
        keys = random_bits(random_bits(key, turns.groups), passes)
        prompts = np.empty(len(passes), np.int64)
        for members, these in ((self._pending_members, passes == 0), (self._included_members, passes > 0)):
            groups, firsts = turns.groups[these], members.sizes.cumsum() - members.sizes
            within = permute(keys[these], positions[these], members.sizes[groups])
            prompts[these] = members.prompts[firsts[groups] + within]
        return prompts

    @cached_property
    def _interleave(self) -> "Interleave":
        weights = np.where(self.sizes > 0, self.weights, 0)
        weights /= weights.max()  # so that no sum overflows
        return Interleave(weights / math.fsum(weights), self.due)

    @cached_property
    def _included_members(self) -> "_Members":
        return self._members(self.included)

    @cached_property
    def _pending_members(self) -> "_Members":
        return self._members(self.pending)

    def _members(self, flags: np.ndarray) -> "_Members":
        prompts = np.flatnonzero(flags)
        groups = self.groups[prompts]
        sizes = np.bincount(groups, minlength=len(self.weights))
        return _Members(prompts[groups.argsort(kind="stable")], sizes)


class _Members(NamedTuple):
    prompts: np.ndarray  # a group after another
    sizes: np.ndarray


class Turns(NamedTuple):
    groups: np.ndarray
    counts: np.ndarray  # how many turns that group has had before

    @staticmethod
    def between(starts: np.ndarray, stops: np.ndarray) -> "Turns":
        """Each group's turns from its start to its stop, a group after another."""
        lengths = stops - starts
        return Turns(np.arange(len(lengths)).repeat(lengths), ranges(starts, lengths))


class Interleave(NamedTuple):
    """A group of weight w has its turns at the times (due + j) / w, for j = 0, 1, …, taken in order of time.

    So any stretch, such as a batch, has close to its share of each group. `due` carries a group's wait over
    a change of weights, so a rare group still gets its turn when they change at every step.
    """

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


def load_schedule(saved: Mapping[str, Any], shuffle: Shuffle, groups: np.ndarray) -> Schedule:
    """The schedule whose `state` that was. `groups` has each prompt's."""
    try:
        included, pending = (_unpacked(saved[name], shuffle.total) for name in ("included", "pending"))
        schedule = Schedule(shuffle, saved["epoch"], saved["step"], saved["left"], included, pending)
        if saved["weights"] is not None:
            weights, due = np.array([saved["weights"], saved["due"]], float)
            return replace(schedule.weighted(groups, weights), due=due)
    except (KeyError, TypeError, ValueError, zlib.error):
        raise DataError("This state's record of excluded prompts is damaged. Use an earlier one.") from None
    pending[schedule._order(schedule.epoch)] = pending.copy()
    return schedule


def _packed(flags: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(flags).tobytes())).decode()


def _unpacked(text: str, total: int) -> np.ndarray:
    data = zlib.decompress(base64.b64decode(text))
    return np.unpackbits(np.frombuffer(data, np.uint8), count=total).astype(bool)


@functools.lru_cache(maxsize=2)  # every change needs this epoch's, and the prefetch thread the next one's
def _whole_epoch(shuffle: Shuffle, epoch: int) -> np.ndarray:
    order = np.empty(shuffle.total, np.min_scalar_type(shuffle.total))
    for positions in _blocks(shuffle.total):
        order[positions] = shuffle.at(epoch, positions)
    return order


def _blocks(count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, _BLOCK):
        yield np.arange(start, min(start + _BLOCK, count))


def _count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))
