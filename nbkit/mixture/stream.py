"""From step numbers to compact batches.

NumPy's cost for a call rivals its cost for a small batch. So rows are located thousands at a time, and
read and split into documents a few batches at a time.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbkit.device import Compact
from nbkit.mixture.batch import batch_type, expand_on_cpu, expand_on_device
from nbkit.mixture.documents import document_runs, indexed_starts
from nbkit.mixture.maps import MappedShards
from nbkit.mixture.sampler import Sampler

_LOCATE_ROWS = 1 << 13
_READ_TOKENS = 1 << 18
_MOST_MAPS = 1 << 14  # Linux allows a process 65,530


class Stream:
    def __init__(self, sampler: Sampler, eos_id: int, B: int, rank: int, world_size: int) -> None:
        self.sampler = sampler
        self._eos_id, self._B, self._rank, self._world_size = eos_id, B, rank, world_size
        self._mapped: MappedShards | None = None
        delimiters = np.array([source.delimiter for source in sampler.owners])
        self._after, self._indexed = delimiters == "after", delimiters == "index"
        closing, opening = (eos_id if side in delimiters else -1 for side in ("after", "before"))
        self._marks = None if self._indexed.any() else (closing, opening)

    def locate(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """Shard numbers and offsets of this rank's rows in these steps."""
        first_rows = np.array([(step * self._world_size + self._rank) * self._B for step in steps])
        return self.sampler.locate((first_rows[:, None] + np.arange(self._B)).ravel())

    def batches(self, epoch: int, steps: range) -> Iterator[Compact]:
        done, most = 0, max(_LOCATE_ROWS // self._B, 1)
        # Blocks start small and double, so the first batch after a seek comes at once.
        while block := steps[done : done + min(done + 1, most)]:
            yield from self.read(*self.locate(block))
            done += len(block)

    def read(self, shards: np.ndarray, offsets: np.ndarray) -> Iterator[Compact]:
        """A batch for every B windows."""
        B, T = self._B, self.sampler.T
        mapped = self._mapped
        if mapped is None or len(mapped) > _MOST_MAPS:
            mapped = self._mapped = MappedShards(self.sampler.shards, T + 1)
        rows = max(_READ_TOKENS // (B * T), 1) * B
        for first in range(0, len(shards), rows):
            part = shards[first : first + rows], offsets[first : first + rows]
            windows = mapped.gather(*part)
            runs, first_runs = document_runs(*self._starts(mapped, windows, *part), len(windows), T)
            kind = batch_type(self._marks)
            expansions = [
                functools.partial(f, kind, windows.dtype) for f in (expand_on_cpu, expand_on_device)
            ]
            signed = windows.view(f"i{windows.itemsize}").reshape(-1, B, T + 1)
            for batch, (low, high) in zip(signed, itertools.pairwise(first_runs[::B].tolist()), strict=True):
                yield Compact((batch, runs[low:high]), *expansions)

    def unmap(self) -> None:
        self._mapped = None

    def _starts(
        self, mapped: MappedShards, windows: np.ndarray, shards: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each document's first token."""
        rows, columns = np.divmod(np.flatnonzero(windows == self._eos_id), windows.shape[1])
        columns += self._after[shards][rows]
        if self._marks is not None:
            return rows, columns
        by_eos = ~self._indexed[shards][rows]
        all_rows, all_columns = [rows[by_eos]], [columns[by_eos]]
        for row in np.flatnonzero(self._indexed[shards]).tolist():
            shard, start = mapped.shards[shards[row]], int(offsets[row])
            found = indexed_starts(shard, mapped.file(str(shard.index)), start, start + self.sampler.T)
            all_rows.append(np.full(found.size, row))
            all_columns.append(found)
        return np.concatenate(all_rows), np.concatenate(all_columns)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}  # addresses mean nothing in another process
