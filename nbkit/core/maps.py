"""Files that are read in place, through memory maps."""

import ctypes
import mmap
import os
import sys
import weakref
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.files import StrPath, reading

if sys.platform != "win32":
    import resource

    _libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL, which is slow to win back
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(file: BinaryIO) -> np.ndarray:
    """A file's bytes, for random access. Python's own mmap keeps one of as few as 256 descriptors."""
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        return np.empty(0, np.uint8)
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc.madvise(address, size, mmap.MADV_RANDOM)  # or each miss would read far more than a window
    array = memory_at(address, size, "|u1")
    weakref.finalize(array, _libc.munmap, address, size).atexit = False  # threads may outlive atexit
    return array


def memory_at(address: int, count: int, typestr: str) -> np.ndarray:
    """Read-only items of any size, one starting at every byte from `address` on."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": (count,),
        "strides": (1,),
        "typestr": typestr,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def read_ahead(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """Have the disk read all these stretches at once. Page faults would ask for them one after another."""
    if sys.platform == "win32":
        return
    for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
        into_page = address % mmap.PAGESIZE
        _libc.madvise(address - into_page, into_page + size, mmap.MADV_WILLNEED)


def disk_reads() -> int:
    """A count that rises whenever this process has to go to the disk."""
    if sys.platform == "win32":
        return 0
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock


def map_npy(path: StrPath) -> np.memmap:
    """The array in a .npy file. This cannot load a pickle."""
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
