"""From a model's outputs on variants to answers: crop each, undo its variant, and count the votes."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbkit.errors import DataError, some, warn
from nbkit.files import StrPath
from nbkit.progress import Progress
from nbkit.puzzles.catalog import from_one_hot
from nbkit.puzzles.dataset import PuzzleDataset
from nbkit.puzzles.grids import BLACK, VOCABULARY, box_of, decode, square
from nbkit.puzzles.score import Attempts, as_submission, evaluated, write_submission
from nbkit.puzzles.sources import Sources
from nbkit.puzzles.tasks import Tasks

Predictions = Mapping[str, Any] | Iterable[Mapping[str, Any]]

# Our names, then those under which TRM and HRM save the same things.
_KEYS = {
    "inputs": ("inputs",),
    "predictions": ("predictions", "preds", "logits"),
    "puzzle_id": ("puzzle_id", "puzzle_identifiers"),
}


@dataclass(frozen=True, repr=False)
class Votes:
    """`ranked[task, test]` lists each distinct prediction as (grid, votes), most votes first."""

    tasks: Tasks
    ranked: dict[tuple[str, int], list[tuple[np.ndarray, int]]]

    def table(self) -> pd.DataFrame:
        """A row a test: all its votes, the leader's, and the true answer's votes and rank, if it got any."""
        rows = []
        for (name, index), ranked in self.ranked.items():
            answer, counts = self.tasks[name].test[index].output, [count for _, count in ranked]
            hits = (
                at
                for at, (grid, _) in enumerate(ranked)
                if answer is not None and np.array_equal(grid, answer)
            )
            at = next(hits, None)
            found = (0, np.nan) if at is None else (counts[at], at + 1)
            rows.append((name, index, sum(counts), max(counts, default=0), *found))
        return pd.DataFrame(
            rows, columns=["task", "test", "votes", "top_votes", "answer_votes", "answer_rank"]
        )

    def submission(self) -> dict[str, list[dict[str, list[list[int]]]]]:
        """The two leaders of each test, in Kaggle's format."""
        return as_submission(leaders(self))

    def save(self, path: StrPath) -> None:
        write_submission(leaders(self), path)


def leaders(votes: Votes) -> Attempts:
    return {test: [*(grid for grid, _ in ranked), None, None][:2] for test, ranked in votes.ranked.items()}


def is_submission(run: object) -> bool:
    """As against predictions to vote on."""
    return isinstance(run, str | os.PathLike) or (isinstance(run, Mapping) and "inputs" not in run)


def vote(predictions: Predictions, puzzles: PuzzleDataset | Sources) -> Votes:
    """Count a model's predictions for the test split of `puzzles`, the loader or arrays that it was fed from.

    `predictions` is a batch, or any number of them, with `inputs`, `predictions` and `puzzle_id`. Grids are
    tokens [B, cells], logits over tokens [B, cells, 12], or one-hot grids or their logits [B, 11, H, W].
    A tie goes to the higher mean of the sigmoid of `q_halt_logits`, as in TRM, or else to the first seen.
    """
    if not isinstance(puzzles, PuzzleDataset):
        puzzles = PuzzleDataset(puzzles, "test", test_set_mode=True, output_mode="sequence")
    store, tasks = puzzles._store, evaluated(puzzles)
    # For each test and each distinct grid: its votes, and the sum of their confidence.
    tallies: dict[tuple[str, int], dict[tuple[int, bytes], list[float]]] = {
        (name, index): defaultdict(lambda: [0, 0.0])
        for name, task in tasks.items()
        for index in range(len(task.test))
    }
    seen = strays = empty = 0
    with Progress("voting", " predictions") as bar:
        for batch in [predictions] if isinstance(predictions, Mapping) else predictions:
            inputs, outputs, ids, confidences = _read_batch(batch, store.length)
            rows = np.flatnonzero(ids)  # TRM pads a batch with the blank id
            for row, variant in zip(rows, store.variants(ids[rows]), strict=True):
                box = box_of(inputs[row] >= BLACK)
                question = variant.undo(decode(inputs[row], box.top, box.left))
                grid = variant.undo(decode(outputs[row], box.top, box.left))
                tests = tasks[variant.task].test if variant.task in tasks else []
                asked = [index for index, pair in enumerate(tests) if np.array_equal(pair.input, question)]
                seen, strays, empty = seen + 1, strays + (not asked), empty + (not grid.size)
                for index in asked if grid.size else ():
                    tally = tallies[variant.task, index][len(grid), grid.tobytes()]
                    tally[:] = tally[0] + 1, tally[1] + confidences[row]
                bar.update()
    if strays == seen:
        raise DataError(
            f"None of the {seen:,} predictions has the input of a test pair with its id. "
            "Pass the loader or the arrays that the model was fed from."
        )
    if strays:
        warn(f"{strays:,} of {seen:,} predictions answer no test of their task, and do not vote.")
    if empty:
        warn(f"{empty:,} of {seen:,} predictions have no colour at their grid's corner, and do not vote.")
    ranked = {
        test: [
            (np.frombuffer(cells, np.uint8).reshape(height, -1), int(count))
            for (height, cells), (count, _) in sorted(tally.items(), key=lambda item: item[1], reverse=True)
        ]
        for test, tally in tallies.items()
    }
    return Votes(tasks, ranked)


def _read_batch(batch: Mapping[str, Any], length: int) -> tuple[np.ndarray, ...]:
    if not isinstance(batch, Mapping) or not all(
        any(key in batch for key in keys) for keys in _KEYS.values()
    ):
        has = f"has {some(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise DataError(f"A batch of predictions must be a mapping with {some(_KEYS)}. This one {has}.")
    inputs, outputs, ids = (
        _numpy(next(batch[key] for key in keys if key in batch)) for keys in _KEYS.values()
    )
    halts = _numpy(batch["q_halt_logits"]).ravel() if "q_halt_logits" in batch else np.zeros(ids.size)
    parts = _canvases(inputs, length), _canvases(outputs, length), ids.ravel(), np.tanh(halts / 2.0)
    if len(set(map(len, parts))) > 1 or ids.dtype.kind not in "iu":
        raise DataError(
            "A batch of predictions needs one whole-number id, input and prediction for each row."
        )
    return *parts[:2], parts[2].astype(np.int64), parts[3]


def _numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()  # NumPy has no bfloat16
    return np.asarray(value)


def _canvases(grids: np.ndarray, length: int) -> np.ndarray:
    if grids.ndim == 4 and grids.shape[2] * grids.shape[3] == length:
        return from_one_hot(grids)
    if grids.shape[1:] == (length, VOCABULARY):
        return square(grids.argmax(axis=-1))
    if grids.shape[1:] == (length,):
        return square(grids)
    raise DataError(
        f"Grids of shape {grids.shape} cannot be read. Give tokens [B, {length}], logits "
        f"[B, {length}, {VOCABULARY}], or one-hot grids or their logits [B, 11, H, W]."
    )
