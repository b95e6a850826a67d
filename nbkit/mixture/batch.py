"""A batch of tokens, and its two expansions from narrow windows and runs of document ids."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch


class _Tensors(NamedTuple):
    inp: torch.Tensor
    tgt: torch.Tensor
    doc: torch.Tensor


class TokenBatch(_Tensors):
    """`inp`, `tgt` and `doc`, each int64 [B, T]. `doc` counts documents from 0 in each row."""

    __slots__ = ()
    # `doc` cannot say whether a row's last target opens a new document, but these ids can: the one that
    # closes a document and the one that opens it, or -1. They sit on a subclass, because DataLoader and
    # its kin rebuild a batch as `type(batch)(*tensors)`.
    _marks: tuple[int, int] | None = None

    @property
    def position_ids(self) -> torch.Tensor:
        """int64 [B, T], from 0 at the start of each row and of each document."""
        columns = torch.arange(self.doc.shape[1], device=self.doc.device)
        return columns - (columns * self._starts()).cummax(dim=1).values

    @property
    def cu_seqlens(self) -> torch.Tensor:
        """int32 document edges in the flattened batch, 0 to B * T, as variable-length attention takes."""
        starts = self._starts().flatten().nonzero().flatten()
        return torch.cat([starts, starts.new_full((1,), self.doc.numel())]).int()

    @property
    def loss_mask(self) -> torch.Tensor:
        """bool [B, T], False where the target belongs to the next document."""
        mask = ~self._starts().roll(-1, dims=1)
        if self._marks is not None:  # else the last column stays hidden, to be safe
            closing, opening = self._marks
            mask[:, -1] = (self.inp[:, -1] != closing) & (self.tgt[:, -1] != opening)
        return mask

    def _starts(self) -> torch.Tensor:
        return self.doc.diff(dim=1, prepend=self.doc[:, :1] - 1) != 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._marks, *self)


@functools.cache
def batch_type(marks: tuple[int, int] | None) -> type[TokenBatch]:
    return type("TokenBatch", (TokenBatch,), {"__slots__": (), "__module__": __name__, "_marks": marks})


def _restore(marks: tuple[int, int] | None, *tensors: torch.Tensor) -> TokenBatch:
    return batch_type(marks)(*tensors)


def expand_on_cpu(
    kind: type[TokenBatch], dtype: np.dtype, windows: np.ndarray, runs: np.ndarray
) -> TokenBatch:
    """`windows` is [B, T + 1] tokens of `dtype`, seen as signed. `runs` is [n, 2]: document id, length."""
    rows, T = windows.shape[0], windows.shape[1] - 1
    # Inputs and targets are the windows seen twice, a token apart. Widening both in one call gives up the
    # GIL once, and leaves one block, which malloc keeps for the next batch.
    twice = np.ndarray((2, rows, T), dtype, windows, strides=(dtype.itemsize, *windows.strides))
    wide = twice.astype(np.int64, order="C")
    doc = runs[:, 0].repeat(runs[:, 1]).reshape(rows, T)
    return kind(torch.from_numpy(wide[0]), torch.from_numpy(wide[1]), torch.from_numpy(doc))


def expand_on_device(
    kind: type[TokenBatch], dtype: np.dtype, windows: torch.Tensor, runs: torch.Tensor
) -> TokenBatch:
    wide = windows.long()
    if dtype.kind == "u" and dtype.itemsize < 8:  # sent as signed, since unsigned kernels are partial
        wide &= (1 << 8 * dtype.itemsize) - 1
    inp, tgt = (part.clone(memory_format=torch.contiguous_format) for part in (wide[:, :-1], wide[:, 1:]))
    # Given the output's size, torch need not wait for the device to learn it.
    doc = runs[:, 0].repeat_interleave(runs[:, 1], output_size=inp.numel())
    return kind(inp, tgt, doc.view(inp.shape))
