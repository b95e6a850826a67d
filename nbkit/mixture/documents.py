"""Where documents start: at EOS tokens, or where a Megatron or datatrove index says."""

import bisect

import numpy as np

from nbkit.errors import DataError
from nbkit.mixture.shards import MEGATRON_HEADER, Shard


def indexed_starts(shard: Shard, index: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The documents that start strictly between two tokens, counted from `start`. `index` is its bytes."""
    # bisect, since np.searchsorted would first copy an unaligned array, and Megatron's always are.
    try:
        if shard.format == "datatrove":
            ends = index.view("<i8")
            found = ends[bisect.bisect_right(ends, start) : bisect.bisect_left(ends, stop)]
        else:
            *_, sequences, marks = MEGATRON_HEADER.unpack_from(index.data)
            at, width = MEGATRON_HEADER.size + 4 * sequences, shard.dtype.itemsize
            offsets = index[at : at + 8 * sequences].view("<i8")
            firsts = index[at + 8 * sequences :][: 8 * marks].view("<i8")[:-1]
            low = bisect.bisect_right(firsts, start * width, key=offsets.__getitem__)
            high = bisect.bisect_left(firsts, stop * width, key=offsets.__getitem__)
            found = offsets[firsts[low:high]] // width
        if found.size and (found[0] <= start or found[-1] >= stop or (np.diff(found) < 0).any()):
            raise IndexError
    except IndexError:
        raise DataError(f"{shard.index}: its documents are out of order or range. Write it again.") from None
    return np.unique(found) - start  # an empty document starts where the next does


def document_runs(rows: np.ndarray, columns: np.ndarray, count: int, T: int) -> tuple[np.ndarray, np.ndarray]:
    """Run-length code `count` rows of document ids, given the places where a document starts.

    Returns [n, 2] of (id, length), and the number of each row's first run, with n at the end.
    """
    inside = (columns > 0) & (columns < T)
    row_edges = np.arange(0, (count + 1) * T, T)
    edges = np.concatenate([row_edges, (rows * T + columns)[inside]])
    edges.sort()
    firsts = edges.searchsorted(row_edges)
    runs = np.empty((edges.size - 1, 2), np.int64)
    runs[:, 0] = np.arange(len(runs)) - firsts[edges[:-1] // T]
    runs[:, 1] = edges[1:] - edges[:-1]
    return runs, firsts
