"""What weights are over: the files, or the values of a field."""

from collections.abc import Mapping, Sequence, Sized
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, near_match, some
from nbkit.core.quantities import parse_number
from nbkit.formats.fields import follow
from nbkit.formats.records import BadRow
from nbkit.prompts.index import Row, Rows

Weights = Sequence[float] | Mapping[Any, float]


class Groups:
    """The prompts of each file, or with each value of the field `by`, which is read from every row."""

    def __init__(self, rows: Rows, by: str | None) -> None:
        self._rows, self.by = rows, by
        self.names = [file.name for file in rows.files]
        if by is not None:
            numbers: dict[str, int] = {}
            values = (_value(row, by) for row in rows.each(f"Reading {by}"))
            self._numbers = np.fromiter((numbers.setdefault(value, len(numbers)) for value in values), int)
            self.names = list(numbers)

    @cached_property
    def of_prompt(self) -> np.ndarray:
        numbers = self._numbers if self.by else self._rows.owners(np.arange(len(self._rows)))
        return numbers.astype(np.min_scalar_type(len(self.names)))  # narrow ones sort in linear time

    def shares(self, weights: Weights) -> np.ndarray:
        """The weight of each group, as a number."""
        given = self._by_value(weights) if self.by else self._by_file(weights)
        shares = np.array([_number(weight) for weight in given], float)
        is_of_empty_file = not self.by and shares[np.equal(self._rows.sizes(), 0)].any()
        if shares.min() < 0 or not shares.any() or is_of_empty_file:
            raise ValueError("weights must not be negative or all 0, and an empty file's must be 0")
        return shares

    def _by_file(self, weights: Weights) -> Sequence[Any]:
        paths = list(map(Path, self.names))
        if isinstance(weights, Mapping):  # by path or by file name
            named = {Path(str(name)): weight for name, weight in weights.items()}
            keys = [path if path in named else Path(path.name) for path in paths]
            weights = [named[key] for key in keys] if set(keys) == set(named) else []
        if not isinstance(weights, Sized) or len(weights) != len(paths):
            raise ValueError(
                f"weights must have one number for each of these files: {some(paths)}. "
                "To weigh the values of a field, name it with by=."
            )
        return weights

    def _by_value(self, weights: Weights) -> Sequence[Any]:
        values = f"The values of {self.by!r} are {some(map(repr, sorted(self.names)), 20)}"
        if not hasattr(weights, "items"):  # a pandas Series will do
            raise ValueError(f"with by=, weights must map each value to a number. {values}")
        named, known = {str(value): weight for value, weight in weights.items()}, set(self.names)
        if unknown := [name for name, weight in named.items() if name not in known and _number(weight)]:
            hint = near_match(unknown[0], self.names)
            raise ValueError(f"weights has {some(map(repr, unknown))}{hint}, which no prompt has. {values}")
        if missing := sorted(known - set(named)):
            raise ValueError(f"weights lacks {some(map(repr, missing))}. Give 0 to leave a value out.")
        return [named[name] for name in self.names]


def _value(row: Row, by: str) -> str:
    """As text, because JSON and CSV make text of a level such as 3."""
    try:
        _, value = follow(row.record(), by)
    except BadRow as fault:
        raise DataError(f"by={by!r} needs a value in every row: {fault}", place=row.place) from None
    if isinstance(value, list | dict):
        raise DataError(f"by={by!r} leads to {value!r:.60}. Name a field with one value.", place=row.place)
    return str(value)


def _number(weight: Any) -> float:
    """Weights that a training loop works out are often tensors."""
    return parse_number(weight.tolist() if hasattr(weight, "tolist") else weight, "weights")
