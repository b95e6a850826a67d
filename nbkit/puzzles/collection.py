"""A collection of puzzles, in all its splits: a folder of arrays, or ARC tasks that answer as one would."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, check_choice, counted, some, warn
from nbkit.core.files import local_path
from nbkit.formats.text import read_json
from nbkit.puzzles.arrays import MappedArrays, read_metadata, splits_of
from nbkit.puzzles.grids import BLACK, SIDE, VOCABULARY, Variant, cropped, square
from nbkit.puzzles.held_out import describe_leaks, gather
from nbkit.puzzles.layouts import halves
from nbkit.puzzles.matching import leaks
from nbkit.puzzles.tasks import Pair, PathOrTasks, Task, Tasks
from nbkit.puzzles.variants import Augmentations, VariantArrays

Arrays = MappedArrays | VariantArrays
PuzzlePaths = PathOrTasks | Iterable[PathOrTasks]


def all_ids(arrays: Arrays) -> np.ndarray:
    return arrays.ids(np.arange(arrays.groups[-1]))


def count_rows(arrays: Arrays) -> int:
    return int(arrays.starts(arrays.groups[-1:])[0])


def pairs_of(arrays: Arrays, puzzle: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The canvases of each input and its label."""
    rows = np.arange(*arrays.starts(np.array([puzzle, puzzle + 1])))
    return zip(*map(square, arrays.read(rows)), strict=True)


class ArrayFolder:
    """A folder of arrays."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.where, self.splits = folder.resolve(), str(folder), splits_of(folder)
        self._arrays: dict[str, list[MappedArrays]] = {}

    def metadata(self, split: str) -> dict[str, Any]:
        # Counted here, because HRM's total_puzzles is absent and that of Sudoku and mazes is wrong.
        return read_metadata(self.folder, split) | totals(self.arrays_of(split))

    def arrays_of(self, split: str) -> list[MappedArrays]:
        if split not in self._arrays:
            metadata = read_metadata(self.folder, split)
            self._arrays[split] = [
                MappedArrays(self.folder / split, name, metadata) for name in metadata["sets"]
            ]
        return self._arrays[split]

    @property
    def kind(self) -> str:
        arrays = self.arrays_of(self.splits[0])[0]
        return kind_of(arrays.length, arrays.vocabulary)

    @cached_property
    def used_ids(self) -> np.ndarray:
        """Over all splits, so that each split gets the same offset. Sudoku's and mazes' 0 is no id."""
        by_set = [all_ids(arrays) for split in self.splits for arrays in self.arrays_of(split)]
        ids = np.unique(np.concatenate(by_set))
        return ids if ids.any() else ids[:0]

    def variants(self, ids: np.ndarray) -> list[Variant | None]:
        """None where the id is not one of this folder's, or has no name."""
        used = self.used_ids
        is_used = used.searchsorted(ids, "right") > used.searchsorted(ids)
        named = is_used & (ids < len(self.names))
        return [Variant.parse(self.names[each]) if ok else None for each, ok in zip(ids, named, strict=True)]

    @cached_property
    def names(self) -> list[str]:
        path = self.folder / "identifiers.json"
        names = read_json(path) if path.exists() else []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError("expected a list of names, one for each id. Build the arrays again.", place=path)
        return names


class JsonTasks:
    """ARC tasks, laid out as TRM's builder would: a held-out task gives only its demos to the train split.

    With nothing held out, the train split has every pair and the test split has every test pair.
    """

    def __init__(
        self,
        paths: PuzzlePaths,
        held_out: PuzzlePaths = (),
        augment: int = 0,
        side: int = SIDE,
        shift: bool = True,
        drop_leaks: bool = False,
    ) -> None:
        paths, held_out = listed(paths), listed(held_out)
        if not paths + held_out:
            raise ValueError("no path was given")
        for path in paths + held_out:
            if array_folder(path):
                raise DataError("this holds arrays, which are split already. Give ARC JSON.", place=path)
        tasks, self.held_out = gather(paths, held_out, side, drop_leaks)
        self.tasks = dict(sorted(tasks.items()))
        if not self.tasks:
            raise DataError("There are no tasks here. Give a path, or what load_tasks returns.")
        self.augmentations, self.side, self.shift = Augmentations(self.tasks, augment), side, shift
        self.where, self.splits = "the ARC tasks", ["train", "test"]
        self._arrays: dict[str, list[VariantArrays]] = {}

    @property
    def tested(self) -> dict[str, Task]:
        return {name: task for name, task in self.tasks.items() if name in (self.held_out or self.tasks)}

    def metadata(self, split: str) -> dict[str, Any]:
        constants = {"pad_id": 0, "ignore_label_id": 0, "blank_identifier_id": 0, "vocab_size": VOCABULARY}
        sizes = {"seq_len": self.side**2, "num_puzzle_identifiers": self.augmentations.identifiers}
        return constants | sizes | totals(self.arrays_of(split)) | {"sets": ["all"]}

    def arrays_of(self, split: str) -> list[VariantArrays]:
        check_choice("split", split, self.splits)
        if split not in self._arrays:
            if split == "train":
                runs = {name: self._training_pairs(name) for name in self.tasks}
            else:
                runs = {name: task.test for name, task in self.tested.items()}
            if not any(runs.values()):
                raise DataError(f"None of these tasks has {split} pairs. Use the other split.")
            lacking = [name for name, pairs in runs.items() if not pairs]
            if lacking:
                warn(f"Left out {counted(len(lacking), 'task')} with no {split} pairs: {some(lacking)}.")
            self._arrays[split] = [self.arrays_from(runs.items(), shift=self.shift and split == "train")]
        return self._arrays[split]

    def demo_arrays(self) -> list[VariantArrays]:
        runs = [(name, task.train) for name, task in self.tested.items()]
        return [self.arrays_from(runs, shift=self.shift)] if any(pairs for _, pairs in runs) else []

    def arrays_from(self, runs: Iterable[tuple[str, list[Pair]]], *, shift: bool) -> VariantArrays:
        return VariantArrays(
            self.augmentations, [(name, pairs) for name, pairs in runs if pairs], self.side, shift=shift
        )

    @property
    def used_ids(self) -> np.ndarray:
        return np.arange(1, self.augmentations.identifiers)

    def variants(self, ids: np.ndarray) -> list[Variant | None]:
        known = (ids > 0) & (ids < self.augmentations.identifiers)
        found = iter(self.augmentations.named(ids[known]))
        return [next(found) if ok else None for ok in known]

    def _training_pairs(self, name: str) -> list[Pair]:
        train, test = self.tasks[name]
        return train + [pair for pair in test if pair.output is not None and name not in self.held_out]


PuzzleCollection = ArrayFolder | JsonTasks


def open_collections(
    paths: PuzzlePaths,
    held_out: PuzzlePaths = (),
    augment: int = 0,
    side: int = SIDE,
    shift: bool = True,
    drop_leaks: bool = False,
) -> list[PuzzleCollection]:
    """A collection for each folder of arrays, then one for all the JSON together."""
    folders, json = [], []
    for path in listed(paths):
        folder = array_folder(path)
        if folder:
            folders.append(ArrayFolder(folder))
        else:
            json.append(path)
    if json or listed(held_out) or not folders:
        tasks = JsonTasks(json, held_out, augment, side, shift, drop_leaks)
        for each in folders:
            _check_leaks(each, tasks.held_out, drop_leaks)
        return [*folders, tasks]
    if augment:
        raise ValueError("augment needs ARC JSON: arrays hold the variants that they were built with")
    if drop_leaks:
        raise ValueError("drop_leaks needs ARC JSON: build the arrays with --drop-leaks")
    return [*folders]


def _check_leaks(folder: ArrayFolder, held_out: Tasks, drop_leaks: bool) -> None:
    if not held_out or "train" not in folder.splits or folder.kind != "arc":
        return
    found = leaks(_stored_tasks(folder), held_out)
    if not found:
        return
    given_away = counted(len({owner for _, owner in found}), "held-out task")
    problem = (
        f"its train split gives away tests of {given_away}: {describe_leaks(found)}. "
        "Tasks cannot be left out of arrays, so build them again with --held-out and --drop-leaks."
    )
    if drop_leaks:
        raise DataError(problem, place=folder.where)
    warn(f"{folder.where}: {problem}")


def _stored_tasks(folder: ArrayFolder) -> Iterator[tuple[str, Task]]:
    """The first variant of each group of the train split."""
    for arrays in folder.arrays_of("train"):
        firsts = arrays.groups[:-1]
        for puzzle, variant in zip(firsts, variants_of(folder, arrays, firsts), strict=True):
            pairs = [Pair(cropped(a) - BLACK, cropped(b) - BLACK) for a, b in pairs_of(arrays, puzzle)]
            yield variant.task, Task(pairs, [])


def variants_of(collection: PuzzleCollection, arrays: Arrays, puzzles: np.ndarray) -> list[Variant]:
    """A puzzle that has no name is called by its id."""
    ids = arrays.ids(puzzles)
    return [
        variant or Variant(f"id {each}") for variant, each in zip(collection.variants(ids), ids, strict=True)
    ]


def listed(paths: PuzzlePaths | None) -> list[PathOrTasks]:
    if paths is None:
        return []
    given: list[Any] = [paths]
    if isinstance(paths, Iterable) and not isinstance(paths, str | Mapping):
        given = list(paths)
    for path in given:
        if not isinstance(path, str | os.PathLike | Mapping) or path == "":
            raise ValueError(f"{repr(path)[:40]} is not a path. Give paths, or tasks as {{id: task}}.")
    return given


def array_folder(path: PathOrTasks) -> Path | None:
    if isinstance(path, Mapping):
        return None
    folder = local_path(path)
    if not os.path.isdir(folder):
        return None
    if os.path.isfile(folder / "dataset.json") and any(folder.glob("*__inputs.npy")):
        raise DataError(
            f"this is one split of a folder of arrays. Give {folder.resolve().parent}.", place=folder
        )
    if splits_of(folder):
        return folder
    inputs = next(folder.glob("*/*__inputs.npy"), None)
    if inputs:
        raise DataError(
            "this file is missing. Build or copy the arrays again.", place=inputs.parent / "dataset.json"
        )
    inner = sorted({file.parents[1] for file in folder.glob("*/*/*__inputs.npy")})
    if inner and not halves(folder):  # ARC's own folder may have a build beside its JSON
        raise DataError(
            f"this holds folders of arrays. Give one or more of {some(inner)}, or JSON alone.", place=folder
        )
    return None


def totals(sets: Sequence[Arrays]) -> dict[str, Any]:
    puzzles = sum(int(arrays.groups[-1]) for arrays in sets)
    return {
        "total_groups": sum(len(arrays.groups) - 1 for arrays in sets),
        "total_puzzles": puzzles,
        "mean_puzzle_examples": sum(map(count_rows, sets)) / puzzles,
    }


def kind_of(length: int, vocabulary: int) -> str:
    if math.isqrt(length) ** 2 == length and vocabulary == VOCABULARY:
        return "arc"
    return {(81, 11): "sudoku", (900, 6): "maze"}.get((length, vocabulary), "other")
