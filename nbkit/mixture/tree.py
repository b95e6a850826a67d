"""Exact shares with no table: rows go down a Huffman tree of the weights.

Of the first n rows to reach a node, round(n * p) go left, so a row arrives at a source knowing how many came
before it. Each rounding is off by at most half a row, and weights grow up the tree at least as fast as
Fibonacci numbers, so a source is always within 1.7 rows of its share.

Short phases would round the same way each time, and starve the small sources. So each node leans, by up to
half a row, toward the side that earlier phases left short.

A ramp has two trees, of the old weights and of the new, and sends ever more of its rows down the second.
"""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

MAX_ROWS = 2**50  # `walk` rounds through a float64

_ONE = 2**64  # fractions are whole numbers of 2**-64


class Tree:
    """Nodes 0 to n - 1 are the sources, and lead back to themselves. The root comes last.

    `owed` is how many rows each source is short of its share when the first row comes.
    """

    def __init__(self, weights: Sequence[float], owed: Sequence[float]) -> None:
        self.weights, self._sources = weights, len(weights)
        children = [(source, source) for source in range(self._sources)]
        shares = [0] * self._sources  # p, the part that goes left
        starts = [0] * self._sources  # what is added to n * p before it is rounded down
        owed = list(owed)
        heap = sorted((weight, source, 0) for source, weight in enumerate(weights) if weight)
        while len(heap) > 1:
            light, left, left_depth = heapq.heappop(heap)
            heavy, right, right_depth = heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, len(children), max(left_depth, right_depth) + 1))
            children.append((right, left))
            owed.append(owed[left] + owed[right])
            share = light / (light + heavy)
            lean = owed[left] - share * owed[-1]
            shares.append(int(share * _ONE))
            starts.append(min(max(int((0.5 + lean) * _ONE), 0), _ONE - 1))
        _, self._root, self._depth = heap[0]
        self._children = np.array(children).ravel()
        self._shares, self._starts = np.array(shares, np.uint64), np.array(starts, np.uint64)

    def walk(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's source, and how many earlier rows went there."""
        nodes, counts = np.full(rows.size, self._root), rows
        for _ in range(self._depth):
            went_left, goes_left = self._turn(nodes, counts)
            counts = np.where(goes_left, went_left, counts - went_left)
            nodes = self._children[2 * nodes + goes_left]
        return nodes, counts

    def count(self, sources: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each source given, how many of the first so many `rows` it gets."""
        nodes, counts = np.full(rows.size, self._root), rows
        for goes_left in self._routes[sources].T:
            went_left, _ = self._turn(nodes, counts)
            counts = np.where(goes_left, went_left, counts - went_left)
            nodes = self._children[2 * nodes + goes_left]
        return np.where(nodes == sources, counts, 0)  # no route leads to a source with no weight

    def split(self, rows: int) -> list[tuple[int, float]]:
        """For each source, how many of the first `rows` it gets, and how far that is short of its share."""
        children, shares, starts = self._children.tolist(), self._shares.tolist(), self._starts.tolist()
        counts, due = [0] * len(shares), [0] * len(shares)
        counts[self._root], due[self._root] = rows, rows * _ONE
        for node in reversed(range(self._sources, len(shares))):
            right, left = children[2 * node : 2 * node + 2]
            counts[left] = (counts[node] * shares[node] + starts[node]) // _ONE
            counts[right] = counts[node] - counts[left]
            due[left] = due[node] * shares[node] // _ONE
            due[right] = due[node] - due[left]
        return [(counts[node], (due[node] - counts[node] * _ONE) / _ONE) for node in range(self._sources)]

    def _turn(self, nodes: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many of the first `counts` rows at each node go left, and whether the next does."""
        shares, starts = self._shares[nodes], self._starts[nodes]
        # uint64 wraps, which leaves exactly the fraction of n * p + start. The row goes left if adding
        # p carries. With the fraction known, a float is precise enough to recover the whole part.
        advance = counts.view(np.uint64) * shares
        fraction = advance + starts
        whole = np.rint((counts * shares.astype(float) - advance) * 2.0**-64).astype(np.int64)
        return whole + (fraction < advance), fraction + shares < fraction

    @cached_property
    def _routes(self) -> np.ndarray:
        """For each node, whether the way to it goes left at each depth."""
        routes = np.zeros((len(self._shares), self._depth), bool)
        depths = {self._root: 0}
        for node in reversed(range(self._sources, len(routes))):
            right, left = self._children[2 * node : 2 * node + 2].tolist()
            routes[[right, left]] = routes[node]
            routes[left, depths[node]] = True
            depths[right] = depths[left] = depths[node] + 1
        return routes


class RampTree:
    """A `Tree` whose weights move from `old`'s to `new`'s over `length` rows, of which `done` have gone by.

    Of a ramp's first n rows, round(n² / (2 * length)) go down the new tree, and after its end all do.
    """

    def __init__(self, old: Tree, new: Tree, length: int, done: int) -> None:
        self._old, self._new, self._length, self._done = old, new, length, done

    def walk(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        new_rows = self._to_new(rows)
        old_rows = rows - new_rows
        is_new = self._to_new(rows + 1) > new_rows
        sources = np.where(is_new, self._new.walk(new_rows)[0], self._old.walk(old_rows)[0])
        return sources, self._old.count(sources, old_rows) + self._new.count(sources, new_rows)

    def split(self, rows: int) -> list[tuple[int, float]]:
        [new_rows] = self._to_new(np.array([rows])).tolist()
        due = Fraction(self._area(self._done + rows) - self._area(self._done), 2 * self._length)
        behind = float(due - new_rows)  # so many rows went by the old weights that were due to the new
        old, new = self._old.split(rows - new_rows), self._new.split(new_rows)
        changes = np.subtract(self._new.weights, self._old.weights).tolist()
        return [
            (old_count + new_count, old_short + new_short + behind * change)
            for (old_count, old_short), (new_count, new_short), change in zip(old, new, changes, strict=True)
        ]

    def _area(self, rows: Any) -> Any:
        """2 * length times the new weights' part of the ramp's first `rows`: an int, or an array of them."""
        return rows**2 - (rows - self._length) ** 2 * (rows > self._length)

    def _to_new(self, rows: np.ndarray) -> np.ndarray:
        """How many of the first `rows` go down the new tree."""
        ends = rows.astype(object) + self._done  # Python's ints, since a square may not fit in 64 bits
        areas = self._area(ends) - self._area(self._done)
        return ((areas + self._length) // (2 * self._length)).astype(np.int64)
