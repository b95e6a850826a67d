"""The puzzle loader, and its sampler: which puzzles and pairs each position holds, and their tokens."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple, Self, SupportsIndex

import numpy as np

from nbkit.core.errors import DataError, check_choice, check_int, counted, some
from nbkit.core.files import StrPath
from nbkit.core.order import derive_key, random_below, random_bits
from nbkit.puzzles.batch import PAD_CLASS, Buffers, one_hot, sequences
from nbkit.puzzles.grids import BLACK, EDGE, PAD, Variant, square
from nbkit.puzzles.split import (
    ArrayFolder,
    Arrays,
    JsonTasks,
    PuzzlePaths,
    PuzzleSet,
    Split,
    first_rows,
    holds_tests,
    listed,
    open_collections,
)
from nbkit.runtime.device import Compact, Device
from nbkit.runtime.loader import Loader, Settings, Stream

NO_DEMO = -1
_BLOCK = 256  # items read at once, which spreads the cost of each NumPy call over several batches
_LONG_LIST = 16  # pairs; an ARC task has fewer, and a generator such as RE-ARC makes hundreds
_DIGEST, _UNDRAWN = "the data's digest", "the groups left out"

Rank = int | Literal["auto"] | None


class PuzzleDataset(Loader["Sampler"]):
    """Batches of ARC, Sudoku or maze puzzles, from folders of arrays or from ARC JSON.

        train = PuzzleDataset("arc", augment=1000)  # arc/ holds training/ and evaluation/
        for batch in PuzzleDataset("arc", "test", augment=1000):
            guesses = model(batch.train_in, batch.train_out, batch.test_in)

    In training, each loop shuffles the tasks `epochs_per_iter` times, picks one variant of each, and cuts the
    result into whole batches. A test split gives every test of every variant once, in order. Rows past its
    last test are padding, with id 0 and no cell in the loss.

    A loaded state supplies `seed`, `pairs` and `test_set_mode` if you did not.

    Args:
        dataset_paths: A path or several: folders of arrays as TOPAS, TRM and HRM build them, or ARC JSON.
            What `load_tasks` returns can stand for a path.
        split: The split to read, such as "train" or "test".
        seed: Decides the order of the tasks, and the variant and pairs picked of each. By default, 42.
        global_batch_size: The puzzles in a batch, over all ranks together.
        epochs_per_iter: How many times one loop goes through the tasks.
        rank: This process's rank. With "auto", training follows the process group, and each process
            evaluates the whole split. None follows the process group in evaluation too.
        num_replicas: The number of ranks, likewise.
        max_demos: The demo slots of a "v3" batch. Further demos are dropped, and spare slots are padding.
        img_size: The side of the canvas that grids lie on.
        num_colors: The channels of a one-hot grid: ten colours, then padding. Any more stay empty.
        test_set_mode: True gives any split's tests in order, in batches of one with no padding, and ranks
            take turns. False samples even a test split as for training.
        output_mode: "v3" gives a `PuzzleBatch` of one-hot grids. "sequence" gives a dict of int64 `inputs`,
            `labels` and `puzzle_id`, for the target pair alone.
        pairs: In training, "last" makes a puzzle's last pair the target and its first `max_demos` the demos.
            "random" draws the target anew each time, and the demos from the other pairs. It is the default
            for sequences and for lists of pairs, except on TOPAS's arrays.
        test_batch_size: A rank's rows in evaluation, in place of its share of `global_batch_size`.
        augment: How many variants to add to each JSON task. They are drawn as needed.
        shift: Whether the added variants are moved about the canvas.
        held_out: JSON tasks that give their demos to the train split and their tests to the test split.
        drop_leaks: By default, a training task that gives away a held-out test keeps its ids and is never
            drawn. True removes it before ids are given, so both splits need that. False trains on it.
        demos: Where a test split's demos are: in the train split under the same id ("train"), in the
            puzzle itself ("own"), or the first where possible ("auto").
        prefetch: How many batches a background thread makes ahead. With 0 there is no thread.
        device: Where the batches are delivered. It is sent uint8 tokens, and widens them itself.
    """

    KIND, NEWEST_FORMAT = "puzzle", 1
    DEFAULTS: ClassVar[Settings] = {"seed": 42}
    PAD_CLASS = PAD_CLASS

    def __init__(
        self,
        dataset_paths: PuzzlePaths,
        split: str = "train",
        seed: int | None = None,
        global_batch_size: int = 64,
        epochs_per_iter: int = 1,
        rank: Rank = "auto",
        num_replicas: Rank = "auto",
        max_demos: int = 3,
        img_size: int = 30,
        num_colors: int = 11,
        test_set_mode: bool | None = None,
        output_mode: str = "v3",
        *,
        pairs: str | None = None,
        test_batch_size: int | None = None,
        augment: int = 0,
        shift: bool = True,
        held_out: PuzzlePaths = (),
        drop_leaks: bool | None = None,
        demos: str = "auto",
        prefetch: int = 0,
        device: Device = "cpu",
    ) -> None:
        self.dataset_paths, self.held_out, self.split = listed(dataset_paths), listed(held_out), split
        self.global_batch_size = check_int("global_batch_size", global_batch_size)
        self.epochs_per_iter = check_int("epochs_per_iter", epochs_per_iter)
        self.max_demos = check_int("max_demos", max_demos, least=0)
        self.img_size, self.num_colors = check_int("img_size", img_size), check_int("num_colors", num_colors)
        self.output_mode = check_choice("output_mode", output_mode, ("v3", "sequence"))
        self.augment = check_int("augment", augment, least=0)
        self.test_batch_size = test_batch_size
        check_choice("demos", demos, ("auto", "train", "own"))
        self._one_at_a_time = bool(test_set_mode) and test_batch_size is None
        if test_batch_size is not None:
            check_int("test_batch_size", test_batch_size)
            if not test_set_mode and not holds_tests(split):
                raise ValueError(
                    f'test_batch_size is for evaluation. Pass split="test", or test_set_mode=True to '
                    f"evaluate the {split} split. To train, use global_batch_size."
                )
            test_set_mode = True
        evaluating = holds_tests(split) if test_set_mode is None else test_set_mode
        if evaluating and rank == num_replicas == "auto":
            rank, num_replicas = 0, 1

        paths = self.dataset_paths
        collections = open_collections(paths, self.held_out, augment, img_size, shift, drop_leaks)
        self._split = Split(collections, split, demos, drop_leaks)
        self.metadata = self._split.metadata
        if output_mode == "v3":
            self._check_one_hot()
        super().__init__(
            {"seed": seed, "pairs": pairs, "test_set_mode": test_set_mode},
            rank=None if rank == "auto" else rank,
            world_size=None if num_replicas == "auto" else num_replicas,
            prefetch=prefetch,
            device=device,
        )
        self.num_replicas = self.world_size

    @property
    def sampler(self) -> "Sampler":
        """What makes the batches. Through it and its `split`, the widgets see what the loader does."""
        return self._stream

    # As they turned out, once a loaded state and the data have had their say.
    seed = property(lambda self: self._stream.seed)
    pairs = property(lambda self: self._stream.pairs)
    test_set_mode = property(lambda self: self._stream.evaluating)
    local_batch_size = property(lambda self: self._stream.rows)

    def __len__(self) -> int:
        """The batches that one loop gives this rank."""
        return len(self._stream.positions)

    def variant(self, identifier: SupportsIndex) -> Variant:
        """The task, symmetry and colours behind `identifier`, a batch's `task_id` or `puzzle_id`."""
        return self._split.variants(np.array([operator.index(identifier)]))[0]

    def _open(self, settings: Settings) -> "Sampler":
        split, pairs, mode = self._split, settings["pairs"], settings["test_set_mode"]
        share = self.test_batch_size or math.ceil(self.global_batch_size / self.world_size)
        sampler = Sampler(
            split,
            evaluating=holds_tests(split.name) if mode is None else bool(mode),
            one_hot=self.output_mode == "v3",
            max_demos=self.max_demos,
            channels=self.num_colors,
            seed=check_int("seed", settings["seed"], least=0),
            repeats=self.epochs_per_iter,
            batch_size=self.global_batch_size,
            rank=self.rank,
            ranks=self.world_size,
            pairs=default_pairs(split, self.output_mode) if pairs is None else pairs,
            test_batch_size=None if self._one_at_a_time else share,
        )
        sampler.check()
        return sampler

    def _saved_settings(self, state: Mapping[str, Any]) -> Settings:
        saved = state["fingerprint"]
        if saved.get("split") != self.split:
            return {}
        if saved.get("test_set_mode"):
            return {"test_set_mode": True}
        return {"test_set_mode": False, "seed": saved.get("seed"), "pairs": saved.get("pairs", "last")}

    def _check_one_hot(self) -> None:
        split, place = self._split, self._split.collections[0].where
        if split.kind != "arc":
            kind = "not ARC" if split.kind == "other" else split.kind
            problem = f"this holds {kind} puzzles, which one-hot ARC grids cannot show."
            raise DataError(f'{problem} Use output_mode="sequence".', place=place)
        if split.length != self.img_size**2:
            problem = f"this has {split.length} cells a grid, which img_size={self.img_size} does not fit."
            raise DataError(f"{problem} Pass img_size={math.isqrt(split.length)}.", place=place)
        if not PAD_CLASS < self.num_colors <= 256:
            raise ValueError(f"num_colors must be 11 (ten colours and padding) to 256, not {self.num_colors}")


def create_dataloader(
    data_dir: StrPath,
    split: str = "train",
    batch_size: int = 64,
    seed: int | None = None,
    max_demos: int = 3,
    test_mode: bool = False,
    **options: Any,
) -> PuzzleDataset:
    """A `PuzzleDataset` over one path, under the names that TOPAS's training script uses.

        loader = create_dataloader("arrays", batch_size=32)

    Args:
        data_dir: A folder of arrays, or ARC JSON.
        split: The split to read, such as "train" or "test".
        batch_size: The puzzles in a batch, over all ranks together.
        seed: Decides what is drawn. It defaults to 42.
        max_demos: The demo slots of a batch.
        test_mode: Give every test pair once, in order, as a batch of one.
        **options: Any other argument of `PuzzleDataset`.
    """
    options.setdefault("test_set_mode", test_mode or None)
    return PuzzleDataset([data_dir], split, seed, batch_size, max_demos=max_demos, **options)


def default_pairs(split: Split, output_mode: str) -> str:
    """With "last", a sequence model would see one pair of each task, and any model few of a long list's."""

    def is_list(each: PuzzleSet) -> bool:
        tasks = each.collection.tasks.values() if isinstance(each.collection, JsonTasks) else ()
        return any(not task.test for task in tasks) or first_rows(each.arrays)[1].max() >= _LONG_LIST

    sets = [] if holds_tests(split.name) else [each for each in split.sets if not each.arrays.per_example]
    return "random" if any(output_mode == "sequence" or is_list(each) for each in sets) else "last"


class Draws(NamedTuple):
    """Some items of one set: for each a puzzle, and the row of the set's arrays that is its target."""

    set: PuzzleSet
    puzzles: np.ndarray
    targets: np.ndarray
    demos: np.ndarray | None = None  # [item, slot] of rows or NO_DEMO. None is each puzzle's first demos


@dataclass
class Sampler(Stream):
    """In training a position is a global batch.

    In evaluation it is one item, and ranks take turns at them. With `test_batch_size`, a step starts at
    any item and each rank takes the next run, so a position means the same whatever the ranks and the size.
    """

    split: Split
    evaluating: bool
    one_hot: bool
    max_demos: int
    channels: int
    seed: int
    repeats: int
    batch_size: int
    rank: int
    ranks: int
    pairs: str
    test_batch_size: int | None
    buffers: Buffers = field(default_factory=Buffers)

    def __post_init__(self) -> None:
        check_choice("pairs", self.pairs, ("last", "random"))
        self.settings = {"seed": self.seed, "pairs": self.pairs, "test_set_mode": self.evaluating}
        self.turn = self.positions.start, self.positions.step

    @cached_property
    def lengths(self) -> list[int]:
        """The positions that each set fills."""
        if self.evaluating:
            return [len(each.targets) for each in self.split.sets]
        return [len(each.drawn) * self.repeats // self.batch_size for each in self.split.sets]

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

    def check(self) -> None:
        """Refuse to train on tests, or with no whole batch."""
        if self.evaluating:
            return
        if self.draws_pairs and holds_tests(self.split.name):
            raise ValueError(
                f'pairs="random" would train on the tests of the {self.split.name} split. Use split="train", '
                "which has the demos of held-out tasks."
            )
        if self.batch_size % self.ranks:
            raise ValueError(f"global_batch_size {self.batch_size} does not divide over {self.ranks} ranks")
        if not all(self.lengths):
            fewest = min(self.split.sets, key=lambda each: len(each.drawn))
            raise DataError(
                f"{counted(len(fewest.drawn), 'task')} cannot fill a batch of {self.batch_size:,}. "
                f"Pass epochs_per_iter={self.least_repeats} or more, or a smaller global_batch_size.",
                place=fewest.arrays.where,
            )

    @property
    def least_repeats(self) -> int:
        """With which every set fills a batch."""
        return max(math.ceil(self.batch_size / len(each.drawn)) for each in self.split.sets)

    def length(self, epoch: int) -> int:
        return sum(self.lengths)

    def fingerprint(self) -> dict[str, Any]:
        sets = self.split.sets
        json = [each for each in self.split.collections if isinstance(each, JsonTasks)]
        augment = sum(each.augmentations.variants - 1 for each in json)
        found: dict[str, Any] = {
            "split": self.split.name,
            "test_set_mode": self.evaluating,
            "output_mode": "v3" if self.one_hot else "sequence",
            "augment": augment,
            "shift": bool(augment and json[0].shift),
            "seq_len": self.split.length,
            _DIGEST: [[arrays.digest for arrays in (each.arrays, *each.demo_arrays)] for each in sets],
        }
        if self.one_hot:
            found |= {"max_demos": self.max_demos, "num_colors": self.channels}
        if not self.evaluating:
            found |= {"seed": self.seed, "pairs": self.pairs}
            found |= {"global_batch_size": self.batch_size, "epochs_per_iter": self.repeats}
            if any(each.undrawn for each in sets):
                found[_UNDRAWN] = [each.undrawn for each in sets]
        return found

    def resumed(self, state: Mapping[str, Any]) -> Self:
        saved, now = dict(state["fingerprint"]), self.fingerprint()
        if not saved.get("test_set_mode"):
            saved.setdefault("pairs", "last")  # which early states leave unsaid
        is_other_data = any(saved.get(key) != now.get(key) for key in (_DIGEST, _UNDRAWN))
        if is_other_data and saved.get("split") == now["split"]:
            advice = ["Give the data that it had then, or start without the state."]
            if self.split.leaks:
                leaks = some(self.split.leaks)
                advice.append(f"If that run trained on the leaks in {leaks}, pass drop_leaks=False.")
                advice.append("If it had drop_leaks=True, pass that.")
            if any(isinstance(each, JsonTasks) and each.held_out for each in self.split.collections):
                advice.append("If it trained on files such as those in val/, list them in dataset_paths.")
            raise DataError(f"This state was saved with other data, by its digest. {' '.join(advice)}")
        return super().resumed({"fingerprint": saved})

    def close(self) -> None:
        self.buffers.spare.clear()
        for each in self.split.collections:
            if isinstance(each, ArrayFolder):
                each.close()

    def batches(self, epoch: int, positions: range) -> Iterator[Compact]:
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

    def _draw_pairs(self, each: PuzzleSet, puzzles: np.ndarray, keys: np.ndarray) -> Draws:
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
                for block in _blocks(here, _BLOCK):
                    targets = np.asarray(each.targets[block.start : block.stop : block.step])
                    yield Draws(each, each.arrays.puzzles_of(targets), targets)
            elif here:
                yield from self._shuffled(each, here, epoch * len(self.lengths) + number)

    def _shuffled(self, each: PuzzleSet, steps: range, earlier_passes: int) -> Iterator[Draws]:
        """The generator that picks the puzzles, and the order of its draws, are TOPAS's."""
        generator = np.random.Generator(np.random.Philox(self.seed + earlier_passes + 1))
        bounds = each.arrays.groups
        groups = np.concatenate([generator.permutation(each.drawn) for _ in range(self.repeats)])
        order = generator.integers(bounds[groups], bounds[groups + 1])
        own_rows = self.rank * self.rows + np.arange(self.rows)
        key = derive_key(self.seed, "pairs", earlier_passes)
        per_block = _BLOCK if self.one_hot else 4 * _BLOCK  # with no demos, an item is that much smaller
        for block in _blocks(steps, math.ceil(per_block / self.rows)):
            batch_starts = np.arange(block.start, block.stop, block.step) * self.batch_size
            items = (batch_starts[:, None] + own_rows).ravel()
            puzzles = order[items]
            if self.draws_pairs:
                yield self._draw_pairs(each, puzzles, random_bits(key, items))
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
            labels = np.full_like(inputs, self.split.ignored_label, np.int32)
            return [inputs, labels, np.zeros(count, np.int64)]
        tests = square(np.full((count, self.split.length), EDGE, np.uint8))
        demos = tests[:, None].repeat(self.max_demos, axis=1)
        padded = np.ones((count, self.max_demos), bool)
        return [demos, demos, tests, tests, padded, np.zeros(count, np.int32), tests >= BLACK]

    def _batch(self, arrays: Sequence[np.ndarray]) -> Compact:
        widen = partial(one_hot, self.channels, self.buffers) if self.one_hot else sequences
        return Compact(tuple(arrays), None, widen)


def _blocks(positions: range, size: int) -> Iterator[range]:
    return (positions[start : start + size] for start in range(0, len(positions), size))
