"""Memory maps that hold no file descriptor, and many windows copied out of them in one call."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from nbkit.errors import DataError
from nbkit.files import reading
from nbkit.mixture.shards import Shard

if sys.platform != "win32":
    import resource

    _libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL, which is slow to win back
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(path: str) -> np.ndarray:
    """A file's bytes, for random access. Python's own mmap keeps a descriptor, and there are often 256."""
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return np.empty(0, np.uint8)
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc.madvise(address, size, mmap.MADV_RANDOM)  # or each miss would read far more than a window
    array = _memory(address, size, "|u1")
    weakref.finalize(array, _libc.munmap, address, size).atexit = False  # threads may outlive atexit
    return array


def _memory(address: int, count: int, typestr: str) -> np.ndarray:
    """Read-only items of any size, one starting at every byte from `address` on."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": (count,),
        "strides": (1,),
        "typestr": typestr,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _request(addresses: np.ndarray, size: int) -> None:
    """Have the disk read all these windows at once. Page faults would ask for them one after another."""
    for address in addresses.tolist():
        into_page = address % mmap.PAGESIZE
        _libc.madvise(address - into_page, into_page + size, mmap.MADV_WILLNEED)


class MappedShards:
    """Shards, mapped when first read. The maps last as long as this object."""

    def __init__(self, shards: Sequence[Shard], length: int) -> None:
        self.shards, self.length = shards, length
        self._dtypes = sorted({shard.dtype for shard in shards}, key=str)
        widest = np.result_type(*self._dtypes)
        self.dtype = widest if widest.kind != "f" else np.dtype(np.int64)  # holds every shard's tokens
        self._kinds = np.array([self._dtypes.index(shard.dtype) for shard in shards])
        self._widths = np.array([shard.dtype.itemsize for shard in shards])
        self._starts = np.zeros(len(shards), np.int64)  # the address of each first token, 0 until mapped
        self._disk_reads = -1
        self._maps: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._maps)

    def file(self, path: str) -> np.ndarray:
        # If two threads map a file at once, both must keep the same map: addresses point into it.
        return self._maps[path] if path in self._maps else self._maps.setdefault(path, map_file(path))

    def gather(self, shards: np.ndarray, offsets: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """A row of `length` tokens from each (shard, offset), `size` rows at a time."""
        for number in np.unique(shards[self._starts[shards] == 0]).tolist():
            self._map(number)
        addresses = self._starts[shards] + offsets * self._widths[shards]
        # Seen as one array of overlapping windows, all the maps are read by a single indexing operation,
        # with no loop over rows. Only the windows asked for are touched, never the gaps between maps.
        low = int(addresses.min(initial=sys.maxsize))
        places, count = addresses - low, int(addresses.max(initial=low)) - low + 1
        views = [_memory(low, count, f"|V{self.length * dtype.itemsize}") for dtype in self._dtypes]
        for first in range(0, len(places), size):
            part = slice(first, first + size)
            if self._missing_cache():
                _request(addresses[part], self.length * self.dtype.itemsize)
            if len(views) == 1:
                yield views[0][places[part]].view(self.dtype).reshape(-1, self.length)
                continue
            rows = np.empty((len(places[part]), self.length), self.dtype)
            for kind, (view, dtype) in enumerate(zip(views, self._dtypes, strict=True)):
                chosen = self._kinds[shards[part]] == kind
                rows[chosen] = view[places[part][chosen]].view(dtype).reshape(-1, self.length)
            yield rows

    def _missing_cache(self) -> bool:
        """Whether this process has had to go to the disk since the last call."""
        if sys.platform == "win32":
            return False
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._disk_reads = self._disk_reads, usage.ru_majflt + usage.ru_inblock
        return self._disk_reads > before

    def _map(self, number: int) -> None:
        shard = self.shards[number]
        data = self.file(shard.path)
        if data.size != shard.offset + shard.tokens * shard.dtype.itemsize:
            raise DataError(f"{shard.path}: its size has changed since it was opened. Make the loader again.")
        self._starts[number] = data.ctypes.data + shard.offset
