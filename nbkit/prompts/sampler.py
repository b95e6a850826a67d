"""Which rows a rank holds at a step: a pure function of the seed, the epoch and the step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbkit.errors import some, warn
from nbkit.order import derive_key, permute, random_bits
from nbkit.quantities import parse_number

Weights = Sequence[float] | Mapping[str | Path, float]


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

    def rows(self, epoch: int, steps: range) -> np.ndarray:
        """This rank's batches at those steps, end to end."""
        firsts = np.arange(steps.start, steps.stop, steps.step) * self.global_batch
        # The last batch is short, and is shared out evenly. If it has fewer rows than there are ranks,
        # it runs on into the epoch's first rows: a rank with nothing would leave the others waiting.
        counts = np.clip(self.total - firsts, self.world_size, self.global_batch)
        starts, stops = (firsts + counts * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return self._rows_at(epoch, np.concatenate([*map(np.arange, starts, stops)]) % self.total)

    def _rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not self.shuffle:
            return positions
        slots = permute(derive_key(self.seed, "prompts", epoch), positions, self.total)
        if self.quotas is None:
            return slots
        # A file's draws are counted on through the epochs, and each lap of the file is a new shuffle.
        sizes, quotas = np.array(self.sizes), np.array(self.quotas)
        files = quotas.cumsum().searchsorted(slots, "right")
        laps, places = np.divmod(slots - quotas.cumsum()[files] + (epoch + 1) * quotas[files], sizes[files])
        keys = random_bits(random_bits(derive_key(self.seed, "files"), files), laps)
        return (sizes.cumsum() - sizes)[files] + permute(keys, places, sizes[files])


def quotas_of(weights: Weights, paths: list[Path], sizes: list[int]) -> list[int]:
    """An epoch's draws from each file, in whole rows that add up to the number of rows."""
    if isinstance(weights, Mapping):  # by path or by file name
        named = {Path(name): weight for name, weight in weights.items()}
        keys = [path if path in named else Path(path.name) for path in paths]
        weights = [named[key] for key in keys] if set(keys) == set(named) else []
    if len(weights) != len(paths):
        raise ValueError(f"weights must have one number for each of these files: {some(paths)}")
    shares = np.array([parse_number(weight, "weights") for weight in weights])
    if shares.min() < 0 or not shares.any() or shares[np.equal(sizes, 0)].any():
        raise ValueError("weights must not be negative or all 0, and an empty file's must be 0")
    quotas = np.diff(np.rint(shares.cumsum() / shares.sum() * sum(sizes)), prepend=0).astype(int)
    if unseen := [paths[file] for file in np.flatnonzero((shares > 0) & (quotas == 0))]:
        warn(f"Files never drawn, as they weigh under one row an epoch: {len(unseen):,} ({some(unseen)}).")
    return quotas.tolist()
