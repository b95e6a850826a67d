"""A split as people look at it: tasks, their variants and pairs, and the item that a model gets of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.core.order import ranges
from nbkit.puzzles.grids import BLACK, COLOURS, Variant, from_channels, square
from nbkit.puzzles.loader import NO_DEMO, Draws, Sampler
from nbkit.puzzles.split import CHUNK, Arrays, JsonTasks, PuzzleSet

CHANGES = ("same", "larger", "smaller", "mixed")
_MOST_BOARDS = 20_000


class Example(NamedTuple):
    role: str  # "demo", "dropped" (past max_demos), "test", "padded" (an empty slot) or "pair" (any role)
    input: np.ndarray  # canvases of tokens
    output: np.ndarray


class Item(NamedTuple):
    """A row of a batch, as tokens again."""

    examples: list[Example]
    loss_mask: np.ndarray


class Pick(NamedTuple):
    """What an item is made of. Its pairs are numbered as `Puzzle.examples` lists them."""

    task: int
    variant: int
    target: int
    demos: tuple[int, ...] | None = None  # those drawn at random, slot by slot


class Puzzle(NamedTuple):
    """One variant of a task."""

    examples: list[Example]  # as stored: the demos, then the tests
    variant: Variant | None  # None if the arrays do not say how it was made
    id: int
    note: str  # why training's pairs may not be those of the task's file


@dataclass
class Catalog:
    """Tasks are numbered in the order of the split's sets and their groups."""

    sampler: Sampler

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """A row for each pair of each task's first variant: its sizes, and how many cells have each token."""
        frames = []
        for first, each in zip(self._firsts, self.sampler.split.sets, strict=False):
            # Boards of one size have nothing to filter by, and a set may hold millions.
            puzzles = each.arrays.groups[:-1][: None if self.sampler.split.kind == "arc" else _MOST_BOARDS]
            runs = [(arrays, starts, counts, True) for arrays, starts, counts in each.demos(puzzles)]
            starts, counts = each.tests(puzzles)
            runs.append((each.arrays, starts, counts, False))
            for arrays, starts, counts, is_demo in runs:
                if counts.any():
                    measured = pd.concat(_measure(arrays, ranges(starts, counts)), ignore_index=True)
                    tasks = first + np.arange(len(puzzles)).repeat(counts)
                    frames.append(measured.assign(task=tasks, demo=is_demo))
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """A row a task: its name and, for ARC, its longest side, colours, demos and change of shape."""
        split = self.sampler.split
        if split.kind != "arc":
            return pd.DataFrame({"name": [f"{split.kind} {number}" for number in range(self._firsts[-1])]})
        pairs = self.pairs
        area = pairs.output_height * pairs.output_width
        reshaped = (pairs.input_height != pairs.output_height) | (pairs.input_width != pairs.output_width)
        growth = area - pairs.input_height * pairs.input_width
        kinds = np.select([~reshaped, growth > 0, growth < 0], CHANGES[:3], "mixed")
        change = pd.Series(kinds).where(area > 0)
        by_task, changes = pairs.groupby("task"), change.groupby(pairs.task)
        variants = [each.variants(each.arrays.groups[:-1]) for each in split.sets]
        return pd.DataFrame(
            {
                "name": [variant.task for of_set in variants for variant in of_set],
                "side": by_task[list(pairs.filter(regex="height|width"))].max().max(axis=1),
                "colours": (by_task[list(range(BLACK, BLACK + COLOURS))].sum() > 0).sum(axis=1),
                "demos": by_task.demo.sum(),
                "change": changes.first().where(changes.nunique() == 1, "mixed"),
            }
        )

    def count_variants(self, task: int) -> int:
        each, group = self._group(task)
        return int(each.arrays.groups[group + 1] - each.arrays.groups[group])

    def first_pair(self, task: int) -> Example:
        each, puzzle = self._puzzle(task, 0)
        return Example("demo", *(square(rows[0]) for rows in each.arrays.read(each.arrays.starts(puzzle))))

    def puzzle(self, task: int, number: int) -> Puzzle:
        each, puzzle = self._puzzle(task, number)
        demos, tests = each.canvases(puzzle[0])
        roles = ["demo" if at < self.sampler.max_demos else "dropped" for at in range(len(demos))]
        roles += ["test"] * len(tests)
        pairs = zip(roles, demos + tests, strict=True)
        examples = [Example("pair" if self.sampler.draws_pairs else role, *pair) for role, pair in pairs]
        name, ids, note = self.tasks.name.iloc[task], each.arrays.ids(puzzle), ""
        if self._group(task)[1] in each.undrawn:
            note = f"Training never draws it, as it gives away a test of {each.leaks[name]}."
        elif isinstance(each.collection, JsonTasks) and self.sampler.split.name == "train":
            is_held_out = name in each.collection.held_out
            note = "Its test is held out, so training takes its target from its demos." if is_held_out else ""
        return Puzzle(examples, each.collection.variants(ids)[0], int(ids[0]) + each.offset, note)

    def locate(self, step: int, row: int) -> Pick | None:
        """What the loader puts in a row of its `step`th batch. None for a row of padding."""
        epoch, index = divmod(step, len(self.sampler.positions))
        for draws in replace(self.sampler, one_hot=True).draws_at(epoch, self.sampler.positions[index]):
            if row < len(draws.puzzles):
                return self._pick_of(draws, row)
            row -= len(draws.puzzles)
        return None

    def pick(self, task: int, number: int, target: int | None) -> Pick:
        """An item that the loader could make of a variant, with that pair as its target if it can be one."""
        demos = self._count_demos(*self._puzzle(task, number))
        if not self.sampler.draws_pairs:
            return Pick(task, number, max(target or 0, demos))
        target = demos if target is None else target
        others = tuple(at for at in range(demos + 1) if at != target)
        return Pick(task, number, target, others[: self.sampler.max_demos])

    def item(self, pick: Pick, one_hot: bool) -> Item:
        """Ask the loader for an item, and decode the tensors that it gives."""
        each, puzzle = self._puzzle(pick.task, pick.variant)
        first = each.arrays.starts(puzzle)
        if pick.demos is None:
            test = pick.target - self._count_demos(each, puzzle)
            draws = Draws(each, puzzle, each.tests(puzzle)[0] + test)
        else:
            demos = np.full((1, self.sampler.max_demos), NO_DEMO)
            demos[0, : len(pick.demos)] = first + pick.demos
            draws = Draws(each, puzzle, first + pick.target, demos)
        batch = replace(self.sampler, one_hot=one_hot).gather([draws], 1).expand()
        if not one_hot:
            inputs, labels = (square(batch[key][0].numpy()) for key in ("inputs", "labels"))
            in_loss = labels != self.sampler.split.ignored_label
            return Item([Example("test", inputs, labels)], in_loss)
        channels = (grids[0].numpy().argmax(axis=-3) for grids in batch[:4])
        train_in, train_out, test_in, test_out = map(from_channels, channels)
        roles = ["padded" if padded else "demo" for padded in batch.demo_mask[0]]
        examples = [*map(Example, roles, train_in, train_out), Example("test", test_in, test_out)]
        return Item(examples, batch.content_mask[0].numpy())

    def _pick_of(self, draws: Draws, row: int) -> Pick:
        each, puzzle = draws.set, draws.puzzles[[row]]
        group = int(each.arrays.groups.searchsorted(puzzle[0], "right")) - 1
        at = [other is each for other in self.sampler.split.sets].index(True)
        task, number = int(self._firsts[at]) + group, int(puzzle[0] - each.arrays.groups[group])
        if draws.demos is None:
            test = int(draws.targets[row] - each.tests(puzzle)[0][0])
            return Pick(task, number, self._count_demos(each, puzzle) + test)
        [first] = each.arrays.starts(puzzle)
        demos = tuple(int(demo - first) for demo in draws.demos[row] if demo != NO_DEMO)
        return Pick(task, number, int(draws.targets[row] - first), demos)

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([0] + [len(each.arrays.groups) - 1 for each in self.sampler.split.sets])

    def _group(self, task: int) -> tuple[PuzzleSet, int]:
        at = int(self._firsts.searchsorted(task, "right")) - 1
        return self.sampler.split.sets[at], task - int(self._firsts[at])

    def _puzzle(self, task: int, number: int) -> tuple[PuzzleSet, np.ndarray]:
        each, group = self._group(task)
        return each, each.arrays.groups[[group]] + number

    @staticmethod
    def _count_demos(each: PuzzleSet, puzzle: np.ndarray) -> int:
        return sum(int(count) for _, _, [count] in each.demos(puzzle))


def _measure(arrays: Arrays, rows: np.ndarray) -> Iterator[pd.DataFrame]:
    for start in range(0, len(rows), CHUNK):
        pair = np.stack(arrays.read(rows[start : start + CHUNK]))
        columns: dict[object, np.ndarray] = {}
        for role, coloured in zip(("input", "output"), square(pair) >= BLACK, strict=True):
            columns[f"{role}_height"] = coloured.any(axis=2).sum(axis=1)
            columns[f"{role}_width"] = coloured.any(axis=1).sum(axis=1)
        for token in range(1, min(arrays.vocabulary, 32)):
            columns[token] = (pair == token).sum(axis=2, dtype=np.uint32).sum(axis=0)
        yield pd.DataFrame(columns)
