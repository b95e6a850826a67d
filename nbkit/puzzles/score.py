"""Submissions: reading, scoring and writing them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.errors import DataError, some, warn
from nbkit.files import StrPath, write_text
from nbkit.puzzles.catalog import tasks_of
from nbkit.puzzles.dataset import PuzzleDataset
from nbkit.puzzles.sources import JsonSource, Sources, open_sources
from nbkit.puzzles.tasks import ANY_SIZE, Tasks, fields_of, merge, parse_grid
from nbkit.text import read_json

ATTEMPTS = ("attempt_1", "attempt_2")
_SHAPE = 'Write {"task": [{"attempt_1": grid, "attempt_2": grid}, ...]}, with an object for each test.'

Submission = StrPath | Mapping[str, Any]
Attempts = dict[tuple[str, int], list[np.ndarray | None]]  # by task and test


class Score(NamedTuple):
    """The three totals in use, each from 0 to 1. An output is right if either attempt equals it."""

    per_task: float  # the mean of each task's share of right outputs, as ARC Prize's scorer and TRM count
    per_output: float  # right outputs over all outputs, as Kaggle words it
    solved: float  # the share of tasks with every output right, as HRM and arckit count


def score(submission: Submission, tasks: PuzzleDataset | Sources) -> Score:
    """Score a Kaggle submission, or its file. Whatever it leaves out counts as wrong."""
    tested = evaluated(tasks)
    return totals(outcomes(read_attempts(submission, tested), tested))


def evaluated(puzzles: PuzzleDataset | Sources) -> Tasks:
    """The tasks that have tests in the test split."""
    if isinstance(puzzles, PuzzleDataset):
        sources = puzzles._store.sources
    else:
        sources = open_sources(puzzles, side=ANY_SIZE)
    parts = [each.tested if isinstance(each, JsonSource) else tasks_of(each) for each in sources]
    if tested := merge(item for part in parts for item in part.items() if item[1].test):
        return tested
    raise DataError("None of these tasks has a test pair. Give the evaluation tasks.")


def read_attempts(submission: Submission, tasks: Tasks) -> Attempts:
    """Both attempts at every test of `tasks`, with None for one that is missing or is not a grid."""
    where = "the submission" if isinstance(submission, Mapping) else str(submission)
    entries = submission if isinstance(submission, Mapping) else read_json(submission)
    if not isinstance(entries, Mapping):
        raise DataError(f"{where}: this is not a submission. {_SHAPE}")
    attempts: Attempts = {}
    surplus, absent, broken = [name for name in entries if name not in tasks], [], []
    for name, task in tasks.items():
        tests = entries.get(name) or []
        if not isinstance(tests, list | tuple) or not all(isinstance(test, Mapping | None) for test in tests):
            raise DataError(f"{where}, task {name}: this is not a list of attempts. {_SHAPE}")
        surplus += [f"{name} test {index}" for index in range(len(task.test), len(tests))]
        absent += [f"{name} test {index}" for index in range(len(tests), len(task.test))]
        for index in range(len(task.test)):
            place = f"task {name}, test {index}"
            test = fields_of(tests[index], f"{where}, {place}") if index < len(tests) else {}
            if test and not any(key in test for key in ATTEMPTS):
                raise DataError(f"{where}, {place}: the keys are {some(test)}. {_SHAPE}")
            attempts[name, index] = [None, None]
            for slot, key in enumerate(ATTEMPTS):
                try:
                    if test.get(key) is not None:
                        attempts[name, index][slot] = parse_grid(test[key], f"{place}, {key}", ANY_SIZE)
                except DataError as error:
                    broken.append(error)
    if surplus:
        warn(f"{where}: {len(surplus):,} entries match no test here, and are not scored: {some(surplus)}.")
    if absent:
        warn(
            f"{where}: {len(absent):,} of {len(attempts):,} tests are missing, so are wrong: {some(absent)}."
        )
    if broken:
        warn(f"{where}: {len(broken):,} attempts are not grids, and count as wrong. The first is {broken[0]}")
    return attempts


def outcomes(attempts: Attempts, tasks: Tasks) -> pd.DataFrame:
    """A row a test. `wrong_cells` is of the nearer attempt: inf with no right shape, NaN with no answer."""
    rows = []
    for (name, index), grids in attempts.items():
        answer = tasks[name].test[index].output
        wrong = np.nan if answer is None else min(wrong_cells(grid, answer) for grid in grids)
        rows.append((name, index, wrong == 0, wrong))
    return pd.DataFrame(rows, columns=["task", "test", "right", "wrong_cells"])


def wrong_cells(grid: np.ndarray | None, answer: np.ndarray) -> float:
    return np.inf if grid is None or grid.shape != answer.shape else float(np.count_nonzero(grid != answer))


def totals(tests: pd.DataFrame) -> Score:
    if unknown := list(tests.task[tests.wrong_cells.isna()].unique()):
        raise DataError(
            f"{len(unknown):,} task(s) have no test outputs to score against: {some(unknown)}. "
            "Put the solutions file beside the challenges."
        )
    shares = tests.groupby("task").right.mean()
    return Score(float(shares.mean()), float(tests.right.mean()), float((shares == 1).mean()))


def as_submission(attempts: Attempts) -> dict[str, list[dict[str, list[list[int]]]]]:
    """Kaggle wants both attempts at every test, so one stands in for the other, or else a black cell."""
    submission: dict[str, list[dict[str, list[list[int]]]]] = {}
    blank = []
    for (name, index), grids in attempts.items():
        made = [grid.tolist() for grid in grids if grid is not None]
        blank += [] if made else [f"{name} test {index}"]
        made = made or [[[0]]]
        submission.setdefault(name, []).append(dict(zip(ATTEMPTS, (made[0], made[-1]), strict=True)))
    if blank:
        warn(f"{len(blank):,} test(s) have no prediction, and get one black cell: {some(blank)}.")
    return submission


def write_submission(attempts: Attempts, path: StrPath) -> None:
    write_text(path, json.dumps(as_submission(attempts), separators=(",", ":")) + "\n")
