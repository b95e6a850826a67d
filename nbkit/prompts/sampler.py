"""Which rows a rank holds at a step: a pure function of the seed, the epoch and the step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbkit.errors import near_match, some, warn
from nbkit.order import derive_key, permute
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
    drop_last: bool = False
    quotas: list[int] | None = None  # draws from each file in an epoch; None is each row once

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def steps(self) -> int:
        return (self.total + (0 if self.drop_last else self.global_batch - 1)) // self.global_batch

    def rows(self, epoch: int, steps: range) -> np.ndarray:
        """This rank's batches at those steps, end to end."""
        firsts = np.arange(steps.start, steps.stop, steps.step) * self.global_batch
        # The last batch is short, and is shared out evenly. If it has fewer rows than there are ranks,
        # it runs on into the epoch's first rows: a rank with nothing would leave the others waiting.
        counts = np.clip(self.total - firsts, self.world_size, self.global_batch)
        starts, stops = (firsts + counts * rank // self.world_size for rank in (self.rank, self.rank + 1))
        positions = (
            np.concatenate([np.arange(*span) for span in zip(starts, stops, strict=True)]) % self.total
        )
        return self._rows_at(epoch, positions)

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
        keys = [
            derive_key(self.seed, "file", *lap) for lap in zip(files.tolist(), laps.tolist(), strict=True)
        ]
        return (sizes.cumsum() - sizes)[files] + permute(np.array(keys, np.uint64), places, sizes[files])


def quotas_of(weights: Weights, paths: list[Path], sizes: list[int]) -> list[int]:
    """An epoch's draws from each file, in whole rows that add up to the number of rows."""
    if isinstance(weights, Mapping):
        groups = [(_files_named(name, paths), weight) for name, weight in weights.items()]
    elif len(weights) == len(paths):
        groups = [([file], weight) for file, weight in enumerate(weights)]
    else:
        raise ValueError(f"there are {len(weights)} weights for {len(paths)} files: {some(paths)}")
    named = [file for files, _ in groups for file in files]
    if wrong := [path for file, path in enumerate(paths) if named.count(file) != 1]:
        raise ValueError(f"weights must name every file exactly once, and do not for {some(wrong)}")
    shares = np.zeros(len(paths))
    for files, value in groups:
        weight, rows = parse_number(value, "weights"), sum(sizes[file] for file in files)
        if weight < 0 or (weight and not rows):
            cause = "is negative" if weight < 0 else "is for a file with no usable rows"
            raise ValueError(f"the weight {value!r} of {paths[files[0]]} {cause}")
        shares[files] = [weight * sizes[file] / max(rows, 1) for file in files]
    if not 0 < shares.sum() < math.inf:
        raise ValueError("at least one weight must be above 0")
    quotas = np.diff(np.rint(shares.cumsum() / shares.sum() * sum(sizes)), prepend=0).astype(int).tolist()
    if unseen := [
        path for path, share, quota in zip(paths, shares, quotas, strict=True) if share and not quota
    ]:
        warn(f"{len(unseen)} files weigh under one row an epoch, and are never drawn: {some(unseen)}")
    return quotas


def _files_named(name: str | Path, paths: list[Path]) -> list[int]:
    """A name is a path, the end of one, or a glob."""
    exact = [file for file, path in enumerate(paths) if path.absolute() == Path(name).expanduser().absolute()]
    if files := exact or [file for file, path in enumerate(paths) if path.match(str(name))]:
        return files
    hint = near_match(name, [path.name for path in paths])
    raise ValueError(f"weights names {str(name)!r}{hint}, which is none of the files: {some(paths)}")
