"""How each kind of fault is recognised: loops, duplicates, validation text and another tokenizer's ids."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from nbkit.analysis.tokens.contamination import describe_place
from nbkit.analysis.tokens.matcher import BASE, INVERSE, Hashes, RunIndex
from nbkit.analysis.tokens.stats import Chunk, Span
from nbkit.core.order import ranges
from nbkit.formats.tokenizer import Tokenizer
from nbkit.runtime.jobs import Ranks

_LOOP_TOKENS = 256  # indentation and rules in real text stay well under this
_LOOP_REPEATS = 16
_LONGEST_PHRASE = _LOOP_TOKENS // 4
LOOP_MARGIN = _LOOP_REPEATS * _LONGEST_PHRASE  # the tokens that show any loop to be one

_VAL_RUN = 16  # tokens
_LONG_PASSAGE = 2048  # tokens. Healthy code shares shorter ones, such as docstrings
_MOST_HOLDERS = 10  # training documents that have a run, before it counts as boilerplate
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


class Validation:
    """The val split, cut into runs of 16 tokens.

    A training document has validation text if it equals a validation document, or if the runs that the two
    share make up most of the shorter one, or one passage of over 2,048 tokens. A run that over 10 training
    documents have, such as a line of a licence or a system prompt, does not count.
    """

    def __init__(self, shards: Sequence[Sequence[Span]], ranks: Ranks) -> None:
        self._shards, runs, holders = zip(*ranks.share_out(self._cut, shards), strict=True)
        hashes = [each.hashes for each in self._shards]
        self._firsts = np.cumsum([0, *map(len, hashes)])  # the number of each shard's first document
        whole_hashes, self._distinct = np.unique(np.concatenate(hashes), return_index=True)
        run_hashes, numbers = np.unique(np.concatenate(runs), return_inverse=True)
        self._whole, self._runs = RunIndex(whole_hashes), RunIndex(run_hashes)
        holder = np.concatenate([each + first for each, first in zip(holders, self._firsts, strict=False)])
        self._holders = pd.DataFrame({"run": numbers, "holder": holder}).drop_duplicates()
        self._seen = np.zeros(len(run_hashes), np.int32)  # by this rank

    @staticmethod
    def _cut(parts: Sequence[Span]) -> tuple[Documents, np.ndarray, np.ndarray]:
        """A shard's documents, and each run's hash and document."""
        documents, runs, offsets = Documents(parts[0]), [], []
        for chunk in (chunk for span in parts for chunk in span.chunks()):
            bounds = np.union1d(chunk.edges, [chunk.start, chunk.stop])
            # A document's first and last tokens are left out: they are EOS, or change with their neighbours.
            counts = np.maximum(np.diff(bounds) - 2, 0) // _VAL_RUN
            starts = (bounds[:-1] + 1).repeat(counts) + _VAL_RUN * ranges(np.zeros_like(counts), counts)
            runs.append(documents.add(chunk).between(starts, starts + _VAL_RUN))
            offsets.append(chunk.first + starts)
        documents.close()
        return documents, np.concatenate(runs), documents.holding(np.concatenate(offsets))

    def runs_in(self, chunk: Chunk, hashes: Hashes) -> np.ndarray:
        """[2, n]: a run, and where each document first has it. Boilerplate is let go once it is known."""
        runs, places = self._runs.find(hashes.runs(_VAL_RUN)[chunk.start : chunk.stop])
        is_rare = self._seen[runs] <= _MOST_HOLDERS
        runs, places = runs[is_rare], chunk.start + places[is_rare]
        _, firsts = np.unique(runs * len(hashes.sums) + chunk.edges.searchsorted(places, "right"), True)
        np.add.at(self._seen, runs[firsts], 1)
        return np.array([runs[firsts], chunk.first + places[firsts]])

    def leaks(
        self, shards: Sequence[Documents], runs: Sequence[np.ndarray]
    ) -> Iterator[tuple[int, int, str]]:
        """A shard's number, an offset and a line about it, the surest first. `runs` are each shard's."""
        tables, holders = [], np.zeros_like(self._seen)
        for found, _ in runs:
            np.add.at(holders, found, 1)
        for number, (documents, pairs) in enumerate(zip(shards, runs, strict=True)):
            for equal, copy in zip(*self._whole.find(documents.hashes), strict=True):
                if documents.hashes[copy]:
                    yield number, documents.edges[copy], f"a copy of {self._name(self._distinct[equal])}"
            found, offsets = pairs[:, holders[pairs[0]] <= _MOST_HOLDERS]
            held = documents.holding(offsets)
            starts, stops = documents.edges[held], documents.edges[held + 1]
            tables.append(np.column_stack([np.full_like(found, number), starts, stops, found, offsets]))
        hits = pd.DataFrame(np.concatenate(tables), columns=["shard", "start", "stop", "run", "offset"])
        hits = hits.merge(self._holders).sort_values(["shard", "holder", "offset"])
        pair = ["shard", "start", "stop", "holder"]
        stretches = (~hits["offset"].diff().between(0, 4 * _VAL_RUN)).cumsum()
        hits["unbroken"] = hits.groupby([*pair, stretches.to_numpy()])["run"].transform("size")
        shared = hits.groupby(pair, as_index=False).agg(
            {"run": "nunique", "offset": "min", "unbroken": "max"}
        )
        val_runs = np.bincount(self._holders["holder"])[shared["holder"]]
        shorter = np.minimum(val_runs, ((shared["stop"] - shared["start"]) / _VAL_RUN).clip(lower=2))
        is_leak = (2 * shared["run"] > shorter) | (_VAL_RUN * shared["unbroken"] > _LONG_PASSAGE)
        for each in shared[is_leak].sort_values("run", ascending=False, kind="stable").itertuples():
            yield each.shard, each.offset, f"has {_VAL_RUN * each.run:,} tokens of {self._name(each.holder)}"

    def _name(self, holder: int) -> str:
        shard = int(self._firsts.searchsorted(holder, side="right")) - 1
        return f"the val document in {self._shards[shard].name(holder - self._firsts[shard])}"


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
