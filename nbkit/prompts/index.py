"""The rows of several files as one numbered sequence, of which any can be read at once.

Each file gets an index in the user's cache: a copy of its rows if they cannot be read in place (compressed,
say), then 20 bytes a row, then a JSON footer with its length and its checksum. Each entry has a checksum
of its own, so opening costs the same at any size, and damage is found and mended by the read that meets it.
"""

import atexit
import contextlib
import copy
import functools
import hashlib
import json
import mmap
import os
import shutil
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nbkit.core.errors import DataError, gathered_warnings, some, warn
from nbkit.core.files import (
    Stamp,
    StrPath,
    cache_path,
    content_digest,
    find_files,
    held_out_among,
    is_visible,
    local_path,
    stamp,
    without_held_out,
    writing,
)
from nbkit.core.order import derive_key, random_bits
from nbkit.core.progress import Progress
from nbkit.formats.records import (
    ARROW_FILE,
    CSV_FILE,
    RECORD_FILE,
    Records,
    is_named_as_rows,
    parse,
    without_side_files,
)

Paths = StrPath | Iterable[StrPath] | Iterable[Mapping[str, Any]]

_FORMAT = 4
_COLUMNS = {"start": "<u8", "size": "<u4", "number": "<u4"}
_ENTRY = np.dtype([*_COLUMNS.items(), ("checksum", "<u4")])
_TAIL = struct.Struct("<II")
_CHUNK_BYTES = 8 << 20
# Iterating these gives names or tensors, which would pass for paths or rows, or may never end.
_NOT_ROWS = {
    "datasets.DatasetDict": "give one of its splits, as in data['train']",
    "datasets.IterableDatasetDict": "give list(data['train'].take(n))",
    "datasets.IterableDataset": "a stream has no row numbers, so give list(stream.take(n))",
    "pandas.DataFrame": "give frame.to_dict('records')",
    "torch.utils.data.Dataset": "give the files or the rows that it reads",
    "torch.utils.data.DataLoader": "give the files or the rows that it reads",
}


class Row(NamedTuple):
    file: "IndexedFile"
    ordinal: int  # how many rows come before it in its file
    number: int  # what a message calls it, as in "line 3"
    data: bytes

    @property
    def place(self) -> str:
        return f"{self.file.name}, {self.file.unit} {self.number}"

    def record(self) -> dict[str, Any]:
        return parse(self.data, self.file.unit)


class Rows:
    """The rows of files, folders and globs end to end, or those of a list of dicts or a datasets.Dataset."""

    def __init__(self, paths: Paths) -> None:
        self.held_out: list[Path] = []
        self.files = [IndexedFile(source) for source in find_sources(paths, self._training_files)]
        self.selection: np.ndarray | None = None  # where each row lies in the files, once some are chosen
        self._starts = np.cumsum([0, *map(len, self.files)])
        self.size = sum(file.footer.size for file in self.files)  # in bytes
        if not len(self):
            raise DataError("has no rows.", place=self.files[0].name)
        empty = [file.name for file in self.files if not len(file)]
        if empty:
            warn(f"Files with no rows: {len(empty):,} ({some(empty)}).")

    def __len__(self) -> int:
        return int(self._starts[-1]) if self.selection is None else len(self.selection)

    def __getitem__(self, index: int) -> Row:
        return self.read(np.array([index]))[0]

    def select(self, indices: np.ndarray) -> Self:
        selected = copy.copy(self)
        selected.selection = self._in_files(indices)
        return selected

    def read(self, indices: np.ndarray) -> list[Row]:
        owners, in_files = self.owners(indices), self._in_files(indices)
        by_file = {
            owner: self.files[owner].read(in_files[owners == owner] - self._starts[owner])
            for owner in set(owners.tolist())
        }
        return [next(by_file[owner]) for owner in owners.tolist()]

    def chunks(self, purpose: str) -> Iterator[np.ndarray]:
        """Every row's index, a few at a time, with a progress bar."""
        size = self.chunk_size(512)
        with Progress(purpose, " rows", len(self)) as progress:
            for start in range(0, len(self), size):
                indices = np.arange(start, min(start + size, len(self)))
                yield indices
                progress.update(len(indices))

    def each(self, purpose: str) -> Iterator[Row]:
        for indices in self.chunks(purpose):
            yield from self.read(indices)

    def chunk_size(self, most: int) -> int:
        """How many rows to hold at once: long rows make shorter chunks."""
        return max(1, min(most, _CHUNK_BYTES * int(self._starts[-1]) // self.size))

    def owners(self, indices: Any) -> np.ndarray:
        """The number of each row's file."""
        return self._starts.searchsorted(self._in_files(indices), "right") - 1

    def sizes(self) -> list[int]:
        """How many of the rows each file has."""
        if self.selection is None:
            return list(map(len, self.files))
        return np.bincount(self.owners(np.arange(len(self))), minlength=len(self.files)).tolist()

    def _in_files(self, indices: Any) -> Any:
        return indices if self.selection is None else self.selection[indices]

    def _training_files(self, files: list[Path]) -> list[Path]:
        self.held_out += held_out_among(files)
        return without_held_out(files)


def find_sources(paths: Any, choose: Callable[[list[Path]], list[Path]] = list) -> list[Any]:
    """What `Records` takes: the files, or the rows in memory. `choose` picks among a folder's or a glob's."""
    if _is_a(paths, "datasets.Dataset"):
        return [paths]
    for kind, remedy in _NOT_ROWS.items():
        if _is_a(paths, kind):
            raise ValueError(f"paths cannot be this {type(paths).__name__}: {remedy}")
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if given and isinstance(given[0], Mapping | list):
        return [given]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise ValueError(
            f"paths must be a file, a folder, a glob, or a list of those or of dicts, not {paths!r:.60}"
        )
    return list(dict.fromkeys(file for each in given for file in _files_at(each, choose)))


def _files_at(pattern: StrPath, choose: Callable[[list[Path]], list[Path]]) -> list[Path]:
    if local_path(pattern).is_file():
        return [local_path(pattern)]
    files = choose(without_side_files(find_files(pattern, _may_hold_rows)))
    if not files:
        raise DataError("no JSONL, JSON, Parquet, Arrow or CSV file is there. Check the path.", place=pattern)
    # Beside JSON or Parquet, an Arrow or CSV file may be more prompts, a copy of them, or a report.
    kinds = (RECORD_FILE, ARROW_FILE, CSV_FILE)
    examples = {kind: file.name for file in files for kind in kinds if kind.fullmatch(file.name)}
    if len(examples) > 1:
        raise DataError(
            f"holds files of several formats, such as {some(examples.values())}. "
            "Say which are prompts, with a glob such as *.jsonl or a list of the files.",
            place=pattern,
        )
    return files


def _is_a(thing: object, kind: str) -> bool:
    """Imports nothing: whoever has such an object has imported its module."""
    module, _, name = kind.rpartition(".")
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def _may_hold_rows(entry: Path) -> bool:
    return is_visible(entry) and (entry.is_dir() or (is_named_as_rows(entry) and entry.is_file()))


class _Footer(NamedTuple):
    version: list[Any]  # of the data: its stamp and its digest
    rows: int
    size: int
    entries_at: int  # past the rows if the index holds them, and else 0
    unit: str
    warnings: list[str]  # from reading the file, to be said at each opening


class IndexedFile:
    """A file, or rows in memory. It holds no descriptor, so thousands may be open, fork and pickle."""

    def __init__(self, source: Any) -> None:
        self.path = source.absolute() if isinstance(source, Path) else None
        self.name = str(source) if self.path else Records(source).name
        self._source = self.path or source
        self._open()
        self.unit = self.footer.unit
        for text in self.footer.warnings:
            warn(text)

    def __len__(self) -> int:
        return self.footer.rows

    def has_changed(self) -> bool:
        return self.path is not None and stamp(self.path) != self.stamp

    def read(self, ordinals: np.ndarray) -> Iterator[Row]:
        rows = self._read(ordinals)
        if rows is None:  # the file was touched, or its index is gone or damaged
            anew = copy.copy(self)
            anew._open(rebuild=True)
            rows = anew._read(ordinals) if (anew.digest, len(anew)) == (self.digest, len(self)) else None
            if rows is None:
                raise DataError(
                    "changed while it was being read, so its rows have moved. "
                    "Make the dataset again to read it as it is now.",
                    place=self.name,
                )
            vars(self).update(vars(anew))
        return rows

    def _read(self, ordinals: np.ndarray) -> Iterator[Row] | None:
        holds_rows = self.footer.entries_at > 0
        try:
            with _mapped(self._index) as index:
                entries = np.frombuffer(index, _ENTRY, len(self), self.footer.entries_at)[ordinals]
                spans = zip(entries["start"].tolist(), entries["size"].tolist(), strict=True)
                with contextlib.nullcontext(index) if holds_rows else _mapped(self._source) as file:
                    data = [file[start : start + size] for start, size in spans]
        except (OSError, ValueError):  # gone, or shorter than it was
            return None
        expected = self._checksums(ordinals, entries, data if holds_rows else [])
        if self.has_changed() or (entries["checksum"] != expected).any():
            return None
        return map(Row, [self] * len(data), ordinals.tolist(), entries["number"].tolist(), data)

    def _open(self, rebuild: bool = False) -> None:
        """Saved loader states hold the digest, so its recipe must not change."""
        if self.path:
            self.stamp, self.digest = stamp(self.path), content_digest([self.path])
            # Named by path, not by content, so that an edited file's index replaces its old one.
            self._index = cache_path("prompts", [], _FORMAT, os.path.realpath(self.path)).absolute()
        else:
            digest = hashlib.sha256()
            for block in Records(self._source).blocks():
                digest.update(block.data)
            self.stamp, self.digest = Stamp(0, 0, 0), digest.hexdigest()[:16]
            self._index = _spare_cache() / f"{self.digest}-{self.name.strip('<>')}"
        cached = None if rebuild else _read_footer(self._index)
        try:
            self.footer = cached if cached and cached.version == [*self.stamp, self.digest] else self._build()
        except OSError as error:
            if self._index.parent == _spare_cache():
                raise
            warn(
                f"The cache {self._index.parent} cannot be written ({error.strerror}), so files are indexed "
                "again in each run. Set NBKIT_CACHE to a folder with room."
            )
            self._index = _spare_cache() / self._index.name
            self.footer = self._build()

    def _build(self) -> _Footer:
        count = size = 0
        with (
            writing(self._index) as index,
            tempfile.SpooledTemporaryFile(8 << 20, dir=str(self._index.parent)) as all_entries,
            Progress(f"Indexing {os.path.basename(self.name)}", " rows") as progress,
            gathered_warnings() as warnings,
        ):
            records = Records(self._source)
            for block in records.blocks():
                entries = np.zeros(len(block.numbers), _ENTRY)
                entries["start"] = block.starts + (index.tell() if block.offset is None else block.offset)
                entries["size"], entries["number"] = block.stops - block.starts, block.numbers
                copies = []
                if block.offset is None:
                    index.write(block.data)
                    copies = block.rows()
                entries["checksum"] = self._checksums(count + np.arange(len(entries)), entries, copies)
                all_entries.write(entries.tobytes())
                count, size = count + len(entries), size + len(block.data)
                progress.update(len(entries))
            footer = _Footer([*self.stamp, self.digest], count, size, index.tell(), records.unit, warnings)
            all_entries.seek(0)
            shutil.copyfileobj(all_entries, index)
            text = json.dumps(footer).encode()
            index.write(text + _TAIL.pack(len(text), zlib.crc32(text)))
        return footer

    def _checksums(self, ordinals: np.ndarray, entries: np.ndarray, copies: list[bytes]) -> np.ndarray:
        bits = random_bits(derive_key(*self.stamp), ordinals)
        for column in _COLUMNS:
            bits = random_bits(bits, entries[column])
        if copies:
            bits ^= np.array([zlib.crc32(row) for row in copies], np.uint64)
        return bits.astype(np.uint32)


def _read_footer(path: Path) -> _Footer | None:
    """None for an index that is absent or damaged: it is only a cache."""
    with contextlib.suppress(OSError, ValueError, TypeError, struct.error), _mapped(path) as index:
        size, checksum = _TAIL.unpack(index[-_TAIL.size :])
        text = index[-_TAIL.size - min(size, 1 << 20) : -_TAIL.size]
        if zlib.crc32(text) == checksum:
            return _Footer(*json.loads(text))
    return None


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    # Slicing a map keeps the GIL. A read for each row would give it up, and wait to get it back.
    with open(path, "rb", 0) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if hasattr(mmap, "MADV_RANDOM"):
            data.madvise(mmap.MADV_RANDOM)  # or each row costs a read-ahead of megabytes
        yield data


@functools.cache
def _spare_cache() -> Path:
    """For rows in memory, or where the cache cannot be written. It lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="nbkit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
