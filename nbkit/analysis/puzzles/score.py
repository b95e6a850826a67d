"""Scoring submissions."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.puzzles.answers import evaluated
from nbkit.analysis.puzzles.submissions import Attempts, Submission, read_attempts
from nbkit.analysis.puzzles.votes import Votes
from nbkit.core.errors import DataError, counted, some
from nbkit.puzzles.collection import PuzzlePaths
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.puzzles.tasks import Tasks


class Score(NamedTuple):
    """The three totals in use, each from 0 to 1. An output is right if either attempt equals it."""

    per_task: float  # the mean of each task's share of right outputs, as ARC Prize's scorer and TRM count
    per_output: float  # right outputs over all outputs, as Kaggle words it
    solved: float  # the share of tasks with every output right, as HRM and arckit count


def score(submission: Submission | Votes, tasks: PuzzleDataset | PuzzlePaths) -> Score:
    """Score a submission. Whatever it leaves out counts as wrong.

    Args:
        submission: `{task: [{"attempt_1": grid, "attempt_2": grid}, ...]}`, the path of its JSON, ARC
            Prize's folder with a file a task, or what `vote` returns.
        tasks: What holds the answers: ARC JSON or arrays, what `load_tasks` returns, or a `PuzzleDataset`.

    Returns:
        Three totals from 0 to 1: `per_task` (the mean of each task's share of right outputs),
        `per_output` (right outputs over all outputs) and `solved` (tasks with every output right).
    """
    tested = evaluated(tasks)
    if isinstance(submission, Votes):
        submission = submission.submission()
    return totals(outcomes(read_attempts(submission, tested), tested))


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
    unknown = list(tests.task[tests.wrong_cells.isna()].unique())
    if unknown:
        raise DataError(
            f"{counted(len(unknown), 'task has', 'tasks have')} no test outputs to score against: "
            f"{some(unknown)}. Put the solutions file beside the challenges, and build any arrays again."
        )
    shares = tests.groupby("task").right.mean()
    return Score(float(shares.mean()), float(tests.right.mean()), float((shares == 1).mean()))
