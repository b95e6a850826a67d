"""How loops, duplicates, validation text and another tokenizer's ids are recognised.

Texts are compared by a polynomial hash. `Hashes` gives that of any stretch of a chunk in a few whole-array
operations, and `RunIndex` picks out those that are wanted, at the same cost for a hundred as for a million.
"""

import functools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nbkit.analysis.tokens.places import describe_place
from nbkit.analysis.tokens.stats import Chunk, Span
from nbkit.core.order import ranges
from nbkit.formats.tokenizer import Tokenizer
from nbkit.runtime.jobs import Ranks

_LOOP_TOKENS = 256  # indentation and rules in real text stay well under this
_LOOP_REPEATS = 16
_LONGEST_PHRASE = _LOOP_TOKENS // 4
LOOP_MARGIN = _LOOP_REPEATS * _LONGEST_PHRASE  # the tokens that show any loop to be one

_PROBES, _PROBE_TOKENS = 16, 256

_BASE = 0x9E3779B97F4A7C1B  # any large odd number
_INVERSE = pow(_BASE, -1, 2**64)
_FLAGS_PER_RUN, _MOST_FLAG_BITS = 32, 27

_RUN, _STRIDE, _WINDOW = 16, 20, 8  # tokens
_LONG_PASSAGE = 2048  # tokens. Healthy code shares shorter ones, such as docstrings
_MOST_HOLDERS = 10
_SLOTS = 16  # for a run's holders, some of which may prove to be leaks. With all full it is sought no more
_MARK_BITS = 16
_BATCH = 12  # chunks whose hits are sifted together

Hits = np.ndarray  # [2, n]: a run, and the offset at which a shard has it, in the order of the offsets


def find_loops(tokens: np.ndarray, edges: np.ndarray) -> list[tuple[int, int, int]]:
    """Each start, stop and period of a phrase of up to 64 tokens that comes 16 times running, for 256 tokens.

    A loop with period p is a long stretch in which every token equals the one p later. To spare a pass for
    each p: a loop covers a whole block of 128 tokens, so only the periods of such blocks are tried.
    """
    half = _LONGEST_PHRASE
    blocks = tokens[: len(tokens) // (2 * half) * 2 * half].reshape(-1, 2 * half)
    is_likely = np.ones((len(blocks), half), bool)  # for each block and period
    for place in (0, half // 2, half - 1):
        is_likely &= blocks[:, place + 1 : place + 1 + half] == blocks[:, place, None]
    if not is_likely.any():
        return []
    rows, shifts = np.divmod(np.flatnonzero(is_likely), half)
    repeats = (sliding_window_view(blocks, half, axis=1)[rows, shifts + 1] == blocks[rows, :half]).all(axis=1)
    _, shortest = np.unique(rows[repeats], return_index=True)

    loops: list[tuple[int, int, int]] = []
    for period in np.unique(shifts[repeats][shortest] + 1).tolist():
        same = np.zeros(len(tokens) + 1, bool)  # one place late, and false at both ends
        np.equal(tokens[:-period], tokens[period:], out=same[1 : len(tokens) - period + 1])
        if period > 1:  # a run of EOS is a loop, though each is a document
            same.put(edges[:, None] - np.arange(period), False, mode="clip")
        starts, stops = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2).T
        is_long = stops + period - starts >= max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        for start, stop in zip(starts[is_long].tolist(), (stops[is_long] + period).tolist(), strict=True):
            if not any(low <= start and stop <= high for low, high, phrase in loops if phrase < period):
                loops.append((start, stop, period))
    return sorted(loops)


class Hashes:
    """The hash of any stretch of `values`: a, b, c gives a * BASE + b * BASE**2 + c * BASE**3, modulo 2**64.

    `sums[n]` is the hash of the first n values. A stretch is a difference of two sums, divided by the power
    of BASE at which it starts.
    """

    def __init__(self, values: np.ndarray) -> None:
        powers, self._inverses = _powers(len(values).bit_length())
        self.sums = np.empty(len(values) + 1, np.uint64)
        self.sums[0] = 0
        np.multiply(values, powers[1 : len(self.sums)], out=self.sums[1:], dtype=np.uint64, casting="unsafe")
        self.sums.cumsum(out=self.sums)

    def between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return (self.sums.take(stops) - self.sums.take(starts)) * self._inverses.take(starts)

    def runs(self, length: int) -> np.ndarray:
        """Of the run of `length` values that starts at each place."""
        hashes = self.sums[length:] - self.sums[:-length]
        hashes *= self._inverses[: len(hashes)]
        return hashes


@functools.lru_cache(maxsize=4)
def _powers(bits: int) -> list[np.ndarray]:
    """The first 2**bits powers of BASE, and of its inverse."""
    factors = (np.insert(np.full((1 << bits) - 1, base, np.uint64), 0, 1) for base in (_BASE, _INVERSE))
    return [each.cumprod() for each in factors]


class RunIndex:
    """The hashes of the runs to look for. A table of flags turns away most others before any is looked up."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._order = hashes.argsort()
        self._sorted = hashes[self._order]
        bits = min((len(hashes) * _FLAGS_PER_RUN + 1024).bit_length(), _MOST_FLAG_BITS)
        self._shift = 64 - bits
        self._flags = np.zeros(1 << bits, bool)
        self._flags[hashes >> self._shift] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each occurrence of a run among `hashes`: the run's number, and its place there."""
        places = np.flatnonzero(self._flags.take((hashes >> self._shift).view(np.int64), mode="clip"))
        firsts = self._sorted.searchsorted(hashes[places])
        is_there = self._sorted.take(firsts, mode="clip") == hashes[places]
        places, firsts = places[is_there], firsts[is_there]
        counts = self._sorted.searchsorted(hashes[places], side="right") - firsts
        return self._order[ranges(firsts, counts)], places.repeat(counts)


class Documents:
    """The edges and hashes of a shard's documents, in 16 bytes each, gathered a chunk at a time.

    EOS counts as 0, so that copies are found whichever side it is on. An empty document's hash is then 0, and
    so is that of a stretch which a sample passes over.
    """

    def __init__(self, span: Span) -> None:
        self.source, self.path = span.source.name, span.shard.path
        self._size, eos_id = span.shard.tokens, span.source.eos_id
        self._eos_id = np.min_scalar_type(eos_id).type(eos_id)  # or the tokens would be widened to meet it
        self._lead = int(span.source.delimiter == "before")
        self._edges, self._hashes = array("q", [0]), array("Q")
        self._reached = 0
        self._open: np.ndarray | None = np.zeros(1, np.uint64)  # the sum so far of the document not yet ended

    @property
    def edges(self) -> np.ndarray:
        """Where each begins, and last where the shard ends."""
        return np.frombuffer(self._edges, np.int64)

    @property
    def hashes(self) -> np.ndarray:
        return np.frombuffer(self._hashes, np.uint64)

    def add(self, chunk: Chunk) -> Hashes:
        """A document's pieces are summed with the powers of their places in the shard, and then divided."""
        hashes, ends = Hashes(chunk.tokens ^ self._eos_id), chunk.own_edges
        sums = np.diff(hashes.sums[np.concatenate([[chunk.start], ends, [chunk.stop]])])
        sums *= np.uint64(pow(_BASE, chunk.first, 2**64))
        is_whole = self._open is not None and self._reached == chunk.first + chunk.start
        sums[:1] = sums[:1] + self._open if is_whole else 0
        ends += chunk.first
        starts = np.append(self._edges[-1], ends)[:-1] + self._lead
        self._hashes.frombytes((sums[:-1] * np.uint64(_INVERSE) ** starts.astype(np.uint64)).tobytes())
        self._edges.frombytes(ends.tobytes())
        self._open, self._reached = sums[-1:] if is_whole or ends.size else None, chunk.first + chunk.stop
        return hashes

    def close(self) -> None:
        if self._edges[-1] < self._size:
            self._edges.append(self._size)
            self._hashes.append(0)

    def holding(self, offsets: Any) -> Any:
        """The number of the document at each offset."""
        return self.edges.searchsorted(offsets, side="right") - 1

    def name(self, number: int) -> str:
        return describe_place(self.source, self.path, self._edges[number])


def duplicates(shards: Sequence[Documents]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each shard: the offsets of the documents that copy an earlier one, and a line about each."""
    hashes = np.concatenate([np.empty(0, np.uint64), *(each.hashes for each in shards)])
    hashes.sort()
    hashes = hashes[1:][hashes[1:] == hashes[:-1]]
    repeated, repeats = np.unique(hashes[hashes != 0], return_counts=True)
    index, details = RunIndex(repeated), np.full(len(repeated), "", object)
    for documents in shards:
        groups, numbers = index.find(documents.hashes)
        _, firsts = np.unique(groups, return_index=True)
        firsts = firsts[details[groups[firsts]] == ""]
        for group, number in zip(groups[firsts].tolist(), numbers[firsts].tolist(), strict=True):
            details[group] = f"one of {repeats[group] + 1:,} copies of the text in {documents.name(number)}"
        yield documents.edges[np.delete(numbers, firsts)], details[np.delete(groups, firsts)]


def respelt(span: Span, tokenizer: Tokenizer) -> float:
    """The share of some ids that change when decoded and encoded again, as another tokenizer's do."""
    size, stretches = min(_PROBE_TOKENS, span.size), []
    for start in np.unique(np.linspace(span.start, span.stop - size, _PROBES).astype(np.int64)).tolist():
        ids = span.shard.read(start, start + size).astype(np.int64)
        is_break = np.isin(ids, [span.source.eos_id, *tokenizer.special_tokens])
        is_break |= (ids < 0) | (ids >= tokenizer.vocab_size)
        stretches += [each[1:].tolist() for each in np.split(ids, np.flatnonzero(is_break))]
    again = tokenizer.encode([tokenizer.decode(each) for each in stretches])
    inner = [each[2:-2] for each in stretches]  # the ends may lie inside a word or a character
    lost = sum((Counter(ids) - Counter(new)).total() for ids, new in zip(inner, again, strict=True))
    return lost / max(sum(map(len, inner)), 4 * _PROBE_TOKENS)  # a few changes prove nothing


class Validation:
    """Finds the training documents that have text of the val split.

    One that equals a val document has. Otherwise the val split is sampled as runs of 16 tokens, one in every
    20 tokens. The runs that two documents share must be most of the shorter one's, or make one passage of
    over 2,048 tokens. A run with over 10 *holders*, such as a line of a licence, is boilerplate and does not
    count. Its holders are the training documents that have it and that cleaning would leave.

    A run starts at a minimiser: the least of 8 tokens in a row, in a shuffled order of the ids. The same text
    has the same minimisers wherever it lies, so only two places in nine of the training data are looked up.
    """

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
        shared = np.diff(pairs, append=len(opens))
        sizes = documents.edges[numbers + 1] - documents.edges[numbers]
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
