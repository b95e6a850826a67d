"""Batches of prompts for an RL run.

An epoch is one seeded shuffle of all the rows, so a file sorted by topic is mixed from the first batch.
A rank reads only its own rows, through the index, and tokenises a few hundred at a time: each prompt
once an epoch, on every core, while the next ones are being parsed.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch.utils.data import IterableDataset

from nbkit.core.errors import check_int, some, warn
from nbkit.prompts.batch import PromptBatch
from nbkit.prompts.dataset import RLJSONLDataset, reader_of
from nbkit.prompts.rows import row_numbers
from nbkit.prompts.sampler import Sampler
from nbkit.prompts.schedule import Schedule
from nbkit.prompts.state import STATE_FORMAT, load_schedule, schedule_state
from nbkit.prompts.stream import Stream
from nbkit.prompts.weighted import WeightedSchedule, weighted
from nbkit.prompts.weights import Groups, Weights, file_quotas, file_shares, groups_of
from nbkit.runtime.cursor import Cursor
from nbkit.runtime.device import Device
from nbkit.runtime.ranks import resolve_rank
from nbkit.runtime.state import check_fingerprint, check_state


class PromptLoader(IterableDataset[PromptBatch]):
    """Each iteration is one epoch of PromptBatch dicts, and every rank gets `len(loader)` of them.

    Args:
        dataset: The RLJSONLDataset to draw from.
        batch_size: Prompts in a rank's batch. The batch has `batch_size × group_size` rows.
        group_size: Copies of each prompt, side by side and on one rank, as GRPO needs.
        shuffle: Whether each epoch is a new shuffle of all the rows, or is in file order.
        seed: Chooses the shuffles. Give every rank the same one.
        pad_to: A fixed length, no less than the dataset's max_seq_length. None pads to a batch's longest.
        weights: Each file's share of an epoch: a number for each of `dataset.paths`, or a mapping from
            those paths or their file names. None draws every row once.
        by: A field, or a path such as "extra_info.level". `weights` then maps each of its values to a share.
        rank: This process's number, from 0. None asks torch.distributed.
        world_size: How many ranks share the epoch. None asks torch.distributed.
        prefetch: How many batches to make ahead, on three threads. 0 uses no thread of its own.
        device: Where the batches arrive. "auto" is the accelerator if there is one, and else the CPU.
    """

    def __init__(
        self,
        dataset: RLJSONLDataset,
        batch_size: int,
        *,
        group_size: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        pad_to: int | None = None,
        weights: Weights | None = None,
        by: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int = 4,
        device: Device = "auto",
    ) -> None:
        if not isinstance(dataset, RLJSONLDataset):
            raise ValueError(f"dataset must be an RLJSONLDataset, not {type(dataset).__name__}")
        if pad_to is not None and check_int("pad_to", pad_to) < dataset.max_seq_length:
            raise ValueError(
                f"pad_to={pad_to} has no room for a prompt of max_seq_length={dataset.max_seq_length}"
            )
        if weights is not None and not shuffle:
            raise ValueError("weights need shuffle=True")
        if by is not None and not (by and isinstance(by, str)):
            raise ValueError(f'by must be a field\'s name or a path such as "extra_info.level", not {by!r}')
        self.dataset = dataset
        reader = reader_of(dataset)
        rows = reader.rows
        are_whole_files = rows.selection is None and by is None
        sampler = Sampler(
            [len(file) for file in rows.files] if are_whole_files else [len(rows)],
            check_int("batch_size", batch_size),
            *resolve_rank(rank, world_size),
            seed=check_int("seed", seed, least=0),
            shuffle=bool(shuffle),
        )
        self._reader, self._by = reader, by
        self._shares: np.ndarray | None = None  # the weights that it was made with
        self._start: Sampler | Schedule = sampler
        if by is not None:
            self._groups = groups_of(reader, by)  # a wrong field shows now, and not at the first set_weights
        if weights is not None and are_whole_files:
            names = [file.name for file in rows.files]
            self._shares = file_shares(weights, names, sampler.sizes)
            sampler = self._start = replace(sampler, quotas=file_quotas(self._shares, names, len(rows)))
        elif weights is not None:
            self._shares = self._groups.shares(weights)
            self._start = weighted(Schedule.starting(sampler), self._groups.of_row, self._shares)
        self._sampler = sampler
        self._stream = Stream(
            reader,
            self._start,
            batch_size=sampler.batch_size,
            group_size=check_int("group_size", group_size),
            pad_to=None if pad_to is None else int(pad_to),
            background=bool(prefetch),
        )
        self._cursor = Cursor(
            self._stream,
            sampler.steps,
            prefetch=prefetch,
            device=device,
            world_size=sampler.world_size,
            detected=rank is None and world_size is None,
        )
        self._warned_of_repeats = False
        self._known_to_be_empty: set[str] = set()
        self._check_last_batch(sampler.total)

    def __len__(self) -> int:
        return self._stream.plan.steps

    def __iter__(self) -> Iterator[PromptBatch]:
        return iter(self._cursor)

    @property
    def epoch(self) -> int:
        """How many epochs are behind it, so `while loader.epoch < 3` also works after a resume."""
        place = self._cursor.place
        return place.epoch + 1 if place.position >= self._stream.plan.steps_in(place.epoch) else place.epoch

    def exclude(self, indices: Iterable[int]) -> None:
        """Never draw these prompts again, from the very next batch. Call it alike on every rank at one step.

        `indices` are numbers in the dataset, as in `batch["index"]`, or a bool for each of its prompts.
        Batches stay full, so epochs get shorter.
        """
        self._cursor.check_no_workers("exclude", "Use dataset.select")
        rows = row_numbers(indices, len(self._reader))
        plan = self._stream.plan
        is_news = plan.included[rows].any() if isinstance(plan, Schedule) else rows.size
        if is_news:
            self._change(self._schedule_here().without(rows))

    def set_weights(self, weights: Weights | None) -> None:
        """Draw by other weights, from the very next batch. Call it alike on every rank at one step.

        `weights` takes whatever the loader's own does. Each file or value goes on with its pass.
        """
        self._cursor.check_no_workers("set_weights", "Set them before the workers start")
        if weights is not None and not self._sampler.shuffle:
            raise ValueError("weights need shuffle=True")
        shares = None if weights is None else self._groups.shares(weights)
        here = self._schedule_here()
        if shares is None:
            if isinstance(here, WeightedSchedule):
                self._change(here.unweighted())
        elif not (isinstance(here, WeightedSchedule) and np.array_equal(shares, here.weights)):
            self._change(weighted(here, self._groups.of_row, shares))

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, as plain JSON. Any rank's state serves for all."""
        plan = self._stream.plan
        if isinstance(plan, Sampler):
            return self._cursor.state("prompt", self._fingerprint)
        head = self._cursor.state("prompt", self._fingerprint, format=STATE_FORMAT)
        return head | {"schedule": schedule_state(plan)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which state_dict() returned.

        The data and the settings must be as they were. The number of ranks may differ, if
        `batch_size × world_size` does not. The state's exclusions and weights replace the loader's.
        """
        self._cursor.check_open()
        check_state(state, "prompt", newest=STATE_FORMAT)
        check_fingerprint(state["fingerprint"], self._fingerprint)
        plan = self._start if state["format"] == 1 else load_schedule(state, self._sampler, self._groups)
        place = state["epoch"], state["position"]
        if plan is self._stream.plan:
            self._cursor.seek(*place)
        else:
            self._follow(plan, at=place)

    def close(self) -> None:
        """End the background threads. The dataset stays open, since other loaders may share it."""
        self._cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _schedule_here(self) -> Schedule:
        """What is in force, as a schedule that starts at the next batch."""
        plan, place = self._stream.plan, self._cursor.place
        # An epoch's end is the next one's start, which is where a resumed loader would stand.
        epoch = self.epoch
        step = place.position if epoch == place.epoch else 0
        if isinstance(plan, Schedule):
            return plan.at(epoch, step)
        schedule = Schedule.starting(plan, epoch, step)
        return schedule if self._shares is None else weighted(schedule, self._groups.of_row, self._shares)

    def _change(self, schedule: Schedule) -> None:
        if not schedule.total:
            raise ValueError("this would exclude every prompt, and leave none to draw. Nothing was changed.")
        if isinstance(schedule, WeightedSchedule):
            self._check_groups(schedule.weights, schedule.group_sizes)
        self._check_last_batch(schedule.left)
        self._check_last_batch(schedule.total)
        self._follow(schedule)

    def _follow(self, plan: Sampler | Schedule, at: tuple[int, int] | None = None) -> None:
        stream = replace(self._stream, plan=plan)
        self._cursor.replace(stream, plan.steps_in, at=at)
        self._stream = stream

    def _check_groups(self, weights: np.ndarray, sizes: np.ndarray) -> None:
        names = {self._groups.names[group] for group in np.flatnonzero((weights > 0) & (sizes == 0))}
        if not weights[sizes > 0].any():
            raise ValueError(
                f"every prompt of {some(map(repr, sorted(names)))} would be excluded, and nothing else has "
                "any weight. Nothing was changed."
            )
        news = sorted(names - self._known_to_be_empty)
        if news:
            warn(f"Every prompt of {some(map(repr, news))} is excluded, so the others share its weight.")
        self._known_to_be_empty = names

    def _check_last_batch(self, draws: int) -> None:
        ranks, left = self._sampler.world_size, draws % self._sampler.global_batch
        if 0 < left < ranks and not self._warned_of_repeats:
            warn(
                f"An epoch's last batch has {left} prompts for {ranks} ranks, so "
                f"{ranks - left} are repeated to give every rank one."
            )
            self._warned_of_repeats = True

    @cached_property
    def _groups(self) -> Groups:
        return groups_of(self._reader, self._by)

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        """Saved states hold these keys, as worded."""
        reader, sampler = self._reader, self._sampler
        digests = "".join(file.footer.digest for file in reader.rows.files)
        settings = reader.rendering() | {
            "the data": hashlib.sha256(digests.encode()).hexdigest()[:16],
            "the number of prompts": len(reader),
            "the tokenizer": reader.renderer.tokenizer.fingerprint,
            "max_seq_length": reader.limit,
            "overlong": reader.overlong,
            "truncation_side": reader.truncation_side,
            "padding_side": reader.padding.side,
            "pad_to": self._stream.pad_to,
            "the global batch (batch_size × ranks)": sampler.global_batch,
            "group_size": self._stream.group_size,
            "seed": sampler.seed,
            "shuffle": sampler.shuffle,
            "weights (as draws an epoch)": sampler.quotas,
        }
        if reader.rows.selection is not None:
            selection = reader.rows.selection.astype("<i8").tobytes()
            settings["the selection"] = hashlib.sha256(selection).hexdigest()[:16]
        if self._by is not None:
            settings["by"] = self._by
        if self._shares is not None and sampler.quotas is None:
            settings["weights"] = self._shares.tolist()
        return settings
