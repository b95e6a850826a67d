"""From rows of uint8 tokens to the tensors that a model takes, on the CPU or on a device."""

from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from nbkit.device import Compact
from nbkit.puzzles.grids import BLACK, COLOURS, square

PAD_CLASS = COLOURS

Array = TypeVar("Array", np.ndarray, torch.Tensor)


class PuzzleBatch(NamedTuple):
    """One-hot float32 grids. Channels 0 to 9 are the colours, and 10 is padding and edge markers."""

    train_in: torch.Tensor  # [B, max_demos, num_colors, img_size, img_size]
    train_out: torch.Tensor
    test_in: torch.Tensor  # [B, num_colors, img_size, img_size]
    test_out: torch.Tensor
    demo_mask: torch.Tensor  # bool [B, max_demos]: true where a slot is padding
    task_id: torch.Tensor  # int32 [B]
    content_mask: torch.Tensor  # bool [B, img_size, img_size]: the box of the test output


def one_hot_batch(
    demos: np.ndarray, tests: list[np.ndarray], padded: np.ndarray, ids: np.ndarray, channels: int
) -> Compact:
    """`demos` is [input or output, B, slot, cell], and `tests` is inputs and outputs of [B, cell]."""
    tokens = np.concatenate([*demos, *tests], axis=None).reshape(-1, demos.shape[-1])
    arrays = (square(tokens), padded, ids.astype(np.int32))
    return Compact(arrays, partial(_one_hot_on_cpu, channels), partial(_one_hot_on_device, channels))


def sequence_batch(inputs: np.ndarray, labels: np.ndarray, ids: np.ndarray) -> Compact:
    return Compact((inputs, labels, ids), _sequence_on_cpu, _sequence_on_device)


def _one_hot_on_cpu(channels: int, tokens: np.ndarray, padded: np.ndarray, ids: np.ndarray) -> PuzzleBatch:
    classes = tokens - np.uint8(BLACK)  # padding and markers wrap round, past every colour
    np.minimum(classes, np.full(classes.shape[1:], PAD_CLASS, np.uint8), out=classes)
    grids = np.empty((len(tokens), channels, *tokens.shape[1:]), np.float32)
    np.equal(classes[:, None], np.arange(channels, dtype=np.uint8)[:, None, None], out=grids)
    parts = (*_roles(grids, *padded.shape), padded, ids, _boxes(tokens[-len(ids) :] >= BLACK))
    return PuzzleBatch(*map(torch.from_numpy, parts))


def _one_hot_on_device(
    channels: int, tokens: torch.Tensor, padded: torch.Tensor, ids: torch.Tensor
) -> PuzzleBatch:
    classes = torch.where(tokens < BLACK, PAD_CLASS, tokens - BLACK)
    grids = classes[:, None] == torch.arange(channels, dtype=torch.uint8, device=tokens.device)[:, None, None]
    roles = (role.float() for role in _roles(grids, *padded.shape))
    return PuzzleBatch._make([*roles, padded, ids, _boxes(tokens[-len(ids) :] >= BLACK)])


def _roles(grids: Array, size: int, slots: int) -> tuple[Array, Array, Array, Array]:
    demos = grids[: -2 * size].reshape(2, size, slots, *grids.shape[1:])
    return demos[0], demos[1], grids[-2 * size : -size], grids[-size:]


def _boxes(coloured: Any) -> Any:
    return coloured.any(2)[:, :, None] & coloured.any(1)[:, None, :]


def _sequence_on_cpu(inputs: np.ndarray, labels: np.ndarray, ids: np.ndarray) -> dict[str, torch.Tensor]:
    return {
        "inputs": torch.from_numpy(inputs.astype(np.int64)),
        "labels": torch.from_numpy(labels.astype(np.int64)),
        "puzzle_id": torch.from_numpy(ids),
    }


def _sequence_on_device(
    inputs: torch.Tensor, labels: torch.Tensor, ids: torch.Tensor
) -> dict[str, torch.Tensor]:
    return {"inputs": inputs.long(), "labels": labels.long(), "puzzle_id": ids}
