"""Faults in token data, each with its place.

One scan reads every shard. It hashes each document and looks for loops, validation text and benchmark
items as it goes. The hashes are compared at the end, which gives the duplicates.
"""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.tokens.contamination import NO_TOKENIZER, Benchmark, opening_of
from nbkit.analysis.tokens.faults import (
    LOOP_MARGIN,
    Documents,
    Search,
    Validation,
    duplicates,
    find_loops,
    respelt,
)
from nbkit.analysis.tokens.places import place_of, spell
from nbkit.analysis.tokens.stats import Chunk, Span, spans
from nbkit.core.errors import DataError, Finding, Level, Progress, counted
from nbkit.core.files import held_out_among, is_held_out
from nbkit.core.quantities import format_percent, parse_count
from nbkit.formats.fields import Field
from nbkit.mixture.corpus import Corpus, corpus_arguments
from nbkit.mixture.shards import find_shards
from nbkit.mixture.spec import is_path
from nbkit.runtime.jobs import Ranks

DOCUMENT_KINDS = ("contamination", "validation", "repetition", "duplicate")
SHARD_KINDS = ("format", "vocabulary", "tokenizer", "eos")

_MOST_IDS = 1 << 24  # far past any vocabulary
_LONGEST_DOCUMENT = 1 << 20  # tokens. A shorter sample of a shard may hold no EOS by chance
_MOST_RESPELT = 0.02  # the right tokenizer changes no ids, unless a text was encoded in parts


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


class _Fault(NamedTuple):
    kind: str
    offset: int | None  # None is the shard as a whole
    detail: str
    weight: float = 0  # of a document's faults of one kind, the weightiest is listed


class _Reading(NamedTuple):
    """What the scan learnt of one shard."""

    documents: Documents
    faults: list[_Fault]
    val_hits: Any  # None with no val split
    items: dict[str, set[int]]  # those that were found of each benchmark


class Checker:
    """`check`, with the data opened and the benchmarks loaded once. It takes the same arguments."""

    def __init__(
        self, data: Any, *, against: Any = None, field: Field = None, tokenizer: Any = None, **settings: Any
    ) -> None:
        self._unopened: dict[str, DataError] = {}
        self.held_out: list[str] = []  # such as a val.bin beside loose shards
        if isinstance(data, Corpus) and settings:
            raise ValueError(f"Give {', '.join(settings)} to Corpus itself, or give check the data folder.")
        self.corpus = corpus = data if isinstance(data, Corpus) else self._open(data, tokenizer, settings)
        self.validation = None
        try:
            if self.held_out:
                self.validation = Corpus(corpus.data_dir, "val", **corpus.settings, sources=self.held_out)
            elif not is_held_out(corpus.split):
                self.validation = corpus.validation()
        except DataError as error:
            self._unopened["val"] = error
        self.tokenizer = corpus.load_tokenizer(tokenizer)
        self.vocab_size = corpus.vocab_size or (self.tokenizer.vocab_size if self.tokenizer else None)
        if not isinstance(against, Mapping):
            name = os.fspath(against) if isinstance(against, str | os.PathLike) else "the benchmark"
            against = {} if against is None else {name: against}
        if against and self.tokenizer is None:
            raise DataError(NO_TOKENIZER, place=corpus.data_dir)
        self._benchmarks = {name: Benchmark(rows, field, self.tokenizer) for name, rows in against.items()}

    def _open(self, data: Any, tokenizer: Any, settings: dict[str, Any]) -> Corpus:
        """A source at a time, so that one which cannot be opened is a finding and the rest are checked."""
        arguments = corpus_arguments(data, tokenizer, **settings)
        if arguments is None:
            raise DataError("is no data folder with tok/ in it, and holds no shards.", place=f"{data}"[:200])
        wanted, paths = arguments.pop("sources", None), dict(arguments.pop("paths", None) or {})
        loose = {name: find_shards(name) for name in wanted or () if is_path(name)}
        self.held_out = held_out_among([file for files in loose.values() for file in files])
        for name, files in loose.items():
            paths[name] = [file for file in files if file not in self.held_out] or [name]
        corpus = Corpus(**arguments, paths=paths, sources=[])
        vocab_size, corpus.vocab_size = corpus.vocab_size, None  # stray ids are for the scan to name
        for name in wanted or corpus.names:
            try:
                if not wanted:
                    corpus._open([name])  # a folder may be empty
                elif name not in self.held_out:
                    corpus.source(name)
            except DataError as error:
                self._unopened[name] = error
        corpus.vocab_size = vocab_size
        if not corpus.sources and not self._unopened:
            raise DataError("there are no tokens to check. Check the path.", place=corpus.data_dir)
        return corpus

    def run(self, sample: int | None = None, ranks: Ranks | None = None, advance: Any = None) -> pd.DataFrame:
        """`advance(tokens)` is told of what is read, in place of a progress bar. It may raise, to stop."""
        ranks, shards = ranks or Ranks(False), _by_shard(self.corpus, sample)
        val_shards = _by_shard(self.validation, sample) if self.validation and shards else []
        paths = Counter(parts[0].shard.path for parts in shards)
        if twice := [path for path, count in paths.items() if count > 1]:
            raise DataError("is in two sources, so would be its own duplicate. Give it once.", place=twice[0])
        val_shards = [parts for parts in val_shards if parts[0].shard.path not in paths]  # val, given by path
        validation = Validation(val_shards, ranks) if val_shards else None
        total = sum(span.size for parts in ranks.own(shards) for span in parts)
        with Progress("Checking", " tokens", total) as progress:
            advance = advance or progress.update
            readings = ranks.share_out(lambda parts: self._read(parts, validation, advance), shards)
        if validation:
            hits = [each.val_hits for each in readings]
            for number, offset, detail in validation.leaks([each.documents for each in readings], hits):
                readings[number].faults.append(_Fault("validation", offset, detail))
        validation = None  # its memory is free for the duplicates
        table = self._table(readings)
        documents: Counter[str] = Counter()
        read: Counter[str] = Counter()
        for parts, each in zip(shards, readings, strict=True):
            documents[each.documents.source] += max(int(np.count_nonzero(each.documents.hashes)), 1)
            read[each.documents.source] += sum(span.size for span in parts)
        benchmarks = {}
        for name, benchmark in self._benchmarks.items():
            found = sorted({item for each in readings for item in each.items[name]})
            benchmarks[name] = {"items": benchmark.count, "found": found}
        table.attrs = {"documents": dict(documents), "read": dict(read), "benchmarks": benchmarks}
        return table

    def _read(self, parts: Sequence[Span], validation: Validation | None, advance: Any) -> _Reading:
        documents, faults = Documents(parts[0]), list[_Fault]()
        search = Search(validation, documents) if validation else None
        items: dict[str, set[int]] = {name: set() for name in self._benchmarks}
        margin = max([LOOP_MARGIN, *(each.margin for each in self._benchmarks.values())])
        most_ids, strays, has_eos = self.vocab_size or _MOST_IDS, 0, False
        try:
            for chunk in (chunk for span in parts for chunk in span.chunks(margin)):
                hashes, own = documents.add(chunk), chunk.tokens[chunk.start : chunk.stop]
                has_eos = has_eos or self.corpus.eos_id in own
                strays += int(np.count_nonzero((own < 0) | (own >= most_ids)))
                known = len(faults)
                faults += self._loops_in(chunk)
                for name, benchmark in self._benchmarks.items():
                    for item, share, start, _ in benchmark.find(chunk):
                        items[name].add(item)
                        detail = f"{share:.0%} of item {item} of {name}: {opening_of(benchmark.texts[item])}"
                        faults.append(_Fault("contamination", chunk.first + start, detail, share))
                if search:
                    search.add(chunk, hashes, [fault.offset or 0 for fault in faults[known:]])
                advance(len(own))
            faults += self._shard_faults(parts, strays, has_eos)
        except DataError as error:
            faults.append(_Fault("format", None, error.problem))
        documents.close()
        return _Reading(documents, faults, search.close() if search else None, items)

    def _loops_in(self, chunk: Chunk) -> Iterator[_Fault]:
        """A loop's place is its first repeat, since the first EOS of a run still belongs to a document."""
        for start, stop, period in find_loops(chunk.tokens, chunk.edges):
            if chunk.start <= start + period < chunk.stop and (start or not chunk.first):
                [phrase] = spell(chunk.tokens[start : start + period], [], self.tokenizer)
                more = " or more" if stop == len(chunk.tokens) and stop not in chunk.edges else ""
                detail = f"{phrase!r} comes {(stop - start) // period:,} times running{more}"
                yield _Fault("repetition", chunk.first + start + period, detail, stop - start)

    def _shard_faults(self, parts: Sequence[Span], strays: int, has_eos: bool) -> Iterator[_Fault]:
        source, shard, read = parts[0].source, parts[0].shard, sum(span.size for span in parts)
        if strays:
            vocabulary = f"the vocabulary of {self.vocab_size:,}" if self.vocab_size else "any vocabulary"
            fact = f"{strays:,} of {read:,} ids lie past {vocabulary}"
            yield _Fault("vocabulary", None, f"{fact}. Check the tokenizer and dtype.")
        if self.tokenizer and (share := respelt(parts[0], self.tokenizer)) > _MOST_RESPELT:
            fact = f"{share:.0%} of a sample of its ids are not what the tokenizer makes of their text"
            yield _Fault("tokenizer", None, f"{fact}. Tokenise it again, or name the one that made it.")
        if not has_eos and source.delimiter != "index" and read >= min(shard.tokens, _LONGEST_DOCUMENT):
            fact = f"no EOS (id {source.eos_id}) in {read:,} tokens, so it is one document"
            yield _Fault("eos", None, f"{fact}. Check eos_id.")

    def _table(self, readings: Sequence[_Reading]) -> pd.DataFrame:
        """Its columns hold objects, so that a million duplicates share their strings."""
        rows = [("format", name, error.place, None, error.problem) for name, error in self._unopened.items()]
        for documents, faults, *_ in readings:
            weightiest: dict[tuple[str, int], tuple[Any, ...]] = {}
            for kind, offset, detail, _ in sorted(faults, key=lambda fault: -fault.weight):
                row = kind, documents.source, documents.path, offset, detail
                weightiest.setdefault((kind, documents.holding(offset or 0)), row)
            rows += [weightiest[key] for key in sorted(weightiest)]
        rows.sort(key=lambda row: (SHARD_KINDS + DOCUMENT_KINDS).index(row[0]))
        tables = [pd.DataFrame(rows, columns=["kind", "source", "file", "offset", "detail"], dtype=object)]
        shards = [each.documents for each in readings]
        for documents, (offsets, details) in zip(shards, duplicates(shards), strict=True):
            if offsets.size:
                same = {"kind": ["duplicate"], "source": [documents.source], "file": [documents.path]}
                table = pd.DataFrame(same, dtype=object).loc[np.zeros_like(offsets)].reset_index(drop=True)
                tables.append(table.assign(offset=offsets, detail=pd.Series(details, dtype=object)))
        return pd.concat([each.astype({"offset": "Int64"}) for each in tables], ignore_index=True)


def _by_shard(corpus: Corpus, sample: int | None) -> list[list[Span]]:
    """What to read of each shard."""
    parts = [span for source in corpus.sources.values() for span in spans(source, sample)]
    groups = itertools.groupby(parts, lambda span: (span.source.name, span.shard.path))
    return [list(group) for _, group in groups]


def name_of(corpus: Corpus, source: str) -> str:
    return source if is_path(source) else f"{corpus.split}/{source}"


def worst_first(found: pd.DataFrame) -> pd.DataFrame:
    """Under each kind: one row for each different fault, the commonest first, and then the rest."""
    alike = found.groupby(["kind", "detail"], sort=False)["kind"]
    keys = -alike.transform("size").to_numpy(np.int64), alike.cumcount() > 0, found["kind"].factorize()[0]
    return found.iloc[np.lexsort(keys)]


def summarise(found: pd.DataFrame, corpus: Corpus) -> list[Finding]:
    """A line for each source and kind of fault, with its count and an example."""
    findings = []
    for (name, kind), rows in worst_first(found).groupby(["source", "kind"], sort=False):
        first, where = rows.iloc[0], name_of(corpus, name)
        if kind in SHARD_KINDS:
            others = f" {counted(len(rows) - 1, 'more shard')} too." if len(rows) > 1 else ""
            level: Level = "warning" if kind == "eos" else "error"
            findings.append(Finding(level, where, f"{kind}: {first.file}: {first.detail}{others}"))
            continue
        [document] = corpus.documents(rows[:1], most_tokens=0).itertuples()
        share = format_percent(len(rows) / found.attrs["documents"][name])
        text = f"{kind}: {counted(len(rows), 'document')} ({share}). "
        text += f"One is in {place_of(document)}: {first.detail}"
        findings.append(Finding("info" if is_held_out(corpus.split) else "warning", where, text))
    return findings
