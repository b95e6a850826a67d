"""Finding faults in puzzle data, and tasks that two sets share under any disguise."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.puzzles.answers import evaluated, tasks_of
from nbkit.analysis.puzzles.audit_arrays import check_arrays
from nbkit.analysis.puzzles.score import outcomes, totals
from nbkit.analysis.puzzles.submissions import read_attempts
from nbkit.core.errors import DataError, Finding, counted, gathered_warnings, some
from nbkit.core.files import StrPath, held_out_notice, local_path
from nbkit.formats.text import open_text
from nbkit.puzzles.collection import ArrayFolder, PuzzlePaths, array_folder, listed
from nbkit.puzzles.grids import SIDE
from nbkit.puzzles.held_out import divide
from nbkit.puzzles.layouts import task_files
from nbkit.puzzles.matching import Match, matches
from nbkit.puzzles.tasks import Pair, PathOrTasks, Task, Tasks, as_tasks, read_splits

_MOST_LISTED = 20
_ARC_TEXT = re.compile(r'"\s*input\s*"\s*:\s*\[\s*\[\s*-?[0-9]|"\s*train\s*"\s*:\s*\[', re.IGNORECASE)
_ATTEMPT_TEXT = re.compile(r'"attempt_[12]"\s*:\s*(\[\s*[\[\]]|\{\s*"(answer|metadata)")', re.IGNORECASE)


class Comparison(NamedTuple):
    """What two sets share, or what one repeats."""

    where: str
    names: tuple[str, str]  # short, of the sets of each match's left and right
    between: bool
    matches: list[Match]


def overlap(tasks_a: PathOrTasks, tasks_b: PathOrTasks | None = None) -> pd.DataFrame:
    """A row for each two tasks that share every pair (kind "task") or some (kind "pair").

    Pairs match under any symmetry and any exchange of colours, in any order and role.

    Args:
        tasks_a: What `load_tasks` returns, or a path of ARC JSON or arrays. Its ids are the `left` column.
        tasks_b: The same, for the `right` column. Without it, `tasks_a` is compared with itself.
    """
    found = matches(tasks_of(tasks_a), None if tasks_b is None else tasks_of(tasks_b))
    return pd.DataFrame([match[:3] for match in found], columns=["left", "right", "kind"])


def looks_like_puzzles(path: StrPath) -> bool:
    """Whether a path is puzzle arrays or ARC JSON, sound or broken, going by the start of a few files."""
    path = local_path(path)
    signs_of_arrays = ("*/dataset.json", "*__inputs.npy", "*/*__inputs.npy")
    if path.is_dir() and any(any(path.glob(pattern)) for pattern in signs_of_arrays):
        return True
    return _has_near_start(path, _ARC_TEXT)


def looks_like_submission(path: StrPath) -> bool:
    return _has_near_start(path, _ATTEMPT_TEXT)


def _has_near_start(path: StrPath, sign: re.Pattern[str]) -> bool:
    try:
        for file in task_files(path)[:_MOST_LISTED]:
            if file.suffix.lower() == ".json":
                with open_text(file) as text:
                    head = text.read(1 << 16)
                if sign.search(head):
                    return True
    except DataError:
        pass
    return False


def check_puzzles(paths: PuzzlePaths) -> list[Finding]:
    findings, comparisons = audit(paths)
    return findings + [finding for each in comparisons for finding in _list_matches(each)]


def check_submission(path: StrPath, puzzles: Sequence[StrPath] = ()) -> list[Finding]:
    """Read every attempt. Given `puzzles`, also find the tests that it lacks, and score it if they can."""
    where = os.fspath(path)
    try:
        with gathered_warnings():  # the puzzles have a check of their own
            tasks = evaluated(puzzles) if puzzles else None
        with gathered_warnings() as doubts:
            attempts = read_attempts(path, tasks)
    except DataError as error:
        return [_failure(error, where)]
    made = [grid for grids in attempts.values() for grid in grids if grid is not None]
    summary = f"a submission: {counted(len(made), 'attempt')} at {counted(len(attempts), 'test')}"
    if tasks and all(test.output is not None for task in tasks.values() for test in task.test):
        summary += f". It scores {totals(outcomes(attempts, tasks)).per_task:.2%} per task"
    findings = [Finding("warning", where, doubt.removeprefix(f"{where}: ")) for doubt in doubts]
    return [Finding("info", where, summary), *findings]


def audit(paths: PuzzlePaths, max_size: int = SIDE) -> tuple[list[Finding], list[Comparison]]:
    """Check each path, then compare the tasks of each with themselves and with the others."""
    findings: list[Finding] = []
    sets: list[tuple[str, Tasks]] = []
    folders: list[ArrayFolder] = []
    parts = [part for given in listed(paths) for role in divide(given) for part in role]
    for number, path in enumerate(parts, 1):
        where = f"set {number} (in memory)" if isinstance(path, Mapping) else os.fspath(path)
        with gathered_warnings() as doubts:
            try:
                folder = array_folder(path)
                if folder:
                    collection = ArrayFolder(folder)
                    findings.extend(check_arrays(collection))
                    folders.append(collection)
                    if collection.kind == "arc":
                        sets.append((where, tasks_of(collection)))
                else:
                    sets += _check_json(path, where, max_size, findings)
            except DataError as error:
                findings.append(_failure(error, where))
        findings += [Finding("warning", where, doubt) for doubt in doubts]

    for first, second in itertools.combinations(folders, 2):
        shared = len(np.intersect1d(first.used_ids, second.used_ids))
        if shared:
            text = f"{shared:,} ids collide. PuzzleDataset offsets the later ones; other loaders may not."
            findings.append(Finding("warning", f"{first.where} and {second.where}", text))
    for where, tasks in sets:
        given_away = [name for name, task in tasks.items() if _gives_answer_away(task)]
        if given_away:
            text = f"in {counted(len(given_away), 'task')} a test pair is also a demo: {some(given_away)}"
            findings.append(Finding("warning", where, text))
    names = short_names([where for where, _ in sets])
    comparisons = [Comparison(where, (names[where],) * 2, False, matches(tasks)) for where, tasks in sets]
    for (here, a), (there, b) in itertools.combinations(sets, 2):
        comparisons.append(
            Comparison(f"{here} and {there}", (names[here], names[there]), True, matches(a, b))
        )
    return findings, comparisons


def describe(match: Match) -> str:
    shared = "are the same task" if match.kind == "task" else f"share {counted(len(match.pairs), 'pair')}"
    return f"{match.left} and {match.right} {shared}"


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """As few of the paths' last parts as tell them apart."""
    parts = {path: Path(path).parts for path in paths}
    for depth in range(1, max(map(len, parts.values()), default=0)):
        names = {path: str(Path(*each[-depth:])) for path, each in parts.items()}
        if len(set(names.values())) == len(names):
            return names
    return {path: path for path in paths}


def _list_matches(comparison: Comparison) -> Iterator[Finding]:
    where, _, between, found = comparison
    if between and not found:
        yield Finding("info", where, "no task or pair is shared")
    both = [match.left for match in found if match.left == match.right and match.kind == "task"]
    if both:
        yield Finding("warning", where, f"both have {counted(len(both), 'task')}: {some(both)}")
        found = [match for match in found if match.left != match.right or match.kind != "task"]
    for match in found[:_MOST_LISTED]:
        yield Finding("warning", where, describe(match))
    if len(found) > _MOST_LISTED:
        yield Finding("warning", where, f"and {len(found) - _MOST_LISTED:,} more, which nbkit.overlap lists")


def _gives_answer_away(task: Task) -> bool:
    def contents(pairs: list[Pair]) -> set[tuple[object, ...]]:
        return {(grid.shape, grid.tobytes(), np.asarray(answer).tobytes()) for grid, answer in pairs}

    return bool(contents(task.test) & contents(task.train))


def _failure(error: DataError, where: str) -> Finding:
    return Finding("error", error.place or where, error.problem)


def _check_json(
    path: PathOrTasks, where: str, max_size: int, findings: list[Finding]
) -> list[tuple[str, Tasks]]:
    """The path's tasks as one set, or as two if their file holds some out."""
    errors: list[DataError] = []
    if isinstance(path, Mapping):
        sets = [(where, as_tasks(path, max_size))]
    else:
        training, held_out = read_splits(path, max_size, errors.append)
        sets = [(where, training), (f"{where} (held out)", held_out)] if held_out else [(where, training)]
        notice = held_out_notice(task_files(path))
        if notice:
            findings.append(Finding("warning", where, notice))
    findings += [Finding("info", name, _summary(tasks)) for name, tasks in sets]
    findings += [_failure(error, where) for error in errors[:_MOST_LISTED]]
    more = len(errors[_MOST_LISTED:])
    if more:
        findings.append(Finding("error", where, f"and {more:,} more bad tasks"))
    return sets


def _summary(tasks: Tasks) -> str:
    demos = sum(len(task.train) for task in tasks.values())
    tests = [pair for task in tasks.values() for pair in task.test]
    answered = sum(pair.output is not None for pair in tests)
    counts = ", ".join([counted(len(tasks), "task"), counted(demos, "demo"), counted(len(tests), "test")])
    return f"ARC JSON: {counts} ({answered:,} with answers)"
