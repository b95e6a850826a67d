"""Whole documents in full rows, with no index.

A source's windows are numbered as exact sampling numbers them. A block is up to 64 neighbours in one shard,
and its tokens are dealt again into just as many rows. So a packed row has a window's number, and needs only
its own block to be found.

Saved states depend on every choice made here, ties included, so none may change.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbkit.core.order import permute, random_bits

BLOCK_ROWS = 64
GROUP_ROWS = 64 * BLOCK_ROWS  # rows that are shuffled together, and whose blocks' plans are worth keeping
_PAIR_TRIES = 8


class Plan(NamedTuple):
    """Row r is the pieces from `firsts[r]` up to `firsts[r + 1]`, laid end to end."""

    begins: array  # of each piece, in tokens from the start of the block
    lengths: array
    firsts: list[int]

    @property
    def nbytes(self) -> int:
        return 2 * len(self.begins) * self.begins.itemsize


def shuffle_by_blocks(keys: np.ndarray, places: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Like `permute`, but any stretch of it keeps to a few blocks.

    The blocks are shuffled, and then the rows within each group of them. The last group takes the remainder,
    since a small one would be badly mixed.
    """
    last_groups = np.maximum(sizes // GROUP_ROWS - 1, 0)
    groups = np.minimum(places // GROUP_ROWS, last_groups)
    firsts = groups * GROUP_ROWS
    group_sizes = np.where(groups == last_groups, sizes - firsts, GROUP_ROWS)
    slots = firsts + permute(random_bits(keys, groups + 1), places - firsts, group_sizes)
    blocks, rows = np.divmod(slots, BLOCK_ROWS)
    full_blocks = sizes // BLOCK_ROWS
    full = blocks < full_blocks
    blocks[full] = permute(random_bits(keys[full], 0), blocks[full], full_blocks[full])
    return blocks * BLOCK_ROWS + rows


def plan_block(starts: np.ndarray, rows: int, T: int) -> Plan:
    """Deal `rows * T` tokens into rows. Documents start at `starts`, which ascend from 0 to `rows * T`."""
    bounds = np.concatenate([[0], starts, [rows * T]], dtype=piece_dtype(T))
    begins, lengths = bounds[:-1], bounds[1:] - bounds[:-1]
    whole = lengths <= T
    whole[0] = whole[-1] = False  # these are empty, or else parts of documents that cross the block's edge
    cut = zip(begins[~whole].tolist(), lengths[~whole].tolist(), strict=True)
    begins, lengths = begins[whole], lengths[whole]
    order = lengths.astype(np.min_scalar_type(T)).argsort(kind="stable")  # narrow integers sort fastest
    packer = _Packer(begins.take(order), lengths.take(order), _scraps(cut, T))
    firsts = [0]
    for _ in range(rows):
        packer.fill_row(T)
        firsts.append(len(packer.begins))
    return Plan(packer.begins, packer.lengths, firsts)


def piece_dtype(T: int) -> np.dtype:
    """That of a plan's begins and lengths."""
    return np.dtype(np.int32 if BLOCK_ROWS * T < 2**31 - 1 else np.int64)


def _scraps(cut: Iterable[tuple[int, int]], T: int) -> list[tuple[int, int]]:
    """Documents that cannot stay whole, as rows' worths and then remainders. Holes take from the end."""
    full, remainders = [], []
    for begin, length in cut:
        rest = length % T
        end = begin + length - rest
        full += [(first, T) for first in range(begin, end, T)]
        if rest:
            remainders.append((end, rest))
    return full + remainders


class _Packer:
    """Fills one row after another with the longest documents that fit.

    Arrays, unlike lists, move many documents for the price of one, and a block may hold one for every token.
    """

    def __init__(self, begins: np.ndarray, lengths: np.ndarray, scraps: list[tuple[int, int]]) -> None:
        kind = begins.dtype.char
        self.begins, self.lengths = array(kind), array(kind)
        self._whole_begins = array(kind, begins.tobytes())  # yet to be placed, shortest first
        self._whole_lengths = array(kind, lengths.tobytes())
        self._scraps = scraps

    def fill_row(self, room: int) -> None:
        waiting = self._whole_lengths
        while room and (fitting := bisect_right(waiting, room)):
            longest = waiting[fitting - 1]
            if room >= 3 * longest:  # many at once, but leaving room for a pair to end the row
                room -= self._take_many(max(fitting - room // longest + 1, 0), fitting)
            elif longest < room <= 2 * longest and (pair := self._pair(room, fitting - 1)):
                room -= self._take(pair[0]) + self._take(pair[1])
            else:
                room -= self._take(fitting - 1)
        while room:
            room -= self._take_scrap(room)

    def _pair(self, room: int, high: int) -> tuple[int, int] | None:
        """Two documents that fill `room` exactly, the longer first, if a short search finds them."""
        waiting, low = self._whole_lengths, 0
        for _ in range(_PAIR_TRIES):
            wanted = room - waiting[high]
            low = bisect_left(waiting, wanted, low, high)
            if low == high:
                break
            if waiting[low] == wanted:
                return high, low
            high = bisect_right(waiting, room - waiting[low], low, high) - 1
            if high <= low:
                break
        return None

    def _take(self, number: int) -> int:
        length = self._whole_lengths.pop(number)
        self.begins.append(self._whole_begins.pop(number))
        self.lengths.append(length)
        return length

    def _take_many(self, low: int, high: int) -> int:
        lengths = self._whole_lengths[low:high]
        self.begins += self._whole_begins[low:high]
        self.lengths += lengths
        del self._whole_begins[low:high], self._whole_lengths[low:high]
        return lengths[0] * len(lengths) if lengths[0] == lengths[-1] else sum(lengths)

    def _take_scrap(self, room: int) -> int:
        """Only when no scrap is left is a document cut: the longest, since it fills the most holes."""
        begin, length = (
            self._scraps.pop() if self._scraps else (self._whole_begins.pop(), self._whole_lengths.pop())
        )
        if length > room:
            self._scraps.append((begin + room, length - room))
            length = room
        self.begins.append(begin)
        self.lengths.append(length)
        return length


def share_cut(lengths: ArrayLike, T: int) -> dict[str, float]:
    """Of the documents that fit a row, the share that each `packing` cuts, were they one shard in order."""
    edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    edges = np.unique(edges)  # an empty document is none
    rows = int(edges[-1]) // T
    begins, ends = edges[:-1], edges[1:]
    counted = (ends - begins <= T) & (ends <= rows * T)
    cuts = {"windows": [np.arange(rows) * T], "documents": [np.zeros(0, np.int64)]}
    for row in range(0, rows, BLOCK_ROWS):
        size = min(BLOCK_ROWS, rows - row)
        low, high = edges.searchsorted([row * T, (row + size) * T + 1])
        plan = plan_block(edges[low:high] - row * T, size, T)
        cuts["documents"].append(np.asarray(plan.begins, np.int64) + row * T)
    shares = {}
    for packing, places in cuts.items():
        inside = np.setdiff1d(np.concatenate(places), edges)
        documents = np.unique(edges.searchsorted(inside) - 1)
        shares[packing] = float(counted[documents].sum() / max(counted.sum(), 1))
    return shares
