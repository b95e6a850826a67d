"""From rows of tokens to compact batches, and from those to each `output`, on the CPU or on a device.

Windows, packed rows and the full pass all end here. A compact batch is the rows' narrow tokens, their
documents as runs of (id, length), their sources, and a loss mask if the tokens alone cannot give it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbkit.mixture.batch import Marks, TokenBatch, batch_type, new_batch
from nbkit.mixture.boundaries import document_runs
from nbkit.runtime.device import Compact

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
