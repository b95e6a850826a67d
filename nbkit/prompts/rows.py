"""Several files as one numbered sequence of rows."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from nbkit.errors import DataError
from nbkit.files import StrPath, matching
from nbkit.prompts.index import IndexedFile
from nbkit.records import RECORD_FILE

Paths = StrPath | Iterable[StrPath]

_CHUNK_BYTES = 8 << 20


def find_files(paths: Paths) -> list[Path]:
    """Each of `paths` is a file, a folder or a glob."""
    files = []
    for pattern in [paths] if isinstance(paths, str | os.PathLike) else paths:
        found = []
        for path in matching(pattern):
            inside = (p for p in path.rglob("*") if RECORD_FILE.fullmatch(p.name) and p.is_file())
            visible = (p for p in inside if not any(part[0] == "." for part in p.relative_to(path).parts))
            found += sorted(visible) if path.is_dir() else [path]
        if not found:
            raise DataError(f"{pattern}: no JSONL, JSON or Parquet file is there. Check the path.")
        files += found
    if not files:
        raise ValueError("paths is empty: give a file, a folder or a glob")
    return list(dict.fromkeys(files))


class Rows:
    def __init__(self, files: list[IndexedFile]) -> None:
        self.files, self.starts = files, np.cumsum([0, *map(len, files)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def ends(self) -> np.ndarray:
        """The first and the last row of each file."""
        return np.unique(np.clip([self.starts[:-1], self.starts[1:] - 1], 0, len(self) - 1))

    def in_chunk(self, most: int) -> int:
        """How many rows to hold at once: long rows make shorter chunks."""
        return max(
            1, min(most, _CHUNK_BYTES * len(self) // sum(file.footer.row_bytes for file in self.files))
        )

    def file_of(self, row: int) -> IndexedFile:
        return self.files[int(self.starts.searchsorted(row, "right")) - 1]

    def place(self, row: int) -> str:
        [(file, number, _)] = self.read(np.array([row]))
        return file.place(number)

    def read(self, rows: np.ndarray) -> Iterator[tuple[IndexedFile, int, bytes]]:
        """Each row's file, its number there, and its bytes."""
        owners = self.starts.searchsorted(rows, "right") - 1
        found = {n: self.files[n].read(rows[owners == n] - self.starts[n]) for n in set(owners.tolist())}
        return ((self.files[n], *next(found[n])) for n in owners.tolist())
