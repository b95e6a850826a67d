"""The array layout of TOPAS, TRM and HRM, read in place.

A row is a pair of an input and a label. Consecutive rows make a puzzle, and consecutive puzzles a group: the
variants of one task. A folder has a folder for each split, and that has one or more sets of arrays.
"""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, near_match, some
from nbkit.core.files import MAX_SETTINGS_BYTES, StrPath, content_digest, local_path
from nbkit.core.maps import map_npy
from nbkit.formats.text import read_json
from nbkit.puzzles.grids import VOCABULARY, Variant
from nbkit.puzzles.tasks import halves

FORMAT = 1  # of what `nbkit build-puzzles` adds to dataset.json
FIELDS = ("inputs", "labels", "puzzle_identifiers", "puzzle_indices", "group_indices")
CHUNK = 1024  # rows to read at once, when going through many
_REBUILD = "Build or copy the arrays again."


class Arrays(ABC):
    """One set of puzzles, stored or made on demand.

    A *run* is `variants` puzzles that have the same number of pairs, so what is known of each run takes no
    more memory for a million variants than for one. In stored arrays a run is one puzzle.
    """

    where: str
    length: int
    vocabulary: int
    groups: np.ndarray  # the first puzzle of each, and then the number of puzzles
    starts: np.ndarray  # for each run, the pairs of the runs before it; and then of them all
    run_ids: np.ndarray  # of each run's first puzzle
    variants, id_step = 1, 0
    per_example = False  # whether each pair is stored with an id, as in TOPAS

    @abstractmethod
    def read(self, puzzles: np.ndarray, pairs: np.ndarray) -> Sequence[np.ndarray]:
        """The inputs and the labels, as rows of tokens, of one pair of each of these puzzles."""

    @cached_property
    @abstractmethod
    def digest(self) -> str:
        """Saved states hold this, so its recipe must not change."""

    @property
    def rows(self) -> int:
        return int(self.starts[-1]) * self.variants

    def ids(self, puzzles: np.ndarray) -> np.ndarray:
        runs, variants = np.divmod(puzzles, self.variants)
        return self.run_ids[runs] + variants * self.id_step

    def locate(self, numbers: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The puzzle of each of some pairs, and its place there. `starts` says how they are numbered."""
        runs = starts.searchsorted(numbers // self.variants, "right") - 1
        variants, places = np.divmod(numbers - starts[runs] * self.variants, starts[runs + 1] - starts[runs])
        return runs * self.variants + variants, places

    def chunks(self) -> Iterator[Sequence[np.ndarray]]:
        """Every row's input and label, in order."""
        for first in range(0, self.rows, CHUNK):
            yield self.read(*self.locate(np.arange(first, min(first + CHUNK, self.rows)), self.starts))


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


class ArrayFolder:
    def __init__(self, folder: Path) -> None:
        self.folder, self.where, self.splits = folder.resolve(), str(folder), splits_of(folder)
        self._arrays: dict[str, list[MappedArrays]] = {}

    def metadata(self, split: str) -> dict[str, Any]:
        if split not in self.splits:
            problem = f"this has no split {split!r}{near_match(split, self.splits)}."
            raise DataError(f"{problem} It has {some(self.splits)}.", place=self.folder)
        path = self.folder / split / "dataset.json"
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

    def arrays_of(self, split: str) -> list["MappedArrays"]:
        if split not in self._arrays:
            folder, metadata = self.folder / split, self.metadata(split)
            self._arrays[split] = [MappedArrays(folder, name, metadata) for name in metadata["sets"]]
        return self._arrays[split]

    @property
    def kind(self) -> str:
        metadata = self.metadata(self.splits[0])
        length, vocabulary = metadata["seq_len"], metadata["vocab_size"]
        if math.isqrt(length) ** 2 == length and vocabulary == VOCABULARY:
            return "arc"
        return {(81, 11): "sudoku", (900, 6): "maze"}.get((length, vocabulary), "other")

    @cached_property
    def used_ids(self) -> np.ndarray:
        """Over all splits, so that each split gets the same offset. Sudoku's and mazes' 0 is no id."""
        ids = np.unique(np.hstack([each.run_ids for split in self.splits for each in self.arrays_of(split)]))
        return ids if ids.any() else ids[:0]

    def variants(self, ids: np.ndarray) -> list[Variant | None]:
        """None where the id is not one of this folder's, or has no name."""
        is_used = self.used_ids.searchsorted(ids, "right") > self.used_ids.searchsorted(ids)
        named = is_used & (ids < len(self.names))
        return [Variant.parse(self.names[each]) if ok else None for each, ok in zip(ids, named, strict=True)]

    @cached_property
    def names(self) -> list[str]:
        path = self.folder / "identifiers.json"
        names = read_json(path) if path.exists() else []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError(f"expected a list of names, one for each id. {_REBUILD}", place=path)
        return names

    def close(self) -> None:
        for arrays in itertools.chain(*self._arrays.values()):
            vars(arrays).pop("_tokens", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "names"}


def _is_set_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and not set(name) & set("/\\")


def map_integers(path: Path, dimensions: int) -> np.ndarray:
    array = np.asarray(map_npy(path))  # a plain view, because indexing a memmap costs several times as much
    if array.dtype.kind not in "iu" or array.ndim != dimensions or not array.size:
        found = f"{array.dtype} of shape {array.shape}"
        raise DataError(f"holds {found}, not {dimensions}-dimensional integers. {_REBUILD}", place=path)
    return array


class MappedArrays(Arrays):
    """One set of one split. The indices are read and checked at once, and the tokens mapped when needed."""

    def __init__(self, folder: Path, name: str, metadata: dict[str, Any]) -> None:
        self.files = {field: folder.resolve() / f"{name}__{field}.npy" for field in FIELDS}
        self.where, self.length, self.vocabulary = (
            str(folder / name),
            metadata["seq_len"],
            metadata["vocab_size"],
        )
        ignored = metadata.get("ignore_label_id")
        self._lowest = ignored if type(ignored) is int and -(2**31) <= ignored < 0 else 0
        self._dtype = np.uint8 if self._lowest == 0 and self.vocabulary <= 256 else np.int32
        self.starts = self._indices("puzzle_indices", len(map_integers(self.files["inputs"], 2)), "examples")
        self._map()
        puzzles = len(self.starts) - 1
        self.groups = self._indices("group_indices", puzzles, "puzzles")
        ids = map_integers(self.files["puzzle_identifiers"], 1).astype(np.int64)
        if len(ids) not in (puzzles, self.rows) or ids.min() < 0 or ids.max() >= 2**31:
            raise DataError(
                f"holds {len(ids):,} ids from {ids.min()} to {ids.max()}. There must be an int32 from 0 up "
                f"for each of the {puzzles:,} puzzles or of the {self.rows:,} examples. {_REBUILD}",
                place=self.files["puzzle_identifiers"],
            )
        self.per_example = len(ids) > puzzles
        self.run_ids = ids[self.starts[:-1]] if self.per_example else ids

    def read(self, puzzles: np.ndarray, pairs: np.ndarray) -> Sequence[np.ndarray]:
        rows, both = self.starts[puzzles] + pairs, []
        for field, array in self._tokens.items():
            # `take` is faster, but would copy the whole of an array that is stored by columns.
            tokens = array.take(rows, axis=0) if array.flags.c_contiguous else array[rows]
            if tokens.max() >= self.vocabulary or (tokens.dtype.kind == "i" and tokens.min() < self._lowest):
                row, cell = np.argwhere((tokens >= self.vocabulary) | (tokens < self._lowest))[0]
                raise DataError(
                    f"token {tokens[row, cell]} is outside the vocabulary of {self.vocabulary}. {_REBUILD}",
                    place=f"{self.files[field]}, example {rows[row]}",
                )
            both.append(np.ascontiguousarray(tokens, self._dtype))
        return both

    @cached_property
    def digest(self) -> str:
        return content_digest(list(self.files.values()))

    def _map(self) -> dict[str, np.ndarray]:
        maps = {field: map_integers(self.files[field], 2) for field in ("inputs", "labels")}
        for field, array in maps.items():
            if array.shape != (shape := (self.rows, self.length)):
                problem = f"its shape is {array.shape}, where the inputs and seq_len call for {shape}."
                raise DataError(f"{problem} {_REBUILD}", place=self.files[field])
        return maps

    _tokens = cached_property(_map)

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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokens"}
