"""ARC tasks and their variants as a set of arrays that is never stored: rows are drawn when asked for.

Variant v of a task depends only on the task and on v. So it is the same in every run, split, rank and
build, whatever the seed, and raising `augment` only adds variants. Saved states and trained embeddings
depend on this recipe, so it must not change.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nbkit.core.order import derive_key, permute, random_below
from nbkit.puzzles.arrays import Arrays
from nbkit.puzzles.grids import BLACK, COLOURS, EDGE, SYMMETRIES, VOCABULARY, Variant, square, turn
from nbkit.puzzles.tasks import Pair, Tasks

MAX_AUGMENT = len(SYMMETRIES) * math.factorial(COLOURS - 1) - 1


class Augmentations:
    """The symmetry, colours and id of each task's variants. Variant 0 is the task as written."""

    def __init__(self, tasks: Tasks, augment: int) -> None:
        self.names, self.variants = list(tasks), augment + 1
        self.identifiers = 1 + len(tasks) * self.variants  # 0 is the blank id
        if augment > MAX_AUGMENT or self.identifiers >= 2**31:
            most = min(MAX_AUGMENT, (2**31 - 2) // len(tasks) - 1)
            raise ValueError(f"augment can be {most:,} at most for these tasks, not {augment:,}")
        self.keys = np.array([derive_key("variants", name) for name in tasks], np.uint64)
        # Test outputs are left out, so that a variant is the same with and without the answers.
        used = np.zeros((len(tasks), COLOURS), bool)
        for row, task in zip(used, tasks.values(), strict=True):
            demo_grids = [grid for pair in task.train for grid in pair]
            test_inputs = [pair.input for pair in task.test]
            for grid in demo_grids + test_inputs:
                row[grid] = True
        self._used_first = np.argsort(~used[:, 1:], axis=1, kind="stable") + 1
        ways = np.array([math.perm(COLOURS - 1, count) for count in range(COLOURS)])
        self._distinct = len(SYMMETRIES) * ways[used[:, 1:].sum(axis=1)]

    def draw(self, tasks: np.ndarray, variants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Symmetries [n] and colour maps [n, 10].

        A variant's code is a number whose digits are the symmetry, then the swaps of a shuffle that
        starts with the colours the task uses. Codes are drawn without replacement, and those that
        differ only in unused colours come after all the others.
        """
        distinct = self._distinct[tasks]
        lap, index = np.divmod(variants, distinct)
        shuffled = 1 + permute(self.keys[tasks], np.maximum(index - 1, 0), distinct - 1)
        code, symmetries = np.divmod(np.where(index, shuffled, 0) + lap * distinct, len(SYMMETRIES))
        each, old = np.arange(len(tasks)), self._used_first[tasks]
        new = old.copy()
        for place in range(COLOURS - 2):
            code, step = np.divmod(code, COLOURS - 1 - place)
            new[each, place], new[each, place + step] = new[each, place + step], new[each, place]
        colours = np.zeros((len(tasks), COLOURS), np.uint8)
        colours[each[:, None], old] = new
        return symmetries, colours

    def named(self, ids: np.ndarray) -> list[Variant]:
        variants, tasks = np.divmod(ids - 1, len(self.names))
        symmetries, colours = self.draw(tasks, variants)
        drawn = zip(tasks.tolist(), symmetries.tolist(), colours.tolist(), strict=True)
        return [Variant(self.names[task], symmetry, tuple(mapping)) for task, symmetry, mapping in drawn]


class VariantArrays(Arrays):
    """A group for each run of pairs, and a puzzle for each variant, whose id is 1 + variant * tasks + task.

    With `shift`, a variant's pairs move to random places, but for one. That one shows the model a grid at
    the top left, where test grids lie.
    """

    where, vocabulary = "the ARC tasks", VOCABULARY

    def __init__(
        self, augmentations: Augmentations, runs: Sequence[tuple[str, Sequence[Pair]]], side: int, shift: bool
    ) -> None:
        self.augmentations, self.side, self.shift, self.length = augmentations, side, shift, side * side
        self.variants, self.id_step = augmentations.variants, len(augmentations.names)
        ids = {name: number for number, name in enumerate(augmentations.names, 1)}
        self.run_ids = np.array([ids[name] for name, _ in runs], np.int64)
        self.starts = np.cumsum([0] + [len(pairs) for _, pairs in runs])
        self.groups = np.arange(len(runs) + 1) * self.variants
        grids = [grid for _, pairs in runs for pair in pairs for grid in pair]
        self._shapes = np.array([(0, 0) if grid is None else grid.shape for grid in grids]).reshape(-1, 2, 2)
        self._canvases = np.array([self._top_rows(grid) for grid in grids], object).reshape(-1, 2)

    def read(self, puzzles: np.ndarray, pairs: np.ndarray) -> Sequence[np.ndarray]:
        runs, variants = np.divmod(puzzles, self.variants)
        tasks, stored = self.run_ids[runs] - 1, self.starts[runs] + pairs
        symmetries, colours = self.augmentations.draw(tasks, variants)
        shapes = self._shapes[stored]  # row, input or output, height or width
        shapes = np.where(SYMMETRIES[symmetries, :1, None], shapes[..., ::-1], shapes)
        corners = np.zeros((len(runs), 2), np.int64)
        if self.shift:
            keys = self.augmentations.keys[tasks] + (variants << 32).astype(np.uint64)
            still = (variants == 0) | (
                pairs == random_below(keys, 0, self.starts[runs + 1] - self.starts[runs])
            )
            room = self.side + 1 - shapes.max(axis=1)
            corners = random_below(keys[:, None], 2 * pairs[:, None] + [1, 2], room) * ~still[:, None]
        translations = np.zeros((len(runs), 256), np.uint8)
        translations[:, BLACK:VOCABULARY] = colours + BLACK
        as_bytes, both = translations.view("V256").ravel().tolist(), []
        for role in range(2):
            # Translating bytes needs no array of indices, and touches only the rows that the grid has.
            painted = list(map(bytes.translate, self._canvases[stored, role], as_bytes))
            canvases = np.array(painted, f"S{self.length}").view(np.uint8).reshape(-1, self.length)
            both.append(_place(square(canvases), symmetries, shapes[:, role], corners))
        return both

    @cached_property
    def digest(self) -> str:
        digest, counts = hashlib.sha256(b"".join(self._canvases.flat)), np.append(np.diff(self.starts), 0)
        for array in (self.augmentations.keys, self.run_ids - 1, counts, self._shapes):
            digest.update(array.astype("<u8").tobytes())
        return digest.hexdigest()[:16]

    def _top_rows(self, grid: np.ndarray | None) -> bytes:
        if grid is None:
            return b""
        canvas = np.zeros((len(grid), self.side), np.uint8)
        canvas[:, : grid.shape[1]] = grid + BLACK
        return canvas.tobytes()


def _place(
    canvases: np.ndarray, symmetries: np.ndarray, shapes: np.ndarray, corners: np.ndarray
) -> np.ndarray:
    """Turn grids that lie at the top left, move them to `corners`, and mark their edges."""
    count, side, _ = canvases.shape
    length = side * side
    # With an empty canvas on either side, to move a grid is to read its cells from another offset.
    spaced = np.zeros((2 * count + 1, side, side), np.uint8)
    for symmetry in np.unique(symmetries):
        chosen = np.flatnonzero(symmetries == symmetry)
        spaced[2 * chosen + 1] = turn(canvases[chosen], symmetry)
    moves = corners - SYMMETRIES[symmetries, 1:] * (side - np.maximum(shapes, 1))  # 0 is an absent answer
    offsets = (2 * np.arange(count) + 1) * length - moves[:, 0] * side - moves[:, 1]
    tokens = sliding_window_view(spaced.reshape(-1), length)[offsets]

    ends, cells = corners + shapes, np.arange(side)
    for axis, view in enumerate([square(tokens), square(tokens).swapaxes(1, 2)]):
        marked = np.flatnonzero(ends[:, axis] < side)
        along = (cells >= corners[marked, 1 - axis, None]) & (cells < ends[marked, 1 - axis, None])
        view[marked, ends[marked, axis]] = along * np.uint8(EDGE)
    return tokens
