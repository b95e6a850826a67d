"""Which puzzles and pairs each position of an epoch holds, and their tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbkit.core.order import derive_key, random_below, random_bits
from nbkit.puzzles.batch import one_hot_batch, sequence_batch
from nbkit.puzzles.buffers import Buffers
from nbkit.puzzles.collection import Arrays
from nbkit.puzzles.grids import BLACK, EDGE, PAD, square
from nbkit.puzzles.split import PuzzleSet, Split
from nbkit.runtime.device import Compact

NO_DEMO = -1
_BLOCK = 256  # items read at once, which spreads the cost of each NumPy call over several batches


class Draws(NamedTuple):
    """Some items of one set: for each a puzzle, and the row of the set's arrays that is its target."""

    set: PuzzleSet
    puzzles: np.ndarray
    targets: np.ndarray
    demos: np.ndarray | None = None  # [item, slot] of rows or NO_DEMO. None is each puzzle's first demos


@dataclass
class Sampler:
    """In training a position is a global batch.

    In evaluation it is one item, and ranks take turns at them. With `test_batch_size`, a step starts at
    any item and each rank takes the next run, so a position means the same whatever the ranks and the size.
    """

    split: Split
    evaluating: bool
    one_hot: bool
    max_demos: int
    channels: int
    seed: int = 0
    repeats: int = 1
    batch_size: int = 1
    rank: int = 0
    ranks: int = 1
    pairs: str = "last"
    test_batch_size: int | None = None
    buffers: Buffers = field(default_factory=Buffers)

    @cached_property
    def lengths(self) -> list[int]:
        """The positions that each set fills."""
        if self.evaluating:
            return [len(each.targets) for each in self.split.sets]
        return [(len(each.arrays.groups) - 1) * self.repeats // self.batch_size for each in self.split.sets]

    @property
    def positions(self) -> range:
        """Those at which this rank has a batch."""
        end = sum(self.lengths)
        if not self.evaluating:
            return range(end)
        if self.test_batch_size:
            return range(0, end, self.ranks * self.test_batch_size)
        return range(self.rank, end, self.ranks)

    @property
    def rows(self) -> int:
        """Of one of this rank's batches."""
        return (self.test_batch_size or 1) if self.evaluating else self.batch_size // self.ranks

    @property
    def draws_pairs(self) -> bool:
        return self.pairs == "random" and not self.evaluating

    def __call__(self, epoch: int, positions: range) -> Iterator[Compact]:
        size = self.rows
        if self.evaluating and self.test_batch_size:
            for position in positions:
                yield self.gather(self.draws_at(epoch, position), size)
            return
        for draws in self._plan(epoch, positions):
            block = self._read(draws)
            for start in range(0, len(draws.puzzles), size):
                yield self._batch([array[start : start + size] for array in block])

    def draws_at(self, epoch: int, position: int) -> list[Draws]:
        """The items of one batch. In evaluation they may come from several sets, or fall short of `rows`."""
        if self.evaluating and self.test_batch_size:
            first = position + self.rank * self.test_batch_size
            return list(self._plan(epoch, range(first, first + self.test_batch_size)))
        return list(self._plan(epoch, range(position, position + 1)))

    def gather(self, draws: Sequence[Draws], size: int) -> Compact:
        """One batch of these items, padded to `size` rows."""
        parts = [self._read(each) for each in draws]
        missing = size - sum(len(each.puzzles) for each in draws)
        if missing:
            parts.append(self._padding(missing))
        return self._batch([np.concatenate(column) for column in zip(*parts, strict=True)])

    def draw_pairs(self, each: PuzzleSet, puzzles: np.ndarray, keys: np.ndarray) -> Draws:
        """Shuffle each puzzle's pairs by its key. The first is the target, and the next are the demos.

        Only the start of a shuffle is made, so a list of a thousand pairs costs no more than one of four.
        Saved states depend on this recipe, so it must not change.
        """
        first = each.arrays.starts(puzzles)[:, None]
        counts = each.arrays.starts(puzzles + 1)[:, None] - first
        slots = np.arange(1 + self.max_demos if self.one_hot else 1)
        # A Lehmer code: each pick counts along the pairs that earlier picks left.
        picks = random_below(keys[:, None], slots, np.maximum(counts - slots, 1))
        for slot in reversed(range(len(slots) - 1)):
            later = picks[:, slot + 1 :]
            later += later >= picks[:, slot, None]
        rows = np.where(slots < counts, first + picks, NO_DEMO)
        return Draws(each, puzzles, rows[:, 0], rows[:, 1:])

    def _plan(self, epoch: int, positions: range) -> Iterator[Draws]:
        """The items at some positions, a block at a time."""
        first = 0
        for number, (each, length) in enumerate(zip(self.split.sets, self.lengths, strict=True)):
            here = range(positions.start - first, min(positions.stop - first, length), positions.step)
            positions = positions[len(here) :]
            first += length
            if here and self.evaluating:
                yield from self._in_order(each, here)
            elif here:
                yield from self._shuffled(each, here, epoch * len(self.lengths) + number)

    def _in_order(self, each: PuzzleSet, items: range) -> Iterator[Draws]:
        for block in _blocks(items, _BLOCK):
            targets = np.asarray(each.targets[block])
            yield Draws(each, each.arrays.puzzles_of(targets), targets)

    def _shuffled(self, each: PuzzleSet, steps: range, earlier_passes: int) -> Iterator[Draws]:
        """The generator that picks the puzzles, and the order of its draws, are TOPAS's."""
        generator = np.random.Generator(np.random.Philox(self.seed + earlier_passes + 1))
        bounds = each.arrays.groups
        groups = np.concatenate([generator.permutation(len(bounds) - 1) for _ in range(self.repeats)])
        order = generator.integers(bounds[groups], bounds[groups + 1])
        own_rows = self.rank * self.rows + np.arange(self.rows)
        key = derive_key(self.seed, "pairs", earlier_passes)
        per_block = _BLOCK if self.one_hot else 4 * _BLOCK  # with no demos, an item is that much smaller
        for block in _blocks(steps, math.ceil(per_block / self.rows)):
            batch_starts = np.arange(block.start, block.stop, block.step) * self.batch_size
            items = (batch_starts[:, None] + own_rows).ravel()
            puzzles = order[items]
            if self.draws_pairs:
                yield self.draw_pairs(each, puzzles, random_bits(key, items))
            else:
                yield Draws(each, puzzles, each.arrays.starts(puzzles + 1) - 1)

    def _read(self, draws: Draws) -> list[np.ndarray]:
        """The arrays that `_batch` takes, with a row an item."""
        inputs, labels = draws.set.arrays.read(draws.targets)
        ids = draws.set.arrays.ids(draws.puzzles) + draws.set.offset
        if not self.one_hot:
            return [inputs, labels, ids]
        # Each grid is the maximum of what was read and a canvas of EDGE, which stands for no colour.
        blank = np.full(self.split.length, EDGE, np.uint8)
        demos = [blank, blank]
        padded = np.ones((len(ids), self.max_demos), bool)
        for arrays, rows in self._demo_rows(draws):
            empty = rows == NO_DEMO
            padded &= empty
            for role, read in enumerate(arrays.read(np.where(empty, 0, rows).ravel())):
                tokens = read.reshape(*rows.shape, len(blank))
                tokens[empty] = EDGE
                demos[role] = np.maximum(tokens, demos[role], out=tokens)
        tests = [np.maximum(tokens, blank, out=tokens) for tokens in (inputs, labels)]
        content_mask = square(labels) >= BLACK
        return [*map(square, demos + tests), padded, ids.astype(np.int32), content_mask]

    def _demo_rows(self, draws: Draws) -> list[tuple[Arrays, np.ndarray]]:
        """The arrays that may hold demos, each with the row for each item's slots."""
        if draws.demos is not None:
            return [(draws.set.arrays, draws.demos)]
        slots = np.arange(self.max_demos)
        return [
            (arrays, np.where(slots < counts[:, None], first[:, None] + slots, NO_DEMO))
            for arrays, first, counts in draws.set.demos(draws.puzzles)
        ]

    def _padding(self, count: int) -> list[np.ndarray]:
        """As `_read` gives, for items with the blank id and no cell in the loss."""
        if not self.one_hot:
            inputs = np.full((count, self.split.length), PAD, np.uint8)
            return [
                inputs,
                np.full_like(inputs, self.split.ignored_label, np.int32),
                np.zeros(count, np.int64),
            ]
        tests = square(np.full((count, self.split.length), EDGE, np.uint8))
        demos = tests[:, None].repeat(self.max_demos, axis=1)
        padded = np.ones((count, self.max_demos), bool)
        return [demos, demos, tests, tests, padded, np.zeros(count, np.int32), tests >= BLACK]

    def _batch(self, arrays: Sequence[np.ndarray]) -> Compact:
        if self.one_hot:
            return one_hot_batch(tuple(arrays), self.channels, self.buffers)
        return sequence_batch(*arrays)


def _blocks(positions: range, size: int) -> Iterator[slice]:
    for start in range(0, len(positions), size):
        block = positions[start : start + size]
        yield slice(block.start, block.stop, block.step)
