"""A batch of tokens: three tensors that unpack, and what comes with them.

DataLoader and its kin rebuild a batch as `type(batch)(*tensors)`, which keeps only its class and its
tensors. So the rows' sources, the step and any stored mask ride on the `doc` tensor. They last for as long
as that very tensor does, and cannot be mistaken for those of rows that were sliced, joined or reordered.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from nbkit.runtime.device import Device, map_tensors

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
