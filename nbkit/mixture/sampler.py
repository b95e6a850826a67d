"""Which window each global row holds: a pure function of the row's number, with no index.

Random sampling hashes the row's number into a source, a file and an offset.

Exact sampling sends the row down a `Tree`, which gives its source and how many rows went there before it.
That count then goes through a keyed shuffle of the source's windows.
"""

import bisect
import heapq
import itertools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.order import derive_key, permute, random_below, random_bits
from nbkit.mixture.sources import OpenedSource
from nbkit.mixture.spec import Mixture

# Exact shares with no table: rows go down a Huffman tree of the weights.
#
# Of the first n rows to reach a node, round(n * p) go left, so a row arrives at a source knowing how many
# came before it. Each rounding is off by at most half a row, and weights grow up the tree at least as fast as
# Fibonacci numbers, so a source is always within 1.7 rows of its share.
#
# Short phases would round the same way each time, and starve the small sources. So each node leans, by up to
# half a row, toward the side that earlier phases left short.
#
# A ramp has two trees, of the old weights and of the new, and sends ever more of its rows down the second.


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


# A mixture's phases laid out on the global rows, with sources named by their labels.
#
# Each span knows the tally at its first row. So adding one costs the same however many came before, and a
# schedule can begin at any span.


_ROW = attrgetter("row")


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

    drawn: Mapping[str, int]  # windows, over all epochs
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
    """`start` is the tally at the first span. Random sampling keeps no tally."""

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
    return [values.get(label, 0.0) for label in labels]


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
