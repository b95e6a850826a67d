"""Which window each global row holds: a pure function of the row's number, with no index.

Random sampling hashes the row's number into a source, a file and an offset.

Exact sampling sends the row down a Huffman tree of the weights. Of the first n rows to reach a node,
round(n * p) go left, so a row arrives at a source knowing how many came before it. Each rounding is off
by at most half a row, and weights grow up the tree at least as fast as Fibonacci numbers, so a source is
always within 1.7 rows of its share. That count then goes through a keyed shuffle of the source's windows.
"""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.mixture.corpus import Source
from nbkit.order import derive_key, permute, random_below, random_bits

MAX_ROWS = 2**50  # `_Tree.walk` rounds through a float64


class Segment(NamedTuple):
    """Weights, by source label, that hold from a global row until the next segment."""

    first_row: int
    weights: Mapping[str, float]


class Sampler:
    """A window is T + 1 tokens of one shard. Every shard must hold one."""

    def __init__(
        self, sources: Sequence[Source], segments: Sequence[Segment], T: int, seed: int, exact: bool
    ) -> None:
        sources = sorted(sources, key=lambda source: source.label)
        self.shards = [shard for source in sources for shard in source.shards]
        self.owners = [source for source in sources for _ in source.shards]
        self.T = T
        self._seed, self._exact = seed, exact
        self._numbers = {source.label: number for number, source in enumerate(sources)}
        self._keys = np.array([derive_key(seed, "windows", source.label) for source in sources], np.uint64)
        self._tokens = np.array([shard.tokens for shard in self.shards])
        # All shards lie end to end on two rulers, one in tokens and one in whole windows.
        self._token_edges = np.cumsum([0, *self._tokens])
        self._window_edges = np.cumsum([0, *(self._tokens - 1) // T])
        self._first_shards = np.cumsum([0, *(len(source.shards) for source in sources)])
        self._first_rows = [segment.first_row for segment in segments]
        self._weights = np.zeros((len(segments), len(sources)))
        for weights, segment in zip(self._weights, segments, strict=True):
            weights[[self._numbers[label] for label in segment.weights]] = list(segment.weights.values())
        if exact:
            self._trees = [_Tree(weights) for weights in self._weights]
            self._drawn_before = np.zeros(self._weights.shape, np.int64)
            for index, rows in enumerate(np.diff(self._first_rows).tolist()):
                self._drawn_before[index + 1] = self._drawn_before[index] + self._trees[index].counts(rows)

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard's number and the offset in it, for ascending global rows."""
        if rows[-1] >= MAX_ROWS:
            raise ValueError(f"row {rows[-1]:,} is past the last that can be drawn, {MAX_ROWS - 1:,}")
        parts = np.split(rows, np.searchsorted(rows, self._first_rows[1:]))
        draw = self._draw_exact if self._exact else self._draw_random
        shards, offsets = zip(
            *(draw(index, part) for index, part in enumerate(parts) if part.size), strict=True
        )
        return np.concatenate(shards), np.concatenate(offsets)

    def locate_fixed(self, label: str, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Random windows of one source, whatever else is in the mixture."""
        sources = np.full(count, self._numbers[label])
        return self._random_windows(sources, derive_key(seed, "fixed", label), np.arange(count))

    def _draw_random(self, segment: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        edges = np.cumsum(self._weights[segment])
        uniform = (random_bits(derive_key(self._seed, "source"), rows) >> 11).view(np.int64) * 2.0**-53
        sources = np.searchsorted(edges / edges[-1], uniform, side="right")
        return self._random_windows(sources, derive_key(self._seed, "window"), rows)

    def _random_windows(
        self, sources: np.ndarray, key: int, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        edges = self._token_edges[self._first_shards]
        token = edges[sources] + random_below(key, 2 * rows, np.diff(edges)[sources])
        shards = np.searchsorted(self._token_edges, token, side="right") - 1
        return shards, random_below(key, 2 * rows + 1, self._tokens[shards] - self.T)

    def _draw_exact(self, segment: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sources, earlier = self._trees[segment].walk(rows - self._first_rows[segment])
        edges = self._window_edges[self._first_shards]
        sizes = np.diff(edges)[sources]
        epochs, places = np.divmod(earlier + self._drawn_before[segment, sources], sizes)
        windows = edges[sources] + permute(random_bits(self._keys[sources], epochs), places, sizes)
        shards = np.searchsorted(self._window_edges, windows, side="right") - 1
        return shards, (windows - self._window_edges[shards]) * self.T


class _Tree:
    """Nodes 0 to n - 1 are the sources, and lead back to themselves. The root comes last."""

    def __init__(self, weights: np.ndarray) -> None:
        self._sources = len(weights)
        children = [(source, source) for source in range(self._sources)]
        shares = [0] * self._sources  # what goes left, in units of 2**-64
        heap = sorted((weight, source, 0) for source, weight in enumerate(weights.tolist()) if weight)
        while len(heap) > 1:
            (light, left, left_depth), (heavy, right, right_depth) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, len(children), max(left_depth, right_depth) + 1))
            children.append((right, left))
            shares.append(int(light / (light + heavy) * 2**64))
        _, self._root, self._depth = heap[0]
        self._children, self._shares = np.array(children).ravel(), np.array(shares, np.uint64)

    def walk(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's source, and how many earlier rows went there."""
        nodes, counts = np.full(rows.size, self._root), rows
        for _ in range(self._depth):
            shares = self._shares[nodes]
            # uint64 wraps, which leaves exactly the fraction of n * p + 1/2. The row goes left if adding
            # p carries. With the fraction known, a float is precise enough to recover the whole part.
            fraction = counts.view(np.uint64) * shares + np.uint64(2**63)
            goes_left = fraction + shares < fraction
            went_left = np.rint((counts * shares.astype(float) - fraction) * 2.0**-64 + 0.5).astype(np.int64)
            counts = np.where(goes_left, went_left, counts - went_left)
            nodes = self._children[2 * nodes + goes_left]
        return nodes, counts

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` go to each source."""
        counts = [0] * len(self._shares)
        counts[self._root] = rows
        for node in reversed(range(self._sources, len(counts))):
            right, left = self._children[2 * node : 2 * node + 2]
            counts[left] = (counts[node] * int(self._shares[node]) + 2**63) >> 64
            counts[right] = counts[node] - counts[left]
        return counts[: self._sources]
