"""From paths to one split: its sets of puzzles, where their demos are, what leaks, and what the ids mean.

A collection is a folder of arrays, or all the ARC JSON together. Both give `Arrays`, so nothing after this
module tells them apart.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, check_choice, counted, some, warn
from nbkit.core.order import ranges
from nbkit.puzzles.arrays import CHUNK, ArrayFolder, Arrays, array_folder
from nbkit.puzzles.grids import BLACK, COLOURS, PAD, SIDE, VOCABULARY, Variant, cropped, square
from nbkit.puzzles.leaks import HeldOutTests, share_a_pair
from nbkit.puzzles.tasks import (
    Pair,
    PathOrTasks,
    Task,
    Tasks,
    answered,
    as_tasks,
    divide,
    fuller,
    merge,
    own_id,
)
from nbkit.puzzles.variants import Augmentations, VariantArrays

PuzzlePaths = PathOrTasks | Iterable[PathOrTasks]


class JsonTasks:
    """ARC tasks, laid out as TRM's builder would: a held-out task gives only its demos to the train split.

    With nothing held out, the train split has every pair and the test split has every test pair. A task that
    is left out has no id and is in neither, but its tests are guarded all the same.

    With `renumber`, a training task that gives away a test is removed before the ids are given. `as_in` is
    an earlier release, whose saved states pin what it held out.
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
        as_in: str | None = None,
    ) -> None:
        for path in filter(array_folder, [*paths, *held_out]):
            raise DataError("this holds arrays, which are split already. Give ARC JSON.", place=path)
        parts = [divide(path, side, as_in=as_in) for path in paths]
        named = [as_tasks(path, side) for path in held_out] + [held for _, held, _ in parts]
        self.held_out = merge(item for part in named for item in part.items())
        training = [item for part, _, _ in parts for item in part.items()]
        others = [item for item in training if as_in == "0.1" or not self._absorb(*item)]
        if copies := len(training) - len(others):
            tasks_are = counted(copies, "training task is", "training tasks are")
            warn(f"{tasks_are} held out too. Only the held-out copy is kept.")

        def is_named(name: str, task: Task, own: Tasks) -> bool:
            elsewhere = [self.held_out, *(part for part, _, _ in parts if part is not own)]
            return any(name in part and fuller(part[name], task) for part in elsewhere)

        self.left_out = merge(
            item for own, _, left in parts for item in left.items() if not is_named(*item, own)
        )
        self.tasks = dict(sorted(merge([*self.held_out.items(), *others]).items()))
        self.leaks = self._without_leaks(HeldOutTests(held_out_tasks(self).items()))[1] if renumber else {}
        for name in self.leaks.keys() - self.held_out.keys():
            del self.tasks[name]
        if not self.tasks:
            raise DataError("There are no tasks here. Give a path, or what load_tasks returns.")
        self.augmentations, self.side, self.shift = Augmentations(self.tasks, augment), side, shift
        self.tested = dict(sorted((self.held_out or self.left_out or self.tasks).items()))

    def metadata(self, split: str) -> dict[str, Any]:
        check_choice("split", split, self.splits)
        constants = {"pad_id": 0, "ignore_label_id": 0, "blank_identifier_id": 0, "vocab_size": VOCABULARY}
        sizes = {"seq_len": self.side**2, "num_puzzle_identifiers": self.augmentations.identifiers}
        return constants | sizes | {"sets": ["all"]}

    def training_set(self, tests: HeldOutTests) -> "PuzzleSet":
        if self.left_out:
            warn(f"{self._say_left_out()} To train on them, give their own path.")
        runs, leaks = self._without_leaks(tests)
        if leaks and not any(runs.values()):
            raise DataError(f"Nothing is left to train on. {_describe(leaks)}")
        found = PuzzleSet(self, self.arrays(runs.items(), "train"))
        found.leaks = self.leaks | leaks
        return found

    def test_set(self) -> "PuzzleSet":
        if self.left_out and not self.held_out:  # or the tests would be those that were trained on
            raise DataError(f"There is no test split. {self._say_left_out()}")
        demos = [(name, task.train) for name, task in self.tested.items() if task.train]
        tests = self.arrays([(name, task.test) for name, task in self.tested.items()], "test")
        return PuzzleSet(self, tests, [self.arrays(demos, "train")] if demos else [], all_tests=True)

    def arrays(self, runs: Iterable[tuple[str, list[Pair]]], split: str) -> VariantArrays:
        filled = [(name, pairs) for name, pairs in runs if pairs]
        if not filled:
            raise DataError(f"None of these tasks has {split} pairs. Use the other split.")
        return VariantArrays(self.augmentations, filled, self.side, self.shift and split == "train")

    @property
    def used_ids(self) -> np.ndarray:
        return np.arange(1, self.augmentations.identifiers)

    def variants(self, ids: np.ndarray) -> list[Variant | None]:
        known = (ids > 0) & (ids < self.augmentations.identifiers)
        found = iter(self.augmentations.named(ids[known]))
        return [next(found) if ok else None for ok in known]

    def _say_left_out(self) -> str:
        which = f"as their files are named for evaluation, like val/ or test.jsonl: {some(self.left_out, 3)}"
        return f"Left out, {which}. To evaluate on them, give those files as `held_out`."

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


class PuzzleSet:
    """Arrays to draw from. A puzzle's pairs are its demos and then its tests, wherever they are stored.

    A puzzle's last pair is its test. But if one of `lenders` has a puzzle with its id, as the train split
    does in TRM's layout, the first such holds its demos, and all its own pairs are tests.
    """

    def __init__(
        self, collection: Collection, arrays: Arrays, lenders: Sequence[Arrays] = (), all_tests: bool = False
    ) -> None:
        self.collection, self.arrays, self.lenders = collection, arrays, lenders
        self.offset = 0  # added to its ids
        self.leaks: dict[str, str] = {}  # each task that is left out, and whose test it gives away
        self.undrawn: list[int] = []  # their groups, where the arrays still hold them
        # The rest has an entry for each run.
        own = np.diff(arrays.starts)
        self.namesakes, self._lent = np.zeros((2, len(own)), np.int32)
        self._lent_by = []  # a run of each lender's, or -1
        for lender in lenders:
            order = lender.run_ids.argsort(kind="stable")
            first, end = (lender.run_ids.searchsorted(arrays.run_ids, at, order) for at in ("left", "right"))
            found = (end - first) * lender.run_ids.any()  # Sudoku's and mazes' 0 is no id
            runs = np.where((found > 0) & (self.namesakes == 0), order[first % len(order)], -1)
            self._lent_by.append(runs)
            self._lent += np.diff(lender.starts)[runs] * (runs >= 0)
            self.namesakes += found
        self._test_starts = np.append(0, np.where(all_tests | (self.namesakes > 0), own, 1).cumsum())

    @cached_property
    def drawn(self) -> np.ndarray:
        """The groups that training draws from."""
        return np.delete(np.arange(len(self.arrays.groups) - 1), self.undrawn)

    @property
    def test_count(self) -> int:
        return int(self._test_starts[-1]) * self.arrays.variants

    def tests(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The puzzle and the pair of each of some tests, which are numbered through the set."""
        puzzles, places = self.arrays.locate(numbers, self._test_starts)
        return puzzles, self.count(puzzles)[0] + places

    def count(self, puzzles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many demos each puzzle has, and how many pairs in all."""
        runs, starts = puzzles // self.arrays.variants, self.arrays.starts
        pairs = self._lent[runs] + starts[runs + 1] - starts[runs]
        return pairs - (self._test_starts[runs + 1] - self._test_starts[runs]), pairs

    def read(self, puzzles: np.ndarray, pairs: np.ndarray) -> Sequence[np.ndarray]:
        """The inputs and the labels, as rows of tokens, of one pair of each of these puzzles."""
        runs, variants = np.divmod(puzzles, self.arrays.variants)
        own = pairs - self._lent[runs]
        if own.min() >= 0:
            return self.arrays.read(puzzles, own)
        sources = [(self.arrays, puzzles, own, own >= 0)]
        for lender, lent_by in zip(self.lenders, self._lent_by, strict=True):
            theirs = lent_by[runs]
            sources.append((lender, theirs * lender.variants + variants, pairs, (own < 0) & (theirs >= 0)))
        parts = [
            (here, each.read(at[here], places[here])) for each, at, places, here in sources if here.any()
        ]
        both = np.empty(
            (2, len(puzzles), self.arrays.length), np.result_type(*(part[0] for _, part in parts))
        )
        for here, part in parts:
            both[:, here] = part
        return list(both)

    def walk(self, puzzles: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Every pair of some puzzles, in chunks: whose it is, whether it is a demo, and its canvases."""
        demos, counts = self.count(puzzles)
        owners, pairs = np.arange(len(puzzles)).repeat(counts), ranges(0 * counts, counts)
        for first in range(0, len(pairs), CHUNK):
            owner, pair = owners[first : first + CHUNK], pairs[first : first + CHUNK]
            yield owner, pair < demos[owner], square(np.stack(self.read(puzzles[owner], pair), axis=1))

    def task(self, group: int) -> tuple[str, Task]:
        """A group's name, and its first puzzle as the task was written."""
        puzzle = self.arrays.groups[[group]]
        [variant], task = self.variants(puzzle), Task([], [])
        for _, are_demos, canvases in self.walk(puzzle):
            for is_demo, pair in zip(are_demos, canvases, strict=True):
                question, answer = (cropped(canvas) - BLACK for canvas in pair)
                if not question.size or max(question.max(), answer.max(initial=0)) >= COLOURS:
                    place = f"{self.arrays.where}, puzzle {puzzle[0]}"
                    raise DataError("a grid is empty or has holes. Build the arrays again.", place=place)
                written = Pair(variant.undo(question), variant.undo(answer) if answer.size else None)
                (task.train if is_demo else task.test).append(written)
        return variant.task, task

    def variants(self, puzzles: np.ndarray) -> list[Variant]:
        """A puzzle that has no name is called by its id."""
        ids = self.arrays.ids(puzzles)
        named = self.collection.variants(ids)
        return [variant or Variant(f"id {each}") for variant, each in zip(named, ids, strict=True)]


def open_collections(
    paths: PuzzlePaths,
    held_out: PuzzlePaths = (),
    augment: int = 0,
    side: int = SIDE,
    shift: bool = True,
    renumber: bool = False,
    as_in: str | None = None,
) -> list[Collection]:
    """A collection for each folder of arrays, then one for all the JSON together."""
    given, held = [(path, array_folder(path)) for path in listed(paths)], listed(held_out)
    if not given and not held:
        raise ValueError("no path was given")
    folders = [ArrayFolder(folder) for _, folder in given if folder]
    json = [path for path, folder in given if not folder]
    if json or held:
        return [*folders, JsonTasks(json, held, augment, side, shift, renumber, as_in)]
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
        self.length, self.kind = found[0]["seq_len"], collections[0].kind

        if holds_tests(name):
            by_collection = [_test_sets(each, name, demos) for each in collections]
        else:
            searched = () if drop_leaks is False else collections
            tests = HeldOutTests(task for each in searched for task in held_out_tasks(each, demos).items())
            if drop_leaks and not tests:
                raise ValueError("drop_leaks needs held-out tasks: name them with held_out")
            by_collection = [_training_sets(each, name, tests) for each in collections]
        self.offsets, ids = _offsets(collections, [each.get("num_puzzle_identifiers", 0) for each in found])
        for sets, offset in zip(by_collection, self.offsets, strict=True):
            for each in sets:
                each.offset = offset
        # The first set of every collection, then the second of every collection, and so on.
        self.sets = [each for sets in itertools.zip_longest(*by_collection) for each in sets if each]
        leaks = {name: owner for each in self.sets for name, owner in each.leaks.items()}
        if not all(len(each.drawn) for each in self.sets):
            raise DataError(f"Nothing is left to train on. {_describe(leaks)}")
        if leaks:
            warn(_describe(leaks))
        # Counted here, because HRM's total_puzzles is absent and that of Sudoku and mazes is wrong.
        self.metadata = (
            found[0] | totals([each.arrays for each in self.sets]) | {"num_puzzle_identifiers": ids}
        )
        label = self.metadata.get("ignore_label_id")  # of a cell that is not in the loss
        self.ignored_label = label if type(label) is int and -(2**31) <= label < 2**31 else PAD

    def digests(self) -> dict[str, Any]:
        """What a saved state knows the data by."""
        undrawn = [each.undrawn for each in self.sets]
        digests = [[arrays.digest for arrays in (each.arrays, *each.lenders)] for each in self.sets]
        return {"the data's digest": digests, "the groups left out": undrawn if any(undrawn) else None}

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


def held_out_tasks(collection: Collection, demos: str = "auto") -> dict[str, Task]:
    """The tasks whose tests training must not see."""
    if isinstance(collection, JsonTasks):
        return merge([*collection.held_out.items(), *collection.left_out.items()])
    tasks: dict[str, Task] = {}
    for split in filter(holds_tests, collection.splits if collection.kind == "arc" else ()):
        for each in _test_sets(collection, split, demos, strict=False):
            for name, task in map(each.task, range(len(each.arrays.groups) - 1)):
                # In TOPAS's layout each of a task's tests is a group.
                tasks.setdefault(name, Task(task.train, [])).test.extend(task.test)
    return tasks


def _training_sets(collection: Collection, split: str, tests: HeldOutTests) -> list[PuzzleSet]:
    if isinstance(collection, JsonTasks):
        return [collection.training_set(tests)]
    sets = [PuzzleSet(collection, arrays) for arrays in collection.arrays_of(split)]
    for each in sets if tests and collection.kind == "arc" else ():
        # A group's puzzles are variants of one task, so the first tells. Few are worth decoding.
        walk = each.walk(each.arrays.groups[:-1])
        suspects = np.hstack([groups[tests.suspects(canvases[:, 0])] for groups, _, canvases in walk])
        for group in np.unique(suspects).tolist():
            name, task = each.task(group)
            if owners := tests.given_away(answered(task)):
                each.leaks[name] = min(owners.values())
                each.undrawn.append(group)
    return sets


def _test_sets(collection: Collection, split: str, demos: str, strict: bool = True) -> list[PuzzleSet]:
    if isinstance(collection, JsonTasks):
        return [collection.test_set()]
    rule = collection.metadata(split).get("demos", demos) if demos == "auto" else demos
    training = collection.arrays_of("train") if rule != "own" and "train" in collection.splits else []
    sets = [
        PuzzleSet(collection, arrays, [each for each in training if each.length == arrays.length])
        for arrays in collection.arrays_of(split)
    ]
    for each in sets if strict else ():
        ids, where = each.arrays.run_ids, each.arrays.where
        if rule == "train" and not each.namesakes.all():
            lacking = f"the train split lacks the ids {some(ids[each.namesakes == 0])}"
            raise DataError(f'{lacking}, so it has no demos for them. Use demos="auto".', place=where)
        if rule == "auto" and each.namesakes.max() > 1:
            raise DataError(
                f"several puzzles of the train split have the ids {some(ids[each.namesakes > 1])}. Pass "
                'demos="own" if each test puzzle holds its demos, or demos="train" to take the first\'s.',
                place=where,
            )
    return sets


def _describe(leaks: Mapping[str, str]) -> str:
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


def totals(sets: Sequence[Arrays]) -> dict[str, Any]:
    puzzles = sum(int(arrays.groups[-1]) for arrays in sets)
    return {
        "total_groups": sum(len(arrays.groups) - 1 for arrays in sets),
        "total_puzzles": puzzles,
        "mean_puzzle_examples": sum(arrays.rows for arrays in sets) / puzzles,
    }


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
