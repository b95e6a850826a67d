"""BRIDGE: goes once its users have moved."""

# ruff: noqa
# mypy: ignore-errors
from __future__ import annotations
import ctypes, itertools, mmap, os, sys, weakref, struct
from bisect import bisect_left, bisect_right
from types import SimpleNamespace
import numpy as np
from nbkit.core.errors import DataError
from nbkit.core.files import reading

MEGATRON_HEADER = struct.Struct("<9sQBQQ")


class DocumentIndex:
    def __init__(self, shard):
        from nbkit.mixture.source import load_index

        self.index = load_index(shard)

    def starts(self, start, stop):
        return (self.index.between(start, stop) - start).tolist()


def opening_flags(
    tokens: np.ndarray, first: int, delimiter: str, eos_id: int, index: DocumentIndex | None
) -> np.ndarray:
    """Which of a shard's tokens from `first` on open a document. The first of them always does."""
    opens = np.zeros(tokens.size, bool)
    if index is not None:
        opens[index.starts(first, first + tokens.size)] = True
    elif delimiter == "before":
        np.equal(tokens, eos_id, out=opens)
    else:
        np.equal(tokens[:-1], eos_id, out=opens[1:])
    opens[0] = True
    return opens


def blank_flags(rows: int, width: int) -> np.ndarray:
    """An array for `document_runs` to read eight flags at a time. The rows past `rows` are filler."""
    flags = np.empty((-(-rows // 8) * 8, width), bool)
    flags[rows:] = False
    return flags


def document_runs(starts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Run-length code the document ids of `count` windows, whose flags are true at each first token.

    Returns [n, 2] of (id, length), and the number of each row's first run, with n at the end.
    """
    width = starts.shape[1]
    starts[:count, 0] = True
    starts[:count, -1] = False  # a window's last token is only ever a target
    # Few flags are set, so look first for the 8-byte words that hold any.
    words = starts.ravel().view(np.uint64)
    [busy] = (words != 0).nonzero()
    [found] = words[busy].view(bool).nonzero()
    edges = 8 * busy[found >> 3] + (found & 7)
    rows = edges // width
    edges -= rows  # as places in the inputs, whose rows are one token shorter
    firsts = rows.searchsorted(np.arange(count + 1))
    runs = np.empty((edges.size, 2), np.int64)
    runs[:, 0] = np.arange(edges.size) - firsts[rows]
    runs[:-1, 1] = edges[1:] - edges[:-1]
    runs[-1, 1] = count * (width - 1) - edges[-1]
    return runs, firsts


# Memory maps that hold no file descriptor, and many windows copied out of them in one call.


if sys.platform != "win32":
    import resource

    _libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL, which is slow to win back
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_SLICES = (1, 8, 64, 512)  # in tokens. More sizes would take more calls, and fewer would take more slices.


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


def mask_of(shard: Shard) -> Shard:
    """A shard's loss mask, to be read like a shard of bytes."""
    return type(shard)(str(shard.mask_path), "raw", np.dtype(np.uint8), shard.tokens)


def common_dtype(shards: Iterable[Shard]) -> np.dtype:
    """One that holds the tokens of every shard."""
    widest = np.result_type(*{shard.dtype for shard in shards})
    return widest if widest.kind != "f" else np.dtype(np.int64)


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


def _windows(addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """All the maps as one array of overlapping windows of `size` bytes, and the addresses as places in it.

    One indexing operation then copies any number of windows, and never touches the gaps between maps.
    """
    low, high = int(addresses.min()), int(addresses.max())
    return _memory(low, high - low + 1, f"|V{size}"), addresses - low


def _copy_rows(addresses: np.ndarray, length: int, dtype: np.dtype) -> np.ndarray:
    """A row of `length` items from each address."""
    try:
        windows, places = _windows(addresses, length * dtype.itemsize)
    except ValueError:  # NumPy refuses a view of more than 2**63 bytes, which only very long rows come to
        return _copy_pieces(addresses, np.full(addresses.size, length), dtype).reshape(-1, length)
    return windows[places].view(dtype).reshape(-1, length)


def _copy_pieces(addresses: np.ndarray, lengths: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Pieces of memory, laid end to end. Their lengths are in items of `dtype`.

    NumPy copies many things at once only if they are of one size. So each piece is covered with slices of
    the largest size that fits in it, of which the last may overlap the one before.
    """
    joined = np.empty(lengths.sum(), dtype)
    width, firsts = dtype.itemsize, lengths.cumsum() - lengths
    for size, larger in itertools.pairwise([*_SLICES, sys.maxsize]):
        [pieces] = ((size <= lengths) & (lengths < larger)).nonzero()
        if not pieces.size:
            continue
        counts = -(-lengths[pieces] // size)
        pieces = pieces.repeat(counts)  # one for each slice
        earlier = np.arange(pieces.size) - (counts.cumsum() - counts).repeat(counts)
        within = np.minimum(earlier * size, lengths[pieces] - size)
        source, places = _windows(addresses[pieces] + within * width, size * width)
        target = np.ndarray(joined.size - size + 1, source.dtype, joined, strides=(width,))
        target[firsts[pieces] + within] = source[places]
    return joined


def _request(addresses: np.ndarray, size: int) -> None:
    """Have the disk read all these windows at once. Page faults would ask for them one after another."""
    for address in addresses.tolist():
        into_page = address % mmap.PAGESIZE
        _libc.madvise(address - into_page, into_page + size, mmap.MADV_WILLNEED)


class MappedShards:
    """Shards, mapped when first read. The maps last as long as this object.

    `check` is given the number of each shard that has just been mapped, and raises if it may not be read.
    """

    def __init__(
        self, shards: Sequence[Shard], length: int, check: Callable[[int], None] | None = None
    ) -> None:
        self.shards, self.length, self._check = shards, length, check
        self._dtypes = sorted({shard.dtype for shard in shards}, key=str)
        self.dtype = common_dtype(shards)
        self._kinds = np.array([self._dtypes.index(shard.dtype) for shard in shards])
        self._widths = np.array([shard.dtype.itemsize for shard in shards])
        self._starts = np.zeros(len(shards), np.int64)  # the address of each first token, 0 until mapped
        self._disk_reads = -1
        self._maps: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._maps)

    def open(self, shards: np.ndarray) -> None:
        """Map and check those of these shards that are not mapped yet."""
        for number in np.unique(shards[self._starts[shards] == 0]).tolist():
            self._map(number)

    def gather(self, shards: np.ndarray, offsets: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """A row of `length` tokens from each (shard, offset), `size` rows at a time."""
        addresses = self._addresses(shards, offsets)
        for first in range(0, len(shards), size):
            part = slice(first, first + size)
            if self._missing_cache():
                _request(addresses[part], self.length * self.dtype.itemsize)
            if self._dtypes == [self.dtype]:
                yield _copy_rows(addresses[part], self.length, self.dtype)
                continue
            rows = np.empty((len(shards[part]), self.length), self.dtype)
            for dtype, chosen in self._by_dtype(shards[part]):
                rows[chosen] = _copy_rows(addresses[part][chosen], self.length, dtype)
            yield rows

    def join(self, shards: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """A piece of each length from each (shard, offset), laid end to end."""
        addresses = self._addresses(shards, offsets)
        if self._dtypes == [self.dtype]:
            return _copy_pieces(addresses, lengths, self.dtype)
        tokens = np.empty(lengths.sum(), self.dtype)
        for dtype, chosen in self._by_dtype(shards):
            tokens[chosen.repeat(lengths)] = _copy_pieces(addresses[chosen], lengths[chosen], dtype)
        return tokens

    def _by_dtype(self, shards: np.ndarray) -> list[tuple[np.dtype, np.ndarray]]:
        kinds = self._kinds[shards]
        return [(self._dtypes[kind], kinds == kind) for kind in np.unique(kinds).tolist()]

    def _addresses(self, shards: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        self.open(shards)
        return self._starts[shards] + offsets * self._widths[shards]

    def _missing_cache(self) -> bool:
        """Whether this process has had to go to the disk since the last call."""
        if sys.platform == "win32":
            return False
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._disk_reads = self._disk_reads, usage.ru_majflt + usage.ru_inblock
        return self._disk_reads > before

    def _map(self, number: int) -> None:
        shard = self.shards[number]
        data = map_file(shard.path)
        if data.size != shard.offset + shard.tokens * shard.dtype.itemsize:
            raise DataError(
                "its size has changed since it was opened. Make the loader again.", place=shard.path
            )
        if self._check:
            self._check(number)
        # Kept only now, so that a refused file can be put back. If two threads map a file at once, both must
        # keep the same map, since addresses point into it.
        data = self._maps.setdefault(shard.path, data)
        self._starts[number] = data.ctypes.data + shard.offset
