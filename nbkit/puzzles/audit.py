"""Finding faults in puzzle data, and tasks that two sets share under any disguise."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.errors import DataError, Finding, gathered_warnings, some
from nbkit.files import StrPath, reading
from nbkit.puzzles.audit_arrays import check_arrays
from nbkit.puzzles.catalog import tasks_of
from nbkit.puzzles.grids import COLOURS, SIDE, SYMMETRIES, turn
from nbkit.puzzles.sources import ArraySource, Sources, array_folder, divide, listed
from nbkit.puzzles.tasks import Pair, Task, Tasks, TaskSource, as_tasks, read_tasks, task_files
from nbkit.text import encoding_of

_MOST_LISTED = 20
_ARC_TEXT = re.compile(r'"\s*input\s*"\s*:\s*\[\s*\[\s*-?[0-9]|"\s*train\s*"\s*:\s*\[', re.IGNORECASE)


class Match(NamedTuple):
    left: str
    right: str
    kind: str  # "task" or "pair"
    pairs: list[tuple[Pair, Pair]]


def overlap(tasks_a: TaskSource, tasks_b: TaskSource | None = None) -> pd.DataFrame:
    """A row for each two tasks that share every pair (kind "task") or some (kind "pair").

    Pairs match under any symmetry and any exchange of colours, in any order and role. Each side is
    tasks, or a path of JSON or arrays. With one side, it is compared with itself.
    """
    found = matches(tasks_of(tasks_a), None if tasks_b is None else tasks_of(tasks_b))
    return pd.DataFrame([match[:3] for match in found], columns=["left", "right", "kind"])


def matches(a: Tasks, b: Tasks | None = None) -> list[Match]:
    lefts = {name: _keyed(task) for name, task in a.items()}
    rights = lefts if b is None else {name: _keyed(task) for name, task in b.items()}
    holders = defaultdict(list)
    for name, keyed in rights.items():
        for key in keyed:
            holders[key].append(name)
    found = []
    for left, keyed in lefts.items():
        for right in dict.fromkeys(name for key in keyed for name in holders.get(key, ())):
            if b is None and right <= left:
                continue
            shared = [(pair, rights[right][key]) for key, pair in keyed.items() if key in rights[right]]
            # A test with no answer cannot be compared, so it stands for any one pair of the other task.
            mine, theirs = a[left], (b or a)[right]
            whole = (
                len(mine.train + mine.test) == len(theirs.train + theirs.test)
                and len(keyed) - len(shared) <= _unanswered(theirs)
                and len(rights[right]) - len(shared) <= _unanswered(mine)
            )
            found.append(Match(left, right, "task" if whole else "pair", shared))
    return found


def looks_like_puzzles(path: StrPath) -> bool:
    """Whether a path is puzzle arrays or ARC JSON, sound or broken, going by the start of a few files."""
    path = Path(path).expanduser()
    if path.is_dir() and any(
        any(path.glob(pattern)) for pattern in ("*/dataset.json", "*__inputs.npy", "*/*__inputs.npy")
    ):
        return True
    try:
        for file in task_files(path)[:_MOST_LISTED]:
            if file.suffix.lower() == ".json":
                with reading(file) as stream:
                    head = stream.read(1 << 16)
                if _ARC_TEXT.search(head.decode(encoding_of(head), "replace")):
                    return True
    except DataError:
        pass
    return False


def check_puzzles(paths: Sources) -> list[Finding]:
    return audit(paths)[0]


def audit(paths: Sources, max_size: int = SIDE) -> tuple[list[Finding], list[Match]]:
    """Check each path, then compare their tasks with one another."""
    findings: list[Finding] = []
    sets: list[tuple[str, Tasks]] = []
    folders: list[ArraySource] = []
    parts = [part for given in listed(paths) for role in divide(given) for part in role]
    for number, path in enumerate(parts, 1):
        where = f"set {number} (in memory)" if isinstance(path, Mapping) else os.fspath(path)
        with gathered_warnings() as doubts:
            try:
                if folder := array_folder(path):
                    source = ArraySource(folder)
                    findings.extend(check_arrays(source))
                    folders.append(source)
                    sets += [(where, tasks_of(source))] if source.kind == "arc" else []
                else:
                    sets.append((where, _check_json(path, where, max_size, findings)))
            except DataError as error:
                findings.append(_failure(error, where))
        findings += [Finding("warning", where, doubt) for doubt in doubts]

    for first, second in itertools.combinations(folders, 2):
        if shared := len(np.intersect1d(first.used_ids, second.used_ids)):
            text = f"{shared:,} ids collide. PuzzleDataset offsets the later ones; other loaders may not."
            findings.append(Finding("warning", f"{first.where} and {second.where}", text))
    comparisons = [(where, matches(tasks)) for where, tasks in sets]
    for (here, a), (there, b) in itertools.combinations(sets, 2):
        comparisons.append((f"{here} and {there}", matches(a, b)))
        if not comparisons[-1][1]:
            findings.append(Finding("info", comparisons[-1][0], "no task or pair is shared"))
    for where, tasks in sets:
        if given_away := [name for name, task in tasks.items() if _gives_answer_away(task)]:
            text = f"in {len(given_away):,} task(s) a test pair is also a demo: {some(given_away)}"
            findings.append(Finding("warning", where, text))
    for where, found in comparisons:
        if both := [match.left for match in found if match.left == match.right and match.kind == "task"]:
            findings.append(Finding("warning", where, f"{len(both):,} task(s) are in both: {some(both)}"))
            found = [match for match in found if match.left != match.right or match.kind != "task"]
        findings += [Finding("warning", where, describe(match)) for match in found[:_MOST_LISTED]]
        if more := len(found[_MOST_LISTED:]):
            findings.append(
                Finding("warning", where, f"and {more:,} more matches, which nbkit.overlap lists")
            )
    return findings, [match for _, found in comparisons for match in found]


def describe(match: Match) -> str:
    shared = "are the same task" if match.kind == "task" else f"share {len(match.pairs):,} pair(s)"
    return f"{match.left} and {match.right} {shared}"


def _unanswered(task: Task) -> int:
    return sum(pair.output is None for pair in task.test)


def _keyed(task: Task) -> dict[bytes, Pair]:
    return {_key(pair.input, pair.output): pair for pair in task.train + task.test if pair.output is not None}


def _key(*grids: np.ndarray) -> bytes:
    """The least, over the symmetries, of the shapes and the cells with colours numbered as they appear."""
    forms = []
    for symmetry in range(len(SYMMETRIES)):
        turned = [turn(np.asarray(grid, np.uint8), symmetry) for grid in grids]
        cells = b"".join(grid.tobytes() for grid in turned)
        order = bytes(sorted((colour for colour in range(COLOURS) if colour in cells), key=cells.find))
        renumbered = cells.translate(bytes.maketrans(order, bytes(range(len(order)))))
        forms.append(repr([grid.shape for grid in turned]).encode() + renumbered)
    return min(forms)


def _gives_answer_away(task: Task) -> bool:
    tests, demos = (
        {(grid.shape, grid.tobytes(), np.asarray(answer).tobytes()) for grid, answer in pairs}
        for pairs in (task.test, task.train)
    )
    return bool(tests & demos)


def _failure(error: DataError, where: str) -> Finding:
    place, found, text = str(error).partition(": ")
    return Finding("error", place, text) if found else Finding("error", where, place)


def _check_json(path: TaskSource, where: str, max_size: int, findings: list[Finding]) -> Tasks:
    errors: list[DataError] = []
    tasks = (
        as_tasks(path, max_size) if isinstance(path, Mapping) else read_tasks(path, max_size, errors.append)
    )
    tests = [pair for task in tasks.values() for pair in task.test]
    text = f"ARC JSON: {len(tasks):,} task(s), {sum(len(task.train) for task in tasks.values()):,} demos, "
    text += f"{len(tests):,} tests ({sum(pair.output is not None for pair in tests):,} with answers)"
    findings += [Finding("info", where, text), *(_failure(error, where) for error in errors[:_MOST_LISTED])]
    if more := len(errors[_MOST_LISTED:]):
        findings.append(Finding("error", where, f"and {more:,} more bad tasks"))
    return tasks
