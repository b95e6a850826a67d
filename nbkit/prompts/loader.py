"""Batches of prompts for an RL run.

The sampler says which prompts a global batch holds, and a rank reads only its share of them. It tokenises a
few hundred at a time, and sends them end to end, to be padded and repeated where they arrive.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from nbkit.core.errors import DataError, check_int, near_match, some, warn
from nbkit.core.order import ranges
from nbkit.core.quantities import parse_number
from nbkit.formats.fields import follow
from nbkit.formats.records import BadRow, Record
from nbkit.prompts.dataset import RLJSONLDataset, prompt_numbers
from nbkit.prompts.grpo import feed_grpo
from nbkit.prompts.index import Row, Rows
from nbkit.prompts.render import Prompt
from nbkit.prompts.sampler import Schedule, Shuffle, WeightedSchedule, load_schedule
from nbkit.runtime.device import Compact, Device
from nbkit.runtime.loader import Loader, Settings, Stream, check_fingerprint
from nbkit.runtime.prefetch import Prefetcher

Weights = Sequence[float] | Mapping[Any, float]

_WARY_STEPS = 8
_QUOTAS = "weights (as draws an epoch)"
_OR_BY = "To weigh the values of a field, name it with by=."


class PromptBatch(TypedDict):
    """A plain dict. Every value has a row for each prompt and each member of its group.

    `input_ids` and `attention_mask` are int64 [rows, length]. `index` is int64 [rows], the prompt's
    number in the dataset. `truncated` is bool [rows]. `records` are the rows as written, for the reward
    function.
    """

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    index: torch.Tensor
    truncated: torch.Tensor
    records: list[Record]


@dataclass
class PromptStream(Stream):
    dataset: RLJSONLDataset
    settings: Settings
    shuffle: Shuffle  # what the run began as
    groups: "Groups"
    shares: np.ndarray | None  # the weights that it began with
    sampler: Shuffle | Schedule  # what is in force
    rank: int
    world_size: int
    group_size: int
    background: bool

    def length(self, epoch: int) -> int:
        first_step, draws = self.sampler.extent(epoch)
        return first_step + math.ceil(draws / self.shuffle.global_batch)

    def batches(self, epoch: int, positions: range) -> Iterator[Compact]:
        steps_in_chunk = max(1, self.dataset._chunk_size * self.world_size // self.shuffle.global_batch)
        # A later epoch is begun ahead and may never be asked for, and one change is often followed by
        # another. So those start a batch at a time, and whole chunks are not made only to be thrown away.
        wary = min(_WARY_STEPS, steps_in_chunk) if epoch or isinstance(self.sampler, Schedule) else 0
        background = self.background and not get_worker_info()
        yield from self._batches(epoch, positions[:wary], 1, background=False)
        yield from self._batches(epoch, positions[wary:], steps_in_chunk, background)

    def fingerprint(self) -> dict[str, Any]:
        """Saved states hold these keys, as worded."""
        shuffle, quotas = self.shuffle, self.shuffle.quotas
        # With a selection a state has the weights, whether or not the selection lets them be quotas.
        has_quotas = quotas is not None and self.dataset._selection is None
        return self.dataset._fingerprint() | {
            "the global batch (batch_size × ranks)": shuffle.global_batch,
            "group_size": self.group_size,
            "shuffle": shuffle.is_shuffled,
            "seed": shuffle.seed,
            "pad_to": self.settings["pad_to"],
            "by": self.groups.by,
            "weights": None if self.shares is None or has_quotas else self.shares.tolist(),
            _QUOTAS: list(quotas) if quotas and has_quotas else None,
        }

    def state(self, position: int) -> dict[str, Any]:
        if isinstance(self.sampler, Schedule):
            return {"format": 2, "schedule": self.sampler.state()}
        return {"format": 1}

    def resumed(self, state: Mapping[str, Any]) -> Self:
        # The dataset has had its say on its own part.
        check_fingerprint({**state["fingerprint"], **self.dataset._fingerprint()}, self.fingerprint())
        if state["format"] == 1:
            return self if self.sampler is self.shuffle else replace(self, sampler=self.shuffle)
        schedule = load_schedule(state.get("schedule", {}), self.shuffle, self.groups.of_prompt)
        return replace(self, sampler=schedule)

    def schedule(self, epoch: int, step: int) -> Schedule:
        """What is in force, as a schedule that starts at that step."""
        if isinstance(self.sampler, Schedule):
            return self.sampler.from_step(epoch, step)
        schedule = self.shuffle.from_step(epoch, step)
        return schedule if self.shares is None else schedule.weighted(self.groups.of_prompt, self.shares)

    def _batches(self, epoch: int, steps: range, steps_in_chunk: int, background: bool) -> Iterator[Compact]:
        size = self.shuffle.global_batch // self.world_size  # only an epoch's last batch is shorter
        runs = (steps[first : first + steps_in_chunk] for first in range(0, len(steps), steps_in_chunk))
        plan = self.sampler.draw(epoch, (self._own_draws(epoch, run) for run in runs))
        # In the background, a thread renders the next chunk while this one waits for the tokenizer.
        with Prefetcher(map(self.dataset._render, plan), int(background), "cpu") as rendered:
            for chunk in map(self.dataset._encode, rendered):
                for start in range(0, len(chunk.indices), size):
                    part = slice(start, start + size)
                    batch = self._compact(chunk.indices[part], chunk.prompts[part])
                    if start == 0:  # a chunk that was only prefetched is not counted
                        batch.on_taken = partial(self.dataset._tally, chunk)
                    yield batch

    def _own_draws(self, epoch: int, steps: range) -> np.ndarray:
        """This rank's share of those steps, as positions among the draws that the sampler knows of."""
        first_step, draws = self.sampler.extent(epoch)
        batch, ranks = self.shuffle.global_batch, self.world_size
        firsts = (np.arange(steps.start, steps.stop, steps.step) - first_step) * batch
        # The last batch is short, and is shared out evenly. If it has fewer prompts than there are ranks,
        # it runs on past the epoch's end: a rank with nothing would leave the others waiting.
        counts = np.clip(draws - firsts, ranks, batch)
        starts, stops = (firsts + counts * rank // ranks for rank in (self.rank, self.rank + 1))
        return ranges(starts, stops - starts)

    def _compact(self, indices: np.ndarray, prompts: list[Prompt]) -> Compact:
        """Row i of the batch is tokens[starts[i]:][:lengths[i]]."""
        lengths = np.array([len(prompt.ids) for prompt in prompts])
        truncated = np.array([prompt.truncated for prompt in prompts])
        by_prompt = lengths.cumsum() - lengths, lengths, indices, truncated
        tokens = np.concatenate([prompt.ids for prompt in prompts]).view(np.int32)
        rows = [prompt for prompt in prompts for _ in range(self.group_size)]
        dataset, width = self.dataset, self.settings["pad_to"] or int(lengths.max())

        def batch(ids: Tensor, mask: Tensor, index: Tensor, truncated: Tensor) -> PromptBatch:
            records = [prompt.record for prompt in rows]
            return PromptBatch(
                input_ids=ids, attention_mask=mask, index=index, truncated=truncated, records=records
            )

        def on_cpu(*arrays: np.ndarray) -> PromptBatch:
            padded = dataset._padded([prompt.ids for prompt in rows], width)
            return batch(*padded, *map(torch.from_numpy, arrays[-2:]))

        def on_device(tokens: Tensor, starts: Tensor, lengths: Tensor, *columns: Tensor) -> PromptBatch:
            firsts = width - lengths[:, None] if dataset._padding_side == "left" else 0
            within = torch.arange(width, device=tokens.device) - firsts
            mask = (within >= 0) & (within < lengths[:, None])
            # A gather, because assigning through a mask would wait for the device to count it.
            ids = torch.where(
                mask, tokens.long().take((starts[:, None] + within) * mask), dataset.pad_token_id
            )
            return batch(ids, mask.long(), *columns)

        return Compact((tokens, *(array.repeat(self.group_size) for array in by_prompt)), on_cpu, on_device)


class PromptLoader(Loader[PromptStream]):
    """Each loop is one epoch of PromptBatch dicts, and every rank gets `len(loader)` of them.

        for batch in PromptLoader(dataset, batch_size=8, group_size=4):
            completions = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"])

    Args:
        dataset: The RLJSONLDataset to draw from. Closing the loader leaves it open.
        batch_size: Prompts in a rank's batch. The batch has `batch_size × group_size` rows.
        group_size: Copies of each prompt, side by side and on one rank, as GRPO needs.
        shuffle: Whether each epoch is a new shuffle of all the rows, or is in file order.
        seed: Chooses the shuffles. Give every rank the same one. None is a loaded state's, or else 0.
        pad_to: A fixed length, no less than the dataset's max_seq_length. None pads to a batch's longest.
        weights: Each file's share of an epoch: a number for each of `dataset.paths`, or a mapping from
            those paths or their file names. None draws every row once.
        by: A field, or a path such as "extra_info.level". `weights` then maps each of its values to a share.
        rank: This process's number, from 0. None asks torch.distributed.
        world_size: How many ranks share the epoch. None asks torch.distributed.
        prefetch: How many batches to make ahead, on two threads. 0 uses no thread of its own.
        device: Where the batches arrive. "auto" is the accelerator if there is one, and else the CPU.
    """

    KIND = "prompt"
    NEWEST_FORMAT = 2  # format 1 has no schedule, and is still written by a loader that needs none
    DEFAULTS: ClassVar[Settings] = {"seed": 0}
    _feed_grpo = feed_grpo  # for feed_trainer, which lies in a lower layer

    def __init__(
        self,
        dataset: RLJSONLDataset,
        batch_size: int,
        *,
        group_size: int = 1,
        shuffle: bool = True,
        seed: int | None = None,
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
        self.dataset = dataset
        self._batch_size = check_int("batch_size", batch_size)
        self._group_size = check_int("group_size", group_size)
        self._is_shuffled = bool(shuffle)
        self._groups: dict[str | None, Groups] = {}  # kept, since grouping by a field reads every row
        settings = {"seed": seed, "pad_to": pad_to, "weights": weights, "by": by}
        super().__init__(settings, rank=rank, world_size=world_size, prefetch=prefetch, device=device)
        if 0 < (left := len(dataset) % self._stream.shuffle.global_batch) < self.world_size:
            warn(f"An epoch's last batch is so short that {self.world_size - left} prompts are repeated.")

    def __len__(self) -> int:
        """The batches in a whole epoch of the prompts that are still in."""
        return math.ceil(self._stream.sampler.total / self._stream.shuffle.global_batch)

    @property
    def epoch(self) -> int:
        """How many epochs are behind it, so `while loader.epoch < 3` also works after a resume."""
        return self._next_step()[0]

    def exclude(self, indices: Iterable[int]) -> None:
        """Never draw these prompts again, from the very next batch. Call it alike on every rank at one step.

            loader.exclude(batch["index"][always_solved])

        `indices` are numbers in the dataset, as in `batch["index"]`, or a bool for each of its prompts.
        Batches stay full, so epochs get shorter.
        """
        self._check_no_workers("exclude", "Use dataset.select")
        prompts = prompt_numbers(indices, len(self.dataset))
        if self._included()[prompts].any():
            self._change(self._stream.schedule(*self._next_step()).without(prompts))

    def set_weights(self, weights: Weights | None) -> None:
        """Draw by other weights, from the very next batch. Call it alike on every rank at one step.

            loader.set_weights({"easy": 1, "hard": 3})

        `weights` takes whatever the loader's own does. Each file or value goes on with its pass.
        """
        self._check_no_workers("set_weights", "Set them before the workers start")
        groups = self._stream.groups
        shares, schedule = self._shares(groups, weights), self._stream.schedule(*self._next_step())
        if shares is None:
            if isinstance(schedule, WeightedSchedule):
                self._change(schedule.unweighted())
        elif not (isinstance(schedule, WeightedSchedule) and np.array_equal(shares, schedule.weights)):
            self._change(schedule.weighted(groups.of_prompt, shares))

    def _open(self, settings: Settings) -> PromptStream:
        dataset, pad_to = self.dataset, settings["pad_to"]
        if pad_to is not None and (pad_to := check_int("pad_to", pad_to)) < dataset.max_seq_length:
            raise ValueError(
                f"pad_to={pad_to} has no room for a prompt of max_seq_length={dataset.max_seq_length}"
            )
        groups = self._groups_by(settings["by"])
        shares = self._shares(groups, settings["weights"])
        sizes, is_by_file = tuple(dataset._rows.sizes()), groups.by is None and dataset._has_every_row()
        quotas = _quotas(shares, len(dataset)) if shares is not None and is_by_file else None
        seed = check_int("seed", settings["seed"], least=0)
        shuffle = Shuffle(sizes, self._batch_size * self.world_size, seed, self._is_shuffled, quotas)
        weights = None if shares is None else dict(zip(groups.names, shares.tolist(), strict=True))
        settings = {"seed": seed, "pad_to": pad_to, "by": groups.by, "weights": weights}
        layout = self.rank, self.world_size, self._group_size, bool(self.prefetch)
        stream = PromptStream(dataset, settings, shuffle, groups, shares, shuffle, *layout)
        # Quotas would never draw a file that weighs under one row an epoch. Taking turns does.
        if shares is not None and (quotas is None or np.count_nonzero(quotas) < np.count_nonzero(shares)):
            stream.sampler = stream.schedule(0, 0)
        return stream

    def _saved_settings(self, state: Mapping[str, Any]) -> Settings:
        saved = state["fingerprint"]
        self.dataset._check_fingerprint(saved)  # first, as the weights make sense only for the same prompts
        shares = saved.get("weights") or saved.get(_QUOTAS)
        weights = shares and dict(zip(self._groups_by(saved.get("by")).names, shares, strict=False))
        return {name: saved.get(name) for name in ("seed", "pad_to", "by")} | {"weights": weights}

    def _groups_by(self, by: str | None) -> "Groups":
        if by not in self._groups:
            self._groups[by] = Groups(self.dataset._rows, by)
        return self._groups[by]

    def _shares(self, groups: "Groups", weights: Weights | None) -> np.ndarray | None:
        if weights is not None and not self._is_shuffled:
            raise ValueError("weights need shuffle=True")
        return None if weights is None else groups.shares(weights)

    def _included(self) -> np.ndarray:
        sampler = self._stream.sampler
        return sampler.included if isinstance(sampler, Schedule) else np.ones(sampler.total, bool)

    def _next_step(self) -> tuple[int, int]:
        """An epoch's end is the next one's start, which is where a resumed loader would stand."""
        epoch, position = self._place.epoch, self._place.position
        return (epoch + 1, 0) if position >= self._stream.length(epoch) else (epoch, position)

    def _change(self, schedule: Schedule) -> None:
        if not schedule.can_draw():
            raise ValueError("this would exclude every prompt that has any weight. Nothing was changed.")
        self._follow(replace(self._stream, sampler=schedule))


class Groups:
    """The prompts of each file, or with each value of the field `by`, which is read from every row."""

    def __init__(self, rows: Rows, by: str | None) -> None:
        if not isinstance(by, str | None):
            raise ValueError(f'by must be a field\'s name or a path such as "extra_info.level", not {by!r}')
        self._rows, self.by = rows, by
        self.names = [file.name for file in rows.files]
        if by:
            numbers: dict[str, int] = {}
            values = (_value(row, by) for row in rows.each(f"Reading {by}"))
            self._numbers = np.fromiter((numbers.setdefault(value, len(numbers)) for value in values), int)
            self.names = list(numbers)

    @cached_property
    def of_prompt(self) -> np.ndarray:
        numbers = self._numbers if self.by else self._rows.owners(np.arange(len(self._rows)))
        return numbers.astype(np.min_scalar_type(len(self.names)))  # narrow ones sort in linear time

    def shares(self, weights: Any) -> np.ndarray:
        """The weight of each group, as a number."""
        known = some(map(repr, self.names), 20)
        known = f"The values of {self.by!r} are {known}." if self.by else f"The files are {known}. {_OR_BY}"
        if hasattr(weights, "items"):  # a pandas Series will do
            named = {str(name if self.by else Path(str(name))): weight for name, weight in weights.items()}
            keys = [name if self.by or name in named else Path(name).name for name in self.names]
            if unknown := sorted(
                name for name in named.keys() - keys if parse_number(named[name], "weights")
            ):
                hint = near_match(unknown[0], keys)
                raise ValueError(f"weights has {unknown[0]!r}{hint}, which no prompt has. {known}")
            if missing := [key for key in keys if key not in named]:
                raise ValueError(f"weights lacks {some(map(repr, missing))}. Give 0 to leave one out.")
            weights = [named[key] for key in keys]
        elif self.by or not hasattr(weights, "__len__") or len(weights) != len(self.names):
            raise ValueError(f"weights must map each {'value' if self.by else 'file'} to a number. {known}")
        shares = np.array([parse_number(weight, "weights") for weight in weights], float)
        is_of_empty_file = not self.by and shares[np.equal(self._rows.sizes(), 0)].any()
        if shares.min() < 0 or not shares.any() or is_of_empty_file:
            raise ValueError("weights must not be negative or all 0, and an empty file's must be 0")
        return shares


def _value(row: Row, by: str) -> str:
    """As text, because JSON and CSV make text of a level such as 3."""
    try:
        _, value = follow(row.record(), by)
    except BadRow as fault:
        raise DataError(f"by={by!r} needs a value in every row: {fault}", place=row.place) from None
    if isinstance(value, list | dict):
        raise DataError(f"by={by!r} leads to {value!r:.60}. Name a field with one value.", place=row.place)
    return str(value)


def _quotas(shares: np.ndarray, total: int) -> tuple[int, ...]:
    """An epoch's draws from each file, in whole rows that add up to `total`."""
    return tuple(np.diff(np.rint(shares.cumsum() / shares.sum() * total), prepend=0).astype(int).tolist())
