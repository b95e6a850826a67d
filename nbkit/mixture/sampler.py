"""Which source each global row comes from: a pure function of the row's number, with no table.

A `Schedule` lays the mixture's phases on the rows. Within a phase, random sampling hashes the row's number
into a source. Exact sampling sends the row down a `Tree`, which also says how many rows went there before it.
Sources are named by their labels.
"""

import bisect
import heapq
import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.order import derive_key, random_bits
from nbkit.mixture.spec import Mixture

MAX_ROWS = 2**50  # `walk` rounds through a float64

_ONE = 2**64  # fractions are whole numbers of 2**-64
_ROW = attrgetter("row")


class Tree:
    """Exact shares: rows go down a Huffman tree of the weights.

    If p is the left side's share of a node's weight, then of the first n rows to reach the node

        left(n) = floor(n * p + start)

    go left. So row n, counted from 0, goes left if left(n + 1) > left(n), and is row left(n) there. Otherwise
    it is row n - left(n) on the right. Each floor is off by about half a row, and weights grow up the tree
    at least as fast as Fibonacci numbers, so a source is always within 2 rows of its share.

    With `start` always a half, short phases would all round one way and starve the small sources. So it leans
    toward the side that is `owed` more: the rows by which each source is short when the first row comes.

    Nodes 0 to n - 1 are the sources, and lead back to themselves. The root comes last.
    """

    def __init__(self, weights: Sequence[float], owed: Sequence[float]) -> None:
        self.weights, self._sources = weights, len(weights)
        children = [(source, source) for source in range(self._sources)]
        shares = [0] * self._sources  # p
        starts = [0] * self._sources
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
        """left(n) at each node, where n is its count, and whether left(n + 1) is more."""
        shares, starts = self._shares[nodes], self._starts[nodes]
        # n * p needs 128 bits. uint64 wraps, which leaves exactly its fraction, and with that known a float
        # is precise enough for its whole part. Adding `start`, and then p, each add 1 if they carry.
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


class Ramp(NamedTuple):
    """A linear move away from `weights`, between two global rows."""

    start: int
    stop: int
    weights: Mapping[str, float]

    def part(self, rows: Any) -> Any:
        """How far it has got at the middle of a row, or of each in an array."""
        return np.minimum((rows - self.start + 0.5) / (self.stop - self.start), 1.0)


class Shares(NamedTuple):
    """A phase's weights, and the ramp that leads to them."""

    weights: Mapping[str, float]
    ramp: Ramp | None = None

    @property
    def labels(self) -> list[str]:
        return list({**self.weights, **self.ramp.weights} if self.ramp else self.weights)

    def at(self, row: int) -> Mapping[str, float]:
        if self.ramp is None or row >= self.ramp.stop:
            return self.weights
        old, new, part = self.ramp.weights, self.weights, float(self.ramp.part(row))
        return {label: (1 - part) * old.get(label, 0.0) + part * new.get(label, 0.0) for label in self.labels}


# Each phase, under the global row where it begins. The rows ascend.
Plan = dict[int, Shares]


class Tally(NamedTuple):
    """What exact sampling has done before some row. A source that is not listed has 0 of each."""

    drawn: Mapping[str, int]  # rows, over all epochs
    owed: Mapping[str, float]  # rows short of its share, or over it if negative


class Span(NamedTuple):
    """The rows of one phase, from `row` until the next span begins."""

    row: int
    shares: Shares
    before: Tally
    afresh: bool  # it forgets what was owed, as every phase of a format 1 state does

    def tree(self, labels: Sequence[str]) -> Tree | RampTree:
        """Ties go by the order of `labels`, so they must be sorted. Those with no weight change nothing."""
        weights, ramp = self.shares
        owed = _listed(self.before.owed, labels)
        if ramp is None:
            return Tree(_listed(weights, labels), owed)
        # Each tree makes up for half of what is owed, or the two together would overshoot.
        halves = [each / 2 for each in owed]
        old, new = (Tree(_listed(each, labels), halves) for each in (ramp.weights, weights))
        return RampTree(old, new, ramp.stop - ramp.start, self.row - ramp.start)

    def tally(self, row: int) -> Tally:
        labels = sorted(self.shares.labels)
        drawn, owed = dict(self.before.drawn), dict(self.before.owed)
        for label, (count, short) in zip(labels, self.tree(labels).split(row - self.row), strict=True):
            drawn[label] = drawn.get(label, 0) + count
            owed[label] = owed.get(label, 0.0) + short
        return Tally(drawn, owed)


class Schedule:
    """A mixture's phases as spans of global rows. `start` is the tally at the first.

    Each span knows the tally at its first row. So adding one costs the same however many came before, and a
    schedule can begin at any span. Random sampling keeps no tally.
    """

    def __init__(self, exact: bool, start: Tally | None = None) -> None:
        self.exact = exact
        self.spans: list[Span] = []
        self._start = start or Tally({}, {})

    def add(self, plan: Plan, afresh: bool = False) -> None:
        """Put these phases in place of all that would have begun with the first of them, or later."""
        for row, shares in plan.items():
            kept = bisect.bisect_left(self.spans, row, key=_ROW)
            last = self.spans[kept - 1] if kept else None
            if last and last.shares == shares and not afresh:
                del self.spans[kept:]
                continue
            before = last.tally(row) if last and self.exact else self._start
            self.spans[kept:] = [Span(row, shares, Tally(before.drawn, {}) if afresh else before, afresh)]

    def onward(self, row: int) -> Plan:
        return onward({span.row: span.shares for span in self.spans}, row)

    def begun(self, row: int) -> int:
        """How many spans begin at this row or before it."""
        return bisect.bisect_right(self.spans, row, key=_ROW)

    def at(self, row: int) -> tuple[Span, int]:
        """The span that holds a row, and the row at which it ends."""
        if row >= MAX_ROWS:
            raise ValueError(f"row {row:,} is past the last row that can be drawn, {MAX_ROWS - 1:,}")
        begun = self.begun(row)
        if not begun:
            raise ValueError(
                f"row {row:,} is before the first that the loaded state records, {self.spans[0].row:,}. "
                "Load an earlier state to see it."
            )
        end = self.spans[begun].row if begun < len(self.spans) else MAX_ROWS
        return self.spans[begun - 1], min(end, MAX_ROWS)

    def tally(self, row: int) -> Tally:
        span, _ = self.at(row)
        return span.tally(row) if self.exact else span.before


def lay_out(
    mixture: Mixture,
    labels: Mapping[str, str],
    T: int,
    first_row: int = 0,
    previous: Mapping[str, float] | None = None,
) -> Plan:
    """Each phase begins at the row nearest to the tokens before it. One that gets no row is left out.

    `previous` is the weights that the first phase may ramp from.
    """
    plan, tokens = {}, 0
    for phase in mixture.phases:
        start, stop = (first_row + nearest_row(each, T) for each in (tokens, tokens + (phase.ramp or 0)))
        weights = {labels[name]: weight for name, weight in phase.weights.items()}
        plan[start] = _shares(weights, Ramp(start, stop, previous) if previous else None)
        tokens, previous = tokens + (phase.tokens or 0), weights
    return plan


def onward(plan: Plan, row: int) -> Plan:
    """The phase that holds `row`, as if it began there, and those that follow and change something."""
    phases = {max(start, row): shares for start, shares in plan.items()}
    return dict(next(run) for _, run in itertools.groupby(phases.items(), key=itemgetter(1)))


def rescaled(plan: Plan, old_T: int, T: int) -> Plan:
    """The same phases at the same tokens, in rows of another length."""
    moved = {}
    for row, (weights, ramp) in plan.items():
        if ramp:
            ramp = Ramp(nearest_row(ramp.start * old_T, T), nearest_row(ramp.stop * old_T, T), ramp.weights)
        moved[nearest_row(row * old_T, T)] = _shares(weights, ramp)
    return moved


def labels_in(plan: Plan) -> list[str]:
    return list(dict.fromkeys(label for shares in plan.values() for label in shares.labels))


def nearest_row(tokens: int, T: int) -> int:
    return (2 * tokens + T) // (2 * T)


def _shares(weights: Mapping[str, float], ramp: Ramp | None) -> Shares:
    """A ramp that gets no row is left out."""
    return Shares(weights, ramp if ramp and ramp.stop > ramp.start else None)


def _listed(values: Mapping[str, float], labels: Sequence[str]) -> list[float]:
    return [values.get(label, 0) for label in labels]


def draw(schedule: Schedule, rows: np.ndarray, places: Mapping[str, int], seed: int) -> np.ndarray:
    """For ascending global rows, [2, n]: each one's source, and how many earlier rows went there.

    `places` numbers the sources. Random sampling keeps no count, and gives the row's own number.
    """
    drawn = []
    while rows.size:
        span, end = schedule.at(int(rows[0]))
        own, rows = np.split(rows, [rows.searchsorted(end)])
        labels = sorted(span.shares.labels)
        if schedule.exact:
            sources, earlier = span.tree(labels).walk(own - span.row)
            earlier += np.array(_listed(span.before.drawn, labels), np.int64)[sources]
        else:
            sources, earlier = _hashed(span.shares, labels, own, seed), own
        drawn.append((np.array([places[label] for label in labels])[sources], earlier))
    return np.concatenate(drawn, axis=1)


def _hashed(shares: Shares, labels: Sequence[str], rows: np.ndarray, seed: int) -> np.ndarray:
    """In a ramp, a second hash says whether a row goes by the old weights or the new."""

    def uniform(use: str) -> np.ndarray:
        return (random_bits(derive_key(seed, use), rows) >> 11).view(np.int64) * 2.0**-53

    def by(weights: Mapping[str, float]) -> np.ndarray:
        edges = np.cumsum(_listed(weights, labels))
        return np.searchsorted(edges / edges[-1], uniform("source"), side="right")

    weights, ramp = shares
    return np.where(uniform("ramp") < ramp.part(rows), by(weights), by(ramp.weights)) if ramp else by(weights)
