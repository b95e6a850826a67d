"""One pass over every token of some sources, shared out over the ranks.

Each shard is cut into rows that overlap by one token, so every token but its first is a target once, and its
last row is padded. The ranks take the rows in turn, and fill their last batch with rows of padding alone.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from nbkit.mixture.boundaries import blank_flags, opening_flags
from nbkit.mixture.collate import Rows, collate
from nbkit.mixture.index import DocumentIndex
from nbkit.mixture.memory_map import common_dtype, mask_of
from nbkit.mixture.sources import OpenedSource
from nbkit.runtime.device import Compact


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
