"""From a model's outputs on variants to answers: crop each, undo its variant, and count the votes."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbkit.analysis.puzzles.answers import evaluated
from nbkit.analysis.puzzles.predictions import Predictions, read_predictions
from nbkit.analysis.puzzles.submissions import Attempts, as_submission, write_submission
from nbkit.core.errors import DataError, warn
from nbkit.core.files import StrPath
from nbkit.core.progress import Progress
from nbkit.puzzles.collection import PuzzlePaths
from nbkit.puzzles.grids import BLACK, box_of, decode
from nbkit.puzzles.loader import PuzzleDataset, sampler_of
from nbkit.puzzles.tasks import Tasks

# For each distinct grid, as its height and cells: its votes, and the sum of their confidence.
Tally = dict[tuple[int, bytes], list[float]]


@dataclass(frozen=True, repr=False)
class Votes:
    """What `vote` returns.

    Attributes:
        tasks: The tasks that were voted on, by id.
        ranked: `ranked[task, test]` lists each distinct prediction as (grid, votes), most votes first.
    """

    tasks: Tasks
    ranked: dict[tuple[str, int], list[tuple[np.ndarray, int]]]

    def table(self) -> pd.DataFrame:
        """A row a test: all its votes, the leader's, and the true answer's votes and rank, if it got any."""
        rows = []
        for (name, index), ranked in self.ranked.items():
            answer = self.tasks[name].test[index].output
            counts = [count for _, count in ranked]
            answer_votes, answer_rank = 0, np.nan
            for rank, (grid, count) in enumerate(ranked, 1):
                if answer is not None and np.array_equal(grid, answer):
                    answer_votes, answer_rank = count, rank
                    break
            rows.append((name, index, sum(counts), max(counts, default=0), answer_votes, answer_rank))
        return pd.DataFrame(
            rows, columns=["task", "test", "votes", "top_votes", "answer_votes", "answer_rank"]
        )

    def submission(self) -> dict[str, list[dict[str, list[list[int]]]]]:
        """The two leaders of each test, in Kaggle's format."""
        return as_submission(leaders(self))

    def save(self, path: StrPath) -> None:
        """Write the submission as JSON to `path`, whole or not at all."""
        write_submission(leaders(self), path)


def leaders(votes: Votes) -> Attempts:
    """The two grids with most votes at each test, with None where there are fewer."""
    attempts: Attempts = {}
    for test, ranked in votes.ranked.items():
        grids = [grid for grid, _ in ranked]
        attempts[test] = [*grids, None, None][:2]
    return attempts


def vote(predictions: Predictions, puzzles: PuzzleDataset | PuzzlePaths) -> Votes:
    """Undo the variant of each of a model's predictions, and count how often each answer was given.

    A tie goes to the higher mean of the sigmoid of `q_halt_logits`, as in TRM, or else to the first seen.

    Args:
        predictions: A batch, or any number of them: mappings with `inputs`, `predictions`, `puzzle_id`
            and, if the model has them, `q_halt_logits`. Grids are tokens [B, cells], logits over tokens
            [B, cells, 12] or [B, 12, cells], or one-hot grids or their logits [B, 11, H, W]. Shapes
            [B, H, W] and [B, 12, H, W] count tokens or channels, as the inputs do. Or the path or glob of
            files that hold them, from `torch.save` or `np.savez`. Only tensors and arrays are loaded.
        puzzles: The `PuzzleDataset` that the model was fed from, or the path whose test split that was.
    """
    if not isinstance(puzzles, PuzzleDataset):
        puzzles = PuzzleDataset(puzzles, "test", test_set_mode=True, output_mode="sequence")
    sampler = sampler_of(puzzles)
    split = sampler.split
    tasks = evaluated(puzzles)
    tallies: dict[tuple[str, int], Tally] = {
        (name, index): defaultdict(lambda: [0, 0.0])
        for name, task in tasks.items()
        for index in range(len(task.test))
    }
    seen = unmatched = empty = unbounded = 0
    with Progress("voting", " predictions") as bar:
        for inputs, outputs, ids, confidences in read_predictions(predictions, split.length):
            rows = np.flatnonzero(ids)  # TRM pads a batch with the blank id
            for row, variant in zip(rows, split.variants(ids[rows]), strict=True):
                box = box_of(inputs[row] >= BLACK)
                question = variant.undo(decode(inputs[row], box.top, box.left))
                grid = variant.undo(decode(outputs[row], box.top, box.left))
                tests = tasks[variant.task].test if variant.task in tasks else []
                asked = [index for index, pair in enumerate(tests) if np.array_equal(pair.input, question)]
                seen += 1
                if not asked:
                    unmatched += 1
                if grid.size == split.length and question.size < split.length:
                    unbounded += 1
                if grid.size:
                    for index in asked:
                        tally = tallies[variant.task, index][len(grid), grid.tobytes()]
                        tally[0] += 1
                        tally[1] += confidences[row]
                else:
                    empty += 1
                bar.update()
    if not seen:
        raise DataError("There are no predictions. A generator of them can be voted on only once.")
    if unmatched == seen:
        raise DataError(
            f"None of the {seen:,} predictions has the input of a test pair with its id. "
            "Pass the loader or the arrays that the model was fed from."
        )
    if unmatched:
        warn(f"{unmatched:,} of {seen:,} predictions answer no test of their task, and do not vote.")
    if empty:
        warn(f"{empty:,} of {seen:,} predictions have no colour at their grid's corner, and do not vote.")
    if unbounded > seen / 2:
        warn(
            f"{unbounded:,} of {seen:,} predictions fill the whole canvas. A grid ends where the model "
            "predicts padding or an edge marker, so put the cells around the target in the loss too."
        )
    rows_in_all = sum(sampler.lengths)
    if sampler.evaluating and sampler.ranks > 1 and seen < rows_in_all:
        warn(
            f"These are {seen:,} of the {rows_in_all:,} predictions that {sampler.ranks} ranks make. "
            "Gather them all before voting, or save a file a rank and give a glob."
        )
    return Votes(tasks, {test: _ranked(tally) for test, tally in tallies.items()})


def _ranked(tally: Tally) -> list[tuple[np.ndarray, int]]:
    best_first = sorted(tally.items(), key=lambda item: item[1], reverse=True)
    return [
        (np.frombuffer(cells, np.uint8).reshape(height, -1), int(count))
        for (height, cells), (count, _) in best_first
    ]
