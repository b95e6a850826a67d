"""Prompts travel end to end as int32, and are padded and widened where they arrive."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch


class Padding(NamedTuple):
    """Masks come from lengths, never from ids: the pad token may also end a turn."""

    pad_id: int
    side: str

    @staticmethod
    def pack(prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.fromiter(map(len, prompts), np.int32, len(prompts))
        return np.fromiter(itertools.chain.from_iterable(prompts), np.int32, lengths.sum()), lengths

    def on_cpu(self, tokens: np.ndarray, lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        columns = np.arange(width, dtype=np.int32)
        mask = columns >= width - lengths[:, None] if self.side == "left" else columns < lengths[:, None]
        ids = np.full(mask.shape, self.pad_id, np.int64)
        ids[mask] = tokens
        return ids, mask.astype(np.int64)

    def on_device(self, tokens: torch.Tensor, lengths: torch.Tensor, width: int) -> tuple[torch.Tensor, ...]:
        # A gather, because assigning through a mask would wait for the device to count it.
        sizes = lengths[:, None]
        within = torch.arange(width, device=tokens.device) - (width - sizes if self.side == "left" else 0)
        mask = (within >= 0) & (within < sizes)
        gathered = tokens[(sizes.cumsum(0) - sizes + within) * mask]
        return torch.where(mask, gathered.long(), self.pad_id), mask.long()
