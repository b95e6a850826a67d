"""Tables that compare sources by their token frequencies."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform
from scipy.special import entr

from nbkit.analysis.tokens.stats import SourceStats

_DIVERGENCE_BUDGET = 1 << 27  # pairs of sources times tokens


def frequencies(stats: Mapping[str, SourceStats]) -> pd.DataFrame:
    """Each token id's share of each source: a row an id, a column a source."""
    shares = np.zeros((len(stats), max(1, *(each.counts.size for each in stats.values()))), np.float32)
    for row, each in zip(shares, stats.values(), strict=True):
        row[: each.counts.size] = each.counts / max(each.counts.sum(), 1)
    return pd.DataFrame(shares.T, columns=list(stats), copy=False)


def blend(shares: pd.DataFrame, weights: Mapping[str, float]) -> pd.Series:
    """Token frequencies in a mixture."""
    return shares[list(weights)] @ pd.Series(weights, dtype=np.float32)


def length_shares(stats: Mapping[str, SourceStats], weights: Mapping[str, float]) -> pd.Series:
    """By document length, the share of a mixture's tokens that lie in such documents."""
    parts = [pd.Series(dtype=float)]
    for name, weight in weights.items():
        lengths, documents = stats[name].lengths.T
        parts.append(pd.Series(weight * lengths * documents / max(lengths @ documents, 1), lengths))
    shares = pd.concat(parts).groupby(level=0).sum()
    return shares / shares.sum()


def summarise(
    stats: Mapping[str, SourceStats],
    shares: pd.DataFrame,
    weights: Mapping[str, float],
    T: int,
    vocab_size: int | None,
) -> dict[str, float]:
    """One source, or a mixture of them. `over_T` is the share of tokens in documents longer than T."""
    mixed, lengths = blend(shares, weights), length_shares(stats, weights)
    documents = sum(weight * stats[name].documents / stats[name].sampled for name, weight in weights.items())
    return {
        "tokens": sum(stats[name].tokens for name in weights),
        "sampled": sum(stats[name].sampled for name in weights),
        "entropy": float(entr(mixed.to_numpy(float)).sum() / np.log(2)),
        "coverage": np.count_nonzero(mixed) / (vocab_size or len(mixed)),
        "mean_document": 1 / documents if documents else np.nan,
        "over_T": lengths[lengths.index > T].sum() if len(lengths) else np.nan,
    }


def distinctive(own: pd.Series, others: pd.Series, count: int) -> pd.DataFrame:
    """The tokens that most set `own` apart: their share, times a factor from 0 (as common elsewhere) to 1.

    The share alone would pick full stops, and the ratio alone tokens seen once.
    """
    own, others = own[own > others], others[own > others]
    best = (own * np.log2(2 * own / (own + others)) ** 2).nlargest(count).index
    return pd.DataFrame({"share": own[best], "elsewhere": others[best]})


def divergence(shares: pd.DataFrame) -> pd.DataFrame:
    """Jensen-Shannon divergence in bits, from 0 (the same) to 1 (no token in common).

    With many sources the rarest tokens count as one, to bound the time. That can only lower it.
    """
    table = shares.to_numpy().T
    order = np.argsort(-table.max(axis=0))
    kept = max(_DIVERGENCE_BUDGET // len(table) ** 2, 1024)
    table = np.column_stack([table[:, order[:kept]], table[:, order[kept:]].sum(axis=1)]).astype(float)
    own = entr(table).sum(axis=1)
    nats = np.zeros((len(table), len(table)))
    for index, row in enumerate(table):
        nats[index, :index] = entr((row + table[:index]) / 2).sum(axis=1) - (own[index] + own[:index]) / 2
    return pd.DataFrame(((nats + nats.T) / np.log(2)).clip(0, 1), shares.columns, shares.columns)


def by_likeness(table: pd.DataFrame) -> pd.DataFrame:
    """A table of divergences with alike sources side by side, so that families show as blocks."""
    if len(table) < 3:
        return table
    order = leaves_list(linkage(squareform(table, checks=False), "average", optimal_ordering=True))
    return table.iloc[order, order]
