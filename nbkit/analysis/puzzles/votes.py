"""From a model's outputs on variants to answers: crop each, undo its variant, and count the votes."""

import math
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbkit.analysis.puzzles.score import Run, Test, evaluated
from nbkit.core.errors import DataError, Progress, some, warn
from nbkit.core.files import StrPath, matching
from nbkit.puzzles.grids import BLACK, VOCABULARY, Variant, box_of, decode, from_channels, square
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.puzzles.split import PuzzlePaths
from nbkit.puzzles.tasks import Tasks

Predictions = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Callable[[Any], Any]

# Our names, then those that TRM, HRM and a PuzzleBatch have for the same things.
_KEYS = {
    "inputs": ("inputs", "test_in"),
    "predictions": ("predictions", "preds", "logits"),
    "puzzle_id": ("puzzle_id", "puzzle_identifiers", "task_id"),
}
_ROWS_AT_ONCE = 1024  # a file's logits may not fit in memory as floats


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
        """A row a test: all its votes, the leader's, and the true answer's votes and rank, if it is known."""
        rows = []
        for (name, index), ranked in self.ranked.items():
            answer = np.asarray(self.tasks[name].test[index].output)
            counts, unranked = [count for _, count in ranked], (0 if answer.ndim else np.nan, np.nan)
            right = ((n, rank) for rank, (grid, n) in enumerate(ranked, 1) if np.array_equal(grid, answer))
            rows.append((name, index, sum(counts), max(counts, default=0), *next(right, unranked)))
        columns = ["task", "test", "votes", "top_votes", "answer_votes", "answer_rank"]
        return pd.DataFrame(rows, columns=columns)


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


def is_submission(run: object) -> bool:
    """As against predictions to vote on. A file is told by content, since TRM's end in the rank's number."""
    if isinstance(run, str | os.PathLike):
        return not any(map(zipfile.is_zipfile, matching(run)))
    return isinstance(run, Mapping) and not any(key in run for key in _KEYS["inputs"])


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
