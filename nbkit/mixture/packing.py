"""How a source is cut into rows: as windows, as whole documents with no padding, or as whole chats.

Saved states depend on every choice made here, ties included, so none may change.
"""

import itertools
import weakref
from array import array
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbkit.core.errors import DataError, counted
from nbkit.core.order import permute, random_bits, ranges
from nbkit.mixture.shards import Shard
from nbkit.mixture.source import Source

BLOCK_ROWS = 64
GROUP_ROWS = 64 * BLOCK_ROWS  # rows that are shuffled together, and whose blocks' plans are worth keeping
_PAIR_TRIES = 8
_MOST_PLAN_BYTES = 1 << 27  # shared evenly among the sources
_MOST_PLANS = 3 * GROUP_ROWS // BLOCK_ROWS  # for a source: its largest group, and blocks that shards split
_LEAST_PATTERNS = 512  # so that rounding chats up to their lot's length pads under 0.4%
_MOST_LOTS = 1 << 15
_MASK_CHUNK = 1 << 20

# Loaders on one open Corpus share their chats, so the tuner need not plan them at every move.
_chats_in_use: "weakref.WeakValueDictionary[Hashable, Chats]" = weakref.WeakValueDictionary()


class Layout:
    """A source as rows of T tokens. With `whole_chats`, one that has loss masks gives rows of `Chats`.

    Any other has a row for each window: T + 1 tokens of one shard, from a multiple of T on.
    """

    def __init__(self, source: Source, T: int, whole_chats: bool, overlong: str | None) -> None:
        self.source, self.T = source, T
        self.shards = [shard for shard in source.shards if shard.tokens]
        self.chats: Chats | None = None
        if whole_chats and source.masked:
            truncate = overlong == "truncate"
            key = (id(source), T, truncate)  # the chats keep their source, and so its id, alive
            self.chats = _chats_in_use.get(key) or Chats(source, self.shards, T, truncate)
            _chats_in_use[key] = self.chats
            self.chats.check(overlong)
        self.rows = int(self.rows_by_shard(T).sum())
        self.short = [] if self.chats else [shard for shard in self.shards if shard.tokens <= T]

    def rows_by_shard(self, stride: int, padded: bool = False) -> np.ndarray:
        """For windows that start `stride` apart. Rows of chats all count as the first shard's."""
        if self.chats:
            return np.array([self.chats.rows] + [0] * (len(self.shards) - 1))
        targets = np.array([shard.tokens - 1 for shard in self.shards])
        return -(-targets // stride) if padded else targets // stride

    def tokens_by_shard(self) -> np.ndarray:
        """In those that hold a window."""
        return np.array([shard.tokens if shard.tokens > self.T else 0 for shard in self.shards])


class Epoch(NamedTuple):
    rows: int
    tokens: int  # in those rows, less the padding
    trained: int  # of those tokens
    left_out: int  # chats


def epoch_of(
    source: Source, T: int, packing: str | None = None, overlong: str | None = None, sampling: str = "exact"
) -> Epoch:
    """What a loader with these settings draws from a source in one epoch."""
    layout = Layout(source, T, keeps_chats_whole(packing, sampling), overlong)
    if chats := layout.chats:
        return Epoch(chats.rows, int(chats.lengths.sum()), chats.trained, chats.total - len(chats.lengths))
    trained = layout.rows * T
    if source.masked:
        ends = (np.array([1, 1 + rows * T]) for rows in layout.rows_by_shard(T))
        trained = sum(int(_trained_between(*each)[0]) for each in zip(layout.shards, ends, strict=True))
    return Epoch(layout.rows, layout.rows * T, trained, 0)


def keeps_chats_whole(packing: str | None, sampling: str) -> bool:
    return sampling == "exact" and packing != "windows"


class Chats:
    """The documents of a source with loss masks, dealt into rows of at most T tokens. None is split.

    Rows are planned from the lengths alone, so every epoch has as many. Each epoch then shuffles the chats
    of one length among that length's places, and so gives them other neighbours.

    Millions are planned as quickly as thousands. In order of length they are tied into lots of `_copies`,
    and each lot is planned as if it were its longest chat. A row of lots is then a pattern for that many
    rows, of which the k-th holds the k-th chat of each lot.
    """

    def __init__(self, source: Source, shards: list[Shard], T: int, truncate: bool) -> None:
        self.source, self.T, self.truncate = source, T, truncate
        self.total = self.overlong = self.untrained = 0  # chats
        self.longest = self.trained = 0  # tokens
        self._shard_starts = np.cumsum([0, *(shard.tokens for shard in shards[:-1])])
        starts, lengths = [], []
        for shard, first in zip(shards, self._shard_starts.tolist(), strict=True):
            edges = source.edges(shard)
            begins, full = edges[:-1], np.diff(edges)
            cut = np.minimum(full, T)
            targets = _trained_between(shard, np.stack([begins + 1, begins + cut], axis=1).ravel())
            kept = (targets > 0) & (truncate | (full <= T))
            starts.append(first + begins[kept])
            lengths.append(cut[kept].astype(np.min_scalar_type(T)))  # narrow integers sort fastest
            self.total += len(full)
            self.overlong += int((full > T).sum())
            self.untrained += int(((targets == 0) & (full <= T)).sum())
            self.trained += int(targets[kept].sum())
            self.longest = max(self.longest, int(full.max()))
        order = np.concatenate(lengths).argsort(kind="stable")
        self._starts, self.lengths = np.concatenate(starts)[order], np.concatenate(lengths)[order]

        count = len(order)
        self._copies = max(int(self.lengths.sum()) // T // _LEAST_PATTERNS, count // _MOST_LOTS, 1)
        ends = np.minimum(np.arange(0, count, self._copies) + self._copies, count)
        patterns = _deal(self.lengths[ends - 1].tolist(), T)[::-1]
        self._lots = np.array([lot for pattern in patterns for lot in pattern], np.int64)
        self._firsts = np.cumsum([0, *map(len, patterns)])
        # The longest lot may lack some chats. It is in the last pattern, which ends with it if it is alone.
        lacking = -count % self._copies if patterns and len(patterns[-1]) == 1 else 0
        self.rows = len(patterns) * self._copies - lacking

    def pieces(self, rows: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each chat in these rows: which of them it is in, and its shard, offset and length."""
        patterns, copies = np.divmod(rows, self._copies)
        counts = self._firsts[patterns + 1] - self._firsts[patterns]
        which = np.arange(len(rows)).repeat(counts)
        slots = self._lots[ranges(self._firsts[patterns], counts)] * self._copies + copies[which]
        which, slots = which[slots < len(self.lengths)], slots[slots < len(self.lengths)]
        lengths = self.lengths[slots]
        low, high = self.lengths.searchsorted(lengths), self.lengths.searchsorted(lengths, side="right")
        starts = self._starts[low + permute(random_bits(keys[which], lengths), slots - low, high - low)]
        shards = self._shard_starts.searchsorted(starts, side="right") - 1
        return which, shards, starts - self._shard_starts[shards], lengths.astype(np.int64)

    def notice(self) -> str | None:
        """What was left out or cut short, if anything."""
        fate = "are cut short" if self.truncate else "are left out"
        notes = [f"{self.overlong:,} longer than T={self.T} {fate}"] if self.overlong else []
        notes += [f"{self.untrained:,} with no target are left out"] if self.untrained else []
        return f"Of {self.total:,} in {self.source.name!r}, {' and '.join(notes)}" if notes else None

    def check(self, overlong: str | None) -> None:
        """Refuse to leave out more than was agreed to."""
        most = {None: self.total // 10, "error": 0}.get(overlong, self.total)
        windows = (
            'packing="windows" cuts rows anywhere. A run that was saved with its chats cut goes on in its '
            'own rows with overlong="drop".'
        )
        if self.overlong > most or (self.overlong and not self.rows):
            raise DataError(
                f"{self.overlong:,} of its {counted(self.total, 'chat')} are longer than T={self.T}, and "
                f'the longest has {self.longest:,} tokens. Raise T, or pass overlong="drop" to leave them '
                f'out or overlong="truncate" to keep the start of those that answer in time. {windows}',
                place=f"source {self.source.name!r}",
            )
        is_split = overlong is None and self.source.delimiter != "index" and self.untrained > most
        if is_split or not self.rows:
            raise DataError(
                f"{self.untrained:,} of its {counted(self.total, 'chat')} have no token that is trained on. "
                "Check the masks. If every turn ends in EOS, the shards need an index of where chats end: "
                f'tokenise them again. overlong="drop" leaves these out. {windows}',
                place=f"source {self.source.name!r}",
            )


def _deal(lengths: list[int], T: int) -> list[list[int]]:
    """Rows of places in `lengths`, which ascend.

    A row takes the longest that is left, then any at random that leave room for a fairly short one, and then
    the longest that fit. That pads less than taking only the longest, and mixes long and short in every row.
    """
    rows, waiting = [], list(range(len(lengths)))
    chances = iter(random_bits(0, np.arange(len(lengths))).tolist())
    while waiting:
        row, room, choice = [], T, len(waiting) - 1
        while choice >= 0:
            row.append(waiting.pop(choice))
            room -= lengths.pop(choice)
            roomy = bisect_right(lengths, room - lengths[len(lengths) // 4]) if lengths else 0
            choice = next(chances) % roomy if roomy else bisect_right(lengths, room) - 1
        rows.append(row)
    return rows


def _trained_between(shard: Shard, places: np.ndarray) -> np.ndarray:
    """The tokens that a shard's mask trains on in each stretch. `places` ascend: start, stop, start, ..."""
    assert shard.mask
    before, total = np.zeros(len(places), np.int64), 0
    for start, stop in itertools.pairwise([*range(0, shard.tokens, _MASK_CHUNK), shard.tokens]):
        flags = shard.mask.read(start, stop).view(bool)
        # A mask is long runs, so its running sum is a line with few bends.
        bends = np.concatenate([[0], np.flatnonzero(flags[1:] != flags[:-1]) + 1, [flags.size]])
        sums = total + np.append(0, (np.diff(bends) * flags[bends[:-1]]).cumsum())
        part = slice(places.searchsorted(start), places.searchsorted(stop, side="right"))
        before[part], total = np.interp(places[part] - start, bends, sums), sums[-1]
    return before[1::2] - before[::2]


class Plan(NamedTuple):
    """How a block, which is up to 64 neighbouring windows, is dealt again into just as many full rows.

    So a row of whole documents has a window's number, and needs only its own block to be found. Row r is the
    pieces from `firsts[r]` up to `firsts[r + 1]`, laid end to end.
    """

    begins: array  # of each piece, in tokens from the start of the block
    lengths: array
    firsts: list[int]

    @property
    def nbytes(self) -> int:
        return 2 * len(self.begins) * self.begins.itemsize


class RecentPlans(OrderedDict[Hashable, Plan]):
    """The latest plans of one of so many sources, within its share of the bytes."""

    def __init__(self, sources: int = 1) -> None:
        self._free = _MOST_PLAN_BYTES // sources

    def add(self, block: Hashable, plan: Plan) -> None:
        if self.setdefault(block, plan) is plan:  # another thread may have come first
            self._free -= plan.nbytes
        while self and (self._free < 0 or len(self) > _MOST_PLANS):
            self._free += self.popitem(last=False)[1].nbytes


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
    return _fill_rows(begins.take(order), lengths.take(order), _scraps(cut, T), rows, T)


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


def _fill_rows(
    starts: np.ndarray, sizes: np.ndarray, scraps: list[tuple[int, int]], rows: int, T: int
) -> Plan:
    """Each row takes the longest whole documents that fit, and scraps for the room that is left.

    `sizes` ascend. A row ends with a pair that fills it exactly, if a short search finds one.
    """
    kind = starts.dtype.char
    # Arrays, unlike lists, move many documents for the price of one, and each token may be a document.
    free, waiting = array(kind, starts.tobytes()), array(kind, sizes.tobytes())
    begins, lengths = array(kind), array(kind)
    firsts = [0]
    for _ in range(rows):
        room = T
        while room and (fitting := bisect_right(waiting, room)):
            high = fitting - 1
            longest = waiting[high]
            if room >= 3 * longest:  # many at once, but leaving room for a pair to end the row
                many = slice(max(fitting - room // longest + 1, 0), fitting)
                taken = waiting[many]
                begins += free[many]
                lengths += taken
                del free[many], waiting[many]
                room -= longest * len(taken) if taken[0] == longest else sum(taken)
                continue
            for number in (longest < room <= 2 * longest and _pair(waiting, room, high)) or (high,):
                begins.append(free.pop(number))
                lengths.append(length := waiting.pop(number))
                room -= length
        while room:
            # Only when no scrap is left is a document cut: the longest, since it fills the most holes.
            begin, length = scraps.pop() if scraps else (free.pop(), waiting.pop())
            if length > room:
                scraps.append((begin + room, length - room))
                length = room
            begins.append(begin)
            lengths.append(length)
            room -= length
        firsts.append(len(begins))
    return Plan(begins, lengths, firsts)


def _pair(waiting: Sequence[int], room: int, high: int) -> tuple[int, int] | None:
    """Two documents that fill `room` exactly, of which the longer is at `high` or before it."""
    low = 0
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


def share_cut(lengths: ArrayLike, T: int) -> dict[str, float]:
    """Of the documents that fit a row, the share that each `packing` cuts, were they one shard in order."""
    edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    edges = np.unique(edges)  # an empty document is none
    rows = int(edges[-1]) // T
    begins, ends = edges[:-1], edges[1:]
    fitting = (ends - begins <= T) & (ends <= rows * T)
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
        shares[packing] = float(fitting[documents].sum() / max(fitting.sum(), 1))
    return shares
