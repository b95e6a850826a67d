"""What is in each source, and how do sources differ? Also the scan by which every analysis reads shards."""

import math
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform
from scipy.special import entr

from nbkit.core.errors import check_int, warn
from nbkit.core.files import cache_path, writing
from nbkit.core.progress import Progress
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.packing import BLOCK_ROWS, share_cut
from nbkit.mixture.shards import Shard
from nbkit.mixture.source import Source

SAMPLE_TOKENS = 20_000_000
CHUNK = 1 << 17  # tokens or characters. Fewer were slower, and more were no faster

_CACHE_FORMAT = 2
_SPAN_TOKENS = 1 << 18  # of a sample, and longer than nearly any document
_FEWEST_SPANS = 16
_MARGINS_PER_CHUNK = 16  # at least, so that few tokens are read twice
_MOST_IDS = 1 << 21  # counted one by one where the vocabulary is not known
_MOST_PACKED_TOKENS = 1 << 21  # of each source
_PACKED_BLOCKS = 128  # for each T, shared among the sources, so that a new T is answered at once
_FEWEST_FITTING = 20  # documents; two of three would otherwise read as 66.7%
_DIVERGENCE_BUDGET = 1 << 27  # pairs of sources times tokens

Weights = Mapping[str, float]


class Chunk(NamedTuple):
    """Tokens from `first` on, of which those from `start` to `stop` are its own and the rest are margins."""

    first: int  # in the shard. The other places count from here
    tokens: np.ndarray
    edges: np.ndarray  # where documents begin or end
    start: int
    stop: int

    @property
    def own_edges(self) -> np.ndarray:
        """Each edge is the own of one chunk: the one that it follows, unless it opens the span."""
        return self.edges[(self.start < self.edges) & (self.edges <= self.stop)]


class Span(NamedTuple):
    """A stretch of one shard."""

    source: Source
    shard: Shard
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def edges(self, stop: int | None = None) -> np.ndarray:
        """Where its documents begin or end, as far as `stop`."""
        return self.source.edges(self.shard, self.start, self.stop if stop is None else stop)

    def chunks(self, margin: int = 0) -> Iterator[Chunk]:
        """With margins, a chunk holds the whole of anything that starts in it and is no longer than they."""
        step = max(CHUNK, _MARGINS_PER_CHUNK * margin)
        for start in range(self.start, self.stop, step):
            stop = min(start + step, self.stop)
            first, last = max(start - margin, 0), min(stop + margin, self.shard.tokens)
            tokens = self.shard.read(first, last)
            edges = self.source.edges(self.shard, first, last, tokens)
            yield Chunk(first, tokens, edges - first, start - first, stop - first)


def spans(source: Source, tokens: int | None = None) -> list[Span]:
    """A source's shards whole or, if they hold more than `tokens`, an evenly spread sample of as many."""
    shards = [shard for shard in source.shards if shard.tokens]
    if tokens is None or source.tokens <= check_int("sample", tokens):
        return [Span(source, shard, 0, shard.tokens) for shard in shards]
    count = min(max(math.ceil(tokens / _SPAN_TOKENS), _FEWEST_SPANS), tokens)
    firsts = np.cumsum([0, *(shard.tokens for shard in shards)])
    sample = []
    for part in range(count):
        start = source.tokens * part // count
        stop = start + tokens // count
        while start < stop:
            number = int(firsts.searchsorted(start, side="right")) - 1
            first, end = int(firsts[number]), min(stop, int(firsts[number + 1]))
            sample.append(Span(source, shards[number], start - first, end - first))
            start = end
    return sample


def sample_runs(corpus: Corpus, source: str, tokens: int) -> list[np.ndarray]:
    """About `tokens` tokens in evenly spread runs, or all of a smaller source."""
    return [
        shard.read(at, min(at + _SPAN_TOKENS, stop))
        for _, shard, start, stop in spans(corpus.source(source), tokens)
        for at in range(start, stop, _SPAN_TOKENS)
    ]


@dataclass(frozen=True)
class SourceStats:
    tokens: int
    sampled: int
    counts: np.ndarray  # by token id, of those in the vocabulary
    documents: int  # that end in the sample
    lengths: np.ndarray  # [n, 2]: a length of the documents seen whole, and how many had it

    @property
    def mean_document_tokens(self) -> float:
        return self.sampled / max(self.documents, 1)


def source_stats(corpus: Corpus, name: str, tokens: int = SAMPLE_TOKENS) -> SourceStats:
    """Statistics of up to `tokens` tokens, cached until a shard changes."""
    source, most_ids = corpus.source(name), min(corpus.vocab_size or _MOST_IDS, _MOST_IDS)
    files = [path for shard in source.shards for path in (shard.path, shard.index_path) if path]
    dtypes = [shard.dtype.str for shard in source.shards]
    path = cache_path(
        "stats", files, _CACHE_FORMAT, dtypes, tokens, most_ids, source.eos_id, source.delimiter
    )
    try:
        with np.load(path) as archive:
            fields: dict[str, Any] = {
                key: value if value.ndim else value.item() for key, value in archive.items()
            }
        return SourceStats(**fields)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile):  # absent or damaged
        stats = _measure(source, tokens, most_ids)
    try:
        with writing(path) as file:
            np.savez(file, **vars(stats))
    except OSError as error:
        warn(f"Statistics cannot be cached in {path.parent} ({error.strerror}). Set NBKIT_CACHE.")
    return stats


def _measure(source: Source, tokens: int, most_ids: int) -> SourceStats:
    counts = np.zeros(most_ids, np.int64)
    lengths: Counter[int] = Counter()
    sampled = documents = 0
    for span in spans(source, tokens):
        sampled += span.size
        opened = span.edges(span.start)
        for chunk in span.chunks():
            known = chunk.tokens[(chunk.tokens >= 0) & (chunk.tokens < most_ids)]
            np.add.at(counts, known, 1)  # bincount would first widen them all
            ends = chunk.first + chunk.own_edges
            documents += len(ends)
            edges = np.append(opened, ends)
            lengths.update(np.diff(edges).tolist())
            opened = edges[-1:]
    by_length = np.array(sorted(lengths.items()), np.int64).reshape(-1, 2)
    return SourceStats(source.tokens, sampled, np.trim_zeros(counts, "b").copy(), documents, by_length)


class Distributions:
    """The token frequencies and document lengths of a corpus's sources, from `sample` tokens of each.

    The methods take weights by source, and answer for that mixture. `{name: 1}` is a source alone.
    """

    def __init__(self, corpus: Corpus, sample: int = SAMPLE_TOKENS, vocab_size: int | None = None) -> None:
        self._corpus, self._sample, self._vocab_size = corpus, sample, vocab_size
        names = Progress(f"Reading {corpus.split}", "source", iterable=corpus.sizes)
        self.stats = {name: source_stats(corpus, name, sample) for name in names}
        ids = max(1, *(each.counts.size for each in self.stats.values()))
        shares = np.zeros((len(self.stats), ids), np.float32)
        for row, each in zip(shares, self.stats.values(), strict=True):
            row[: each.counts.size] = each.counts / max(each.counts.sum(), 1)
        self._shares = pd.DataFrame(shares.T, columns=list(self.stats), copy=False)
        self._packed: dict[tuple[str, int], np.ndarray] = {}

    def frequencies(self, weights: Weights) -> pd.Series:
        """By token id, its share of the tokens."""
        return self._shares[list(weights)] @ pd.Series(weights, dtype=np.float32)

    def length_shares(self, weights: Weights) -> pd.Series:
        """By document length, the share of the tokens that lie in such documents."""
        parts = [pd.Series(dtype=float)]
        for name, weight in weights.items():
            lengths, documents = self.stats[name].lengths.T
            parts.append(pd.Series(weight * lengths * documents / max(lengths @ documents, 1), lengths))
        shares = pd.concat(parts).groupby(level=0).sum()
        return shares / shares.sum()

    def summary(self, weights: Weights, T: int) -> dict[str, float]:
        """`over_T` is the share of tokens in documents longer than T."""
        shares, lengths = self.frequencies(weights), self.length_shares(weights)
        stats = [self.stats[name] for name in weights]
        documents = np.dot(list(weights.values()), [each.documents / each.sampled for each in stats])
        return {
            "tokens": sum(each.tokens for each in stats),
            "sampled": sum(each.sampled for each in stats),
            "entropy": float(entr(shares.to_numpy(float)).sum() / np.log(2)),
            "coverage": np.count_nonzero(shares) / (self._vocab_size or len(shares)),
            "mean_document": 1 / documents if documents else np.nan,
            "over_T": lengths[lengths.index > T].sum() if len(lengths) else np.nan,
            **self._cuts(weights, T),
        }

    def distinctive(self, weights: Weights, other_weights: Weights, count: int) -> pd.DataFrame:
        """The tokens that most set one mixture apart from another.

        They are ranked by their share, times a factor from 0 (as common elsewhere) to 1. The share alone
        would pick full stops, and the ratio alone tokens seen once.
        """
        own, others = self.frequencies(weights), self.frequencies(other_weights)
        own, others = own[own > others], others[own > others]
        best = (own * np.log2(2 * own / (own + others)) ** 2).nlargest(count).index
        return pd.DataFrame({"share": own[best], "elsewhere": others[best]})

    @cached_property
    def divergence(self) -> pd.DataFrame:
        """Jensen-Shannon divergence in bits, with alike sources side by side so that families show as blocks.

        With many sources the rarest tokens count as one, to bound the time. That can only lower it.
        """
        table = self._shares.to_numpy().T
        order = np.argsort(-table.max(axis=0))
        kept = max(_DIVERGENCE_BUDGET // len(table) ** 2, 1024)
        table = np.column_stack([table[:, order[:kept]], table[:, order[kept:]].sum(axis=1)]).astype(float)
        own = entr(table).sum(axis=1)
        nats = np.zeros((len(table), len(table)))
        for index, row in enumerate(table):
            nats[index, :index] = entr((row + table[:index]) / 2).sum(axis=1) - (own[index] + own[:index]) / 2
        bits = pd.DataFrame(((nats + nats.T) / np.log(2)).clip(0, 1), list(self.stats), list(self.stats))
        if len(bits) < 3:
            return bits
        order = leaves_list(linkage(squareform(bits, checks=False), "average", optimal_ordering=True))
        return bits.iloc[order, order]

    @cached_property
    def _lengths(self) -> dict[str, np.ndarray]:
        """Of some whole documents of each source, in their order."""
        lengths = {}
        for name in self.stats:
            sample = spans(self._corpus.source(name), min(self._sample, _MOST_PACKED_TOKENS))
            lengths[name] = np.concatenate([np.diff(each.edges()) for each in sample])
        return lengths

    def _cuts(self, weights: Weights, T: int) -> dict[str, float]:
        """Of the documents that fit a row, the share that is cut. NaN if too few do to tell."""
        fitting, *cut = np.sum([weight * self._pack(name, T) for name, weight in weights.items()], axis=0)
        seen = sum(np.count_nonzero(self._lengths[name] <= T) for name, weight in weights.items() if weight)
        by_windows, by_packing = np.array(cut) / (fitting if fitting and seen >= _FEWEST_FITTING else np.nan)
        return {"cut_by_windows": float(by_windows), "cut_by_packing": float(by_packing)}

    def _pack(self, name: str, T: int) -> np.ndarray:
        """Documents a token: those that fit a row, and those of them that the loader's two packings cut."""
        if (name, T) not in self._packed:
            lengths = self._lengths[name]
            ends = lengths.cumsum()
            most_rows = BLOCK_ROWS * max(_PACKED_BLOCKS // len(self.stats), 2)
            tokens = min(int(lengths.sum()) // T, most_rows) * T
            fitting = np.count_nonzero((lengths <= T) & (ends <= tokens))
            rates = np.zeros(3)
            if fitting:
                cut = share_cut(lengths[: ends.searchsorted(tokens) + 1], T)
                rates = fitting / tokens * np.array([1, cut["windows"], cut["documents"]])
            self._packed[name, T] = rates
        return self._packed[name, T]
