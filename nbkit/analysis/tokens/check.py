"""Faults in token data, each with its place.

One scan reads every shard. It hashes each document and looks for loops, validation text and benchmark
items as it goes. The hashes are compared at the end, which gives the duplicates.
"""

import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from nbkit.analysis.tokens.contamination import (
    Benchmark,
    corpus_arguments,
    describe_place,
    needed_tokenizer,
    opening_of,
    place_of,
)
from nbkit.analysis.tokens.matcher import BASE, INVERSE, Hashes, RunIndex
from nbkit.analysis.tokens.stats import Chunk, Span, spans
from nbkit.core.errors import DataError, Finding, Level, counted, some
from nbkit.core.files import held_out_among, is_held_out
from nbkit.core.order import ranges
from nbkit.core.progress import Progress
from nbkit.core.quantities import format_count, format_percent, parse_count
from nbkit.formats.fields import Field
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.shards import find_shards
from nbkit.mixture.spec import is_path
from nbkit.runtime.jobs import Ranks

DOCUMENT_KINDS = ("duplicate", "repetition", "contamination", "validation")
SHARD_KINDS = ("format", "vocabulary", "tokenizer", "eos")

_LOOP_TOKENS = 256  # indentation and rules in real text stay well under this
_LOOP_REPEATS = 16
_LONGEST_PHRASE = 64  # tokens. Twice this is half of _LOOP_TOKENS, which `find_loops` relies on
_VAL_RUN = 16  # tokens
_LONG = 4096  # tokens; a longer document need only share half as many
_MOST_HOLDERS = 10  # training documents that have a run, before it counts as boilerplate
_MOST_IDS = 1 << 24  # far past any vocabulary
_PROBES, _PROBE_TOKENS = 16, 256  # of a shard, are decoded and encoded again
_MOST_RESPELT = 0.02  # of those. The right tokenizer changes none, unless a text was encoded in parts
_SHOWN_BEFORE, _SHOWN_AFTER = 60, 400  # tokens


def check(
    data: Any = None,
    *,
    against: Any = None,
    field: Field = None,
    tokenizer: Any = None,
    sample: int | str | None = None,
    distributed: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Find the faulty documents and shards of one split, in one pass over it.

        found = check("data", against="gsm8k/test.jsonl")
        clean("data", found, "clean")

    Args:
        data: A data folder, a `Corpus`, or the paths or globs of shards. None is `$NBKIT_DATA`, or else
            nbkit's samples.
        against: A benchmark whose items to look for, as `contamination` takes it, or several by name.
        field: Where a benchmark's row has its text. None tries the usual names.
        tokenizer: The one that the shards should have been made with, if `tok/meta.json` does not say.
        sample: The most tokens to read from each source, such as "20M". None reads them all.
        distributed: Share the shards out over the ranks of the process group. Each must call this, and each
            gets the whole result.
        **settings: `split`, `eos_id`, `dtype`, `delimiter`, `paths` and `sources`, as `Corpus` takes them.

    Returns:
        `kind`, `source`, `file`, `offset` and `detail`. A document has a row for each kind of its faults,
        with the offset of the fault: "duplicate" (each copy after the first), "repetition" (looping text),
        "contamination" (a benchmark's item) and "validation" (text of the val split). A shard's rows have
        no offset: "format", "vocabulary", "tokenizer" and "eos". `attrs` has each source's `documents` and
        the tokens that were `read`, and for each of the `benchmarks` its `items` and those `found`.
    """
    checker = Checker(data, against=against, field=field, tokenizer=tokenizer, **settings)
    return checker.run(None if sample is None else parse_count(sample, "sample"), Ranks(distributed))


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


class _Documents:
    """The edges and hashes of a span's documents, in 16 bytes each.

    EOS counts as 0, so that copies are found whichever side it is on. The hash of an empty document is then
    0, and so is that of one which is only partly in the span.
    """

    def __init__(self, span: Span) -> None:
        self._edges, self._hashes = array("q", [span.start]), array("Q")
        self._stop, self._eos_id = span.stop, span.source.eos_id
        self._lead = int(span.source.delimiter == "before")
        self._is_whole = bool(span.edges(span.start).size)
        self._open = np.zeros(1, np.uint64)  # the sum so far of the document that has not ended yet

    @property
    def edges(self) -> np.ndarray:
        return np.frombuffer(self._edges, np.int64)

    @property
    def hashes(self) -> np.ndarray:
        return np.frombuffer(self._hashes, np.uint64)

    def add(self, chunk: Chunk) -> Hashes:
        """A document's pieces are summed with the powers of their places in the shard, and then divided."""
        hashes = Hashes(np.subtract(chunk.tokens, self._eos_id, dtype=np.int64, casting="unsafe"))
        ends = chunk.first + chunk.own_edges
        pieces = np.diff(hashes.sums[np.r_[chunk.start, chunk.own_edges, chunk.stop]])
        pieces *= np.uint64(pow(BASE, chunk.first, 2**64))
        pieces[:1] += self._open
        sums, self._open = pieces[:-1], pieces[-1:]
        if ends.size:
            starts = np.append(self._edges[-1], ends[:-1]) + self._lead
            sums *= np.uint64(INVERSE) ** starts.astype(np.uint64)
            sums[0] *= self._is_whole
            self._is_whole = True
            self._edges.frombytes(ends.tobytes())
            self._hashes.frombytes(sums.tobytes())
        if self._edges[-1] < self._stop == chunk.first + chunk.stop:
            self._edges.append(self._stop)
            self._hashes.append(0)
        return hashes

    def holding(self, offsets: Any) -> Any:
        """The number of the document at each offset."""
        return self.edges.searchsorted(offsets, side="right") - 1


class _Fault(NamedTuple):
    kind: str
    offset: int
    weight: float  # of a document's faults of one kind, the weightiest is listed
    detail: str


class _Validation:
    """The val split, cut into runs of 16 tokens.

    A training document has validation text if it equals a validation document, or if the runs that the two
    share make up most of the shorter one, or over 2,048 tokens. A run that over 10 training documents have,
    such as a line of a licence or a system prompt, does not count.
    """

    def __init__(self, parts: Sequence[Span], ranks: Ranks) -> None:
        self._spans = parts
        offsets, whole, runs, holders = zip(*ranks.share_out(self._cut, parts), strict=True)
        self._firsts = np.cumsum([0, *map(len, offsets)])  # the number of each span's first document
        self._offsets = np.concatenate(offsets)
        whole_hashes, self._distinct = np.unique(np.concatenate(whole), return_index=True)
        run_hashes, numbers = np.unique(np.concatenate(runs), return_inverse=True)
        self._whole, self._runs = RunIndex(whole_hashes), RunIndex(run_hashes)
        holder = np.concatenate([each + first for each, first in zip(holders, self._firsts, strict=False)])
        self._holders = pd.DataFrame({"run": numbers, "holder": holder}).drop_duplicates()
        self._sizes = np.bincount(self._holders["holder"], minlength=len(self._offsets))  # in runs
        self._seen = np.zeros(len(run_hashes), np.int32)  # by this rank

    @staticmethod
    def _cut(span: Span) -> tuple[np.ndarray, ...]:
        """Each document's offset and hash, and each run's hash and document."""
        documents, runs, offsets = _Documents(span), [], []
        for chunk in span.chunks():
            bounds = np.union1d(chunk.edges, [chunk.start, chunk.stop])
            # A document's first and last tokens are left out: they are EOS, or change with their neighbours.
            counts = np.maximum(np.diff(bounds) - 2, 0) // _VAL_RUN
            starts = (bounds[:-1] + 1).repeat(counts) + _VAL_RUN * ranges(np.zeros_like(counts), counts)
            runs.append(documents.add(chunk).between(starts, starts + _VAL_RUN))
            offsets.append(chunk.first + starts)
        holders = documents.holding(np.concatenate(offsets))
        return documents.edges[:-1], documents.hashes, np.concatenate(runs), holders

    def runs_in(self, chunk: Chunk, hashes: Hashes) -> np.ndarray:
        """[2, n]: a run, and where each document first has it. Boilerplate is let go once it is known."""
        runs, places = self._runs.find(hashes.runs(_VAL_RUN)[chunk.start : chunk.stop])
        is_rare = self._seen[runs] <= _MOST_HOLDERS
        runs, places = runs[is_rare], chunk.start + places[is_rare]
        _, firsts = np.unique(runs * len(hashes.sums) + chunk.edges.searchsorted(places, "right"), True)
        np.add.at(self._seen, runs[firsts], 1)
        return np.array([runs[firsts], chunk.first + places[firsts]])

    def add_faults(self, readings: Sequence["_Reading"]) -> None:
        tables = []
        for number, each in enumerate(readings):
            documents, (runs, offsets) = each.documents, each.val_runs
            for equal, copy in zip(*self._whole.find(documents.hashes), strict=True):
                if documents.hashes[copy]:
                    detail = f"a copy of {self._name(self._distinct[equal])}"
                    each.faults.append(_Fault("validation", documents.edges[copy], np.inf, detail))
            held = documents.holding(offsets)
            starts, stops = documents.edges[held], documents.edges[held + 1]
            tables.append(np.column_stack([np.full_like(runs, number), starts, stops, runs, offsets]))
        hits = pd.DataFrame(np.concatenate(tables), columns=["span", "start", "stop", "run", "offset"])
        hits = hits[hits.groupby("run")["run"].transform("size") <= _MOST_HOLDERS].merge(self._holders)
        pairs = hits.groupby(["span", "start", "stop", "holder"]).agg({"run": "nunique", "offset": "min"})
        for (number, start, stop, holder), shared, offset in pairs.itertuples():
            if 2 * shared > min(self._sizes[holder], np.clip(stop - start, 2 * _VAL_RUN, _LONG) / _VAL_RUN):
                detail = f"has {_VAL_RUN * shared:,} tokens of {self._name(holder)}"
                readings[number].faults.append(_Fault("validation", offset, shared, detail))

    def _name(self, holder: int) -> str:
        span = self._spans[int(self._firsts.searchsorted(holder, side="right")) - 1]
        return (
            f"the val document in {describe_place(span.source.name, span.shard.path, self._offsets[holder])}"
        )


@dataclass
class _Reading:
    """What the scan learnt of one span."""

    documents: _Documents
    faults: list[_Fault] = field(default_factory=list)
    items: set[tuple[str, int]] = field(default_factory=set)  # a benchmark's name, and an item that was found
    val_runs: np.ndarray = field(default_factory=lambda: np.empty((2, 0), np.int64))
    has_eos: bool = False
    stray: int = 0
    first_stray: int = 0
    respelt: float = 0
    error: DataError | None = None

    def weightiest(self) -> list[_Fault]:
        """One fault for each document and kind."""
        ranked = sorted(self.faults, key=lambda fault: (fault.weight, -fault.offset))
        return sorted({(each.kind, self.documents.holding(each.offset)): each for each in ranked}.values())


class Checker:
    """`check`, with the data opened and the benchmarks loaded once. It takes the same arguments."""

    def __init__(
        self, data: Any, *, against: Any = None, field: Field = None, tokenizer: Any = None, **settings: Any
    ) -> None:
        tokenizer = None if tokenizer is None else Tokenizer(tokenizer)
        self._unopened: dict[str, DataError] = {}
        self.held_out: list[str] = []  # such as a val.bin beside loose shards
        if isinstance(data, Corpus) and settings:
            raise ValueError(f"Give {', '.join(settings)} to Corpus itself, or give check the data folder.")
        self.corpus = corpus = data if isinstance(data, Corpus) else self._open(data, tokenizer, settings)
        self.validation = None
        try:
            self.validation = None if is_held_out(corpus.split) else corpus.validation()
            if self.held_out:
                self.validation = Corpus(corpus.data_dir, "val", **corpus.settings, sources=self.held_out)
        except DataError as error:
            self._unopened["val"] = error
        self.tokenizer = corpus.load_tokenizer(tokenizer)
        own = self.tokenizer.vocab_size if self.tokenizer else None
        self.vocab_size = own if tokenizer is not None else corpus.vocab_size or own
        if not isinstance(against, Mapping):
            name = os.fspath(against) if isinstance(against, str | os.PathLike) else "the benchmark"
            against = {} if against is None else {name: against}
        self._benchmarks = {
            name: Benchmark(rows, field, needed_tokenizer(corpus, self.tokenizer))
            for name, rows in against.items()
        }

    def _open(self, data: Any, tokenizer: Tokenizer | None, settings: dict[str, Any]) -> Corpus:
        """A source at a time, so that one which cannot be opened is a finding and the rest are checked."""
        arguments = corpus_arguments(data, tokenizer, **settings)
        if arguments is None:
            problem = "is no data folder with tok/ in it, and holds no shards. Check the path."
            raise DataError(problem, place=data if isinstance(data, str | os.PathLike) else "data")
        wanted = arguments.pop("sources", None)
        loose = {name: find_shards(name) for name in map(os.fspath, wanted or ()) if is_path(name)}
        self.held_out = held_out_among([file for files in loose.values() for file in files])
        paths = {name: [file for file in files if file not in self.held_out] for name, files in loose.items()}
        paths = dict(arguments.pop("paths", None) or {}) | {
            name: each for name, each in paths.items() if each
        }
        corpus = Corpus(**arguments, paths=paths, sources=[])
        vocab_size, corpus.vocab_size = corpus.vocab_size, None  # stray ids are for the scan to name
        for name in corpus.names if wanted is None else map(os.fspath, wanted):
            try:
                if wanted is None:
                    corpus._open([name])  # a folder may be empty
                elif name in paths or not loose.get(name):
                    corpus.source(name)
            except DataError as error:
                self._unopened[name] = error
        corpus.vocab_size = vocab_size
        if not corpus.sources and not self._unopened:
            raise DataError("there are no tokens to check. Check the path.", place=corpus.data_dir)
        return corpus

    def run(
        self,
        sample: int | None = None,
        ranks: Ranks | None = None,
        advance: Callable[[int], object] | None = None,
    ) -> pd.DataFrame:
        """`advance` is told of the tokens read, in place of a progress bar. It may raise, to stop."""
        ranks = ranks or Ranks(False)
        parts = _spans_of(self.corpus, sample)
        val_parts = _spans_of(self.validation, sample) if self.validation else []
        validation = _Validation(val_parts, ranks) if val_parts else None
        leading = {span.shard.path: span.start for span in reversed(parts)}
        total = sum(span.size for span in ranks.own(parts))
        with Progress("Checking", " tokens", total, disable=bool(advance or ranks.rank) or None) as progress:

            def read(span: Span) -> _Reading:
                reading = _Reading(_Documents(span))
                try:
                    self._read(span, reading, validation, advance or progress.update)
                    if self.tokenizer and span.start == leading[span.shard.path]:
                        reading.respelt = _share_respelt(span, self.tokenizer)
                except DataError as error:
                    reading.error = error
                return reading

            readings = ranks.share_out(read, parts)
        if validation and readings:
            validation.add_faults(readings)
        return self._table(parts, readings)

    def _read(
        self, span: Span, reading: _Reading, validation: _Validation | None, advance: Callable[[int], object]
    ) -> None:
        margin = max([_LOOP_REPEATS * _LONGEST_PHRASE, *(each.margin for each in self._benchmarks.values())])
        most_ids, shared_runs, faults = self.vocab_size or _MOST_IDS, [reading.val_runs], reading.faults
        for chunk in span.chunks(margin):
            hashes, own = reading.documents.add(chunk), chunk.tokens[chunk.start : chunk.stop]
            reading.has_eos = reading.has_eos or span.source.eos_id in own
            if own.min() < 0 or own.max() >= most_ids:
                stray = np.flatnonzero((own < 0) | (own >= most_ids))
                if not reading.stray:
                    reading.first_stray = chunk.first + chunk.start + int(stray[0])
                reading.stray += len(stray)
            faults += self._loops_in(chunk)
            if validation:
                shared_runs.append(validation.runs_in(chunk, hashes))
            for name, benchmark in self._benchmarks.items():
                for item, share, start, _ in benchmark.find(chunk):
                    detail = f"{share:.0%} of item {item} of {name}: {opening_of(benchmark.texts[item])}"
                    faults.append(_Fault("contamination", chunk.first + start, share, detail))
                    reading.items.add((name, item))
            advance(len(own))
        reading.val_runs = np.concatenate(shared_runs, axis=1)

    def _loops_in(self, chunk: Chunk) -> Iterator[_Fault]:
        """A loop's place is its first repeat, since the first EOS of a run still belongs to a document."""
        for start, stop, period in find_loops(chunk.tokens, chunk.edges):
            if chunk.start <= start + period < chunk.stop and (start or not chunk.first):
                ids = chunk.tokens[start : start + period].tolist()
                phrase = repr(self.tokenizer.decode(ids)) if self.tokenizer else f"ids {ids}"
                more = " or more" if stop == len(chunk.tokens) and stop not in chunk.edges else ""
                detail = f"{phrase} comes {(stop - start) // period:,} times running{more}"
                yield _Fault("repetition", chunk.first + start + period, stop - start, detail)

    def _table(self, parts: Sequence[Span], readings: Sequence[_Reading]) -> pd.DataFrame:
        rows: list[tuple[Any, ...]] = [
            ("format", name, error.place, None, error.problem) for name, error in self._unopened.items()
        ]
        by_shard: dict[str, list[tuple[Span, _Reading]]] = defaultdict(list)
        documents: Counter[str] = Counter()
        read: Counter[str] = Counter()
        for span, reading in zip(parts, readings, strict=True):
            by_shard[span.shard.path].append((span, reading))
            documents[span.source.name] += len(reading.documents.hashes)
            read[span.source.name] += span.size
            rows += [
                (kind, span.source.name, span.shard.path, at, text)
                for kind, at, _, text in reading.weightiest()
            ]
        with_eos = {span.source.name for span, each in zip(parts, readings, strict=True) if each.has_eos}
        for path, pairs in by_shard.items():
            name = pairs[0][0].source.name
            rows += [
                (kind, name, path, None, text) for kind, text in self._shard_faults(pairs, name in with_eos)
            ]
        rows += _duplicates(parts, [each.documents for each in readings])
        order = {kind: number for number, kind in enumerate(SHARD_KINDS + DOCUMENT_KINDS)}
        rows.sort(key=lambda row: order[row[0]])
        # Objects, since the rows then share their strings.
        table = pd.DataFrame(rows, columns=["kind", "source", "file", "offset", "detail"], dtype=object)
        table["offset"] = table["offset"].astype("Int64")
        found = sorted(set().union(*(each.items for each in readings)))
        table.attrs["benchmarks"] = {
            name: {"items": each.count, "found": [item for of, item in found if of == name]}
            for name, each in self._benchmarks.items()
        }
        table.attrs |= {"documents": dict(documents), "read": dict(read)}
        return table

    def _shard_faults(
        self, pairs: list[tuple[Span, _Reading]], source_has_eos: bool
    ) -> Iterator[tuple[str, str]]:
        (source, shard, *_), first = pairs[0]
        readings, read = [reading for _, reading in pairs], sum(span.size for span, _ in pairs)
        if error := next((each.error for each in readings if each.error), None):
            yield "format", error.problem
            return
        if stray := [each for each in readings if each.stray]:
            vocabulary = f"the vocabulary of {self.vocab_size:,}" if self.vocab_size else "any vocabulary"
            count = f"{sum(each.stray for each in stray):,} of {read:,} ids"
            remedy = "Check the tokenizer and dtype."
            yield (
                "vocabulary",
                f"{count} lie past {vocabulary}, from token {stray[0].first_stray:,}. {remedy}",
            )
        if first.respelt > _MOST_RESPELT:
            cause = (
                f"{first.respelt:.0%} of a sample of its ids are not what this tokenizer makes of their text"
            )
            yield "tokenizer", f"{cause}, so another made them. Tokenise it again, or check the tokenizer."
        # A part of a shard may lie inside one long document.
        is_enough = read == shard.tokens or not source_has_eos
        if is_enough and source.delimiter != "index" and not any(each.has_eos for each in readings):
            yield (
                "eos",
                f"no EOS (id {source.eos_id}) in {read:,} tokens, so it is one document. Check eos_id.",
            )


def _spans_of(corpus: Corpus, sample: int | None) -> list[Span]:
    return [span for name in corpus.sizes for span in spans(corpus.source(name), sample)]


def _duplicates(parts: Sequence[Span], documents: Sequence[_Documents]) -> Iterator[tuple[Any, ...]]:
    """Each copy after the first, in the order of the data."""
    hashes = np.concatenate([np.empty(0, np.uint64), *(each.hashes for each in documents)])
    hashes.sort()
    repeated, copies = np.unique(hashes[1:][hashes[1:] == hashes[:-1]], return_counts=True)
    del hashes
    index, copies = RunIndex(repeated[repeated != 0]), copies[repeated != 0] + 1
    details: dict[int, str] = {}
    for span, each in zip(parts, documents, strict=True):
        groups, numbers = index.find(each.hashes)
        for group, offset in zip(groups.tolist(), each.edges[numbers].tolist(), strict=True):
            if group in details:
                yield "duplicate", span.source.name, span.shard.path, offset, details[group]
            else:
                first = describe_place(span.source.name, span.shard.path, offset)
                details[group] = f"one of {copies[group]:,} copies, after that in {first}"


def _share_respelt(span: Span, tokenizer: Tokenizer) -> float:
    """The share of some ids that change when they are decoded and encoded again, as a stranger's would."""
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


def describe_sources(found: pd.DataFrame, corpus: Corpus) -> Iterator[Finding]:
    """A line for each source that says what was read of it."""
    for name, source in corpus.sources.items():
        kinds = some(sorted({f"{shard.format} {shard.dtype.name}" for shard in source.shards}))
        text = f"{counted(source.tokens, 'token')} in {counted(len(source.shards), 'shard')} of {kinds}; "
        read, documents = found.attrs["read"][name], counted(found.attrs["documents"][name], "document")
        text += documents if read == source.tokens else f"only a sample of {format_count(read)} was checked"
        yield Finding("info", _where(corpus, name), text)


def _where(corpus: Corpus, source: str) -> str:
    return source if is_path(source) else f"{corpus.split}/{source}"


def summarise(found: pd.DataFrame, corpus: Corpus) -> list[Finding]:
    """A line for each source and kind of fault, with its count and its first place."""
    findings = []
    for (name, kind), rows in found.groupby(["source", "kind"], sort=False):
        first, where = rows.iloc[0], _where(corpus, name)
        if kind in SHARD_KINDS:
            others = f" {counted(len(rows) - 1, 'more shard')} too." if len(rows) > 1 else ""
            level: Level = "warning" if kind == "eos" else "error"
            findings.append(Finding(level, where, f"{kind}: {first.file}: {first.detail}{others}"))
            continue
        [document] = corpus.documents(rows[:1], most_tokens=0).itertuples()
        share = format_percent(len(rows) / found.attrs["documents"][name])
        text = f"{kind}: {counted(len(rows), 'document')} ({share}). "
        text += f"The first is in {place_of(document)}: {first.detail}"
        findings.append(Finding("info" if is_held_out(corpus.split) else "warning", where, text))
    return findings


def excerpts(places: pd.DataFrame, corpus: Corpus, tokenizer: Tokenizer | None) -> pd.DataFrame:
    """The places with their documents, and the text `before` and `after` each: ids, with no tokenizer."""
    documents = corpus.documents(places, most_tokens=0).assign(before="", after="")
    for _, shard, rows, offsets in corpus.by_shard(places):
        for row, offset in zip(rows.tolist(), offsets.tolist(), strict=True):
            start, size = map(int, documents[["start", "tokens"]].iloc[row])
            first, last = max(offset - _SHOWN_BEFORE, start), min(offset + _SHOWN_AFTER, start + size)
            ids = shard.read(first, last).tolist()
            decode = tokenizer.decode if tokenizer else lambda some: "".join(f"{each} " for each in some)
            # The offset may lie inside a character, so the text is decoded whole and then cut.
            text, cut = decode(ids), len(decode(ids[: offset - first]).rstrip("\ufffd"))
            before, after = "…" * (first > start) + text[:cut], text[cut:] + "…" * (last < start + size)
            documents.iloc[row, -2:] = before, after
    return documents
