"""Reading and writing submissions: Kaggle's one file, and ARC Prize's folder with a file a task."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.files import StrPath, matching, walk, write_text
from nbkit.formats.text import read_json, unique_keys
from nbkit.puzzles.tasks import ANY_SIZE, Tasks, fields_of, parse_grid

ATTEMPTS = ("attempt_1", "attempt_2")
_SHAPE = 'Write {"task": [{"attempt_1": grid, "attempt_2": grid}, ...]}, with an object for each test.'
_SCORES_FILE = "results.json"  # ARC Prize's scorer writes it among the answers

Submission = StrPath | Mapping[str, Any]
Attempts = dict[tuple[str, int], list[np.ndarray | None]]  # by task and test


def read_attempts(submission: Submission, tasks: Tasks | None = None) -> Attempts:
    """Both attempts at every test of `tasks`, with None for one that is missing or is not a grid.

    Without `tasks`, the tests are those that the submission has.
    """
    where = "the submission" if isinstance(submission, Mapping) else str(submission)
    entries = submission if isinstance(submission, Mapping) else _read_entries(submission)
    names = entries if tasks is None else tasks
    attempts: Attempts = {}
    surplus = [name for name in entries if name not in names]
    absent = []
    broken: list[DataError] = []
    for name in names:
        given = _tests_of(entries.get(name) or [], f"{where}, task {name}")
        wanted = sorted(given) if tasks is None else range(len(tasks[name].test))
        surplus += [f"{name} test {index}" for index in given if index not in wanted]
        absent += [f"{name} test {index}" for index in wanted if index not in given]
        for index in wanted:
            test, place = given.get(index, {}), f"task {name}, test {index}"
            if test and not any(key in test for key in ATTEMPTS):
                raise DataError(f"the keys are {some(test)}. {_SHAPE}", place=f"{where}, {place}")
            attempts[name, index] = [_grid(test.get(key), f"{place}, {key}", broken) for key in ATTEMPTS]
    if surplus:
        entries_match = counted(len(surplus), "entry matches", "entries match")
        warn(f"{where}: {entries_match} no test here, and will not be scored: {some(surplus)}.")
    if absent:
        warn(
            f"{where}: {len(absent):,} of {len(attempts):,} tests are missing, so are wrong: {some(absent)}."
        )
    if broken:
        not_grids = counted(len(broken), "attempt is not a grid", "attempts are not grids")
        warn(f"{where}: {not_grids}, and will count as wrong. The first is {broken[0]}")
    return attempts


def _read_entries(path: StrPath) -> dict[str, Any]:
    """What is written for each task. A file that is a list is one task's, and bears its id."""
    found = matching(path) or [Path(path)]  # reading it will say what is wrong
    below = [file for match in found for file in walk(match) if file not in found]
    files = [match for match in found if not match.is_dir()]
    files += [file for file in below if file.suffix.lower() == ".json"]
    if not files:
        raise DataError("there is no submission here. Give its file, or a folder of answers.", place=path)
    entries: list[tuple[str, Any]] = []
    for file in files:
        if file.name == _SCORES_FILE and len(files) > 1:
            continue
        written = read_json(file)
        if isinstance(written, dict):
            entries += written.items()
        elif isinstance(written, list) and (not written or any(map(_has_attempts, written))):
            entries.append((file.stem, written))
        else:
            raise DataError(f"this is not a submission. {_SHAPE}", place=file)
    return unique_keys(entries, path)


def _has_attempts(test: Any) -> bool:
    return any(key in fields_of(test) for key in ATTEMPTS)


def _tests_of(written: Any, where: str) -> dict[int, dict[str, Any]]:
    """A task's entries by test. ARC Prize leaves out a test that failed, and numbers the others."""
    if not isinstance(written, list | tuple) or not all(isinstance(test, Mapping | None) for test in written):
        raise DataError(f"this is not a list of attempts. {_SHAPE}", place=where)
    tests = {index: fields_of(test, f"{where}, test {index}") for index, test in enumerate(written)}
    numbered = {_stated_index(test, index): test for index, test in tests.items()}
    return numbered if len(numbered) == len(tests) else tests


def _stated_index(test: dict[str, Any], default: int) -> int:
    for key in ATTEMPTS:
        index = fields_of(fields_of(test.get(key)).get("metadata")).get("pair_index")
        if isinstance(index, int | float) and index % 1 == 0:
            return int(index)
    return default


def _grid(attempt: Any, place: str, broken: list[DataError]) -> np.ndarray | None:
    if attempt is None:
        return None
    try:
        return parse_grid(fields_of(attempt).get("answer", attempt), place, ANY_SIZE)
    except DataError as error:
        broken.append(error)
        return None


def as_submission(attempts: Attempts) -> dict[str, list[dict[str, list[list[int]]]]]:
    """Kaggle wants both attempts at every test, so one stands in for the other, or else a black cell."""
    submission: dict[str, list[dict[str, list[list[int]]]]] = {}
    blank = []
    for (name, index), grids in attempts.items():
        made = [grid.tolist() for grid in grids if grid is not None]
        if not made:
            blank.append(f"{name} test {index}")
            made = [[[0]]]
        submission.setdefault(name, []).append(dict(zip(ATTEMPTS, (made[0], made[-1]), strict=True)))
    if blank:
        tests_have = counted(len(blank), "test has", "tests have")
        warn(f"{tests_have} no prediction, and will get one black cell: {some(blank)}.")
    return submission


def write_submission(attempts: Attempts, path: StrPath) -> None:
    write_text(path, json.dumps(as_submission(attempts), separators=(",", ":")) + "\n")
