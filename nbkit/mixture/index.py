"""The sidecars that say where a shard's documents start: Megatron's .idx and datatrove's .ds.index."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.files import writing
from nbkit.mixture.memory_map import map_file
from nbkit.mixture.shards import MEGATRON_HEADER, MEGATRON_MAGIC, Shard

# By bytes a token. Megatron has no uint32, but its int32 holds every id in the same bytes.
_MEGATRON_CODES = {1: 1, 2: 8, 4: 4, 8: 5}


class DocumentIndex:
    """A shard's index, searched in place, so that its size costs neither time nor memory.

    The searches are `bisect` over memoryviews. np.searchsorted would first copy an unaligned array, and
    Megatron's always are.
    """

    def __init__(self, shard: Shard) -> None:
        self.path = str(shard.index_path)
        content = map_file(self.path).data
        self._firsts: memoryview | None = None  # the sequence that each document starts with
        if shard.format == "datatrove":
            self._offsets, self._width = content.cast("q"), 1
            return
        *_, sequences, marks = MEGATRON_HEADER.unpack_from(content)
        tables = content[MEGATRON_HEADER.size + 4 * sequences :]
        self._offsets, self._width = tables[: 8 * sequences].cast("q"), shard.dtype.itemsize
        self._firsts = tables[8 * sequences : 8 * (sequences + marks)].cast("q")

    def starts(self, start: int, stop: int) -> list[int]:
        """The documents that start strictly between two tokens, counted from `start`.

        An empty document starts where the next does, so a place may come twice.
        """
        offsets, firsts, width = self._offsets, self._firsts, self._width
        low = bisect_right(offsets, start * width)
        high = bisect_left(offsets, stop * width, low)
        numbers: Sequence[int] = range(low, high)
        if firsts is not None:
            numbers = firsts[bisect_left(firsts, low) : bisect_left(firsts, high)]
        try:
            found = [offsets[number] // width - start for number in numbers]
        except IndexError:
            raise self._damaged() from None
        if found and (found[0] <= 0 or found[-1] >= stop - start or found != sorted(found)):
            raise self._damaged()
        return found

    def _damaged(self) -> DataError:
        return DataError("its documents are out of order or range. Write it again.", place=self.path)


def write_index(path: Path, lengths: np.ndarray, dtype: np.dtype) -> None:
    """A Megatron index for documents of these lengths, each one sequence."""
    count = len(lengths)
    offsets = (lengths.cumsum() - lengths) * dtype.itemsize
    with writing(path) as file:
        file.write(MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, _MEGATRON_CODES[dtype.itemsize], count, count + 1))
        file.write(lengths.astype("<i4").data)
        file.write(offsets.astype("<i8").data)
        file.write(np.arange(count + 1, dtype="<i8").data)
