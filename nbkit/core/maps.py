"""Memory maps that hold no file descriptor, so that thousands may be open."""

import ctypes
import mmap
import os
import sys
import weakref
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np

if sys.platform != "win32":
    import resource

    _libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL, which is slow to win back
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(file: BinaryIO) -> np.ndarray:
    """A file's bytes, for random access. Python's own mmap keeps a descriptor, and there are often 256."""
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
