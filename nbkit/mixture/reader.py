"""From step numbers to compact batches.

NumPy's cost for a call rivals its cost for a small batch. So rows are located thousands at a time, and
read and split into documents a few batches at a time.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.mixture.batch import Marks
from nbkit.mixture.boundaries import blank_flags
from nbkit.mixture.collate import Rows, collate
from nbkit.mixture.index import DocumentIndex
from nbkit.mixture.memory_map import MappedShards, mask_of
from nbkit.mixture.sampler import Sampler
from nbkit.runtime.device import Compact

_LOCATE_ROWS = 1 << 15
_READ_TOKENS = 1 << 20  # stays in the processor's cache
_MOST_MAPS = 1 << 14  # Linux allows a process 65,530


class Pieces(NamedTuple):
    """The stretches of shards that some rows' inputs are made of, in order."""

    rows: np.ndarray  # which row each lies in
    shards: np.ndarray
    offsets: np.ndarray  # in tokens
    lengths: np.ndarray


class BatchReader:
    """Reads one rank's batches from the windows that the sampler chooses.

    `names` is the loader's `sources`, which a batch's `source` indexes.
    """

    def __init__(
        self,
        sampler: Sampler,
        eos_id: int,
        B: int,
        rank: int,
        world_size: int,
        names: Sequence[str],
        output: str,
    ) -> None:
        self.sampler = sampler
        self._read_rows = max(_READ_TOKENS // (B * sampler.T), 1) * B
        self._eos_id, self._B, self._rank, self._world_size = eos_id, B, rank, world_size
        self._output = output
        numbers = {name: number for number, name in enumerate(names)}
        self._sources = np.array([numbers[source.name] for source in sampler.owners], np.int64)
        self._masked = np.array([shard.mask_path is not None for shard in sampler.shards])
        self._mapped: MappedShards | None = None
        self._mapped_masks: MappedShards | None = None
        self._indexes: dict[int, DocumentIndex] = {}  # by shard number, mapped when first read
        delimiters = np.array([source.delimiter for source in sampler.owners])
        self._before, self._indexed = delimiters == "before", delimiters == "index"
        closing = eos_id if "after" in delimiters else -1
        opening = eos_id if "before" in delimiters else -1
        self._all_after = bool((delimiters == "after").all())
        self._marks: Marks = (closing, opening)
        if self._masked.any():
            self._marks = "stored"
        elif self._indexed.any():
            self._marks = None

    def locate(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """Shard numbers and offsets of this rank's windows in these steps."""
        first_rows = np.array([(step * self._world_size + self._rank) * self._B for step in steps])
        return self.sampler.locate((first_rows[:, None] + np.arange(self._B)).ravel())

    def pieces(self, steps: range) -> Pieces:
        """What this rank's rows in these steps are made of. A window is one piece."""
        shards, offsets = self.locate(steps)
        return Pieces(np.arange(len(shards)), shards, offsets, np.full(len(shards), self.sampler.T))

    def batches(self, epoch: int, steps: range) -> Iterator[Compact]:
        _keep_freed_memory()
        done, most = 0, max(_LOCATE_ROWS // self._B, 1)
        # Few steps are located at first, so the first batch after a seek comes at once.
        while steps[done:]:
            located = steps[done : done + min(done + 1, most)]
            yield from self._read_steps(located)
            done += len(located)

    def read(
        self, shards: np.ndarray, offsets: np.ndarray, steps: Iterable[int] | None = None
    ) -> Iterator[Compact]:
        """A batch for every B windows. Their steps count from 0 unless they are given."""
        size = self._read_rows
        steps = itertools.count() if steps is None else iter(steps)
        sources = self._sources[shards]
        for first, windows in zip(itertools.count(0, size), self._tokens().gather(shards, offsets, size)):
            part = slice(first, first + size)
            starts = self._starts(windows, shards[part], offsets[part])
            trained = self._trained(shards[part], offsets[part]) if self._marks == "stored" else None
            rows = Rows(windows, starts, trained, sources[part])
            yield from collate(rows, steps, self._B, self._output, self._marks)

    def unmap(self) -> None:
        self._mapped, self._mapped_masks, self._indexes = None, None, {}

    def _read_steps(self, steps: range) -> Iterator[Compact]:
        return self.read(*self.locate(steps), steps)

    def _tokens(self) -> MappedShards:
        if len(self._mapped or ()) + len(self._mapped_masks or ()) + len(self._indexes) > _MOST_MAPS:
            self.unmap()
        mapped = self._mapped  # another thread may unmap them meanwhile
        if mapped is None:
            mapped = self._mapped = MappedShards(self.sampler.shards, self.sampler.T + 1, self.sampler.check)
        return mapped

    def _masks(self) -> MappedShards:
        masks = self._mapped_masks
        if masks is None:  # those of unmasked shards are never asked for, and so never opened
            shards = list(map(mask_of, self.sampler.shards))
            masks = self._mapped_masks = MappedShards(shards, self.sampler.T + 1)
        return masks

    def _trained(self, shards: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Which tokens of these windows are trained on. A shard with no mask trains on all."""
        trained = np.ones((len(shards), self.sampler.T + 1), bool)
        [rows] = self._masked[shards].nonzero()
        if rows.size:
            [trained[rows]] = self._masks().gather(shards[rows], offsets[rows], rows.size)
        return trained

    def _starts(self, windows: np.ndarray, shards: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Flags that say which tokens of these windows open a document. The first column is undefined."""
        count, width = windows.shape
        starts = blank_flags(count, width)
        np.equal(windows.ravel()[:-1], self._eos_id, out=starts.ravel()[1 : windows.size])
        if self._all_after:
            return starts
        [before] = self._before[shards].nonzero()
        starts[before] = windows[before] == self._eos_id
        [rows] = self._indexed[shards].nonzero()
        columns = [
            self._index(number).starts(first, first + width)
            for number, first in zip(shards[rows].tolist(), offsets[rows].tolist(), strict=True)
        ]
        starts[rows] = False
        starts[rows.repeat(list(map(len, columns))), list(itertools.chain.from_iterable(columns))] = True
        return starts

    def _index(self, number: int) -> DocumentIndex:
        indexes = self._indexes
        if number not in indexes:
            indexes[number] = DocumentIndex(self.sampler.shards[number])
        return indexes[number]

    def __getstate__(self) -> dict[str, Any]:
        # Addresses mean nothing in another process.
        return vars(self) | {"_mapped": None, "_mapped_masks": None, "_indexes": {}}


@functools.cache
def _keep_freed_memory() -> None:
    """Allocate a large block and free it untouched, which raises glibc's threshold for giving memory back.

    Until a process has done so, the pages of its batches are given back and faulted in again and again.
    """
    np.empty(1 << 24, np.uint8)
