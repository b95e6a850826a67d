"""Batches of prompts for an RL run.

An epoch is one seeded shuffle of all the rows, so a file sorted by topic is mixed from the first batch.
A rank reads only its own rows, through the index, and tokenises a few hundred at a time: each prompt
once an epoch, on every core, while the next ones are being parsed.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self, TypedDict

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from nbkit.cursor import Cursor
from nbkit.device import Compact, Device
from nbkit.errors import check_int, warn
from nbkit.prompts.dataset import RLJSONLDataset
from nbkit.prompts.padding import Padding
from nbkit.prompts.render import Prompt
from nbkit.prompts.sampler import Sampler, Weights, quotas_of
from nbkit.prompts.source import PromptSource
from nbkit.prompts.tally import Tally
from nbkit.ranks import resolve_rank


class PromptBatch(TypedDict):
    """A plain dict. Everything has a row for each prompt and each member of its group."""

    input_ids: torch.Tensor  # int64 [rows, length]
    attention_mask: torch.Tensor  # int64 [rows, length]
    index: torch.Tensor  # int64 [rows]: the prompt's number in the dataset
    records: list[dict[str, Any]]  # as written, for the reward function


class PromptLoader(IterableDataset[PromptBatch]):
    """Each iteration is one epoch. `batch_size` counts prompts a rank, each repeated `group_size` times.

    Every rank gets `len(loader)` batches. docs/prompts.md describes the arguments.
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
        self.dataset = dataset
        sizes = [len(file) for file in dataset._source.rows.files]
        sampler = Sampler(
            sizes,
            check_int("batch_size", batch_size),
            *resolve_rank(rank, world_size),
            seed=check_int("seed", seed, least=0),
            shuffle=bool(shuffle),
            quotas=None if weights is None else quotas_of(weights, dataset.paths, sizes),
        )
        self._batches = _Batches(
            dataset._source,
            dataset._tally,
            dataset._padding,
            sampler,
            group_size=check_int("group_size", group_size),
            width=pad_to and int(pad_to),
            steps_in_chunk=max(1, dataset._chunk_size // sampler.batch_size),
            background=bool(prefetch),
        )
        self._cursor = Cursor(self._batches, sampler.steps, prefetch=prefetch, device=device)
        if 0 < (left := sampler.total % sampler.global_batch) < sampler.world_size:
            warn(
                f"An epoch's last batch has {left} prompts for {sampler.world_size} ranks, so "
                f"{sampler.world_size - left} are repeated to give every rank one."
            )

    def __len__(self) -> int:
        return self._batches.sampler.steps

    def __iter__(self) -> Iterator[PromptBatch]:
        return iter(self._cursor)

    @property
    def epoch(self) -> int:
        """How many epochs are behind it, so `while loader.epoch < 3` also works after a resume."""
        place = self._cursor.place
        return place.epoch + (place.position >= len(self))

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state("prompt", self._fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load(state, "prompt", self._fingerprint)

    def close(self) -> None:
        """The dataset stays open, since other loaders may share it."""
        self._cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        source, sampler = self._batches.source, self._batches.sampler
        digests = "".join(file.footer.digest for file in source.rows.files)
        return source.rendering() | {
            "the data": hashlib.sha256(digests.encode()).hexdigest()[:16],
            "the number of prompts": len(source),
            "the tokenizer": source.renderer.tokenizer.fingerprint,
            "max_seq_length": source.limit,
            "overlong": source.overlong,
            "truncation_side": source.side,
            "padding_side": self._batches.padding.side,
            "pad_to": self._batches.width,
            "the global batch (batch_size × ranks)": sampler.global_batch,
            "group_size": self._batches.group_size,
            "seed": sampler.seed,
            "shuffle": sampler.shuffle,
            "weights (as draws an epoch)": sampler.quotas,
        }


@dataclass(frozen=True)
class _Batches:
    source: PromptSource
    tally: Tally
    padding: Padding
    sampler: Sampler
    group_size: int
    width: int | None
    steps_in_chunk: int
    background: bool

    def __call__(self, epoch: int, steps: range) -> Iterator[Compact]:
        spans = range(0, len(steps), self.steps_in_chunk)
        plan = (self.sampler.rows(epoch, steps[start : start + self.steps_in_chunk]) for start in spans)
        size = self.sampler.batch_size  # only an epoch's last batch is shorter
        for chunk in self.source.chunks(plan, self.background and not get_worker_info()):
            self.tally.add(chunk)
            for start in range(0, len(chunk.rows), size):
                yield self._compact(chunk.rows[start : start + size], chunk.prompts[start : start + size])

    def _compact(self, rows: np.ndarray, prompts: list[Prompt]) -> Compact:
        tokens, lengths = self.padding.pack([prompt.ids for prompt in prompts])
        records = [prompt.record for prompt in prompts for _ in range(self.group_size)]
        rest: dict[str, Any] = {"width": self.width or int(lengths.max()), "records": records}
        return Compact(
            (tokens, lengths, rows.copy()), partial(self._on_cpu, **rest), partial(self._on_device, **rest)
        )

    def _on_cpu(self, tokens: Any, lengths: Any, rows: Any, width: int, records: list[Any]) -> PromptBatch:
        arrays = [*self.padding.on_cpu(tokens, lengths, width), rows]
        if self.group_size > 1:
            arrays = [array.repeat(self.group_size, axis=0) for array in arrays]
        ids, mask, index = map(torch.from_numpy, arrays)
        return PromptBatch(input_ids=ids, attention_mask=mask, index=index, records=records)

    def _on_device(self, tokens: Any, lengths: Any, rows: Any, width: int, records: list[Any]) -> PromptBatch:
        tensors = [*self.padding.on_device(tokens, lengths, width), rows]
        ids, mask, index = (tensor.repeat_interleave(self.group_size, dim=0) for tensor in tensors)
        return PromptBatch(input_ids=ids, attention_mask=mask, index=index, records=records)
