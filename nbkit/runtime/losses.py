"""Each source's loss over a pass of evaluation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from nbkit.runtime.loader import group_size

_IGNORED = -100


class SourceLosses:
    """The mean loss of a target, over all sources and for each, however the targets fall among batches.

    Args:
        sources: The names that a batch's `source` indexes: the loader's `sources`.

    Example:
        losses = nbkit.SourceLosses(val.sources)
        for batch in val.eval_batches():
            losses.add(batch, model(batch.inp))
        losses.means("val")  # {"val_loss": 3.1, "val_code_loss": 2.4, "val_web_loss": 3.3}
    """

    def __init__(self, sources: Sequence[str]) -> None:
        self.sources = list(sources)
        self._totals = np.zeros((len(self.sources), 2))  # the summed loss, and how many targets

    @torch.no_grad()
    def add(self, batch: Any, logits: torch.Tensor) -> None:
        """Count a MixtureLoader's `batch`, of any `output`, given the model's `logits` for it."""
        if not isinstance(batch, dict):
            sources, targets = batch.source, batch.tgt.where(batch.loss_mask, _IGNORED)
        elif "shift_labels" in batch:
            sources, targets = batch["source_ids"], batch["shift_labels"]
        else:
            sources, targets = batch["source"], batch["tgt"].where(batch["loss_mask"], _IGNORED)
        # A row at a time, since a whole batch's logits may not fit in float32.
        rows = zip(logits, targets.to(logits.device), strict=True)
        sums = torch.stack([cross_entropy(row.float(), wanted, reduction="sum") for row, wanted in rows])
        counts = (targets != _IGNORED).sum(dim=1)
        np.add.at(self._totals, sources.tolist(), np.transpose([sums.tolist(), counts.tolist()]))

    def means(self, prefix: str = "eval") -> dict[str, float]:
        """`<prefix>_loss`, and `<prefix>_<source>_loss` for each source that had a target.

        In a process group they are over all ranks, so call it on every one.
        """
        shares = [self._totals] * group_size()
        if len(shares) > 1:
            dist.all_gather_object(shares, self._totals)
        totals = np.sum(shares, axis=0)
        names = [f"{prefix}_loss", *(f"{prefix}_{source}_loss" for source in self.sources)]
        rows = zip(names, [totals.sum(axis=0), *totals], strict=True)
        return {name: float(loss / targets) for name, (loss, targets) in rows if targets}
