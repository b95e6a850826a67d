"""From canvases of uint8 tokens to the tensors that a model takes, on the CPU or on a device."""

import itertools
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from nbkit.puzzles.buffers import Buffers
from nbkit.puzzles.grids import BLACK, COLOURS, EDGE
from nbkit.runtime.device import CPU, Compact

PAD_CLASS = COLOURS


class PuzzleBatch(NamedTuple):
    """One-hot float32 grids. Channels 0 to 9 are the colours, and 10 is padding and edge markers."""

    train_in: torch.Tensor  # [B, max_demos, num_colors, img_size, img_size]
    train_out: torch.Tensor
    test_in: torch.Tensor  # [B, num_colors, img_size, img_size]
    test_out: torch.Tensor
    demo_mask: torch.Tensor  # bool [B, max_demos]: true where a slot is padding
    task_id: torch.Tensor  # int32 [B]
    content_mask: torch.Tensor  # bool [B, img_size, img_size]: the cells of the test output


def one_hot_batch(parts: tuple[np.ndarray, ...], channels: int, buffers: Buffers) -> Compact:
    """`parts` are a PuzzleBatch's, but the four grids are tokens, with EDGE wherever there is no colour."""
    return Compact(parts, partial(_one_hot_on_cpu, channels, buffers), partial(_one_hot, channels))


def sequence_batch(inputs: np.ndarray, labels: np.ndarray, ids: np.ndarray) -> Compact:
    return Compact((inputs, labels, ids), _sequence_on_cpu, _sequence)


def _one_hot_on_cpu(channels: int, buffers: Buffers, *parts: np.ndarray) -> PuzzleBatch:
    ends = list(itertools.accumulate(tokens.size * channels for tokens in parts[:4]))
    memory = buffers.floats(ends[-1])
    levels = _levels(channels, CPU)
    grids = []
    for tokens, start, end in zip(parts, [0, *ends], ends, strict=False):
        shape = (*tokens.shape[:-2], channels, *tokens.shape[-2:])
        out = torch.from_numpy(memory[start:end].reshape(shape))
        # With floats in and out, this is one vectorised pass that costs little more than its writes.
        floats = torch.from_numpy(tokens[..., None, :, :].astype(np.float32))
        grids.append(torch.eq(floats, levels, out=out))
    return PuzzleBatch(*grids, *map(torch.from_numpy, parts[4:]))


def _one_hot(channels: int, *parts: torch.Tensor) -> PuzzleBatch:
    levels = _levels(channels, parts[0].device)
    grids = [(tokens.unsqueeze(-3) == levels).float() for tokens in parts[:4]]
    return PuzzleBatch(*grids, *parts[4:])


@cache
def _levels(channels: int, device: torch.device) -> torch.Tensor:
    """The token of each channel. Channels past the padding's match none."""
    levels = torch.arange(BLACK, BLACK + channels, dtype=torch.float32, device=device)
    return levels.masked_fill(levels == BLACK + PAD_CLASS, EDGE)[:, None, None]


def _sequence_on_cpu(inputs: np.ndarray, labels: np.ndarray, ids: np.ndarray) -> dict[str, torch.Tensor]:
    return {
        "inputs": torch.from_numpy(inputs.astype(np.int64)),
        "labels": torch.from_numpy(labels.astype(np.int64)),
        "puzzle_id": torch.from_numpy(ids),
    }


def _sequence(inputs: torch.Tensor, labels: torch.Tensor, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"inputs": inputs.long(), "labels": labels.long(), "puzzle_id": ids}
