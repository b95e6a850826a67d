"""What a length limit costs: prompts cut, tokens lost, and padding."""

import functools
from collections.abc import Iterable

import numpy as np
import pandas as pd

from nbkit.prompts.sampler import Sampler


def limit_costs(
    lengths: np.ndarray, limits: Iterable[int], batch_size: int, *, drop: bool = False
) -> pd.DataFrame:
    """By limit: how many prompts are `cut` and tokens `lost`, and the share of an epoch that is padding.

    `padding` is for batches padded to their longest prompt, in PromptLoader's order for seed 0.
    `padding_to_limit` is for `pad_to=limit`. With `drop`, a prompt that is too long is lost whole.
    """

    @functools.cache
    def order(count: int) -> np.ndarray:
        return Sampler([count], batch_size).rows_at(0, np.arange(count))

    rows = {}
    for limit in limits:
        kept = lengths[lengths <= limit] if drop else np.minimum(lengths, limit)
        costs = {"cut": int((lengths > limit).sum()), "lost": int(lengths.sum() - kept.sum())}
        if not len(kept):
            rows[limit] = costs | {"padding": 0.0, "padding_to_limit": 0.0}
            continue
        starts = np.arange(0, len(kept), batch_size)
        slots = np.maximum.reduceat(kept[order(len(kept))], starts) @ np.diff(starts, append=len(kept))
        rows[limit] = costs | {"padding": 1 - kept.sum() / slots, "padding_to_limit": 1 - kept.mean() / limit}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("limit")
