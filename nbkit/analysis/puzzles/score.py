"""Two attempts at each test, and their score. They are stored as Kaggle's one file, or ARC Prize's folder."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.files import StrPath, matching, walk, write_text
from nbkit.formats.text import open_text, read_json
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.puzzles.split import JsonTasks, PuzzlePaths, held_out_tasks, open_collections
from nbkit.puzzles.tasks import ANY_SIZE, Tasks, fields_of, merge, parse_grid, without_stand_ins

Submission = StrPath | Mapping[str, Any]
Test = tuple[str, int]  # a task, and which of its tests

_ATTEMPTS = ("attempt_1", "attempt_2")
_ATTEMPT_KEY = re.compile(r'"\s*attempt_[12]\s*"\s*:', re.IGNORECASE)
_SHAPE = 'Write {"task": [{"attempt_1": grid, "attempt_2": grid}, ...]}, with an object for each test.'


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


class Run:
    """Two attempts at each test, of which one that was not made is None."""

    shortfall = ""
    unasked: Sequence[Test] = ()

    def __init__(self, attempts: dict[Test, list[np.ndarray | None]]) -> None:
        self.attempts = attempts

    def submission(self) -> dict[str, list[dict[str, list[list[int]]]]]:
        """Kaggle's format wants both attempts, so one stands in for the other, or else a black cell."""
        submission, blank = defaultdict(list), []
        for (name, index), grids in self.attempts.items():
            made = [grid.tolist() for grid in grids if grid is not None]
            blank += [] if made else [f"{name} test {index}"]
            submission[name].append(dict(zip(_ATTEMPTS, (made or [[[0]]]) * 2, strict=False)))
        if blank:
            warn(f"{counted(len(blank), 'test')} with no prediction will get one black cell: {some(blank)}.")
        return dict(submission)

    def save(self, path: StrPath) -> None:
        """Write the submission as JSON to `path`, whole or not at all."""
        write_text(path, json.dumps(self.submission(), separators=(",", ":")) + "\n")

    def outcomes(self, tasks: Tasks) -> pd.DataFrame:
        """A row for each test of `tasks`. `wrong_cells` is inf with no right shape, NaN with no answer."""
        rows = []
        for name, task in tasks.items():
            for index, (_, answer) in enumerate(task.test):
                made = [grid for grid in self.attempts.get((name, index), ()) if grid is not None]
                misses = [np.nan] if answer is None else [wrong_cells(grid, answer) for grid in made]
                wrong = min(misses, default=np.inf)
                rows.append((name, index, wrong == 0, wrong, made[misses.index(wrong)] if made else None))
        return pd.DataFrame(rows, columns=["task", "test", "right", "wrong_cells", "nearest"])

    def score(self, tasks: Tasks) -> Score:
        """On `tasks`. A test with no attempt counts as wrong."""
        tests = self.outcomes(tasks)
        if unknown := list(tests.task[tests.wrong_cells.isna()].unique()):
            raise DataError(
                f"{counted(len(unknown), 'task has', 'tasks have')} no test outputs to score against: "
                f"{some(unknown)}. Put the solutions file beside the challenges, and build any arrays again."
            )
        shares, missing = tests.groupby("task").right.mean(), tests.nearest.isna().sum()
        result = Score(float(shares.mean()), float(tests.right.mean()), float((shares == 1).mean()))
        absent = f"{missing:,} of {len(tests):,} tests are missing, and count as wrong" if missing else ""
        result.incomplete = " ".join(f"{text}." for text in (self.shortfall, absent) if text)
        return result


def score(submission: Submission | Run, tasks: PuzzleDataset | PuzzlePaths) -> Score:
    """Score a submission. A test that it leaves out counts as wrong, and the result says so.

        score("submission.json", "arc").per_task

    Args:
        submission: `{task: [{"attempt_1": grid, "attempt_2": grid}, ...]}`, the path of its JSON, ARC
            Prize's folder with a file a task, or what `vote` returns.
        tasks: What holds the answers: ARC JSON or arrays, what `load_tasks` returns, or a `PuzzleDataset`.
            Where some tasks are held out, only those are scored.
    """
    tested = evaluated(tasks)
    if not isinstance(submission, Run):
        return read_submission(submission, tested).score(tested)
    if unasked := [f"{name} test {index}" for name, index in submission.unasked if name in tested]:
        raise DataError(
            f"There was no prediction for {counted(len(unasked), 'test')}: {some(unasked)}. Vote on "
            "those of every rank and batch. To count these as wrong, score votes.submission()."
        )
    return submission.score(tested)


def evaluated(puzzles: PuzzleDataset | PuzzlePaths, held_out: PuzzlePaths = ()) -> Tasks:
    """The tasks that have tests in the test split."""
    if isinstance(puzzles, PuzzleDataset):
        collections, demos = puzzles.sampler.split.collections, puzzles.sampler.split.demos
    else:
        collections, demos = open_collections(puzzles, held_out, side=ANY_SIZE), "auto"
    for each in collections:
        if each.kind != "arc":
            problem = f"this holds {each.kind} puzzles. Only ARC tasks are voted on and scored"
            raise DataError(f"{problem}, so give ARC JSON or arrays as `puzzles`.", place=each.where)
    parts = [
        each.tested if isinstance(each, JsonTasks) else held_out_tasks(each, demos) for each in collections
    ]
    tasks = merge(item for part in parts for item in part.items())
    if tested := {name: without_stand_ins(task) for name, task in tasks.items() if task.test}:
        return tested
    raise DataError("None of these `puzzles` has a test pair. Give the evaluation tasks.")


def wrong_cells(grid: np.ndarray, answer: np.ndarray) -> float:
    return np.inf if grid.shape != answer.shape else float(np.count_nonzero(grid != answer))


def start_of(file: Path) -> str:
    """Enough of a file to tell what it is."""
    with open_text(file) as text:
        return text.read(1 << 16)


def read_submission(submission: Submission, tasks: Tasks | None = None) -> Run:
    """Its attempts at every test of `tasks`, or without those, at the tests that it has."""
    where = "the submission" if isinstance(submission, Mapping) else str(submission)
    entries = submission if isinstance(submission, Mapping) else _read_entries(submission)
    names = entries if tasks is None else tasks
    attempts, absent, surplus = {}, [], [name for name in entries if name not in names]
    broken: list[DataError] = []
    for name in names:
        given = _tests_of(entries.get(name) or [], f"{where}, task {name}")
        wanted = sorted(given) if tasks is None else range(len(tasks[name].test))
        surplus += [f"{name} test {index}" for index in given if index not in wanted]
        for index in wanted:
            test, place = given.get(index, {}), f"task {name}, test {index}"
            if test and not _has_attempts(test):
                raise DataError(f"the keys are {some(test)}. {_SHAPE}", place=f"{where}, {place}")
            grids = [_grid(test.get(key), f"{place}, {key}", broken) for key in _ATTEMPTS]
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
    return Run(attempts)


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
    files = (file for file in walk(folder) if file.suffix.lower() == ".json")
    if answers := [file for file in files if _ATTEMPT_KEY.search(start_of(file))]:
        return answers
    raise DataError(
        "there is no submission in this folder. For saved predictions, give their file, or a glob for a file "
        "a rank. A checkpoint holds only weights, so run the model to get its predictions.",
        place=folder,
    )


def _has_attempts(test: Any) -> bool:
    return any(key in fields_of(test) for key in _ATTEMPTS)


def _tests_of(written: Any, where: str) -> dict[int, dict[str, Any]]:
    """A task's entries by test. ARC Prize leaves out a test that failed, and numbers the others."""
    if not isinstance(written, list | tuple) or not all(isinstance(test, Mapping | None) for test in written):
        raise DataError(f"this is not a list of attempts. {_SHAPE}", place=where)
    tests = {index: fields_of(test, f"{where}, test {index}") for index, test in enumerate(written)}
    numbered = {_stated_index(test, index): test for index, test in tests.items()}
    return numbered if len(numbered) == len(tests) else tests


def _stated_index(test: dict[str, Any], default: int) -> int:
    for key in _ATTEMPTS:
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
