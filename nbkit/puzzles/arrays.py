"""The array layout of TOPAS, TRM and HRM, read in place.

A set's rows are input and label pairs. A run of rows is a puzzle, and a run of puzzles is a group: the
variants of one task.
"""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, near_match, some
from nbkit.core.files import MAX_SETTINGS_BYTES, StrPath, content_digest, local_path
from nbkit.formats.npy import map_npy
from nbkit.formats.text import read_json
from nbkit.puzzles.tasks import halves

FORMAT = 1  # of what `nbkit build-puzzles` adds to dataset.json
FIELDS = ("inputs", "labels", "puzzle_identifiers", "puzzle_indices", "group_indices")
_REBUILD = "Build or copy the arrays again."


def splits_of(folder: Path) -> list[str]:
    """The splits in a folder of arrays, train first. Empty, if it is something else."""
    found = [file.parent.name for file in folder.glob("*/dataset.json")] if folder.is_dir() else []
    return sorted(found, key=lambda split: (split != "train", split))


def array_folder(path: StrPath | Mapping[str, Any]) -> Path | None:
    """The folder, if it is one of arrays. One that is nearly so is an error."""
    if isinstance(path, Mapping) or not os.path.isdir(folder := local_path(path)):
        return None
    if splits_of(folder):
        return folder
    inputs = [file for depth in ("", "*/", "*/*/") for file in folder.glob(f"{depth}*__inputs.npy")]
    if inputs and not halves(folder):  # ARC's own folder may have a build beside its JSON
        whole = inputs[0].resolve().parents[1]
        raise DataError(
            f"arrays are a folder of splits, each with a dataset.json. Give {whole}.", place=folder
        )
    return None


def read_metadata(folder: Path, split: str) -> dict[str, Any]:
    splits = splits_of(folder)
    if split not in splits:
        hint = near_match(split, splits)
        raise DataError(f"this has no split {split!r}{hint}. It has {some(splits)}.", place=folder)
    path = folder / split / "dataset.json"
    metadata = read_json(path, MAX_SETTINGS_BYTES)
    if not isinstance(metadata, dict):
        raise DataError(f"expected an object with seq_len, vocab_size and sets. {_REBUILD}", place=path)
    if metadata.get("nbkit_format", FORMAT) != FORMAT:
        raise DataError(f"this has format {metadata['nbkit_format']!r}. Upgrade nbkit.", place=path)
    for key, least in {"seq_len": 1, "vocab_size": 1, "num_puzzle_identifiers": 0}.items():
        count = metadata.get(key, 0)
        if type(count) is not int or not least <= count < 2**31:
            raise DataError(f"{key} is {count!r:.20}, which is not a count. {_REBUILD}", place=path)
    sets = metadata.setdefault("sets", ["train"])
    if not isinstance(sets, list) or not sets or not all(map(_is_set_name, sets)):
        raise DataError(f'sets must be a list of names, such as ["all"]. {_REBUILD}', place=path)
    return metadata


def _is_set_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and not set(name) & set("/\\")


def map_integers(path: Path, dimensions: int) -> np.ndarray:
    array = np.asarray(map_npy(path))  # a plain view, because indexing a memmap costs several times as much
    if array.dtype.kind not in "iu" or array.ndim != dimensions or not array.size:
        found = f"{array.dtype} of shape {array.shape}"
        raise DataError(f"holds {found}, not {dimensions}-dimensional integers. {_REBUILD}", place=path)
    return array


class MappedArrays:
    """One set of one split. The indices are read and checked at once, and the tokens mapped when needed."""

    def __init__(self, folder: Path, name: str, metadata: dict[str, Any]) -> None:
        self.files = {field: folder.resolve() / f"{name}__{field}.npy" for field in FIELDS}
        self.where = str(folder / name)
        self.length, self.vocabulary = metadata["seq_len"], metadata["vocab_size"]
        ignored = metadata.get("ignore_label_id")
        self._lowest = ignored if type(ignored) is int and -(2**31) <= ignored < 0 else 0
        self._dtype = np.uint8 if self._lowest == 0 and self.vocabulary <= 256 else np.int32
        self._shape = len(map_integers(self.files["inputs"], 2)), self.length
        self._map()
        self._starts = self._indices("puzzle_indices", self._shape[0], "examples")
        puzzles = len(self._starts) - 1
        self.groups = self._indices("group_indices", puzzles, "puzzles")
        self._ids = self._identifiers(puzzles)

    def starts(self, puzzles: np.ndarray) -> np.ndarray:
        return self._starts[puzzles]

    def puzzles_of(self, rows: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(rows, "right") - 1

    def ids(self, puzzles: np.ndarray) -> np.ndarray:
        return self._ids[puzzles]

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the number of rows of the puzzle with each id. The number is 0 if none has it."""
        at = self._ids.searchsorted(ids, sorter=self._by_id)
        puzzles = self._by_id[np.minimum(at, len(self._ids) - 1)]
        first = self._starts[puzzles]
        return first, (self._starts[puzzles + 1] - first) * (self._ids[puzzles] == ids)

    def read(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        pair = []
        for field, array in self._tokens.items():
            tokens = array[rows]
            if tokens.size and (
                tokens.max() >= self.vocabulary or (tokens.dtype.kind == "i" and tokens.min() < self._lowest)
            ):
                row, cell = np.argwhere((tokens >= self.vocabulary) | (tokens < self._lowest))[0]
                raise DataError(
                    f"token {tokens[row, cell]} is outside the vocabulary of {self.vocabulary}. {_REBUILD}",
                    place=f"{self.files[field]}, example {rows[row]}",
                )
            pair.append(np.ascontiguousarray(tokens, self._dtype))
        return pair

    @cached_property
    def digest(self) -> str:
        return content_digest(list(self.files.values()))

    @cached_property
    def _by_id(self) -> np.ndarray:
        return self._ids.argsort(kind="stable")

    @cached_property
    def _tokens(self) -> dict[str, np.ndarray]:
        return self._map()

    def _map(self) -> dict[str, np.ndarray]:
        maps = {field: map_integers(self.files[field], 2) for field in ("inputs", "labels")}
        for field, array in maps.items():
            if array.shape != self._shape:
                problem = f"its shape is {array.shape}, where the inputs and seq_len call for {self._shape}."
                raise DataError(f"{problem} {_REBUILD}", place=self.files[field])
        return maps

    def _indices(self, field: str, total: int, unit: str) -> np.ndarray:
        indices = map_integers(self.files[field], 1).astype(np.int64)
        is_wrong = np.append(indices[0] != 0, indices[1:] <= indices[:-1])
        is_wrong[-1] |= indices[-1] != total
        if is_wrong.any():
            at = is_wrong.argmax()
            raise DataError(
                f"index {at} is {indices[at]}, but they must rise from 0 to the {total:,} {unit}. {_REBUILD}",
                place=self.files[field],
            )
        return indices

    def _identifiers(self, puzzles: int) -> np.ndarray:
        path = self.files["puzzle_identifiers"]
        ids = map_integers(path, 1).astype(np.int64)
        if len(ids) not in (puzzles, self._shape[0]) or ids.min() < 0 or ids.max() >= 2**31:
            raise DataError(
                f"holds {len(ids):,} ids from {ids.min()} to {ids.max()}. There must be an int32 from 0 up "
                f"for each of the {puzzles:,} puzzles or of the {self._shape[0]:,} examples. {_REBUILD}",
                place=path,
            )
        self.per_example = len(ids) > puzzles
        return ids[self._starts[:-1]] if self.per_example else ids

    def close(self) -> None:
        vars(self).pop("_tokens", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokens"}
