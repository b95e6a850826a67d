"""Which puzzles each position of an epoch holds, and their tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nbkit.device import Compact
from nbkit.puzzles.batch import one_hot_batch, sequence_batch
from nbkit.puzzles.buffers import Buffers
from nbkit.puzzles.grids import BLACK, EDGE, square
from nbkit.puzzles.store import PuzzleSet, Store

_BLOCK = 256  # items read at once, which spreads the cost of each NumPy call over several batches


@dataclass
class Sampler:
    """In training a position is a global batch. In evaluation it is one item, and ranks take turns."""

    store: Store
    evaluating: bool
    one_hot: bool
    max_demos: int
    channels: int
    seed: int = 0
    repeats: int = 1
    batch_size: int = 1
    rank: int = 0
    ranks: int = 1
    buffers: Buffers = field(default_factory=Buffers)

    @cached_property
    def lengths(self) -> list[int]:
        """The positions that each set fills."""
        if self.evaluating:
            return [len(each.targets) for each in self.store.sets]
        return [(len(each.table.groups) - 1) * self.repeats // self.batch_size for each in self.store.sets]

    def __call__(self, epoch: int, positions: range) -> Iterator[Compact]:
        for block in self.plan(epoch, positions):
            yield from self.gather(*block)

    def plan(self, epoch: int, positions: range) -> Iterator[tuple[PuzzleSet, np.ndarray, np.ndarray, int]]:
        """The arguments of `gather`, for a block of positions at a time."""
        first = 0
        for number, (each, length) in enumerate(zip(self.store.sets, self.lengths, strict=True)):
            here = range(positions.start - first, min(positions.stop - first, length), positions.step)
            positions, first = positions[len(here) :], first + length
            if not here:
                continue
            order = None if self.evaluating else self._shuffle(each, epoch * len(self.lengths) + number)
            per_block = _BLOCK if order is None else -(-_BLOCK // order.shape[1])
            for start in range(0, len(here), per_block):
                steps = here[start : start + per_block]
                if order is None:
                    rows = np.asarray(each.targets[steps.start : steps.stop : steps.step])
                    puzzles = each.table.puzzles_of(rows)
                else:
                    puzzles = order[steps.start : steps.stop : steps.step].ravel()
                    rows = each.table.starts(puzzles + 1) - 1
                yield each, puzzles, rows, len(rows) // len(steps)

    def gather(self, each: PuzzleSet, puzzles: np.ndarray, rows: np.ndarray, size: int) -> Iterator[Compact]:
        """Batches of `size` items, each a puzzle with the row that is its test pair."""
        inputs, labels = each.table.read(rows)
        ids = each.table.ids(puzzles) + each.offset
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        if not self.one_hot:
            return (sequence_batch(inputs[part], labels[part], ids[part]) for part in parts)
        # Each grid is the maximum of what was read and a canvas of EDGE, which stands for no colour.
        blank = np.full(self.store.length, EDGE, np.uint8)
        demos, slots = [blank, blank], np.arange(self.max_demos)
        padded = np.ones((len(rows), self.max_demos), bool)
        for table, first, counts in each.demos(puzzles):
            filled = slots < counts[:, None]
            padded &= ~filled
            for role, read in enumerate(table.read((first[:, None] + slots * filled).ravel())):
                tokens = read.reshape(*filled.shape, len(blank))
                tokens[~filled] = EDGE
                demos[role] = np.maximum(tokens, demos[role], out=tokens)
        tests = [np.maximum(tokens, blank, out=tokens) for tokens in (inputs, labels)]
        whole = [*map(square, demos + tests), padded, ids.astype(np.int32), square(labels) >= BLACK]
        return (
            one_hot_batch(tuple(array[part] for array in whole), self.channels, self.buffers)
            for part in parts
        )

    def _shuffle(self, each: PuzzleSet, earlier_passes: int) -> np.ndarray:
        """This rank's puzzles, a row a batch. The generator and the order of its draws are TOPAS's."""
        generator = np.random.Generator(np.random.Philox(self.seed + earlier_passes + 1))
        bounds = each.table.groups
        groups = np.concatenate([generator.permutation(len(bounds) - 1) for _ in range(self.repeats)])
        puzzles = generator.integers(bounds[groups], bounds[groups + 1])
        whole = len(puzzles) - len(puzzles) % self.batch_size
        return puzzles[:whole].reshape(-1, self.ranks, self.batch_size // self.ranks)[:, self.rank]
