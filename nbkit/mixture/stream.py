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
from nbkit.mixture.documents import blank_flags, document_runs, indexed_starts
from nbkit.mixture.maps import MappedShards
from nbkit.mixture.sampler import Sampler

_LOCATE_ROWS = 1 << 13
_READ_TOKENS = 1 << 18  # stays in the processor's cache
_READ_TOKENS_IN_THREAD = 1 << 20  # fewer calls matter more there: each may wait 5 ms for the GIL
_MOST_MAPS = 1 << 14  # Linux allows a process 65,530


class Stream:
    def __init__(
        self, sampler: Sampler, eos_id: int, B: int, rank: int, world_size: int, threaded: bool
    ) -> None:
        self.sampler = sampler
        self._read_tokens = _READ_TOKENS_IN_THREAD if threaded else _READ_TOKENS
        self._eos_id, self._B, self._rank, self._world_size = eos_id, B, rank, world_size
        self._mapped: MappedShards | None = None
        delimiters = np.array([source.delimiter for source in sampler.owners])
        self._before, self._indexed = delimiters == "before", delimiters == "index"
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
        kind, dtype = batch_type(self._marks), mapped.dtype
        on_cpu, on_device = (functools.partial(f, kind, dtype) for f in (expand_on_cpu, expand_on_device))
        size = max(self._read_tokens // (B * T), 1) * B
        for first, windows in zip(itertools.count(0, size), mapped.gather(shards, offsets, size)):
            starts = blank_flags(len(windows), T + 1)
            np.equal(windows.ravel()[:-1], self._eos_id, out=starts.ravel()[1 : windows.size])
            if self._marks != (self._eos_id, -1):
                self._mark_others(starts, windows, mapped, shards[first : first + size], offsets[first:])
            runs, first_runs = document_runs(starts, len(windows))
            signed = windows.view(f"i{dtype.itemsize}")
            for row, (low, high) in enumerate(itertools.pairwise(first_runs[::B].tolist())):
                yield Compact((signed[row * B : row * B + B], runs[low:high]), on_cpu, on_device)

    def unmap(self) -> None:
        self._mapped = None

    def _mark_others(
        self,
        starts: np.ndarray,
        windows: np.ndarray,
        mapped: MappedShards,
        shards: np.ndarray,
        offsets: np.ndarray,
    ) -> None:
        """Correct the rows in which a document does not start after each EOS."""
        [before] = self._before[shards].nonzero()
        starts[before] = windows[before] == self._eos_id
        for row in np.flatnonzero(self._indexed[shards]).tolist():
            shard, first = mapped.shards[shards[row]], int(offsets[row])
            columns = indexed_starts(shard, mapped.file(str(shard.index_path)), first, first + self.sampler.T)
            starts[row] = False
            starts[row, columns] = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}  # addresses mean nothing in another process
