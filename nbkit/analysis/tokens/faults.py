"""How loops, duplicates and another tokenizer's ids are recognised."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nbkit.analysis.tokens.contamination import describe_place
from nbkit.analysis.tokens.matcher import BASE, INVERSE, Hashes, RunIndex
from nbkit.analysis.tokens.stats import Chunk, Span
from nbkit.formats.tokenizer import Tokenizer

_LOOP_TOKENS = 256  # indentation and rules in real text stay well under this
_LOOP_REPEATS = 16
_LONGEST_PHRASE = _LOOP_TOKENS // 4
LOOP_MARGIN = _LOOP_REPEATS * _LONGEST_PHRASE  # the tokens that show any loop to be one

_PROBES, _PROBE_TOKENS = 16, 256


class Loop(NamedTuple):
    start: int
    stop: int
    period: int  # the tokens of the phrase that repeats


def find_loops(tokens: np.ndarray, edges: np.ndarray) -> list[Loop]:
    """Where a phrase of up to 64 tokens comes 16 times running, for 256 tokens, with no edge inside.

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

    loops: list[Loop] = []
    for period in np.unique(shifts[repeats][shortest] + 1).tolist():
        same = np.zeros(len(tokens) + 1, bool)  # one place late, and false at both ends
        np.equal(tokens[:-period], tokens[period:], out=same[1 : len(tokens) - period + 1])
        if period > 1:  # a run of EOS is a loop, though each is a document
            same.put(edges[:, None] - np.arange(period), False, mode="clip")
        starts, stops = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2).T
        is_long = stops + period - starts >= max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        for start, stop in zip(starts[is_long].tolist(), (stops[is_long] + period).tolist(), strict=True):
            if not any(each.start <= start and stop <= each.stop for each in loops if each.period < period):
                loops.append(Loop(start, stop, period))
    return sorted(loops)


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
        sums *= np.uint64(pow(BASE, chunk.first, 2**64))
        is_whole = self._open is not None and self._reached == chunk.first + chunk.start
        sums[:1] = sums[:1] + self._open if is_whole else 0
        ends += chunk.first
        starts = np.append(self._edges[-1], ends)[:-1] + self._lead
        self._hashes.frombytes((sums[:-1] * np.uint64(INVERSE) ** starts.astype(np.uint64)).tobytes())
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
