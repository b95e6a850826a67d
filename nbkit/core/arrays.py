"""What NumPy lacks."""

import numpy as np


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(first, first + count)` for each pair, laid end to end."""
    return np.arange(counts.sum()) + (firsts - (counts.cumsum() - counts)).repeat(counts)
