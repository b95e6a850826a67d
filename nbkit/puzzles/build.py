"""Writing ARC tasks and their variants as arrays, a few thousand rows at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from nbkit.core.errors import DataError, Progress, check_choice, check_int, counted, some, warn
from nbkit.core.files import StrPath, local_path, replacing, writing
from nbkit.puzzles.arrays import CHUNK, FIELDS, FORMAT, Arrays
from nbkit.puzzles.grids import SIDE
from nbkit.puzzles.split import JsonTasks, PuzzlePaths, Split, listed, totals
from nbkit.puzzles.tasks import Pair
from nbkit.puzzles.variants import Augmentations

LAYOUTS = ("trm", "topas")
_OWN_FILES = ("identifiers.json", "test_puzzles.json", "*/dataset.json")
_OWN_ARRAYS = tuple(f"*/*__{field}.npy" for field in FIELDS)


def build_puzzles(
    paths: PuzzlePaths,
    out: StrPath,
    *,
    held_out: PuzzlePaths = (),
    drop_leaks: bool | None = None,
    augment: int = 0,
    layout: str = "trm",
    img_size: int = SIDE,
) -> dict[str, dict[str, Any]]:
    """Write the variants that `PuzzleDataset` draws from the same arguments. Returns each split's metadata.

        build_puzzles("arc/training", "arrays", held_out="arc/evaluation", augment=1000)

    Args:
        paths: ARC JSON to train on: a path, several, or what `load_tasks` returns.
        out: The folder to write. An earlier build of nbkit's is replaced, and anything else is an error.
        held_out: ARC JSON to evaluate on. Its demos go to the train split and its tests to the test split.
        drop_leaks: By default, a training task that gives away a held-out test keeps its ids and is not
            written. True removes it before ids are given. False writes it.
        augment: How many variants to add to each task.
        layout: "trm" suits TRM's and HRM's loaders. "topas" suits TOPAS's, which joins no demos and finds
            grids only at the top left: nothing is shifted, and each test pair is a puzzle that starts
            with its task's demos. `PuzzleDataset` reads both.
        img_size: The side of the canvas that grids lie on.
    """
    topas = check_choice("layout", layout, LAYOUTS) == "topas"
    augment = check_int("augment", augment, least=0)
    img_size = check_int("img_size", img_size)
    collection = JsonTasks(listed(paths), listed(held_out), augment, img_size, not topas, bool(drop_leaks))
    tested = {name: task for name, task in sorted(collection.held_out.items()) if task.test}
    by_split = {"train": Split([collection], "train", drop_leaks=drop_leaks).sets[0].arrays}
    if tested:
        alone = [(name, [*task.train, pair]) for name, task in tested.items() for pair in task.test]
        by_split["test"] = collection.arrays(alone, "test") if topas else collection.test_set().arrays
    unanswered = sum(pair.output is None for task in tested.values() for pair in task.test)
    if unanswered:
        warn(f"There is no output for {counted(unanswered, 'test pair')}, whose labels are all padding.")

    written = {}
    rows = sum(arrays.rows for arrays in by_split.values())
    if rows >= 2**31:
        raise ValueError(f"{rows:,} examples are more than int32 indices can hold. Lower augment.")
    out = local_path(out).resolve()
    _check_replaceable(out)
    with replacing(out) as folder, Progress("building", " pairs", rows) as bar:
        for split, arrays in by_split.items():
            name = split if topas else "all"
            (folder / split).mkdir(parents=True)
            _write_set(folder / split / name, arrays, topas, bar)
            ours = {"sets": [name], "nbkit_format": FORMAT} | ({"demos": "own"} if topas else {})
            written[split] = collection.metadata(split) | totals([arrays]) | ours
            _write_text(folder / split / "dataset.json", [json.dumps(written[split], indent=1), "\n"])
        _write_text(folder / "identifiers.json", _identifiers(collection.augmentations))
        answers = {
            name: {"train": list(map(_as_json, task.train)), "test": list(map(_as_json, task.test))}
            for name, task in tested.items()
        }
        _write_text(folder / "test_puzzles.json", [json.dumps(answers, separators=(",", ":"))])
    return written


def _write_set(stem: Path, arrays: Arrays, per_example: bool, bar: Progress) -> None:
    files = {field: stem.with_name(f"{stem.name}__{field}.npy") for field in FIELDS}
    with writing(files["inputs"]) as inputs, writing(files["labels"]) as labels:
        header = {"descr": "|u1", "fortran_order": False, "shape": (arrays.rows, arrays.length)}
        for file in (inputs, labels):
            npy.write_array_header_1_0(file, header)
        for questions, answers in arrays.chunks():
            inputs.write(questions.data)
            labels.write(answers.data)
            bar.update(len(questions))
    counts = np.diff(arrays.starts).repeat(arrays.variants)
    ids, starts = (
        arrays.ids(np.arange(len(counts))).repeat(counts if per_example else 1),
        np.append(0, counts.cumsum()),
    )
    for field, array in zip(FIELDS[2:], (ids, starts, arrays.groups), strict=True):
        with writing(files[field]) as file:
            np.save(file, array.astype("<i4"))


def _identifiers(augmentations: Augmentations) -> Iterator[str]:
    yield '["<blank>"'
    for start in range(1, augmentations.identifiers, CHUNK):
        variants = augmentations.named(np.arange(start, min(start + CHUNK, augmentations.identifiers)))
        yield ", " + json.dumps([variant.name for variant in variants])[1:-1]
    yield "]\n"


def _as_json(pair: Pair) -> dict[str, Any]:
    # TRM's evaluator needs an output for every pair.
    return {"input": pair.input.tolist(), "output": [[0]] if pair.output is None else pair.output.tolist()}


def _write_text(path: Path, pieces: Iterable[str]) -> None:
    with writing(path) as file:
        file.writelines(piece.encode() for piece in pieces)


def _check_replaceable(out: Path) -> None:
    """Only a build of ours is ever replaced. Another builder's variants cannot be made again."""
    if out.is_file() or out == Path.cwd():
        raise DataError("a build would replace this. Give a new folder for the arrays.", place=out)
    files = (path for path in out.rglob("*") if not path.is_dir() and path.name != ".DS_Store")
    is_ours = any(b'"nbkit_format"' in path.read_bytes() for path in out.glob("*/dataset.json"))
    patterns = _OWN_FILES + _OWN_ARRAYS if is_ours else ()
    own = {path for pattern in patterns for path in out.glob(pattern)}
    others = sorted(path.relative_to(out) for path in files if path not in own)
    if others:
        raise DataError(f"this holds {some(others, 3)}, which a build would delete. Give another.", place=out)
