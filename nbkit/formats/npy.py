"""Arrays in .npy files, read in place. Nothing here can load a pickle."""

import os

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.files import StrPath, reading


def map_npy(path: StrPath) -> np.memmap:
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            array = np.lib.format.open_memmap(file.name, "r")
        except OSError:
            raise
        except Exception as error:  # NumPy parses the header as Python, which fails in many ways
            problem = f"damaged, cut short or not an array of numbers ({error!s:.80}). Write it again."
            raise DataError(problem, place=path) from None
    if array.offset + array.nbytes != size:
        problem = f"its header claims {array.nbytes:,} bytes, but {size - array.offset:,} follow."
        raise DataError(f"{problem} Write it again.", place=path)
    return array
