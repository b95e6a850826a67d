"""Reading any row of a file at once, through an index in the user's cache.

An index file is: the rows themselves if the source cannot be read in place (compressed, say), then 20
bytes a row, then a JSON footer, its length and its checksum. Each entry has a checksum of its own, so
opening costs the same at any size, and damage is found, and mended, by the read that meets it.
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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nbkit.errors import DataError, warn
from nbkit.files import cache_path, content_digest, reading, writing
from nbkit.order import derive_key, random_bits
from nbkit.progress import Progress
from nbkit.records import Block, scan

FORMAT = 1
_ENTRY = np.dtype([("start", "<u8"), ("size", "<u4"), ("number", "<u4"), ("seal", "<u4")])
_TAIL = struct.Struct("<II")


class Refusal(NamedTuple):
    kind: str
    cause: str


class Screen(NamedTuple):
    """Decides, once, which rows count. A verdict is a Refusal, or bytes to store with the row."""

    judge: Callable[["IndexedFile", Block], list[Refusal | bytes] | None]  # None keeps them all
    settings: object  # all that the verdicts depend on
    stores: bool = False


class Footer(NamedTuple):
    stamp: list[int]
    digest: str
    rows: int
    row_bytes: int
    table: int  # where the entries start: past the rows, if the index holds them
    unit: str
    refused: dict[str, tuple[int, int, str]]  # for each kind: how many, and the first one's number and cause
    file: str = ""


class IndexedFile:
    """Holds no descriptor between reads, so there may be thousands, and they fork and pickle."""

    def __init__(self, path: Path, screen: Screen | None = None) -> None:
        self.name, self.path, self._screen = str(path), path.absolute(), screen
        self.footer = self._open()

    def __len__(self) -> int:
        return self.footer.rows

    def place(self, number: int) -> str:
        return f"{self.name}, {self.footer.unit} {number}"

    def changed(self) -> bool:
        try:
            return _stamp(os.stat(self.path)) != self.footer.stamp
        except OSError:
            return True

    def read(self, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """Each row's number in the file and its bytes: JSON, then a newline and what the screen stored."""
        for rebuild in (False, True, None):
            with contextlib.suppress(OSError, ValueError):  # gone, or shorter than it was
                if not self.changed() and (found := self._read(self.footer, rows)) is not None:
                    return found
            if rebuild is None:
                break
            footer = self._open(rebuild)
            if (footer.digest, footer.rows) != (self.footer.digest, self.footer.rows):
                break
            self.footer = footer
        raise DataError(
            f"{self.name}: changed while it was being read, so its rows have moved. "
            "Make the dataset again to read it as it is now."
        )

    def _read(self, footer: Footer, rows: np.ndarray) -> Iterator[tuple[int, bytes]] | None:
        with _mapped(footer.file) as index:
            entries = np.frombuffer(index, _ENTRY, footer.rows, footer.table)[rows]
            spans = zip(entries["start"].tolist(), entries["size"].tolist(), strict=True)
            with contextlib.nullcontext(index) if footer.table else _mapped(self.path) as data:
                found = [data[start : start + size] for start, size in spans]
        if (entries["seal"] != _seals(footer.stamp, rows, entries, found if footer.table else [])).any():
            return None
        return zip(entries["number"].tolist(), found, strict=True)

    def _open(self, rebuild: bool = False) -> Footer:
        with reading(self.path) as file:
            stamp = _stamp(os.fstat(file.fileno()))
        digest = content_digest([self.path])  # tells apart two writes within one tick of the clock
        # Named by path, not by content, so that an edited file's index replaces its old one.
        settings = self._screen and self._screen.settings
        home = cache_path("prompts", [], FORMAT, os.path.realpath(self.path), settings)
        if (
            not rebuild
            and (footer := _read_footer(home))
            and (footer.stamp, footer.digest) == (stamp, digest)
        ):
            return footer
        try:
            return self._build(home, stamp, digest)
        except OSError as error:
            warn(
                f"The cache {home.parent} cannot be written ({error.strerror}), so files are indexed again "
                "in each run. Set NBKIT_CACHE to a folder with room."
            )
            return self._build(_spare_cache() / home.name, stamp, digest)

    def _build(self, home: Path, stamp: list[int], digest: str) -> Footer:
        rows, row_bytes, unit = 0, 0, "line"
        refused: dict[str, tuple[int, int, str]] = {}
        with (
            writing(home) as index,
            tempfile.SpooledTemporaryFile(8 << 20, dir=str(home.parent)) as table,
            Progress(f"Indexing {self.path.name}", " rows") as progress,
        ):
            for block in scan(self.path):
                entries, copies = self._enter(block, index, refused)
                entries["seal"] = _seals(stamp, rows + np.arange(len(entries)), entries, copies)
                table.write(entries.tobytes())
                rows, row_bytes, unit = (
                    rows + len(entries),
                    row_bytes + int(entries["size"].sum()),
                    block.unit,
                )
                progress.update(len(block.numbers))
            footer = Footer(stamp, digest, rows, row_bytes, index.tell(), unit, refused)
            table.seek(0)
            shutil.copyfileobj(table, index)
            text = json.dumps([FORMAT, *footer]).encode()
            index.write(text + _TAIL.pack(len(text), zlib.crc32(text)))
        return footer._replace(file=str(home.absolute()))

    def _enter(
        self, block: Block, index: BinaryIO, refused: dict[str, tuple[int, int, str]]
    ) -> tuple[np.ndarray, list[bytes]]:
        """The entries of a block's kept rows, and the copies of them that this wrote to the index."""
        entries = np.zeros(len(block.numbers), _ENTRY)
        entries["start"], entries["size"] = block.starts + (block.offset or 0), block.stops - block.starts
        entries["number"] = block.numbers
        verdicts = self._screen.judge(self, block) if self._screen else None
        for number, verdict in zip(block.numbers.tolist(), verdicts, strict=True) if verdicts else ():
            if isinstance(verdict, Refusal):
                count, first, cause = refused.get(verdict.kind, (0, number, verdict.cause))
                refused[verdict.kind] = (count + 1, first, cause)
        if verdicts:
            entries = entries[[isinstance(verdict, bytes) for verdict in verdicts]]
        if block.offset is not None and not (self._screen and self._screen.stores):
            return entries, []
        pairs = zip(block.rows(), verdicts or [b""] * len(entries), strict=True)
        copies = [row + b"\n" + stored for row, stored in pairs if isinstance(stored, bytes)]
        entries["size"] = [len(copy) for copy in copies]
        entries["start"] = index.tell() + np.cumsum(entries["size"]) - entries["size"]
        index.writelines(copies)
        return entries, copies


def _stamp(stat: os.stat_result) -> list[int]:
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _seals(stamp: list[int], rows: np.ndarray, entries: np.ndarray, copies: list[bytes]) -> np.ndarray:
    bits = random_bits(derive_key(*stamp), rows)
    for column in ("start", "size", "number"):
        bits = random_bits(bits, entries[column])
    if copies:
        bits ^= np.array([zlib.crc32(copy) for copy in copies], np.uint64)
    return bits.astype(np.uint32)


def _read_footer(home: Path) -> Footer | None:
    """None for an index that is absent, damaged or of another format: it is only a cache."""
    with contextlib.suppress(OSError, ValueError, struct.error), _mapped(home) as index:
        size, checksum = _TAIL.unpack(index[-_TAIL.size :])
        text = index[-_TAIL.size - min(size, 1 << 20) : -_TAIL.size]
        version, *values = json.loads(text) if zlib.crc32(text) == checksum else [None]
        if version == FORMAT:
            return Footer(*values)._replace(file=str(home.absolute()))
    return None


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
