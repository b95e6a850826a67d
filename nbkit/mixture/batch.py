"""A batch of tokens: three tensors that unpack, and what comes with them.

DataLoader and its kin rebuild a batch as `type(batch)(*tensors)`, which keeps only its class and its
tensors. So the rows' sources, the step and any stored mask ride on the `doc` tensor. They last for as long
as that very tensor does, and cannot be mistaken for those of rows that were sliced, joined or reordered.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from nbkit.mixture.shards import document_runs
from nbkit.runtime.device import Compact, Device, map_tensors

# What a batch's class knows of its loss mask, for when none is stored. `doc` cannot say whether a row's last
# target opens a new document, but a pair of ids can: the one that closes a document and the one that opens
# it, or -1. None leaves that target hidden, and "stored" says that only a stored mask will do.
Marks = tuple[int, int] | Literal["stored"] | None

# Source, step and stored mask. Plain values, so that `torch.load` takes a saved `doc` with weights_only.
_Riders = tuple[torch.Tensor, int, torch.Tensor | None]


class _Tensors(NamedTuple):
    inp: torch.Tensor
    tgt: torch.Tensor
    doc: torch.Tensor


class TokenBatch(_Tensors):
    """B rows of T tokens, which unpack as `inp, tgt, doc`. Each is an int64 tensor [B, T].

    Args:
        inp: The model's input: a window of T + 1 tokens, less its last.
        tgt: The tokens to predict: the same window, less its first.
        doc: The document of each input token, counted from 0 in each row. An EOS token belongs to the
            document that it ends or starts.
    """

    __slots__ = ()
    _marks: Marks = None

    @property
    def source(self) -> torch.Tensor:
        """int64 [B], each row's place in the loader's `sources`."""
        return self._required("source")[0]

    @property
    def step(self) -> int:
        """Which batch of its stream or pass this is, from 0."""
        return self._required("step")[1]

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
        """bool [B, T], False where the target belongs to the next document, or is not trained on."""
        riders = self._required("loss_mask") if self._marks == "stored" else self._riders()
        if riders is not None and riders[2] is not None:
            return riders[2].clone()  # the caller may change it in place
        mask = ~self._starts().roll(-1, dims=1)
        if isinstance(self._marks, tuple):
            closing, opening = self._marks
            mask[:, -1] = (self.inp[:, -1] != closing) & (self.tgt[:, -1] != opening)
        return mask

    def to(self, device: Device, non_blocking: bool = False) -> "TokenBatch":
        """The batch on another device, with all that comes with it. Lightning and accelerate call this.

        Args:
            device: Where it goes.
            non_blocking: As for `torch.Tensor.to`.
        """
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "TokenBatch":
        """The batch in pinned memory, with all that comes with it. DataLoader calls this."""
        return map_tensors(self, lambda tensor: tensor.pin_memory())

    def _riders(self) -> _Riders | None:
        return getattr(self.doc, "_nbkit", None)

    def _required(self, name: str) -> _Riders:
        riders = self._riders()
        if riders is None:
            raise ValueError(  # not AttributeError, which getattr and hasattr would swallow
                f"This TokenBatch has no {name}, since it was built from other tensors than its loader's. "
                "Move a batch with batch.to(device), or pass output='dict' to the loader."
            )
        return riders

    def _starts(self) -> torch.Tensor:
        return self.doc.diff(dim=1, prepend=self.doc[:, :1] - 1) != 0

    def __reduce__(self) -> tuple[Any, ...]:
        riders = self._riders()
        if riders is None:
            return _restore, (self._marks, *self)
        source, step, mask = riders
        # A worker sends each tensor through a file of its own, which is slow for a few numbers.
        return _restore, (self._marks, *self, source.tolist() if source.is_cpu else source, step, mask)


@functools.cache
def batch_type(marks: Marks) -> type[TokenBatch]:
    return type("TokenBatch", (TokenBatch,), {"__slots__": (), "__module__": __name__, "_marks": marks})


def new_batch(
    kind: type[TokenBatch],
    inp: torch.Tensor,
    tgt: torch.Tensor,
    doc: torch.Tensor,
    source: torch.Tensor,
    step: int,
    mask: torch.Tensor | None,
) -> TokenBatch:
    doc._nbkit = (source, step, mask)  # type: ignore[attr-defined]
    return tuple.__new__(kind, (inp, tgt, doc))


@map_tensors.register
def _map_batch(batch: TokenBatch, change: Callable[[torch.Tensor], torch.Tensor]) -> TokenBatch:
    """The batch with `change`, which must keep the rows as they are, applied to each of its tensors."""
    inp, tgt, doc = map(change, batch)
    riders = batch._riders()
    if riders is None:
        return type(batch)(inp, tgt, doc)
    source, step, mask = riders
    return new_batch(type(batch), inp, tgt, doc, change(source), step, None if mask is None else change(mask))


# Pickled batches name this function and its module, so neither may be renamed.
def _restore(
    marks: Marks, inp: torch.Tensor, tgt: torch.Tensor, doc: torch.Tensor, *riders: Any
) -> TokenBatch:
    if not riders:
        return batch_type(marks)(inp, tgt, doc)
    source, step, mask = riders
    return new_batch(batch_type(marks), inp, tgt, doc, torch.as_tensor(source, device=doc.device), step, mask)


# From rows of tokens to compact batches, and from those to each `output`, on the CPU or on a device.
#
# Windows, packed rows and the full pass all end here. A compact batch is the rows' narrow tokens, their
# documents as runs of (id, length), their sources, and a loss mask if the tokens alone cannot give it.


_IGNORED = -100  # the label that torch's cross entropy passes over


class Rows(NamedTuple):
    """A whole number of batches."""

    tokens: np.ndarray  # [n, T + 1], contiguous
    starts: np.ndarray  # from `blank_flags(n, T + 1)`, true at each document's first token; it is overwritten
    trained: np.ndarray | None  # bool [n, T + 1], true where a token is trained on as a target; None is all
    source: np.ndarray  # int64 [n]


def collate(
    rows: Rows, steps: Iterable[int], B: int, output: str, marks: Marks = "stored"
) -> Iterator[Compact]:
    """A batch for every B rows, each with the next of `steps`.

    `marks` is only for plain windows, whose loss mask can be had from their tokens.
    """
    tokens, starts, trained, source = rows
    masks = None
    if not _tell_the_mask(marks):
        masks = ~starts[: len(tokens), 1:]
        if trained is not None:
            masks &= trained[:, 1:]
    runs, first_runs = document_runs(starts, len(tokens))
    signed = tokens.view(f"i{tokens.itemsize}")
    form = _Form(batch_type(marks), tokens.dtype, OUTPUTS[output])
    parts = zip(range(0, len(tokens), B), itertools.pairwise(first_runs[::B].tolist()), steps, strict=False)
    for first, (low, high), step in parts:
        part = slice(first, first + B)
        arrays: tuple[np.ndarray, ...] = (signed[part], runs[low:high], source[part])
        if masks is not None:
            arrays += (masks[part],)
        yield Compact(arrays, partial(_expand_on_cpu, form, step), partial(_expand_on_device, form, step))


def _tell_the_mask(marks: Marks) -> bool:
    """Whether EOS lies on the same side of every document, and every token is trained on."""
    return isinstance(marks, tuple) and -1 in marks


def _as_dict(batch: TokenBatch) -> dict[str, Any]:
    names = ("inp", "tgt", "doc", "position_ids", "loss_mask", "source", "step")
    return {name: getattr(batch, name) for name in names}


def _for_transformers(batch: TokenBatch) -> dict[str, Any]:
    """A model that ignores `shift_labels` shifts `labels` itself, and so never sees a row's last target."""
    targets = batch.tgt.where(batch.loss_mask, _IGNORED)
    labels = torch.nn.functional.pad(targets[:, :-1], (1, 0), value=_IGNORED)
    return {
        "input_ids": batch.inp,
        "labels": labels,
        "shift_labels": targets,
        # These keep documents apart only if the model has neither a cache nor an attention mask.
        "position_ids": batch.position_ids,
        "use_cache": False,
    }


OUTPUTS = {"tuple": None, "dict": _as_dict, "transformers": _for_transformers}


class _Form(NamedTuple):
    kind: type[TokenBatch]
    dtype: np.dtype  # of the tokens, which travel as signed integers since unsigned kernels are partial
    convert: Callable[[TokenBatch], Any] | None


def _expand_on_cpu(
    form: _Form,
    step: int,
    tokens: np.ndarray,
    runs: np.ndarray,
    source: np.ndarray,
    mask: np.ndarray | None = None,
) -> Any:
    kind, dtype, convert = form
    B, T = tokens.shape[0], tokens.shape[1] - 1
    # Inputs and targets are the rows seen twice, a token apart. Widening both in one call gives up the
    # GIL once, and leaves one block, which malloc keeps for the next batch.
    twice = np.ndarray((2, B, T), dtype, tokens, 0, (dtype.itemsize, *tokens.strides))
    wide = twice.astype(np.int64, "C")
    inp, tgt = torch.from_numpy(wide[0]), torch.from_numpy(wide[1])
    doc = torch.from_numpy(runs[:, 0].repeat(runs[:, 1]).reshape(B, T))
    stored = None if mask is None else torch.from_numpy(mask)
    batch = new_batch(kind, inp, tgt, doc, torch.from_numpy(source), step, stored)
    return convert(batch) if convert else batch


def _expand_on_device(
    form: _Form,
    step: int,
    tokens: torch.Tensor,
    runs: torch.Tensor,
    source: torch.Tensor,
    mask: torch.Tensor | None = None,
) -> Any:
    kind, dtype, convert = form
    wide = tokens.long()
    if dtype.kind == "u" and dtype.itemsize < 8:
        wide &= (1 << 8 * dtype.itemsize) - 1
    inp = wide[:, :-1].clone(memory_format=torch.contiguous_format)
    tgt = wide[:, 1:].clone(memory_format=torch.contiguous_format)
    # Given the output's size, torch need not wait for the device to learn it.
    doc = runs[:, 0].repeat_interleave(runs[:, 1], output_size=inp.numel()).view(inp.shape)
    batch = new_batch(kind, inp, tgt, doc, source, step, mask)
    return convert(batch) if convert else batch
