"""Held-out loss without any training: a bigram model of the mixture, made by pooling the sources' counts.

Counts are kept only for the pairs that occur in the held-out sample, which has a fixed size. So a
prediction is two sparse products, however large the corpus is.
"""

from typing import Any

import numpy as np
from scipy import sparse

from nbkit.analysis.tokens.stats import sample_runs
from nbkit.analysis.weights.budget import SizesLike, check_budget, effective_tokens, marginal_worth
from nbkit.analysis.weights.predictor import Predictor
from nbkit.core.errors import DataError, some, warn
from nbkit.core.files import StrPath
from nbkit.mixture.corpus import Corpus

# Tokens to sample: at most for one source, and at most in all.
_COUNTED = (1_000_000, 12_000_000)
_HELD_OUT = (16_000, 64_000)
# How often a token must be seen before its bigrams count as much as the unigrams. Less would make a better
# bigram model, but this follows trained transformers, which learn more slowly.
_BACKOFF = 500.0


class CountProxy(Predictor):
    """Estimates each source's held-out loss, in nats a token, after a run of `tokens`.

    `data` is a data folder, a `Corpus`, or None for the default folder. `tokens` is a count, such as "300B".
    `settings` are passed to `Corpus` with the folder, such as `eos_id`, `dtype` and `delimiter`.

    The estimate ranks mixtures for tiny models well. It is unproven for large ones, and is not their loss.

        CountProxy("data", "2M").predict({"web": 0.8, "math": 0.2})
    """

    tokens = 0  # the length of the run that the estimates are for. It can be set

    def __init__(self, data: StrPath | Corpus | None, tokens: int | str, **settings: Any) -> None:
        corpus = data if isinstance(data, Corpus) else Corpus(data, **settings)
        self.sources, self.tokens = list(corpus.sizes), check_budget(tokens)
        self._sizes = np.array(list(corpus.sizes.values()), float)
        self._prior = self._sizes / self._sizes.sum()
        self._support = np.zeros_like(self._prior), np.ones_like(self._prior)
        self._sample = min(_COUNTED[0], _COUNTED[1] // len(self.sources))
        train, held_out = _samples(corpus, self._sample)
        self.targets, self._signs = list(held_out), np.ones(len(held_out))
        pairs = np.unique(np.concatenate(list(held_out.values())))
        ids, places = np.unique([pairs >> 32, pairs & 0xFFFFFFFF], return_inverse=True)
        self._first, self._second = places.reshape(2, -1)
        self._vocabulary = max(corpus.vocab_size or int(ids[-1]) + 1, len(ids))
        self._pair_rates = _rates(pairs, train)
        self._token_rates = _rates(ids, [sample >> 32 for sample in train])
        self._held_out = _rates(pairs, list(held_out.values()))

    def __repr__(self) -> str:
        return f"CountProxy({len(self.sources)} sources, {len(self.targets)} targets, {self.tokens:,} tokens)"

    def _losses(self, rows: np.ndarray) -> np.ndarray:
        pools = map(self._pool, rows)  # all at once would hold a probability for every row and pair
        losses = [self._held_out @ np.log(below / above) for _, _, above, below in pools]
        return np.reshape(losses, (len(rows), len(self.targets)))

    def _objective(self, weights: np.ndarray, importance: np.ndarray) -> tuple[float, np.ndarray]:
        total, unigram, above, below = self._pool(weights)
        matters, ids = importance @ self._held_out, len(unigram)
        by_unigram = np.bincount(self._second, -_BACKOFF * matters / above, ids)
        by_token = np.bincount(self._first, matters / below, ids) + by_unigram / total
        by_source = self._token_rates @ by_token - self._pair_rates @ (matters / above)
        by_source -= by_unigram @ unigram / total
        worth = marginal_worth(weights * self.tokens, self._sizes) * self.tokens * self._scale()
        return matters @ np.log(below / above), by_source * worth

    def _caps(
        self, sizes: SizesLike | None, tokens: int | str | None, max_epochs: float | None
    ) -> np.ndarray:
        own = dict(zip(self.sources, self._sizes, strict=True))
        return super()._caps(own if sizes is None else sizes, tokens or self.tokens, max_epochs)

    def _pool(self, weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        """The pooled total, the unigram probabilities, and each held-out pair's probability as a fraction."""
        seen = effective_tokens(weights * self.tokens, self._sizes) * self._scale()
        counts, total = seen @ self._token_rates, seen.sum() + self._vocabulary
        unigram = (counts + 1) / total
        above = seen @ self._pair_rates + _BACKOFF * unigram[self._second]
        return total, unigram, above, counts[self._first] + _BACKOFF

    def _scale(self) -> float:
        """Counts scaled far past the sample would claim that a pair it lacks never occurs."""
        return min(1, self._sample / effective_tokens(self._prior * self.tokens, self._sizes).sum())


def _samples(corpus: Corpus, tokens: int) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Pairs to count for each source, and pairs to score for each target."""
    each = min(_HELD_OUT[0], _HELD_OUT[1] // len(corpus.sizes))
    val = corpus.validation()
    held_out = {name: _pairs(val, name, each) for name in val.sizes.keys() & corpus.sizes} if val else {}
    train = {name: _pairs(corpus, name, tokens) for name in corpus.sizes}
    if carved := [name for name in train if name not in held_out]:
        warn(f"Part of train is held out for the sources with no val split: {some(carved)}")
    for name in carved:
        cut = len(train[name]) - min(each, len(train[name]) // 10)
        train[name], held_out[name] = train[name][:cut], train[name][cut:]
    if not any(map(len, held_out.values())):
        raise DataError("There are too few tokens to hold any out. Add data, or a val split.")
    return list(train.values()), {name: held_out[name] for name in train if len(held_out[name])}


def _pairs(corpus: Corpus, source: str, tokens: int) -> np.ndarray:
    """Each pair of neighbouring tokens in a sample, as one integer."""
    runs = [run.astype(np.int64) & 0x7FFFFFFF for run in sample_runs(corpus, source, tokens)]
    return np.concatenate([run[:-1] << 32 | run[1:] for run in runs])


def _rates(keys: np.ndarray, samples: list[np.ndarray]) -> sparse.csr_array:
    """[samples, keys]: what share of each sample each of the sorted keys makes up."""
    rows = []
    for sample in samples:
        values, counts = np.unique(sample, return_counts=True)
        _, columns, found = np.intersect1d(keys, values, assume_unique=True, return_indices=True)
        shares = counts[found] / len(sample)
        rows.append(sparse.csr_array((shares, columns, [0, len(found)]), shape=(1, len(keys))))
    return sparse.vstack(rows, format="csr")
