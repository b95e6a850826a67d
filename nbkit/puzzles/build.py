"""Writing ARC tasks and their variants as arrays, a few thousand rows at a time."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from nbkit.errors import DataError, check_choice, check_int, some, warn
from nbkit.files import StrPath, replace_folder
from nbkit.progress import Progress
from nbkit.puzzles.arrays import FIELDS, FORMAT
from nbkit.puzzles.grids import SIDE
from nbkit.puzzles.sources import JsonSource, Sources, all_ids, array_folder, count_rows, listed, totals
from nbkit.puzzles.tasks import Pair
from nbkit.puzzles.variants import Variants

LAYOUTS = ("trm", "topas")
_CHUNK = 1024
_OWN_FILES = ("identifiers.json", "test_puzzles.json", "dataset.json", *(f"__{name}.npy" for name in FIELDS))


def build_puzzles(
    paths: Sources,
    out: StrPath,
    *,
    held_out: Sources = (),
    augment: int = 0,
    layout: str = "trm",
    img_size: int = SIDE,
) -> dict[str, dict[str, Any]]:
    """Write the variants that `PuzzleDataset` draws from the same arguments. Returns each split's metadata.

    The "topas" layout suits TOPAS's loader, which joins no demos and finds grids only at the top left:
    nothing is shifted, and each test pair is a puzzle that starts with its task's demos.
    """
    topas = check_choice("layout", layout, LAYOUTS) == "topas"
    paths, held_out = listed(paths), listed(held_out)
    if built := [path for path in paths + held_out if array_folder(path)]:
        raise DataError(f"{built[0]} holds arrays already. Give ARC JSON.")
    if not paths + held_out:
        raise ValueError("no path was given")
    sizes = check_int("augment", augment, least=0), check_int("img_size", img_size)
    source = JsonSource(paths, held_out, *sizes, shift=not topas)
    tested = {name: task for name, task in source.tested.items() if name in source.held_out}
    tables = {"train": source.tables("train")[0]}
    if tested:
        tables["test"] = source.tables("test")[0]
    if tested and topas:
        runs = [(name, [*task.train, pair]) for name, task in tested.items() for pair in task.test]
        tables["test"] = source.table(runs, shift=False)
    if unanswered := sum(pair.output is None for task in tested.values() for pair in task.test):
        warn(
            f"{unanswered:,} test pair(s) have no output. Their labels are padding, and their answers [[0]]."
        )

    written = {}
    rows = sum(map(count_rows, tables.values()))
    if rows >= 2**31:
        raise ValueError(f"{rows:,} examples are more than int32 indices can hold. Lower augment.")
    with (
        _replacing(Path(out), needed=2 * rows * img_size**2) as folder,
        Progress("building", " pairs", rows) as bar,
    ):
        for split, table in tables.items():
            name = split if topas else "all"
            (folder / split).mkdir()
            _write_set(folder / split / name, table, topas, bar)
            written[split] = (
                source.metadata(split) | totals([table]) | {"sets": [name], "nbkit_format": FORMAT}
            )
            written[split] |= {"demos": "own"} if topas else {}
            _write_text(folder / split / "dataset.json", [json.dumps(written[split], indent=1), "\n"])
        _write_text(folder / "identifiers.json", _identifiers(source))
        answers = {
            name: {"train": list(map(_as_json, task.train)), "test": list(map(_as_json, task.test))}
            for name, task in tested.items()
            if task.test
        }
        _write_text(folder / "test_puzzles.json", [json.dumps(answers, separators=(",", ":"))])
    return written


def _write_set(stem: Path, table: Variants, per_example: bool, bar: Progress) -> None:
    files = {field: stem.with_name(f"{stem.name}__{field}.npy") for field in FIELDS}
    rows = count_rows(table)
    with _durable(files["inputs"]) as inputs, _durable(files["labels"]) as labels:
        for file in (inputs, labels):
            header = {"descr": "|u1", "fortran_order": False, "shape": (rows, table.length)}
            npy.write_array_header_1_0(file, header)
        for start in range(0, rows, _CHUNK):
            chunk = np.arange(start, min(start + _CHUNK, rows))
            for file, tokens in zip((inputs, labels), table.read(chunk), strict=True):
                file.write(tokens.data)
            bar.update(len(chunk))
    starts = table.starts(np.arange(table.groups[-1] + 1))
    ids = np.repeat(all_ids(table), np.diff(starts)) if per_example else all_ids(table)
    for field, array in zip(FIELDS[2:], (ids, starts, table.groups), strict=True):
        with _durable(files[field]) as file:
            np.save(file, array.astype("<i4"))


def _identifiers(source: JsonSource) -> Iterator[str]:
    yield '["<blank>"'
    for start in range(1, source.recipes.identifiers, _CHUNK):
        variants = source.recipes.named(np.arange(start, min(start + _CHUNK, source.recipes.identifiers)))
        yield ", " + json.dumps([variant.name for variant in variants])[1:-1]
    yield "]\n"


def _as_json(pair: Pair) -> dict[str, Any]:
    # TRM's evaluator needs an output for every pair.
    return {"input": pair.input.tolist(), "output": [[0]] if pair.output is None else pair.output.tolist()}


def _write_text(path: Path, pieces: Iterable[str]) -> None:
    with _durable(path) as file:
        file.writelines(piece.encode() for piece in pieces)


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _replacing(out: Path, needed: int) -> Iterator[Path]:
    """A draft folder that takes the place of `out` once it is whole. Only an earlier build is replaced."""
    out = out.expanduser().resolve()
    if out.exists() and not out.is_dir():
        raise DataError(f"{out} is a file. Give a folder for the arrays.")
    if out == Path.cwd():
        raise DataError(f"{out} is the current folder, which a build would replace. Give a folder inside it.")
    files = (path for path in out.rglob("*") if not path.is_dir() and path.name != ".DS_Store")
    if others := [path.relative_to(out) for path in files if not path.name.endswith(_OWN_FILES)]:
        raise DataError(f"{out} holds {some(others, 3)}, which a build would delete. Give another folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(out.parent).free):
        raise OSError(
            f"the arrays need {needed / 1e9:,.1f} GB, and {out.parent} has {free / 1e9:,.1f} GB free"
        )
    draft = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.tmp")
    draft.mkdir()
    try:
        yield draft
        replace_folder(draft, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
