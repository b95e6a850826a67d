"""Checking the indices, ids and tokens of a folder of arrays."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbkit.core.errors import Finding, counted, some
from nbkit.core.progress import Progress
from nbkit.puzzles.arrays import MappedArrays, map_npy, read_metadata
from nbkit.puzzles.collection import ArrayFolder, all_ids, count_rows
from nbkit.puzzles.grids import BLACK, square
from nbkit.puzzles.split import Split

_CHUNK = 4096


def check_arrays(collection: ArrayFolder) -> Iterator[Finding]:
    for split in collection.splits:
        opened = Split([collection], split)
        where = os.path.join(collection.where, split)
        declared, actual = read_metadata(collection.folder, split), opened.metadata
        for key in ("total_groups", "total_puzzles"):
            if declared.get(key, actual[key]) != actual[key]:
                text = f"dataset.json gives {key} as {declared[key]}, but there are {actual[key]:,}"
                yield Finding("warning", where, text)
        for arrays, each in zip(collection.arrays_of(split), opened.sets, strict=True):
            puzzles = int(arrays.groups[-1])
            sizes = f"{len(arrays.groups) - 1:,} groups, {puzzles:,} puzzles, {count_rows(arrays):,} examples"
            yield Finding("info", arrays.where, f"{_layout(collection, arrays)}: {sizes}")
            yield from _check_ids(collection, arrays, declared)
            yield from _check_tokens(arrays, opened.kind == "arc", split)
            alone = np.count_nonzero(~each.is_joined(np.arange(puzzles)))
            if alone and split != "train" and opened.kind == "arc" and declared.get("demos") != "own":
                text = f"{alone:,} puzzles have no demos in the train split, and use their own pairs"
                yield Finding("warning", arrays.where, text)


def _layout(collection: ArrayFolder, arrays: MappedArrays) -> str:
    if collection.kind != "arc":
        return f"{collection.kind} arrays of {arrays.length} cells and {arrays.vocabulary} tokens"
    if arrays.per_example:
        return "ARC arrays in TOPAS's layout"
    if not collection.names:
        return "ARC arrays with one id a puzzle"
    hrm = any(re.search(r"_t[0-7]_[0-9]{10}$", name) for name in collection.names[:1000])
    return f"ARC arrays in {'HRM' if hrm else 'TRM'}'s layout"


def _check_ids(
    collection: ArrayFolder, arrays: MappedArrays, metadata: Mapping[str, Any]
) -> Iterator[Finding]:
    ids, declared = all_ids(arrays), metadata.get("num_puzzle_identifiers")
    if declared is not None and ids.max() >= declared:
        text = (
            f"id {ids.max():,} is past the {declared:,} of num_puzzle_identifiers, so an embedding would fail"
        )
        yield Finding("error", arrays.where, text)
    if collection.names and ids.max() >= len(collection.names):
        yield Finding("error", arrays.where, f"id {ids.max():,} has no name in identifiers.json")
    if arrays.per_example:
        expected = np.repeat(ids, np.diff(arrays.starts(np.arange(len(ids) + 1))))
        odd = np.flatnonzero(map_npy(arrays.files["puzzle_identifiers"], 1) != expected)
        if odd.size:
            text = f"the id changes within a puzzle, at {counted(odd.size, 'example')}: {some(odd)}"
            yield Finding("error", arrays.where, text)
    # Variants of one task may share an id by design, but two tasks must not.
    groups = np.repeat(np.arange(len(arrays.groups) - 1), np.diff(arrays.groups))
    once_a_group = np.unique(groups << 32 | ids) & 0xFFFFFFFF  # the distinct (group, id), then their ids
    shared = [each for each, count in Counter(once_a_group.tolist()).items() if count > 1]
    if shared and ids.any() and metadata.get("demos") != "own":  # there, each test is a group
        yield Finding(
            "warning", arrays.where, f"{len(shared):,} ids collide, each in several groups: {some(shared)}"
        )


def _check_tokens(arrays: MappedArrays, arc: bool, split: str) -> Iterator[Finding]:
    """Reading is what checks the vocabulary."""
    total, shifted, ragged = count_rows(arrays), 0, []
    with Progress("checking", " pairs", total) as bar:
        for start in range(0, total, _CHUNK):
            rows = np.arange(start, min(start + _CHUNK, total))
            pair = arrays.read(rows)
            if arc:
                coloured = square(np.stack(pair)) >= BLACK
                cells = coloured.sum(axis=(2, 3), dtype=np.int32)
                # A label may be empty, as it is where the answer is not known. An input may not.
                bad = (cells != _span(coloured, 2) * _span(coloured, 3)) & (cells > 0)
                ragged += rows[bad.any(axis=0) | (cells[0] == 0)].tolist()
                shifted += int(np.count_nonzero((cells[1] > 0) & ~coloured[1, :, 0, 0]))
            bar.update(len(rows))
    if ragged:
        text = f"in {counted(len(ragged), 'example')} a grid is empty or no rectangle: {some(ragged)}"
        yield Finding("error", arrays.where, text)
    if shifted:
        text = f"{shifted / total:.0%} of the targets are shifted from the top left, where "
        if split == "train":
            yield Finding("info", arrays.where, text + "TOPAS's own loader looks for the loss mask")
        else:
            yield Finding("warning", arrays.where, text + "TRM's evaluator crops them")


def _span(coloured: np.ndarray, axis: int) -> np.ndarray:
    """From the first line with colour to the last."""
    lines = np.asarray(coloured.any(axis))
    return lines.shape[-1] - lines[..., ::-1].argmax(-1) - lines.argmax(-1)
