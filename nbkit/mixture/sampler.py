"""Which window each global row holds: a pure function of the row's number, with no index.

Random sampling hashes the row's number into a source, a file and an offset.

Exact sampling sends the row down a `Tree`, which gives its source and how many rows went there before it.
That count then goes through a keyed shuffle of the source's windows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.core.order import derive_key, permute, random_below, random_bits
from nbkit.mixture.schedule import Schedule, Span
from nbkit.mixture.sources import OpenedSource
from nbkit.mixture.tree import MAX_ROWS, RampTree, Tree


class _Tables(NamedTuple):
    """A span as arrays over the sampler's sources."""

    span: Span
    edges: np.ndarray  # the weights, summed up to 1
    old_edges: np.ndarray | None  # those that its ramp starts from
    drawn: np.ndarray
    tree: Tree | RampTree | None  # for exact sampling


class Sampler:
    """A window is T + 1 tokens of one shard. Every shard must hold one.

    Callers number rows as if the global batch and T had never changed, and `shift` makes up the difference.
    `shuffle` orders the windows of an epoch, and is called as `permute` is.
    """

    def __init__(
        self,
        sources: Sequence[OpenedSource],
        schedule: Schedule,
        T: int,
        seed: int,
        shift: int = 0,
        shuffle: Callable[..., np.ndarray] = permute,
    ) -> None:
        sources = sorted(sources, key=lambda source: source.label)
        self.shards = [shard for source in sources for shard in source.shards]
        self.owners = [source for source in sources for _ in source.shards]
        self.T, self.seed = T, seed
        self._schedule, self._shift, self._shuffle = schedule, shift, shuffle
        self._latest: _Tables | None = None
        self._numbers = {source.label: number for number, source in enumerate(sources)}
        self._keys = np.array([derive_key(seed, "windows", source.order) for source in sources], np.uint64)
        self._tokens = np.array([shard.tokens for shard in self.shards])
        # All shards lie end to end on two rulers, one in tokens and one in whole windows.
        self._token_edges = np.cumsum([0, *self._tokens])
        self._window_edges = np.cumsum([0, *(self._tokens - 1) // T])
        self._first_shards = np.cumsum([0, *(len(source.shards) for source in sources)])

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard's number and the offset in it, for ascending global rows."""
        sources, counts = self._draws(rows)
        if self._schedule.exact:
            return self._shuffled_windows(sources, counts)
        return self._random_windows(sources, derive_key(self.seed, "window"), counts)

    def _draws(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's source, and how many earlier rows went there, for ascending global rows.

        Random sampling keeps no count, and gives the row's own number.
        """
        rows = rows + self._shift
        if rows[-1] >= MAX_ROWS:
            raise ValueError(f"row {rows[-1]:,} is past the last that can be drawn, {MAX_ROWS - 1:,}")
        drawn = []
        while rows.size:
            span, end = self._schedule.at(int(rows[0]))
            inside = rows.searchsorted(end)
            drawn.append(self._draw(self._tables(span), rows[:inside]))
            rows = rows[inside:]
        sources, counts = zip(*drawn, strict=True)
        return np.concatenate(sources), np.concatenate(counts)

    def locate_fixed(self, label: str, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Random windows of one source, whatever else is in the mixture."""
        sources = np.full(count, self._numbers[label])
        return self._random_windows(sources, derive_key(seed, "fixed", label), np.arange(count))

    def check(self, shard: int) -> None:
        """Refuse a shard that has changed since its source was opened."""
        for path in (self.shards[shard].path, self.shards[shard].mask_path):
            if path:
                self.owners[shard].check(path)

    def _tables(self, span: Span) -> _Tables:
        tables = self._latest
        if tables is None or tables.span is not span:
            labels = list(self._numbers)
            weights, ramp = span.shares
            old_edges = self._edges(ramp.weights) if ramp else None
            drawn = np.array([span.before.drawn.get(label, 0) for label in labels])
            tree = span.tree(labels) if self._schedule.exact else None
            tables = self._latest = _Tables(span, self._edges(weights), old_edges, drawn, tree)
        return tables

    def _edges(self, weights: Mapping[str, float]) -> np.ndarray:
        edges = np.cumsum([weights.get(label, 0.0) for label in self._numbers])
        return edges / edges[-1]

    def _draw(self, tables: _Tables, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if tables.tree:
            sources, earlier = tables.tree.walk(rows - tables.span.row)
            return sources, tables.drawn[sources] + earlier
        uniform = self._uniform("source", rows)
        sources = np.searchsorted(tables.edges, uniform, side="right")
        ramp = tables.span.shares.ramp
        if ramp and tables.old_edges is not None:
            by_old = self._uniform("ramp", rows) >= ramp.part(rows)
            sources[by_old] = np.searchsorted(tables.old_edges, uniform[by_old], side="right")
        return sources, rows

    def _uniform(self, use: str, rows: np.ndarray) -> np.ndarray:
        return (random_bits(derive_key(self.seed, use), rows) >> 11).view(np.int64) * 2.0**-53

    def _random_windows(
        self, sources: np.ndarray, key: int, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        edges = self._token_edges[self._first_shards]
        token = edges[sources] + random_below(key, 2 * rows, np.diff(edges)[sources])
        shards = np.searchsorted(self._token_edges, token, side="right") - 1
        return shards, random_below(key, 2 * rows + 1, self._tokens[shards] - self.T)

    def _shuffled_windows(self, sources: np.ndarray, earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        edges = self._window_edges[self._first_shards]
        sizes = np.diff(edges)[sources]
        epochs, places = np.divmod(earlier, sizes)
        windows = edges[sources] + self._shuffle(random_bits(self._keys[sources], epochs), places, sizes)
        shards = np.searchsorted(self._window_edges, windows, side="right") - 1
        return shards, (windows - self._window_edges[shards]) * self.T
