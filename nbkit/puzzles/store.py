"""One split of some paths, arrays or JSON alike: its sets, where their demos are, and what their ids mean."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nbkit.errors import DataError, some, warn
from nbkit.puzzles.grids import Variant
from nbkit.puzzles.sources import ArraySource, JsonSource, Source, Table, all_ids, count_rows, kind_of, totals


@dataclass
class PuzzleSet:
    """A table to draw from, the tables that hold its demos by id, and what is added to its ids."""

    source: Source
    table: Table
    donors: Sequence[Table]
    offset: int = 0
    joined: np.ndarray | bool = False  # for each puzzle or for all: whether its demos are in the donors

    def is_joined(self, puzzles: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.joined, self.table.groups[-1])[puzzles]

    @cached_property
    def targets(self) -> np.ndarray | range:
        """The rows that evaluation visits: all of a puzzle whose demos are elsewhere, else its last."""
        if self.joined is True:
            return range(count_rows(self.table))
        edges = np.arange(self.table.groups[-1] + 1)
        starts = self.table.starts(edges)
        wanted = np.repeat(self.is_joined(edges[:-1]), np.diff(starts))
        wanted[starts[1:] - 1] = True
        return np.flatnonzero(wanted)

    def demos(self, puzzles: np.ndarray) -> Iterator[tuple[Table, np.ndarray, np.ndarray]]:
        """Each table that may hold demos, with each puzzle's first row there and its count, or 0."""
        joined = self.is_joined(puzzles)
        if self.joined is not True or not self.donors:
            first = self.table.starts(puzzles)
            yield self.table, first, np.where(joined, 0, self.table.starts(puzzles + 1) - first - 1)
        for donor in self.donors:
            first, counts = donor.find(self.table.ids(puzzles))
            yield donor, first, counts * joined
            joined = joined & (counts == 0)


class Store:
    """The sets of one split, in the order in which they are iterated."""

    def __init__(self, sources: Sequence[Source], split: str, demos: str = "auto") -> None:
        self.sources, self.split, self.demos = sources, split, demos
        found = [source.metadata(split) for source in sources]
        shapes = [(each["seq_len"], each["vocab_size"]) for each in found]
        if len(set(shapes)) > 1:
            described = some(f"{source.where} {shape}" for source, shape in zip(sources, shapes, strict=True))
            raise DataError(f"These differ in (seq_len, vocab_size): {described}. Load them apart.")
        self.length, self.vocabulary = shapes[0]
        self.kind = kind_of(self.length, self.vocabulary)
        declared = [each.get("num_puzzle_identifiers", 0) for each in found]
        self.offsets, identifiers = _offsets(sources, declared)
        by_source = []
        for source, offset, metadata in zip(sources, self.offsets, found, strict=True):
            rule = metadata.get("demos", demos) if demos == "auto" else demos
            sets = [PuzzleSet(source, table, [], offset) for table in source.tables(split)]
            by_source.append(
                sets if split == "train" or rule == "own" else [_join(each, rule) for each in sets]
            )
        self.sets = [each for sets in itertools.zip_longest(*by_source) for each in sets if each]
        self.metadata = found[0] | totals([each.table for each in self.sets])
        self.metadata["num_puzzle_identifiers"] = identifiers

    def variants(self, ids: np.ndarray) -> list[Variant]:
        answers = [
            each.variants(ids - offset) for each, offset in zip(self.sources, self.offsets, strict=True)
        ]
        found = [next(filter(None, options), None) for options in zip(*answers, strict=True)]
        if None in found:
            for each in self.sources:
                if isinstance(each, ArraySource) and not each.names:
                    raise DataError(
                        f"{each.where} has no identifiers.json, so its ids cannot be traced to tasks and "
                        "variants. Build the arrays with `nbkit build-puzzles`, which writes one."
                    )
            raise DataError(
                f"No puzzle here is named for the id {ids[found.index(None)]}. Use the data and the "
                "augment that the ids came from."
            )
        return list(filter(None, found))

    def close(self) -> None:
        for each in self.sets:
            for table in (each.table, *each.donors):
                table.close()


def _offsets(sources: Sequence[Source], declared: Sequence[int]) -> tuple[list[int], int]:
    """What to add to each source's ids to keep them apart, and how many ids there are then."""
    if len(sources) == 1:
        return [0], declared[0]
    offsets, taken, total = [], np.zeros(0, np.int64), 0
    for source, count in zip(sources, declared, strict=True):
        ids = source.used_ids
        shared = np.isin(ids, taken).sum()
        offsets.append(total if shared else 0)
        if shared:
            warn(f"{shared:,} ids of {source.where} collide with earlier ones, so its ids rise by {total:,}.")
        taken = np.concatenate([taken, ids + offsets[-1]])
        total = max(total + count, int(taken.max(initial=0)) + 1)
    if total > 2**31:
        raise DataError(f"These paths have {total:,} ids in all, more than int32 holds. Load fewer.")
    return offsets, total


def _join(plain: PuzzleSet, demos: str) -> PuzzleSet:
    """Take a test set's demos from the train split, wherever that has the id."""
    if isinstance(plain.source, JsonSource):
        return replace(plain, donors=plain.source.demo_tables(), joined=True)
    donors = plain.source.tables("train") if "train" in plain.source.splits else []
    donors = [donor for donor in donors if donor.length == plain.table.length]
    ids = all_ids(plain.table)
    theirs = np.sort(np.concatenate([ids[:0], *map(all_ids, donors)]))
    matches = (theirs.searchsorted(ids, "right") - theirs.searchsorted(ids)) * theirs.any()
    if demos == "train" and not matches.all():
        raise DataError(
            f"{plain.table.where}: the train split lacks the ids {some(ids[matches == 0])}, "
            'so it has no demos for them. Use demos="auto".'
        )
    if doubtful := np.count_nonzero(matches > 1):
        warn(
            f"{plain.table.where}: {doubtful:,} puzzle(s) have an id that several puzzles of the train split "
            'share, and get the demos of the first. Use demos="own" if each puzzle holds its demos.'
        )
    return replace(plain, donors=donors, joined=bool(matches.all()) or matches > 0)
