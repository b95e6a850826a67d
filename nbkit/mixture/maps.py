"""Many stretches of mapped shards, copied out in one call."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nbkit.core.maps import map_file, memory_at, read_ahead
from nbkit.core.order import ranges
from nbkit.mixture.shards import Shard

if sys.platform != "win32":
    import resource


_MOST_MAPS = 1 << 14  # Linux allows a process 65,530
_SLICES = (1, 8, 64, 512)  # in tokens. More sizes would take more calls, and fewer would take more slices.


class MappedShards:
    """Shards, each mapped when it is first read. A map goes on showing a file that is replaced or deleted.

    Stretches are given as arrays: the number of each one's shard, its offset there, and its length.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.dtype = common_dtype(shards)
        self._dtypes = sorted({shard.dtype for shard in shards}, key=str)
        self._kinds = np.array([self._dtypes.index(shard.dtype) for shard in shards])
        self._widths = np.array([shard.dtype.itemsize for shard in shards])
        self._disk_reads = -1
        self.release()

    def gather(self, shards: np.ndarray, offsets: np.ndarray, length: int) -> np.ndarray:
        """A row for each stretch."""
        addresses, _maps = self._locate(shards, offsets, length)
        if self._dtypes == [self.dtype]:
            return _copy_rows(addresses, length, self.dtype)
        rows = np.empty((len(shards), length), self.dtype)
        for dtype, chosen in self._by_dtype(shards):
            rows[chosen] = _copy_rows(addresses[chosen], length, dtype)
        return rows

    def scatter(
        self,
        shards: np.ndarray,
        offsets: np.ndarray,
        lengths: np.ndarray,
        out: np.ndarray,
        places: np.ndarray,
    ) -> None:
        """Copy each stretch to its place in `out`, which is flat."""
        addresses, _maps = self._locate(shards, offsets, lengths)
        if self._dtypes == [out.dtype]:
            _copy_pieces(addresses, lengths, out, places)
            return
        for dtype, chosen in self._by_dtype(shards):
            sizes = lengths[chosen]
            out[ranges(places[chosen], sizes)] = _joined(addresses[chosen], sizes, dtype)

    def request(self, shards: np.ndarray, offsets: np.ndarray, lengths: np.ndarray | int) -> None:
        """Say that these stretches will soon be read, in case they are not in the page cache."""
        self._locate(shards, offsets, lengths, request=sys.platform != "win32")

    def release(self) -> None:
        """Let go of the maps. Those that another thread is copying from last until it has finished."""
        self._mapped: tuple[np.ndarray, dict[int, np.ndarray]] = np.zeros(len(self.shards), np.int64), {}

    def _locate(
        self, shards: np.ndarray, offsets: np.ndarray, lengths: np.ndarray | int, request: bool = False
    ) -> tuple[np.ndarray, object]:
        """The stretches' addresses, which are good for as long as the caller holds the second value."""
        if len(self._mapped[1]) > _MOST_MAPS:
            self.release()
        starts, maps = self._mapped  # the address of each shard's first token is 0 until it is mapped
        for number in sorted(set(shards[starts[shards] == 0].tolist())):
            with self.shards[number].open() as file:
                content = maps.setdefault(number, map_file(file))  # another thread may have come first
            starts[number] = content.ctypes.data + self.shards[number].offset
        widths = self._widths[shards]
        addresses = starts[shards] + offsets * widths
        if self._is_missing_cache() or request:
            read_ahead(addresses, lengths * widths)
        return addresses, maps

    def _by_dtype(self, shards: np.ndarray) -> list[tuple[np.dtype, np.ndarray]]:
        kinds = self._kinds[shards]
        return [(self._dtypes[kind], kinds == kind) for kind in np.unique(kinds).tolist()]

    def _is_missing_cache(self) -> bool:
        """Whether this process has had to go to the disk since the last call."""
        if sys.platform == "win32":
            return False
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._disk_reads = self._disk_reads, usage.ru_majflt + usage.ru_inblock
        return self._disk_reads > before

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedShards, (self.shards,)  # addresses mean nothing in another process


def common_dtype(shards: Iterable[Shard]) -> np.dtype:
    """One that holds the tokens of every shard."""
    widest = np.result_type(*{shard.dtype for shard in shards})
    return widest if widest.kind != "f" else np.dtype(np.int64)


def _windows(addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """All the maps as one array of overlapping windows of `size` bytes, and the addresses as places in it.

    One indexing operation then copies any number of windows, and never touches the gaps between maps.
    """
    low, high = int(addresses.min()), int(addresses.max())
    return memory_at(low, high - low + 1, f"|V{size}"), addresses - low


def _copy_rows(addresses: np.ndarray, length: int, dtype: np.dtype) -> np.ndarray:
    """A row of `length` items from each address."""
    try:
        windows, places = _windows(addresses, length * dtype.itemsize)
    except ValueError:  # NumPy refuses a view of more than 2**63 bytes, which only very long rows come to
        return _joined(addresses, np.full(addresses.size, length), dtype).reshape(-1, length)
    return windows[places].view(dtype).reshape(-1, length)


def _joined(addresses: np.ndarray, lengths: np.ndarray, dtype: np.dtype) -> np.ndarray:
    joined = np.empty(lengths.sum(), dtype)
    _copy_pieces(addresses, lengths, joined, lengths.cumsum() - lengths)
    return joined


def _copy_pieces(addresses: np.ndarray, lengths: np.ndarray, out: np.ndarray, firsts: np.ndarray) -> None:
    """Copy pieces of memory to `out`, in whose items their lengths and first places are counted.

    NumPy copies many things at once only if they are of one size. So each piece is covered with slices of
    the largest size that fits in it, of which the last may overlap the one before.
    """
    width = out.itemsize
    for size, larger in itertools.pairwise([*_SLICES, sys.maxsize]):
        [pieces] = ((size <= lengths) & (lengths < larger)).nonzero()
        if not pieces.size:
            continue
        counts = -(-lengths[pieces] // size)
        pieces = pieces.repeat(counts)  # one for each slice
        earlier = np.arange(pieces.size) - (counts.cumsum() - counts).repeat(counts)
        within = np.minimum(earlier * size, lengths[pieces] - size)
        source, places = _windows(addresses[pieces] + within * width, size * width)
        target = np.ndarray(out.size - size + 1, source.dtype, out, strides=(width,))
        target[firsts[pieces] + within] = source[places]
