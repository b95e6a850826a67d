"""Checking the indices, ids and tokens of a folder of arrays."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbkit.errors import Finding, some
from nbkit.progress import Progress
from nbkit.puzzles.arrays import Arrays, map_npy, read_metadata
from nbkit.puzzles.grids import BLACK, square
from nbkit.puzzles.sources import ArraySource, all_ids, count_rows
from nbkit.puzzles.store import Store

_CHUNK = 4096


def check_arrays(source: ArraySource) -> Iterator[Finding]:
    for split in source.splits:
        store, where = Store([source], split), os.path.join(source.where, split)
        declared, counted = read_metadata(source.folder, split), store.metadata
        for key in ("total_groups", "total_puzzles"):
            if declared.get(key, counted[key]) != counted[key]:
                text = f"dataset.json gives {key} as {declared[key]}, but there are {counted[key]:,}"
                yield Finding("warning", where, text)
        for table, each in zip(source.tables(split), store.sets, strict=True):
            puzzles = int(table.groups[-1])
            sizes = f"{len(table.groups) - 1:,} groups, {puzzles:,} puzzles, {count_rows(table):,} examples"
            yield Finding("info", table.where, f"{_layout(source, table)}: {sizes}")
            yield from _check_ids(source, table, declared)
            yield from _check_tokens(table, store.kind == "arc", split)
            alone = np.count_nonzero(~each.is_joined(np.arange(puzzles)))
            if alone and split != "train" and store.kind == "arc" and declared.get("demos") != "own":
                text = f"{alone:,} puzzles have no demos in the train split, and use their own pairs"
                yield Finding("warning", table.where, text)


def _layout(source: ArraySource, table: Arrays) -> str:
    if source.kind != "arc":
        return f"{source.kind} arrays of {table.length} cells and {table.vocabulary} tokens"
    if table.per_example or not source.names:
        return "ARC arrays in TOPAS's layout" if table.per_example else "ARC arrays with one id a puzzle"
    hrm = any(re.search(r"_t[0-7]_[0-9]{10}$", name) for name in source.names[:1000])
    return f"ARC arrays in {'HRM' if hrm else 'TRM'}'s layout"


def _check_ids(source: ArraySource, table: Arrays, metadata: Mapping[str, Any]) -> Iterator[Finding]:
    ids, declared = all_ids(table), metadata.get("num_puzzle_identifiers")
    if declared is not None and ids.max() >= declared:
        text = (
            f"id {ids.max():,} is past the {declared:,} of num_puzzle_identifiers, so an embedding would fail"
        )
        yield Finding("error", table.where, text)
    if source.names and ids.max() >= len(source.names):
        yield Finding("error", table.where, f"id {ids.max():,} has no name in identifiers.json")
    if table.per_example:
        expected = np.repeat(ids, np.diff(table.starts(np.arange(len(ids) + 1))))
        if (odd := np.flatnonzero(map_npy(table.files["puzzle_identifiers"], 1) != expected)).size:
            yield Finding("error", table.where, f"the id changes within a puzzle, at example(s) {some(odd)}")
    # Variants of one task may share an id by design, but two tasks must not.
    groups = np.repeat(np.arange(len(table.groups) - 1), np.diff(table.groups))
    owners = Counter((np.unique(groups << 32 | ids) & 0xFFFFFFFF).tolist()) if ids.any() else Counter()
    shared = [each for each, count in owners.items() if count > 1]
    if shared and metadata.get("demos") != "own":  # there, each test of a task is a group
        yield Finding(
            "warning", table.where, f"{len(shared):,} ids collide, each in several groups: {some(shared)}"
        )


def _check_tokens(table: Arrays, arc: bool, split: str) -> Iterator[Finding]:
    """Reading is what checks the vocabulary."""
    total, shifted, ragged = count_rows(table), 0, []
    with Progress("checking", " pairs", total) as bar:
        for start in range(0, total, _CHUNK):
            rows = np.arange(start, min(start + _CHUNK, total))
            pair = table.read(rows)
            if arc:
                coloured = square(np.stack(pair)) >= BLACK
                cells = coloured.sum(axis=(2, 3), dtype=np.int32)
                # A label may be empty, as it is where the answer is not known. An input may not.
                bad = (cells != _span(coloured, 2) * _span(coloured, 3)) & (cells > 0)
                ragged += rows[bad.any(axis=0) | (cells[0] == 0)].tolist()
                shifted += int(np.count_nonzero((cells[1] > 0) & ~coloured[1, :, 0, 0]))
            bar.update(len(rows))
    if ragged:
        text = f"{len(ragged):,} example(s) hold a grid that is empty or no rectangle: {some(ragged)}"
        yield Finding("error", table.where, text)
    if shifted:
        text = f"{shifted / total:.0%} of the targets are shifted from the top left, where "
        if split == "train":
            yield Finding("info", table.where, text + "TOPAS's own loader looks for the loss mask")
        else:
            yield Finding("warning", table.where, text + "TRM's evaluator crops them")


def _span(coloured: np.ndarray, axis: int) -> np.ndarray:
    """From the first line with colour to the last."""
    lines = np.asarray(coloured.any(axis))
    return lines.shape[-1] - lines[..., ::-1].argmax(-1) - lines.argmax(-1)
