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


def blank_flags(rows: int, width: int) -> np.ndarray:
    """An array for `document_runs` to read eight flags at a time. The rows past `rows` are filler."""
    flags = np.empty((-(-rows // 8) * 8, width), bool)
    flags[rows:] = False
    return flags


def document_runs(starts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Run-length code the document ids of `count` windows, whose flags are true at each first token.

    Returns [n, 2] of (id, length), and the number of each row's first run, with n at the end.
    """
    width = starts.shape[1]
    starts[:count, 0], starts[:count, -1] = True, False  # a window's last token is only ever a target
    words = starts.ravel().view(np.uint64)
    [busy] = (words != 0).nonzero()
    [found] = words[busy].view(bool).nonzero()
    edges = 8 * busy[found >> 3] + (found & 7)
    rows = edges // width
    edges -= rows
    firsts = rows.searchsorted(np.arange(count + 1))
    runs = np.empty((edges.size, 2), np.int64)
    runs[:, 0] = np.arange(edges.size) - firsts[rows]
    runs[:-1, 1], runs[-1, 1] = edges[1:] - edges[:-1], count * (width - 1) - edges[-1]
    return runs, firsts
