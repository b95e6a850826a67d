"""One split of some paths, arrays or JSON alike: its sets, where their demos are, and what their ids mean."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nbkit.core.errors import DataError, some, warn
from nbkit.puzzles.collection import (
    ArrayFolder,
    Arrays,
    JsonTasks,
    PuzzleCollection,
    all_ids,
    count_rows,
    kind_of,
    totals,
)
from nbkit.puzzles.grids import PAD, Variant


@dataclass
class PuzzleSet:
    """Arrays to draw from, the arrays that hold their demos by id, and what is added to their ids."""

    collection: PuzzleCollection
    arrays: Arrays
    demo_arrays: Sequence[Arrays]
    offset: int = 0
    joined: np.ndarray | bool = False  # for each puzzle or for all: whether its demos are in `demo_arrays`

    def is_joined(self, puzzles: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.joined, self.arrays.groups[-1])[puzzles]

    @cached_property
    def targets(self) -> np.ndarray | range:
        """The rows that evaluation visits: all of a puzzle whose demos are elsewhere, else its last."""
        if self.joined is True:
            return range(count_rows(self.arrays))
        edges = np.arange(self.arrays.groups[-1] + 1)
        starts = self.arrays.starts(edges)
        wanted = np.repeat(self.is_joined(edges[:-1]), np.diff(starts))
        wanted[starts[1:] - 1] = True
        return np.flatnonzero(wanted)

    def demos(self, puzzles: np.ndarray) -> Iterator[tuple[Arrays, np.ndarray, np.ndarray]]:
        """The arrays that may hold demos, each with every puzzle's first row there and its count, or 0."""
        joined = self.is_joined(puzzles)
        if self.joined is not True or not self.demo_arrays:
            first = self.arrays.starts(puzzles)
            yield self.arrays, first, np.where(joined, 0, self.arrays.starts(puzzles + 1) - first - 1)
        for arrays in self.demo_arrays:
            first, counts = arrays.find(self.arrays.ids(puzzles))
            yield arrays, first, counts * joined
            joined = joined & (counts == 0)


class Split:
    """The sets of one split, in the order in which they are iterated."""

    def __init__(self, collections: Sequence[PuzzleCollection], name: str, demos: str = "auto") -> None:
        self.collections, self.name, self.demos = collections, name, demos
        found = [collection.metadata(name) for collection in collections]
        shapes = [(each["seq_len"], each["vocab_size"]) for each in found]
        if len(set(shapes)) > 1:
            described = some(
                f"{collection.where} {shape}" for collection, shape in zip(collections, shapes, strict=True)
            )
            raise DataError(f"These differ in (seq_len, vocab_size): {described}. Load them apart.")
        self.length, self.vocabulary = shapes[0]
        self.kind = kind_of(self.length, self.vocabulary)
        declared = [each.get("num_puzzle_identifiers", 0) for each in found]
        self.offsets, identifiers = _offsets(collections, declared)
        by_collection = []
        for collection, offset, metadata in zip(collections, self.offsets, found, strict=True):
            rule = metadata.get("demos", demos) if demos == "auto" else demos
            sets = [PuzzleSet(collection, arrays, [], offset) for arrays in collection.arrays_of(name)]
            if name != "train" and rule != "own":
                sets = [_join(each, rule) for each in sets]
            by_collection.append(sets)
        # The first set of every collection, then the second of every collection, and so on.
        self.sets = [each for sets in itertools.zip_longest(*by_collection) for each in sets if each]
        self.metadata = found[0] | totals([each.arrays for each in self.sets])
        self.metadata["num_puzzle_identifiers"] = identifiers

    @property
    def holds_tests(self) -> bool:
        return "train" not in self.name

    @property
    def ignored_label(self) -> int:
        """The label of a cell that is not in the loss."""
        label = self.metadata.get("ignore_label_id")
        return label if type(label) is int and -(2**31) <= label < 2**31 else PAD

    def variants(self, ids: np.ndarray) -> list[Variant]:
        answers = [
            each.variants(ids - offset) for each, offset in zip(self.collections, self.offsets, strict=True)
        ]
        found = [next(filter(None, options), None) for options in zip(*answers, strict=True)]
        if None in found:
            for each in self.collections:
                if isinstance(each, ArrayFolder) and not each.names:
                    raise DataError(
                        "this has no identifiers.json, so its ids cannot be traced to tasks and "
                        "variants. Build the arrays with `nbkit build-puzzles`, which writes one.",
                        place=each.where,
                    )
            raise DataError(
                f"No puzzle here is named for the id {ids[found.index(None)]}. Use the data and the "
                "augment that the ids came from."
            )
        return list(filter(None, found))

    def close(self) -> None:
        for each in self.sets:
            for arrays in (each.arrays, *each.demo_arrays):
                arrays.close()


def _offsets(collections: Sequence[PuzzleCollection], declared: Sequence[int]) -> tuple[list[int], int]:
    """What to add to each collection's ids to keep them apart, and how many ids there are then."""
    if len(collections) == 1:
        return [0], declared[0]
    offsets, taken, total = [], np.zeros(0, np.int64), 0
    for collection, count in zip(collections, declared, strict=True):
        ids = collection.used_ids
        shared = np.isin(ids, taken).sum()
        offsets.append(total if shared else 0)
        if shared:
            warn(
                f"{shared:,} ids of {collection.where} collide with earlier ones, "
                f"so its ids rise by {total:,}."
            )
        taken = np.concatenate([taken, ids + offsets[-1]])
        total = max(total + count, int(taken.max(initial=0)) + 1)
    if total > 2**31:
        raise DataError(f"These paths have {total:,} ids in all, more than int32 holds. Load fewer.")
    return offsets, total


def _join(test_set: PuzzleSet, demos: str) -> PuzzleSet:
    """Take a test set's demos from the train split, wherever that has the id."""
    if isinstance(test_set.collection, JsonTasks):
        return replace(test_set, demo_arrays=test_set.collection.demo_arrays(), joined=True)
    demo_arrays = test_set.collection.arrays_of("train") if "train" in test_set.collection.splits else []
    demo_arrays = [arrays for arrays in demo_arrays if arrays.length == test_set.arrays.length]
    ids = all_ids(test_set.arrays)
    train_ids = np.sort(np.concatenate([ids[:0], *map(all_ids, demo_arrays)]))
    matches = train_ids.searchsorted(ids, "right") - train_ids.searchsorted(ids)
    if not train_ids.any():  # Sudoku's and mazes' 0 is no id
        matches[:] = 0
    if demos == "train" and not matches.all():
        raise DataError(
            f"the train split lacks the ids {some(ids[matches == 0])}, "
            'so it has no demos for them. Use demos="auto".',
            place=test_set.arrays.where,
        )
    doubtful = np.count_nonzero(matches > 1)
    if doubtful:
        warn(
            f"{test_set.arrays.where}: {doubtful:,} of its puzzles have an id that several puzzles of the "
            'train split share, and get the demos of the first. Use demos="own" if each puzzle holds its '
            "demos."
        )
    joined = True if matches.all() else matches > 0
    return replace(test_set, demo_arrays=demo_arrays, joined=joined)
