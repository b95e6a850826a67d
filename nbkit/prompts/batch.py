"""Prompts travel end to end as int32, and are padded and widened where they arrive."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch

from nbkit.prompts.render import Prompt
from nbkit.runtime.device import Compact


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
    records: list[dict[str, Any]]


class Padding(NamedTuple):
    """Masks come from lengths, never from ids: the pad token may also end a turn."""

    pad_id: int
    side: str

    def on_cpu(self, tokens: np.ndarray, lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        columns = np.arange(width, dtype=np.int32)
        mask = columns >= width - lengths[:, None] if self.side == "left" else columns < lengths[:, None]
        ids = np.full(mask.shape, self.pad_id, np.int64)
        ids[mask] = tokens
        return ids, mask.astype(np.int64)

    def on_device(self, tokens: torch.Tensor, lengths: torch.Tensor, width: int) -> tuple[torch.Tensor, ...]:
        # A gather, because assigning through a mask would wait for the device to count it.
        sizes = lengths[:, None]
        starts = sizes.cumsum(0) - sizes
        first_column = width - sizes if self.side == "left" else 0
        within = torch.arange(width, device=tokens.device) - first_column
        mask = (within >= 0) & (within < sizes)
        gathered = tokens[(starts + within) * mask]
        return torch.where(mask, gathered.long(), self.pad_id), mask.long()


def concatenate(prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The prompts' ids end to end, and their lengths."""
    lengths = np.fromiter(map(len, prompts), np.int32, len(prompts))
    tokens = np.fromiter(itertools.chain.from_iterable(prompts), np.int32, lengths.sum())
    return tokens, lengths


def compact_batch(
    rows: np.ndarray, prompts: Sequence[Prompt], padding: Padding, group_size: int, pad_to: int | None
) -> Compact:
    tokens, lengths = concatenate([prompt.ids for prompt in prompts])
    records = [prompt.record for prompt in prompts for _ in range(group_size)]
    truncated = np.array([prompt.cut for prompt in prompts])
    width = pad_to or int(lengths.max())
    return Compact(
        (tokens, lengths, rows.copy(), truncated),
        partial(expand_on_cpu, padding, group_size, width, records),
        partial(expand_on_device, padding, group_size, width, records),
    )


def expand_on_cpu(
    padding: Padding,
    group_size: int,
    width: int,
    records: list[dict[str, Any]],
    tokens: np.ndarray,
    lengths: np.ndarray,
    rows: np.ndarray,
    truncated: np.ndarray,
) -> PromptBatch:
    arrays = [*padding.on_cpu(tokens, lengths, width), rows, truncated]
    if group_size > 1:
        arrays = [array.repeat(group_size, axis=0) for array in arrays]
    ids, mask, index, cut = map(torch.from_numpy, arrays)
    return PromptBatch(input_ids=ids, attention_mask=mask, index=index, truncated=cut, records=records)


def expand_on_device(
    padding: Padding,
    group_size: int,
    width: int,
    records: list[dict[str, Any]],
    tokens: torch.Tensor,
    lengths: torch.Tensor,
    rows: torch.Tensor,
    truncated: torch.Tensor,
) -> PromptBatch:
    tensors = [*padding.on_device(tokens, lengths, width), rows, truncated]
    ids, mask, index, cut = (tensor.repeat_interleave(group_size, dim=0) for tensor in tensors)
    return PromptBatch(input_ids=ids, attention_mask=mask, index=index, truncated=cut, records=records)
