"""A split as people look at it: tasks, their variants and pairs, and the item that a model gets of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from nbkit.errors import DataError
from nbkit.puzzles.grids import BLACK, COLOURS, PAD, Variant, box_of, square
from nbkit.puzzles.sources import ArraySource, JsonSource, Source, Table, array_folder
from nbkit.puzzles.store import PuzzleSet
from nbkit.puzzles.tasks import ANY_SIZE, Pair, Task, Tasks, TaskSource, as_tasks

if TYPE_CHECKING:
    from nbkit.puzzles.sampler import Sampler

CHANGES = ("same", "larger", "smaller", "mixed")
_CHUNK = 4096
_MOST_BOARDS = 20_000


class Example(NamedTuple):
    role: str  # "demo", "dropped" (past max_demos), "test" or "padded" (an empty slot)
    input: np.ndarray  # canvases of tokens
    output: np.ndarray


class Item(NamedTuple):
    """A row of a batch, as tokens again."""

    examples: list[Example]
    loss_mask: np.ndarray


def cropped(canvas: np.ndarray) -> np.ndarray:
    """An ARC canvas's tokens without the padding and markers."""
    return box_of(canvas >= BLACK).cut(canvas)


def tasks_of(source: Source | TaskSource) -> Tasks:
    """Tasks from JSON, or decoded from the first variant of each group of arrays."""
    if isinstance(source, JsonSource):
        return source.tasks
    if not isinstance(source, ArraySource):
        if (folder := array_folder(source)) is None:
            return as_tasks(source, ANY_SIZE)
        source = ArraySource(folder)
    if source.kind != "arc":
        raise DataError(
            f"{source.where} holds {source.kind} puzzles, not ARC tasks. Give ARC JSON or arrays."
        )
    tasks: dict[str, Task] = {}
    for split in source.splits:
        seen, own = set(), split != "train" and source.metadata(split).get("demos") == "own"
        for table in source.tables(split):
            firsts = table.groups[:-1]
            for puzzle, variant in zip(firsts, _variants(source, table, firsts), strict=True):
                grids = [[cropped(canvas) - BLACK for canvas in pair] for pair in _pairs(table, puzzle)]
                if any(grid.max(initial=0) >= COLOURS for pair in grids for grid in pair):
                    raise DataError(
                        f"{table.where}, puzzle {puzzle}: a grid has holes. Build the arrays again."
                    )
                pairs = [Pair(variant.undo(a), variant.undo(b) if b.size else None) for a, b in grids]
                name = variant.task if own or variant.task not in seen else f"{variant.task}~{puzzle}"
                seen.add(name)
                task = tasks.setdefault(name, Task([], []))
                (task.train if split == "train" else task.test).extend(pairs[-1:] if own else pairs)
    return tasks


@dataclass
class Catalog:
    """Tasks are numbered in the order of the store's sets and their groups."""

    sampler: "Sampler"

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """A row for each pair of each task's first variant: its sizes, and how many cells have each token."""
        frames = []
        for first, each in zip(self._firsts, self.sampler.store.sets, strict=False):
            # Boards of one size have nothing to filter by, and a set may hold millions.
            puzzles = each.table.groups[:-1][: None if self.sampler.store.kind == "arc" else _MOST_BOARDS]
            starts = each.table.starts(puzzles)
            runs = [(each.table, starts, each.table.starts(puzzles + 1) - starts, False)]
            runs += [(t, at, count, True) for t, at, count in each.demos(puzzles) if t is not each.table]
            for table, starts, counts, lent in runs:
                tasks = np.repeat(np.arange(len(puzzles)), counts)
                places = np.arange(len(tasks)) - (np.cumsum(counts) - counts)[tasks]
                own_demo = ~each.is_joined(puzzles[tasks])
                demo = lent | (own_demo & (places < counts[tasks] - 1))
                if len(tasks):
                    measured = pd.concat(_measure(table, starts[tasks] + places), ignore_index=True)
                    frames.append(measured.assign(task=first + tasks, demo=demo))
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """A row a task: its name and, for ARC, its longest side, colours, demos and change of shape."""
        store = self.sampler.store
        if store.kind != "arc":
            return pd.DataFrame({"name": [f"{store.kind} {number}" for number in range(self._firsts[-1])]})
        pairs = self.pairs
        area = pairs.output_height * pairs.output_width
        reshaped = (pairs.input_height != pairs.output_height) | (pairs.input_width != pairs.output_width)
        growth = area - pairs.input_height * pairs.input_width
        change = pd.Series(np.select([~reshaped, growth > 0, growth < 0], CHANGES[:3], "mixed")).where(
            area > 0
        )
        by_task, changes = pairs.groupby("task"), change.groupby(pairs.task)
        variants = [_variants(each.source, each.table, each.table.groups[:-1]) for each in store.sets]
        return pd.DataFrame(
            {
                "name": [variant.task for some in variants for variant in some],
                "side": by_task[list(pairs.filter(regex="height|width"))].max().max(axis=1),
                "colours": (by_task[list(range(BLACK, BLACK + COLOURS))].sum() > 0).sum(axis=1),
                "demos": by_task.demo.sum(),
                "change": changes.first().where(changes.nunique() == 1, "mixed"),
            }
        )

    def source(self, task: int) -> Source:
        return self._group(task)[0].source

    def count_variants(self, task: int) -> int:
        each, group = self._group(task)
        return int(each.table.groups[group + 1] - each.table.groups[group])

    def variant(self, task: int, number: int) -> Variant | None:
        """None if the arrays do not say how the variant was made."""
        each, puzzle = self._puzzle(task, number)
        return each.source.variants(each.table.ids(puzzle))[0]

    def identifier(self, task: int, number: int) -> int:
        each, puzzle = self._puzzle(task, number)
        return int(each.table.ids(puzzle)[0]) + each.offset

    def first_pairs(self, tasks: np.ndarray) -> list[Example]:
        """The first stored pair of each of some tasks, given in rising order."""
        found = []
        for first, each in zip(self._firsts, self.sampler.store.sets, strict=False):
            groups = tasks[(tasks >= first) & (tasks < first + len(each.table.groups) - 1)] - first
            found += [
                Example("demo", *pair)
                for pair in _read(each.table, each.table.starts(each.table.groups[groups]))
            ]
        return found

    def examples(self, task: int, number: int) -> list[Example]:
        """Every pair of a variant as it is stored: the demos, then the tests."""
        each, puzzle = self._puzzle(task, number)
        found = []
        for table, [first], [count] in each.demos(puzzle):
            for place, pair in enumerate(_read(table, np.arange(first, first + count))):
                found.append(Example("demo" if place < self.sampler.max_demos else "dropped", *pair))
        return found + [Example("test", *pair) for pair in _read(each.table, self._tests(each, puzzle))]

    def item(self, task: int, number: int, test: int, one_hot: bool) -> Item:
        """Ask the loader for a variant with one of its tests, and decode the tensors that it gives."""
        each, puzzle = self._puzzle(task, number)
        sampler = replace(self.sampler, one_hot=one_hot)
        [compact] = sampler.gather(each, puzzle, self._tests(each, puzzle)[[test]], 1)
        batch = compact.expand()
        if not one_hot:
            inputs, labels = (square(batch[key][0].numpy()) for key in ("inputs", "labels"))
            counted = labels != self.sampler.store.metadata.get("ignore_label_id", PAD)
            return Item([Example("test", inputs, labels)], counted)
        train_in, train_out, test_in, test_out = (from_one_hot(grids[0].numpy()) for grids in batch[:4])
        roles = ["padded" if padded else "demo" for padded in batch.demo_mask[0]]
        examples = [*map(Example, roles, train_in, train_out), Example("test", test_in, test_out)]
        return Item(examples, batch.content_mask[0].numpy())

    def locate(self, step: int, row: int) -> tuple[int, int, int]:
        """The task, variant and test that the loader puts in a row of its `step`th batch."""
        epoch, position = divmod(step, sum(self.sampler.lengths))
        [(each, puzzles, rows, _)] = self.sampler.plan(epoch, range(position, position + 1))
        group = int(each.table.groups.searchsorted(puzzles[row], "right")) - 1
        first = next(
            at for at, other in zip(self._firsts, self.sampler.store.sets, strict=False) if other is each
        )
        test = rows[row] - self._tests(each, puzzles[[row]])[0]
        return int(first + group), int(puzzles[row] - each.table.groups[group]), int(test)

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([0] + [len(each.table.groups) - 1 for each in self.sampler.store.sets])

    def _group(self, task: int) -> tuple[PuzzleSet, int]:
        at = int(self._firsts.searchsorted(task, "right")) - 1
        return self.sampler.store.sets[at], task - int(self._firsts[at])

    def _puzzle(self, task: int, number: int) -> tuple[PuzzleSet, np.ndarray]:
        each, group = self._group(task)
        return each, each.table.groups[[group]] + number

    @staticmethod
    def _tests(each: PuzzleSet, puzzle: np.ndarray) -> np.ndarray:
        [first], [end] = each.table.starts(puzzle), each.table.starts(puzzle + 1)
        [joined] = each.is_joined(puzzle)
        return np.arange(first if joined else end - 1, end)


def from_one_hot(grids: np.ndarray) -> np.ndarray:
    """Tokens from one-hot grids or logits, [..., class, row, column]."""
    classes = grids.argmax(axis=-3)
    return np.where(classes < COLOURS, classes + BLACK, PAD)


def _read(table: Table, rows: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    return zip(*map(square, table.read(rows) if len(rows) else ()), strict=True)


def _pairs(table: Table, puzzle: int) -> Iterator[tuple[np.ndarray, ...]]:
    return _read(table, np.arange(*table.starts(np.array([puzzle, puzzle + 1]))))


def _variants(source: Source, table: Table, puzzles: np.ndarray) -> list[Variant]:
    ids = table.ids(puzzles)
    return [variant or Variant(f"id {each}") for variant, each in zip(source.variants(ids), ids, strict=True)]


def _measure(table: Table, rows: np.ndarray) -> Iterator[pd.DataFrame]:
    for start in range(0, len(rows), _CHUNK):
        pair = np.stack(table.read(rows[start : start + _CHUNK]))
        columns: dict[object, np.ndarray] = {}
        for role, coloured in zip(("input", "output"), square(pair) >= BLACK, strict=True):
            columns[f"{role}_height"], columns[f"{role}_width"] = (
                coloured.any(axis).sum(1) for axis in (2, 1)
            )
        for token in range(1, min(table.vocabulary, 32)):
            columns[token] = (pair == token).sum(axis=2, dtype=np.uint32).sum(axis=0)
        yield pd.DataFrame(columns)
