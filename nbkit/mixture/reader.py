"""From step numbers to compact batches, in four moves.

1. The sampler gives each row's source, and a shuffle gives its `Place` there.
2. Each place stands for some `Pieces` of shards: one window, or what `packing` put in that row.
3. `MappedShards` copies the pieces out, and their documents and loss masks are marked, which makes `Rows`.
4. `collate` cuts those into batches.

NumPy's cost for a call rivals its cost for a small batch. So rows are placed thousands at a time, and read a
few batches at a time.
"""

import functools
import itertools
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.maps import disk_reads, map_file, memory_at, read_ahead
from nbkit.core.order import derive_key, permute, random_below, random_bits, ranges
from nbkit.mixture.batch import Rows, blank_flags, collate
from nbkit.mixture.packing import BLOCK_ROWS, Layout, RecentPlans, piece_dtype, plan_block, shuffle_by_blocks
from nbkit.mixture.shards import Shard
from nbkit.runtime.device import Compact

_READ_TOKENS = 1 << 20  # stays in the processor's cache
_READ_PIECES = 1 << 16  # a seek waits for the read in progress, and short documents make that slow
_MOST_MAPS = 1 << 14  # Linux allows a process 65,530
_SLICES = (1, 8, 64, 512)  # in tokens. More sizes would take more calls, and fewer would take more slices.


class Places(NamedTuple):
    """Where some rows are. A packed row has the place of the window that it stands in for."""

    shards: np.ndarray  # for a row of chats, the first of its source
    offsets: np.ndarray  # in tokens; for a row of chats, its number
    keys: np.ndarray  # of the epoch's shuffle


class Pieces(NamedTuple):
    """The stretches of shards that some rows are made of, in order. Padding fills each row up to T + 1."""

    rows: np.ndarray
    shards: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray


class _Ruler:
    """Things that lie in shards, such as tokens or rows, numbered from 0 in each source."""

    def __init__(self, counts: Iterable[np.ndarray]) -> None:
        counts = list(counts)
        self.counts = np.concatenate(counts)  # by shard
        self.sizes = np.array([each.sum() for each in counts])  # by source
        self.earlier = np.concatenate([each.cumsum() - each for each in counts])  # by shard, in its source
        self._shard_starts = self.counts.cumsum() - self.counts
        self._source_starts = self.sizes.cumsum() - self.sizes

    def find(self, sources: np.ndarray | int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each, and its number there. Past a source's end, the numbers run on into the next."""
        overall = self._source_starts[sources] + numbers
        shards = self._shard_starts.searchsorted(overall, side="right") - 1
        return shards, overall - self._shard_starts[shards]


class Reader:
    """Reads rows from `layouts`, which are under the numbers that a batch's `source` gives.

    In here a source is its place in `layouts`, and a shard its place among all of theirs.
    """

    def __init__(self, layouts: Mapping[int, Layout], T: int, output: str) -> None:
        self.numbered, self.layouts, self.T, self._output = layouts, list(layouts.values()), T, output
        self.shards = [shard for layout in self.layouts for shard in layout.shards]
        self.owners = np.arange(len(layouts)).repeat([len(layout.shards) for layout in self.layouts])
        self._numbers = np.array(list(layouts), np.int64)[self.owners]
        self._sizes = np.array([shard.tokens for shard in self.shards])

        def by_shard(values: Iterable[object]) -> np.ndarray:
            return np.array(list(values))[self.owners]

        self._has_chats = by_shard(layout.chats is not None for layout in self.layouts)
        self._masked = by_shard(layout.source.masked for layout in self.layouts)
        self._eos_first = by_shard(layout.source.delimiter == "before" for layout in self.layouts)
        self._indexed = by_shard(layout.source.delimiter == "index" for layout in self.layouts)
        self._eos_last = not (self._eos_first | self._indexed | self._has_chats).any()
        self._rows = _Ruler(layout.rows_by_shard(T) for layout in self.layouts)
        self._tokens = _Ruler(layout.tokens_by_shard() for layout in self.layouts)
        self.release()

    def release(self) -> None:
        """Let go of the maps and the plans. They are made again when next needed."""
        self._maps = MappedShards(self.shards)
        self._mask_maps = MappedShards([shard.mask or shard for shard in self.shards])
        self._plans = [RecentPlans(len(self.layouts)) for _ in self.layouts]
        for layout in self.layouts:
            layout.source.release()

    def shuffled(self, sources: np.ndarray, earlier: np.ndarray, keys: np.ndarray, packed: bool) -> Places:
        """The rows that follow so many `earlier` ones in their sources' orders. `keys` are by source."""
        sizes = self._rows_of(sources)
        epochs, numbers = np.divmod(earlier, sizes)
        keys = random_bits(keys[sources], epochs)
        if packed:
            by_blocks = np.array([layout.chats is None for layout in self.layouts])[sources]
            for shuffle, chosen in ((shuffle_by_blocks, by_blocks), (permute, ~by_blocks)):
                numbers[chosen] = shuffle(keys[chosen], numbers[chosen], sizes[chosen])
        else:
            numbers = permute(keys, numbers, sizes)
        return self._places(*self._rows.find(sources, numbers), keys, self.T)

    def random(self, sources: np.ndarray, rows: np.ndarray, key: int) -> Places:
        """A window for each row: a shard is drawn by its length, and then an offset in it."""
        self._rows_of(sources)
        shards, _ = self._tokens.find(sources, random_below(key, 2 * rows, self._tokens.sizes[sources]))
        return Places(shards, random_below(key, 2 * rows + 1, self._sizes[shards] - self.T), rows)

    def pieces(self, places: Places, packed: bool = False, width: int | None = None) -> Pieces:
        """What the rows at these places are made of. With a `width`, a window may end with its shard."""
        shards, offsets, keys = places
        if width:
            lengths = np.minimum(self._sizes[shards] - offsets, width)
        else:
            lengths = np.full(len(shards), self.T + 1)
        windows = Pieces(np.arange(len(shards)), shards, offsets, lengths)
        has_chats = self._has_chats[shards]
        if not np.count_nonzero(has_chats):
            return self._documents(windows) if packed else windows
        windows = Pieces(*(column[~has_chats] for column in windows))
        parts = [self._documents(windows) if packed and windows.rows.size else windows]
        for first in np.unique(shards[has_chats]).tolist():
            [rows] = (shards == first).nonzero()
            chats = self.layouts[self.owners[first]].chats
            assert chats is not None
            which, own_shards, starts, lengths = chats.pieces(offsets[rows], keys[rows])
            parts.append(Pieces(rows[which], first + own_shards, starts, lengths))
        merged = np.concatenate(parts, axis=1)
        return Pieces(*merged[:, merged[0].argsort(kind="stable")])

    def batches(
        self, places: Places, steps: Iterable[int], B: int, packed: bool = False
    ) -> Iterator[Compact]:
        """A batch for every B places."""
        _keep_freed_memory()
        hides = packed or bool(self._masked.any())
        steps = iter(steps)
        most = max(_READ_TOKENS // (B * self.T), 1)
        first, count = 0, 1 if packed else most  # `count` batches are read together
        while first < len(places.shards):
            part = Places(*(column[first : first + count * B] for column in places))
            pieces = self.pieces(part, packed)
            yield from collate(self._read(pieces, len(part.shards), hides), steps, B, self._output)
            first += count * B
            count = min(max(count * _READ_PIECES // len(pieces.rows), 1), most)

    def fixed(self, n: int, B: int, seed: int) -> Iterator[Compact]:
        """Batches that depend only on the seed, for a reader of one source."""
        [layout] = self.layouts
        rows, sources = np.arange(n * B), np.zeros(n * B, np.int64)
        key = derive_key(seed, "fixed", layout.source.label)
        if layout.chats:
            return self.batches(self.shuffled(sources, rows, np.array([key], np.uint64), False), range(n), B)
        return self.batches(self.random(sources, rows, key), range(n), B)

    def steps_in_pass(self, B: int, world_size: int) -> int:
        return -(-int(self._pass.sizes.sum()) // (B * world_size))

    def full_pass(self, B: int, rank: int, world_size: int) -> Iterator[Compact]:
        """One rank's share of every chat, and of windows in which each token but a shard's first is a target.

        The rows are spread evenly over all ranks' batches, so that none is empty if that can be helped.
        """
        _keep_freed_memory()
        steps = range(self.steps_in_pass(B, world_size))
        least, spare = divmod(int(self._pass.sizes.sum()), max(len(steps), 1) * world_size)
        size = max(_READ_TOKENS // (B * self.T), 1)
        for part in (steps[first : first + size] for first in steps[::size]):
            batches = np.array(part) * world_size + rank
            counts = np.where(batches < spare, least + 1, least)
            numbers = ranges(batches * least + np.minimum(batches, spare), counts)
            places = self._places(*self._pass.find(0, numbers), np.zeros_like(numbers), self._stride)
            pieces = self.pieces(places, width=self._stride + 1)
            pieces = pieces._replace(rows=ranges(np.arange(len(part)) * B, counts)[pieces.rows])
            yield from collate(self._read(pieces, len(part) * B, hides=True), part, B, self._output)

    @property
    def _stride(self) -> int:
        """The targets in a window of a pass. transformers' `labels` has no place for a row's last."""
        if self._output == "transformers" and self.T == 1:
            raise ValueError("output='transformers' needs a T of at least 2, or a row has no label.")
        return self.T - 1 if self._output == "transformers" else self.T

    @functools.cached_property
    def _pass(self) -> _Ruler:
        return _Ruler(layout.rows_by_shard(self._stride, padded=True) for layout in self.layouts)

    def _rows_of(self, sources: np.ndarray) -> np.ndarray:
        sizes = self._rows.sizes[sources]
        if not sizes.all():
            name = self.layouts[sources[sizes.argmin()]].source.name
            raise DataError(
                f"source {name!r} has no shard of T + 1 = {self.T + 1} tokens, so only eval_batches can read "
                "it. Lower T, or pass strict=False to draw from the other sources."
            )
        return sizes

    def _places(self, shards: np.ndarray, numbers: np.ndarray, keys: np.ndarray, stride: int) -> Places:
        return Places(shards, np.where(self._has_chats[shards], numbers, numbers * stride), keys)

    def _documents(self, windows: Pieces) -> Pieces:
        """The packed rows that stand in for these windows."""
        T, shards, kind = self.T, windows.shards, piece_dtype(self.T).char
        numbers = windows.offsets // T
        # A block ends at each multiple of BLOCK_ROWS in its source's numbering, and at the end of its shard.
        aligned = numbers - (self._rows.earlier[shards] + numbers) % BLOCK_ROWS
        lows, highs = np.maximum(aligned, 0), np.minimum(aligned + BLOCK_ROWS, self._rows.counts[shards])
        names = lows * len(self.shards) + shards  # one number for each block
        _, firsts, blocks = np.unique(names, return_index=True, return_inverse=True)
        plans = self._block_plans(shards[firsts], lows[firsts] * T, highs[firsts] * T)
        begins, lengths, counts = array(kind), array(kind), []
        for block, row in zip(blocks.tolist(), (numbers - lows).tolist(), strict=True):
            plan = plans[block]
            first, stop = plan.firsts[row], plan.firsts[row + 1]
            begins += plan.begins[first:stop]
            lengths += plan.lengths[first:stop]
            counts.append(stop - first)
        rows, sizes = np.arange(len(counts)).repeat(counts), np.array(lengths, np.int64)
        sizes[np.cumsum(counts) - 1] += 1  # a row's last target is what truly follows its last piece
        return Pieces(windows.rows[rows], shards[rows], lows[rows] * T + begins, sizes)

    def _block_plans(self, shards: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Any]:
        blocks = list(zip(shards.tolist(), starts.tolist(), stops.tolist(), strict=True))
        recent = [self._plans[source] for source in self.owners[shards].tolist()]
        plans = list(map(RecentPlans.get, recent, blocks))
        if missing := [number for number, plan in enumerate(plans) if plan is None]:
            # A cold disk then reads them all at once, and while the first are being planned.
            self._maps.request(shards[missing], starts[missing], (stops - starts + 1)[missing])
        for number in missing:
            shard, start, stop = blocks[number]
            plan = plan_block(self._edges(shard, start, stop), (stop - start) // self.T, self.T)
            recent[number].add(blocks[number], plan)
            plans[number] = plan
        return plans

    def _edges(self, shard: int, start: int, stop: int) -> np.ndarray:
        """The documents' edges from `start` to `stop`, both included, and counted from `start`."""
        return self.layouts[self.owners[shard]].source.edges(self.shards[shard], start, stop) - start

    def _read(self, pieces: Pieces, count: int, hides: bool) -> Rows:
        """`hides` has -100 put in `tgt`. Without it, the rows must be plain windows."""
        rows, shards, offsets, lengths = pieces
        width = self.T + 1
        if not hides or (rows.size == count and lengths.min() == width):  # whole windows
            columns = np.zeros(count, np.int64)
            tokens = self._maps.gather(shards, offsets, width)
        else:
            before = lengths.cumsum() - lengths
            columns = before - before[rows.searchsorted(rows)]
            tokens = np.zeros((count, width), self._maps.dtype)
            if rows.size:
                self._maps.scatter(shards, offsets, lengths, tokens.ravel(), rows * width + columns)
        starts = self._starts(tokens, pieces, columns)
        if not hides:
            return Rows(tokens, starts, None, self._numbers[shards])
        source = np.full(count, self._numbers[-1])  # for a row of padding alone
        source[rows] = self._numbers[shards]
        filled = np.bincount(rows, lengths, count).astype(np.int32)
        trained = np.ones((count, width), bool)
        [padded] = (filled < width).nonzero()
        trained[padded] = np.arange(width, dtype=np.int32) < filled[padded, None]
        starts[padded] &= trained[padded]
        starts[padded, filled[padded]] = True
        starts[rows, columns] = True
        [masked] = self._masked[shards].nonzero()
        if masked.size:
            out, firsts = trained.view(np.uint8).ravel(), rows * width + columns
            self._mask_maps.scatter(shards[masked], offsets[masked], lengths[masked], out, firsts[masked])
        return Rows(tokens, starts, trained, source)

    def _starts(self, tokens: np.ndarray, pieces: Pieces, columns: np.ndarray) -> np.ndarray:
        """Flags for the documents that start inside pieces. The first column is undefined."""
        eos_id, starts = self.layouts[0].source.eos_id, blank_flags(*tokens.shape)
        np.equal(tokens.ravel()[:-1], eos_id, out=starts.ravel()[1 : tokens.size])
        if self._eos_last:
            return starts
        # Only a row's last piece can hold more than one document, and a chat never does.
        [lasts] = np.diff(pieces.rows, append=-1).nonzero()
        rows, shards, offsets, lengths = (column[lasts] for column in pieces)
        eos_first = rows[self._eos_first[shards]]
        starts[eos_first] = tokens[eos_first] == eos_id
        starts[rows[(self._indexed | self._has_chats)[shards]]] = False
        is_indexed = self._indexed[shards] & ~self._has_chats[shards]
        indexed = np.column_stack([rows, columns[lasts], shards, offsets, lengths])[is_indexed]
        for row, column, shard, offset, length in indexed.tolist():
            starts[row, column + self._edges(shard, offset, offset + length - 1)] = True
        return starts


@functools.cache
def _keep_freed_memory() -> None:
    """Allocate a large block and free it untouched, which raises glibc's threshold for giving memory back.

    Until a process has done so, the pages of its batches are given back and faulted in again and again.
    """
    np.empty(1 << 24, np.uint8)


class MappedShards:
    """Shards, each mapped when it is first read. A map goes on showing a file that is replaced or deleted.

    Stretches are given as arrays: the number of each one's shard, its offset there, and its length.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._dtypes = sorted({shard.dtype for shard in shards}, key=str)
        widest = np.result_type(*self._dtypes)
        self.dtype = widest if widest.kind != "f" else np.dtype(np.int64)  # uint64 beside a signed type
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
        self._locate(shards, offsets, lengths, request=True)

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
        before, self._disk_reads = self._disk_reads, disk_reads()
        if request or self._disk_reads > before:  # then the page cache is cold
            read_ahead(addresses, lengths * widths)
        return addresses, maps

    def _by_dtype(self, shards: np.ndarray) -> list[tuple[np.dtype, np.ndarray]]:
        kinds = self._kinds[shards]
        return [(self._dtypes[kind], kinds == kind) for kind in np.unique(kinds).tolist()]

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedShards, (self.shards,)  # addresses mean nothing in another process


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
