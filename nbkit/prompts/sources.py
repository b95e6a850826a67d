"""What `paths` stands for: the files that hold prompts, or records in memory."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nbkit.core.errors import DataError, some, warn
from nbkit.core.files import StrPath, held_out_notice, is_visible, matching, walk
from nbkit.formats.records import (
    ARROW_FILE,
    CSV_FILE,
    Block,
    is_named_as_rows,
    scan_records,
    without_side_files,
)


class InMemory:
    """A list of dicts or a datasets.Dataset. `name` stands for it where a file's path would."""

    def __init__(self, records: Any) -> None:
        self._records = records
        self._is_list = isinstance(records, list)
        self.name = "<list>" if self._is_list else "<Dataset>"

    def scan(self) -> Iterator[Block]:
        if self._is_list:
            return scan_records(self._records, self.name, "record")
        return scan_records(_dataset_rows(self._records), self.name, "row")

    def digest(self) -> str:
        """Of every row, in order. Saved loader states hold it, so the recipe must not change."""
        digest = hashlib.sha256()
        for block in self.scan():
            digest.update(block.data)
        return digest.hexdigest()[:16]


Source = Path | InMemory
Paths = StrPath | Iterable[StrPath | InMemory] | Iterable[Mapping[str, Any]]


def find_sources(paths: Paths) -> list[Source]:
    """What it returns may be given to it again."""
    if _is_a(paths, "datasets", "Dataset"):
        return [InMemory(paths)]
    _refuse_lookalikes(paths)
    given: list[Any] = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise ValueError("paths is empty: give a file, a folder, a glob or a list of dicts")
    if isinstance(given[0], Mapping):
        return [InMemory(given)]
    sources: list[Source] = []
    for each in given:
        if isinstance(each, InMemory):
            sources.append(each)
        elif isinstance(each, str | os.PathLike):
            sources += _files_at(each)
        else:
            raise ValueError(f"paths must list only paths or only dicts, but has a {type(each).__name__}")
    return list(dict.fromkeys(sources))


def _is_a(thing: object, module: str, kind: str) -> bool:
    """Imports nothing: whoever has such an object has imported its module."""
    return isinstance(thing, getattr(sys.modules.get(module), kind, ()))


def _refuse_lookalikes(paths: Any) -> None:
    """Iterating these gives names or tensors, which would pass for paths or rows, or may never end."""
    if _is_a(paths, "datasets", "DatasetDict") or _is_a(paths, "datasets", "IterableDatasetDict"):
        raise ValueError(f"paths has the splits {some(map(repr, paths))}: give one, as in data['train']")
    if _is_a(paths, "datasets", "IterableDataset"):
        raise ValueError("paths is a stream, which has no row numbers: give list(stream.take(n))")
    if _is_a(paths, "torch.utils.data", "IterableDataset") or _is_a(paths, "torch.utils.data", "DataLoader"):
        raise ValueError(
            f"paths is a {type(paths).__name__}, which may never end: give the data that it reads"
        )
    if _is_a(paths, "pandas", "DataFrame"):
        raise ValueError("paths is a DataFrame: give frame.to_dict('records')")
    if _is_a(paths, "nbkit.prompts.dataset", "RLJSONLDataset"):
        raise ValueError("paths is an RLJSONLDataset, which gives ids: give its files, or save it first")


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Through the library, which knows what select, shuffle and filter have left."""
    if dataset.format["type"] != "custom":  # a transform is part of the data, but torch's format is not
        dataset = dataset.with_format(None)
    for columns in dataset.iter(256):
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))


def _files_at(pattern: StrPath) -> list[Path]:
    """The files of a path, a folder or a glob."""
    matches = matching(pattern)
    if matches == [Path(pattern).expanduser()] and not matches[0].is_dir():
        return matches
    found = [file for match in matches for file in walk(match, _may_hold_rows)]
    found = without_side_files(found)
    if not found:
        raise DataError("no JSONL, JSON, Parquet, Arrow or CSV file is there. Check the path.", place=pattern)
    best = min(map(_precedence, found))
    files = [file for file in found if _precedence(file) == best]
    others = [file for file in found if _precedence(file) != best]
    if others:
        warn(
            f"{pattern} holds files of several formats, and these are passed over: {some(others)}. "
            "To read them too, add them to the list of paths."
        )
    notice = held_out_notice(files)
    if notice:
        warn(notice)
    return files


def _may_hold_rows(entry: Path) -> bool:
    return is_visible(entry) and (entry.is_dir() or (is_named_as_rows(entry) and entry.is_file()))


def _precedence(file: Path) -> int:
    """Beside JSON or Parquet, an Arrow file is usually a copy, and beside either a CSV is a report."""
    if CSV_FILE.fullmatch(file.name):
        return 2
    return 1 if ARROW_FILE.fullmatch(file.name) else 0
