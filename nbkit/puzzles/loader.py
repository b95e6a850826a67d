"""The puzzle loader."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, Self, SupportsIndex

import numpy as np
from torch.utils.data import IterableDataset

from nbkit.core.errors import DataError, check_choice, check_int
from nbkit.core.files import StrPath
from nbkit.puzzles.batch import PAD_CLASS
from nbkit.puzzles.collection import PuzzlePaths, listed, open_collections
from nbkit.puzzles.coverage import check_coverage
from nbkit.puzzles.grids import Variant
from nbkit.puzzles.sampler import Sampler
from nbkit.puzzles.split import Split
from nbkit.runtime.cursor import Cursor
from nbkit.runtime.device import Device
from nbkit.runtime.ranks import resolve_rank

_DEFAULT_PAIRS: dict[str, Any] = {"pairs": "last"}


class PuzzleDataset(IterableDataset):
    """Batches of ARC, Sudoku or maze puzzles, from folders of arrays or from ARC JSON.

    Each iteration shuffles the groups `epochs_per_iter` times, picks one variant of each, and cuts the
    result into whole batches. `pairs` says which of a puzzle's pairs is the target and which are the demos.
    With `test_batch_size` or `test_set_mode`, every test pair comes once, in order, over all ranks together.

    A "v3" batch is a `PuzzleBatch`: 20 MB at the default sizes, made from 460 KB of tokens on `device`.
    A "sequence" batch is a dict of int64 `inputs`, `labels` and `puzzle_id`, for the test pair alone.

    Args:
        dataset_paths: A path or several: folders of arrays as TOPAS, TRM and HRM build them, or ARC JSON.
            What `load_tasks` returns can stand for a path.
        split: The split to read, such as "train" or "test".
        seed: Decides the order of the groups, and which variant of each is picked.
        global_batch_size: The puzzles in a batch, over all ranks together.
        epochs_per_iter: How many times one iteration goes through the groups.
        rank: This process's rank. None takes it from the distributed job.
        num_replicas: The number of ranks. None takes it from the distributed job.
        max_demos: The demo slots of a "v3" batch. Further demos are dropped, and spare slots are padding.
        img_size: The side of the canvas that grids lie on.
        num_colors: The channels of a one-hot grid: ten colours, then padding. Any more stay empty.
        test_set_mode: Give every test pair once, in order, in place of shuffled batches. Without
            `test_batch_size`, each is a batch of one, and ranks take turns.
        output_mode: "v3" or "sequence".
        pairs: "last" makes a puzzle's last pair the target and its first `max_demos` the demos. "random"
            draws the target anew each time, and the demos from the other pairs. Test mode ignores this.
        test_batch_size: Test mode, in batches of this many rows a rank. Every rank gets the same number of
            batches. Rows past the last test are padding, with id 0 and no cell in the loss.
        augment: How many variants to add to each JSON task. They are drawn as needed.
        shift: Whether the added variants are moved about the canvas.
        held_out: JSON tasks that give their demos to the train split and their tests to the test split.
        drop_leaks: Leave out each training task that gives away a held-out test, however it is turned or
            recoloured. Without this, a warning names them.
        demos: Where a test split's demos are: in the train split under the same id ("train"), in the
            puzzle itself ("own"), or the first where possible ("auto").
        prefetch: How many batches a background thread makes ahead. With 0 there is no thread.
        device: Where the batches are delivered, such as "cpu" or "cuda".
    """

    PAD_CLASS = PAD_CLASS

    def __init__(
        self,
        dataset_paths: PuzzlePaths,
        split: str = "train",
        seed: int = 42,
        global_batch_size: int = 64,
        epochs_per_iter: int = 1,
        rank: int | None = 0,
        num_replicas: int | None = 1,
        max_demos: int = 3,
        img_size: int = 30,
        num_colors: int = 11,
        test_set_mode: bool = False,
        output_mode: str = "v3",
        *,
        pairs: str = "last",
        test_batch_size: int | None = None,
        augment: int = 0,
        shift: bool = True,
        held_out: PuzzlePaths = (),
        drop_leaks: bool = False,
        demos: str = "auto",
        prefetch: int = 0,
        device: Device = "cpu",
    ) -> None:
        self.dataset_paths = listed(dataset_paths)
        self.split = split
        self.pairs = check_choice("pairs", pairs, ("last", "random"))
        batched = test_batch_size is not None
        self.test_batch_size = check_int("test_batch_size", test_batch_size) if batched else None
        self.test_set_mode = bool(test_set_mode) or batched
        self.seed = check_int("seed", seed, least=0)
        self.global_batch_size = check_int("global_batch_size", global_batch_size)
        self.epochs_per_iter = check_int("epochs_per_iter", epochs_per_iter)
        self.rank, self.num_replicas = resolve_rank(rank, num_replicas)
        self.max_demos = check_int("max_demos", max_demos, least=0)
        self.img_size = check_int("img_size", img_size)
        self.num_colors = check_int("num_colors", num_colors)
        self.output_mode = check_choice("output_mode", output_mode, ("v3", "sequence"))
        self.augment = check_int("augment", augment, least=0)
        check_choice("demos", demos, ("auto", "train", "own"))
        self.local_batch_size, spare = divmod(self.global_batch_size, self.num_replicas)
        if self.test_batch_size:
            self.local_batch_size = self.test_batch_size
        if spare and not self.test_set_mode:
            raise ValueError(
                f"global_batch_size {global_batch_size} does not divide over {num_replicas} ranks"
            )

        self.held_out = listed(held_out)
        collections = open_collections(
            self.dataset_paths, self.held_out, self.augment, self.img_size, shift, drop_leaks
        )
        self._split = Split(collections, split, demos)
        if batched and not test_set_mode and not self._split.holds_tests:
            raise ValueError(
                f'test_batch_size is for evaluation. Pass split="test", or test_set_mode=True to evaluate '
                f"the {split} split. To train, use global_batch_size."
            )
        self.metadata = self._split.metadata
        self._shifted = bool(shift and augment)
        if output_mode == "v3":
            self._check_one_hot()
        self._sampler = Sampler(
            self._split,
            evaluating=self.test_set_mode,
            one_hot=output_mode == "v3",
            max_demos=self.max_demos,
            channels=self.num_colors,
            seed=self.seed,
            repeats=self.epochs_per_iter,
            batch_size=self.global_batch_size,
            rank=self.rank,
            ranks=self.num_replicas,
            pairs=self.pairs,
            test_batch_size=self.test_batch_size,
        )
        check_coverage(self._sampler)
        positions = self._sampler.positions
        self._cursor = Cursor(
            self._sampler,
            positions.stop,
            prefetch=prefetch,
            device=device,
            turn=(positions.start, positions.step),
            world_size=self.num_replicas,
            detected=rank is None and num_replicas is None,
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cursor)

    def __len__(self) -> int:
        """The batches that one iteration gives this rank."""
        return len(self._sampler.positions)

    def variant(self, identifier: SupportsIndex) -> Variant:
        """The task, symmetry and colours behind `identifier`, a batch's `task_id` or `puzzle_id`."""
        return self._split.variants(np.array([operator.index(identifier)]))[0]

    def state_dict(self) -> dict[str, Any]:
        """The position in the stream and the settings that it depends on, to save with a checkpoint."""
        return self._cursor.state("puzzle", self._fingerprint())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `state_dict` gave. One from other data or settings is refused."""
        saved = state.get("fingerprint") if isinstance(state, Mapping) else None
        if isinstance(saved, Mapping):  # a state names `pairs` only if the pairs were drawn
            state = {**state, "fingerprint": _DEFAULT_PAIRS | dict(saved)}
        self._cursor.load(state, "puzzle", _DEFAULT_PAIRS | self._fingerprint())

    def close(self) -> None:
        """Stop prefetching, and let go of the mapped files and spare memory."""
        self._cursor.close()
        self._split.close()
        self._sampler.buffers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _fingerprint(self) -> dict[str, Any]:
        names = ["split", "test_set_mode", "output_mode", "augment"]
        if self.output_mode == "v3":
            names += ["max_demos", "num_colors"]
        if not self.test_set_mode:
            names += ["seed", "global_batch_size", "epochs_per_iter"]
        if self._sampler.draws_pairs:
            names += ["pairs"]
        data = [[arrays.digest for arrays in (each.arrays, *each.demo_arrays)] for each in self._split.sets]
        settings = {name: getattr(self, name) for name in names}
        return settings | {"seq_len": self._split.length, "shift": self._shifted, "the data's digest": data}

    def _check_one_hot(self) -> None:
        split = self._split
        if split.kind != "arc":
            kind = "not ARC" if split.kind == "other" else split.kind
            raise DataError(
                f"this holds {kind} puzzles ({split.length} cells, {split.vocabulary} "
                'tokens), which one-hot ARC grids cannot show. Use output_mode="sequence".',
                place=split.collections[0].where,
            )
        if split.length != self.img_size**2:
            raise DataError(
                f"this has {split.length} cells a grid, which img_size={self.img_size} "
                f"does not fit. Pass img_size={round(split.length**0.5)}.",
                place=split.collections[0].where,
            )
        if not PAD_CLASS < self.num_colors <= 256:
            raise ValueError(
                f"num_colors must be 11 to 256, for ten colours and padding, not {self.num_colors}"
            )


def sampler_of(dataset: PuzzleDataset) -> Sampler:
    """What makes a dataset's batches. Through it and its `split`, the workbench sees what the loader does."""
    return dataset._sampler


def create_dataloader(
    data_dir: StrPath,
    split: str = "train",
    batch_size: int = 64,
    seed: int = 42,
    max_demos: int = 3,
    test_mode: bool = False,
    **options: Any,
) -> PuzzleDataset:
    """A `PuzzleDataset` over one path, under the names that TOPAS's training script uses.

    Args:
        data_dir: A folder of arrays, or ARC JSON.
        split: The split to read, such as "train" or "test".
        batch_size: The puzzles in a batch, over all ranks together.
        seed: Decides the order of the groups, and which variant of each is picked.
        max_demos: The demo slots of a batch.
        test_mode: Give every test pair once, in order, as a batch of one.
        **options: Any other argument of `PuzzleDataset`.
    """
    return PuzzleDataset(
        [data_dir], split, seed, batch_size, max_demos=max_demos, test_set_mode=test_mode, **options
    )
