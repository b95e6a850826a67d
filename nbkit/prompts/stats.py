"""What a length limit costs: prompts cut, tokens lost, and padding."""

import difflib
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from nbkit.prompts.sampler import Sampler


def limit_costs(lengths: np.ndarray, limits: Iterable[int], batch_size: int) -> pd.DataFrame:
    """By limit: how many prompts are `cut` and tokens `lost`, and the share of an epoch that is padding.

    `padding` is for batches padded to their longest prompt, in PromptLoader's order for seed 0.
    `padding_to_limit` is for `pad_to=limit`.
    """
    sampler = Sampler([len(lengths)], batch_size)
    starts = np.arange(0, len(lengths), batch_size)
    longest = np.maximum.reduceat(lengths[sampler.rows(0, range(sampler.steps))], starts)
    sizes, rows = np.diff(starts, append=len(lengths)), {}
    for limit in limits:
        kept = int(np.minimum(lengths, limit).sum())
        rows[limit] = {
            "cut": int((lengths > limit).sum()),
            "lost": int(lengths.sum()) - kept,
            "padding": 1 - kept / (np.minimum(longest, limit) @ sizes),
            "padding_to_limit": 1 - kept / (limit * len(lengths)),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("limit")


def survivors(whole: Sequence[int], cut: Sequence[int]) -> np.ndarray:
    """Which of a prompt's tokens are still there after it was cut."""
    kept, most = np.zeros(len(whole), bool), min(len(whole), len(cut))
    head = next((n for n in range(most) if whole[n] != cut[n]), most)
    tail = next((n for n in range(most - head) if whole[-1 - n] != cut[-1 - n]), most - head)
    kept[:head] = kept[len(whole) - tail :] = True
    # A chat may be cut in several messages.
    rest = whole[head : len(whole) - tail], cut[head : len(cut) - tail]
    for start, _, size in difflib.SequenceMatcher(None, *rest, len(whole) > 4000).get_matching_blocks():
        kept[head + start : head + start + size] = True
    return kept
