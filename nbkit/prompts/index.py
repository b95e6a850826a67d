"""The rows of several files as one numbered sequence, of which any can be read at once.

Each file gets an index in the user's cache, which says where its rows lie. If they cannot be read in place,
because the file is compressed, say, the cache also holds them as lines of JSON.
"""

import atexit
import contextlib
import copy
import functools
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from nbkit.core import files
from nbkit.core.errors import DataError, Progress, some, warn
from nbkit.core.maps import map_file
from nbkit.formats import records
from nbkit.runtime.loader import Loader

Paths = files.StrPath | Iterable[files.StrPath] | Iterable[Mapping[str, Any]]

_ENTRY = np.dtype([("start", "<u8"), ("size", "<u4"), ("number", "<u4")])
_CHUNK_BYTES = 8 << 20


@dataclass(slots=True)
class Row:
    file: "IndexedFile"
    ordinal: int  # how many rows come before it in its file
    number: int  # what a message calls it, as in "line 3"
    data: bytes

    @property
    def place(self) -> str:
        return f"{self.file.name}, {self.file.unit} {self.number}"

    def record(self) -> dict[str, Any]:
        return records.parse(self.data, self.file.unit)


class Rows:
    """The rows of files, folders and globs end to end, or those of a list of dicts or a datasets.Dataset."""

    def __init__(self, paths: Paths) -> None:
        self.files = [IndexedFile(source) for source in find_sources(paths, files.without_held_out)]
        self.selection: np.ndarray | None = None  # where each row lies in the files, once some are chosen
        self._starts = np.cumsum([0, *(file.count for file in self.files)])
        self.size = sum(file.size for file in self.files)  # in bytes
        if not len(self):
            raise DataError("has no rows.", place=self.files[0].name)
        if empty := [file.name for file in self.files if not file.count]:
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
        edges = self._starts if self.selection is None else np.sort(self.selection).searchsorted(self._starts)
        return np.diff(edges).tolist()

    def _in_files(self, indices: Any) -> Any:
        return indices if self.selection is None else self.selection[indices]


def find_sources(paths: Any, choose: Callable[[list[Path]], list[Path]] = list) -> list[Any]:
    """What `Records` takes: the files, or the rows in memory. `choose` picks among a folder's or a glob's."""
    if isinstance(paths, getattr(sys.modules.get("datasets"), "Dataset", ())):  # with no import of it
        return [paths]
    is_list = isinstance(paths, Sequence | Iterator) and not isinstance(paths, str | Loader)  # it may not end
    given = list(paths) if is_list else [paths]
    if given and given[0] is not paths and isinstance(given[0], Mapping | list):
        return [given]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise ValueError(
            f"paths cannot be this {type(paths).__name__}. Give a file, a folder, a glob, a list of those, "
            'or rows: a list of dicts, as from frame.to_dict("records"), or one split of a datasets.Dataset '
            "that is not streamed."
        )
    return list(dict.fromkeys(file for each in given for file in _files_at(each, choose)))


def _files_at(pattern: files.StrPath, choose: Callable[[list[Path]], list[Path]]) -> list[Path]:
    if (path := files.local_path(pattern)).is_file():
        return [path]
    found = choose(records.without_side_files(files.find_files(pattern, _may_hold_rows)))
    if not found:
        raise DataError("no JSONL, JSON, Parquet, Arrow or CSV file is there. Check the path.", place=pattern)
    # Beside JSON or Parquet, an Arrow or CSV file may be more prompts, a copy of them, or a report.
    kinds = records.RECORD_FILE, records.ARROW_FILE, records.CSV_FILE
    examples = {kind: file.name for file in found for kind in kinds if kind.fullmatch(file.name)}
    if len(examples) > 1:
        raise DataError(
            f"holds files of several formats, such as {some(examples.values())}. "
            "Say which are prompts, with a glob such as *.jsonl or a list of the files.",
            place=pattern,
        )
    return found


def _may_hold_rows(entry: Path) -> bool:
    return files.is_visible(entry) and (
        entry.is_dir() or (records.is_named_as_rows(entry) and entry.is_file())
    )


class IndexedFile:
    """A file, or rows in memory. It holds no descriptor, so thousands may be open, fork and pickle."""

    def __init__(self, source: Any) -> None:
        reader = records.Records(source)
        self.name, self.unit = reader.name, reader.unit
        self.path = source.absolute() if isinstance(source, Path) else None
        self._source, self._in_place = self.path or source, reader.in_place
        self.digest = self._digest()
        self._open()
        entries = np.load(self._index, mmap_mode="r")
        self.count: int = len(entries)
        self.size: int = int(entries[-1]["start"] + entries[-1]["size"]) if self.count else 0  # in bytes

    def read(self, ordinals: np.ndarray) -> Iterator[Row]:
        if self._stamp() != self.stamp or not self._index.exists():  # the cache may be cleared at any time
            if self._digest() != self.digest:
                raise DataError(
                    "changed while it was being read, so its rows have moved. Make the dataset again.",
                    place=self.name,
                )
            self._open()
        index, lines = self._maps
        entries = index[ordinals]
        # Slicing a map keeps the GIL. A read for each row would give it up, and wait to get it back.
        spans = zip(entries["start"].tolist(), (entries["start"] + entries["size"]).tolist(), strict=True)
        data = [lines[start:stop].tobytes() for start, stop in spans]
        return map(Row, [self] * len(data), ordinals.tolist(), entries["number"].tolist(), data)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_maps"}

    @functools.cached_property
    def _maps(self) -> tuple[np.ndarray, memoryview]:
        """The entries and the lines. They are kept, or every chunk would fault its pages in again."""
        with open(self._index, "rb") as index, open(self._lines, "rb") as lines:
            return map_file(index)[-self.count * _ENTRY.itemsize :].view(_ENTRY), map_file(lines).data

    def _stamp(self) -> files.Stamp | None:
        return files.stamp(self.path) if self.path else None

    def _digest(self) -> str:
        """Saved loader states hold it, so the recipe must not change."""
        if self.path:
            return files.content_digest([self.path])
        digest = hashlib.sha256()
        for block in records.Records(self._source).blocks():
            digest.update(block.data)
        return digest.hexdigest()[:16]

    def _open(self) -> None:
        self.stamp = self._stamp()
        vars(self).pop("_maps", None)
        home = files.cache_path("prompts", [self.path] if self.path else [], self.digest).absolute()
        if not (self.path and _can_write(home.parent)):
            home = _temporary_folder() / home.name
        self._index = home.with_suffix(".npy")
        self._lines = self._source if self._in_place else home.with_suffix(".jsonl")
        if not (self._index.exists() and self._lines.exists()):
            self._build()

    def _build(self) -> None:
        parts = [np.empty(0, _ENTRY)]
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(Progress(f"Indexing {os.path.basename(self.name)}", " rows"))
            lines = None if self._in_place else stack.enter_context(files.writing(self._lines))
            for block in records.Records(self._source).blocks():
                starts = block.starts + (lines.tell() if lines else block.offset or 0)
                parts.append(np.rec.fromarrays([starts, block.stops - block.starts, block.numbers], _ENTRY))
                if lines:
                    lines.write(block.data)
                progress.update(len(starts))
        with files.writing(self._index) as index:
            np.save(index, np.concatenate(parts))


def _can_write(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@functools.cache
def _temporary_folder() -> Path:
    """For rows in memory, or where the cache cannot be written. It lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="nbkit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
