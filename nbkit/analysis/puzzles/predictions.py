"""From a model's outputs or a submission to two attempts at each test, and from those to a score.

Outputs are cropped, their variants undone, and equal grids counted. A submission is Kaggle's one file, or
ARC Prize's folder with a file a task.
"""

import json
import math
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.files import StrPath, matching, walk, write_text
from nbkit.core.progress import Progress
from nbkit.formats.text import open_text, read_json
from nbkit.puzzles.grids import BLACK, VOCABULARY, Variant, box_of, decode, from_channels, square
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.puzzles.split import JsonTasks, PuzzlePaths, held_out_tasks, open_collections
from nbkit.puzzles.tasks import ANY_SIZE, Tasks, fields_of, merge, parse_grid, without_stand_ins

Predictions = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Callable[[Any], Any]
Submission = StrPath | Mapping[str, Any]
Test = tuple[str, int]  # a task, and which of its tests

_ATTEMPTS = ("attempt_1", "attempt_2")
_ATTEMPT_KEY = re.compile(r'"\s*attempt_[12]\s*"\s*:', re.IGNORECASE)
_SHAPE = 'Write {"task": [{"attempt_1": grid, "attempt_2": grid}, ...]}, with an object for each test.'
# Our names, then those that TRM, HRM and a PuzzleBatch have for the same things.
_KEYS = {
    "inputs": ("inputs", "test_in"),
    "predictions": ("predictions", "preds", "logits"),
    "puzzle_id": ("puzzle_id", "puzzle_identifiers", "task_id"),
}
_ROWS_AT_ONCE = 1024  # a file's logits may not fit in memory as floats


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


@dataclass(repr=False)
class Votes(Run):
    """What `vote` returns. Its `attempts` are the two leaders at each test.

    Attributes:
        tasks: The tasks that were voted on, by id.
        ranked: `ranked[task, test]` lists each distinct prediction as (grid, votes), most votes first.
        as_written: Each test's prediction for the task as written, which is the answer with no voting.
        unasked: The tests for which there was no prediction.
        shortfall: In words, how many of the loader's rows had no prediction. It is empty if none.
    """

    tasks: Tasks
    ranked: dict[Test, list[tuple[np.ndarray, int]]]
    as_written: dict[Test, np.ndarray] = field(default_factory=dict)
    unasked: Sequence[Test] = ()
    shortfall: str = ""

    def __post_init__(self) -> None:
        self.attempts = {
            test: [*(grid for grid, _ in each), None, None][:2] for test, each in self.ranked.items()
        }

    def table(self) -> pd.DataFrame:
        """A row a test: all its votes, the leader's, and the true answer's votes and rank, if it got any."""
        rows = []
        for (name, index), ranked in self.ranked.items():
            answer = np.asarray(self.tasks[name].test[index].output)
            counts = [count for _, count in ranked]
            right = ((n, rank) for rank, (grid, n) in enumerate(ranked, 1) if np.array_equal(grid, answer))
            rows.append((name, index, sum(counts), max(counts, default=0), *next(right, (0, np.nan))))
        columns = ["task", "test", "votes", "top_votes", "answer_votes", "answer_rank"]
        return pd.DataFrame(rows, columns=columns)


def score(submission: Submission | Votes, tasks: PuzzleDataset | PuzzlePaths) -> Score:
    """Score a submission. A test that it leaves out counts as wrong, and the result says so.

        score("submission.json", "arc").per_task

    Args:
        submission: `{task: [{"attempt_1": grid, "attempt_2": grid}, ...]}`, the path of its JSON, ARC
            Prize's folder with a file a task, or what `vote` returns.
        tasks: What holds the answers: ARC JSON or arrays, what `load_tasks` returns, or a `PuzzleDataset`.
            Where some tasks are held out, only those are scored.
    """
    tested = evaluated(tasks)
    if not isinstance(submission, Votes):
        return read_submission(submission, tested).score(tested)
    if unasked := [f"{name} test {index}" for name, index in submission.unasked if name in tested]:
        raise DataError(
            f"There was no prediction for {counted(len(unasked), 'test')}: {some(unasked)}. Vote on "
            "those of every rank and batch. To count these as wrong, score votes.submission()."
        )
    return submission.score(tested)


def vote(predictions: Predictions, puzzles: PuzzleDataset | PuzzlePaths) -> Votes:
    """Undo the variant of each of a model's predictions, and count how often each answer was given.

        tests = PuzzleDataset("arc", "test", augment=1000, output_mode="sequence")
        vote(lambda batch: model(batch["inputs"], batch["puzzle_id"]), tests).save("submission.json")

    A tie goes to the higher mean of the sigmoid of `q_halt_logits`, as in TRM, or else to the first seen.

    Args:
        predictions: A batch, or any number of them: mappings with `inputs` (or `test_in`), `predictions`
            (or `preds`, `logits`), `puzzle_id` (or `puzzle_identifiers`, `task_id`) and, if the model has
            them, `q_halt_logits`. Or the path or glob of files that hold them, from `torch.save` or
            `np.savez`; only tensors and arrays are loaded. Or a function from each batch of `puzzles` to
            its grids, or to a dict with them.
            Grids are tokens [B, cells], logits [B, cells, 12] or [B, 12, cells], or one-hot grids or their
            logits [B, 11, H, W]. [B, H, W] and [B, 12, H, W] count tokens or channels, as the inputs do.
        puzzles: The `PuzzleDataset` that the model was fed from, or the path whose test split that was.
    """
    if not isinstance(puzzles, PuzzleDataset):
        puzzles = PuzzleDataset(puzzles, "test", output_mode="sequence")
    tasks, sampler = evaluated(puzzles), puzzles.sampler
    tests = [(name, index) for name, task in tasks.items() for index in range(len(task.test))]
    # By a grid's shape and cells: its votes, and the sum of their confidences.
    tallies: dict[Test, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(lambda: [0, 0.0]))
    as_written, seen, unmatched, unbounded = {}, 0, 0, 0
    for variant, question, grid, confidence in _answers(predictions, puzzles):
        pairs = tasks[variant.task].test if variant.task in tasks else []
        asked = [(variant.task, at) for at, pair in enumerate(pairs) if np.array_equal(pair.input, question)]
        seen += 1
        unmatched += not asked
        unbounded += question.size < grid.size == sampler.split.length
        for test in asked:
            tally = tallies[test][grid.shape, grid.tobytes()]
            tally[0] += 1
            tally[1] += confidence
            if grid.size and variant == Variant(variant.task):
                as_written[test] = grid
    if unmatched == seen:
        raise DataError(
            f"There are no predictions for a test of these `puzzles`, among {seen:,}. Give those that the "
            "model was fed from. A generator can be voted on only once."
        )
    wanted = sum(sampler.lengths) if sampler.evaluating else 0
    shortfall = f"There are only {seen:,} of the {wanted:,} predictions" if seen < wanted else ""
    if shortfall and sampler.ranks > 1:
        raise DataError(
            f"{shortfall} that {sampler.ranks} ranks make. "
            "Gather them all, or save a file a rank and give a glob."
        )
    if shortfall:
        warn(f"{shortfall} that the tests and their variants call for.")
    if unmatched:
        warn(f"{unmatched:,} of {seen:,} predictions answer no test of their task, and do not vote.")
    if unbounded > seen / 2:
        warn(
            f"{unbounded:,} of {seen:,} predictions fill the whole canvas. A grid ends where the model "
            "predicts padding or an edge marker, so put the cells around the target in the loss too."
        )
    unasked, ranked = [test for test in tests if test not in tallies], {}
    for test in tests:
        best_first = sorted(tallies[test].items(), key=lambda item: item[1], reverse=True)
        # A prediction with no colour at its corner is no grid.
        ranked[test] = [
            (np.ndarray(shape, np.uint8, cells), n) for (shape, cells), (n, _) in best_first if cells
        ]
    return Votes(tasks, ranked, as_written, unasked, shortfall)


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


# A model's outputs.


def _answers(predictions: Predictions, puzzles: PuzzleDataset) -> Iterator[tuple[Any, ...]]:
    """Each row's variant, its input and its prediction with that undone, and the model's confidence."""
    if isinstance(predictions, str | os.PathLike):
        for path in matching(predictions) or [Path(predictions)]:
            try:
                yield from _answers(_load(path), puzzles)
            except DataError as error:
                raise DataError(error.problem, place=error.place or path) from None
        return
    split, batches = (
        puzzles.sampler.split,
        _predict(predictions, puzzles) if callable(predictions) else predictions,
    )
    with Progress("voting", " predictions") as bar:
        for inputs, outputs, ids, confidences in _read_batches(batches, split.length):
            rows = np.flatnonzero(ids)  # padding has the blank id
            for row, variant in zip(rows, split.variants(ids[rows]), strict=True):
                top, left, _, _ = box_of(inputs[row] >= BLACK)
                grids = (variant.undo(decode(canvas, top, left)) for canvas in (inputs[row], outputs[row]))
                yield variant, *grids, confidences[row]
            bar.update(len(rows))


@torch.no_grad()
def _predict(model: Callable[[Any], Any], puzzles: PuzzleDataset) -> Iterator[dict[str, Any]]:
    """The model is spared the rows of padding."""
    for batch in puzzles:
        fields = batch if isinstance(batch, dict) else batch._asdict()
        is_real = _field(fields, _KEYS["puzzle_id"]) != 0
        fields = {key: tensor[is_real] for key, tensor in fields.items()}
        if is_real.any():
            output = model(fields if isinstance(batch, dict) else type(batch)(**fields))
            yield fields | (dict(output) if isinstance(output, Mapping) else {"predictions": output})


def _load(path: Path) -> Any:
    """Tensors and arrays only: a pickle of anything else could run code."""
    if not path.exists():
        raise DataError("no file matches this. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:  # which torch.save and np.savez both write
            is_npz = all(name.endswith(".npy") for name in archive.namelist())
        if is_npz:
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return saved if isinstance(saved, list | tuple) else [saved]
    except Exception:  # a damaged archive fails in many ways
        raise DataError(
            "this is damaged, or holds more than numbers and so could run code. Give a file that has a dict "
            "of tensors from torch.save, or arrays from np.savez."
        ) from None


def _read_batches(batches: Any, length: int) -> Iterator[tuple[np.ndarray, ...]]:
    is_several = isinstance(batches, Iterable) and not isinstance(batches, Mapping)
    for batch in batches if is_several else [batches]:
        inputs, outputs, ids = (_field(batch, keys) for keys in _KEYS.values())
        ids = _numpy(ids).ravel()
        halts = _numpy(batch["q_halt_logits"]).ravel() if "q_halt_logits" in batch else np.zeros(ids.size)
        rows = {inputs.shape[:1], outputs.shape[:1], ids.shape, halts.shape}
        if len(rows) > 1 or ids.dtype.kind not in "iu":
            raise DataError(
                "A batch of predictions needs one whole-number id, input and prediction for each row. "
                f"This one has {ids.size:,} ids of type {ids.dtype}, inputs of shape {tuple(inputs.shape)} "
                f"and predictions of shape {tuple(outputs.shape)}."
            )
        confidences = np.tanh(halts / 2.0)  # ranks as the sigmoid does, and cannot overflow
        one_hot = inputs.ndim == 4
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            asked, answered = (_canvases(_numpy(grids[part]), length, one_hot) for grids in (inputs, outputs))
            yield asked, answered, ids[part].astype(np.int64), confidences[part]


def _field(batch: object, keys: tuple[str, ...]) -> torch.Tensor | np.ndarray:
    """What a batch holds under the first of `keys` that it has."""
    if isinstance(batch, Mapping):
        for key in keys:
            if key in batch:
                return batch[key] if isinstance(batch[key], torch.Tensor) else np.asarray(batch[key])
    has = f"has {some(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
    raise DataError(
        f"Predictions must be a mapping with {some(_KEYS)}. This one {has}. "
        "If it is a checkpoint, give what the model predicted instead."
    )


def _numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()  # NumPy has no bfloat16
    return np.asarray(value)


def _canvases(grids: np.ndarray, length: int, one_hot: bool) -> np.ndarray:
    """A shape that could count tokens or channels counts what the inputs do: channels if `one_hot`."""
    shape, canvas = grids.shape[1:], (math.isqrt(length),) * 2
    if shape == (length,):
        return square(grids)
    if shape == (length, VOCABULARY):
        return square(grids.argmax(axis=2))
    if shape == (VOCABULARY, length):
        return square(grids.argmax(axis=1))
    if shape == canvas:
        return from_channels(grids) if one_hot else grids
    if shape[1:] == canvas:
        classes = grids.argmax(axis=1)
        return classes if shape[0] == VOCABULARY and not one_hot else from_channels(classes)
    raise DataError(
        f"Grids of shape {grids.shape} cannot be read. Give tokens [B, {length}], logits "
        f"[B, {length}, {VOCABULARY}], or one-hot grids or their logits [B, 11, H, W]."
    )


# Submissions.


def is_submission(run: object) -> bool:
    """As against predictions to vote on. A file is told by content, since TRM's end in the rank's number."""
    if isinstance(run, str | os.PathLike):
        return not any(map(zipfile.is_zipfile, matching(run)))
    return isinstance(run, Mapping) and not any(key in run for key in _KEYS["inputs"])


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
