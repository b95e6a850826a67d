"""A mixture's phases laid out on the global rows, with sources named by their labels.

Each span knows the tally at its first row. So adding one costs the same however many came before, and a
schedule can begin at any span.
"""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from nbkit.mixture.spec import Mixture
from nbkit.mixture.tree import MAX_ROWS, RampTree, Tree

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
