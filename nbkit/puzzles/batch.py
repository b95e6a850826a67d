"""From canvases of uint8 tokens to the tensors that a model takes, on whichever device they have reached."""

import contextlib
import math
import mmap
import sys
import weakref
from collections import deque
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from nbkit.puzzles.grids import BLACK, COLOURS, EDGE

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


def one_hot(channels: int, buffers: Buffers, *parts: torch.Tensor) -> PuzzleBatch:
    """`parts` are a PuzzleBatch's, but the four grids are tokens, with EDGE wherever there is no colour."""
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


def sequences(inputs: torch.Tensor, labels: torch.Tensor, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"inputs": inputs.long(), "labels": labels.long(), "puzzle_id": ids}


@cache
def _levels(channels: int, device: torch.device) -> torch.Tensor:
    """The token of each channel. Channels past the padding's match none."""
    levels = torch.arange(BLACK, BLACK + channels, dtype=torch.float32, device=device)
    return levels.masked_fill(levels == BLACK + PAD_CLASS, EDGE)[:, None, None]
