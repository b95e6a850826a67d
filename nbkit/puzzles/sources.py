"""What a path holds: a folder of arrays, or ARC tasks that answer as arrays would."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.errors import DataError, check_choice, some, warn
from nbkit.puzzles.arrays import Arrays, read_metadata, splits_of
from nbkit.puzzles.grids import SIDE, VOCABULARY, Variant
from nbkit.puzzles.tasks import Pair, Task, TaskSource, as_tasks, merge
from nbkit.puzzles.variants import Recipes, Variants
from nbkit.text import read_json

Table = Arrays | Variants
Sources = TaskSource | Iterable[TaskSource]


def all_ids(table: Table) -> np.ndarray:
    return table.ids(np.arange(table.groups[-1]))


def count_rows(table: Table) -> int:
    return int(table.starts(table.groups[-1:])[0])


class ArraySource:
    """A folder of arrays."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.where, self.splits = folder.resolve(), str(folder), splits_of(folder)
        self._tables: dict[str, list[Arrays]] = {}

    def metadata(self, split: str) -> dict[str, Any]:
        # Counted here, because HRM's total_puzzles is absent and that of Sudoku and mazes is wrong.
        return read_metadata(self.folder, split) | totals(self.tables(split))

    def tables(self, split: str) -> list[Arrays]:
        if split not in self._tables:
            metadata = read_metadata(self.folder, split)
            self._tables[split] = [Arrays(self.folder / split, name, metadata) for name in metadata["sets"]]
        return self._tables[split]

    @property
    def kind(self) -> str:
        table = self.tables(self.splits[0])[0]
        return kind_of(table.length, table.vocabulary)

    @cached_property
    def used_ids(self) -> np.ndarray:
        """Over all splits, so that each split gets the same offset. Sudoku's and mazes' 0 is no id."""
        ids = np.unique(np.concatenate([all_ids(t) for split in self.splits for t in self.tables(split)]))
        return ids if ids.any() else ids[:0]

    def variants(self, ids: np.ndarray) -> list[Variant | None]:
        """None where the id is not one of this folder's, or has no name."""
        used = self.used_ids
        named = (used.searchsorted(ids, "right") > used.searchsorted(ids)) & (ids < len(self.names))
        return [Variant.parse(self.names[each]) if ok else None for each, ok in zip(ids, named, strict=True)]

    @cached_property
    def names(self) -> list[str]:
        path = self.folder / "identifiers.json"
        names = read_json(path) if path.exists() else []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError(f"{path}: expected a list of names, one for each id. Build the arrays again.")
        return names


class JsonSource:
    """ARC tasks, laid out as TRM's builder would: a held-out task gives only its demos to the train split.

    With nothing held out, the train split has every pair and the test split has every test pair.
    """

    def __init__(
        self, sources: Sources, held_out: Sources = (), augment: int = 0, side: int = SIDE, shift: bool = True
    ) -> None:
        trained, tested = [], listed(held_out)
        for training, evaluation in map(divide, listed(sources)):
            trained += training
            tested += evaluation
        self.held_out = merge(item for source in tested for item in as_tasks(source, side).items())
        # Held-out tasks come first, so that a copy among the others is held out too.
        others = (item for source in trained for item in as_tasks(source, side).items())
        self.tasks = dict(sorted(merge(itertools.chain(self.held_out.items(), others)).items()))
        if not self.tasks:
            raise DataError("There are no tasks here. Give a path, or what load_tasks returns.")
        self.recipes, self.side, self.shift = Recipes(self.tasks, augment), side, shift
        self.where, self.splits = "the ARC tasks", ["train", "test"]
        self._tables: dict[str, list[Variants]] = {}

    @property
    def tested(self) -> dict[str, Task]:
        return {name: task for name, task in self.tasks.items() if name in (self.held_out or self.tasks)}

    def metadata(self, split: str) -> dict[str, Any]:
        constants = {"pad_id": 0, "ignore_label_id": 0, "blank_identifier_id": 0, "vocab_size": VOCABULARY}
        sizes = {"seq_len": self.side**2, "num_puzzle_identifiers": self.recipes.identifiers}
        return constants | sizes | totals(self.tables(split)) | {"sets": ["all"]}

    def tables(self, split: str) -> list[Variants]:
        if check_choice("split", split, self.splits) not in self._tables:
            if split == "train":
                runs = {name: self._training_pairs(name) for name in self.tasks}
            else:
                runs = {name: task.test for name, task in self.tested.items()}
            if not any(runs.values()):
                raise DataError(f"None of these tasks has {split} pairs. Use the other split.")
            if lacking := [name for name, pairs in runs.items() if not pairs]:
                warn(f"{len(lacking):,} task(s) have no {split} pairs, and are left out: {some(lacking)}.")
            self._tables[split] = [self.table(runs.items(), shift=self.shift and split == "train")]
        return self._tables[split]

    def demo_tables(self) -> list[Variants]:
        runs = [(name, task.train) for name, task in self.tested.items()]
        return [self.table(runs, shift=self.shift)] if any(pairs for _, pairs in runs) else []

    def table(self, runs: Iterable[tuple[str, list[Pair]]], *, shift: bool) -> Variants:
        return Variants(self.recipes, [run for run in runs if run[1]], self.side, shift=shift)

    @property
    def used_ids(self) -> np.ndarray:
        return np.arange(1, self.recipes.identifiers)

    def variants(self, ids: np.ndarray) -> list[Variant | None]:
        known = (ids > 0) & (ids < self.recipes.identifiers)
        found = iter(self.recipes.named(ids[known]))
        return [next(found) if ok else None for ok in known]

    def _training_pairs(self, name: str) -> list[Pair]:
        train, test = self.tasks[name]
        return train + [pair for pair in test if pair.output is not None and name not in self.held_out]


Source = ArraySource | JsonSource


def open_sources(
    paths: Sources, held_out: Sources = (), augment: int = 0, side: int = SIDE, shift: bool = True
) -> list[Source]:
    """A source for each folder of arrays, then one for all the JSON together."""
    sources: list[Source] = []
    json = []
    for path in listed(paths):
        if folder := array_folder(path):
            sources.append(ArraySource(folder))
        else:
            json.append(path)
    if json or listed(held_out):
        sources.append(JsonSource(json, held_out, augment, side, shift))
    elif not sources:
        raise ValueError("no path was given")
    elif augment:
        raise ValueError("augment needs ARC JSON: arrays hold the variants that they were built with")
    return sources


def listed(sources: Sources) -> list[TaskSource]:
    return [sources] if isinstance(sources, str | os.PathLike | Mapping) else list(sources)


def array_folder(path: TaskSource) -> Path | None:
    if isinstance(path, Mapping):
        return None
    folder = Path(path).expanduser()
    if not os.path.isdir(folder):
        return None
    if os.path.isfile(folder / "dataset.json") and any(folder.glob("*__inputs.npy")):
        raise DataError(f"{folder} is one split of a folder of arrays. Give {folder.resolve().parent}.")
    if splits_of(folder):
        return folder
    if stray := next(folder.glob("*/*__inputs.npy"), None):
        raise DataError(f"{stray.parent / 'dataset.json'} is missing. Build or copy the arrays again.")
    inner = sorted({file.parents[1] for file in folder.glob("*/*/*__inputs.npy")})
    if inner and not divide(folder)[1]:  # ARC's own folder may have a build beside its JSON
        raise DataError(
            f"{folder} holds folders of arrays. Give one or more of {some(inner)}, or JSON alone."
        )
    return None


def divide(source: TaskSource) -> tuple[list[TaskSource], list[TaskSource]]:
    """What to train on and what to hold out. ARC's own folder, or Kaggle's, has both."""
    if not isinstance(source, Mapping) and os.path.isdir(folder := Path(source).expanduser()):
        training, evaluation = (
            [*folder.glob(name), *folder.glob(f"*{name}*challenges.json")]
            for name in ("training", "evaluation")
        )
        if training and evaluation:
            return [*sorted(training)], [*sorted(evaluation)]
    return [source], []


def totals(tables: Sequence[Table]) -> dict[str, Any]:
    puzzles = sum(int(table.groups[-1]) for table in tables)
    return {
        "total_groups": sum(len(table.groups) - 1 for table in tables),
        "total_puzzles": puzzles,
        "mean_puzzle_examples": sum(map(count_rows, tables)) / puzzles,
    }


def kind_of(length: int, vocabulary: int) -> str:
    if math.isqrt(length) ** 2 == length and vocabulary == VOCABULARY:
        return "arc"
    return {(81, 11): "sudoku", (900, 6): "maze"}.get((length, vocabulary), "other")
