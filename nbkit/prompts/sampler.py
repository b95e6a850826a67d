"""Which rows a rank holds at a step: a pure function of the seed, the epoch and the step."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nbkit.core.order import derive_key, permute, random_bits, ranges
from nbkit.prompts.interleave import Turns

_BLOCK = 1 << 16  # rows that are shuffled at a time, as that takes several times their size


@dataclass(frozen=True)
class Sampler:
    """An epoch is one shuffle of all the rows, cut into global batches that the ranks share out in order."""

    sizes: list[int]  # rows in each file
    batch_size: int
    rank: int = 0
    world_size: int = 1
    seed: int = 0
    shuffle: bool = True
    quotas: list[int] | None = None  # draws from each file in an epoch; None is each row once

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def steps(self) -> int:
        return math.ceil(self.total / self.global_batch)

    def steps_in(self, epoch: int) -> int:
        return self.steps

    def rows(self, epoch: int, runs: Iterable[range]) -> Iterator[np.ndarray]:
        """For each run of steps, this rank's batches end to end."""
        for steps in runs:
            yield self.rows_at(epoch, self.positions(steps, self.total) % self.total)

    def positions(self, steps: range, draws: int, first_step: int = 0) -> np.ndarray:
        """This rank's share of those steps, as positions among an epoch's `draws` from `first_step` on."""
        firsts = (np.arange(steps.start, steps.stop, steps.step) - first_step) * self.global_batch
        # The last batch is short, and is shared out evenly. If it has fewer rows than there are ranks,
        # it runs on past the epoch's end: a rank with nothing would leave the others waiting.
        counts = np.clip(draws - firsts, self.world_size, self.global_batch)
        starts = firsts + counts * self.rank // self.world_size
        stops = firsts + counts * (self.rank + 1) // self.world_size
        return ranges(starts, stops - starts)

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not self.shuffle:
            return positions
        slots = permute(derive_key(self.seed, "prompts", epoch), positions, self.total)
        if self.quotas is None:
            return slots
        # A file's draws are counted on through the epochs, and each lap of the file is a new shuffle.
        quotas = np.array(self.quotas)
        first_slots = quotas.cumsum() - quotas
        files = quotas.cumsum().searchsorted(slots, "right")
        return self._drawn(files, epoch * quotas[files] + slots - first_slots[files])

    def pending(self, epoch: int, taken: int) -> np.ndarray:
        """Whether each row is among the least drawn of its file, after the first `taken` draws of an epoch.

        Without quotas, that is whether the epoch has yet to draw it.
        """
        times = np.zeros(self.total, np.int64)
        for positions in _blocks(taken):
            np.add.at(times, self.rows_at(epoch, positions), 1)
        if self.quotas is None:
            return times == 0
        earlier = epoch * np.array(self.quotas)
        unfinished_laps = Turns.between(earlier - earlier % np.maximum(self.sizes, 1), earlier)
        times[self._drawn(*unfinished_laps)] += 1
        by_file = np.split(times, np.cumsum(self.sizes)[:-1])
        return np.concatenate([counts == counts.min() for counts in by_file if counts.size])

    def _drawn(self, files: np.ndarray, draws: np.ndarray) -> np.ndarray:
        sizes = np.array(self.sizes)
        first_rows = sizes.cumsum() - sizes
        laps, within_lap = np.divmod(draws, sizes[files])
        file_keys = random_bits(derive_key(self.seed, "files"), files)
        lap_keys = random_bits(file_keys, laps)
        return first_rows[files] + permute(lap_keys, within_lap, sizes[files])


@functools.lru_cache(maxsize=2)  # every change needs this epoch's, and the prefetch thread the next one's
def whole_order(total: int, seed: int, shuffle: bool, epoch: int) -> np.ndarray:
    """All the rows of an epoch without quotas."""
    sampler = Sampler([total], batch_size=1, seed=seed, shuffle=shuffle)
    order = np.empty(total, np.min_scalar_type(total))
    for positions in _blocks(total):
        order[positions] = sampler.rows_at(epoch, positions)
    return order


def _blocks(count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, _BLOCK):
        yield np.arange(start, min(start + _BLOCK, count))
