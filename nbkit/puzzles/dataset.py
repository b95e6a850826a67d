"""The puzzle loader."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, Self, SupportsIndex

import numpy as np
from torch.utils.data import IterableDataset

from nbkit.cursor import Cursor
from nbkit.device import Device
from nbkit.errors import DataError, check_choice, check_int
from nbkit.files import StrPath
from nbkit.puzzles.batch import PAD_CLASS
from nbkit.puzzles.grids import Variant
from nbkit.puzzles.sampler import Sampler
from nbkit.puzzles.sources import Sources, listed, open_sources
from nbkit.puzzles.store import Store
from nbkit.ranks import resolve_rank


class PuzzleDataset(IterableDataset):
    """Batches of ARC, Sudoku or maze puzzles, from folders of arrays or from ARC JSON.

    Each iteration shuffles the groups `epochs_per_iter` times, picks one variant of each, and cuts the
    result into whole batches. A puzzle's last pair is the test and its first `max_demos` are the demos.
    With `test_set_mode`, every test pair comes once, in order, as a batch of one, and ranks take turns.

    A "v3" batch is a `PuzzleBatch`: 20 MB at the default sizes, made from 460 KB of tokens on `device`.
    A "sequence" batch is a dict of int64 `inputs`, `labels` and `puzzle_id`, for the test pair alone.

    From JSON, `augment` adds that many variants of each task, drawn as needed and moved about the canvas
    unless `shift` is off. The tasks in `held_out` give their demos to the train split and their tests to
    the test split. `demos` says where a test split's demos are: in the train split under the same id
    ("train"), in the puzzle itself ("own"), or the first where possible ("auto").
    """

    PAD_CLASS = PAD_CLASS

    def __init__(
        self,
        dataset_paths: Sources,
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
        augment: int = 0,
        shift: bool = True,
        held_out: Sources = (),
        demos: str = "auto",
        prefetch: int = 0,
        device: Device = "cpu",
    ) -> None:
        self.dataset_paths, self.split, self.test_set_mode = listed(dataset_paths), split, bool(test_set_mode)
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
        if spare and not test_set_mode:
            raise ValueError(
                f"global_batch_size {global_batch_size} does not divide over {num_replicas} ranks"
            )

        self.held_out = listed(held_out)
        sources = open_sources(self.dataset_paths, self.held_out, self.augment, self.img_size, shift)
        self._store = Store(sources, split, demos)
        self.metadata = self._store.metadata
        self._shifted = bool(shift and augment)
        if output_mode == "v3":
            self._check_one_hot()
        self._sampler = Sampler(
            self._store,
            evaluating=self.test_set_mode,
            one_hot=output_mode == "v3",
            max_demos=self.max_demos,
            channels=self.num_colors,
            seed=self.seed,
            repeats=self.epochs_per_iter,
            batch_size=self.global_batch_size,
            rank=self.rank,
            ranks=self.num_replicas,
        )
        self._check_lengths()
        turn = (self.rank, self.num_replicas) if test_set_mode else (0, 1)
        self._cursor = Cursor(
            self._sampler, sum(self._sampler.lengths), prefetch=prefetch, device=device, turn=turn
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cursor)

    def __len__(self) -> int:
        """The batches that one iteration gives this rank."""
        rank, ranks = self._cursor.turn
        return len(range(rank, sum(self._sampler.lengths), ranks))

    def variant(self, identifier: SupportsIndex) -> Variant:
        """The task, symmetry and colours behind an id in a batch."""
        return self._store.variants(np.array([operator.index(identifier)]))[0]

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state("puzzle", self._fingerprint())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load(state, "puzzle", self._fingerprint())

    def close(self) -> None:
        self._cursor.close()
        self._store.close()
        self._sampler.buffers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _fingerprint(self) -> dict[str, Any]:
        names = ["split", "test_set_mode", "output_mode", "augment"]
        names += ["max_demos", "num_colors"] if self.output_mode == "v3" else []
        names += [] if self.test_set_mode else ["seed", "global_batch_size", "epochs_per_iter"]
        data = [[table.digest for table in (each.table, *each.donors)] for each in self._store.sets]
        settings = {name: getattr(self, name) for name in names}
        return settings | {"seq_len": self._store.length, "shift": self._shifted, "the data's digest": data}

    def _check_one_hot(self) -> None:
        store = self._store
        if store.kind != "arc":
            kind = "not ARC" if store.kind == "other" else store.kind
            raise DataError(
                f"{store.sources[0].where} holds {kind} puzzles ({store.length} cells, {store.vocabulary} "
                'tokens), which one-hot ARC grids cannot show. Use output_mode="sequence".'
            )
        if store.length != self.img_size**2:
            raise DataError(
                f"{store.sources[0].where} has {store.length} cells a grid, which img_size={self.img_size} "
                f"does not fit. Pass img_size={round(store.length**0.5)}."
            )
        if not PAD_CLASS < self.num_colors <= 256:
            raise ValueError(
                f"num_colors must be 11 to 256, for ten colours and padding, not {self.num_colors}"
            )

    def _check_lengths(self) -> None:
        for each, length in zip(self._store.sets, self._sampler.lengths, strict=True):
            if not length:
                groups, size = len(each.table.groups) - 1, self.global_batch_size
                raise DataError(
                    f"{each.table.where}: {groups:,} group(s) do not fill a batch of {size:,}. "
                    f"Pass epochs_per_iter={-(-size // groups)} or more, or a smaller batch."
                )


def create_dataloader(
    data_dir: StrPath,
    split: str = "train",
    batch_size: int = 64,
    seed: int = 42,
    max_demos: int = 3,
    test_mode: bool = False,
    **options: Any,
) -> PuzzleDataset:
    """A `PuzzleDataset` over one path, under the names that TOPAS's training script uses."""
    return PuzzleDataset(
        [data_dir], split, seed, batch_size, max_demos=max_demos, test_set_mode=test_mode, **options
    )
