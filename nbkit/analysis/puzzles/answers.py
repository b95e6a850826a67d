"""The tasks behind JSON, arrays or a loader, and which of them have answers to score against."""

import numpy as np

from nbkit.core.errors import DataError
from nbkit.puzzles.collection import (
    ArrayFolder,
    JsonTasks,
    PuzzleCollection,
    PuzzlePaths,
    array_folder,
    open_collections,
    pairs_of,
    variants_of,
)
from nbkit.puzzles.grids import BLACK, COLOURS, cropped
from nbkit.puzzles.loader import PuzzleDataset, sampler_of
from nbkit.puzzles.tasks import ANY_SIZE, Pair, PathOrTasks, Task, Tasks, as_tasks, merge


def tasks_of(collection: PuzzleCollection | PathOrTasks) -> Tasks:
    """Tasks from JSON, or decoded from the first variant of each group of arrays."""
    if isinstance(collection, JsonTasks):
        return collection.tasks
    if not isinstance(collection, ArrayFolder):
        folder = array_folder(collection)
        if folder is None:
            return as_tasks(collection, ANY_SIZE)
        collection = ArrayFolder(folder)
    if collection.kind != "arc":
        raise DataError(
            f"this holds {collection.kind} puzzles, not ARC tasks. Give ARC JSON or arrays.",
            place=collection.where,
        )
    tasks: dict[str, Task] = {}
    for split in collection.splits:
        seen = set()
        own = split != "train" and collection.metadata(split).get("demos") == "own"
        for arrays in collection.arrays_of(split):
            firsts = arrays.groups[:-1]
            for puzzle, variant in zip(firsts, variants_of(collection, arrays, firsts), strict=True):
                grids = [[cropped(canvas) - BLACK for canvas in pair] for pair in pairs_of(arrays, puzzle)]
                if any(grid.max(initial=0) >= COLOURS for pair in grids for grid in pair):
                    raise DataError(
                        "a grid has holes. Build the arrays again.", place=f"{arrays.where}, puzzle {puzzle}"
                    )
                pairs = [Pair(variant.undo(a), variant.undo(b) if b.size else None) for a, b in grids]
                name = variant.task if own or variant.task not in seen else f"{variant.task}~{puzzle}"
                seen.add(name)
                task = tasks.setdefault(name, Task([], []))
                role = task.train if split == "train" else task.test
                role.extend(pairs[-1:] if own else pairs)
    return tasks


def evaluated(puzzles: PuzzleDataset | PuzzlePaths) -> Tasks:
    """The tasks that have tests in the test split."""
    if isinstance(puzzles, PuzzleDataset):
        collections = sampler_of(puzzles).split.collections
    else:
        collections = open_collections(puzzles, side=ANY_SIZE)
    parts = [each.tested if isinstance(each, JsonTasks) else tasks_of(each) for each in collections]
    tested = merge(item for part in parts for item in _without_stand_ins(part).items())
    if not tested:
        raise DataError("None of these tasks has a test pair. Give the evaluation tasks.")
    return tested


def _without_stand_ins(tasks: Tasks) -> Tasks:
    """TRM's builder writes one black cell for an answer that it lacks, and so does test_puzzles.json.

    A few tasks do have that answer, and then their demos' outputs are single cells too.
    """

    def is_black_cell(pair: Pair) -> bool:
        return pair.output is not None and pair.output.size == 1 and not pair.output.any()

    tested = {name: task for name, task in tasks.items() if task.test}
    blank = {name: task for name, task in tested.items() if all(map(is_black_cell, task.test))}
    unlikely = sum(all(np.asarray(demo.output).size > 1 for demo in task.train) for task in blank.values())
    if unlikely < min(2, len(tested)):
        return tested
    for name, task in blank.items():
        tested[name] = Task(task.train, [Pair(test.input, None) for test in task.test])
    return tested
