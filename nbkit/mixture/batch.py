"""From rows of tokens to the batch that a training loop gets.

A batch travels compact: its tokens as narrow as they are stored, its documents as runs, and its loss mask as
bytes. It is widened only when it has arrived.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbkit.runtime.device import Compact, Device, map_tensors
from nbkit.runtime.trainer import IGNORED

OUTPUTS = ("tuple", "dict", "transformers")


@dataclass(eq=False, slots=True)
class TokenBatch:
    """B rows of T tokens, which unpack as `inp, tgt, doc`. Each is an int64 tensor [B, T].

        inp, tgt, doc = batch = loader.next()
        loss = cross_entropy(model(inp, batch.position_ids)[batch.loss_mask], tgt[batch.loss_mask])

    Args:
        inp: The model's input.
        tgt: The token that follows each input. Where there are loss masks, packing or padding, it is -100
            wherever `loss_mask` is false.
        doc: The document of each input token, counted from 0 in each row. An EOS token belongs to the
            document that it ends or starts, and padding is a document of its own.
        source: int64 [B], each row's place in the loader's `sources`.
        step: Which batch of its stream or pass this is, from 0.
        trains_last: bool [B], the last column of `loss_mask`, which `doc` cannot tell. None is all false.
    """

    inp: torch.Tensor
    tgt: torch.Tensor
    doc: torch.Tensor
    source: torch.Tensor | None = None
    step: int | None = None
    trains_last: torch.Tensor | None = None

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((self.inp, self.tgt, self.doc))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    @property
    def position_ids(self) -> torch.Tensor:
        """int64 [B, T], from 0 at the start of each row and of each document."""
        columns = torch.arange(self.doc.shape[1], device=self.doc.device)
        # Not cummax, which MPS lacks in torch 2.7, nor nonzero, which waits for the device.
        starts = self._starts()
        documents = starts.cumsum(dim=1) - 1
        first_columns = torch.zeros_like(documents).scatter_add_(1, documents, columns * starts)
        return columns - first_columns.gather(1, documents)

    @property
    def cu_seqlens(self) -> torch.Tensor:
        """int32 document edges in the flattened batch, 0 to B * T, as variable-length attention takes."""
        starts = self._starts().flatten().nonzero().flatten()
        return torch.cat([starts, starts.new_full((1,), self.doc.numel())]).int()

    @property
    def loss_mask(self) -> torch.Tensor:
        """bool [B, T], false where the target belongs to the next document, or is not trained on."""
        mask = ~self._starts().roll(-1, dims=1)
        if self.trains_last is not None:
            mask[:, -1] = self.trains_last
        return mask & (self.tgt != IGNORED)

    def to(self, device: Device, non_blocking: bool = False) -> "TokenBatch":
        """The batch on another device. Lightning and accelerate call this.

        Args:
            device: Where it goes.
            non_blocking: As for `torch.Tensor.to`.
        """
        return _map_batch(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "TokenBatch":
        """The batch in pinned memory. DataLoader calls this."""
        return _map_batch(self, lambda tensor: tensor.pin_memory())

    def _starts(self) -> torch.Tensor:
        return self.doc.diff(dim=1, prepend=self.doc[:, :1] - 1) != 0


@map_tensors.register
def _map_batch(batch: TokenBatch, change: Callable[[torch.Tensor], torch.Tensor]) -> TokenBatch:
    names = ("inp", "tgt", "doc", "source", "trains_last")
    return replace(batch, **map_tensors({name: getattr(batch, name) for name in names}, change))


class Rows(NamedTuple):
    """A whole number of batches."""

    tokens: np.ndarray  # [n, T + 1], contiguous
    starts: np.ndarray  # from `blank_flags(n, T + 1)`, true at each document's first token
    trained: np.ndarray | None  # bool [n, T + 1]. None is plain windows, whose targets are all left in `tgt`
    source: np.ndarray  # int64 [n]


def blank_flags(rows: int, width: int) -> np.ndarray:
    """An array for `_document_runs` to read eight flags at a time. The rows past `rows` are filler."""
    flags = np.empty((-(-rows // 8) * 8, width), bool)
    flags[rows:] = False
    return flags


def collate(rows: Rows, steps: Iterable[int], B: int, output: str) -> Iterator[Compact]:
    """A batch for every B rows, each with the next of `steps`. This overwrites `rows.starts`."""
    tokens, starts, trained, source = rows
    count = len(tokens)
    masks = ~starts[:count, -1] if trained is None else trained[:, 1:] & ~starts[:count, 1:]
    runs, first_runs = _document_runs(starts, count)
    signed = tokens.view(f"i{tokens.itemsize}")  # since some devices' unsigned kernels are partial
    parts = zip(range(0, count, B), itertools.pairwise(first_runs[::B].tolist()), steps, strict=False)
    for first, (low, high), step in parts:
        part = slice(first, first + B)
        arrays = (signed[part], runs[low:high], source[part], masks[part])
        on_cpu = partial(_widen_on_cpu, tokens.dtype, step)
        on_device = partial(_widen_on_device, tokens.dtype, step)
        if output == "tuple":
            yield Compact(arrays, on_cpu, on_device)
        elif output == "dict":
            yield Compact(arrays, partial(_as_dict, on_cpu), partial(_as_dict, on_device))
        else:  # what is made here on the host need not be waited for on the device
            lengths = runs[low:high, 0]
            edges, longest = np.append(0, lengths.cumsum()).astype(np.int32), int(lengths.max())
            finish = partial(_for_transformers, longest)
            yield Compact((edges, *arrays), partial(finish, on_cpu), partial(finish, on_device))


def _document_runs(starts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs' documents as [n, 2] of (length, id), and each row's first run, with n at the end."""
    width = starts.shape[1]
    starts[:count, 0] = True
    starts[:count, -1] = False  # a row's last token is only ever a target
    # Few flags are set, so look first for the 8-byte words that hold any.
    words = starts.ravel().view(np.uint64)
    [busy] = (words != 0).nonzero()
    [found] = words[busy].view(bool).nonzero()
    edges = 8 * busy[found >> 3] + (found & 7)
    rows = edges // width
    edges -= rows  # as places in the inputs, whose rows are one token shorter
    firsts = rows.searchsorted(np.arange(count + 1))
    # Lengths come first: up to torch 2.9, MPS crashes on repeats that lie at an offset in their storage.
    runs = np.empty((edges.size, 2), np.int64)
    runs[:-1, 0] = edges[1:] - edges[:-1]
    runs[-1, 0] = count * (width - 1) - edges[-1]
    runs[:, 1] = np.arange(edges.size) - firsts[rows]
    return runs, firsts


def _widen_on_device(
    dtype: np.dtype,
    step: int,
    tokens: torch.Tensor,
    runs: torch.Tensor,
    source: torch.Tensor,
    mask: torch.Tensor,
) -> TokenBatch:
    """`mask` is the loss mask or, for plain windows, its last column."""
    wide = tokens.long()
    if dtype.kind == "u" and dtype.itemsize < 8:
        wide &= (1 << 8 * dtype.itemsize) - 1
    inp = wide[:, :-1].clone(memory_format=torch.contiguous_format)
    tgt = wide[:, 1:].clone(memory_format=torch.contiguous_format)
    if mask.ndim == 2:
        tgt, mask = tgt.where(mask, IGNORED), mask[:, -1]
    # Given the output's size, torch need not wait for the device to learn it.
    doc = runs[:, 1].repeat_interleave(runs[:, 0], output_size=inp.numel()).view(inp.shape)
    return TokenBatch(inp, tgt, doc, source, step, mask)


def _widen_on_cpu(
    dtype: np.dtype, step: int, tokens: np.ndarray, runs: np.ndarray, source: np.ndarray, mask: np.ndarray
) -> TokenBatch:
    """The same in NumPy, which on a CPU is three times as fast."""
    B, T = tokens.shape[0], tokens.shape[1] - 1
    # Inputs and targets are the rows seen twice, a token apart. Widening both in one call gives up the
    # GIL once, and leaves one block, which malloc keeps for the next batch.
    wide = np.ndarray((2, B, T), dtype, tokens, 0, (dtype.itemsize, *tokens.strides)).astype(np.int64, "C")
    if mask.ndim == 2:
        np.copyto(wide[1], IGNORED, where=~mask)
        mask = mask[:, -1].copy()
    doc = runs[:, 1].repeat(runs[:, 0]).reshape(B, T)
    tensor = torch.from_numpy
    return TokenBatch(tensor(wide[0]), tensor(wide[1]), tensor(doc), tensor(source), step, tensor(mask))


def _as_dict(widen: Callable[..., TokenBatch], *arrays: Any) -> dict[str, Any]:
    batch, names = widen(*arrays), ("inp", "tgt", "doc", "position_ids", "loss_mask", "source", "step")
    return {name: getattr(batch, name) for name in names}


def _for_transformers(
    longest: int, widen: Callable[..., TokenBatch], edges: Any, *arrays: Any
) -> dict[str, Any]:
    batch, edges = widen(*arrays), torch.as_tensor(edges)
    targets = batch.tgt.where(batch.loss_mask, IGNORED)
    return {
        "input_ids": batch.inp,
        # A model that ignores `shift_labels` shifts these itself, and so never sees a row's last target.
        "labels": torch.nn.functional.pad(targets[:, :-1], (1, 0), value=IGNORED),
        "shift_labels": targets,
        # Positions keep documents apart only if the model has neither a cache nor an attention mask.
        "position_ids": batch.position_ids,
        "use_cache": False,
        # Flash attention heeds positions only when B is 1, and otherwise needs these.
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
        "source_ids": batch.source,  # a model passes over this, but its loss has an argument named `source`
    }
