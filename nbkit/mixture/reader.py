"""From step numbers to compact batches.

NumPy's cost for a call rivals its cost for a small batch. So rows are located thousands at a time, and
read and split into documents a few batches at a time.
"""

import functools
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.mixture.batch import Marks, Rows, collate
from nbkit.mixture.packing import BLOCK_ROWS, GROUP_ROWS, Plan, piece_dtype, plan_block
from nbkit.mixture.sampler import Sampler
from nbkit.mixture.shards import (
    DocumentIndex,
    MappedShards,
    blank_flags,
    common_dtype,
    mask_of,
    opening_flags,
)
from nbkit.mixture.sources import OpenedSource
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


# From step numbers to compact batches of whole documents. `packing` decides what each row holds.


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


# One pass over every token of some sources, shared out over the ranks.
#
# Each shard is cut into rows that overlap by one token, so every token but its first is a target once, and
# its last row is padded. The ranks take the rows in turn, and fill their last batch with rows of padding
# alone.


class FullPass:
    """One rank's compact batches. `sources` are under the numbers that a batch's `source` gives."""

    def __init__(
        self,
        sources: Mapping[int, OpenedSource],
        eos_id: int,
        T: int,
        B: int,
        rank: int,
        world_size: int,
        output: str,
    ) -> None:
        # transformers' `labels` has no place for a row's last target, so that is left to the next row.
        self._stride = T - 1 if output == "transformers" else T
        if not self._stride:
            raise ValueError("output='transformers' needs a T of at least 2, or a row has no label.")
        self._sources, self._eos_id, self._T, self._B = sources, eos_id, T, B
        self._rank, self._world_size, self._output = rank, world_size, output
        self._shards = [
            (number, shard)
            for number, source in sources.items()
            for shard in sorted([*source.shards, *source.short], key=lambda shard: shard.path)
            if shard.tokens > 1
        ]
        row_counts = [-(-(shard.tokens - 1) // self._stride) for _, shard in self._shards]
        self._first_rows = np.cumsum([0, *row_counts])
        self._dtype = common_dtype(shard for _, shard in self._shards)

    def __iter__(self) -> Iterator[Compact]:
        total, global_batch = int(self._first_rows[-1]), self._B * self._world_size
        for step, first in enumerate(range(0, total, global_batch)):
            numbers = np.arange(first + self._rank, min(first + global_batch, total), self._world_size)
            yield from collate(self._read(numbers), [step], self._B, self._output)

    def _read(self, numbers: np.ndarray) -> Rows:
        """These rows of the pass, and as many of padding as make a batch."""
        shape = (self._B, self._T + 1)
        tokens, trained = np.zeros(shape, self._dtype), np.zeros(shape, bool)
        starts = blank_flags(*shape)
        starts[:] = False
        sources = np.full(self._B, max(self._sources), np.int64)  # padding follows the last source
        places = self._first_rows.searchsorted(numbers, side="right") - 1
        for place in np.unique(places).tolist():
            number, shard = self._shards[place]
            source = self._sources[number]
            if shard.path in source.stamps:
                source.check(shard.path)
            index = DocumentIndex(shard) if source.delimiter == "index" else None
            for row in np.flatnonzero(places == place).tolist():
                start = int(numbers[row] - self._first_rows[place]) * self._stride
                stop = min(start + self._stride + 1, shard.tokens)
                length = stop - start
                sources[row] = number
                tokens[row, :length] = window = shard.read(start, stop)
                trained[row, :length] = mask_of(shard).read(start, stop) if shard.mask_path else True
                starts[row, :length] = opening_flags(window, start, source.delimiter, self._eos_id, index)
                starts[row, length : length + 1] = True  # padding is a document of its own
        return Rows(tokens, starts, trained, sources)
