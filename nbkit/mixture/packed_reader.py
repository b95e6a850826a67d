"""From step numbers to compact batches of whole documents. `packing` decides what each row holds."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbkit.mixture.boundaries import blank_flags, opening_flags
from nbkit.mixture.collate import Rows, collate
from nbkit.mixture.packing import BLOCK_ROWS, GROUP_ROWS, Plan, piece_dtype, plan_block
from nbkit.mixture.reader import BatchReader, Pieces
from nbkit.mixture.sampler import Sampler
from nbkit.runtime.device import Compact

_READ_PIECES = 1 << 16  # a seek waits for the read in progress, and short documents make that slow
_MOST_PLAN_BYTES = 1 << 27  # shared evenly among the sources
_MOST_PLANS = 3 * GROUP_ROWS // BLOCK_ROWS  # for a source: its largest group, and blocks that shards split


class _RecentPlans:
    """One source's latest plans, by their block's shard and start, within a budget of bytes."""

    def __init__(self, budget: int) -> None:
        self.plans: OrderedDict[tuple[int, int], Plan] = OrderedDict()
        self._budget = self._free = budget

    def add(self, key: tuple[int, int], plan: Plan) -> None:
        if self.plans.setdefault(key, plan) is plan:  # another thread may have come first
            self._free -= plan.nbytes
        while self.plans and (self._free < 0 or len(self.plans) > _MOST_PLANS):
            self._free += self.plans.popitem(last=False)[1].nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _RecentPlans, (self._budget,)


class PackedReader(BatchReader):
    """Reads the packed row that has each chosen window's number.

    `read` still gives plain windows, so that evaluation does not depend on packing.
    """

    def __init__(self, sampler: Sampler, *arguments: Any, **keywords: Any) -> None:
        super().__init__(sampler, *arguments, **keywords)
        self._sizes = np.array([(shard.tokens - 1) // sampler.T for shard in sampler.shards])  # in windows
        before = self._sizes.cumsum() - self._sizes
        _, first_shards, owners = np.unique(self._sources, return_index=True, return_inverse=True)
        self._earlier = before - before[first_shards[owners]]  # windows, in each shard's source
        self._forget_plans()

    def pieces(self, steps: range) -> Pieces:
        return self._look_up(*self.locate(steps))

    def unmap(self) -> None:
        super().unmap()
        self._forget_plans()

    def _forget_plans(self) -> None:
        sources = set(self._sources.tolist())
        self._recent = {source: _RecentPlans(_MOST_PLAN_BYTES // len(sources)) for source in sources}

    def _read_steps(self, steps: range) -> Iterator[Compact]:
        shards, offsets = self.locate(steps)
        B, remaining = self._B, iter(steps)
        first, size = 0, B
        while first < len(shards):
            part = slice(first, first + size)
            pieces = self._look_up(shards[part], offsets[part])
            yield from collate(self._gather(shards[part], pieces), remaining, B, self._output)
            first += size
            affordable = size * _READ_PIECES // len(pieces.rows)  # rows, if they are like those just read
            size = min(max(affordable // B, 1) * B, self._read_rows)

    def _gather(self, shards: np.ndarray, pieces: Pieces) -> Rows:
        count, width = len(shards), self.sampler.T + 1
        lasts = pieces.rows.searchsorted(np.arange(count), side="right") - 1
        ends = pieces.offsets[lasts] + pieces.lengths[lasts]
        lengths = pieces.lengths.copy()
        lengths[lasts] += 1  # a row's last target is what truly follows its last piece
        tokens = self._tokens().join(pieces.shards, pieces.offsets, lengths).reshape(count, width)
        starts = blank_flags(count, width)
        starts[:] = False
        starts.ravel()[lengths.cumsum() - lengths] = True
        # Each row's last two tokens are a window of their shard, which says if the second opens a document.
        starts[:count, -1] = self._starts(tokens[:, -2:].copy(), shards, ends - 1)[:count, 1]
        trained, masked = None, self._masked[pieces.shards]
        if masked.any():
            trained = np.ones((count, width), bool)
            masks = self._masks().join(pieces.shards[masked], pieces.offsets[masked], lengths[masked])
            trained[self._masked[shards]] = masks.reshape(-1, width)
        return Rows(tokens, starts, trained, self._sources[shards])

    def _look_up(self, shards: np.ndarray, offsets: np.ndarray) -> Pieces:
        """The rows that stand for these windows."""
        self._tokens().open(shards)  # so that a shard that has changed is refused before it is planned
        T = self.sampler.T
        windows = offsets // T
        # A block ends at each multiple of BLOCK_ROWS in its source's numbering, and at the end of its shard.
        aligned = windows - (self._earlier[shards] + windows) % BLOCK_ROWS
        lows, highs = np.maximum(aligned, 0), np.minimum(aligned + BLOCK_ROWS, self._sizes[shards])
        begins, lengths = array(piece_dtype(T).char), array(piece_dtype(T).char)
        counts = []
        columns = (self._sources[shards], shards, lows * T, highs - lows, windows - lows)
        for source, shard, start, size, row in zip(*(column.tolist() for column in columns), strict=True):
            recent = self._recent[source]
            plan = recent.plans.get((shard, start))
            if plan is None:
                plan = plan_block(self._document_starts(shard, start, start + size * T), size, T)
                recent.add((shard, start), plan)
            first, stop = plan.firsts[row], plan.firsts[row + 1]
            begins += plan.begins[first:stop]
            lengths += plan.lengths[first:stop]
            counts.append(stop - first)
        rows = np.arange(len(counts)).repeat(counts)
        return Pieces(rows, shards[rows], lows[rows] * T + begins, np.array(lengths, np.int64))

    def _document_starts(self, shard: int, start: int, last: int) -> np.ndarray:
        """From `start` to `last`, both included, and counted from `start`."""
        # One read brings the block into the page cache, where the map would fault for it page by page.
        first = max(start - 1, 0)
        tokens = self.sampler.shards[shard].read(first, last + 1)
        index = self._index(shard) if self._indexed[shard] else None
        opens = opening_flags(tokens, first, self.sampler.owners[shard].delimiter, self._eos_id, index)
        return np.flatnonzero(opens[start - first :])
