"""Which training documents have text of the val split?

One that equals a val document has. Otherwise the val split is sampled as runs of 16 tokens, one in every 20
tokens. The runs that two documents share must be most of the shorter one's, or make one passage of over
2,048 tokens. A run with over 10 *holders*, such as a line of a licence, is boilerplate and does not count.
Its holders are the training documents that have it and that cleaning would leave.

A run starts at a minimiser: the least of 8 tokens in a row, in a shuffled order of the ids. The same text
has the same minimisers wherever it lies, so only two places in nine of the training data are looked up.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from nbkit.analysis.tokens.faults import Documents
from nbkit.analysis.tokens.matcher import Hashes, RunIndex
from nbkit.analysis.tokens.stats import Chunk, Span
from nbkit.core.order import ranges
from nbkit.runtime.jobs import Ranks

_RUN, _STRIDE, _WINDOW = 16, 20, 8  # tokens
_LONG_PASSAGE = 2048  # tokens. Healthy code shares shorter ones, such as docstrings
_MOST_HOLDERS = 10
_SLOTS = 16  # for a run's holders, some of which may prove to be leaks. With all full it is sought no more
_MARK_BITS = 16
_BATCH = 12  # chunks whose hits are sifted together

Hits = np.ndarray  # [2, n]: a run, and the offset at which a shard has it, in the order of the offsets


class Validation:
    """The val split's documents and runs, and the holders of each run that this rank has met."""

    def __init__(self, shards: Sequence[Sequence[Span]], ranks: Ranks) -> None:
        self._ranks = ranks
        self._shards, runs, numbers = zip(*ranks.share_out(_cut, shards), strict=True)
        hashes = [each.hashes for each in self._shards]
        self._firsts = np.cumsum([0, *map(len, hashes)])  # the number of each shard's first document
        whole_hashes, self._distinct = np.unique(np.concatenate(hashes), return_index=True)
        self._whole = RunIndex(whole_hashes)
        owners = np.concatenate([each + first for each, first in zip(numbers, self._firsts, strict=False)])
        self._run_counts = np.bincount(owners)
        self._owners = owners[np.concatenate(runs).argsort(kind="stable")].astype(np.int32)
        self._runs, counts = np.unique(np.concatenate(runs), return_counts=True)
        self._bounds = np.append(0, counts.cumsum()).astype(np.int32)  # of each run's part of _owners
        self._holders = np.zeros((len(counts), _SLOTS), np.uint16)  # their marks. 0 is a free slot
        bits = (8 * len(counts) + 1).bit_length()
        self._sought, self._shift = np.zeros(1 << bits, np.uint8), 64 - bits  # runs, by a hash's first bits
        np.add.at(self._sought, self._runs >> self._shift, np.uint8(1))

    def hits_in(self, chunk: Chunk, hashes: Hashes) -> Hits:
        starts = _minimisers(chunk.tokens)
        stop = min(chunk.stop, len(chunk.tokens) - _RUN)
        starts = starts[starts.searchsorted(chunk.start) : starts.searchsorted(stop)]
        runs = hashes.between(starts, starts + _RUN)
        likely = np.flatnonzero(self._sought.take((runs >> self._shift).view(np.int64)) != 0)
        likely = likely[runs[likely].argsort()]  # since a search for sorted values stays in the cache
        hits = np.array([self._runs.searchsorted(runs[likely]), chunk.first + starts[likely]])
        hits = hits.compress(self._runs.take(hits[0], mode="clip") == runs[likely], axis=1)
        return hits.take(hits[1].argsort(), axis=1)

    def sift(self, documents: Documents, hits: Hits, faulty: Sequence[int]) -> Hits:
        """Count the holders among whole documents, and keep the hits of those that may be leaks.

        `faulty` has an offset in each document that goes for another fault.
        """
        numbers = documents.holding(hits[1])
        firsts = np.sort(np.unique(numbers * len(self._runs) + hits[0], return_index=True)[1])
        hits, numbers = hits.take(firsts, axis=1), numbers[firsts]
        stays = ~np.isin(numbers, documents.holding(faulty))
        stays[self._copies(documents.hashes[numbers])[1]] = False
        self._hold(_holdings(documents, hits)[stays])
        hits = hits.compress(self._holders[hits[0], -1] == 0, axis=1)
        return _within(documents, hits, self._judge(documents, hits)[0])

    def leaks(self, shards: Sequence[Documents], hits: Sequence[Hits]) -> Iterator[tuple[int, int, str]]:
        """A shard's number, an offset and a line about it, the surest first. `hits` are each shard's."""
        for number, documents in enumerate(shards):
            for val, copy in self._copies(documents.hashes).T:
                yield number, documents.edges[copy], f"a copy of {self._name(val)}"
        each_rank = range(self._ranks.count)
        is_full = np.any(self._ranks.share_out(lambda _: self._holders[:, -1] != 0, each_rank), axis=0)
        hits = [each[:, ~is_full[each[0]]] for each in hits]
        runs = np.unique(np.concatenate([each[0] for each in hits]))
        marks = np.hstack(self._ranks.share_out(lambda _: self._holders[runs], each_rank))
        holdings = np.unique((runs[:, None] << _MARK_BITS | marks)[marks != 0], return_counts=True)[0]
        is_full = np.bincount(holdings >> _MARK_BITS, minlength=len(self._runs)) >= _SLOTS  # by several ranks
        while True:  # a leak is no holder, so it may uncover another
            is_rare = np.bincount(holdings >> _MARK_BITS, minlength=len(self._runs)) <= _MOST_HOLDERS
            is_rare &= ~is_full
            leaks, theirs = [], []
            for documents, each in zip(shards, hits, strict=True):
                leaks.append(self._judge(documents, each[:, is_rare[each[0]]]))
                theirs.append(_holdings(documents, _within(documents, each, leaks[-1][0])))
            goes = np.isin(holdings, np.concatenate(theirs))
            if not goes.any():
                break
            holdings = holdings[~goes]
        for number, found in enumerate(leaks):
            for offset, val, tokens in found.T[np.argsort(-found[2], kind="stable")].tolist():
                yield number, offset, f"has about {tokens:,} tokens of {self._name(val)}"

    def _copies(self, hashes: np.ndarray) -> np.ndarray:
        """[2, n]: a val document, and the place among `hashes` of one that equals it."""
        equals, places = self._whole.find(hashes)
        return np.array([self._distinct[equals], places])[:, hashes[places] != 0]

    def _hold(self, holdings: np.ndarray) -> None:
        """Put each mark in its run's next free slot, unless it has one."""
        holdings = np.unique(holdings, return_counts=True)[0]  # which sorts, and is faster than without
        runs, marks = holdings >> _MARK_BITS, holdings.astype(np.uint16)
        is_new = np.ones(len(runs), bool)
        is_new[np.flatnonzero(self._holders.take(runs, axis=0) == marks[:, None]) // _SLOTS] = False
        runs, marks = runs[is_new], marks[is_new]
        slots = np.count_nonzero(self._holders.take(runs, axis=0), axis=1)
        slots += np.arange(len(runs)) - runs.searchsorted(runs)
        fits = slots < _SLOTS
        self._holders[runs[fits], slots[fits]] = marks[fits]
        np.subtract.at(self._sought, self._runs[runs[slots == _SLOTS - 1]] >> self._shift, np.uint8(1))

    def _judge(self, documents: Documents, hits: Hits) -> np.ndarray:
        """[3, n]: for each pair that shares enough, the first offset, the val document and the tokens."""
        runs, offsets = hits
        counts = np.minimum(self._bounds[runs + 1] - self._bounds[runs], _SLOTS, dtype=np.int64)
        vals = self._owners[ranges(self._bounds[runs], counts)].astype(np.int64)
        vals, places = np.divmod(np.sort(vals << 32 | np.arange(len(runs)).repeat(counts)), 1 << 32)
        offsets, numbers = offsets[places], documents.holding(offsets)[places]
        opens = (np.diff(vals, prepend=-1) != 0) | (np.diff(numbers, prepend=-1) != 0)
        pairs = np.flatnonzero(opens)
        passages = np.flatnonzero(opens | (np.diff(offsets, prepend=0) > 4 * _STRIDE))
        longest = np.maximum.reduceat(np.diff(passages, append=len(vals)), np.flatnonzero(opens[passages]))
        offsets, numbers, vals = offsets[pairs], numbers[pairs], vals[pairs]
        shared, sizes = (
            np.diff(pairs, append=len(opens)),
            documents.edges[numbers + 1] - documents.edges[numbers],
        )
        shorter = np.minimum(self._run_counts[vals], np.maximum(sizes / _STRIDE, 2))
        is_leak = (2 * shared > shorter) | (_STRIDE * longest > _LONG_PASSAGE)
        return np.array([offsets, vals, np.minimum(_STRIDE * shared, sizes)])[:, is_leak]

    def _name(self, val: int) -> str:
        shard = int(self._firsts.searchsorted(val, side="right")) - 1
        return f"the val document in {self._shards[shard].name(val - self._firsts[shard])}"


class Search:
    """A training shard's hits. They wait until their document has ended and there is a batch to sift."""

    def __init__(self, validation: Validation, documents: Documents) -> None:
        self._validation, self._documents = validation, documents
        self._waiting, self._sifted = [np.empty((2, 0), np.int64)], list[Hits]()
        self._faulty: list[int] = []

    def add(self, chunk: Chunk, hashes: Hashes, faulty: Sequence[int]) -> None:
        self._waiting.append(self._validation.hits_in(chunk, hashes))
        self._faulty += faulty
        if len(self._waiting) > _BATCH and chunk.own_edges.size:
            self._sift()

    def close(self) -> Hits:
        self._sift()
        return np.hstack(self._sifted)

    def _sift(self) -> None:
        hits, end = np.hstack(self._waiting), self._documents.edges[-1]
        whole, *self._waiting = np.hsplit(hits, [hits[1].searchsorted(end)])
        self._sifted.append(self._validation.sift(self._documents, whole, self._faulty))
        self._faulty = [offset for offset in self._faulty if offset >= end]


def _holdings(documents: Documents, hits: Hits) -> np.ndarray:
    """Each hit's run, above its document's mark. Copies have one mark, and so are one holder."""
    numbers = documents.holding(hits[1])
    hashes = documents.hashes[numbers]
    names = np.where(hashes, hashes.view(np.int64), documents.edges[numbers])  # a sample cuts some
    return hits[0] << _MARK_BITS | names % (2**_MARK_BITS - 1) + 1


def _within(documents: Documents, hits: Hits, offsets: np.ndarray) -> Hits:
    """The hits in the documents that hold some offsets."""
    return hits[:, np.isin(documents.holding(hits[1]), documents.holding(offsets))]


def _cut(parts: Sequence[Span]) -> tuple[Documents, np.ndarray, np.ndarray]:
    """A val shard's documents, and each run's hash and document. A run is given once for a document."""
    documents, runs, offsets = Documents(parts[0]), [], []
    for chunk in (chunk for span in parts for chunk in span.chunks(margin=8 * _STRIDE)):
        bounds = np.union1d(chunk.edges, [0, len(chunk.tokens)])
        # A document's first and last tokens are left out: they are EOS, or change with their neighbours.
        firsts, lasts = bounds[:-1] + 1, bounds[1:] - 1 - _RUN  # where its runs may start
        counts = np.where(firsts <= lasts, (lasts - firsts - _WINDOW + _STRIDE) // _STRIDE + 1, 0)
        ends = firsts.repeat(counts) + _WINDOW - 1 + _STRIDE * ranges(np.zeros_like(counts), counts)
        windows = np.minimum(ends, lasts.repeat(counts))[:, None] - np.arange(_WINDOW)
        windows = np.maximum(windows, firsts.repeat(counts)[:, None])  # narrower, in a very short document
        starts = windows[:, 0] - _shuffled(chunk.tokens)[windows].argmin(axis=1)
        starts = starts[(chunk.start <= starts) & (starts < chunk.stop)]
        runs.append(documents.add(chunk).between(starts, starts + _RUN))
        offsets.append(chunk.first + starts)
    documents.close()
    hashes, numbers = np.concatenate(runs), documents.holding(np.concatenate(offsets))
    _, firsts = np.unique(hashes + numbers.view(np.uint64), return_index=True)
    return documents, hashes[firsts], numbers[firsts]


def _shuffled(tokens: np.ndarray) -> np.ndarray:
    return tokens.astype(np.uint16) * np.uint16(40503)  # any large odd number


def _minimisers(tokens: np.ndarray) -> np.ndarray:
    """The places that are the least of some window: those equal to the greatest of their windows' least."""
    values = _shuffled(tokens)
    margin = np.zeros(_WINDOW - 1, np.uint16)
    extremes = np.concatenate([margin, values, margin])
    for extreme in (np.minimum, np.maximum):
        for step in (1, 2, 4):  # each doubles the width, to that of a window
            extremes = extreme(extremes[:-step], extremes[step:])
    return np.flatnonzero(extremes == values)
