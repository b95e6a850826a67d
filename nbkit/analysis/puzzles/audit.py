"""Finding faults in puzzle data, tasks that sets share under any disguise, and leaks."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.puzzles.score import evaluated, read_submission, start_of
from nbkit.core.errors import DataError, Finding, Progress, counted, gathered_warnings, some
from nbkit.core.files import StrPath, is_held_out, is_visible, local_path
from nbkit.formats.records import RECORD_FILE
from nbkit.puzzles.arrays import CHUNK, ArrayFolder, MappedArrays, array_folder, map_integers, splits_of
from nbkit.puzzles.grids import BLACK, SIDE, square
from nbkit.puzzles.leaks import HeldOutTests, Match, matches
from nbkit.puzzles.split import PuzzlePaths, PuzzleSet, held_out_tasks, holds_tests, listed
from nbkit.puzzles.tasks import ANY_SIZE, Pair, PathOrTasks, Tasks, answered, as_tasks, divide, halves, merge

_MOST_LISTED = 20
_ARC_TEXT = re.compile(r'"\s*input\s*"\s*:\s*\[\s*\[\s*-?[0-9]|"\s*train\s*"\s*:\s*\[', re.IGNORECASE)
_ATTEMPT_TEXT = re.compile(r'"attempt_[12]"\s*:\s*(\[\s*[\[\]]|\{\s*"(answer|metadata)")', re.IGNORECASE)

LEAK, BETWEEN, REPEAT = "leak", "match between sets", "repeat inside a set"


class TaskSet(NamedTuple):
    where: str
    tasks: Tasks
    is_held_out: bool = False


class Shared(NamedTuple):
    """Two tasks with something in common."""

    kind: str  # LEAK, BETWEEN or REPEAT
    match: Match
    sets: tuple[str, str]  # where the left and the right are
    text: str


class Audit(NamedTuple):
    findings: list[Finding]
    sets: list[TaskSet]
    shared: list[Shared]


def overlap(tasks_a: PathOrTasks, tasks_b: PathOrTasks | None = None) -> pd.DataFrame:
    """A row for each two tasks that share every pair (kind "task") or some (kind "pair").

        overlap("arc/training", "arc/evaluation")

    Pairs match under any symmetry and any exchange of colours, in any order and role.

    Args:
        tasks_a: What `load_tasks` returns, or a path of ARC JSON or arrays. Its ids are the `left` column.
        tasks_b: The same, for the `right` column. Without it, `tasks_a` is compared with itself.
    """

    def tasks_of(path: PathOrTasks) -> Tasks:
        if not (folder := array_folder(path)):
            return as_tasks(path, ANY_SIZE)
        if tasks := merge(item for part in _divide_arrays(ArrayFolder(folder)) for item in part.items()):
            return tasks
        raise DataError("only ARC tasks are compared. Give ARC JSON or arrays.", place=folder)

    found = matches(tasks_of(tasks_a), None if tasks_b is None else tasks_of(tasks_b))
    return pd.DataFrame([match[:3] for match in found], columns=["left", "right", "kind"])


def puzzle_kind(path: StrPath) -> Literal["puzzles", "submission"] | None:
    """What a file or a whole folder is, sound or broken, going by the start of a few files."""
    path = local_path(path)
    if not path.is_dir():
        try:
            start = start_of(path) if RECORD_FILE.fullmatch(path.name) else ""
        except DataError:
            return None
        return "puzzles" if _ARC_TEXT.search(start) else "submission" if _ATTEMPT_TEXT.search(start) else None
    has_arrays = splits_of(path) or any(path.glob("*__inputs.npy")) or any(path.glob("*/*__inputs.npy"))
    if has_arrays or halves(path):
        return "puzzles"
    entries = sorted(filter(is_visible, path.iterdir()))
    files = [entry for entry in entries if entry.is_file() and RECORD_FILE.fullmatch(entry.name)]
    kinds = {file: puzzle_kind(file) for file in files[:_MOST_LISTED]}
    # Beside tasks, any other JSON file is a broken task, but any other file of rows is prompts.
    has_prompts = any(not kind and file.suffix.lower() != ".json" for file, kind in kinds.items())
    if "puzzles" in kinds.values() and not has_prompts:
        return "puzzles"
    # ARC Prize's folder has a list for each task. Whole submissions side by side are separate runs.
    if any(kind and start_of(file).lstrip().startswith("[") for file, kind in kinds.items()):
        return "submission"
    folders = [entry for entry in entries if entry.is_dir()]
    is_split = any(is_held_out(folder.name) for folder in folders) and not files
    return "puzzles" if is_split and all(puzzle_kind(folder) == "puzzles" for folder in folders) else None


def check_puzzles(paths: PuzzlePaths) -> list[Finding]:
    findings, sets, shared = audit(paths)
    for a, b in itertools.combinations_with_replacement(sets, 2):
        found = [each for each in shared if each.sets == (a.where, b.where)]
        if a is not b or found:
            findings += _list_shared(a.where if a is b else f"{a.where} and {b.where}", found)
    # A loader passes over the builds that lie beside ARC's halves, but they are there to be checked.
    roots = [local_path(path) for path in listed(paths) if not isinstance(path, Mapping) and halves(path)]
    builds = [folder for root in roots for folder in sorted(root.iterdir()) if splits_of(folder)]
    return findings + [finding for build in builds for finding in check_puzzles(build)]


def check_submission(path: StrPath, puzzles: Sequence[StrPath] = ()) -> list[Finding]:
    """Read every attempt. Given `puzzles`, also score it on those of them that it answers."""
    where = os.fspath(path)
    try:
        with gathered_warnings():  # the puzzles have a check of their own
            names = {name for name, _ in read_submission(path).attempts}
            answering = [each for each in puzzles if _has_tests_of(each, names)]
            tasks = evaluated(answering or puzzles) if puzzles else None
        with gathered_warnings() as doubts:
            run = read_submission(path, tasks)
    except DataError as error:
        return [_failure(error, where)]
    made = [grid for grids in run.attempts.values() for grid in grids if grid is not None]
    summary = f"a submission: {counted(len(made), 'attempt')} at {counted(len(run.attempts), 'test')}"
    if tasks and all(test.output is not None for task in tasks.values() for test in task.test):
        result = run.score(tasks)
        summary += f". It scores {result.per_task:.2%} per task. {result.incomplete}".rstrip(". ")
    findings = [Finding("warning", where, doubt.removeprefix(f"{where}: ")) for doubt in doubts]
    return [Finding("info", where, summary), *findings]


def audit(paths: PuzzlePaths, max_size: int = SIDE, against: PuzzlePaths = ()) -> Audit:
    """Check each path, then compare its tasks with themselves and with the others. `against` are held out."""
    findings: list[Finding] = []
    sets: list[TaskSet] = []
    given = [(path, False) for path in listed(paths)] + [(path, True) for path in listed(against)]
    for number, (path, is_against) in enumerate(given, 1):
        where = f"set {number} (in memory)" if isinstance(path, Mapping) else os.fspath(path)
        errors: list[DataError] = []
        parts: tuple[Tasks, ...] = ()
        with gathered_warnings() as doubts:
            try:
                if folder := array_folder(path):
                    collection = ArrayFolder(folder)
                    findings.extend(_check_arrays(collection))
                    parts = _divide_arrays(collection)
                else:
                    training, held_out, left_out = divide(path, max_size, errors)
                    parts = training, held_out | left_out
            except DataError as error:
                errors.append(error)
        for tasks, is_half in zip(parts, (False, True), strict=False):
            if tasks:
                name = f"{where} (held out)" if is_half and parts[0] else where
                sets.append(TaskSet(name, tasks, is_half or (is_against and not parts[1])))
                findings += _check_tasks(name, tasks)
        findings += [_failure(error, where) for error in errors[:_MOST_LISTED]]
        if more := len(errors[_MOST_LISTED:]):
            findings.append(Finding("error", where, f"and {more:,} more bad tasks"))
        findings += [Finding("warning", where, doubt) for doubt in doubts]
    shared = [each for a, b in itertools.combinations_with_replacement(sets, 2) for each in _compare(a, b)]
    return Audit(findings, sets, sorted(shared, key=lambda each: (LEAK, BETWEEN, REPEAT).index(each.kind)))


def _has_tests_of(puzzles: StrPath, names: set[str]) -> bool:
    try:
        return not names.isdisjoint(evaluated(puzzles))
    except DataError:  # such as Sudoku
        return False


def _compare(a: TaskSet, b: TaskSet) -> Iterator[Shared]:
    leaks = {names[::-1]: text for names, text in _leaks(b, a).items()} | _leaks(a, b)
    found = {match[:2]: match for match in matches(a.tasks, None if a is b else b.tasks)}
    for left, right in leaks:
        if a is not b or left < right:  # a test with no answer leaks although no pair is shared
            found.setdefault((left, right), Match(left, right, "pair", []))
    for (left, right), match in found.items():
        shared = "are the same task" if match.kind == "task" else f"share {counted(len(match.pairs), 'pair')}"
        kind, text = REPEAT if a is b else BETWEEN, f"{left} and {right} {shared}"
        if leak := leaks.get((left, right)):
            kind, text = LEAK, f"{leak}. They {shared}" if match.pairs else leak
        yield Shared(kind, match, (a.where, b.where), text)


def _leaks(training: TaskSet, tested: TaskSet) -> dict[tuple[str, str], str]:
    tests = HeldOutTests(tested.tasks.items() if tested.is_held_out else ())
    return {
        (name, owner): f"a leak: {name} gives away a test of {owner}"
        for name, task in training.tasks.items()
        for owner in tests.given_away(task.train if training.is_held_out else answered(task)).values()
    }


def _list_shared(where: str, shared: list[Shared]) -> Iterator[Finding]:
    if not shared:
        yield Finding("info", where, "no task or pair is shared")
    both = [m.left for kind, m, *_ in shared if kind == BETWEEN and m.left == m.right and m.kind == "task"]
    if both:
        yield Finding("warning", where, f"both have {counted(len(both), 'task')}: {some(both)}")
    others = [each for each in shared if each.match.left not in both or each.match.left != each.match.right]
    yield from (Finding("warning", where, each.text) for each in others[:_MOST_LISTED])
    if more := len(others[_MOST_LISTED:]):
        yield Finding("warning", where, f"and {more:,} more, which nbkit.overlap lists")


def _failure(error: DataError, where: str) -> Finding:
    return Finding("error", error.place or where, error.problem)


def _check_tasks(where: str, tasks: Tasks) -> Iterator[Finding]:
    def contents(pairs: list[Pair]) -> set[tuple[object, ...]]:
        return {(grid.shape, grid.tobytes(), np.asarray(answer).tobytes()) for grid, answer in pairs}

    demos = sum(len(task.train) for task in tasks.values())
    tests = [pair for task in tasks.values() for pair in task.test]
    counts = ", ".join([counted(len(tasks), "task"), counted(demos, "demo"), counted(len(tests), "test")])
    known = sum(pair.output is not None for pair in tests)
    yield Finding("info", where, f"ARC: {counts} ({known:,} with answers)")
    if easy := [name for name, task in tasks.items() if contents(task.test) & contents(task.train)]:
        text = f"in {counted(len(easy), 'task')} a test pair is also a demo: {some(easy)}"
        yield Finding("warning", where, text)


def _divide_arrays(folder: ArrayFolder) -> tuple[Tasks, Tasks]:
    """The training tasks and the held-out ones, whose demos are in the train split too."""
    if folder.kind != "arc":
        return {}, {}
    held_out = held_out_tasks(folder)
    splits = [split for split in folder.splits if not holds_tests(split)]
    sets = [PuzzleSet(folder, arrays) for split in splits for arrays in folder.arrays_of(split)]
    stored = (each.task(group) for each in sets for group in each.drawn)
    return merge((name, task) for name, task in stored if name not in held_out), held_out


def _check_arrays(folder: ArrayFolder) -> Iterator[Finding]:
    """Opening checks the indices, and reading checks the vocabulary."""
    for split in folder.splits:
        for arrays in folder.arrays_of(split):
            sizes = (
                f"{len(arrays.groups) - 1:,} groups, {arrays.groups[-1]:,} puzzles, {arrays.rows:,} examples"
            )
            yield Finding("info", arrays.where, f"{folder.kind} arrays: {sizes}")
            yield from _check_grids(arrays, folder.kind == "arc", split)
            yield from _check_ids(folder, arrays, folder.metadata(split))


def _check_ids(folder: ArrayFolder, arrays: MappedArrays, metadata: Mapping[str, Any]) -> Iterator[Finding]:
    ids = arrays.run_ids
    limits = {
        "num_puzzle_identifiers": metadata.get("num_puzzle_identifiers"),
        "identifiers.json": len(folder.names),
    }
    for name, limit in limits.items():
        if limit and ids.max() >= limit:
            yield Finding("error", arrays.where, f"id {ids.max():,} is past the {limit:,} of {name}")
    if arrays.per_example:
        expected = ids.repeat(np.diff(arrays.starts))
        if len(odd := np.flatnonzero(map_integers(arrays.files["puzzle_identifiers"], 1) != expected)):
            yield Finding("error", arrays.where, f"the id changes within a puzzle, at examples {some(odd)}")
    # Variants of one task may share an id by design, but two tasks must not, unless each test is a group.
    groups = np.repeat(np.arange(len(arrays.groups) - 1), np.diff(arrays.groups))
    shared = pd.Series(groups).groupby(ids).nunique().loc[lambda counts: counts > 1].index
    if len(shared) and ids.any() and metadata.get("demos") != "own":
        yield Finding("warning", arrays.where, f"{len(shared):,} ids collide between groups: {some(shared)}")


def _check_grids(arrays: MappedArrays, is_arc: bool, split: str) -> Iterator[Finding]:
    shifted, ragged = 0, []
    with Progress("checking", " pairs", arrays.rows) as bar:
        for at, pair in enumerate(arrays.chunks()):
            if is_arc:
                coloured = square(np.stack(pair)) >= BLACK
                cells = coloured.sum(axis=(2, 3), dtype=np.int32)
                # A label may be empty, as it is where the answer is not known. An input may not.
                bad = (cells != _span(coloured, 2) * _span(coloured, 3)) & (cells > 0)
                ragged += (at * CHUNK + np.flatnonzero(bad.any(axis=0) | (cells[0] == 0))).tolist()
                shifted += int(np.count_nonzero((cells[1] > 0) & ~coloured[1, :, 0, 0]))
            bar.update(len(pair[0]))
    if ragged:
        yield Finding("error", arrays.where, f"a grid is empty or no rectangle: {some(ragged)}")
    if shifted and holds_tests(split):
        text = f"{shifted:,} targets are shifted from the top left, where TRM's evaluator crops them"
        yield Finding("warning", arrays.where, text)


def _span(coloured: np.ndarray, axis: int) -> np.ndarray:
    """From the first line with colour to the last."""
    lines = np.asarray(coloured.any(axis))
    return lines.shape[-1] - lines[..., ::-1].argmax(-1) - lines.argmax(-1)
