"""What a length limit does: what it costs over all the prompts, and what it removes from one."""

import functools
import os
from collections.abc import Iterable

import numpy as np
import pandas as pd

from nbkit.prompts.sampler import Shuffle


def limit_costs(
    lengths: np.ndarray, drops: np.ndarray, limits: Iterable[int], batch_size: int
) -> pd.DataFrame:
    """By limit: how many prompts are too long (`cut`), the tokens `lost`, and the share that is padding.

    `drops` says of each prompt whether it is lost whole if it is too long. `padding` is for batches padded
    to their longest prompt, in PromptLoader's order for seed 0. `padding_to_limit` is for `pad_to=limit`.
    """
    order = functools.cache(lambda count: Shuffle((count,), batch_size, seed=0).at(0, np.arange(count)))
    rows = {}
    for limit in limits:
        kept = np.minimum(lengths, limit)[(lengths <= limit) | ~drops]
        padding = to_limit = 0.0
        if len(kept):
            starts = np.arange(0, len(kept), batch_size)
            slots = np.maximum.reduceat(kept[order(len(kept))], starts) @ np.diff(starts, append=len(kept))
            padding, to_limit = 1 - kept.sum() / slots, 1 - kept.mean() / limit
        rows[limit] = int((lengths > limit).sum()), int(lengths.sum() - kept.sum()), padding, to_limit
    columns = ["cut", "lost", "padding", "padding_to_limit"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("limit")


def stretches(whole: list[int], cut: list[int]) -> list[tuple[list[int], bool]]:
    """A prompt's ids as stretches, each with whether it is kept. The kept ones are exactly `cut`.

    Between the start and the end that the two share, what `whole` has is replaced by what `cut` has.
    """
    start = len(os.path.commonprefix([whole, cut]))  # noqa: RUF071, of lists
    end = len(os.path.commonprefix([whole[start:][::-1], cut[start:][::-1]]))  # noqa: RUF071
    parts = [(cut[:start], True), (whole[start : len(whole) - end], False), (cut[start:], True)]
    return [(ids, is_kept) for ids, is_kept in parts if ids]
