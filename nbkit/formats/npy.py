"""Arrays in .npy files, read in place. Nothing here can load a pickle."""

import io
import os
import warnings
from typing import BinaryIO

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.files import MAX_NPY_HEADER_BYTES, StrPath, reading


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
        problem = (
            f"its header claims {array.nbytes:,} bytes, but {size - array.offset:,} follow. Write it again."
        )
        raise DataError(problem, place=path)
    return array


def read_header(file: BinaryIO, path: object) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Shape, whether the order is Fortran's, and dtype. Leaves the file at its first value."""
    file.seek(0)
    head = io.BytesIO(file.read(MAX_NPY_HEADER_BYTES))  # NumPy would read all that the header claims to be
    try:
        with warnings.catch_warnings(action="ignore"):
            if np.lib.format.read_magic(head) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(head)
            else:
                shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(head)
        if min(shape, default=0) < 0:
            raise ValueError(f"shape {shape}")
    except Exception as error:  # NumPy parses it as Python, which fails in many ways
        raise DataError(
            f"its .npy header is damaged ({str(error)[:80]}). Write it again.", place=path
        ) from None
    file.seek(head.tell())
    return shape, fortran_order, dtype
