"""From paths to one split: its sets of puzzles, where their demos are, what leaks, and what the ids mean.

A collection is a folder of arrays, or all the ARC JSON together. Both give `PuzzleSet`s over arrays that
answer alike, so nothing after this module tells them apart.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, check_choice, counted, some, warn
from nbkit.core.order import ranges
from nbkit.formats.text import read_json
from nbkit.puzzles.arrays import MappedArrays, array_folder, read_metadata, splits_of
from nbkit.puzzles.grids import BLACK, COLOURS, PAD, SIDE, VOCABULARY, Variant, cropped, square
from nbkit.puzzles.leaks import HeldOutTests, share_a_pair
from nbkit.puzzles.tasks import Pair, PathOrTasks, Task, answered, as_tasks, divide, fuller, merge, own_id
from nbkit.puzzles.variants import Augmentations, VariantArrays

Arrays = MappedArrays | VariantArrays
PuzzlePaths = PathOrTasks | Iterable[PathOrTasks]

CHUNK = 4096  # rows to read at once, when going through many


@dataclass
class PuzzleSet:
    """Arrays to draw from. A puzzle's demos are its own pairs but the last, or else in `demo_arrays`."""

    collection: "ArrayFolder | JsonTasks"
    arrays: Arrays
    demo_arrays: Sequence[Arrays] = ()
    joined: np.ndarray | bool = False  # for each puzzle or for all: whether its demos are in `demo_arrays`
    offset: int = 0  # added to its ids
    leaks: dict[str, str] = field(default_factory=dict)  # each task left out, and whose test it gives away
    undrawn: list[int] = field(default_factory=list)  # their groups, where the arrays still hold them

    @cached_property
    def drawn(self) -> np.ndarray:
        """The groups that training draws from."""
        return np.delete(np.arange(len(self.arrays.groups) - 1), self.undrawn)

    @cached_property
    def targets(self) -> np.ndarray | range:
        """The rows that evaluation visits."""
        if self.joined is True:
            return range(count_rows(self.arrays))
        return ranges(*self.tests(np.arange(self.arrays.groups[-1])))

    def is_joined(self, puzzles: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.joined, self.arrays.groups[-1])[puzzles]

    def tests(self, puzzles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each puzzle's first test row and count: all its pairs if its demos are elsewhere, else its last."""
        ends = self.arrays.starts(puzzles + 1)
        first = np.where(self.is_joined(puzzles), self.arrays.starts(puzzles), ends - 1)
        return first, ends - first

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

    def canvases(self, puzzle: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """One puzzle's demos and tests, each as the canvases of its input and its output."""

        def read(arrays: Arrays, first: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
            return list(square(np.stack(arrays.read(ranges(first, count)), axis=1))) if count[0] else []

        one = np.array([puzzle])
        demos = [pair for place in self.demos(one) for pair in read(*place)]
        return demos, read(self.arrays, *self.tests(one))

    def task(self, group: int) -> tuple[str, Task]:
        """A group's name, and its first puzzle as the task was written."""
        puzzle = self.arrays.groups[group]
        [variant] = self.variants(np.array([puzzle]))

        def decoded(canvases: np.ndarray) -> Pair:
            question, answer = (cropped(canvas) - BLACK for canvas in canvases)
            if not question.size or max(question.max(), answer.max(initial=0)) >= COLOURS:
                place = f"{self.arrays.where}, puzzle {puzzle}"
                raise DataError("a grid is empty or has holes. Build the arrays again.", place=place)
            return Pair(variant.undo(question), variant.undo(answer) if answer.size else None)

        return variant.task, Task(*(list(map(decoded, pairs)) for pairs in self.canvases(puzzle)))

    def variants(self, puzzles: np.ndarray) -> list[Variant]:
        """A puzzle that has no name is called by its id."""
        ids = self.arrays.ids(puzzles)
        named = self.collection.variants(ids)
        return [variant or Variant(f"id {each}") for variant, each in zip(named, ids, strict=True)]


class ArrayFolder:
    def __init__(self, folder: Path) -> None:
        self.folder, self.where, self.splits = folder.resolve(), str(folder), splits_of(folder)
        self._arrays: dict[str, list[MappedArrays]] = {}

    def metadata(self, split: str) -> dict[str, Any]:
        return read_metadata(self.folder, split)

    def arrays_of(self, split: str) -> list[MappedArrays]:
        if split not in self._arrays:
            folder, metadata = self.folder / split, self.metadata(split)
            self._arrays[split] = [MappedArrays(folder, name, metadata) for name in metadata["sets"]]
        return self._arrays[split]

    @property
    def kind(self) -> str:
        return kind_of(self.metadata(self.splits[0]))

    def test_sets(self, split: str, demos: str = "auto", strict: bool = True) -> list[PuzzleSet]:
        rule = self.metadata(split).get("demos", demos) if demos == "auto" else demos
        if rule == "own":
            return [PuzzleSet(self, arrays) for arrays in self.arrays_of(split)]
        return [self._join(arrays, rule if strict else None) for arrays in self.arrays_of(split)]

    def training_sets(self, split: str, tests: HeldOutTests | None = None) -> list[PuzzleSet]:
        sets = [PuzzleSet(self, arrays) for arrays in self.arrays_of(split)]
        if not tests or self.kind != "arc":
            return sets
        for each in sets:
            for group in _suspects(each.arrays, tests):
                name, task = each.task(group)
                if owners := tests.given_away(answered(task)):
                    each.leaks[name] = min(owners.values())
                    each.undrawn.append(group)
        return sets

    def held_out_tasks(self, demos: str = "auto") -> Iterator[tuple[str, Task]]:
        for split in filter(holds_tests, self.splits if self.kind == "arc" else ()):
            for each in self.test_sets(split, demos, strict=False):
                yield from map(each.task, range(len(each.arrays.groups) - 1))

    @cached_property
    def used_ids(self) -> np.ndarray:
        """Over all splits, so that each split gets the same offset. Sudoku's and mazes' 0 is no id."""
        by_set = [all_ids(arrays) for split in self.splits for arrays in self.arrays_of(split)]
        ids = np.unique(np.concatenate(by_set))
        return ids if ids.any() else ids[:0]

    def variants(self, ids: np.ndarray) -> list[Variant | None]:
        """None where the id is not one of this folder's, or has no name."""
        is_used = self.used_ids.searchsorted(ids, "right") > self.used_ids.searchsorted(ids)
        named = is_used & (ids < len(self.names))
        return [Variant.parse(self.names[each]) if ok else None for each, ok in zip(ids, named, strict=True)]

    @cached_property
    def names(self) -> list[str]:
        path = self.folder / "identifiers.json"
        names = read_json(path) if path.exists() else []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError("expected a list of names, one for each id. Build the arrays again.", place=path)
        return names

    def close(self) -> None:
        for arrays in itertools.chain(*self._arrays.values()):
            arrays.close()

    def _join(self, tests: MappedArrays, rule: str | None) -> PuzzleSet:
        """Take a test set's demos from the train split, wherever that has the id."""
        training = self.arrays_of("train") if "train" in self.splits else []
        training = [arrays for arrays in training if arrays.length == tests.length]
        ids = all_ids(tests)
        train_ids = np.sort(np.concatenate([ids[:0], *map(all_ids, training)]))
        matches = train_ids.searchsorted(ids, "right") - train_ids.searchsorted(ids)
        if not train_ids.any():  # Sudoku's and mazes' 0 is no id
            matches[:] = 0
        if rule == "train" and not matches.all():
            lacking = f"the train split lacks the ids {some(ids[matches == 0])}"
            raise DataError(f'{lacking}, so it has no demos for them. Use demos="auto".', place=tests.where)
        if rule == "auto" and matches.max() > 1:
            raise DataError(
                f"several puzzles of the train split have the ids {some(ids[matches > 1])}. Pass "
                'demos="own" if each test puzzle holds its demos, or demos="train" to take the first\'s.',
                place=tests.where,
            )
        return PuzzleSet(self, tests, training, True if matches.all() else matches > 0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "names"}


class JsonTasks:
    """ARC tasks, laid out as TRM's builder would: a held-out task gives only its demos to the train split.

    With nothing held out, the train split has every pair and the test split has every test pair.
    """

    where, splits, kind = "the ARC tasks", ("train", "test"), "arc"

    def __init__(
        self,
        paths: Sequence[PathOrTasks],
        held_out: Sequence[PathOrTasks],
        augment: int,
        side: int,
        shift: bool,
        renumber: bool,
    ) -> None:
        """With `renumber`, a training task that gives away a test is removed before the ids are given."""
        for path in filter(array_folder, [*paths, *held_out]):
            raise DataError("this holds arrays, which are split already. Give ARC JSON.", place=path)
        named = [as_tasks(path, side) for path in held_out]
        divided = [divide(path, side) for path in paths]
        # A bare list of pairs in val/ is all answers, and has no test that its pairs would be demos for.
        found = [(name, task) for _, held in divided for name, task in held.items() if task.test]
        self.held_out = merge([item for part in named for item in part.items()] + found)
        training = [item for part, _ in divided for item in part.items() if not self._absorb(*item)]
        if copies := sum(len(part) for part, _ in divided) - len(training):
            tasks_are = counted(copies, "training task is", "training tasks are")
            warn(f"{tasks_are} held out too. Only the held-out copy is kept.")
        self.tasks = dict(sorted(merge([*self.held_out.items(), *training]).items()))
        self._removed = self._without_leaks(HeldOutTests(self.held_out.items()))[1] if renumber else {}
        for name in self._removed.keys() - self.held_out.keys():
            del self.tasks[name]
        if not self.tasks:
            raise DataError("There are no tasks here. Give a path, or what load_tasks returns.")
        self.augmentations, self.side, self.shift = Augmentations(self.tasks, augment), side, shift
        self.tested = dict(sorted(self.held_out.items())) or self.tasks

    def metadata(self, split: str) -> dict[str, Any]:
        check_choice("split", split, self.splits)
        constants = {"pad_id": 0, "ignore_label_id": 0, "blank_identifier_id": 0, "vocab_size": VOCABULARY}
        sizes = {"seq_len": self.side**2, "num_puzzle_identifiers": self.augmentations.identifiers}
        return constants | sizes | {"sets": ["all"]}

    def test_sets(self, split: str = "test", demos: str = "auto") -> list[PuzzleSet]:
        tests = self.arrays([(name, task.test) for name, task in self.tested.items()], split)
        runs = [(name, task.train) for name, task in self.tested.items() if task.train]
        return [PuzzleSet(self, tests, [self.arrays(runs, "train")] if runs else [], joined=True)]

    def training_sets(self, split: str, tests: HeldOutTests) -> list[PuzzleSet]:
        runs, leaks = self._without_leaks(tests)
        if leaks and not any(runs.values()):
            raise DataError(f"Nothing is left to train on. {describe_leaks(leaks)}")
        return [PuzzleSet(self, self.arrays(runs.items(), split), leaks=self._removed | leaks)]

    def held_out_tasks(self, demos: str = "auto") -> Iterator[tuple[str, Task]]:
        return iter(self.held_out.items())

    def arrays(self, runs: Iterable[tuple[str, list[Pair]]], split: str) -> VariantArrays:
        filled = [(name, pairs) for name, pairs in runs if pairs]
        if not filled:
            raise DataError(f"None of these tasks has {split} pairs. Use the other split.")
        return VariantArrays(self.augmentations, filled, self.side, shift=self.shift and split == "train")

    @property
    def used_ids(self) -> np.ndarray:
        return np.arange(1, self.augmentations.identifiers)

    def variants(self, ids: np.ndarray) -> list[Variant | None]:
        known = (ids > 0) & (ids < self.augmentations.identifiers)
        found = iter(self.augmentations.named(ids[known]))
        return [next(found) if ok else None for ok in known]

    def _absorb(self, name: str, task: Task) -> bool:
        """A training task with a held-out task's id and one of its pairs is that task, and may lend answers.

        ARC-AGI-2 trains on most of ARC-AGI-1's evaluation tasks, with their pairs in another order.
        """
        name = name if name in self.held_out else own_id(name)
        if name not in self.held_out:
            return False
        copy = fuller(self.held_out[name], task)
        self.held_out[name] = copy or self.held_out[name]
        return bool(copy) or share_a_pair(task, self.held_out[name])

    def _without_leaks(self, tests: HeldOutTests) -> tuple[dict[str, list[Pair]], dict[str, str]]:
        """The pairs to train on, by task, and whose test each leaking task gives away."""
        runs, leaks = {}, {}
        for name, task in self.tasks.items():
            runs[name] = pairs = task.train if name in self.held_out else answered(task)
            if tests and (owners := tests.given_away(pairs)):
                leaks[name] = min(owners.values())
                # A held-out task cannot be solved without its demos, so it keeps the others.
                others = [pair for at, pair in enumerate(pairs) if at not in owners]
                runs[name] = others if name in self.held_out else []
        return runs, leaks


Collection = ArrayFolder | JsonTasks


def open_collections(
    paths: PuzzlePaths,
    held_out: PuzzlePaths = (),
    augment: int = 0,
    side: int = SIDE,
    shift: bool = True,
    drop_leaks: bool | None = None,
) -> list[Collection]:
    """A collection for each folder of arrays, then one for all the JSON together."""
    given, held = [(path, array_folder(path)) for path in listed(paths)], listed(held_out)
    if not given and not held:
        raise ValueError("no path was given")
    folders = [ArrayFolder(folder) for _, folder in given if folder]
    json = [path for path, folder in given if not folder]
    if json or held:
        return [*folders, JsonTasks(json, held, augment, side, shift, renumber=bool(drop_leaks))]
    if augment:
        raise ValueError("augment needs ARC JSON: arrays hold their variants already. Leave it at 0.")
    return [*folders]


class Split:
    """The sets of one split, in the order in which they are iterated."""

    def __init__(
        self,
        collections: Sequence[Collection],
        name: str,
        demos: str = "auto",
        drop_leaks: bool | None = None,
    ) -> None:
        self.collections, self.name, self.demos, self.drop_leaks = collections, name, demos, drop_leaks
        found = [collection.metadata(name) for collection in collections]
        shapes = [(each["seq_len"], each["vocab_size"]) for each in found]
        if len(set(shapes)) > 1:
            described = some(f"{each.where} {shape}" for each, shape in zip(collections, shapes, strict=True))
            raise DataError(f"These differ in (seq_len, vocab_size): {described}. Load them apart.")
        self.length, self.kind = found[0]["seq_len"], kind_of(found[0])

        if holds_tests(name):
            by_collection = [each.test_sets(name, demos) for each in collections]
        else:
            tests = self._held_out_tests()
            by_collection = [each.training_sets(name, tests) for each in collections]
        self.offsets, ids = _offsets(collections, [each.get("num_puzzle_identifiers", 0) for each in found])
        for sets, offset in zip(by_collection, self.offsets, strict=True):
            for each in sets:
                each.offset = offset
        # The first set of every collection, then the second of every collection, and so on.
        self.sets = [each for sets in itertools.zip_longest(*by_collection) for each in sets if each]
        self.leaks = {name: owner for each in self.sets for name, owner in each.leaks.items()}
        if not all(len(each.drawn) for each in self.sets):
            raise DataError(f"Nothing is left to train on. {describe_leaks(self.leaks)}")
        if self.leaks:
            warn(describe_leaks(self.leaks))
        # Counted here, because HRM's total_puzzles is absent and that of Sudoku and mazes is wrong.
        counts = totals([each.arrays for each in self.sets])
        self.metadata = found[0] | counts | {"num_puzzle_identifiers": ids}

    @property
    def ignored_label(self) -> int:
        """The label of a cell that is not in the loss."""
        label = self.metadata.get("ignore_label_id")
        return label if type(label) is int and -(2**31) <= label < 2**31 else PAD

    def variants(self, ids: np.ndarray) -> list[Variant]:
        answers = [c.variants(ids - offset) for c, offset in zip(self.collections, self.offsets, strict=True)]
        found = [next(filter(None, options), None) for options in zip(*answers, strict=True)]
        if None not in found:
            return list(filter(None, found))
        for each in self.collections:
            if isinstance(each, ArrayFolder) and not each.names:
                raise DataError(
                    "this has no identifiers.json, so its ids cannot be traced to tasks and "
                    "variants. Build the arrays with `nbkit build-puzzles`, which writes one.",
                    place=each.where,
                )
        unknown = ids[found.index(None)]
        raise DataError(f"No puzzle here has the id {unknown}. Use the data and the `augment` it came from.")

    def _held_out_tests(self) -> HeldOutTests:
        searched = () if self.drop_leaks is False else self.collections
        tests = HeldOutTests(task for each in searched for task in each.held_out_tasks(self.demos))
        if self.drop_leaks and not tests:
            raise ValueError("drop_leaks needs held-out tasks: name them with held_out")
        return tests


def describe_leaks(leaks: Mapping[str, str]) -> str:
    named = some(f"{name} (of {owner})" for name, owner in leaks.items())
    which = f"{counted(len(leaks), 'task that gives', 'tasks that give')} away a held-out test"
    return f"Training leaves out {which}: {named}. Only drop_leaks=False trains on such tasks."


def listed(paths: PuzzlePaths | None) -> list[PathOrTasks]:
    if paths is None:
        return []
    is_several = isinstance(paths, Iterable) and not isinstance(paths, str | Mapping)
    given: list[Any] = list(paths) if is_several else [paths]  # type: ignore[arg-type]
    for path in given:
        if not isinstance(path, str | os.PathLike | Mapping) or path == "":
            raise ValueError(f"{repr(path)[:40]} is not a path. Give paths, or tasks as {{id: task}}.")
    return given


def holds_tests(split: str) -> bool:
    return "train" not in split


def kind_of(metadata: Mapping[str, Any]) -> str:
    length, vocabulary = metadata["seq_len"], metadata["vocab_size"]
    if math.isqrt(length) ** 2 == length and vocabulary == VOCABULARY:
        return "arc"
    return {(81, 11): "sudoku", (900, 6): "maze"}.get((length, vocabulary), "other")


def all_ids(arrays: Arrays) -> np.ndarray:
    return arrays.ids(np.arange(arrays.groups[-1]))


def count_rows(arrays: Arrays) -> int:
    return int(arrays.starts(arrays.groups[-1:])[0])


def first_rows(arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the number of rows of each group's first puzzle."""
    first = arrays.starts(arrays.groups[:-1])
    return first, arrays.starts(arrays.groups[:-1] + 1) - first


def totals(sets: Sequence[Arrays]) -> dict[str, Any]:
    puzzles = sum(int(arrays.groups[-1]) for arrays in sets)
    return {
        "total_groups": sum(len(arrays.groups) - 1 for arrays in sets),
        "total_puzzles": puzzles,
        "mean_puzzle_examples": sum(map(count_rows, sets)) / puzzles,
    }


def _suspects(arrays: Arrays, tests: HeldOutTests) -> list[int]:
    """The groups that are worth decoding. A group's puzzles are variants of one task, so the first tells."""
    first, counts = first_rows(arrays)
    rows, groups = ranges(first, counts), np.arange(len(first)).repeat(counts)
    found = [tests.suspects(arrays.read(rows[at : at + CHUNK])[0]) for at in range(0, len(rows), CHUNK)]
    return np.unique(groups[np.concatenate(found)]).tolist()


def _offsets(collections: Sequence[Collection], declared: Sequence[int]) -> tuple[list[int], int]:
    """What to add to each collection's ids to keep them apart, and how many ids there are then."""
    if len(collections) == 1:
        return [0], declared[0]
    offsets, taken, total = [], np.zeros(0, np.int64), 0
    for collection, count in zip(collections, declared, strict=True):
        ids = collection.used_ids
        shared = np.isin(ids, taken).sum()
        offsets.append(total if shared else 0)
        if shared:
            warn(f"{shared:,} ids of {collection.where} collide with others, so its ids rise by {total:,}.")
        taken = np.concatenate([taken, ids + offsets[-1]])
        total = max(total + count, int(taken.max(initial=0)) + 1)
    if total > 2**31:
        raise DataError(f"These paths have {total:,} ids in all, more than int32 holds. Load fewer.")
    return offsets, total
