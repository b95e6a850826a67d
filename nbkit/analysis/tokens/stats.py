"""What is in a source: token counts, document lengths and runs, from one pass over an even sample."""

import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbkit.core.errors import check_int, warn
from nbkit.core.files import cache_path, writing
from nbkit.mixture.corpus import Corpus, get_source
from nbkit.mixture.shards import DocumentIndex, Shard

SAMPLE_TOKENS = 20_000_000

_CACHE_FORMAT = 1
_RUN_TOKENS = 1 << 18  # fits the processor's cache, and is longer than nearly any document
_FEWEST_RUNS = 16
_MOST_IDS = 1 << 21  # counted one by one where the vocabulary is not known


@dataclass(frozen=True)
class SourceStats:
    tokens: int
    sampled: int
    counts: np.ndarray  # by token id
    stray: int  # sampled ids that are negative or past the vocabulary, and so not in `counts`
    documents: int  # boundaries in the sample
    lengths: np.ndarray  # [n, 2]: a length of the documents seen whole, and how many had it
    longest_run: int
    run_token: int

    @property
    def mean_document_tokens(self) -> float:
        return self.sampled / max(self.documents, 1)


def source_stats(corpus: Corpus, source: str, tokens: int = SAMPLE_TOKENS) -> SourceStats:
    """Statistics of up to `tokens` tokens, cached until a shard changes."""
    settings = tokens, corpus.eos_id, corpus.vocab_size, get_source(corpus, source).delimiter
    fields = cached("stats", corpus.shards(source), settings, lambda: _measure(corpus, source, tokens))
    return SourceStats(**{name: value if value.ndim else value.item() for name, value in fields.items()})


def sample_runs(corpus: Corpus, source: str, tokens: int) -> list[np.ndarray]:
    """About `tokens` tokens in evenly spread runs, or all of a smaller source."""
    return [shard.read(start, stop) for shard, start, stop in spans(corpus.shards(source), tokens)]


def document_edges(corpus: Corpus, source: str, shard: Shard, start: int, stop: int) -> np.ndarray:
    """The places from `start` to `stop`, both included, at which a document begins or ends."""
    first, last = max(start - 1, 0), min(stop + 1, shard.tokens)
    delimiter = get_source(corpus, source).delimiter
    marks = document_marks(delimiter, corpus.eos_id, shard, first, shard.read(first, last))
    edges = np.union1d(marks, [0, shard.tokens])
    return edges[(start <= edges) & (edges <= stop)]


def spans(shards: Sequence[Shard], tokens: int) -> Iterator[tuple[Shard, int, int]]:
    """Where the runs of a sample lie. None crosses the end of a shard."""
    total = sum(shard.tokens for shard in shards)
    if total <= check_int("the sample's size", tokens):
        for shard in shards:
            for start in range(0, shard.tokens, _RUN_TOKENS):
                yield shard, start, min(start + _RUN_TOKENS, shard.tokens)
        return
    count = min(max(math.ceil(tokens / _RUN_TOKENS), _FEWEST_RUNS), tokens)
    edges = np.cumsum([0, *(shard.tokens for shard in shards)])
    for run in range(count):
        start = total * run // count
        stop = start + tokens // count
        while start < stop:
            number = int(edges.searchsorted(start, side="right")) - 1
            first, end = int(edges[number]), min(stop, int(edges[number + 1]))
            yield shards[number], start - first, end - first
            start = end


def cached(
    kind: str, shards: Sequence[Shard], settings: object, compute: Callable[[], Mapping[str, Any]]
) -> dict[str, Any]:
    files = [path for shard in shards for path in (shard.path, shard.index_path) if path]
    path = cache_path(kind, files, _CACHE_FORMAT, [shard.dtype.str for shard in shards], settings)
    try:
        with zipfile.ZipFile(path) as archive:
            return {name[:-4]: np.lib.format.read_array(archive.open(name)) for name in archive.namelist()}
    except Exception:  # absent, or damaged in any way: it can be made again
        arrays: dict[str, Any] = {name: np.asarray(value) for name, value in compute().items()}
    try:
        with writing(path) as file:
            np.savez(file, **arrays)
    except OSError as error:
        warn(f"Statistics cannot be cached in {path.parent} ({error.strerror}). Set NBKIT_CACHE.")
    return arrays


def _measure(corpus: Corpus, source: str, tokens: int) -> dict[str, Any]:
    limit = min(corpus.vocab_size or _MOST_IDS, _MOST_IDS)
    counts = np.zeros(limit, np.int64)
    lengths: Counter[int] = Counter()
    delimiter = get_source(corpus, source).delimiter
    sampled = documents = 0
    longest = carried = (0, 0)  # a run's length and token
    previous, opened = None, None  # where the last span ended, and where its last document began
    for shard, start, stop in spans(corpus.shards(source), tokens):
        run = shard.read(start, stop)
        sampled += run.size
        if previous != (shard, start):
            carried, opened = (0, 0), None
        previous = shard, stop

        known = run if run.min() >= 0 and run.max() < limit else run[(run >= 0) & (run < limit)]
        np.add.at(counts, known, 1)  # bincount would first widen the whole run

        marks = document_marks(delimiter, corpus.eos_id, shard, start, run)
        documents += marks.size
        if start == 0 and delimiter != "before":
            opened = 0
        edges = marks if opened is None else np.concatenate([[opened], marks])
        if stop == shard.tokens and delimiter == "before":
            edges = np.append(edges, stop)
        lengths.update(np.diff(edges).tolist())
        opened = edges[-1] if edges.size else None

        best, carried = _longest_run(run, carried)
        longest = max(longest, best)
    return {
        "tokens": sum(shard.tokens for shard in corpus.shards(source)),
        "sampled": sampled,
        "counts": np.trim_zeros(counts, "b").copy(),
        "stray": sampled - counts.sum(),
        "documents": documents,
        "lengths": np.array(sorted(lengths.items()), np.int64).reshape(-1, 2),
        "longest_run": longest[0],
        "run_token": longest[1],
    }


def document_marks(delimiter: str, eos_id: int, shard: Shard, start: int, run: np.ndarray) -> np.ndarray:
    """The place in the shard of each boundary that the run holds: one a document."""
    if delimiter != "index":
        places = start + np.flatnonzero(run == eos_id)
        return places + 1 if delimiter == "after" else places
    stop = start + run.size
    starts = DocumentIndex(shard).starts(start, min(stop + 1, shard.tokens))
    ends = start + np.unique(np.array(starts, np.int64))
    return np.append(ends, stop) if stop == shard.tokens else ends


def _longest_run(run: np.ndarray, carried: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
    """The (length, token) of the longest repeat and of the last, given the one that ended the span before."""
    repeats = np.zeros(run.size + 1, bool)
    np.equal(run[1:], run[:-1], out=repeats[1:-1])
    starts, ends = np.flatnonzero(repeats[1:] != repeats[:-1]).reshape(-1, 2).T
    # The first and last tokens count as repeats of one, since a neighbouring span may go on with them.
    starts = np.concatenate([[0], starts, [run.size - 1]])
    ends = np.concatenate([[0], ends, [run.size - 1]])
    lengths = ends - starts + 1
    carried_length, carried_token = carried
    if int(run[0]) == carried_token:
        lengths[starts == 0] += carried_length
    best = lengths.argmax()
    last = lengths[ends == run.size - 1].max()
    return (int(lengths[best]), int(run[starts[best]])), (int(last), int(run[-1]))
