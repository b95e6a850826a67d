"""Memory for one-hot batches, taken back once nothing refers to it.

A batch is tens of megabytes. malloc gives blocks that large back to the system, and faulting them in
again costs up to as much as filling them.
"""

import contextlib
import mmap
import sys
import weakref
from collections import deque

import numpy as np


class Buffers:
    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=2)  # a steady loop frees one for each that it takes

    def floats(self, count: int) -> np.ndarray:
        """An uninitialised float32 array. Its memory is not reused while it or any view of it lives."""
        try:
            block = self._spare.pop()
        except IndexError:
            block = None
        if block is None or len(block) < 4 * count:
            block = _new_block(4 * count)
        array = np.frombuffer(block, np.float32, count)
        weakref.finalize(array, self._spare.append, block).atexit = False
        return array

    def clear(self) -> None:
        self._spare.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()


def _new_block(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # or a forked worker would write into its parent's
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
