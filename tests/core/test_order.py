import numpy as np
import pytest
from scipy.stats import chisquare, spearmanr

from nbkit.core.order import derive_key, permute, random_bits


def test_bits_are_splitmix64s_published_values():
    assert random_bits(1234567, range(3)).tolist() == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]


@pytest.mark.parametrize("size", [*range(1, 12), 255, 256, 257, 10_007])
def test_a_shuffle_holds_every_value_once(size):
    assert sorted(permute(derive_key(size), np.arange(size), size)) == list(range(size))


@pytest.mark.parametrize("size", [3, 10, 50])
def test_any_position_may_hold_any_value_after_any_other(size):
    keys = random_bits(0, np.arange(20_000))
    first, second = (permute(keys, np.full(keys.size, position), size) for position in (0, 1))
    assert chisquare(np.bincount(first)).pvalue > 1e-3
    assert chisquare(np.bincount((second - first) % size)[1:]).pvalue > 1e-3


def test_a_huge_range_is_shuffled_without_a_table():
    values = permute(derive_key(1), np.arange(5000), 10**14)
    assert len(set(values)) == 5000 and values.max() > 0.99e14
    assert abs(spearmanr(values[1:], values[:-1]).statistic) < 0.05
