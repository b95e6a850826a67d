"""The puzzle loader: which puzzles and pairs each position holds, their tokens, and then the tensors."""

import contextlib
import math
import mmap
import operator
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, ClassVar, Literal, NamedTuple, Self, SupportsIndex

import numpy as np
import torch

from nbkit.core.errors import DataError, check_choice, check_int, counted
from nbkit.core.files import StrPath
from nbkit.core.order import derive_key, random_below, random_bits
from nbkit.puzzles.arrays import ArrayFolder
from nbkit.puzzles.grids import BLACK, COLOURS, EDGE, PAD, Variant, square
from nbkit.puzzles.split import (
    JsonTasks,
    PuzzlePaths,
    PuzzleSet,
    Split,
    holds_tests,
    listed,
    open_collections,
)
from nbkit.runtime.device import Compact, Device
from nbkit.runtime.loader import Loader, Settings, Stream

PAD_CLASS, NO_PAIR = COLOURS, -1
_BLOCK = 1024  # pairs read at once, which spreads the cost of each NumPy call over several batches
_LONG_LIST = 16  # pairs; an ARC task has fewer, and a generator such as RE-ARC makes hundreds

Rank = int | Literal["auto"] | None


class PuzzleBatch(NamedTuple):
    """One-hot float32 grids. Channels 0 to 9 are the colours, and 10 is padding and edge markers."""

    train_in: torch.Tensor  # [B, max_demos, num_colors, img_size, img_size]
    train_out: torch.Tensor
    test_in: torch.Tensor  # [B, num_colors, img_size, img_size]
    test_out: torch.Tensor
    demo_mask: torch.Tensor  # bool [B, max_demos]: true where a slot is padding
    task_id: torch.Tensor  # int32 [B]
    content_mask: torch.Tensor  # bool [B, img_size, img_size]: the cells of the test output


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
        leaks_as_in: "0.1" or "0.2" trains on what that release did, answers included. It is for going on
            from a state whose error asks for it, and both splits need it.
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
        leaks_as_in: str | None = None,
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
        if leaks_as_in is not None:
            check_choice("leaks_as_in", leaks_as_in, ("0.1", "0.2"))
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
        how = (augment, img_size, shift, bool(drop_leaks), leaks_as_in)
        collections = open_collections(self.dataset_paths, self.held_out, *how)
        self._split = Split(collections, split, demos, False if leaks_as_in else drop_leaks)
        self.metadata = self._split.metadata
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
        share = self.test_batch_size or math.ceil(self.global_batch_size / self.world_size)
        sampler = Sampler(
            self._split,
            test_set_mode=settings["test_set_mode"],
            chosen_pairs=settings["pairs"],
            seed=check_int("seed", settings["seed"], least=0),
            one_hot=self.output_mode == "v3",
            max_demos=self.max_demos,
            channels=self.num_colors,
            repeats=self.epochs_per_iter,
            batch_size=self.global_batch_size,
            test_batch_size=None if self._one_at_a_time else share,
            rank=self.rank,
            ranks=self.world_size,
        )
        self._check(sampler)
        return sampler

    def _check(self, sampler: "Sampler") -> None:
        split, place = self._split, self._split.collections[0].where
        if sampler.one_hot and split.kind != "arc":
            kind = "not ARC" if split.kind == "other" else split.kind
            problem = f"this holds {kind} puzzles, which one-hot ARC grids cannot show."
            raise DataError(f'{problem} Use output_mode="sequence".', place=place)
        if sampler.one_hot and split.length != self.img_size**2:
            problem = f"this has {split.length} cells a grid, which img_size={self.img_size} does not fit."
            raise DataError(f"{problem} Pass img_size={math.isqrt(split.length)}.", place=place)
        if sampler.one_hot and not PAD_CLASS < self.num_colors <= 256:
            raise ValueError(f"num_colors must be 11 (ten colours and padding) to 256, not {self.num_colors}")
        sampler.check()

    def _saved_settings(self, state: Mapping[str, Any]) -> Settings:
        saved = state["fingerprint"]
        if saved.get("split") != self.split:
            return {}
        if any(saved.get(key) != digest for key, digest in self._split.digests().items()):
            raise DataError(
                "This state was saved with other data, by its digest. If that run trained on a leak, pass "
                'drop_leaks=False or, if that is not enough, leaks_as_in="0.1" or "0.2": the release that '
                "began it. Otherwise give the data and drop_leaks that it had, or start without the state."
            )
        if saved.get("test_set_mode"):
            return {"test_set_mode": True}
        return {"test_set_mode": False, "seed": saved.get("seed"), "pairs": saved.get("pairs", "last")}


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


class Draws(NamedTuple):
    """Some items of one set: for each a puzzle, and which of its pairs are the target and the demos."""

    set: PuzzleSet
    puzzles: np.ndarray
    targets: np.ndarray  # NO_PAIR for a row of padding, which has the id 0 and no cell in the loss
    demos: np.ndarray  # [item, slot], with NO_PAIR for a slot of padding


class Buffers:
    """The CPU's memory for one-hot grids, taken back once nothing refers to it.

    A batch is tens of megabytes. malloc gives blocks that large back to the system, and faulting them in
    again costs up to as much as filling them.
    """

    def __init__(self) -> None:
        self.spare: deque[mmap.mmap] = deque(maxlen=2)  # a steady loop frees one for each that it takes

    def floats(self, count: int) -> torch.Tensor:
        """Uninitialised float32s. Their memory is not reused while any view of them lives."""
        try:
            block = self.spare.pop()
        except IndexError:
            block = None
        if block is None or len(block) < 4 * count:
            # Private, or a forked worker would write into its parent's.
            block = mmap.mmap(-1, 4 * count, *([] if sys.platform == "win32" else [mmap.MAP_PRIVATE]))
            with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
                block.madvise(mmap.MADV_HUGEPAGE)
        array = np.frombuffer(block, np.float32, count)
        weakref.finalize(array, self.spare.append, block).atexit = False
        return torch.from_numpy(array)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()


@dataclass
class Sampler(Stream):
    """In training a position is a global batch.

    In evaluation it is one test, and ranks take turns at them. With `test_batch_size`, a step starts at
    any test and each rank takes the next few, so a position means the same whatever the ranks and the size.
    """

    split: Split
    test_set_mode: bool | None  # here and below, None leaves it to the data
    chosen_pairs: str | None
    seed: int
    one_hot: bool
    max_demos: int
    channels: int
    repeats: int
    batch_size: int
    test_batch_size: int | None
    rank: int
    ranks: int
    buffers: Buffers = field(default_factory=Buffers)

    def __post_init__(self) -> None:
        sets, mode = self.split.sets, self.test_set_mode
        self.evaluating = holds_tests(self.split.name) if mode is None else bool(mode)
        pairs = self._default_pairs() if self.chosen_pairs is None else self.chosen_pairs
        self.pairs = check_choice("pairs", pairs, ("last", "random"))
        self.draws_pairs = pairs == "random" and not self.evaluating
        self.settings = {"seed": self.seed, "pairs": pairs, "test_set_mode": self.evaluating}
        self._slots = np.arange(self.max_demos if self.one_hot else 0)
        # The positions that each set fills, those at which this rank has a batch, and that batch's rows.
        if self.evaluating:
            self.lengths, self.rows = [each.test_count for each in sets], self.test_batch_size or 1
            first = 0 if self.test_batch_size else self.rank
            self.positions = range(first, sum(self.lengths), self.ranks * self.rows)
        else:
            self.lengths = [len(each.drawn) * self.repeats // self.batch_size for each in sets]
            self.positions, self.rows = range(sum(self.lengths)), self.batch_size // self.ranks
        self.turn = self.positions.start, self.positions.step

    @property
    def least_repeats(self) -> int:
        """With which every set fills a batch."""
        return max(math.ceil(self.batch_size / len(each.drawn)) for each in self.split.sets)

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

    def length(self, epoch: int) -> int:
        return self.positions.stop

    def fingerprint(self) -> dict[str, Any]:
        json = [each for each in self.split.collections if isinstance(each, JsonTasks)]
        augment = sum(each.augmentations.variants - 1 for each in json)
        found: dict[str, Any] = {
            "split": self.split.name,
            "test_set_mode": self.evaluating,
            "output_mode": "v3" if self.one_hot else "sequence",
            "augment": augment,
            "shift": bool(augment and json[0].shift),
            "seq_len": self.split.length,
        }
        if self.one_hot:
            found |= {"max_demos": self.max_demos, "num_colors": self.channels}
        if not self.evaluating:
            found |= {"seed": self.seed, "pairs": self.pairs}
            found |= {"global_batch_size": self.batch_size, "epochs_per_iter": self.repeats}
        return found | {key: digest for key, digest in self.split.digests().items() if digest}

    def resumed(self, state: Mapping[str, Any]) -> Self:
        unsaid = {} if self.evaluating else {"pairs": "last"}  # by early states
        return super().resumed({"fingerprint": unsaid | dict(state["fingerprint"])})

    def close(self) -> None:
        self.buffers.spare.clear()
        for each in self.split.collections:
            if isinstance(each, ArrayFolder):
                each.close()

    def batches(self, epoch: int, positions: range) -> Iterator[Compact]:
        for block in map(self.read, self.plan(epoch, positions)):
            for start in range(0, len(block[0]), self.rows):
                yield self.compact([array[start : start + self.rows] for array in block])

    def plan(self, epoch: int, positions: range) -> Iterator[list[Draws]]:
        """The items at some positions, a few batches at a time. An epoch numbers its items set after set."""
        per_block = math.ceil(_BLOCK / (1 + len(self._slots)) / self.rows)
        per_position = 1 if self.evaluating else self.batch_size
        takes_turns = self.evaluating and not self.test_batch_size
        own_rows = np.arange(self.rows) + (0 if takes_turns else self.rank * self.rows)
        firsts = per_position * np.cumsum([0, *self.lengths[:-1]])
        orders: dict[int, np.ndarray] = {}
        for start in range(0, len(positions), per_block):
            items = (
                per_position * np.array(positions[start : start + per_block])[:, None] + own_rows
            ).ravel()
            block = []
            for at, own in enumerate(np.split(items, items.searchsorted(firsts[1:]))):
                each, earlier_passes = self.split.sets[at], epoch * len(firsts) + at
                if len(own) and self.evaluating:
                    block.append(self._tests(each, own - firsts[at]))
                elif len(own):
                    if at not in orders:
                        orders[at] = self._shuffle(each, earlier_passes)
                    block.append(self._draw(each, orders[at], own - firsts[at], earlier_passes))
            yield block

    def read(self, block: Sequence[Draws]) -> list[np.ndarray]:
        """The arrays that `compact` takes, with a row an item."""
        parts = list(map(self._grids if self.one_hot else self._sequences, block))
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def compact(self, arrays: Sequence[np.ndarray]) -> Compact:
        if self.one_hot:
            return Compact(tuple(arrays), None, partial(_one_hot, self.channels, self.buffers))
        return Compact(tuple(arrays), _widened_by_numpy, _as_dict)

    def _default_pairs(self) -> str:
        """With "last", a sequence model sees one pair of each task, and any model few of a long list's."""

        def is_list(each: PuzzleSet) -> bool:
            tasks = each.collection.tasks.values() if isinstance(each.collection, JsonTasks) else ()
            return any(not task.test for task in tasks) or np.diff(each.arrays.starts).max() >= _LONG_LIST

        sets = [] if holds_tests(self.split.name) else self.split.sets
        wanted = (not self.one_hot or is_list(each) for each in sets if not each.arrays.per_example)
        return "random" if any(wanted) else "last"

    def _shuffle(self, each: PuzzleSet, earlier_passes: int) -> np.ndarray:
        """A pass's puzzles. The generator, and the order of its draws, are TOPAS's."""
        generator = np.random.Generator(np.random.Philox(self.seed + earlier_passes + 1))
        groups = np.concatenate([generator.permutation(each.drawn) for _ in range(self.repeats)])
        return generator.integers(each.arrays.groups[groups], each.arrays.groups[groups + 1])

    def _draw(self, each: PuzzleSet, order: np.ndarray, items: np.ndarray, earlier_passes: int) -> Draws:
        puzzles = order[items]
        demos, counts = each.count(puzzles)
        if not self.draws_pairs:
            return Draws(each, puzzles, counts - 1, self._first(demos))
        keys = random_bits(derive_key(self.seed, "pairs", earlier_passes), items)
        pairs = _shuffle_starts(keys, counts, 1 + len(self._slots))
        return Draws(each, puzzles, pairs[:, 0], pairs[:, 1:])

    def _tests(self, each: PuzzleSet, items: np.ndarray) -> Draws:
        is_real = items < each.test_count
        puzzles, targets = each.tests(items * is_real)
        demos = each.count(puzzles)[0] * is_real
        return Draws(each, puzzles, np.where(is_real, targets, NO_PAIR), self._first(demos))

    def _first(self, demos: np.ndarray) -> np.ndarray:
        return np.where(self._slots < demos[:, None], self._slots, NO_PAIR)

    def _sequences(self, draws: Draws) -> list[np.ndarray]:
        each, puzzles, targets, _ = draws
        inputs, labels = each.read(puzzles, np.maximum(targets, 0))
        ids = each.arrays.ids(puzzles) + each.offset
        if (blank := targets == NO_PAIR).any():
            labels = labels.astype(np.int32)
            inputs[blank], labels[blank], ids[blank] = PAD, self.split.ignored_label, 0
        return [inputs, labels, ids]

    def _grids(self, draws: Draws) -> list[np.ndarray]:
        """One read gets the demos and then the targets. Here EDGE stands for all that is no colour."""
        each, puzzles, targets, demos = draws
        pairs, edges = np.append(demos, targets), np.full(self.split.length, EDGE, np.uint8)
        both = each.read(np.append(puzzles.repeat(self.max_demos), puzzles), np.maximum(pairs, 0))
        for tokens in both:
            np.maximum(tokens, edges, out=tokens)
            tokens[pairs == NO_PAIR] = EDGE
        slots = [square(tokens[: demos.size].reshape(*demos.shape, len(edges))) for tokens in both]
        tests = [square(tokens[demos.size :]) for tokens in both]
        ids = (each.arrays.ids(puzzles) + each.offset) * (targets != NO_PAIR)
        return [*slots, *tests, demos == NO_PAIR, ids.astype(np.int32), tests[1] >= BLACK]


def _shuffle_starts(keys: np.ndarray, counts: np.ndarray, length: int) -> np.ndarray:
    """The first `length` of a shuffle of range(count) for each key, and NO_PAIR past its end.

    It is a Lehmer code: each pick counts along what the earlier picks left. So a list of a thousand pairs
    costs no more than one of four. Saved states depend on this recipe, so it must not change.
    """
    slots = np.arange(length)
    picks = random_below(keys[:, None], slots, np.maximum(counts[:, None] - slots, 1))
    for slot in reversed(range(length - 1)):
        later = picks[:, slot + 1 :]
        later += later >= picks[:, slot, None]
    return np.where(slots < counts[:, None], picks, NO_PAIR)


def _as_dict(inputs: torch.Tensor, labels: torch.Tensor, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"inputs": inputs.long(), "labels": labels.long(), "puzzle_id": ids}


def _widened_by_numpy(*arrays: np.ndarray) -> dict[str, torch.Tensor]:
    """On the CPU, this is faster than torch's own conversion."""
    return _as_dict(*(torch.from_numpy(array.astype(np.int64)) for array in arrays))


def _one_hot(channels: int, buffers: Buffers, *parts: torch.Tensor) -> PuzzleBatch:
    """`parts` are a PuzzleBatch's on any device, but the four grids are tokens."""
    levels = _levels(channels, parts[0].device)
    tokens = [grids.unsqueeze(-3) for grids in parts[:4]]
    if not levels.is_cpu:
        return PuzzleBatch(*((grids == levels).float() for grids in tokens), *parts[4:])
    shapes = [(*grids.shape[:-3], channels, *grids.shape[-2:]) for grids in tokens]
    sizes = list(map(math.prod, shapes))
    outs = map(torch.Tensor.view, buffers.floats(sum(sizes)).split(sizes), shapes)
    # With floats in and out, this is one vectorised pass that costs little more than its writes.
    widened = [torch.eq(grids.float(), levels, out=out) for grids, out in zip(tokens, outs, strict=True)]
    return PuzzleBatch(*widened, *parts[4:])


@cache
def _levels(channels: int, device: torch.device) -> torch.Tensor:
    """The token of each channel. Channels past the padding's match none."""
    levels = torch.arange(BLACK, BLACK + channels, dtype=torch.float32, device=device)
    return levels.masked_fill(levels == BLACK + PAD_CLASS, EDGE)[:, None, None]
