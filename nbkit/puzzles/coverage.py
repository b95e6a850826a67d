"""What a sampler would leave out or give away, said before its first batch."""

import math

import numpy as np

from nbkit.core.errors import DataError, counted, warn
from nbkit.puzzles.sampler import Sampler

_LONG_LIST = 16  # pairs; an ARC task has fewer, and a generator such as RE-ARC makes hundreds
_TO_EVALUATE = "To evaluate each test once, pass test_batch_size or test_set_mode=True."


def check_coverage(sampler: Sampler) -> None:
    if sampler.evaluating:
        return
    split = sampler.split
    if split.holds_tests and sampler.draws_pairs:
        raise ValueError(
            f'pairs="random" would train on the tests of the {split.name} split. Use split="train", which '
            f"has the demos of held-out tasks. {_TO_EVALUATE}"
        )
    _check_lengths(sampler)
    if split.holds_tests:
        drawn = sum(sampler.lengths) * sampler.batch_size
        tests = sum(len(each.targets) for each in split.sets)
        warn(
            f"The {split.name} split is being sampled as for training: an iteration gives "
            f"{counted(drawn, 'row')} at random, not its {counted(tests, 'test')}. {_TO_EVALUATE}"
        )
    else:
        warn_of_unseen_pairs(sampler)


def warn_of_unseen_pairs(sampler: Sampler) -> None:
    if sampler.evaluating or sampler.draws_pairs:
        return
    firsts = [(each.arrays, each.arrays.groups[:-1]) for each in sampler.split.sets]
    counts = np.concatenate([arrays.starts(at + 1) - arrays.starts(at) for arrays, at in firsts])
    seen = 1 + sampler.max_demos if sampler.one_hot else 1
    long = counts[(counts >= _LONG_LIST) & (counts > 2 * seen)]
    if len(long):
        warn(
            f"{(long - seen).sum():,} of the {long.sum():,} pairs of {counted(len(long), 'long task')} can "
            'never be seen, as the target is always the last pair. To train on them all, pass pairs="random".'
        )


def _check_lengths(sampler: Sampler) -> None:
    for each, length in zip(sampler.split.sets, sampler.lengths, strict=True):
        if not length:
            groups, size = len(each.arrays.groups) - 1, sampler.batch_size
            to_train = f"Pass epochs_per_iter={math.ceil(size / groups)} or more, or a smaller batch."
            remedy = f"{to_train} {_TO_EVALUATE}" if sampler.split.holds_tests else to_train
            raise DataError(
                f"{counted(groups, 'group')} cannot fill a batch of {size:,}. {remedy}",
                place=each.arrays.where,
            )
