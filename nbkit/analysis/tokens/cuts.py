"""How many documents each way of packing rows would cut, by the loader's own packer on a sample."""

from collections.abc import Mapping

import numpy as np

from nbkit.analysis.tokens.stats import document_edges, spans
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.packing import BLOCK_ROWS, share_cut

_MOST_TOKENS = 1 << 21  # read from each source
_FEWEST_FITTING = 20  # documents; two of three would otherwise read as 66.7%
_BLOCKS = 128  # packed for each T, shared among the sources, so that a new T is answered at once


class Cuts:
    def __init__(self, corpus: Corpus, sources: list[str], sample: int) -> None:
        self._lengths = {name: _lengths(corpus, name, min(sample, _MOST_TOKENS)) for name in sources}
        self._rows = BLOCK_ROWS * max(_BLOCKS // len(sources), 2)
        self._packed: dict[tuple[str, int], np.ndarray] = {}

    def shares(self, weights: Mapping[str, float], T: int) -> dict[str, float]:
        """Of a mixture's documents that fit a row, the share that is cut. NaN if too few do to tell."""
        rates = [weight * self._rates(name, T) for name, weight in weights.items()]
        fitting, *cut = np.sum(rates, axis=0)
        seen = sum(np.count_nonzero(self._lengths[name] <= T) for name, weight in weights.items() if weight)
        by_windows, by_packing = np.array(cut) / (fitting if fitting and seen >= _FEWEST_FITTING else np.nan)
        return {"cut_by_windows": float(by_windows), "cut_by_packing": float(by_packing)}

    def _rates(self, source: str, T: int) -> np.ndarray:
        """Documents a token: those that fit a row, and those of them that windows and packing cut."""
        if (source, T) not in self._packed:
            lengths = self._lengths[source]
            ends = lengths.cumsum()
            tokens = min(int(lengths.sum()) // T, self._rows) * T
            fitting = np.count_nonzero((lengths <= T) & (ends <= tokens))
            rates = np.zeros(3)
            if fitting:
                cut = share_cut(lengths[: ends.searchsorted(tokens) + 1], T)
                rates = fitting / tokens * np.array([1, cut["windows"], cut["documents"]])
            self._packed[source, T] = rates
        return self._packed[source, T]


def _lengths(corpus: Corpus, source: str, tokens: int) -> np.ndarray:
    """Of the sample's whole documents, in their order."""
    runs = spans(corpus.shards(source), tokens)
    return np.concatenate([np.diff(document_edges(corpus, source, *run)) for run in runs])
