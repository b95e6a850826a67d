"""What is in each source, and how do sources differ? Also the scan by which every analysis reads shards."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform
from scipy.special import entr

from nbkit.core.errors import Progress, check_int
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.packing import BLOCK_ROWS, share_cut
from nbkit.mixture.shards import Shard
from nbkit.mixture.source import Source

SAMPLE_TOKENS = 20_000_000
CHUNK = 1 << 17  # tokens or characters. Fewer were slower, and more were no faster

_SPAN_TOKENS = 1 << 18  # of a sample, and longer than nearly any document
_FEWEST_SPANS = 16
_MARGINS_PER_CHUNK = 16  # at least, so that few tokens are read twice
_MOST_IDS = 1 << 21  # counted one by one where the vocabulary is not known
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


class SourceStats(NamedTuple):
    tokens: int
    sampled: int
    counts: np.ndarray  # by token id, of those in the vocabulary
    documents: int  # that end in the sample
    lengths: np.ndarray  # of the documents seen whole, in their order

    @property
    def mean_document_tokens(self) -> float:
        return self.sampled / max(self.documents, 1)


def source_stats(corpus: Corpus, name: str, tokens: int = SAMPLE_TOKENS) -> SourceStats:
    """Statistics of up to `tokens` tokens."""
    source, counts = corpus.source(name), np.zeros(min(corpus.vocab_size or _MOST_IDS, _MOST_IDS), np.int64)
    sample, documents, lengths = spans(source, tokens), 0, []
    for span in sample:
        edges = source.edges(span.shard, span.start, span.stop)
        documents += int(np.count_nonzero(edges > span.start))
        lengths.append(np.diff(edges))
        for _, ids, *_ in span.chunks():
            np.add.at(counts, ids[(ids >= 0) & (ids < len(counts))], 1)  # bincount would first widen them
    sampled, counts = sum(span.size for span in sample), np.trim_zeros(counts, "b").copy()
    return SourceStats(source.tokens, sampled, counts, documents, np.concatenate(lengths))


class Distributions:
    """The token frequencies and document lengths of a corpus's sources, from `sample` tokens of each.

    The methods take weights by source, and answer for that mixture. `{name: 1}` is a source alone.
    """

    def __init__(self, corpus: Corpus, sample: int = SAMPLE_TOKENS, vocab_size: int | None = None) -> None:
        self._vocab_size = vocab_size
        names = Progress(f"Reading {corpus.split}", "source", iterable=corpus.sizes)
        self.stats = {name: source_stats(corpus, name, sample) for name in names}
        counts = pd.DataFrame({name: pd.Series(each.counts) for name, each in self.stats.items()})
        self._shares = (counts / counts.sum()).fillna(0).astype(np.float32)

    def frequencies(self, weights: Weights) -> pd.Series:
        """By token id, its share of the tokens."""
        return self._shares[list(weights)] @ pd.Series(weights, dtype=np.float32)

    def length_shares(self, weights: Weights) -> pd.Series:
        """By document length, the share of the tokens that lie in such documents."""
        parts = [pd.Series(dtype=float)]
        for name, weight in weights.items():
            lengths, documents = np.unique(self.stats[name].lengths, return_counts=True)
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
            "coverage": np.count_nonzero(shares) / (self._vocab_size or max(len(shares), 1)),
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

    def _cuts(self, weights: Weights, T: int) -> dict[str, float]:
        """Of the documents that fit a row, the share that is cut. NaN if too few do to tell."""
        fitting, *cut = np.sum([weight * self._pack(name, T) for name, weight in weights.items()], axis=0)
        seen = sum((self.stats[name].lengths <= T).sum() for name, weight in weights.items() if weight)
        by_windows, by_packing = np.array(cut) / (fitting if fitting and seen >= _FEWEST_FITTING else np.nan)
        return {"cut_by_windows": float(by_windows), "cut_by_packing": float(by_packing)}

    def _pack(self, name: str, T: int) -> np.ndarray:
        """Documents a token: those that fit a row, and those of them that the loader's two packings cut."""
        lengths = self.stats[name].lengths
        ends, most_rows = lengths.cumsum(), BLOCK_ROWS * max(_PACKED_BLOCKS // len(self.stats), 2)
        tokens = min(int(lengths.sum()) // T, most_rows) * T
        fitting = np.count_nonzero((lengths <= T) & (ends <= tokens))
        if not fitting:
            return np.zeros(3)
        cut = share_cut(lengths[: ends.searchsorted(tokens) + 1], T)
        return fitting / tokens * np.array([1, cut["windows"], cut["documents"]])
