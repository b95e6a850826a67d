"""Seeded randomness that can be read at any position, with no state and no table.

Saved loader states depend on these values, so they are plain integer arithmetic that no release of
NumPy can change, and nbkit must not change them either.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

_ROUNDS = 8  # with six, neighbours in a range of ten were measurably related
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_key(*labels: str | int) -> int:
    """A 64-bit key for one use of a seed, such as `derive_key(seed, "windows", source)`."""
    text = "\0".join(map(str, labels))
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "little")


def random_bits(key: ArrayLike, positions: ArrayLike) -> np.ndarray:
    """Values `positions` of the SplitMix64 stream seeded with `key`, as uint64."""
    bits = (np.atleast_1d(positions).astype(np.uint64) + 1) * _GOLDEN + np.asarray(key, np.uint64)
    bits ^= bits >> 30
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> 27
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    return bits


def random_below(key: ArrayLike, positions: ArrayLike, bound: ArrayLike) -> np.ndarray:
    """Uniform int64 in [0, bound), one for each position."""
    return (random_bits(key, positions) % np.asarray(bound, np.uint64)).view(np.int64)


def permute(key: ArrayLike, positions: ArrayLike, size: ArrayLike) -> np.ndarray:
    """Elements `positions` of a shuffle of range(size). `key` and `size` may vary by element.

    A Feistel network shuffles a near-square grid that covers the range. The few values that land
    past its end are sent through again.
    """
    values = np.atleast_1d(positions).astype(np.uint64)
    keys = np.broadcast_to(np.asarray(key, np.uint64), values.shape)
    sizes = np.broadcast_to(np.asarray(size, np.uint64), values.shape)
    if (values >= sizes).any():
        raise ValueError("a position lies outside the range being shuffled")
    values = _feistel(keys, values, sizes)
    while (outside := values >= sizes).any():
        values[outside] = _feistel(keys[outside], values[outside], sizes[outside])
    return values.view(np.int64)


def _feistel(keys: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    width = np.sqrt(sizes).astype(np.uint64) + 1
    height = (sizes + width - 1) // width
    row, column = np.divmod(values, width)
    for _ in range(_ROUNDS):
        keys = keys * _GOLDEN + 1
        shift = (column + keys) * np.uint64(0xBF58476D1CE4E5B9)
        shift ^= shift >> 32
        shift *= np.uint64(0x94D049BB133111EB)
        row += (shift >> 32) * height >> 32
        # `row % height` without a division: below `height`, the difference wraps to a huge number.
        row, column, height, width = column, np.minimum(row, row - height), width, height
    return row * width + column


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(first, first + count)` for each pair, laid end to end."""
    return np.arange(counts.sum()) + (firsts - (counts.cumsum() - counts)).repeat(counts)
