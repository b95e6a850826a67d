"""The header of a .npy file, read with no trust in it. Nothing here can load a pickle."""

import io
import warnings
from typing import BinaryIO

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.files import MAX_NPY_HEADER_BYTES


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
