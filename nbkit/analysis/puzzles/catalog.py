"""A split as people look at it: tasks, their variants and pairs, and the item that a model gets of each."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.puzzles.grids import BLACK, COLOURS, Variant, from_channels, square
from nbkit.puzzles.loader import NO_PAIR, Draws, Sampler
from nbkit.puzzles.split import JsonTasks, PuzzleSet

CHANGES = ("same", "larger", "smaller", "mixed")
_MOST_BOARDS = 20_000


class Puzzle(NamedTuple):
    """One variant of a task."""

    pairs: np.ndarray  # canvases of tokens, [pair, input or output]: the demos, then the tests
    demos: int
    at_random: bool  # whether the loader draws any pair for any role
    variant: Variant | None  # None if the arrays do not say how it was made
    id: int
    note: str  # why training's pairs may not be those of the task's file


class Pick(NamedTuple):
    """What a row of a batch is made of."""

    task: int
    variant: int
    target: int
    demos: list[int]  # the pair in each slot, or NO_PAIR


class Catalog:
    """Tasks are numbered in the order of the split's sets and their groups."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.sets, self.kind = sampler, sampler.split.sets, sampler.split.kind
        self._firsts = np.cumsum([0] + [len(each.arrays.groups) - 1 for each in self.sets])
        # The same draws in either form.
        self._grids, self._sequences = (
            replace(sampler, one_hot=one_hot, chosen_pairs=sampler.pairs) for one_hot in (True, False)
        )

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """A row for each pair of each task's first variant: its sizes, and how many cells have each token."""
        frames = []
        for first, each in zip(self._firsts, self.sets, strict=False):
            # Boards of one size have nothing to filter by, and a set may hold millions.
            puzzles = each.arrays.groups[:-1][: None if self.kind == "arc" else _MOST_BOARDS]
            for groups, are_demos, canvases in each.walk(puzzles):
                columns: dict[object, np.ndarray] = {"task": first + groups, "demo": are_demos}
                for role, coloured in zip(("input", "output"), canvases.swapaxes(0, 1) >= BLACK, strict=True):
                    columns[f"{role}_height"] = coloured.any(axis=2).sum(axis=1)
                    columns[f"{role}_width"] = coloured.any(axis=1).sum(axis=1)
                for token in range(1, min(each.arrays.vocabulary, 32)):
                    columns[token] = (canvases == token).sum(axis=(1, 2, 3), dtype=np.int32)
                frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """A row a task: its name and, for ARC, its longest side, colours, demos and change of shape."""
        if self.kind != "arc":
            return pd.DataFrame({"name": [f"{self.kind} {number}" for number in range(self._firsts[-1])]})
        pairs = self.pairs
        area = pairs.output_height * pairs.output_width
        reshaped = (pairs.input_height != pairs.output_height) | (pairs.input_width != pairs.output_width)
        growth = area - pairs.input_height * pairs.input_width
        kinds = np.select([~reshaped, growth > 0, growth < 0], CHANGES[:3], "mixed")
        by_task, changes = pairs.groupby("task"), pd.Series(kinds).where(area > 0).groupby(pairs.task)
        return pd.DataFrame(
            {
                "name": [
                    first.task for each in self.sets for first in each.variants(each.arrays.groups[:-1])
                ],
                "side": by_task[list(pairs.filter(regex="height|width"))].max().max(axis=1),
                "colours": (by_task[list(range(BLACK, BLACK + COLOURS))].sum() > 0).sum(axis=1),
                "demos": by_task.demo.sum(),
                "change": changes.first().where(changes.nunique() == 1, "mixed"),
            }
        )

    def count_variants(self, task: int) -> int:
        each, group, _ = self._find(task)
        return int(each.arrays.groups[group + 1] - each.arrays.groups[group])

    def first_pair(self, task: int) -> np.ndarray:
        each, _, puzzle = self._find(task)
        return square(np.concatenate(each.read(puzzle, np.zeros(1, int))))

    def puzzle(self, task: int, variant: int) -> Puzzle:
        each, group, puzzle = self._find(task, variant)
        pairs = np.concatenate([canvases for _, _, canvases in each.walk(puzzle)])
        name, ids, note = self.tasks.name.iloc[task], each.arrays.ids(puzzle), ""
        held_out = each.collection.held_out if isinstance(each.collection, JsonTasks) else ()
        if group in each.undrawn:
            note = f"Training never draws it, as it gives away a test of {each.leaks[name]}."
        elif name in held_out and self.sampler.split.name == "train":
            note = "Its test is held out, so training takes its target from its demos."
        demos, [named] = each.count(puzzle)[0].item(), each.collection.variants(ids)
        return Puzzle(pairs, demos, self.sampler.draws_pairs, named, ids.item() + each.offset, note)

    def locate(self, step: int, row: int) -> Pick | None:
        """What the loader puts in a row of its `step`th batch. None for a row of padding."""
        epoch, index = divmod(step, len(self.sampler.positions))
        [block] = self._grids.plan(epoch, self.sampler.positions[index : index + 1])
        draws, at = [(draws, at) for draws in block for at in range(len(draws.puzzles))][row]
        each, puzzle, target, demos = draws.set, draws.puzzles[at], draws.targets[at], draws.demos[at]
        group = each.arrays.groups.searchsorted(puzzle, "right") - 1
        task, variant = self._firsts[self.sets.index(each)] + group, puzzle - each.arrays.groups[group]
        return None if target == NO_PAIR else Pick(int(task), int(variant), int(target), demos.tolist())

    def pick(self, task: int, variant: int, target: int | None) -> Pick:
        """An item that the loader could make of a variant, with that pair as its target if it can be one."""
        each, _, puzzle = self._find(task, variant)
        first_test, slots = each.count(puzzle)[0].item(), self.sampler.max_demos
        if target is None or (target < first_test and not self.sampler.draws_pairs):
            target = first_test
        demos = [at for at in range(first_test + (target < first_test)) if at != target]
        return Pick(task, variant, target, (demos + [NO_PAIR] * slots)[:slots])

    def fed(self, pick: Pick, one_hot: bool) -> tuple[np.ndarray, np.ndarray]:
        """Ask the loader for an item. Returns its slots and its target as tokens again, and its loss mask."""
        each, _, puzzle = self._find(pick.task, pick.variant)
        sampler = self._grids if one_hot else self._sequences
        draws = Draws(each, puzzle, np.array([pick.target]), np.array([pick.demos], int))
        batch = sampler.compact(sampler.read([draws])).expand()
        if not one_hot:
            pairs = square(np.stack([batch["inputs"], batch["labels"]], axis=1))
            return pairs, pairs[0, 1] != sampler.split.ignored_label
        inputs, outputs = (
            np.vstack([batch.train_in[0], batch.test_in]),
            np.vstack([batch.train_out[0], batch.test_out]),
        )
        return from_channels(np.stack([inputs, outputs], axis=1).argmax(axis=2)), batch.content_mask[
            0
        ].numpy()

    def _find(self, task: int, variant: int = 0) -> tuple[PuzzleSet, int, np.ndarray]:
        """A task's set and group, and the puzzle that is this variant of it."""
        at = int(self._firsts.searchsorted(task, "right")) - 1
        group = task - int(self._firsts[at])
        return self.sets[at], group, self.sets[at].arrays.groups[[group]] + variant
