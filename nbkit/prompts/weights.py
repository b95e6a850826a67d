"""What weights are over: the files, or the values of a field."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, near_match, some, warn
from nbkit.core.quantities import parse_number
from nbkit.formats.fields import follow
from nbkit.formats.records import BadRow
from nbkit.prompts.reader import PromptReader

Weights = Sequence[float] | Mapping[Any, float]


@dataclass(frozen=True)
class Groups:
    """The prompts of each file, or with each value of the field `by`."""

    names: list[str]
    of_row: np.ndarray
    by: str | None = None

    def shares(self, weights: Weights) -> np.ndarray:
        """The weight of each group, as a number."""
        if self.by is None:
            return file_shares(weights, self.names, np.bincount(self.of_row, minlength=len(self.names)))
        values = f"The values of {self.by!r} are {some(map(repr, sorted(self.names)), 20)}"
        if not hasattr(weights, "items"):  # a pandas Series will do
            raise ValueError(f"with by=, weights must map each value to a number. {values}")
        # As text, because JSON and CSV make text of a level such as 3.
        named = {str(value): _number(weight) for value, weight in weights.items()}
        known = set(self.names)
        unknown = [name for name, weight in named.items() if name not in known and weight]
        if unknown:
            hint = near_match(unknown[0], self.names)
            raise ValueError(f"weights has {some(map(repr, unknown))}{hint}, which no prompt has. {values}")
        missing = [name for name in self.names if name not in named]
        if missing:
            raise ValueError(
                f"weights lacks {some(map(repr, sorted(missing)))}. Give 0 to leave a value out."
            )
        shares = np.array([named[name] for name in self.names], float)
        if shares.min() < 0 or not shares.any():
            raise ValueError("weights must not be negative or all 0")
        return shares


def groups_of(reader: PromptReader, by: str | None) -> Groups:
    """Grouping by a field parses every row, and tokenises none."""
    rows = reader.rows
    if by is None:
        return _groups([file.name for file in rows.files], rows.owners(np.arange(len(rows))), by)
    numbers: dict[str, int] = {}
    of_row = np.empty(len(rows), np.int64)
    for row, record in enumerate(reader.all_records(f"Reading {by}")):
        try:
            _, value = follow(record, by)
        except BadRow as fault:
            raise DataError(f"by={by!r} needs a value in every row: {fault}", place=rows.place(row)) from None
        if isinstance(value, list | dict):
            raise DataError(
                f"by={by!r} leads to {repr(value)[:60]}. Name a field with one value.", place=rows.place(row)
            )
        of_row[row] = numbers.setdefault(str(value), len(numbers))
    return _groups(list(numbers), of_row, by)


def _groups(names: list[str], of_row: np.ndarray, by: str | None) -> Groups:
    return Groups(names, of_row.astype(np.min_scalar_type(len(names))), by)  # narrow ones sort in linear time


def file_shares(weights: Weights, names: list[str], sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    paths = list(map(Path, names))
    if isinstance(weights, Mapping):  # by path or by file name
        named = {Path(str(name)): weight for name, weight in weights.items()}
        keys = [path if path in named else Path(path.name) for path in paths]
        weights = [named[key] for key in keys] if set(keys) == set(named) else []
    if not isinstance(weights, Sized) or len(weights) != len(paths):
        raise ValueError(
            f"weights must have one number for each of these files: {some(paths)}. "
            "To weigh the values of a field, name it with by=."
        )
    shares = np.array([_number(weight) for weight in weights], float)
    if shares.min() < 0 or not shares.any() or shares[np.equal(sizes, 0)].any():
        raise ValueError("weights must not be negative or all 0, and an empty file's must be 0")
    return shares


def _number(weight: Any) -> float:
    """Weights that a training loop works out are often tensors."""
    return parse_number(weight.tolist() if hasattr(weight, "tolist") else weight, "weights")


def file_quotas(shares: np.ndarray, names: list[str], total: int) -> list[int]:
    """An epoch's draws from each file, in whole rows that add up to `total`."""
    ends = np.rint(shares.cumsum() / shares.sum() * total)
    quotas = np.diff(ends, prepend=0).astype(int)
    unseen = [names[file] for file in np.flatnonzero((shares > 0) & (quotas == 0))]
    if unseen:
        warn(f"Files never drawn, as they weigh under one row an epoch: {len(unseen):,} ({some(unseen)}).")
    return quotas.tolist()
