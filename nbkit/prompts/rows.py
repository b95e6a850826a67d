"""Several files, or a selection from them, as one numbered sequence of rows."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np

from nbkit.core.errors import warn
from nbkit.prompts.index import IndexedFile

_CHUNK_BYTES = 8 << 20


class Rows:
    """`selection` numbers the rows afresh: its element i is where row i lies in the files, end to end."""

    def __init__(self, files: list[IndexedFile], selection: np.ndarray | None = None) -> None:
        self.files = files
        self.selection = selection
        self._starts = [0, *itertools.accumulate(map(len, files))]
        self._start_array = np.array(self._starts)  # the list is faster for one row, and this for many

    def __len__(self) -> int:
        return self._starts[-1] if self.selection is None else len(self.selection)

    def select(self, rows: np.ndarray) -> "Rows":
        return Rows(self.files, self._in_files(rows))

    def ends(self) -> np.ndarray:
        """The first and the last row of each file, before any selection."""
        firsts, lasts = self._start_array[:-1], self._start_array[1:] - 1
        return np.unique(np.clip([firsts, lasts], 0, len(self) - 1))

    def chunk_size(self, most: int) -> int:
        """How many rows to hold at once: long rows make shorter chunks."""
        total_bytes = sum(file.footer.row_bytes for file in self.files)
        fitting = _CHUNK_BYTES * self._starts[-1] // total_bytes
        return max(1, min(most, fitting))

    def file_of(self, row: int) -> IndexedFile:
        return self.files[bisect.bisect(self._starts, self._in_files(row)) - 1]

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """The number of each row's file."""
        return self._start_array.searchsorted(self._in_files(rows), "right") - 1

    def place(self, row: int) -> str:
        [(file, number, _)] = self.read(np.array([row]))
        return file.place(number)

    def origin(self, row: int) -> tuple[IndexedFile, int]:
        """The row's file, and how many rows come before it there, counting those that were left out."""
        return self.file_of(row), int(self.ordinals(np.array([row]))[0])

    def ordinals(self, rows: np.ndarray) -> np.ndarray:
        owners, in_files = self.owners(rows), self._in_files(rows)
        ordinals = np.empty(len(rows), np.int64)
        for owner in set(owners.tolist()):
            its_own = owners == owner
            ordinals[its_own] = self.files[owner].ordinals(in_files[its_own] - self._starts[owner])
        return ordinals

    def read(self, rows: np.ndarray) -> Iterator[tuple[IndexedFile, int, bytes]]:
        """Each row's file, its number there, and its bytes."""
        owners, in_files = self.owners(rows), self._in_files(rows)
        by_file = {}
        for owner in set(owners.tolist()):
            by_file[owner] = self.files[owner].read(in_files[owners == owner] - self._starts[owner])
        return ((self.files[owner], *next(by_file[owner])) for owner in owners.tolist())

    def _in_files(self, rows: Any) -> Any:
        return rows if self.selection is None else self.selection[rows]


def row_numbers(indices: Any, total: int, *, from_end: bool = False) -> np.ndarray:
    """The rows that a user names: numbers in a list, a set, an array or a tensor, or a bool for every row.

    With `from_end`, a negative number counts from the end.
    """
    values = _as_array(indices)
    if values.dtype == bool:
        if len(values) != total:
            raise ValueError(
                f"a mask needs a bool for each of the dataset's {total:,} prompts, and this has "
                f'{len(values):,} values. With a mask over a batch, give batch["index"][mask].'
            )
        return np.flatnonzero(values)
    outside = values[(values < (-total if from_end else 0)) | (values >= total)]
    if outside.size:
        raise IndexError(f"there is no prompt {outside[0]}: the dataset has {total:,}")
    if len(values) == total > 2 and np.isin(values, (0, 1)).all():
        warn(f"These {total:,} values are taken as the prompts 0 and 1. If they are a mask, make them bools.")
    return values.astype(np.int64) % total


def _as_array(indices: Any) -> np.ndarray:
    """Of whole numbers or of bools. A column, as `nonzero` gives, counts as a list."""
    given = indices.tolist() if hasattr(indices, "tolist") else indices  # a tensor may be on any device
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    items = [item.tolist() if hasattr(item, "tolist") else item for item in given]
    values = np.array(sorted(items) if isinstance(given, Set) else items, object)
    kinds = set(map(type, values.flat))
    if sum(size > 1 for size in values.shape) > 1 or not (kinds <= {int} or kinds == {bool}):
        raise ValueError(f"indices must be whole numbers, or a bool for each prompt, not {indices!r:.80}")
    return values.ravel().astype(bool) if bool in kinds else values.ravel()
