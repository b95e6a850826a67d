"""Reading a submission, as Kaggle's one file or ARC Prize's folder with a file a task, and scoring it."""

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.puzzles.votes import ATTEMPTS, KEYS, Attempts, Votes, evaluated
from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.files import StrPath, matching, walk
from nbkit.formats.text import open_text, read_json
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.puzzles.split import PuzzlePaths
from nbkit.puzzles.tasks import ANY_SIZE, Tasks, fields_of, parse_grid

Submission = StrPath | Mapping[str, Any]

_SHAPE = 'Write {"task": [{"attempt_1": grid, "attempt_2": grid}, ...]}, with an object for each test.'
_ATTEMPT_KEY = re.compile(r'"\s*attempt_[12]\s*"\s*:', re.IGNORECASE)


class _Totals(NamedTuple):
    per_task: float
    per_output: float
    solved: float


class Score(_Totals):
    """The three totals in use, each from 0 to 1. A test is right if either attempt equals its answer.

    Attributes:
        per_task: The mean of each task's share of right tests: Kaggle's leaderboard, ARC Prize and TRM.
        per_output: Right tests over all tests.
        solved: The share of tasks with every test right: HRM and arckit.
        incomplete: In words, what the predictions lacked. It is empty if nothing, and else is printed too.
    """

    incomplete = ""

    def __repr__(self) -> str:
        return super().__repr__() + (f" {self.incomplete}" if self.incomplete else "")


def score(submission: Submission | Votes, tasks: PuzzleDataset | PuzzlePaths) -> Score:
    """Score a submission. A test that it leaves out counts as wrong, and the result says so.

        score("submission.json", "arc").per_task

    Args:
        submission: `{task: [{"attempt_1": grid, "attempt_2": grid}, ...]}`, the path of its JSON, ARC
            Prize's folder with a file a task, or what `vote` returns.
        tasks: What holds the answers: ARC JSON or arrays, what `load_tasks` returns, or a `PuzzleDataset`.
            Where some tasks are held out, only those are scored.
    """
    tested, shortfall = evaluated(tasks), ""
    if isinstance(submission, Votes):
        if unasked := [f"{name} test {index}" for name, index in submission.unasked if name in tested]:
            raise DataError(
                f"There was no prediction for {counted(len(unasked), 'test')}: {some(unasked)}. Vote on "
                "those of every rank and batch. To count these as wrong, score votes.submission()."
            )
        shortfall, submission = submission.shortfall, submission.submission()
    return totals(outcomes(read_attempts(submission, tested), tested), shortfall)


def outcomes(attempts: Attempts, tasks: Tasks) -> pd.DataFrame:
    """A row a test. `wrong_cells` is of the nearer attempt: inf with no right shape, NaN with no answer."""
    rows = []
    for (name, index), grids in attempts.items():
        answer = tasks[name].test[index].output
        wrong = np.nan if answer is None else min(wrong_cells(grid, answer) for grid in grids)
        rows.append((name, index, wrong == 0, wrong, any(grid is not None for grid in grids)))
    return pd.DataFrame(rows, columns=["task", "test", "right", "wrong_cells", "attempted"])


def wrong_cells(grid: np.ndarray | None, answer: np.ndarray) -> float:
    return np.inf if grid is None or grid.shape != answer.shape else float(np.count_nonzero(grid != answer))


def totals(tests: pd.DataFrame, shortfall: str = "") -> Score:
    unknown = list(tests.task[tests.wrong_cells.isna()].unique())
    if unknown:
        raise DataError(
            f"{counted(len(unknown), 'task has', 'tasks have')} no test outputs to score against: "
            f"{some(unknown)}. Put the solutions file beside the challenges, and build any arrays again."
        )
    shares = tests.groupby("task").right.mean()
    result = Score(float(shares.mean()), float(tests.right.mean()), float((shares == 1).mean()))
    missing = np.count_nonzero(~tests.attempted)
    absent = f"{missing:,} of {len(tests):,} tests are missing, and count as wrong" if missing else ""
    result.incomplete = " ".join(f"{text}." for text in (shortfall, absent) if text)
    return result


def is_submission(run: object) -> bool:
    """As against predictions to vote on. A file is told by content, since TRM's end in the rank's number."""
    if isinstance(run, str | os.PathLike):
        return not any(map(zipfile.is_zipfile, matching(run)))
    return isinstance(run, Mapping) and not any(key in run for key in KEYS["inputs"])


def start_of(file: Path) -> str:
    """Enough of a file to tell what it is."""
    with open_text(file) as text:
        return text.read(1 << 16)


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
        for index in wanted:
            test, place = given.get(index, {}), f"task {name}, test {index}"
            if test and not any(key in test for key in ATTEMPTS):
                raise DataError(f"the keys are {some(test)}. {_SHAPE}", place=f"{where}, {place}")
            grids = [_grid(test.get(key), f"{place}, {key}", broken) for key in ATTEMPTS]
            # One black cell, twice, is what a writer puts for a test that it has no prediction for.
            is_blank = all(grid is not None and grid.tolist() == [[0]] for grid in grids)
            if not test or (is_blank and tasks and np.asarray(tasks[name].test[index].output).size > 1):
                absent.append(f"{name} test {index}")
                grids = [None, None]
            attempts[name, index] = grids
    if surplus:
        warn(f"{where}: no test here matches {counted(len(surplus), 'entry', 'entries')}: {some(surplus)}.")
    if absent:
        warn(f"{where}: {len(absent):,} of {len(attempts):,} tests are missing: {some(absent)}.")
    if broken:
        not_grids = counted(len(broken), "attempt is not a grid", "attempts are not grids")
        warn(f"{where}: {not_grids}, and will count as wrong. The first is {broken[0]}")
    return attempts


def _read_entries(path: StrPath) -> dict[str, Any]:
    """What is written for each task. A file that is a list is one task's, and bears its id."""
    entries: dict[str, Any] = {}
    origins: dict[str, Path] = {}
    for match in matching(path) or [Path(path)]:  # reading it will say what is wrong
        for file in _answers_in(match) if match.is_dir() else [match]:
            written = read_json(file)
            if isinstance(written, list) and (not written or any(map(_has_attempts, written))):
                written = {file.stem: written}
            if not isinstance(written, dict):
                raise DataError(f"this is not a submission. {_SHAPE}", place=file)
            for name in written.keys() & origins.keys():
                raise DataError(f"this holds two runs, {origins[name]} and {file}. Give one.", place=path)
            entries |= written
            origins |= dict.fromkeys(written, file)
    return entries


def _answers_in(folder: Path) -> list[Path]:
    """Scores, settings and checkpoints may lie among them."""
    files = list(walk(folder))
    answers = [
        file for file in files if file.suffix.lower() == ".json" and _ATTEMPT_KEY.search(start_of(file))
    ]
    if answers:
        return answers
    saved = [file.name for file in files if zipfile.is_zipfile(file)]
    remedy = (
        f"It has {some(saved)}. If any of them holds predictions, give that file, or a glob for a file a "
        "rank. A checkpoint holds only weights, so run the model to get its predictions."
    )
    raise DataError(f"there is no submission in this folder. {remedy if saved else _SHAPE}", place=folder)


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
