"""Reading any row of a file at once, through an index in the user's cache.

An index file is: the rows themselves if the file cannot be read in place (compressed, say), then 24
bytes a row, then a JSON footer, its length and its checksum. Each entry has a checksum of its own, so
opening costs the same at any size, and damage is found, and mended, by the read that meets it.
Records in memory are indexed in the same way, in a folder that lasts as long as the process.
"""

import atexit
import contextlib
import functools
import json
import mmap
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, gathered_warnings, warn
from nbkit.core.files import Stamp, cache_path, content_digest, stamp, writing
from nbkit.core.order import derive_key, random_bits
from nbkit.core.progress import Progress
from nbkit.formats.records import Block, scan
from nbkit.prompts.sources import InMemory, Source

FORMAT = 3
# `number` is what messages call the row, such as its line. `ordinal` is how many rows come before it.
_COLUMNS = {"start": "<u8", "size": "<u4", "number": "<u4", "ordinal": "<u4"}
_ENTRY = np.dtype([*_COLUMNS.items(), ("checksum", "<u4")])
_TAIL = struct.Struct("<II")


class Rejection(NamedTuple):
    """Why a row is left out."""

    kind: str
    cause: str


class Rejected(NamedTuple):
    """How many of a file's rows were left out for one kind of cause, and the first of them."""

    rows: int
    first_number: int
    first_cause: str


class RowFilter(NamedTuple):
    """Decides, as a file is indexed, which of its rows count.

    For each row of a block, `apply` gives a Rejection or the bytes to store with it. None keeps them all.
    """

    apply: Callable[["IndexedFile", Block], Sequence[Rejection | bytes] | None]
    settings: object  # all that the outcomes depend on
    stores: bool = False


class Footer(NamedTuple):
    stamp: Stamp
    digest: str
    rows: int
    row_bytes: int
    entries_at: int  # past the rows if the index holds them, and else 0
    unit: str
    rejected: dict[str, Rejected]  # by kind
    notices: list[str]  # what reading the file warned of, to be said at each opening
    file: str = ""


class IndexedFile:
    """Holds no descriptor between reads, so there may be thousands, and they fork and pickle."""

    def __init__(self, source: Source, row_filter: RowFilter | None = None) -> None:
        self.name = source.name if isinstance(source, InMemory) else str(source)
        self._source = source if isinstance(source, InMemory) else source.absolute()
        self._filter = row_filter
        self.footer = self._open()
        for notice in self.footer.notices:
            warn(notice)

    def __len__(self) -> int:
        return self.footer.rows

    def place(self, number: int) -> str:
        return f"{self.name}, {self.footer.unit} {number}"

    @property
    def real_path(self) -> str | None:
        return None if isinstance(self._source, InMemory) else os.path.realpath(self._source)

    def changed(self) -> bool:
        return isinstance(self._source, Path) and stamp(self._source) != self.footer.stamp

    def read(self, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """Each row's number in the file and its bytes: JSON, then a newline and what the filter stored."""
        entries, data = self._read(rows)
        return zip(entries["number"].tolist(), data, strict=True)

    def ordinals(self, rows: np.ndarray) -> list[int]:
        entries, _ = self._read(rows)
        return entries["ordinal"].tolist()

    def _read(self, rows: np.ndarray) -> tuple[np.ndarray, list[bytes]]:
        found = self._try_to_read(rows)
        if found is None:  # the file was touched, or the cache was cleared
            self._reopen()
            found = self._try_to_read(rows)
        if found is None:  # the index is damaged
            self._reopen(rebuild=True)
            found = self._try_to_read(rows)
        if found is None:
            raise self._rows_moved()
        return found

    def _try_to_read(self, rows: np.ndarray) -> tuple[np.ndarray, list[bytes]] | None:
        """None if the file or its index is not as it was."""
        if self.changed():
            return None
        footer = self.footer
        holds_rows = footer.entries_at > 0
        try:
            with _mapped(footer.file) as index:
                entries = np.frombuffer(index, _ENTRY, footer.rows, footer.entries_at)[rows]
                spans = zip(entries["start"].tolist(), entries["size"].tolist(), strict=True)
                with contextlib.nullcontext(index) if holds_rows else _mapped(str(self._source)) as data:
                    found = [data[start : start + size] for start, size in spans]
        except (OSError, ValueError):  # gone, or shorter than it was
            return None
        expected = _checksums(footer.stamp, rows, entries, found if holds_rows else [])
        if (entries["checksum"] != expected).any():
            return None
        return entries, found

    def _reopen(self, rebuild: bool = False) -> None:
        footer = self._open(rebuild)
        if (footer.digest, footer.rows) != (self.footer.digest, self.footer.rows):
            raise self._rows_moved()
        self.footer = footer

    def _rows_moved(self) -> DataError:
        return DataError(
            "changed while it was being read, so its rows have moved. "
            "Make the dataset again to read it as it is now.",
            place=self.name,
        )

    def _open(self, rebuild: bool = False) -> Footer:
        source, settings = self._source, self._filter.settings if self._filter else None
        if isinstance(source, InMemory):
            file_stamp, digest = Stamp(0, 0, 0), source.digest()
            home = _spare_cache() / cache_path("prompts", [], source.name, digest, settings).name
        else:
            file_stamp = stamp(source)
            digest = content_digest([source])  # tells apart two writes within one tick of the clock
            # Named by path, not by content, so that an edited file's index replaces its old one.
            home = cache_path("prompts", [], FORMAT, os.path.realpath(source), settings)
        cached = None if rebuild else _read_footer(home)
        if cached and (cached.stamp, cached.digest) == (file_stamp, digest):
            return cached
        try:
            return self._build(home, file_stamp, digest)
        except OSError as error:
            if isinstance(source, InMemory):  # it is in the spare folder already
                raise
            warn(
                f"The cache {home.parent} cannot be written ({error.strerror}), so files are indexed again "
                "in each run. Set NBKIT_CACHE to a folder with room."
            )
            return self._build(_spare_cache() / home.name, file_stamp, digest)

    def _build(self, home: Path, file_stamp: Stamp, digest: str) -> Footer:
        scanned, rows, row_bytes, unit = 0, 0, 0, "line"
        rejected: dict[str, Rejected] = {}
        with (
            writing(home) as index,
            tempfile.SpooledTemporaryFile(8 << 20, dir=str(home.parent)) as all_entries,
            Progress(f"Indexing {self._source.name}", " rows") as progress,
            gathered_warnings() as notices,
        ):
            blocks = self._source.scan() if isinstance(self._source, InMemory) else scan(self._source)
            for block in blocks:
                entries, copies = self._index_block(block, scanned, index, rejected)
                entries["checksum"] = _checksums(file_stamp, rows + np.arange(len(entries)), entries, copies)
                all_entries.write(entries.tobytes())
                scanned += len(block.numbers)
                rows += len(entries)
                row_bytes += int(entries["size"].sum())
                unit = block.unit
                progress.update(len(block.numbers))
            footer = Footer(file_stamp, digest, rows, row_bytes, index.tell(), unit, rejected, notices)
            all_entries.seek(0)
            shutil.copyfileobj(all_entries, index)
            text = json.dumps([FORMAT, *footer]).encode()
            index.write(text + _TAIL.pack(len(text), zlib.crc32(text)))
        return footer._replace(file=str(home.absolute()))

    def _index_block(
        self, block: Block, first_ordinal: int, index: BinaryIO, rejected: dict[str, Rejected]
    ) -> tuple[np.ndarray, list[bytes]]:
        """The entries of a block's kept rows, and the copies of them that this wrote to the index."""
        entries = np.zeros(len(block.numbers), _ENTRY)
        entries["start"] = block.starts + (block.offset or 0)
        entries["size"] = block.stops - block.starts
        entries["number"] = block.numbers
        entries["ordinal"] = first_ordinal + np.arange(len(entries))
        outcomes = self._filter.apply(self, block) if self._filter else None
        if outcomes:
            _count_rejections(block, outcomes, rejected)
            entries = entries[[isinstance(outcome, bytes) for outcome in outcomes]]
        stores = self._filter is not None and self._filter.stores
        if block.offset is not None and not stores:  # the rows can be read where they lie
            return entries, []
        pairs = zip(block.rows(), outcomes or [b""] * len(entries), strict=True)
        copies = [row + b"\n" + stored for row, stored in pairs if isinstance(stored, bytes)]
        entries["size"] = [len(copy) for copy in copies]
        entries["start"] = index.tell() + np.cumsum(entries["size"]) - entries["size"]
        index.writelines(copies)
        return entries, copies


def _count_rejections(
    block: Block, outcomes: Sequence[Rejection | bytes], rejected: dict[str, Rejected]
) -> None:
    for number, outcome in zip(block.numbers.tolist(), outcomes, strict=True):
        if isinstance(outcome, Rejection):
            so_far = rejected.get(outcome.kind) or Rejected(0, number, outcome.cause)
            rejected[outcome.kind] = Rejected(so_far.rows + 1, so_far.first_number, so_far.first_cause)


def _checksums(file_stamp: Stamp, rows: np.ndarray, entries: np.ndarray, copies: list[bytes]) -> np.ndarray:
    bits = random_bits(derive_key(*file_stamp), rows)
    for column in _COLUMNS:
        bits = random_bits(bits, entries[column])
    if copies:
        bits ^= np.array([zlib.crc32(copy) for copy in copies], np.uint64)
    return bits.astype(np.uint32)


def _read_footer(home: Path) -> Footer | None:
    """None for an index that is absent, damaged or of another format: it is only a cache."""
    try:
        with _mapped(home) as index:
            size, checksum = _TAIL.unpack(index[-_TAIL.size :])
            text = index[-_TAIL.size - min(size, 1 << 20) : -_TAIL.size]
        if zlib.crc32(text) != checksum:
            return None
        version, *values = json.loads(text)
    except (OSError, ValueError, struct.error):
        return None
    if version != FORMAT:
        return None
    footer = Footer(*values)  # JSON has made lists of its tuples
    rejected = {kind: Rejected(*each) for kind, each in footer.rejected.items()}
    return footer._replace(stamp=Stamp(*footer.stamp), rejected=rejected, file=str(home.absolute()))


@contextlib.contextmanager
def _mapped(path: str | Path) -> Iterator[mmap.mmap]:
    # Slicing a map keeps the GIL. A read for each row would give it up, and wait to get it back.
    with open(path, "rb", 0) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if hasattr(mmap, "MADV_RANDOM"):
            data.madvise(mmap.MADV_RANDOM)  # or each row costs a read-ahead of megabytes
        yield data


@functools.cache
def _spare_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="nbkit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
